//! The renewal of every certificate that kubeadm's CAs have issued to the hosts. `runbook` lists its stages.

mod actions;
pub(crate) mod due;
mod forecast;
mod leftovers;
pub(crate) mod runbook;

pub use actions::LeavesActions;
pub use runbook::Leaves;
