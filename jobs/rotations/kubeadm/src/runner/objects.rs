//! The API objects that hold the root CA and do not follow it by themselves.

use std::time::Duration;

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keelwatch_kube::ObjectRef;
use keelwatch_node_files::Kubeconfig;
use keelwatch_results::rotation::Stage;
use keelwatch_x509::Bundle;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Rotation, wait_for};
use crate::Error;

fn cluster_info() -> ObjectRef {
    ObjectRef::namespaced::<ConfigMap>("kube-public", "cluster-info")
}

fn client_cas() -> ObjectRef {
    ObjectRef::namespaced::<ConfigMap>("kube-system", "extension-apiserver-authentication")
}

/// An encrypted copy of the CAs, from which a joining control-plane host would take the old one.
fn uploaded_certs() -> ObjectRef {
    ObjectRef::namespaced::<Secret>("kube-system", "kubeadm-certs")
}

const RETURN_TIME: Duration = Duration::from_secs(90);

impl Rotation<'_> {
    /// What a joining node will trust.
    pub(super) async fn publish(&self, cas: &Bundle) -> Result<(), Error> {
        self.cluster().delete(&uploaded_certs()).await?;
        let Some(before) = self.cluster_info().await? else { return Ok(()) };
        let mut after = before.clone();
        before.cluster_names().iter().for_each(|name| after.set_authority(name, cas));
        if after != before {
            let patch = json!({"data": {"kubeconfig": after.expose_yaml()?}});
            self.cluster().patch::<IgnoredAny>(&cluster_info(), &patch).await?;
        }
        Ok(())
    }

    /// API servers only ever add to this list, and write it afresh when it is gone.
    pub(super) async fn forget_old_client_cas(&self) -> Result<(), Error> {
        let old = self.record()?.old();
        wait_for(RETURN_TIME, async || match self.client_cas().await? {
            Some(cas) if cas.overlaps(&old) => {
                self.cluster().delete(&client_cas()).await?;
                Ok(
                    Err("an API server still puts the old CA in extension-apiserver-authentication"
                        .to_owned()),
                )
            }
            Some(_) => Ok(Ok(())),
            None => Ok(Err("extension-apiserver-authentication has not come back".to_owned())),
        })
        .await
    }

    pub(super) async fn require_published_alone(&self) -> Result<(), Error> {
        let record = self.record()?;
        let for_joining = self.cluster_info().await?.into_iter().flat_map(|info| {
            let no_files = |_: &str| Err(String::new());
            Vec::from_iter(
                info.cluster_names()
                    .iter()
                    .map(|name| ("cluster-info", info.authority(name, &no_files).unwrap_or_default())),
            )
        });
        let mut all = for_joining
            .chain(self.client_cas().await?.map(|cas| ("extension-apiserver-authentication", cas)));
        let Some((name, _)) = all.find(|(_, cas)| cas.overlaps(&record.old()) || !cas.contains(&record.to))
        else {
            return Ok(());
        };
        self.note(|record, _| record.send_back(None, Stage::HostsTrustNewCa)).await?;
        Err(Error::Failed(format!(
            "the ConfigMap {name} does not hold the new CA alone; the next run mends it"
        )))
    }

    async fn cluster_info(&self) -> Result<Option<Kubeconfig>, Error> {
        let object = self.cluster().get::<Value>(&cluster_info()).await?.unwrap_or_default();
        let read = |text: &str| {
            Kubeconfig::read(text.as_bytes()).map_err(|cause| Error::Failed(format!("cluster-info: {cause}")))
        };
        object["data"]["kubeconfig"].as_str().map(read).transpose()
    }

    async fn client_cas(&self) -> Result<Option<Bundle>, Error> {
        let object = self.cluster().get::<Value>(&client_cas()).await?.unwrap_or_default();
        Ok(object["data"]["client-ca-file"].as_str().and_then(|pem| Bundle::read(pem.as_bytes()).ok()))
    }
}
