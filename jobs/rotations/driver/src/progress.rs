//! One line that says where a running rotation is, what it is waiting for, and how long it has left.

use std::{num::NonZeroUsize, time::Duration};

use keelwatch_results::{rotation::HostRole, text};
use tokio::time::Instant;

use crate::{Kind, Record, Request, Rotation, Stage, Targets};

/// These are the guesses until a step has been timed.
const CONTROL_PLANE_STEP_SECONDS: u64 = 15;
const WORKER_STEP_SECONDS: u64 = 8;
const WORKLOAD_SECONDS: u64 = 15;
const GATE_SECONDS: u64 = 5;
/// A wait is logged this often. A terminal shows it all the time.
const LOG_INTERVAL: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(crate) struct Progress {
    /// The host or workload that was begun last.
    target: Option<String>,
    waiting_for: Option<String>,
    last_logged: Option<Instant>,
    /// The workloads of the latest stage that has any.
    workloads: usize,
    workloads_done: usize,
    workload_seconds: u64,
}

/// The expected time for one stage to change this many hosts.
pub fn host_stage_seconds(control_plane: usize, workers: usize, parallel_workers: NonZeroUsize) -> u64 {
    control_plane as u64 * CONTROL_PLANE_STEP_SECONDS
        + workers.div_ceil(parallel_workers.get()) as u64 * WORKER_STEP_SECONDS
}

impl<K: Kind> Rotation<'_, K> {
    /// `awaited` is a sentence, such as "the Job x is still running".
    pub fn report_waiting(&self, awaited: &str) {
        self.progress.borrow_mut().waiting_for = Some(awaited.to_owned());
        let is_due = self.progress.borrow().last_logged.is_none_or(|logged| logged.elapsed() >= LOG_INTERVAL);
        if is_due {
            self.log_progress();
        }
    }

    /// Lets the time left include restarts before a stage has listed them.
    pub fn expect_workloads(&self, number: usize) {
        let mut progress = self.progress.borrow_mut();
        *progress = Progress { workloads: number, last_logged: progress.last_logged, ..Progress::default() };
    }

    /// With no `target`, it is a stage's gate or its verification that begins.
    pub(crate) fn report_begun(&self, target: Option<&str>) {
        self.progress.borrow_mut().target = target.map(str::to_owned);
        self.progress.borrow_mut().waiting_for = None;
    }

    pub(crate) fn report_restarted(&self, took: Duration) {
        let mut progress = self.progress.borrow_mut();
        progress.workloads_done += 1;
        progress.workload_seconds += took.as_secs();
    }

    pub(crate) fn log_progress(&self) {
        self.progress.borrow_mut().last_logged = Some(Instant::now());
        tracing::info!("{}", self.progress_line());
    }

    pub(crate) fn progress_line(&self) -> String {
        let progress = self.progress.borrow();
        let line = self.read(|record| progress.line(Some(record), self.request));
        text::printable(&line.unwrap_or_else(|_| progress.line(None, self.request)))
    }
}

impl Progress {
    fn line<K: Kind>(&self, record: Option<&Record<K>>, request: &Request<K>) -> String {
        let stage = record.map_or(Stage::first(), |record| record.next_stage().unwrap_or(Stage::last()));
        let number = K::STAGES.iter().filter(|other| other.name <= stage.name).count();
        let mut line = format!("Stage {number} of {}, {}", K::STAGES.len(), stage.name);
        match (record, &self.target, stage.targets) {
            (Some(record), Some(host), Targets::Hosts) => {
                let begun =
                    record.hosts.values().filter(|host| host.tried.max(host.done) >= Some(stage.name));
                line += &format!(": host {} of {}, {host}", begun.count().max(1), record.hosts.len());
            }
            (_, Some(workload), Targets::Workloads) => {
                let number = self.workloads.min(self.workloads_done + 1);
                line += &format!(": workload {number} of {}, {workload}", self.workloads);
            }
            _ => {}
        }
        if let Some(record) = record {
            line += &format!(" (about {} min left)", self.seconds_left(record, request).div_ceil(60).max(1));
        }
        line.extend(self.waiting_for.iter().map(|awaited| format!(". Waiting: {awaited}")));
        line
    }

    fn seconds_left<K: Kind>(&self, record: &Record<K>, request: &Request<K>) -> u64 {
        let control_plane_step =
            mean_step(record, HostRole::ControlPlane).unwrap_or(CONTROL_PLANE_STEP_SECONDS);
        let worker_step = mean_step(record, HostRole::Worker).unwrap_or(WORKER_STEP_SECONDS);
        let workload =
            self.workload_seconds.checked_div(self.workloads_done as u64).unwrap_or(WORKLOAD_SECONDS);
        let seconds_for = |(index, stage): (usize, &Stage<K>)| match stage.targets {
            Targets::Cluster => 0,
            Targets::Hosts => {
                let left =
                    |role| record.hosts_waiting_for(stage.name).filter(|(_, host)| host.role == role).count();
                left(HostRole::ControlPlane) as u64 * control_plane_step
                    + left(HostRole::Worker).div_ceil(request.parallel_workers.get()) as u64 * worker_step
            }
            Targets::Workloads => {
                let left = self.workloads.saturating_sub(if index == 0 { self.workloads_done } else { 0 });
                left.div_ceil(request.parallel_workloads.get()) as u64 * workload
            }
        };
        let stages = Stage::between(Some(record.done), request.until).enumerate();
        stages.map(|stage| seconds_for(stage) + GATE_SECONDS).sum()
    }
}

fn mean_step<K: Kind>(record: &Record<K>, role: HostRole) -> Option<u64> {
    let has_role = |name: &String| record.hosts.get(name).is_some_and(|host| host.role == role);
    let steps = record.steps.iter().filter(|step| !step.failed && step.host.as_ref().is_some_and(has_role));
    let seconds: Vec<_> = steps
        .filter_map(|step| Some(step.finished?.duration_since(step.started).as_secs().unsigned_abs()))
        .collect();
    seconds.iter().sum::<u64>().checked_div(seconds.len() as u64)
}
