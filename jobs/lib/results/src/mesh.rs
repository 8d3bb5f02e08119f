//! The `data` of a mesh audit.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    RunData,
    data::{Figures, figure, list},
};

pub const JOB: &str = "mesh";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct MeshData {
    /// As it was read or given.
    pub linkerd_version: Option<String>,
    pub workloads: Vec<MeshWorkload>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl RunData for MeshData {
    const JOB: &'static str = JOB;

    fn figures(data: &Value) -> Figures {
        let all = list(data, "workloads");
        let meshed = all.iter().filter(|workload| workload["meshed"] == true).count();
        [figure("workloads", [all.len()]), figure("meshed", [meshed])].into_iter().flatten().collect()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MeshWorkload {
    pub subject: String,
    /// The folders or files that set this definition apart, if the input defines several environments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
    /// Whether a new pod of it has Linkerd's proxy: from the webhook, or from its own template.
    pub meshed: bool,
    pub reason: String,
    /// Some of its running pods are not as a new one would be.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

impl MeshWorkload {
    pub fn label(&self) -> String {
        self.environment.as_ref().map_or(self.subject.clone(), |name| format!("{} ({name})", self.subject))
    }
}

impl MeshData {
    /// For each namespace, how many workloads are meshed, and how many there are.
    pub fn coverage(&self) -> BTreeMap<&str, [usize; 2]> {
        let mut counts: BTreeMap<_, [usize; 2]> = BTreeMap::new();
        for workload in &self.workloads {
            let [meshed, all] =
                counts.entry(workload.subject.split('/').nth(1).unwrap_or_default()).or_default();
            *meshed += usize::from(workload.meshed);
            *all += 1;
        }
        counts
    }
}
