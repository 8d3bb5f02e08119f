//! What Gardener's network-problem-detector leaves: its agent config, and its records.

mod config;
mod import;
pub(crate) mod records;

pub use config::{AgentConfig, read_config};
pub use import::{Imported, import};
