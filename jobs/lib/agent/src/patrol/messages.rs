//! What a watch and an agent tell each other. Times are milliseconds since the patrol began.

use serde::{Deserialize, Serialize};

use crate::protocol::{Mark, ProbeResult, Task};

/// The coordinator's name for one check from this agent to one destination.
pub type EdgeId = u32;

/// It fetches a patrol's observations, and keeps the patrol alive.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Poll {
    /// Two watches can share an agent.
    pub watch: u32,
    /// The report repeats it, because the answer to an earlier connection's poll can arrive on a later one.
    pub serial: u32,
    /// The patrol that last reported, and how many of its observations the agent may forget.
    pub received: Option<(u32, u64)>,
    pub plan: Option<Plan>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Plan {
    pub version: u32,
    /// The timeout for each step of a probe.
    pub timeout_ms: u64,
    pub checks: Vec<PlannedCheck>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PlannedCheck {
    pub edge: EdgeId,
    pub task: Task,
    /// The time between tries while all is well.
    pub period_ms: u64,
    /// A try that takes longer is not clean.
    pub slow_us: u32,
    /// When a check fails, others of its job and others to its destination are tried too.
    pub job: u32,
    pub destination: u32,
    /// A firewall may block it on purpose.
    pub may_be_filtered: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub serial: u32,
    /// It changes if the agent has restarted, or has given the patrol up.
    pub patrol: u32,
    pub plan_version: Option<u32>,
    pub now_ms: u64,
    /// The agent probed throughout this time. What it observed is in this report, or was in an earlier one.
    pub covers_ms: [u64; 2],
    /// How many observations the patrol has made, up to the last one here.
    pub count: u64,
    pub observations: Vec<Observation>,
}

/// The names are short because a container's output is kept in its log.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Observation {
    /// The edge, the try's start and its latency in microseconds.
    #[serde(rename = "ok")]
    Clean(EdgeId, u64, Option<u32>),
    /// The edge, the try's start, its number and its result.
    #[serde(rename = "bad")]
    Unclean(EdgeId, u64, u8, Box<ProbeResult>),
    /// The edge, the time, the try's number, and how many of its datagrams arrived at this agent.
    #[serde(rename = "heard")]
    Heard(EdgeId, u64, u8, u8),
    /// A tick's time, and how many milliseconds the agent had waited for a CPU since the tick before.
    #[serde(rename = "starved")]
    Starved(u64, u64),
}

/// Edge IDs must be below this, to fit in a mark.
pub const EDGE_IDS: EdgeId = 1 << 24;

/// Keeps the sender's number, in the low half of `mark`.
pub(super) fn mark_of(edge: EdgeId, number: u8, mark: Mark) -> Mark {
    u64::from(edge << 8 | u32::from(number)) << 32 | u64::from(mark as u32)
}

pub(super) fn edge_and_number(mark: Mark) -> (EdgeId, u8) {
    ((mark >> 40) as EdgeId, (mark >> 32) as u8)
}

impl Observation {
    pub fn at_ms(&self) -> u64 {
        match self {
            Self::Clean(_, at, _)
            | Self::Unclean(_, at, ..)
            | Self::Heard(_, at, ..)
            | Self::Starved(at, _) => *at,
        }
    }
}
