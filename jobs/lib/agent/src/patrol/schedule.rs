//! Decides what to probe in each second: little while all is well, and more around anything that is not. It does no
//! I/O.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use keelwatch_results::network::ErrorClass;

use super::{EdgeId, Observation, PlannedCheck};
use crate::protocol::{ProbeResult, Reading, Task};

pub const TICK_MS: u64 = 1_000;
/// Every new check is tried within this time, whatever its period.
const FIRST_TRIES_MS: u64 = 5_000;
/// A check is tried in every tick for this long after a try that was not clean.
const ALERT_MS: u64 = 10_000;
/// Several tries in each tick tell a rate of loss from an outage.
const TRIES_ON_ALERT: usize = 4;
/// After this many failures in a row, which no rate of loss gives by chance, one try in each tick is enough.
const OUTAGE_FAILURES: u32 = 24;
/// A check that may be filtered, and has only ever failed, is left alone after this many tries.
const FILTERED_FAILURES: u32 = 6;
/// This bounds the load that a fault adds.
const EXTRA_TRIES_PER_TICK: usize = 48;
/// More tries would only make an agent that is short of CPU slower still.
const STARVED_MS: u64 = 250;
const EXTRA_TRIES_WHEN_STARVED: usize = 8;
/// How many other destinations are tried, to tell a fault of this node from one of the destination.
const OTHER_DESTINATIONS: usize = 6;

#[derive(Default)]
pub struct Schedule {
    checks: Vec<Scheduled>,
    positions: HashMap<EdgeId, usize>,
}

/// One try that is due.
pub struct DueTry {
    pub check: Arc<PlannedCheck>,
    pub number: u8,
    pub at_ms: u64,
}

struct Scheduled {
    check: Arc<PlannedCheck>,
    due_ms: u64,
    /// The time of the second try, which sets the check's place in its period.
    second_due_ms: Option<u64>,
    last_try_ms: u64,
    tries: u8,
    unfinished: usize,
    alert_until_ms: u64,
    /// A related check has just gone on alert.
    is_wanted_once: bool,
    failures_in_a_row: u32,
    has_worked: bool,
    /// Its last try got through, but the far end was slow, so it must not be given more to do.
    is_far_end_slow: bool,
}

impl Schedule {
    /// The checks that were already planned keep their state.
    pub fn replace(&mut self, checks: Vec<PlannedCheck>, now_ms: u64) {
        let mut old: HashMap<_, _> = self.checks.drain(..).map(|it| (it.check.edge, it)).collect();
        for same_job in checks.chunk_by(|a, b| a.job == b.job) {
            // The checks of a job are spread evenly over its period, and the jobs do not all start together.
            let offset = fastrand::Rng::with_seed(same_job[0].edge.into()).f64();
            for (position, check) in same_job.iter().enumerate() {
                let phase = (position as f64 + offset) / same_job.len() as f64;
                let check = Arc::new(check.clone());
                self.checks.push(match old.remove(&check.edge) {
                    Some(known) => Scheduled { check, ..known },
                    None => Scheduled::new(check, phase, now_ms),
                });
            }
        }
        self.positions = self.checks.iter().enumerate().map(|(index, it)| (it.check.edge, index)).collect();
    }

    /// Call it once in each tick, with how long the agent waited for a CPU in the last one.
    pub fn due(&mut self, now_ms: u64, starved_ms: u64) -> Vec<DueTry> {
        // A try that is still waiting will probably time out. Waiting for that would only delay the verdict.
        for index in 0..self.checks.len() {
            if self.checks[index].unfinished > 0 {
                self.raise_alert(index, now_ms);
            }
        }
        let (budget, for_failing_checks) = match starved_ms < STARVED_MS {
            true => (EXTRA_TRIES_PER_TICK, 0),
            // Slow tries now put most checks on alert. They must not crowd out the few that fail.
            false => (EXTRA_TRIES_WHEN_STARVED, EXTRA_TRIES_WHEN_STARVED / 2),
        };
        let mut others: Vec<_> =
            self.checks.iter().enumerate().filter(|(_, it)| it.extra_tries(now_ms) > 0).collect();
        others.sort_by_key(|(_, it)| it.last_try_ms);
        let mut wanted: Vec<_> =
            others.extract_if(.., |(_, it)| it.may_be_in_an_outage()).take(for_failing_checks).collect();
        wanted.append(&mut others);
        let rounds = (0..TRIES_ON_ALERT).flat_map(|round| {
            wanted.iter().filter(move |(_, it)| it.extra_tries(now_ms) > round).map(|(index, _)| *index)
        });
        let mut chosen: Vec<_> = rounds.take(budget).collect();

        let has_a_try: HashSet<_> = chosen.iter().copied().collect();
        for (index, scheduled) in self.checks.iter_mut().enumerate() {
            if scheduled.take_turn(now_ms) && !has_a_try.contains(&index) {
                chosen.push(index);
            }
        }
        chosen.into_iter().map(|index| self.checks[index].begin_try(now_ms)).collect()
    }

    pub fn record(&mut self, tried: &DueTry, result: ProbeResult, now_ms: u64) -> Observation {
        let is_clean = is_clean(&tried.check, &result);
        if let Some(index) = self.positions.get(&tried.check.edge).copied() {
            let scheduled = &mut self.checks[index];
            let has_failed = result.failure.is_some() || result.reading == Some(Reading::Datagrams(0));
            scheduled.unfinished = scheduled.unfinished.saturating_sub(1);
            let has_recovered = !has_failed && scheduled.failures_in_a_row >= FILTERED_FAILURES;
            scheduled.failures_in_a_row = if has_failed { scheduled.failures_in_a_row + 1 } else { 0 };
            scheduled.has_worked |= !has_failed;
            scheduled.is_far_end_slow = match &result.failure {
                Some(failure) => failure.class == ErrorClass::NoAnswer,
                None => {
                    result.latency_us > Some(tried.check.slow_us)
                        && result.reading != Some(Reading::SynRetried)
                }
            };
            let could_run = result.failure.as_ref().is_none_or(|it| it.class != ErrorClass::CouldNotRun);
            if !is_clean && could_run {
                self.raise_alert(index, now_ms);
            }
            // What looked filtered may only have been part of this outage.
            if has_recovered {
                let same_destination =
                    self.checks.iter_mut().filter(|it| it.check.destination == tried.check.destination);
                same_destination.for_each(|other| other.is_wanted_once = true);
            }
        }
        match is_clean {
            true => Observation::Clean(tried.check.edge, tried.at_ms, result.latency_us),
            false => Observation::Unclean(tried.check.edge, tried.at_ms, tried.number, Box::new(result)),
        }
    }

    fn raise_alert(&mut self, index: usize, now_ms: u64) {
        let scheduled = &mut self.checks[index];
        let is_filtered = scheduled.check.may_be_filtered
            && !scheduled.has_worked
            && scheduled.failures_in_a_row >= FILTERED_FAILURES;
        if is_filtered || std::mem::replace(&mut scheduled.alert_until_ms, now_ms + ALERT_MS) > now_ms {
            return;
        }
        let check = Arc::clone(&scheduled.check);
        let (before, after) = self.checks.split_at_mut(index);
        let mut other_destinations = 0;
        for other in after[1..].iter_mut().chain(before) {
            let is_sampled = other.check.job == check.job && other_destinations < OTHER_DESTINATIONS;
            other_destinations += usize::from(is_sampled);
            other.is_wanted_once |= is_sampled || other.check.destination == check.destination;
        }
    }
}

impl Scheduled {
    fn new(check: Arc<PlannedCheck>, phase: f64, now_ms: u64) -> Self {
        let part_of = |time_ms: u64| (time_ms as f64 * phase) as u64;
        let is_slow = check.period_ms > FIRST_TRIES_MS;
        Self {
            due_ms: now_ms + part_of(check.period_ms.min(FIRST_TRIES_MS)),
            second_due_ms: is_slow.then(|| now_ms + FIRST_TRIES_MS + part_of(check.period_ms)),
            check,
            last_try_ms: 0,
            tries: 0,
            unfinished: 0,
            alert_until_ms: 0,
            is_wanted_once: false,
            failures_in_a_row: 0,
            has_worked: false,
            is_far_end_slow: false,
        }
    }

    fn extra_tries(&self, now_ms: u64) -> usize {
        match self.alert_until_ms > now_ms {
            true if self.failures_in_a_row < OUTAGE_FAILURES && !self.is_far_end_slow => TRIES_ON_ALERT,
            true => 1,
            false => self.is_wanted_once.into(),
        }
    }

    fn may_be_in_an_outage(&self) -> bool {
        self.unfinished > 0 || self.failures_in_a_row > 0 && !self.is_far_end_slow
    }

    /// Returns whether its period has come round.
    fn take_turn(&mut self, now_ms: u64) -> bool {
        let is_due = self.due_ms <= now_ms + TICK_MS / 2;
        if is_due {
            self.due_ms = self.second_due_ms.take().unwrap_or(self.due_ms + self.check.period_ms).max(now_ms);
        }
        is_due
    }

    fn begin_try(&mut self, now_ms: u64) -> DueTry {
        self.tries = self.tries.wrapping_add(1);
        self.unfinished += 1;
        self.last_try_ms = now_ms;
        self.is_wanted_once = false;
        DueTry { check: Arc::clone(&self.check), number: self.tries, at_ms: now_ms }
    }
}

fn is_clean(check: &PlannedCheck, result: &ProbeResult) -> bool {
    let needed_no_retry = match (result.reading, &check.task) {
        (Some(Reading::Datagrams(echoed)), Task::Udp { count, .. }) => echoed >= *count,
        (reading, _) => matches!(reading, None | Some(Reading::Attempts(..=1))),
    };
    result.failure.is_none() && needed_no_retry && result.latency_us.is_none_or(|us| us <= check.slow_us)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::ProbeFailure;

    /// Two jobs to each of 100 destinations. The second may be filtered.
    fn schedule() -> Schedule {
        let check = |edge: u32| PlannedCheck {
            edge,
            task: Task::Ping { to: [127, 0, 0, 1].into() },
            period_ms: 20_000,
            slow_us: 1_000,
            job: edge / 100,
            destination: edge % 100,
            may_be_filtered: edge >= 100,
        };
        let mut schedule = Schedule::default();
        schedule.replace((0..200).map(check).collect(), 0);
        schedule
    }

    /// Returns the edges that were tried in each second.
    fn run(
        schedule: &mut Schedule,
        seconds: std::ops::Range<u64>,
        fails: impl Fn(u32) -> bool,
    ) -> Vec<Vec<u32>> {
        let tick = |second: u64| {
            let due = schedule.due(second * TICK_MS, 0);
            for tried in &due {
                let failure = fails(tried.check.edge).then(|| ProbeFailure::new(ErrorClass::Refused, ""));
                schedule.record(tried, ProbeResult { failure, ..Default::default() }, second * TICK_MS);
            }
            due.iter().map(|tried| tried.check.edge).collect()
        };
        seconds.map(tick).collect()
    }

    #[test]
    fn a_healthy_network_is_probed_once_at_the_start_and_then_evenly() {
        let ticks = run(&mut schedule(), 0..100, |_| false);
        assert_eq!(HashSet::<_>::from_iter(ticks[..6].concat()).len(), 200);
        assert!(ticks[7..].iter().all(|tick| tick.len() == 10), "{ticks:?}");
    }

    #[test]
    fn a_failure_brings_more_tries_there_and_nearby_until_it_has_passed() {
        let mut schedule = schedule();
        run(&mut schedule, 0..40, |_| false);
        let ticks = run(&mut schedule, 40..70, |edge| edge == 7);
        let next = &ticks[ticks.iter().position(|tick| tick.contains(&7)).unwrap() + 1];
        assert_eq!(next.iter().filter(|edge| **edge == 7).count(), TRIES_ON_ALERT);
        assert!([107, 8, 13].iter().all(|edge| next.contains(edge)), "{next:?}");
        assert_eq!(ticks[29].iter().filter(|edge| **edge == 7).count(), 1);
        assert!(run(&mut schedule, 70..100, |_| false)[11..].iter().all(|tick| tick.len() == 10));
    }

    #[test]
    fn a_total_outage_adds_a_bounded_load_and_a_filter_none() {
        let ticks = run(&mut schedule(), 0..100, |_| true);
        assert!(ticks[7..].iter().all(|tick| tick.len() <= 10 + EXTRA_TRIES_PER_TICK));
        let ticks = run(&mut schedule(), 0..100, |edge| edge >= 100);
        assert!(ticks[90..].iter().all(|tick| tick.len() == 10), "{ticks:?}");
    }
}
