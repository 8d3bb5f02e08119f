//! Pods on each node, from Jobs or DaemonSets that remove themselves if nobody else does.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    batch::v1::Job,
    core::v1::{Event, Pod},
};
use kube::{Api, api::AttachParams};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    Cluster, Collection, Error, Jobs, NodePod, PodState,
    pod_state::{SlimPod, one_line, refusal},
};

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

/// A Job that runs no pod. Kubernetes deletes it at its deadline, and with it everything that it owns.
#[derive(Clone)]
pub struct Owner {
    name: String,
    uid: String,
}

impl Owner {
    pub fn reference(&self) -> Value {
        json!({"apiVersion": "batch/v1", "kind": "Job", "name": self.name, "uid": self.uid})
    }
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

    pub async fn create(
        &self,
        NodeJob { name, node, labels, pod, lifetime }: NodeJob<'_>,
    ) -> Result<(), Error> {
        let on_the_node =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        let spec = json!({
            "backoffLimit": 0,
            "activeDeadlineSeconds": lifetime.as_secs(),
            "ttlSecondsAfterFinished": KEEP_FINISHED_SECONDS,
            "template": self.template(labels, pod, Some(&[on_the_node]), "Never"),
        });
        self.create_job(name, spec).await.map(drop)
    }

    /// Fails with a 409 if another run has a Job with this name. `pod` is never started, but a Job must have one.
    pub async fn create_owner(
        &self,
        name: &str,
        labels: BTreeMap<String, String>,
        pod: Value,
        lifetime: Duration,
    ) -> Result<Owner, Error> {
        let spec = json!({
            "parallelism": 0,
            "activeDeadlineSeconds": lifetime.as_secs(),
            "ttlSecondsAfterFinished": 0,
            "template": self.template(labels, pod, None, "Never"),
        });
        Ok(Owner { name: name.to_owned(), uid: self.create_job(name, spec).await? })
    }

    pub async fn has_job(&self, name: &str) -> Result<bool, Error> {
        let job = Collection::namespaced::<Job>(&self.namespace).object(name);
        Ok(self.cluster.get::<IgnoredAny>(&job).await?.is_some())
    }

    /// `lifetime` counts from the owner's creation.
    pub async fn set_lifetime(&self, owner: &Owner, lifetime: Duration) -> Result<(), Error> {
        let job = Collection::namespaced::<Job>(&self.namespace).object(&owner.name);
        // The UID is a precondition, because another run may have taken the name.
        let patch =
            json!({"metadata": {"uid": owner.uid}, "spec": {"activeDeadlineSeconds": lifetime.as_secs()}});
        self.cluster.patch::<IgnoredAny>(&job, &patch).await.map(drop)
    }

    /// Runs `pod` on the nodes that match any of `node_terms`. `labels` must tell it from the run's other
    /// DaemonSets.
    pub async fn create_daemon_set(
        &self,
        name: &str,
        owner: &Owner,
        labels: BTreeMap<String, String>,
        pod: Value,
        node_terms: &[Value],
    ) -> Result<(), Error> {
        let template = self.template(labels, pod, Some(node_terms), "Always");
        let labels = &template["metadata"]["labels"];
        let daemon_set = json!({
            "apiVersion": "apps/v1", "kind": "DaemonSet",
            "metadata": {"name": name, "labels": labels, "ownerReferences": [owner.reference()]},
            "spec": {"selector": {"matchLabels": labels}, "template": template},
        });
        let daemon_sets = Collection::namespaced::<DaemonSet>(&self.namespace);
        self.remember(&self.cluster.create(&daemon_sets, name, &daemon_set).await?, name);
        Ok(())
    }

    pub async fn pods(&self) -> Result<Vec<NodePod>, Error> {
        let collection = Collection::namespaced::<Pod>(&self.namespace).with_labels(self.selector().as_str());
        Ok(self.cluster.list_as::<SlimPod, _>(&collection, NodePod::from).await?.0)
    }

    /// A Job that has no pod yet is left out.
    pub async fn pods_by_job(&self) -> Result<HashMap<String, NodePod>, Error> {
        let pods = self.pods().await?.into_iter();
        Ok(pods.filter_map(|pod| Some((pod.labels.get("job-name")?.clone(), pod))).collect())
    }

    /// Returns the latest warning Event about each pod, keyed by the pod's UID.
    pub async fn pod_warnings(&self) -> Result<HashMap<String, String>, Error> {
        let collection = Collection::namespaced::<Event>(&self.namespace)
            .with_fields("type=Warning,involvedObject.kind=Pod");
        let summary = |event: Event| {
            let text = one_line(&format!("{}: {}", event.reason?, event.message?));
            Some((event.last_timestamp.map(|time| time.0), event.involved_object.uid?, text))
        };
        let mut warnings =
            Vec::from_iter(self.cluster.list_as(&collection, summary).await?.0.into_iter().flatten());
        warnings.sort();
        Ok(warnings.into_iter().map(|(_, uid, text)| (uid, text)).collect())
    }

    pub async fn log(&self, pod: &str) -> Result<String, Error> {
        self.cluster.log(&self.namespace, pod, None, MAX_LOG_BYTES).await
    }

    /// Returns why pods were refused, keyed by the name of their Job or DaemonSet.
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

    /// Returns the Job's UID.
    async fn create_job(&self, name: &str, spec: Value) -> Result<String, Error> {
        self.any_created.store(true, Ordering::Relaxed);
        let metadata = json!({"name": name, "labels": spec["template"]["metadata"]["labels"]});
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec});
        let created: Value =
            self.cluster.create(&Collection::namespaced::<Job>(&self.namespace), name, &job).await?;
        if created["metadata"]["labels"][RUN_LABEL] != self.run {
            return Err(Error::from_status(409, &format!("the Job {name} belongs to another run"), None));
        }
        Ok(self.remember(&created, name))
    }

    /// The pod goes through the scheduler, so that a priority class can make room for it.
    fn template(
        &self,
        mut labels: BTreeMap<String, String>,
        mut pod: Value,
        node_terms: Option<&[Value]>,
        restart_policy: &str,
    ) -> Value {
        let own = [(RUN_LABEL, self.run.as_str()), ("sidecar.istio.io/inject", "false")];
        labels.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));
        if let Some(terms) = node_terms {
            pod["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        }
        pod["tolerations"] = json!([{"operator": "Exists"}]);
        pod["restartPolicy"] = restart_policy.into();
        json!({"metadata": {"labels": labels, "annotations": {"linkerd.io/inject": "disabled"}}, "spec": pod})
    }

    /// Events refer to an object by its UID, which this returns.
    fn remember(&self, created: &Value, name: &str) -> String {
        let uid = created["metadata"]["uid"].as_str().unwrap_or_default();
        self.names().insert(uid.to_owned(), name.to_owned());
        uid.to_owned()
    }

    fn names(&self) -> MutexGuard<'_, HashMap<String, String>> {
        self.names_by_uid.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn selector(&self) -> String {
        format!("{RUN_LABEL}={}", self.run)
    }
}

/// Returns why Jobs and DaemonSets have no pod. Admission errors go to their controllers, so only Events show
/// them. The key is a UID, because Events outlive an object and its name may be reused.
pub(crate) async fn refusals(cluster: &Cluster, namespace: &str) -> Result<HashMap<String, PodState>, Error> {
    let collection = Collection::namespaced::<Event>(namespace).with_fields("reason=FailedCreate");
    let (events, _) = cluster.list::<Event>(&collection).await?;
    Ok(events
        .into_iter()
        .filter_map(|event| Some((event.involved_object.uid?, refusal(&event.message?))))
        .collect())
}
