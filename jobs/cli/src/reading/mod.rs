//! Reading results back: from the repo, or from files that `-o json` wrote.

pub mod earlier;
mod side;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use keelwatch_report::{Archive, Filter};
use keelwatch_results::{Baseline, ClusterStatus, History, Name, Policy, Run, text::printable};
use keelwatch_store::{Error, Fleet, JobFolder, RunFile, Skipped};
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
        let reading = storage.read(None, move |fleet| {
            let (archive, mut skipped) = archive_of(fleet, only.as_ref(), filter)?;
            let mut accepted = BTreeMap::new();
            for cluster in archive.history.clusters.keys().filter(|_| wants_accepted) {
                match fleet.baseline(cluster) {
                    Ok(baseline) => accepted.extend(baseline.map(|baseline| (cluster.clone(), baseline))),
                    Err(error) => skipped.push(Skipped {
                        path: Baseline::path(cluster),
                        reason: error.to_string(),
                        folder: None,
                    }),
                }
            }
            Ok((archive, accepted, skipped, fleet.branch().map(str::to_owned)))
        });
        let (archive, mut accepted, skipped, branch) = reading.await?;
        logging::end_progress();
        warn_about(&skipped);
        archive.unmatched().iter().for_each(|sentence| tracing::warn!("{sentence}"));
        if !wants_accepted {
            accepted =
                baselines(archive.history.clusters.keys().cloned().collect(), settings, storage).await?;
        }
        let policy = settings.policy(now);
        let mut statuses = statuses(&archive.history, accepted, &policy);
        add_unreadable(&mut statuses, &skipped, &policy);
        Ok(Self { archive, statuses, skipped, branch })
    }
}

/// An old run that `history.json` covers is opened only if the report draws its measurements.
fn archive_of(fleet: &Fleet, only: Option<&Name>, filter: Filter) -> Result<(Archive, Vec<Skipped>), Error> {
    let (histories, mut skipped) = fleet.histories(only)?;
    let mut unneeded = BTreeMap::new();
    let mut archive = Archive::new(filter);
    for (folder, history) in histories {
        let own = history.kept().filter(|kept| !archive.needs_old_run(&folder.job, kept.status));
        unneeded.insert(folder.clone(), BTreeSet::from_iter(own.map(|kept| kept.run.to_string())));
        archive.add_thinned(folder.cluster, folder.job, history);
    }
    let is_needed = |folder: &JobFolder, file: RunFile| {
        !unneeded.get(folder).is_some_and(|runs| runs.contains(file.name()))
    };
    skipped.extend(fleet.read_runs_where(only, is_needed, |run| archive.add(run))?);
    Ok((archive, skipped))
}

/// A cluster none of whose files can be read must not vanish from a fleet that then passes.
fn add_unreadable(statuses: &mut Vec<ClusterStatus>, skipped: &[Skipped], policy: &Policy) {
    for file in if statuses.is_empty() { &[] } else { skipped } {
        let Some(JobFolder { cluster, job }) = &file.folder else { continue };
        let at = statuses.binary_search_by_key(&cluster, |it| &it.cluster).unwrap_or_else(|at| {
            statuses.insert(at, ClusterStatus::of(cluster, &BTreeMap::new(), None, policy));
            at
        });
        if !statuses[at].runs.iter().any(|run| run.job == *job && file.is_older_than(run)) {
            statuses[at].add_unreadable(job, &file.path, &file.reason, policy.now);
        }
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
