//! Turns objects into findings. It does no I/O and reads no clock.

mod annotations;
mod identity;
mod injection;
mod keys;
mod lifecycle;
mod policy;
mod protocols;
mod running;
mod subject;

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use keelwatch_input::manifests;
use keelwatch_results::{
    Finding, Severity,
    mesh::{MeshData, MeshWorkload},
    text::some_of,
};
use serde_json::Value;

use self::{injection::Injection, subject::WorkloadSubject};
use crate::{
    Options,
    config::Config,
    objects::{CONFIG, Objects, Service, Workload},
};

pub fn decide(objects: &Objects, options: &Options, now: Timestamp) -> (Vec<Finding>, MeshData) {
    let mut findings = objects.findings.clone();
    let mut notes = objects.notes.clone();
    let config = Config::of(&values(objects, options, &mut findings), options.version.as_ref());
    let identity = identity::judge(objects, &config, options, now, &mut findings);
    findings
        .extend(objects.namespaces.values().flat_map(|(meta, place)| annotations::of_namespace(meta, place)));
    findings.extend(
        objects.namespaces.get("kube-system").and_then(|(meta, place)| policy::of_kube_system(meta, place)),
    );
    findings.extend(objects.services.iter().flat_map(annotations::of_service));

    let services = ServiceIndex::of(objects);
    let mut pods = HashMap::<_, Vec<_>>::new();
    objects.pods.iter().for_each(|pod| pods.entry(pod.owner.as_str()).or_default().push(pod));
    let mut workloads = Vec::new();
    for (name, workload) in &objects.workloads {
        let subject =
            WorkloadSubject { workload, namespace: objects.namespace(&workload.namespace), config: &config };
        let injection = Injection::of(&subject);
        findings.extend(annotations::of_workload(&subject, &injection));
        findings.extend(injection.finding(&subject));
        if injection.is_meshed() {
            findings.extend(lifecycle::judge(&subject));
            findings.extend(policy::judge(&subject, options));
            findings.extend(protocols::judge(&subject, &services.selecting(workload)));
        }
        let own_pods = pods.get(name.as_str()).map_or(&[][..], Vec::as_slice);
        let (of_pods, stale) = running::judge(workload, &injection, own_pods, &identity, now);
        findings.extend(of_pods);
        workloads.push(MeshWorkload {
            subject: name.clone(),
            meshed: injection.is_meshed(),
            reason: injection.reason,
            stale,
        });
    }

    let unseen = objects
        .workloads
        .values()
        .map(|workload| &workload.namespace)
        .filter(|name| objects.namespace(name).is_none());
    let unseen = Vec::from_iter(BTreeSet::from_iter(unseen));
    notes.extend((!unseen.is_empty()).then(|| format!("These namespaces are not in the input, and are assumed to have no Linkerd annotation or label: {}", some_of(&unseen))));
    (Finding::one_for_each_key(findings), MeshData { linkerd_version: config.version, workloads, notes })
}

/// Returns Linkerd's Helm values, or null to use its defaults.
fn values(objects: &Objects, options: &Options, findings: &mut Vec<Finding>) -> Value {
    let Some((config, place)) =
        objects.control.get(&format!("configmap/{}/{CONFIG}", options.linkerd_namespace))
    else {
        return Value::Null;
    };
    let values = config["data"]["values"].as_str().map_or(Ok(Value::Null), manifests::only_document);
    values.unwrap_or_else(|problem| {
        let message = format!("Linkerd's config is not valid, so its defaults are assumed: {problem}");
        findings.push(place.finding(
            "mesh.identity",
            Severity::Fail,
            message,
            "Install or upgrade Linkerd's control plane again.",
        ));
        Value::Null
    })
}

/// Indexes Services by namespace and one label of their selector, so that each workload is not compared with
/// thousands of Services.
struct ServiceIndex<'a>(HashMap<[&'a str; 3], Vec<&'a Service>>);

impl<'a> ServiceIndex<'a> {
    fn of(objects: &'a Objects) -> Self {
        let mut index: HashMap<_, Vec<_>> = HashMap::new();
        for service in &objects.services {
            let rarest = service
                .selector
                .iter()
                .map(|(key, value)| [&*service.namespace, key, value])
                .min_by_key(|key| index.get(key).map_or(0, Vec::len));
            rarest.into_iter().for_each(|key| index.entry(key).or_default().push(service));
        }
        Self(index)
    }

    fn selecting(&self, workload: &'a Workload) -> Vec<&'a Service> {
        let labels = &workload.pod.labels;
        let candidates = labels
            .iter()
            .filter_map(|(key, value)| self.0.get(&[&*workload.namespace, key, value]))
            .flatten();
        candidates
            .copied()
            .filter(|service| service.selector.iter().all(|(key, value)| labels.get(key) == Some(value)))
            .collect()
    }
}
