//! The rotation of Linkerd's trust anchor, or of its issuer alone. docs/mesh-anchor.md is the runbook.
//!
//! `runbook` lists the stages. `install` reads how Linkerd is set up, `preflight` and `proxies` decide, and the rest act.

mod actions;
mod bundle;
mod forecast;
mod install;
mod issuer;
mod keys;
mod preflight;
mod proxies;
mod renewal;
mod restarts;
mod runbook;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use actions::MeshAnchorActions;
use jiff::civil::Date;
use keelwatch_workloads::Exclusions;
use keelwatch_x509::Subject;
pub use runbook::{MeshAnchor, MeshStage};

pub struct Options {
    pub linkerd_namespace: String,
    pub issuer_only: bool,
    /// With `issuer_only`, this is the present anchor, which must sign.
    pub anchor: NewAnchor,
    /// The last stage for which the user says that linked clusters are ready.
    pub linked_clusters_ready_for: Option<MeshStage>,
    pub force: bool,
    pub exclusions: Exclusions,
    pub workload_timeout: Duration,
    pub job_timeout: Duration,
}

pub enum NewAnchor {
    Generate {
        expiry: Option<Date>,
        subject: Option<Subject>,
    },
    /// Its name, and PEM of the certificate, with or without the key.
    File(String, Vec<u8>),
    /// A TLS Secret in the rotation's namespace.
    Secret(String),
}
