//! What a run produces, how it is stored, and what a series of runs shows. This crate does no I/O.

pub mod announce;
mod baseline;
pub mod certs;
pub mod changes;
pub mod clock;
mod cluster_status;
mod codec;
pub mod compare;
mod coverage;
mod data;
mod doubts;
mod finding;
mod formats;
mod history;
pub mod lockout;
pub mod manual;
pub mod mesh;
mod name;
pub mod network;
pub mod pipeline;
pub mod rotation;
mod run;
mod schema;
mod skipped;
pub mod stages;
pub mod testing;
pub mod text;
mod waiver;

pub use baseline::Baseline;
pub use cluster_status::{ClusterStatus, Item, Policy};
pub use codec::{DecodeError, MAX_RESULT_BYTES, decode_document, to_reviewable_json};
pub use data::{Data, RunData};
pub use doubts::{DEFAULT_MAX_AGE, SILENT, UNREADABLE};
pub use finding::{Finding, Key, Location, Part, Severity, Status};
pub use history::{
    Day, History, HistoryFile, JobHistory, Past, Retention, Series, Sighting, Spell, State, Thinning,
};
pub use name::{InvalidName, Name};
pub use run::{Outcome, Run, SCHEMA_VERSION, Scope};
pub use schema::{DataSchema, json_schema};
pub use skipped::{Judged, Skipped};
pub use waiver::{Waived, Waiver, Waivers};
