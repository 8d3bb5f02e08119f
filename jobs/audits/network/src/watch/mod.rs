//! `keelwatch watch`: agents probe without a break, and each second's tries are judged as a sweep's are.
//!
//! `cluster` follows the nodes and `sessions` the agents. They feed the `observer`, which does no I/O: `cadence` says
//! how often to probe, `history` and `contacts` hold what was reported, `pace` picks the moment that `judge` blames,
//! and `tracker` keeps the incidents. docs/watch.md describes the method.

mod cadence;
mod cluster;
mod contacts;
mod hand_over;
mod history;
mod judge;
mod observer;
mod pace;
mod result;
mod sessions;
#[cfg(test)]
mod simulation;
mod starvation;
#[cfg(test)]
mod tests;
mod tracker;

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use anyhow::{Result, bail};
use jiff::{SignedDuration, Timestamp};
use keelwatch_agent::{Key, Link, protocol::Hello};
use keelwatch_node_jobs::Place;
use keelwatch_results::{
    Name, Outcome, SCHEMA_VERSION, Scope,
    changes::ClusterChange,
    network::{Edge, Incident, Network, WatchGap},
    text::{self, count, some_of},
};
use tokio::time::{Instant, MissedTickBehavior, interval, timeout};

pub use self::hand_over::HandOver;
use self::{
    contacts::{LEAST_GAP, START_TIME},
    observer::Observer,
};
use crate::{
    Options, Peer,
    site::{self, SiteAgent},
};

/// Unix milliseconds, by the API server's clock if there is one.
type Ms = i64;

/// At its end, a watch waits at most this long for a fault to be confirmed, or for an agent to report.
const LAST_VERDICT_TIME: Duration = Duration::from_secs(15);
const GOODBYE_TIME: Duration = Duration::from_secs(2);
/// While the watch goes on, an agent may be out of reach for this long, as it is when its kubelet restarts.
const PATIENCE: Ms = 30_000;
/// After a longer gap, the same fault is another incident.
const MAX_GAP_IN_AN_INCIDENT: Ms = 2 * 3_600_000;
/// If no agent has run for this long, a new watch has a better chance than this one.
const GIVE_UP: Ms = 2 * START_TIME;

pub struct Watch {
    observer: RefCell<Observer>,
    clock: Clock,
    scope: Scope,
    is_over: Cell<bool>,
    gap_before: RefCell<Option<WatchGap>>,
    /// It has the cluster's domain.
    pod_hello: RefCell<Option<Hello>>,
    condition_trouble: RefCell<Option<String>>,
}

/// It never steps, even if this machine's clock does.
struct Clock {
    began: Instant,
    began_at: Ms,
}

impl Watch {
    /// `correction` is added to this machine's clock.
    pub fn new(
        mut options: Options,
        is_of_peers: bool,
        correction: SignedDuration,
        previous: Option<&HandOver>,
    ) -> Self {
        // An open incident may be on a link that another sample would leave out.
        let inherited_seed = previous.filter(|it| !it.open.is_empty()).and_then(|it| it.sample_seed);
        options.seed = inherited_seed.unwrap_or(options.seed as u32).into();
        let source = if is_of_peers { "peers" } else { "agents" };
        let node_selector = options.node_selector.clone().filter(|_| !is_of_peers);
        Self {
            scope: Scope { sources: vec![source.to_owned()], node_selector, at: None },
            observer: RefCell::new(Observer::new(options)),
            clock: Clock {
                began: Instant::now(),
                began_at: (Timestamp::now() + correction).as_millisecond(),
            },
            is_over: Cell::new(false),
            gap_before: RefCell::default(),
            pod_hello: RefCell::default(),
            condition_trouble: RefCell::default(),
        }
    }

    /// Watches plain hosts on which `keelwatch agent` is running.
    pub async fn run_on_peers(&self, peers: &[Peer], key: &Key) -> Result<()> {
        let options = self.observer.borrow().options.clone();
        let site = site::hosts::without_links(peers, &options).await;
        self.observer.borrow_mut().set_site(site, self.clock.now());
        let connect = async |(name, _): &Place, _: &SiteAgent| {
            let peer = peers.iter().find(|peer| peer.name == *name).ok_or("it is not in the peers file")?;
            site::hosts::reach(peer, key, &options).await?.1
        };
        self.run(connect).await
    }

    async fn run(&self, connect: impl AsyncFn(&Place, &SiteAgent) -> Result<Link, String>) -> Result<()> {
        let mut polling = std::pin::pin!(self.poll_agents(connect));
        let judged = tokio::select! {
            judged = self.judge_until_done() => judged,
            () = &mut polling => Ok(()),
        };
        self.is_over.set(true);
        let _ = timeout(GOODBYE_TIME, polling).await;
        judged
    }

    async fn judge_until_done(&self) -> Result<()> {
        let mut ticks = interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            while self.judge_next_moment() {
                tokio::task::yield_now().await;
            }
            let now = self.clock.now();
            let observer = self.observer.borrow();
            if self.is_done(&observer, now) {
                return Ok(());
            }
            let patience = if observer.site.is_plain_hosts && observer.contacts.began.is_none() {
                LEAST_GAP
            } else {
                GIVE_UP
            };
            let can_recover = observer.api_problem.is_some()
                || !observer.site.members.is_empty() && observer.contacts.began.is_some();
            if !can_recover && now - observer.contacts.last_heard().unwrap_or(self.clock.began_at) > patience
            {
                let problem = observer
                    .contacts
                    .by_place
                    .iter()
                    .next()
                    .map(|((node, _), it)| format!("{node}: {}", it.problem));
                bail!(
                    "no agent can be reached: {}",
                    problem.unwrap_or("there is no node to watch".to_owned())
                );
            }
        }
    }

    fn judge_next_moment(&self) -> bool {
        self.observer.borrow_mut().judge(self.clock.now())
    }

    fn is_done(&self, observer: &Observer, now: Ms) -> bool {
        let began = observer.contacts.began.unwrap_or(self.clock.began_at + GIVE_UP);
        let judged_until = observer.judged_until.unwrap_or(now - observer.lag());
        let overtime = judged_until - began - milliseconds(observer.options.duration);
        let running =
            || observer.contacts.by_place.values().filter(|contact| contact.heard_until().is_some());
        let is_settled = !observer.tracker.has_unconfirmed()
            && observer.late.0.is_empty()
            && running().all(|it| it.is_heard(now));
        (observer.is_warm || observer.contacts.began.is_none())
            && overtime >= if is_settled { 0 } else { milliseconds(LAST_VERDICT_TIME) }
    }

    /// Continues the open incidents of an earlier watch, and records the time between the two as a gap.
    pub fn take_over(&self, previous: &HandOver) {
        let began = self.started();
        let watched_until = previous.watched_until.as_millisecond();
        let tracker = &mut self.observer.borrow_mut().tracker;
        for (incident, remedy) in
            previous.open.iter().filter(|_| began - watched_until <= MAX_GAP_IN_AN_INCIDENT)
        {
            tracker.inherit(incident.clone(), remedy, watched_until);
        }
        let gap = (began - watched_until >= LEAST_GAP).then(|| WatchGap {
            node: None,
            started: previous.watched_until,
            ended: Some(timestamp(began)),
            reason: "no watch was running".to_owned(),
        });
        self.gap_before.replace(gap);
    }

    pub fn hand_over(&self, run: Name) -> HandOver {
        let observer = self.observer.borrow();
        let open = observer.tracker.open().map(|it| (it.incident.clone(), it.fault.finding.remedy.clone()));
        HandOver {
            schema: SCHEMA_VERSION,
            run,
            taken_at: self.now(),
            watched_until: timestamp(observer.judged_until.unwrap_or(self.started())),
            open: open.collect(),
            sample_seed: Some(observer.options.seed as u32),
        }
    }

    /// Whether it has probed for long enough to have found what was already broken.
    pub fn is_warm(&self) -> bool {
        self.observer.borrow().is_warm
    }

    pub fn has_begun(&self) -> bool {
        self.observer.borrow().judged_until.is_some()
    }

    /// It grows whenever an incident opens, closes or changes.
    pub fn revision(&self) -> u64 {
        self.observer.borrow().tracker.revision
    }

    pub fn now(&self) -> Timestamp {
        timestamp(self.clock.now())
    }

    pub fn outcome(&self, is_last: bool) -> Outcome {
        if is_last {
            self.observer.borrow_mut().judge_late_tries();
        }
        let patience = if is_last { LEAST_GAP } else { PATIENCE };
        let before = self.gap_before.borrow();
        let outcome = self.observer.borrow().outcome(
            self.scope.clone(),
            self.started(),
            before.as_ref(),
            self.clock.now(),
            patience,
        );
        Outcome { trouble: outcome.trouble.clone().or(self.condition_trouble.borrow().clone()), ..outcome }
    }

    pub fn incidents(&self) -> Vec<Incident> {
        self.observer.borrow().tracker.all.iter().map(|tracked| tracked.incident.clone()).collect()
    }

    pub fn node_changes(&self) -> Vec<ClusterChange> {
        self.observer.borrow().node_changes.clone()
    }

    /// Each edge has its counts since the watch began, and its latest latency.
    pub fn with_counters<T>(&self, read: impl FnOnce(&mut dyn Iterator<Item = Edge>) -> T) -> T {
        read(&mut self.observer.borrow().counters())
    }

    /// One line for a terminal.
    pub fn status(&self) -> String {
        let observer = self.observer.borrow();
        let now = self.clock.now();
        let contacts = &observer.contacts.by_place;
        let heard = contacts.values().filter(|contact| contact.is_heard(now)).count();
        let totals = observer.histories.iter().flatten().map(|history| &history.total);
        let [failed, tries] = totals.fold([0, 0], |[failed, tries], it| {
            [failed + u64::from(it.failed), tries + u64::from(it.observations)]
        });
        let open: Vec<_> = observer.tracker.open().map(|it| it.incident.subject.as_str()).collect();
        let state = match open.len() {
            0 if !observer.is_warm => "Warming up".to_owned(),
            0 => "No open incident".to_owned(),
            some => format!("{}: {}", count(some, "open incident"), some_of(&open)),
        };
        let left =
            (self.started() + milliseconds(observer.options.duration) - now).max(1_000) / 1_000 * 1_000;
        format!(
            "{state} · {heard} of {} · {failed} of {tries} tries failed · {} left",
            count(contacts.len(), "agent"),
            text::duration(left)
        )
    }

    fn started(&self) -> Ms {
        self.observer.borrow().contacts.began.unwrap_or(self.clock.began_at)
    }

    fn note_hello(&self, hello: &Hello) {
        if hello.name.ends_with(Network::Pod.as_str()) {
            self.pod_hello.borrow_mut().get_or_insert_with(|| hello.clone());
        }
    }
}

impl Clock {
    fn now(&self) -> Ms {
        self.began_at + milliseconds(self.began.elapsed())
    }
}

fn milliseconds(duration: Duration) -> Ms {
    duration.as_millis() as Ms
}

/// To the nearest second, since probes are a second apart.
fn timestamp(at: Ms) -> Timestamp {
    Timestamp::from_second((at + 500).div_euclid(1_000)).unwrap_or_default()
}
