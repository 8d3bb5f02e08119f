//! SIGTERM, SIGINT and SIGHUP: measuring stops at once, and work that would lose something gets time to finish.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Shutdown {
    terminate: Signal,
    interrupt: Signal,
    /// It is `None` under `nohup`.
    hangup: Option<Signal>,
    asked_by: Option<&'static str>,
}

impl Shutdown {
    pub fn listen() -> Result<Self> {
        let listen = |kind| signal(kind).context("cannot listen for signals");
        Ok(Self {
            terminate: listen(SignalKind::terminate())?,
            interrupt: listen(SignalKind::interrupt())?,
            hangup: (!is_hangup_ignored()).then(|| listen(SignalKind::hangup())).transpose()?,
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
            Some(()) = async { self.hangup.as_mut()?.recv().await } => "SIGHUP",
        };
        self.asked_by = Some(name);
        name
    }
}

/// Listening would replace the disposition that `nohup` set.
#[allow(unsafe_code)]
fn is_hangup_ignored() -> bool {
    // SAFETY: a zeroed sigaction is valid, and with no new action the call only writes to it.
    unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut current) == 0
            && current.sa_sigaction == libc::SIG_IGN
    }
}
