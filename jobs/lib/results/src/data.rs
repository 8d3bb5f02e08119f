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

    /// What is still known of a run's measurements once it has been pruned.
    fn figures(_data: &Value) -> Figures {
        Vec::new()
    }

    /// The plan or the rotation that the run is a part of.
    fn procedure(_data: &Value) -> Option<&str> {
        None
    }
}

/// A name, and its lowest and highest value.
pub type Figures = Vec<(&'static str, [i64; 2])>;

/// Returns `None` if there are no values.
pub fn figure(
    name: &'static str,
    values: impl IntoIterator<Item = impl TryInto<i64>>,
) -> Option<(&'static str, [i64; 2])> {
    let ranges = values.into_iter().filter_map(|value| value.try_into().ok()).map(|value| [value; 2]);
    Some((name, ranges.reduce(|a, b| [a[0].min(b[0]), a[1].max(b[1])])?))
}

/// The members of one of the lists in `data`.
pub fn list<'a>(data: &'a Value, name: &str) -> &'a [Value] {
    data[name].as_array().map_or(&[], Vec::as_slice)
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
