//! Rotations of a kubeadm cluster's credentials, and the rescue of one that has expired.
//!
//! `root_ca`, `leaves` and `signers` are kinds of rotation for the driver. They reach nodes through `hosts`, whose Jobs
//! run `host`. `rescue` runs `host` through a command such as ssh.

mod access;
mod client_cas;
mod credential;
mod files;
mod flags;
mod holder_search;
pub mod host;
mod host_client;
mod hosts;
pub mod leaves;
mod new_ca;
mod options;
mod planning;
mod preflight;
mod protocol;
pub mod rescue;
pub mod root_ca;
pub mod signers;
mod task;
mod tokens;

pub use hosts::{HostJobs, Hosts, PreflightAudits};
pub use keelwatch_workloads::Exclusions;
pub use new_ca::NewCa;
pub use options::RotationOptions;
pub use planning::Plans;
