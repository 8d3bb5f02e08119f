//! One edge's recent tries, and what they show at a given moment. It does no I/O.

use std::collections::VecDeque;

use keelwatch_agent::patrol::EdgeId;
use keelwatch_results::network::ErrorClass;

use super::Ms;
use crate::{
    sweep::DATAGRAMS_PER_TRY,
    tally::{Grade, OUTAGE_TRIES, State, Tally, Try},
};

/// Rates are judged over this time.
const RATE_WINDOW: Ms = 30_000;
/// Failures must last three ticks to be an outage. The margin is for the ticks' jitter.
pub const LEAST_OUTAGE: Ms = 2_800;
/// A try this recent shows the edge as it is now, whatever has just changed elsewhere.
const JUST_NOW: Ms = 3_000;
/// A wait for a CPU explains the odd failure, but not that every try fails for longer than this.
const LONGEST_EXCUSE: Ms = 60_000;
/// A watch keeps only this many latencies of an edge, so that its memory stays flat.
const KEPT_LATENCIES: usize = 8;

#[derive(Debug, Clone)]
pub struct Sample {
    /// When the try began.
    pub at: Ms,
    /// The agent's number for it, by which the far end reports its datagrams.
    pub number: u8,
    pub tried: Try,
}

#[derive(Default)]
pub struct History {
    pub id: EdgeId,
    /// Every try of the watch, after the warm-up.
    pub total: Tally,
    pub last_latency_us: Option<u32>,
    /// Tries before this say nothing about a rate, because what they probed has changed.
    pub rates_from: Ms,
    /// In order of time. The latest stays, however old it is.
    recent: VecDeque<Sample>,
    /// The course up to the first of `recent`.
    earlier: Course,
    /// When the edge first worked. What failed before that during the warm-up is forgotten.
    measured_from: Option<Ms>,
    /// The first failure that was excused since a try last worked.
    excused_since: Option<Ms>,
    /// For each recent try whose datagrams arrived: when that was reported, its number, and how many.
    heard: Vec<(Ms, u8, u8)>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Course {
    pub tried_at: Option<Ms>,
    pub worked_at: Option<Ms>,
    /// Since when no try has failed.
    pub working_since: Option<Ms>,
    pub streak: Option<Streak>,
    pub outage_ended_at: Option<Ms>,
}

/// The failures since the last try that worked.
#[derive(Debug, Clone, Copy)]
pub struct Streak {
    pub first: Ms,
    last: Ms,
    failures: u32,
}

/// What decides which tries still count.
#[derive(Clone, Copy)]
pub struct Moment {
    pub now: Ms,
    pub rates_from: Ms,
    /// When an outage last began or ended, on any edge. Older tries may show the state before that.
    pub changed_at: Ms,
}

impl History {
    pub fn new(id: EdgeId) -> Self {
        Self { id, ..Self::default() }
    }

    /// An agent at one of its ends has been replaced.
    pub fn start_afresh(&mut self) {
        *self = Self { total: std::mem::take(&mut self.total), ..Self::new(self.id) };
    }

    /// Returns whether it is the first failure after a try that worked.
    pub fn add(&mut self, sample: Sample, is_warming_up: bool) -> bool {
        let has_failed = sample.tried.has_failed();
        if self.measured_from.is_none() && !has_failed {
            self.measured_from = Some(if is_warming_up { sample.at } else { Ms::MIN });
            self.recent.retain(|_| !is_warming_up);
        }
        if self.measured_from.is_some_and(|from| sample.at <= from)
            && sample.tried.grade != Grade::Clean
            && sample.tried.grade != Grade::CouldNotRun
        {
            return false;
        }
        if self.measured_from.is_some() || !is_warming_up {
            self.count(&sample);
        }
        if sample.tried.grade == Grade::CouldNotRun {
            return false;
        }
        let is_new_failure = has_failed && self.recent.back().is_some_and(|last| !last.tried.has_failed());
        self.recent.insert(self.recent.partition_point(|earlier| earlier.at <= sample.at), sample);
        is_new_failure
    }

    pub fn add_heard(&mut self, at: Ms, number: u8, datagrams: u8) {
        self.heard.push((at, number, datagrams));
    }

    /// Forgets the tries since `from` that are not clean, and for which `is_excused` holds. It is not asked about an
    /// edge that has only failed for a long time.
    pub fn drop_if(&mut self, from: Ms, mut is_excused: impl FnMut(&Sample) -> bool) {
        let last_worked = self.recent.iter().rfind(|sample| !sample.tried.has_failed());
        let worked_at = last_worked.map(|sample| sample.at).or(self.earlier.worked_at);
        self.excused_since.take_if(|since| Some(*since) <= worked_at);
        self.recent.retain(|sample| {
            let is_too_long = self.excused_since.is_some_and(|since| sample.at - since > LONGEST_EXCUSE);
            if sample.at < from || sample.tried.grade == Grade::Clean || is_too_long || !is_excused(sample) {
                return true;
            }
            if sample.tried.has_failed() {
                self.excused_since.get_or_insert(sample.at);
            } else {
                self.excused_since = None;
            }
            false
        });
    }

    pub fn is_refused(&self) -> bool {
        let failure = self.recent.back().and_then(|last| last.tried.failure.as_ref());
        failure.is_some_and(|failure| failure.class == ErrorClass::Refused)
    }

    pub fn is_measured(&self) -> bool {
        self.measured_from.is_some()
    }

    /// Also forgets the tries that no later moment needs.
    pub fn course_at(&mut self, now: Ms) -> Course {
        while self.recent.get(1).is_some_and(|next| next.at <= now)
            && let Some(old) = self.recent.pop_front_if(|oldest| oldest.at < now - RATE_WINDOW)
        {
            self.earlier.advance(&old);
        }
        self.heard.retain(|(at, ..)| *at >= now - RATE_WINDOW);
        // One slow try brings forty more. Sooner or later that happens to every edge, so their room is given back.
        if self.recent.capacity() > 4 * self.recent.len() {
            self.recent.shrink_to_fit();
        }
        if self.heard.is_empty() {
            self.heard.shrink_to_fit();
        }
        let mut course = self.earlier;
        self.until(now).for_each(|sample| course.advance(sample));
        course
    }

    pub fn tally_at(&self, course: &Course, moment: Moment) -> Tally {
        let Moment { now, rates_from, changed_at } = moment;
        let is_current = course.tried_at.is_some_and(|at| at >= changed_at.min(now - JUST_NOW));
        let streak_from = course.streak.map_or(Ms::MAX, |streak| streak.first);
        let window_from =
            [now - RATE_WINDOW, rates_from, self.rates_from].into_iter().chain(course.outage_ended_at);
        let window_from = if course.outage().is_some() { Ms::MAX } else { window_from.max().unwrap_or(now) };
        let is_failing = is_current && course.is_failing(now);

        // Failures that may be the start of an outage are no evidence of a rate.
        let mut tally = Tally::default();
        for sample in self.until(now) {
            let is_in_streak = sample.at >= streak_from && sample.tried.has_failed();
            match is_in_streak {
                true if is_failing => tally.in_outage += 1,
                false if sample.at >= window_from => {}
                _ => continue,
            }
            self.count_in(&mut tally, sample);
        }
        tally.state = match course.outage() {
            _ if !is_current => State::NotRun,
            Some(_) => State::Failed,
            None if is_failing => State::Suspect,
            None => State::Ok,
        };
        if let Some((problem, outage)) = tally.problem.as_mut().zip(course.outage()) {
            problem.longest_outage = outage.failures;
            // A path that once worked is not blocked on purpose.
            tally.observations += u32::from(course.worked_at.is_some());
        }
        tally
    }

    fn until(&self, now: Ms) -> impl Iterator<Item = &Sample> {
        self.recent.iter().take_while(move |sample| sample.at <= now)
    }

    fn count(&mut self, sample: &Sample) {
        self.total.count(&sample.tried, sample.at / 1_000);
        if self.total.latencies.len() > KEPT_LATENCIES {
            self.total.latencies.swap_remove(fastrand::usize(..=KEPT_LATENCIES));
        }
        if self.total.observations > 0 {
            self.total.state = self.total.state.max(State::Ok);
        }
        self.last_latency_us = sample.tried.latency_us.or(self.last_latency_us);
    }

    fn count_in(&self, tally: &mut Tally, Sample { at, number, tried }: &Sample) {
        tally.count(tried, at / 1_000);
        if let Some(problem) = tally.problem.as_mut().filter(|_| tried.lost_datagrams > 0) {
            let own = self.heard.iter().filter(|(_, of, _)| of == number);
            let arrived: u32 = own.map(|(.., datagrams)| u32::from(*datagrams)).sum();
            let echoed = u32::from(DATAGRAMS_PER_TRY - tried.lost_datagrams);
            problem.lost_echoes += arrived.saturating_sub(echoed).min(tried.lost_datagrams.into());
        }
    }
}

impl Course {
    pub fn outage(&self) -> Option<Streak> {
        self.streak.filter(|it| it.failures as usize >= OUTAGE_TRIES && it.last - it.first >= LEAST_OUTAGE)
    }

    /// Whether it has failed, and has not just been seen to work.
    pub fn is_failing(&self, now: Ms) -> bool {
        self.outage().is_some()
            || self.streak.is_some() && self.worked_at.is_none_or(|at| at < now - JUST_NOW)
    }

    fn advance(&mut self, Sample { at, tried, .. }: &Sample) {
        self.tried_at = Some(*at);
        if tried.has_failed() {
            let Streak { first, failures, .. } =
                self.streak.unwrap_or(Streak { first: *at, last: *at, failures: 0 });
            self.streak = Some(Streak { first, last: *at, failures: failures + 1 });
            return;
        }
        self.outage_ended_at = self.outage().map(|_| *at).or(self.outage_ended_at);
        self.working_since =
            self.streak.take().map(|it| it.last.midpoint(*at)).or(self.working_since).or(Some(*at));
        self.worked_at = Some(*at);
    }
}

/// Adds up tries that arrived too late to be judged at their time.
pub fn tally_of(mut samples: Vec<Sample>) -> Tally {
    samples.sort_by_key(|sample| sample.at);
    let mut tally = Tally::default();
    for alike in samples.chunk_by(|a, b| a.tried.has_failed() && b.tried.has_failed()) {
        let mut course = Course::default();
        for sample in alike {
            course.advance(sample);
            tally.count(&sample.tried, sample.at / 1_000);
            tally.set_ongoing(sample.tried.grade >= Grade::Slow);
        }
        tally.in_outage += course.outage().map_or(0, |outage| outage.failures);
        if let Some((problem, outage)) = tally.problem.as_mut().zip(course.outage()) {
            problem.longest_outage = problem.longest_outage.max(outage.failures);
        }
    }
    tally.state = if tally.in_outage > 0 { State::Failed } else { State::Ok };
    tally
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_for_a_burst_of_tries_is_given_back() {
        let mut history = History::new(0);
        for at in (0..40).map(|number| number * 250) {
            history.add(Sample { at, number: 0, tried: Try::clean(None) }, false);
            history.add_heard(at, 0, DATAGRAMS_PER_TRY);
        }
        history.course_at(10_000 + RATE_WINDOW);
        assert!(history.recent.capacity() <= 4 && history.heard.capacity() == 0);
    }
}
