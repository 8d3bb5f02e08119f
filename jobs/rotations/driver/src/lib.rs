//! What every rotation needs, whatever it rotates. docs/architecture.md has the recipe for a new kind.
//!
//! A `Kind` lists its stages, and its `Actions` do the I/O for them. The `Driver` takes the lock, runs the stages on
//! the stage runner, keeps the record and the history, and handles windows, pauses, abort and rollback.

mod error;
mod history;
mod kind;
mod nodes;
mod plan;
mod progress;
mod record;
mod request;
mod rotation;
mod runner;
pub mod status;
mod steps;
mod store;
#[cfg(test)]
mod tests;
mod wait;
mod window;

pub use error::{Error, cannot};
pub use history::History;
pub use kind::{Actions, CLUSTER, Kind, Plans, Stage, Targets};
pub use progress::host_stage_seconds;
pub use record::{HostRecord, Record, role_of};
pub use request::{Decision, Request};
pub use rotation::Rotation;
pub use runner::{Driver, Ending, RotationEnd};
pub use store::RotationStore;
pub use wait::Wait;
pub use window::Window;
