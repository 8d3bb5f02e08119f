//! What changed in a cluster, and which findings began soon afterwards.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Finding, Run, network::NetworkData, text};

/// A finding that starts later than this after a change is not connected with it.
const SOON: SignedDuration = SignedDuration::from_mins(15);
/// Of a finding with no start of its own, it is only known that it began after the previous run.
const MAX_TIME_BETWEEN_RUNS: SignedDuration = SignedDuration::from_hours(25);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ClusterChange {
    pub kind: ChangeKind,
    /// When it began; or, with `not_before`, when it was first seen.
    pub at: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// The commit, the rotation, the new version or the new boot ID.
    pub to: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Reboot,
    Kubelet,
    Kernel,
    Deploy,
    Rotation,
}

/// What a node runs, as its kubelet reports it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NodeSystem {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kubelet: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kernel: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub boot_id: String,
}

impl NodeSystem {
    /// `between` are the times at which `self` and `new` were seen.
    pub fn changes_to(&self, new: &Self, node: &str, [not_before, at]: [Timestamp; 2]) -> Vec<ClusterChange> {
        let parts = [
            (ChangeKind::Reboot, &self.boot_id, &new.boot_id),
            (ChangeKind::Kubelet, &self.kubelet, &new.kubelet),
            (ChangeKind::Kernel, &self.kernel, &new.kernel),
        ];
        let changed =
            parts.into_iter().filter(|(_, from, to)| from != to && !from.is_empty() && !to.is_empty());
        let change = |(kind, from, to): (_, &String, &String)| ClusterChange {
            kind,
            at,
            not_before: Some(not_before),
            node: Some(node.to_owned()),
            from: Some(from.clone()),
            to: to.clone(),
        };
        changed.map(change).collect()
    }
}

impl ClusterChange {
    /// Returns text such as "the deploy of 3f9a1c2".
    pub fn describe(&self) -> String {
        let Self { node, from, to, .. } = self;
        let [node, from] = [node, from].map(|text| text.as_deref().unwrap_or_default());
        match self.kind {
            ChangeKind::Deploy => format!("the deploy of {to}"),
            ChangeKind::Rotation => format!("the start of the rotation {to}"),
            ChangeKind::Reboot => format!("a reboot of {node}"),
            ChangeKind::Kubelet => format!("the change of the kubelet on {node} from {from} to {to}"),
            ChangeKind::Kernel => format!("the change of the kernel on {node} from {from} to {to}"),
        }
    }

    fn concerns(&self, subject: &str) -> bool {
        let mut parts = subject.split('/');
        let named = match parts.next() {
            Some("node") => 1,
            Some("link") => 2,
            _ => 0,
        };
        self.node.as_deref().is_none_or(|node| parts.take(named).any(|name| name == node))
    }
}

/// Adds to `run` the changes that could bear on it, and to each finding the change that came just before it.
///
/// `recorded` are the deploys and rotations, and `previous` is the job's last stored run.
pub fn note(run: &mut Run, recorded: &[ClusterChange], previous: Option<&Run>) {
    let previous = previous.filter(|previous| {
        previous.run != run.run && run.started.duration_since(previous.finished) <= MAX_TIME_BETWEEN_RUNS
    });
    let from = previous.map_or(run.started, |previous| previous.finished.min(run.started)) - SOON;
    let node_changes = previous.map(|previous| changes_of_nodes(previous, run)).unwrap_or_default();
    run.changes.extend(node_changes);
    run.changes.extend(recorded.iter().filter(|change| (from..=run.finished).contains(&change.at)).cloned());
    run.changes.sort_by_key(|change| (change.at, change.kind));

    for finding in run.findings.iter_mut().filter(|finding| finding.counts()) {
        let earlier =
            previous.and_then(|previous| previous.findings.iter().find(|it| it.key() == finding.key()));
        let carried = earlier.filter(|it| it.since == finding.since).and_then(|it| it.coincidence.clone());
        finding.coincidence = carried.or_else(|| match (finding.since, previous, earlier) {
            (Some(since), ..) => before_its_start(finding, since, &run.changes),
            (None, Some(previous), None) => {
                between_the_runs(finding, [previous.finished, run.started], &run.changes)
            }
            _ => None,
        });
        finding.message.extend(finding.coincidence.as_ref().map(|sentence| format!(". {sentence}")));
    }
}

fn changes_of_nodes(previous: &Run, run: &Run) -> Vec<ClusterChange> {
    let [before, now] = [previous, run].map(NetworkData::nodes_of);
    let before: HashMap<_, _> = before.iter().map(|node| (&node.name, &node.system)).collect();
    let between = [previous.finished.min(run.started), run.started];
    // A watch has already noted what changed while it ran.
    let is_new = |change: &ClusterChange| {
        run.changes.iter().all(|it| (&it.node, &it.to) != (&change.node, &change.to))
    };
    let changes = now
        .iter()
        .filter_map(|node| Some(before.get(&node.name)?.changes_to(&node.system, &node.name, between)));
    changes.flatten().filter(is_new).collect()
}

fn before_its_start(finding: &Finding, since: Timestamp, changes: &[ClusterChange]) -> Option<String> {
    let is_near = |change: &&ClusterChange| {
        (change.not_before.unwrap_or(change.at)..=change.at + SOON).contains(&since)
    };
    let change = changes.iter().filter(is_near).rfind(|change| change.concerns(&finding.subject))?;
    let is_timed =
        change.at <= since && change.not_before.is_none_or(|from| change.at.duration_since(from) < SOON);
    Some(match is_timed {
        true => format!("It started {} after {}", text::time_between(change.at, since), change.describe()),
        false => format!("It started around the time of {}", change.describe()),
    })
}

fn between_the_runs(
    finding: &Finding,
    [from, to]: [Timestamp; 2],
    changes: &[ClusterChange],
) -> Option<String> {
    let change = changes
        .iter()
        .rfind(|change| (from..=to).contains(&change.at) && change.concerns(&finding.subject))?;
    Some(match change.not_before {
        None => {
            format!("It was first found {} after {}", text::time_between(change.at, to), change.describe())
        }
        Some(_) => format!("It was first found by the first run after {}", change.describe()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        Name,
        testing::{hour, run},
    };

    const SKEW: &str = "fail clock.node-skew node/w1";

    fn deploy(at: Timestamp) -> ClusterChange {
        ClusterChange {
            kind: ChangeKind::Deploy,
            at,
            not_before: None,
            node: None,
            from: None,
            to: "3f9a1c2".into(),
        }
    }

    fn coincidences(mut run: Run, recorded: &[ClusterChange], previous: Option<&Run>) -> Vec<Option<String>> {
        note(&mut run, recorded, previous);
        run.findings.into_iter().map(|finding| finding.coincidence).collect()
    }

    #[test]
    fn only_a_change_shortly_before_the_start_is_named() {
        for (seconds_before, expected) in
            [(40, Some("It started 40 s after the deploy of 3f9a1c2")), (-1, None), (16 * 60, None)]
        {
            let mut run = run(2, &[SKEW]);
            let since = hour(2) - SignedDuration::from_mins(5);
            run.findings[0].since = Some(since);
            let recorded = [deploy(since - SignedDuration::from_secs(seconds_before))];
            assert_eq!(coincidences(run, &recorded, None), [expected.map(str::to_owned)]);
        }
    }

    #[test]
    fn a_finding_with_no_start_must_be_new_and_keeps_its_coincidence() {
        let recorded = [deploy(hour(2) - SignedDuration::from_mins(12))];
        assert_eq!(coincidences(run(2, &[SKEW]), &recorded, None), [None]);
        assert_eq!(coincidences(run(2, &[SKEW]), &recorded, Some(&run(1, &[SKEW]))), [None]);
        let mut first = run(2, &[SKEW]);
        note(&mut first, &recorded, Some(&run(1, &[])));
        assert_eq!(
            first.findings[0].message,
            "What was found. It was first found 12 min after the deploy of 3f9a1c2"
        );
        assert_eq!(
            coincidences(run(3, &[SKEW]), &recorded, Some(&first)),
            [first.findings[0].coincidence.clone()]
        );
    }

    #[test]
    fn a_new_kernel_is_named_only_for_its_own_node() {
        let sweep = |at, findings: &[&str], kernel: &str| Run {
            job: Name::resembling(crate::network::JOB),
            data: json!({"nodes": [{"name": "w1", "kernel": kernel, "boot_id": kernel}, {"name": "w2"}]})
                .into(),
            ..run(at, findings)
        };
        let now = sweep(2, &["fail network.link link/w2/w1", "fail network.mtu node/w2"], "6.8");
        let named =
            "It was first found by the first run after the change of the kernel on w1 from 6.1 to 6.8";
        assert_eq!(coincidences(now, &[], Some(&sweep(1, &[], "6.1"))), [Some(named.to_owned()), None]);
    }
}
