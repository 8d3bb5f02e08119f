//! One round, as passes over the edges that still need tries. It does no I/O, so the tests can simulate it.

use std::{collections::HashSet, time::Duration};

use keelwatch_results::network::{Check, ErrorClass, Network};

use super::{
    effort,
    repeats::{self, MAX_REPEATS, PATIENCE, StarvedHosts, Waits, is_certain_loss},
    warm_up::WarmUp,
};
use crate::{
    model::{AGENTS_SERVICE, API_INTERNAL, CLUSTER_DNS, Destinations, EdgeRef, End, HostId, Mesh, Sweep},
    tally::{Grade, OUTAGE_TRIES, Try, passes},
};

/// Several, so that an edge which loses half of its connections is soon seen to work.
const WARM_UP_TRIES: usize = 3;

pub struct Round {
    pub edges: Vec<EdgeRound>,
    pub starved: StarvedHosts,
    first_tries: Vec<usize>,
    warm_up: WarmUp,
    /// The number of the next pass to be recorded.
    pub pass: u16,
    pass_at: Duration,
}

pub struct EdgeRound {
    pub at: EdgeRef,
    pub tries: Vec<Try>,
    /// It is an edge of a new pod, and has not worked yet.
    is_starting: bool,
    repeats: u8,
    /// How many tries the next pass makes in place of the last one's, which were set aside.
    tries_to_repeat: usize,
}

/// What an edge waits for to start up. Once TCP works over a route, all other checks on it are measured.
#[derive(PartialEq, Eq, Hash)]
enum Route<'a> {
    ToAgent(End, Mesh, HostId),
    /// The endpoint's subject, and its name if that has an address of its own.
    ToEndpoint(End, &'a str, Option<&'a str>),
}

impl Round {
    /// The edges of `new_agents` are excused for up to `warm_up`, until they first work.
    pub fn new(sweep: &Sweep, jobs: &[usize], new_agents: &HashSet<End>, warm_up: Duration) -> Self {
        let all = jobs.iter().flat_map(|job| (0..sweep.jobs[*job].edges.len()).map(|edge| (*job, edge)));
        let begin = |at: EdgeRef| {
            let (job, edge) = sweep.edge(at);
            let mut ends =
                job.mesh().map(|to| (edge.dest, to.network)).into_iter().chain([(edge.src, job.from)]);
            let is_starting = ends.any(|end| new_agents.contains(&end));
            EdgeRound { at, tries: Vec::new(), is_starting, repeats: 0, tries_to_repeat: 0 }
        };
        Self {
            edges: all.map(begin).collect(),
            starved: StarvedHosts::default(),
            first_tries: sweep.jobs.iter().map(effort::first_tries).collect(),
            warm_up: WarmUp::new(warm_up, new_agents.iter().copied()),
            pass: 0,
            pass_at: Duration::ZERO,
        }
    }

    /// Returns the next pass as positions in `edges`, one for each try. The round is over when it is empty.
    pub fn next_pass(
        &mut self,
        sweep: &Sweep,
        can_probe: impl Fn(&End) -> bool,
        now: Duration,
    ) -> Vec<usize> {
        self.warm_up.stop_waiting_for(|agent| !can_probe(agent));
        let lossy =
            effort::clearly_lossy_hosts(sweep, self.edges.iter().map(|edge| (edge.at, &edge.tries[..])));
        let open = self.edges.iter().enumerate().filter(|(_, edge)| can_probe(&sweep.source(edge.at)));
        let mut wanted: Vec<_> = open
            .map(|(index, edge)| (index, self.wanted(sweep, edge, &lossy, now)))
            .filter(|(_, tries)| *tries > 0)
            .collect();
        let further = wanted.iter_mut().filter(|(index, _)| self.edges[*index].has_been_tried());
        effort::share_out(sweep, further.map(|(index, tries)| (self.edges[*index].at, tries)));
        self.warm_up.begin_pass(now);
        self.pass_at = now;

        // The edges take turns, so that no destination gets a burst.
        let mut pass = Vec::new();
        while !wanted.is_empty() {
            wanted.retain_mut(|(index, tries)| {
                pass.push(*index);
                *tries -= 1;
                *tries > 0
            });
        }
        // The costly checks come last, or the agents would time their own queues.
        pass.sort_by_key(|index| match sweep.jobs[self.edges[*index].at.0].check {
            Check::Udp | Check::Ping | Check::Dns => 0,
            Check::Tcp => 1,
            Check::Https => 2,
        });
        pass
    }

    /// The timeout of the next pass.
    pub fn timeout(&self, usual: Duration) -> Duration {
        if self.edges.iter().any(|edge| edge.tries_to_repeat > 0) { usual * PATIENCE } else { usual }
    }

    /// Takes in a pass's tries, and notes in `sweep` how long the warm-up has taken.
    pub fn record(&mut self, sweep: &mut Sweep, tries: impl Iterator<Item = (usize, Try)>) {
        self.edges.iter_mut().for_each(|edge| edge.tries_to_repeat = 0);
        let mut started = Vec::new();
        for (index, tried) in tries {
            let edge = &mut self.edges[index];
            if tried.grade == Grade::CouldNotRun {
                edge.is_starting = false;
            } else if got_through(&tried) && std::mem::take(&mut edge.is_starting) {
                started.push(edge.at);
            }
            edge.tries.push(Try { pass: self.pass, ..tried });
        }
        if self.pass == 1 {
            let is_udp = |edge: &&mut EdgeRound| sweep.jobs[edge.at.0].check == Check::Udp;
            self.edges
                .iter_mut()
                .filter(is_udp)
                .filter(|edge| edge.woke_up())
                .for_each(EdgeRound::start_afresh);
        }
        if !started.is_empty() {
            self.start_measuring(sweep, &started);
            self.note_warm_up(sweep, &started);
        }
        self.pass = self.pass.saturating_add(1);
    }

    /// Sets an edge's part of the recorded pass aside, to be made again, if an agent's wait for a CPU explains it.
    /// Its clean tries go too, or they would dilute a real rate of loss.
    pub fn repeat_starved_edges(&mut self, sweep: &Sweep, waits: &Waits, timeout: Duration) {
        let pass = self.pass - 1;
        let faulty_routes = self.routes_with_certain_loss(sweep, timeout);
        for edge in &mut self.edges {
            let latest = &edge.tries[edge.tries.partition_point(|tried| tried.pass < pass)..];
            let starved = repeats::starved_agent(sweep, edge.at, latest, waits, timeout);
            let Some((host, _)) = starved.filter(|_| !faulty_routes.contains(&Route::of(sweep, edge.at)))
            else {
                continue;
            };
            if edge.repeats == MAX_REPEATS {
                self.starved.counted.insert(host);
                continue;
            }
            self.starved.repeated.insert(host);
            edge.repeats += 1;
            // A lost try earns an edge more tries, so that a repeat is less likely than the pass to miss a real loss.
            let for_a_rate =
                if edge.is_starting { 0 } else { effort::rate_tries(sweep.jobs[edge.at.0].check) };
            edge.tries_to_repeat = latest.len().max(for_a_rate);
            edge.tries.retain(|tried| tried.pass < pass || is_certain_loss(tried, timeout));
        }
    }

    /// The routes that lost tries which no wait explains. One such try may be noise, and many networks filter pings.
    fn routes_with_certain_loss<'a>(&self, sweep: &'a Sweep, timeout: Duration) -> HashSet<Route<'a>> {
        let edges = self.edges.iter().filter(|edge| sweep.jobs[edge.at.0].check != Check::Ping);
        let tries = edges.flat_map(|edge| edge.tries.iter().map(|tried| (edge.at, tried)));
        let routes =
            tries.filter(|(_, tried)| is_certain_loss(tried, timeout)).map(|(at, _)| Route::of(sweep, at));
        let mut once = HashSet::new();
        routes.filter_map(|route| once.replace(route)).collect()
    }

    /// `started` are the edges that worked for the first time in this pass.
    fn start_measuring(&mut self, sweep: &Sweep, started: &[EdgeRef]) {
        // A ping can get through before the policy that opens the agents' port is in place.
        let opens_its_route =
            |(job, _): &EdgeRef| sweep.jobs[*job].mesh().is_none() || sweep.jobs[*job].check == Check::Tcp;
        let (opening, alone): (HashSet<_>, HashSet<_>) = started.iter().copied().partition(opens_its_route);
        let open_routes: HashSet<_> = opening.into_iter().map(|at| Route::of(sweep, at)).collect();
        // The agents' Service leads to every pod, so its failures so far may be those of a pod that was starting.
        let to_pods =
            started.iter().filter(|at| sweep.jobs[at.0].mesh().is_some_and(|to| to.network == Network::Pod));
        let reached_more_pods: HashSet<_> = to_pods.map(|at| sweep.source(*at)).collect();
        for edge in &mut self.edges {
            let is_to_agents = sweep.target(edge.at).is_some_and(|to| to.subject == AGENTS_SERVICE);
            if open_routes.contains(&Route::of(sweep, edge.at))
                || alone.contains(&edge.at)
                || is_to_agents && !edge.is_starting && reached_more_pods.contains(&sweep.source(edge.at))
            {
                edge.start_afresh();
            }
        }
    }

    fn note_warm_up(&mut self, sweep: &mut Sweep, started: &[EdgeRef]) {
        for at in started {
            let source @ (host, _) = sweep.source(*at);
            if self.warm_up.improved(source) && self.pass > 0 {
                sweep.hosts[host as usize].warm_up = Some(self.pass_at);
            }
        }
        if self.pass > 0 {
            sweep.warm_up = self.pass_at;
        }
    }

    /// How many new agents have no network yet, after the first pass.
    pub fn offline_agents(&self) -> usize {
        if self.pass == 0 { 0 } else { self.warm_up.offline_agents() }
    }

    fn wanted(&self, sweep: &Sweep, edge: &EdgeRound, lossy: &HashSet<HostId>, now: Duration) -> usize {
        let (job, planned) = sweep.edge(edge.at);
        match (edge.is_starting, edge.tries.is_empty()) {
            _ if edge.tries_to_repeat > 0 => edge.tries_to_repeat,
            (true, true) => (self.first_tries[edge.at.0] / 2).clamp(1, WARM_UP_TRIES),
            // If it never works, these failures are not excused.
            (true, false) => {
                let is_known = passes(&edge.tries).count() >= OUTAGE_TRIES;
                if is_known && !self.warm_up.waits_for(job, planned, now) { 0 } else { WARM_UP_TRIES }
            }
            (false, true) => self.first_tries[edge.at.0],
            (false, false) => {
                let is_rate_known =
                    lossy.contains(&planned.src) || job.mesh().is_some() && lossy.contains(&planned.dest);
                effort::further_tries(job.check, &edge.tries, is_rate_known)
            }
        }
    }
}

impl<'a> Route<'a> {
    fn of(sweep: &'a Sweep, at: EdgeRef) -> Self {
        let (job, edge) = sweep.edge(at);
        let source = sweep.source(at);
        match &job.to {
            Destinations::Hosts(mesh) => Self::ToAgent(source, *mesh, edge.dest),
            Destinations::Endpoints(targets) => {
                let target = &targets[edge.dest as usize];
                let shares_an_address = target.backend_subject.is_none()
                    && [API_INTERNAL, CLUSTER_DNS].contains(&&*target.subject);
                Self::ToEndpoint(source, &target.subject, (!shares_an_address).then_some(&target.name))
            }
        }
    }
}

impl EdgeRound {
    fn has_been_tried(&self) -> bool {
        !self.tries.is_empty() || self.tries_to_repeat > 0
    }

    /// The kernel answers connections and pings, but the agent itself echoes datagrams, and it can be too busy for that
    /// in its first moments. A real outage in that pass still shows in the other checks.
    fn woke_up(&self) -> bool {
        let mut passes = passes(&self.tries);
        passes.next().is_some_and(|first| first.iter().any(Try::has_failed))
            && passes.next().is_some_and(|second| second.iter().all(|tried| tried.grade < Grade::Lossy))
    }

    fn start_afresh(&mut self) {
        self.is_starting = false;
        self.tries.clear();
    }
}

/// A network that is still coming up cannot cause a stalled payload, a bad certificate or a wrong answer.
fn got_through(tried: &Try) -> bool {
    use ErrorClass::*;
    let is_cut = |class| {
        matches!(class, Timeout | Refused | Unreachable | Reset | Blocked | NoAnswer | WrongPeer | Loss | Dns)
    };
    !tried.has_failed() || tried.failure.as_ref().is_none_or(|failure| !is_cut(failure.class))
}
