//! What a series of runs adds up to: its incidents, and a line for each day.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp, civil::Date, tz::TimeZone};
use serde::{Deserialize, Serialize};

use super::{Sighting, Spell};
use crate::{Status, changes::ClusterChange, network::WatchGap};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Past {
    /// Each day that had a run, in UTC, oldest first.
    pub days: Vec<Day>,
    /// Oldest first. Notes are not incidents.
    pub incidents: Vec<Spell>,
    /// The times that a watch missed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<WatchGap>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<ClusterChange>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Day {
    /// When its first run started, and its last.
    pub between: [Timestamp; 2],
    pub runs: usize,
    /// That of its worst run.
    pub status: Status,
    /// The lowest and the highest value of each of the job's key figures.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub figures: BTreeMap<String, [i64; 2]>,
}

impl Past {
    /// The incidents are not taken from here, since only the runs around one show when it began and ended.
    pub(super) fn add_run(&mut self, run: &Sighting) {
        let figures = run.figures.iter().map(|(name, range)| ((*name).to_owned(), *range)).collect();
        self.add_day(Day { between: [run.started; 2], runs: 1, status: run.status, figures });
        self.gaps.extend(run.gaps.iter().cloned());
        self.changes.extend(run.changes.iter().cloned());
    }

    pub(super) fn add(&mut self, other: Self) {
        other.days.into_iter().for_each(|day| self.add_day(day));
        self.incidents.extend(other.incidents);
        self.gaps.extend(other.gaps);
        self.changes.extend(other.changes);
    }

    /// The known times of runs: the first and the last of each day.
    pub(super) fn run_times(&self) -> impl Iterator<Item = Timestamp> {
        self.days.iter().flat_map(|day| day.between)
    }

    /// Whether a run may have started between these times.
    pub(super) fn has_a_run_between(&self, after: Timestamp, before: Timestamp) -> bool {
        self.days.iter().any(|day| day.between[1] > after && day.between[0] < before)
    }

    fn add_day(&mut self, day: Day) {
        match self.days.binary_search_by_key(&day.date(), Day::date) {
            Ok(at) => self.days[at].absorb(day),
            Err(at) => self.days.insert(at, day),
        }
    }

    /// Restores the order, and joins what several runs reported.
    pub(super) fn tidy(&mut self) {
        self.incidents = Spell::joined(std::mem::take(&mut self.incidents));
        self.gaps.sort_by_cached_key(|gap| (gap.started, gap.node.clone(), gap.ended));
        self.gaps.dedup();
        self.changes.sort_by_cached_key(|change| (change.at, change.describe()));
        self.changes.dedup();
    }
}

impl Day {
    pub fn date(&self) -> Date {
        TimeZone::UTC.to_datetime(self.between[0]).date()
    }

    /// Leaves out the runs after this time, which are taken to be evenly spaced.
    pub(super) fn cut_at(&mut self, time: Timestamp) {
        let [first, last] = self.between;
        if time < last && self.runs > 1 {
            let gap = last.duration_since(first).as_secs() / (self.runs - 1).min(86_400) as i64;
            let later_runs = time.duration_since(first).as_secs() / gap.max(1);
            self.runs = later_runs as usize + 1;
            self.between[1] = first + SignedDuration::from_secs(gap * later_runs);
        }
    }

    fn absorb(&mut self, other: Self) {
        self.between = [self.between[0].min(other.between[0]), self.between[1].max(other.between[1])];
        self.runs = self.runs.saturating_add(other.runs);
        self.status = self.status.max(other.status);
        for (name, [low, high]) in other.figures {
            let own = self.figures.entry(name).or_insert([low, high]);
            *own = [own[0].min(low), own[1].max(high)];
        }
    }
}
