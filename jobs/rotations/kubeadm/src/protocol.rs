//! What the runner asks of a Job on a host. The answer is the host's `HostFacts`.

use std::fmt;

use keelwatch_x509::{Bundle, Certificate, Request, seal::Address};
use serde::{Deserialize, Serialize};

use crate::task::Task;

/// It holds a host's backups, and the program that restores them.
pub const STATE_FOLDER: &str = "/var/lib/keelwatch";

/// It travels in a Job's spec, so it is all public.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Order {
    Survey {
        /// Whom to give the CA's key to.
        key_for: Option<Address>,
        /// CAs to search the host for, besides those that it trusts.
        cas: Bundle,
    },
    Reach(Goal),
    CleanUp,
    /// The answer to this one is a `HostReport`.
    Task(Box<Task>),
    /// A Job gives this to a second copy of itself, which becomes the host's `systemctl`.
    Systemd(SystemdRequest),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum SystemdRequest {
    MainPidOf(String),
    Restart(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Goal {
    pub rotation: String,
    pub stage: RootCaStage,
    pub target: Certificate,
    /// The CAs to trust until the switch.
    pub both: Bundle,
    /// Every CA that is to be dropped.
    pub old: Bundle,
    /// Whether a certificate gets a new key even if that is stored in a file of its own.
    pub new_keys: bool,
    /// The UIDs of the static pods that the user has excluded.
    pub excluded_pods: Vec<String>,
}

impl Goal {
    /// What the step's backup is called.
    pub fn step_name(&self) -> String {
        format!("{}-{}-{}", self.rotation, &self.target.sha256[..8], self.stage)
    }
}

/// A worker's request. The certificate that it has shows which names it was granted.
#[derive(Serialize, Deserialize)]
pub struct SigningRequest {
    pub current: Certificate,
    pub request: Request,
}

/// The name of a CA's entry in the rotation's Secret. No entry is ever replaced, so a later rotation loses no key.
pub fn key_name(ca: &Certificate) -> String {
    format!("{}.pem", &ca.sha256[..16])
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RootCaStage {
    Start,
    NewCa,
    HostsTrustBothCas,
    PodsTrustBothCas,
    HostsUpdateCerts,
    HostsTrustNewCa,
    PodsTrustNewCa,
    Complete,
}

impl fmt::Display for RootCaStage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}
