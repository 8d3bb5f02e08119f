//! Reading results back: from the repo, or from files that `-o json` wrote.

pub mod earlier;
mod side;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use keelwatch_report::{Archive, Filter};
use keelwatch_results::{Baseline, ClusterStatus, History, Name, Policy, Run, text::printable};
use keelwatch_store::Skipped;
pub use side::{Sides, read_runs_file};

use crate::{logging, settings::Settings, storage::Storage};

/// The repo as it is now.
pub struct Stored {
    pub archive: Archive,
    pub statuses: Vec<ClusterStatus>,
    pub skipped: Vec<Skipped>,
    /// Known if it was named, or the repo is on a server.
    pub branch: Option<String>,
}

impl Stored {
    /// With `filter.until`, as things stood then.
    pub async fn read(filter: Filter, settings: &Settings, storage: &Storage) -> Result<Self> {
        let stored = Self::read_even_if_empty(filter, settings, storage).await?;
        if stored.statuses.is_empty() {
            let whose =
                settings.cluster.as_deref().map_or(String::new(), |name| format!(" for the cluster {name}"));
            bail!("{} has no readable results{whose}", storage.location());
        }
        Ok(stored)
    }

    pub async fn read_even_if_empty(filter: Filter, settings: &Settings, storage: &Storage) -> Result<Self> {
        logging::progress(&format!("Reading {}", storage.location()));
        let now = filter.until.map_or(Timestamp::now(), |until| until.min(Timestamp::now()));
        let only = settings.cluster.as_deref().cloned();
        let wants_accepted = settings.baseline.is_none();
        let reading = storage.call(move |store| {
            let snapshot = store.snapshot()?;
            let mut archive = Archive::new(filter);
            let mut skipped = snapshot.read_runs(only.as_ref(), |run, _| archive.add(run))?;
            let mut accepted = BTreeMap::new();
            for cluster in archive.history.clusters.keys().filter(|_| wants_accepted) {
                match snapshot.baseline(cluster) {
                    Ok(baseline) => accepted.extend(baseline.map(|baseline| (cluster.clone(), baseline))),
                    Err(error) => {
                        skipped.push(Skipped { path: Baseline::path(cluster), reason: error.to_string() })
                    }
                }
            }
            Ok((archive, accepted, skipped, snapshot.branch().map(str::to_owned)))
        });
        let (archive, mut accepted, skipped, branch) = reading.await.with_context(|| cannot_read(storage))?;
        logging::end_progress();
        warn_about(&skipped);
        if !wants_accepted {
            accepted =
                baselines(archive.history.clusters.keys().cloned().collect(), settings, storage).await?;
        }
        let statuses = statuses(&archive.history, accepted, &settings.policy(now));
        Ok(Self { archive, statuses, skipped, branch })
    }
}

/// These runs were just made or read from files, so their age is not a finding.
pub fn statuses_of(
    runs: &[Run],
    baselines: BTreeMap<Name, Baseline>,
    settings: &Settings,
) -> Vec<ClusterStatus> {
    let policy = Policy { max_age: Some(Duration::MAX), ..settings.policy(Timestamp::now()) };
    statuses(&runs.iter().cloned().collect(), baselines, &policy)
}

fn statuses(
    history: &History,
    mut baselines: BTreeMap<Name, Baseline>,
    policy: &Policy,
) -> Vec<ClusterStatus> {
    history
        .clusters
        .iter()
        .map(|(name, jobs)| ClusterStatus::of(name, jobs, baselines.remove(name), policy))
        .collect()
}

/// From `--baseline`, or else those that the repo has accepted.
pub async fn baselines(
    clusters: Vec<Name>,
    settings: &Settings,
    storage: &Storage,
) -> Result<BTreeMap<Name, Baseline>> {
    let source = settings.baseline.as_deref().unwrap_or(side::ACCEPTED);
    let sides = Sides::read(source, None, storage).await.context("cannot read the baseline")?;
    let is_alone = clusters.len() == 1;
    let baseline_of = |cluster: Name| Some((cluster.clone(), sides.of(&cluster, is_alone)?.baseline()));
    Ok(clusters.into_iter().filter_map(baseline_of).collect())
}

pub fn cannot_read(storage: &Storage) -> String {
    format!("cannot read results from {}", storage.location())
}

pub fn warn_about(skipped: &[Skipped]) {
    for file in skipped {
        tracing::warn!("skipped {}: {}", printable(&file.path), printable(&file.reason));
    }
}
