//! Where the agents are: on a cluster's nodes, or on plain hosts.

pub mod cluster;
pub mod endpoints;
pub mod hosts;

use std::{
    collections::{BTreeMap, HashSet},
    net::SocketAddr,
    str::FromStr,
};

use keelwatch_agent::Link;
use keelwatch_kube::Node;
use keelwatch_node_jobs::{KubernetesService, NodeLabel};
use keelwatch_results::{
    Finding,
    network::{ErrorClass, Network},
};

use crate::{
    checks::Endpoint,
    model::{AGENTS_SERVICE, Destinations, End, Gap, GapKind, Host, IpFamily, Sweep},
    tally::State,
};

#[derive(Default)]
pub struct Site {
    pub hosts: Vec<Host>,
    /// The agents that are running.
    pub members: BTreeMap<End, SiteAgent>,
    /// The running agents that keelwatch can send tasks to.
    pub links: BTreeMap<End, Link>,
    pub services: ClusterEndpoints,
    pub gaps: Vec<Gap>,
    pub node_findings: Vec<Finding>,
    /// The agents were started by hand, on hosts that are no cluster.
    pub is_plain_hosts: bool,
    pub host_network_refused: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct SiteAgent {
    /// The name that the agent must prove to its peers.
    pub name: String,
    pub pod: Option<String>,
    pub addresses: Vec<SocketAddr>,
    /// The reason why keelwatch cannot send it tasks, if it cannot.
    pub unresponsive: Option<String>,
    /// The reason why it stopped during the sweep, if it is known to have stopped.
    pub gone: Option<(GapKind, String)>,
}

/// The cluster's own endpoints. Plain hosts have none.
#[derive(Debug, Clone, Default)]
pub struct ClusterEndpoints {
    pub api_internal: Option<KubernetesService>,
    pub api_external: Vec<Endpoint>,
    pub api_external_discovered: bool,
    pub api_backends: Vec<ServiceBackend>,
    /// This is `None` if the backends could not be read.
    pub dns_backends: Option<Vec<ServiceBackend>>,
    pub cluster_domain: Option<String>,
    pub agents_service: Vec<SocketAddr>,
    /// The image is older than the command, and cannot run all of its DNS checks.
    pub has_old_agents: bool,
}

#[derive(Debug, Clone)]
pub struct ServiceBackend {
    pub address: SocketAddr,
    /// The subject of a finding about it.
    pub subject: String,
    /// Its host and network, if that is one of those that are swept.
    pub place: Option<End>,
}

impl SiteAgent {
    pub fn address(&self, family: IpFamily) -> Option<SocketAddr> {
        self.addresses.iter().copied().find(|address| IpFamily::of(address.ip()) == family)
    }
}

impl Site {
    /// The agents whose network may still be coming up. A node's own network is not, but a plain host's may be.
    pub fn new_agents(&self) -> HashSet<End> {
        self.members
            .keys()
            .copied()
            .filter(|(_, network)| *network == Network::Pod || self.is_plain_hosts)
            .collect()
    }

    fn add_member(&mut self, end: End, agent: SiteAgent, link: Result<Link, String>) {
        self.members.insert(end, SiteAgent { unresponsive: link.as_ref().err().cloned(), ..agent });
        self.links.extend(link.ok().map(|link| (end, link)));
    }

    pub fn add_gap(&mut self, (host, network): End, kind: GapKind, reason: String) {
        self.gaps.push(Gap {
            host: self.hosts[host as usize].name.clone(),
            network: Some(network),
            kind,
            reason,
        });
    }

    /// An agent that stopped says nothing about the network, so all its probe results are dropped.
    pub fn drop_stopped_agents(mut self, sweep: &mut Sweep) {
        let mut gone = Vec::new();
        for (end, member) in std::mem::take(&mut self.members) {
            let stopped = || (GapKind::Absent, "its agent stopped during the sweep".to_owned());
            match (member.gone, member.unresponsive) {
                (None, None) => {}
                (None, Some(reason)) if !is_refusing(sweep, end) => {
                    self.add_gap(end, GapKind::Unresponsive, reason)
                }
                (known, _) => {
                    let (kind, reason) = known.unwrap_or_else(stopped);
                    self.add_gap(end, kind, reason);
                    gone.push(end);
                }
            }
        }
        let has_lost_a_pod = gone.iter().any(|(_, network)| *network == Network::Pod);
        for job in &mut sweep.jobs {
            // Some connections to the agents' Service went to the agent that stopped.
            if has_lost_a_pod
                && matches!(&job.to, Destinations::Endpoints(to) if to.iter().any(|to| to.subject == AGENTS_SERVICE))
            {
                job.edges.retain(|edge| edge.tally.has_never_worked());
                self.notes.push(format!("{} counts only total failures, because an agent stopped.", job.id));
            }
            let from = job.from;
            let mesh = job.mesh();
            let is_gone = |end: End| gone.binary_search(&end).is_ok();
            job.edges.retain(|edge| {
                !is_gone((edge.src, from)) && !mesh.is_some_and(|mesh| is_gone((edge.dest, mesh.network)))
            });
        }
        sweep.gaps = self.gaps;
        sweep.node_findings = self.node_findings;
        sweep.host_network_refused = self.host_network_refused;
        sweep.notes.extend(self.notes);
    }
}

/// Whether the agent's host refuses connections, which means that nothing listens there.
fn is_refusing(sweep: &Sweep, (host, network): End) -> bool {
    let to_it = sweep
        .jobs
        .iter()
        .filter(|job| job.mesh().is_some_and(|mesh| mesh.network == network && mesh.port.is_none()));
    to_it.flat_map(|job| &job.edges).any(|edge| {
        edge.dest == host
            && edge.tally.state == State::Failed
            && edge.tally.class() == Some(ErrorClass::Refused)
    })
}

/// Selects nodes by label. `KEY=VALUE` is one pool, and `KEY` is one pool for each value of the label.
#[derive(Debug, Clone)]
pub struct Pool(NodeLabel);

impl Pool {
    fn name_for(&self, node: &Node) -> Option<String> {
        Some(format!("{}={}", self.0.key, self.0.on(node)?))
    }
}

impl FromStr for Pool {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').map_or((text, None), |(key, value)| (key, Some(value)));
        let is_label_text =
            |part: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || "-._/".contains(c));
        match !key.is_empty() && is_label_text(key) && value.is_none_or(is_label_text) {
            true => Ok(Self(NodeLabel { key: key.to_owned(), value: value.map(str::to_owned) })),
            false => Err(format!("{text:?} is not a node label: write KEY=VALUE or KEY")),
        }
    }
}
