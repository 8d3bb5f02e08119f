//! Renders results for people and for other tools. It reads no repo and no cluster: the caller passes in the
//! runs.

mod archive;
pub mod certs;
mod chart;
mod clock;
mod filter;
mod groups;
mod junit;
pub mod markdown;
pub mod mesh;
mod network;
mod prometheus;
pub mod query;
pub mod rotation;
mod rows;
mod sarif;
mod section;
mod site;
pub mod stages;
mod template;
pub mod terminal;
mod timeline;
mod zones;

pub use archive::Archive;
pub use filter::Filter;
pub use junit::render_junit;
pub use prometheus::{Edges, MAX_NODES_WITH_EDGES, render_prometheus, render_watch_metrics};
pub use sarif::render_sarif;
pub use section::{Figure, Section, Table};
pub use site::{Unreadable, render_site};

#[derive(Debug, thiserror::Error)]
#[error("the report could not be drawn: {0}")]
pub struct Error(String);
