//! Results repos that released versions wrote. Never edit one: every later version must open it as it is.

use std::process::Command;

use keelwatch_testkit::process::stdout_of;
use serde_json::{Value, json};

use crate::{
    made_up::REPO,
    support::{User, source_root},
};

pub fn user_with_repo_of(version: &str) -> User {
    let user = User::new();
    let fixture = source_root().join("jobs/cli/tests/released").join(version);
    stdout_of(Command::new("cp").arg("-rT").arg(fixture).arg(user.path("")));
    user.store(&[]);
    user
}

#[test]
fn the_repo_of_0_1_0_opens_whole() {
    let user = user_with_repo_of("0.1.0");
    let report = user.run("report -o json").exits(0).never_shows("skipped");
    let latest: Vec<Value> = serde_json::from_str(&report.stdout).unwrap();
    let jobs = Vec::from_iter(latest.iter().map(|run| run["job"].as_str().unwrap()));
    assert_eq!(jobs, ["certs", "clock", "mesh", "network", "pipeline", "rotation", "stages"]);
    let page = user.read("keelwatch-report/index.html");
    for text in ["link/cp1/w1", "tcp-p2p", "CN=kubernetes", "update-new-rootca-cert-generated"] {
        assert!(page.replace("&#x2f;", "/").contains(text), "{text}");
    }
    assert!(user.run("query --failed-only").exits(0).stdout.contains("tcp-p2p"));
    user.run("diff baseline --fail-on new").exits(0);
    user.run("results prune").exits(0).never_shows("skipped");
    user.git(REPO, "fsck --strict");
}

#[test]
fn a_plan_that_0_1_0_paused_goes_on_from_its_journal() {
    let user = user_with_repo_of("0.1.0");
    user.run("stages run plan.yaml --cluster lab --run-id paused --approve go-ahead").exits(0);
    assert!(user.path("second").exists() && !user.path("first").exists());
}

#[test]
fn a_rotation_that_0_1_0_paused_keeps_every_field_of_its_record() {
    let written: Value =
        serde_json::from_str(include_str!("../released/0.1.0/rotation-record.json")).unwrap();
    let record = serde_json::from_value::<
        keelwatch_rotation_driver::Record<keelwatch_kubeadm::root_ca::RootCa>,
    >(written.clone())
    .unwrap();
    assert_eq!(json!(record), written);
}
