//! Runs the plan: a warm-up, then rounds in which every failure is retried before it counts.

mod dispatch;
mod probes;

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use keelwatch_agent::protocol::{ProbeResult, Reading, Task};
use keelwatch_results::{
    network::{Check, ErrorClass},
    text::count,
};
use tokio::time::{Instant, sleep, sleep_until};

use self::probes::Probes;
use crate::{
    Options,
    model::{EdgeRef, Sweep},
    plan,
    site::Site,
    tally::{State, TryResult},
};

const TRIES: usize = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const WARM_UP_PAUSE: Duration = Duration::from_millis(500);
/// Each search for the packet size takes a few timeouts, and one search for each host is enough.
const MAX_BRACKETS: usize = 24;

struct SweepRunner<'a> {
    site: &'a mut Site,
    options: &'a Options,
    correction: SignedDuration,
    sweep: Sweep,
    /// This changes with each pass, so that its marks are unique.
    salt: u32,
}

/// An edge's tries in this round.
struct EdgeTries {
    edge: EdgeRef,
    tries: Vec<TryResult>,
    /// The salt of the pass that made the last try.
    salt: u32,
}

/// `correction` is added to this machine's clock to get the times of failures.
pub async fn run(
    site: &mut Site,
    options: &Options,
    correction: SignedDuration,
    progress: &dyn Fn(&str),
) -> Sweep {
    let sweep = plan::plan(&site.hosts, &site.members, &site.services, options);
    let mut runner = SweepRunner { site, options, correction, sweep, salt: fastrand::u32(..) };
    let mut due = vec![Duration::ZERO; runner.sweep.jobs.len()];
    let mut began = None;
    while let Some(now) = due.iter().copied().min().filter(|next| next.is_zero() || *next < options.duration)
    {
        sleep_until(began.unwrap_or_else(Instant::now) + now).await;
        let jobs: Vec<_> = (0..due.len()).filter(|job| due[*job] == now).collect();
        runner.round(&jobs, began.is_none(), progress).await;
        // The warm-up does not count towards the duration. Rounds that were missed because one overran are
        // skipped.
        let elapsed = began.get_or_insert_with(Instant::now).elapsed();
        jobs.into_iter().for_each(|job| due[job] = (now + runner.sweep.jobs[job].period).max(elapsed));
    }
    runner.bracket_stalls(progress).await;
    runner.sweep
}

impl SweepRunner<'_> {
    async fn round(&mut self, jobs: &[usize], is_first: bool, progress: &dyn Fn(&str)) {
        let edges =
            jobs.iter().flat_map(|job| (0..self.sweep.jobs[*job].edges.len()).map(move |edge| (*job, edge)));
        let mut trials: Vec<_> = edges.map(|edge| EdgeTries { edge, tries: Vec::new(), salt: 0 }).collect();
        self.sweep.rounds += 1;
        if is_first {
            progress(&format!(
                "Running {} from {}",
                count(trials.len(), "probe"),
                count(self.site.links.len(), "agent")
            ));
        }
        let started = Instant::now();
        self.try_each(trials.iter_mut().collect()).await;
        if is_first {
            self.warm_up(&mut trials, started, progress).await;
        }
        for _ in 1..TRIES {
            let failing: Vec<_> = trials.iter_mut().filter(|trial| trial.is_failing()).collect();
            if !failing.is_empty() {
                sleep(RETRY_PAUSE).await;
                self.try_each(failing).await;
            }
        }
        let now = (Timestamp::now() + self.correction).as_second();
        for EdgeTries { edge: (job, edge), tries, .. } in &trials {
            self.sweep.jobs[*job].edges[*edge].tally.add_round(tries, TRIES, now);
        }
        self.find_lost_answers(&trials).await;
    }

    /// A new pod may have no network for a while, and a new Service no rules. Tries that fail meanwhile are not counted.
    async fn warm_up(&mut self, trials: &mut [EdgeTries], started: Instant, progress: &dyn Fn(&str)) {
        let mut reached: HashSet<_> =
            trials.iter().filter(|trial| !trial.is_failing()).map(|trial| self.source(trial.edge)).collect();
        let mut announced = false;
        // Ping and UDP are often filtered permanently, so the warm-up waits only for the other checks.
        let is_awaited = |sweep: &Sweep, trial: &EdgeTries| {
            trial.is_broken() && !matches!(sweep.jobs[trial.edge.0].check, Check::Ping | Check::Udp)
        };
        while started.elapsed() < self.options.warm_up
            && trials.iter().any(|trial| is_awaited(&self.sweep, trial))
        {
            if !std::mem::replace(&mut announced, true) {
                let failing = trials.iter().filter(|trial| is_awaited(&self.sweep, trial)).count();
                progress(&format!(
                    "Waiting for the agents' network to come up: retrying {} (up to {} s)",
                    count(failing, "probe"),
                    self.options.warm_up.as_secs()
                ));
            }
            sleep(WARM_UP_PAUSE).await;
            let mut broken: Vec<_> = trials.iter_mut().filter(|trial| trial.is_broken()).collect();
            broken.iter_mut().for_each(|trial| trial.tries.clear());
            let edges: HashSet<_> = broken.iter().map(|trial| trial.edge).collect();
            let elapsed = started.elapsed();
            self.try_each(broken).await;
            for trial in trials
                .iter()
                .filter(|trial| trial.tries.first().is_some_and(Result::is_ok) && edges.contains(&trial.edge))
            {
                self.sweep.warm_up = elapsed;
                let source @ (host, _) = self.source(trial.edge);
                if reached.insert(source) {
                    self.sweep.hosts[host as usize].warm_up = Some(elapsed);
                }
            }
        }
    }

    /// Tries each edge once more, unless its agent has stopped responding.
    async fn try_each(&mut self, mut trials: Vec<&mut EdgeTries>) {
        self.salt = self.salt.wrapping_add(1);
        let members = self.site.members.clone();
        let probes = Probes { sweep: &self.sweep, members: &members, options: self.options };
        let task = |index: usize| probes.task(trials[index].edge, self.salt, !trials[index].tries.is_empty());
        let agents: Vec<_> = trials.iter().map(|trial| self.source(trial.edge)).collect();
        let outcomes = dispatch::run(self.site, &agents, task, self.options.timeout).await;
        for (trial, outcome) in trials.iter_mut().zip(outcomes) {
            let tried = outcome.map(|outcome| probes.judge(trial.edge, outcome, !trial.tries.is_empty()));
            trial.tries.extend(tried);
            trial.salt = self.salt;
        }
    }

    /// A drop in one direction breaks connections in both. The destination shows which direction is broken,
    /// by whether it received the datagrams.
    async fn find_lost_answers(&mut self, trials: &[EdgeTries]) {
        let path = |edge: EdgeRef| {
            let (job, edge) = self.sweep.edge(edge);
            Some((job.from, job.mesh()?, edge.src, edge.dest))
        };
        let sweep = &self.sweep;
        let failing = |check: Check| {
            trials.iter().filter(move |trial| trial.is_failing() && sweep.jobs[trial.edge.0].check == check)
        };
        let dead: HashMap<_, _> =
            failing(Check::Tcp).filter_map(|trial| Some((path(trial.edge)?, trial.edge))).collect();
        let questions: Vec<_> = failing(Check::Udp)
            .filter_map(|udp| {
                let path @ (_, mesh, src, dest) = path(udp.edge)?;
                Some(((dest, mesh.network), probes::mark(udp.salt, udp.edge.0, src), *dead.get(&path)?))
            })
            .collect();
        let agents: Vec<_> = questions.iter().map(|(agent, _, _)| *agent).collect();
        let heard = dispatch::run(
            self.site,
            &agents,
            |index| Task::Heard { mark: questions[index].1 },
            self.options.timeout,
        )
        .await;
        for ((_, _, (job, edge)), outcome) in questions.into_iter().zip(heard) {
            if let Some(problem) = &mut self.sweep.jobs[job].edges[edge].tally.problem {
                let arrived =
                    matches!(outcome, Some(ProbeResult { reading: Some(Reading::Datagrams(1..)), .. }));
                problem.answer_lost = arrived && problem.failure.class == ErrorClass::Timeout;
            }
        }
    }

    async fn bracket_stalls(&mut self, progress: &dyn Fn(&str)) {
        let probes = Probes { sweep: &self.sweep, members: &self.site.members, options: self.options };
        let mut sources = HashSet::new();
        let stalled = self.sweep.edges().filter(|(_, _, edge)| edge.tally.state == State::Failed);
        let brackets: Vec<_> = stalled
            .filter_map(|(at, _, edge)| Some((at, probes.bracket(at, edge.tally.class()?)?)))
            .filter(|(at, _)| sources.insert(self.source(*at)))
            .take(MAX_BRACKETS)
            .collect();
        if brackets.is_empty() {
            return;
        }
        progress("Finding the largest packet size that gets through");
        let agents: Vec<_> = brackets.iter().map(|(at, _)| self.source(*at)).collect();
        let outcomes =
            dispatch::run(self.site, &agents, |index| brackets[index].1.clone(), self.options.timeout / 2)
                .await;
        for (((job, edge), _), outcome) in brackets.into_iter().zip(outcomes) {
            if let (Some(problem), Some(Reading::Bracket { passes, stalls })) = (
                &mut self.sweep.jobs[job].edges[edge].tally.problem,
                outcome.and_then(|outcome| outcome.reading),
            ) {
                problem.bracket = Some((passes, stalls));
            }
        }
    }

    fn source(&self, edge: EdgeRef) -> crate::model::End {
        let (job, edge) = self.sweep.edge(edge);
        (edge.src, job.from)
    }
}

impl EdgeTries {
    fn last_error(&self) -> Option<ErrorClass> {
        self.tries.last()?.as_ref().err().map(|failure| failure.class)
    }

    fn is_failing(&self) -> bool {
        self.last_error().is_some_and(|class| class != ErrorClass::CouldNotRun)
    }

    /// Whether the probe did not get through at all, as when the network is still coming up.
    fn is_broken(&self) -> bool {
        use ErrorClass::*;
        matches!(
            self.last_error(),
            Some(Timeout | Refused | Unreachable | Reset | Blocked | NoAnswer | WrongPeer | Loss | Dns)
        )
    }
}
