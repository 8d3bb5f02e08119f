//! The report's pages, in a real browser.

use keelwatch_results::Run;
use keelwatch_testkit::browser::Browser;
use serde_json::json;

use crate::{
    made_up::{SKEW, clock, sweep},
    support::User,
};

const EDGES: &str = "#edges tbody tr";

/// `prod` has a finding in every state, `big` has 1,000 nodes, and `idle` passed a month ago.
fn fleet() -> User {
    let named = |name: &str, run| Run { cluster: name.parse().unwrap(), ..run };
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
fn the_site_works_from_disk_on_a_phone_and_with_scripts_off() {
    let user = fleet();
    let browser = Browser::start("127.0.0.1");
    let open = |page: &str| {
        browser.open_file(&user.path(&format!("site/{page}")));
        assert_eq!((browser.complaints(), browser.requests().len()), (vec![], 1), "{page}");
    };
    let files = user.read("site/.keelwatch-files");
    for file in files.lines() {
        open(file);
        assert_eq!(browser.shown("parsererror"), [""; 0], "{file}");
    }

    assert_eq!(browser.shown(".fleet td:first-child"), ["big", "prod", "idle"]);
    assert!(browser.shown(".fleet tbody tr")[2].contains("silent, last run 30 days ago"));
    browser.click(".fleet th button");
    assert_eq!(browser.shown(".fleet td:first-child"), ["big", "idle", "prod"]);
    browser.click("a[href*=big]");
    assert!(browser.shown("details[open] tbody tr")[0].starts_with("zone-2\tfail\t333\t1\tn500"));

    open("clusters/prod/index.html");
    assert_eq!(browser.shown(".verdict .tag"), ["2 new or worse", "1 ongoing"]);
    assert_eq!(browser.shown(EDGES).len(), 6);
    browser.type_in("[name=job]", "*p2p");
    assert_eq!(browser.shown(EDGES).len(), 3);
    let an_hour_ago =
        (jiff::Timestamp::now() - jiff::SignedDuration::from_hours(1)).strftime("%Y-%m-%dT%H:%M");
    let since = "document.querySelector('[name=since]')";
    browser.evaluate(&format!(
        "{since}.value = '{an_hour_ago}', {since}.dispatchEvent(new Event('input', {{bubbles: true}}))"
    ));
    browser.type_in("[name=dest]", "n");
    assert_eq!(browser.shown(EDGES).len(), 2);
    browser.type_in("[name=src]", "n2");
    assert!(matches!(&browser.shown(EDGES)[..], [only] if only.starts_with("tcp-p2p\tn2\tn3")));
    assert_eq!(browser.complaints(), [""; 0]);

    let background = || browser.evaluate("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.devtools(
        "Emulation.setEmulatedMedia",
        json!({"features": [{"name": "prefers-color-scheme", "value": "dark"}]}),
    );
    assert_ne!(background(), light);
    browser.devtools(
        "Emulation.setDeviceMetricsOverride",
        json!({"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": false}),
    );
    for page in files.lines().filter(|file| file.ends_with(".html")) {
        open(page);
        assert!(browser.evaluate("document.documentElement.scrollWidth").as_u64() <= Some(360), "{page}");
    }

    browser.devtools("Emulation.setScriptExecutionDisabled", json!({"value": true}));
    open("clusters/prod/index.html");
    assert_eq!(
        [EDGES, ".findings li", "input", "button"].map(|selector| browser.shown(selector).len()),
        [6, 3, 0, 0]
    );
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
