//! Kubernetes objects, reduced to the fields that the audit needs.

mod read;
mod server;

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelwatch_results::{Finding, Location, Severity, Skipped};
use serde_json::Value;

pub use self::server::Server;

pub const UNREADABLE: &str = "mesh.unreadable";
pub const CONFIG: &str = "linkerd-config";
pub const TRUST_ROOTS: &str = "linkerd-identity-trust-roots";
pub const ISSUER: &str = "linkerd-identity-issuer";
pub const PROXY: &str = "linkerd-proxy";

const PODS_OF_AN_OPERATOR: &str = "the metadata of its pods";

pub type Map = BTreeMap<String, String>;

#[derive(Default, Clone)]
pub struct Objects {
    pub namespaces: BTreeMap<String, (Meta, ObjectLocation)>,
    /// Workloads, Services and Servers are keyed by subject.
    pub workloads: BTreeMap<String, Workload>,
    pub pods: Vec<RunningPod>,
    /// The CronJob or CronWorkflow of each Job or Workflow that has one, by subject.
    pub schedules: BTreeMap<String, String>,
    pub services: BTreeMap<String, Service>,
    pub servers: BTreeMap<String, Server>,
    /// The complete objects of Linkerd's control plane and of cert-manager, keyed by subject.
    pub control: BTreeMap<String, (Value, ObjectLocation)>,
    pub is_live: bool,
    pub skipped: Vec<Skipped>,
    pub findings: Vec<Finding>,
    pub measured: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, Default)]
pub struct ObjectLocation {
    pub subject: String,
    pub location: Option<Location>,
    /// Which file or build it is from.
    pub unit: usize,
}

#[derive(Debug, Clone, Default)]
pub struct Meta {
    pub labels: Map,
    /// Only Linkerd's annotations are kept.
    pub annotations: Map,
    /// The annotations whose value is not a string. The API server refuses those.
    pub unquoted: Vec<String>,
    /// The annotations whose value a later tool fills in, and why. They are not in `annotations`.
    pub unresolved: Vec<(String, &'static str)>,
}

#[derive(Debug, Clone, Default)]
pub struct Workload {
    pub place: ObjectLocation,
    pub namespace: String,
    /// The metadata of the workload itself. It is empty for a bare Pod.
    pub outer: Meta,
    pub pod: Meta,
    /// Where the pod's annotations go, such as `spec.template.metadata`.
    pub pod_path: &'static str,
    pub spec: PodSpec,
    pub is_one_shot: bool,
}

#[derive(Debug, Clone, Default)]
pub struct PodSpec {
    pub host_network: bool,
    pub mounts_no_token: bool,
    pub containers: Vec<Container>,
    /// Why the number of one of its ports is not known yet.
    pub unresolved_port: Option<&'static str>,
}

#[derive(Debug, Clone, Default)]
pub struct Container {
    pub name: String,
    pub image: String,
    pub is_init: bool,
    /// The command and arguments. They are kept only for an init container, or if they mention the proxy.
    pub command: String,
    pub user: Option<i64>,
    /// The TCP ports, each with its name.
    pub ports: Vec<(u16, String)>,
}

#[derive(Clone)]
pub struct RunningPod {
    pub name: String,
    /// The subject of its workload, or of its Job.
    pub owner: String,
    pub created: Timestamp,
    pub has_proxy: bool,
    /// The trust anchors in the proxy's environment variable, as PEM.
    pub anchors: Option<String>,
    /// It takes them from the ConfigMap when it starts, as the control plane does.
    pub reads_the_bundle: bool,
}

#[derive(Clone)]
pub struct Service {
    pub place: ObjectLocation,
    pub namespace: String,
    pub meta: Meta,
    pub selector: Map,
    pub is_headless: bool,
    /// Clients with no proxy can reach it.
    pub is_exposed: bool,
    pub ports: Vec<ServicePort>,
}

#[derive(Clone)]
pub struct ServicePort {
    pub port: u16,
    pub name: String,
    /// The target port, as a number or a name.
    pub target: String,
    pub app_protocol: Option<String>,
}

impl ObjectLocation {
    pub fn skipped(&self, kind: &str, why: &str, remedy: &str) -> Skipped {
        Skipped::one(kind, &self.subject, why).with_remedy(remedy).at(self.location.clone())
    }

    pub fn finding(
        &self,
        code: &str,
        severity: Severity,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Finding {
        Finding {
            location: self.location.clone(),
            ..Finding::new(code, severity, &self.subject, message, remedy)
        }
    }
}

impl Objects {
    pub fn namespace(&self, name: &str) -> Option<&Meta> {
        self.namespaces.get(name).map(|(meta, _)| meta)
    }
}

impl Workload {
    pub fn is_known_from_a_pod(&self) -> bool {
        self.pod_path == PODS_OF_AN_OPERATOR
    }

    pub fn port_named(&self, name: &str) -> Option<u16> {
        let mut all = self.spec.containers.iter().flat_map(|container| &container.ports);
        all.find(|(_, own)| own == name && !name.is_empty()).map(|(port, _)| *port)
    }
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}
