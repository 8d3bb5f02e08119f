//! `keelwatch results add`: the findings of a user's own check, as a result.

use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use keelwatch_input::files::read_document;
use keelwatch_results::{MAX_RESULT_BYTES, Name, Run, text};

use super::batch::Batch;
use crate::{
    alerts::Alerts,
    cluster_name,
    gate::Gate,
    output,
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

pub async fn run(file: &Path, job: &Name, settings: &Settings, storage: &Storage) -> Result<Gate> {
    keelwatch_own_checks::check_job_name(job)?;
    let bytes = read_document(file)?;
    let mut shutdown = Shutdown::listen()?;
    let mut batch = Batch::new(settings, storage);
    batch.alerts = Some(Alerts::new(settings)?);
    let (name, cluster_uid) = shutdown.interrupt(cluster_of(settings, storage)).await?;
    let read = || {
        anyhow::ensure!(bytes.len() <= MAX_RESULT_BYTES, "it is larger than {} MiB", MAX_RESULT_BYTES >> 20);
        let text = text::decode(&bytes).map_err(anyhow::Error::msg)?;
        keelwatch_own_checks::read(&text, job, name, Timestamp::now(), fastrand::u16(..))
    };
    let run = read().with_context(|| format!("cannot read {}", file.display()))?;
    batch.runs.push(Run { cluster_uid, ..run });
    let statuses = batch.print_and_store(output::print_runs, &mut shutdown).await?;
    Ok(Gate::after(&statuses, settings.fail_on.unwrap_or(FailOn::Never)))
}

/// With `--cluster`, no cluster is contacted: the check may have run anywhere.
async fn cluster_of(settings: &Settings, storage: &Storage) -> Result<(Name, Option<String>)> {
    if let Some(name) = settings.cluster.as_deref() {
        return Ok((name.clone(), None));
    }
    let cluster = settings.connect().await.context("name the cluster with --cluster")?;
    Ok((cluster_name::find(&cluster, settings, storage).await?, cluster.uid().await.ok().flatten()))
}
