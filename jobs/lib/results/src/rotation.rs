//! The `data` of a root CA rotation. It is history: a rotation reads nothing back from it.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RunData;
use crate::stages::words;

pub const JOB: &str = "rotation";

/// The name of a rotation's ConfigMap, Secret and Lease, in whichever namespace it runs.
pub const ROTATION_RECORD: &str = "keelwatch-rotation";

words!(Stage {
    Start = "start",
    NewCa = "new-ca",
    HostsTrustBothCas = "hosts-trust-both-cas",
    PodsTrustBothCas = "pods-trust-both-cas",
    HostsUpdateCerts = "hosts-update-certs",
    HostsTrustNewCa = "hosts-trust-new-ca",
    PodsTrustNewCa = "pods-trust-new-ca",
    Complete = "complete"
});

words!(HostRole { ControlPlane = "control-plane", Worker = "worker" });

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RotationData {
    pub id: Option<String>,
    /// By StarlingX's names, such as `updated-pods-trust-both-cas`; or `none`, or `planned`.
    pub state: String,
    /// The last stage that has finished.
    pub done: Option<Stage>,
    pub rollback: bool,
    pub from_id: Option<String>,
    pub to_id: Option<String>,
    pub from_sha256: Option<String>,
    pub to_sha256: Option<String>,
    pub hosts: Vec<HostStatus>,
    pub steps: Vec<StepTiming>,
    /// The PEM that clients outside the cluster should trust now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bundle: Option<String>,
    /// What people must know or do at this point.
    pub advice: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<Forecast>,
}

impl RunData for RotationData {
    const JOB: &'static str = JOB;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostStatus {
    pub name: String,
    pub role: HostRole,
    /// `None` until its first step.
    pub state: Option<String>,
    /// Of the first CA in its `ca.crt`, when it was last read.
    pub effective_id: Option<String>,
    pub target_id: Option<String>,
}

/// The latest try of a stage, or of one host's part in it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepTiming {
    pub stage: Stage,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub started: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub failed: bool,
}

/// What a rotation is expected to do.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Forecast {
    pub stages: Vec<Stage>,
    pub hosts: Vec<HostForecast>,
    pub workloads: Vec<WorkloadForecast>,
    pub estimate_seconds: u64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostForecast {
    pub name: String,
    pub role: HostRole,
    pub files: Vec<String>,
    pub restarts: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadForecast {
    pub subject: String,
    pub replicas: usize,
    /// `rollout` or `eviction`.
    pub method: String,
    /// It is a Deployment or StatefulSet of one pod, which may be unavailable while it restarts.
    pub one_replica: bool,
}

impl Stage {
    pub const ALL: [Self; 8] = [
        Self::Start,
        Self::NewCa,
        Self::HostsTrustBothCas,
        Self::PodsTrustBothCas,
        Self::HostsUpdateCerts,
        Self::HostsTrustNewCa,
        Self::PodsTrustNewCa,
        Self::Complete,
    ];

    pub fn is_of_hosts(self) -> bool {
        matches!(self, Self::HostsTrustBothCas | Self::HostsUpdateCerts | Self::HostsTrustNewCa)
    }

    pub fn is_of_pods(self) -> bool {
        matches!(self, Self::PodsTrustBothCas | Self::PodsTrustNewCa)
    }

    pub fn previous(self) -> Option<Self> {
        Self::ALL.into_iter().rfind(|stage| *stage < self)
    }
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(self.as_str())
    }
}

impl std::str::FromStr for Stage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|stage| stage.as_str() == text);
        known.ok_or_else(|| format!("the stages are {}", Self::ALL.map(Self::as_str).join(", ")))
    }
}
