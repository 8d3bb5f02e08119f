//! `keelwatch stages dismiss`: give up a run that nobody will resume or undo.

use anyhow::{Context, Result, ensure};
use keelwatch_results::Name;
use keelwatch_stages::journal;

use super::record::{self, Recorder};
use crate::{gate::Gate, settings::Settings, shutdown::Shutdown, storage::Storage};

pub async fn run(name: &Name, reason: &str, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let cluster_name = settings.cluster.as_deref().cloned().unwrap_or(record::no_cluster());
    let dismiss = async {
        let (run, earlier) = record::find(storage, &cluster_name, name, Some(name))
            .await?
            .with_context(|| format!("the cluster {cluster_name} has no run {name}: check --cluster"))?;
        ensure!(!earlier.is_over(), "the run {name} is over, so there is nothing to dismiss");
        let recorder = Recorder {
            storage: Some(storage),
            cluster: None,
            cluster_name: cluster_name.clone(),
            cluster_uid: run.cluster_uid.clone(),
            run: name.clone(),
            started: run.started,
            read: Some(run),
        };
        recorder.save(recorder.as_run(&journal::dismissed(earlier, reason))).await
    };
    Shutdown::listen()?.interrupt(dismiss).await?;
    tracing::info!("Dismissed the run {name}");
    Ok(Gate::Open)
}
