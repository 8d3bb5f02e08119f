//! How long the agent has had to wait for a CPU. On a busy node, that would look like a slow or lossy network.

use std::time::Duration;

use tokio::time::Instant;

/// A shorter wait in one tick cannot make a try slow.
const WORTH_REPORTING: Duration = Duration::from_millis(50);

pub struct Starvation {
    waited: Duration,
}

impl Starvation {
    pub fn new() -> Self {
        Self { waited: time_in_run_queue().unwrap_or_default() }
    }

    /// Returns the wait since the last call. A tick that comes after `due` also shows a limit or a pause.
    pub fn since_last_tick(&mut self, due: Instant) -> Option<Duration> {
        let waited = time_in_run_queue().unwrap_or(self.waited);
        let more = waited.saturating_sub(std::mem::replace(&mut self.waited, waited));
        Some(more.max(due.elapsed())).filter(|wait| *wait >= WORTH_REPORTING)
    }
}

/// That of the main thread, on which an agent does all of its probing and answering.
pub fn time_in_run_queue() -> Option<Duration> {
    let counters = std::fs::read_to_string("/proc/self/schedstat").ok()?;
    counters.split(' ').nth(1)?.parse().ok().map(Duration::from_nanos)
}
