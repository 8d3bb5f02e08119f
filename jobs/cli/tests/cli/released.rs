//! Results repos that released versions wrote. Never edit one: every later version must open it as it is.

use std::{fs, process::Command};

use keelwatch_kubeadm::{
    leaves::Leaves,
    root_ca::RootCa,
    signers::{EtcdCa, FrontProxyCa, ServiceAccountKey},
};
use keelwatch_mesh_anchor::MeshAnchor;
use keelwatch_rotation_driver::{Kind, Record};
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
fn the_repo_of_0_2_0_opens_whole() {
    let user = user_with_repo_of("0.2.0");
    let report = user.run("report -o json").exits(0);
    assert!(!report.stderr.contains("WARN"), "{}", report.stderr);
    let latest: Vec<Value> = serde_json::from_str(&report.stdout).unwrap();
    let jobs = Vec::from_iter(latest.iter().map(|run| run["job"].as_str().unwrap()));
    assert_eq!(jobs, ["backups", "certs", "clock", "mesh", "network", "rotation", "stages"]);
    // The watch's incident, and a finding whose first runs were pruned.
    user.run("report").exits(0).prints("2026-12-30 05:06:25 UTC").prints("database/orders");
    assert!(user.read("keelwatch-report/index.html").contains("2026-12-09"));
    assert!(user.run("query --failed-only").exits(0).stdout.contains("tcp-p2p"));
    user.run("results prune").exits(0).never_shows("skipped");
    user.git(REPO, "fsck --strict");
}

#[test]
fn a_plan_that_a_release_paused_goes_on_from_its_journal() {
    for version in ["0.1.0", "0.2.0"] {
        let user = user_with_repo_of(version);
        user.run("stages run plan.yaml --cluster lab --run-id paused --approve go-ahead").exits(0);
        assert!(user.path("second").exists() && !user.path("first").exists());
    }
}

#[track_caller]
fn assert_keeps_every_field<K: Kind>(file: &str) {
    let text = fs::read_to_string(source_root().join("jobs/cli/tests/released").join(file)).unwrap();
    let written: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(json!(serde_json::from_value::<Record<K>>(written.clone()).unwrap()), written);
}

#[test]
fn the_record_of_every_released_rotation_keeps_every_field() {
    assert_keeps_every_field::<RootCa>("0.1.0/rotation-record.json");
    assert_keeps_every_field::<RootCa>("0.2.0/records/root-ca.json");
    assert_keeps_every_field::<Leaves>("0.2.0/records/leaves.json");
    assert_keeps_every_field::<EtcdCa>("0.2.0/records/etcd-ca.json");
    assert_keeps_every_field::<FrontProxyCa>("0.2.0/records/front-proxy-ca.json");
    assert_keeps_every_field::<ServiceAccountKey>("0.2.0/records/service-account-key.json");
    assert_keeps_every_field::<MeshAnchor>("0.2.0/records/mesh-anchor.json");
}
