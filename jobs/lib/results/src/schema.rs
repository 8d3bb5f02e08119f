//! The published JSON Schema of a result.

use schemars::{Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use crate::{Run, RunData, SCHEMA_VERSION, rotation::RotationData, stages::StagesData};

/// The schema of one job's `data`.
#[derive(Clone, Copy)]
pub struct DataSchema {
    pub job: &'static str,
    generate: fn(&mut SchemaGenerator) -> Schema,
}

impl DataSchema {
    pub const fn of<T: RunData>() -> Self {
        Self { job: T::JOB, generate: SchemaGenerator::subschema_for::<T> }
    }
}

pub fn json_schema(audits: impl Iterator<Item = DataSchema>) -> Value {
    let mut generator = SchemaSettings::draft2020_12().into_generator();
    let jobs = audits.chain([DataSchema::of::<RotationData>(), DataSchema::of::<StagesData>()]);
    let data_by_job = jobs.map(|DataSchema { job, generate }| {
        let data = generate(&mut generator);
        json!({"if": {"properties": {"job": {"const": job}}}, "then": {"properties": {"data": data}}})
    });
    let data_by_job: Value = data_by_job.collect();
    let mut schema = generator.into_root_schema_for::<Run>().to_value();
    schema["properties"]["schema"]["const"] = SCHEMA_VERSION.into();
    schema["allOf"] = data_by_job;
    schema
}
