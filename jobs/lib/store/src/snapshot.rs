//! Reading the results of one commit.

use std::collections::BTreeMap;

use git2::{ObjectType, Oid, Repository, TreeWalkMode, TreeWalkResult};
use keelwatch_results::{Baseline, DecodeError, MAX_RESULT_BYTES, Name, Run};
use tempfile::TempDir;

use crate::{Error, tree::Tip};

pub struct Snapshot {
    repo: Repository,
    commit: Option<Oid>,
    branch: Option<String>,
    _mirror: Option<TempDir>,
}

/// A result file that could not be read.
#[derive(Debug)]
pub struct Skipped {
    pub path: String,
    pub reason: String,
}

impl Snapshot {
    pub(crate) fn new(
        repo: Repository,
        commit: Option<Oid>,
        branch: Option<String>,
        mirror: Option<TempDir>,
    ) -> Self {
        Self { repo, commit, branch, _mirror: mirror }
    }

    /// `HEAD` is the branch that holds the results, whichever is checked out.
    pub(crate) fn at(self, revision: &str) -> Result<Self, Error> {
        let spec = match (revision.strip_prefix("HEAD"), self.commit) {
            (Some(rest), Some(head)) if rest.is_empty() || rest.starts_with(['~', '^']) => {
                format!("{head}{rest}")
            }
            _ => revision.to_owned(),
        };
        let found = self
            .repo
            .revparse_single(&spec)
            .and_then(|object| object.peel_to_commit())
            .map(|commit| commit.id());
        Ok(Self { commit: Some(found.map_err(|_| Error::NoRevision(revision.to_owned()))?), ..self })
    }

    /// The branch is known if the user named it, or if the repo is on a server.
    pub fn branch(&self) -> Option<&str> {
        self.branch.as_deref()
    }

    /// Visits the runs one at a time, with their paths, so that a long history does not have to fit in
    /// memory. A run that is also `latest.json` is visited twice.
    pub fn read_runs(
        &self,
        only: Option<&Name>,
        visit: impl FnMut(Run, &str),
    ) -> Result<Vec<Skipped>, Error> {
        self.read_runs_where(only, |_| true, visit)
    }

    pub fn read_runs_where(
        &self,
        only: Option<&Name>,
        is_wanted: impl Fn(&str) -> bool,
        mut visit: impl FnMut(Run, &str),
    ) -> Result<Vec<Skipped>, Error> {
        let mut skipped = Vec::new();
        for (path, blob) in self.files()?.into_iter().filter(|(path, _)| is_wanted(path)) {
            let Some(cluster) = cluster_of_result(&path).filter(|name| only.is_none_or(|only| only == name))
            else {
                continue;
            };
            match self.read_run(blob) {
                // The folder names the cluster, so that `git mv` renames one.
                Ok(run) => visit(Run { cluster, ..run }, &path),
                Err(reason) => skipped.push(Skipped { path, reason: reason.to_string() }),
            }
        }
        Ok(skipped)
    }

    /// Returns `None` if there is no such file.
    pub fn read<T>(
        &self,
        path: &str,
        decode: fn(&[u8]) -> Result<T, DecodeError>,
    ) -> Result<Option<T>, Error> {
        let bad =
            |error| Error::BadFile { path: path.to_owned(), problem: format!("cannot be read: {error}") };
        Tip::at(&self.repo, self.commit)?.read(path)?.map(|bytes| decode(&bytes).map_err(bad)).transpose()
    }

    pub fn baseline(&self, cluster: &Name) -> Result<Option<Baseline>, Error> {
        self.read(&Baseline::path(cluster), Baseline::decode)
    }

    pub fn baselines(&self) -> Result<BTreeMap<Name, Baseline>, Error> {
        let files = self.files()?;
        let clusters =
            files.iter().filter_map(|(path, _)| path.strip_suffix("/baseline.json")?.parse::<Name>().ok());
        clusters.map(|name| Ok((name.clone(), self.baseline(&name)?.unwrap_or_default()))).collect()
    }

    fn files(&self) -> Result<Vec<(String, Oid)>, Error> {
        let Some(commit) = self.commit else { return Ok(Vec::new()) };
        let mut files = Vec::new();
        self.repo.find_commit(commit)?.tree()?.walk(TreeWalkMode::PreOrder, |folder, entry| {
            match (entry.name(), entry.kind()) {
                (Err(_), _) => return TreeWalkResult::Skip,
                (Ok(name), Some(ObjectType::Blob)) => files.push((format!("{folder}{name}"), entry.id())),
                _ => {}
            }
            TreeWalkResult::Ok
        })?;
        Ok(files)
    }

    fn read_run(&self, blob: Oid) -> Result<Run, DecodeError> {
        let damaged = |error: git2::Error| DecodeError::Damaged(error.message().to_owned());
        let (size, _) = self.repo.odb().and_then(|odb| odb.read_header(blob)).map_err(damaged)?;
        if size > MAX_RESULT_BYTES {
            return Err(DecodeError::TooLarge);
        }
        Run::decode(self.repo.find_blob(blob).map_err(damaged)?.content())
    }
}

/// Returns the cluster whose result is at this path. Other files in the repo are ignored.
fn cluster_of_result(path: &str) -> Option<Name> {
    let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    match path.split('/').collect::<Vec<_>>()[..] {
        [cluster, _job, "latest.json"] => cluster.parse().ok(),
        [cluster, _job, year, month, day, file]
            if file.ends_with(".json") && [year, month, day].into_iter().all(is_number) =>
        {
            cluster.parse().ok()
        }
        _ => None,
    }
}
