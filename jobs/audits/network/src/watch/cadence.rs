//! How often each edge is probed while all is well. It does no I/O.

use std::{collections::HashMap, hash::BuildHasher, time::Duration};

use foldhash::fast::FixedState;
use keelwatch_agent::patrol::{EdgeId, PlannedCheck, TICK_MS};
use keelwatch_results::network::Check;

use crate::{
    model::{EdgeRef, End, Job, Sweep},
    sweep::Probes,
};

/// A TLS handshake costs many times as much as any other probe.
const HTTPS_FACTOR: f64 = 3.0;
/// Above this many nodes, each probes the endpoints less often, so that their load stops growing.
const NODES_AT_FULL_RATE: f64 = 100.0;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Tier {
    /// TCP to the agents on the same network. An outage of a node, its pods or a link shows here.
    Main,
    /// TCP between the two networks, and in the second address family.
    OtherTcp,
    /// These add the direction of a fault, and are mostly tried when TCP fails.
    Datagrams,
    Endpoint,
}

/// Returns the positions of the edges that start at `agent`.
pub fn edges_from(sweep: &Sweep, (host, network): End) -> impl Iterator<Item = EdgeRef> {
    let own = sweep.jobs.iter().enumerate().filter(move |(_, job)| job.from == network);
    own.flat_map(move |(index, job)| {
        let [first, end] = [host, host + 1].map(|src| job.edges.partition_point(|edge| edge.src < src));
        (first..end).map(move |edge| (index, edge))
    })
}

pub fn checks_of(agent: End, probes: &Probes, id_of: impl Fn(EdgeRef) -> EdgeId) -> Vec<PlannedCheck> {
    let sweep = probes.sweep;
    let main_job = sweep.jobs.iter().position(|job| {
        job.check == Check::Tcp && job.from == agent.1 && job.mesh().is_some_and(|to| to.network == agent.1)
    });
    let tier = |job: usize| match (sweep.jobs[job].mesh(), sweep.jobs[job].check) {
        (None, _) => Tier::Endpoint,
        _ if Some(job) == main_job => Tier::Main,
        (_, Check::Tcp) => Tier::OtherTcp,
        _ => Tier::Datagrams,
    };
    let mut sizes: HashMap<Tier, f64> = HashMap::new();
    edges_from(sweep, agent).for_each(|(job, _)| *sizes.entry(tier(job)).or_default() += 1.0);

    let check = |at: EdgeRef| {
        let (job, edge) = sweep.edge(at);
        let period = match tier(at.0).tries_per_second() {
            Some(rate) => Duration::from_secs_f64(sizes[&tier(at.0)] / rate),
            None => endpoint_period(job, sweep.hosts.len()),
        };
        PlannedCheck {
            edge: id_of(at),
            task: probes.task(at, 0),
            period_ms: (period.as_millis() as u64).max(TICK_MS),
            slow_us: probes.latency_limit(job.check).as_micros().try_into().unwrap_or(u32::MAX),
            job: at.0 as u32,
            destination: job
                .target(edge)
                .map_or(edge.dest, |to| FixedState::default().hash_one(&to.subject) as u32),
            may_be_filtered: may_be_filtered(job),
        }
    };
    edges_from(sweep, agent).map(check).collect()
}

pub fn may_be_filtered(job: &Job) -> bool {
    job.mesh().is_some() && matches!(job.check, Check::Udp | Check::Ping)
}

fn endpoint_period(job: &Job, hosts: usize) -> Duration {
    let for_cost = if job.check == Check::Https { HTTPS_FACTOR } else { 1.0 };
    job.period.mul_f64(for_cost * (hosts as f64 / NODES_AT_FULL_RATE).max(1.0))
}

impl Tier {
    fn tries_per_second(self) -> Option<f64> {
        match self {
            // Among 30 nodes, this tries each link about every 4 s.
            Self::Main => Some(7.0),
            Self::OtherTcp => Some(2.0),
            Self::Datagrams => Some(1.0),
            Self::Endpoint => None,
        }
    }
}
