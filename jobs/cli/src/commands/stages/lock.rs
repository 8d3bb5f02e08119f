//! Keeps two runners off one run. Both kinds of lock end with a holder that is killed.

use std::{
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use anyhow::{Context, Result, bail};
use keelwatch_kube::{Cluster, Lease, LeaseError};
use keelwatch_results::Name;
use keelwatch_stages::journal::short_hash;
use keelwatch_store::Location;

pub enum Lock {
    File(PathBuf, File),
    Lease(Box<Lease>),
}

impl Lock {
    pub fn on_this_machine(results: &Location, cluster: &Name, run: &Name) -> Result<Self> {
        let results = match results {
            Location::Path(path) => std::path::absolute(path)?.display().to_string(),
            remote => remote.to_string(),
        };
        let path = std::env::temp_dir()
            .join(format!("keelwatch-{}.lock", short_hash(&format!("{results} {cluster} {run}"))));
        let file = File::options()
            .append(true)
            .create(true)
            .open(&path)
            .with_context(|| format!("cannot open {}", path.display()))?;
        match file.try_lock() {
            // A holder removes the file as it leaves, which may have been since we opened it.
            Ok(()) if file.metadata()?.nlink() > 0 => Ok(Self::File(path, file)),
            Ok(()) | Err(TryLockError::WouldBlock) => {
                bail!("another runner on this machine is already running {run}")
            }
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", path.display()))
            }
        }
    }

    /// By the run's name alone: two runners may know the cluster and the repo by different names.
    pub async fn in_cluster(cluster: &Cluster, run: &Name, runner: &str) -> Result<Self> {
        let name = format!("keelwatch-stages-{}", short_hash(run.as_str()));
        let holder = format!("{}-{runner}", gethostname::gethostname().to_string_lossy());
        match Lease::take(cluster, &name, &holder).await {
            Err(held @ LeaseError::Held { .. }) => {
                bail!("another runner is already running {run}: {held}")
            }
            taken => Ok(Self::Lease(Box::new(taken?))),
        }
    }

    /// Ends, with the reason, if the lock is lost.
    pub async fn hold(&self) -> String {
        match self {
            Self::File(..) => std::future::pending().await,
            Self::Lease(lease) => lease.hold().await,
        }
    }

    /// A lock that is not released only makes the next runner wait.
    pub async fn release(self) {
        let released = match &self {
            Self::File(path, _held) => fs::remove_file(path).map_err(|error| error.to_string()),
            Self::Lease(lease) => lease.release().await.map_err(|error| error.to_string()),
        };
        if let Err(error) = released {
            tracing::warn!("cannot release the run's lock: {error}");
        }
    }
}
