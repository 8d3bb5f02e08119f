//! The facts about a pod that decide whether and how it is restarted.

use std::{collections::BTreeMap, path::Path};

use async_recursion::async_recursion as boxed;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{
    self as core, NodeSelectorRequirement, NodeSelectorTerm, PodSpec, PodStatus,
};
use keelwatch_kube::{Cluster, Collection, Error, Node};

use crate::Proxy;

pub type Labels = BTreeMap<String, String>;

#[derive(Debug, Clone, Default)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    pub node: String,
    pub created: Timestamp,
    /// When its oldest running container started, by its node's clock.
    pub started: Option<Timestamp>,
    /// The owner's kind in lower case, and its name. A ReplicaSet with a template hash is replaced by its
    /// Deployment.
    pub owner: Option<(String, String)>,
    pub image: String,
    /// For a static pod, the UID that its kubelet knows it by.
    pub static_uid: Option<String>,
    pub host_paths: Vec<String>,
    /// Its containers' commands, arguments and variables. They are kept only if it has a hostPath.
    pub arguments: Vec<String>,
    /// The audience of each ServiceAccount token that it is given. The API server's own is empty.
    pub token_audiences: Vec<String>,
    pub proxy: Option<Proxy>,
    /// Its containers are not restarted once they succeed.
    pub runs_to_completion: bool,
    pub is_finished: bool,
    pub is_terminating: bool,
    pub is_ready: bool,
    /// The time of the latest crash, among containers that have restarted at least twice.
    pub last_crash: Option<Timestamp>,
    pub node_selector: Labels,
    /// Its required node affinity. A node must match one of these terms, if there are any.
    pub node_terms: Vec<NodeSelectorTerm>,
}

/// Reads the pods of one namespace, or of all.
#[boxed(?Send)]
pub async fn pods(cluster: &Cluster, namespace: Option<&str>) -> Result<Vec<Pod>, Error> {
    Ok(cluster.list_as(&Collection::within::<core::Pod>(namespace), Pod::of).await?.0)
}

impl Pod {
    pub fn subject(&self) -> String {
        format!("pod/{}/{}", self.namespace, self.name)
    }

    pub fn owner_subject(&self) -> Option<String> {
        self.owner.as_ref().map(|(kind, name)| format!("{kind}/{}/{name}", self.namespace))
    }

    pub fn is_static(&self) -> bool {
        self.static_uid.is_some()
    }

    pub fn is_keelwatchs(&self) -> bool {
        self.labels.get("app.kubernetes.io/name").is_some_and(|name| name == "keelwatch")
    }

    /// For a static pod, kubeadm's name for it, such as `kube-apiserver`.
    pub fn component(&self) -> Option<&str> {
        self.labels.get("component").filter(|_| self.is_static()).map(String::as_str)
    }

    /// Whether one of its hostPath volumes is this file, or a folder above it.
    pub fn mounts(&self, file: &str) -> bool {
        self.host_paths.iter().any(|path| Path::new(file).starts_with(path))
    }

    /// A kubelet that starts admits its pods again, and rejects those that its labels no longer match.
    pub fn fits(&self, node: &Node) -> bool {
        let matches = |term: &NodeSelectorTerm| {
            term.match_expressions.iter().flatten().all(|rule| holds(rule, node.label(&rule.key)))
                && term.match_fields.iter().flatten().all(|rule| holds(rule, Some(node.name())))
        };
        self.node_selector.iter().all(|(key, value)| node.label(key) == Some(value))
            && (self.node_terms.is_empty() || self.node_terms.iter().any(matches))
    }

    pub(crate) fn of(core::Pod { metadata, spec, status }: core::Pod) -> Self {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let labels = metadata.labels.unwrap_or_default();
        let controller =
            metadata.owner_references.into_iter().flatten().find(|owner| owner.controller == Some(true));
        let host_paths = host_paths(&spec);
        Self {
            proxy: Proxy::of(&spec, metadata.namespace.as_deref().unwrap_or_default()),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            uid: metadata.uid.unwrap_or_default(),
            created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            started: started(&status),
            owner: controller.map(|owner| workload_behind(&owner.kind, owner.name, &labels)),
            image: spec.containers.first().and_then(|first| first.image.clone()).unwrap_or_default(),
            static_uid: metadata.annotations.and_then(|mut all| all.remove("kubernetes.io/config.mirror")),
            arguments: if host_paths.is_empty() { Vec::new() } else { arguments(&spec) },
            host_paths,
            token_audiences: token_audiences(&spec),
            runs_to_completion: spec.restart_policy.is_some_and(|policy| policy != "Always"),
            is_finished: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
            is_terminating: metadata.deletion_timestamp.is_some(),
            is_ready: status.conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True"),
            last_crash: last_crash(status),
            node: spec.node_name.unwrap_or_default(),
            node_selector: spec.node_selector.unwrap_or_default(),
            node_terms: spec
                .affinity
                .and_then(|affinity| {
                    affinity.node_affinity?.required_during_scheduling_ignored_during_execution
                })
                .map_or_else(Vec::new, |required| required.node_selector_terms),
            labels,
        }
    }
}

fn workload_behind(kind: &str, name: String, labels: &Labels) -> (String, String) {
    let deployment = labels.get("pod-template-hash").and_then(|hash| name.strip_suffix(&format!("-{hash}")));
    match deployment.filter(|_| kind == "ReplicaSet") {
        Some(name) => ("deployment".to_owned(), name.to_owned()),
        None => (kind.to_lowercase(), name),
    }
}

fn host_paths(spec: &PodSpec) -> Vec<String> {
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mounts = Vec::from_iter(containers.flat_map(|container| container.volume_mounts.iter().flatten()));
    let mut paths = Vec::new();
    for volume in spec.volumes.iter().flatten() {
        let Some(host_path) = &volume.host_path else { continue };
        let sub_paths =
            mounts.iter().filter(|it| it.name == volume.name).filter_map(|it| it.sub_path.as_ref());
        paths.push(host_path.path.clone());
        paths.extend(
            sub_paths.map(|sub_path| Path::new(&host_path.path).join(sub_path).display().to_string()),
        );
    }
    paths
}

fn token_audiences(spec: &PodSpec) -> Vec<String> {
    let projected =
        spec.volumes.iter().flatten().filter_map(|volume| volume.projected.as_ref()?.sources.as_ref());
    let tokens = projected.flatten().filter_map(|source| source.service_account_token.as_ref());
    tokens.map(|token| token.audience.clone().unwrap_or_default()).collect()
}

fn arguments(spec: &PodSpec) -> Vec<String> {
    let mut all = Vec::new();
    for container in &spec.containers {
        all.extend([&container.command, &container.args].into_iter().flatten().flatten().cloned());
        all.extend(container.env.iter().flatten().filter_map(|variable| variable.value.clone()));
    }
    all
}

fn started(status: &PodStatus) -> Option<Timestamp> {
    let containers =
        [&status.container_statuses, &status.init_container_statuses].into_iter().flatten().flatten();
    containers
        .filter_map(|container| Some(container.state.as_ref()?.running.as_ref()?.started_at.as_ref()?.0))
        .min()
}

fn last_crash(status: PodStatus) -> Option<Timestamp> {
    let crashing =
        status.container_statuses.into_iter().flatten().filter(|container| container.restart_count > 1);
    crashing.filter_map(|container| Some(container.last_state?.terminated?.finished_at?.0)).max()
}

fn holds(rule: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.iter().any(|listed| listed == value));
    let number = |text: Option<&str>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(values.first().map(String::as_str)));
    match rule.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(own, limit)| own > limit),
        "Lt" => numbers.is_some_and(|(own, limit)| own < limit),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_sub_path_shows_which_file_of_a_wide_host_path_is_read() {
        let mount = json!({"name": "etc", "mountPath": "/ca.crt", "subPath": "kubernetes/pki/ca.crt"});
        let spec = json!({"containers": [{"name": "c", "volumeMounts": [mount]}],
            "volumes": [{"name": "etc", "hostPath": {"path": "/etc"}}]});
        assert_eq!(
            host_paths(&serde_json::from_value(spec).unwrap()),
            ["/etc", "/etc/kubernetes/pki/ca.crt"]
        );
    }
}
