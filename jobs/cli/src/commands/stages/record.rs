//! The journal in the results repo.

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use keelwatch_kube::Cluster;
use keelwatch_results::{
    Name, Run,
    stages::{JOB, StagesData},
};
use keelwatch_stages::{RecordError, RunContext, journal};
use keelwatch_store::{Error, JobFolder, RunFile};

use crate::{logging, reading::cannot_read, storage::Storage};

/// Whose journal it is, and where it goes.
pub struct Recorder<'a> {
    /// `None` with --no-store.
    pub storage: Option<&'a Storage>,
    pub cluster: Option<&'a Cluster>,
    pub cluster_name: Name,
    pub cluster_uid: Option<String>,
    pub run: Name,
    pub started: Timestamp,
    /// The journal as it was read. Any other that is not our own is another runner's.
    pub read: Option<Run>,
}

/// The folder of a plan that needs no cluster.
pub fn no_cluster() -> Name {
    Name::resembling("local")
}

/// The run of this name; or with no name, the plan's newest.
pub async fn find(
    storage: &Storage,
    cluster: &Name,
    plan: &Name,
    run: Option<&Name>,
) -> Result<Option<(Run, StagesData)>> {
    let folder = format!("{cluster}/{JOB}/");
    let file = run.map(|run| format!("/{run}.json"));
    let plan_name = plan.clone();
    let prefix = format!("/{plan}-");
    let reading = storage.call(move |store| {
        let snapshot = match store.snapshot() {
            Err(Error::Missing | Error::NoBranch(_)) => return Ok((None, Vec::new())),
            snapshot => snapshot?,
        };
        let is_wanted = |_: &JobFolder, RunFile { path, .. }: RunFile| {
            let is_dated = path.starts_with(&folder) && path.matches('/').count() == 5;
            is_dated && file.as_ref().map_or(path.contains(&prefix), |file| path.ends_with(file))
        };
        let mut newest: Option<Run> = None;
        let skipped = snapshot.read_runs_where(None, is_wanted, |run| {
            let is_this_plan = run.data_of::<StagesData>().is_some_and(|journal| journal.plan == plan_name);
            let is_numbered = is_this_plan && number_of(&run.run, &plan_name).is_some();
            if (file.is_some() || is_numbered)
                && newest
                    .as_ref()
                    .is_none_or(|kept| number_of(&kept.run, &plan_name) < number_of(&run.run, &plan_name))
            {
                newest = Some(run);
            }
        })?;
        Ok((newest, skipped))
    });
    let (newest, skipped) = reading.await.with_context(|| cannot_read(storage))?;
    // To start afresh would repeat every step.
    if let Some(file) = skipped.first() {
        bail!(
            "cannot continue from the journal {}: {}; restore it from Git's history, or use a new --run-id",
            file.path,
            file.reason
        );
    }
    Ok(newest.and_then(|run| run.data_of().map(|data| (run, data))))
}

/// Runs with no `--run-id` are numbered, so that two runners that start at once meet at the same lock.
pub fn default_name(plan: &Name, newest: Option<&(Run, StagesData)>, is_undo: bool) -> Name {
    let number = match newest {
        Some((run, data)) if is_undo || !data.is_over() => {
            return run.run.clone();
        }
        Some((run, _)) => number_of(&run.run, plan).unwrap_or(0).saturating_add(1),
        None => 1,
    };
    Name::resembling(&format!("{plan}-{number}"))
}

fn number_of(run: &Name, plan: &Name) -> Option<u64> {
    run.as_str().strip_prefix(plan.as_str())?.strip_prefix('-')?.parse().ok()
}

impl Recorder<'_> {
    pub fn as_run(&self, journal: &StagesData) -> Run {
        let outcome = journal::outcome(journal, &self.run, [self.started, Timestamp::now()]);
        Run {
            run: self.run.clone(),
            ..Run::new(self.cluster_name.clone(), self.cluster_uid.clone(), outcome, 0)
        }
    }

    pub async fn save(&self, run: Run) -> Result<()> {
        let Some(storage) = self.storage else { return Ok(()) };
        let read = self.read.clone();
        let is_ours = move |stored: &Run, new: &Run| {
            let runner_of = |run: &Run| run.data_of::<StagesData>().map(|journal| journal.runner);
            runner_of(stored) == runner_of(new) || read.as_ref().is_some_and(|read| read.data == stored.data)
        };
        let saving = storage.call(move |store| store.save_journal(&run, &is_ours));
        saving.await.with_context(|| format!("the journal was not stored in {}", storage.location()))
    }
}

impl RunContext for Recorder<'_> {
    async fn nodes(&self, selector: &str) -> Result<Vec<String>, String> {
        let cluster = self.cluster.ok_or("there is no cluster")?;
        let nodes =
            cluster.nodes(Some(selector)).await.map_err(|error| format!("cannot list nodes: {error}"))?;
        // A typo in a selector must not look like finished work.
        match nodes.is_empty() {
            true => Err(format!("no node matches the selector {selector:?}")),
            false => Ok(nodes.iter().map(|node| node.name().to_owned()).collect()),
        }
    }

    async fn record(&self, journal: StagesData) -> Result<(), RecordError> {
        self.save(self.as_run(&journal)).await.map_err(|error| match error.downcast_ref() {
            Some(Error::TakenOver(_)) => RecordError::TakenOver("another runner".to_owned()),
            _ => RecordError::Unavailable(format!("{error:#}")),
        })
    }

    fn show(&self, progress: &dyn Fn() -> String) {
        logging::live(progress);
    }
}
