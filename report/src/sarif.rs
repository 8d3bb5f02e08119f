//! Runs as SARIF 2.1.0.

use std::collections::BTreeSet;

use keelwatch_results::{Finding, Location, Run, Severity, manual, text::clipped, to_reviewable_json};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

const SCHEMA: &str = "https://json.schemastore.org/sarif-2.1.0.json";
const NOT_IN_A_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub fn render_sarif(runs: &[Run]) -> String {
    to_reviewable_json(
        &json!({"$schema": SCHEMA, "version": "2.1.0", "runs": Vec::from_iter(runs.iter().map(run))}),
    )
}

fn run(run: &Run) -> Value {
    let codes: BTreeSet<_> = run.findings.iter().map(|finding| finding.code.as_str()).collect();
    let rules: Vec<_> = codes.into_iter().map(rule).collect();
    json!({
        "tool": {"driver": {"name": "keelwatch", "version": run.tool, "rules": rules}},
        // Code scanning keeps apart the runs whose IDs differ before the last slash.
        "automationDetails": {"id": format!("keelwatch/{}/{}/{}", run.cluster, run.job, run.run)},
        "invocations": [{"executionSuccessful": true, "startTimeUtc": run.started, "endTimeUtc": run.finished}],
        "results": Vec::from_iter(run.findings.iter().map(|finding| result(finding, run))),
    })
}

fn rule(code: &str) -> Value {
    let title = manual::title(code);
    let help = manual::section(code).unwrap_or(code);
    let body = manual::title_and_body(code).map_or(code, |(_, body)| body);
    let first_paragraph = body.split("\n\n").next().unwrap_or(title).replace('\n', " ");
    json!({
        "id": code,
        "shortDescription": {"text": title},
        "fullDescription": {"text": clipped(&first_paragraph, 1_000)},
        "help": {"text": help, "markdown": help},
    })
}

fn result(finding: &Finding, run: &Run) -> Value {
    let level = match finding.severity {
        Severity::Fail => "error",
        Severity::Warn => "warning",
        Severity::Unknown | Severity::Info => "note",
    };
    // GitHub refuses a whole upload if one result has no file, so a cluster's finding names the result that holds it.
    let place = finding.location.clone().unwrap_or_else(|| Location::of(&run.latest_path()));
    let location = json!({
        "physicalLocation": physical(&place),
        "logicalLocations": [{"fullyQualifiedName": finding.subject, "kind": "resource"}],
    });
    let waived = finding
        .waiver
        .iter()
        .map(|waiver| json!({"kind": "external", "status": "accepted", "justification": waiver.reason}));
    // Brackets would be read as a link.
    let text = format!("{}. {}", finding.message, finding.remedy)
        .replace('\\', "\\\\")
        .replace('[', "\\[")
        .replace(']', "\\]");
    json!({
        "ruleId": finding.code,
        "level": level,
        "message": {"text": text},
        "locations": [location],
        "partialFingerprints": {"subject/v1": finding.subject},
        "suppressions": Vec::from_iter(waived),
        "properties": {"severity": finding.severity},
    })
}

fn physical(location: &Location) -> Value {
    let (file, line) = location.to_edit();
    let path = utf8_percent_encode(file.strip_prefix("./").unwrap_or(file), NOT_IN_A_PATH);
    let uri = format!("{}{path}", if file.starts_with('/') { "file://" } else { "" });
    json!({"artifactLocation": {"uri": uri}, "region": {"startLine": line.unwrap_or(1).max(1)}})
}
