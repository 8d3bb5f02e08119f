//! SIGTERM and SIGINT: measuring stops at once, and work that would lose something gets time to finish.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Shutdown {
    terminate: Signal,
    interrupt: Signal,
    asked_by: Option<&'static str>,
}

impl Shutdown {
    pub fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        Ok(Self {
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
            asked_by: None,
        })
    }

    /// Runs `work` until it ends or a signal comes.
    pub async fn interrupt<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.drain(Duration::ZERO, work).await
    }

    /// After a signal, `work` has `grace` to finish. A second signal ends that.
    pub async fn drain<T>(&mut self, grace: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
        let stop = async {
            // The time to terminate is already running if a signal came during earlier work.
            let name = match self.asked_by {
                Some(name) => name,
                None => self.next().await,
            };
            let _ = tokio::time::timeout(grace, self.next()).await;
            name
        };
        tokio::select! {
            result = work => result,
            name = stop => Err(anyhow!("stopped by {name}")),
        }
    }

    pub fn was_asked(&self) -> bool {
        self.asked_by.is_some()
    }

    pub fn was_asked_by(&self, signal: &str) -> bool {
        self.asked_by == Some(signal)
    }

    /// Waits for a signal, and gives its name.
    pub async fn next(&mut self) -> &'static str {
        let name = tokio::select! {
            _ = self.terminate.recv() => "SIGTERM",
            _ = self.interrupt.recv() => "SIGINT",
        };
        self.asked_by = Some(name);
        name
    }
}
