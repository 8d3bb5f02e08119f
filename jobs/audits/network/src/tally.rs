//! The accumulated results of one edge's probes.

use keelwatch_agent::protocol::ProbeFailure;
use keelwatch_results::network::{EdgeStatus, ErrorClass};

/// This many failures in a row are an outage, if no later try of the round works.
pub const OUTAGE_TRIES: usize = 3;
/// An outage that ended within its round needs more, because a high rate of loss gives short ones by chance.
const ENDED_OUTAGE_TRIES: usize = 6;
const MAX_LATENCIES: usize = 200;
/// Further failures lengthen the last spell.
const MAX_SPELLS: usize = 60;

#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub observations: u32,
    /// The tries that failed. It includes `lossy` and `in_outage`.
    pub failed: u32,
    /// The UDP tries that lost some of their datagrams, but not all.
    pub lossy: u32,
    pub retried: u32,
    pub slow: u32,
    pub in_outage: u32,
    /// The most tries that one check needed.
    pub attempts: u16,
    /// The lowest latency, and a sample of all of them.
    pub latency_us: Option<u32>,
    pub latencies: Vec<u32>,
    pub state: State,
    /// Boxed, since nearly every edge has none.
    pub problem: Option<Box<EdgeProblem>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    #[default]
    NotRun,
    /// It had no outage. Some of its tries may have failed.
    Ok,
    /// The edge failed, but was not tried often enough to count without other evidence.
    Suspect,
    /// It had an outage.
    Failed,
}

#[derive(Debug, Clone)]
pub struct EdgeProblem {
    pub failure: ProbeFailure,
    /// The worst grade that was seen, which `failure` is an example of.
    grade: Grade,
    /// Unix seconds of the first and the last error.
    pub between: [i64; 2],
    pub ongoing: bool,
    /// Oldest first.
    pub spells: Vec<Spell>,
    has_open_spell: bool,
    /// The most failures in one outage.
    pub longest_outage: u32,
    pub lost_datagrams: u32,
    /// Of those, the ones that arrived, and whose echo was lost.
    pub lost_echoes: u32,
    /// The probe arrived, and it was the answer that was lost.
    pub answer_lost: bool,
    /// The largest payload that passes, and the smallest that stalls.
    pub bracket: Option<(u32, u32)>,
}

/// Tries that were not clean, with no recovery between them.
#[derive(Debug, Clone, Copy)]
pub struct Spell {
    /// Unix seconds of the first and the last.
    pub between: [i64; 2],
    pub tries: u32,
}

/// One connection, lookup or ping, or one burst of datagrams.
#[derive(Debug, Clone)]
pub struct Try {
    /// The tries of one pass are made at the same time.
    pub pass: u16,
    pub grade: Grade,
    pub latency_us: Option<u32>,
    pub lost_datagrams: u8,
    pub failure: Option<Box<ProbeFailure>>,
}

/// From best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Grade {
    Clean,
    CouldNotRun,
    Slow,
    Retried,
    Lossy,
    Failed,
}

impl Try {
    pub fn clean(latency_us: Option<u32>) -> Self {
        Self { pass: 0, grade: Grade::Clean, latency_us, lost_datagrams: 0, failure: None }
    }

    pub fn graded(grade: Grade, class: ErrorClass, detail: impl Into<String>) -> Self {
        Self { grade, failure: Some(Box::new(ProbeFailure::new(class, detail))), ..Self::clean(None) }
    }

    pub fn has_failed(&self) -> bool {
        self.grade == Grade::Failed
    }
}

pub fn passes(tries: &[Try]) -> impl DoubleEndedIterator<Item = &[Try]> {
    tries.chunk_by(|a, b| a.pass == b.pass)
}

/// Returns the number of tries in each outage. An outage is made of passes in which every try failed.
fn outages(tries: &[Try]) -> Vec<usize> {
    let mut outages = Vec::new();
    let mut length = 0;
    for pass in passes(tries) {
        if pass.iter().all(Try::has_failed) {
            length += pass.len();
        } else {
            outages.extend(Some(std::mem::take(&mut length)).filter(|length| *length >= ENDED_OUTAGE_TRIES));
        }
    }
    outages.extend(Some(length).filter(|length| *length >= OUTAGE_TRIES));
    outages
}

impl EdgeProblem {
    fn add_to_spell(&mut self, now: i64) {
        let continues = std::mem::replace(&mut self.has_open_spell, true) || self.spells.len() == MAX_SPELLS;
        match self.spells.last_mut().filter(|_| continues) {
            Some(spell) => *spell = Spell { between: [spell.between[0], now], tries: spell.tries + 1 },
            None => self.spells.push(Spell { between: [now; 2], tries: 1 }),
        }
    }
}

impl Tally {
    pub fn of(tries: &[Try]) -> Self {
        let mut tally = Self::default();
        tally.add_round(tries, 0);
        tally
    }

    pub fn add_round(&mut self, tries: &[Try], now: i64) {
        tries.iter().for_each(|tried| self.count(tried, now));
        let made = tries.iter().filter(|tried| tried.grade != Grade::CouldNotRun).count();
        let Some(problem) = &mut self.problem else {
            self.state = self.state.max(if made > 0 { State::Ok } else { State::NotRun });
            return;
        };
        let outages = outages(tries);
        self.in_outage += outages.iter().sum::<usize>() as u32;
        problem.longest_outage =
            outages.iter().fold(problem.longest_outage, |most, length| most.max(*length as u32));
        self.state = self.state.max(match made {
            0 => return,
            _ if !outages.is_empty() => State::Failed,
            _ if tries.iter().all(Try::has_failed) => State::Suspect,
            _ => State::Ok,
        });
        // A low rate of loss can spare a whole pass, so only an outage is judged by the last one.
        problem.ongoing = match self.state {
            State::Failed => passes(tries).next_back().into_iter().flatten().any(Try::has_failed),
            _ => tries.iter().any(|tried| tried.grade >= Grade::Slow),
        };
        problem.has_open_spell = problem.ongoing;
        let streaks = tries.split(|tried| tried.grade < Grade::Retried).map(<[Try]>::len);
        let attempts = streaks.max().map_or(1, |longest| (longest + 1).min(made));
        self.attempts = self.attempts.max(attempts.try_into().unwrap_or(u16::MAX));
    }

    pub fn count(&mut self, tried: &Try, now: i64) {
        if let Some(failure) = &tried.failure {
            self.note(failure, tried.grade, now).lost_datagrams += u32::from(tried.lost_datagrams);
        }
        self.observations += u32::from(tried.grade != Grade::CouldNotRun);
        self.failed += u32::from(tried.grade >= Grade::Lossy);
        self.lossy += u32::from(tried.grade == Grade::Lossy);
        self.retried += u32::from(tried.grade == Grade::Retried);
        self.slow += u32::from(tried.grade == Grade::Slow);
        let Some(latency_us) = tried.latency_us else { return };
        self.latency_us = Some(self.latency_us.map_or(latency_us, |lowest| lowest.min(latency_us)));
        // Reservoir sampling keeps a long run's memory flat.
        if self.latencies.len() < MAX_LATENCIES {
            self.latencies.push(latency_us);
        } else if let Some(kept) = self.latencies.get_mut(fastrand::usize(..self.observations as usize)) {
            *kept = latency_us;
        }
    }

    /// The edge keeps the latest of its worst failures. A wrong peer is never chance, so nothing replaces it.
    pub fn note(&mut self, failure: &ProbeFailure, grade: Grade, now: i64) -> &mut EdgeProblem {
        let problem = self.problem.get_or_insert_with(|| {
            Box::new(EdgeProblem {
                failure: failure.clone(),
                grade,
                between: [now; 2],
                ongoing: true,
                spells: Vec::new(),
                has_open_spell: false,
                longest_outage: 0,
                lost_datagrams: 0,
                lost_echoes: 0,
                answer_lost: false,
                bracket: None,
            })
        });
        if grade > problem.grade && problem.grade <= Grade::Slow {
            problem.between[0] = now;
        }
        if grade >= problem.grade && problem.failure.class != ErrorClass::WrongPeer {
            problem.failure.clone_from(failure);
            problem.grade = grade;
        }
        if grade >= problem.grade || grade >= Grade::Retried {
            problem.between[1] = now;
        }
        if grade >= Grade::Slow {
            problem.add_to_spell(now);
        }
        problem
    }

    /// For tries that are counted one by one: whether the latest was not clean.
    pub fn set_ongoing(&mut self, is_ongoing: bool) {
        if let Some(problem) = &mut self.problem {
            problem.ongoing = is_ongoing;
            problem.has_open_spell = is_ongoing;
        }
    }

    pub fn class(&self) -> Option<ErrorClass> {
        self.problem.as_ref().map(|problem| problem.failure.class)
    }

    /// The tries in which nothing got through.
    pub fn failed_outright(&self) -> u32 {
        self.failed - self.lossy
    }

    pub fn has_never_worked(&self) -> bool {
        self.observations > 0 && self.failed_outright() == self.observations
    }

    pub fn is_ongoing(&self) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.ongoing)
    }

    /// A few slow tries may only mean that the agent was busy.
    pub fn status(&self) -> EdgeStatus {
        match self.state {
            State::NotRun => EdgeStatus::NotRun,
            State::Failed => EdgeStatus::Failed,
            _ if self.has_never_worked() => EdgeStatus::Failed,
            _ if self.failed + self.retried > 0 || self.slow * 10 > self.observations => EdgeStatus::Degraded,
            _ => EdgeStatus::Ok,
        }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::rate::{Measure, Rate};

    /// A letter for each try, and a space between passes: `.` clean, `s` slow, `r` retried, `x` failed, `?` not run.
    pub fn tries(letters: &str) -> Vec<Try> {
        let one = |letter| match letter {
            '.' => Try::clean(Some(5)),
            's' => Try::graded(Grade::Slow, ErrorClass::Slow, ""),
            'r' => Try::graded(Grade::Retried, ErrorClass::Retried, ""),
            '?' => Try::graded(Grade::CouldNotRun, ErrorClass::CouldNotRun, ""),
            _ => Try::graded(Grade::Failed, ErrorClass::Timeout, ""),
        };
        let passes = letters.split(' ').zip(0..);
        passes
            .flat_map(|(letters, pass)| letters.chars().map(move |letter| Try { pass, ..one(letter) }))
            .collect()
    }

    #[test]
    fn failures_are_an_outage_or_a_rate_and_none_is_lost() {
        use {EdgeStatus::*, State::Ok as NoOutage};
        for (letters, state, status, [hits, of]) in [
            ("x x x", State::Failed, Failed, [0, 0]),
            ("xx", State::Suspect, Failed, [2, 2]),
            ("x.x. xx..", NoOutage, Degraded, [4, 8]),
            ("xxx ....", NoOutage, Degraded, [3, 7]),
            ("xxxxxx ....", State::Failed, Failed, [0, 4]),
            ("..x xx xx", State::Failed, Failed, [1, 3]),
            ("rr rr", NoOutage, Degraded, [4, 4]),
            ("s. ..........", NoOutage, Ok, [0, 12]),
            ("??", State::NotRun, NotRun, [0, 0]),
        ] {
            let tally = Tally::of(&tries(letters));
            let seen = (tally.state, tally.status(), Measure::Loss.of(&tally));
            assert_eq!(seen, (state, status, Rate { hits, tries: of }), "{letters}");
        }
    }

    #[test]
    fn a_lost_dns_query_is_degraded_with_two_attempts() {
        let tally = Tally::of(&tries("r ."));
        assert_eq!((tally.status(), tally.attempts, tally.failed), (EdgeStatus::Degraded, 2, 0));
    }

    #[test]
    fn an_outage_is_remembered_after_recovery() {
        let mut tally = Tally::of(&tries("x x x"));
        tally.add_round(&tries("r. ...."), 9);
        assert_eq!(
            (tally.state, tally.class(), tally.is_ongoing()),
            (State::Failed, Some(ErrorClass::Timeout), false)
        );
    }
}
