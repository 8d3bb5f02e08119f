//! The API objects that hold the root CA and do not follow it by themselves.

use k8s_openapi::api::core::v1::ConfigMap;
use keelwatch_kube::{Cluster, ObjectRef};
use keelwatch_node_files::Kubeconfig;
use keelwatch_rotation_driver::{Error, Rotation, cannot};
use keelwatch_x509::Bundle;
use serde::de::IgnoredAny;
use serde_json::json;

use super::runbook::RootCa;
use crate::{
    client_cas::{self, delete_uploaded_certs, read_entry},
    protocol::RootCaStage,
};

const CLUSTER_INFO: &str = "cluster-info";

pub async fn publish_for_joining_nodes(cluster: &Cluster, cas: &Bundle) -> Result<(), Error> {
    delete_uploaded_certs(cluster).await?;
    let Some(before) = read_cluster_info(cluster).await? else { return Ok(()) };
    let mut after = before.clone();
    before.cluster_names().iter().for_each(|name| after.set_authority(name, cas));
    if after != before {
        let patch = json!({"data": {"kubeconfig": after.expose_yaml().map_err(Error::Failed)?}});
        cluster
            .patch::<IgnoredAny>(&cluster_info(), &patch)
            .await
            .map_err(cannot(format!("update {CLUSTER_INFO}")))?;
    }
    Ok(())
}

pub async fn require_new_ca_alone(rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
    let cas = rotation.credentials()?;
    let mut published = Vec::new();
    if let Some(info) = read_cluster_info(rotation.cluster()).await? {
        let embedded_only = |_: &str| Err(String::new());
        let authority =
            |name: &String| (CLUSTER_INFO, info.authority(name, &embedded_only).unwrap_or_default());
        published.extend(info.cluster_names().iter().map(authority));
    }
    published.push((
        client_cas::NAME,
        client_cas::read(rotation.cluster(), client_cas::OF_USERS).await?.unwrap_or_default(),
    ));
    let Some((name, _)) =
        published.iter().find(|(_, held)| held.overlaps(&cas.old()) || !held.contains(&cas.to))
    else {
        return Ok(());
    };
    rotation.update(|record| record.send_back(None, RootCaStage::HostsTrustNewCa)).await?;
    Err(Error::SentBack(format!("the ConfigMap {name} is missing, or does not hold the new CA alone")))
}

/// A cluster that uses no bootstrap tokens may have none.
async fn read_cluster_info(cluster: &Cluster) -> Result<Option<Kubeconfig>, Error> {
    read_entry(cluster, &cluster_info(), CLUSTER_INFO, "kubeconfig", Kubeconfig::read).await
}

fn cluster_info() -> ObjectRef {
    ObjectRef::namespaced::<ConfigMap>("kube-public", CLUSTER_INFO)
}
