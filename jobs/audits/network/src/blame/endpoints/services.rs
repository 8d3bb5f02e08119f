//! Connections to Services that fail or stall in part, on some nodes or on all.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    confirm::{Failure, has_a_rate},
    is_of_the_path, wording,
};
use crate::{
    blame::Explained,
    model::{EdgeRef, HostId, Sweep},
};

/// More nodes than this have a fault of the whole cluster.
const MAX_NODES: usize = 3;

/// The Services in `failing` have bad backends, so their failures say nothing about the nodes.
pub fn take_partial_faults(
    sweep: &Sweep,
    failures: &mut Vec<Failure>,
    failing: &[&str],
    explained: &mut Vec<Explained>,
) {
    let is_to_a_service = |failure: &&Failure| {
        sweep.target(failure.at).is_some_and(|to| to.is_cluster_ip && !failing.contains(&to.subject.as_str()))
            && sweep.tally(failure.at).class().is_some_and(is_of_the_path)
    };
    let mut by_node: BTreeMap<HostId, Vec<EdgeRef>> = BTreeMap::new();
    let mut spread = Vec::new();
    for failure in failures.iter().filter(is_to_a_service) {
        match failure.is_spread {
            true => spread.push(failure.at),
            false => by_node.entry(sweep.source(failure.at).0).or_default().push(failure.at),
        }
    }
    by_node.retain(|_, edges| has_a_rate(sweep, edges));
    let taken: BTreeSet<_> = by_node.values().flatten().chain(&spread).copied().collect();
    failures.retain(|failure| !taken.contains(&failure.at));

    let is_common = by_node.len() > MAX_NODES || by_node.len() > 1 && by_node.len() * 2 > sweep.hosts.len();
    if is_common || !spread.is_empty() {
        explained.push(wording::service(sweep, None, taken.into_iter().collect()));
    } else {
        explained.extend(by_node.into_iter().map(|(host, edges)| wording::service(sweep, Some(host), edges)));
    }
}
