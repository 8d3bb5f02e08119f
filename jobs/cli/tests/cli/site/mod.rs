//! The report's pages, in a real browser.

mod answers;
mod reader;
mod scenes;

use keelwatch_results::Run;
use serde_json::json;

use self::reader::Reader;
use crate::{
    made_up::{SKEW, clock, named, sweep},
    support::User,
};

const EDGES: &str = "#edges tbody tr";

/// `prod` has a finding in every state, `big` has 1,000 nodes, and `idle` passed a month ago.
fn fleet() -> User {
    let mut big = sweep(
        5,
        1_000,
        &Vec::from_iter((0..30).map(|src| (src, 500))),
        &["fail network.node-unreachable node/n500"],
    );
    big.findings[0].message = "<img src=http://a.example/x onerror=alert(1)>".to_owned();
    let user = User::new();
    user.store(&[
        clock(130, &[SKEW, "warn clock.step node/w2"]),
        clock(70, &[SKEW]),
        clock(10, &[SKEW, "warn clock.node-skew node/w2"]),
        sweep(130, 4, &[(0, 1)], &["fail network.link link/n0/n1"]),
        sweep(70, 4, &[], &[]),
        sweep(10, 4, &[(2, 3), (1, 3)], &["fail network.node-unreachable node/n3"]),
        named("big", big),
        named("idle", clock(30 * 24 * 60, &[])),
    ]);
    user.run("report --out site").exits(0);
    user
}

#[test]
#[ignore = "needs Chromium"]
fn every_file_opens_from_disk_and_text_from_a_cluster_stays_text() {
    let reader = Reader::of(fleet());
    for file in reader.user.read("site/.keelwatch-files").lines() {
        reader.open(file);
        assert_eq!(reader.shown("parsererror"), [""; 0], "{file}");
    }
    reader.open("clusters/big/index.html");
    assert!(reader.shown("details[open] tbody tr").iter().any(|row| row == "zone-2 fail 333 1 n500"));
    assert!(reader.shown(".findings p")[0].starts_with("<img src"));
    reader.assert_page_is_whole("thousand-nodes");

    reader.open("clusters/prod/index.html");
    assert_eq!(reader.shown(".verdict .tag"), ["2 new or worse", "1 ongoing"]);
    let cards = Vec::from_iter(reader.shown(".findings h3 > span:nth-child(2)"));
    assert_eq!(
        cards,
        [
            "Node cannot be reached: node/n3",
            "Node's clock is wrong: node/w2",
            "Node's clock is wrong: node/w1"
        ]
    );
    reader.assert_page_is_whole("every-state");
    reader.browser.click("#edges summary");
    assert_eq!(reader.shown(EDGES).len(), 6);
    let an_hour_ago = jiff::Timestamp::now() - jiff::SignedDuration::from_hours(1);
    reader.set("since", &an_hour_ago.strftime("%Y-%m-%dT%H:%M").to_string());
    reader.set("job", "*p2p");
    assert_eq!(reader.shown(EDGES).len(), 2);

    reader.turn_scripts_off();
    reader.open("clusters/prod/index.html");
    reader.browser.click("#edges summary");
    assert_eq!(
        [EDGES, ".findings > li", ".filters", "button"].map(|it| reader.shown(it).len()),
        [6, 3, 0, 0]
    );
}

#[test]
fn a_node_is_known_by_its_printed_name_and_one_that_matches_nothing_is_said_to() {
    let mut run = sweep(5, 2, &[(0, 1)], &[]);
    let mut data = (*run.data).clone();
    data["nodes"][0]["name"] = "gke-prod-default-pool-7f3a.c.shop.internal".into();
    run.data = data.into();
    let user = User::new();
    user.store(&[run]);
    for command in ["report", "query --failed-only"] {
        for name in ["gke-prod-default-pool-7f3a", "gke-p…-pool-7f3a"] {
            let ran = user.run(&format!("{command} --src {name}")).exits(0).never_shows("matches no");
            assert!(ran.stdout.contains("gke-prod-default-pool-7f3a"), "{ran:?}");
        }
        user.run(&format!("{command} --dest gke-prod")).exits(0).says("--dest gke-prod matches no node");
    }
    assert!(user.read("keelwatch-report/index.html").contains("--dest gke-prod matches no node"));
}

#[test]
fn the_same_filters_narrow_the_aggregate_as_text() {
    let user = fleet();
    let edges = |flags: &str| -> Vec<String> {
        let text = user.run(&format!("report --out site --cluster prod {flags}")).exits(0).stdout;
        let rows = text.lines().skip_while(|line| !line.contains("Failing edges")).skip(2);
        rows.map(|row| row.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
    };
    assert_eq!(
        edges("--job *p2p"),
        ["tcp-p2p n1 n3 1 1 ..!", "tcp-p2p n2 n3 1 1 ..!", "tcp-p2p n0 n1 1 1 !.."]
    );
    assert_eq!(edges("--dest n1 --until 1h"), ["tcp-n2p n0 n1 1 1 !.", "tcp-p2p n0 n1 1 1 !."]);
    assert_eq!(edges("--src n2 --job tcp-n2p --since 2h"), ["tcp-n2p n2 n3 1 1 .!"]);
    assert!(
        !user.path("site/clusters/big").exists()
            && user.read("site/index.html").contains("narrowed to: since")
    );
}

#[test]
fn a_silent_job_and_an_unmeasured_failure_do_not_pass() {
    let user = fleet();
    assert_eq!(
        user.run("report --cluster idle --fail-on warn -o json").exits(1).findings(),
        ["warn report.silent job/clock"]
    );
    user.run("report --cluster idle --fail-on warn --max-age 40d").exits(0);

    let user = User::new();
    user.store(&[
        clock(2, &[SKEW]),
        Run { measured: vec![], data: json!({"nodes": []}).into(), ..clock(1, &[]) },
    ]);
    assert!(
        user.run("report --fail-on unknown")
            .exits(1)
            .stdout
            .contains("node/w1: was fail, and not measured since")
    );
    user.store(&[clock(0, &[])]);
    user.run("report --fail-on unknown").exits(0);
    assert!(user.read("keelwatch-report/index.html").contains("1 just resolved"));
}
