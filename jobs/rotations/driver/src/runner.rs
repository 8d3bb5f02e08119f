//! The driver's commands: run or roll back, abort, and status.

use std::time::Duration;

use futures::FutureExt;
use jiff::Timestamp;
use keelwatch_kube::{Lease, LeaseError};
use keelwatch_results::{
    Outcome,
    rotation::{ROTATION_RECORD, RotationState},
};
use tokio::time::Instant;

use crate::{
    Actions, Decision, Error, History, Kind, Record, Request, Rotation, RotationStore, Targets, status,
    steps::StepRunner,
};

/// Longer than any one host's step.
const ABORT_TIME: Duration = Duration::from_secs(600);

pub struct Driver {
    pub store: RotationStore,
    pub history: History,
    /// A name that is unique to this process. It holds the Lease and signs the record.
    pub runner: String,
    /// Called a few times a second.
    pub show_progress: fn(&dyn Fn() -> String),
}

/// A run that has a result to print.
pub struct RotationEnd {
    pub outcome: Outcome,
    pub ending: Ending,
}

#[derive(Debug, PartialEq)]
pub enum Ending {
    /// It finished the stage that was asked for.
    Reached,
    /// It stopped early or had nothing to do, for this reason. Nothing is wrong.
    Paused(String),
    /// The outcome has the finding.
    Failed,
}

impl Driver {
    /// Runs until `request.until`, a failure or a pause; or until `stop` gives a reason or the Lease is lost.
    /// A failed stage is an `Ending`. An error means that there is no verdict.
    pub async fn run<K: Kind>(
        &self,
        request: &Request<K>,
        actions: &impl Actions<K>,
        stop: impl Future<Output = String>,
    ) -> Result<RotationEnd, Error> {
        // Whatever can be refused is refused before anything is created.
        self.load_and_validate(request, actions).await?;
        self.store.ensure_namespace(K::STAGES.iter().any(|stage| stage.targets == Targets::Hosts)).await?;
        let lease = self.take_lease().await.map_err(|error| Error::Refused(error.to_string()))?;
        // A Job that is running on a host finishes by itself, and the next runner waits for it.
        let end = tokio::select! {
            biased;
            reason = lease.hold() => return Err(Error::Interrupted(format!("stopped by {reason}"))),
            reason = stop => Err(Error::Interrupted(format!("stopped by {reason}: run the same command to continue"))),
            end = self.run_locked(request, actions).boxed_local() => end,
        };
        release(&lease).await;
        end
    }

    /// What `run` would decide, and the record that it would continue from.
    pub async fn preview<K: Kind>(
        &self,
        request: &Request<K>,
    ) -> Result<(Decision, Option<Record<K>>), Error> {
        request.apply_to(self.store.record().await?, self.now().await)
    }

    pub async fn status<K: Kind>(&self) -> Result<Outcome, Error> {
        let mut record = self.store.record::<K>().await?;
        let mut runner_is_alive = Some(false);
        if record.as_ref().is_some_and(|record| !record.is_complete()) {
            runner_is_alive = Lease::is_being_renewed(self.store.cluster(), ROTATION_RECORD).await.ok();
            // The runner may have finished while its Lease was being watched.
            record = self.store.record().await?;
        }
        Ok(status::outcome(record.as_ref(), runner_is_alive, self.now().await))
    }

    /// Asks a running runner to stop after its step, and waits for that. No file and no key is touched.
    pub async fn abort<K: Kind>(&self, id: Option<&str>) -> Result<Outcome, Error> {
        let deadline = Instant::now() + ABORT_TIME;
        let lease = loop {
            abortable(self.store.record::<K>().await?, id)?;
            self.store.request_abort().await?;
            match self.take_lease().await {
                Err(LeaseError::Held { .. }) if Instant::now() < deadline => {}
                taken => break taken.map_err(|error| Error::Refused(error.to_string()))?,
            }
        };
        let aborted = self.record_abort::<K>(id).await;
        release(&lease).await;
        aborted
    }

    async fn run_locked<K: Kind>(
        &self,
        request: &Request<K>,
        actions: &impl Actions<K>,
    ) -> Result<RotationEnd, Error> {
        // Another runner may have changed the record while this one waited for the Lease.
        let (rotation, decision) = self.load_and_validate(request, actions).await?;
        if let Decision::Nothing(reason) = decision {
            // A runner may have been killed between its last two writes.
            if rotation.read(Record::is_complete)? {
                self.store.delete_keys().await?;
                if rotation.read(|record| record.failure.is_some())? {
                    rotation.update(|record| record.failure = None).await?;
                }
            }
            let outcome =
                rotation.read(|record| status::outcome(Some(record), Some(false), rotation.now()))?;
            return Ok(RotationEnd { outcome, ending: Ending::Paused(reason) });
        }
        rotation.claim().await?;
        let ran = StepRunner::new(&rotation, actions, self.show_progress).run().await;
        rotation.complete_history();
        match ran {
            Ok(pause) => Ok(RotationEnd {
                outcome: rotation.outcome(),
                ending: pause.map_or(Ending::Reached, Ending::Paused),
            }),
            Err(Error::Failed(cause)) if !rotation.has_record() => Ok(RotationEnd {
                outcome: status::not_started::<K>(&cause, rotation.now()),
                ending: Ending::Failed,
            }),
            Err(Error::Failed(_)) => Ok(RotationEnd { outcome: rotation.outcome(), ending: Ending::Failed }),
            Err(error) => Err(error),
        }
    }

    async fn load_and_validate<'a, K: Kind>(
        &'a self,
        request: &'a Request<K>,
        actions: &impl Actions<K>,
    ) -> Result<(Rotation<'a, K>, Decision), Error> {
        let (rotation, decision) = Rotation::load(&self.store, request, &self.history, &self.runner).await?;
        actions.validate(&rotation, &decision).await?;
        Ok((rotation, decision))
    }

    async fn record_abort<K: Kind>(&self, id: Option<&str>) -> Result<Outcome, Error> {
        let (record, mut writer) = self.store.record_for_update::<K>(&self.runner).await?;
        let record = Record { state: RotationState::Aborted, is_running: false, ..abortable(record, id)? };
        writer.claim().await?;
        writer.save(&record).await?;
        let outcome = status::outcome(Some(&record), Some(false), self.now().await);
        self.history.add(outcome.clone());
        Ok(outcome)
    }

    async fn take_lease(&self) -> Result<Lease, LeaseError> {
        Lease::take(self.store.cluster(), ROTATION_RECORD, &self.runner).await
    }

    async fn now(&self) -> Timestamp {
        Timestamp::now() + self.store.cluster().clock_correction().await
    }
}

fn abortable<K: Kind>(record: Option<Record<K>>, id: Option<&str>) -> Result<Record<K>, Error> {
    match record {
        None => Err(Error::Refused("there is no rotation to abort".to_owned())),
        Some(record) if id.is_some_and(|id| id != record.id) => {
            Err(Error::Refused(format!("the cluster's rotation is {}", record.id)))
        }
        Some(record) if record.is_complete() => Err(Error::Refused(format!("{} is complete", record.id))),
        Some(record) => Ok(record),
    }
}

async fn release(lease: &Lease) {
    if let Err(error) = lease.release().await {
        tracing::warn!("Could not release the Lease, which will expire by itself: {error}");
    }
}
