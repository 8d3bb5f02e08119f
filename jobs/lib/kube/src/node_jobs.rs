//! Jobs that each run one pod on one node, and that remove themselves if nobody else does.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Event, Pod},
};
use keelwatch_results::text::printable;
use kube::{Api, api::AttachParams};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Cluster, Collection, Error, Jobs};

pub const RUN_LABEL: &str = "keelwatch/run";

/// Finished Jobs are kept long enough to read why a pod failed.
const KEEP_FINISHED_SECONDS: u32 = 20;
const MAX_LOG_BYTES: usize = 8 << 20;

pub struct NodeJobs {
    cluster: Cluster,
    namespace: String,
    run: String,
    any_created: AtomicBool,
    names_by_uid: Mutex<HashMap<String, String>>,
}

pub struct NodeJob<'a> {
    pub name: &'a str,
    pub node: &'a str,
    pub labels: BTreeMap<String, String>,
    /// A PodSpec. Placement, tolerations and the restart policy are added to it.
    pub pod: Value,
    pub lifetime: Duration,
}

pub struct NodePod {
    pub name: String,
    pub exit_code: Option<i32>,
    pub state: PodState,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PodState {
    Running {
        pod: String,
        addresses: Vec<IpAddr>,
    },
    /// The pod may still start.
    Waiting(String),
    /// It will not start, or it has ended.
    Over(String),
    /// Admission does not allow such a pod.
    Refused(String),
}

impl NodeJobs {
    /// `run` labels every object, and must be unique.
    pub fn new(cluster: &Cluster, namespace: &str, run: &str) -> Self {
        Self {
            cluster: cluster.clone(),
            namespace: namespace.to_owned(),
            run: run.to_owned(),
            any_created: false.into(),
            names_by_uid: Mutex::default(),
        }
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Whether any Job may exist. A request whose response was lost may have created one.
    pub fn may_have_any(&self) -> bool {
        self.any_created.load(Ordering::Relaxed)
    }

    /// Returns an owner reference to the Job. Fails with a 409 if another run has a Job with this name.
    pub async fn create(&self, job: NodeJob<'_>) -> Result<Value, Error> {
        self.any_created.store(true, Ordering::Relaxed);
        let name = job.name;
        let created: Value = self
            .cluster
            .create(&Collection::namespaced::<Job>(&self.namespace), name, &manifest(job, &self.run))
            .await?;
        if created["metadata"]["labels"][RUN_LABEL] != self.run {
            return Err(Error::from_status(409, &format!("the Job {name} belongs to another run"), None));
        }
        let uid = created["metadata"]["uid"].as_str().unwrap_or_default();
        self.names().insert(uid.to_owned(), name.to_owned());
        Ok(json!({"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}))
    }

    /// Returns the pods, keyed by Job name. A Job that has no pod yet, and has not been refused one, is left
    /// out.
    pub async fn pods(&self) -> Result<HashMap<String, NodePod>, Error> {
        let collection = Collection::namespaced::<Pod>(&self.namespace).with_labels(self.selector().as_str());
        let by_job = |pod: SlimPod| {
            let job = pod.metadata.labels.get("job-name")?.clone();
            Some((
                job,
                NodePod { name: pod.name().to_owned(), exit_code: pod.exit_code(), state: state_of(pod) },
            ))
        };
        let (pods, _) = self.cluster.list_as(&collection, by_job).await?;
        Ok(pods.into_iter().flatten().collect())
    }

    pub async fn log(&self, pod: &str) -> Result<String, Error> {
        self.cluster.log(&self.namespace, pod, None, MAX_LOG_BYTES).await
    }

    /// Returns why pods were refused, keyed by Job name.
    pub async fn refusals(&self) -> Result<HashMap<String, PodState>, Error> {
        let by_uid = refusals(&self.cluster, &self.namespace).await?;
        Ok(by_uid
            .into_iter()
            .filter_map(|(uid, state)| Some((self.names().get(&uid)?.clone(), state)))
            .collect())
    }

    /// The stdout and stdin of a pod's only container, through the API server and its kubelet.
    pub async fn attach(
        &self,
        pod: &str,
    ) -> Result<(impl AsyncRead + Unpin + use<>, impl AsyncWrite + Unpin + use<>), Error> {
        let pods = Api::<Pod>::namespaced(self.cluster.client(), &self.namespace);
        let streams = AttachParams::default()
            .stdin(true)
            .stderr(false)
            .max_stdin_buf_size(16 << 10)
            .max_stdout_buf_size(16 << 10);
        // A 500 means that the kubelet is unreachable, so it is not retried.
        let is_retryable = |error: &Error| error.is_status(429) || matches!(error, Error::Transport(_));
        let attempt = || async { Ok(pods.attach(pod, &streams).await?) };
        let mut process = self.cluster.retry(pod, is_retryable, attempt).await?;
        let (stdout, stdin) = process.stdout().zip(process.stdin()).expect("both streams were asked for");
        // The connection lasts as long as the process handle does.
        tokio::spawn(process.join());
        Ok((stdout, stdin))
    }

    /// Deletes the Jobs, and with them their pods and whatever else they own.
    pub async fn remove(&self) -> Result<(), Error> {
        Jobs::new(&self.cluster, &self.namespace, &self.run).remove_all().await
    }

    fn names(&self) -> MutexGuard<'_, HashMap<String, String>> {
        self.names_by_uid.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn selector(&self) -> String {
        format!("{RUN_LABEL}={}", self.run)
    }
}

/// Returns why Jobs have no pod. Admission errors go to the Job controller, so only its Events show them. The
/// key is the Job's UID, because Events outlive a Job and its name may be reused.
pub(crate) async fn refusals(cluster: &Cluster, namespace: &str) -> Result<HashMap<String, PodState>, Error> {
    let collection = Collection::namespaced::<Event>(namespace).with_fields("reason=FailedCreate");
    let (events, _) = cluster.list::<Event>(&collection).await?;
    Ok(events
        .into_iter()
        .filter_map(|event| Some((event.involved_object.uid?, refusal(&event.message?))))
        .collect())
}

fn manifest(NodeJob { name, node, mut labels, mut pod, lifetime }: NodeJob, run: &str) -> Value {
    labels.extend(
        [(RUN_LABEL, run), ("sidecar.istio.io/inject", "false")].map(|(k, v)| (k.to_owned(), v.to_owned())),
    );
    // The pod goes through the scheduler, like a DaemonSet's, so that a priority class can make room for it.
    let on_the_node = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    pod["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_the_node]}}});
    pod["tolerations"] = json!([{"operator": "Exists"}]);
    pod["restartPolicy"] = json!("Never");
    json!({
        "apiVersion": "batch/v1", "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": lifetime.as_secs(),
            "ttlSecondsAfterFinished": KEEP_FINISHED_SECONDS,
            "template": {"metadata": {"labels": labels, "annotations": {"linkerd.io/inject": "disabled"}}, "spec": pod},
        },
    })
}

#[derive(Deserialize)]
pub(crate) struct SlimPod {
    metadata: SlimMeta,
    #[serde(default)]
    status: k8s_openapi::api::core::v1::PodStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SlimMeta {
    name: String,
    #[serde(default)]
    labels: HashMap<String, String>,
    deletion_timestamp: Option<IgnoredAny>,
}

impl SlimPod {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Also returns `None` for a program that could not be started. The pod's state describes that case
    /// better.
    pub fn exit_code(&self) -> Option<i32> {
        let ended = self.status.container_statuses.as_ref()?.first()?.state.as_ref()?.terminated.as_ref()?;
        (ended.reason.as_deref() != Some("StartError")).then_some(ended.exit_code)
    }
}

pub(crate) fn state_of(SlimPod { metadata, status }: SlimPod) -> PodState {
    let explained = |reason: Option<String>, message: Option<String>| {
        one_line(&Vec::from_iter(reason.into_iter().chain(message)).join(": "))
    };
    let container =
        status.container_statuses.into_iter().flatten().next().and_then(|c| c.state).unwrap_or_default();
    let unscheduled =
        status.conditions.into_iter().flatten().find(|c| c.type_ == "PodScheduled" && c.status == "False");
    let addresses: Vec<IpAddr> =
        status.pod_ips.into_iter().flatten().filter_map(|ip| ip.ip.parse().ok()).collect();
    if metadata.deletion_timestamp.is_some() {
        PodState::Over("its pod was deleted".to_owned())
    } else if let Some(ended) = container.terminated {
        PodState::Over(format!(
            "its pod ended with {}",
            explained(Some(format!("code {}", ended.exit_code)), ended.message.or(ended.reason))
        ))
    } else if status.phase.as_deref() == Some("Failed") {
        PodState::Over(format!("its pod failed: {}", explained(status.reason, status.message)))
    } else if let Some(waiting) = container.waiting {
        let is_permanent =
            matches!(waiting.reason.as_deref(), Some("ErrImageNeverPull" | "InvalidImageName"));
        let reason = format!("its pod did not start: {}", explained(waiting.reason, waiting.message));
        if is_permanent { PodState::Over(reason) } else { PodState::Waiting(reason) }
    } else if container.running.is_some() && !addresses.is_empty() {
        PodState::Running { pod: metadata.name, addresses }
    } else if container.running.is_some() {
        PodState::Waiting("its pod has no address".to_owned())
    } else if let Some(unscheduled) = unscheduled {
        PodState::Waiting(format!(
            "its pod stayed Pending: {}",
            explained(unscheduled.reason, unscheduled.message)
        ))
    } else {
        PodState::Waiting("its kubelet did not start the pod".to_owned())
    }
}

fn refusal(message: &str) -> PodState {
    // The start of the message names the pod, which would make the reason different for every node.
    let cause = one_line(message.split_once("is forbidden: ").map_or(message, |(_, cause)| cause));
    if cause.contains("violates PodSecurity")
        || cause.contains("denied")
        || cause.contains("security context constraint")
    {
        PodState::Refused(cause)
    } else {
        PodState::Waiting(format!("its pod could not be created: {cause}"))
    }
}

fn one_line(text: &str) -> String {
    printable(text.trim()).chars().take(600).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(status: Value) -> PodState {
        state_of(serde_json::from_value(json!({"metadata": {"name": "p"}, "status": status})).unwrap())
    }

    fn container(state: Value) -> Value {
        json!([{"name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state}])
    }

    #[test]
    fn a_pod_with_no_address_is_not_a_target() {
        let running = container(json!({"running": {}}));
        assert_eq!(
            state(json!({"containerStatuses": running})),
            PodState::Waiting("its pod has no address".to_owned())
        );
        let addresses = vec!["10.0.0.1".parse().unwrap(), "fd00::1".parse().unwrap()];
        let status = json!({"containerStatuses": running, "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]});
        assert_eq!(state(status), PodState::Running { pod: "p".to_owned(), addresses });
    }

    #[test]
    fn a_pod_that_does_not_start_says_why_and_whether_to_wait() {
        let pending = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Too many pods"}]});
        assert_eq!(
            state(pending),
            PodState::Waiting("its pod stayed Pending: Unschedulable: Too many pods".to_owned())
        );
        let ended = container(json!({"terminated": {"exitCode": 2, "message": "port in use\n"}}));
        assert_eq!(
            state(json!({"containerStatuses": ended})),
            PodState::Over("its pod ended with code 2: port in use".to_owned())
        );
    }

    #[test]
    fn a_full_quota_may_pass_and_pod_security_will_not() {
        assert!(matches!(refusal("pods \"x\" is forbidden: exceeded quota: q"), PodState::Waiting(_)));
        assert!(matches!(
            refusal("pods \"x\" is forbidden: violates PodSecurity \"baseline\""),
            PodState::Refused(_)
        ));
    }
}
