//! Pods on a cluster's nodes: starting them, reaching them through the API server, and removing them.
//!
//! Agents run as DaemonSets, and tasks as one Job for each node.

mod launch;
mod on_node;
mod owners;
mod placement;
mod pod;
mod services;
mod standing;
mod startup;
mod task;

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use async_recursion::async_recursion as boxed;
use futures::future::join_all;
use keelwatch_agent::Key;
use keelwatch_kube::{Cluster, Error as ApiError, NodeJobs};
use keelwatch_results::network::Network;
pub use launch::{Agent, Place};
pub use on_node::{HOST_MOUNT, ORDER_VARIABLE, OnNode, SECRET_MOUNT};
pub use placement::{AgentPlan, NodeLabel};
pub use services::{Backend, KubernetesService};
pub use standing::{Presence, StandingAgents};
pub use task::NodeTask;

const BASE_START_TIME: Duration = Duration::from_secs(90);
/// The controllers and the scheduler each handle a few tens of pods a second.
const START_TIME_PER_POD: Duration = Duration::from_millis(150);
const CREATES_AT_ONCE: usize = 16;

#[derive(Debug, Clone)]
pub struct AgentOptions {
    pub namespace: String,
    /// The namespace for pods that need the host's network or files.
    pub host_namespace: String,
    /// The label selector with which the nodes were listed.
    pub node_selector: Option<String>,
    pub image: String,
    pub pull_policy: Option<String>,
    pub pull_secrets: Vec<String>,
    pub port: u16,
    pub labels: BTreeMap<String, String>,
    pub priority_class: Option<String>,
    /// These two are laid over the pods' own requests and limits.
    pub requests: BTreeMap<String, String>,
    pub limits: BTreeMap<String, String>,
    /// If this is false, agents run as whichever user the platform assigns.
    pub has_fixed_user: bool,
    /// The default grows with the number of agents.
    pub start_timeout: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} in the namespace {namespace}: {cause}")]
pub struct Error {
    action: &'static str,
    namespace: String,
    pub cause: ApiError,
}

/// One run's pods. They end by themselves, but `remove` is quicker.
pub struct Fleet {
    cluster: Cluster,
    options: AgentOptions,
    jobs: NodeJobs,
    host_jobs: NodeJobs,
    run: String,
    secret: String,
    /// Its agents belong to a watch, and outlive their connections.
    is_standing: bool,
    owners: RefCell<Vec<owners::NetworkOwner>>,
}

impl Fleet {
    pub fn new(cluster: &Cluster, options: AgentOptions) -> Self {
        let run = format!("{:08x}", fastrand::u32(..));
        let [jobs, host_jobs] = [&options.namespace, &options.host_namespace]
            .map(|namespace| NodeJobs::new(cluster, namespace, &run));
        Self {
            cluster: cluster.clone(),
            options,
            jobs,
            host_jobs,
            run,
            secret: Key::random_secret(),
            is_standing: false,
            owners: RefCell::default(),
        }
    }

    #[boxed(?Send)]
    pub async fn remove(&self) -> Result<(), Error> {
        let removals = self
            .in_use()
            .map(async |jobs| jobs.remove().await.map_err(cannot("delete the agents' Jobs", jobs)));
        join_all(removals).await.into_iter().collect()
    }

    fn jobs_on(&self, network: Network) -> &NodeJobs {
        let is_apart = network == Network::Host && self.options.host_namespace != self.options.namespace;
        if is_apart { &self.host_jobs } else { &self.jobs }
    }

    /// We may have no rights in the other namespace, or it may not exist.
    fn in_use(&self) -> impl Iterator<Item = &NodeJobs> {
        [&self.jobs, &self.host_jobs].into_iter().filter(|jobs| jobs.may_have_any())
    }

    /// The scheduler and the controllers exit each time that their only API server restarts, and the kubelet then
    /// waits longer each time before it starts them again.
    fn start_time(&self, pods: usize) -> Duration {
        let usual = BASE_START_TIME + START_TIME_PER_POD * pods as u32;
        self.options.start_timeout.unwrap_or(usual + self.cluster.expected_outage())
    }

    fn object_name(&self, suffix: impl std::fmt::Display) -> String {
        format!("keelwatch-agent-{}-{suffix}", self.run)
    }
}

fn cannot(action: &'static str, jobs: &NodeJobs) -> impl FnOnce(ApiError) -> Error {
    move |cause| Error { action, namespace: jobs.namespace().to_owned(), cause }
}

/// Returns the name that an agent reports to its peers.
pub fn agent_name(node: &str, network: Network) -> String {
    format!("{node}/{}", network.as_str())
}
