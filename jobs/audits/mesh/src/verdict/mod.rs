//! Turns objects into findings. It does no I/O and reads no clock.

mod annotations;
mod cni;
mod identity;
mod injection;
mod keys;
mod known_annotations;
mod lifecycle;
mod linkerd_config;
mod policy;
mod protocols;
mod running;
mod subject;
mod unmeshed_servers;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use keelwatch_input::manifests::placeholder;
use keelwatch_manifests::placeholder_remedy;
use keelwatch_results::{
    Finding, Skipped,
    mesh::{MeshData, MeshWorkload},
    text::some_of,
};
use keelwatch_x509::Certificate;

use self::{injection::Injection, subject::WorkloadSubject, unmeshed_servers::MeshedClients};
use crate::{
    Options,
    config::Config,
    objects::{Meta, ObjectLocation, Objects, Service, Workload},
};

pub struct Verdict {
    pub findings: Vec<Finding>,
    pub data: MeshData,
    pub skipped: Vec<Skipped>,
    /// The trust anchors and the issuer that were judged.
    pub certificates: Vec<Certificate>,
}

pub fn decide(objects: &Objects, options: &Options, now: Timestamp) -> Verdict {
    let mut findings = objects.findings.clone();
    let config = Config::of(&linkerd_config::values(objects, options, &mut findings), options);
    let identity = identity::judge(objects, &config, options, now, &mut findings);
    let mut skipped =
        [objects.skipped.clone(), identity.skipped.clone(), unresolved_values(objects)].concat();
    findings
        .extend(objects.namespaces.values().flat_map(|(meta, place)| annotations::of_namespace(meta, place)));
    findings.extend(
        objects.namespaces.get("kube-system").and_then(|(meta, place)| policy::of_kube_system(meta, place)),
    );
    findings.extend(objects.services.values().flat_map(annotations::of_service));

    let mut subjects = Vec::new();
    for workload in objects.workloads.values() {
        let subject =
            WorkloadSubject { workload, namespace: objects.namespace(&workload.namespace), config: &config };
        match subject.unresolved() {
            Some(why) => skipped.push(workload.place.skipped("workload", why, placeholder_remedy(why))),
            None => subjects.push((Injection::of(&subject), subject)),
        }
    }
    findings.extend(judge_templates(objects, &subjects, options));
    findings.extend(judge_pod_security(objects, &subjects, &config));

    let pods = grouped(
        objects
            .pods
            .iter()
            .map(|pod| (objects.schedules.get(&pod.owner).unwrap_or(&pod.owner).as_str(), pod)),
    );
    let mut workloads = Vec::new();
    for (injection, WorkloadSubject { workload, .. }) in subjects {
        let subject = workload.place.subject.clone();
        let own_pods = pods.get(subject.as_str()).map_or(&[][..], Vec::as_slice);
        let (of_pods, stale) = running::judge(workload, &injection, own_pods, &identity, now);
        findings.extend(of_pods);
        let meshed = injection.is_meshed();
        workloads.push(MeshWorkload { subject, environment: None, meshed, reason: injection.reason, stale });
    }

    let notes = objects.notes.iter().cloned().chain(assumed_namespaces(objects)).collect();
    let anchors = identity.anchors.iter().flat_map(|anchors| anchors.iter());
    Verdict {
        findings: Finding::one_for_each_key(findings),
        certificates: anchors.chain(&identity.issuer).cloned().collect(),
        data: MeshData { linkerd_version: config.version, workloads, notes },
        skipped,
    }
}

/// Judges what a new pod of each workload would be.
fn judge_templates(
    objects: &Objects,
    subjects: &[(Injection, WorkloadSubject)],
    options: &Options,
) -> Vec<Finding> {
    let index = ServiceIndex::of(objects);
    let servers = grouped(objects.servers.values().map(|server| (server.namespace.as_str(), server)));
    let mut clients = MeshedClients::default();
    subjects
        .iter()
        .filter(|(injection, _)| injection.is_meshed())
        .for_each(|(_, subject)| clients.add(subject));
    let mut findings = Vec::new();
    for (injection, subject) in subjects {
        let mut services = index.selecting(subject.workload);
        services.retain(|service| !service.meta.unresolved.iter().any(|(key, _)| key == keys::OPAQUE));
        findings.extend(annotations::of_workload(subject, injection));
        findings.extend(services.iter().flat_map(|it| annotations::on_service_only(subject, injection, it)));
        findings.extend(injection.finding(subject));
        if injection.is_meshed() {
            let servers = servers.get(subject.workload.namespace.as_str()).map_or(&[][..], Vec::as_slice);
            findings.extend(annotations::requests_above_limits(subject));
            findings.extend(lifecycle::judge(subject));
            findings.extend(cni::init_containers_without_network(subject));
            findings.extend(policy::judge(subject, options));
            findings.extend(protocols::judge(subject, &services, servers));
        } else {
            findings.extend(unmeshed_servers::judge(subject, &services, &clients));
        }
    }
    if let Some((_, WorkloadSubject { config, .. })) = subjects.first() {
        let judge = |service: &Service| {
            unmeshed_servers::outside_the_cluster(
                service,
                objects.namespace(&service.namespace),
                config,
                &clients,
            )
        };
        findings.extend(
            objects.services.values().filter(|service| service.selector.is_empty()).filter_map(judge),
        );
    }
    findings
}

fn judge_pod_security(
    objects: &Objects,
    subjects: &[(Injection, WorkloadSubject)],
    config: &Config,
) -> Vec<Finding> {
    let at_risk =
        subjects.iter().filter(|(injection, subject)| cni::may_get_linkerd_init(subject, injection));
    let by_namespace =
        grouped(at_risk.map(|(_, it)| (it.workload.namespace.as_str(), it.workload.place.subject.as_str())));
    let judge = |(name, workloads): (&str, Vec<_>)| {
        cni::refused_by_pod_security(objects.namespaces.get(name)?, &workloads, config)
    };
    by_namespace.into_iter().filter_map(judge).collect()
}

/// The annotations and ports that could not be checked, because a later tool fills them in.
fn unresolved_values(objects: &Objects) -> Vec<Skipped> {
    let namespaces = objects.namespaces.values().map(|(meta, place)| (meta, place));
    let services = objects.services.values().map(|service| (&service.meta, &service.place));
    let pods = objects.workloads.values().map(|workload| (&workload.pod, &workload.place));
    let annotations =
        namespaces.chain(services).chain(pods).flat_map(|(meta, place): (&Meta, &ObjectLocation)| {
            meta.unresolved.iter().map(move |(key, why)| Skipped {
                what: format!("{} ({key})", place.subject),
                ..place.skipped("annotation", why, placeholder_remedy(why))
            })
        });
    let ports = objects.workloads.values().filter_map(|workload| {
        let why = workload.spec.unresolved_port?;
        let what = format!("{} (containerPort)", workload.place.subject);
        Some(Skipped { what, ..workload.place.skipped("port", why, placeholder_remedy(why)) })
    });
    let levels = objects.namespaces.values().filter_map(|(meta, place)| {
        let why = placeholder(meta.labels.get(cni::ENFORCE)?)?;
        Some(Skipped {
            what: format!("{} ({})", place.subject, cni::ENFORCE),
            ..place.skipped("label", why, placeholder_remedy(why))
        })
    });
    annotations.chain(ports).chain(levels).collect()
}

fn assumed_namespaces(objects: &Objects) -> Option<String> {
    let used = objects.workloads.values().map(|workload| &workload.namespace);
    let unseen = Vec::from_iter(BTreeSet::from_iter(used.filter(|name| objects.namespace(name).is_none())));
    (!unseen.is_empty()).then(|| {
        format!(
            "These namespaces are not in the input, and are assumed to have no Linkerd annotation or label: {}",
            some_of(&unseen)
        )
    })
}

fn grouped<'a, T>(pairs: impl Iterator<Item = (&'a str, T)>) -> BTreeMap<&'a str, Vec<T>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    pairs.for_each(|(key, item)| groups.entry(key).or_default().push(item));
    groups
}

/// Indexes Services by namespace and one label of their selector, so that each workload is not compared with
/// thousands of Services.
struct ServiceIndex<'a>(HashMap<[&'a str; 3], Vec<&'a Service>>);

impl<'a> ServiceIndex<'a> {
    fn of(objects: &'a Objects) -> Self {
        let mut index: HashMap<_, Vec<_>> = HashMap::new();
        for service in objects.services.values() {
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
