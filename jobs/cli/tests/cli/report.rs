//! `keelwatch report`.

use keelwatch_testkit::fake::Scenario;
use serde_json::Value;

use crate::support::{User, findings};

const AUDIT: &str = "audit clock --quick --fail-on never";
const PAGE: &str = "keelwatch-report/index.html";

#[test]
fn the_page_gives_the_newest_verdict_with_remedies_and_both_charts() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let user = User::of(&cluster);
    user.run(AUDIT).exits(0);
    user.run(AUDIT).exits(0);
    user.run(&format!("{AUDIT} --node-selector pool=a --max-skew 1h --warn-skew 1h")).exits(0);

    let runs: Vec<Value> =
        serde_json::from_str(&user.run("report -o json").exits(0).says(PAGE).stdout).unwrap();
    assert_eq!(Vec::from_iter(runs.iter().map(findings)), [vec!["fail clock.node-skew node/n2"], vec![]]);
    let page = user.read(PAGE);
    for part in
        ["1 failure.", "Check NTP on n2", "href=\"#clocknode-skew\"", "id=\"clocknode-skew\"", "2 runs"]
    {
        assert!(page.contains(part), "no {part:?}");
    }
    assert_eq!(page.matches("<figure").count(), 3);
    assert!(!page.replace("xmlns=\"http://www.w3.org/2000/svg\"", "").contains("://"));
    user.run("report --fail-on fail").exits(1);
}

#[test]
fn damaged_and_newer_files_are_named_and_skipped() {
    let cluster = Scenario::with_offsets(&[0]).start();
    let user = User::of(&cluster);
    user.run(AUDIT).exits(0);
    user.commit("fake/clock/2026/01/01/cut.json", "{\"schema\": 1,\n\"tool");
    user.commit("fake/clock/2026/01/02/newer.json", "{\"schema\": 2}");
    user.commit("notes/ideas.json", "not a result");

    let ran = user
        .run("report")
        .exits(0)
        .says("cut.json: it is damaged")
        .says("line 2")
        .says("newer.json: it has result schema 2");
    let ran = ran.never_shows("ideas.json");
    assert!(ran.stdout.starts_with("Judged 1 node.\nfake clock: PASS (no findings), at 2"), "{ran:?}");
    assert!(user.read(PAGE).contains("cut.json"));
    user.run("report --fail-on unknown").exits(1);
}

#[test]
fn text_from_a_cluster_stays_text() {
    let mut scenario = Scenario::with_offsets(&[0, 45_000]);
    scenario.nodes[1].name = "<script>\u{1b}[2J&\"`<b>`".to_owned();
    let cluster = scenario.start();
    let user = User::of(&cluster);
    user.run(AUDIT).exits(0).never_shows("\u{1b}");
    user.run(AUDIT).exits(0);
    user.run("report").exits(0).never_shows("\u{1b}");
    let page = user.read(PAGE);
    assert!(page.contains("&lt;script&gt;") && page.matches("<script").count() == 1 && !page.contains("<b>"));
}

#[test]
fn no_results_is_an_error_and_makes_nothing() {
    let user = User::new();
    user.run("report").exits(2).says("run `keelwatch audit` first");
    user.git(".", "init empty");
    user.run("report --results empty").exits(2).says("no readable results");
    user.run("review --dry-run --results empty").exits(0).says("no results to review yet");
    user.run("report --results empty --branch gone").exits(2).says("no branch \"gone\"");
    assert!(!user.path("keelwatch-results").exists() && !user.path("keelwatch-report").exists());
}
