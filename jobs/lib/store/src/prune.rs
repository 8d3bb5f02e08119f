//! Works out one commit that thins old runs. It reads one job at a time, so its memory does not grow with the fleet.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::Timestamp;
use keelwatch_results::{History, HistoryFile, MAX_RESULT_BYTES, Name, Retention, text::count};

use crate::{Change, Error, JobFolder, Skipped, Snapshot, Store};

#[derive(Default)]
pub struct Pruning {
    pub change: Change,
    /// How many runs stay.
    pub kept: usize,
    /// These are left as they are. For a `history.json`, so are all of its job's runs.
    pub skipped: Vec<Skipped>,
    /// Each `history.json` that `change` replaces, as it was read.
    replaced: BTreeMap<String, HistoryFile>,
}

impl Pruning {
    pub fn of(
        snapshot: &Snapshot,
        only: Option<&Name>,
        retention: Retention,
        now: Timestamp,
    ) -> Result<Self, Error> {
        let mut pruning = Self::default();
        for folder in snapshot.job_folders(only)? {
            match snapshot.history(&folder) {
                Ok(stored) => pruning.add_job(snapshot, &folder, stored, retention, now)?,
                Err(file) => pruning.skipped.push(file),
            }
        }
        pruning.change.message = format!("Prune {}\n", count(pruning.change.removed.len(), "old run"));
        Ok(pruning)
    }

    fn add_job(
        &mut self,
        snapshot: &Snapshot,
        folder: &JobFolder,
        stored: HistoryFile,
        retention: Retention,
        now: Timestamp,
    ) -> Result<(), Error> {
        let files = Vec::from_iter(snapshot.run_files(folder)?.into_iter().filter(|file| !file.is_latest()));
        let mut paths = HashMap::<String, &str>::new();
        let mut history = History::default();
        history.add_thinned(
            folder.cluster.clone(),
            folder.job.clone(),
            without_missing_runs(&stored, &files),
            None,
        );
        for file in &files {
            if !stored.has_kept(file.name()) {
                match snapshot.run(folder, *file) {
                    // A copy in the wrong place is somebody's own, and would be counted again once the original had gone.
                    Ok(run) if run.path() != file.path => continue,
                    Ok(run) => history.add(run),
                    Err(file) => {
                        self.skipped.push(file);
                        continue;
                    }
                }
            }
            paths.entry(file.name().to_owned()).or_insert(file.path);
        }
        if let Some(thinning) =
            history.jobs().next().map(|job| retention.thin(job, now)).filter(|it| it.history != stored)
        {
            let (path, json) = (folder.history_path(), thinning.history.encode());
            if json.len() > MAX_RESULT_BYTES {
                self.skipped.push(Skipped { path, reason: Error::TooLarge.to_string(), folder: None });
            } else {
                let removed = thinning.expendable.iter().filter_map(|run| paths.remove(run.as_str()));
                self.change.removed.extend(removed.map(str::to_owned));
                self.change.files.insert(path.clone(), json.into());
                self.replaced.insert(path, stored);
            }
        }
        self.kept += paths.len();
        Ok(())
    }
}

/// A person, or 0.1.0's `prune`, may have deleted a run that was kept.
fn without_missing_runs(stored: &HistoryFile, files: &[crate::RunFile]) -> HistoryFile {
    let present = HashSet::<_>::from_iter(files.iter().map(|file| file.name()));
    let mut history = stored.clone();
    history.scopes.iter_mut().for_each(|it| it.kept.retain(|kept| present.contains(kept.run.as_str())));
    history
}

impl Store {
    /// Runs that were stored meanwhile stay. It is refused if another pruning came first, whose history this one lacks.
    pub fn prune(&self, pruning: &Pruning) -> Result<(), Error> {
        self.commit(&|tip| {
            for (path, read) in &pruning.replaced {
                let stored = tip.read(path)?;
                let is_ours = stored.as_deref() == Some(pruning.change.files[path].as_bytes());
                let now = stored.map_or(Ok(HistoryFile::default()), |bytes| HistoryFile::decode(&bytes));
                if !is_ours && !now.is_ok_and(|now| now == *read) {
                    let problem = "was changed meanwhile, so nothing was pruned: run it again".to_owned();
                    return Err(Error::BadFile { path: path.clone(), problem });
                }
            }
            Ok(pruning.change.clone())
        })
    }
}
