//! Executes the scheduler's commands, and keeps the journal.

use std::{
    collections::{BTreeSet, HashMap},
    pin::pin,
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use keelwatch_results::{
    stages::{RunState, StageState, StagesData, StepState},
    text::{printable, some_of},
};
use serde_json::Value;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, sleep_until},
};

use crate::{
    Action, Plan,
    executors::{Cancel, Executor, StepFailure, Try, Why},
    journal,
    schedule::{Progress, Scheduler, SchedulerCommand, StepId},
    undo::Undo,
};

const COMMIT_INTERVAL: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_millis(250);
/// A try that ignores its cancellation for this long is dropped.
const CANCEL_TIME: Duration = Duration::from_secs(15);

/// The services that the runner needs, besides running steps.
pub trait RunContext {
    /// A caller that reports progress in its own words turns this off.
    fn wants_stages_logged(&self) -> bool {
        true
    }
    /// Only a plan with `Items::Nodes` calls this.
    fn nodes(&self, _selector: &str) -> impl Future<Output = Result<Vec<String>, String>> {
        async { Err("this runner cannot list nodes".to_owned()) }
    }
    fn record(&self, journal: StagesData) -> impl Future<Output = Result<(), RecordError>>;
    /// Called a few times a second.
    fn show(&self, progress: &dyn Fn() -> String);
}

pub enum RecordError {
    /// The run continues, and saving the journal is retried.
    Unavailable(String),
    /// The run must stop.
    TakenOver(String),
}

#[derive(Default)]
pub struct Options {
    pub approved: BTreeSet<String>,
    pub undo: bool,
}

pub struct RunEnd {
    /// This final journal has not been recorded yet.
    pub journal: StagesData,
    /// The end of the output of each step that failed, by its label.
    pub logs: Vec<(String, String)>,
    pub stopped_by: Option<String>,
}

enum Event {
    Tried(StepId, Result<String, StepFailure>),
    Listed(usize, Result<Vec<String>, String>),
    Recorded(u64, Result<(), RecordError>),
}

struct PlanRunner<'a, A, E, H> {
    plan: &'a Plan<A>,
    executor: &'a E,
    context: &'a H,
    is_undo: bool,
    scheduler: Scheduler<'a, A>,
    events: FuturesUnordered<LocalBoxFuture<'a, Event>>,
    cancels: HashMap<StepId, oneshot::Sender<Why>>,
    logs: HashMap<StepId, String>,
    /// Deadlines use the monotonic clock, because a plan may itself change the wall clock.
    origin: (Instant, Timestamp),
    recorded: u64,
    /// `None` while a commit is under way.
    next_commit: Option<Instant>,
    logged_states: Vec<StageState>,
    stopped_by: Option<String>,
}

/// Continues from `journal`, which the caller has just recorded, until the plan ends or `stop` returns a
/// reason.
pub async fn run<A: Clone>(
    plan: &Plan<A>,
    journal: StagesData,
    options: &Options,
    executor: &impl Executor<A>,
    context: &impl RunContext,
    stop: impl Future<Output = String>,
) -> RunEnd {
    let undo = options.undo.then(|| Undo::of(plan, &journal));
    let (plan, past) = undo
        .as_ref()
        .map_or_else(|| (plan, journal::past(&journal)), |undo| (&undo.plan, undo.past(&journal)));
    let journal_of = |progress: &[Progress], state| {
        let mut journal = StagesData { state, due: None, ..journal.clone() };
        match &undo {
            Some(undo) => undo.write_into(&mut journal, progress),
            None => journal::write_into(&mut journal, progress),
        }
        journal
    };
    let mut runner = PlanRunner {
        plan,
        executor,
        context,
        is_undo: options.undo,
        scheduler: Scheduler::new(plan, past, &options.approved),
        events: FuturesUnordered::new(),
        cancels: HashMap::new(),
        logs: HashMap::new(),
        origin: (Instant::now(), Timestamp::now()),
        recorded: 0,
        next_commit: Some(Instant::now() + COMMIT_INTERVAL),
        logged_states: vec![StageState::Pending; plan.stages.len()],
        stopped_by: None,
    };
    runner.run_to_a_stop(&journal_of, stop).await;
    runner.wind_down().await;

    let state = match runner.scheduler.outcome() {
        _ if runner.stopped_by.is_some() => RunState::Stopped,
        RunState::Succeeded if options.undo => RunState::Undone,
        state => state,
    };
    let failed =
        runner.logs.into_iter().filter(|(id, _)| runner.scheduler.step(*id).state == StepState::Failed);
    let mut logs: Vec<_> = failed.map(|(id, log)| (runner.scheduler.step(id).label(), log)).collect();
    logs.sort();
    RunEnd { journal: journal_of(&runner.scheduler.stages, state), logs, stopped_by: runner.stopped_by }
}

impl<'a, A, E: Executor<A>, H: RunContext> PlanRunner<'a, A, E, H> {
    async fn run_to_a_stop(
        &mut self,
        journal_of: &impl Fn(&[Progress], RunState) -> StagesData,
        stop: impl Future<Output = String>,
    ) {
        let mut stop = pin!(stop);
        let mut next_tick = Instant::now();
        while self.stopped_by.is_none() {
            for command in self.scheduler.commands(self.now()) {
                self.execute(command);
            }
            let Some(wake) = self.scheduler.next_wake() else { return };
            if Instant::now() >= next_tick {
                next_tick = Instant::now() + TICK;
                self.log_stages();
                self.context.show(&|| progress(&self.scheduler));
                self.commit_if_due(journal_of);
            }
            let wait = Duration::try_from(wake.duration_since(self.now())).unwrap_or_default().min(TICK);
            tokio::select! {
                biased;
                reason = &mut stop => self.stopped_by = Some(reason),
                Some(event) = self.events.next() => self.take(event),
                () = sleep_until(next_tick.min(Instant::now() + wait)) => {}
            }
        }
    }

    /// A try that is interrupted by a stop is not counted, so that the next runner resumes it under the same
    /// name.
    async fn wind_down(&mut self) {
        self.cancels.drain().for_each(|(_, cancel)| _ = cancel.send(Why::Stop));
        while let Some(event) = self.events.next().await {
            if !matches!(event, Event::Tried(_, Err(_)) | Event::Listed(..)) {
                self.take(event);
            }
        }
        self.log_stages();
    }

    fn execute(&mut self, command: SchedulerCommand) {
        match command {
            SchedulerCommand::Start(id, deadline) => self.start(id, deadline),
            SchedulerCommand::Cancel(id) => {
                _ = self.cancels.remove(&id).map(|cancel| cancel.send(Why::Deadline))
            }
            SchedulerCommand::ListNodes(at, selector) => {
                let context = self.context;
                self.events
                    .push(async move { Event::Listed(at, context.nodes(&selector).await) }.boxed_local());
            }
        }
    }

    fn start(&mut self, id: StepId, deadline: Timestamp) {
        let stage = &self.plan.stages[id.0];
        let step = self.scheduler.step(id);
        let (Action::Run(action) | Action::Until(action, _)) = &stage.action else { return };
        let attempt = Try {
            action,
            stage: &stage.name,
            item: step.item.clone(),
            number: step.tries.saturating_add(1),
            time_left: deadline.duration_since(self.now()).unsigned_abs(),
            is_undo: self.is_undo,
            is_check: matches!(stage.action, Action::Until(..)),
            wants_output: self.plan.gives_output(id.0),
        };
        let (sender, receiver) = oneshot::channel();
        self.cancels.insert(id, sender);
        let executor = self.executor;
        let cancel: Cancel = receiver.map(|why| why.unwrap_or(Why::Stop)).boxed_local().shared();
        let trying = async move {
            tokio::select! {
                biased;
                tried = executor.run(attempt, cancel.clone()) => Event::Tried(id, tried),
                () = cancel.then(|_| sleep(CANCEL_TIME)) => Event::Tried(id, Err(StepFailure::new("it did not stop when it was cancelled"))),
            }
        };
        self.events.push(trying.boxed_local());
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Listed(at, nodes) => {
                self.scheduler.listed(at, nodes.map(|names| names.into_iter().map(Value::from).collect()))
            }
            Event::Tried(id, tried) => {
                self.cancels.remove(&id);
                let tried = tried
                    .and_then(|stdout| self.plan.gives_output(id.0).then(|| list_in(&stdout)).transpose());
                let tried = tried.map_err(|StepFailure { summary, log }| {
                    if matches!(self.plan.stages[id.0].action, Action::Run(_)) {
                        tracing::warn!(
                            "{}",
                            printable(&format!("{}: {summary}", self.scheduler.step(id).label()))
                        );
                    }
                    self.logs.insert(id, log);
                    summary
                });
                self.scheduler.finished(id, tried, self.now());
            }
            Event::Recorded(revision, recorded) => {
                self.next_commit = Some(Instant::now() + COMMIT_INTERVAL);
                match recorded {
                    Ok(()) => self.recorded = revision,
                    Err(RecordError::Unavailable(cause)) => {
                        tracing::warn!(
                            "Could not save the journal. The run continues and will try again: {cause}"
                        )
                    }
                    Err(RecordError::TakenOver(cause)) => self.stopped_by = Some(cause),
                }
            }
        }
    }

    fn commit_if_due(&mut self, journal_of: &impl Fn(&[Progress], RunState) -> StagesData) {
        let context = self.context;
        let revision = self.scheduler.revision;
        let stages = &self.scheduler.stages;
        if revision != self.recorded && self.next_commit.take_if(|due| *due <= Instant::now()).is_some() {
            let state = if self.is_undo { RunState::Undoing } else { RunState::Running };
            let journal = StagesData {
                due: stages.iter().filter_map(|stage| stage.deadline).max(),
                ..journal_of(stages, state)
            };
            self.events
                .push(async move { Event::Recorded(revision, context.record(journal).await) }.boxed_local());
        }
    }

    fn log_stages(&mut self) {
        for at in self.plan.in_order.iter().copied() {
            let state = self.scheduler.stages[at].state;
            let doing = if self.is_undo { "Undo of" } else { "Stage" };
            if std::mem::replace(&mut self.logged_states[at], state) != state
                && self.context.wants_stages_logged()
            {
                let stage = &self.plan.stages[at];
                let has_no_undo = self.is_undo && matches!(stage.action, Action::Barrier);
                let word = if has_no_undo { "there is nothing to undo it with" } else { state.as_str() };
                tracing::info!("{doing} {}: {word}", stage.name);
            }
        }
    }

    fn now(&self) -> Timestamp {
        self.origin.1 + Duration::from_millis(self.origin.0.elapsed().as_millis() as u64)
    }
}

/// Parses the whole output or, because a pod's log includes stderr, only its last line.
fn list_in(stdout: &str) -> Result<Vec<Value>, StepFailure> {
    let whole = stdout.trim_start_matches('\u{feff}').trim();
    let parsed = serde_json::from_str(whole)
        .or_else(|error| serde_json::from_str(whole.lines().last().unwrap_or("")).map_err(|_| error));
    // The parser's own message would quote the output into the journal.
    parsed.map_err(|error| {
        StepFailure::with_log(format!("it printed no JSON list (line {})", error.line()), whole)
    })
}

fn progress<A>(scheduler: &Scheduler<A>) -> String {
    let steps = |state| {
        scheduler.stages.iter().flat_map(|stage| &stage.steps).filter(|step| step.state == state).count()
    };
    let ended = scheduler.stages.iter().filter(|stage| stage.state == StageState::Succeeded).count();
    let running: Vec<_> = scheduler.running().map(|id| scheduler.step(id).label()).collect();
    let counts = [
        (StepState::Succeeded, "done"),
        (StepState::Waiting, "waiting"),
        (StepState::Pending, "to come"),
        (StepState::Failed, "failed"),
    ];
    let counts: Vec<_> = counts
        .iter()
        .filter(|(state, _)| steps(*state) > 0)
        .map(|(state, word)| format!("{} {word}", steps(*state)))
        .collect();
    let now = if running.is_empty() { String::new() } else { format!("running {}", some_of(&running)) };
    let parts = [format!("{ended}/{} stages", scheduler.stages.len()), counts.join(", "), now];
    printable(&Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(" · "))
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, future::pending, num::NonZeroUsize};

    use keelwatch_results::Name;

    use super::*;
    use crate::{Items, Stage};

    /// Writes down each call, and gives a list as its output.
    #[derive(Default)]
    struct Calls(RefCell<Vec<String>>);

    impl Executor<&str> for Calls {
        async fn run(&self, attempt: Try<'_, &str>, _: Cancel) -> Result<String, StepFailure> {
            self.0.borrow_mut().push(format!("{} {}", attempt.action, attempt.item.unwrap_or_default()));
            Ok("[7, 7, 8]".to_owned())
        }
    }

    struct TwoNodes;

    impl RunContext for TwoNodes {
        async fn nodes(&self, selector: &str) -> Result<Vec<String>, String> {
            Ok(vec![format!("{selector}1"), format!("{selector}2")])
        }

        async fn record(&self, _: StagesData) -> Result<(), RecordError> {
            Ok(())
        }

        fn show(&self, _: &dyn Fn() -> String) {}
    }

    #[tokio::test]
    async fn steps_run_for_each_item_and_are_undone_in_reverse() {
        let calls = Calls::default();
        let stage = |name, items, depends: &[&str]| Stage {
            items,
            depends: depends.iter().map(|name| name.to_string()).collect(),
            undo: (name != "list").then_some("undo"),
            ..Stage::new(Name::resembling(name), Action::Run("do"))
        };
        let stages = vec![
            stage("each", Items::OutputOf("list".to_owned()), &[]),
            stage("list", Items::None, &["hosts"]),
            stage("hosts", Items::Nodes("w".to_owned()), &[]),
        ];
        let plan = Plan::new(Name::resembling("plan"), NonZeroUsize::MIN, stages).unwrap();
        let mut journal = journal::blank(&plan, "rust");
        for (undo, state, expected) in [
            (false, RunState::Succeeded, r#"do "w1",do "w2",do null,do 7,do 8"#),
            (true, RunState::Undone, r#"undo 8,undo 7,undo "w2",undo "w1""#),
            (true, RunState::Undone, ""),
            (false, RunState::Succeeded, r#"do "w1",do "w2",do null,do 7,do 8"#),
        ] {
            journal =
                run(&plan, journal, &Options { undo, ..Options::default() }, &calls, &TwoNodes, pending())
                    .await
                    .journal;
            assert_eq!((journal.state, calls.0.take().join(",").as_str()), (state, expected));
        }
    }
}
