//! What goes to stdout, which carries nothing else.

use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result, bail};
use keelwatch_report::{Edges, markdown, query::EdgeRow, terminal};
use keelwatch_results::{ClusterStatus, Finding, Run, compare::Change, to_reviewable_json};

use crate::{
    reading::Stored,
    settings::{FailOn, Format, Settings},
};

/// Runs that have just been made, each with its measurements.
pub fn print_runs(runs: &[Run], statuses: &[ClusterStatus], settings: &Settings) -> Result<()> {
    print_as(runs, statuses, settings, || runs.iter().map(terminal::described).collect())
}

/// Each run's status and findings alone, with its time, since it may be an old one.
pub fn print_verdicts(runs: &[Run], statuses: &[ClusterStatus], settings: &Settings) -> Result<()> {
    print_as(runs, statuses, settings, || runs.iter().map(terminal::dated_verdict).collect())
}

pub fn print_statuses(statuses: &[ClusterStatus], settings: &Settings) -> Result<()> {
    let runs = Vec::from_iter(statuses.iter().flat_map(ClusterStatus::all_runs).cloned());
    print_as(&runs, statuses, settings, || statuses.iter().flat_map(terminal::cluster_status).collect())
}

fn print_as(
    runs: &[Run],
    statuses: &[ClusterStatus],
    settings: &Settings,
    paragraphs: impl Fn() -> Vec<String>,
) -> Result<()> {
    let report_url = settings.report.url.as_ref().map(|url| url.as_str());
    let summary = |cluster_status| markdown::Summary::of(cluster_status, report_url).render(usize::MAX);
    // With `never` the exit code says nothing, so the file is all there is to show a failure.
    let fail_on = settings.fail_on.filter(|level| *level != FailOn::Never).unwrap_or(FailOn::Fail);
    let fails = |run: &Run, finding: &Finding| {
        let cluster_status = statuses.iter().find(|cluster_status| cluster_status.cluster == run.cluster);
        fail_on.is_reached_by(
            finding,
            cluster_status.and_then(|cluster_status| cluster_status.baseline.as_ref()),
        )
    };
    print(&match settings.output.unwrap_or_default() {
        Format::Table => paragraphs().join("\n"),
        Format::Json => Run::encode_all(runs),
        Format::Markdown => statuses.iter().map(summary).collect::<Vec<_>>().join("\n"),
        Format::Junit => keelwatch_report::render_junit(runs, fails)?,
        Format::Sarif => keelwatch_report::render_sarif(runs),
        // Two runs of one job would give the same series twice.
        Format::Prometheus => {
            let latest = Vec::from_iter(statuses.iter().flat_map(ClusterStatus::one_run_for_each_job));
            keelwatch_report::render_prometheus(&latest, Edges::Each)
        }
    })
}

/// What the report's pages add up over their time window.
pub fn print_aggregates(stored: &Stored) -> Result<()> {
    for (cluster_status, run) in
        stored.statuses.iter().flat_map(|it| it.runs.iter().map(move |run| (it, run)))
    {
        for aggregate in
            stored.archive.aggregates(cluster_status, run).iter().filter(|table| !table.rows.is_empty())
        {
            print(&format!(
                "\n{} {}: {}\n{}",
                run.cluster,
                run.job,
                aggregate.title,
                terminal::of_section(aggregate)
            ))?;
        }
    }
    Ok(())
}

pub fn print_edges(rows: &[EdgeRow], format: Format) -> Result<()> {
    print(&match format {
        Format::Json => to_reviewable_json(&rows),
        Format::Table => terminal::edges(rows),
        _ => bail!("a query prints only a table or JSON: `keelwatch report` has the other formats"),
    })
}

pub fn print_changes(changes: &[Change], format: Format) -> Result<()> {
    print(&match format {
        Format::Json => to_reviewable_json(&changes),
        Format::Table => terminal::changes(changes),
        Format::Markdown => markdown::render_changes(changes),
        _ => bail!("a diff prints only a table, JSON or Markdown"),
    })
}

/// Prints text for a person. With any format but the table, it goes to the log instead.
pub fn tell(text: &str, format: Format) -> Result<()> {
    if format == Format::Table {
        return print(text);
    }
    text.trim().lines().for_each(|line| tracing::info!("{line}"));
    Ok(())
}

/// A reader that has gone away, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to stdout"),
    }
}
