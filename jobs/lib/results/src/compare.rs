//! What changed between two sets of findings.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use crate::{Baseline, Finding, Key, Name, Run, Severity, Sighting};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    New,
    Worse,
    Better,
    Resolved,
    /// The later side did not measure the finding's subject, or used a different scope.
    Unmeasured,
    Unchanged,
}

#[derive(Debug, Serialize)]
pub struct Change {
    pub cluster: Name,
    pub change: ChangeKind,
    /// Its severity on the earlier side.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub was: Option<Severity>,
    /// The finding from the later side, or else from the earlier side.
    #[serde(flatten)]
    pub finding: Finding,
}

/// One cluster at one time.
#[derive(Debug, Clone)]
pub enum Side {
    Runs(Vec<Run>),
    Accepted(Baseline),
}

impl ChangeKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::Worse => "worse",
            Self::Better => "better",
            Self::Resolved => "resolved",
            Self::Unmeasured => "unmeasured",
            Self::Unchanged => "unchanged",
        }
    }
}

impl Side {
    pub fn baseline(&self) -> Baseline {
        Baseline::of(self.findings().values().map(|(finding, _)| finding))
    }

    fn findings(&self) -> BTreeMap<Key, (Finding, Option<&Run>)> {
        match self {
            // Runs list the worst finding first. They are reversed here, because the map keeps the last entry
            // for each key.
            Self::Runs(runs) => runs
                .iter()
                .flat_map(|run| run.findings.iter().rev().map(move |f| (f.key(), (f.clone(), Some(run)))))
                .collect(),
            Self::Accepted(baseline) => baseline
                .0
                .iter()
                .map(|(key, severity)| (key.clone(), (Finding::bare(key, *severity), None)))
                .collect(),
        }
    }
}

pub fn changes(cluster: &Name, before: &Side, after: &Side) -> Vec<Change> {
    let mut earlier = before.findings();
    let change = |change, was, finding| Change { cluster: cluster.clone(), change, was, finding };
    let mut changes = Vec::new();
    for (key, (finding, _)) in after.findings() {
        let was = earlier.remove(&key).map(|(finding, _)| finding.severity);
        let kind = match was {
            None => ChangeKind::New,
            Some(was) if was < finding.severity => ChangeKind::Worse,
            Some(was) if was > finding.severity => ChangeKind::Better,
            Some(_) => ChangeKind::Unchanged,
        };
        changes.push(change(kind, was, finding));
    }
    let links =
        || earlier.keys().map(|key| key.subject.as_str()).filter(|subject| subject.starts_with("link/"));
    let later: Vec<_> = match after {
        Side::Runs(runs) => runs.iter().map(|run| (run, Sighting::of(run, links()))).collect(),
        Side::Accepted(_) => Vec::new(),
    };
    for (key, (finding, found_by)) in &earlier {
        let is_resolved = matches!(after, Side::Accepted(_))
            || later.iter().any(|(run, sighting)| match key.subject.strip_prefix("job/") {
                Some(job) => run.job.as_str() == job,
                None if run.job.as_str() != key.job() => false,
                None => sighting.rules_out(&key.subject, found_by.map_or(&run.scope, |run| &run.scope)),
            });
        let kind = if is_resolved { ChangeKind::Resolved } else { ChangeKind::Unmeasured };
        changes.push(change(kind, Some(finding.severity), finding.clone()));
    }
    changes.sort_by_key(|change| (change.change, Reverse(change.finding.severity)));
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::run;

    #[test]
    fn every_finding_of_either_side_gets_one_kind() {
        let before = run(
            0,
            &[
                "warn clock.step node/a",
                "fail clock.step node/b",
                "warn clock.step node/c",
                "warn clock.step node/d",
                "warn clock.step apiserver",
            ],
        );
        let after = run(
            1,
            &[
                "fail clock.step node/a",
                "warn clock.step node/b",
                "warn clock.step node/c",
                "warn clock.step node/e",
            ],
        );
        let name = before.cluster.clone();
        let before = Side::Runs(vec![before]);
        let after = Side::Runs(vec![after]);
        for before in [Side::Accepted(before.baseline()), before] {
            let lines: Vec<_> = changes(&name, &before, &after)
                .iter()
                .map(|c| format!("{} {}", c.change.as_str(), c.finding.subject))
                .collect();
            assert_eq!(
                lines,
                [
                    "new node/e",
                    "worse node/a",
                    "better node/b",
                    "resolved node/d",
                    "unmeasured apiserver",
                    "unchanged node/c"
                ]
            );
        }
    }
}
