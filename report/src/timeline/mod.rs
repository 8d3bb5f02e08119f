//! A cluster's incidents, deploys and rotations over time: as lanes on one axis, and as a table.

mod axis;
mod lanes;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::Timestamp;
use keelwatch_results::{
    ClusterStatus, JobHistory, Key, Past, Spell, State, Status, changes::ClusterChange, manual,
    network::WatchGap, rotation, text,
};

pub use self::lanes::Range;
use crate::{
    Filter, groups,
    section::{Cell, Table},
};

const TABLE_ROWS: usize = 300;

#[derive(Default)]
pub struct Timeline {
    /// Oldest first.
    incidents: Vec<Spell>,
    /// The findings that the latest runs have.
    still_open: BTreeSet<Key>,
    gaps: Vec<WatchGap>,
    changes: Vec<ClusterChange>,
    /// From the first result of each rotation to its last, by its ID.
    rotations: BTreeMap<String, [Timestamp; 2]>,
    /// From the first run to the last.
    span: Option<[Timestamp; 2]>,
}

/// Returns the address of an incident's heat map on the page, if it has one.
pub type MapLinks<'a> = &'a dyn Fn(&Spell) -> Option<String>;

impl Timeline {
    pub fn of<'a>(
        cluster_status: &ClusterStatus,
        jobs: impl IntoIterator<Item = (&'a JobHistory, &'a Past)>,
        filter: &Filter,
    ) -> Self {
        let open = cluster_status.items.iter().filter(|item| item.state <= State::Ongoing);
        let mut timeline =
            Self { still_open: open.map(|item| item.finding.key()).collect(), ..Self::default() };
        for (job, past) in jobs {
            timeline.add_job(job, past);
        }
        timeline.incidents.retain(|spell| filter.overlaps(spell.span()));
        timeline.incidents.sort_by_key(|spell| spell.started);
        timeline.gaps.retain(|gap| filter.overlaps(span_of(gap)));
        timeline.changes.sort_by_cached_key(|change| (change.at, change.describe()));
        timeline.changes.dedup_by_key(|change| (change.at, change.describe()));
        if let (Some([from, to]), Some(since)) = (&mut timeline.span, filter.since) {
            *from = since.clamp(*from, *to);
        }
        timeline
    }

    fn add_job(&mut self, job: &JobHistory, past: &Past) {
        let first = past.days.first().map_or(job.latest.started, |day| day.between[0]);
        self.span = Some(widened(self.span, [first, job.latest.finished.max(first)]));
        self.changes.extend(past.changes.iter().cloned());
        if job.latest.is_audit() {
            self.incidents.extend(past.incidents.iter().cloned());
            self.gaps.extend(past.gaps.iter().cloned());
        } else if job.latest.job.as_str() == rotation::JOB {
            for (id, run) in job.sightings().filter_map(|run| Some((run.procedure.as_ref()?, run))) {
                let span = widened(self.rotations.get(id).copied(), [run.started, run.finished]);
                self.rotations.insert(id.clone(), span);
            }
        }
    }

    /// Incidents of one code that began and ended together are one row.
    pub fn table(&self, map_of: MapLinks) -> Table {
        let newest_of_each =
            BTreeMap::from_iter(self.incidents.iter().map(|spell| (spell.key(), spell.started)));
        let mut alike = BTreeMap::<_, Vec<&Spell>>::new();
        for spell in &self.incidents {
            let key = spell.key();
            let is_open = spell.ended.is_none()
                && self.still_open.contains(&key)
                && newest_of_each[&key] == spell.started;
            alike
                .entry((spell.span(), spell.ended, &spell.code, spell.severity, spell.waived, is_open))
                .or_default()
                .push(spell);
        }
        let incidents = alike
            .iter()
            .map(|((span, .., is_open), all)| ((*is_open, span[0]), incident_row(all, *is_open, map_of)));
        let mut rows =
            Vec::from_iter(incidents.chain(self.gaps.iter().map(|gap| ((false, gap.started), gap_row(gap)))));
        rows.sort_by_key(|(order, _)| Reverse(*order));
        let title = match rows.len() {
            ..=TABLE_ROWS => "Incidents and gaps".to_owned(),
            all => format!("The latest {TABLE_ROWS} of {all} incidents and gaps; --until shows earlier ones"),
        };
        let rows = rows.into_iter().take(TABLE_ROWS).map(|(_, row)| row);
        Table::new(title, ["Worst", "Subject", "What", "Started", "Ended", "Length"], rows).unfolded()
    }
}

fn incident_row(alike: &[&Spell], is_open: bool, map_of: MapLinks) -> [Cell; 6] {
    let spell = alike[0];
    let subjects = Vec::from_iter(alike.iter().map(|it| it.subject.as_str()));
    let mut subject = Cell::text(groups::subjects(&subjects));
    if alike.len() > 1 {
        subject = subject.with_details(subjects.iter().map(|it| (*it).to_owned()).collect(), alike.len());
    }
    let what = format!("{}{}", manual::title(&spell.code), if spell.waived { " (waived)" } else { "" });
    let ended = match spell.ended {
        Some(ended) => Cell::time(if spell.exact_end { "" } else { "by " }, ended),
        None if is_open => Cell { text: "still open".to_owned(), ..Cell::time("", Timestamp::MAX) },
        None => Cell::time("not by ", spell.last_seen),
    };
    let mut length = length([spell.started, spell.last_seen]);
    if !(spell.exact_start && spell.exact_end) {
        let is_one_run = spell.last_seen.duration_since(spell.started).as_mins() < 1 && !spell.exact_start;
        length.text = if is_one_run { "seen once".to_owned() } else { format!("at least {}", length.text) };
    }
    [
        Cell::status(spell.severity.into()),
        subject,
        Cell { link: map_of(spell), ..Cell::text(what) },
        Cell::time(if spell.exact_start { "" } else { "by " }, spell.started),
        ended,
        length,
    ]
}

fn gap_row(gap: &WatchGap) -> [Cell; 6] {
    let [from, to] = span_of(gap);
    [
        Cell::status(Status::Unknown),
        Cell::text(gap.node.as_ref().map_or("cluster".to_owned(), |node| format!("node/{node}"))),
        Cell::text(format!("Not watched: {}", gap.reason)),
        Cell::time("", from),
        Cell::time("", to),
        length([from, to]),
    ]
}

fn length([from, to]: [Timestamp; 2]) -> Cell {
    Cell::measure(to.duration_since(from).as_secs(), text::time_between(from, to))
}

fn span_of(gap: &WatchGap) -> [Timestamp; 2] {
    [gap.started, gap.ended.unwrap_or(gap.started)]
}

fn widened(span: Option<[Timestamp; 2]>, [from, to]: [Timestamp; 2]) -> [Timestamp; 2] {
    span.map_or([from, to], |[first, last]| [first.min(from), last.max(to)])
}
