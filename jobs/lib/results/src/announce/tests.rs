use serde_json::json;

use super::*;
use crate::{
    decode_document, network,
    testing::{hour, run},
};

const FAILS: [&str; 1] = ["fail clock.node-skew node/w1"];
const WARNS: [&str; 1] = ["warn clock.node-skew node/w1"];

/// Each run must give its number of starts and of ends. The state goes through JSON, as it does between Jobs.
#[track_caller]
fn expect(level: Status, steps: impl IntoIterator<Item = (Run, (usize, usize))>) -> Notified {
    steps.into_iter().enumerate().fold(Notified::default(), |state, (step, (run, expected))| {
        let (news, next) = state.after(&run, level);
        assert_eq!((news.started.len(), news.ended.len()), expected, "step {step}: {news:#?}");
        decode_document(json!(next).to_string().as_bytes()).unwrap()
    })
}

fn second(number: i64) -> Timestamp {
    hour(0) + SignedDuration::from_secs(number)
}

/// A watch at the second `now`, with one failure that has ended at `until`, or is open.
fn watch(now: i64, fault: &str, until: Option<i64>) -> Run {
    let severity = if until.is_some() { "warn" } else { "fail" };
    let mut run = run(0, &[&format!("{severity} {fault}")]);
    let Key { code, subject } = run.findings[0].key();
    run.findings[0].until = until.map(second);
    let incident =
        json!({"code": code, "subject": subject, "severity": "fail", "started": second(0), "evidence": ""});
    let data = json!({"incidents": [incident], "failing_subjects": [subject]}).into();
    Run { job: Name::resembling(network::JOB), updated: Some(second(now)), data, ..run }
}

#[test]
fn a_failure_is_told_once_when_it_starts_and_once_when_it_ends() {
    expect(
        Status::Fail,
        [
            (run(0, &WARNS), (0, 0)),
            (run(1, &FAILS), (1, 0)),
            (run(2, &FAILS), (0, 0)),
            (Run { measured: vec![], ..run(3, &[]) }, (0, 0)),
            (run(4, &FAILS), (0, 0)),
            (run(6, &WARNS), (0, 1)),
            (run(5, &FAILS), (0, 0)),
            (run(17, &FAILS), (1, 0)),
            (run(18, &[]), (0, 1)),
            (run(19, &[]), (0, 0)),
        ],
    );
}

#[test]
fn a_failure_that_keeps_returning_is_told_twice_and_resolved_when_it_stays_away() {
    let flaps = (3..20).map(|at| (run(at, if at % 2 == 0 { &FAILS } else { &[] }), (0, 0)));
    let start = [(run(0, &FAILS), (1, 0)), (run(1, &[]), (0, 1)), (run(2, &FAILS), (1, 0))];
    expect(
        Status::Fail,
        start.into_iter().chain(flaps).chain([(run(20, &[]), (0, 0)), (run(21, &[]), (0, 1))]),
    );
}

#[test]
fn the_level_lets_a_warning_through_and_a_worse_severity_is_told_again() {
    let state =
        expect(Status::Warn, [(run(0, &WARNS), (1, 0)), (run(1, &WARNS), (0, 0)), (run(2, &FAILS), (1, 0))]);
    let alerts = Vec::from_iter(state.alerts().map(|(alert, end)| (alert.severity, end)));
    assert_eq!(alerts, [(Severity::Fail, None), (Severity::Warn, Some(hour(2)))]);
    let unknown = ["unknown clock.node-skew node/w1"];
    expect(Status::Warn, [(run(0, &unknown), (0, 0))]);
    expect(Status::Unknown, [(run(0, &unknown), (1, 0)), (run(1, &[]), (0, 1))]);
}

#[test]
fn a_link_that_still_drops_now_and_then_is_not_told_to_have_recovered() {
    let sweep = |hour, findings: &[&str], failing: &[&str]| Run {
        job: Name::resembling(network::JOB),
        data: json!({"failing_subjects": failing}).into(),
        ..run(hour, findings)
    };
    let ends = ["node/a", "node/b"];
    expect(
        Status::Fail,
        [
            (sweep(0, &["fail network.link link/a/b"], &ends), (1, 0)),
            (sweep(1, &["warn network.link link/a/b"], &ends), (0, 0)),
            (sweep(2, &["warn network.loss link/b/a"], &ends), (0, 0)),
            (sweep(3, &[], &[]), (0, 1)),
        ],
    );
}

#[test]
fn a_watch_tells_a_link_that_is_down_20_s_in_each_minute_once() {
    let link = |now, until| watch(now, "network.link link/a/b", until);
    let minute = |at| [(link(at, None), (usize::from(at == 0), 0)), (link(at + 55, Some(at + 20)), (0, 0))];
    let calm =
        [(link(649, Some(560)), (0, 0)), (link(650, Some(560)), (0, 1)), (link(700, Some(560)), (0, 0))];
    expect(Status::Fail, (0..600).step_by(60).flat_map(minute).chain(calm));
}

#[test]
fn a_dead_node_is_one_alert_under_both_of_its_codes() {
    let down = "network.node-down node/w1";
    expect(
        Status::Fail,
        [
            (watch(10, "network.node-unreachable node/w1", None), (1, 0)),
            (watch(50, down, None), (0, 0)),
            (watch(200, down, Some(100)), (0, 1)),
            (watch(230, down, Some(100)), (0, 0)),
        ],
    );
}

#[test]
fn a_fault_that_was_over_before_it_could_be_told_is_still_told_once() {
    let link = |now| watch(now, "network.link link/a/b", Some(30));
    expect(
        Status::Fail,
        [(link(300), (1, 0)), (link(330), (0, 0)), (link(400), (0, 0)), (link(430), (0, 0))],
    );

    let first = run(0, &FAILS);
    let unsent =
        Notified::default().after_failing_to_send(&Notified::default().after(&first, Status::Fail).0, &first);
    let (news, state) = unsent.after(&run(1, &[]), Status::Fail);
    assert_eq!(
        Vec::from_iter(news.started.iter().map(|it| (it.since, it.until))),
        [(Some(hour(0)), Some(hour(1)))]
    );
    let (news, _) = state.after(&run(2, &[]), Status::Fail);
    assert!(news.started.is_empty() && news.ended.is_empty());
}

#[test]
fn a_record_of_the_first_release_is_continued() {
    let old = json!({"schema": 1, "as_of": [hour(0), "a"],
        "failures": [{"code": "clock.node-skew", "subject": "node/w1", "scope": {"sources": ["leases"]}}]});
    let state: Notified = decode_document(old.to_string().as_bytes()).unwrap();
    assert_eq!(state.after(&run(1, &FAILS), Status::Fail).1, state);
    assert_eq!(state.after(&run(1, &[]), Status::Fail).0.ended.len(), 1);
}
