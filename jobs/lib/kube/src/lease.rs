//! A lock that is freed when its holder dies. It compares no clocks: a Lease is free once it has been seen
//! not to change for its duration.

use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1 as coordination;
use keelwatch_results::text::printable;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout_at};

use crate::{Cluster, Collection, Error, ObjectRef};

const DURATION: Duration = Duration::from_secs(20);
/// The holder stops this long before anyone else may start.
const MARGIN: Duration = Duration::from_secs(4);
const RENEWAL: Duration = Duration::from_secs(2);

pub struct Lease {
    cluster: Cluster,
    name: String,
    holder: String,
}

#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    #[error("the Lease {name} is held by {holder}")]
    Held { name: String, holder: String },
    #[error("cannot take the Lease {name}: {cause}")]
    Api { name: String, cause: Error },
}

impl Lease {
    /// Waits for a dead holder's Lease to expire, and fails as soon as the holder is seen to be alive.
    pub async fn take(cluster: &Cluster, name: &str, holder: &str) -> Result<Self, LeaseError> {
        let lease = Self { cluster: cluster.clone(), name: name.to_owned(), holder: holder.to_owned() };
        let name = format!("{}/{name}", cluster.namespace());
        match lease.contend().await {
            Ok(None) => Ok(lease),
            Ok(Some(holder)) => Err(LeaseError::Held { name, holder: printable(&holder) }),
            Err(cause) => Err(LeaseError::Api { name, cause }),
        }
    }

    /// Whether someone holds the Lease and is seen to renew it. It takes a few seconds, and writes nothing.
    pub async fn is_being_renewed(cluster: &Cluster, name: &str) -> Result<bool, Error> {
        let lease = Self { cluster: cluster.clone(), name: name.to_owned(), holder: String::new() };
        let Some(first) = lease.read().await? else { return Ok(false) };
        let give_up = Instant::now() + RENEWAL * 3;
        while Instant::now() < give_up {
            sleep(Duration::from_millis(250)).await;
            match lease.read().await? {
                Some(later) if version_of(&later) == version_of(&first) => {}
                later => return Ok(later.is_some()),
            }
        }
        Ok(false)
    }

    /// Renews the Lease for as long as this future is polled. Returns the reason when the Lease can no longer
    /// be relied on.
    pub async fn hold(&self) -> String {
        let mut renewed = Instant::now();
        loop {
            sleep(RENEWAL).await;
            let asked = Instant::now();
            // Nobody can take the Lease while the API server is away, and the next renewal shows if anyone has since.
            let patience = (DURATION - MARGIN).max(self.cluster.expected_outage());
            match timeout_at(renewed + patience, self.renew()).await {
                Ok(Ok(true)) => renewed = asked,
                Ok(Ok(false)) => return format!("the loss of the Lease {}", self.name),
                Ok(Err(error)) if renewed.elapsed() < patience - RENEWAL => {
                    tracing::debug!("cannot renew the Lease: {error}")
                }
                _ => return format!("the Lease {}, which could not be renewed", self.name),
            }
        }
    }

    pub async fn release(&self) -> Result<(), Error> {
        let Some(lease) = self.read().await?.filter(|lease| holder_of(lease) == self.holder) else {
            return Ok(());
        };
        let options = json!({"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": {"resourceVersion": version_of(&lease)}});
        self.cluster
            .request::<IgnoredAny>(Method::DELETE, &self.object().path, Some(&options))
            .await
            .map(drop)
    }

    /// Tries to take the Lease. Returns the other holder, if there is one.
    async fn contend(&self) -> Result<Option<String>, Error> {
        let first = self.read().await?;
        let since = Instant::now();
        let mut seen = first.clone();
        if let Some(holder) = first.as_ref().map(holder_of).filter(|holder| !holder.is_empty()) {
            tracing::info!(
                "Waiting up to {} s to see whether {} still holds the Lease",
                DURATION.as_secs(),
                printable(holder)
            );
        }
        while let Some(lease) = seen.as_ref().filter(|lease| !holder_of(lease).is_empty()) {
            if first.as_ref().map(version_of) != Some(version_of(lease)) {
                return Ok(Some(holder_of(lease).to_owned()));
            } else if since.elapsed() >= DURATION {
                break;
            }
            sleep(Duration::from_millis(500)).await;
            seen = self.read().await?;
        }
        match self.write(seen.as_ref()).await {
            // The conflict may be with our own earlier request, whose response was lost.
            Err(error) if error.is_status(409) => {
                Ok(Some(self.read().await?.as_ref().map_or("another", holder_of).to_owned())
                    .filter(|holder| *holder != self.holder))
            }
            other => other.map(|()| None),
        }
    }

    async fn renew(&self) -> Result<bool, Error> {
        match self.read().await?.filter(|lease| holder_of(lease) == self.holder) {
            Some(lease) => self.write(Some(&lease)).await.map(|()| true),
            None => Ok(false),
        }
    }

    async fn read(&self) -> Result<Option<Value>, Error> {
        self.cluster.get(&self.object()).await
    }

    /// Fails with a conflict unless the Lease is still as it was `seen`.
    async fn write(&self, seen: Option<&Value>) -> Result<(), Error> {
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1", "kind": "Lease",
            "metadata": {"name": self.name, "resourceVersion": seen.map(version_of), "labels": {"app.kubernetes.io/name": "keelwatch"}},
            "spec": {"holderIdentity": self.holder, "leaseDurationSeconds": DURATION.as_secs(), "renewTime": format!("{:.6}", Timestamp::now())},
        });
        match seen {
            Some(_) => self.cluster.replace(&self.object(), &lease).await,
            None => self.cluster.create_new::<IgnoredAny>(&self.collection(), &lease).await.map(drop),
        }
    }

    fn collection(&self) -> Collection {
        Collection::namespaced::<coordination::Lease>(self.cluster.namespace())
    }

    fn object(&self) -> ObjectRef {
        self.collection().object(&self.name)
    }
}

fn holder_of(lease: &Value) -> &str {
    lease["spec"]["holderIdentity"].as_str().unwrap_or_default()
}

fn version_of(lease: &Value) -> &Value {
    &lease["metadata"]["resourceVersion"]
}
