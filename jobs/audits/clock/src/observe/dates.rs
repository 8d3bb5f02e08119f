//! Asking the API server for the time, through the `Date` header.

use std::time::Duration;

use keelwatch_kube::Cluster;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::Timeline;
use crate::{
    bounds::{MILLISECOND, Micros},
    estimate::apiserver::next_probe_time,
    observation::DateProbe,
};

/// This many probes give a median round trip that ignores the TLS handshake of the first.
const BRIEF_PROBES: usize = 3;
const BRIEF_TIME: Duration = Duration::from_secs(1);
/// Keeps the probes to one or two a second.
const PAUSE: Micros = 250 * MILLISECOND;
/// A probe that hangs for this long at the end of the watch counts as unanswered.
const HUNG: Duration = Duration::from_secs(5);

pub struct Prober<'a> {
    cluster: &'a Cluster,
    timeline: &'a Timeline,
    probes: Vec<DateProbe>,
    unanswered: usize,
}

impl<'a> Prober<'a> {
    pub fn new(cluster: &'a Cluster, timeline: &'a Timeline) -> Self {
        Self { cluster, timeline, probes: Vec::new(), unanswered: 0 }
    }

    /// The result is accurate to about half a second.
    pub async fn probe_briefly(&mut self) {
        let until = Instant::now() + BRIEF_TIME;
        for _ in 0..BRIEF_PROBES {
            self.probe().await;
            if Instant::now() > until {
                break;
            }
        }
    }

    /// After ten probes, the result is accurate to about one round trip. Later probes can detect a step.
    pub async fn bisect_until(&mut self, until: Instant) {
        loop {
            let now = self.timeline.now();
            let wait = next_probe_time(&self.probes, now + PAUSE) - now;
            let send = Instant::now() + Duration::from_micros(wait.unsigned_abs());
            if send >= until {
                return;
            }
            sleep_until(send).await;
            if timeout_at(until, self.probe()).await.is_err() {
                self.unanswered += usize::from(send.elapsed() > HUNG);
            }
        }
    }

    pub fn was_always_answered(&self) -> bool {
        self.unanswered == 0
    }

    pub fn into_probes(self) -> Vec<DateProbe> {
        self.probes
    }

    async fn probe(&mut self) {
        let sent = self.timeline.now();
        match self.cluster.date().await {
            Ok(date) => {
                let received = self.timeline.now();
                self.probes.extend(date.map(|date| DateProbe {
                    sent,
                    received,
                    date: date.as_microsecond(),
                }));
            }
            Err(error) => {
                tracing::debug!("no answer to a time probe: {error}");
                self.unanswered += 1;
            }
        }
    }
}
