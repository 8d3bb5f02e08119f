//! Tells the receivers of each incident at once, whatever state Git is in.

use std::time::Duration;

use anyhow::Error;
use keelwatch_results::Run;
use tokio::time::timeout;

use super::{
    duty::API_TIME,
    session::{Session, as_it_stands},
};
use crate::{alerts::Alerts, changes};

/// Incidents that open within this time of each other share a message.
const LEAST_PAUSE: Duration = Duration::from_secs(2);
/// An end is announced only after a quiet time, and Alertmanager forgets its alerts when it restarts.
const LOOK_AGAIN: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(5);

impl Session<'_> {
    pub async fn keep_announcing<T>(&self) -> T {
        self.wait_until(|| self.is_on_duty()).await;
        if self.outlets.alerts.has_receiver() && !Alerts::is_for(&self.result_so_far()) {
            tracing::warn!("No notification is sent by a watch with a node selector");
        }
        loop {
            let mark = self.mark();
            let (is_on_duty, ..) =
                tokio::join!(self.confirm_duty(), self.recall_notified(), self.read_changes());
            let errors = if is_on_duty { self.announce(&self.result_so_far()).await } else { Vec::new() };
            errors.iter().for_each(|error| tracing::warn!("{error:#}"));
            self.wait_after(mark, LEAST_PAUSE, if errors.is_empty() { LOOK_AGAIN } else { RETRY }).await;
        }
    }

    /// Does at the end of the watch what would otherwise be left to the next round.
    pub async fn announce_and_hand_over(&self, run: &Run) -> Vec<Error> {
        self.renew_duty().await;
        if self.confirm_duty().await { self.announce(run).await } else { Vec::new() }
    }

    async fn announce(&self, run: &Run) -> Vec<Error> {
        let alerts = &self.outlets.alerts;
        if !Alerts::is_for(run) {
            return Vec::new();
        }
        let mut errors = Vec::new();
        if alerts.has_receiver() {
            let known = self.notified.borrow().clone();
            let after;
            (after, errors) = alerts.announce(run, &known).await;
            self.notified.replace(after.clone());
            if let Some(parking) =
                self.outlets.parking.as_ref().filter(|_| after != *self.notified_in_cluster.borrow())
            {
                let _ = timeout(RETRY, parking.remember_notified(&run.job, &after)).await;
            }
        }
        errors.extend(alerts.push_metrics(&as_it_stands(run)).await.err());
        errors
    }

    async fn recall_notified(&self) {
        let Some(parking) = self.outlets.parking.as_ref().filter(|_| self.outlets.alerts.has_receiver())
        else {
            return;
        };
        let job = keelwatch_results::Name::resembling(keelwatch_results::network::JOB);
        if let Ok(in_cluster) = timeout(API_TIME, parking.notified(&job)).await {
            self.notified.replace_with(|own| own.clone().or_later(in_cluster.clone()));
            self.notified_in_cluster.replace(in_cluster);
        }
    }

    async fn read_changes(&self) {
        let Some(cluster) = &self.outlets.cluster else { return };
        if let Ok(Some(recorded)) = timeout(API_TIME, changes::recorded(cluster, self.outlets.settings)).await
            && self.recorded_changes.replace(recorded.clone()) != recorded
        {
            self.forget_result_so_far();
        }
    }
}
