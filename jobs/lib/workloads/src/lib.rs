//! Restarting Deployments, DaemonSets and StatefulSets without breaking their budgets.
//!
//! `snapshot` reads, `due` decides, and `restart` acts.

mod due;
mod restart;
mod snapshot;

pub use due::{Blocker, Due, Exclusions, Method, Restart};
pub use restart::{RestartProgress, advance};
pub use snapshot::{Pod, WorkloadSnapshot, published};
