//! Turns the output of a user's own check into a result. It does no I/O. docs/own-checks.md has the rules.

mod junit;
mod linkerd;
mod sarif;
mod simple;
#[cfg(test)]
mod tests;

use anyhow::{Result, anyhow, bail, ensure};
use jiff::Timestamp;
use keelwatch_results::{Finding, Judged, Key, Name, Outcome, Run, Scope, Severity, Skipped, manual, text};
use serde_json::Value;

const MAX_SUBJECT_CHARS: usize = 300;
const MAX_MESSAGE_CHARS: usize = 1_500;
/// The code of a check that did not run to its end, or looked at nothing.
const INCOMPLETE: &str = "incomplete";

/// What a file says. The codes do not yet have the job's name before them.
#[derive(Default)]
struct Checked {
    findings: Vec<Finding>,
    /// `*` stands for every subject.
    measured: Vec<String>,
    skipped: Vec<Skipped>,
    /// How many checks it lists, if it lists those that passed too.
    checks: Option<usize>,
}

pub fn check_job_name(job: &Name) -> Result<()> {
    ensure!(
        !job.as_str().contains('.'),
        "--job must have no dot, because it is the first part of each finding's code"
    );
    let is_reserved = manual::jobs().any(|own| own.eq_ignore_ascii_case(job.as_str()));
    ensure!(!is_reserved, "{job} is one of keelwatch's own jobs: choose another name for --job");
    Ok(())
}

pub fn read(text: &str, job: &Name, cluster: Name, now: Timestamp, random: u16) -> Result<Run> {
    let (format, mut checked) = parse(text)?;
    if checked.checks == Some(0) {
        checked.incomplete("It ran no check");
    }
    // Only a check that ran shows that something is fixed, or that it runs to its end again.
    checked.measured.push("check".to_owned());
    let with_job = |finding: Finding| {
        let code = finding.code.strip_prefix(&format!("{job}.")).unwrap_or(&finding.code);
        Finding { code: format!("{job}.{code}"), ..finding.clone() }
    };
    let outcome = Outcome {
        job: "",
        started: now,
        finished: now,
        scope: Scope::default(),
        measured: checked.measured,
        judged: vec![Judged::new("check", checked.checks.unwrap_or(1))],
        skipped: checked.skipped,
        findings: Finding::one_for_each_key(checked.findings.into_iter().map(with_job).collect()),
        data: serde_json::json!({"format": format}),
        trouble: None,
    };
    Ok(Run { job: job.clone(), ..Run::new(cluster, None, outcome, random) })
}

fn parse(text: &str) -> Result<(&'static str, Checked)> {
    if text.trim_start().starts_with('<') {
        return Ok(("junit", junit::read(text)?));
    }
    // With extensions installed, linkerd prints one document after another.
    let documents: Result<Vec<Value>, _> = serde_json::Deserializer::from_str(text).into_iter().collect();
    match &documents.map_err(|error| anyhow!("it is neither JSON nor XML: {error}"))?[..] {
        [] => bail!("it is empty, so the check may not have run"),
        [first, ..] if first.get("categories").is_some() => Ok(("linkerd", linkerd::read(text)?)),
        [only] if only.get("runs").is_some() => Ok(("sarif", sarif::read(only)?)),
        [only] if only.get("findings").is_some() => Ok(("keelwatch", simple::read(text)?)),
        [_] => {
            bail!("it has no `findings`, and is not SARIF, JUnit or the output of `linkerd check -o json`")
        }
        _ => bail!("it holds more than one JSON document: add each by itself, with a --job of its own"),
    }
}

impl Checked {
    fn add(&mut self, code: &str, severity: Severity, subject: &str, message: &str) -> &mut Finding {
        let code = code.split_whitespace().collect::<Vec<_>>().join("-");
        let key = Key { code: shortened(&code), subject: shortened(subject) };
        let message = text::clipped(message.trim(), MAX_MESSAGE_CHARS);
        self.findings.push_mut(Finding { message, docs: String::new(), ..Finding::bare(&key, severity) })
    }

    fn incomplete(&mut self, why: &str) {
        self.add(INCOMPLETE, Severity::Unknown, "check", why).remedy =
            "Fix the check, and run it again.".to_owned();
    }

    /// For a format that lists each check. Returns the subject.
    fn ran(&mut self, kind: &str, name: &str) -> String {
        *self.checks.get_or_insert(0) += 1;
        self.measured.push_mut(shortened(&format!("{kind}/{name}"))).clone()
    }
}

fn shortened(text: &str) -> String {
    text::clipped(text.trim(), MAX_SUBJECT_CHARS)
}
