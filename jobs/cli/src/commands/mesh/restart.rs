//! `keelwatch mesh restart`.

use std::time::Duration;

use anyhow::{Error, Result, ensure};
use clap::Args;
use jiff::Timestamp;
use keelwatch_input::{ObjectName, Span};
use keelwatch_kube::Cluster;
use keelwatch_results::{mesh::MeshData, text::printable, to_reviewable_json};
use keelwatch_workloads::{Exclusions, WorkloadSnapshot, advance};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use crate::{
    gate::Gate,
    logging, output,
    settings::{Format, Settings},
};

#[derive(Args)]
pub struct RestartArgs {
    /// Whose workloads to restart [default: that of -n; with --stale, all]
    #[arg(value_name = "NAMESPACE")]
    namespaces: Vec<ObjectName>,

    /// Only those whose pods differ from what is meant, or hold an old trust anchor
    #[arg(long)]
    stale: bool,

    /// List them, and restart nothing
    #[arg(long)]
    dry_run: bool,

    /// How long one workload has to restart
    #[arg(long, value_name = "DURATION", default_value = "15m")]
    workload_timeout: Span,
}

#[derive(Serialize)]
struct Row {
    subject: String,
    /// `planned`, `restarted`, `failed` or `blocked`.
    state: &'static str,
    detail: String,
}

pub async fn run(args: &RestartArgs, settings: &Settings) -> Result<Gate> {
    let given =
        args.namespaces.iter().chain(settings.namespace.as_deref().filter(|_| args.namespaces.is_empty()));
    let namespaces: Vec<_> = given.map(ObjectName::to_string).collect();
    ensure!(args.stale || !namespaces.is_empty(), "name a namespace, or give --stale");
    let cluster = settings.connect().await?;
    for name in &namespaces {
        ensure!(
            cluster.get::<serde::de::IgnoredAny>(&format!("/api/v1/namespaces/{name}")).await?.is_some(),
            "there is no namespace {name}"
        );
    }
    let mut rows = choose(&cluster, &namespaces, args.stale.then_some(settings)).await?;
    let cutoff = cluster.date().await?.unwrap_or(Timestamp::now());
    for row in rows.iter_mut().filter(|row| row.state == "planned" && !args.dry_run) {
        logging::progress(&format!("Restarting {}", row.subject));
        if let Err(cause) = restart(&cluster, &row.subject, cutoff, args.workload_timeout.0).await {
            // Whatever broke this one is likely to break the next.
            row.state = "failed";
            row.detail = cause.to_string();
            break;
        }
        row.state = "restarted";
    }
    logging::end_progress();
    output::print(&match settings.output.unwrap_or_default() {
        Format::Json => to_reviewable_json(&rows),
        _ if rows.is_empty() => "There is nothing to restart.\n".to_owned(),
        _ => rows
            .iter()
            .map(|row| printable(&format!("{:<10} {}  {}", row.state, row.subject, row.detail)) + "\n")
            .collect(),
    })?;
    Ok(Gate::closed_if(
        rows.iter().any(|row| row.state == "failed" || row.state == "blocked" && !args.dry_run),
    ))
}

/// With settings for an audit, only those that it finds stale.
async fn choose(cluster: &Cluster, namespaces: &[String], audit: Option<&Settings>) -> Result<Vec<Row>> {
    let mut stale = None;
    if let Some(settings) = audit {
        let outcome =
            keelwatch_mesh::audit_cluster(cluster, &settings.mesh_options()).await.map_err(Error::msg)?;
        let unread = outcome.findings.iter().find(|finding| finding.code == "mesh.unreadable");
        ensure!(
            unread.is_none(),
            "cannot tell what is stale: {}",
            unread.map_or("", |finding| &finding.message)
        );
        let workloads = MeshData::deserialize(&outcome.data)?.workloads.into_iter();
        stale = Some(Vec::from_iter(
            workloads.filter(|workload| workload.stale).map(|workload| workload.subject),
        ));
    }
    let snapshot = WorkloadSnapshot::read(
        cluster,
        Some(namespaces).filter(|only| only.len() == 1).map(|only| only[0].as_str()),
    )
    .await?;
    let due = snapshot.due(&Exclusions::default(), |pod| {
        let (kind, name) = pod.owner.clone().unwrap_or(("pod".to_owned(), pod.name.clone()));
        let is_chosen = stale
            .as_ref()
            .map_or(kind != "job", |stale| stale.contains(&format!("{kind}/{}/{name}", pod.namespace)));
        is_chosen && (namespaces.is_empty() || namespaces.contains(&pod.namespace))
    });
    let planned = due.restarts.iter().map(|restart| Row {
        subject: restart.workload.subject(),
        state: "planned",
        detail: format!("by {}", restart.method.as_str()),
    });
    let blocked =
        due.blockers.iter().filter_map(|blocker| blocker.split_once(' ')).map(|(subject, reason)| Row {
            subject: subject.to_owned(),
            state: "blocked",
            detail: reason.trim_matches(['(', ')']).to_owned(),
        });
    Ok(planned.chain(blocked).collect())
}

async fn restart(cluster: &Cluster, subject: &str, cutoff: Timestamp, limit: Duration) -> Result<()> {
    let give_up = Instant::now() + limit;
    while let Err(awaited) = advance(cluster, subject, &Exclusions::default(), |_, _| Some(cutoff)).await? {
        ensure!(Instant::now() < give_up, "after {} s, {awaited}", limit.as_secs());
        sleep(Duration::from_secs(1)).await;
    }
    Ok(())
}
