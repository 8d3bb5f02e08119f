//! Getting results into Git, and holding on to them when that fails.

mod credentials;
mod parked;
mod parking;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use keelwatch_kube::Cluster;
use keelwatch_results::{Run, text::count};
use keelwatch_store::{Error, Libgit2, Location, Store};
use secrecy::SecretString;

use self::parking::Parking;
use crate::{
    logging,
    settings::{Settings, span_or},
    shutdown::Shutdown,
};

const DEFAULT_RESULTS: &str = "keelwatch-results";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_PARKING: &str = "keelwatch-parked";

/// With the time to park after it, this fits in a pod's default 30 s to terminate.
const DRAIN_TIME: Duration = Duration::from_secs(10);
/// Lets the store give its own, more exact, account of a deadline.
const DEADLINE_MARGIN: Duration = Duration::from_secs(1);

pub struct Storage {
    store: Arc<Store>,
    token: Option<SecretString>,
    park_in: Option<String>,
    libgit2: Option<Libgit2>,
}

impl Storage {
    /// Checks the settings and reads the credentials. Call it before starting any thread.
    pub fn open(settings: &Settings) -> Result<Self> {
        Self::with(Some(Libgit2::set_up(&credentials::trust(&settings.git)?)?), settings)
    }

    /// libgit2 starts by parsing every CA of the system, which an audit that leaves Git alone is spared.
    pub fn open_for_audit(settings: &Settings) -> Result<Self> {
        match settings.no_store == Some(true) && !settings.needs_baseline() {
            true => Self::with(None, settings),
            false => Self::open(settings),
        }
    }

    fn with(libgit2: Option<Libgit2>, settings: &Settings) -> Result<Self> {
        let location: Location = settings.results.as_deref().unwrap_or(DEFAULT_RESULTS).parse()?;
        let timeout = span_or(settings.git.timeout, DEFAULT_TIMEOUT);
        let credentials = credentials::read(&settings.git)?;
        let token = credentials.token.clone();
        let store = Store::new(location, settings.branch.clone(), credentials, timeout)?;
        let park_in = settings.park_in.as_ref().map(|name| name.to_string());
        Ok(Self { store: Arc::new(store), token, park_in, libgit2 })
    }

    pub fn token(&self) -> Option<SecretString> {
        self.token.clone()
    }

    pub fn location(&self) -> &Location {
        self.store.location()
    }

    /// Commits the runs with any that earlier Jobs parked; or, failing that, parks them too.
    pub async fn keep(&self, runs: &[Run], cluster: Option<&Cluster>, shutdown: &mut Shutdown) -> Result<()> {
        let parking = cluster.and_then(|cluster| {
            let in_a_pod = cluster.context().is_none();
            Some(Parking::new(cluster, self.park_in.as_deref().or(in_a_pod.then_some(DEFAULT_PARKING))?))
        });

        logging::progress(&format!("Committing to {}", self.location()));
        let saved = shutdown.drain(DRAIN_TIME, self.save(runs, parking.as_ref())).await;
        logging::end_progress();
        let Err(failure) = saved else { return Ok(()) };

        // These would be refused again, and would hold up every run parked after it.
        let refused = matches!(failure.downcast_ref(), Some(Error::OtherCluster { .. } | Error::TooLarge));
        let fate = match parking.filter(|_| !refused) {
            None => String::new(),
            Some(parking) => match shutdown.drain(DRAIN_TIME, parking.park(runs)).await {
                Ok(()) => format!("; it is parked in the ConfigMap {parking}, and the next run will push it"),
                Err(error) => format!("; nor could it be parked in the ConfigMap {parking}: {error:#}"),
            },
        };
        Err(anyhow!("the result was not stored in {}: {failure:#}{fate}", self.location()))
    }

    async fn save(&self, runs: &[Run], parking: Option<&Parking>) -> Result<()> {
        let parked = match parking {
            Some(parking) => parking.runs().await,
            None => Vec::new(),
        };
        // They are this cluster's, even if it went by another name then.
        let renamed = parked.iter().map(|run| Run { cluster: runs[0].cluster.clone(), ..run.clone() });
        let all: Vec<_> = renamed.chain(runs.iter().cloned()).collect();
        self.call(move |store| store.save(&all)).await?;

        for run in runs {
            tracing::info!("Committed {} to {}", run.path(), self.location());
        }
        if let Some(parking) = parking.filter(|_| !parked.is_empty()) {
            tracing::info!("Committed {}", count(parked.len(), "parked result"));
            parking.release(&parked).await;
        }
        Ok(())
    }

    /// Runs a blocking Git call. libgit2 cannot be interrupted, so at the deadline it is left behind.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        debug_assert!(self.libgit2.is_some(), "this command was opened without Git");
        let store = Arc::clone(&self.store);
        let calling = tokio::task::spawn_blocking(move || call(&store));
        match tokio::time::timeout(self.store.timeout() + DEADLINE_MARGIN, calling).await {
            Ok(finished) => Ok(finished.context("the Git call crashed")??),
            Err(_) => Err(Error::TimedOut.into()),
        }
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        self.store.abandon_calls();
    }
}
