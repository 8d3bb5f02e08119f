//! The connectivity sweep: agents probe each other, and their failures are reduced to the fewest causes.
//!
//! `site` finds the agents, `plan` says who probes what, `sweep` runs it, and `blame` explains it.
//! `watch` does the same without a break. `nodes` judges what the API says of the nodes, and `manifests` audits files. docs/network.md describes the method.

mod audit;
mod blame;
mod checks;
mod conditions;
pub mod fuzzing;
mod incidents;
mod manifests;
mod model;
mod nodes;
pub mod nwpd;
mod peers;
mod plan;
mod publish;
mod rate;
mod settings;
#[cfg(test)]
mod simulation;
mod site;
mod starvation;
mod sweep;
mod tally;
mod targets;
pub mod watch;

use std::time::Duration;

pub use checks::{Checks, Endpoint};
use jiff::{SignedDuration, Timestamp};
use keelwatch_agent::Key;
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{Outcome, Scope};
pub use peers::{Peer, parse_peers};
pub use settings::NetworkSettings;
pub use site::Pool;

#[derive(Debug, Clone)]
pub struct Options {
    pub checks: Checks,
    pub node_selector: Option<String>,
    /// Sets of nodes that are not meant to reach the others.
    pub isolated: Vec<Pool>,
    pub host_network: bool,
    /// The API server's external address. If it is not set, it is looked up.
    pub api_server: Option<Endpoint>,
    /// The timeout for each step of a probe.
    pub timeout: Duration,
    /// How long to wait at most for the network of a new pod to come up.
    pub warm_up: Duration,
    /// How long to repeat rounds. Zero means one round.
    pub duration: Duration,
    pub max_latency: Duration,
    pub all_pairs: bool,
    pub node_conditions: bool,
    /// Shuffles the ring from which peers are sampled.
    pub seed: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot list nodes: {0}")]
    Nodes(keelwatch_kube::Error),
    #[error(transparent)]
    Fleet(#[from] keelwatch_node_jobs::Error),
}

/// Sweeps a cluster. The caller removes the fleet afterwards, even if this is cancelled.
async fn audit_cluster(
    cluster: &Cluster,
    fleet: &Fleet,
    options: &Options,
    progress: &dyn Fn(&str),
) -> Result<Outcome, Error> {
    let started = Timestamp::now();
    let (nodes, correction) =
        tokio::join!(cluster.nodes(options.node_selector.as_deref()), cluster.clock_correction());
    let nodes = nodes.map_err(Error::Nodes)?;
    let mut site =
        site::cluster::start(cluster, fleet, &nodes, started + correction, options, progress).await?;
    let mut sweep = sweep::run(&mut site, options, correction, progress).await;
    site::cluster::note_changes(cluster, fleet, &nodes, Timestamp::now() + correction, options, &mut site)
        .await;
    site.drop_stopped_agents(&mut sweep);

    let verdict = blame::explain(&sweep);
    let mut trouble = None;
    if options.node_conditions {
        trouble = conditions::apply_all(cluster, conditions::changes(&nodes, &sweep, &verdict)).await.err();
    }
    let scope =
        Scope { sources: vec!["agents".to_owned()], node_selector: options.node_selector.clone(), at: None };
    let outcome =
        publish::outcome(&sweep, verdict, scope, [started, Timestamp::now()].map(|time| time + correction));
    Ok(Outcome { trouble: outcome.trouble.clone().or(trouble), ..outcome })
}

/// Sweeps plain hosts on which `keelwatch agent` is running.
pub async fn audit_peers(peers: &[Peer], key: &Key, options: &Options, progress: &dyn Fn(&str)) -> Outcome {
    let started = Timestamp::now();
    let mut site = site::hosts::connect(peers, key, options, progress).await;
    let mut sweep = sweep::run(&mut site, options, SignedDuration::ZERO, progress).await;
    site.drop_stopped_agents(&mut sweep);
    let scope = Scope { sources: vec!["peers".to_owned()], node_selector: None, at: None };
    publish::outcome(&sweep, blame::explain(&sweep), scope, [started, Timestamp::now()])
}
