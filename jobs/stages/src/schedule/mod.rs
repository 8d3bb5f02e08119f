//! Decides what starts when. It does no I/O: it receives the time and the results of tries, and returns
//! commands.
//!
//! Only a running try holds a slot. Every step that is ready for a slot joins a single queue, so a step that
//! keeps waiting goes behind the step that it waits for.

mod journal_size;
mod overdue;
mod resume;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet, VecDeque},
    time::Duration,
};

use jiff::Timestamp;
use keelwatch_results::{
    stages::{Problem, RunState, StageState, StepRecord, StepState, item_text},
    text::count,
};
pub use resume::Past;
use serde_json::Value;

use crate::{Action, Items, Plan, plan::MAX_STEPS};

const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// A stage's position, and the step's within it.
pub type StepId = (usize, usize);

/// What a try printed, if that was wanted; or how it failed.
pub type Tried = Result<Option<Vec<Value>>, String>;

#[derive(Debug, PartialEq)]
pub enum SchedulerCommand {
    /// The runner must call `finished`, at the latest soon after this deadline.
    Start(StepId, Timestamp),
    /// The try keeps its slot until it is `finished`.
    Cancel(StepId),
    /// The runner must call `listed`.
    ListNodes(usize, String),
}

pub struct Scheduler<'p, A> {
    plan: &'p Plan<A>,
    pub stages: Vec<Progress>,
    /// Stages whose dependencies have all ended.
    unblocked: VecDeque<usize>,
    queue: VecDeque<StepId>,
    /// The holders of the slots, each with its own deadline.
    running: BTreeMap<StepId, Timestamp>,
    timers: BTreeSet<(Timestamp, Timer)>,
    commands: Vec<SchedulerCommand>,
    successes: u64,
    has_failed: bool,
    /// Grows whenever there is something new for the journal.
    pub revision: u64,
}

pub struct Progress {
    pub state: StageState,
    pub steps: Vec<StepRecord>,
    pub problem: Option<Problem>,
    pub deadline: Option<Timestamp>,
    /// It succeeded in an earlier run.
    is_done: bool,
    needs_approval: bool,
    /// It and everything before it succeeded.
    is_clean: bool,
    blockers: usize,
    /// `unadmitted` has the steps that are waiting for room in the stage. `admitted` counts those that got
    /// room and have not finished.
    unadmitted: VecDeque<usize>,
    admitted: usize,
    /// The number of failures of each step in this run.
    failures: Vec<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    StageDeadline(usize),
    TryDeadline(StepId),
    NextTry(StepId),
}

impl<'p, A> Scheduler<'p, A> {
    pub fn new(plan: &'p Plan<A>, past: Vec<Past>, approved: &BTreeSet<String>) -> Self {
        let stages = resume::progress(plan, past, approved);
        Self {
            plan,
            successes: stages
                .iter()
                .flat_map(|stage| &stage.steps)
                .filter_map(|step| step.order)
                .max()
                .unwrap_or(0),
            unblocked: (0..stages.len()).filter(|at| plan.needs[*at].is_empty()).collect(),
            stages,
            queue: VecDeque::new(),
            running: BTreeMap::new(),
            timers: BTreeSet::new(),
            commands: Vec::new(),
            has_failed: false,
            revision: 0,
        }
    }

    /// Call this after each call to `finished` or `listed`, and at `next_wake`.
    pub fn commands(&mut self, now: Timestamp) -> Vec<SchedulerCommand> {
        while let Some((_, timer)) = self.timers.first().copied().filter(|(due, _)| *due <= now) {
            self.timers.pop_first();
            self.fire(timer, now);
        }
        while let Some(at) = self.unblocked.pop_front() {
            self.open(at, now);
        }
        while self.running.len() < self.plan.parallelism.get()
            && let Some(step) = self.queue.pop_front()
        {
            self.start(step, now);
        }
        std::mem::take(&mut self.commands)
    }

    /// Returns `None` once nothing more can happen.
    pub fn next_wake(&self) -> Option<Timestamp> {
        self.timers.first().map(|(due, _)| *due).or((!self.running.is_empty()).then_some(Timestamp::MAX))
    }

    /// How the run has ended, once it has.
    pub fn outcome(&self) -> RunState {
        match (self.has_failed, self.stages.iter().any(|stage| stage.state == StageState::Waiting)) {
            (true, _) => RunState::Failed,
            (false, true) => RunState::Waiting,
            (false, false) => RunState::Succeeded,
        }
    }

    pub fn listed(&mut self, at: usize, nodes: Result<Vec<Value>, String>) {
        match nodes {
            _ if self.stages[at].state != StageState::Running => {}
            Ok(nodes) => self.fill(at, nodes.into_iter().map(Some).collect()),
            Err(cause) => self.fail(at, format!("{}: {cause}", self.plan.stages[at].name), false),
        }
    }

    pub fn finished(&mut self, id @ (at, index): StepId, tried: Tried, now: Timestamp) {
        let Some(deadline) = self.running.remove(&id) else { return };
        self.timers.remove(&(deadline, Timer::TryDeadline(id)));
        let stage = &self.plan.stages[at];
        let progress = &mut self.stages[at];
        let step = &mut progress.steps[index];
        step.tries = step.tries.saturating_add(1);
        match tried {
            Ok(output) => {
                self.successes += 1;
                step.state = StepState::Succeeded;
                step.finished = Some(now);
                step.order = Some(self.successes);
                step.output = output;
                step.error = None;
                progress.admitted -= 1;
                self.revision += 1;
            }
            Err(error) => {
                let failures = &mut progress.failures[index];
                *failures += 1;
                let wait = match stage.action {
                    Action::Until(_, interval) => Some(interval),
                    _ => (*failures <= stage.retries).then(|| backoff(stage.backoff, *failures)),
                };
                let summary =
                    format!("{} failed after {}: {error}", step.label(), count(*failures as usize, "try"));
                step.error = Some(error);
                if let Some(wait) = wait.filter(|_| progress.problem.is_none()) {
                    step.state = StepState::Waiting;
                    self.timers.insert((later(now, wait), Timer::NextTry(id)));
                } else {
                    step.state = StepState::Failed;
                    step.finished = Some(now);
                    self.fail(at, summary, false);
                }
            }
        }
        self.advance(at);
    }

    pub fn step(&self, (at, index): StepId) -> &StepRecord {
        &self.stages[at].steps[index]
    }

    pub fn running(&self) -> impl ExactSizeIterator<Item = StepId> {
        self.running.keys().copied()
    }

    fn fire(&mut self, timer: Timer, now: Timestamp) {
        match timer {
            Timer::NextTry(id) => self.queue.push_back(id),
            Timer::TryDeadline(id) => self.commands.push(SchedulerCommand::Cancel(id)),
            Timer::StageDeadline(at) => {
                let message = self.overdue(at);
                let running = self.running_in(at);
                self.commands.extend(running.into_iter().map(SchedulerCommand::Cancel));
                for step in self.stages[at].steps.iter_mut().filter(|step| step.state == StepState::Waiting) {
                    step.state = StepState::Failed;
                    step.finished = Some(now);
                }
                self.fail(at, message, true);
            }
        }
    }

    fn open(&mut self, at: usize, now: Timestamp) {
        let stage = &self.plan.stages[at];
        let progress = &self.stages[at];
        let may_run = stage.always || self.plan.needs[at].iter().all(|need| self.stages[*need].is_clean);
        // After a failure the run will not pause, and `always` stages must not be left waiting behind an approval.
        if !may_run || progress.needs_approval && self.has_failed {
            return self.close(at, StageState::Skipped);
        } else if progress.needs_approval {
            return self.set(at, StageState::Waiting);
        } else if progress.is_done || matches!(stage.action, Action::Barrier) {
            return self.close(at, StageState::Succeeded);
        }
        let deadline = later(now, stage.timeout);
        self.stages[at].deadline = Some(deadline);
        self.timers.insert((deadline, Timer::StageDeadline(at)));
        self.set(at, StageState::Running);
        match &stage.items {
            Items::None => self.fill(at, vec![None]),
            Items::List(items) => self.fill(at, items.iter().cloned().map(Some).collect()),
            Items::Nodes(selector) => self.commands.push(SchedulerCommand::ListNodes(at, selector.clone())),
            Items::OutputOf(name) => {
                let source = self.plan.source_of(at).and_then(|source| self.stages[source].steps.first());
                self.listed(
                    at,
                    source.and_then(|step| step.output.clone()).ok_or(format!("{name} did not print a list")),
                );
            }
        }
    }

    fn fill(&mut self, at: usize, mut items: Vec<Option<Value>>) {
        let mut seen = HashSet::new();
        items.retain(|item| seen.insert(item.as_ref().map(item_text)));
        if items.len() > MAX_STEPS {
            return self.fail(
                at,
                format!("{} has more than {MAX_STEPS} items", self.plan.stages[at].name),
                false,
            );
        }
        if let Some(problem) = self.overflow(at, &items) {
            return self.fail(at, problem, false);
        }
        resume::match_steps(&mut self.stages[at], &self.plan.stages[at].name, items);
        self.advance(at);
    }

    /// Admits as many steps as the stage has room for, or ends the stage.
    fn advance(&mut self, at: usize) {
        let room = self.plan.stages[at].parallelism.map_or(usize::MAX, usize::from);
        let progress = &mut self.stages[at];
        while progress.problem.is_none()
            && progress.admitted < room
            && let Some(index) = progress.unadmitted.pop_front()
        {
            progress.admitted += 1;
            // A step that an earlier runner left running may still be running, so it gets its slot back
            // first.
            match std::mem::replace(&mut progress.steps[index].state, StepState::Pending) {
                StepState::Running => self.queue.push_front((at, index)),
                _ => self.queue.push_back((at, index)),
            }
        }
        match (progress.state, progress.problem.is_some(), progress.admitted) {
            (StageState::Running, false, 0) => self.close(at, StageState::Succeeded),
            (StageState::Running, true, _) if self.running_in(at).is_empty() => {
                self.close(at, StageState::Failed)
            }
            _ => {}
        }
    }

    fn start(&mut self, id @ (at, index): StepId, now: Timestamp) {
        let progress = &mut self.stages[at];
        let own_deadline = self.plan.stages[at].try_timeout.map(|timeout| later(now, timeout));
        let step = &mut progress.steps[index];
        if step.state == StepState::Pending {
            step.started = Some(now);
            step.finished = None;
            self.revision += 1;
        }
        step.state = StepState::Running;
        let deadline = own_deadline.into_iter().chain(progress.deadline).min().unwrap_or(now);
        self.timers
            .extend((Some(deadline) < progress.deadline).then_some((deadline, Timer::TryDeadline(id))));
        self.running.insert(id, deadline);
        self.commands.push(SchedulerCommand::Start(id, deadline));
    }

    /// No more steps of the stage start. Tries that are already running may finish.
    fn fail(&mut self, at: usize, message: String, past_deadline: bool) {
        self.revision += 1;
        self.stages[at].problem.get_or_insert(Problem { message, past_deadline });
        self.queue.retain(|(stage, _)| *stage != at);
        self.timers.retain(|(_, timer)| !matches!(timer, Timer::NextTry((stage, _)) if *stage == at));
        if !std::mem::replace(&mut self.has_failed, true) {
            self.unblocked
                .extend((0..self.stages.len()).filter(|at| self.stages[*at].state == StageState::Waiting));
        }
        self.advance(at);
    }

    fn close(&mut self, at: usize, state: StageState) {
        self.set(at, state);
        if let Some(deadline) = self.stages[at].deadline.take() {
            self.timers.remove(&(deadline, Timer::StageDeadline(at)));
        }
        self.stages[at].is_clean = state == StageState::Succeeded
            && self.plan.needs[at].iter().all(|need| self.stages[*need].is_clean);
        for dependent in &self.plan.dependents[at] {
            self.stages[*dependent].blockers -= 1;
            self.unblocked.extend((self.stages[*dependent].blockers == 0).then_some(*dependent));
        }
    }

    fn set(&mut self, at: usize, state: StageState) {
        self.stages[at].state = state;
        self.revision += 1;
    }

    fn running_in(&self, at: usize) -> Vec<StepId> {
        self.running.range((at, 0)..(at + 1, 0)).map(|(id, _)| *id).collect()
    }
}

fn later(now: Timestamp, wait: Duration) -> Timestamp {
    now.checked_add(wait).unwrap_or(Timestamp::MAX)
}

fn backoff(first: Duration, failures: u32) -> Duration {
    first.saturating_mul(1 << (failures - 1).min(20)).min(MAX_BACKOFF.max(first))
}
