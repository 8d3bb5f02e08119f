//! Reduces failed probes to the fewest causes. It does no I/O.
//!
//! For each symptom, `evidence` turns probes into one-way paths that work or fail, `suspects` lists what
//! could explain each failure, and `cover` picks the fewest that explain them all. Endpoints are checked
//! last, and only for failures that those causes do not explain.

mod causes;
mod cover;
mod coverage;
mod endpoints;
mod evidence;
#[cfg(test)]
pub mod simulated;
mod suspects;
#[cfg(test)]
mod tests;
mod wording;

use std::collections::BTreeMap;

use keelwatch_results::{
    Finding,
    network::{ErrorClass, Network},
};

pub use self::coverage::reasons;
use self::evidence::Symptom;
use crate::{
    model::{EdgeRef, HostId, Sweep},
    tally::State,
};

#[derive(Debug)]
pub struct Explained {
    pub finding: Finding,
    pub edges: Vec<EdgeRef>,
    /// The node at fault and its networks, if the cause is one node.
    pub node: Option<(HostId, Vec<Network>)>,
}

pub fn explain(sweep: &Sweep) -> Vec<Explained> {
    let causes: Vec<_> = Symptom::ALL.into_iter().flat_map(|symptom| causes::find(sweep, symptom)).collect();
    let mut explained: Vec<_> = causes.iter().map(|cause| wording::describe(sweep, cause)).collect();
    explained.extend(wrong_peers(sweep));
    endpoints::explain(sweep, &causes, &mut explained);
    coverage::explain(sweep, &mut explained);
    explained
}

/// The destination address is at fault, whichever node probed it.
fn wrong_peers(sweep: &Sweep) -> Vec<Explained> {
    let mut by_host: BTreeMap<HostId, Vec<EdgeRef>> = BTreeMap::new();
    for (at, job, edge) in sweep.edges() {
        if job.mesh().is_some()
            && edge.tally.state == State::Failed
            && edge.tally.class() == Some(ErrorClass::WrongPeer)
        {
            by_host.entry(edge.dest).or_default().push(at);
        }
    }
    by_host.into_iter().map(|(host, edges)| wording::wrong_peer(sweep, host, edges)).collect()
}
