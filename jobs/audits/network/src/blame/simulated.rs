//! Simulates sweeps with total faults, without a network.

use std::time::Duration;

use keelwatch_results::network::{Check, ErrorClass, Network};

use super::Explained;
use crate::{
    model::{Destinations, Edge, End, Host, HostId, IpFamily, Job, Mesh, Sweep},
    plan::choose_peers,
    tally::{Grade, Tally, Try},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SimulatedFault {
    NodeIn(HostId, Network),
    NodeOut(HostId, Network),
    NodeDown(HostId),
    Link(HostId, HostId),
    /// Traffic from one zone to another fails. A host's zone is its number modulo the number of zones.
    Zones(u32, u32),
    /// Hosts below this number are cut off from the rest.
    Partition(HostId),
    Ipv6,
    /// Large packets to or from this node's pods are dropped.
    Mtu(HostId),
}

impl SimulatedFault {
    fn error_for(
        self,
        src @ (a, _): End,
        dest @ (b, _): End,
        family: IpFamily,
        zones: u32,
    ) -> Option<ErrorClass> {
        let broken = match self {
            Self::NodeIn(host, network) => dest == (host, network),
            Self::NodeOut(host, network) => src == (host, network),
            Self::NodeDown(host) => a == host || b == host,
            Self::Link(from, to) => (a, b) == (from, to),
            Self::Zones(from, to) => (a % zones, b % zones) == (from, to),
            Self::Partition(first_of_rest) => (a < first_of_rest) != (b < first_of_rest),
            Self::Ipv6 => family == IpFamily::V6,
            Self::Mtu(host) => [src, dest].contains(&(host, Network::Pod)),
        };
        (broken && a != b).then_some(if matches!(self, Self::Mtu(_)) {
            ErrorClass::UploadStalled
        } else {
            ErrorClass::Timeout
        })
    }

    pub fn subject(self) -> String {
        match self {
            Self::NodeIn(host, _) | Self::NodeOut(host, _) | Self::NodeDown(host) | Self::Mtu(host) => {
                format!("node/n{host}")
            }
            Self::Link(a, b) => format!("link/n{a}/n{b}"),
            Self::Zones(a, b) => format!("zones/z{a}/z{b}"),
            Self::Partition(_) => "cluster".to_owned(),
            Self::Ipv6 => "family/ipv6".to_owned(),
        }
    }
}

/// Simulates all four paths, and IPv6 too if a fault involves it. Each try also has a one-in-a-thousand
/// chance of being lost, but for the third in a row: among millions of edges, that would be an outage too.
pub fn sweep(hosts: u32, zones: u32, faults: &[SimulatedFault], seed: u64) -> Sweep {
    let host = |id: u32| Host {
        name: format!("n{id}"),
        zone: Some(format!("z{}", id % zones)),
        ..Default::default()
    };
    let hosts: Vec<_> = (0..hosts).map(host).collect();
    let peers = choose_peers(&hosts, None, seed);
    let mut random = fastrand::Rng::with_seed(seed);
    let families =
        [IpFamily::V4].into_iter().chain(faults.contains(&SimulatedFault::Ipv6).then_some(IpFamily::V6));
    let mut jobs = Vec::new();
    for family in families {
        for (from, network) in [Network::Host, Network::Pod]
            .into_iter()
            .flat_map(|from| [(from, Network::Host), (from, Network::Pod)])
        {
            let pairs =
                peers.of.iter().zip(0..).flat_map(|(peers, src)| peers.iter().map(move |dest| (src, *dest)));
            let edge = |(src, dest): (HostId, HostId)| {
                let fault = faults
                    .iter()
                    .filter_map(|fault| fault.error_for((src, from), (dest, network), family, zones))
                    .min();
                let mut tries: Vec<Try> = Vec::new();
                while tries.len() < 3 && tries.last().is_none_or(Try::has_failed) {
                    let is_noise = random.u32(..1000) == 0 && tries.len() < 2;
                    let class = fault.or(is_noise.then_some(ErrorClass::Timeout));
                    let tried = class.map_or(Try::clean(None), |class| Try::graded(Grade::Failed, class, ""));
                    tries.push(Try { pass: tries.len() as u16, ..tried });
                }
                let tally = Tally::of(&tries);
                Edge { src, dest, tally }
            };
            let id = format!("tcp-{}2{}-{}", from.as_str(), network.as_str(), family.name());
            let to = Destinations::Hosts(Mesh { network, family, port: None });
            jobs.push(Job {
                id,
                check: Check::Tcp,
                from,
                to,
                period: Duration::ZERO,
                edges: pairs.map(edge).collect(),
            });
        }
    }
    Sweep { hosts, jobs, ring: peers.ring, rounds: 1, ..Default::default() }
}

/// Each finding as "severity code subject", sorted.
pub fn lines(verdict: &[Explained]) -> Vec<String> {
    let mut lines: Vec<_> = verdict
        .iter()
        .map(|e| format!("{} {} {}", e.finding.severity.as_str(), e.finding.code, e.finding.subject))
        .collect();
    lines.sort();
    lines
}
