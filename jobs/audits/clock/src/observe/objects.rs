//! The few fields of a Node and a Lease that the audit reads.

use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    bounds::{Micros, SECOND},
    observation::Node,
};

const DEFAULT_LEASE_SECONDS: i32 = 40;

impl From<&keelwatch_kube::Node> for Node {
    fn from(node: &keelwatch_kube::Node) -> Self {
        Self {
            name: node.name().to_owned(),
            zone: node.zone().map(str::to_owned),
            control_plane: node.is_control_plane(),
            created: node.created().map(Timestamp::as_microsecond),
            being_removed: node.is_being_removed(),
            silent: node.is_silent(),
            heartbeat: node
                .condition("Ready")
                .and_then(|ready| ready.last_heartbeat_time)
                .map(Timestamp::as_microsecond),
            ..Default::default()
        }
    }
}

#[derive(Deserialize)]
pub struct LeaseObject {
    pub metadata: LeaseMeta,
    #[serde(default)]
    spec: LeaseSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LeaseMeta {
    pub name: String,
    managed_fields: Option<Vec<ManagedFields>>,
}

#[derive(Deserialize)]
struct ManagedFields {
    time: Option<Timestamp>,
    #[serde(default, rename = "fieldsV1")]
    fields: OwnedFields,
}

#[derive(Default, Deserialize)]
struct OwnedFields {
    #[serde(default, rename = "f:spec")]
    spec: OwnedSpecFields,
}

#[derive(Default, Deserialize)]
struct OwnedSpecFields {
    #[serde(rename = "f:renewTime")]
    renew_time: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct LeaseSpec {
    renew_time: Option<Timestamp>,
    lease_duration_seconds: Option<i32>,
}

impl LeaseObject {
    pub fn stamped(&self) -> Option<Micros> {
        self.spec.renew_time.map(Timestamp::as_microsecond)
    }

    /// Returns when the API server last saw `renewTime` change. The entries of other field managers are for
    /// other changes.
    pub fn written(&self) -> Option<Micros> {
        let owners = self
            .metadata
            .managed_fields
            .iter()
            .flatten()
            .filter(|entry| entry.fields.spec.renew_time.is_some());
        owners.filter_map(|entry| entry.time).max().map(Timestamp::as_microsecond)
    }

    pub fn duration(&self) -> Micros {
        let seconds = self.spec.lease_duration_seconds.filter(|seconds| *seconds > 0);
        Micros::from(seconds.unwrap_or(DEFAULT_LEASE_SECONDS)) * SECOND
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_manager_of_renew_time_dates_a_renewal() {
        let lease: LeaseObject = serde_json::from_value(json!({"metadata": {"name": "w1", "managedFields": [
            {"time": "1970-01-01T00:00:09Z", "fieldsV1": {"f:metadata": {"f:labels": {}}}},
            {"time": "1970-01-01T00:00:05Z", "fieldsV1": {"f:spec": {"f:renewTime": {}}}},
        ]}}))
        .unwrap();
        assert_eq!(lease.written(), Some(5 * SECOND));
    }
}
