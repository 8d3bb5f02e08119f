//! The rotation of the cluster's root CA. `runbook` lists its stages, and `actions` leads to the code for each.

mod actions;
mod credentials;
mod forecast;
pub(crate) mod gates;
mod holders;
mod hosts;
mod new_ca;
mod pods;
mod published;
mod runbook;
mod start;
mod state;
#[cfg(test)]
mod tests;

pub use keelwatch_workloads::Exclusions;
#[cfg(test)]
pub(crate) use new_ca::InUse;
pub use new_ca::NewCa;
pub use runbook::RootCa;
pub use state::{RootCaActions, RootCaOptions};

pub use crate::protocol::RootCaStage;
