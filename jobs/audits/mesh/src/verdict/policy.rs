//! What should stay out of the mesh.

use keelwatch_results::{Finding, Severity};

use super::{
    injection::inject_of,
    keys::{INJECT, SKIP_OUTBOUND},
    subject::WorkloadSubject,
};
use crate::{
    Options,
    objects::{Meta, ObjectLocation},
    ports::image_name,
};

const CODE: &str = "mesh.should-not-mesh";
const MONITORING_IMAGES: [&str; 14] = [
    "prometheus",
    "prometheus-operator",
    "alertmanager",
    "grafana",
    "node-exporter",
    "kube-state-metrics",
    "thanos",
    "loki",
    "promtail",
    "fluent-bit",
    "fluentd",
    "victoria-metrics",
    "vmagent",
    "opentelemetry-collector",
];

pub fn of_kube_system(meta: &Meta, place: &ObjectLocation) -> Option<Finding> {
    let remedy = format!("Set `{INJECT}: \"disabled\"` in `metadata.annotations`.");
    matches!(inject_of(meta), Some("enabled" | "ingress")).then(|| in_kube_system(place, &remedy))
}

pub fn in_kube_system(place: &ObjectLocation, remedy: &str) -> Finding {
    place.finding(
        CODE,
        Severity::Warn,
        "kube-system must not be meshed: Linkerd cannot start without the pods that run there",
        remedy,
    )
}

pub fn judge(subject: &WorkloadSubject, options: &Options) -> Option<Finding> {
    let workload = subject.workload;
    let has_its_image = workload
        .spec
        .containers
        .iter()
        .any(|container| MONITORING_IMAGES.contains(&image_name(&container.image)));
    let skipped = subject.ports(SKIP_OUTBOUND, &subject.config.skip_outbound);
    let (message, remedy) = match () {
        // Linkerd decides whether its own pods are meshed, including its Prometheus.
        _ if subject.is_linkerds_own() => return None,
        _ if options.keep_monitoring_out && (has_its_image || workload.namespace == "monitoring") => (
            "This monitoring workload is meshed, so it would fail together with the mesh that it monitors",
            subject.annotate(INJECT, "disabled"),
        ),
        _ if options.skip_outbound_443 && !skipped.has(443) => (
            "Its outbound port 443 goes through the proxy, but --mesh-policy requires that port to be \
             skipped",
            subject.annotate(SKIP_OUTBOUND, skipped.with([443])),
        ),
        _ => return None,
    };
    Some(workload.place.finding(CODE, Severity::Warn, message, remedy))
}
