//! The runs of one job that can be compared: those of one part of the cluster, or of one stage plan.

use std::time::Duration;

use super::{JobHistory, Past, Sighting, Thinned};
use crate::Run;

const HOUR: Duration = Duration::from_secs(3_600);
const MISSED_RUNS: u32 = 3;
const GAPS_CONSIDERED: usize = 10;

#[derive(Clone, Copy)]
pub struct Series<'a> {
    pub(super) job: &'a JobHistory,
    pub latest: &'a Run,
}

impl<'a> Series<'a> {
    /// Its old runs.
    pub fn thinned(self) -> Option<&'a Thinned> {
        self.job.thinned.of(&self.latest.scope)
    }

    /// Its runs since those, oldest first.
    pub fn recent(self) -> impl DoubleEndedIterator<Item = &'a Sighting> {
        let through = self.thinned().map(|it| it.through);
        self.sightings().filter(move |run| Some(run.at) > through)
    }

    /// Its runs that `thinned` does not cover, even if they were stored late.
    pub fn sightings(self) -> impl DoubleEndedIterator<Item = &'a Sighting> {
        let plan = self.latest.plan();
        let of_same_reach = self.job.sightings().filter(|run| run.scope.has_same_reach(&self.latest.scope));
        of_same_reach.filter(move |run| plan.is_none() || run.procedure.as_deref() == plan)
    }

    /// What all of its runs add up to, thinned or not.
    pub fn past(self) -> Past {
        let empty = Thinned::empty(&self.latest.scope);
        self.thinned().unwrap_or(&empty).with(&Vec::from_iter(self.sightings())).into_past()
    }

    /// How long it may go without a run. It is `None` if there are too few runs to show a schedule.
    pub fn longest_usual_silence(self) -> Option<Duration> {
        let starts = Vec::from_iter(self.recent().rev().take(GAPS_CONSIDERED + 1).map(|run| run.started));
        let of_runs = starts.windows(2).map(|pair| pair[0].duration_since(pair[1]).unsigned_abs());
        let days =
            self.thinned().into_iter().flat_map(|it| it.past.days.iter().rev()).filter(|day| day.runs > 1);
        let of_days = days.map(|day| {
            day.between[1].duration_since(day.between[0]).unsigned_abs().div_f64((day.runs - 1) as f64)
        });
        let mut gaps = Vec::from_iter(of_runs.chain(of_days).take(GAPS_CONSIDERED));
        // It is the median, so that an outage or a manual run does not change it.
        gaps.sort();
        (gaps.len() >= 2).then(|| HOUR.max(gaps[gaps.len() / 2].saturating_mul(MISSED_RUNS)))
    }
}
