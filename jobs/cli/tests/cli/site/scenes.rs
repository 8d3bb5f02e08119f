//! The clusters that the site's tests look at.

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{Run, testing::finding};
use serde_json::{Value, json};

use crate::{
    made_up::{SKEW, clock, named, run, sweep},
    support::User,
};

/// Twelve clusters with four days of runs. Three fail, one warns, one is silent, and one failed two days ago.
pub fn twelve_clusters(user: &User) {
    let mut runs = Vec::new();
    for number in 1..=12 {
        for hours in (0..12).rev().map(|run| run * 8).filter(|hours| number != 5 || *hours > 70) {
            let findings: &[&str] = match (number, hours) {
                (9, 0) => &[SKEW, "fail clock.node-skew node/w2", "fail clock.node-skew node/w3"],
                (2, ..20) => &[SKEW, "warn clock.step node/w2"],
                (1, 0) | (7, 48) => &[SKEW],
                (3, _) => &["warn clock.step node/w2"],
                _ => &[],
            };
            let minutes = hours * 60;
            let all = [
                clock(minutes, findings),
                sweep(minutes, 3, &[], &[]),
                run("certs", minutes, &[], json!({"at": Timestamp::now(), "certificates": []})),
                run("mesh", minutes, &[], json!({})),
            ];
            runs.extend(all.map(|run| named(&format!("gke-production-europe-west-{number}"), run)));
        }
    }
    runs.extend(
        [paused_rotation(), plan("upgrade", "succeeded", 5)]
            .map(|it| named("gke-production-europe-west-4", it)),
    );
    user.store(&runs);
}

/// Among 100 nodes, n42 could not be reached for 4 min 10 s, starting 13 min into a watch of five hours ago. A deploy
/// came 40 s before. Returns when the outage began and ended.
pub fn past_outage(user: &User) -> [Timestamp; 2] {
    let edges =
        Vec::from_iter((0..100).filter(|other| *other != 42).flat_map(|other| [(other, 42), (42, other)]));
    let mut watch = sweep(300, 100, &edges, &["warn network.node-unreachable node/n42"]);
    let [from, to] = [780, 1_030].map(|seconds| watch.started + SignedDuration::from_secs(seconds));
    watch.finished = watch.started + SignedDuration::from_mins(59);
    (watch.findings[0].since, watch.findings[0].until) = (Some(from), Some(to));
    let mut data = (*watch.data).clone();
    data["incidents"] = json!([{"code": "network.node-unreachable", "subject": "node/n42", "severity": "fail",
        "started": from, "ended": to, "evidence": ""}]);
    watch.data = data.into();
    let deploy = json!([{"kind": "deploy", "at": from - SignedDuration::from_secs(40), "to": "3f9a1c2"}]);
    watch.changes = serde_json::from_value(deploy).unwrap();
    let mut runs = Vec::from_iter((0..30).rev().map(|hours| sweep(hours * 60, 100, &[], &[])));
    runs[24] = watch;
    runs.extend([clock(60, &[]), clock(0, &[SKEW])]);
    user.store(&runs);
    [from, to]
}

/// A root signs 30 intermediate CAs, which sign the rest. Of those, the last 25 expire soon, and the very last has expired.
pub fn five_hundred_certificates(user: &User) {
    let now = Timestamp::now();
    let certificate = |number: i64| {
        let name = |number| match number {
            0 => "CN=root".to_owned(),
            1..=30 => format!("CN=team-{number}-ca"),
            _ => format!("CN=service-{number}"),
        };
        let signer = if number <= 30 { 0 } else { 1 + number % 30 };
        let (days, status) = match number {
            499 => (-2, "fail"),
            475.. => (20, "warn"),
            _ => (100 + number, "pass"),
        };
        let places = Vec::from_iter(
            (0..1 + number % 4).map(|copy| format!("secret/team-{signer}/tls-{number}-copy{copy}")),
        );
        json!({"subject": name(number), "issuer": name(signer), "sha256": format!("{number:064x}"), "id": "",
            "not_before": now - SignedDuration::from_hours(9_000), "not_after": now + SignedDuration::from_hours(days * 24),
            "sans": [format!("service-{number}.svc"), format!("alias-{number}.example.com")], "key_type": "ECDSA P-256",
            "ca": number <= 30, "signed_by": format!("{signer:064x}"), "status": status, "places": places.len(), "found_in": places})
    };
    let audit =
        run("certs", 0, &[], json!({"at": now, "certificates": Vec::from_iter((0..500).map(certificate))}));
    let findings = (475..500).map(|number| {
        let mut own = finding(&format!(
            "{} secret/shop/tls-{number}",
            if number == 499 { "fail certs.expired" } else { "warn certs.expiring" }
        ));
        own.remedy = format!("Run `cmctl renew tls-{number}`.");
        own
    });
    user.store(&[audit.with_findings(findings.collect())]);
}

/// Thirty hosts. It is paused in its second stage of hosts, which 18 have finished and one has failed.
pub fn paused_rotation() -> Run {
    let start = Timestamp::now() - SignedDuration::from_hours(2);
    let step = |stage: &str, host: Option<usize>, at: i64, seconds: Option<i64>, failed: bool| {
        let time = |seconds| start + SignedDuration::from_secs(seconds);
        json!({"stage": stage, "host": host.map(|it| format!("host-{it:02}")), "started": time(at),
            "finished": seconds.map(|seconds| time(at + seconds)), "failed": failed})
    };
    let mut steps =
        vec![step("start", None, 0, Some(5), false), step("host-trust-both-cas", None, 10, Some(600), false)];
    steps.extend(
        (0..30).map(|host| step("host-trust-both-cas", Some(host), 10 + 20 * host as i64, Some(20), false)),
    );
    steps.push(step("pods-trust-both-cas", None, 620, Some(900), false));
    steps.push(step("host-update-certs", None, 1_600, None, false));
    steps.extend(
        (0..19).map(|host| {
            step("host-update-certs", Some(host), 1_600 + 20 * host as i64, Some(20), host == 18)
        }),
    );
    let hosts = (0..30).map(|host| json!({"name": format!("host-{host:02}"), "role": "worker"}));
    let left = [
        ("host-update-certs", true),
        ("host-trust-new-ca", true),
        ("pods-trust-new-ca", false),
        ("complete", false),
    ];
    let progress = json!({"activity": "paused", "stages_done": 3, "stages": 7, "runner_is_alive": false,
        "next_command": "keelwatch rotate run --id ca-2027 --until host-update-certs",
        "stages_left": left.map(|(stage, on_hosts)| json!({"stage": stage, "on_hosts": on_hosts}))});
    let data = json!({"id": "ca-2027", "state": "updating-host-update-certs", "hosts": Vec::from_iter(hosts), "steps": steps, "progress": progress});
    Run { started: start, ..run("rotation", 80, &["info rotation.unfinished cluster"], data) }
}

/// `state` is `succeeded` or `failed`.
pub fn plan(name: &str, state: &str, minutes_ago: i64) -> Run {
    let at = |seconds: i64| Timestamp::now() - SignedDuration::from_secs(minutes_ago * 60 + 100 - seconds);
    let stages = [
        ("check", "succeeded", json!([])),
        ("drain", "succeeded", json!(["check"])),
        ("apply", state, json!(["drain"])),
    ];
    let stage = |(name, state, depends): &(&str, &str, Value)| json!({"name": name, "kind": "run", "state": state, "depends": depends, "fingerprint": ""});
    let step = |((name, state, _), n): (&(&str, &str, Value), i64)| json!({"stage": name, "state": state, "tries": 1, "started": at(n * 30), "finished": at(n * 30 + 28)});
    let data = json!({"plan": name, "state": state, "executor": "local", "parallelism": 1, "runner": "r",
        "stages": Vec::from_iter(stages.iter().map(stage)), "steps": Vec::from_iter(stages.iter().zip(0..).map(step))});
    let failure = format!("fail stages.failed stage/{name}/apply");
    let findings = Vec::from_iter((state == "failed").then_some(&*failure));
    Run { measured: vec![format!("stage/{name}/*")], ..run("stages", minutes_ago, &findings, data) }
}
