//! The hand-over between watches that overlap. Only the one that is on duty announces and commits.
//!
//! A new watch takes the duty, in the parking ConfigMap, once it has warmed up. The old one sees that, and ends.

use std::time::Duration;

use jiff::Timestamp;
use keelwatch_network::watch::HandOver;
use keelwatch_parking::Parking;
use tokio::time::{sleep, timeout};

use super::session::Session;
use crate::reading::earlier::Earlier;

const KEY: &str = "watch.json";
const CHECK_EVERY: Duration = Duration::from_secs(5);
/// This is less than a new watch needs to warm up, so that an overlap never looks like a gap.
const RENEW_EVERY: Duration = Duration::from_secs(15);
/// The old watch may be sending a message just as the duty is taken from it.
const LAST_MESSAGE_TIME: Duration = Duration::from_secs(2);
/// An alert must not wait for an API server that is down.
pub const API_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
pub enum Duty {
    WarmingUp,
    On,
    Relieved { last_on_duty: Timestamp },
}

pub async fn last_hand_over(parking: Option<&Parking>, earlier: &Earlier) -> Option<HandOver> {
    let in_cluster = match parking {
        Some(parking) => parking.record(KEY).await.ok().flatten(),
        None => None,
    };
    let in_git = earlier.latest.as_ref().and_then(HandOver::of);
    in_git.into_iter().chain(in_cluster).max_by_key(|it: &HandOver| it.watched_until)
}

impl Session<'_> {
    pub fn is_on_duty(&self) -> bool {
        self.duty.get() == Duty::On
    }

    pub fn is_relieved(&self) -> bool {
        matches!(self.duty.get(), Duty::Relieved { .. })
    }

    /// Returns when another watch has taken over.
    pub async fn stay_on_duty(&self) {
        self.wait_until(|| self.watch.is_warm()).await;
        self.take_duty().await;
        loop {
            let mark = self.mark();
            self.renew_duty().await;
            let checking = async {
                while self.confirm_duty().await {
                    sleep(CHECK_EVERY).await;
                }
            };
            tokio::select! {
                () = checking => return tracing::info!("Stopping: the next watch has taken over"),
                () = self.wait_after(mark, Duration::from_secs(1), RENEW_EVERY) => {}
            }
        }
    }

    /// If the record cannot be read, this watch stays on duty: a message twice is better than none.
    pub async fn confirm_duty(&self) -> bool {
        if let Some(parking) = &self.outlets.parking
            && let Ok(Ok(Some(holder))) = timeout(API_TIME, parking.record::<HandOver>(KEY)).await
            && holder.run > self.result_id()
            && self.is_on_duty()
        {
            self.duty.set(Duty::Relieved { last_on_duty: self.watch.now().min(holder.taken_at) });
        }
        self.is_on_duty()
    }

    /// A watch that began later keeps the duty.
    pub async fn renew_duty(&self) {
        let Some(parking) = &self.outlets.parking else { return };
        let own = self.watch.hand_over(self.result_id());
        let renew = |holder: Option<HandOver>| match holder {
            Some(holder) if holder.run > own.run => holder,
            Some(holder) if holder.run == own.run => own.clone().taken_at(holder.taken_at),
            _ => own.clone(),
        };
        if let Err(error) = parking.change_record(KEY, renew).await {
            tracing::debug!("cannot record the watch in the ConfigMap {parking}: {error}");
        }
    }

    /// It does nothing unless the watch has warmed up, and has not taken the duty yet.
    pub async fn take_duty(&self) {
        if !self.watch.is_warm() || self.duty.get() != Duty::WarmingUp {
            return;
        }
        let previous = last_hand_over(self.outlets.parking.as_ref(), &self.earlier).await;
        if let Some(previous) = previous.filter(|previous| previous.run != self.result_id()) {
            self.watch.take_over(&previous);
        }
        if self.outlets.parking.is_some() {
            self.renew_duty().await;
            sleep(LAST_MESSAGE_TIME).await;
        }
        self.duty.set(Duty::On);
        self.forget_result_so_far();
        tracing::info!("Watching: {}", self.watch.status());
    }
}
