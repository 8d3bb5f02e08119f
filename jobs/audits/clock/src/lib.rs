//! The clock audit: observe timestamps, estimate each clock's offset, then decide which clocks are wrong.
//!
//! Only `observe` does I/O. docs/clock.md explains the method.

mod audit;
mod bounds;
mod demo;
mod estimate;
pub mod fuzzing;
mod observation;
mod observe;
#[cfg(test)]
mod scenarios;
mod settings;
mod verdict;

use std::time::Duration;

pub use demo::audit_simulated;
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::Outcome;
pub use observe::{Error, sntp::NtpServer};
pub use settings::ClockSettings;

#[derive(Debug, Clone)]
pub struct Options {
    /// How long to watch Lease renewals. With `None`, Leases are listed once and not watched.
    pub watch_time: Option<Duration>,
    pub warn_skew: Duration,
    pub max_skew: Duration,
    /// The kubelets' `nodeStatusReportFrequency`.
    pub report_interval: Duration,
    pub ntp: Option<NtpServer>,
    pub node_selector: Option<String>,
    pub linkerd_namespace: String,
    /// The node that this process runs on, whose clock it therefore shares.
    pub own_node: Option<String>,
}

/// With a fleet, agents measure the nodes too, and the caller must remove the fleet afterwards. `progress`
/// receives a short description of each new step.
async fn audit_cluster(
    cluster: &Cluster,
    fleet: Option<&Fleet>,
    options: &Options,
    progress: &dyn Fn(&str),
) -> Result<Outcome, Error> {
    let observation = observe::observe(cluster, fleet, options, progress).await?;
    Ok(verdict::decide(&observation, options))
}
