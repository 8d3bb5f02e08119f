//! Reduces failed probes to the fewest causes. It does no I/O.
//!
//! `partial` finds where tries fail or are slow at a rate above the noise. For paths on which nothing gets through,
//! `evidence` turns probes into one-way paths that work or fail, `suspects` lists what could explain each failure,
//! and `cover` picks the fewest that explain them all. `endpoints` comes last, and looks only at failures that those
//! causes do not explain.

mod causes;
mod cover;
mod coverage;
mod endpoints;
mod evidence;
mod partial;
#[cfg(test)]
pub mod simulated;
mod suspects;
#[cfg(test)]
mod tests;
mod totals;
mod wording;

use std::collections::BTreeMap;

use keelwatch_results::{
    Finding, Severity,
    network::{ErrorClass, Network},
};

pub use self::coverage::reasons;
use self::{causes::Cause, evidence::Symptom, suspects::Culprit};
use crate::{
    model::{EdgeRef, HostId, Sweep},
    rate::Measure,
};

#[derive(Debug)]
pub struct Explained {
    pub finding: Finding,
    /// The severity while the fault lasted. The finding has a lower one once it has ended.
    pub worst: Severity,
    pub edges: Vec<EdgeRef>,
    /// The node at fault and its networks, if the cause is one node.
    pub node: Option<(HostId, Vec<Network>)>,
}

impl From<Finding> for Explained {
    fn from(finding: Finding) -> Self {
        Self { worst: finding.severity, finding, edges: Vec::new(), node: None }
    }
}

pub fn explain(sweep: &Sweep) -> Vec<Explained> {
    let causes = faults_between_nodes(sweep);
    let mut explained: Vec<_> = causes.iter().map(|cause| wording::describe(sweep, cause)).collect();
    explained.extend(wrong_peers(sweep));
    explained.extend(sweep.node_findings.iter().cloned().map(Explained::from));
    endpoints::explain(sweep, &causes, &mut explained);
    wording::join_filter_notes(&mut explained);
    coverage::explain(sweep, &mut explained);
    explained
}

/// A high rate of loss gives some edges an outage by chance, and an outage that begins or ends during a pass looks
/// like loss. Either way, that is one cause.
fn faults_between_nodes(sweep: &Sweep) -> Vec<Cause> {
    let partial: Vec<_> =
        Measure::ALL.into_iter().flat_map(|measure| partial::find(sweep, measure)).collect();
    let by_chance = partial.iter().flat_map(|cause| &cause.chance_outages).copied().collect();
    let mut causes: Vec<_> =
        Symptom::TOTAL.into_iter().flat_map(|symptom| causes::find(sweep, symptom, &by_chance)).collect();
    let total = causes.len();
    for cause in partial {
        match causes[..total].iter_mut().find(|outage| outage.includes(sweep, &cause)) {
            Some(outage) => outage.probes.extend(cause.probes),
            None => causes.push(cause),
        }
    }
    fold_pings_into_loss(&mut causes);
    causes
}

/// Ping has no ports, so a bond or an ECMP group sends all of a link's pings one way. If that way is the dead one, they
/// are all lost while the other probes lose only a share.
fn fold_pings_into_loss(causes: &mut Vec<Cause>) {
    for index in (0..causes.len()).rev() {
        let (Symptom::Icmp, link @ Culprit::Link(a, b)) = (causes[index].symptom, causes[index].culprit)
        else {
            continue;
        };
        let places = [link, Culprit::Node(a), Culprit::Node(b)];
        let is_its_loss = |cause: &Cause| cause.symptom == Symptom::Loss && places.contains(&cause.culprit);
        if let Some(loss) = causes.iter().position(is_its_loss) {
            let pings = std::mem::take(&mut causes[index].probes);
            causes[loss].probes.extend(pings);
            causes.remove(index);
        }
    }
}

/// The destination address is at fault, whichever node probed it.
fn wrong_peers(sweep: &Sweep) -> Vec<Explained> {
    let mut by_host: BTreeMap<HostId, Vec<EdgeRef>> = BTreeMap::new();
    for (at, job, edge) in sweep.edges() {
        if job.mesh().is_some() && edge.tally.class() == Some(ErrorClass::WrongPeer) {
            by_host.entry(edge.dest).or_default().push(at);
        }
    }
    by_host.into_iter().map(|(host, edges)| wording::wrong_peer(sweep, host, edges)).collect()
}
