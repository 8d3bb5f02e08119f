//! A rotation's results on their way to Git. They are saved beside the rotation, so a Git outage never halts it.

use std::{cell::RefCell, collections::VecDeque, fmt::Display, time::Duration};

use keelwatch_results::{Name, Outcome, Run, rotation::RotationState};

use crate::{Kind, Record};

const SAVE_INTERVAL: Duration = Duration::from_secs(2);
/// Each result has every step so far, so dropping an old one loses no step.
const MAX_UNSAVED: usize = 32;
/// A stage of hosts stores its progress this many times, however many hosts there are.
const PARTS_OF_A_STAGE: usize = 4;

pub struct History {
    cluster: Name,
    cluster_uid: Option<String>,
    unsaved: RefCell<VecDeque<Run>>,
}

/// A result is stored only when this changes. Each result lists every host, so one for each host would be quadratic.
#[derive(PartialEq)]
pub(crate) struct Milestone {
    state: RotationState,
    is_running: bool,
    done: String,
    failure: Option<String>,
    blockers: Vec<String>,
    parts_done: usize,
}

impl Milestone {
    pub fn of<K: Kind>(record: &Record<K>) -> Self {
        let waiting = record.next_stage().map_or(0, |stage| record.hosts_waiting_for(stage.name).count());
        Self {
            state: record.state.clone(),
            is_running: record.is_running,
            done: record.done.to_string(),
            failure: record.failure.clone(),
            blockers: record.blockers.clone(),
            parts_done: PARTS_OF_A_STAGE * (record.hosts.len() - waiting) / record.hosts.len().max(1),
        }
    }
}

impl History {
    pub fn new(cluster: Name, cluster_uid: Option<String>) -> Self {
        Self { cluster, cluster_uid, unsaved: RefCell::default() }
    }

    pub fn as_run(&self, outcome: Outcome) -> Run {
        Run::new(self.cluster.clone(), self.cluster_uid.clone(), outcome, fastrand::u16(..))
    }

    pub(crate) fn add(&self, outcome: Outcome) {
        let mut unsaved = self.unsaved.borrow_mut();
        if unsaved.len() == MAX_UNSAVED {
            unsaved.pop_front();
        }
        unsaved.push_back(self.as_run(outcome));
    }

    /// It is safe to cancel, because committing a run twice changes nothing.
    pub async fn save<E>(&self, commit: &impl AsyncFn(Vec<Run>) -> Result<(), E>) -> Result<(), E> {
        let runs = Vec::from_iter(self.unsaved.borrow().iter().cloned());
        let names: Vec<_> = runs.iter().map(|run| run.run.clone()).collect();
        if !runs.is_empty() {
            commit(runs).await?;
            self.unsaved.borrow_mut().retain(|run| !names.contains(&run.run));
        }
        Ok(())
    }

    /// It never returns.
    pub async fn keep_saving<T, E: Display>(&self, commit: &impl AsyncFn(Vec<Run>) -> Result<(), E>) -> T {
        let mut has_warned = false;
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            if let Err(error) = self.save(commit).await
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("Cannot store the history in Git. The rotation continues: {error:#}");
            }
        }
    }
}
