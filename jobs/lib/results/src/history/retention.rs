//! Decides which old runs to delete, once `history.json` has what they showed.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::{HistoryFile, JobHistory, Kept, Sighting, Thinned};
use crate::Name;

const DAY_SECONDS: i64 = 86_400;
/// These stay whatever their age. A job's schedule is learnt from them, and findings are confirmed by them.
const NEWEST_RUNS: usize = 12;

#[derive(Debug, Clone, Copy)]
pub struct Retention {
    /// Every run is kept for this long.
    pub all: Duration,
    /// After that, one run a day is kept until this age, and one a week when older.
    pub daily: Duration,
}

pub struct Thinning {
    pub history: HistoryFile,
    pub expendable: Vec<Name>,
}

impl Retention {
    /// Journals and a rotation's history are not thinned.
    pub fn thin(&self, job: &JobHistory, now: Timestamp) -> Thinning {
        let mut thinning = Thinning { history: job.thinned.clone(), expendable: Vec::new() };
        let mut by_reach: Vec<Vec<&Sighting>> = Vec::new();
        for run in job.sightings().filter(|_| job.latest.is_audit()) {
            match by_reach.iter_mut().find(|runs| runs[0].scope.has_same_reach(&run.scope)) {
                Some(runs) => runs.push(run),
                None => by_reach.push(vec![run]),
            }
        }
        for runs in &by_reach {
            add_old_runs(&mut thinning.history, self.old_among(runs, now));
        }
        for thinned in &mut thinning.history.scopes {
            thinning.expendable.extend(self.keep_one_for_each_period(&mut thinned.kept, now));
        }
        thinning
    }

    fn old_among<'a, 'b>(&self, runs: &'a [&'b Sighting], now: Timestamp) -> &'a [&'b Sighting] {
        let oldest_of_the_newest = runs[runs.len().saturating_sub(NEWEST_RUNS)].at;
        &runs[..runs.partition_point(|run| run.at < oldest_of_the_newest && age(run.at, now) > self.all)]
    }

    /// It is the worst, so that the report can still show what a fault looked like. The very first run stays too.
    fn keep_one_for_each_period(&self, kept: &mut Vec<Kept>, now: Timestamp) -> Vec<Name> {
        kept.sort_by(|a, b| (a.started, &a.run).cmp(&(b.started, &b.run)));
        let mut worst = BTreeMap::new();
        for (position, run) in kept.iter().enumerate() {
            let seconds = if age(run.started, now) > self.daily { 7 * DAY_SECONDS } else { DAY_SECONDS };
            let rank = (run.status, Reverse(position));
            let best = worst.entry((seconds, run.started.as_second().div_euclid(seconds))).or_insert(rank);
            *best = rank.max(*best);
        }
        let mut stays = Vec::from_iter((0..kept.len()).map(|position| position == 0));
        worst.into_values().for_each(|(_, Reverse(position))| stays[position] = true);
        let mut stays = stays.into_iter();
        kept.extract_if(.., |_| stays.next() == Some(false)).map(|run| run.run).collect()
    }
}

fn add_old_runs(history: &mut HistoryFile, runs: &[&Sighting]) {
    let Some(first) = runs.first() else { return };
    let earlier = history.scopes.extract_if(.., |own| own.scope.has_same_reach(&first.scope)).next();
    let mut thinned = earlier.unwrap_or_else(|| Thinned::empty(&first.scope)).with(runs);
    thinned.kept.extend(runs.iter().map(|it| Kept {
        run: it.run.clone(),
        started: it.started,
        status: it.status,
    }));
    history.scopes.push(thinned);
    history.scopes.sort_by_key(|own| own.past.days.first().map(|day| day.between[0]));
}

fn age(time: Timestamp, now: Timestamp) -> Duration {
    now.duration_since(time).try_into().unwrap_or_default()
}
