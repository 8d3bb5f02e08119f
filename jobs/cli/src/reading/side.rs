//! One side of a comparison, named as a file, a run, a Git revision, or the accepted baseline.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use keelwatch_results::{Baseline, History, Name, Run, compare::Side};
use keelwatch_store::{Error, Skipped, Snapshot, Store};

use super::{cannot_read, warn_about};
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
        let source = source.to_owned();
        let (sides, skipped) = storage
            .call(move |store| from_repo(store, &source, only.as_ref()))
            .await
            .with_context(|| cannot_read(storage))?;
        warn_about(&skipped);
        Ok(sides)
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

fn from_repo(store: &Store, source: &str, only: Option<&Name>) -> Result<(Sides, Vec<Skipped>), Error> {
    if source == ACCEPTED {
        let accepted = match store.snapshot() {
            // Before the first run there is no repo, and nothing has been accepted.
            Err(Error::Missing | Error::NoBranch(_)) => BTreeMap::new(),
            snapshot => snapshot?.baselines()?,
        };
        let by_cluster = accepted.into_iter().filter(|(name, _)| only.is_none_or(|only| only == name));
        let by_cluster = by_cluster.map(|(name, baseline)| (name, Side::Accepted(baseline))).collect();
        return Ok((Sides { by_cluster, ..Sides::of_runs([], false) }, Vec::new()));
    }
    let tip = store.snapshot()?;
    let file = format!("/{source}.json");
    let (named, skipped) = runs_where(&tip, only, |path| path.ends_with(&file) || path == source)?;
    if !named.is_empty() || !skipped.is_empty() {
        return Ok((Sides::of_runs(named, source != "latest"), skipped));
    }
    let snapshot = if source == "HEAD" { tip } else { store.snapshot_at(source)? };
    let (latest, skipped) = runs_where(&snapshot, only, |path| path.ends_with("/latest.json"))?;
    Ok((Sides::of_runs(latest, false), skipped))
}

fn runs_where(
    snapshot: &Snapshot,
    only: Option<&Name>,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<(Vec<Run>, Vec<Skipped>), Error> {
    let mut runs = Vec::new();
    let skipped = snapshot.read_runs_where(only, is_wanted, |run, _| runs.push(run))?;
    Ok((runs, skipped))
}
