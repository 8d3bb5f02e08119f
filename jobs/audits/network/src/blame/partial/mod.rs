//! The causes of partial faults between nodes: tries that fail, or are slow, at a rate above the noise.
//!
//! `pools` picks the suspect whose paths stand out most from the others. Its paths are set aside, and the rest is
//! searched again.

mod pools;

use keelwatch_results::network::ErrorClass;

use self::pools::Pools;
use super::{
    causes::Cause,
    evidence::{Layer, Symptom},
    suspects::{self, Culprit},
    totals::Totals,
};
use crate::{
    model::{Edge, EdgeRef, HostId, Job, Sweep},
    rate::{Measure, Rate},
    tally::State,
};

/// Whatever is left after this many causes is one more.
const MAX_CAUSES: usize = 12;
/// An outage is put down to a rate of loss that would cause one at least this often.
const LEAST_CHANCE: f64 = 0.001;

type DirectedPath = (Layer, HostId, HostId);

struct Search<'a> {
    sweep: &'a Sweep,
    measure: Measure,
    /// The jobs between nodes that have any hit, with their positions. The others would only dilute the rates.
    jobs: Vec<(usize, &'a Job)>,
    zones: Vec<String>,
    zone_of: Vec<u32>,
    found: Vec<Culprit>,
}

pub fn find(sweep: &Sweep, measure: Measure) -> Vec<Cause> {
    let has_hits =
        |job: &Job| job.mesh().is_some() && job.edges.iter().any(|edge| rate_of(edge, measure).hits > 0);
    let jobs: Vec<_> = sweep.jobs.iter().enumerate().filter(|(_, job)| has_hits(job)).collect();
    if jobs.is_empty() {
        return Vec::new();
    }
    let (zones, zone_of) = suspects::zones(&sweep.hosts);
    let mut search = Search { sweep, measure, jobs, zones, zone_of, found: Vec::new() };
    while let Some(culprit) = Pools::gather(&search).worst() {
        if search.found.len() == MAX_CAUSES {
            search.found.retain(|culprit| !matches!(culprit, Culprit::Link(..)));
            search.found.push(Culprit::Scattered);
        } else {
            search.found.push(culprit);
        }
    }
    search.found.iter().map(|culprit| search.cause(*culprit)).collect()
}

/// A wrong peer is a finding of its own, however seldom it answers.
fn rate_of(edge: &Edge, measure: Measure) -> Rate {
    let rate = measure.of(&edge.tally);
    if rate.hits > 0 && edge.tally.class() == Some(ErrorClass::WrongPeer) { Rate::default() } else { rate }
}

impl Search<'_> {
    /// Returns the first of the causes found so far that has this edge's path.
    fn culprit_of(&self, edge: &Edge) -> Option<Culprit> {
        self.found.iter().copied().find(|culprit| match *culprit {
            Culprit::Node(host) => edge.src == host || edge.dest == host,
            Culprit::Link(low, high) => ordered(edge.src, edge.dest) == (low, high),
            Culprit::Zones(low, high) => self.zones_of(edge) == (low, high),
            Culprit::Partition | Culprit::Everywhere | Culprit::Scattered => true,
        })
    }

    fn zones_of(&self, edge: &Edge) -> (u32, u32) {
        ordered(self.zone_of[edge.src as usize], self.zone_of[edge.dest as usize])
    }

    /// Tells the two directions of a culprit's paths apart.
    fn is_forward(&self, culprit: Culprit, src: HostId, dest: HostId) -> bool {
        match culprit {
            Culprit::Node(host) => dest == host,
            Culprit::Zones(low, _) => self.zone_of[src as usize] == low,
            Culprit::Link(..) => src < dest,
            Culprit::Partition | Culprit::Everywhere | Culprit::Scattered => true,
        }
    }

    fn cause(&self, culprit: Culprit) -> Cause {
        let sweep = self.sweep;
        let mut totals = Totals::default();
        let mut probes = Vec::new();
        let mut outages = Vec::new();
        for (index, job) in sweep.jobs.iter().enumerate().filter(|(_, job)| job.mesh().is_some()) {
            let own =
                || job.edges.iter().enumerate().filter(|(_, edge)| self.culprit_of(edge) == Some(culprit));
            let before = probes.len();
            probes.extend(
                own().filter(|(_, edge)| rate_of(edge, self.measure).hits > 0).map(|(edge, _)| (index, edge)),
            );
            outages.extend(
                own().filter(|(_, edge)| edge.tally.state >= State::Suspect).map(|(edge, _)| (index, edge)),
            );
            // The rate is that of the jobs and the directions which the fault affects.
            let affected = [false, true].map(|forward| {
                let mut with_hits = probes[before..].iter().map(|at| sweep.edge(*at).1);
                with_hits.any(|edge| self.is_forward(culprit, edge.src, edge.dest) == forward)
            });
            own()
                .filter(|(_, edge)| affected[usize::from(self.is_forward(culprit, edge.src, edge.dest))])
                .filter(|(_, edge)| edge.src != edge.dest || matches!(culprit, Culprit::Link(..)))
                .for_each(|(_, edge)| totals.add(job.check, &edge.tally));
        }
        let paths = self.paths(culprit, &probes);
        let symptom = self.symptom(&probes, &totals);
        let edges = probes.len();
        outages.retain(|at| self.measure == Measure::Loss && is_by_chance(sweep, *at, &totals, edges));
        probes.extend(&outages);
        probes.sort_unstable();
        probes.dedup();
        let alternatives = match culprit {
            Culprit::Link(a, b) if a != b && sweep.hosts.len() == 2 => {
                vec![Culprit::Node(a), Culprit::Node(b)]
            }
            _ => Vec::new(),
        };
        Cause {
            symptom,
            culprit,
            paths,
            probes,
            alternatives,
            zones: self.zones.clone(),
            sides: Vec::new(),
            totals: Some(totals),
            chance_outages: outages,
        }
    }

    /// If small packets all get through, it is a low MTU on some of the paths, as on one link of a bond.
    fn symptom(&self, probes: &[EdgeRef], totals: &Totals) -> Symptom {
        let is_stall =
            |at: &&EdgeRef| self.sweep.tally(**at).class().and_then(Symptom::of_tcp) == Some(Symptom::Mtu);
        let are_stalls = probes.iter().filter(is_stall).count() * 5 >= probes.len() * 4;
        match self.measure {
            Measure::Slowness => Symptom::Latency,
            Measure::Loss if are_stalls && !totals.has_lost_packets() => Symptom::Mtu,
            Measure::Loss => Symptom::Loss,
        }
    }

    /// Only datagrams show which way a packet was lost. Without them, it is the direction of the connections.
    fn paths(&self, culprit: Culprit, probes: &[EdgeRef]) -> Vec<DirectedPath> {
        let mut by_datagrams = Vec::new();
        let mut by_connections = Vec::new();
        for (job, edge) in probes.iter().map(|at| self.sweep.edge(*at)) {
            let Some((layer, problem)) = Layer::of(job).zip(edge.tally.problem.as_ref()) else { continue };
            let there = (layer, edge.src, edge.dest);
            let back = (layer.reversed(), edge.dest, edge.src);
            let weighed =
                [(there, problem.lost_datagrams - problem.lost_echoes), (back, problem.lost_echoes)];
            by_datagrams.extend(weighed.into_iter().filter(|(_, lost)| *lost > 0));
            by_connections.push((there, rate_of(edge, self.measure).hits));
        }
        // A few stray datagrams say nothing about a fault that affects only TCP.
        let has_datagrams = self.measure == Measure::Loss && by_datagrams.len() * 5 >= by_connections.len();
        let weighed = if has_datagrams { by_datagrams } else { by_connections };

        let is_forward = |(_, src, dest): DirectedPath| self.is_forward(culprit, src, dest);
        let mut weights = [0, 0];
        for (path @ (_, src, dest), weight) in &weighed {
            weights[usize::from(is_forward(*path))] += if src == dest { 0 } else { *weight };
        }
        let is_stray =
            |path: &DirectedPath| weights[usize::from(is_forward(*path))] * 10 < weights[0] + weights[1];
        weighed.into_iter().map(|(path, _)| path).filter(|path| !is_stray(path)).collect()
    }
}

fn is_by_chance(sweep: &Sweep, at: EdgeRef, totals: &Totals, edges: usize) -> bool {
    let (job, edge) = sweep.edge(at);
    let tries = edge.tally.problem.as_ref().map_or(0, |problem| problem.longest_outage);
    edge.tally.state == State::Failed
        && totals.chance_of_failure(job.check).powi(tries as i32) * edges as f64 >= LEAST_CHANCE
}

fn ordered(a: u32, b: u32) -> (u32, u32) {
    (a.min(b), a.max(b))
}
