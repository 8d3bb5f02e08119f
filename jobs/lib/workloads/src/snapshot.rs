//! Reading the cluster's pods, workloads and published CAs into plain data.

use std::collections::{HashMap, HashSet};

use async_recursion::async_recursion as boxed;
use jiff::Timestamp;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    core::v1::{ConfigMap, PersistentVolumeClaim},
    policy::v1::PodDisruptionBudget,
};
use keelwatch_kube::{Cluster, Collection, Error};
use keelwatch_x509::Bundle;
use kube::core::{ObjectMeta, Selector};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Pod, pods, workload::Workload};

#[derive(Default)]
pub struct WorkloadSnapshot {
    pub pods: Vec<Pod>,
    pub workloads: Vec<Workload>,
    pub budgets: Vec<Budget>,
    /// Each namespace's `kube-root-ca.crt`, keyed by namespace.
    pub published: HashMap<String, Published>,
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
    /// When it was created or last changed, by the API server's clock, like a pod's creation time. It is `None` if
    /// the object has no managedFields to tell.
    pub changed: Option<Timestamp>,
}

impl WorkloadSnapshot {
    /// Reads one namespace, or all namespaces.
    #[boxed(?Send)]
    pub async fn read(cluster: &Cluster, namespace: Option<&str>) -> Result<Self, Error> {
        let (mut deployments, daemon_sets, stateful_sets, budgets, published) = tokio::try_join!(
            list(cluster, Collection::within::<Deployment>(namespace), Workload::of_deployment),
            list(cluster, Collection::within::<DaemonSet>(namespace), Workload::of_daemon_set),
            list(cluster, Collection::within::<StatefulSet>(namespace), Workload::of_stateful_set),
            list(cluster, Collection::within::<PodDisruptionBudget>(namespace), budget),
            published(cluster, namespace),
        )?;
        mark_exclusive_volumes(cluster, namespace, &mut deployments).await?;
        Ok(Self {
            pods: pods(cluster, namespace).await?,
            workloads: [daemon_sets, deployments, stateful_sets].concat(),
            budgets: budgets.into_iter().flatten().collect(),
            published,
        })
    }

    /// Times are in whole seconds, so a pod created in the same second as the change may have the old bundle.
    /// Where the time of the change is unknown, `seen` is when the present bundle was first seen. With neither, every
    /// pod counts as older.
    pub fn predates_root_ca(&self, pod: &Pod, seen: Option<Timestamp>) -> bool {
        let changed = self.published.get(&pod.namespace).and_then(|published| published.changed);
        changed.or(seen).is_none_or(|changed| pod.created <= changed)
    }

    pub fn root_cas(&self) -> Bundle {
        self.published.get("kube-system").map(|published| published.cas.clone()).unwrap_or_default()
    }
}

/// The `kube-root-ca.crt` of one namespace, or of all, by namespace.
#[boxed(?Send)]
pub async fn published(
    cluster: &Cluster,
    namespace: Option<&str>,
) -> Result<HashMap<String, Published>, Error> {
    let one = |ConfigMap { metadata, data, .. }| {
        let changed = data_changed(&metadata);
        let cas = data.and_then(|data| Bundle::read(data.get("ca.crt")?.as_bytes()).ok()).unwrap_or_default();
        (metadata.namespace.unwrap_or_default(), Published { cas, changed })
    };
    let collection = Collection::within::<ConfigMap>(namespace).with_name("kube-root-ca.crt");
    Ok(list(cluster, collection, one).await?.into_iter().collect())
}

/// When a ConfigMap's data was last written. It is `None` if the object has no managedFields to tell.
pub fn data_changed(metadata: &ObjectMeta) -> Option<Timestamp> {
    let written = metadata.managed_fields.iter().flatten();
    let written =
        written.filter(|entry| entry.fields_v1.as_ref().is_some_and(|fields| fields.0["f:data"].is_object()));
    let changed = written.filter_map(|entry| Some(entry.time.as_ref()?.0)).max();
    // An object that was restored from a backup keeps its old managedFields.
    changed.and(changed.max(metadata.creation_timestamp.as_ref().map(|time| time.0)))
}

/// A claim that cannot be read counts as ReadWriteOnce, because an eviction works either way.
async fn mark_exclusive_volumes(
    cluster: &Cluster,
    namespace: Option<&str>,
    deployments: &mut [Workload],
) -> Result<(), Error> {
    if deployments.iter().all(|deployment| deployment.claims.is_empty()) {
        return Ok(());
    }
    let name_if_shared = |claim: Value| {
        let modes = claim["spec"]["accessModes"].as_array()?;
        let name =
            ["namespace", "name"].map(|key| claim["metadata"][key].as_str().unwrap_or_default().to_owned());
        modes.iter().any(|mode| mode == "ReadWriteMany" || mode == "ReadOnlyMany").then_some(name)
    };
    let shared: HashSet<_> =
        match list(cluster, Collection::within::<PersistentVolumeClaim>(namespace), name_if_shared).await {
            Err(Error::Forbidden(_)) => HashSet::new(),
            listed => listed?.into_iter().flatten().collect(),
        };
    for deployment in deployments {
        let is_shared = |claim: &String| shared.contains(&[deployment.namespace.clone(), claim.clone()]);
        deployment.cannot_surge |= !deployment.claims.iter().all(is_shared);
    }
    Ok(())
}

async fn list<T: DeserializeOwned, U>(
    cluster: &Cluster,
    collection: Collection,
    keep: impl Fn(T) -> U,
) -> Result<Vec<U>, Error> {
    Ok(cluster.list_as(&collection, keep).await?.0)
}

/// A budget with no selector covers no pod. One whose selector is not understood is taken to cover all.
fn budget(PodDisruptionBudget { metadata, spec, status }: PodDisruptionBudget) -> Option<Budget> {
    Some(Budget {
        namespace: metadata.namespace?,
        name: metadata.name?,
        selector: spec?.selector?.try_into().unwrap_or_default(),
        allows_none: status
            .is_some_and(|status| status.expected_pods > 0 && status.desired_healthy >= status.expected_pods),
    })
}
