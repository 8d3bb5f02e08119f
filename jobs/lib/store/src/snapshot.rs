//! Reading the results of one commit.

use std::{collections::BTreeMap, sync::Arc};

use git2::{ObjectType, Oid, Repository, TreeWalkMode, TreeWalkResult};
use keelwatch_results::{DecodeError, HistoryFile, MAX_RESULT_BYTES, Name, Run, decode_document};
use tempfile::TempDir;

use crate::{Error, layout::Owner, tree::Tip};

/// The UID of the cluster that each folder belongs to.
pub type Owners = BTreeMap<Name, String>;

pub struct Snapshot {
    repo: Repository,
    commit: Option<Oid>,
    branch: Option<String>,
    files: std::cell::OnceCell<BTreeMap<String, Oid>>,
    _mirror: Option<Arc<TempDir>>,
}

/// A result file that could not be read.
#[derive(Debug)]
pub struct Skipped {
    pub path: String,
    pub reason: String,
    /// It is `None` for a file that is not in a job's folder.
    pub folder: Option<JobFolder>,
}

/// `CLUSTER/JOB/`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobFolder {
    pub cluster: Name,
    pub job: Name,
}

/// A run's file, or a `latest.json`.
#[derive(Clone, Copy)]
pub struct RunFile<'a> {
    pub path: &'a str,
    blob: Oid,
}

impl Skipped {
    /// Whether it is the file of a run from an earlier day than this one.
    pub fn is_older_than(&self, run: &Run) -> bool {
        let day = |path: &str| {
            path.split('/').skip(2).take(3).map(|part| part.parse::<u32>().ok()).collect::<Option<Vec<_>>>()
        };
        day(&self.path).is_some_and(|own| Some(own) < day(&run.path()))
    }
}

impl JobFolder {
    pub fn history_path(&self) -> String {
        format!("{}/{}/{}", self.cluster, self.job, HistoryFile::NAME)
    }
}

impl RunFile<'_> {
    /// The run's name, or `latest`.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default().trim_end_matches(".json")
    }

    pub fn is_latest(&self) -> bool {
        self.path.matches('/').count() == 2
    }
}

impl Snapshot {
    pub(crate) fn new(
        repo: Repository,
        commit: Option<Oid>,
        branch: Option<String>,
        mirror: Option<Arc<TempDir>>,
    ) -> Self {
        Self { repo, commit, branch, files: Default::default(), _mirror: mirror }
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
        let commit = Some(found.map_err(|_| Error::NoRevision(revision.to_owned()))?);
        Ok(Self { commit, files: Default::default(), ..self })
    }

    /// The branch is known if the user named it, or if the repo is on a server.
    pub fn branch(&self) -> Option<&str> {
        self.branch.as_deref()
    }

    /// The folders that hold a run. Other files in the repo are ignored.
    pub fn job_folders(&self, only: Option<&Name>) -> Result<Vec<JobFolder>, Error> {
        let mut names = Vec::from_iter(self.files()?.keys().filter_map(|path| folder_of_run(path)));
        names.dedup();
        let folder = |[cluster, job]: [&str; 2]| {
            Some(JobFolder { cluster: cluster.parse().ok()?, job: job.parse().ok()? })
        };
        Ok(names
            .into_iter()
            .filter_map(folder)
            .filter(|it| only.is_none_or(|only| *only == it.cluster))
            .collect())
    }

    /// A cluster whose folder was renamed badly must not vanish from a report that then passes.
    pub fn misnamed_folders(&self) -> Result<Vec<Skipped>, Error> {
        let latest =
            self.files()?.keys().filter(|path| path.ends_with("/latest.json") && !path.starts_with('.'));
        let skipped = |path: &String| {
            let reason =
                folder_of_run(path)?.into_iter().find_map(|name| name.parse::<Name>().err())?.to_string();
            Some(Skipped { path: path.clone(), reason, folder: None })
        };
        Ok(latest.filter_map(skipped).collect())
    }

    /// A damaged file names no owner. It is reported when a run is saved there.
    pub fn owners(&self) -> Result<Owners, Error> {
        let names =
            self.files()?.keys().filter_map(|path| path.strip_suffix("/cluster.json")?.parse::<Name>().ok());
        let uid_of = |name: &Name| Some(self.read::<Owner>(&Owner::path(name), decode_document).ok()??.uid);
        Ok(names.filter_map(|name| uid_of(&name).map(|uid| (name, uid))).collect())
    }

    /// The oldest day comes first. A run that is also `latest.json` has two files.
    pub fn run_files(&self, folder: &JobFolder) -> Result<Vec<RunFile<'_>>, Error> {
        let start = format!("{}/{}/", folder.cluster, folder.job);
        let inside = self.files()?.range(start.clone()..).take_while(|(path, _)| path.starts_with(&start));
        let runs = inside.filter(|(path, _)| folder_of_run(path).is_some());
        Ok(runs.map(|(path, blob)| RunFile { path, blob: *blob }).collect())
    }

    /// The folder names the cluster, so that `git mv` renames one.
    pub fn run(&self, folder: &JobFolder, file: RunFile) -> Result<Run, Skipped> {
        match self.decode(file.blob, Run::decode) {
            Ok(run) => Ok(Run { cluster: folder.cluster.clone(), ..run }),
            Err(reason) => Err(Skipped {
                path: file.path.to_owned(),
                reason: reason.to_string(),
                folder: Some(folder.clone()),
            }),
        }
    }

    /// It is empty if the job has never been pruned.
    pub fn history(&self, folder: &JobFolder) -> Result<HistoryFile, Skipped> {
        let path = folder.history_path();
        let Some(blob) = self.files().ok().and_then(|files| files.get(&path)) else {
            return Ok(HistoryFile::default());
        };
        self.decode(*blob, HistoryFile::decode).map_err(|reason| Skipped {
            path,
            reason: reason.to_string(),
            folder: Some(folder.clone()),
        })
    }

    /// Visits the runs one at a time, so that a long history does not have to fit in memory.
    pub fn read_runs_where(
        &self,
        only: Option<&Name>,
        is_wanted: impl Fn(&JobFolder, RunFile) -> bool,
        mut visit: impl FnMut(Run),
    ) -> Result<Vec<Skipped>, Error> {
        let mut skipped = Vec::new();
        for folder in self.job_folders(only)? {
            for file in self.run_files(&folder)?.into_iter().filter(|file| is_wanted(&folder, *file)) {
                skipped.extend(self.run(&folder, file).map(&mut visit).err());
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

    pub(crate) fn files(&self) -> Result<&BTreeMap<String, Oid>, Error> {
        if let Some(files) = self.files.get() {
            return Ok(files);
        }
        let mut files = BTreeMap::new();
        if let Some(commit) = self.commit {
            self.repo.find_commit(commit)?.tree()?.walk(TreeWalkMode::PreOrder, |folder, entry| {
                match (entry.name(), entry.kind()) {
                    (Err(_), _) => return TreeWalkResult::Skip,
                    (Ok(name), Some(ObjectType::Blob)) => {
                        _ = files.insert(format!("{folder}{name}"), entry.id())
                    }
                    _ => {}
                }
                TreeWalkResult::Ok
            })?;
        }
        Ok(self.files.get_or_init(|| files))
    }

    fn decode<T>(&self, blob: Oid, decode: fn(&[u8]) -> Result<T, DecodeError>) -> Result<T, DecodeError> {
        let damaged = |error: git2::Error| DecodeError::Damaged(error.message().to_owned());
        let (size, _) = self.repo.odb().and_then(|odb| odb.read_header(blob)).map_err(damaged)?;
        if size > MAX_RESULT_BYTES {
            return Err(DecodeError::TooLarge);
        }
        decode(self.repo.find_blob(blob).map_err(damaged)?.content())
    }
}

/// Returns the cluster and the job, if a run's file is at this path.
fn folder_of_run(path: &str) -> Option<[&str; 2]> {
    let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    match path.split('/').collect::<Vec<_>>()[..] {
        [cluster, job, "latest.json"] => Some([cluster, job]),
        [cluster, job, year, month, day, file]
            if file.ends_with(".json") && [year, month, day].into_iter().all(is_number) =>
        {
            Some([cluster, job])
        }
        _ => None,
    }
}
