//! Notifications of an audit: to a webhook, and to a real Alertmanager.

use std::{
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicU16, Ordering},
    },
};

use keelwatch_testkit::{
    alertmanager::Alertmanager,
    fake::Scenario,
    process::{Background, wait_for},
    web::{Reply, WebServer},
};
use serde_json::json;

use crate::{
    monitoring::{AUDIT, LENIENT},
    support::User,
};

pub fn chat() -> WebServer {
    WebServer::start(|_| Reply::new(200, json!("ok")))
}

pub fn texts(chat: &WebServer) -> Vec<String> {
    chat.take().iter().map(|asked| asked.body["text"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_failure_is_notified_once_at_each_end_and_every_stored_run_beats() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let status = Arc::new(AtomicU16::new(500));
    let answer = Arc::clone(&status);
    let hooks = WebServer::start(move |asked| {
        Reply::new(if asked.method == "POST" { answer.load(Ordering::SeqCst) } else { 200 }, json!("ok"))
    });
    let user = User::of(&cluster);
    let audit = |flags: &str, code| {
        user.run(&format!("{AUDIT} --notify-url {0}/s3cret --heartbeat-url {0}/beat {flags}", hooks.url))
            .exits(code)
            .never_shows("s3cret");
        let heard = hooks.take().into_iter().map(|asked| {
            asked.body["text"].as_str().map_or(asked.path, |text| text.lines().next().unwrap().to_owned())
        });
        heard.collect::<Vec<_>>()
    };
    let started = "keelwatch: *fake* clock: 1 new failure";
    let ended = "keelwatch: *fake* clock: 1 resolved failure";
    assert_eq!(audit("", 2), [started, "/beat"]);
    status.store(200, Ordering::SeqCst);
    assert_eq!(audit("", 0), [started, "/beat"]);
    assert_eq!(audit("", 0), ["/beat"]);
    assert_eq!(audit(&format!("{LENIENT} --no-store"), 0), [""; 0]);
    user.write("full/file", "");
    assert_eq!(
        audit("--results full", 2),
        [started],
        "with no record to go by, a repeat is better than silence"
    );
    assert_eq!(audit(LENIENT, 0), [ended, "/beat"]);
    assert_eq!(audit(LENIENT, 0), ["/beat"]);
    user.run(&format!("{AUDIT} --notify-url hooks/s3cret"))
        .exits(2)
        .says("--notify-url")
        .never_shows("s3cret");
}

#[test]
fn a_message_goes_out_while_the_push_still_hangs() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let chat = chat();
    let silent_git = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!(
        "--notify-url {} --results http://{}/r.git --git-timeout 10m",
        chat.url,
        silent_git.local_addr().unwrap()
    );
    let user = User::of(&cluster);
    let mut audit = Background::start(&mut user.keelwatch(&format!("{AUDIT} {flags}")));
    assert!(wait_for("the message", 120, || texts(&chat).pop()).contains("`node/n2` `clock.node-skew`"));
    assert!(audit.0.try_wait().unwrap().is_none());
}

#[test]
fn a_warning_is_sent_only_at_its_level_with_the_remedy_and_the_link() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let chat = chat();
    let user = User::of(&cluster);
    let audit = format!(
        "{AUDIT} --max-skew 1h --notify-url {} --report-url https://reports.example.com/k -o json",
        chat.url
    );
    let remedy =
        user.run(&audit).exits(0).result()["findings"][0]["remedy"].as_str().unwrap()[..20].to_owned();
    assert_eq!(texts(&chat), [""; 0]);
    user.run(&format!("{audit} --notify-on warn")).exits(0);
    let [text] = &texts(&chat)[..] else { panic!("not one message") };
    let parts = ["1 new finding", "⚠️ `node/n2`", " UTC. ", &remedy, "Report: https://reports.example.com/k"];
    assert!(parts.iter().all(|part| text.contains(part)), "{text}");
    user.run(&format!("{audit} --notify-on info")).exits(2).says("fail, warn, unknown");
}

#[test]
#[ignore = "needs Alertmanager"]
fn alertmanager_routes_a_finding_once_and_resolves_it() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let pager = chat();
    let alertmanager = Alertmanager::start("127.0.0.1", &pager.url);
    let user = User::of(&cluster);
    let audit =
        format!("{AUDIT} --alertmanager-url {}/ --report-url https://reports.example.com/", alertmanager.url);
    let next_page = || wait_for("a page", 60, || pager.take().pop()).body;

    user.run(&audit).exits(0);
    let page = next_page();
    let labels = json!({"alertname": "KeelwatchFinding", "audit": "clock", "cluster": "fake", "code": "clock.node-skew",
        "severity": "critical", "subject": "node/n2"});
    let alert = &page["alerts"][0];
    assert!(page["status"] == "firing" && alert["labels"] == labels, "{page}");
    assert!(
        alert["generatorURL"] == "https://reports.example.com/" && alert["annotations"]["remedy"] != "",
        "{page}"
    );

    user.run(&audit).exits(0);
    user.run(&format!("{audit} {LENIENT}")).exits(0);
    let page = next_page();
    assert!(page["status"] == "resolved" && page["alerts"][0]["startsAt"] == alert["startsAt"], "{page}");

    drop(alertmanager);
    user.run(&audit).exits(2).says("did not reach Alertmanager");
}
