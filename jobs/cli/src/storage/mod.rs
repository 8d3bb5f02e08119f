//! Getting results into Git, and holding on to them when that fails.

mod credentials;
mod sources;

use std::time::Duration;

use anyhow::{Result, anyhow};
use keelwatch_kube::Cluster;
use keelwatch_parking::Parking;
use keelwatch_results::Run;
use keelwatch_store::{AsyncStore, Error, Libgit2, Location, Store};
use secrecy::SecretString;

use self::sources::Repo;
use crate::{
    logging,
    settings::{Settings, span_or},
    shutdown::Shutdown,
};

const DEFAULT_RESULTS: &str = "keelwatch-results";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// With the time to park after it, this fits in a pod's default 30 s to terminate.
const DRAIN_TIME: Duration = Duration::from_secs(10);

pub struct Storage {
    own: Repo,
    /// These are only read.
    others: Vec<Repo>,
    token: Option<SecretString>,
    park_in: Option<String>,
    libgit2: Option<Libgit2>,
}

impl Storage {
    /// Checks the settings and reads the credentials. Call it before starting any thread.
    pub fn open(settings: &Settings) -> Result<Self> {
        Self::with(Some(Libgit2::set_up(&credentials::trust(&settings.git)?)?), settings)
    }

    /// For a command that writes nothing, and so may read several branches and repos.
    pub fn open_fleet(settings: &Settings) -> Result<Self> {
        let libgit2 = Some(Libgit2::set_up(&credentials::trust(&settings.git)?)?);
        let credentials = credentials::read(&settings.git)?;
        let mut others = Repo::all(settings, &credentials, span_or(settings.git.timeout, DEFAULT_TIMEOUT))?;
        Ok(Self { own: others.remove(0), others, token: None, park_in: None, libgit2 })
    }

    /// libgit2 starts by parsing every CA of the system, which an audit that leaves Git alone is spared.
    pub fn open_for_audit(settings: &Settings) -> Result<Self> {
        match settings.no_store == Some(true) && !settings.needs_baseline() {
            true => Self::with(None, settings),
            false => Self::open(settings),
        }
    }

    /// For settings that were not known before there were threads.
    pub fn reopened(self, settings: &Settings) -> Result<Self> {
        Self::with(self.libgit2, settings)
    }

    fn with(libgit2: Option<Libgit2>, settings: &Settings) -> Result<Self> {
        let location: Location = settings.results.as_deref().unwrap_or(DEFAULT_RESULTS).parse()?;
        let timeout = span_or(settings.git.timeout, DEFAULT_TIMEOUT);
        let credentials = credentials::with_app(credentials::read(&settings.git)?, &location, settings)?;
        let token = credentials.token.clone();
        let store = Store::new(location, settings.branch.clone(), credentials, timeout)?;
        let park_in = settings.park_in.as_ref().map(|name| name.to_string());
        let own = Repo { store: AsyncStore::new(store), pattern: None };
        Ok(Self { own, others: Vec::new(), token, park_in, libgit2 })
    }

    pub fn token(&self) -> Option<SecretString> {
        self.token.clone()
    }

    pub fn location(&self) -> &Location {
        self.own.store.location()
    }

    pub fn parking(&self, cluster: Option<&Cluster>) -> Option<Parking> {
        Parking::of(cluster?, self.park_in.as_deref())
    }

    /// Commits the runs with any that earlier Jobs parked; or, failing that, parks them too.
    pub async fn keep(&self, runs: &[Run], cluster: Option<&Cluster>, shutdown: &mut Shutdown) -> Result<()> {
        let parking = self.parking(cluster);

        logging::progress(&format!("Committing to {}", self.location()));
        let saved = shutdown.drain(DRAIN_TIME, self.save(runs, parking.as_ref())).await;
        logging::end_progress();
        let Err(failure) = saved else { return Ok(()) };

        let fate = match parking.filter(|_| failure.downcast_ref().is_none_or(Parking::should_park)) {
            None => String::new(),
            Some(parking) => match shutdown.drain(DRAIN_TIME, parking.park(runs)).await {
                Ok(()) => format!("; it is parked in the ConfigMap {parking}, and the next run will push it"),
                Err(error) => format!("; nor could it be parked in the ConfigMap {parking}: {error:#}"),
            },
        };
        Err(anyhow!("the result was not stored in {}: {failure:#}{fate}", self.location()))
    }

    pub async fn save(&self, runs: &[Run], parking: Option<&Parking>) -> Result<()> {
        match parking {
            Some(parking) => parking.commit_with_parked(self.store(), runs).await?,
            None => {
                let runs = runs.to_vec();
                self.call(move |store| store.save(&runs)).await?
            }
        }
        for run in runs {
            tracing::info!("Committed {} to {}", run.path(), self.location());
        }
        Ok(())
    }

    pub fn store(&self) -> &AsyncStore {
        debug_assert!(self.libgit2.is_some(), "this command was opened without Git");
        &self.own.store
    }

    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        Ok(self.store().call(call).await?)
    }
}
