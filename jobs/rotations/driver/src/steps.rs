//! Carries out the steps of a rotation's plan, and pauses between them when it must.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use jiff::Timestamp;
use keelwatch_results::{
    rotation::HostRole,
    stages::{RunState, StagesData},
    text::some_of,
};
use keelwatch_stages::{
    Options, RecordError, RunContext,
    executors::{Cancel, Executor, StepFailure, Try},
    journal,
};
use tokio::time::{Instant, sleep};

use crate::{
    Actions, CLUSTER, Error, Kind, Record, Rotation, Stage, Targets,
    plan::{StagePart, Step, TargetGroup, plan},
};

const NODE_CHECK_LIFE: Duration = Duration::from_secs(30);
/// How often one run goes back to an earlier stage before it fails.
const MAX_REPEATS: usize = 3;
const PAUSE_POLL: Duration = Duration::from_millis(200);
const PAUSE_POLLS_PER_ABORT_POLL: u64 = 10;

pub(crate) struct StepRunner<'a, K: Kind, A> {
    rotation: &'a Rotation<'a, K>,
    actions: &'a A,
    show_progress: fn(&dyn Fn() -> String),
    started: Timestamp,
    running_steps: Cell<usize>,
    running_hosts: Cell<usize>,
    pause: RefCell<Option<String>>,
    error: RefCell<Option<Error>>,
}

impl<'a, K: Kind, A: Actions<K>> StepRunner<'a, K, A> {
    pub fn new(
        rotation: &'a Rotation<'a, K>,
        actions: &'a A,
        show_progress: fn(&dyn Fn() -> String),
    ) -> Self {
        Self {
            rotation,
            actions,
            show_progress,
            started: rotation.whole_seconds(),
            running_steps: Cell::default(),
            running_hosts: Cell::default(),
            pause: RefCell::default(),
            error: RefCell::default(),
        }
    }

    /// Runs the stages that the request asks for. If it pauses before the last, it returns the reason.
    pub async fn run(&self) -> Result<Option<String>, Error> {
        if self.rotation.has_record() {
            self.rotation.amend(|record| self.note_request(record))?;
            if let Err(error) = self.actions.resume(self.rotation).await {
                self.fail_next_stage(error.clone()).await;
                return Err(error);
            }
        }
        let mut repeats = 0;
        loop {
            match self.run_remaining_stages().await {
                Err(Error::SentBack(reason)) if repeats < MAX_REPEATS => tracing::warn!("{reason}"),
                Err(Error::SentBack(reason)) => {
                    self.fail_next_stage(Error::Failed(reason.clone())).await;
                    return Err(Error::Failed(reason));
                }
                Err(error) => return Err(error),
                Ok(()) => break,
            }
            repeats += 1;
        }
        if self.rotation.read(|record| record.is_running) == Ok(true) {
            self.rotation.update(|record| record.is_running = false).await?;
        }
        Ok(self.pause.take())
    }

    async fn run_remaining_stages(&self) -> Result<(), Error> {
        let plan = plan(self.rotation.read(|record| record.done).ok(), self.rotation.request)?;
        let blank = journal::blank(&plan, "rotation");
        let end =
            keelwatch_stages::run(&plan, blank, &Options::default(), self, self, self.until_paused()).await;
        let problem = scheduler_problem(&end.journal).filter(|_| self.error.borrow().is_none());
        if let Some(problem) = problem {
            self.fail_next_stage(Error::Failed(problem)).await;
        }
        self.error.take().map_or(Ok(()), Err)
    }

    fn note_request(&self, record: &mut Record<K>) {
        record.until = Some(self.rotation.request.until);
        record.flags.clone_from(&self.rotation.request.flags);
    }

    /// Returns the targets that a `List` step found.
    async fn execute(&self, Step { stage, part }: &Step<K>, target: &str) -> Result<Vec<String>, Error> {
        match part {
            StagePart::Enter => self.enter(stage).await?,
            StagePart::List(TargetGroup::Hosts(role)) => return self.hosts_to_change(stage, *role).await,
            StagePart::List(TargetGroup::Workloads) => {
                let workloads = self.actions.workloads(self.rotation).await?;
                self.rotation.expect_workloads(workloads.len());
                return Ok(workloads);
            }
            StagePart::Change(TargetGroup::Hosts(role)) => self.change_host(stage, *role, target).await?,
            StagePart::Change(TargetGroup::Workloads) => self.change_workload(stage, target).await?,
            StagePart::Leave => self.leave(stage).await?,
        }
        Ok(Vec::new())
    }

    async fn enter(&self, stage: &Stage<K>) -> Result<(), Error> {
        if self.rotation.has_record() {
            self.rotation.update(|record| record.begin(stage, None, self.now())).await?;
        }
        self.rotation.set_verifying(None);
        self.rotation.report_begun(None);
        self.rotation.log_progress();
        self.check_all(stage.gate).await?;
        self.change_cluster(stage.prepare).await
    }

    async fn leave(&self, stage: &Stage<K>) -> Result<(), Error> {
        let creates_the_record = !self.rotation.has_record();
        match stage.targets {
            Targets::Cluster => self.change_cluster(&[stage.change]).await?,
            // A node may have joined since the stage listed its hosts.
            Targets::Hosts => {
                self.rotation.set_verifying(Some(stage.name));
                self.rotation.current_nodes(self.actions).await?;
            }
            Targets::Workloads => {}
        }
        self.rotation.report_begun(None);
        self.check_all(stage.verify).await?;
        self.change_cluster(stage.finish).await?;
        let finish = |record: &mut Record<K>| {
            if creates_the_record {
                self.note_request(record);
                record.begin(stage, None, self.started);
            }
            record.finish_stage(stage, self.now());
            record.is_complete()
        };
        // The keys go last, so that a rotation can be rolled back for as long as it is not on record as complete.
        if self.rotation.update(finish).await? {
            self.rotation.store.delete_keys().await?;
        }
        Ok(())
    }

    async fn hosts_to_change(&self, stage: &Stage<K>, role: HostRole) -> Result<Vec<String>, Error> {
        let last = self.actions.last_hosts().await;
        let only = self.rotation.request.only_host.as_ref();
        self.rotation.read(|record| {
            let waiting = record.hosts_waiting_for(stage.name);
            let mut hosts: Vec<_> = waiting
                .filter(|(name, host)| host.role == role && only.is_none_or(|only| only == *name))
                .collect();
            // A host whose change was interrupted goes first, so that two are never half changed.
            hosts.sort_by_key(|(name, host)| {
                (host.tried < Some(stage.name), last.iter().rposition(|last| last == *name))
            });
            hosts.into_iter().map(|(name, _)| name.clone()).collect()
        })
    }

    async fn change_host(&self, stage: &Stage<K>, role: HostRole, name: &str) -> Result<(), Error> {
        // Changing a worker locks no other node out, so the nodes need not be listed for each one.
        if role == HostRole::ControlPlane || !self.rotation.has_checked_nodes_within(NODE_CHECK_LIFE) {
            self.rotation.current_nodes(self.actions).await?;
        }
        self.rotation.change_host(self.actions, stage, name).await
    }

    async fn change_workload(&self, stage: &Stage<K>, subject: &str) -> Result<(), Error> {
        let started = Instant::now();
        self.rotation.report_begun(Some(subject));
        self.rotation.log_progress();
        self.actions.change(self.rotation, stage.change, subject).await?;
        self.rotation.report_restarted(started.elapsed());
        Ok(())
    }

    async fn check_all(&self, checks: &[K::Check]) -> Result<(), Error> {
        for check in checks {
            self.actions.check(self.rotation, *check).await?;
        }
        Ok(())
    }

    async fn change_cluster(&self, changes: &[K::Change]) -> Result<(), Error> {
        for change in changes {
            self.actions.change(self.rotation, *change, CLUSTER).await?;
        }
        Ok(())
    }

    async fn must_pause(&self, step: &Step<K>) -> bool {
        if let Some(reason) = self.closed_window().or_else(|| self.hosts_left_out(step)) {
            self.pause.replace(Some(reason));
        }
        self.is_aborted().await || self.pause.borrow().is_some()
    }

    fn closed_window(&self) -> Option<String> {
        let window =
            self.rotation.request.window.as_ref().filter(|window| !window.is_open(self.rotation.now()))?;
        Some(format!(
            "Paused, because the time is outside the window {window}. Run the same command within it"
        ))
    }

    /// With `--host`, a stage of hosts cannot finish until the other hosts have had their turn.
    fn hosts_left_out(&self, Step { stage, part }: &Step<K>) -> Option<String> {
        if *part != StagePart::Leave
            || stage.targets != Targets::Hosts
            || self.rotation.request.only_host.is_none()
        {
            return None;
        }
        let waiting = |record: &Record<K>| {
            Vec::from_iter(record.hosts_waiting_for(stage.name).map(|(name, _)| name.clone()))
        };
        let left = self.rotation.read(waiting).ok().filter(|left| !left.is_empty())?;
        Some(format!("{} has yet to be done on {}", stage.name, some_of(&left)))
    }

    async fn is_aborted(&self) -> bool {
        let is_requested = self.rotation.has_record() && self.rotation.store.is_abort_requested().await;
        if is_requested {
            self.pause.replace(Some("Stopped, because `keelwatch rotate abort` asked for it".to_owned()));
        }
        is_requested
    }

    /// A pause lets every running step finish. An abort waits only for the steps on hosts.
    async fn until_paused(&self) -> String {
        for poll in 1_u64.. {
            sleep(PAUSE_POLL).await;
            let is_aborted = poll.is_multiple_of(PAUSE_POLLS_PER_ABORT_POLL) && self.is_aborted().await;
            let is_paused = self.pause.borrow().is_some();
            if is_aborted && self.running_hosts.get() == 0 || is_paused && self.running_steps.get() == 0 {
                break;
            }
        }
        "a pause".to_owned()
    }

    async fn fail(&self, stage: &Stage<K>, host: Option<&str>, error: Error) {
        let cause = error.to_string();
        let is_repeated = matches!(error, Error::SentBack(_));
        self.error.borrow_mut().get_or_insert(error);
        if self.rotation.has_record()
            && !is_repeated
            && let Err(further) =
                self.rotation.update(|record| record.fail(stage, host, &cause, self.now())).await
        {
            tracing::warn!("The failure could not be recorded: {further}");
        }
    }

    /// For a failure that belongs to no step.
    async fn fail_next_stage(&self, error: Error) {
        let next = self.rotation.read(Record::next_stage).ok().flatten();
        self.fail(next.unwrap_or(Stage::first()), None, error).await;
    }

    fn now(&self) -> Timestamp {
        self.rotation.whole_seconds()
    }
}

impl<K: Kind, A: Actions<K>> Executor<Step<K>> for StepRunner<'_, K, A> {
    async fn run(&self, attempt: Try<'_, Step<K>>, cancel: Cancel) -> Result<String, StepFailure> {
        let step = attempt.action;
        let target = attempt.item.as_ref().and_then(|item| item.as_str()).unwrap_or(CLUSTER);
        let host = matches!(step.part, StagePart::Change(TargetGroup::Hosts(_))).then_some(target);
        let work = async {
            if self.must_pause(step).await {
                return std::future::pending().await;
            }
            let step_count = Counted::new(&self.running_steps);
            let host_count = host.map(|_| Counted::new(&self.running_hosts));
            match Box::pin(self.execute(step, target)).await {
                Ok(targets) => Ok(serde_json::json!(targets).to_string()),
                Err(Error::Paused(reason)) => {
                    self.pause.replace(Some(reason));
                    drop((step_count, host_count));
                    std::future::pending().await
                }
                Err(error) => {
                    let failure = StepFailure::new(error.to_string());
                    self.fail(step.stage, host, error).await;
                    Err(failure)
                }
            }
        };
        tokio::select! {
            done = work => done,
            _ = cancel => Err(StepFailure::new("it was stopped")),
        }
    }
}

impl<K: Kind, A> RunContext for StepRunner<'_, K, A> {
    fn wants_stages_logged(&self) -> bool {
        false
    }

    /// A rotation keeps its own record, in the cluster.
    async fn record(&self, _: StagesData) -> Result<(), RecordError> {
        Ok(())
    }

    fn show(&self, _: &dyn Fn() -> String) {
        (self.show_progress)(&|| self.rotation.progress_line());
    }
}

/// Why the stage runner did not finish the plan, unless it was only paused.
fn scheduler_problem(journal: &StagesData) -> Option<String> {
    let problem = journal.stages.iter().find_map(|stage| stage.problem.as_ref());
    match (problem, journal.state) {
        (Some(problem), _) => Some(problem.message.clone()),
        (None, RunState::Succeeded | RunState::Stopped) => None,
        (None, state) => {
            let cause = journal.steps.iter().find_map(|step| step.error.as_deref());
            Some(format!(
                "the stage runner ended as {}: {}",
                state.as_str(),
                cause.unwrap_or("it gave no cause")
            ))
        }
    }
}

/// Counts a step for as long as it runs, however it ends.
struct Counted<'a>(&'a Cell<usize>);

impl<'a> Counted<'a> {
    fn new(count: &'a Cell<usize>) -> Self {
        count.set(count.get() + 1);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}
