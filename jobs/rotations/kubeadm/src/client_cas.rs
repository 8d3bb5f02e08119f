//! The CAs that the control plane publishes for extension servers, and for control-plane hosts that join.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keelwatch_kube::{Cluster, ObjectRef};
use keelwatch_rotation_driver::{Error, Kind, Rotation, Wait, cannot};
use keelwatch_x509::Bundle;
use serde_json::Value;

pub const NAME: &str = "extension-apiserver-authentication";
/// The keys of that ConfigMap.
pub const OF_USERS: &str = "client-ca-file";
pub const OF_FRONT_PROXIES: &str = "requestheader-client-ca-file";
/// An encrypted copy of the CAs and the ServiceAccount key, from which a joining host would take the old ones.
const UPLOADED_CERTS: &str = "kubeadm-certs";
const RETURN_TIME: Duration = Duration::from_secs(90);

pub async fn delete_uploaded_certs(cluster: &Cluster) -> Result<(), Error> {
    let secret = ObjectRef::namespaced::<Secret>("kube-system", UPLOADED_CERTS);
    cluster.delete(&secret).await.map_err(cannot(format!("delete the Secret {UPLOADED_CERTS}")))
}

/// API servers only ever add to this ConfigMap, and write it afresh once it is deleted.
pub async fn drop_old<K: Kind>(rotation: &Rotation<'_, K>, key: &str, old: &Bundle) -> Result<(), Error> {
    let cluster = rotation.cluster();
    rotation
        .wait_for(RETURN_TIME, async || match read(cluster, key).await? {
            Some(cas) if cas.overlaps(old) => {
                cluster.delete(&config_map()).await.map_err(cannot(format!("delete {NAME}")))?;
                Ok(Wait::Waiting(format!("an API server still puts the old CA in {NAME}")))
            }
            Some(_) => Ok(Wait::Ready(())),
            None => Ok(Wait::Waiting(format!("{NAME} has not come back"))),
        })
        .await
}

pub async fn read(cluster: &Cluster, key: &str) -> Result<Option<Bundle>, Error> {
    read_entry(cluster, &config_map(), NAME, key, Bundle::read).await
}

/// Returns `None` only if the ConfigMap does not exist.
pub async fn read_entry<T>(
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

fn config_map() -> ObjectRef {
    ObjectRef::namespaced::<ConfigMap>("kube-system", NAME)
}
