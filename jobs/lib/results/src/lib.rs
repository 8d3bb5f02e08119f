//! What a run produces, how it is written down, and what many runs add up to. No I/O.

pub mod announce;
mod baseline;
pub mod certs;
pub mod clock;
mod cluster_status;
mod codec;
pub mod compare;
mod coverage;
mod data;
mod finding;
mod finding_history;
mod history;
pub mod manual;
pub mod mesh;
mod name;
pub mod network;
pub mod pipeline;
pub mod retention;
pub mod rotation;
mod run;
mod schema;
pub mod stages;
pub mod testing;
pub mod text;
mod waiver;

pub use baseline::Baseline;
pub use cluster_status::{ClusterStatus, Item, Policy, SILENT};
pub use codec::{DecodeError, MAX_RESULT_BYTES, decode_document, to_reviewable_json};
pub use data::Data;
pub use finding::{Finding, Key, Location, Severity, Status};
pub use finding_history::State;
pub use history::{History, JobHistory, Sighting};
pub use name::{InvalidName, Name};
pub use run::{Outcome, Run, SCHEMA_VERSION, Scope};
pub use schema::json_schema;
pub use waiver::{Waived, Waiver, Waivers};
