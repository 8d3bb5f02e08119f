//! The page of one cluster.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelwatch_results::{
    ClusterStatus, Day, JobHistory, Name, Past, Run, Skipped, Spell, Status, network, text,
};
use serde::Serialize;

use super::{
    JobState,
    explanations::{self, Explanation},
    findings::Findings,
    strip::{self, Mark, Runs},
};
use crate::{
    Archive, Error, Section, Table, groups,
    network::PastMaps,
    section::{Cell, Chart},
    timeline::{Range, Timeline},
};

const SKIPPED_ROWS: usize = 200;
const DAY_ROWS: usize = 90;

#[derive(Serialize)]
pub struct ClusterView<'a> {
    name: &'a Name,
    status: Status,
    /// The worst problem.
    headline: Option<String>,
    tally: String,
    pub days: Vec<Mark>,
    findings: Findings<'a>,
    timeline: Vec<Range>,
    incidents: Table,
    jobs: Vec<JobView<'a>>,
    explanations: Vec<Explanation<'a>>,
}

#[derive(Serialize)]
struct JobView<'a> {
    run: &'a Name,
    state: JobState,
    node_selector: Option<&'a str>,
    runs: Runs,
    days: Table,
    thinned: Option<String>,
    coverage: Option<String>,
    skipped_remedies: Vec<&'a str>,
    skipped: Table,
    section: Section,
    past_maps: Option<PastMaps>,
}

impl<'a> ClusterView<'a> {
    pub fn of(
        archive: &'a Archive,
        cluster_status: &'a ClusterStatus,
        now: Timestamp,
    ) -> Result<Self, Error> {
        let pasts = archive.pasts(cluster_status);
        let mut jobs = Vec::new();
        for run in cluster_status.all_runs().chain(&cluster_status.old_plans) {
            let own = pasts.iter().find(|(job, _)| job.latest.job == run.job);
            jobs.extend(
                own.map(|(job, past)| JobView::of(archive, cluster_status, run, (job, past), now))
                    .transpose()?,
            );
        }
        let timeline =
            Timeline::of(cluster_status, pasts.iter().map(|(job, past)| (*job, past)), &archive.filter);
        let map_of = |spell: &Spell| jobs.iter().find_map(|job| job.past_maps.as_ref()?.link_to(spell));
        let evidence = jobs.iter().flat_map(|job| &job.section.evidence).collect();
        let codes = BTreeSet::from_iter(cluster_status.open().map(|item| item.finding.code.as_str()));
        Ok(Self {
            name: &cluster_status.cluster,
            status: cluster_status.status(),
            headline: headline(cluster_status),
            tally: cluster_status.tally(),
            days: strip::last_days(&pasts, cluster_status.status(), now),
            findings: Findings::of(cluster_status, &evidence),
            timeline: timeline.ranges(now, &map_of),
            incidents: timeline.table(&map_of),
            explanations: explanations::of(&codes),
            jobs,
        })
    }

    pub fn charts(&self) -> impl Iterator<Item = &Chart> {
        self.jobs.iter().flat_map(|job| &job.section.figures).flat_map(|figure| &figure.charts)
    }
}

fn headline(cluster_status: &ClusterStatus) -> Option<String> {
    let problems =
        groups::alike(cluster_status, cluster_status.listed().filter(|item| item.finding.counts()));
    let worst = problems.iter().find(|group| group.items[0].status() == cluster_status.status())?;
    let others =
        (problems.len() > 1).then(|| format!(", and {}", text::count(problems.len() - 1, "other problem")));
    Some(format!("{}: {}{}", worst.title(), worst.subjects(), others.unwrap_or_default()))
}

impl<'a> JobView<'a> {
    fn of(
        archive: &Archive,
        cluster_status: &ClusterStatus,
        run: &'a Run,
        (job, past): (&JobHistory, &Past),
        now: Timestamp,
    ) -> Result<Self, Error> {
        let is_main = archive.is_of_main_series(run);
        let is_sweep = is_main && run.job.as_str() == network::JOB;
        let thinned = job.series_of(run).thinned().map(|thinned| {
            let totals = if is_sweep { ", so heat maps, edges and totals from then cover only those" } else { "" };
            format!("Up to {}, only one run for each day or week is kept{totals}. Every incident is in the timeline.", text::time(thinned.through))
        });
        Ok(Self {
            run: &run.run,
            state: JobState::of(cluster_status, run, now),
            node_selector: run.scope.node_selector.as_deref(),
            runs: Runs::of(job, run, &archive.filter),
            days: day_table(if is_main && run.is_audit() && past.days.len() > 1 { &past.days } else { &[] }),
            thinned,
            coverage: run.coverage_summary(),
            skipped_remedies: Skipped::remedies(&run.skipped),
            skipped: skipped_table(&run.skipped),
            section: archive.section(run)?,
            past_maps: if is_sweep { archive.past_maps(&run.cluster)? } else { None },
        })
    }
}

fn day_table(days: &[Day]) -> Table {
    let title = match days.len() {
        ..=DAY_ROWS => "Day by day".to_owned(),
        all => format!("The last {DAY_ROWS} of {all} days; --until shows earlier ones"),
    };
    let figure = |(name, [low, high]): (&String, &[i64; 2])| {
        let name = name.replace("_ms", " in ms").replace("_us", " in µs").replace('_', " ");
        if low == high { format!("{name}: {low}") } else { format!("{name}: {low} to {high}") }
    };
    let row = |day: &Day| {
        let figures = Vec::from_iter(day.figures.iter().map(figure)).join("; ");
        [
            Cell::text(day.date().to_string()),
            Cell::status(day.status),
            Cell::count(day.runs),
            Cell::text(figures),
        ]
    };
    Table::new(title, ["Day", "Worst", "Runs", "Figures"], days.iter().rev().take(DAY_ROWS).map(row))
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
