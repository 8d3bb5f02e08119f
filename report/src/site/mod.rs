//! The static site: a fleet page, and for each cluster a page and its charts. Every page stands alone.

mod cluster;
mod explanations;
mod findings;
mod fleet;
mod strip;

use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use keelwatch_results::{ClusterStatus, Run, SILENT, Status, text};
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::{cluster::ClusterView, fleet::FleetView};
use crate::{Archive, Error, section::slug, template};

const SCRIPT: &str = concat!(
    include_str!("../../templates/address.js"),
    include_str!("../../templates/tables.js"),
    include_str!("../../templates/maps.js"),
    include_str!("../../templates/page.js")
);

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
    unmatched: Vec<String>,
    unreadable: &'a [Unreadable],
    fleet: Option<FleetView<'a>>,
    cluster: Option<&'a ClusterView<'a>>,
}

#[derive(Clone, Serialize)]
struct JobState {
    /// The job's name, with its node selector; or a stage plan's.
    label: String,
    anchor: String,
    status: Status,
    rank: u8,
    /// The word on its badge.
    verdict: &'static str,
    is_silent: bool,
    finished: Time,
}

#[derive(Clone, Serialize)]
struct Time {
    iso: Timestamp,
    text: String,
    age: String,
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
        unmatched: archive.unmatched(),
        unreadable,
        fleet: None,
        cluster: None,
    };
    let mut only_cluster = None;
    let mut days = Vec::new();
    for cluster_status in statuses {
        let view = ClusterView::of(archive, cluster_status, now)?;
        let folder = format!("clusters/{}/", cluster_status.cluster);
        for chart in view.charts() {
            write(&format!("{folder}{}", chart.file), &chart.standalone)?;
        }
        let page =
            template::fill("page.html", &SitePage { root: "../../", cluster: Some(&view), ..blank() })?;
        write(&format!("{folder}index.html"), &page)?;
        days.push(view.days.clone());
        // With one cluster there is nothing to choose from, so the entry page has it all.
        only_cluster = (statuses.len() == 1).then_some((view, folder));
    }
    let (cluster, charts) = only_cluster.unzip();
    let fleet = Some(FleetView::of(statuses, days, now));
    let charts = charts.unwrap_or_default();
    write(
        "index.html",
        &template::fill("page.html", &SitePage { fleet, cluster: cluster.as_ref(), charts, ..blank() })?,
    )
}

impl JobState {
    fn of(cluster_status: &ClusterStatus, run: &Run, now: Timestamp) -> Self {
        let status = cluster_status.status_of(run);
        let job = run.job.as_str();
        let title = job[..1].to_uppercase() + &job[1..];
        Self {
            label: match (run.plan(), run.part()) {
                (Some(plan), _) => format!("Plan {plan}"),
                (_, Some(selector)) => format!("{title} of {selector}"),
                _ => title,
            },
            anchor: run.part().map_or(format!("job-{job}"), |part| format!("job-{job}-{}", slug(part))),
            status,
            rank: status as u8,
            verdict: run.verdict(status),
            is_silent: run.findings.iter().any(|finding| finding.code == SILENT),
            finished: Time::of(run.finished, now),
        }
    }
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
