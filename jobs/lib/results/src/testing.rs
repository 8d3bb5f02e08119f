//! One-line constructors of runs and findings, for the tests of every crate.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::{Finding, Name, Outcome, Run, Scope};

pub fn hour(number: i64) -> Timestamp {
    Timestamp::constant(1_767_225_600, 0) + SignedDuration::from_hours(number)
}

/// Parses a line such as "fail clock.node-skew node/w1".
pub fn finding(line: &str) -> Finding {
    let mut words = line.splitn(3, ' ');
    let mut next = || words.next().expect("a finding is a severity, a code and a subject");
    let severity = serde_json::from_value(json!(next())).expect("a finding starts with its severity");
    Finding::new(next(), severity, next(), "What was found", "What to do.")
}

/// A clock audit of the cluster `prod` that measured every node.
pub fn run(at_hour: i64, findings: &[&str]) -> Run {
    let outcome = Outcome {
        job: crate::clock::JOB,
        started: hour(at_hour),
        finished: hour(at_hour),
        scope: Scope { sources: vec!["leases".to_owned()], ..Scope::default() },
        measured: vec!["node/*".to_owned()],
        findings: findings.iter().copied().map(finding).collect(),
        data: json!({"nodes": []}),
        judged: Vec::new(),
        skipped: Vec::new(),
        trouble: None,
    };
    Run::new(Name::resembling("prod"), None, outcome, 0)
}
