//! The published JSON Schema of a result.

use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::{Run, SCHEMA_VERSION, certs, clock, mesh, network, rotation, stages};

pub fn json_schema() -> Value {
    let mut generator = SchemaSettings::draft2020_12().into_generator();
    let data_by_job = [
        (clock::JOB, generator.subschema_for::<clock::ClockData>()),
        (network::JOB, generator.subschema_for::<network::NetworkData>()),
        (certs::JOB, generator.subschema_for::<certs::CertsData>()),
        (mesh::JOB, generator.subschema_for::<mesh::MeshData>()),
        (rotation::JOB, generator.subschema_for::<rotation::RotationData>()),
        (stages::JOB, generator.subschema_for::<stages::StagesData>()),
    ];
    let mut schema = generator.into_root_schema_for::<Run>().to_value();
    schema["properties"]["schema"]["const"] = SCHEMA_VERSION.into();
    schema["allOf"] = data_by_job
        .into_iter()
        .map(|(job, data)| {
            json!({"if": {"properties": {"job": {"const": job}}}, "then": {"properties": {"data": data}}})
        })
        .collect();
    schema
}
