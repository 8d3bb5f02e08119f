//! The `data` of a clock audit.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    RunData, Status,
    data::{Figures, NodeName, figure, list},
};

pub const JOB: &str = "clock";
/// The key figure for the offsets of all nodes.
pub const OFFSETS: &str = "offset_ms";

/// Every offset is relative to the API server's clock, and positive means ahead.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ClockData {
    /// The limits that were applied.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limits: Option<Limits>,
    /// The clock of the machine that ran the audit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auditor: Option<Offset>,
    /// The outside reference, if one was asked for and answered.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ntp: Option<NtpOffset>,
    /// The API server's certificate, if its dates stopped the audit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub certificate: Option<Validity>,
    /// The nodes that were measured, by name.
    pub nodes: Vec<NodeOffset>,
    /// The nodes that were not, by name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unmeasured: Vec<UnmeasuredNode>,
    /// What made the audit less exact than it could be.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl RunData for ClockData {
    const JOB: &'static str = JOB;
    const IS_FLAKY: bool = true;

    fn figures(data: &Value) -> Figures {
        let nodes = list(data, "nodes");
        let offsets = nodes.iter().filter_map(|node| node["offset_ms"].as_i64());
        [figure("nodes", [nodes.len()]), figure(OFFSETS, offsets)].into_iter().flatten().collect()
    }

    fn listed_nodes(data: &Value) -> Vec<&str> {
        #[derive(Default, Deserialize)]
        #[serde(default, bound = "'de: 'a")]
        struct Names<'a> {
            nodes: Vec<NodeName<'a>>,
            unmeasured: Vec<NodeName<'a>>,
        }

        let Names { nodes, unmeasured } = Names::deserialize(data).unwrap_or_default();
        nodes.iter().chain(&unmeasured).map(|node| node.name).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Limits {
    pub warn_ms: i64,
    pub max_ms: i64,
    /// Whether `max_ms` is Linkerd's allowance, because that is stricter than the configured limit.
    #[serde(default)]
    pub from_linkerd: bool,
}

/// The true offset is within `uncertainty_ms` of `offset_ms`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Offset {
    pub offset_ms: i64,
    pub uncertainty_ms: i64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NtpOffset {
    pub server: String,
    #[serde(flatten)]
    pub offset: Offset,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Validity {
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NodeOffset {
    pub name: String,
    #[serde(flatten)]
    pub offset: Offset,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub method: Option<Method>,
    /// The verdict on this node's own clock: `pass` if the API server's is the one at fault.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<Status>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// Timestamps exchanged between agents on the nodes.
    Agent,
    /// Lease renewals, timed as they arrived.
    Watch,
    /// One Lease renewal against the API server's stamp on it.
    List,
    /// The age of a Lease that has no such stamp.
    LeaseAge,
    /// The age of the Ready condition's heartbeat.
    Heartbeat,
}

impl Method {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Agent => "agent",
            Self::Watch => "watch",
            Self::List => "list",
            Self::LeaseAge => "lease-age",
            Self::Heartbeat => "heartbeat",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UnmeasuredNode {
    pub name: String,
    pub reason: String,
}
