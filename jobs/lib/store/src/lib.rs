//! The Git repo of results. `Store`'s calls block, and `AsyncStore` runs them on another thread.

mod async_store;
mod auth;
mod error;
mod layout;
mod libgit2;
mod local;
mod location;
mod remote;
mod snapshot;
mod tree;

use std::{
    path::PathBuf,
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

pub use async_store::AsyncStore;
pub use auth::Credentials;
pub use error::Error;
use keelwatch_results::Run;
pub use libgit2::{Libgit2, Trust};
pub use location::Location;
pub use snapshot::{Skipped, Snapshot};
pub use tree::Change;

use crate::tree::Tip;

/// This branch is used when the repo has no default branch.
const FALLBACK_BRANCH: &str = "main";

#[derive(Debug)]
pub struct Store {
    location: Location,
    /// `None` is the repo's own default branch.
    branch: Option<String>,
    credentials: Credentials,
    timeout: Duration,
    mirror_folders: Mutex<Vec<PathBuf>>,
}

/// Decides what to commit on top of a tip. It is called again whenever another writer commits first.
type ChangePlanner<'a> = &'a dyn Fn(&Tip) -> Result<Change, Error>;

impl Store {
    pub fn new(
        location: Location,
        branch: Option<String>,
        credentials: Credentials,
        timeout: Duration,
    ) -> Result<Self, Error> {
        match branch {
            Some(name) if !git2::Branch::name_is_valid(&name).unwrap_or(false) => Err(Error::BadBranch(name)),
            branch => Ok(Self { location, branch, credentials, timeout, mirror_folders: Mutex::default() }),
        }
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Commits the runs together. Saving a run that is already there changes nothing.
    pub fn save(&self, runs: &[Run]) -> Result<(), Error> {
        self.commit(&|tip| layout::add_runs(runs, |path| tip.read(path)))
    }

    /// Writes a run that is updated in place. `may_replace` receives the stored run and the new run.
    pub fn save_journal(&self, run: &Run, may_replace: &dyn Fn(&Run, &Run) -> bool) -> Result<(), Error> {
        self.commit(&|tip| layout::replace_run(run, may_replace, |path| tip.read(path)))
    }

    /// Commits the change on top of whatever the branch holds.
    pub fn apply(&self, change: &Change) -> Result<(), Error> {
        self.commit(&|_| Ok(change.clone()))
    }

    /// Resets `branch` to the results branch plus this one change. Returns the commit.
    pub fn propose(&self, branch: &str, change: &Change) -> Result<String, Error> {
        Ok(self.remote_for(branch)?.propose(branch, change)?.to_string())
    }

    pub fn withdraw(&self, branch: &str) -> Result<(), Error> {
        self.remote_for(branch)?.delete(branch)
    }

    fn remote_for(&self, branch: &str) -> Result<remote::Mirror<'_>, Error> {
        match &self.location {
            _ if !git2::Branch::name_is_valid(branch).unwrap_or(false) => {
                Err(Error::BadBranch(branch.to_owned()))
            }
            Location::Path(_) => Err(Error::NotRemote),
            Location::Remote(url) => self.mirror(url, Instant::now() + self.timeout),
        }
    }

    fn commit(&self, plan: ChangePlanner) -> Result<(), Error> {
        let deadline = Instant::now() + self.timeout;
        match &self.location {
            Location::Path(path) => local::commit(path, self.branch.as_deref(), deadline, plan),
            Location::Remote(url) => self.mirror(url, deadline)?.commit(plan),
        }
    }

    /// The results as they are committed now.
    pub fn snapshot(&self) -> Result<Snapshot, Error> {
        match &self.location {
            Location::Path(path) => local::snapshot(path, self.branch.as_deref()),
            Location::Remote(url) => self.mirror(url, Instant::now() + self.timeout)?.into_snapshot(),
        }
    }

    /// The results as they were at a revision, such as `HEAD~3` or a tag. From a server, this fetches all history.
    pub fn snapshot_at(&self, revision: &str) -> Result<Snapshot, Error> {
        let now = match &self.location {
            Location::Path(path) => local::snapshot(path, self.branch.as_deref())?,
            Location::Remote(url) => {
                self.mirror(url, Instant::now() + self.timeout)?.into_whole_snapshot()?
            }
        };
        now.at(revision)
    }

    /// Removes the temporary files of calls that other threads have not finished, before the process exits.
    pub fn abandon_calls(&self) {
        for folder in self.mirror_folders.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
            // A finished call has removed its own.
            let _ = std::fs::remove_dir_all(folder);
        }
    }

    fn mirror<'a>(
        &'a self,
        url: &'a location::RemoteUrl,
        deadline: Instant,
    ) -> Result<remote::Mirror<'a>, Error> {
        let mirror = remote::Mirror::new(url, self.branch.as_deref(), &self.credentials, deadline)?;
        self.mirror_folders
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(mirror.folder.path().to_owned());
        Ok(mirror)
    }
}
