//! Tells a fault's failure rate from noise, by comparing likelihoods.

use std::ops::{Add, AddAssign, Sub};

use keelwatch_results::network::Check;

use crate::tally::Tally;

/// A fault must explain the tries e^7, or about 1,100, times better than noise does.
const EVIDENCE: f64 = 7.0;
const CHECKS: [Check; 5] = [Check::Tcp, Check::Udp, Check::Ping, Check::Https, Check::Dns];

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Rate {
    pub hits: u32,
    pub tries: u32,
}

/// What counts as a hit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Measure {
    /// A try that failed, needed a retry or lost a datagram. Outages are left out, since they are no rate.
    Loss,
    Slowness,
}

/// The rates of several edges. Checks are kept apart, because one fault hits each at a different rate.
#[derive(Debug, Clone, Copy, Default)]
pub struct Pooled([Rate; CHECKS.len()]);

/// The more suspects there are, the likelier it is that one of them looks bad by chance.
pub fn needed_evidence(suspects: usize) -> f64 {
    EVIDENCE + (suspects.max(1) as f64).ln()
}

impl Rate {
    pub fn share(self) -> f64 {
        f64::from(self.hits) / f64::from(self.tries.max(1))
    }

    /// Returns the log of how much better its own rate explains the tries than `noise` does.
    pub fn evidence(self, noise: f64) -> f64 {
        let share = self.share();
        if share <= noise {
            return 0.0;
        }
        let misses = self.tries - self.hits;
        let of_misses =
            if misses == 0 { 0.0 } else { f64::from(misses) * ((1.0 - share) / (1.0 - noise)).ln() };
        f64::from(self.hits) * (share / noise).ln() + of_misses
    }
}

impl Measure {
    pub const ALL: [Self; 2] = [Self::Loss, Self::Slowness];

    pub fn of(self, tally: &Tally) -> Rate {
        let lost = tally.failed + tally.retried;
        match self {
            Self::Loss => Rate { hits: lost - tally.in_outage, tries: tally.observations - tally.in_outage },
            Self::Slowness => Rate { hits: tally.slow, tries: tally.observations - lost },
        }
    }

    /// The share of tries that may be hits on a healthy network.
    pub fn noise(self, check: Check) -> f64 {
        match (self, check) {
            // This is one round trip in 200. A UDP try has five, and a lookup at least two.
            (Self::Loss, Check::Tcp | Check::Ping | Check::Https) => 0.005,
            (Self::Loss, Check::Udp) => 0.025,
            (Self::Loss, Check::Dns) => 0.01,
            (Self::Slowness, Check::Tcp) => 0.1,
            // The agent times these itself, so a busy node makes some of them slow.
            (Self::Slowness, _) => 0.5,
        }
    }
}

impl Pooled {
    pub fn add(&mut self, check: Check, rate: Rate) {
        self.0[check as usize] += rate;
    }

    pub fn evidence(&self, measure: Measure) -> f64 {
        CHECKS.iter().map(|check| self.0[*check as usize].evidence(measure.noise(*check))).sum()
    }

    /// Returns the evidence that this part of `whole` has a higher rate than the rest of it.
    pub fn stands_out_from(&self, whole: &Self, measure: Measure) -> f64 {
        let contrast = |check: &Check| {
            let noise = measure.noise(*check);
            let part = self.0[*check as usize];
            let whole = whole.0[*check as usize];
            let rest = whole - part;
            match part.share() > rest.share() {
                true => part.evidence(noise) + rest.evidence(noise) - whole.evidence(noise),
                false => 0.0,
            }
        };
        CHECKS.iter().map(contrast).sum()
    }
}

impl AddAssign for Rate {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Add for Rate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { hits: self.hits + other.hits, tries: self.tries + other.tries }
    }
}

impl Sub for Rate {
    type Output = Self;

    fn sub(self, part: Self) -> Self {
        Self { hits: self.hits - part.hits, tries: self.tries - part.tries }
    }
}

impl Add for Pooled {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] + other.0[index]))
    }
}

impl Sub for Pooled {
    type Output = Self;

    fn sub(self, part: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] - part.0[index]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_lost_connections_are_noise_and_a_steady_share_is_not() {
        for (hits, tries, is_fault) in
            [(1, 1, false), (2, 50, false), (40, 10_000, false), (3, 3, true), (6, 12, true), (10, 200, true)]
        {
            let evidence = Rate { hits, tries }.evidence(Measure::Loss.noise(Check::Tcp));
            assert_eq!(evidence >= needed_evidence(10), is_fault, "{hits} of {tries}: {evidence}");
        }
    }
}
