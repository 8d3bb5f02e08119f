//! What follows from how traffic is sent to the proxy: by the init container `linkerd-init`, or by the CNI plugin.

use keelwatch_results::{Finding, Severity, text::some_of};

use super::{
    injection::{Injection, InjectionDecision},
    keys::SKIP_OUTBOUND,
    subject::WorkloadSubject,
};
use crate::{
    config::Config,
    objects::{Container, Meta, ObjectLocation, PROXY},
};

pub const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
const PROXY_UID: i64 = 2102;
/// A command that has one of these, and none of the next, only prepares files or the kernel.
const LOCAL_PROGRAMS: [&str; 10] =
    ["chown", "chmod", "cp", "mkdir", "ln", "mv", "sysctl", "sed", "envsubst", "touch"];
const NETWORK_WORDS: [&str; 16] = [
    "curl", "wget", "nc", "http", "https", "git", "aws", "gsutil", "kubectl", "psql", "mysql", "pip", "npm",
    "apk", "apt", "until",
];

/// Whether the workload's pods get `linkerd-init`, or might, if the mode is not known.
pub fn may_get_linkerd_init(subject: &WorkloadSubject, injection: &Injection) -> bool {
    match injection.decision {
        InjectionDecision::Injected => subject.config.uses_cni != Some(true),
        _ => subject.workload.spec.containers.iter().any(|container| container.name == "linkerd-init"),
    }
}

/// `linkerd-init` adds NET_ADMIN and NET_RAW, which only the level `privileged` allows.
pub fn refused_by_pod_security(
    (meta, place): &(Meta, ObjectLocation),
    workloads: &[&str],
    config: &Config,
) -> Option<Finding> {
    let level =
        meta.labels.get(ENFORCE).filter(|level| ["baseline", "restricted"].contains(&level.as_str()))?;
    let (severity, condition) = match config.uses_cni {
        None => (
            Severity::Unknown,
            "Unless Linkerd's CNI plugin is used, which --linkerd-cni or linkerd-config would say, ",
        ),
        Some(_) => (Severity::Fail, "Without Linkerd's CNI plugin, "),
    };
    let message = format!(
        "{condition}Pod Security at the level {level} admits no meshed pod, because linkerd-init needs NET_ADMIN and \
         NET_RAW: {}",
        some_of(workloads)
    );
    let remedy = format!(
        "Install Linkerd's CNI plugin, with `cniEnabled: true`. Or set `{ENFORCE}: \"privileged\"` in `metadata.labels`."
    );
    let refused = workloads.iter().map(|workload| (*workload).to_owned());
    Some(place.finding("mesh.pod-security", severity, message, remedy).standing_for(refused))
}

/// The plugin redirects traffic before any container starts, and an ordinary sidecar starts after the init containers.
pub fn init_containers_without_network(subject: &WorkloadSubject) -> Option<Finding> {
    if subject.config.uses_cni != Some(true) || subject.has_native_sidecar() != Some(false) {
        return None;
    }
    let skipped = subject.ports(SKIP_OUTBOUND, &subject.config.skip_outbound);
    let is_cut_off = |container: &&Container| {
        let words = || container.command.split(|c: char| !c.is_ascii_alphanumeric());
        let is_local = words().any(|word| LOCAL_PROGRAMS.contains(&word))
            && !words().any(|word| NETWORK_WORDS.contains(&word));
        let uses_a_skipped_port = words().flat_map(str::parse).any(|port| skipped.has(port));
        let is_linkerds = container.name == PROXY || container.name.starts_with("linkerd-");
        container.is_init
            && !is_linkerds
            && !is_local
            && !uses_a_skipped_port
            && container.user != Some(PROXY_UID)
    };
    let containers = subject.workload.spec.containers.iter();
    let names = Vec::from_iter(containers.filter(is_cut_off).map(|container| container.name.as_str()));
    let message = format!(
        "With Linkerd's CNI plugin, these init containers have no network, because they run before the proxy: {}",
        some_of(&names)
    );
    let remedy = format!("{} Or run them as the proxy's user, {PROXY_UID}.", subject.use_native_sidecar());
    (!names.is_empty())
        .then(|| subject.workload.place.finding("mesh.init-container", Severity::Warn, message, remedy))
}
