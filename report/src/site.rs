//! The static site: a fleet page, and for each cluster a page and its charts. Every page stands alone.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use keelwatch_results::{
    ClusterStatus, Finding, Item, Name, Run, SILENT, Skipped, State, Status, manual, text,
};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{Archive, Error, Section, Table, section::Cell, template};

const SCRIPT: &str = include_str!("../templates/page.js");
const RECENT_RUNS: usize = 60;
/// Readers do not get through more cards than this. The table has every finding.
const CARDS: usize = 20;
const FLEET_FINDINGS: usize = 200;
const RESOLVED_ROWS: usize = 200;
const SKIPPED_ROWS: usize = 200;

/// A result file that was left out of the report.
#[derive(Debug, Serialize)]
pub struct Unreadable {
    pub path: String,
    pub reason: String,
}

#[derive(Serialize)]
struct SitePage<'a> {
    /// The relative paths from this page to the top of the site, and to its cluster's charts.
    root: &'static str,
    charts: String,
    made: Time,
    version: &'static str,
    script: &'static str,
    script_hash: &'a str,
    filter: String,
    unreadable: &'a [Unreadable],
    fleet: Option<FleetView<'a>>,
    cluster: Option<&'a ClusterView<'a>>,
}

#[derive(Serialize)]
struct FleetView<'a> {
    status: Status,
    headline: String,
    jobs: BTreeSet<&'a Name>,
    clusters: &'a [ClusterOverview<'a>],
    findings: Table,
}

#[derive(Serialize)]
struct ClusterOverview<'a> {
    name: &'a Name,
    status: Status,
    rank: u8,
    tally: String,
    jobs: BTreeMap<&'a Name, JobSummary>,
}

#[derive(Serialize)]
struct JobSummary {
    status: Status,
    /// The word on its badge.
    verdict: &'static str,
    is_silent: bool,
    finished: Time,
}

#[derive(Serialize)]
struct Time {
    iso: Timestamp,
    text: String,
    age: String,
}

#[derive(Serialize)]
struct ClusterView<'a> {
    name: &'a Name,
    status: Status,
    tally: String,
    /// How many findings are in each state.
    counts: Vec<(usize, &'static str)>,
    cards: Vec<Card<'a>>,
    tables: Vec<Table>,
    jobs: Vec<JobView<'a>>,
    manual: Vec<ManualSection<'a>>,
}

#[derive(Serialize)]
struct Card<'a> {
    finding: &'a Finding,
    is_fresh: bool,
    story: String,
    place: Option<String>,
    /// The anchor of the code's section on this page. It is `None` for a code that only a newer keelwatch
    /// knows.
    anchor: Option<String>,
    evidence: Option<Table>,
    folded: Table,
}

#[derive(Serialize)]
struct JobView<'a> {
    name: &'a Name,
    run: &'a Name,
    state: JobSummary,
    node_selector: Option<&'a str>,
    total_runs: String,
    recent: Vec<(Status, String)>,
    coverage: Option<String>,
    skipped_remedies: Vec<&'a str>,
    skipped: Table,
    section: Section,
}

#[derive(Serialize)]
struct ManualSection<'a> {
    code: &'a str,
    anchor: String,
    html: String,
}

/// Calls `write` for each file, with its path in the site. The entry page comes last, so it never links to a
/// missing file.
pub fn render_site<E: From<Error>>(
    archive: &Archive,
    statuses: &[ClusterStatus],
    unreadable: &[Unreadable],
    now: Timestamp,
    mut write: impl FnMut(&str, &str) -> Result<(), E>,
) -> Result<(), E> {
    let script_hash = BASE64_STANDARD.encode(Sha256::digest(SCRIPT));
    let blank = || SitePage {
        root: "",
        charts: String::new(),
        made: Time::of(now, now),
        version: env!("CARGO_PKG_VERSION"),
        script: SCRIPT,
        script_hash: &script_hash,
        filter: archive.filter.description(),
        unreadable,
        fleet: None,
        cluster: None,
    };
    let mut only_cluster = None;
    for cluster_status in statuses {
        let view = cluster_view(archive, cluster_status, now)?;
        let folder = format!("clusters/{}/", cluster_status.cluster);
        for chart in view.jobs.iter().flat_map(|job| &job.section.figures).flat_map(|figure| &figure.charts) {
            write(&format!("{folder}{}", chart.file), &chart.standalone)?;
        }
        let page =
            template::fill("page.html", &SitePage { root: "../../", cluster: Some(&view), ..blank() })?;
        write(&format!("{folder}index.html"), &page)?;
        // With one cluster there is nothing to choose from, so the entry page has it all.
        only_cluster = (statuses.len() == 1).then_some((view, folder));
    }
    let mut overviews: Vec<_> = statuses.iter().map(|cluster_status| overview(cluster_status, now)).collect();
    overviews.sort_by_key(|overview| Reverse(overview.status));
    let (cluster, charts) = only_cluster.unzip();
    let fleet = Some(fleet(statuses, &overviews));
    let charts = charts.unwrap_or_default();
    write(
        "index.html",
        &template::fill("page.html", &SitePage { fleet, cluster: cluster.as_ref(), charts, ..blank() })?,
    )
}

fn fleet<'a>(statuses: &[ClusterStatus], clusters: &'a [ClusterOverview<'a>]) -> FleetView<'a> {
    let open = statuses
        .iter()
        .flat_map(|cluster_status| cluster_status.listed().map(move |item| (cluster_status, item)));
    let mut open: Vec<_> = open.filter(|(_, item)| item.finding.counts()).collect();
    open.sort_by_key(|(_, item)| Reverse(item.status()));
    let title = match open.len() {
        ..=FLEET_FINDINGS => "Open findings".to_owned(),
        all => format!("The worst {FLEET_FINDINGS} of {all} open findings"),
    };
    let rows = open.iter().take(FLEET_FINDINGS).map(|(cluster_status, item)| {
        let [severity, subject, code, story, message] = finding_row(cluster_status, item);
        [severity, Cell::text(cluster_status.cluster.as_str()), subject, code, story, message]
    });
    let not_passing = clusters.iter().filter(|cluster| cluster.status > Status::Pass).count();
    FleetView {
        status: clusters.first().map_or(Status::Unknown, |worst| worst.status),
        headline: match not_passing {
            0 => format!("All {} clusters pass", clusters.len()),
            1 => format!("1 of {} clusters needs attention", clusters.len()),
            _ => format!("{not_passing} of {} clusters need attention", clusters.len()),
        },
        jobs: clusters.iter().flat_map(|cluster| cluster.jobs.keys().copied()).collect(),
        clusters,
        findings: Table::new(title, ["Severity", "Cluster", "Subject", "Code", "State", "Message"], rows)
            .unfolded(),
    }
}

fn overview(cluster_status: &ClusterStatus, now: Timestamp) -> ClusterOverview<'_> {
    let jobs =
        cluster_status.runs.iter().map(|run| (&run.job, job_state(cluster_status, run, now))).collect();
    let status = cluster_status.status();
    ClusterOverview {
        name: &cluster_status.cluster,
        status,
        rank: status as u8,
        tally: cluster_status.tally(),
        jobs,
    }
}

fn job_state(cluster_status: &ClusterStatus, run: &Run, now: Timestamp) -> JobSummary {
    JobSummary {
        status: cluster_status.status_of(run),
        verdict: run.verdict(cluster_status.status_of(run)),
        is_silent: run.findings.iter().any(|finding| finding.code == SILENT),
        finished: Time::of(run.finished, now),
    }
}

fn cluster_view<'a>(
    archive: &'a Archive,
    cluster_status: &'a ClusterStatus,
    now: Timestamp,
) -> Result<ClusterView<'a>, Error> {
    let jobs = cluster_status
        .runs
        .iter()
        .map(|run| job_view(archive, cluster_status, run, now))
        .collect::<Result<Vec<_>, _>>()?;
    let (waived, open): (Vec<_>, Vec<_>) =
        cluster_status.listed().partition(|item| item.finding.waiver.is_some());
    let resolved: Vec<_> = cluster_status.items.iter().filter(|item| item.state == State::Resolved).collect();
    let card = |item: &&'a Item| Card {
        finding: &item.finding,
        is_fresh: item.state <= State::Worse,
        story: state_text(cluster_status, item),
        place: item.finding.location.as_ref().map(ToString::to_string),
        anchor: manual::section(&item.finding.code).map(|_| manual::anchor(&item.finding.code)),
        evidence: jobs.iter().find_map(|job| job.section.evidence.get(&item.finding.key())).cloned(),
        folded: Table::new(
            "What else is known about this node",
            ["Severity", "Subject", "Code", "State", "Message"],
            cluster_status.folded_into(item).map(|item| finding_row(cluster_status, item)),
        )
        .unfolded(),
    };
    let cards: Vec<_> = open.iter().take(CARDS).map(card).collect();
    let codes: BTreeSet<_> = cards.iter().map(|card| card.finding.code.as_str()).collect();

    let table = |title: String, items: &[&Item]| {
        let rows = items.iter().map(|item| finding_row(cluster_status, item));
        Table::new(title, ["Severity", "Subject", "Code", "State", "Message"], rows)
    };
    let newest_resolved = &resolved[..resolved.len().min(RESOLVED_ROWS)];
    let mut tables =
        Vec::from_iter((open.len() > CARDS).then(|| table("All open findings".into(), &open).unfolded()));
    tables.extend([
        table("Waived".into(), &waived).unfolded(),
        table("Resolved, the newest first".into(), newest_resolved),
    ]);

    let in_state = |states: &[State]| open.iter().filter(|item| states.contains(&item.state)).count();
    let just_resolved = resolved
        .iter()
        .filter(|item| cluster_status.runs.iter().any(|run| item.missing_since == Some(run.started)));
    let counts = [
        (in_state(&[State::New, State::Worse]), "new or worse"),
        (in_state(&[State::Ongoing]), "ongoing"),
        (in_state(&[State::Unmeasured]), "not measured again"),
        (just_resolved.count(), "just resolved"),
    ];
    Ok(ClusterView {
        name: &cluster_status.cluster,
        status: cluster_status.status(),
        tally: cluster_status.tally(),
        counts: counts.into_iter().filter(|(number, _)| *number > 0).collect(),
        manual: codes.into_iter().filter_map(manual_section).collect(),
        cards,
        tables,
        jobs,
    })
}

fn finding_row(cluster_status: &ClusterStatus, item: &Item) -> [Cell; 5] {
    let Finding { severity, subject, code, message, .. } = &item.finding;
    let severity = Cell { is_badge: true, ..Cell::measure(*severity as i64, severity.as_str().to_owned()) };
    [
        severity,
        Cell::text(subject),
        Cell::text(code),
        Cell::text(state_text(cluster_status, item)),
        Cell::text(message),
    ]
}

fn state_text(cluster_status: &ClusterStatus, item: &Item) -> String {
    let is_accepted = item.state.is_open() && item.finding.counts() && !cluster_status.is_new(item);
    format!("{}{}", item.describe_state(), if is_accepted { ", accepted" } else { "" })
}

fn job_view<'a>(
    archive: &Archive,
    cluster_status: &ClusterStatus,
    run: &'a Run,
    now: Timestamp,
) -> Result<JobView<'a>, Error> {
    let job = archive.history.clusters.get(&run.cluster).and_then(|jobs| jobs.get(&run.job));
    let runs = job.into_iter().flat_map(|job| job.sightings());
    let runs: Vec<_> = runs.filter(|run| archive.filter.overlaps([run.started; 2])).collect();
    let recent = &runs[runs.len().saturating_sub(RECENT_RUNS)..];
    Ok(JobView {
        name: &run.job,
        run: &run.run,
        state: job_state(cluster_status, run, now),
        node_selector: run.scope.node_selector.as_deref(),
        total_runs: text::count(runs.len(), "run"),
        recent: recent.iter().map(|run| (run.status, text::time(run.started))).collect(),
        coverage: run.coverage_summary(),
        skipped_remedies: Skipped::remedies(&run.skipped),
        skipped: skipped_table(&run.skipped),
        section: archive.section(run)?,
    })
}

fn skipped_table(skipped: &[Skipped]) -> Table {
    let title = match skipped.len() {
        ..=SKIPPED_ROWS => "Skipped".to_owned(),
        all => format!("The first {SKIPPED_ROWS} of {all} skipped"),
    };
    let row = |Skipped { what, why, location, .. }: &Skipped| {
        [
            Cell::text(what),
            Cell::text(why),
            Cell::text(location.as_ref().map_or(String::new(), ToString::to_string)),
        ]
    };
    Table::new(title, ["What", "Why", "Where"], skipped.iter().take(SKIPPED_ROWS).map(row))
}

fn manual_section(code: &str) -> Option<ManualSection<'_>> {
    let mut html = String::new();
    pulldown_cmark::html::push_html(&mut html, pulldown_cmark::Parser::new(manual::section(code)?));
    Some(ManualSection { code, anchor: manual::anchor(code), html })
}

impl Time {
    fn of(time: Timestamp, now: Timestamp) -> Self {
        let age = match now.duration_since(time).as_mins() {
            ..1 => "just now".to_owned(),
            minutes @ 1..120 => format!("{minutes} min ago"),
            minutes @ 120..2_880 => format!("{} h ago", minutes / 60),
            minutes => format!("{} days ago", minutes / 1_440),
        };
        Self { iso: time, text: text::time(time), age }
    }
}
