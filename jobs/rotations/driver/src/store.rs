//! The rotation's ConfigMap, which holds the record, and its Secret, which holds the keys.

use base64::{Engine, engine::general_purpose::STANDARD};
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Secret};
use keelwatch_kube::{Cluster, Collection, ObjectRef};
use keelwatch_results::{rotation::ROTATION_RECORD, text::printable};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::{Error, Kind, Record, cannot, record::VERSION};

/// The keys of the ConfigMap.
const RECORD: &str = "record.json";
const RUNNER: &str = "runner";
const ABORT: &str = "abort-requested";
const UNFINISHED: &str = "unfinished";
const KIND: &str = "kind";
/// 0.1.0 had one kind, and did not name it in the record.
pub(crate) const UNNAMED_KIND: &str = "root-ca";
/// Only a request to abort changes the ConfigMap under a runner, so conflicts are rare.
const WRITE_TRIES: usize = 5;

pub struct RotationStore {
    /// Its default namespace is the rotation's.
    cluster: Cluster,
}

/// Writes the record only while no other runner has. A runner that was asleep cannot overwrite its successor.
pub(crate) struct RecordWriter<'a> {
    store: &'a RotationStore,
    runner: &'a str,
    /// The ConfigMap as this runner last read or wrote it.
    last_seen: Option<Value>,
}

impl RotationStore {
    /// A record in another namespace is never followed: anyone can write one, and would then be given the keys.
    pub async fn open(cluster: &Cluster, namespace: Option<&str>) -> Result<Self, Error> {
        let namespace = namespace.unwrap_or(ROTATION_RECORD);
        let records = Collection::all::<ConfigMap>().with_name(ROTATION_RECORD);
        let (records, _) =
            cluster.list::<Value>(&records).await.map_err(cannot("look for a rotation's record"))?;
        let unfinished = records.iter().filter(|record| record["data"][UNFINISHED] == "true");
        let namespaces: Vec<_> =
            unfinished.filter_map(|record| record["metadata"]["namespace"].as_str()).collect();
        match namespaces.first().filter(|_| !namespaces.contains(&namespace)) {
            Some(home) => Err(Error::Refused(format!(
                "the namespace {home} has the record of an unfinished rotation. If you started it, use -n {home}; if not, delete its ConfigMap {ROTATION_RECORD}"
            ))),
            None => Ok(Self { cluster: cluster.in_namespace(namespace) }),
        }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub fn namespace(&self) -> &str {
        self.cluster.namespace()
    }

    pub async fn record<K: Kind>(&self) -> Result<Option<Record<K>>, Error> {
        self.parse(self.read().await?.as_ref())
    }

    /// The kind of the latest rotation, finished or not.
    pub async fn kind_on_record(&self) -> Result<Option<String>, Error> {
        let kind_in = |config_map: Value| {
            let record: Value = serde_json::from_str(config_map["data"][RECORD].as_str()?).ok()?;
            Some(record[KIND].as_str().unwrap_or(UNNAMED_KIND).to_owned())
        };
        Ok(self.read().await?.and_then(kind_in))
    }

    /// Also returns a writer that fails once anyone else has changed the record.
    pub(crate) async fn record_for_update<'a, K: Kind>(
        &'a self,
        runner: &'a str,
    ) -> Result<(Option<Record<K>>, RecordWriter<'a>), Error> {
        let last_seen = self.read().await?;
        Ok((self.parse(last_seen.as_ref())?, RecordWriter { store: self, runner, last_seen }))
    }

    pub(crate) async fn request_abort(&self) -> Result<(), Error> {
        let patch = json!({"data": {ABORT: "true"}});
        let patched = self.cluster.patch::<IgnoredAny>(&self.config_map(), &patch).await;
        patched.map(drop).map_err(cannot("ask the runner to stop"))
    }

    /// A failed read counts as no, because the runner asks again within seconds.
    pub(crate) async fn is_abort_requested(&self) -> bool {
        self.read().await.ok().flatten().is_some_and(|object| object["data"][ABORT].is_string())
    }

    /// Adds one entry to the rotation's Secret, and keeps the others.
    pub async fn store_key(&self, name: &str, content: &[u8]) -> Result<(), Error> {
        let secret = object("Secret", json!({name: STANDARD.encode(content)}));
        let secrets = Collection::namespaced::<Secret>(self.namespace());
        let reference = secrets.object(ROTATION_RECORD);
        let mut stored = self.cluster.patch::<IgnoredAny>(&reference, &secret).await;
        if stored.as_ref().is_err_and(|error| error.is_status(404)) {
            stored = self.cluster.create_new(&secrets, &secret).await;
        }
        // Someone else may have created it meanwhile, without this entry.
        if stored.as_ref().is_err_and(|error| error.is_status(409)) {
            stored = self.cluster.patch(&reference, &secret).await;
        }
        stored
            .map(drop)
            .map_err(cannot(format!("store a key in the Secret {}/{ROTATION_RECORD}", self.namespace())))
    }

    /// The rotation stored this key itself, so its absence fails the stage.
    pub async fn key(&self, name: &str) -> Result<Vec<u8>, Error> {
        self.secret_entries(ROTATION_RECORD, &[name], Error::Failed).await
    }

    /// Reads entries of a Secret that the user named, in the rotation's namespace, and joins them in order.
    pub async fn users_secret(&self, secret: &str, keys: &[&str]) -> Result<Vec<u8>, Error> {
        self.secret_entries(secret, keys, Error::Refused).await
    }

    pub(crate) async fn delete_keys(&self) -> Result<(), Error> {
        let secret = ObjectRef::namespaced::<Secret>(self.namespace(), ROTATION_RECORD);
        self.cluster.delete(&secret).await.map_err(cannot("delete the rotation's keys"))
    }

    /// An existing namespace is left as it is, unless a kind that needs no Job on a host made it.
    pub async fn ensure_namespace(&self, is_privileged: bool) -> Result<(), Error> {
        const NAME: &str = "app.kubernetes.io/name";
        const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
        let labels =
            json!({NAME: "keelwatch", ENFORCE: if is_privileged { "privileged" } else { "restricted" }});
        let ensure = async {
            self.cluster.ensure_namespace(self.namespace(), labels.clone()).await?;
            let reference = ObjectRef::cluster_scoped::<Namespace>(self.namespace());
            let present =
                if is_privileged { self.cluster.get::<Value>(&reference).await.ok().flatten() } else { None };
            let present = &present.unwrap_or_default()["metadata"]["labels"];
            // The chart's namespaces have an instance label, and follow its values.
            if present[NAME] == "keelwatch"
                && present[ENFORCE] == "restricted"
                && present["app.kubernetes.io/instance"].is_null()
            {
                self.cluster
                    .patch::<IgnoredAny>(&reference, &json!({"metadata": {"labels": labels}}))
                    .await?;
            }
            Ok(())
        };
        ensure.await.map_err(cannot(format!("create the namespace {}", self.namespace())))
    }

    async fn secret_entries(
        &self,
        name: &str,
        keys: &[&str],
        if_missing: fn(String) -> Error,
    ) -> Result<Vec<u8>, Error> {
        let described = format!("the Secret {}/{name}", self.namespace());
        let secret =
            self.cluster.get::<Value>(&ObjectRef::namespaced::<Secret>(self.namespace(), name)).await;
        let secret = secret.map_err(cannot(format!("read {described}")))?;
        let secret = secret.ok_or_else(|| if_missing(format!("{described} does not exist")))?;
        let entry = |key: &&str| {
            let content = secret["data"][key].as_str().and_then(|data| STANDARD.decode(data).ok());
            content
                .filter(|bytes| !bytes.is_empty())
                .ok_or_else(|| if_missing(format!("{described} has no {key}")))
        };
        Ok(keys.iter().map(entry).collect::<Result<Vec<_>, _>>()?.join(&b'\n'))
    }

    async fn read(&self) -> Result<Option<Value>, Error> {
        self.cluster.get(&self.config_map()).await.map_err(cannot("read the rotation's record"))
    }

    /// A finished rotation of another kind counts as none.
    fn parse<K: Kind>(&self, config_map: Option<&Value>) -> Result<Option<Record<K>>, Error> {
        let Some(data) = config_map.map(|object| &object["data"]) else { return Ok(None) };
        let unreadable = |cause: String| {
            Error::Refused(format!(
                "cannot read the ConfigMap {}/{ROTATION_RECORD}: {cause}",
                self.namespace()
            ))
        };
        let text = data[RECORD].as_str().unwrap_or_default();
        let record: Value = serde_json::from_str(text).map_err(|error| unreadable(error.to_string()))?;
        if record["version"].as_u64() > Some(VERSION.into()) {
            return Err(unreadable("a newer keelwatch wrote it".to_owned()));
        }
        match record[KIND].as_str().unwrap_or(UNNAMED_KIND) {
            kind if kind == K::NAME => {
                serde_json::from_value(record).map(Some).map_err(|error| unreadable(error.to_string()))
            }
            _ if data[UNFINISHED] == "false" => Ok(None),
            kind => Err(Error::Refused(format!(
                "a rotation of the kind {} is unfinished: complete it or roll it back first",
                printable(kind)
            ))),
        }
    }

    fn config_map(&self) -> ObjectRef {
        ObjectRef::namespaced::<ConfigMap>(self.namespace(), ROTATION_RECORD)
    }
}

impl RecordWriter<'_> {
    /// Shuts out every earlier runner, and drops an old request to abort. Call it once the Lease is held.
    pub async fn claim(&mut self) -> Result<(), Error> {
        if self.last_seen.is_none() {
            return Ok(());
        }
        self.write(json!({RUNNER: self.runner, ABORT: null})).await
    }

    /// Whether this rotation was completed before one of another kind took over the record.
    pub fn was_completed<K: Kind>(&self, id: &str) -> bool {
        self.last_completed().is_some_and(|(kind, last)| kind == K::NAME && last == id)
            || self.last_seen.as_ref().is_some_and(|seen| seen["data"][completed_key(K::NAME)] == id)
    }

    /// The kind and ID in the record, if its rotation is complete.
    fn last_completed(&self) -> Option<(String, String)> {
        let data = Some(&self.last_seen.as_ref()?["data"]).filter(|data| data[UNFINISHED] == "false")?;
        Some((data[KIND].as_str().unwrap_or(UNNAMED_KIND).to_owned(), data["id"].as_str()?.to_owned()))
    }

    /// The keys beside the record are for the certificate audit, and for people.
    pub async fn save<K: Kind>(&mut self, record: &Record<K>) -> Result<(), Error> {
        let mut data = json!({
            RECORD: json!(record).to_string(), RUNNER: self.runner, UNFINISHED: (!record.is_complete()).to_string(),
            "id": record.id, "state": record.state, KIND: K::NAME,
        });
        if let Some((kind, id)) = self.last_completed().filter(|(kind, _)| kind != K::NAME) {
            data[completed_key(&kind)] = id.into();
        }
        for (key, value) in K::published(&record.credentials) {
            data[key] = value.into();
        }
        self.write(data).await
    }

    async fn write(&mut self, data: Value) -> Result<(), Error> {
        let cluster = self.store.cluster();
        let mut config_map = object("ConfigMap", data);
        for _ in 0..WRITE_TRIES {
            let written = match &self.last_seen {
                Some(seen) => {
                    config_map["metadata"]["resourceVersion"] = seen["metadata"]["resourceVersion"].clone();
                    cluster.patch(&self.store.config_map(), &config_map).await
                }
                None => {
                    cluster
                        .create_new(&Collection::namespaced::<ConfigMap>(self.store.namespace()), &config_map)
                        .await
                }
            };
            match written {
                Err(error) if error.is_status(409) || error.is_status(404) => {
                    self.catch_up(&config_map["data"]).await?
                }
                written => {
                    self.last_seen = Some(written.map_err(cannot("save the rotation's record"))?);
                    return Ok(());
                }
            }
        }
        Err(Error::Interrupted("cannot save the rotation's record: its ConfigMap keeps changing".to_owned()))
    }

    /// After a conflict, accepts the new resourceVersion only if no other runner caused it.
    async fn catch_up(&mut self, sent: &Value) -> Result<(), Error> {
        let Some(current) = self.store.read().await? else {
            return Err(Error::Interrupted("stopped, because the rotation's record was deleted".to_owned()));
        };
        let before = self.last_seen.as_ref().map_or(&Value::Null, |seen| &seen["data"]);
        // A runner of 0.1.0 does not write its name, so the record is compared too.
        let keys = [RUNNER, RECORD];
        let is_unchanged = keys.iter().all(|key| current["data"][key] == before[key]);
        let is_own_write =
            keys.iter().all(|key| current["data"][key] == *sent.get(key).unwrap_or(&before[key]));
        if !is_unchanged && !is_own_write {
            return Err(Error::Interrupted(
                "stopped, because another runner has taken over the rotation".to_owned(),
            ));
        }
        self.last_seen = Some(current);
        Ok(())
    }
}

fn completed_key(kind: &str) -> String {
    format!("completed-{kind}")
}

fn object(kind: &str, data: Value) -> Value {
    let metadata = json!({"name": ROTATION_RECORD, "labels": {"app.kubernetes.io/name": "keelwatch"}});
    json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, "data": data})
}
