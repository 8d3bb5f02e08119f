//! Decides which agent probes what. It does no I/O.

use std::{collections::BTreeMap, hash::BuildHasher};

use foldhash::quality::FixedState;
use keelwatch_results::network::Network;

use crate::{
    Options,
    checks::{Aim, JobSpec, WantedEndpoint},
    model::{Destinations, Edge, End, Host, HostId, Job, Mesh, Sweep},
    site::{ClusterEndpoints, SiteAgent},
    tally::Tally,
    targets::targets,
};

/// Above this many hosts, each probes a sample of its peers.
const ALL_PAIRS_UP_TO: usize = 300;
pub const SAMPLED_PEERS: usize = 32;
/// DNS is scaled with the cluster, so each source probes only some of its pods.
const SAMPLED_BACKENDS: u32 = 8;
/// NWPD's exponent for `--scale-period`.
const PERIOD_GROWTH: f64 = 0.6;

pub struct Peers {
    /// For each host, the hosts that it probes, in order.
    pub of: Vec<Vec<HostId>>,
    pub ring: Option<(usize, Vec<HostId>)>,
}

pub fn plan(
    hosts: &[Host],
    members: &BTreeMap<End, SiteAgent>,
    services: &ClusterEndpoints,
    options: &Options,
) -> Sweep {
    let limit = if options.all_pairs { Some(usize::MAX) } else { options.checks.max_peers };
    let peers = choose_peers(hosts, limit, options.seed);
    let job = |spec: &JobSpec| {
        let sources = members
            .iter()
            .filter(|((_, network), member)| *network == spec.from && member.unresponsive.is_none());
        let (to, pairs): (_, Vec<(HostId, u32)>) = match &spec.aim {
            Aim::Hosts(mesh) => {
                let sources = sources.filter(|(_, member)| member.address(mesh.family).is_some());
                (
                    Destinations::Hosts(*mesh),
                    sources
                        .flat_map(|((src, _), _)| mesh_pairs(*src, spec.from, *mesh, &peers, members))
                        .collect(),
                )
            }
            Aim::Endpoints(wanted) => {
                let mut targets: Vec<_> = wanted
                    .iter()
                    .flat_map(|wanted| targets(wanted, spec.check, hosts, members, services))
                    .collect();
                targets.sort_by(|a, b| a.name.cmp(&b.name));
                targets.dedup_by(|a, b| a.name == b.name);
                let is_service = wanted.iter().any(|wanted| matches!(wanted, WantedEndpoint::Service));
                let sources =
                    sources.filter(|((src, _), _)| !is_service || hosts[*src as usize].pool.is_none());
                let count = targets.len() as u32;
                let is_backends = wanted.iter().any(|wanted| matches!(wanted, WantedEndpoint::Backends));
                let each = if is_backends { count.min(SAMPLED_BACKENDS) } else { count };
                let pairs_of = |src: HostId| (0..each).map(move |step| (src, (src * each + step) % count));
                (Destinations::Endpoints(targets), sources.flat_map(|((src, _), _)| pairs_of(*src)).collect())
            }
        };
        let growth = if spec.scale_period { (hosts.len() as f64).powf(PERIOD_GROWTH) } else { 1.0 };
        let edges =
            pairs.into_iter().map(|(src, dest)| Edge { src, dest, tally: Tally::default() }).collect();
        Job {
            id: spec.id.clone(),
            check: spec.check,
            from: spec.from,
            to,
            period: spec.period.mul_f64(growth),
            edges,
        }
    };
    // A job has no edges if the cluster lacks its address family or address. That is not a fault.
    let jobs = options.checks.specs.iter().map(job).filter(|job| !job.edges.is_empty()).collect();
    Sweep { hosts: hosts.to_vec(), jobs, ring: peers.ring, ..Default::default() }
}

/// Each pool is shuffled into a ring, and each host probes the hosts that follow it. So all hosts are probed
/// equally often, and no host is probed by all others at the same moment.
pub fn choose_peers(hosts: &[Host], limit: Option<usize>, seed: u64) -> Peers {
    let limit = limit.unwrap_or(if hosts.len() > ALL_PAIRS_UP_TO { SAMPLED_PEERS } else { usize::MAX });
    let mut order: Vec<HostId> = (0..hosts.len() as HostId).collect();
    // A host's place follows from its name, so one that joins a watch changes only its neighbours' peers.
    let shuffle = FixedState::with_seed(seed);
    order.sort_by_cached_key(|id| (&hosts[*id as usize].pool, shuffle.hash_one(&hosts[*id as usize].name)));
    let mut of = vec![Vec::new(); hosts.len()];
    let mut sampled = false;
    for ring in order.chunk_by(|a, b| hosts[*a as usize].pool == hosts[*b as usize].pool) {
        sampled |= limit < ring.len() - 1;
        for (position, id) in ring.iter().enumerate() {
            of[*id as usize] =
                ring[position + 1..].iter().chain(&ring[..position]).copied().take(limit).collect();
        }
    }
    Peers { of, ring: sampled.then_some((limit, order)) }
}

/// A host and its own pod probe each other too: that is the path of the kubelet's health checks.
fn mesh_pairs<'a>(
    src: HostId,
    from: Network,
    mesh: Mesh,
    peers: &'a Peers,
    members: &'a BTreeMap<End, SiteAgent>,
) -> impl Iterator<Item = (HostId, u32)> + 'a {
    let itself = (from != mesh.network).then_some(src);
    let answers = move |dest: &HostId| {
        members.get(&(*dest, mesh.network)).is_some_and(|member| member.address(mesh.family).is_some())
    };
    peers.of[src as usize].iter().copied().chain(itself).filter(answers).map(move |dest| (src, dest))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(count: usize) -> Vec<Host> {
        (0..count).map(|number| Host { name: format!("n{number}"), ..Host::default() }).collect()
    }

    #[test]
    fn up_to_300_hosts_probe_all_pairs_and_more_probe_each_other_equally() {
        let all = choose_peers(&hosts(300), None, 1);
        assert!(all.ring.is_none() && all.of.iter().all(|peers| peers.len() == 299));
        assert_eq!(choose_peers(&hosts(301), Some(usize::MAX), 1).of[0].len(), 300);

        let sampled = choose_peers(&hosts(301), None, 1);
        let mut probed_by = [0; 301];
        sampled.of.iter().flatten().for_each(|peer| probed_by[*peer as usize] += 1);
        assert_eq!(probed_by, [SAMPLED_PEERS; 301]);
        assert_ne!(sampled.of, choose_peers(&hosts(301), None, 2).of, "the ring must turn between runs");
    }

    #[test]
    fn an_isolated_pool_is_probed_only_from_within() {
        let mut hosts = hosts(4);
        hosts[2..].iter_mut().for_each(|host| host.pool = Some("pci".to_owned()));
        assert_eq!(choose_peers(&hosts, None, 1).of, [[1], [0], [3], [2]]);
    }
}
