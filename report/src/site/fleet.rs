//! The page of all clusters.

use std::cmp::Reverse;

use jiff::Timestamp;
use keelwatch_results::{ClusterStatus, Name, Status, certs, clock, mesh, network, text};
use serde::Serialize;

use super::{JobState, findings, strip::Mark};
use crate::{
    Table,
    groups::{self, Group},
    section::Cell,
};

/// Every other job shares one column, so that the table fits however many there are.
const OWN_COLUMNS: [&str; 4] = [clock::JOB, network::JOB, certs::JOB, mesh::JOB];
const FINDING_ROWS: usize = 200;

#[derive(Serialize)]
pub struct FleetView<'a> {
    status: Status,
    headline: String,
    silent: Vec<&'a Name>,
    columns: Vec<&'static str>,
    has_other_jobs: bool,
    clusters: Vec<ClusterRow<'a>>,
    findings: Table,
}

#[derive(Serialize)]
struct ClusterRow<'a> {
    name: &'a Name,
    status: Status,
    /// It is higher the worse the cluster is: by status, then by its number of failures, of warnings and of unknowns.
    rank: u64,
    tally: String,
    days: Vec<Mark>,
    /// It is higher the more bad days the cluster has had.
    days_rank: u64,
    /// One for each of `columns`.
    jobs: Vec<Option<JobState>>,
    other_jobs: Vec<JobState>,
}

impl<'a> FleetView<'a> {
    /// `days` has a strip for each cluster.
    pub fn of(statuses: &'a [ClusterStatus], days: Vec<Vec<Mark>>, now: Timestamp) -> Self {
        let has_run =
            |job: &&str| statuses.iter().flat_map(|it| &it.runs).any(|run| run.job.as_str() == *job);
        let columns = Vec::from_iter(OWN_COLUMNS.into_iter().filter(has_run));
        let mut clusters = Vec::from_iter(
            statuses.iter().zip(days).map(|(it, days)| ClusterRow::of(it, days, &columns, now)),
        );
        clusters.sort_by_key(|row| Reverse(row.rank));
        let is_silent =
            |row: &&ClusterRow| row.jobs.iter().flatten().chain(&row.other_jobs).any(|job| job.is_silent);
        Self {
            status: clusters.first().map_or(Status::Unknown, |worst| worst.status),
            headline: headline(&clusters),
            silent: clusters.iter().filter(is_silent).map(|row| row.name).collect(),
            has_other_jobs: clusters.iter().any(|row| !row.other_jobs.is_empty()),
            findings: open_findings(statuses),
            columns,
            clusters,
        }
    }
}

impl<'a> ClusterRow<'a> {
    fn of(cluster_status: &'a ClusterStatus, days: Vec<Mark>, columns: &[&str], now: Timestamp) -> Self {
        let state = |run| JobState::of(cluster_status, run, now);
        let own = |job: &&str| cluster_status.runs.iter().find(|run| run.job.as_str() == *job).map(state);
        let others = cluster_status
            .runs
            .iter()
            .filter(|run| !columns.contains(&run.job.as_str()))
            .chain(&cluster_status.other_runs);
        let status = cluster_status.status();
        Self {
            name: &cluster_status.cluster,
            status,
            rank: status as u64 * 1_000_000_000_000
                + weight(cluster_status.listed().map(|item| item.status())),
            tally: cluster_status.tally(),
            days_rank: weight(days.iter().filter_map(|day| day.status)),
            days,
            jobs: columns.iter().map(own).collect(),
            other_jobs: others.map(state).collect(),
        }
    }
}

/// One failure outweighs any number of warnings. The sum is small enough for JavaScript to compare exactly.
fn weight(statuses: impl Iterator<Item = Status> + Clone) -> u64 {
    let count = |wanted| statuses.clone().filter(|status| *status == wanted).count().min(9_999) as u64;
    (count(Status::Fail) * 10_000 + count(Status::Warn)) * 10_000 + count(Status::Unknown)
}

fn headline(clusters: &[ClusterRow]) -> String {
    let count = |status| clusters.iter().filter(|row| row.status == status).count();
    let parts = [(Status::Fail, "failing"), (Status::Warn, "with warnings"), (Status::Unknown, "unknown")];
    let parts = parts.into_iter().filter(|(status, _)| count(*status) > 0);
    let parts = Vec::from_iter(parts.map(|(status, words)| format!("{} {words}", count(status)))).join(", ");
    let all = text::count(clusters.len(), "cluster");
    match clusters.len() - count(Status::Pass) {
        0 => format!("All {all} pass"),
        1 => format!("1 of {all} needs attention: {parts}"),
        bad => format!("{bad} of {all} need attention: {parts}"),
    }
}

fn open_findings(statuses: &[ClusterStatus]) -> Table {
    let mut open = Vec::new();
    for cluster_status in statuses {
        let counted = cluster_status.listed().filter(|item| item.finding.counts());
        open.extend(groups::alike(cluster_status, counted).into_iter().map(|group| (cluster_status, group)));
    }
    open.sort_by_key(|(_, group)| Reverse((group.items[0].status(), group.is_new, group.items.len())));
    let title = match open.len() {
        ..=FINDING_ROWS => "Open problems".to_owned(),
        all => format!("The worst {FINDING_ROWS} of {all} open problems"),
    };
    let row = |(cluster_status, group): &(&ClusterStatus, Group)| {
        let page = format!("clusters/{}/index.html", cluster_status.cluster);
        let since = group.items.iter().map(|item| item.since.as_second()).min();
        [
            Cell::severity(group.first().severity),
            Cell { link: Some(page.clone()), ..Cell::text(cluster_status.cluster.as_str()) },
            Cell { link: Some(format!("{page}#{}", findings::anchor(group))), ..Cell::text(group.title()) },
            Cell { order: Some(group.items.len() as i64), ..Cell::text(group.subjects()) },
            Cell { order: since, ..Cell::text(findings::story(cluster_status, group)) },
        ]
    };
    let columns = ["Severity", "Cluster", "Problem", "Where", "State"];
    Table::new(title, columns, open.iter().take(FINDING_ROWS).map(row)).unfolded()
}
