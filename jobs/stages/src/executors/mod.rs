//! Where steps run.

mod kubernetes;
mod local;
mod transcript;

use std::time::Duration;

use futures::future::{LocalBoxFuture, Shared};
use keelwatch_results::{Name, stages::label, text::clipped};
pub use kubernetes::Kubernetes;
pub use local::Local;
use serde_json::Value;

/// The most of a step's output that is read as a list of items.
const MAX_OUTPUT_BYTES: usize = 4 << 20;
const TAIL_LINES: usize = 20;
const OUT_OF_TIME: &str = "it was stopped at its deadline";

pub trait Executor<A> {
    /// Returns the try's output, if that is wanted. It must end soon after `cancel` completes.
    fn run(&self, attempt: Try<'_, A>, cancel: Cancel) -> impl Future<Output = Result<String, StepFailure>>;
}

pub struct Try<'a, A> {
    pub action: &'a A,
    pub stage: &'a Name,
    pub item: Option<Value>,
    /// Tries are numbered from 1. A runner that takes over an unfinished try gives it the same number.
    pub number: u32,
    pub time_left: Duration,
    pub is_undo: bool,
    /// It is an `until`, which is expected to fail for a while.
    pub is_check: bool,
    pub wants_output: bool,
}

pub type Cancel = Shared<LocalBoxFuture<'static, Why>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Why {
    Deadline,
    /// The runner is ending, and another may take over.
    Stop,
}

#[derive(Debug)]
pub struct StepFailure {
    /// This goes into the journal, so it holds nothing that the step printed.
    pub summary: String,
    pub log: String,
}

impl StepFailure {
    pub fn new(summary: impl Into<String>) -> Self {
        Self::with_log(summary, "")
    }

    /// Keeps the end of the log.
    pub fn with_log(summary: impl Into<String>, log: &str) -> Self {
        let mut tail: Vec<_> = log.lines().rev().take(TAIL_LINES).map(|line| clipped(line, 500)).collect();
        tail.reverse();
        Self { summary: summary.into(), log: tail.join("\n") }
    }
}

impl<A> Try<'_, A> {
    fn label(&self) -> String {
        label(self.stage, self.item.as_ref())
    }
}
