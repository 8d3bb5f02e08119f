//! The few fields of a Node that audits read. Whole Nodes would take ten times the memory.

use std::collections::BTreeMap;

use async_recursion::async_recursion as boxed;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use keelwatch_results::changes::NodeSystem;
use serde::{Deserialize, de::IgnoredAny};

use crate::{Cluster, Collection, Error, ObjectRef};

/// How Cluster Autoscaler and Karpenter mark a node that they are about to delete.
const REMOVAL_TAINTS: [&str; 2] = ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"];
/// The labels of nodes that have no host of their own: Fargate, and the providers of virtual-kubelet.
pub const VIRTUAL_NODE_LABELS: [(&str, &str); 3] = [
    ("eks.amazonaws.com/compute-type", "fargate"),
    ("type", "virtual-kubelet"),
    ("liqo.io/type", "virtual-node"),
];

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    metadata: Meta,
    spec: Spec,
    status: Status,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Meta {
    name: String,
    uid: String,
    creation_timestamp: Option<Timestamp>,
    deletion_timestamp: Option<IgnoredAny>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<Annotations>,
}

#[derive(Debug, Clone, Deserialize)]
struct Annotations {
    #[serde(rename = "cluster.x-k8s.io/machine")]
    machine: Option<IgnoredAny>,
}

#[derive(Debug, Clone, Default, Deserialize)]
struct Spec {
    taints: Option<Vec<Taint>>,
    unschedulable: Option<bool>,
}

#[derive(Debug, Clone, Deserialize)]
struct Taint {
    key: String,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    conditions: Option<Vec<Condition>>,
    node_info: Option<NodeInfo>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeInfo {
    kubelet_version: String,
    kernel_version: String,
    #[serde(rename = "bootID")]
    boot_id: String,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    r#type: String,
    pub status: String,
    pub reason: Option<String>,
    pub message: Option<String>,
    pub last_heartbeat_time: Option<Timestamp>,
    pub last_transition_time: Option<Timestamp>,
}

impl Cluster {
    /// Sorted by name.
    #[boxed(?Send)]
    pub async fn nodes(&self, label_selector: Option<&str>) -> Result<Vec<Node>, Error> {
        let (mut nodes, _) =
            self.list::<Node>(&Collection::all::<core::Node>().with_labels(label_selector)).await?;
        nodes.sort_by(|a, b| a.name().cmp(b.name()));
        Ok(nodes)
    }

    #[boxed(?Send)]
    pub async fn node(&self, name: &str) -> Result<Option<Node>, Error> {
        self.get(&ObjectRef::cluster_scoped::<core::Node>(name)).await
    }
}

impl Node {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn uid(&self) -> &str {
        &self.metadata.uid
    }

    pub fn created(&self) -> Option<Timestamp> {
        self.metadata.creation_timestamp
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn system(&self) -> NodeSystem {
        let info = self.status.node_info.clone().unwrap_or_default();
        NodeSystem { kubelet: info.kubelet_version, kernel: info.kernel_version, boot_id: info.boot_id }
    }

    pub fn is_owned_by_cluster_api(&self) -> bool {
        self.metadata.annotations.as_ref().is_some_and(|annotations| annotations.machine.is_some())
    }

    pub fn zone(&self) -> Option<&str> {
        self.label("topology.kubernetes.io/zone")
    }

    pub fn is_control_plane(&self) -> bool {
        self.label("node-role.kubernetes.io/control-plane").is_some()
    }

    pub fn is_linux(&self) -> bool {
        self.label("kubernetes.io/os").is_none_or(|os| os == "linux")
    }

    pub fn is_virtual(&self) -> bool {
        VIRTUAL_NODE_LABELS.iter().any(|(key, value)| self.label(key) == Some(value))
    }

    pub fn is_being_removed(&self) -> bool {
        self.metadata.deletion_timestamp.is_some() || REMOVAL_TAINTS.iter().any(|key| self.has_taint(key))
    }

    /// Whether keelwatch should start its per-node pods there.
    pub fn takes_node_pods(&self) -> bool {
        self.is_linux() && !self.is_virtual() && !self.is_being_removed()
    }

    pub fn is_cordoned(&self) -> bool {
        self.spec.unschedulable == Some(true)
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.spec.taints.iter().flatten().any(|taint| taint.key == key)
    }

    /// Whether the node controller has stopped hearing from the node.
    pub fn is_silent(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == "Unknown")
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == "True")
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().flatten().find(|condition| condition.r#type == kind)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_autoscalers_taint_means_that_a_node_is_being_removed_and_a_cordon_does_not() {
        for (key, expected) in
            [("ToBeDeletedByClusterAutoscaler", true), ("node.kubernetes.io/unschedulable", false)]
        {
            let node: Node = serde_json::from_value(json!({"spec": {"taints": [{"key": key}]}})).unwrap();
            assert_eq!(node.is_being_removed(), expected);
        }
    }
}
