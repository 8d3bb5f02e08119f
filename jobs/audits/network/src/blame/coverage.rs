//! Findings for what the sweep could not see.

use std::collections::BTreeMap;

use keelwatch_results::{
    Finding, Severity,
    text::{count, some_of},
};

use super::Explained;
use crate::model::{Gap, GapKind, Sweep};

const CODE: &str = "network.not-covered";
/// If more nodes than this have the same reason, they share one cause, such as an image that cannot be
/// pulled.
const MAX_ALIKE: usize = 3;

pub fn explain(sweep: &Sweep, explained: &mut Vec<Explained>) {
    let mut by_reason: BTreeMap<(GapKind, String), Vec<&str>> = BTreeMap::new();
    for (host, (kind, reason)) in reasons(sweep) {
        // keelwatch cannot reach the agent on a node that is cut off either. That is the same fault.
        let subject = format!("node/{host}");
        let is_blamed = explained
            .iter()
            .any(|other| other.finding.subject == subject && other.finding.severity == Severity::Fail);
        match kind {
            GapKind::NodeDown => {}
            GapKind::Unresponsive if is_blamed => {}
            _ => by_reason.entry((kind, reason)).or_default().push(host),
        }
    }
    let is_common = |(kind, _): &(GapKind, String), hosts: &mut Vec<&str>| {
        matches!(kind, GapKind::Absent | GapKind::Unresponsive)
            && (hosts.len() > MAX_ALIKE || hosts.len() > 1 && hosts.len() == sweep.hosts.len())
    };
    let common: Vec<_> = by_reason.extract_if(.., is_common).collect();

    let mut findings = Vec::new();
    for ((kind, reason), hosts) in by_reason {
        findings.extend(hosts.into_iter().map(|host| one_node(host, kind, &reason)));
    }
    if let Some(((kind, _), _)) = common.last() {
        let each = common.iter().map(|((_, reason), hosts)| {
            format!("{} ({}): for each, {reason}", count(hosts.len(), "node"), some_of(hosts))
        });
        let message = format!("The sweep did not cover {}", each.collect::<Vec<_>>().join("; nor "));
        findings.push(Finding::new(CODE, Severity::Unknown, "cluster", message, remedy(*kind)));
    }
    findings.extend(sweep.host_network_refused.iter().map(|reason| {
        let message = format!("Agents may not use the host network, so only the pod network was swept: {reason}");
        let remedy = "To sweep the host network, use an agent namespace that allows hostNetwork. To skip it, set \
             --host-network=false.";
        Finding::new(CODE, Severity::Info, "network/host", message, remedy)
    }));
    explained.extend(findings.into_iter().map(Explained::from));
}

/// Returns each host's worst gap. If only one of its two agents has a gap, the reason says which.
pub fn reasons(sweep: &Sweep) -> BTreeMap<&str, (GapKind, String)> {
    let mut by_host: BTreeMap<&str, Vec<&Gap>> = BTreeMap::new();
    sweep.gaps.iter().for_each(|gap| by_host.entry(&gap.host).or_default().push(gap));
    let has_two_networks = sweep.jobs.iter().any(|job| job.from != sweep.jobs[0].from);
    let worst = |gaps: Vec<&Gap>| {
        let gap = gaps.iter().max_by_key(|gap| gap.kind)?;
        let only = gap.network.filter(|_| has_two_networks && gaps.len() == 1);
        Some((
            gap.kind,
            only.map_or(gap.reason.clone(), |network| {
                format!("on the {} network, {}", network.as_str(), gap.reason)
            }),
        ))
    };
    by_host.into_iter().filter_map(|(host, gaps)| Some((host, worst(gaps)?))).collect()
}

fn one_node(host: &str, kind: GapKind, reason: &str) -> Finding {
    let not_swept = format!("{host} was not swept: {reason}");
    let (code, severity, message) = match kind {
        GapKind::Churn => (CODE, Severity::Info, not_swept),
        GapKind::Absent | GapKind::NodeDown => (CODE, Severity::Unknown, not_swept),
        GapKind::Unresponsive => (
            CODE,
            Severity::Unknown,
            format!("{host} was probed by its peers, but could not probe them: {reason}"),
        ),
        GapKind::NoPodNetwork => (
            "network.no-pod-network",
            Severity::Fail,
            format!("New pods on {host} get no network. The agent did not run: {reason}"),
        ),
    };
    Finding::new(code, severity, format!("node/{host}"), message, remedy(kind))
}

fn remedy(kind: GapKind) -> &'static str {
    match kind {
        GapKind::Churn => "No action is needed. The next sweep uses the cluster's current nodes.",
        GapKind::NoPodNetwork => {
            "Check the CNI plugin's pod on the node. If no address is free, release those of pods that are gone, or \
             give the node a larger range."
        }
        GapKind::Absent | GapKind::NodeDown => {
            "Fix the error that stops the agent from running, then run the audit again."
        }
        GapKind::Unresponsive => {
            "Check that the API server can reach the kubelet on port 10250. With --peers, check that this \
             machine can reach the host's agent."
        }
    }
}
