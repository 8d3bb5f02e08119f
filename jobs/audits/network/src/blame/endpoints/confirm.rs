//! Picks the failures of endpoints that noise does not explain.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    model::{EdgeRef, HostId, Sweep},
    rate::{Measure, Pooled, Rate, needed_evidence},
    tally::State,
};

pub struct Failure {
    pub at: EdgeRef,
    /// It counts only together with those of other nodes.
    pub is_spread: bool,
}

/// `edges` are not clean, and have no other explanation.
pub fn beyond_noise(sweep: &Sweep, edges: &[EdgeRef]) -> Vec<Failure> {
    // All Services take the same path through a node.
    let mut by_source: BTreeMap<(HostId, Option<&str>), Vec<EdgeRef>> = BTreeMap::new();
    for at in edges {
        let subject =
            sweep.target(*at).filter(|target| !target.is_cluster_ip).map(|target| target.subject.as_str());
        by_source.entry((sweep.edge(*at).1.src, subject)).or_default().push(*at);
    }
    let mut failures = Vec::new();
    let mut by_target: BTreeMap<(usize, u32), BTreeSet<usize>> = BTreeMap::new();
    for edges in by_source.into_values() {
        let has_an_outage = edges.iter().any(|at| sweep.tally(*at).state == State::Failed);
        if has_an_outage || has_a_rate(sweep, &edges) {
            failures.extend(edges.into_iter().map(|at| Failure { at, is_spread: false }));
        } else {
            for at @ (job, edge) in edges {
                by_target.entry((job, sweep.edge(at).1.dest)).or_default().insert(edge);
            }
        }
    }
    for ((job, dest), edges) in by_target {
        if is_spread_over_the_nodes(sweep, job, dest, &edges) {
            failures.extend(edges.into_iter().map(|edge| Failure { at: (job, edge), is_spread: true }));
        }
    }
    failures
}

/// Whether one node's edges fail or are slow more often than noise explains, apart from their outages.
pub fn has_a_rate(sweep: &Sweep, edges: &[EdgeRef]) -> bool {
    let suspects = sweep.jobs.iter().filter(|job| job.mesh().is_none()).map(|job| job.edges.len()).sum();
    Measure::ALL.into_iter().any(|measure| {
        let mut pool = Pooled::default();
        edges.iter().for_each(|at| pool.add(sweep.jobs[at.0].check, measure.of(sweep.tally(*at))));
        pool.evidence(measure) >= needed_evidence(suspects)
    })
}

/// The tries of every node count, but only the hits of `suspects`, which are positions among the job's edges.
fn is_spread_over_the_nodes(sweep: &Sweep, job: usize, dest: u32, suspects: &BTreeSet<usize>) -> bool {
    let job = &sweep.jobs[job];
    Measure::ALL.into_iter().any(|measure| {
        let edges = job.edges.iter().enumerate().filter(|(_, edge)| edge.dest == dest);
        let rates = edges.map(|(index, edge)| (suspects.contains(&index), measure.of(&edge.tally)));
        let counted = rates.filter(|(is_suspect, rate)| *is_suspect || rate.hits == 0);
        let rate = counted.fold(Rate::default(), |sum, (_, rate)| sum + rate);
        rate.evidence(measure.noise(job.check)) >= needed_evidence(sweep.jobs.len())
    })
}
