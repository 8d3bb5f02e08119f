//! Tells a misspelt kind from one that an audit has no use for.

use serde_json::Value;

const BUILT_IN_APIS: [&str; 3] = ["v1", "apps/v1", "batch/v1"];

/// The kinds of those APIs, and the two others that are written with `v1`: a kubeconfig's and OpenShift's.
const KINDS: &str = "Binding ComponentStatus ConfigMap ControllerRevision CronJob DaemonSet Deployment Endpoints Event Job \
    LimitRange Namespace Node PersistentVolume PersistentVolumeClaim Pod PodTemplate ReplicaSet ReplicationController \
    ResourceQuota Secret Service ServiceAccount StatefulSet Config DeploymentConfig";

pub fn is_unknown(kind: &str, object: &Value) -> bool {
    let is_built_in = object["apiVersion"].as_str().is_some_and(|api| BUILT_IN_APIS.contains(&api));
    is_built_in && !kind.ends_with("List") && !KINDS.split(' ').any(|known| known == kind)
}
