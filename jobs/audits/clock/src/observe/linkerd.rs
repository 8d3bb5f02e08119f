//! The clock skew that Linkerd's certificates allow for.

use jiff::SignedDuration;
use k8s_openapi::api::core::v1 as core;
use keelwatch_kube::ObjectRef;
use keelwatch_kube::{Cluster, Error};
use serde::Deserialize;

use crate::bounds::{Micros, SECOND, micros};

/// Linkerd uses this allowance when its Helm values set none.
const BUILT_IN_ALLOWANCE: Micros = 10 * SECOND;

#[derive(Deserialize)]
struct ConfigMap {
    data: Option<ConfigMapData>,
}

#[derive(Deserialize)]
struct ConfigMapData {
    values: Option<String>,
}

/// Returns `None` if Linkerd is not installed.
pub async fn allowance(cluster: &Cluster, namespace: &str) -> Result<Option<Micros>, String> {
    match cluster
        .get::<ConfigMap>(&ObjectRef::namespaced::<core::ConfigMap>(namespace, "linkerd-config"))
        .await
    {
        Ok(map) => {
            map.and_then(|map| map.data?.values).map_or(Ok(None), |values| from_values(&values).map(Some))
        }
        Err(Error::Forbidden(_)) => Err(format!("no access to the ConfigMap {namespace}/linkerd-config")),
        Err(error) => Err(error.to_string()),
    }
}

/// The ConfigMap holds the Helm values that Linkerd was installed with.
fn from_values(yaml: &str) -> Result<Micros, String> {
    let values: serde_yaml::Value =
        serde_yaml::from_str(yaml).map_err(|error| format!("linkerd-config: {error}"))?;
    let Some(text) =
        values["identity"]["issuer"]["clockSkewAllowance"].as_str().filter(|text| !text.is_empty())
    else {
        return Ok(BUILT_IN_ALLOWANCE);
    };
    let allowance: SignedDuration =
        text.parse().map_err(|_| format!("{text:?} in linkerd-config is not a duration"))?;
    Ok(if allowance.is_positive() { micros(allowance.unsigned_abs()) } else { BUILT_IN_ALLOWANCE })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(allowance: &str) -> Result<Micros, String> {
        from_values(&format!("identity:\n  issuer:\n    clockSkewAllowance: {allowance}\n"))
    }

    #[test]
    fn go_durations_are_read() {
        assert_eq!(read("20s"), Ok(20_000_000));
        assert_eq!(read("1m0s"), Ok(60_000_000));
        assert_eq!(read("2.5s"), Ok(2_500_000));
        assert_eq!(from_values("identity: null"), Ok(10_000_000));
        assert!(read("soon").unwrap_err().contains("not a duration"));
    }
}
