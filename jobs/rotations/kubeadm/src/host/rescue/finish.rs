//! The end of a rescue, through the API that has just come back.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{StreamExt, stream};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{self as core, Secret},
};
use keelwatch_kube::{Cluster, Collection, ConnectOptions, Error, Node, NodeJob, NodeJobs, PodState};
use keelwatch_results::text::some_of;
use keelwatch_workloads::{Exclusions, Pod, RestartRequest, WorkloadSnapshot};
use keelwatch_x509::{Bundle, seal::Recipient};
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    flags::API_SERVER, host::health::ADMIN_KUBECONFIG, root_ca::published::publish_for_joining_nodes,
};

/// A kubelet renews its Lease every 10 s, and backs off for up to 7 s.
const HEARTBEAT_TIME: Duration = Duration::from_secs(30);
const CONTROLLERS_TIME: Duration = Duration::from_secs(120);
const WORKLOAD_TIME: Duration = Duration::from_secs(90);
const WORKLOADS_AT_ONCE: usize = 10;
const POLL: Duration = Duration::from_millis(500);
const NAMESPACE: &str = "kube-system";

/// Returns the notes, and what is left to do.
pub async fn finish(
    cas: &Bundle,
    restart_pods: bool,
    at_a_console: bool,
) -> Result<(Vec<String>, Vec<String>), String> {
    let (cluster, nodes) = connect().await?;
    if restart_pods {
        publish_for_joining_nodes(&cluster, cas).await.map_err(|error| error.to_string())?;
    }
    let silent = silent_nodes(&cluster, &nodes).await?;
    if !silent.is_empty() {
        return Ok((Vec::new(), how_to_rescue(&cluster, &silent, at_a_console).await?));
    }
    let (notes, mut left_to_do) =
        if restart_pods { restart_workloads(&cluster, cas).await? } else { Default::default() };
    left_to_do.extend(try_a_pod_on_each(&cluster, &nodes).await?);
    Ok((notes, left_to_do))
}

/// Returns what is left to do.
pub async fn find_silent_nodes(at_a_console: bool) -> Result<Vec<String>, String> {
    let (cluster, nodes) = connect().await?;
    match silent_nodes(&cluster, &nodes).await? {
        none if none.is_empty() => Ok(Vec::new()),
        silent => how_to_rescue(&cluster, &silent, at_a_console).await,
    }
}

async fn connect() -> Result<(Cluster, Vec<Node>), String> {
    let options = ConnectOptions { kubeconfig: Some(ADMIN_KUBECONFIG.into()), ..ConnectOptions::default() };
    let cluster = Cluster::connect(&options).await.map_err(cannot("read admin.conf"))?;
    cluster.expect_outages_of(CONTROLLERS_TIME);
    let mut nodes = cluster.nodes(None).await.map_err(cannot("list nodes"))?;
    nodes.retain(|node| !node.is_virtual() && !node.is_being_removed());
    Ok((cluster, nodes))
}

/// A Node still says Ready for a while after the API's return, so only a fresh heartbeat counts.
async fn silent_nodes<'a>(cluster: &Cluster, nodes: &'a [Node]) -> Result<Vec<&'a Node>, String> {
    let versions = async || {
        let name_and_version = |lease: Lease| (lease.metadata.name, lease.metadata.resource_version);
        let listed =
            cluster.list_as(&Collection::namespaced::<Lease>("kube-node-lease"), name_and_version).await;
        listed.map(|(leases, _)| BTreeMap::from_iter(leases)).map_err(cannot("list the nodes' Leases"))
    };
    let first = versions().await?;
    let give_up = Instant::now() + HEARTBEAT_TIME;
    loop {
        sleep(POLL).await;
        let latest = versions().await?;
        let is_silent = |node: &&Node| {
            let name = Some(node.name().to_owned());
            latest.get(&name) == first.get(&name)
        };
        let silent = Vec::from_iter(nodes.iter().filter(is_silent));
        if silent.is_empty() || Instant::now() > give_up {
            return Ok(silent);
        }
    }
}

async fn how_to_rescue(
    cluster: &Cluster,
    silent: &[&Node],
    at_a_console: bool,
) -> Result<Vec<String>, String> {
    let (control_plane, workers): (Vec<&Node>, Vec<&Node>) =
        silent.iter().partition(|node| node.is_control_plane());
    let names = |nodes: &[&Node]| Vec::from_iter(nodes.iter().map(|node| node.name())).join(", ");
    let mut lines = Vec::new();
    if !at_a_console {
        lines.push(format!("These nodes do not report: {}. Add each with --host.", names(silent)));
    } else {
        lines.extend(
            (!control_plane.is_empty())
                .then(|| format!("On {}, run: keelwatch rescue", names(&control_plane))),
        );
        if !workers.is_empty() {
            lines.push(format!(
                "On {}, run within two hours: keelwatch rescue --token {}",
                names(&workers),
                create_token(cluster).await?
            ));
        }
        lines.push("Then run `keelwatch rescue` here again.".to_owned());
    }
    lines.push("Delete the Node of any host that is gone for good.".to_owned());
    Ok(lines)
}

/// As `kubeadm token create` does.
async fn create_token(cluster: &Cluster) -> Result<String, String> {
    let random = String::from_iter(
        Recipient::random_seed()?
            .map(|byte| char::from(b"abcdefghijklmnopqrstuvwxyz234567"[usize::from(byte % 32)])),
    );
    let (id, secret) = (&random[..6], &random[6..22]);
    let expiration =
        (Timestamp::now() + SignedDuration::from_hours(2)).strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    let name = format!("bootstrap-token-{id}");
    let object = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "type": "bootstrap.kubernetes.io/token",
        "stringData": {
            "description": "keelwatch rescue", "token-id": id, "token-secret": secret, "expiration": expiration,
            "usage-bootstrap-authentication": "true", "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
        },
    });
    cluster
        .create::<IgnoredAny>(&Collection::namespaced::<Secret>(NAMESPACE), &name, &object)
        .await
        .map_err(cannot("create a bootstrap token"))?;
    Ok(format!("{id}.{secret}"))
}

/// A client rejects the API server for as long as it has the expired CA in memory.
async fn restart_workloads(cluster: &Cluster, cas: &Bundle) -> Result<(Vec<String>, Vec<String>), String> {
    let snapshot = wait_for_published(cluster, cas).await?;
    let exclusions = Exclusions::default();
    let is_due = |snapshot: &WorkloadSnapshot, pod: &Pod| {
        !pod.token_audiences.is_empty() && snapshot.predates_root_ca(pod, None)
    };
    let due = snapshot.due(&exclusions, |pod| is_due(&snapshot, pod));
    let mut subjects = Vec::from_iter(due.restarts.iter().map(|restart| restart.workload.subject()));
    subjects.sort_by_key(|subject| !subject.contains(&format!("/{NAMESPACE}/")));
    let restart = async |subject: &String| {
        let request = RestartRequest {
            subject,
            exclusions: &exclusions,
            is_due: &is_due,
            timeout: WORKLOAD_TIME,
            report: &|_| {},
        };
        request.run(cluster).await.err().map(|error| format!("{error}."))
    };
    let failures: Vec<_> =
        stream::iter(subjects.iter().map(restart)).buffered(WORKLOADS_AT_ONCE).collect().await;
    let stuck = Vec::from_iter(due.blockers.iter().filter(|it| !it.ends_by_itself).map(ToString::to_string));
    let mut notes = Vec::from_iter((!stuck.is_empty()).then(|| {
        format!("These may still have the expired CA, so restart them yourself: {}.", stuck.join(", "))
    }));
    notes.push("Give the extended CA to every client outside the cluster. It is in the ConfigMap kube-public/cluster-info.".to_owned());
    Ok((notes, failures.into_iter().flatten().collect()))
}

async fn wait_for_published(cluster: &Cluster, cas: &Bundle) -> Result<WorkloadSnapshot, String> {
    let give_up = Instant::now() + CONTROLLERS_TIME;
    loop {
        let snapshot = WorkloadSnapshot::read(cluster, None).await.map_err(cannot("list workloads"))?;
        let behind = Vec::from_iter(
            snapshot
                .published
                .iter()
                .filter(|(_, held)| cas.iter().any(|ca| !held.cas.contains(ca)))
                .map(|(name, _)| name),
        );
        if behind.is_empty() {
            // A pod from the very second of the change would count as older.
            sleep(Duration::from_secs(1)).await;
            return Ok(snapshot);
        } else if Instant::now() > give_up {
            return Err(format!(
                "the controller manager has not published the extended CA in {}",
                some_of(&behind)
            ));
        }
        sleep(POLL).await;
    }
}

/// A Job's pod needs the controller manager, the scheduler, the kubelet and the network plugin.
async fn try_a_pod_on_each(cluster: &Cluster, nodes: &[Node]) -> Result<Vec<String>, String> {
    let run = format!("{:08x}", fastrand::u32(..));
    let jobs = NodeJobs::new(cluster, NAMESPACE, &run);
    let image = pause_image(cluster).await?;
    let container = json!({
        "name": "pause", "image": image, "imagePullPolicy": "IfNotPresent",
        "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
    });
    let pod = json!({
        "containers": [container], "automountServiceAccountToken": false, "terminationGracePeriodSeconds": 0,
        "securityContext": {"runAsNonRoot": true, "runAsUser": 65535, "seccompProfile": {"type": "RuntimeDefault"}},
    });
    let mut waiting = BTreeMap::new();
    for (index, node) in nodes.iter().filter(|node| node.is_linux()).enumerate() {
        let name = format!("keelwatch-rescue-{run}-{index}");
        let labels = [("app.kubernetes.io/name".to_owned(), "keelwatch".to_owned())].into();
        let job = NodeJob {
            name: &name,
            node: node.name(),
            labels,
            pod: pod.clone(),
            lifetime: CONTROLLERS_TIME * 2,
        };
        jobs.create(job).await.map_err(cannot("create a Job"))?;
        waiting.insert(name, (node.name(), "it was not created".to_owned()));
    }
    let give_up = Instant::now() + CONTROLLERS_TIME;
    while !waiting.is_empty() && Instant::now() < give_up {
        sleep(POLL).await;
        for (job, pod) in jobs.pods_by_job().await.map_err(cannot("list pods"))? {
            match pod.state {
                PodState::Running { .. } => drop(waiting.remove(&job)),
                PodState::Waiting(reason) | PodState::Over(reason) | PodState::Refused(reason) => {
                    waiting.entry(job).and_modify(|(_, latest)| *latest = reason);
                }
            }
        }
    }
    jobs.remove().await.map_err(cannot("delete the Jobs"))?;
    Ok(waiting
        .values()
        .map(|(node, reason)| format!("A new pod does not run on {node}: {reason}."))
        .collect())
}

/// The one image that every node has. A node lists only its largest images, so kubeadm's usual name is the last resort.
async fn pause_image(cluster: &Cluster) -> Result<String, String> {
    let pause_on = |node: core::Node| {
        let names = node.status?.images?.into_iter().flat_map(|image| image.names.unwrap_or_default());
        names.filter(|name| name.contains("/pause:")).max()
    };
    let (listed, _) =
        cluster.list_as(&Collection::all::<core::Node>(), pause_on).await.map_err(cannot("list nodes"))?;
    if let Some(image) = BTreeSet::from_iter(listed.into_iter().flatten()).pop_last() {
        return Ok(image);
    }
    let pods = keelwatch_workloads::pods(cluster, Some(NAMESPACE)).await.map_err(cannot("list pods"))?;
    let api_server = pods.iter().find(|pod| pod.component() == Some(API_SERVER));
    let repository =
        api_server.and_then(|pod| pod.image.rsplit_once('/')).ok_or("no node lists its pause image")?.0;
    Ok(format!("{repository}/pause:3.10"))
}

fn cannot(action: &'static str) -> impl FnOnce(Error) -> String {
    move |cause| format!("cannot {action}: {cause}")
}
