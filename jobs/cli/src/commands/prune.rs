//! `keelwatch results prune`: thins old runs, since every Job fetches all that the branch holds.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result};
use jiff::Timestamp;
use keelwatch_results::{History, Name, retention::Retention, text::count, to_reviewable_json};
use keelwatch_store::{Change, Error, Skipped, Snapshot};
use serde::Serialize;

use crate::{
    gate::Gate,
    output,
    reading::{cannot_read, warn_about},
    settings::{Format, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

#[derive(Serialize)]
struct Pruned {
    kept: usize,
    removed: BTreeSet<String>,
}

pub async fn run(dry_run: bool, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let only = settings.cluster.as_deref().cloned();
    let retention = settings.prune.retention();
    let mut shutdown = Shutdown::listen()?;
    let reading = storage.call(move |store| choose(&store.snapshot()?, only.as_ref(), retention));
    let (pruned, skipped) = shutdown.interrupt(reading).await.with_context(|| cannot_read(storage))?;
    warn_about(&skipped);

    let runs = count(pruned.removed.len(), "old run");
    if !dry_run && !pruned.removed.is_empty() {
        let change = Change {
            removed: pruned.removed.clone(),
            message: format!("Prune {runs}\n"),
            ..Change::default()
        };
        let committing = shutdown.interrupt(storage.call(move |store| store.apply(&change)));
        committing.await.with_context(|| format!("cannot prune {}", storage.location()))?;
    }
    output::print(&match (settings.output, dry_run) {
        (Some(Format::Json), _) => to_reviewable_json(&pruned),
        (_, true) => format!("Would remove {runs} and keep {}.\n", pruned.kept),
        (_, false) => format!("Removed {runs} and kept {}.\n", pruned.kept),
    })?;
    Ok(Gate::Open)
}

/// A file that cannot be read is never removed.
fn choose(
    snapshot: &Snapshot,
    only: Option<&Name>,
    retention: Retention,
) -> Result<(Pruned, Vec<Skipped>), Error> {
    let mut history = History::default();
    let mut paths = HashMap::new();
    let skipped = snapshot.read_runs_where(
        only,
        |path| !path.ends_with("/latest.json"),
        |run, path| {
            paths.insert(
                (run.cluster.clone(), run.job.clone(), run.started, run.run.clone()),
                path.to_owned(),
            );
            history.add(run);
        },
    )?;
    let mut removed = BTreeSet::new();
    for job in history.jobs() {
        for run in retention.expendable(job, Timestamp::now()) {
            removed.extend(paths.remove(&(
                job.latest.cluster.clone(),
                job.latest.job.clone(),
                run.started,
                run.run.clone(),
            )));
        }
    }
    Ok((Pruned { kept: paths.len(), removed }, skipped))
}
