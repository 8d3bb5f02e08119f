//! Whether a cluster can be rotated and is healthy enough, judged from the API alone.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::{Cluster, Node};
use keelwatch_results::text::{some_of, time};
use keelwatch_rotation_driver::{Error, cannot};
use keelwatch_workloads::{Exclusions, WorkloadSnapshot};

/// The record of a larger cluster would not fit in a ConfigMap.
const MAX_NODES: usize = 1_000;
/// The kubelet's longest back-off. A pod in a crash loop is ready for moments in between.
const CRASH_MEMORY: SignedDuration = SignedDuration::from_mins(5);
const EXPIRED_ADVICE: &str = "follow \"Expired certificates\" in docs/rotation.md";

pub const BACKUP_ADVICE: &str =
    "Keep a backup of /etc/kubernetes from each control-plane host, and a snapshot of etcd, off the hosts.";

pub async fn read_cluster(cluster: &Cluster) -> Result<(Vec<Node>, WorkloadSnapshot), Error> {
    tokio::try_join!(cluster.nodes(None), WorkloadSnapshot::read(cluster, None))
        .map_err(cannot("list nodes and workloads"))
}

/// Why the cluster cannot be rotated at all. No flag overrides this.
pub fn obstacle(nodes: &[Node], snapshot: &WorkloadSnapshot, now: Timestamp) -> Option<String> {
    let component =
        |name: &str| ["kube-apiserver", "kube-controller-manager", "kube-scheduler"].contains(&name);
    let control_plane = snapshot
        .pods
        .iter()
        .filter(|pod| pod.is_static && pod.labels.get("component").is_some_and(|name| component(name)));
    let versions: BTreeSet<_> =
        control_plane.filter_map(|pod| pod.image.split('@').next()?.rsplit(':').next()).collect();
    let others: Vec<_> = nodes.iter().filter(|node| !node.is_linux()).map(Node::name).collect();
    let cas = snapshot.root_cas();
    if !nodes.iter().any(Node::is_control_plane) || versions.is_empty() {
        let is_gke = nodes.iter().any(|node| node.label("cloud.google.com/gke-nodepool").is_some());
        let advice = match is_gke {
            true => "on GKE, use `gcloud container clusters update CLUSTER --start-credential-rotation`",
            false => "use your provider's or distribution's own procedure",
        };
        Some(format!("the control plane is managed, or is not kubeadm's: {advice}"))
    } else if let Some(expired) = cas.first().filter(|_| cas.iter().all(|ca| ca.not_after < now)) {
        Some(format!("the root CA expired on {}: {EXPIRED_ADVICE}", time(expired.not_after)))
    } else if versions.len() > 1 {
        Some(format!(
            "an upgrade is under way, since the control plane runs {}: finish it first",
            some_of(&Vec::from_iter(versions))
        ))
    } else if !others.is_empty() {
        Some(format!("only Linux hosts can be changed, and these would be locked out: {}", some_of(&others)))
    } else {
        (nodes.len() > MAX_NODES).then(|| format!("a rotation can follow at most {MAX_NODES} nodes"))
    }
}

/// Each check that fails, by name.
pub fn health_problems(
    nodes: &[Node],
    snapshot: &WorkloadSnapshot,
    exclusions: &Exclusions,
    now: Timestamp,
) -> Vec<String> {
    let is_a_job = |owner: &(String, String)| owner.0 == "job";
    let pods = snapshot
        .relevant_pods(exclusions)
        .map(|(pod, _)| pod)
        .filter(|pod| !pod.is_terminating && !pod.owner.as_ref().is_some_and(is_a_job));
    // A rotation restarts static pods itself, so an earlier one would look like their crash loop.
    let unhealthy = pods.filter(|pod| {
        !pod.is_ready
            || !pod.is_static && pod.last_crash.is_some_and(|at| now.duration_since(at) < CRASH_MEMORY)
    });
    let unhealthy: Vec<_> = unhealthy.map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect();
    let down = nodes.iter().filter(|node| !node.is_ready()).map(|node| node.name().to_owned()).collect();
    let checks = [("nodes are not Ready", down), ("pods are not ready, or keep crashing", unhealthy)];
    checks
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(check, names)| format!("{check}: {}", some_of(names)))
        .collect()
}

#[cfg(test)]
mod tests {
    use keelwatch_workloads::Pod;
    use serde_json::json;

    use super::*;

    fn node(labels: serde_json::Value) -> Node {
        serde_json::from_value(json!({"metadata": {"name": "n", "labels": labels}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}})).unwrap()
    }

    fn with_api_servers(versions: &[&str]) -> WorkloadSnapshot {
        let labels = [("component".to_owned(), "kube-apiserver".to_owned())];
        let pod = |version| Pod {
            is_static: true,
            is_ready: true,
            labels: labels.clone().into(),
            image: format!("r:5000/a:{version}"),
            ..Pod::default()
        };
        WorkloadSnapshot { pods: versions.iter().map(pod).collect(), ..WorkloadSnapshot::default() }
    }

    #[test]
    fn a_managed_or_half_upgraded_control_plane_is_refused_with_what_to_do() {
        let kubeadm = [node(json!({"node-role.kubernetes.io/control-plane": ""}))];
        let now = Timestamp::now();
        assert_eq!(obstacle(&kubeadm, &with_api_servers(&["v1", "v1"]), now), None);
        assert!(obstacle(&kubeadm, &with_api_servers(&["v1", "v2"]), now).unwrap().contains("runs v1, v2"));
        assert!(obstacle(&kubeadm, &with_api_servers(&[]), now).unwrap().contains("distribution's own"));
        let gke = [node(json!({"cloud.google.com/gke-nodepool": "a"}))];
        assert!(
            obstacle(&gke, &WorkloadSnapshot::default(), now)
                .unwrap()
                .contains("--start-credential-rotation")
        );
    }

    #[test]
    fn a_crash_loop_is_not_ready_even_between_crashes() {
        let now = Timestamp::now();
        let mut snapshot = WorkloadSnapshot::default();
        for (name, minutes) in [("looping", 1), ("fixed", 10)] {
            let last_crash = Some(now - SignedDuration::from_mins(minutes));
            snapshot.pods.push(Pod {
                namespace: "a".to_owned(),
                name: name.to_owned(),
                is_ready: true,
                last_crash,
                ..Pod::default()
            });
        }
        assert_eq!(
            health_problems(&[node(json!({}))], &snapshot, &Exclusions::default(), now),
            ["pods are not ready, or keep crashing: a/looping"]
        );
    }
}
