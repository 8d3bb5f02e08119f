//! Decides which passes to make again because an agent had to wait for a CPU. It does no I/O.
//!
//! A pass is replaced and never just left out, and the last repeat counts whatever it shows. So a busy node cannot
//! hide a steady fault.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keelwatch_results::text::some_of;

use crate::{
    model::{EdgeRef, End, HostId, Sweep},
    starvation::{agents_on_edge, least_wait},
    tally::{Grade, Try},
};

/// For one edge in one round.
pub const MAX_REPEATS: u8 = 3;
/// A pass with repeats has this many times the timeout. A lost packet stays lost, but a late one arrives.
pub const PATIENCE: u32 = 2;

/// How long each agent waited for a CPU.
pub type Waits = BTreeMap<End, Duration>;

/// The hosts whose agents' waits explained a bad pass.
#[derive(Default)]
pub struct StarvedHosts {
    pub repeated: BTreeSet<HostId>,
    /// No repeat was left, so the pass counted.
    pub counted: BTreeSet<HostId>,
}

/// An agent that was not read both times has no known wait, and so excuses nothing.
pub fn waits_between(before: &Waits, after: &Waits) -> Waits {
    let since = |(agent, total): (&End, &Duration)| Some((*agent, total.checked_sub(*before.get(agent)?)?));
    after.iter().filter_map(since).collect()
}

/// Returns the agent whose wait explains what went wrong in this pass of an edge, if there is one.
pub fn starved_agent(
    sweep: &Sweep,
    at: EdgeRef,
    pass: &[Try],
    waits: &Waits,
    timeout: Duration,
) -> Option<End> {
    let needed = wait_that_explains(pass, timeout)?;
    let known =
        agents_on_edge(sweep, at, waits.keys().copied()).filter_map(|end| Some((*waits.get(&end)?, end)));
    known.max().filter(|(waited, _)| *waited >= needed).map(|(_, agent)| agent)
}

/// Whether the try was lost in a way that no wait explains. Such a try is never set aside.
pub fn is_certain_loss(tried: &Try, timeout: Duration) -> bool {
    tried.grade >= Grade::Retried && least_wait(tried, timeout).is_none()
}

/// A wait must explain each loss that is not certain. Slow tries matter only if they are most of the pass, since
/// fewer are noise.
fn wait_that_explains(pass: &[Try], timeout: Duration) -> Option<Duration> {
    let lost = pass.iter().filter(|tried| tried.grade >= Grade::Retried);
    lost.filter_map(|tried| least_wait(tried, timeout)).max().or_else(|| {
        let slow = pass.iter().filter(|tried| tried.grade == Grade::Slow);
        let is_mostly_slow = slow.clone().count() * 2 > pass.len();
        slow.filter_map(|tried| least_wait(tried, timeout)).min().filter(|_| is_mostly_slow)
    })
}

impl StarvedHosts {
    pub fn add(&mut self, other: Self) {
        self.repeated.extend(other.repeated);
        self.counted.extend(other.counted);
    }

    pub fn note(&self, sweep: &Sweep) -> Option<String> {
        let names =
            |hosts: &BTreeSet<HostId>| some_of(&Vec::from_iter(hosts.iter().map(|id| sweep.name(*id))));
        if !self.counted.is_empty() {
            Some(format!(
                "Agents had to wait for a CPU on {}, even when their probes were repeated. That can look like loss, \
                 latency or no response. Raise their CPU request to rule it out.",
                names(&self.counted)
            ))
        } else if !self.repeated.is_empty() {
            Some(format!(
                "Agents had to wait for a CPU on {}, so slow or unanswered probes were repeated.",
                names(&self.repeated)
            ))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use keelwatch_results::network::{ErrorClass, Network};

    use super::*;

    #[test]
    fn a_wait_explains_a_pass_only_if_it_explains_each_late_try_or_most_tries_are_slow() {
        let one = |letter| match letter {
            '.' => Try::clean(Some(5)),
            's' => Try { latency_us: Some(200_000), ..Try::graded(Grade::Slow, ErrorClass::Slow, "") },
            'l' => Try::graded(Grade::Lossy, ErrorClass::Loss, ""),
            'n' => Try::graded(Grade::Failed, ErrorClass::NoAnswer, ""),
            'r' => Try::graded(Grade::Retried, ErrorClass::Retried, ""),
            _ => Try::graded(Grade::Failed, ErrorClass::Timeout, ""),
        };
        for (letters, expected_ms) in [
            ("....", None),
            ("ss..", None),
            ("sss.", Some(100)),
            ("sssl", Some(250)),
            ("l.n.", Some(500)),
            ("nnnr", Some(500)),
            ("xxrs", None),
        ] {
            let needed =
                wait_that_explains(&Vec::from_iter(letters.chars().map(one)), Duration::from_secs(2));
            assert_eq!(needed, expected_ms.map(Duration::from_millis), "{letters}");
        }
    }

    #[test]
    fn only_the_wait_since_the_last_reading_counts() {
        let waits = |seconds: &[(HostId, u64)]| {
            Waits::from_iter(
                seconds.iter().map(|(host, wait)| ((*host, Network::Pod), Duration::from_secs(*wait))),
            )
        };
        let (before, after) = (waits(&[(0, 7), (1, 7), (2, 7)]), waits(&[(0, 9), (1, 1), (3, 9)]));
        assert_eq!(waits_between(&before, &after), waits(&[(0, 2)]));
    }
}
