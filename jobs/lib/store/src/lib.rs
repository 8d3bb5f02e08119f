//! The Git repo of results. `Store`'s calls block, and `AsyncStore` runs them on another thread.

mod async_store;
mod auth;
mod error;
mod fleet;
mod layout;
mod libgit2;
mod local;
mod location;
mod prune;
mod remote;
mod snapshot;
mod tree;

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

pub use async_store::AsyncStore;
pub use auth::{Credentials, TokenSource};
pub use error::Error;
pub use fleet::{Fleet, Source};
use keelwatch_results::Run;
pub use libgit2::{Libgit2, Trust};
pub use location::Location;
pub use prune::Pruning;
pub use snapshot::{JobFolder, Owners, RunFile, Skipped, Snapshot};
use tempfile::TempDir;
pub use tree::Change;
use wildmatch::WildMatch;

use crate::tree::Tip;

/// This branch is used when the repo has no default branch.
const FALLBACK_BRANCH: &str = "main";
/// The start of the name of a review's branch. What is there has not been accepted, so no pattern matches it.
pub const REVIEW_BRANCHES: &str = "keelwatch-review/";

pub struct Store {
    location: Location,
    /// `None` is the repo's own default branch.
    branch: Option<String>,
    credentials: Credentials,
    timeout: Duration,
    mirror_folders: Mutex<Vec<PathBuf>>,
    /// What the last read fetched. The next call starts from it, and so fetches nothing if the branch has not moved.
    fetched: Mutex<Option<Arc<TempDir>>>,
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
            Some(name) if name.contains(['*', '?']) => Err(Error::Pattern(name)),
            Some(name) if !git2::Branch::name_is_valid(&name).unwrap_or(false) => Err(Error::BadBranch(name)),
            branch => Ok(Self {
                location,
                branch,
                credentials,
                timeout,
                mirror_folders: Mutex::default(),
                fetched: Mutex::default(),
            }),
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
        let url = match &self.location {
            Location::Path(path) => return local::snapshot(path, self.branch.as_deref()),
            Location::Remote(url) => url,
        };
        let (snapshot, reusable) = self.mirror(url, Instant::now() + self.timeout)?.into_snapshot()?;
        *self.fetched.lock().unwrap_or_else(PoisonError::into_inner) = reusable;
        Ok(snapshot)
    }

    /// The results of the store's own branch, or of each that matches `branches`. With a revision, such as `HEAD~3` or a
    /// tag, it gives them as they were then, and from a server that fetches all history.
    pub fn snapshots(&self, branches: Option<&str>, revision: Option<&str>) -> Result<Vec<Snapshot>, Error> {
        let pattern = branches.map(WildMatch::new);
        let matches = |name: &str| {
            pattern.as_ref().is_some_and(|it| it.matches(name)) && !name.starts_with(REVIEW_BRANCHES)
        };
        let now = match (&self.location, branches) {
            (Location::Path(_), None) => vec![self.snapshot()?],
            (Location::Path(path), Some(_)) => local::snapshots(path, &matches)?,
            (Location::Remote(_), None) if revision.is_none() => vec![self.snapshot()?],
            (Location::Remote(url), _) => {
                // A shallow mirror cannot be made whole.
                self.fetched.lock().unwrap_or_else(PoisonError::into_inner).take();
                let mirror = self.mirror(url, Instant::now() + self.timeout)?;
                revision.map(|_| mirror.fetch_everything()).transpose()?;
                if branches.is_some() {
                    mirror.into_snapshots(&matches)?
                } else {
                    vec![mirror.into_snapshot()?.0]
                }
            }
        };
        match (branches, revision) {
            (Some(pattern), _) if now.is_empty() => Err(Error::NoBranch(pattern.to_owned())),
            (_, Some(revision)) => now.into_iter().map(|snapshot| snapshot.at(revision)).collect(),
            _ => Ok(now),
        }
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
        let fetched = self.fetched.lock().unwrap_or_else(PoisonError::into_inner).take();
        let mirror = remote::Mirror::new(url, self.branch.as_deref(), &self.credentials, deadline, fetched)?;
        self.mirror_folders
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .push(mirror.folder.path().to_owned());
        Ok(mirror)
    }
}
