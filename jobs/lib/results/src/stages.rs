//! The `data` of a stage plan's run, which is also the journal that it resumes from.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::RunData;
use crate::{Name, Status};

pub const JOB: &str = "stages";

/// It holds no command, variable or log, since any of those can hold a secret.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StagesData {
    pub plan: Name,
    pub state: RunState,
    pub executor: String,
    pub parallelism: usize,
    /// Differs for each process that writes the journal.
    pub runner: String,
    /// While it runs, the latest deadline of its stages. A journal that is still running after that was abandoned.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub due: Option<Timestamp>,
    /// The reason that was given to `stages dismiss`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dismissed: Option<String>,
    pub stages: Vec<StageRecord>,
    pub steps: Vec<StepRecord>,
}

impl RunData for StagesData {
    const JOB: &'static str = JOB;

    fn procedure(data: &Value) -> Option<&str> {
        data["plan"].as_str()
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StageRecord {
    pub name: Name,
    pub kind: StageKind,
    pub state: StageState,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends: Vec<Name>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub approval: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub always: bool,
    /// An undo passed over its finished steps, because it has no `undo`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_undo: bool,
    /// Of what the stage does, to notice a changed plan.
    pub fingerprint: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem: Option<Problem>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub message: String,
    pub past_deadline: bool,
}

/// One stage's work on one item.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepRecord {
    pub stage: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub item: Option<Value>,
    pub state: StepState,
    /// How many tries have ended, in every run of the runner and of the undo.
    pub tries: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished: Option<Timestamp>,
    /// Its place among the steps that succeeded, which an undo reverses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub order: Option<u64>,
    /// How its last try failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Kept only if a later stage takes its items from it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<Vec<Value>>,
}

macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal),* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
        pub enum $name { $($(#[$variant_doc])* #[serde(rename = $word)] $variant),* }

        impl $name {
            pub fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $word),* }
            }
        }
    };
}
pub(crate) use words;

words!(RunState {
    Running = "running",
    /// For an approval.
    Waiting = "waiting",
    Succeeded = "succeeded",
    Failed = "failed",
    /// By a signal, or by the loss of its lock.
    Stopped = "stopped",
    Undoing = "undoing",
    Undone = "undone"
});

words!(StageKind { Barrier = "barrier", Run = "run", Until = "until" });

words!(StageState {
    Pending = "pending",
    /// For an approval.
    Waiting = "waiting",
    Running = "running",
    Succeeded = "succeeded",
    Failed = "failed",
    /// Something that it depends on did not succeed.
    Skipped = "skipped",
    Undone = "undone"
});

words!(StepState {
    Pending = "pending",
    Running = "running",
    /// Between tries.
    Waiting = "waiting",
    Succeeded = "succeeded",
    Failed = "failed",
    Undone = "undone"
});

impl StagesData {
    /// Whether nothing is left to resume.
    pub fn is_over(&self) -> bool {
        [RunState::Succeeded, RunState::Undone].contains(&self.state) || self.dismissed.is_some()
    }
}

impl StageState {
    pub fn status(self) -> Status {
        match self {
            Self::Succeeded => Status::Pass,
            Self::Failed => Status::Fail,
            Self::Waiting | Self::Running => Status::Warn,
            Self::Pending | Self::Skipped | Self::Undone => Status::Unknown,
        }
    }
}

impl StepRecord {
    pub fn new(stage: &Name, item: Option<Value>) -> Self {
        let stage = stage.clone();
        let state = StepState::Pending;
        Self {
            stage,
            item,
            state,
            tries: 0,
            started: None,
            finished: None,
            order: None,
            error: None,
            output: None,
        }
    }

    /// `STAGE`, or `STAGE/ITEM`.
    pub fn label(&self) -> String {
        label(&self.stage, self.item.as_ref())
    }
}

pub fn label(stage: &Name, item: Option<&Value>) -> String {
    item.map_or(stage.to_string(), |item| format!("{stage}/{}", crate::text::clipped(&item_text(item), 80)))
}

/// Returns a string unchanged, and anything else as JSON.
pub fn item_text(item: &Value) -> String {
    item.as_str().map_or_else(|| item.to_string(), str::to_owned)
}
