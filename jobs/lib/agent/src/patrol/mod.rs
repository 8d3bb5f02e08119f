//! Probing without a break, for `keelwatch watch`. A patrol goes on while its coordinator is out of reach, and keeps
//! what it observes.

mod log;
mod messages;
mod schedule;

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use futures::future::join_all;
use tokio::{
    task::{AbortHandle, JoinSet},
    time::{Instant, MissedTickBehavior, interval},
};

use self::log::{Log, Unconfirmed};
pub use self::{
    messages::{EDGE_IDS, EdgeId, Observation, Plan, PlannedCheck, Poll, Report},
    schedule::{DueTry, Schedule, TICK_MS},
};
use crate::{
    AgentState,
    probe::{Prober, Resolver, prepare_tls},
    protocol::{Mark, Task},
    starvation::Starvation,
};

/// A patrol that is not polled for this long has lost its coordinator.
const ABANDONED_AFTER: Duration = Duration::from_secs(10 * 60);
const MAX_PATROLS: usize = 4;
const MAX_MARKS_PER_TICK: usize = 2_000;

/// By the ID of their watch.
#[derive(Default)]
pub(crate) struct Patrols(Mutex<HashMap<u32, Patrol>>);

struct Patrol {
    id: u32,
    began: Instant,
    polled: Instant,
    plan_version: Option<u32>,
    timeout: Duration,
    schedule: Schedule,
    log: Log,
    /// The datagrams that have arrived in this tick.
    heard: HashMap<Mark, u8>,
    ticking: AbortHandle,
}

impl Patrols {
    pub fn poll(&self, poll: Poll, shared: &Arc<AgentState>) -> Report {
        let mut patrols = self.lock();
        if patrols.len() == MAX_PATROLS && !patrols.contains_key(&poll.watch) {
            let least_recent = patrols.values().map(|patrol| patrol.polled).min();
            patrols.retain(|_, patrol| Some(patrol.polled) != least_recent);
        }
        let start = || Patrol::new(tokio::spawn(tick(poll.watch, Arc::clone(shared))).abort_handle());
        patrols.entry(poll.watch).or_insert_with(start).answer(poll)
    }

    pub fn note_datagram(&self, mark: Mark) {
        for patrol in self.lock().values_mut().filter(|patrol| patrol.heard.len() < MAX_MARKS_PER_TICK) {
            let count = patrol.heard.entry(mark).or_default();
            *count = count.saturating_add(1);
        }
    }

    pub fn stop(&self, watch: u32) {
        self.lock().remove(&watch);
    }

    pub fn stop_all(&self) {
        self.lock().clear();
    }

    fn with<T>(&self, watch: u32, change: impl FnOnce(&mut Patrol) -> T) -> Option<T> {
        self.lock().get_mut(&watch).map(change)
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<u32, Patrol>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Patrol {
    fn new(ticking: AbortHandle) -> Self {
        Self {
            id: fastrand::u32(..),
            began: Instant::now(),
            polled: Instant::now(),
            plan_version: None,
            timeout: Duration::ZERO,
            schedule: Schedule::default(),
            log: Log::default(),
            heard: HashMap::new(),
            ticking,
        }
    }

    fn answer(&mut self, Poll { serial, received, plan, .. }: Poll) -> Report {
        let now_ms = self.now_ms();
        self.polled = Instant::now();
        if let Some(Plan { version, timeout_ms, checks }) = plan {
            if checks.iter().any(|check| matches!(check.task, Task::Https(_))) {
                prepare_tls();
            }
            self.plan_version = Some(version);
            self.timeout = Duration::from_millis(timeout_ms);
            self.schedule.replace(checks, now_ms);
        }
        let confirmed = received.filter(|(patrol, _)| *patrol == self.id).map_or(0, |(_, count)| count);
        let Unconfirmed { observations, count, covers_ms } = self.log.after(confirmed, now_ms);
        Report {
            serial,
            patrol: self.id,
            plan_version: self.plan_version,
            now_ms,
            covers_ms,
            count,
            observations,
        }
    }

    /// Returns the tries that are due and their timeout, or `None` if the patrol is abandoned.
    fn begin_tick(&mut self, starved: Option<Duration>) -> Option<(Vec<DueTry>, Duration)> {
        let now_ms = self.now_ms();
        let starved_ms = starved.map_or(0, |wait| wait.as_millis() as u64);
        if starved_ms > 0 {
            self.log.push(Observation::Starved(now_ms, starved_ms));
        }
        for (mark, count) in self.heard.drain() {
            let (edge, number) = messages::edge_and_number(mark);
            self.log.push(Observation::Heard(edge, now_ms, number, count));
        }
        (self.polled.elapsed() < ABANDONED_AFTER)
            .then(|| (self.schedule.due(now_ms, starved_ms), self.timeout))
    }

    fn now_ms(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }
}

impl Drop for Patrol {
    fn drop(&mut self) {
        self.ticking.abort();
    }
}

async fn tick(watch: u32, shared: Arc<AgentState>) {
    let mut ticks = interval(Duration::from_millis(TICK_MS));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut probing = JoinSet::new();
    let mut starvation = Starvation::new();
    loop {
        let starved = starvation.since_last_tick(ticks.tick().await);
        while probing.try_join_next().is_some() {}
        match shared.patrols.with(watch, |patrol| patrol.begin_tick(starved)).flatten() {
            Some((due, timeout)) => drop(probing.spawn(probe(watch, due, timeout, Arc::clone(&shared)))),
            None => return shared.patrols.stop(watch),
        }
    }
}

async fn probe(watch: u32, due: Vec<DueTry>, timeout: Duration, shared: Arc<AgentState>) {
    let resolver = Resolver::read(&shared.config.etc);
    let prober = Prober { shared: &shared, resolver, timeout, reports_syn_retries: true };
    let run = async |tried: &DueTry| {
        let mut task = tried.check.task.clone();
        if let Task::Udp { mark, .. } = &mut task {
            *mark = messages::mark_of(tried.check.edge, tried.number, *mark);
        }
        let result = Box::pin(prober.run(&task)).await;
        shared.patrols.with(watch, |patrol| {
            let observation = patrol.schedule.record(tried, result, patrol.now_ms());
            patrol.log.push(observation);
        });
    };
    join_all(due.iter().map(run)).await;
}
