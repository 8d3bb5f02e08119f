//! The ConfigMap in which a Job saves results that could not be pushed to Git, and records for the next Job.

mod entries;

use std::{fmt, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use keelwatch_kube::{Cluster, Collection, Error, ObjectRef};
use keelwatch_results::{Name, Run, announce::Notified, decode_document, text};
use keelwatch_store::{AsyncStore, Error as StoreError};
use serde::{
    Serialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::json;

use crate::entries::Entries;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
const DEFAULT_NAME: &str = "keelwatch-parked";
const TRIES: usize = 20;

pub struct Parking {
    cluster: Cluster,
    name: String,
}

impl Parking {
    /// A pod parks results by default. Anywhere else, the ConfigMap must be named.
    pub fn of(cluster: &Cluster, name: Option<&str>) -> Option<Self> {
        let is_in_a_pod = cluster.context().is_none();
        let name = name.or(is_in_a_pod.then_some(DEFAULT_NAME))?;
        Some(Self::named(cluster, name))
    }

    pub fn named(cluster: &Cluster, name: &str) -> Self {
        Self { cluster: cluster.clone(), name: name.to_owned() }
    }

    /// Commits `runs` together with those that earlier Jobs parked, and then clears the parked ones.
    pub async fn commit_with_parked(&self, store: &AsyncStore, runs: &[Run]) -> Result<(), StoreError> {
        let Some(first) = runs.first() else { return Ok(()) };
        let parked = self.runs().await;
        // The parked runs belong to this cluster, even if it had another name then.
        let others =
            parked.iter().filter(|run| runs.iter().all(|new| entries::key(new) != entries::key(run)));
        let renamed = others.map(|run| Run { cluster: first.cluster.clone(), ..run.clone() });
        let all: Vec<_> = renamed.chain(runs.iter().cloned()).collect();
        let earlier = all.len() - runs.len();
        store.call(move |store| store.save(&all)).await?;
        if earlier > 0 {
            tracing::info!("Committed {}", text::count(earlier, "parked result"));
        }
        if !parked.is_empty() {
            self.release(&parked).await;
        }
        Ok(())
    }

    /// Whether to park a run after this failure. A run that Git will always refuse would block every run
    /// parked after it.
    pub fn should_park(failure: &StoreError) -> bool {
        !matches!(failure, StoreError::OtherCluster { .. } | StoreError::TooLarge)
    }

    /// Returns the parked runs, oldest first. A failure here must not keep the new run out of Git, so it is
    /// only logged.
    async fn runs(&self) -> Vec<Run> {
        let map = self.read().await.unwrap_or_else(|error| {
            tracing::warn!("cannot look for parked results in the ConfigMap {self}: {error}");
            None
        });
        let entries = map.and_then(|map| map.binary_data).unwrap_or_default();
        let unpack = |(key, entry)| {
            entries::unpack(entry)
                .inspect_err(|problem| tracing::warn!("skipped {key} in the ConfigMap {self}: {problem}"))
                .ok()
        };
        entries.iter().filter_map(unpack).collect()
    }

    pub async fn park(&self, runs: &[Run]) -> Result<()> {
        let new = runs
            .iter()
            .map(|run| Ok((entries::key(run), entries::pack(run)?)))
            .collect::<Result<Entries>>()?;
        ensure!(entries::make_fit(&mut new.clone(), entries::CAPACITY).is_empty(), "it is too large");
        let dropped = self
            .update(|map| {
                let entries = map.binary_data.get_or_insert_default();
                entries.extend(new.clone());
                entries::make_fit(entries, entries::CAPACITY)
            })
            .await?;
        if !dropped.is_empty() {
            tracing::warn!(
                "the ConfigMap {self} is full, so these were dropped: {}",
                text::some_of(&dropped)
            );
        }
        Ok(())
    }

    /// If the record cannot be read, the worst that happens is a repeated message.
    pub async fn notified(&self, job: &Name) -> Notified {
        let record = self.record(&notified_key(job)).await;
        let record = record.inspect_err(|error| tracing::warn!("cannot read the ConfigMap {self}: {error}"));
        record.ok().flatten().unwrap_or_default()
    }

    pub async fn remember_notified(&self, job: &Name, notified: &Notified) {
        if let Err(error) = self.change_record(&notified_key(job), |_| notified.clone()).await {
            tracing::warn!("cannot record the notification in the ConfigMap {self}: {error}");
        }
    }

    pub async fn exists(&self) -> Result<bool> {
        Ok(self.read().await?.is_some())
    }

    /// A record that is damaged counts as missing.
    pub async fn record<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.read().await?.and_then(|map| record_in(&map, key)))
    }

    /// `change` gets the record as it is. Returns that too.
    pub async fn change_record<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        change: impl Fn(Option<T>) -> T,
    ) -> Result<Option<T>> {
        self.update(|map| {
            let old = record_in(map, key);
            let new = json!(change(record_in(map, key))).to_string();
            map.data.get_or_insert_default().insert(key.to_owned(), new);
            old
        })
        .await
    }

    /// Runs that stay parked do no harm: saving a run twice changes nothing.
    async fn release(&self, runs: &[Run]) {
        let remove = |map: &mut ConfigMap| {
            let entries = map.binary_data.get_or_insert_default();
            runs.iter().for_each(|run| drop(entries.remove(&entries::key(run))))
        };
        if let Err(error) = self.update(remove).await {
            tracing::warn!("cannot clear the ConfigMap {self}: {error}");
        }
    }

    /// The write carries the version that was read, so two Jobs cannot undo each other.
    async fn update<T>(&self, change: impl Fn(&mut ConfigMap) -> T) -> Result<T> {
        for _ in 0..TRIES {
            let existing = self.read().await?;
            let is_new = existing.is_none();
            let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
            let mut map = existing.unwrap_or(ConfigMap { metadata, ..Default::default() });
            let outcome = change(&mut map);
            let written = match is_new {
                true => in_time(self.cluster.create_new::<IgnoredAny>(&self.collection(), &json!(map)))
                    .await
                    .map(drop),
                false => in_time(self.cluster.replace(&self.object(), &json!(map))).await,
            };
            match written {
                Ok(()) => return Ok(outcome),
                Err(error) if error.is_status(409) => {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(..300))).await
                }
                Err(error) => return Err(anyhow!(error)),
            }
        }
        bail!("other Jobs kept changing it")
    }

    async fn read(&self) -> Result<Option<ConfigMap>, Error> {
        in_time(self.cluster.get(&self.object())).await
    }

    fn collection(&self) -> Collection {
        Collection::namespaced::<ConfigMap>(self.cluster.namespace())
    }

    fn object(&self) -> ObjectRef {
        self.collection().object(&self.name)
    }
}

fn record_in<T: DeserializeOwned>(map: &ConfigMap, key: &str) -> Option<T> {
    decode_document(map.data.as_ref()?.get(key)?.as_bytes()).ok()
}

fn notified_key(job: &Name) -> String {
    format!("notified-{job}.json")
}

async fn in_time<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(|_| Error::TimedOut(REQUEST_TIMEOUT))?
}

impl fmt::Display for Parking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.cluster.namespace(), self.name)
    }
}
