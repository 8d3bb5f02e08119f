//! Ordered stages that cannot starve. docs/stages.md describes the rules.
//!
//! A `Plan` is a checked graph of stages whose actions are any Rust value. `schedule` decides what starts, with no
//! I/O and no clock. `runner` carries that out with an `Executor`, and keeps the journal.

pub mod argo;
mod command;
pub mod executors;
mod file;
pub mod journal;
mod plan;
mod runner;
mod schedule;
mod undo;

pub use command::Command;
pub use file::{json_schema, parse_plan};
pub use plan::{Action, Items, Plan, PlanError, Stage};
pub use runner::{Options, RecordError, RunContext, RunEnd, run};
