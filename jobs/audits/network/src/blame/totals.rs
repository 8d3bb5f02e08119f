//! The tries of several edges, added up for a finding's message and severity.

use std::collections::BTreeMap;

use keelwatch_results::{
    network::{Check, Latency},
    text::{self, count},
};

use crate::{
    model::{EdgeRef, Sweep},
    rate::Rate,
    sweep::DATAGRAMS_PER_TRY,
    tally::Tally,
};

/// The edges of one fault are alike, so the latencies of some of them are enough.
const MAX_LATENCIES: usize = 20_000;

#[derive(Debug, Default)]
pub struct Totals(BTreeMap<Check, CheckTotals>);

#[derive(Debug, Default)]
struct CheckTotals {
    tries: u32,
    failed_outright: u32,
    in_outage: u32,
    retried: u32,
    slow: u32,
    lost_datagrams: u32,
    latencies: Vec<u32>,
}

impl Totals {
    pub fn of(sweep: &Sweep, edges: &[EdgeRef]) -> Self {
        let mut totals = Self::default();
        edges.iter().for_each(|at| totals.add(sweep.jobs[at.0].check, sweep.tally(*at)));
        totals
    }

    pub fn add(&mut self, check: Check, tally: &Tally) {
        // Both make connections.
        let sum = self.0.entry(if check == Check::Https { Check::Tcp } else { check }).or_default();
        sum.tries += tally.observations;
        sum.failed_outright += tally.failed_outright();
        sum.in_outage += tally.in_outage;
        sum.retried += tally.retried;
        sum.slow += tally.slow;
        sum.lost_datagrams += tally.problem.as_ref().map_or(0, |problem| problem.lost_datagrams);
        if sum.latencies.len() < MAX_LATENCIES {
            sum.latencies.extend(&tally.latencies);
        }
    }

    /// The share of the connections and lookups that failed, which is what applications see as errors.
    pub fn error_share(&self) -> f64 {
        self.share_of(|sum| sum.failed_outright)
    }

    /// As `error_share`, with those that needed a retry.
    pub fn loss_share(&self) -> f64 {
        self.share_of(|sum| sum.failed_outright + sum.retried)
    }

    /// Estimates the chance that one try of this check fails outside an outage.
    pub fn chance_of_failure(&self, check: Check) -> f64 {
        let chance = |sum: &CheckTotals| {
            Rate { hits: sum.failed_outright - sum.in_outage, tries: sum.tries - sum.in_outage }.share()
        };
        self.0.get(&check).map_or(0.0, chance)
    }

    pub fn has_lost_packets(&self) -> bool {
        let lost: u32 = self.0.values().map(|sum| sum.retried + sum.lost_datagrams).sum();
        lost * 5 > self.0.values().map(|sum| sum.failed_outright).sum()
    }

    /// Returns text such as "Of 120 connections, 58 failed (48%); of 900 datagrams, 45 got lost (5.0%)".
    pub fn describe(&self) -> String {
        let parts = self.0.iter().filter_map(|(check, sum)| sum.describe(*check));
        Vec::from_iter(parts).join("; ").replacen("of", "Of", 1)
    }

    fn share_of(&self, hits: impl Fn(&CheckTotals) -> u32) -> f64 {
        let shares = [Check::Tcp, Check::Dns].into_iter().filter_map(|check| self.0.get(&check));
        shares.map(|sum| Rate { hits: hits(sum), tries: sum.tries }.share()).fold(0.0, f64::max)
    }
}

impl CheckTotals {
    fn describe(&self, check: Check) -> Option<String> {
        let datagrams = u32::from(DATAGRAMS_PER_TRY);
        let (noun, each, lost) = match check {
            Check::Udp => ("datagram", datagrams, (self.lost_datagrams, "got lost")),
            Check::Ping => ("ping", 1, (self.failed_outright, "got lost")),
            Check::Dns => ("lookup", 1, (self.failed_outright, "failed")),
            Check::Tcp | Check::Https => ("connection", 1, (self.failed_outright, "failed")),
        };
        let all = self.tries * each;
        let kinds = [lost, (self.retried, "needed a retry"), (self.slow * each, "took too long")];
        let part = |(hits, what): (u32, &str)| {
            let percent = Rate { hits, tries: all }.share() * 100.0;
            format!("{hits} {what} ({percent:.*}%)", usize::from(percent < 9.95))
        };
        let parts: Vec<_> = kinds.into_iter().filter(|(hits, _)| *hits > 0).map(part).collect();
        let latency =
            Latency::of(self.latencies.clone()).filter(|_| (self.retried + self.slow) * 10 > self.tries);
        let latency = latency.map(|us| {
            format!(
                ", with a median of {} and a 95th percentile of {}",
                text::latency(us.median),
                text::latency(us.p95)
            )
        });
        let all = count(all as usize, noun);
        (!parts.is_empty())
            .then(|| format!("of {all}, {}{}", parts.join(" and "), latency.unwrap_or_default()))
    }
}
