//! The ConfigMap in which a Job leaves results that Git would not take.

use std::{fmt, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use http::Method;
use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use keelwatch_kube::{Cluster, Error};
use keelwatch_results::{Run, text};
use serde::de::IgnoredAny;
use serde_json::json;

use super::parked::{self, Entries};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(8);
const TRIES: usize = 20;

pub struct Parking {
    cluster: Cluster,
    name: String,
}

impl Parking {
    pub fn new(cluster: &Cluster, name: &str) -> Self {
        Self { cluster: cluster.clone(), name: name.to_owned() }
    }

    /// Oldest first. A failure here must not keep the new run out of Git, so it is only logged.
    pub async fn runs(&self) -> Vec<Run> {
        let map = self.read().await.unwrap_or_else(|error| {
            tracing::warn!("cannot look for parked results in the ConfigMap {self}: {error}");
            None
        });
        let entries = map.and_then(|map| map.binary_data).unwrap_or_default();
        let unpack = |(key, entry)| {
            parked::unpack(entry)
                .inspect_err(|problem| tracing::warn!("skipped {key} in the ConfigMap {self}: {problem}"))
                .ok()
        };
        entries.iter().filter_map(unpack).collect()
    }

    pub async fn park(&self, runs: &[Run]) -> Result<()> {
        let new =
            runs.iter().map(|run| Ok((parked::key(run), parked::pack(run)?))).collect::<Result<Entries>>()?;
        ensure!(parked::make_fit(&mut new.clone(), parked::CAPACITY).is_empty(), "it is too large");
        let dropped = self
            .update(|entries| {
                entries.extend(new.clone());
                parked::make_fit(entries, parked::CAPACITY)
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

    /// Runs that stay parked do no harm: saving a run twice changes nothing.
    pub async fn release(&self, runs: &[Run]) {
        let remove =
            |entries: &mut Entries| runs.iter().for_each(|run| drop(entries.remove(&parked::key(run))));
        if let Err(error) = self.update(remove).await {
            tracing::warn!("cannot clear the ConfigMap {self}: {error}");
        }
    }

    /// The write carries the version that was read, so two Jobs cannot undo each other.
    async fn update<T>(&self, change: impl Fn(&mut Entries) -> T) -> Result<T> {
        for _ in 0..TRIES {
            let existing = self.read().await?;
            let is_new = existing.is_none();
            let metadata = ObjectMeta { name: Some(self.name.clone()), ..Default::default() };
            let mut map = existing.unwrap_or(ConfigMap { metadata, ..Default::default() });
            let outcome = change(map.binary_data.get_or_insert_default());
            let (method, url) =
                if is_new { (Method::POST, self.collection()) } else { (Method::PUT, self.url()) };
            let written = in_time(self.cluster.request::<IgnoredAny>(method, &url, Some(&json!(map)))).await;
            match written {
                Ok(_) => return Ok(outcome),
                Err(error) if error.is_status(409) => {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(..300))).await
                }
                Err(error) => return Err(anyhow!(error)),
            }
        }
        bail!("other Jobs kept changing it")
    }

    async fn read(&self) -> Result<Option<ConfigMap>, Error> {
        in_time(self.cluster.get(&self.url())).await
    }

    fn collection(&self) -> String {
        format!("/api/v1/namespaces/{}/configmaps", self.cluster.namespace())
    }

    fn url(&self) -> String {
        format!("{}/{}", self.collection(), self.name)
    }
}

async fn in_time<T>(request: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(|_| Error::TimedOut(REQUEST_TIMEOUT))?
}

impl fmt::Display for Parking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.cluster.namespace(), self.name)
    }
}
