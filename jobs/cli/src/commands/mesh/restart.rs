//! `keelwatch mesh restart`.

use anyhow::{Result, ensure};
use clap::Args;
use keelwatch_input::{ObjectName, Span};
use keelwatch_mesh::restart::{self, RestartState};
use keelwatch_results::{text::printable, to_reviewable_json};

use crate::{
    gate::Gate,
    logging, output,
    settings::{Format, Settings},
};

#[derive(Args)]
pub struct RestartArgs {
    /// The namespaces whose workloads to restart [default: that of -n; with --stale, all]
    #[arg(value_name = "NAMESPACE")]
    namespaces: Vec<ObjectName>,

    /// Only workloads whose pods have outdated mesh settings or an old trust anchor
    #[arg(long)]
    stale: bool,

    /// List them, and restart nothing
    #[arg(long)]
    dry_run: bool,

    /// How long one workload's restart may make no progress
    #[arg(long, value_name = "DURATION", default_value = "15m")]
    workload_timeout: Span,
}

pub async fn run(args: &RestartArgs, settings: &Settings) -> Result<Gate> {
    let given =
        args.namespaces.iter().chain(settings.namespace.as_deref().filter(|_| args.namespaces.is_empty()));
    let namespaces: Vec<_> = given.map(ObjectName::to_string).collect();
    ensure!(args.stale || !namespaces.is_empty(), "name a namespace, or give --stale");
    let cluster = settings.connect().await?;
    let only_stale = args.stale.then(|| settings.mesh.options(&settings.shared()));
    let mut rows = restart::plan(&cluster, &namespaces, only_stale.as_ref()).await?;
    if !args.dry_run {
        restart::execute(&cluster, &mut rows, args.workload_timeout.0, &logging::progress).await?;
    }
    logging::end_progress();
    output::print(&match settings.output.unwrap_or_default() {
        Format::Json => to_reviewable_json(&rows),
        _ if rows.is_empty() => "There is nothing to restart.\n".to_owned(),
        _ => rows
            .iter()
            .map(|row| {
                printable(&format!("{:<10} {}  {}", row.state.as_str(), row.subject, row.detail)) + "\n"
            })
            .collect(),
    })?;
    Ok(Gate::closed_if(
        rows.iter().any(|row| {
            row.state == RestartState::Failed || row.state == RestartState::Blocked && !args.dry_run
        }),
    ))
}
