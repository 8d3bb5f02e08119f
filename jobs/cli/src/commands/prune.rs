//! `keelwatch results prune`: thins old runs, since every Job fetches all that the branch holds.

use anyhow::{Context, Result};
use jiff::Timestamp;
use keelwatch_results::{text::count, to_reviewable_json};
use keelwatch_store::Pruning;
use serde_json::json;

use crate::{
    gate::Gate,
    output,
    reading::{cannot_read, warn_about},
    settings::{Format, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

pub async fn run(dry_run: bool, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let only = settings.cluster.as_deref().cloned();
    let retention = settings.prune.retention();
    let mut shutdown = Shutdown::listen()?;
    let choosing = async {
        let snapshot = storage.call(|store| store.snapshot()).await?;
        let choose = move || Pruning::of(&snapshot, only.as_ref(), retention, Timestamp::now());
        Ok(tokio::task::spawn_blocking(choose).await??)
    };
    let pruning = shutdown.interrupt(choosing).await.with_context(|| cannot_read(storage))?;
    warn_about(&pruning.skipped);

    let (runs, kept) = (count(pruning.change.removed.len(), "old run"), pruning.kept);
    let outcome = match (settings.output, dry_run) {
        (Some(Format::Json), _) => {
            to_reviewable_json(&json!({"kept": kept, "removed": pruning.change.removed}))
        }
        (_, true) => format!("Would remove {runs} and keep {kept}.\n"),
        (_, false) => format!("Removed {runs} and kept {kept}.\n"),
    };
    if !dry_run && !pruning.change.files.is_empty() {
        let committing = shutdown.interrupt(storage.call(move |store| store.prune(&pruning)));
        committing.await.with_context(|| format!("cannot prune {}", storage.location()))?;
    }
    output::print(&outcome)?;
    Ok(Gate::Open)
}
