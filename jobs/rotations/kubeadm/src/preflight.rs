//! Whether a cluster can be rotated and is healthy enough. `plan` and `run` make the same judgements.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::{Cluster, Node};
use keelwatch_node_files::{Flags, Layout, paths};
use keelwatch_results::{
    Finding, Outcome,
    text::{some_of, time},
};
use keelwatch_rotation_driver::{Error, Kind, Rotation, Wait, cannot, status::listed};
use keelwatch_workloads::{Exclusions, Pod, WorkloadSnapshot};
use tokio::time::{Instant, sleep};

use crate::{
    RotationOptions,
    credential::Credential,
    flags::{API_SERVER, COMPONENTS, ETCD, EXTERNAL_ETCD, flag_problems},
    hosts::Survey,
};

/// The record of a larger cluster would not fit in a ConfigMap.
const MAX_NODES: usize = 1_000;
/// The kubelet's longest back-off. A pod in a crash loop is ready for moments in between.
const CRASH_MEMORY: SignedDuration = SignedDuration::from_mins(5);
/// A rotation fixes these, or they are the very reason for it.
const EXPECTED_FINDINGS: [&str; 4] =
    ["certs.expiring", "certs.rotation-incomplete", "certs.stale-process", "certs.left-behind"];
/// Pods are briefly not ready after a kubelet restarts.
const SETTLE_TIME: Duration = Duration::from_secs(20);

pub const BACKUP_ADVICE: &str =
    "Keep a backup of /etc/kubernetes from each control-plane host, and a snapshot of etcd, off the hosts.";

pub async fn read_cluster(cluster: &Cluster) -> Result<(Vec<Node>, WorkloadSnapshot), Error> {
    tokio::try_join!(cluster.nodes(None), WorkloadSnapshot::read(cluster, None))
        .map_err(cannot("list nodes and workloads"))
}

/// This comes before the first Job, which would wait for a node that is down.
pub async fn require_healthy_cluster<K: Kind>(
    options: &RotationOptions,
    rotation: &Rotation<'_, K>,
) -> Result<(), Error> {
    let deadline = Instant::now() + SETTLE_TIME;
    loop {
        let (nodes, snapshot) = read_cluster(rotation.cluster()).await?;
        let problems = health_problems(&nodes, &snapshot, &options.exclusions, rotation.now());
        if problems.is_empty() || Instant::now() > deadline {
            misplaced_pods(&nodes, &snapshot).inspect(|warning| tracing::warn!("{warning}"));
            return fail_unless_forced(options, &problems);
        }
        sleep(Duration::from_millis(500)).await;
    }
}

pub fn fail_unless_forced(options: &RotationOptions, failed_checks: &[String]) -> Result<(), Error> {
    if options.force {
        failed_checks.iter().for_each(|check| tracing::warn!("--force overrides this check: {check}"));
    } else if !failed_checks.is_empty() {
        return Err(Error::Failed(format!("The preflight failed: {}", failed_checks.join("; "))));
    }
    Ok(())
}

pub fn audit_problem((name, result): (&str, Result<Outcome, String>)) -> Option<String> {
    let causes = match result {
        Ok(outcome) => [blocking_findings(&outcome.findings), Vec::from_iter(outcome.trouble)].concat(),
        Err(cause) => vec![cause],
    };
    (!causes.is_empty()).then(|| format!("the {name} audit does not pass: {}", some_of(&causes)))
}

/// Why the cluster cannot be rotated at all. No flag overrides this.
pub fn obstacle(
    credential: Credential,
    nodes: &[Node],
    snapshot: &WorkloadSnapshot,
    now: Timestamp,
) -> Option<String> {
    let is_of_kubernetes =
        |pod: &&Pod| pod.component().is_some_and(|name| name != ETCD && COMPONENTS.contains(&name));
    let control_plane: Vec<_> = snapshot.pods.iter().filter(is_of_kubernetes).collect();
    let versions: BTreeSet<_> =
        control_plane.iter().filter_map(|pod| pod.image.split('@').next()?.rsplit(':').next()).collect();
    let others: Vec<_> = nodes.iter().filter(|node| !node.is_linux()).map(Node::name).collect();
    let cas = snapshot.root_cas();
    if !nodes.iter().any(Node::is_control_plane) || versions.is_empty() {
        let is_gke = nodes.iter().any(|node| node.label("cloud.google.com/gke-nodepool").is_some());
        let advice = match is_gke {
            true => "on GKE, use `gcloud container clusters update CLUSTER --start-credential-rotation`",
            false => "use your provider's or distribution's own procedure",
        };
        Some(format!("the control plane is managed, or is not kubeadm's: {advice}"))
    } else if let Some(node) = nodes.iter().find(|node| node.is_owned_by_cluster_api()) {
        Some(format!(
            "Cluster API owns this cluster, since {} has the annotation cluster.x-k8s.io/machine. Its management cluster \
             keeps the CA, so scaling and upgrades would break after a rotation here",
            node.name()
        ))
    } else if cas.is_empty() {
        Some("the ConfigMap kube-system/kube-root-ca.crt is missing or holds no certificate, so the current CA is unknown".to_owned())
    } else if let Some(problem) = control_plane
        .iter()
        .filter(|_| credential == Credential::RootCa)
        .find_map(|pod| flag_problem(pod, snapshot))
    {
        Some(problem)
    } else if credential == Credential::EtcdCa
        && !snapshot.pods.iter().any(|pod| pod.component() == Some(ETCD))
    {
        Some(EXTERNAL_ETCD.to_owned())
    } else if let Some(expired) = cas.first().filter(|_| cas.iter().all(|ca| ca.not_after < now)) {
        Some(format!("the root CA expired on {}: run `keelwatch rescue`", time(expired.not_after)))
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

/// The layout that the mirror pods show for a node. A worker is taken to have that of the control plane.
pub fn layout_in_api(snapshot: &WorkloadSnapshot, node: &str) -> Layout {
    let api_servers = || snapshot.pods.iter().filter(|pod| pod.component() == Some(API_SERVER));
    let nearest = api_servers().find(|pod| pod.node == node).or_else(|| api_servers().next());
    nearest.map(|pod| Layout::of_api_server(&Flags::of(&pod.arguments))).unwrap_or_default()
}

/// Only the host can tell whether pki is a link to the real folder, so here it is taken to be one.
fn flag_problem(pod: &Pod, snapshot: &WorkloadSnapshot) -> Option<String> {
    let layout = layout_in_api(snapshot, &pod.node);
    let own_name = |path: &str| {
        path.strip_prefix(&format!("{}/", paths::PKI)).map_or(path.to_owned(), |name| layout.file(name))
    };
    let problem =
        flag_problems(pod.component()?, &Flags::of(&pod.arguments), &layout, own_name).into_iter().next()?;
    Some(format!("{} cannot be rotated: {problem}", pod.node))
}

/// Why these hosts cannot be rotated at all. No flag overrides this.
pub fn host_obstacle(nodes: &[Node], survey: &Survey) -> Option<String> {
    let problem_of = |node: &Node| {
        let facts = survey.get(node.name())?;
        let is_mislabelled = node.is_control_plane() != facts.is_control_plane();
        let wrong_label =
            is_mislabelled.then(|| "its control-plane label does not match its manifests".to_owned());
        let problem = facts.refusals.first().or(facts.key_problem.as_ref()).cloned().or(wrong_label)?;
        Some(format!("{}: {problem}", node.name()))
    };
    let problems: Vec<_> = nodes.iter().filter_map(problem_of).collect();
    (!problems.is_empty()).then(|| format!("these hosts cannot be rotated: {}", some_of(&problems)))
}

pub fn host_health_problems(survey: &Survey) -> impl Iterator<Item = String> {
    survey.iter().filter_map(|(name, facts)| Some(format!("on {name}, {}", facts.health_problems.first()?)))
}

/// The findings of an audit that stop a rotation from starting, each as its code and subject.
pub fn blocking_findings<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Vec<String> {
    let blocking = findings
        .into_iter()
        .filter(|finding| finding.counts() && !EXPECTED_FINDINGS.contains(&finding.code.as_str()));
    blocking.map(|finding| format!("{} {}", finding.code, finding.subject)).collect()
}

/// A warning about the pods that a restarted kubelet would reject, if there are any.
pub fn misplaced_pods(nodes: &[Node], snapshot: &WorkloadSnapshot) -> Option<String> {
    let by_name: BTreeMap<_, _> = nodes.iter().map(|node| (node.name(), node)).collect();
    let is_misplaced =
        |pod: &&Pod| !pod.is_finished && by_name.get(pod.node.as_str()).is_some_and(|node| !pod.fits(node));
    let subjects: Vec<_> = snapshot.pods.iter().filter(is_misplaced).map(Pod::subject).collect();
    (!subjects.is_empty()).then(|| {
        format!("These pods no longer match their node's labels, so its kubelet may stop them when it restarts: {}", listed(&subjects))
    })
}

/// A pod with no probe is ready as soon as it starts, so its restart may have looked like a success. One that crashed
/// only while the API server was down is given time to show that.
pub async fn require_no_new_pod_to_crash<K: Kind>(
    options: &RotationOptions,
    rotation: &Rotation<'_, K>,
) -> Result<(), Error> {
    let began = rotation.read(|record| record.steps.iter().map(|step| step.started).min())?;
    let look = async || {
        let snapshot =
            WorkloadSnapshot::read(rotation.cluster(), None).await.map_err(cannot("list workloads"))?;
        let pods = snapshot.relevant_pods(&options.exclusions).map(|(pod, _)| pod);
        let is_new = |pod: &&Pod| !pod.is_static() && !pod.runs_to_completion && Some(pod.created) >= began;
        let keeps_crashing = |pod: &&Pod| {
            pod.last_crash.is_some_and(|at| !pod.is_ready || rotation.now().duration_since(at) < CRASH_MEMORY)
        };
        let crashing = Vec::from_iter(pods.filter(is_new).filter(keeps_crashing).map(Pod::subject));
        Ok(match crashing.is_empty() {
            true => Wait::Ready(()),
            false => Wait::Waiting(format!(
                "these pods started during the rotation and keep crashing, so fix or exclude them: {}",
                listed(&crashing)
            )),
        })
    };
    rotation.wait_for(CRASH_MEMORY.unsigned_abs() + SETTLE_TIME, look).await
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
            || !pod.is_static() && pod.last_crash.is_some_and(|at| now.duration_since(at) < CRASH_MEMORY)
    });
    let unhealthy: Vec<_> = unhealthy.map(|pod| format!("{}/{}", pod.namespace, pod.name)).collect();
    let down = nodes
        .iter()
        .filter(|node| !node.is_ready() && !node.is_being_removed())
        .map(|node| node.name().to_owned())
        .collect();
    let checks = [("nodes are not Ready", down), ("pods are not ready, or keep crashing", unhealthy)];
    checks
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(check, names)| format!("{check}: {}", some_of(names)))
        .collect()
}

#[cfg(test)]
mod tests {
    use keelwatch_x509::{KeyType, PrivateKey, issue::Authority};
    use serde_json::json;

    use super::*;

    fn node(labels: serde_json::Value) -> Node {
        serde_json::from_value(json!({"metadata": {"name": "n", "labels": labels}, "status": {"conditions": [{"type": "Ready", "status": "True"}]}})).unwrap()
    }

    fn with_api_servers(versions: &[&str]) -> WorkloadSnapshot {
        let labels = [("component".to_owned(), "kube-apiserver".to_owned())];
        let pod = |version| Pod {
            static_uid: Some(String::new()),
            arguments: vec!["--client-ca-file=/etc/kubernetes/pki/ca.crt".to_owned()],
            is_ready: true,
            labels: labels.clone().into(),
            image: format!("r:5000/a:{version}"),
            ..Pod::default()
        };
        let now = Timestamp::now();
        let key = PrivateKey::generate(KeyType::Ecdsa(256)).unwrap();
        let ca = Authority::create(&"CN=ca".parse().unwrap(), key, now, now + CRASH_MEMORY).unwrap();
        let mut snapshot =
            WorkloadSnapshot { pods: versions.iter().map(pod).collect(), ..WorkloadSnapshot::default() };
        snapshot.published.entry("kube-system".to_owned()).or_default().cas = ca.certificate().into();
        snapshot
    }

    #[test]
    fn a_managed_or_half_upgraded_control_plane_is_refused_with_what_to_do() {
        let kubeadm = [node(json!({"node-role.kubernetes.io/control-plane": ""}))];
        let now = Timestamp::now();
        assert_eq!(obstacle(Credential::RootCa, &kubeadm, &with_api_servers(&["v1", "v1"]), now), None);
        assert!(
            obstacle(Credential::RootCa, &kubeadm, &with_api_servers(&["v1", "v2"]), now)
                .unwrap()
                .contains("runs v1, v2")
        );
        assert!(
            obstacle(Credential::RootCa, &kubeadm, &with_api_servers(&[]), now)
                .unwrap()
                .contains("distribution's own")
        );
        assert!(
            obstacle(Credential::EtcdCa, &kubeadm, &with_api_servers(&["v1"]), now)
                .unwrap()
                .contains("etcd is external")
        );
        let gke = [node(json!({"cloud.google.com/gke-nodepool": "a"}))];
        assert!(
            obstacle(Credential::RootCa, &gke, &WorkloadSnapshot::default(), now)
                .unwrap()
                .contains("--start-credential-rotation")
        );
    }

    #[test]
    fn a_node_that_cannot_be_changed_or_followed_is_refused() {
        let control_plane = node(json!({"node-role.kubernetes.io/control-plane": ""}));
        let windows = node(json!({"kubernetes.io/os": "windows"}));
        for (nodes, expected) in [
            (vec![node(json!({}))], "is not kubeadm's"),
            (vec![control_plane.clone(), windows], "only Linux hosts"),
            (vec![control_plane.clone(); MAX_NODES + 1], "at most"),
        ] {
            let found = obstacle(Credential::RootCa, &nodes, &with_api_servers(&["v1"]), Timestamp::now());
            assert!(found.unwrap().contains(expected), "{expected}");
        }
        let of_a_worker = Survey::from([("n".to_owned(), Default::default())]);
        assert_eq!(host_obstacle(&[node(json!({}))], &of_a_worker), None);
        assert!(
            host_obstacle(&[control_plane], &of_a_worker).unwrap().contains("does not match its manifests")
        );
    }

    #[test]
    fn an_audit_that_could_not_run_is_a_problem() {
        assert!(audit_problem(("clock", Err("no access".to_owned()))).unwrap().contains("no access"));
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
