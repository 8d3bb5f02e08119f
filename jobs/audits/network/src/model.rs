//! What a sweep or an import saw, as plain data.

use std::{net::IpAddr, time::Duration};

use jiff::Timestamp;
use keelwatch_results::{
    Finding,
    changes::NodeSystem,
    network::{Check, Network},
};

use crate::tally::Tally;

/// A position in `Sweep::hosts`.
pub type HostId = u32;

/// One of a host's two agents: on the host network or the pod network.
pub type End = (HostId, Network);

/// The subjects of the cluster's own endpoints.
pub const CLUSTER_DNS: &str = "cluster-dns";
pub const AGENTS_SERVICE: &str = "cluster-ip";
pub const API_INTERNAL: &str = "apiserver-internal";
pub const API_EXTERNAL: &str = "apiserver-external";

#[derive(Debug, Clone, Default)]
pub struct Sweep {
    pub hosts: Vec<Host>,
    pub jobs: Vec<Job>,
    pub gaps: Vec<Gap>,
    /// Findings about nodes that are down, or were.
    pub node_findings: Vec<Finding>,
    /// Why there are no agents on the host network, if they were wanted.
    pub host_network_refused: Option<String>,
    pub rounds: u32,
    /// When the first round ended, if probing went on after it. Then its findings have incidents.
    pub began: Option<Timestamp>,
    /// If peers were sampled, this is how many each host probed, and the order of the ring.
    pub ring: Option<(usize, Vec<HostId>)>,
    pub warm_up: Duration,
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Host {
    pub name: String,
    pub zone: Option<String>,
    /// Hosts in different pools are not meant to reach each other.
    pub pool: Option<String>,
    pub warm_up: Option<Duration>,
    pub system: NodeSystem,
}

/// A host, or one of its agents, that the sweep did not cover.
#[derive(Debug, Clone)]
pub struct Gap {
    pub host: String,
    pub network: Option<Network>,
    pub kind: GapKind,
    pub reason: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum GapKind {
    /// The node is being added, drained or removed, which is not a fault.
    Churn,
    /// The agent's peers probed it, but keelwatch could not send it tasks.
    Unresponsive,
    Absent,
    /// The CNI plugin gave the agent no address or no network.
    NoPodNetwork,
    /// The node has a finding in `Sweep::node_findings`.
    NodeDown,
}

#[derive(Debug, Clone)]
pub struct Job {
    pub id: String,
    pub check: Check,
    pub from: Network,
    pub to: Destinations,
    pub period: Duration,
    /// Sorted by source.
    pub edges: Vec<Edge>,
}

#[derive(Debug, Clone)]
pub enum Destinations {
    Hosts(Mesh),
    Endpoints(Vec<EndpointTarget>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mesh {
    pub network: Network,
    pub family: IpFamily,
    /// Another port on the host, when the destination is not the host's agent.
    pub port: Option<u16>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IpFamily {
    V4,
    V6,
}

/// A destination that is not a host.
#[derive(Debug, Clone, Default)]
pub struct EndpointTarget {
    pub name: String,
    /// The name used in findings. Several checks of the same endpoint share it.
    pub subject: String,
    /// If it is one backend of the Service `subject`, probed directly: the subject of a finding about it alone.
    pub backend_subject: Option<String>,
    /// It is a Service's address, which each node translates to a backend.
    pub is_cluster_ip: bool,
    /// This is `None` for imported records.
    pub task: Option<keelwatch_agent::protocol::Task>,
    /// The places that serve the endpoint, as far as they are known.
    pub backends: Vec<End>,
    /// The endpoint is known to have no ready backend.
    pub has_no_backend: bool,
    /// keelwatch discovered the name itself, so it is not a fault if agents cannot resolve it.
    pub discovered: bool,
}

#[derive(Debug, Clone)]
pub struct Edge {
    pub src: HostId,
    /// A host, or a position among the job's endpoints.
    pub dest: u32,
    pub tally: Tally,
}

/// A job's position, and the edge's within it.
pub type EdgeRef = (usize, usize);

impl IpFamily {
    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

impl Job {
    pub fn mesh(&self) -> Option<Mesh> {
        match self.to {
            Destinations::Hosts(mesh) => Some(mesh),
            Destinations::Endpoints(_) => None,
        }
    }

    pub fn target(&self, edge: &Edge) -> Option<&EndpointTarget> {
        match &self.to {
            Destinations::Hosts(_) => None,
            Destinations::Endpoints(targets) => targets.get(edge.dest as usize),
        }
    }
}

impl Sweep {
    pub fn name(&self, host: HostId) -> &str {
        &self.hosts[host as usize].name
    }

    pub fn edge(&self, (job, edge): EdgeRef) -> (&Job, &Edge) {
        (&self.jobs[job], &self.jobs[job].edges[edge])
    }

    /// The agent that is probed, unless it is an endpoint.
    pub fn far_end(&self, at: EdgeRef) -> Option<End> {
        let (job, edge) = self.edge(at);
        Some((edge.dest, job.mesh()?.network))
    }

    /// Edges of different checks have the same path if they join the same two agents in the same address family.
    pub fn path(&self, at: EdgeRef) -> (End, Option<Mesh>, u32) {
        let (job, edge) = self.edge(at);
        (self.source(at), job.mesh(), edge.dest)
    }

    pub fn source(&self, at: EdgeRef) -> End {
        let (job, edge) = self.edge(at);
        (edge.src, job.from)
    }

    pub fn tally(&self, at: EdgeRef) -> &Tally {
        &self.edge(at).1.tally
    }

    pub fn target(&self, at: EdgeRef) -> Option<&EndpointTarget> {
        let (job, edge) = self.edge(at);
        job.target(edge)
    }

    pub fn edges(&self) -> impl Iterator<Item = (EdgeRef, &Job, &Edge)> {
        self.jobs
            .iter()
            .enumerate()
            .flat_map(|(j, job)| job.edges.iter().enumerate().map(move |(e, edge)| ((j, e), job, edge)))
    }

    pub fn destination<'a>(&'a self, job: &'a Job, edge: &Edge) -> &'a str {
        job.target(edge).map_or_else(|| self.name(edge.dest), |target| &target.name)
    }
}
