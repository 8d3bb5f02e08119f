//! Decides which agent probes what. It does no I/O.

use std::collections::BTreeMap;

use keelwatch_agent::protocol::{Https, Task};
use keelwatch_results::network::{Check, Network};

use crate::{
    Options,
    checks::{Aim, Endpoint, JobSpec, WantedEndpoint},
    model::{CLUSTER_DNS, Destinations, Edge, End, EndpointTarget, Host, HostId, Job, Mesh, Sweep},
    site::{ClusterEndpoints, SiteAgent},
    tally::Tally,
};

/// Above this many hosts, each probes a sample of its peers.
const ALL_PAIRS_UP_TO: usize = 300;
const SAMPLED_PEERS: usize = 32;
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
                (
                    Destinations::Endpoints(targets),
                    sources.flat_map(|((src, _), _)| (0..count).map(|dest| (*src, dest))).collect(),
                )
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
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    order.sort_by_key(|id| &hosts[*id as usize].pool);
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

fn targets(
    wanted: &WantedEndpoint,
    check: Check,
    hosts: &[Host],
    members: &BTreeMap<End, SiteAgent>,
    services: &ClusterEndpoints,
) -> Vec<EndpointTarget> {
    match wanted {
        WantedEndpoint::Given(endpoint) => given(endpoint, check).into_iter().collect(),
        WantedEndpoint::ApiInternal | WantedEndpoint::ApiShortName => {
            api_internal(wanted, check, services).into_iter().collect()
        }
        WantedEndpoint::ApiExternal => services
            .api_external
            .iter()
            .filter_map(|endpoint| api_external(endpoint, check, services))
            .collect(),
        WantedEndpoint::Service => {
            let in_service =
                |(id, network): &End| *network == Network::Pod && hosts[*id as usize].pool.is_none();
            let target = |to: &std::net::SocketAddr| EndpointTarget {
                name: format!("cluster-ip{}", if to.is_ipv4() { "" } else { "-ipv6" }),
                subject: "cluster-ip".to_owned(),
                task: Some(Task::Peer { to: *to, name: None, mark: 0 }),
                backends: members.keys().copied().filter(in_service).collect(),
                ..Default::default()
            };
            services.agents_service.iter().map(target).collect()
        }
    }
}

fn given(endpoint: &Endpoint, check: Check) -> Option<EndpointTarget> {
    let task = match check {
        Check::Https => Task::Https(endpoint.request()),
        Check::Dns if endpoint.is_named() => {
            Task::Lookup { name: format!("{}.", endpoint.host.trim_end_matches('.')), expect: None }
        }
        Check::Dns => return None,
        Check::Ping => Task::Ping { to: endpoint.host.parse().ok()? },
        Check::Tcp | Check::Udp => Task::Connect { host: endpoint.host.clone(), port: endpoint.port },
    };
    let name = if check == Check::Dns { endpoint.host.trim_end_matches('.') } else { &endpoint.name };
    Some(EndpointTarget {
        name: name.to_owned(),
        subject: name.to_owned(),
        task: Some(task),
        ..Default::default()
    })
}

fn api_internal(
    wanted: &WantedEndpoint,
    check: Check,
    services: &ClusterEndpoints,
) -> Option<EndpointTarget> {
    let api = services.api_internal.as_ref()?;
    let full_name =
        format!("kubernetes.default.svc.{}", services.cluster_domain.as_deref().unwrap_or("cluster.local"));
    if check == Check::Dns {
        let asked = if matches!(wanted, WantedEndpoint::ApiShortName) {
            "kubernetes.default".to_owned()
        } else {
            format!("{full_name}.")
        };
        return Some(EndpointTarget {
            name: asked.trim_end_matches('.').to_owned(),
            subject: CLUSTER_DNS.to_owned(),
            task: Some(Task::Lookup { name: asked, expect: Some(api.address.ip()) }),
            backends: services.dns_backends.clone().unwrap_or_default(),
            has_no_backend: services.dns_backends.as_ref().is_some_and(Vec::is_empty),
            discovered: false,
        });
    }
    // The destinations are named as NWPD names them.
    let (name, task) = match check {
        Check::Https => (full_name, Task::Https(api.request())),
        _ => (
            "kubernetes".to_owned(),
            Task::Connect { host: api.address.ip().to_string(), port: api.address.port() },
        ),
    };
    let backends = services.api_backends.clone();
    Some(EndpointTarget {
        name,
        subject: "apiserver-internal".to_owned(),
        task: Some(task),
        backends,
        ..Default::default()
    })
}

fn api_external(endpoint: &Endpoint, check: Check, services: &ClusterEndpoints) -> Option<EndpointTarget> {
    let mut target =
        EndpointTarget { discovered: services.api_external_discovered, ..given(endpoint, check)? };
    if check != Check::Dns {
        target.subject = "apiserver-external".to_owned();
        target.backends = services.api_backends.clone();
    }
    if let (Some(Task::Https(request)), Some(api)) = (&mut target.task, &services.api_internal) {
        // A certificate need not list the address of a replica, but it does have the Service's name.
        let internal = api.request();
        let server_name = internal.server_name.clone().filter(|_| target.discovered && !endpoint.is_named());
        *request = Https { host: endpoint.host.clone(), port: endpoint.port, server_name, ..internal };
    }
    Some(target)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(count: usize) -> Vec<Host> {
        vec![Host::default(); count]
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
