//! Runs a rotation's stages: takes the lock, builds the plan, and keeps the record.

mod hosts;
mod objects;
mod plan;
mod pods;
mod start;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::{Cluster, Lease, LeaseError};
use keelwatch_results::{
    Outcome,
    rotation::{ROTATION_RECORD, Stage},
};
use keelwatch_stages::journal;
use keelwatch_x509::issue::Authority;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use crate::{
    Decision, Error, Ledger, Record, Request, Tools, access::Access, decide, host::Facts, record::ABORTED,
    status,
};

/// Longer than any one host's step.
const ABORT_TIME: Duration = Duration::from_secs(600);

/// By the name of the node.
type Survey = BTreeMap<String, Facts>;

pub trait Observer {
    /// It must not wait: a Git outage may not halt a rotation.
    fn changed(&self, outcome: Outcome);
    fn show(&self, progress: &dyn Fn() -> String);
}

pub struct Ended {
    pub outcome: Outcome,
    /// Why it stopped short, or had nothing to do, though nothing is wrong.
    pub pause: Option<String>,
    pub error: Option<Error>,
}

struct Rotation<'a> {
    ledger: &'a Ledger,
    request: &'a Request,
    tools: &'a Tools,
    observer: &'a dyn Observer,
    uploaded: Option<Authority>,
    clock_correction: SignedDuration,
    /// `None` until `start` has passed.
    record: RefCell<Option<Record>>,
    /// Keeps saves in order when steps run side by side.
    saving: Mutex<()>,
    access: RefCell<Access>,
    /// Until a host is changed, and for a few seconds at most.
    last_survey: RefCell<Option<(Instant, Rc<Survey>)>>,
    nodes_checked: Cell<Option<Instant>>,
    steps_at_work: Cell<usize>,
    hosts_at_work: Cell<usize>,
    pause: RefCell<Option<String>>,
    error: RefCell<Option<Error>>,
}

/// Goes on until `request.until`, a failure or a pause; or until `stop` gives a reason, or the Lease is lost.
pub async fn run(
    ledger: &Ledger,
    request: &Request,
    tools: &Tools,
    observer: &dyn Observer,
    holder: &str,
    stop: impl Future<Output = String>,
) -> Result<Ended, Error> {
    // Whatever can be refused is, before anything is made.
    if let (rotation, Decision::Begin) = Rotation::prepare(ledger, request, tools, observer).await? {
        rotation.fit_nodes().await?;
    }
    ledger.make_namespace().await?;
    let lease =
        take_lease(&ledger.cluster, holder).await.map_err(|error| Error::Refused(error.to_string()))?;
    let locked = async {
        let (rotation, decision) = Rotation::prepare(ledger, request, tools, observer).await?;
        rotation.carry_out(decision).await
    };
    // A host's Job that is at work finishes by itself, and the next runner waits for it.
    let ended = tokio::select! {
        ended = locked.boxed_local() => ended,
        reason = lease.hold() => return Err(Error::Refused(format!("stopped by {reason}"))),
        reason = stop => Err(Error::Refused(format!("stopped by {reason}; the same command goes on"))),
    };
    release(&lease).await;
    ended
}

/// Asks a runner that is at work to stop after its step, and waits for that. No file and no key is touched.
pub async fn abort(ledger: &Ledger, id: Option<&str>, holder: &str) -> Result<Record, Error> {
    let abortable = async || match ledger.record().await? {
        None => Err(Error::Refused("there is no rotation to abort".to_owned())),
        Some(record) if id.is_some_and(|id| id != record.id) => {
            Err(Error::Refused(format!("the cluster's rotation is {}", record.id)))
        }
        Some(record) if record.is_complete() => Err(Error::Refused(format!("{} is complete", record.id))),
        Some(record) => Ok(record),
    };
    let give_up = Instant::now() + ABORT_TIME;
    let lease = loop {
        abortable().await?;
        ledger.request_abort(true).await?;
        match take_lease(&ledger.cluster, holder).await {
            Err(LeaseError::Held { .. }) if Instant::now() < give_up => {}
            taken => break taken.map_err(|error| Error::Refused(error.to_string()))?,
        }
    };
    let aborting = async {
        let record = Record { state: ABORTED.to_owned(), ..abortable().await? };
        ledger.save(&record).await?;
        ledger.request_abort(false).await.map(|()| record)
    };
    let aborted = aborting.await;
    release(&lease).await;
    aborted
}

async fn take_lease(cluster: &Cluster, holder: &str) -> Result<Lease, LeaseError> {
    Lease::take(cluster, ROTATION_RECORD, holder).await
}

async fn release(lease: &Lease) {
    if let Err(error) = lease.release().await {
        tracing::warn!("The Lease is left to lapse: {error}");
    }
}

impl<'a> Rotation<'a> {
    async fn prepare(
        ledger: &'a Ledger,
        request: &'a Request,
        tools: &'a Tools,
        observer: &'a dyn Observer,
    ) -> Result<(Self, Decision), Error> {
        let cluster = &ledger.cluster;
        let mut record = ledger.record().await?;
        let decision = decide(record.as_ref(), request).map_err(Error::Refused)?;
        let clock_correction = cluster.clock_correction().await;
        let now = Timestamp::now() + clock_correction;
        match (&decision, &mut record) {
            (Decision::Begin, _) => record = None,
            (Decision::TurnBack, Some(record)) => {
                record.may_turn_back(now).map_err(Error::Refused)?;
                record.turn_back();
            }
            _ => {}
        }
        let chosen = record.as_ref().filter(|record| record.done >= Stage::NewCa);
        let uploaded = match (request.new_ca.uploaded(ledger, now).await, chosen) {
            (uploaded, None) => uploaded?,
            (Ok(Some(given)), Some(record)) if *given.certificate() != record.to => {
                return Err(Error::Refused(format!(
                    "{} already has its new CA, {}",
                    record.id,
                    record.to.label()
                )));
            }
            // Its source may have been deleted since, and is no longer needed.
            (_, Some(_)) => None,
        };
        let old = match chosen {
            Some(record) => record.old(),
            None => {
                keelwatch_workloads::published(cluster, Some("kube-system"))
                    .await?
                    .into_values()
                    .next()
                    .unwrap_or_default()
                    .cas
            }
        };
        if let Some(uploaded) = &uploaded {
            crate::new_ca::differs_from(uploaded.certificate(), &old).map_err(Error::Refused)?;
        }
        let old = if matches!(decision, Decision::Nothing(_)) { Default::default() } else { old };
        let rotation = Self {
            access: RefCell::new(Access::open(cluster, request.kubeconfig_out.as_deref(), &old)?),
            ledger,
            request,
            tools,
            observer,
            uploaded,
            clock_correction,
            record: RefCell::new(record),
            saving: Mutex::default(),
            last_survey: RefCell::default(),
            nodes_checked: Cell::default(),
            steps_at_work: Cell::default(),
            hosts_at_work: Cell::default(),
            pause: RefCell::default(),
            error: RefCell::default(),
        };
        Ok((rotation, decision))
    }

    async fn carry_out(&self, decision: Decision) -> Result<Ended, Error> {
        let record = self.record.borrow().clone();
        match (decision, record) {
            (Decision::Nothing(reason), record) => {
                // A runner may have been killed between its last two writes.
                if record.is_some_and(|record| record.is_complete()) {
                    self.ledger.delete_keys().await?;
                }
                self.pause.replace(Some(reason));
            }
            (_, record) => {
                if let Some(record) = &record {
                    self.ledger.request_abort(false).await?;
                    self.wait_for_earlier_jobs().await?;
                    self.change_access(async |access| access.trust(&record.cas).await).await?;
                }
                let plan = plan::of(record.map(|record| record.done), self.request)?;
                let journal = journal::blank(&plan, "rotation");
                let options = Default::default();
                keelwatch_stages::run(&plan, journal, &options, self, self, self.until_paused()).await;
            }
        }
        let record = self.record.borrow();
        let error = self.error.take();
        let refusal = error
            .as_ref()
            .filter(|error| record.is_none() && matches!(error, Error::Failed(_)))
            .map(Error::to_string);
        Ok(Ended {
            outcome: status::outcome(record.as_ref(), refusal.as_deref(), self.now()),
            pause: self.pause.take(),
            error,
        })
    }

    /// A pause lets every step that is at work finish. An abort waits only for those on hosts.
    async fn until_paused(&self) -> String {
        for tick in 0_u64.. {
            sleep(Duration::from_millis(200)).await;
            let may_abort = tick % 10 == 9 && self.record.borrow().is_some();
            let is_aborted = may_abort && self.is_aborted().await && self.hosts_at_work.get() == 0;
            if is_aborted || self.pause.borrow().is_some() && self.steps_at_work.get() == 0 {
                break;
            }
        }
        "a pause".to_owned()
    }

    async fn is_aborted(&self) -> bool {
        let is_requested = self.ledger.is_abort_requested().await;
        if is_requested {
            self.pause.replace(Some("Stopped, because `keelwatch rotate abort` asked for it".to_owned()));
        }
        is_requested
    }

    fn cluster(&self) -> &Cluster {
        &self.ledger.cluster
    }

    fn now(&self) -> Timestamp {
        Timestamp::now() + self.clock_correction
    }

    fn record(&self) -> Result<Record, Error> {
        self.record.borrow().clone().ok_or_else(|| Error::Failed("the rotation has not started".to_owned()))
    }

    /// Changes the record, saves it, and tells of it.
    async fn note<T>(&self, change: impl FnOnce(&mut Record, Timestamp) -> T) -> Result<T, Error> {
        let _in_order = self.saving.lock().await;
        let mut record = self.record()?;
        let now = self.now();
        let before = status::outcome(Some(&record), None, now);
        let result = change(&mut record, Timestamp::from_second(now.as_second()).unwrap_or(now));
        self.record.replace(Some(record.clone()));
        self.ledger.save(&record).await?;
        let after = status::outcome(Some(&record), None, now);
        if (&after.data, &after.findings) != (&before.data, &before.findings) {
            self.observer.changed(after);
        }
        Ok(result)
    }

    async fn change_access(
        &self,
        change: impl AsyncFnOnce(Access) -> Result<Access, Error>,
    ) -> Result<(), Error> {
        let access = self.access.borrow().clone();
        self.access.replace(change(access).await?);
        Ok(())
    }
}

/// Tries until `attempt` gives `Ok(Ok(_))`. Its inner error says what is still awaited.
async fn wait_for<T>(
    limit: Duration,
    attempt: impl AsyncFn() -> Result<Result<T, String>, Error>,
) -> Result<T, Error> {
    let started = Instant::now();
    let mut pause = Duration::from_millis(250);
    loop {
        match attempt().await? {
            Ok(value) => return Ok(value),
            Err(awaited) if started.elapsed() > limit => {
                return Err(Error::Failed(format!("after {} s, {awaited}", limit.as_secs())));
            }
            Err(_) => sleep(pause).await,
        }
        pause = (started.elapsed() / 20).clamp(pause, Duration::from_secs(5));
    }
}
