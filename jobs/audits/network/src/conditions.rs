//! NWPD's two node conditions, set on the node at fault and not on the nodes that noticed.

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use keelwatch_kube::{Cluster, Collection, Error, Node, ObjectRef};
use keelwatch_results::{Severity, network::Network};
use serde::de::IgnoredAny;
use serde_json::json;

use crate::{blame::Explained, model::Sweep};

const CONDITIONS: [(Network, &str); 2] =
    [(Network::Pod, "ClusterNetworkProblem"), (Network::Host, "HostNetworkProblem")];

pub struct ConditionChange<'a> {
    node: &'a Node,
    condition: &'static str,
    /// `None` clears the condition.
    problem: Option<String>,
}

pub async fn apply_all(cluster: &Cluster, changes: Vec<ConditionChange<'_>>) -> Result<(), String> {
    let mut first_error = None;
    for change in changes {
        if let Err(error) = apply(cluster, &change).await {
            first_error.get_or_insert(format!(
                "cannot update {} on {}: {error}",
                change.condition,
                change.node.name()
            ));
        }
    }
    first_error.map_or(Ok(()), Err)
}

/// A condition is cleared only if this sweep measured that network of that node.
pub fn changes<'a>(nodes: &'a [Node], sweep: &Sweep, verdict: &[Explained]) -> Vec<ConditionChange<'a>> {
    let mut changes = Vec::new();
    for node in nodes {
        let Ok(id) =
            sweep.hosts.binary_search_by(|host| host.name.as_str().cmp(node.name())).map(|id| id as u32)
        else {
            continue;
        };
        for (network, condition) in CONDITIONS {
            let is_at_fault = |e: &&Explained| {
                e.node.as_ref().is_some_and(|(host, networks)| *host == id && networks.contains(&network))
            };
            let problem = verdict
                .iter()
                .filter(is_at_fault)
                .find(|e| e.finding.severity == Severity::Fail)
                .map(|e| e.finding.message.clone());
            let was_measured = || {
                let edges = sweep.jobs.iter().filter(|job| job.from == network).flat_map(|job| &job.edges);
                edges.into_iter().any(|edge| edge.src == id && edge.tally.observations > 0)
            };
            if problem.is_some() != is_set(node, condition) && (problem.is_some() || was_measured()) {
                changes.push(ConditionChange { node, condition, problem });
            }
        }
    }
    changes
}

fn is_set(node: &Node, condition: &str) -> bool {
    node.condition(condition).is_some_and(|condition| condition.status == "True")
}

async fn apply(
    cluster: &Cluster,
    ConditionChange { node, condition, problem }: &ConditionChange<'_>,
) -> Result<(), Error> {
    let (status, reason, kind, message) = match problem {
        Some(message) => ("True", "FailedNetworkChecks", "Warning", message.as_str()),
        None => ("False", "NoNetworkProblems", "Normal", "The latest probes show no fault with this node"),
    };
    let now = Timestamp::now();
    let time = format!("{now:.0}");
    let patch = json!({"status": {"conditions": [
        {"type": condition, "status": status, "reason": reason, "message": message, "lastHeartbeatTime": time, "lastTransitionTime": time},
    ]}});
    let node_status = ObjectRef::cluster_scoped::<core::Node>(node.name()).subresource("status");
    cluster.patch::<IgnoredAny>(&node_status, &patch).await?;

    let name = format!("keelwatch.{:x}", now.as_nanosecond());
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": name},
        "involvedObject": {"kind": "Node", "name": node.name(), "uid": node.uid()},
        "type": kind, "reason": reason, "message": format!("{condition}: {message}"),
        "source": {"component": "keelwatch"}, "firstTimestamp": time, "lastTimestamp": time, "count": 1,
    });
    // Events about a Node, which has no namespace, belong in `default`.
    cluster
        .create::<IgnoredAny>(&Collection::namespaced::<core::Event>("default"), &name, &event)
        .await
        .map(drop)
}
