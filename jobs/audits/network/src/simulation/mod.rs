//! Runs the real plan, rounds and blame against a simulated cluster in which packets are lost by chance.

mod tests;

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use fastrand::Rng;
use keelwatch_node_jobs::KubernetesService;
use keelwatch_results::network::{Check, ErrorClass, Network};

use crate::{
    NetworkSettings,
    model::{EdgeRef, Host, HostId, Sweep},
    plan::plan,
    site::{ClusterEndpoints, ServiceBackend, Site, SiteAgent},
    sweep::{DATAGRAMS_PER_TRY, repeats::Waits, round::Round},
    tally::{Grade, Try},
};

/// The share of packets that a healthy network loses.
const NOISE: f64 = 0.0003;
const ZONES: u32 = 3;

/// A number is a share of packets or connections.
#[derive(Debug, Clone, Copy)]
pub enum Fault {
    LossInto(HostId, f64),
    LossOutOf(HostId, f64),
    LossOnLink(HostId, HostId, f64),
    /// A host's zone is its number modulo `ZONES`.
    LossBetweenZones(u32, u32, f64),
    LossEverywhere(f64),
    SlowNode(HostId),
    ServiceBlackHole(HostId, f64),
    ServicesLoseFirstSyn,
    /// Hosts 0 and 1 each have a DNS pod and an API server.
    DnsPodDrops(HostId, f64),
    ApiServerDrops(HostId, f64),
    OnlyTcpBetweenNodes,
    PodHasNoNetworkFor(HostId, Duration),
    AgentIsBusyAtFirst(HostId),
    /// For this long, the host's agents wait a second for a CPU in each pass, and answer this share of tries too late.
    AgentsAreStarvedFor(HostId, Duration, f64),
}

struct World<'a> {
    faults: &'a [Fault],
    random: Rng,
    now: Duration,
    lost_echoes: HashMap<EdgeRef, u32>,
}

/// Also returns how long the sweep took, if a pass with a failure takes a timeout.
pub fn sweep(hosts: u32, faults: &[Fault], seed: u64) -> (Sweep, Duration) {
    let site = site(hosts);
    let options = crate::Options { seed, ..NetworkSettings::default().options(&Default::default()).unwrap() };
    let mut sweep = plan(&site.hosts, &site.members, &site.services, &options);
    let jobs = Vec::from_iter(0..sweep.jobs.len());
    let mut round = Round::new(&sweep, &jobs, &site.new_agents(), options.warm_up);
    let mut world =
        World { faults, random: Rng::with_seed(seed), now: Duration::ZERO, lost_echoes: HashMap::new() };
    loop {
        let pass = round.next_pass(&sweep, |_| true, world.now);
        if pass.is_empty() {
            break;
        }
        let tries: Vec<_> =
            pass.into_iter().map(|index| (index, world.probe(&sweep, round.edges[index].at))).collect();
        let has_failure = tries.iter().any(|(_, tried)| tried.has_failed());
        let (waits, timeout) = (world.waits(), round.timeout(options.timeout));
        world.now += if has_failure { timeout } else { options.timeout / 2 };
        round.record(&mut sweep, tries.into_iter());
        round.repeat_starved_edges(&sweep, &waits, timeout);
    }
    sweep.notes.extend(round.starved.note(&sweep));
    for edge in &round.edges {
        let tally = &mut sweep.jobs[edge.at.0].edges[edge.at.1].tally;
        tally.add_round(&edge.tries, 0);
        if let Some((problem, lost)) = tally.problem.as_mut().zip(world.lost_echoes.get(&edge.at)) {
            problem.lost_echoes = problem.lost_datagrams.min(*lost);
        }
    }
    (sweep, world.now)
}

pub fn site(hosts: u32) -> Site {
    let address = |last: u32| SocketAddr::from(([10, 0, 0, last as u8], 1));
    let host =
        |id| Host { name: format!("n{id}"), zone: Some(format!("z{}", id % ZONES)), ..Default::default() };
    let agent = |end| (end, SiteAgent { addresses: vec![address(0)], ..Default::default() });
    let backends = |kind: &str, network| {
        let backend = |id| ServiceBackend {
            address: address(id),
            subject: format!("{kind}/{id}"),
            place: Some((id, network)),
        };
        vec![backend(0), backend(1)]
    };
    Site {
        hosts: (0..hosts).map(host).collect(),
        members: (0..hosts).flat_map(|id| [(id, Network::Host), (id, Network::Pod)]).map(agent).collect(),
        services: ClusterEndpoints {
            api_internal: Some(KubernetesService { address: address(9), ca_pem: String::new() }),
            api_backends: backends("endpoint/apiserver", Network::Host),
            dns_backends: Some(backends("pod/kube-system", Network::Pod)),
            agents_service: vec![address(8)],
            ..Default::default()
        },
        ..Default::default()
    }
}

impl World<'_> {
    fn waits(&self) -> Waits {
        let starved = self.faults.iter().filter_map(|fault| match *fault {
            Fault::AgentsAreStarvedFor(host, time, _) if self.now < time => Some(host),
            _ => None,
        });
        let agents = starved.flat_map(|host| [(host, Network::Host), (host, Network::Pod)]);
        agents.map(|agent| (agent, Duration::from_secs(1))).collect()
    }

    fn probe(&mut self, sweep: &Sweep, at: EdgeRef) -> Try {
        let (job, edge) = sweep.edge(at);
        let target = job.target(edge);
        let src = (edge.src, job.from);
        let dest = match (job.mesh(), target) {
            (Some(mesh), _) => (edge.dest, mesh.network),
            (None, target) => *self.random.choice(&target.unwrap().backends).unwrap(),
        };
        let is_to_service = target.is_some_and(|target| target.is_cluster_ip);
        let is_to_api = target.is_some_and(|target| target.subject == crate::model::API_INTERNAL);
        let mut is_slow = false;
        let mut loses_first_syn = false;
        let mut is_late = false;
        for fault in self.faults {
            if let Fault::AgentsAreStarvedFor(host, time, share) = *fault {
                is_late |=
                    self.now < time && job.mesh().is_some() && dest.0 == host && self.random.f64() < share;
            }
            let black_holed = match *fault {
                Fault::ServiceBlackHole(host, share) if is_to_service && src == (host, Network::Pod) => share,
                Fault::DnsPodDrops(host, share) if job.check == Check::Dns && dest.0 == host => share,
                Fault::ApiServerDrops(host, share) if is_to_api && dest.0 == host => share,
                Fault::OnlyTcpBetweenNodes
                    if matches!(job.check, Check::Udp | Check::Ping) && src.0 != dest.0 =>
                {
                    1.0
                }
                Fault::PodHasNoNetworkFor(host, time)
                    if self.now < time && [src, dest].contains(&(host, Network::Pod)) =>
                {
                    1.0
                }
                Fault::AgentIsBusyAtFirst(host)
                    if self.now.is_zero() && job.check == Check::Udp && dest.0 == host =>
                {
                    1.0
                }
                _ => 0.0,
            };
            if self.random.f64() < black_holed {
                let lost_datagrams = if job.check == Check::Udp { DATAGRAMS_PER_TRY } else { 0 };
                return Try { lost_datagrams, ..failure(job.check) };
            }
            is_slow |= matches!(*fault, Fault::SlowNode(host) if (src.0 == host) != (dest.0 == host));
            loses_first_syn |= matches!(fault, Fault::ServicesLoseFirstSyn) && is_to_service;
        }
        let [there, back] = [(src.0, dest.0), (dest.0, src.0)].map(|(from, to)| self.loss(from, to));
        let mut round_trip = || match (self.random.f64() < there, self.random.f64() < back) {
            (true, _) => Err(0),
            (false, true) => Err(1),
            (false, false) => Ok(()),
        };
        let tried = match job.check {
            Check::Udp => {
                let lost: Vec<u32> = (0..DATAGRAMS_PER_TRY).filter_map(|_| round_trip().err()).collect();
                *self.lost_echoes.entry(at).or_default() += lost.iter().sum::<u32>();
                let grade =
                    if lost.len() == usize::from(DATAGRAMS_PER_TRY) { Grade::Failed } else { Grade::Lossy };
                let lossy =
                    Try { lost_datagrams: lost.len() as u8, ..Try::graded(grade, ErrorClass::Loss, "") };
                if lost.is_empty() { Try::clean(None) } else { lossy }
            }
            _ if !loses_first_syn && round_trip().is_ok() => Try::clean(None),
            _ if job.check != Check::Ping && round_trip().is_ok() => {
                Try::graded(Grade::Retried, ErrorClass::Retried, "")
            }
            check => failure(check),
        };
        let tried = match job.check {
            Check::Udp if is_late => {
                Try { lost_datagrams: DATAGRAMS_PER_TRY, ..Try::graded(Grade::Failed, ErrorClass::Loss, "") }
            }
            Check::Tcp if is_late && !tried.has_failed() => {
                Try::graded(Grade::Failed, ErrorClass::NoAnswer, "")
            }
            _ => tried,
        };
        let latency_us = (!tried.has_failed()).then_some(300);
        let is_slow = is_slow && tried.grade == Grade::Clean;
        Try { latency_us, ..if is_slow { Try::graded(Grade::Slow, ErrorClass::Slow, "") } else { tried } }
    }

    fn loss(&self, from: HostId, to: HostId) -> f64 {
        let of = |fault: &Fault| match *fault {
            _ if from == to => 0.0,
            Fault::LossInto(host, share) if to == host => share,
            Fault::LossOutOf(host, share) if from == host => share,
            Fault::LossOnLink(a, b, share) if (from, to) == (a, b) => share,
            Fault::LossBetweenZones(a, b, share) if (from % ZONES, to % ZONES) == (a, b) => share,
            Fault::LossEverywhere(share) => share,
            _ => 0.0,
        };
        self.faults.iter().map(of).fold(NOISE, f64::max)
    }
}

fn failure(check: Check) -> Try {
    Try::graded(Grade::Failed, if check == Check::Dns { ErrorClass::Dns } else { ErrorClass::Timeout }, "")
}
