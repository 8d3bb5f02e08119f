//! Reads the agent config and the records of Gardener's network-problem-detector.

mod config;
mod import;
pub(crate) mod records;

pub use config::{AgentConfig, read_config};
pub use import::{Imported, import};
