//! Leaves out the bad tries that an agent's own wait for a CPU explains. It does no I/O.

use std::collections::{BTreeMap, VecDeque};

use keelwatch_agent::patrol::TICK_MS;
use keelwatch_results::text::{count, some_of};

use super::{Ms, history::Sample, milliseconds, observer::Observer};
use crate::{
    model::{EdgeRef, End},
    starvation::{agents_on_edge, least_wait},
};

/// Agents deliver their observations at most this late.
const KEPT_FOR: Ms = 10 * 60_000;
/// A starved agent is also late to report that, so a try is looked at again for this long.
const LOOK_BACK: Ms = 20_000;

/// When each of one agent's ticks was, and how long it had waited for a CPU before it.
#[derive(Default)]
pub struct Waits(VecDeque<(Ms, Ms)>);

impl Waits {
    pub fn add(&mut self, at: Ms, waited: Ms) {
        self.0.drain(..self.0.partition_point(|(old, _)| *old < at - KEPT_FOR));
        self.0.push_back((at, waited));
    }

    fn during(&self, from: Ms, until: Ms) -> Ms {
        let later = self.0.range(self.0.partition_point(|(at, _)| *at < from)..);
        later
            .take_while(|(at, waited)| at - waited.max(&(TICK_MS as Ms)) <= until)
            .map(|(_, waited)| waited)
            .sum()
    }
}

impl Observer {
    pub fn drop_starved_tries(&mut self, now: Ms) {
        let mut histories = std::mem::take(&mut self.histories);
        let mut dropped = Vec::new();
        for (at, ..) in self.sweep.edges() {
            histories[at.0][at.1].drop_if(now - LOOK_BACK, |sample| {
                self.starved_agent(at, sample)
                    .inspect(|agent| dropped.push(self.place_of(*agent).0))
                    .is_some()
            });
        }
        self.histories = histories;
        dropped.into_iter().for_each(|node| *self.starved_tries.entry(node).or_default() += 1);
    }

    /// Returns the agent whose wait explains this try, if there is one.
    pub fn starved_agent(&self, at: EdgeRef, sample: &Sample) -> Option<End> {
        let timeout = milliseconds(self.options.timeout);
        let least_wait = milliseconds(least_wait(&sample.tried, self.options.timeout)?);
        agents_on_edge(&self.sweep, at, self.site.members.keys().copied()).find(|agent| {
            let contact = self.contacts.by_place.get(&self.place_of(*agent));
            contact.is_some_and(|it| it.waits.during(sample.at, sample.at + timeout) >= least_wait)
        })
    }
}

pub fn note(starved_tries: &BTreeMap<String, usize>) -> Option<String> {
    let nodes = Vec::from_iter(starved_tries.keys());
    (!nodes.is_empty()).then(|| {
        format!(
            "Agents had to wait for a CPU on {}, so {} did not count. Raise their CPU request to see loss and latency \
             at such times.",
            some_of(&nodes),
            count(starved_tries.values().sum(), "slow or unanswered probe")
        )
    })
}
