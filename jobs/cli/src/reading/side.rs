//! One side of a comparison, named as a file, a run, a Git revision, or the accepted baseline.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use keelwatch_results::{Baseline, History, Name, Run, compare::Side};
use keelwatch_store::{Error, Fleet, RunFile};

use super::warn_about;
use crate::storage::Storage;

pub const ACCEPTED: &str = "baseline";

pub struct Sides {
    pub by_cluster: BTreeMap<Name, Side>,
    /// A baseline file names no cluster.
    for_any: Option<Side>,
    /// It was picked out by hand, so it is meant even if its cluster has another name.
    pub is_picked: bool,
}

impl Sides {
    pub async fn read(source: &str, only: Option<Name>, storage: &Storage) -> Result<Self> {
        if source == "-" || Path::new(source).exists() && !Path::new(source).is_dir() {
            return Self::from_file(source.as_ref());
        }
        match source {
            ACCEPTED => accepted(only, storage).await,
            "HEAD" => latest_at(None, only, storage).await,
            _ => run_or_revision(source, only, storage).await,
        }
    }

    pub fn of_runs(runs: impl IntoIterator<Item = Run>, is_picked: bool) -> Self {
        let latest = |(name, jobs): (Name, BTreeMap<_, keelwatch_results::JobHistory>)| {
            (name, Side::Runs(jobs.into_values().map(|job| job.latest).collect()))
        };
        Self {
            by_cluster: History::from_iter(runs).clusters.into_iter().map(latest).collect(),
            for_any: None,
            is_picked,
        }
    }

    /// `is_alone`: the other side has no cluster but this one.
    pub fn of(&self, cluster: &Name, is_alone: bool) -> Option<&Side> {
        let stands_in = is_alone && self.is_picked && self.by_cluster.len() == 1;
        self.by_cluster.get(cluster).or(self.for_any.as_ref()).or(self
            .by_cluster
            .values()
            .next()
            .filter(|_| stands_in))
    }

    fn from_file(path: &Path) -> Result<Self> {
        let bytes = keelwatch_input::files::read_document(path)?;
        let is_baseline = keelwatch_results::decode_document::<serde_json::Value>(&bytes)
            .is_ok_and(|document| document.is_object() && document.get("job").is_none());
        let sides = match is_baseline {
            true => Baseline::decode(&bytes)
                .map(|baseline| Self { for_any: Some(Side::Accepted(baseline)), ..Self::of_runs([], true) }),
            false => Run::decode_all(&bytes).map(|runs| Self::of_runs(runs, true)),
        };
        sides.with_context(|| format!("cannot read {}", path.display()))
    }
}

pub fn read_runs_file(path: &Path) -> Result<Vec<Run>> {
    let runs = Run::decode_all(&keelwatch_input::files::read_document(path)?)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!runs.is_empty(), "{} holds no results", path.display());
    Ok(runs)
}

async fn accepted(only: Option<Name>, storage: &Storage) -> Result<Sides> {
    let accepted = match storage.read(None, Fleet::baselines).await {
        // Before the first run there is no repo, and nothing has been accepted.
        Err(error) if matches!(error.downcast_ref(), Some(Error::Missing | Error::NoBranch(_))) => {
            BTreeMap::new()
        }
        accepted => accepted?,
    };
    let by_cluster = accepted.into_iter().filter(|(name, _)| only.as_ref().is_none_or(|only| only == name));
    let by_cluster = by_cluster.map(|(name, baseline)| (name, Side::Accepted(baseline))).collect();
    Ok(Sides { by_cluster, ..Sides::of_runs([], false) })
}

async fn run_or_revision(source: &str, only: Option<Name>, storage: &Storage) -> Result<Sides> {
    let name = source.to_owned();
    let is_named = move |file: RunFile| file.name() == name || file.path == name;
    match runs_where(None, only.clone(), is_named, storage).await? {
        Some(named) => Ok(Sides::of_runs(named, source != "latest")),
        None => latest_at(Some(source), only, storage).await,
    }
}

async fn latest_at(revision: Option<&str>, only: Option<Name>, storage: &Storage) -> Result<Sides> {
    let latest = runs_where(revision, only, |file| file.is_latest(), storage).await?;
    Ok(Sides::of_runs(latest.unwrap_or_default(), false))
}

/// Returns `None` if no file is wanted.
async fn runs_where(
    revision: Option<&str>,
    only: Option<Name>,
    is_wanted: impl Fn(RunFile) -> bool + Send + 'static,
    storage: &Storage,
) -> Result<Option<Vec<Run>>> {
    let reading = storage.read(revision, move |fleet| {
        let mut runs = Vec::new();
        let skipped =
            fleet.read_runs_where(only.as_ref(), |_, file| is_wanted(file), |run| runs.push(run))?;
        Ok((runs, skipped))
    });
    let (runs, skipped) = reading.await?;
    warn_about(&skipped);
    Ok((!runs.is_empty() || !skipped.is_empty()).then_some(runs))
}
