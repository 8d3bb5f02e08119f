//! Decides which failures to send notifications for, so that each start and each end is announced once.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Finding, Key, Name, Run, SCHEMA_VERSION, Scope, Sighting, Status, finding_history::LAPSE};

/// `CLUSTER/JOB/notified.json`: the failures whose start has been announced, and whose end has not.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Notified {
    schema: u32,
    /// The run that last changed this.
    as_of: Option<(Timestamp, Name)>,
    failures: Vec<NotifiedFailure>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct NotifiedFailure {
    #[serde(flatten)]
    key: Key,
    scope: Scope,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    unmeasured_since: Option<Timestamp>,
}

#[derive(Debug, Default)]
pub struct News {
    pub started: Vec<Finding>,
    pub ended: Vec<Key>,
}

impl Notified {
    pub fn path(run: &Run) -> String {
        format!("{}/{}/notified.json", run.cluster, run.job)
    }

    /// Returns whichever of the two copies was changed last.
    pub fn or_later(self, other: Self) -> Self {
        if other.as_of > self.as_of { other } else { self }
    }

    /// Returns what to announce for this run, and the state to store after announcing it.
    pub fn after(&self, run: &Run) -> (News, Self) {
        let mut news = News::default();
        if run.scope.is_partial() || self.as_of.as_ref().is_some_and(|(at, name)| (*at, name) > run.order()) {
            return (news, self.clone());
        }
        let sighting = Sighting::of(run, self.failures.iter().map(|failure| failure.key.subject.as_str()));
        let mut failures = Vec::new();
        for failure in &self.failures {
            let since = failure.unmeasured_since.unwrap_or(run.started);
            match run.findings.iter().find(|finding| finding.key() == failure.key) {
                Some(finding) if finding.waiver.is_some() || finding.status() == Status::Fail => {}
                // A fault that comes and goes has not ended, even if this run's last probes worked.
                _ if sighting.saw_failures(&failure.key.subject) => {
                    failures.push(NotifiedFailure { unmeasured_since: None, ..failure.clone() })
                }
                // An `unknown` finding does not show that a failure has ended, just as a missing measurement
                // does not.
                found
                    if found.is_some_and(|finding| finding.status() != Status::Unknown)
                        || found.is_none() && sighting.rules_out(&failure.key.subject, &failure.scope) =>
                {
                    news.ended.push(failure.key.clone())
                }
                _ if run.started.duration_since(since) >= LAPSE => {}
                _ => failures.push(NotifiedFailure { unmeasured_since: Some(since), ..failure.clone() }),
            }
        }
        for finding in run.findings.iter().filter(|finding| finding.status() == Status::Fail) {
            let key = finding.key();
            news.started.extend(self.failures.iter().all(|known| known.key != key).then(|| finding.clone()));
            failures.push(NotifiedFailure { key, scope: run.scope.clone(), unmeasured_since: None });
        }
        let changed = Self { schema: SCHEMA_VERSION, as_of: Some((run.started, run.run.clone())), failures };
        (news, if changed.failures == self.failures { self.clone() } else { changed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::run;

    #[test]
    fn a_failure_is_told_once_when_it_starts_and_once_when_it_ends() {
        let fails = ["fail clock.node-skew node/w1"];
        let warns = ["warn clock.node-skew node/w1"];
        let mut state = Notified::default();
        for (run, expected) in [
            (run(0, &warns), (0, 0)),
            (run(1, &fails), (1, 0)),
            (run(2, &fails), (0, 0)),
            (Run { measured: vec![], ..run(3, &[]) }, (0, 0)),
            (run(4, &fails), (0, 0)),
            (run(6, &warns), (0, 1)),
            (run(5, &fails), (0, 0)),
            (run(7, &fails), (1, 0)),
            (run(8, &[]), (0, 1)),
            (run(9, &[]), (0, 0)),
        ] {
            let (news, next) = state.after(&run);
            assert_eq!((news.started.len(), news.ended.len()), expected, "{}", run.started);
            state = next;
        }
    }

    #[test]
    fn a_link_that_still_drops_now_and_then_is_not_told_to_have_recovered() {
        let sweep = |hour, findings: &[&str], failing: &[&str]| Run {
            job: Name::resembling(crate::network::JOB),
            data: serde_json::json!({"failing_subjects": failing}).into(),
            ..run(hour, findings)
        };
        let ends = ["node/a", "node/b"];
        let mut state = Notified::default();
        for (run, expected) in [
            (sweep(0, &["fail network.link link/a/b"], &ends), (1, 0)),
            (sweep(1, &["warn network.link link/a/b"], &ends), (0, 0)),
            (sweep(2, &["warn network.loss link/b/a"], &ends), (0, 0)),
            (sweep(3, &[], &[]), (0, 1)),
        ] {
            let (news, next) = state.after(&run);
            assert_eq!((news.started.len(), news.ended.len()), expected, "{}", run.started);
            state = next;
        }
    }
}
