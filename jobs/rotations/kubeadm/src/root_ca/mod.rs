//! The rotation of the cluster's root CA. `runbook` lists its stages, and `actions` leads to the code for each.

mod actions;
mod credentials;
mod forecast;
pub(crate) mod gates;
mod holders;
mod hosts;
mod pods;
pub(crate) mod published;
mod runbook;
mod start;
mod state;
#[cfg(test)]
mod tests;

pub use runbook::RootCa;
pub use state::RootCaActions;

pub use crate::protocol::RootCaStage;
