//! Restarting Deployments, DaemonSets and StatefulSets without breaking their budgets.
//!
//! `scene` reads, `due` decides, and `restart` acts.

mod due;
mod restart;
mod scene;

pub use due::{Due, Exclusions, Method, Restart};
pub use restart::advance;
pub use scene::{Pod, Scene, published};
