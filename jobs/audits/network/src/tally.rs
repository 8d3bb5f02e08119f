//! The accumulated results of one edge's probes.

use keelwatch_agent::protocol::ProbeFailure;
use keelwatch_results::network::{EdgeStatus, ErrorClass};

#[derive(Debug, Clone, Default)]
pub struct Tally {
    pub observations: u32,
    pub failed: u32,
    /// The most tries that one round needed.
    pub attempts: u16,
    pub latency_us: Option<u32>,
    pub state: State,
    /// Boxed, since nearly every edge has none.
    pub problem: Option<Box<EdgeProblem>>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    #[default]
    NotRun,
    Ok,
    /// The edge failed, but was not tried often enough to count without other evidence.
    Suspect,
    /// It failed on every try of some round.
    Failed,
}

#[derive(Debug, Clone)]
pub struct EdgeProblem {
    pub failure: ProbeFailure,
    /// Unix seconds of the first and the last error.
    pub between: [i64; 2],
    pub ongoing: bool,
    /// The probe arrived, and it was the answer that was lost.
    pub answer_lost: bool,
    /// The largest payload that passes, and the smallest that stalls.
    pub bracket: Option<(u32, u32)>,
}

/// One try's verdict: its latency, or what was wrong.
pub type TryResult = Result<Option<u32>, ProbeFailure>;

/// Whether the probe got through, although slowly or after a retry.
fn is_mild(class: ErrorClass) -> bool {
    matches!(class, ErrorClass::Slow | ErrorClass::Retried)
}

impl Tally {
    /// Adds one round's tries, which end at the first success. The edge has failed if `enough` tries failed.
    pub fn add_round(&mut self, tries: &[TryResult], enough: usize, now: i64) {
        let failures = || tries.iter().filter_map(|tried| tried.as_ref().err());
        if let Some(failure) = failures().find(|failure| failure.class == ErrorClass::CouldNotRun) {
            return self.note(failure, now);
        }
        let Some(last) = tries.last() else { return };
        self.observations += tries.len() as u32;
        self.failed += failures().filter(|failure| !is_mild(failure.class)).count() as u32;
        let state = match last {
            Ok(latency_us) => {
                self.latency_us = [self.latency_us, *latency_us].into_iter().flatten().min();
                State::Ok
            }
            Err(_) if tries.len() >= enough => State::Failed,
            Err(_) => State::Suspect,
        };
        // One slow try may only mean that the agent was busy. One timeout among slow tries does not mean that
        // the path is down.
        let worth_noting =
            || failures().filter(|failure| state != State::Ok || failure.class != ErrorClass::Slow);
        if let Some(failure) =
            worth_noting().find(|failure| is_mild(failure.class)).or(worth_noting().next_back())
        {
            self.attempts = self.attempts.max(tries.len() as u16);
            if state >= self.state {
                self.note(failure, now);
            }
        }
        if let Some(problem) = &mut self.problem {
            problem.ongoing = state != State::Ok;
        }
        self.state = self.state.max(state);
    }

    pub fn note(&mut self, failure: &ProbeFailure, now: i64) {
        match &mut self.problem {
            Some(problem) => (problem.failure, problem.between[1]) = (failure.clone(), now),
            None => {
                let problem = EdgeProblem {
                    failure: failure.clone(),
                    between: [now; 2],
                    ongoing: true,
                    answer_lost: false,
                    bracket: None,
                };
                self.problem = Some(Box::new(problem));
            }
        }
    }

    pub fn class(&self) -> Option<ErrorClass> {
        self.problem.as_ref().map(|problem| problem.failure.class)
    }

    /// Whether too many first tries failed to be chance, although no round failed completely.
    pub fn is_flaky(&self) -> bool {
        self.state == State::Ok && self.failed >= 3 && self.failed * 20 >= self.observations
    }

    pub fn status(&self) -> EdgeStatus {
        match (self.state, self.class()) {
            (State::NotRun, _) => EdgeStatus::NotRun,
            (_, None) => EdgeStatus::Ok,
            (State::Failed, Some(class)) if !is_mild(class) => EdgeStatus::Failed,
            (State::Suspect, _) if self.failed == self.observations => EdgeStatus::Failed,
            _ => EdgeStatus::Degraded,
        }
    }
}

#[cfg(test)]
mod tests {
    use ErrorClass::*;

    use super::*;

    fn after(rounds: &[&[Option<ErrorClass>]]) -> Tally {
        let mut tally = Tally::default();
        for round in rounds {
            let tries: Vec<TryResult> = round
                .iter()
                .map(|class| class.map_or(Ok(Some(5)), |class| Err(ProbeFailure::new(class, ""))))
                .collect();
            tally.add_round(&tries, 3, 0);
        }
        tally
    }

    #[test]
    fn a_failure_is_believed_only_when_every_try_fails() {
        let recovered = after(&[&[Some(Timeout), Some(Timeout), None]]);
        assert_eq!(
            (recovered.state, recovered.status(), recovered.failed),
            (State::Ok, EdgeStatus::Degraded, 2)
        );
        assert_eq!(after(&[&[Some(Timeout); 3]]).state, State::Failed);
    }

    #[test]
    fn a_lost_dns_query_is_degraded_with_two_attempts() {
        let tally = after(&[&[Some(Retried), None]]);
        assert_eq!((tally.status(), tally.attempts, tally.failed), (EdgeStatus::Degraded, 2, 0));
    }

    #[test]
    fn one_slow_try_leaves_no_trace_and_one_timeout_among_slow_ones_is_not_an_outage() {
        assert_eq!(after(&[&[Some(Slow), None]]).status(), EdgeStatus::Ok);
        assert_eq!(after(&[&[Some(Slow), Some(Slow), Some(Timeout)]]).class(), Some(Slow));
    }

    #[test]
    fn a_failed_round_is_remembered_after_recovery() {
        let tally = after(&[&[Some(Refused); 3], &[Some(Timeout), None]]);
        assert_eq!(
            (tally.state, tally.class(), tally.problem.unwrap().ongoing),
            (State::Failed, Some(Refused), false)
        );
    }

    #[test]
    fn a_probe_that_could_not_run_is_no_observation() {
        let tally = after(&[&[Some(CouldNotRun)]]);
        assert_eq!((tally.status(), tally.observations), (EdgeStatus::NotRun, 0));
    }
}
