//! Runs the real observer and the agents' real schedules against a simulated cluster, on a simulated clock.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use fastrand::Rng;
use keelwatch_agent::{
    patrol::{DueTry, Observation, Report, Schedule},
    protocol::{ProbeFailure, ProbeResult, Reading},
};
use keelwatch_node_jobs::Place;
use keelwatch_results::{
    Finding, Outcome, Scope, Severity,
    network::{Check, ErrorClass, NODE_DOWN, Network},
};

use super::{Ms, contacts::LEAST_GAP, observer::Observer};
use crate::{
    NetworkSettings, Options,
    model::{EdgeRef, End, Gap, GapKind, HostId},
    site::Site,
};

/// The share of packets that a healthy network loses.
const NOISE: f64 = 0.0003;
const TIMEOUT: Ms = 2_000;
/// The node controller marks a node NotReady after this many seconds of silence.
const GRACE_SECONDS: i64 = 45;

#[derive(Debug, Clone, Copy)]
pub enum Trouble {
    Dead(HostId),
    PodsCutOff(HostId),
    /// Packets from the first host to the second are dropped.
    Link(HostId, HostId),
    LossInto(HostId, f64),
    /// Pings to this host are dropped.
    PingBlocked(HostId),
    DnsDown,
    /// This host's agents wait for a CPU, and answer too late.
    Starved(HostId),
    /// Every agent waits for a CPU, and this share of the tries between them is slow.
    AllBusy(f64),
    /// The watch gets a CPU only once in this many seconds, and then judges before it reads the agents' reports.
    WatchRunsEvery(i64),
    /// The DNS pod on this host does not answer.
    DnsPodDown(HostId),
    /// Half of the connections from this host's pods to Services vanish.
    HalfOfServices(HostId),
    /// No agent can be polled, and the nodes cannot be listed.
    ApiDown,
    /// This host's agents cannot be polled.
    KubeletDown(HostId),
    /// The last host is not in the cluster.
    LastHostAbsent,
    /// It is cordoned, and then switched off.
    Maintenance(HostId),
}

pub struct World {
    pub observer: Observer,
    /// Each with its seconds.
    troubles: Vec<(Trouble, Range<i64>)>,
    hosts: u32,
    is_plain_hosts: bool,
    agents: BTreeMap<Place, SimulatedAgent>,
    random: Rng,
    pub second: i64,
    /// The second at which each incident was first open, in order.
    pub opened_at: Vec<i64>,
}

#[derive(Default)]
struct SimulatedAgent {
    schedule: Schedule,
    began: Ms,
    plan_version: Option<u32>,
    unfinished: Vec<(Ms, DueTry, ProbeResult)>,
    log: Vec<Observation>,
}

impl World {
    pub fn new(hosts: u32, troubles: &[(Trouble, Range<i64>)], seed: u64) -> Self {
        fastrand::seed(seed);
        let defaults = NetworkSettings::default().options(&Default::default()).unwrap();
        let observer = Observer::new(Options { seed, duration: Duration::MAX, ..defaults });
        let random = Rng::with_seed(seed);
        Self {
            observer,
            troubles: troubles.to_vec(),
            hosts,
            is_plain_hosts: false,
            agents: BTreeMap::new(),
            random,
            second: 0,
            opened_at: Vec::new(),
        }
    }

    /// There are no pods and no endpoints.
    pub fn of_plain_hosts(self) -> Self {
        Self { is_plain_hosts: true, ..self }
    }

    pub fn run_until(mut self, last_second: i64) -> Self {
        while self.second < last_second {
            let pause = self
                .current()
                .find_map(|it| if let Trouble::WatchRunsEvery(pause) = it { Some(pause) } else { None });
            let runs = pause.is_none_or(|pause| self.second % pause == 0);
            if runs && self.second % 3 == 0 {
                self.list_nodes();
            }
            if runs && pause.is_some() {
                self.judge();
            }
            for end in Vec::from_iter(self.observer.site.members.keys().copied()) {
                self.tick(end);
                if runs {
                    self.poll(end);
                }
            }
            if pause.is_none() {
                self.judge();
            }
            self.opened_at.resize(self.observer.tracker.all.len(), self.second);
            self.second += 1;
        }
        self
    }

    pub fn add(&mut self, trouble: Trouble, seconds: Range<i64>) {
        self.troubles.push((trouble, seconds));
    }

    pub fn outcome(&self) -> Outcome {
        self.observer.outcome(Scope::default(), 0, None, self.now(), LEAST_GAP)
    }

    fn judge(&mut self) {
        while self.observer.judge(self.now()) {}
    }

    fn now(&self) -> Ms {
        self.second * 1_000
    }

    fn current(&self) -> impl Iterator<Item = Trouble> {
        self.troubles
            .iter()
            .filter(|(_, seconds)| seconds.contains(&self.second))
            .map(|(trouble, _)| *trouble)
    }

    fn is_starved(&self, host: HostId) -> bool {
        self.current().any(|trouble| matches!(trouble, Trouble::Starved(id) if id == host))
    }

    fn slow_share(&self) -> Option<f64> {
        self.current().find_map(|it| if let Trouble::AllBusy(share) = it { Some(share) } else { None })
    }

    fn list_nodes(&mut self) {
        if self.current().any(|trouble| matches!(trouble, Trouble::ApiDown)) {
            self.observer.api_problem.get_or_insert((self.second * 1_000, "connection refused".to_owned()));
            return;
        }
        let absent = self.current().filter(|trouble| matches!(trouble, Trouble::LastHostAbsent)).count();
        let mut site: Site = crate::simulation::site(self.hosts - absent as u32);
        site.hosts.iter_mut().zip(0..).for_each(|(host, id)| host.name = name(id));
        if self.is_plain_hosts {
            site.members.retain(|(_, network), _| *network == Network::Host);
            (site.is_plain_hosts, site.services) = (true, Default::default());
        }
        self.observer.cordoned.clear();
        for (trouble, seconds) in &self.troubles {
            match *trouble {
                Trouble::Dead(id)
                    if (seconds.start + GRACE_SECONDS..seconds.end + 5).contains(&self.second) =>
                {
                    site.gaps.push(Gap {
                        host: name(id),
                        network: None,
                        kind: GapKind::NodeDown,
                        reason: "NotReady".to_owned(),
                    });
                    site.node_findings.push(Finding::new(
                        NODE_DOWN,
                        Severity::Fail,
                        format!("node/{}", name(id)),
                        "",
                        "",
                    ));
                }
                Trouble::Maintenance(id) if (seconds.start - 10..seconds.end + 20).contains(&self.second) => {
                    self.observer.cordoned.insert(name(id));
                }
                _ => {}
            }
        }
        self.observer.api_problem = None;
        self.observer.set_site(site, self.now());
    }

    fn tick(&mut self, end: End) {
        let now = self.now();
        let place = self.observer.place_of(end);
        let Some(mut agent) = self.agents.remove(&place) else { return };
        let own_time = (now - agent.began) as u64;
        let finish = |agent: &mut SimulatedAgent| {
            for (_, tried, result) in agent.unfinished.extract_if(.., |(at, ..)| *at <= now) {
                agent.log.push(agent.schedule.record(&tried, result, own_time));
            }
        };
        finish(&mut agent);
        let starved_ms = if self.is_starved(end.0) || self.slow_share().is_some() { 800 } else { 0 };
        agent.log.extend((starved_ms > 0).then_some(Observation::Starved(own_time, starved_ms)));
        for tried in agent.schedule.due(own_time, starved_ms) {
            let Some(at) = self.observer.positions.get(&tried.check.edge).copied() else { continue };
            let result = self.probe(at, &tried);
            let is_clean = result == ProbeResult::default();
            agent.unfinished.push((if is_clean { now } else { now + TIMEOUT }, tried, result));
        }
        finish(&mut agent);
        self.agents.insert(place, agent);
    }

    fn poll(&mut self, end @ (host, _): End) {
        let is_unreachable = self.current().any(|trouble| match trouble {
            Trouble::Dead(id) | Trouble::KubeletDown(id) | Trouble::Maintenance(id) => id == host,
            other => matches!(other, Trouble::ApiDown),
        });
        let now = self.now();
        let place = self.observer.place_of(end);
        let Some(poll) = self.observer.poll_for(&place, 0).filter(|_| !is_unreachable) else { return };
        let agent = self
            .agents
            .entry(place.clone())
            .or_insert_with(|| SimulatedAgent { began: now, ..Default::default() });
        let now_ms = (now - agent.began) as u64;
        if let Some(plan) = poll.plan {
            agent.plan_version = Some(plan.version);
            agent.schedule.replace(plan.checks, now_ms);
        }
        let observations = std::mem::take(&mut agent.log);
        let plan_version = agent.plan_version;
        let report = Report {
            serial: 0,
            patrol: 0,
            plan_version,
            now_ms,
            covers_ms: [0, now_ms],
            count: 0,
            observations,
        };
        self.observer.take_report(&place, report, now);
    }

    fn probe(&mut self, at: EdgeRef, tried: &DueTry) -> ProbeResult {
        let sweep = &self.observer.sweep;
        let check = sweep.jobs[at.0].check;
        let src = sweep.source(at);
        let dest = sweep
            .far_end(at)
            .unwrap_or_else(|| *self.random.choice(&sweep.target(at).unwrap().backends).unwrap());
        let is_to_a_service = sweep.target(at).is_some_and(|to| to.is_cluster_ip);
        let coin = self.random.bool();
        let is_black_holed = self.current().any(|trouble| match trouble {
            Trouble::PingBlocked(host) => check == Check::Ping && dest.0 == host,
            Trouble::DnsDown => check == Check::Dns,
            Trouble::DnsPodDown(host) => check == Check::Dns && dest.0 == host,
            Trouble::HalfOfServices(host) => is_to_a_service && src == (host, Network::Pod) && coin,
            _ => false,
        });
        let [there, back] = [(src, dest), (dest, src)]
            .map(|(from, to)| if is_black_holed { 1.0 } else { self.loss(from, to) });
        let is_between_agents = sweep.far_end(at).is_some() && check != Check::Ping;
        if is_between_agents && there.max(back) < 1.0 && (self.is_starved(src.0) || self.is_starved(dest.0)) {
            return match check {
                Check::Udp => ProbeResult { reading: Some(Reading::Datagrams(0)), ..Default::default() },
                _ => ProbeResult {
                    failure: Some(ProbeFailure::new(ErrorClass::NoAnswer, "")),
                    ..Default::default()
                },
            };
        }
        if there.max(back) < 1.0 && self.slow_share().is_some_and(|share| self.random.f64() < share) {
            return ProbeResult { latency_us: Some(700_000), ..Default::default() };
        }
        let mut round_trip = || {
            let arrives = self.random.f64() >= there;
            (arrives, arrives && self.random.f64() >= back)
        };
        let reading = match check {
            Check::Udp => {
                let trips: Vec<_> = (0..5).map(|_| round_trip()).collect();
                let echoed = trips.iter().filter(|(_, echoed)| *echoed).count() as u16;
                let arrived = trips.iter().filter(|(arrived, _)| *arrived).count() as u8;
                if let Some(far_end) = self.agents.get_mut(&self.observer.place_of(dest)) {
                    let its_time = (self.second * 1_000 - far_end.began) as u64;
                    far_end.log.push(Observation::Heard(tried.check.edge, its_time, tried.number, arrived));
                }
                (echoed < 5).then_some(Reading::Datagrams(echoed))
            }
            _ if round_trip().1 => None,
            Check::Tcp | Check::Https | Check::Dns if round_trip().1 => Some(Reading::SynRetried),
            _ => {
                let class = if check == Check::Dns { ErrorClass::Dns } else { ErrorClass::Timeout };
                return ProbeResult {
                    failure: Some(ProbeFailure::new(class, "no answer")),
                    ..Default::default()
                };
            }
        };
        ProbeResult { reading, ..Default::default() }
    }

    fn loss(&self, from: End, to: End) -> f64 {
        let of = |trouble| match trouble {
            _ if from.0 == to.0 => 0.0,
            Trouble::Dead(id) | Trouble::Maintenance(id) if from.0 == id || to.0 == id => 1.0,
            Trouble::PodsCutOff(id) if [from, to].contains(&(id, Network::Pod)) => 1.0,
            Trouble::Link(a, b) if (from.0, to.0) == (a, b) => 1.0,
            Trouble::LossInto(id, share) if to.0 == id => share,
            _ => 0.0,
        };
        self.current().map(of).fold(NOISE, f64::max)
    }
}

/// The observer needs its hosts in the order of their names.
pub fn name(host: HostId) -> String {
    format!("n{host:03}")
}
