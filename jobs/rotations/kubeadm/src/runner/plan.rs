//! The rotation as a plan for the stage runner, and what each of its steps does.

use std::{cell::Cell, num::NonZeroUsize, time::Duration};

use keelwatch_results::{
    Name,
    rotation::{HostRole, Stage},
    stages::StagesData,
};
use keelwatch_stages::{
    Action, Items, Plan, RecordError, RunContext,
    executors::{Cancel, Executor, StepFailure, Try},
};

use super::Rotation;
use crate::{Error, Request};

/// Every step has deadlines of its own, and a stage has as many steps as the cluster has hosts.
const STAGE_TIME: Duration = Duration::from_secs(14 * 86_400);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Step {
    /// Checks that the stage is safe to begin.
    Enter(Stage),
    OnHost(Stage),
    OnWorkload(Stage),
    /// Checks that the stage has had its effect, and records it.
    Leave(Stage),
}

/// One chain, of the stages after `done`. With one host it ends at the first stage of hosts.
pub fn of(done: Option<Stage>, request: &Request) -> Result<Plan<Step>, Error> {
    let mut chain: Vec<keelwatch_stages::Stage<Step>> = Vec::new();
    let mut add = |name: String, step, items, parallelism| {
        let depends = Vec::from_iter(chain.last().map(|last| last.name.to_string()));
        let plain = keelwatch_stages::Stage::new(Name::resembling(&name), Action::Run(step));
        chain.push(keelwatch_stages::Stage { depends, items, parallelism, timeout: STAGE_TIME, ..plain });
    };
    for stage in Stage::ALL.into_iter().filter(|stage| Some(*stage) > done && *stage <= request.until) {
        let gate = format!("{stage}-gate");
        if stage > Stage::NewCa {
            add(gate.clone(), Step::Enter(stage), Items::None, None);
        }
        if stage.is_of_hosts() {
            for (role, at_once) in
                [(HostRole::ControlPlane, NonZeroUsize::MIN), (HostRole::Worker, request.pace.workers)]
            {
                let hosts = Items::Nodes(format!("{stage} {}", role.as_str()));
                add(format!("{stage}-on-{}", role.as_str()), Step::OnHost(stage), hosts, Some(at_once));
            }
        } else if stage.is_of_pods() {
            add(
                format!("{stage}-restarts"),
                Step::OnWorkload(stage),
                Items::OutputOf(gate),
                Some(request.pace.workloads),
            );
        }
        add(stage.to_string(), Step::Leave(stage), Items::None, None);
        if stage.is_of_hosts() && request.only_host.is_some() {
            break;
        }
    }
    let slots = request.pace.workers.max(request.pace.workloads);
    Plan::new(Name::resembling("rotation"), slots, chain).map_err(|error| Error::Refused(error.to_string()))
}

impl Rotation<'_> {
    /// The runbook. Gives the workloads to restart, where there are any.
    async fn take(&self, step: Step, item: &str) -> Result<Vec<String>, Error> {
        if let Step::Enter(stage) = step {
            self.note(|record, now| record.begin(stage, None, now)).await?;
        }
        match step {
            Step::Leave(Stage::Start) => return self.start().await.map(|()| Vec::new()),
            Step::Leave(Stage::NewCa) => self.choose_new_ca().await?,

            Step::Enter(Stage::HostsTrustBothCas) => self.learn_cas_in_use().await?,
            Step::Leave(Stage::HostsTrustBothCas) => {
                self.require_hosts_at(Stage::HostsTrustBothCas).await?;
                self.publish(&self.record()?.both).await?;
            }

            Step::Enter(Stage::HostsUpdateCerts) => {
                self.require_pods_at(Stage::PodsTrustBothCas).await?;
                self.require_hosts_at(Stage::HostsTrustBothCas).await?;
                self.renew_own_certificate().await?;
            }
            Step::Leave(Stage::HostsUpdateCerts) => self.require_hosts_at(Stage::HostsUpdateCerts).await?,

            Step::Enter(Stage::HostsTrustNewCa) => {
                self.require_hosts_at(Stage::HostsUpdateCerts).await?;
                self.renew_own_certificate().await?;
            }
            Step::Leave(Stage::HostsTrustNewCa) => {
                self.require_hosts_at(Stage::HostsTrustNewCa).await?;
                self.publish(&(&self.record()?.to).into()).await?;
                self.forget_old_client_cas().await?;
            }

            Step::Enter(Stage::Complete) => {
                self.require_published_alone().await?;
                self.require_pods_at(Stage::PodsTrustNewCa).await?;
                self.require_hosts_at(Stage::HostsTrustNewCa).await?;
            }
            Step::Leave(Stage::Complete) => self.clean_up().await?,

            Step::OnHost(stage) => self.change_host(stage, item).await?,
            Step::Enter(stage) => return self.stale_workloads(stage).await,
            Step::OnWorkload(_) => self.restart(item).await?,
            Step::Leave(stage) => self.confirm_restarts(stage).await?,
        }
        if let Step::Leave(stage) = step {
            self.note(|record, now| record.finish(stage, None, now)).await?;
        }
        // Last of all, so that a rotation that is not on record as complete can always be rolled back.
        if step == Step::Leave(Stage::Complete) {
            self.ledger.delete_keys().await?;
        }
        Ok(Vec::new())
    }

    async fn renew_own_certificate(&self) -> Result<(), Error> {
        let record = self.record()?;
        let ca = self.ledger.key_of(&record.to).await?;
        self.change_access(async |access| access.reissue(&ca, &record.old(), self.now()).await).await
    }

    async fn must_pause(&self, step: Step) -> bool {
        let record = self.record.borrow().clone();
        if let Some(window) = self.request.window.as_ref().filter(|window| !window.is_open(self.now())) {
            self.pause.replace(Some(format!(
                "Paused, because it is outside the window {window}. The same command goes on within it"
            )));
        } else if let (Step::Leave(stage), Some(record)) = (step, &record) {
            let left: Vec<_> = record.waiting_for(stage).map(|(name, _)| name.as_str()).collect();
            if stage.is_of_hosts() && self.request.only_host.is_some() && !left.is_empty() {
                self.pause.replace(Some(format!(
                    "{stage} has yet to be done on {}",
                    keelwatch_results::text::some_of(&left)
                )));
            }
        }
        record.is_some() && self.is_aborted().await || self.pause.borrow().is_some()
    }

    async fn fail(&self, step: Step, item: &str, error: &Error) {
        let (Step::Enter(stage) | Step::OnHost(stage) | Step::OnWorkload(stage) | Step::Leave(stage)) = step;
        let host = Some(item).filter(|_| matches!(step, Step::OnHost(_)));
        if self.record.borrow().is_some()
            && let Err(further) =
                self.note(|record, now| record.fail(stage, host, &error.to_string(), now)).await
        {
            tracing::warn!("The failure could not be put on record: {further}");
        }
        self.error.borrow_mut().get_or_insert(error.clone());
    }
}

/// Counts a step for as long as it is at work, however it ends.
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

impl Executor<Step> for Rotation<'_> {
    async fn run(&self, attempt: Try<'_, Step>, cancel: Cancel) -> Result<String, StepFailure> {
        let step = *attempt.action;
        let item = attempt.item.as_ref().and_then(|item| item.as_str()).unwrap_or_default();
        let work = async {
            if self.must_pause(step).await {
                return std::future::pending().await;
            }
            let _counted = (
                Counted::new(&self.steps_at_work),
                matches!(step, Step::OnHost(_)).then(|| Counted::new(&self.hosts_at_work)),
            );
            match Box::pin(self.take(step, item)).await {
                Ok(workloads) => Ok(serde_json::json!(workloads).to_string()),
                Err(error) => {
                    self.fail(step, item, &error).await;
                    Err(StepFailure::new(error.to_string()))
                }
            }
        };
        tokio::select! {
            done = work => done,
            _ = cancel => Err(StepFailure::new("it was stopped")),
        }
    }
}

impl RunContext for Rotation<'_> {
    /// `selector` is a stage and a role.
    async fn nodes(&self, selector: &str) -> Result<Vec<String>, String> {
        let (stage, role) = selector.split_once(' ').unwrap_or_default();
        let record = self.record().map_err(|error| error.to_string())?;
        let is_chosen = |name: &String| self.request.only_host.as_ref().is_none_or(|only| only == name);
        let waiting = record
            .waiting_for(stage.parse()?)
            .filter(|(name, host)| host.role.as_str() == role && is_chosen(name));
        let mut names: Vec<_> = waiting.map(|(name, _)| name.clone()).collect();
        // A host that was cut off goes first, so that two are never unsettled. The leader goes last: one election, not three.
        let leader = self.controller_manager_host().await;
        names.sort_by_key(|name| {
            (record.hosts[name].tried < stage.parse().ok(), Some(name) == leader.as_ref())
        });
        Ok(names)
    }

    /// The rotation keeps its own record, in the cluster.
    async fn record(&self, _: StagesData) -> Result<(), RecordError> {
        Ok(())
    }

    fn show(&self, progress: &dyn Fn() -> String) {
        self.observer.show(progress);
    }
}
