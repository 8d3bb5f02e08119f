//! `audit clock` against the fake API server, over real TLS.

use std::{fs, net::UdpSocket, time::Duration};

use keelwatch_testkit::{
    fake::{FakeCluster, Scenario, TOKEN, WatchFault},
    process::{Background, free_port, wait_for},
    tls::Identity,
};
use serde_json::{Value, json};

use crate::support::{Finish, NONE, Ran, User, assert_offset, node, signal};

const WATCH: &str = "audit clock --watch-time 4s --no-store -o json";
const QUICK: &str = "audit clock --quick --no-store -o json";
const HOUR_MS: i64 = 3_600_000;

fn audit(scenario: Scenario, arguments: &str) -> Ran {
    User::of(&scenario.start()).run(arguments)
}

/// Runs `change` once the audit is watching.
fn audit_during(cluster: &FakeCluster, arguments: &str, change: impl FnOnce()) -> Ran {
    let user = User::of(cluster);
    let audit = user.keelwatch(arguments).spawn().unwrap();
    wait_for("the watch", 30, || cluster.is_watched().then_some(()));
    change();
    audit.ran()
}

#[test]
fn each_node_is_measured_and_judged_with_nothing_but_reads() {
    for (arguments, method) in [(WATCH, "watch"), (QUICK, "list")] {
        let mut scenario = Scenario::with_offsets(&[0, 45_000, -4_000, 0, 0, 0]);
        scenario.nodes[3].dead = true;
        let cluster = scenario.start();
        let ran = User::of(&cluster).run(arguments).exits(1);
        let expected =
            ["fail clock.node-skew node/n2", "warn clock.node-skew node/n3", "unknown clock.stale node/n4"];
        assert_eq!(ran.findings(), expected);

        let result = ran.result();
        assert_eq!(result["findings"][0]["docs"], "docs/findings.md#clocknode-skew");
        for (name, offset) in [("n1", 0), ("n2", 45_000), ("n3", -4_000)] {
            assert_offset(node(&result, name), offset);
            assert_eq!(node(&result, name)["method"], method);
        }
        assert_eq!(cluster.is_watched(), method == "watch");
        assert!(
            cluster
                .requests()
                .iter()
                .all(|request| request.method == "GET" && !request.uri.contains("proxy"))
        );
    }
}

#[test]
fn the_exit_code_follows_fail_on() {
    let mut stale = Scenario::with_offsets(&[0, 0]);
    stale.nodes[1].dead = true;
    for (scenario, codes) in [
        (Scenario::with_offsets(&[0, 0]), [0, 0, 0, 0]),
        (stale, [0, 0, 0, 1]),
        (Scenario::with_offsets(&[0, 4_000]), [0, 0, 1, 1]),
        (Scenario::with_offsets(&[0, 45_000]), [0, 1, 1, 1]),
    ] {
        let cluster = scenario.start();
        for (level, code) in ["never", "fail", "warn", "unknown"].into_iter().zip(codes) {
            User::of(&cluster).run(&format!("{QUICK} --fail-on {level}")).exits(code);
        }
    }
}

#[test]
fn the_table_gives_offsets_remedies_and_the_verdict() {
    let table = audit(Scenario::with_offsets(&[0, 45_000]), "audit clock --quick --no-store").exits(1).stdout;
    for part in [
        "CLOCK",
        "node/n1",
        "FAIL  clock.node-skew  node/n2",
        "Remedy: Check NTP on n2",
        "docs/findings.md#clocknode-skew",
    ] {
        assert!(table.contains(part), "no {part:?} in:\n{table}");
    }
    assert!(table.ends_with("fake clock: FAIL (1 failure)\n"), "{table}");
}

#[test]
fn an_api_server_two_days_ahead_is_the_only_finding() {
    let scenario = Scenario { api_offset_ms: 48 * HOUR_MS, ..Scenario::with_offsets(&[0, 0, 0]) };
    let ran = audit(scenario, WATCH).exits(1);
    assert_eq!(ran.findings(), ["fail clock.apiserver-skew apiserver"]);
    assert_offset(node(&ran.result(), "n1"), -48 * HOUR_MS);
}

#[test]
fn slow_responses_are_not_a_failure() {
    for arguments in [WATCH, QUICK] {
        let scenario = Scenario { latency: Duration::from_millis(800), ..Scenario::with_offsets(&[0, 0]) };
        let ran = audit(scenario, &format!("{arguments} --max-skew 300ms")).exits(0);
        assert_eq!(ran.findings(), ["unknown clock.inconclusive cluster"]);
    }
}

#[test]
fn a_watch_survives_a_drop_and_a_410() {
    for fault in [WatchFault::Cut, WatchFault::GoneEvent, WatchFault::GoneStatus] {
        let ran = audit(Scenario { watch_fault: Some(fault), ..Scenario::with_offsets(&[0, 45_000]) }, WATCH);
        assert_eq!(ran.findings(), ["fail clock.node-skew node/n2"]);
        assert_eq!(node(&ran.result(), "n2")["method"], "watch");
    }
}

#[test]
fn a_watch_that_is_silent_or_forbidden_makes_no_node_stale() {
    let healthy = || Scenario::with_offsets(&[0, 0]);
    for scenario in [
        Scenario { watch_fault: Some(WatchFault::Silent), ..healthy() },
        Scenario { forbidden: vec!["watch=true"], ..healthy() },
    ] {
        let ran = audit(scenario, WATCH).exits(0);
        assert_eq!(ran.findings(), NONE);
        assert_eq!(node(&ran.result(), "n1")["method"], "list");
    }
}

#[test]
fn lists_are_paged_and_survive_throttling_and_an_expired_page() {
    let scenario = Scenario {
        lease_seconds: 400,
        throttled: 2,
        expire_first_page: true,
        ..Scenario::with_offsets(&[0; 1_100])
    };
    let cluster = scenario.start();
    let result = User::of(&cluster).run(QUICK).exits(0).result();
    assert_eq!(result["data"]["nodes"].as_array().unwrap().len(), 1_100);
    assert_eq!(
        cluster.requests().iter().filter(|request| request.uri.contains("leases?limit=500")).count(),
        3
    );
}

#[test]
fn a_step_is_flagged_and_a_deleted_node_is_forgotten() {
    let cluster = Scenario::with_offsets(&[0, 30_000, 0, 0]).start();
    let ran = audit_during(&cluster, WATCH, || {
        cluster.change(|scenario| scenario.nodes[1].offset_ms = 0);
        cluster.delete_node(2);
    });
    assert_eq!(ran.findings(), ["warn clock.step node/n2"]);
    assert_offset(node(&ran.result(), "n2"), 0);
    assert!(!ran.stdout.contains("n3"));
}

#[test]
fn linkerds_stricter_allowance_is_the_limit() {
    let ran = audit(Scenario { linkerd_allowance: Some("3s"), ..Scenario::with_offsets(&[0, 7_000]) }, QUICK)
        .exits(1);
    assert_eq!(
        ran.result()["data"]["limits"],
        json!({"warn_ms": 1000, "max_ms": 3000, "from_linkerd": true})
    );
}

#[test]
fn nodes_and_leases_are_all_the_access_that_it_needs() {
    let scenario = Scenario {
        forbidden: vec!["configmaps", "kube-system", "version"],
        ..Scenario::with_offsets(&[0, 0])
    };
    assert_eq!(audit(scenario, QUICK).exits(0).findings(), NONE);
}

#[test]
fn without_leases_heartbeats_show_only_a_large_error() {
    let ran = audit(Scenario { forbidden: vec!["leases"], ..Scenario::with_offsets(&[0, -HOUR_MS]) }, WATCH)
        .exits(1);
    assert_eq!(ran.findings(), ["fail clock.node-skew node/n2", "unknown clock.inconclusive node/n1"]);
    assert_eq!(node(&ran.result(), "n1")["method"], "heartbeat");
}

#[test]
fn no_access_and_nothing_measured_are_exit_2_even_with_fail_on_never() {
    let never = format!("{QUICK} --fail-on never");
    let forbidden = Scenario { forbidden: vec!["nodes"], ..Scenario::with_offsets(&[0]) };
    audit(forbidden, &never).exits(2).says("cannot list nodes").says("forbidden");
    audit(Scenario::with_offsets(&[]), &never).exits(2).says("no nodes");
}

#[test]
fn refused_credentials_mention_a_clock_that_may_be_the_cause() {
    let cluster = Scenario { api_offset_ms: -48 * HOUR_MS, ..Scenario::with_offsets(&[0]) }.start();
    let kubeconfig = fs::read_to_string(cluster.kubeconfig()).unwrap();
    fs::write(cluster.kubeconfig(), kubeconfig.replace(TOKEN, "not-yet-valid")).unwrap();
    User::of(&cluster).run(QUICK).exits(2).says("401").says("Its clock is -2 d");
}

#[test]
fn bad_certificate_dates_are_reported_and_no_credential_is_sent() {
    for (from, to, api_offset_ms, finding, words) in [
        (-48, -24, 0, "fail clock.certificate-dates apiserver", "expired at"),
        (24, 48, 0, "fail clock.certificate-dates apiserver", "is not valid until"),
        (24, 48, 30 * HOUR_MS, "fail clock.auditor-skew auditor", "1 d 6 h behind the API server"),
    ] {
        let cluster = Scenario {
            tls: Identity::valid_between(from, to),
            api_offset_ms,
            ..Scenario::with_offsets(&[0])
        }
        .start();
        let ran = User::of(&cluster).run(WATCH).exits(1);
        assert_eq!(ran.findings(), [finding]);
        assert!(ran.stdout.contains(words), "{}", ran.stdout);
        let requests = cluster.requests();
        assert!(!requests.is_empty() && requests.iter().all(|request| !request.had_credentials));
    }
}

#[test]
fn a_strangers_certificate_is_not_blamed_on_a_clock() {
    for (from, to) in [(-48, -24), (-24, 24)] {
        let tls =
            Identity { ca_pem: Identity::valid_between(0, 1).ca_pem, ..Identity::valid_between(from, to) };
        let ran = audit(Scenario { tls, ..Scenario::with_offsets(&[0]) }, QUICK).exits(2).says("TLS failed");
        assert_eq!(ran.stdout, "");
    }
}

#[test]
fn sigterm_stops_the_audit_and_stores_nothing() {
    let cluster = Scenario::with_offsets(&[0]).start();
    let user = User::of(&cluster);
    let audit = user.keelwatch("audit clock --watch-time 10m --log-format json").spawn().unwrap();
    wait_for("the watch", 30, || cluster.is_watched().then_some(()));
    signal(&audit, "TERM");
    let ran = audit.ran().exits(2);
    let logs: Vec<Value> = ran.stderr.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(logs.last().unwrap()["message"], "stopped by SIGTERM");
    assert!(ran.stdout.is_empty() && !user.path("keelwatch-results").exists());
}

#[test]
fn a_silent_ntp_server_is_unknown_and_the_rest_stands() {
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap();
    let ran = audit(Scenario::with_offsets(&[0, 45_000]), &format!("{QUICK} --ntp {address}"));
    assert_eq!(
        ran.findings(),
        ["fail clock.node-skew node/n2".to_owned(), format!("unknown clock.no-reference endpoint/{address}")]
    );
}

#[test]
#[ignore = "needs chronyd and faketime"]
fn a_real_ntp_server_shows_clocks_that_are_all_wrong_together() {
    let cluster = Scenario { api_offset_ms: HOUR_MS, ..Scenario::with_offsets(&[HOUR_MS, HOUR_MS]) }.start();
    let user = User::of(&cluster);
    let port = free_port();
    let pid_file = user.path("chronyd.pid");
    let config = format!(
        "port {port}\nbindaddress 127.0.0.1\nallow 127.0.0.1\nlocal stratum 8\ncmdport 0\nbindcmdaddress /\npidfile {}\n",
        pid_file.display()
    );
    user.write("chrony.conf", config);
    // -x: it serves this machine's time and never sets it.
    let _chrony = Background::start(user.command("chronyd").args([
        "-x",
        "-d",
        "-U",
        "-u",
        "root",
        "-f",
        "chrony.conf",
    ]));

    assert_eq!(user.keelwatch_at("+1h", QUICK).ran().exits(0).findings(), NONE);
    let ran = wait_for("chronyd to answer", 30, || {
        Some(user.keelwatch_at("+1h", &format!("{QUICK} --ntp 127.0.0.1:{port}")).ran())
            .filter(|ran| !ran.stdout.contains("no-reference"))
    });
    assert_eq!(ran.findings(), ["fail clock.apiserver-skew apiserver"]);
    assert_offset(&ran.result()["data"]["ntp"], -HOUR_MS);
}
