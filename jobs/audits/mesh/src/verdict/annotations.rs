//! Finds annotations that do not have the intended effect.

use keelwatch_results::{Finding, Severity};

use super::{
    injection::Injection,
    keys::{AWAIT, INJECT, NATIVE_SIDECAR, OPAQUE, SKIP_INBOUND, SKIP_OUTBOUND, VALUES, WEBHOOKS, boolean},
    subject::WorkloadSubject,
};
use crate::{
    objects::{Meta, ObjectLocation, Service},
    ports::Ports,
};

const CODE: &str = "mesh.annotation";

pub fn of_namespace(meta: &Meta, place: &ObjectLocation) -> Vec<Finding> {
    // A port name on a namespace is looked up in each pod, so any name may be valid.
    let mut findings =
        bad_values(meta, place, "metadata", &|name| name.contains(char::is_alphabetic).then_some(0));
    for (key, value) in
        meta.labels.iter().filter(|(key, _)| is_setting(key) && !meta.annotations.contains_key(*key))
    {
        let severity = if key == INJECT && value != "disabled" { Severity::Fail } else { Severity::Warn };
        let remedy = format!("Set `{key}: \"{value}\"` in `metadata.annotations`.");
        findings.push(place.finding(
            CODE,
            severity,
            format!("{key} is a label, and Linkerd reads it only as an annotation"),
            remedy,
        ));
    }
    if meta.annotations.contains_key(WEBHOOKS) && !meta.labels.contains_key(WEBHOOKS) {
        let remedy = format!("Set `{WEBHOOKS}: \"disabled\"` in `metadata.labels`.");
        findings.push(place.finding(
            CODE,
            Severity::Warn,
            format!("{WEBHOOKS} is an annotation, and works only as a label"),
            remedy,
        ));
    }
    if let Some(value) = meta.annotations.get(NATIVE_SIDECAR[1]) {
        let remedy = format!("Set `{}: \"{value}\"` in `metadata.annotations`.", NATIVE_SIDECAR[2]);
        findings.push(place.finding(
            CODE,
            Severity::Warn,
            format!("Pods do not inherit {} from a namespace", NATIVE_SIDECAR[1]),
            remedy,
        ));
    }
    findings
}

pub fn of_service(service: &Service) -> Vec<Finding> {
    let named = |name: &str| {
        service.ports.iter().find(|port| port.name == name && !name.is_empty()).map(|port| port.port)
    };
    bad_values(&service.meta, &service.place, "metadata", &named)
}

pub fn of_workload(subject: &WorkloadSubject, injection: &Injection) -> Vec<Finding> {
    let workload = subject.workload;
    let mut findings =
        bad_values(&workload.pod, &workload.place, workload.pod_path, &|name| workload.port_named(name));
    let misplaced = [
        (&workload.outer.annotations, "is on the workload, and Linkerd reads it only on the pod template"),
        (&workload.pod.labels, "is a label, and Linkerd reads it only as an annotation"),
        (
            &workload.outer.labels,
            "is a label on the workload, and Linkerd reads it only as an annotation on the pod template",
        ),
    ];
    let mut reported = Vec::new();
    for (key, value, mistake) in
        misplaced.iter().flat_map(|(map, mistake)| map.iter().map(move |(key, value)| (key, value, mistake)))
    {
        // Charts often put one set of annotations in both places.
        if !is_setting(key) || workload.pod.annotations.contains_key(key) || reported.contains(&key) {
            continue;
        }
        reported.push(key);
        let (severity, effect) = match (key == INJECT, injection.is_meshed()) {
            (true, is_meshed) if is_meshed == (value != "disabled") => {
                (Severity::Info, ", though it makes no difference here")
            }
            (true, true) => (Severity::Fail, ", so its pods are still injected"),
            (true, false) => (Severity::Fail, ", so its pods are not injected"),
            (false, true) if subject.setting(key) != Some(value) => (Severity::Warn, ""),
            (false, _) => continue,
        };
        findings.push(workload.place.finding(
            CODE,
            severity,
            format!("{key} {mistake}{effect}"),
            subject.annotate(key, value),
        ));
    }
    findings
}

fn is_setting(key: &str) -> bool {
    key == INJECT || key != WEBHOOKS && key.starts_with("config.") && key.contains("linkerd.io/")
}

fn bad_values(
    meta: &Meta,
    place: &ObjectLocation,
    path: &str,
    resolve: &dyn Fn(&str) -> Option<u16>,
) -> Vec<Finding> {
    let judge = |(key, value): (&String, &String)| {
        let guess = |known: &[&'static str]| {
            let is_off = boolean(value) == Some(false)
                || value.to_lowercase().starts_with("dis")
                || ["no", "off"].contains(&value.as_str());
            known
                .iter()
                .copied()
                .find(|word| word.eq_ignore_ascii_case(value))
                .unwrap_or(known[usize::from(is_off)])
                .to_owned()
        };
        let (severity, fault, right) = match key.as_str() {
            INJECT if !value.is_empty() && !VALUES.contains(&value.as_str()) => (
                Severity::Fail,
                "it must be enabled, disabled or ingress, and any other value stops injection".to_owned(),
                guess(&VALUES),
            ),
            AWAIT if !VALUES[..2].contains(&value.as_str()) => {
                (Severity::Warn, "it must be enabled or disabled".to_owned(), guess(&VALUES[..2]))
            }
            key if NATIVE_SIDECAR.contains(&key) && boolean(value).is_none() => {
                (Severity::Warn, "it must be true or false".to_owned(), guess(&["true", "false"]))
            }
            OPAQUE | SKIP_INBOUND | SKIP_OUTBOUND => {
                return bad_ports(key, value, resolve).or_else(|| unquoted(meta, key, value));
            }
            _ => return unquoted(meta, key, value),
        };
        Some((severity, fault, right))
    };
    let finding = |(key, value): (&String, &String)| {
        let (severity, fault, right) = judge((key, value))?;
        let remedy = format!("Set `{key}: \"{right}\"` in `{path}.annotations`.");
        Some(place.finding(CODE, severity, format!("{key} is {value:?}: {fault}"), remedy))
    };
    let misspelt = |(key, value): (&String, &String)| {
        let meant = likely_meant(key).filter(|meant| !meta.annotations.contains_key(*meant))?;
        let remedy = format!("Set `{meant}: \"{value}\"` in `{path}.annotations`.");
        Some(place.finding(CODE, Severity::Warn, format!("Linkerd has no annotation {key}"), remedy))
    };
    meta.annotations
        .iter()
        .filter_map(|annotation| misspelt(annotation).or_else(|| finding(annotation)))
        .collect()
}

/// Suggests only close matches to the keys that this audit knows, because Linkerd has many other keys.
fn likely_meant(key: &str) -> Option<&'static str> {
    let stem = |key: &str| {
        let name = key.rsplit('/').next().unwrap_or_default().to_lowercase().replace(['-', '_'], "");
        name.trim_end_matches('s').trim_end_matches("ion").to_owned()
    };
    [INJECT, OPAQUE, SKIP_INBOUND, SKIP_OUTBOUND, AWAIT]
        .into_iter()
        .find(|known| *known != key && stem(known) == stem(key))
}

/// The severity, what is wrong, and the value that was probably intended.
type InvalidValue = (Severity, String, String);

fn unquoted(meta: &Meta, key: &String, value: &str) -> Option<InvalidValue> {
    meta.unquoted.contains(key).then(|| {
        (
            Severity::Fail,
            "it is not in quotes, so the API server refuses the object".to_owned(),
            value.to_owned(),
        )
    })
}

fn bad_ports(key: &str, value: &str, resolve: &dyn Fn(&str) -> Option<u16>) -> Option<InvalidValue> {
    let (meant, unknown) = Ports::read(&value.replace(';', ","), resolve);
    let meant = if meant.has(0) { "PORT,LOW-HIGH".to_owned() } else { meant.to_string() };
    let (severity, bad, effect) = match key {
        OPAQUE => (
            Severity::Warn,
            Ports::read(value, resolve).1,
            "is not a port, a range or a port's name, and is dropped",
        ),
        _ if unknown.is_empty() => (
            Severity::Fail,
            Ports::read(value, &|_| None).1,
            "is not a port or a range; names are not looked up here",
        ),
        _ => (Severity::Fail, unknown, "is not a port or a range, and stops the pod from starting"),
    };
    bad.first().map(|item| (severity, format!("{item:?} {effect}"), meant))
}
