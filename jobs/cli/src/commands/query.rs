//! `keelwatch query`: the edges of stored sweeps.

use anyhow::{Result, ensure};
use clap::Args;
use keelwatch_report::query::EdgeQuery;
use keelwatch_results::network;
use keelwatch_store::{JobFolder, RunFile};

use super::window::WindowArgs;
use crate::{
    gate::Gate, output, reading::warn_about, settings::Settings, shutdown::Shutdown, storage::Storage,
};

#[derive(Args)]
pub struct QueryArgs {
    #[command(flatten)]
    window: WindowArgs,

    /// Only edges that failed or were degraded
    #[arg(long)]
    failed_only: bool,

    /// Print at most this many rows, the newest
    #[arg(long, value_name = "ROWS", default_value_t = 200_000)]
    limit: usize,
}

pub async fn run(args: &QueryArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let mut query = EdgeQuery::new(args.window.filter()?, args.failed_only, args.limit);
    let cluster = settings.cluster.as_deref().cloned();
    let reading = storage.read(None, move |fleet| {
        let is_sweep = |folder: &JobFolder, _: RunFile| folder.job.as_str() == network::JOB;
        let skipped = fleet.read_runs_where(cluster.as_ref(), is_sweep, |run| query.add(&run))?;
        Ok((query, skipped))
    });
    let (query, skipped) = Shutdown::listen()?.interrupt(reading).await?;
    warn_about(&skipped);
    ensure!(query.has_seen_a_sweep(), "{} has no network results", storage.location());
    query.unmatched().iter().for_each(|sentence| tracing::warn!("{sentence}"));
    if query.matches() > args.limit {
        tracing::warn!(
            "Only the newest {} of {} rows are shown: narrow the query, or raise --limit",
            args.limit,
            query.matches()
        );
    }
    output::print_edges(&query.into_rows(), settings.output.unwrap_or_default())?;
    Ok(Gate::Open)
}
