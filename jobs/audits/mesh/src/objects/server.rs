//! Linkerd's policy resource `Server`, which sets the protocol of one port of some pods.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;

use super::{ObjectLocation, Workload, text};

#[derive(Clone)]
pub struct Server {
    pub place: ObjectLocation,
    pub namespace: String,
    /// It is `None` for a Server of external workloads.
    pods: Option<Selector>,
    /// A number or a name.
    port: String,
    /// Its `proxyProtocol`. The default, `unknown`, is to detect it.
    pub protocol: String,
}

impl Server {
    pub fn of(spec: &Value, namespace: String, place: ObjectLocation) -> Self {
        let pods = LabelSelector::deserialize(&spec["podSelector"]).ok().and_then(|it| it.try_into().ok());
        let protocol = spec["proxyProtocol"].as_str().unwrap_or("unknown").to_owned();
        Self { place, namespace, pods, port: text(&spec["port"]), protocol }
    }

    pub fn port_of(&self, workload: &Workload) -> Option<u16> {
        self.pods.as_ref().filter(|selector| selector.matches(&workload.pod.labels))?;
        self.port.parse().ok().or(workload.port_named(&self.port))
    }

    pub fn passes_bytes_through(&self) -> bool {
        ["opaque", "TLS"].contains(&self.protocol.as_str())
    }

    pub fn is_http(&self) -> bool {
        ["HTTP/1", "HTTP/2", "gRPC"].contains(&self.protocol.as_str())
    }
}
