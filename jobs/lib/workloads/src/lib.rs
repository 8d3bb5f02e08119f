//! Restarting Deployments, DaemonSets and StatefulSets without breaking their budgets or shipping a held-back change.
//!
//! `snapshot` reads, `due` decides, and `restart` acts.

mod due;
mod exclusions;
mod pod;
mod proxy;
mod restart;
mod snapshot;
#[cfg(test)]
mod tests;
mod workload;

pub use due::{Blocker, Due, Method, Restart};
pub use exclusions::Exclusions;
pub use pod::{Labels, Pod, pods};
pub use proxy::Proxy;
pub use restart::{RestartError, RestartRequest};
pub use snapshot::{WorkloadSnapshot, data_changed, published};
pub use workload::Workload;
