//! The root CA rotation. docs/rotation.md is its runbook.
//!
//! `host` is what a Job does on a node. `runner` orders those Jobs and the restarts of pods, on the stage runner.
//! `record`, `gates` and `health` decide, and do no I/O.

mod access;
mod forecast;
mod gates;
mod health;
pub mod host;
mod ledger;
mod new_ca;
mod record;
mod runner;
mod status;
mod window;

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

pub use forecast::forecast;
use keelwatch_node_jobs::AgentOptions;
use keelwatch_results::{Name, rotation::Stage};
pub use keelwatch_workloads::Exclusions;
pub use ledger::Ledger;
pub use new_ca::NewCa;
pub use record::{Decision, Record, decide};
pub use runner::{Ended, Observer, abort, run};
pub use status::outcome;
pub use window::Window;

/// A forward rotation or a rollback, and how far it may go.
pub struct Request {
    /// A rollback may leave it out.
    pub id: Option<Name>,
    pub rollback: bool,
    pub until: Stage,
    pub only_host: Option<String>,
    pub force: bool,
    pub window: Option<Window>,
    pub new_ca: NewCa,
    pub kubeconfig_out: Option<PathBuf>,
    pub pace: Pace,
}

#[derive(Clone)]
pub struct Pace {
    pub workers: NonZeroUsize,
    pub workloads: NonZeroUsize,
    pub workload_timeout: Duration,
    pub exclusions: Exclusions,
}

/// How to start Jobs, and how the preflight's audits judge.
pub struct Tools {
    pub agents: AgentOptions,
    pub clock: Box<dyn keelwatch_audit::Audit>,
    pub certs: Box<dyn keelwatch_audit::Audit>,
    pub context: keelwatch_audit::Context,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Error {
    /// It cannot be done as asked, and nothing is at fault in the cluster.
    Refused(String),
    /// A stage did not get through.
    Failed(String),
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let (Self::Refused(text) | Self::Failed(text)) = self;
        f.write_str(text)
    }
}

impl std::error::Error for Error {}

impl From<String> for Error {
    fn from(text: String) -> Self {
        Self::Failed(text)
    }
}

impl From<keelwatch_kube::Error> for Error {
    fn from(error: keelwatch_kube::Error) -> Self {
        Self::Refused(error.to_string())
    }
}
