//! SARIF 2.1.0. A subject has no line number, so that an edit above a finding does not make it new.

use anyhow::{Context, Result, ensure};
use keelwatch_results::{Location, Severity, Skipped};
use serde_json::Value;

use crate::Checked;

const LEVELS: [&str; 4] = ["error", "warning", "note", "none"];

pub fn read(log: &Value) -> Result<Checked> {
    let runs = log["runs"].as_array().context("`runs` is not a list, so the tool may not have run")?;
    let mut checked = Checked::default();
    let mut is_complete = !runs.is_empty();
    for run in runs {
        // A tool that ran and found nothing gives an empty list.
        is_complete &= run["results"].is_array() && each(&run["invocations"]).all(is_successful);
        for (index, result) in each(&run["results"]).enumerate() {
            let level = result["level"].as_str().unwrap_or("none");
            ensure!(
                LEVELS.contains(&level),
                "results[{index}].level is {level:?}, and must be one of {LEVELS:?}"
            );
            add(&mut checked, result, &run["tool"]);
        }
    }
    match is_complete {
        true => checked.measured.push("*".to_owned()),
        false => checked.incomplete("The tool did not run to its end, so there may be more findings"),
    }
    Ok(checked)
}

fn is_successful(invocation: &Value) -> bool {
    let notes = each(&invocation["toolExecutionNotifications"])
        .chain(each(&invocation["toolConfigurationNotifications"]));
    invocation["executionSuccessful"] != false && notes.into_iter().all(|note| note["level"] != "error")
}

fn add(checked: &mut Checked, result: &Value, tool: &Value) {
    let id = result["ruleId"].as_str().or(result["rule"]["id"].as_str());
    let mut rules =
        each(&tool["driver"]["rules"]).chain(each(&tool["extensions"]).flat_map(|it| each(&it["rules"])));
    let rule = match id {
        Some(id) => rules.find(|rule| rule["id"] == id),
        None => result["ruleIndex"].as_u64().and_then(|index| rules.nth(index as usize)),
    };
    let rule = rule.unwrap_or(&Value::Null);
    let place = &result["locations"][0];
    let file = place["physicalLocation"]["artifactLocation"]["uri"].as_str();
    let logical = &place["logicalLocations"][0];
    let subject = match (file, logical["fullyQualifiedName"].as_str().or(logical["name"].as_str())) {
        (Some(file), Some(name)) => format!("file/{file}/{name}"),
        (Some(file), None) => format!("file/{file}"),
        (None, name) => name.unwrap_or("cluster").to_owned(),
    };
    let level = result["level"].as_str().or(rule["defaultConfiguration"]["level"].as_str());
    let severity = match (result["kind"].as_str(), level) {
        _ if result["baselineState"] == "absent" => return,
        (Some("pass" | "notApplicable"), _) => return,
        (Some("open" | "review"), _) => Severity::Unknown,
        (Some("informational"), _) | (_, Some("note" | "none")) => Severity::Info,
        (_, Some("error")) => Severity::Fail,
        _ => Severity::Warn,
    };
    let suppressions = Vec::from_iter(each(&result["suppressions"]));
    if !suppressions.is_empty()
        && suppressions.iter().all(|it| it["status"].is_null() || it["status"] == "accepted")
    {
        return checked.skipped.push(Skipped::one(
            "result",
            format!("{subject} ({})", id.unwrap_or_default()),
            "suppressed",
        ));
    }
    let message = result["message"]["text"].as_str().or(rule["shortDescription"]["text"].as_str());
    let finding = checked.add(
        id.or(rule["id"].as_str()).unwrap_or("finding"),
        severity,
        &subject,
        message.unwrap_or_default(),
    );
    finding.remedy = rule["helpUri"].as_str().map(|url| format!("See {url}")).unwrap_or_default();
    let line = place["physicalLocation"]["region"]["startLine"].as_u64().map(|line| line as usize);
    finding.location = file.map(|file| Location { line, ..Location::of(file) });
}

fn each(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
