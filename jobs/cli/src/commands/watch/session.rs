//! What the tasks of a running watch share, and its result so far.

use std::{
    cell::{Cell, OnceCell, RefCell},
    rc::Rc,
    time::Duration,
};

use jiff::Timestamp;
use keelwatch_kube::Cluster;
use keelwatch_network::watch::Watch;
use keelwatch_parking::Parking;
use keelwatch_results::{
    Name, Run,
    announce::Notified,
    changes::{self, ClusterChange},
};
use tokio::time::{Instant, sleep};

use super::duty::Duty;
use crate::{alerts::Alerts, reading::earlier::Earlier, settings::Settings, storage::Storage};

/// How often each task looks for something to do.
const GLANCE: Duration = Duration::from_millis(200);
/// The result of a large cluster is costly to make, so the tasks share one of up to this age.
const SNAPSHOT_LIFE: Duration = Duration::from_secs(5);

pub struct Identity {
    pub cluster: Name,
    pub uid: Option<String>,
}

/// Where a watch's results and alerts go.
pub struct Outlets<'a> {
    pub settings: &'a Settings,
    pub storage: &'a Storage,
    pub alerts: Alerts<'a>,
    pub cluster: Option<Cluster>,
    pub parking: Option<Parking>,
}

pub struct Session<'a> {
    pub watch: Watch,
    pub outlets: Outlets<'a>,
    pub duty: Cell<Duty>,
    pub earlier: Earlier,
    pub notified: RefCell<Notified>,
    pub notified_in_git: RefCell<Notified>,
    pub notified_in_cluster: RefCell<Notified>,
    /// The deploys and rotations, as last read.
    pub recorded_changes: RefCell<Vec<ClusterChange>>,
    identity: Identity,
    run_id: OnceCell<Name>,
    snapshot: RefCell<Option<(Mark, Rc<Run>)>>,
}

/// When a task last did its work, and what the incidents were then.
#[derive(Clone, Copy)]
pub struct Mark {
    at: Instant,
    revision: u64,
}

impl<'a> Session<'a> {
    pub fn new(watch: Watch, identity: Identity, earlier: Earlier, outlets: Outlets<'a>) -> Self {
        Self {
            watch,
            outlets,
            duty: Cell::new(Duty::WarmingUp),
            notified: RefCell::new(earlier.notified.clone()),
            notified_in_git: RefCell::new(earlier.notified.clone()),
            notified_in_cluster: RefCell::default(),
            earlier,
            recorded_changes: RefCell::default(),
            identity,
            run_id: OnceCell::new(),
            snapshot: RefCell::default(),
        }
    }

    pub fn mark(&self) -> Mark {
        Mark { at: Instant::now(), revision: self.watch.revision() }
    }

    /// Waits until the incidents have changed and `least` has passed since `last`, or else until `most` has.
    pub async fn wait_after(&self, last: Mark, least: Duration, most: Duration) {
        self.wait_until(|| {
            last.at.elapsed() >= if self.watch.revision() == last.revision { most } else { least }
        })
        .await
    }

    pub async fn wait_until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            sleep(GLANCE).await;
        }
    }

    pub fn result_so_far(&self) -> Rc<Run> {
        let is_current =
            |mark: &Mark| mark.revision == self.watch.revision() && mark.at.elapsed() < SNAPSHOT_LIFE;
        let kept = self.snapshot.borrow().clone().filter(|(mark, _)| is_current(mark));
        let (mark, run) = kept.unwrap_or_else(|| (self.mark(), Rc::new(self.result(false).0)));
        self.snapshot.replace(Some((mark, Rc::clone(&run))));
        run
    }

    /// Also returns what kept the watch from doing its job.
    pub fn last_result(&self) -> (Run, Option<String>) {
        self.result(true)
    }

    /// IDs sort by the time at which their watch began.
    pub fn result_id(&self) -> Name {
        self.run_id.get().cloned().unwrap_or_else(|| self.result(false).0.run)
    }

    pub fn forget_result_so_far(&self) {
        self.snapshot.take();
    }

    fn result(&self, is_last: bool) -> (Run, Option<String>) {
        let mut outcome = self.watch.outcome(is_last);
        let trouble = outcome.trouble.take();
        let mut run =
            Run::new(self.identity.cluster.clone(), self.identity.uid.clone(), outcome, fastrand::u16(..));
        if self.watch.has_begun() {
            run.run = self.run_id.get_or_init(|| run.run.clone()).clone();
        }
        run.updated = Some(match self.duty.get() {
            Duty::On => self.watch.now(),
            // The result of the watch on duty must stay the latest.
            Duty::WarmingUp => run.started,
            Duty::Relieved { last_on_duty } => last_on_duty,
        });
        run.changes = self.watch.node_changes();
        changes::note(&mut run, &self.recorded_changes.borrow(), self.earlier.latest.as_ref());
        self.outlets.settings.waivers().apply(&mut run, Timestamp::now());
        (run, trouble)
    }
}

/// Returns the run without the findings that have ended, for gauges.
pub fn as_it_stands(run: &Run) -> Run {
    run.with_findings(run.findings.iter().filter(|finding| finding.until.is_none()).cloned().collect())
}
