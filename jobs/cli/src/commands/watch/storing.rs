//! Stores a watch's result while it runs, so that little is lost if it is killed.

use std::{future::pending, slice, time::Duration};

use anyhow::Result;
use keelwatch_results::Run;
use tokio::time::sleep;

use super::session::Session;
use crate::alerts::commit_notified;

/// This bounds the commits during a storm.
const LEAST_PAUSE: Duration = Duration::from_secs(30);
const PARK_EVERY: Duration = Duration::from_secs(30);
/// With no ConfigMap to park in, Git is the only place for a checkpoint.
const COMMIT_EVERY_WITHOUT_PARKING: Duration = Duration::from_secs(50);
/// This keeps the heartbeat and the report fresh during a long watch.
const COMMIT_EVERY: Duration = Duration::from_secs(3_600);

impl Session<'_> {
    pub async fn keep_committing<T>(&self) -> T {
        let storage = self.outlets.storage;
        let parking = self.outlets.parking.as_ref();
        self.wait_until(|| self.is_on_duty() && self.is_stored()).await;
        loop {
            let mark = self.mark();
            let run = self.result_so_far();
            let committing = async {
                storage.save(slice::from_ref(&run), parking).await?;
                self.after_commit(&run).await
            };
            let pause = match committing.await {
                Ok(()) if parking.is_some() => COMMIT_EVERY,
                Ok(()) => COMMIT_EVERY_WITHOUT_PARKING,
                Err(error) => {
                    tracing::warn!("Will try again to store the watch in {}: {error:#}", storage.location());
                    LEAST_PAUSE
                }
            };
            self.wait_after(mark, LEAST_PAUSE, pause).await;
        }
    }

    /// The next Job commits what a killed one has parked.
    pub async fn keep_parking<T>(&self) -> T {
        let Some(parking) = &self.outlets.parking else { return pending().await };
        self.wait_until(|| self.is_on_duty()).await;
        loop {
            sleep(PARK_EVERY).await;
            if let Err(error) = parking.park(slice::from_ref(&self.result_so_far())).await {
                tracing::warn!("Cannot park the watch in the ConfigMap {parking}: {error:#}");
            }
        }
    }

    pub async fn after_commit(&self, run: &Run) -> Result<()> {
        let notified = self.notified.borrow().clone();
        if self.is_stored() && self.is_on_duty() && notified != *self.notified_in_git.borrow() {
            commit_notified(self.outlets.storage, run, &notified).await?;
            self.notified_in_git.replace(notified);
        }
        self.outlets.alerts.beat(self.is_stored()).await
    }

    fn is_stored(&self) -> bool {
        self.outlets.settings.no_store != Some(true)
    }
}
