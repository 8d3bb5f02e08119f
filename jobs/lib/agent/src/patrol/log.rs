//! The observations that the coordinator has not confirmed yet. It does no I/O.

use std::collections::VecDeque;

use super::Observation;

/// About half an hour of a healthy network.
const CAPACITY: usize = 20_000;
const MAX_IN_A_REPORT: usize = 4_000;

#[derive(Default)]
pub struct Log {
    kept: VecDeque<Observation>,
    /// How many observations came before those that are kept.
    forgotten: u64,
    /// Observations before this time were dropped for lack of room.
    complete_from_ms: u64,
}

pub struct Unconfirmed {
    pub observations: Vec<Observation>,
    pub count: u64,
    pub covers_ms: [u64; 2],
}

impl Log {
    pub fn push(&mut self, observation: Observation) {
        if self.kept.len() == CAPACITY
            && let Some(oldest) = self.kept.pop_front()
        {
            self.forgotten += 1;
            self.complete_from_ms = oldest.at_ms();
        }
        self.kept.push_back(observation);
    }

    /// Forgets the first `confirmed` observations that were ever made, and returns the next ones.
    pub fn after(&mut self, confirmed: u64, now_ms: u64) -> Unconfirmed {
        let done = (confirmed.saturating_sub(self.forgotten) as usize).min(self.kept.len());
        self.kept.drain(..done);
        self.kept.shrink_to(2 * self.kept.len() + 64);
        self.forgotten += done as u64;
        let observations: Vec<_> = self.kept.iter().take(MAX_IN_A_REPORT).cloned().collect();
        let until_ms = self.kept.get(MAX_IN_A_REPORT).map_or(now_ms, Observation::at_ms);
        Unconfirmed {
            count: self.forgotten + observations.len() as u64,
            observations,
            covers_ms: [self.complete_from_ms, until_ms],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_confirmed_is_sent_again_and_what_is_dropped_is_not_claimed() {
        let mut log = Log::default();
        (0..10).for_each(|at| log.push(Observation::Clean(0, at, None)));
        for (confirmed, left) in [(0, 10), (0, 10), (4, 6), (10, 0)] {
            let sent = log.after(confirmed, 10);
            assert_eq!((sent.observations.len(), sent.count, sent.covers_ms), (left, 10, [0, 10]));
        }
        (10..30_010).for_each(|at| log.push(Observation::Clean(0, at, None)));
        let sent = log.after(10, 40_000);
        assert_eq!((sent.count, sent.covers_ms), (14_010, [10_009, 14_010]));
    }
}
