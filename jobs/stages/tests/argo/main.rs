//! The export, run by the rules of Argo's controller. What 0.1.0 exported for the same plan shows that they bite.
#![allow(clippy::unwrap_used)]

use std::collections::{BTreeMap, BTreeSet};

use keelwatch_stages::{argo, parse_plan};
use keelwatch_testkit::argo::{Controller, Phase};
use serde_json::Value;

const LIST: &str = r#"[{"host": "h1"}, {"host": "h2"}]"#;

struct Ran {
    phase: Phase,
    tasks: BTreeMap<String, Phase>,
    commands: Vec<String>,
}

fn current() -> (Value, BTreeSet<String>) {
    let plan = parse_plan(include_str!("plan.yaml")).unwrap();
    let options = argo::Options { image: None, service_account: "stages", kubectl_image: "kubectl" };
    let rbac = argo::rbac(&plan, "stages", "argo");
    let binding = rbac["items"].as_array().unwrap().iter().find(|it| it["kind"] == "RoleBinding").unwrap();
    let accounts =
        binding["subjects"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned());
    (argo::workflow(&plan, &options).unwrap(), accounts.collect())
}

/// Its docs made no account. These are given one, so that each of its other faults shows.
fn released() -> (Value, BTreeSet<String>) {
    (
        serde_json::from_str(include_str!("export-of-0.1.0.json")).unwrap(),
        ["default", "lister"].map(str::to_owned).into(),
    )
}

/// A pod fails as many times as its command is in `failing`.
fn run(
    (workflow, accounts): (Value, BTreeSet<String>),
    failing: &[&str],
    listed: &str,
    nodes: &[&str],
) -> Ran {
    let mut commands = Vec::new();
    let mut pods = |words: &[String]| {
        let command = words.join(" ");
        let tries = commands.iter().filter(|it| **it == command).count();
        commands.push(command.clone());
        match words[0].as_str() {
            _ if tries < failing.iter().filter(|it| **it == command).count() => None,
            "kubectl" if command.contains("items[0]") => nodes.first().map(|name| name.to_string()),
            "kubectl" => Some(format!("{:#}\n", Value::from(nodes))),
            "list" => Some(format!("{listed}\n")),
            _ => Some(String::new()),
        }
    };
    let (phase, tasks) = Controller { workflow: &workflow, accounts, pods: &mut pods }.run();
    commands.retain(|command| !command.starts_with("kubectl"));
    Ran { phase, tasks, commands }
}

#[test]
fn a_failed_try_is_retried_and_a_check_is_repeated() {
    let failing = ["retried a", "retried a", "check"];
    let ran = run(current(), &failing, LIST, &["n1"]);
    assert_eq!(ran.phase, Phase::Succeeded);
    assert_eq!(
        ran.commands.join(", "),
        "retried a, retried a, retried a, retried b, check, check, on-node n1, list, each h1, each h2, report"
    );
    let before = run(released(), &failing, LIST, &["n1"]);
    assert_eq!([before.tasks["retried"], before.tasks["check"]], [Phase::Failed; 2]);
}

#[test]
fn a_failed_stage_starts_no_more_items_and_fails_the_workflow_although_the_report_ran() {
    for failing in [&["retried a"; 3][..], &["each h1"], &["list"], &["report"]] {
        let ran = run(current(), failing, LIST, &["n1"]);
        assert_eq!(
            (ran.phase, ran.commands.last().unwrap().as_str()),
            (Phase::Failed, "report"),
            "{failing:?}"
        );
        let next_item = failing[0].replace(" a", " b").replace("h1", "h2");
        assert!(next_item == failing[0] || !ran.commands.contains(&next_item), "{:?}", ran.commands);
    }
    assert_eq!(run(released(), &["list"], LIST, &["n1"]).phase, Phase::Succeeded);
}

#[test]
fn nodes_are_listed_and_a_selector_that_matches_none_fails() {
    assert!(run(current(), &[], LIST, &["n1", "n2"]).commands.contains(&"on-node n2".to_owned()));
    assert_eq!(run(current(), &[], LIST, &[]).tasks["nodes"], Phase::Failed);
    assert_eq!(run(released(), &[], LIST, &["n1"]).tasks["nodes"], Phase::Failed);
}

#[test]
fn a_list_may_be_the_last_line_or_all_of_the_output() {
    let after_a_log = format!("[info] looking\n{LIST}");
    for listed in [&after_a_log, &format!("{:#}", serde_json::from_str::<Value>(LIST).unwrap())] {
        assert!(run(current(), &[], listed, &["n1"]).commands.contains(&"each h2".to_owned()), "{listed}");
    }
    assert_eq!(run(released(), &[], &after_a_log, &["n1"]).tasks["each"], Phase::Failed);
}

#[test]
fn a_pod_needs_the_roles_that_the_export_gives() {
    assert_eq!(run((released().0, current().1), &[], LIST, &["n1"]).tasks["report"], Phase::Failed);
    assert_eq!(run(current(), &[], LIST, &["n1"]).phase, Phase::Succeeded);
}
