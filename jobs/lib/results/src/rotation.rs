//! The `data` of a rotation. It is history: a rotation reads nothing back from it.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RunData;
use crate::stages::words;

pub const JOB: &str = "rotation";

/// The name of a rotation's ConfigMap, Secret and Lease, in whichever namespace it runs.
pub const ROTATION_RECORD: &str = "keelwatch-rotation";

/// Where a rotation stands, by StarlingX's names. A phase names a stage that changes hosts or restarts pods.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum RotationState {
    #[default]
    None,
    Planned,
    Started,
    NewCaGenerated,
    NewCaUploaded,
    Updating(String),
    Updated(String),
    Failed(String),
    Completed,
    Aborted,
    /// A later version of keelwatch wrote it.
    Other(String),
}

words!(HostRole { ControlPlane = "control-plane", Worker = "worker" });

words!(Activity {
    Running = "running",
    Paused = "paused",
    /// Its runner was killed, or lost the API server.
    Interrupted = "interrupted",
    Failed = "failed",
    Aborted = "aborted",
    Completed = "completed"
});

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct RotationData {
    /// What is rotated, such as `root-ca` or `leaves`. A result with none is about the root CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    pub id: Option<String>,
    /// By StarlingX's names, such as `updated-pods-trust-both-cas`; or `none`, or `planned`.
    #[schemars(with = "String")]
    pub state: RotationState,
    /// The last stage that has finished.
    pub done: Option<String>,
    pub rollback: bool,
    pub from_id: Option<String>,
    pub to_id: Option<String>,
    pub from_sha256: Option<String>,
    pub to_sha256: Option<String>,
    /// The old credential, described for people.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to_name: Option<String>,
    pub hosts: Vec<HostStatus>,
    /// In the order of the stages.
    pub steps: Vec<StepTiming>,
    /// The PEM that clients outside the cluster should trust now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bundle: Option<String>,
    /// The rotation has reached the point where those clients must be given the bundle.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub bundle_is_due: bool,
    /// What people must know or do at this point.
    pub advice: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan: Option<Forecast>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<RotationProgress>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RotationProgress {
    pub activity: Activity,
    pub stages_done: usize,
    pub stages: usize,
    /// It is null if the Lease could not be read.
    pub runner_is_alive: Option<bool>,
    /// It is null while the rotation runs, and once it is complete.
    pub next_command: Option<String>,
    /// The stages that have not finished, in order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stages_left: Vec<StageLeft>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StageLeft {
    pub stage: String,
    /// It goes from host to host.
    pub on_hosts: bool,
}

impl RunData for RotationData {
    const JOB: &'static str = JOB;

    fn procedure(data: &serde_json::Value) -> Option<&str> {
        data["id"].as_str()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HostStatus {
    pub name: String,
    pub role: HostRole,
    /// `None` until its first step.
    #[schemars(with = "Option<String>")]
    pub state: Option<RotationState>,
    /// Of the first CA in its `ca.crt`, when it was last read.
    pub effective_id: Option<String>,
    pub target_id: Option<String>,
}

/// The latest try of a stage, or of one host's part in it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepTiming {
    pub stage: String,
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
#[serde(default)]
pub struct Forecast {
    pub stages: Vec<String>,
    pub hosts: Vec<HostForecast>,
    pub workloads: Vec<WorkloadForecast>,
    pub estimate_seconds: u64,
    /// How long in all the API will not answer, as when the only API server restarts.
    pub api_outage_seconds: u64,
    /// What the user must fix or exclude.
    pub blockers: Vec<PlannedBlocker>,
    /// The checks that this plan could not run.
    pub not_checked: Vec<NotChecked>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedBlocker {
    /// It can be given to `--exclude`.
    pub subject: String,
    pub reason: String,
    /// The stage that will not begin.
    pub blocks: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NotChecked {
    pub what: String,
    pub why: String,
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
    /// How many times the planned stages restart it. It is 0 in a plan from 0.1.0.
    #[serde(default)]
    pub restarts: usize,
}

impl RotationData {
    /// What to show in place of "pass", while the rotation is unfinished.
    pub fn unfinished(&self) -> Option<Activity> {
        match (&self.progress, &self.state) {
            (Some(progress), _) => {
                Some(progress.activity).filter(|activity| *activity != Activity::Completed)
            }
            (None, RotationState::None | RotationState::Planned | RotationState::Completed) => None,
            // 0.1.0 stored only the state.
            (None, RotationState::Updating(_)) => Some(Activity::Running),
            (None, _) => Some(Activity::Paused),
        }
    }
}

impl fmt::Display for RotationState {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::Planned => f.write_str("planned"),
            Self::Started => f.write_str("update-started"),
            Self::NewCaGenerated => f.write_str("update-new-rootca-cert-generated"),
            Self::NewCaUploaded => f.write_str("update-new-rootca-cert-uploaded"),
            Self::Updating(phase) => write!(f, "updating-{phase}"),
            Self::Updated(phase) => write!(f, "updated-{phase}"),
            Self::Failed(phase) => write!(f, "updating-{phase}-failed"),
            Self::Completed => f.write_str("update-completed"),
            Self::Aborted => f.write_str("update-aborted"),
            Self::Other(text) => f.write_str(text),
        }
    }
}

impl From<RotationState> for String {
    fn from(state: RotationState) -> Self {
        state.to_string()
    }
}

impl From<String> for RotationState {
    fn from(text: String) -> Self {
        if let Some(phase) = text.strip_prefix("updating-") {
            return match phase.strip_suffix("-failed") {
                Some(phase) => Self::Failed(phase.to_owned()),
                None => Self::Updating(phase.to_owned()),
            };
        }
        if let Some(phase) = text.strip_prefix("updated-") {
            return Self::Updated(phase.to_owned());
        }
        let plain = [
            Self::None,
            Self::Planned,
            Self::Started,
            Self::NewCaGenerated,
            Self::NewCaUploaded,
            Self::Completed,
            Self::Aborted,
        ];
        plain.into_iter().find(|state| state.to_string() == text).unwrap_or(Self::Other(text))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{RotationState::*, *};

    #[test]
    fn states_are_written_and_read_as_the_released_strings() {
        let phase = || "host-update-certs".to_owned();
        for (state, text) in [
            (None, "none"),
            (Planned, "planned"),
            (Started, "update-started"),
            (NewCaGenerated, "update-new-rootca-cert-generated"),
            (NewCaUploaded, "update-new-rootca-cert-uploaded"),
            (Updating(phase()), "updating-host-update-certs"),
            (Updated(phase()), "updated-host-update-certs"),
            (Failed(phase()), "updating-host-update-certs-failed"),
            (Completed, "update-completed"),
            (Aborted, "update-aborted"),
            (Other("from-the-future".to_owned()), "from-the-future"),
        ] {
            assert_eq!(json!(state), json!(text));
            assert_eq!(RotationState::from(text.to_owned()), state);
        }
    }
}
