//! Polling with a deadline.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::Error;

pub enum Wait<T> {
    Ready(T),
    /// With what is still awaited.
    Waiting(String),
}

/// Calls `look` until it is ready, less often as time passes. Reaching `limit` fails the stage.
pub async fn wait_for<T>(
    limit: Duration,
    look: impl AsyncFn() -> Result<Wait<T>, Error>,
) -> Result<T, Error> {
    let started = Instant::now();
    let mut pause = Duration::from_millis(250);
    loop {
        match look().await? {
            Wait::Ready(value) => return Ok(value),
            Wait::Waiting(awaited) if started.elapsed() > limit => {
                return Err(Error::Failed(format!("after {} s, {awaited}", limit.as_secs())));
            }
            Wait::Waiting(_) => sleep(pause).await,
        }
        pause = (started.elapsed() / 20).clamp(pause, Duration::from_secs(5));
    }
}
