//! The parts of the manifests that the checks need.

use std::collections::BTreeMap;

use k8s_openapi::api::{admissionregistration::v1::ValidatingWebhook, networking::v1::NetworkPolicySpec};
use keelwatch_input::manifests::placeholder;
use keelwatch_manifests::{Collection, Object, placeholder_remedy};
use keelwatch_results::{Finding, Location, Severity, Skipped};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::selector::Labels;

/// These can allow traffic that no NetworkPolicy does.
const OTHER_POLICY_KINDS: [&str; 5] = [
    "CiliumNetworkPolicy",
    "CiliumClusterwideNetworkPolicy",
    "GlobalNetworkPolicy",
    "AdminNetworkPolicy",
    "ClusterNetworkPolicy",
];

#[derive(Default, Clone)]
pub struct Objects {
    /// These are keyed by subject.
    pub policies: BTreeMap<String, Located<NetworkPolicySpec>>,
    /// A mutating webhook has every field that the check reads, too.
    pub webhooks: BTreeMap<String, Located<Vec<ValidatingWebhook>>>,
    pub workloads: BTreeMap<String, Located<Workload>>,
    /// The selector of each Service, by namespace and name.
    pub services: BTreeMap<(String, String), BTreeMap<String, String>>,
    pub has_other_policies: bool,
    pub skipped: Vec<Skipped>,
    namespaces: BTreeMap<String, BTreeMap<String, String>>,
}

#[derive(Clone)]
pub struct Located<T> {
    pub subject: String,
    pub namespace: String,
    pub name: String,
    pub location: Location,
    pub spec: T,
}

#[derive(Clone)]
pub struct Workload {
    pub pod_labels: BTreeMap<String, String>,
    pub uses_host_network: bool,
    pub replicas: Option<i64>,
    /// The number and the name of each UDP port that its containers declare.
    pub udp_ports: Vec<(i32, String)>,
}

impl Collection for Objects {
    fn add(&mut self, object: &Object) -> Result<bool, String> {
        let content = object.content;
        let spec = &content["spec"];
        let group = content["apiVersion"].as_str().unwrap_or_default().split('/').next().unwrap_or_default();
        match (group, object.kind) {
            (_, "Namespace") => {
                let namespace = locate(object, strings(&content["metadata"]["labels"]));
                self.namespaces.insert(namespace.name, namespace.spec);
            }
            (_, "Service") => {
                let service = locate(object, strings(&spec["selector"]));
                self.services.insert((service.namespace, service.name), service.spec);
            }
            // It may allow anything, as a policy of another kind may.
            ("networking.k8s.io" | "", "NetworkPolicy") if let Some(why) = placeholder_in(spec) => {
                let skipped =
                    Skipped::one(object.kind, object.subject(), why).with_remedy(placeholder_remedy(why));
                self.skipped.push(skipped.at(Some(object.location.clone())));
                self.has_other_policies = true;
            }
            ("networking.k8s.io" | "", "NetworkPolicy") => {
                let policy = locate(object, parse::<Option<_>>(spec, "spec")?.unwrap_or_default());
                self.policies.insert(policy.subject.clone(), policy);
            }
            (_, "ValidatingWebhookConfiguration" | "MutatingWebhookConfiguration") => {
                let mut hooks =
                    locate(object, parse::<Option<_>>(&content["webhooks"], "webhooks")?.unwrap_or_default());
                hooks.subject = format!("{}/{}", object.kind.to_lowercase(), hooks.name);
                self.webhooks.insert(hooks.subject.clone(), hooks);
            }
            (_, "Pod") => self.add_workload(object, content),
            (_, "CronJob") => self.add_workload(object, &spec["jobTemplate"]["spec"]["template"]),
            (_, "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" | "Job" | "Rollout") => {
                self.add_workload(object, &spec["template"])
            }
            (_, kind) => {
                self.has_other_policies |= kind == "NetworkPolicy" || OTHER_POLICY_KINDS.contains(&kind);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn merge(&mut self, later: Self) {
        self.policies.extend(later.policies);
        self.webhooks.extend(later.webhooks);
        self.workloads.extend(later.workloads);
        self.services.extend(later.services);
        self.namespaces.extend(later.namespaces);
        self.skipped.extend(later.skipped);
        self.has_other_policies |= later.has_other_policies;
    }
}

impl Objects {
    /// The objects that a check is about. The others are only their context.
    pub fn checked(&self) -> impl Iterator<Item = (&str, &Location)> {
        let policies = self.policies.values().map(|it| (it.subject.as_str(), &it.location));
        let webhooks = self.webhooks.values().map(|it| (it.subject.as_str(), &it.location));
        let dns = self.workloads.values().filter(|it| it.is_cluster_dns());
        policies.chain(webhooks).chain(dns.map(|it| (it.subject.as_str(), &it.location)))
    }

    /// Only the name is known of a namespace that is not in the manifests.
    pub fn namespace_labels(&self, name: &str) -> Labels {
        let given = self.namespaces.get(name);
        let mut known = given.cloned().unwrap_or_default();
        known.insert("kubernetes.io/metadata.name".to_owned(), name.to_owned());
        Labels { known, are_complete: given.is_some() }
    }

    pub fn workloads_in(&self, namespace: &str) -> impl Iterator<Item = &Located<Workload>> {
        self.workloads.values().filter(move |workload| workload.namespace == namespace)
    }

    fn add_workload(&mut self, object: &Object, pod: &Value) {
        let items = |list: &'_ Value| list.as_array().cloned().unwrap_or_default();
        let ports = items(&pod["spec"]["containers"]).into_iter().flat_map(|it| items(&it["ports"]));
        let udp_port = |port: Value| {
            let number = port["containerPort"].as_i64().filter(|_| port["protocol"] == "UDP")?;
            Some((number.try_into().ok()?, port["name"].as_str().unwrap_or_default().to_owned()))
        };
        let workload = Workload {
            udp_ports: ports.filter_map(udp_port).collect(),
            pod_labels: strings(&pod["metadata"]["labels"]),
            uses_host_network: pod["spec"]["hostNetwork"] == true,
            replicas: object.content["spec"]["replicas"].as_i64(),
        };
        let workload = locate(object, workload);
        self.workloads.insert(workload.subject.clone(), workload);
    }
}

impl<T> Located<T> {
    pub fn finding(&self, code: &str, severity: Severity, message: String, remedy: &str) -> Finding {
        Finding {
            location: Some(self.location.clone()),
            ..Finding::new(code, severity, &self.subject, message, remedy)
        }
    }
}

impl Located<Workload> {
    pub fn is_cluster_dns(&self) -> bool {
        const NAMES: [&str; 3] = ["coredns", "kube-dns", "rke2-coredns-rke2-coredns"];
        let label = self.spec.pod_labels.get("k8s-app").map(String::as_str);
        label == Some("kube-dns")
            || self.namespace == "kube-system"
                && (label == Some("coredns") || NAMES.contains(&self.name.as_str()))
    }

    pub fn labels(&self) -> Labels {
        Labels { known: self.spec.pod_labels.clone(), are_complete: true }
    }
}

fn locate<T>(object: &Object, spec: T) -> Located<T> {
    let field = |name: &str| object.content["metadata"][name].as_str().filter(|text| !text.is_empty());
    let name = field("name").unwrap_or_default().to_owned();
    let namespace = object.namespace.to_owned();
    let subject = format!("{}/{namespace}/{name}", object.kind.to_lowercase());
    Located { subject, namespace, name, location: object.location.clone(), spec }
}

fn placeholder_in(value: &Value) -> Option<&'static str> {
    match value {
        Value::Array(items) => items.iter().find_map(placeholder_in),
        Value::Object(fields) => fields.values().find_map(placeholder_in),
        other => placeholder(other.as_str()?),
    }
}

fn parse<T: DeserializeOwned>(value: &Value, field: &str) -> Result<T, String> {
    T::deserialize(value).map_err(|error| format!("`{field}` is not valid: {error}"))
}

fn strings(mapping: &Value) -> BTreeMap<String, String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    mapping.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), text(value))).collect()
}
