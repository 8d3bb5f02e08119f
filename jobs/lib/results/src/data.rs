//! A job's own measurements: as stored JSON, and as the job's type.

use std::{ops::Deref, sync::Arc};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};
use serde_json::Value;

/// The type of one job's `data`. Shared code asks its questions here, and never reads a key of the JSON.
pub trait RunData: DeserializeOwned + JsonSchema {
    const JOB: &'static str;

    /// Whether a finding can be wrong in one run and right in the next, so that it needs confirming.
    const IS_FLAKY: bool = false;

    /// Every node that the run saw, measured or not. It is empty for a job that does not list them all.
    fn listed_nodes(_data: &Value) -> Vec<&str> {
        Vec::new()
    }
}

/// An entry in a list of nodes, read without its measurements.
#[derive(Deserialize)]
pub struct NodeName<'a> {
    pub name: &'a str,
}

/// The JSON is shared, because it can be tens of megabytes and a run is cloned on its way to the store and
/// the report.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Data(Arc<Value>);

impl From<Value> for Data {
    fn from(value: Value) -> Self {
        Self(Arc::new(value))
    }
}

impl Deref for Data {
    type Target = Value;

    fn deref(&self) -> &Value {
        &self.0
    }
}

impl Serialize for Data {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Data {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Value::deserialize(deserializer).map(Self::from)
    }
}
