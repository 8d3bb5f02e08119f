//! Polling with a deadline.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Error, Kind, Rotation};

pub enum Wait<T> {
    Ready(T),
    /// With what is still awaited.
    Waiting(String),
}

impl<K: Kind> Rotation<'_, K> {
    /// Calls `look` until it is ready, less often as time passes. Reaching `limit` fails the stage.
    pub async fn wait_for<T>(
        &self,
        limit: Duration,
        look: impl AsyncFn() -> Result<Wait<T>, Error>,
    ) -> Result<T, Error> {
        let started = Instant::now();
        loop {
            match look().await? {
                Wait::Ready(value) => return Ok(value),
                Wait::Waiting(awaited) if started.elapsed() > limit => {
                    return Err(Error::Failed(format!("after {} s, {awaited}", limit.as_secs())));
                }
                Wait::Waiting(awaited) => self.report_waiting(&awaited),
            }
            sleep((started.elapsed() / 20).clamp(Duration::from_millis(250), Duration::from_secs(5))).await;
        }
    }
}
