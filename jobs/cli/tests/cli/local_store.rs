//! Results repos on this machine, with Git itself as the judge.

use std::path::Path;

use keelwatch_testkit::fake::Scenario;
use serde_json::Value;

use crate::support::{Finish, User};

const AUDIT: &str = "audit clock --quick -o json";

/// Twenty audits at once all land, and `latest.json` is the newest of them.
pub fn assert_racing_writers_all_land(user: &User, arguments: &str, repo: &Path, branch: &str) {
    let _cores = crate::support::reserve_the_cores();
    let writers: Vec<_> =
        (0..20).map(|_| user.keelwatch(&format!("{AUDIT} {arguments}")).spawn().unwrap()).collect();
    let mut printed: Vec<_> = writers
        .into_iter()
        .map(|writer| writer.ran().exits(0).result()["run"].as_str().unwrap().to_owned())
        .collect();
    printed.sort();

    let stored = user.stored_runs(repo, branch);
    assert_eq!(
        Vec::from_iter(stored.iter().map(|path| Path::new(path).file_stem().unwrap().to_str().unwrap())),
        printed
    );
    let latest: Value =
        serde_json::from_str(&user.git(repo, &format!("show {branch}:fake/clock/latest.json"))).unwrap();
    assert_eq!(latest["run"], printed[19]);
    user.git(repo, "fsck --strict");
}

#[test]
fn the_first_audit_makes_a_repo_that_git_finds_clean() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let user = User::of(&cluster);
    user.run(AUDIT).exits(1);
    let result = user.run(AUDIT).exits(1).says("Committed fake/clock/").result();

    assert_eq!(
        serde_json::from_str::<Value>(&user.read("keelwatch-results/fake/clock/latest.json")).unwrap(),
        result
    );
    assert_eq!(user.stored_runs("keelwatch-results", "main").len(), 2);
    assert_eq!(user.git("keelwatch-results", "status --porcelain"), "");
    assert_eq!(user.git("keelwatch-results", "log -1 --format=%s"), "fake clock: fail, 1 finding");
}

#[test]
fn twenty_writers_at_once_lose_nothing_in_a_new_folder_or_a_bare_repo() {
    let cluster = Scenario { lease_seconds: 40, ..Scenario::with_offsets(&[0]) }.start();
    let user = User::of(&cluster);
    assert_racing_writers_all_land(&user, "--results new/folder", &user.path("new/folder"), "main");
    assert_eq!(user.git("new/folder", "status --porcelain"), "");

    user.git(".", "init --bare --initial-branch trunk bare.git");
    let url = format!("--results file://{}", user.path("bare.git").display());
    assert_racing_writers_all_land(&user, &url, &user.path("bare.git"), "trunk");
}

#[test]
fn the_users_own_work_in_the_repo_is_left_alone() {
    let cluster = Scenario::with_offsets(&[0]).start();
    let user = User::of(&cluster);
    user.git(".", "init --initial-branch trunk repo");
    user.write("repo/README.md", "first");
    user.git("repo", "add README.md");
    user.git("repo", "commit -m first");
    user.write("repo/README.md", "edited");
    user.write("repo/staged", "staged");
    user.git("repo", "add staged");
    let before = user.git("repo", "status --porcelain");

    user.run(&format!("{AUDIT} --results repo")).exits(0);
    user.run(&format!("{AUDIT} --results repo --branch audits/é")).exits(0);
    assert_eq!(user.git("repo", "status --porcelain"), before);
    assert_eq!([user.stored_runs("repo", "trunk").len(), user.stored_runs("repo", "audits/é").len()], [1, 1]);
    assert_eq!(user.git("repo", "show trunk:README.md"), "first");
}

#[test]
fn a_result_that_cannot_be_stored_is_printed_whole_and_2_beats_1() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let user = User::of(&cluster);
    user.write("documents/letter.txt", "not a repo");
    let ran = user.run(&format!("{AUDIT} --results documents")).exits(2).says("not a Git repo");
    assert_eq!(ran.findings(), ["fail clock.node-skew node/n2"]);
    assert!(!user.path("documents/.git").exists());
}

#[test]
fn the_folder_of_another_cluster_is_refused() {
    let cluster = Scenario::with_offsets(&[0]).start();
    let user = User::of(&cluster);
    user.run(AUDIT).exits(0);
    cluster.change(|scenario| scenario.uid = "another-uid");
    user.run(AUDIT).exits(2).says("another cluster").says("--cluster");
    user.run(&format!("{AUDIT} --cluster other")).exits(0);
    assert_eq!(user.stored_runs("keelwatch-results", "main").len(), 2);
}

#[test]
#[ignore = "needs faketime"]
fn a_run_from_a_fast_clock_does_not_hide_the_runs_after_it() {
    let cluster = Scenario::with_offsets(&[0, 0]).start();
    let user = User::of(&cluster);
    assert_eq!(
        user.keelwatch_at("+30d", AUDIT).ran().exits(1).findings(),
        ["fail clock.auditor-skew auditor"]
    );
    std::thread::sleep(std::time::Duration::from_secs(1));
    let run = user.run(AUDIT).exits(0).result()["run"].clone();
    assert!(user.read("keelwatch-results/fake/clock/latest.json").contains(run.as_str().unwrap()));
}
