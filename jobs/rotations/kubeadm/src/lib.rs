//! Rotations of a kubeadm cluster's credentials. docs/rotation.md is the user's runbook.
//!
//! `root_ca` is a kind of rotation for the driver. It reaches nodes through `hosts`, whose Jobs run `host`.

mod access;
mod files;
mod flags;
pub mod host;
mod hosts;
mod preflight;
mod protocol;
pub mod root_ca;

pub use hosts::{HostJobs, Hosts, PreflightAudits};
