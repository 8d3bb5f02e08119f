//! Reading the cluster's pods, workloads and published CAs into plain data.

use std::collections::{BTreeMap, HashMap};

use async_recursion::async_recursion as boxed;
use jiff::Timestamp;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        core::v1::{self as core, ConfigMap},
        policy::v1::PodDisruptionBudget,
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use keelwatch_kube::{Cluster, Collection, Error, ObjectRef};
use keelwatch_x509::Bundle;
use kube::core::Selector;
use serde::de::DeserializeOwned;

pub const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";
pub type Labels = BTreeMap<String, String>;

#[derive(Default)]
pub struct WorkloadSnapshot {
    pub pods: Vec<Pod>,
    pub workloads: Vec<Workload>,
    pub budgets: Vec<Budget>,
    /// Each namespace's `kube-root-ca.crt`, keyed by namespace.
    pub published: HashMap<String, Published>,
}

#[derive(Debug, Clone, Default)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub labels: Labels,
    pub created: Timestamp,
    /// The owner's kind in lower case, and its name. A ReplicaSet with a template hash is replaced by its
    /// Deployment.
    pub owner: Option<(String, String)>,
    pub image: String,
    pub is_static: bool,
    pub is_finished: bool,
    pub is_terminating: bool,
    pub is_ready: bool,
    /// The time of the latest crash, among containers that have restarted at least twice.
    pub last_crash: Option<Timestamp>,
}

#[derive(Debug, Clone, Default)]
pub struct Workload {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    pub replicas: usize,
    /// How many pods its own rollout may take down at once.
    pub takes_down: usize,
    pub is_paused: bool,
    /// A change to its template would not replace every pod, as with OnDelete or a partition.
    pub is_rolled_by_hand: bool,
    pub restarted_at: Option<Timestamp>,
}

#[derive(Debug, Clone)]
pub struct Budget {
    pub namespace: String,
    pub name: String,
    pub selector: Selector,
    /// It allows no eviction even with all its pods healthy.
    pub allows_none: bool,
}

/// A namespace's `kube-root-ca.crt`.
#[derive(Debug, Clone, Default)]
pub struct Published {
    pub cas: Bundle,
    /// When the CAs last changed, by the API server's clock, like a pod's creation time. It is `None` if they
    /// never have.
    pub changed: Option<Timestamp>,
}

impl WorkloadSnapshot {
    /// Reads one namespace, or all namespaces.
    #[boxed(?Send)]
    pub async fn read(cluster: &Cluster, namespace: Option<&str>) -> Result<Self, Error> {
        let (deployments, daemon_sets, stateful_sets, budgets, published) = tokio::try_join!(
            list(cluster, Collection::within::<Deployment>(namespace), deployment),
            list(cluster, Collection::within::<DaemonSet>(namespace), daemon_set),
            list(cluster, Collection::within::<StatefulSet>(namespace), stateful_set),
            list(cluster, Collection::within::<PodDisruptionBudget>(namespace), budget),
            published(cluster, namespace),
        )?;
        Ok(Self {
            pods: list(cluster, Collection::within::<core::Pod>(namespace), pod).await?,
            workloads: [daemon_sets, deployments, stateful_sets].concat(),
            budgets: budgets.into_iter().flatten().collect(),
            published,
        })
    }
}

impl Workload {
    pub fn subject(&self) -> String {
        format!("{}/{}/{}", self.kind, self.namespace, self.name)
    }

    pub(crate) fn object(&self) -> ObjectRef {
        match self.kind {
            "daemonset" => ObjectRef::namespaced::<DaemonSet>(&self.namespace, &self.name),
            "statefulset" => ObjectRef::namespaced::<StatefulSet>(&self.namespace, &self.name),
            _ => ObjectRef::namespaced::<Deployment>(&self.namespace, &self.name),
        }
    }

    fn of(kind: &'static str, metadata: ObjectMeta, template: Option<ObjectMeta>, replicas: i32) -> Self {
        let restarted_at =
            template.and_then(|template| template.annotations?.get(RESTARTED_AT)?.parse().ok());
        Self {
            kind,
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            replicas: replicas.max(0) as usize,
            takes_down: 1,
            restarted_at,
            ..Self::default()
        }
    }
}

/// The `kube-root-ca.crt` of one namespace, or of all, by namespace.
#[boxed(?Send)]
pub async fn published(
    cluster: &Cluster,
    namespace: Option<&str>,
) -> Result<HashMap<String, Published>, Error> {
    let one = |ConfigMap { metadata, data, .. }| {
        let written =
            metadata.managed_fields.iter().flatten().filter(|entry| {
                entry.fields_v1.as_ref().is_some_and(|fields| fields.0["f:data"].is_object())
            });
        let changed = written.filter_map(|entry| Some(entry.time.as_ref()?.0)).max();
        let cas = data.and_then(|data| Bundle::read(data.get("ca.crt")?.as_bytes()).ok()).unwrap_or_default();
        let changed =
            changed.filter(|changed| Some(*changed) != metadata.creation_timestamp.map(|time| time.0));
        (metadata.namespace.unwrap_or_default(), Published { cas, changed })
    };
    let collection = Collection::within::<ConfigMap>(namespace).with_name("kube-root-ca.crt");
    Ok(list(cluster, collection, one).await?.into_iter().collect())
}

async fn list<T: DeserializeOwned, U>(
    cluster: &Cluster,
    collection: Collection,
    keep: impl Fn(T) -> U,
) -> Result<Vec<U>, Error> {
    Ok(cluster.list_as(&collection, keep).await?.0)
}

fn pod(core::Pod { metadata, spec, status }: core::Pod) -> Pod {
    let labels = metadata.labels.unwrap_or_default();
    let status = status.unwrap_or_default();
    let owner =
        metadata.owner_references.into_iter().flatten().find(|owner| owner.controller == Some(true)).map(
            |owner| {
                let deployment = labels
                    .get("pod-template-hash")
                    .and_then(|hash| owner.name.strip_suffix(&format!("-{hash}")));
                match deployment.filter(|_| owner.kind == "ReplicaSet") {
                    Some(name) => ("deployment".to_owned(), name.to_owned()),
                    None => (owner.kind.to_lowercase(), owner.name),
                }
            },
        );
    let crashes =
        status.container_statuses.into_iter().flatten().filter(|container| container.restart_count > 1);
    Pod {
        namespace: metadata.namespace.unwrap_or_default(),
        name: metadata.name.unwrap_or_default(),
        uid: metadata.uid.unwrap_or_default(),
        created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
        image: spec.and_then(|spec| spec.containers.into_iter().next()?.image).unwrap_or_default(),
        is_static: metadata.annotations.is_some_and(|all| all.contains_key("kubernetes.io/config.mirror")),
        is_finished: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
        is_terminating: metadata.deletion_timestamp.is_some(),
        is_ready: status
            .conditions
            .iter()
            .flatten()
            .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        last_crash: crashes
            .filter_map(|container| Some(container.last_state?.terminated?.finished_at?.0))
            .max(),
        labels,
        owner,
    }
}

fn deployment(Deployment { metadata, spec, .. }: Deployment) -> Workload {
    let spec = spec.unwrap_or_default();
    let strategy = spec.strategy.unwrap_or_default();
    let replicas = spec.replicas.unwrap_or(1);
    let rolling = strategy.rolling_update.map(|rolling| {
        let [unavailable, surge] =
            [rolling.max_unavailable, rolling.max_surge].map(|number| share(number, replicas));
        // Kubernetes rounds the first down and the second up, and never lets both be zero.
        (unavailable as usize).max(usize::from(surge == 0.0))
    });
    Workload {
        takes_down: rolling.unwrap_or(replicas.max(0) as usize),
        is_paused: spec.paused == Some(true),
        ..Workload::of("deployment", metadata, spec.template.metadata, replicas)
    }
}

fn daemon_set(DaemonSet { metadata, spec, status }: DaemonSet) -> Workload {
    let spec = spec.unwrap_or_default();
    let replicas = status.map_or(0, |status| status.desired_number_scheduled);
    let is_rolled_by_hand =
        spec.update_strategy.is_some_and(|strategy| strategy.type_.as_deref() == Some("OnDelete"));
    Workload { is_rolled_by_hand, ..Workload::of("daemonset", metadata, spec.template.metadata, replicas) }
}

fn stateful_set(StatefulSet { metadata, spec, .. }: StatefulSet) -> Workload {
    let spec = spec.unwrap_or_default();
    let is_rolled_by_hand = spec.update_strategy.is_some_and(|strategy| {
        strategy.type_.as_deref() == Some("OnDelete")
            || strategy.rolling_update.is_some_and(|rolling| rolling.partition > Some(0))
    });
    Workload {
        is_rolled_by_hand,
        ..Workload::of("statefulset", metadata, spec.template.metadata, spec.replicas.unwrap_or(1))
    }
}

/// A budget with no selector covers no pod.
fn budget(PodDisruptionBudget { metadata, spec, status }: PodDisruptionBudget) -> Option<Budget> {
    Some(Budget {
        namespace: metadata.namespace?,
        name: metadata.name?,
        selector: spec?.selector?.try_into().ok()?,
        allows_none: status
            .is_some_and(|status| status.expected_pods > 0 && status.desired_healthy >= status.expected_pods),
    })
}

fn share(number: Option<IntOrString>, of: i32) -> f64 {
    match number {
        Some(IntOrString::Int(number)) => number.into(),
        Some(IntOrString::String(percent)) => {
            percent.trim_end_matches('%').parse().unwrap_or(25.0) * f64::from(of) / 100.0
        }
        None => f64::from(of) / 4.0,
    }
}
