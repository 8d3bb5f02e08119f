//! Decides how long to wait for edges of new pods and of the new Service that have not worked yet. It does no I/O.

use std::{collections::HashSet, time::Duration};

use crate::model::{AGENTS_SERVICE, Edge, End, Job};

/// The wait ends when no edge has begun to work for this long.
const QUIET_TIME: Duration = Duration::from_secs(6);
/// kube-proxy may be set to apply changes only every 10 s.
const NEW_SERVICE_TIME: Duration = Duration::from_secs(11);

/// Times count from the start of the first pass.
pub struct WarmUp {
    budget: Duration,
    /// The new agents from which nothing has worked yet.
    offline: HashSet<End>,
    /// The start of the last pass in which an edge began to work.
    improved_at: Duration,
    /// The start of the latest pass.
    pass_at: Duration,
}

impl WarmUp {
    pub fn new(budget: Duration, new_agents: impl Iterator<Item = End>) -> Self {
        Self { budget, offline: new_agents.collect(), improved_at: Duration::ZERO, pass_at: Duration::ZERO }
    }

    pub fn begin_pass(&mut self, now: Duration) {
        self.pass_at = now;
    }

    /// Notes that an edge has begun to work. Returns whether it is the first from this source.
    pub fn improved(&mut self, source: End) -> bool {
        self.improved_at = self.pass_at;
        self.offline.remove(&source)
    }

    pub fn stop_waiting_for(&mut self, is_gone: impl Fn(&End) -> bool) {
        self.offline.retain(|agent| !is_gone(agent));
    }

    pub fn offline_agents(&self) -> usize {
        self.offline.len()
    }

    /// Whether an edge that has never worked may still be starting up.
    pub fn waits_for(&self, job: &Job, edge: &Edge, now: Duration) -> bool {
        let far_end = job.mesh().map(|to| (edge.dest, to.network));
        let has_no_network =
            [Some((edge.src, job.from)), far_end].iter().flatten().any(|end| self.offline.contains(end));
        let is_improving = self.improved_at == self.pass_at || now < self.improved_at + QUIET_TIME;
        let is_new_service =
            now < NEW_SERVICE_TIME && job.target(edge).is_some_and(|to| to.subject == AGENTS_SERVICE);
        now < self.budget && (has_no_network || is_improving || is_new_service)
    }
}

#[cfg(test)]
mod tests {
    use keelwatch_results::network::Network::Pod;

    use super::*;
    use crate::blame::simulated::sweep;

    #[test]
    fn only_a_pod_with_no_network_at_all_gets_the_whole_budget() {
        let sweep = sweep(3, 1, &[], 1);
        let job = sweep.jobs.last().unwrap();
        let mut warm_up = WarmUp::new(Duration::from_secs(60), (0..3).map(|host| (host, Pod)));
        warm_up.improved((0, Pod));
        warm_up.improved((1, Pod));
        warm_up.begin_pass(Duration::from_secs(2));
        let waits = |ends: (u32, u32), seconds| {
            let edge = job.edges.iter().find(|edge| (edge.src, edge.dest) == ends).unwrap();
            warm_up.waits_for(job, edge, Duration::from_secs(seconds))
        };
        assert_eq!([waits((0, 1), 5), waits((0, 1), 6)], [true, false]);
        assert_eq!([waits((0, 2), 59), waits((2, 0), 59), waits((2, 0), 60)], [true, true, false]);
    }
}
