//! The rotation's ConfigMap and Secret.

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keelwatch_kube::{Cluster, Collection, ObjectRef};
use keelwatch_results::rotation::ROTATION_RECORD;
use keelwatch_x509::{Certificate, issue::Authority};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::{Error, Record, record::VERSION};

const RECORD: &str = "record.json";
const ABORT: &str = "abort-requested";

pub struct Ledger {
    /// With the rotation's namespace as its own.
    pub(crate) cluster: Cluster,
}

/// Of a CA's entry in the Secret. No entry is ever replaced, so no key is lost to a later rotation.
pub fn key_name(ca: &Certificate) -> String {
    format!("{}.pem", &ca.sha256[..16])
}

impl Ledger {
    /// A record in another namespace is never followed: anyone can write one, and would then be given the keys.
    pub async fn open(cluster: &Cluster, namespace: Option<&str>) -> Result<Self, Error> {
        let namespace = namespace.unwrap_or(ROTATION_RECORD);

        let (all, _) =
            cluster.list::<Value>(&Collection::all::<ConfigMap>().with_name(ROTATION_RECORD)).await?;
        let unfinished = all.iter().filter(|record| record["data"]["unfinished"] == "true");
        let homes: Vec<_> =
            unfinished.filter_map(|record| record["metadata"]["namespace"].as_str()).collect();
        match homes.first().filter(|_| !homes.contains(&namespace)) {
            Some(home) => Err(Error::Refused(format!(
                "the namespace {home} has the record of an unfinished rotation. If you started it, use -n {home}; if not, delete its ConfigMap {ROTATION_RECORD}"
            ))),
            None => Ok(Self { cluster: cluster.in_namespace(namespace) }),
        }
    }

    pub fn namespace(&self) -> &str {
        self.cluster.namespace()
    }

    pub async fn record(&self) -> Result<Option<Record>, Error> {
        let Some(object) = self.cluster.get::<Value>(&self.url("configmaps")).await? else { return Ok(None) };
        let cannot = |cause: String| {
            Error::Refused(format!(
                "cannot read the ConfigMap {}/{ROTATION_RECORD}: {cause}",
                self.namespace()
            ))
        };
        let record: Value = serde_json::from_str(object["data"][RECORD].as_str().unwrap_or_default())
            .map_err(|e| cannot(e.to_string()))?;
        if record["version"].as_u64() > Some(VERSION.into()) {
            return Err(cannot("a newer keelwatch wrote it".to_owned()));
        }
        serde_json::from_value(record).map(Some).map_err(|error| cannot(error.to_string()))
    }

    /// The keys beside the record are for the certificate audit, and for people.
    pub(crate) async fn save(&self, record: &Record) -> Result<(), Error> {
        let data = json!({
            RECORD: json!(record).to_string(), "id": record.id, "state": record.state,
            "unfinished": (!record.is_complete()).to_string(), "bundle.pem": record.cas.to_pem(),
        });
        self.merge("ConfigMap", "configmaps", data).await
    }

    pub(crate) async fn request_abort(&self, is_requested: bool) -> Result<(), Error> {
        let patch = json!({"data": {ABORT: is_requested.then_some("true")}});
        Ok(self.cluster.patch::<IgnoredAny>(&self.url("configmaps"), &patch).await.map(drop)?)
    }

    pub(crate) async fn is_abort_requested(&self) -> bool {
        let object = self.cluster.get::<Value>(&self.url("configmaps")).await;
        object.ok().flatten().is_some_and(|object| object["data"][ABORT].is_string())
    }

    pub(crate) async fn keep_key(&self, ca: &Authority) -> Result<(), Error> {
        self.merge("Secret", "secrets", json!({key_name(ca.certificate()): STANDARD.encode(ca.expose_pem())}))
            .await
    }

    pub(crate) async fn key_of(&self, ca: &Certificate) -> Result<Authority, Error> {
        let pem = self.secret_entries(ROTATION_RECORD, &[&key_name(ca)]).await;
        let held = pem
            .and_then(|pem| Ok(Authority::read(&pem)?))
            .and_then(|held| Ok(Authority::new(ca.clone(), held.key().clone())?));
        held.map_err(|cause| Error::Failed(format!("the key of {} is not at hand: {cause}", ca.label())))
    }

    /// Joined, in order.
    pub(crate) async fn secret_entries(&self, name: &str, keys: &[&str]) -> Result<Vec<u8>, Error> {
        let place = format!("the Secret {}/{name}", self.namespace());
        let secret = self.cluster.get::<Value>(&self.collection("secrets").object(name)).await?;
        let secret = secret.ok_or_else(|| Error::Refused(format!("{place} does not exist")))?;
        let entry = |key: &&str| {
            let content = secret["data"][key]
                .as_str()
                .and_then(|data| STANDARD.decode(data).ok())
                .filter(|bytes| !bytes.is_empty());
            content.ok_or_else(|| Error::Refused(format!("{place} has no {key}")))
        };
        Ok(keys.iter().map(entry).collect::<Result<Vec<_>, _>>()?.join(&b'\n'))
    }

    pub(crate) async fn delete_keys(&self) -> Result<(), Error> {
        Ok(self.cluster.delete(&self.url("secrets")).await?)
    }

    /// The Jobs on the hosts need the `privileged` level. A namespace that is there already is left as it is.
    pub(crate) async fn make_namespace(&self) -> Result<(), Error> {
        let labels = json!({"app.kubernetes.io/name": "keelwatch", "pod-security.kubernetes.io/enforce": "privileged"});
        Ok(self.cluster.ensure_namespace(self.namespace(), labels).await?)
    }

    async fn merge(&self, kind: &str, plural: &str, data: Value) -> Result<(), Error> {
        let metadata = json!({"name": ROTATION_RECORD, "labels": {"app.kubernetes.io/name": "keelwatch"}});
        let object = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "data": data});
        match self.cluster.patch::<IgnoredAny>(&self.url(plural), &object).await {
            Err(error) if error.is_status(404) => {
                let collection = self.collection(plural);
                Ok(self
                    .cluster
                    .create::<IgnoredAny>(&collection, ROTATION_RECORD, &object)
                    .await
                    .map(drop)?)
            }
            patched => Ok(patched.map(drop)?),
        }
    }

    fn url(&self, plural: &str) -> ObjectRef {
        self.collection(plural).object(ROTATION_RECORD)
    }

    fn collection(&self, plural: &str) -> Collection {
        if plural == "secrets" {
            Collection::namespaced::<Secret>(self.namespace())
        } else {
            Collection::namespaced::<ConfigMap>(self.namespace())
        }
    }
}
