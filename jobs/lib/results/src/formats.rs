//! The jobs whose `data` shared code reads. Another job's data is stored and passed on untouched.

use serde_json::Value;

use crate::{
    certs::CertsData,
    clock::ClockData,
    data::{Figures, RunData},
    mesh::MeshData,
    network::NetworkData,
    rotation::RotationData,
    stages::StagesData,
};

const FORMATS: [Format; 6] = [
    Format::of::<ClockData>(),
    Format::of::<NetworkData>(),
    Format::of::<CertsData>(),
    Format::of::<MeshData>(),
    Format::of::<RotationData>(),
    Format::of::<StagesData>(),
];

/// A `RunData` type, looked up by the name of its job.
#[derive(Clone, Copy)]
pub struct Format {
    job: &'static str,
    pub is_flaky: bool,
    pub validate: fn(&Value) -> Result<(), serde_json::Error>,
    pub listed_nodes: fn(&Value) -> Vec<&str>,
    pub figures: fn(&Value) -> Figures,
    pub procedure: fn(&Value) -> Option<&str>,
}

impl Format {
    pub fn of_job(job: &str) -> Option<Self> {
        FORMATS.into_iter().find(|format| format.job == job)
    }

    const fn of<T: RunData>() -> Self {
        Self {
            job: T::JOB,
            is_flaky: T::IS_FLAKY,
            validate: |data| T::deserialize(data).map(drop),
            listed_nodes: T::listed_nodes,
            figures: T::figures,
            procedure: T::procedure,
        }
    }
}
