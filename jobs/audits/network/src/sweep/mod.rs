//! Runs the plan: rounds of probes, and then what narrows down their failures.

mod dispatch;
mod effort;
mod probes;
pub mod repeats;
pub mod round;
mod warm_up;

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
use tokio::time::{Instant, sleep_until};

pub use self::probes::{DATAGRAMS_PER_TRY, Probes};
use self::{
    repeats::{StarvedHosts, Waits, waits_between},
    round::{EdgeRound, Round},
};
use crate::{
    Options,
    model::Sweep,
    plan,
    site::Site,
    tally::{State, Try, passes},
};

/// After a failure, passes start at least this far apart, so that one moment cannot fail them all.
const PASS_SPACING: Duration = Duration::from_millis(300);
/// Each search for the packet size takes a few timeouts, and one search for each host is enough.
const MAX_BRACKETS: usize = 24;
/// The revision of the agent protocol that added `Task::Waited`.
const WAITS_REVISION: u32 = 3;

struct SweepRunner<'a> {
    site: &'a mut Site,
    options: &'a Options,
    correction: SignedDuration,
    sweep: Sweep,
    starved: StarvedHosts,
    /// It is chosen for each round.
    salt: u32,
}

/// The datagrams that one path lost, and how many of them were lost on the way back.
#[derive(Default)]
struct DatagramLoss {
    all: u32,
    echoes: u32,
}

/// `correction` is added to this machine's clock to get the times of failures.
pub async fn run(
    site: &mut Site,
    options: &Options,
    correction: SignedDuration,
    progress: &dyn Fn(&str),
) -> Sweep {
    let sweep = plan::plan(&site.hosts, &site.members, &site.services, options);
    let checks = sweep.jobs.iter().map(|job| job.edges.len()).sum();
    progress(&format!("Running {} from {}", count(checks, "check"), count(site.links.len(), "agent")));
    let mut runner =
        SweepRunner { site, options, correction, sweep, starved: StarvedHosts::default(), salt: 0 };
    let mut due = vec![Duration::ZERO; runner.sweep.jobs.len()];
    let mut began = None;
    while let Some(now) = due.iter().copied().min().filter(|next| next.is_zero() || *next < options.duration)
    {
        sleep_until(began.unwrap_or_else(Instant::now) + now).await;
        let jobs: Vec<_> = (0..due.len()).filter(|job| due[*job] == now).collect();
        runner.round(&jobs, progress).await;
        // The first round, with its warm-up, does not count towards the duration. Rounds that were missed because
        // one overran are skipped.
        let elapsed = began.get_or_insert_with(Instant::now).elapsed();
        jobs.into_iter().for_each(|job| due[job] = (now + runner.sweep.jobs[job].period).max(elapsed));
    }
    runner.bracket_stalls(progress).await;
    runner.sweep.notes.extend(runner.starved.note(&runner.sweep));
    runner.sweep
}

impl SweepRunner<'_> {
    async fn round(&mut self, jobs: &[usize], progress: &dyn Fn(&str)) {
        let warm_up = self.options.warm_up;
        let has_warm_up = self.sweep.rounds == 0 && !warm_up.is_zero();
        let new_agents = if has_warm_up { self.site.new_agents() } else { HashSet::new() };
        let mut round = Round::new(&self.sweep, jobs, &new_agents, warm_up);
        self.salt = fastrand::u32(..);
        self.sweep.rounds += 1;
        let mut waited = self.read_waits().await;
        let started = Instant::now();
        let mut not_before = started;
        let mut has_told_of_wait = false;
        loop {
            let pass =
                round.next_pass(&self.sweep, |agent| self.site.links.contains_key(agent), started.elapsed());
            if pass.is_empty() {
                break;
            }
            if round.offline_agents() > 0 && !std::mem::replace(&mut has_told_of_wait, true) {
                let agents = count(round.offline_agents(), "new agent");
                progress(&format!("Waiting for the network of {agents} (up to {} s)", warm_up.as_secs()));
            }
            sleep_until(not_before).await;
            let began = Instant::now();
            let timeout = round.timeout(self.options.timeout);
            let tries = self.try_each(&round, &pass, timeout).await;
            if tries.iter().any(|(_, tried)| tried.has_failed()) {
                not_before = began + PASS_SPACING;
            }
            round.record(&mut self.sweep, tries.into_iter());
            let waited_before = std::mem::replace(&mut waited, self.read_waits().await);
            round.repeat_starved_edges(&self.sweep, &waits_between(&waited_before, &waited), timeout);
        }
        let now = Timestamp::now() + self.correction;
        if !self.options.duration.is_zero() {
            self.sweep.began.get_or_insert(now);
        }
        for EdgeRound { at: (job, edge), tries, .. } in &round.edges {
            self.sweep.jobs[*job].edges[*edge].tally.add_round(tries, now.as_second());
        }
        self.find_directions(&round.edges).await;
        self.starved.add(round.starved);
    }

    /// Each pass has its own, so that the far end counts its datagrams apart from those of a pass that was set aside.
    fn salt_of(&self, pass: u16) -> u32 {
        self.salt.wrapping_add(pass.into())
    }

    /// Returns how long each agent has waited for a CPU since it started.
    async fn read_waits(&mut self) -> Waits {
        let able = self.site.links.iter().filter(|(_, link)| link.hello().revision >= WAITS_REVISION);
        let agents: Vec<_> = able.map(|(agent, _)| *agent).collect();
        let answers = dispatch::run(self.site, &agents, |_| Task::Waited, self.options.timeout).await;
        let wait = |(agent, answer): (_, Option<ProbeResult>)| match answer?.reading? {
            Reading::WaitedMs(total) => Some((agent, Duration::from_millis(total))),
            _ => None,
        };
        agents.into_iter().zip(answers).filter_map(wait).collect()
    }

    /// The tries of an agent that has stopped responding are left out.
    async fn try_each(&mut self, round: &Round, pass: &[usize], timeout: Duration) -> Vec<(usize, Try)> {
        let members = self.site.members.clone();
        let probes = Probes { sweep: &self.sweep, members: &members, options: self.options };
        let agents: Vec<_> = pass.iter().map(|index| self.sweep.source(round.edges[*index].at)).collect();
        let salt = self.salt_of(round.pass);
        let task = |position: usize| probes.task(round.edges[pass[position]].at, salt);
        let results = dispatch::run(self.site, &agents, task, timeout).await;
        let judge = |(index, result): (&usize, Option<_>)| {
            Some((*index, probes.judge(round.edges[*index].at, result?)))
        };
        pass.iter().zip(results).filter_map(judge).collect()
    }

    /// A drop in one direction breaks probes in both. The destination shows which direction is broken, by how
    /// many datagrams it received.
    async fn find_directions(&mut self, edges: &[EdgeRound]) {
        let lost = |tries: &[Try]| tries.iter().map(|tried| u32::from(tried.lost_datagrams)).sum::<u32>();
        let all = edges.iter().flat_map(|edge| passes(&edge.tries).map(|pass| (edge.at, pass)));
        let lossy = all.filter(|(_, pass)| lost(pass) > 0);
        let (lossy, agents): (Vec<_>, Vec<_>) =
            lossy.filter_map(|(at, pass)| Some(((at, pass), self.sweep.far_end(at)?))).unzip();
        let marks = Vec::from_iter(
            lossy
                .iter()
                .map(|(at, pass)| probes::mark(self.salt_of(pass[0].pass), at.0, self.sweep.source(*at).0)),
        );
        let task = |index: usize| Task::Heard { mark: marks[index] };
        let answers = dispatch::run(self.site, &agents, task, self.options.timeout).await;

        let mut losses: HashMap<_, DatagramLoss> = HashMap::new();
        for ((at, pass), answer) in lossy.into_iter().zip(answers) {
            let Some(Reading::Datagrams(heard)) = answer.and_then(|answer| answer.reading) else { continue };
            let echoed = pass.len() as u32 * u32::from(DATAGRAMS_PER_TRY) - lost(pass);
            let lost_echoes = u32::from(heard).saturating_sub(echoed).min(lost(pass));
            let loss = losses.entry(self.sweep.path(at)).or_default();
            loss.all += lost(pass);
            loss.echoes += lost_echoes;
            if let Some(problem) = &mut self.sweep.jobs[at.0].edges[at.1].tally.problem {
                problem.lost_echoes += lost_echoes;
            }
        }
        for edge in edges.iter().filter(|edge| edge.tries.last().is_some_and(Try::has_failed)) {
            let is_tcp = self.sweep.jobs[edge.at.0].check == Check::Tcp;
            let loss = losses.get(&self.sweep.path(edge.at)).filter(|_| is_tcp);
            let problem = self.sweep.jobs[edge.at.0].edges[edge.at.1].tally.problem.as_mut();
            if let Some((problem, loss)) = problem.zip(loss) {
                problem.answer_lost =
                    loss.echoes * 2 > loss.all && problem.failure.class == ErrorClass::Timeout;
            }
        }
    }

    async fn bracket_stalls(&mut self, progress: &dyn Fn(&str)) {
        let probes = Probes { sweep: &self.sweep, members: &self.site.members, options: self.options };
        let mut sources = HashSet::new();
        let stalled = self.sweep.edges().filter(|(_, _, edge)| edge.tally.state == State::Failed);
        let brackets: Vec<_> = stalled
            .filter_map(|(at, _, edge)| Some((at, probes.bracket(at, edge.tally.class()?)?)))
            .filter(|(at, _)| sources.insert(self.sweep.source(*at)))
            .take(MAX_BRACKETS)
            .collect();
        if brackets.is_empty() {
            return;
        }
        progress("Finding the largest packet size that gets through");
        let agents: Vec<_> = brackets.iter().map(|(at, _)| self.sweep.source(*at)).collect();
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
}
