//! `keelwatch stages run`: check, lock, take up the journal, run, record.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures::FutureExt;
use jiff::Timestamp;
use keelwatch_input::suggestion;
use keelwatch_kube::Cluster;
use keelwatch_results::{
    Name, Run,
    stages::{RunState, StagesData, StepState},
    text::{printable, some_of},
};
use keelwatch_stages::{
    Action, Command, Items, Options, Plan, RunEnd,
    executors::{Kubernetes, Local},
    journal,
};

use super::{
    ExecutorKind, RunArgs, load,
    lock::Lock,
    record::{self, Recorder},
};
use crate::{
    cluster_name, gate::Gate, log_queue, logging, output, reading, settings::Settings, shutdown::Shutdown,
    storage::Storage,
};

/// After a signal, for the last commit.
const DRAIN_TIME: Duration = Duration::from_secs(15);
const SHOWN_LOGS: usize = 5;

struct Invocation<'a> {
    args: &'a RunArgs,
    settings: &'a Settings,
    /// `None` with --no-store.
    storage: Option<&'a Storage>,
    plan: Plan<Command>,
    cluster: Option<Cluster>,
    cluster_name: Name,
}

pub async fn run(args: &RunArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    log_queue::start();
    let mut shutdown = Shutdown::listen()?;
    let invocation = shutdown.interrupt(Invocation::prepare(args, settings, storage)).await?;
    let name = shutdown.interrupt(invocation.run_name()).await?;
    let blank = journal::blank(
        &invocation.plan,
        if invocation.kubernetes().is_some() { "kubernetes" } else { "local" },
    );
    let lock = match invocation.kubernetes() {
        Some(cluster) => shutdown.interrupt(Lock::in_cluster(cluster, &name, &blank.runner)).await?,
        None => Lock::on_this_machine(storage.location(), &invocation.cluster_name, &name)?,
    };
    let gate = invocation.run_locked(name, blank, &lock, &mut shutdown).await;
    let _ = shutdown.drain(DRAIN_TIME, lock.release().map(Ok)).await;
    gate
}

impl<'a> Invocation<'a> {
    async fn prepare(args: &'a RunArgs, settings: &'a Settings, storage: &'a Storage) -> Result<Self> {
        let mut plan = load(&args.plan)?;
        plan.parallelism = args.parallelism.unwrap_or(plan.parallelism);
        check_against_flags(&plan, args, settings)?;
        let lists_nodes = plan.stages().iter().any(|stage| matches!(stage.items, Items::Nodes(_)));
        let wants_cluster = args.executor == ExecutorKind::Kubernetes || lists_nodes;
        let cluster = if wants_cluster { Some(settings.connect().await?) } else { None };
        let cluster_name = match &cluster {
            Some(cluster) => cluster_name::for_journal(cluster, settings, storage).await?,
            None => settings.cluster.as_deref().cloned().unwrap_or(record::no_cluster()),
        };
        let storage = Some(storage).filter(|_| settings.no_store != Some(true));
        Ok(Self { args, settings, storage, plan, cluster, cluster_name })
    }

    fn kubernetes(&self) -> Option<&Cluster> {
        self.cluster.as_ref().filter(|_| self.args.executor == ExecutorKind::Kubernetes)
    }

    async fn find(&self, run: Option<&Name>) -> Result<Option<(Run, StagesData)>> {
        let Some(storage) = self.storage else { return Ok(None) };
        record::find(storage, &self.cluster_name, self.plan.name(), run).await
    }

    async fn run_name(&self) -> Result<Name> {
        match &self.args.run_id {
            Some(name) => Ok(name.clone()),
            None => {
                Ok(record::default_name(self.plan.name(), self.find(None).await?.as_ref(), self.args.undo))
            }
        }
    }

    async fn run_locked(
        &self,
        name: Name,
        blank: StagesData,
        lock: &Lock,
        shutdown: &mut Shutdown,
    ) -> Result<Gate> {
        let lost = lock.hold().boxed_local().shared();
        let (recorder, journal) = tokio::select! {
            begun = shutdown.interrupt(self.begin(name, blank)) => begun?,
            reason = lost.clone() => bail!("stopped by {reason}"),
        };
        let identity = format!("{} {} {}", recorder.run, self.plan.name(), recorder.started.as_second());
        let jobs = self
            .kubernetes()
            .map(|cluster| Kubernetes::new(cluster, &recorder.run, &identity, self.settings.image.clone()));
        let options = Options { approved: self.args.approve.iter().cloned().collect(), undo: self.args.undo };
        let stop = async {
            tokio::select! {
                signal = shutdown.next() => signal.to_owned(),
                reason = lost.clone() => reason,
            }
        };
        let ended = match &jobs {
            Some(jobs) => keelwatch_stages::run(&self.plan, journal, &options, jobs, &recorder, stop).await,
            None => {
                keelwatch_stages::run(
                    &self.plan,
                    journal,
                    &options,
                    &Local { run: recorder.run.clone() },
                    &recorder,
                    stop,
                )
                .await
            }
        };
        // The lock is kept up meanwhile. If it is lost all the same, the journal itself refuses a second writer.
        let still_held = lost.then(|_| std::future::pending());
        tokio::select! {
            gate = shutdown.drain(DRAIN_TIME, self.finish(ended, &recorder, jobs.as_ref())) => gate,
            gate = still_held => gate,
        }
    }

    /// Nothing runs until the journal has been written once, which shows that it can be.
    async fn begin(&self, name: Name, blank: StagesData) -> Result<(Recorder<'_>, StagesData)> {
        let (read, earlier) = self.find(Some(&name)).await?.unzip();
        let mut journal = match earlier {
            Some(earlier) => self.resume(&name, earlier, blank)?,
            None if self.args.undo => bail!("there is no journal of the run {name} to undo"),
            None => blank,
        };
        tracing::info!(
            "{} the run {name}",
            if self.args.undo {
                "Undoing"
            } else if read.is_some() {
                "Continuing"
            } else {
                "Starting"
            }
        );
        journal.state = if self.args.undo { RunState::Undoing } else { RunState::Running };
        journal.due = Some(Timestamp::now());
        let cluster_uid = match &self.cluster {
            Some(cluster) => cluster.uid().await.ok().flatten(),
            None => None,
        };
        let recorder = Recorder {
            storage: self.storage,
            cluster: self.cluster.as_ref(),
            cluster_name: self.cluster_name.clone(),
            cluster_uid,
            run: name,
            started: read.as_ref().map_or(Timestamp::now(), |run| run.started),
            read,
        };
        recorder.save(recorder.as_run(&journal)).await?;
        Ok((recorder, journal))
    }

    fn resume(&self, name: &Name, earlier: StagesData, blank: StagesData) -> Result<StagesData> {
        ensure!(
            earlier.plan == blank.plan,
            "the run {name} is of the plan {}: choose another --run-id",
            earlier.plan
        );
        let changes = journal::changes(&earlier, &blank);
        ensure!(
            changes.is_empty() || self.args.accept_changed_plan,
            "the plan has changed since the run {name} began: {}. Use a new --run-id to start afresh, or \
             --accept-changed-plan to continue without repeating finished steps",
            some_of(&changes)
        );
        let cut_off: Vec<_> = earlier
            .steps
            .iter()
            .filter(|step| step.state == StepState::Running)
            .map(|step| step.label())
            .collect();
        if self.args.undo && (earlier.state == RunState::Running || !cut_off.is_empty()) {
            ensure!(
                self.kubernetes().is_none(),
                "the run {name} may still have running Jobs: run it until it stops, and then undo it"
            );
            let uncertain = journal::uncertain_stages(&earlier);
            ensure!(
                uncertain.is_empty() || self.args.accept_unknown_steps,
                "the runner of {name} was killed, so it is not known which steps of {} had finished. Run the plan \
                 until it stops and then undo it, or add --accept-unknown-steps to undo only the recorded steps",
                some_of(&uncertain)
            );
            tracing::warn!(
                "The run was cut off, and steps that the journal does not have as finished are not undone: {}",
                printable(&some_of(&[cut_off, uncertain.into_iter().map(str::to_owned).collect()].concat()))
            );
        }
        Ok(journal::continued(blank, earlier))
    }

    async fn finish(
        &self,
        RunEnd { journal, logs, stopped_by }: RunEnd,
        recorder: &Recorder<'_>,
        jobs: Option<&Kubernetes>,
    ) -> Result<Gate> {
        logging::end_progress();
        for (label, log) in logs.iter().filter(|(_, log)| !log.is_empty()).take(SHOWN_LOGS) {
            let lines: String = log.lines().map(|line| format!("\n  {}", printable(line))).collect();
            tracing::error!("{} failed, and its output ended with:{lines}", printable(label));
        }
        let runs = [recorder.as_run(&journal)];
        log_queue::flush(Duration::from_secs(1));
        let printed = output::print_runs(
            &runs,
            &reading::statuses_of(&runs, Default::default(), self.settings),
            self.settings,
        );
        recorder.save(runs[0].clone()).await?;
        if let Some(reason) = stopped_by {
            bail!("stopped by {reason}; the same command continues the run {}", recorder.run);
        }
        if let Some(jobs) = jobs {
            jobs.remove_jobs().await.context("cannot remove the run's Jobs")?;
        }
        printed.map(|()| Gate::closed_if(journal.state == RunState::Failed))
    }
}

fn check_against_flags(plan: &Plan<Command>, args: &RunArgs, settings: &Settings) -> Result<()> {
    let gates = plan.stages().iter().filter(|stage| stage.approval).map(|stage| stage.name.as_str());
    if let Some(unknown) = args.approve.iter().find(|name| !gates.clone().any(|gate| gate == *name)) {
        bail!("--approve: no stage `{unknown}` has `approval: true`; {}", suggestion(unknown, gates));
    }
    let lacks_an_image = |action: &Action<Command>| matches!(action, Action::Run(command) | Action::Until(command, _) if !command.has_image());
    let bare = plan.stages().iter().find(|stage| lacks_an_image(&stage.action));
    if let (Some(stage), ExecutorKind::Kubernetes, None) = (bare, args.executor, &settings.image) {
        bail!(
            "{}: the stage `{}` has no image: give it or the plan an `image`, or use --image",
            args.plan.display(),
            stage.name
        );
    }
    Ok(())
}
