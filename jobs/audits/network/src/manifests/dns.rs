//! The cluster's DNS, scaled to zero.

use keelwatch_results::{Finding, Severity};

use super::objects::Objects;

/// One DNS Deployment may be at zero if another takes its place, as GKE's guide to a custom one has it.
pub fn check(objects: &Objects) -> Vec<Finding> {
    let servers = objects.workloads.values().filter(|workload| workload.is_cluster_dns());
    let (stopped, running): (Vec<_>, Vec<_>) = servers.partition(|server| server.spec.replicas == Some(0));
    let stopped = stopped.into_iter().filter(|_| running.is_empty());
    stopped
        .map(|server| {
            let message = format!("{} has 0 replicas, so no pod could resolve a name", server.name);
            let remedy = "Set `replicas` to 2 or more, or leave it out if an autoscaler manages it.";
            server.finding("network.dns-scaled-to-zero", Severity::Fail, message, remedy)
        })
        .collect()
}
