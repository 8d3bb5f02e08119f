//! Sends each change of a rotation to Git, beside the rotation and never in its way.

use std::{cell::RefCell, time::Duration};

use anyhow::Result;
use keelwatch_kubeadm::Observer;
use keelwatch_results::{Name, Outcome, Run};

use crate::{logging, storage::Storage};

const INTERVAL: Duration = Duration::from_secs(2);

pub struct History<'a> {
    /// `None` with --no-store.
    pub storage: Option<&'a Storage>,
    pub cluster: Name,
    pub cluster_uid: Option<String>,
    pub unsaved: RefCell<Vec<Run>>,
}

impl History<'_> {
    pub fn as_run(&self, outcome: Outcome) -> Run {
        Run::new(self.cluster.clone(), self.cluster_uid.clone(), outcome, fastrand::u16(..))
    }

    /// Never ends.
    pub async fn keep_saving<T>(&self) -> T {
        let mut has_warned = false;
        loop {
            tokio::time::sleep(INTERVAL).await;
            if let Err(error) = self.save().await
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("The history is behind, and the rotation goes on: {error:#}");
            }
        }
    }

    /// It may be cut off: to save a run again changes nothing.
    pub async fn save(&self) -> Result<()> {
        let runs = self.unsaved.borrow().clone();
        let (Some(storage), number @ 1..) = (self.storage, runs.len()) else { return Ok(()) };
        storage.call(move |store| store.save(&runs)).await?;
        self.unsaved.borrow_mut().drain(..number);
        Ok(())
    }
}

impl Observer for History<'_> {
    fn changed(&self, outcome: Outcome) {
        self.unsaved.borrow_mut().extend(self.storage.map(|_| self.as_run(outcome)));
    }

    fn show(&self, progress: &dyn Fn() -> String) {
        logging::live(progress);
    }
}
