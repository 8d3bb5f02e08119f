//! Long histories, and fleets whose clusters have their own branches or repos.

use keelwatch_testkit::{fake::Scenario, gitea::Gitea};
use serde_json::Value;

use crate::{
    made_up::{REPO, SKEW, clock, named, sweep},
    support::{Ran, User},
};

fn verdicts(ran: Ran) -> Vec<String> {
    let runs: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
    runs.iter()
        .map(|run| format!("{} {}", run["cluster"].as_str().unwrap(), run["status"].as_str().unwrap()))
        .collect()
}

fn flapping(user: &User, hours: i64) {
    let link = |at| if at % 2 == 1 { vec!["fail network.link link/n0/n1"] } else { vec![] };
    user.store(&Vec::from_iter((0..hours).rev().map(|at| sweep(at * 60, 2, &[], &link(at)))));
}

#[test]
fn a_finding_that_flaps_is_pruned_like_any_other_and_every_incident_stays() {
    let user = User::new();
    flapping(&user, 500);
    let incidents = |flags: &str| {
        let text = user.run(&format!("report {flags}")).exits(0).stdout;
        Vec::from_iter(text.lines().filter(|line| line.contains("Link between two nodes")).map(str::to_owned))
    };
    let before = incidents("");
    user.run("results prune").exits(0);
    assert!(user.stored_runs(REPO, "main").len() < 168 + 20);
    assert_eq!((before.len(), incidents("")), (250, before));
    assert!(user.read("keelwatch-report/index.html").contains("500 runs since"));
    user.run("report --until 24030m --fail-on fail").exits(1);
    user.run("report --until 23970m --fail-on unknown").exits(0);
}

#[test]
fn a_damaged_history_is_named_and_its_job_is_not_pruned() {
    let user = User::new();
    flapping(&user, 200);
    user.commit("prod/network/history.json", "{\"schema\": 1,\n<<<<<<< HEAD");
    user.run("report --fail-on unknown").exits(1).says("history.json: it is damaged").says("line 2");
    assert!(user.run("results prune").exits(0).says("history.json").stdout.starts_with("Removed 0"));
}

#[test]
fn a_cluster_whose_newest_result_cannot_be_read_does_not_pass() {
    let user = User::new();
    user.store(&[named("a", clock(70, &[])), named("b", clock(10, &[]))]);
    user.commit(&named("a", clock(0, &[])).path(), "{\"schema\": 2}");
    user.commit("c/clock/latest.json", "{");
    let comments = user.run("report -o markdown").exits(0).stdout;
    let verdicts = Vec::from_iter(comments.lines().filter_map(|line| line.strip_prefix("### ")));
    assert_eq!(verdicts, ["❔ `a`: unknown", "✅ `b`: pass", "❔ `c`: unknown"]);
    assert!(user.read("keelwatch-report/index.html").contains("2 of 3 clusters need attention"));
}

#[test]
fn branches_and_repos_are_read_as_one_fleet() {
    let user = User::new();
    user.store(&[named("old", clock(90, &[SKEW]))]);
    user.git(".", &format!("clone {REPO} other"));
    for (branch, runs) in [
        ("clusters/a", vec![named("a", clock(20, &[])), named("a", clock(10, &[SKEW]))]),
        ("clusters/b", vec![named("b", sweep(10, 2, &[(0, 1)], &[]))]),
        ("clusters/old", vec![named("old", clock(10, &[]))]),
        ("keelwatch-review/a", vec![named("unaccepted", clock(10, &[]))]),
    ] {
        user.git(REPO, &format!("switch --orphan {branch}"));
        user.store(&runs);
    }
    let report = |flags: &str| verdicts(user.run(&format!("report -o json {flags}")).exits(0));
    assert_eq!(report("--branch *"), ["a fail", "b pass", "old pass"]);
    assert_eq!(report("--branch clusters/a --also-results other"), ["a fail", "old fail"]);
    assert_eq!(
        report(&format!("--results other --also-results {REPO}#clusters/*")),
        ["a fail", "b pass", "old pass"]
    );
    assert!(user.read("keelwatch-report/clusters/old/index.html").contains("1 just resolved"));
    assert!(user.run("query --failed-only --branch clusters/*").exits(0).stdout.contains("tcp-p2p"));
    user.run("diff --branch clusters/* --fail-on fail").exits(1);

    user.run("report --branch teams/*").exits(2).says("no branch \"teams/*\"");
    user.run("report --also-results gone").exits(2).says("cannot read results from gone");
    user.git(".", "init empty");
    user.run("report --also-results empty").exits(2).says("empty has no results");
    user.run("results prune --branch clusters/*").exits(2).says("only report, diff and query take a pattern");
    user.run("report --also-results https://bot:pa#ss@127.0.0.1:1/r").exits(2).never_shows("ss@");
    for (branch, uid) in [("main", "one"), ("clusters/old", "two")] {
        user.git(REPO, &format!("switch {branch}"));
        user.commit("old/cluster.json", &format!("{{\"uid\": \"{uid}\"}}"));
    }
    user.run("report --branch *").exits(2).says("each have a cluster named old");
}

#[test]
#[ignore = "needs Gitea"]
fn each_command_fetches_once_and_a_token_stays_with_its_server() {
    let [gitea, elsewhere] = [(); 2].map(|()| Gitea::start("127.0.0.1", None));
    let cluster = Scenario { lease_seconds: 40, ..Scenario::with_offsets(&[0]) }.start();
    let user = User::of(&cluster);
    user.write("token", &gitea.token);
    let [url, other_url] = [gitea.create_repo("fleet"), elsewhere.create_repo("other")];
    flapping(&user, 200);
    user.git(REPO, &format!("push {} main", gitea.with_login(&url)));
    user.git(REPO, &format!("push {} main", elsewhere.with_login(&other_url)));
    let run = |command: &str| {
        user.run(&format!("{command} --results {url} --git-token-file token --log-level debug"))
    };
    let fetches = |command: &str| run(command).exits(0).stderr.matches("Fetched ").count();

    assert_eq!(fetches("results prune"), 1);
    assert!(user.stored_runs(gitea.repo_path("fleet"), "main").len() < 175);
    for (name, expected) in [("a", 0), ("a", 1), ("b", 0)] {
        assert_eq!(
            fetches(&format!("audit clock --quick --cluster {name} --branch clusters/{name}")),
            expected
        );
    }
    assert_eq!(user.git(gitea.repo_path("fleet"), "ls-tree --name-only clusters/b"), "b");
    assert_eq!(fetches("report --branch *"), 1);
    assert_eq!(verdicts(run("report --branch * -o json").exits(0)), ["a pass", "b pass", "prod pass"]);
    run("diff HEAD~1 --branch clusters/a*").exits(0);

    run(&format!("report --also-results {other_url}")).exits(2).says("wants credentials");
    run(&format!("report --also-results {}", elsewhere.with_login(&other_url)))
        .exits(0)
        .never_shows(&elsewhere.token);
}

#[test]
fn a_cluster_whose_folder_was_renamed_badly_does_not_vanish_from_a_passing_report() {
    let user = User::new();
    user.store(&[crate::made_up::clock(1, &[])]);
    user.commit("prod eu/clock/latest.json", &crate::made_up::clock(1, &[crate::made_up::SKEW]).encode());
    user.run("report --fail-on unknown").exits(1).says("\"prod eu\" cannot name a folder");
}
