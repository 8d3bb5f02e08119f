//! Finds annotations that do not have the intended effect.

use keelwatch_results::{Finding, Severity};

use super::{
    injection::Injection,
    keys::{INJECT, NATIVE_SIDECAR, OPAQUE, WEBHOOKS},
    known_annotations::{Form, ReadOn, is_unknown, likely_meant, look_up, quantity},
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
    for (key, value) in &meta.annotations {
        let (message, first) = match look_up(key) {
            _ if key == NATIVE_SIDECAR[1] && meta.annotations.contains_key(NATIVE_SIDECAR[2]) => continue,
            _ if key == NATIVE_SIDECAR[1] => (
                format!("Pods do not inherit {key} from a namespace"),
                format!("Set `{}: \"{value}\"` in `metadata.annotations`.", NATIVE_SIDECAR[2]),
            ),
            Some((_, ReadOn::Pod)) => (
                format!("Pods do not inherit {key} from a namespace"),
                "Put it on each pod template.".to_owned(),
            ),
            Some((_, ReadOn::Service)) => (only_on_services(key), "Put it on each Service.".to_owned()),
            _ => continue,
        };
        findings.push(place.finding(
            CODE,
            Severity::Warn,
            message,
            format!("{first} {}", remove(key, "metadata")),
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

/// Finds a pod's setting on a Service that selects the workload. Charts often put one set of annotations on everything.
pub fn on_service_only(subject: &WorkloadSubject, injection: &Injection, service: &Service) -> Vec<Finding> {
    let is_lost = |(key, value): &(&String, &String)| match key.as_str() {
        OPAQUE => false,
        INJECT => {
            injection.is_meshed() == (*value == "disabled")
                && !subject.workload.pod.annotations.contains_key(INJECT)
        }
        key => is_setting(key) && injection.is_meshed() && !subject.already_has(key, value),
    };
    let finding = |(key, value): (&String, &String)| {
        let message = format!("{key} is on the Service, and Linkerd reads it only on pods and namespaces");
        let remedy = format!("On {}: {}", subject.workload.place.subject, subject.annotate(key, value));
        service.place.finding(CODE, Severity::Warn, message, remedy)
    };
    service.meta.annotations.iter().filter(is_lost).map(finding).collect()
}

pub fn of_workload(subject: &WorkloadSubject, injection: &Injection) -> Vec<Finding> {
    let workload = subject.workload;
    let mut findings =
        bad_values(&workload.pod, &workload.place, workload.pod_path, &|name| workload.port_named(name));
    for key in
        workload.pod.annotations.keys().filter(|key| matches!(look_up(key), Some((_, ReadOn::Service))))
    {
        let remedy = format!("Put it on the Service. {}", remove(key, workload.pod_path));
        findings.push(workload.place.finding(CODE, Severity::Warn, only_on_services(key), remedy));
    }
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
            (false, true) if !subject.already_has(key, value) => (Severity::Warn, ""),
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

/// The request and the limit may come from different places: the pod and its namespace.
pub fn requests_above_limits(subject: &WorkloadSubject) -> Vec<Finding> {
    const ROUNDING: f64 = 1e-9;
    let judge = |resource: &str| {
        let [request_key, limit_key] =
            ["request", "limit"].map(|end| format!("config.linkerd.io/proxy-{resource}-{end}"));
        let request = subject.setting(&request_key)?;
        let limit = subject.setting(&limit_key)?;
        let message = format!(
            "{request_key} is {request}, which is above the limit of {limit}, so the API server refuses the pod"
        );
        let remedy = subject.annotate(&limit_key, request);
        (quantity(request)? > quantity(limit)? * (1.0 + ROUNDING))
            .then(|| subject.workload.place.finding(CODE, Severity::Fail, message, remedy))
    };
    ["cpu", "memory", "ephemeral-storage"].into_iter().filter_map(judge).collect()
}

fn is_setting(key: &str) -> bool {
    matches!(look_up(key), Some((_, ReadOn::Pod | ReadOn::PodOrNamespace)))
}

fn only_on_services(key: &str) -> String {
    format!("Linkerd reads {key} only on Services and routes")
}

fn remove(key: &str, path: &str) -> String {
    format!("Remove `{key}` from `{path}.annotations`.")
}

fn bad_values(
    meta: &Meta,
    place: &ObjectLocation,
    path: &str,
    resolve: &dyn Fn(&str) -> Option<u16>,
) -> Vec<Finding> {
    let bad_value = |key: &String, value: &String| {
        let (severity, fault, right) = invalid(key, value, resolve).or_else(|| unquoted(meta, key, value))?;
        let remedy = format!("Set `{key}: \"{right}\"` in `{path}.annotations`.");
        Some(place.finding(CODE, severity, format!("{key} is {value:?}: {fault}"), remedy))
    };
    let unknown_key = |key: &String, value: &String| {
        let mut message = format!("Linkerd has no annotation {key}");
        let mut remedy = remove(key, path);
        match likely_meant(key).map(|meant| (meant, meta.annotations.get(meant))) {
            Some((_, Some(its_value))) if its_value == value => return None,
            Some((meant, None)) => {
                let value = invalid(meant, value, resolve).map_or(value.clone(), |(.., right)| right);
                message += &format!(". Did you mean {meant}?");
                remedy = format!("Set `{meant}: \"{value}\"` in `{path}.annotations`. {remedy}");
            }
            _ => {}
        }
        Some(place.finding(CODE, Severity::Warn, message, remedy))
    };
    let judge = |(key, value): (&String, &String)| {
        if is_unknown(key) { unknown_key(key, value) } else { bad_value(key, value) }
    };
    meta.annotations.iter().filter_map(judge).collect()
}

/// The severity, what is wrong, and the value that was probably intended.
type InvalidValue = (Severity, String, String);

fn invalid(key: &str, value: &str, resolve: &dyn Fn(&str) -> Option<u16>) -> Option<InvalidValue> {
    let (form, _) = look_up(key)?;
    if form == Form::Ports {
        return bad_ports(key, value, resolve);
    }
    let (expected, right) = form.objection(value).filter(|_| key != INJECT || !value.is_empty())?;
    let (severity, effect) = match form {
        _ if key == INJECT => (Severity::Fail, ", and any other value stops injection"),
        _ if key.ends_with("pull-policy") => (Severity::Fail, ", and the API server refuses the pod"),
        Form::Subnets => (Severity::Fail, ", and anything else stops the pod from starting"),
        _ => (Severity::Warn, ""),
    };
    Some((severity, format!("it must be {expected}{effect}"), right))
}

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
    let unknown = Ports::read(&value.replace(';', ","), resolve).1;
    let meant = Ports::probably_meant(value, resolve);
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
