//! Decides which files a run adds to the repo. It does no I/O, and sees the repo only through `read`.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use keelwatch_results::{Name, Run, stages::StagesData, text, to_reviewable_json};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Error, tree::Change};

/// `CLUSTER/cluster.json`: which cluster a folder belongs to.
#[derive(Serialize, Deserialize)]
pub struct Owner {
    pub uid: String,
}

impl Owner {
    pub fn path(cluster: &Name) -> String {
        format!("{cluster}/cluster.json")
    }
}

/// The part of a result that orders it, which every schema shares.
#[derive(Deserialize)]
struct Position {
    started: Timestamp,
    finished: Option<Timestamp>,
    updated: Option<Timestamp>,
    run: Name,
}

pub fn add_runs(
    runs: &[Run],
    read: impl Fn(&str) -> Result<Option<Vec<u8>>, Error>,
) -> Result<Change, Error> {
    let mut draft = Draft { read, files: BTreeMap::new() };
    let mut added = Vec::new();
    for run in runs {
        draft.claim_folder(run)?;
        // A push can succeed while its answer is lost, so the run may be there already.
        if draft.get(&run.path())?.is_some_and(|stored| !is_an_update_of(&stored, run)) {
            continue;
        }
        let json = encode(run)?;
        if draft.is_new_latest(run)? {
            draft.files.insert(run.latest_path(), json.clone());
        }
        draft.files.insert(run.path(), json);
        added.push(run);
    }
    Ok(Change { files: draft.files, message: commit_message(&added), ..Change::default() })
}

/// Only a watch is stored more than once.
fn is_an_update_of(stored: &[u8], run: &Run) -> bool {
    let is_older =
        |position: Position| position.finished <= Some(run.finished) && stored != run.encode().as_bytes();
    run.updated.is_some() && parse(stored).is_ok_and(is_older)
}

/// Nothing is stored that could not be read back.
fn encode(run: &Run) -> Result<Arc<String>, Error> {
    run.encode_for_storage().map(Arc::new).ok_or(Error::TooLarge)
}

pub fn replace_run(
    run: &Run,
    may_replace: &dyn Fn(&Run, &Run) -> bool,
    read: impl Fn(&str) -> Result<Option<Vec<u8>>, Error>,
) -> Result<Change, Error> {
    let mut draft = Draft { read, files: BTreeMap::new() };
    draft.claim_folder(run)?;
    if draft
        .get(&run.path())?
        .is_some_and(|bytes| !Run::decode(&bytes).is_ok_and(|stored| may_replace(&stored, run)))
    {
        return Err(Error::TakenOver(run.path()));
    }
    let json = encode(run)?;
    if draft.is_new_latest(run)? {
        draft.files.insert(run.latest_path(), json.clone());
    }
    draft.files.insert(run.path(), json);
    let state = run.data_of::<StagesData>().map_or("", |journal| journal.state.as_str());
    Ok(Change {
        files: draft.files,
        message: format!("{} {}: {}, {state}\n", run.cluster, run.job, run.run),
        ..Change::default()
    })
}

/// The repo as it will be once the files planned so far are committed.
struct Draft<R> {
    read: R,
    files: BTreeMap<String, Arc<String>>,
}

impl<R: Fn(&str) -> Result<Option<Vec<u8>>, Error>> Draft<R> {
    fn get(&self, path: &str) -> Result<Option<Vec<u8>>, Error> {
        match self.files.get(path) {
            Some(planned) => Ok(Some(planned.as_bytes().to_vec())),
            None => (self.read)(path),
        }
    }

    fn claim_folder(&mut self, run: &Run) -> Result<(), Error> {
        let Some(ours) = run.cluster_uid.clone() else { return Ok(()) };
        let path = Owner::path(&run.cluster);
        match self.get(&path)?.map(|bytes| parse::<Owner>(&bytes)) {
            None => {
                self.files.insert(path, to_reviewable_json(&Owner { uid: ours }).into());
                Ok(())
            }
            Some(Ok(owner)) if owner.uid == ours => Ok(()),
            Some(Ok(owner)) => {
                Err(Error::OtherCluster { cluster: run.cluster.to_string(), stored: owner.uid, ours })
            }
            Some(Err(cause)) => {
                Err(Error::BadFile { path, problem: format!("is damaged ({cause}): delete it") })
            }
        }
    }

    fn is_new_latest(&self, run: &Run) -> Result<bool, Error> {
        // A damaged copy is replaced: the run that it copied has its own file.
        let latest = self.get(&run.latest_path())?.and_then(|bytes| parse::<Position>(&bytes).ok());
        Ok(!run.scope.is_partial()
            && latest
                .is_none_or(|latest| (latest.updated.unwrap_or(latest.started), &latest.run) <= run.order()))
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, String> {
    serde_json::from_str(&text::decode(bytes)?).map_err(|error| error.to_string())
}

/// The message has only validated names and fixed words, so that text from a cluster cannot mention people or
/// close issues.
fn commit_message(runs: &[&Run]) -> String {
    let summary = |run: &Run| {
        let findings = text::count(run.findings.len(), "finding");
        format!("{} {}: {}, {findings}", run.cluster, run.job, run.status.as_str())
    };
    match runs {
        [run] => format!("{}\n\nRun {}\n", summary(run), run.run),
        _ => {
            let lines: String = runs.iter().map(|run| format!("{} ({})\n", summary(run), run.run)).collect();
            format!("Add {}\n\n{lines}", text::count(runs.len(), "run"))
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const LATEST: &str = "prod/clock/latest.json";

    fn run(minute: u8) -> Run {
        let time = format!("2026-12-25T09:{minute:02}:00Z");
        serde_json::from_value(json!({
            "schema": 1, "tool": "0.1.0", "cluster": "prod", "cluster_uid": "uid-1", "job": "clock",
            "run": format!("run{minute}"), "started": time, "finished": time, "status": "pass", "findings": [],
        }))
        .unwrap()
    }

    fn plan(repo: &BTreeMap<String, String>, runs: &[Run]) -> Result<BTreeMap<String, String>, Error> {
        add_runs(runs, |path| Ok(repo.get(path).map(|file| file.clone().into_bytes()))).map(|change| {
            change.files.into_iter().map(|(path, content)| (path, content.to_string())).collect()
        })
    }

    fn repo_with(runs: &[Run]) -> BTreeMap<String, String> {
        plan(&BTreeMap::new(), runs).unwrap()
    }

    #[test]
    fn the_first_run_claims_its_folder() {
        let paths: Vec<_> = repo_with(&[run(1)]).into_keys().collect();
        assert_eq!(paths, ["prod/clock/2026/12/25/run1.json", LATEST, "prod/cluster.json"]);
    }

    #[test]
    fn latest_is_the_newest_run_in_whatever_order_runs_arrive() {
        assert_eq!(repo_with(&[run(1), run(3), run(2)])[LATEST], run(3).encode());
        assert!(!plan(&repo_with(&[run(3)]), &[run(2)]).unwrap().contains_key(LATEST));
    }

    #[test]
    fn a_partial_run_is_stored_but_is_not_latest() {
        let mut partial = run(2);
        partial.scope.node_selector = Some("pool=a".to_owned());
        let paths: Vec<_> = plan(&repo_with(&[run(1)]), &[partial.clone()]).unwrap().into_keys().collect();
        assert_eq!(paths, [partial.path()]);
    }

    #[test]
    fn a_damaged_latest_is_replaced() {
        let mut repo = repo_with(&[run(1)]);
        repo.insert(LATEST.to_owned(), "<<<<<<< HEAD".to_owned());
        assert_eq!(plan(&repo, &[run(2)]).unwrap()[LATEST], run(2).encode());
    }

    #[test]
    fn saving_a_run_again_changes_nothing() {
        assert!(plan(&repo_with(&[run(1)]), &[run(1)]).unwrap().is_empty());
    }

    #[test]
    fn the_folder_of_another_cluster_is_refused() {
        let other = Run { cluster_uid: Some("uid-2".to_owned()), ..run(2) };
        assert!(matches!(plan(&repo_with(&[run(1)]), &[other]), Err(Error::OtherCluster { .. })));
    }
}
