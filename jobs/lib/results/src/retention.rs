//! Decides which old runs can be deleted without losing any change in the history.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;

use crate::{Baseline, JobHistory, Scope, Sighting};

const DAY_SECONDS: i64 = 86_400;

#[derive(Debug, Clone, Copy)]
pub struct Retention {
    /// Every run is kept for this long.
    pub all: Duration,
    /// After that, one run a day is kept until this age, and one a week when older.
    pub daily: Duration,
}

impl Retention {
    /// Returns the runs that can be deleted. Besides the daily and weekly runs, a job keeps its newest run,
    /// and the runs on both sides of each change in its findings.
    pub fn expendable<'a>(&self, job: &'a JobHistory, now: Timestamp) -> Vec<&'a Sighting> {
        let mut by_scope: HashMap<&Scope, Vec<&Sighting>> = HashMap::new();
        job.sightings().for_each(|run| by_scope.entry(&run.scope).or_default().push(run));
        let mut expendable = Vec::new();
        for runs in by_scope.values().filter(|_| job.latest.is_audit()) {
            let repeats =
                runs.windows(3).filter(|three| is_alike(three[0], three[1]) && is_alike(three[1], three[2]));
            expendable.extend(
                repeats.filter(|three| self.share_a_period(three[0], three[1], now)).map(|three| three[1]),
            );
        }
        expendable
    }

    fn share_a_period(&self, earlier: &Sighting, run: &Sighting, now: Timestamp) -> bool {
        let seconds = match Duration::try_from(now.duration_since(run.started)) {
            Ok(age) if age > self.daily.max(self.all) => 7 * DAY_SECONDS,
            Ok(age) if age > self.all => DAY_SECONDS,
            _ => return false,
        };
        earlier.started.as_second().div_euclid(seconds) == run.started.as_second().div_euclid(seconds)
    }
}

fn is_alike(a: &Sighting, b: &Sighting) -> bool {
    a.status == b.status && Baseline::of(&a.findings) == Baseline::of(&b.findings) && a.covers_the_same_as(b)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        History,
        testing::{hour, run},
    };

    const RETENTION: Retention =
        Retention { all: Duration::from_secs(2 * 86_400), daily: Duration::from_secs(16 * 86_400) };

    fn kept(hours: Vec<i64>) -> Vec<i64> {
        let faulty = |at: i64| if (100..110).contains(&at) { vec!["fail clock.step node/a"] } else { vec![] };
        let history: History = hours.iter().map(|at| run(*at, &faulty(*at))).collect();
        let gone = RETENTION.expendable(history.jobs().next().unwrap(), hour(720));
        hours.into_iter().filter(|at| gone.iter().all(|run| run.started != hour(*at))).collect()
    }

    #[test]
    fn old_runs_are_thinned_and_both_sides_of_every_change_stay() {
        let once = kept((0..720).collect());
        let expected = [0, 99, 100, 109, 110, 168].into_iter().chain((336..672).step_by(24)).chain(672..720);
        assert_eq!(once, Vec::from_iter(expected));
        assert_eq!(kept(once.clone()), once);
    }

    #[test]
    fn the_newest_run_stays_however_old_it_is() {
        assert_eq!(kept(vec![0, 1, 2, 3]), [0, 3]);
    }
}
