//! `keelwatch query`: the edges of stored sweeps.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use clap::Args;
use jiff::Timestamp;
use keelwatch_report::Filter;
use keelwatch_results::{
    Name, Run,
    network::{Edge, EdgeStatus, JOB, NetworkData},
};
use serde::Serialize;

use super::window::WindowArgs;
use crate::{
    gate::Gate,
    output,
    reading::{cannot_read, warn_of},
    settings::Settings,
    shutdown::Shutdown,
    storage::Storage,
};

#[derive(Args, Clone)]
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

#[derive(Serialize)]
pub struct Row {
    pub cluster: Name,
    pub run: Name,
    /// When the run started.
    pub time: Timestamp,
    #[serde(flatten)]
    pub edge: Edge,
    /// False if only the edge's cell was stored, so that its latency and counts are approximate.
    pub exact: bool,
}

/// The newest rows, whatever order the runs come in.
#[derive(Default)]
struct Matches {
    rows: BTreeMap<(Timestamp, usize), Row>,
    total: usize,
    runs: HashSet<(Name, Name)>,
}

pub async fn run(args: &QueryArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let args = args.clone();
    let filter = args.window.filter()?;
    let cluster = settings.cluster.as_deref().cloned();
    let reading = storage.call(move |store| {
        let mut matches = Matches::default();
        let skipped =
            store.snapshot()?.read_runs(cluster.as_ref(), |run, _| matches.add(&run, &args, &filter))?;
        Ok((matches, skipped))
    });
    let (matches, skipped) =
        Shutdown::listen()?.interrupt(reading).await.with_context(|| cannot_read(storage))?;
    warn_of(&skipped);
    ensure!(!matches.runs.is_empty(), "{} has no network results", storage.location());
    if matches.total > matches.rows.len() {
        tracing::warn!(
            "Only the newest {} of {} rows are shown: narrow the query, or raise --limit",
            matches.rows.len(),
            matches.total
        );
    }
    output::print_edges(&Vec::from_iter(matches.rows.into_values()), settings.output.unwrap_or_default())?;
    Ok(Gate::Open)
}

impl Matches {
    fn add(&mut self, run: &Run, args: &QueryArgs, filter: &Filter) {
        let is_new = run.job.as_str() == JOB && self.runs.insert((run.cluster.clone(), run.run.clone()));
        let wanted = is_new && filter.overlaps([run.started, run.finished]);
        let Some(data) = wanted.then(|| run.data_of::<NetworkData>(JOB)).flatten() else { return };
        data.for_each_edge(|edge, exact| {
            if filter.takes_edge(&edge.job, &edge.src, &edge.dest)
                && (!args.failed_only
                    || edge.status >= EdgeStatus::Degraded
                        && edge.between.is_none_or(|times| filter.overlaps(times)))
            {
                self.total += 1;
                let row = Row {
                    cluster: run.cluster.clone(),
                    run: run.run.clone(),
                    time: run.started,
                    edge: edge.clone(),
                    exact,
                };
                self.rows.insert((run.started, self.total), row);
                if self.rows.len() > args.limit {
                    self.rows.pop_first();
                }
            }
        });
    }
}
