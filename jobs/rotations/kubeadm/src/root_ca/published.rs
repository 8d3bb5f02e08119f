//! The API objects that hold the root CA and do not follow it by themselves.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keelwatch_kube::{Cluster, ObjectRef};
use keelwatch_node_files::Kubeconfig;
use keelwatch_rotation_driver::{Error, Rotation, Wait, cannot};
use keelwatch_x509::Bundle;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::runbook::RootCa;
use crate::protocol::RootCaStage;

const CLUSTER_INFO: &str = "cluster-info";
const CLIENT_CAS: &str = "extension-apiserver-authentication";
/// An encrypted copy of the CAs, from which a joining control-plane host would take the old one.
const UPLOADED_CERTS: &str = "kubeadm-certs";
const RETURN_TIME: Duration = Duration::from_secs(90);

pub async fn publish_for_joining_nodes(cluster: &Cluster, cas: &Bundle) -> Result<(), Error> {
    let uploaded_certs = ObjectRef::namespaced::<Secret>("kube-system", UPLOADED_CERTS);
    cluster.delete(&uploaded_certs).await.map_err(cannot(format!("delete the Secret {UPLOADED_CERTS}")))?;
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

/// API servers only ever add to this ConfigMap, and write it afresh once it is deleted.
pub async fn drop_old_client_cas(rotation: &Rotation<'_, RootCa>, old: &Bundle) -> Result<(), Error> {
    let cluster = rotation.cluster();
    rotation
        .wait_for(RETURN_TIME, async || match read_client_cas(cluster).await? {
            Some(cas) if cas.overlaps(old) => {
                cluster.delete(&client_cas()).await.map_err(cannot(format!("delete {CLIENT_CAS}")))?;
                Ok(Wait::Waiting(format!("an API server still puts the old CA in {CLIENT_CAS}")))
            }
            Some(_) => Ok(Wait::Ready(())),
            None => Ok(Wait::Waiting(format!("{CLIENT_CAS} has not come back"))),
        })
        .await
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
    published.push((CLIENT_CAS, read_client_cas(rotation.cluster()).await?.unwrap_or_default()));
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

async fn read_client_cas(cluster: &Cluster) -> Result<Option<Bundle>, Error> {
    read_entry(cluster, &client_cas(), CLIENT_CAS, "client-ca-file", Bundle::read).await
}

/// Returns `None` only if the ConfigMap does not exist.
async fn read_entry<T>(
    cluster: &Cluster,
    config_map: &ObjectRef,
    name: &str,
    key: &str,
    parse: fn(&[u8]) -> Result<T, String>,
) -> Result<Option<T>, Error> {
    let object = cluster.get::<Value>(config_map).await.map_err(cannot(format!("read {name}")))?;
    let parsed = object.map(|object| parse(object["data"][key].as_str().unwrap_or_default().as_bytes()));
    parsed
        .transpose()
        .map_err(|cause| Error::Failed(format!("cannot read {key} in the ConfigMap {name}: {cause}")))
}

fn cluster_info() -> ObjectRef {
    ObjectRef::namespaced::<ConfigMap>("kube-public", CLUSTER_INFO)
}

fn client_cas() -> ObjectRef {
    ObjectRef::namespaced::<ConfigMap>("kube-system", CLIENT_CAS)
}
