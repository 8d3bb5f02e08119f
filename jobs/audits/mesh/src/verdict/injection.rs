//! Whether Linkerd's webhook gives a new pod a proxy.

use keelwatch_results::{Finding, Severity};

use super::{
    keys::{INJECT, VALUES, WEBHOOKS},
    subject::WorkloadSubject,
};
use crate::objects::{Container, Meta, PROXY};

pub struct Injection {
    pub decision: InjectionDecision,
    pub reason: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InjectionDecision {
    Injected,
    /// The template already has the proxy, so the webhook adds none.
    HasOwnProxy,
    /// Injection is enabled, but something prevents it.
    Blocked,
    NotAsked,
}

/// Empty is the same as unset.
pub fn inject_of(meta: &Meta) -> Option<&str> {
    meta.annotations.get(INJECT).map(String::as_str).filter(|value| !value.is_empty())
}

impl Injection {
    pub fn of(subject: &WorkloadSubject) -> Self {
        let own = inject_of(&subject.workload.pod);
        let inherited = subject.namespace.and_then(inject_of);
        let invalid = [("namespace", inherited), ("pod", own)]
            .into_iter()
            .find(|(_, value)| value.is_some_and(|value| !VALUES.contains(&value)));
        let asked = match (own, inherited) {
            (Some(value), _) => Ok((value, "pod")),
            (None, Some(value)) => Ok((value, "namespace")),
            (None, None) if subject.namespace.is_some() => {
                Err(format!("neither the pod nor its namespace has {INJECT}"))
            }
            (None, None) => Err(format!(
                "the pod has no {INJECT}, and its namespace, which is not in the input, is assumed to have none"
            )),
        };
        let (decision, reason) = match (asked, invalid, obstacle(subject)) {
            _ if subject.workload.spec.containers.iter().any(is_linkerds_proxy) => (
                InjectionDecision::HasOwnProxy,
                "its template already has the proxy, so the webhook adds none".to_owned(),
            ),
            (_, Some((place, _)), _) => {
                (InjectionDecision::NotAsked, format!("the {place} has an invalid value for {INJECT}"))
            }
            (Err(reason), ..) => (InjectionDecision::NotAsked, reason),
            (Ok(("disabled", place)), ..) => {
                (InjectionDecision::NotAsked, format!("the {place} has {INJECT}: disabled"))
            }
            (Ok((value, place)), _, Some(obstacle)) => {
                (InjectionDecision::Blocked, format!("the {place} has {INJECT}: {value}, but {obstacle}"))
            }
            (Ok((value, place)), ..) => {
                (InjectionDecision::Injected, format!("the {place} has {INJECT}: {value}"))
            }
        };
        Self { decision, reason }
    }

    pub fn is_meshed(&self) -> bool {
        matches!(self.decision, InjectionDecision::Injected | InjectionDecision::HasOwnProxy)
    }

    pub fn finding(&self, subject: &WorkloadSubject) -> Option<Finding> {
        let workload = subject.workload;
        let opt_out = subject.annotate(INJECT, "disabled");
        let is_set_on_pod = inject_of(&workload.pod).is_some();
        match (self.decision, workload.namespace == "kube-system") {
            (InjectionDecision::HasOwnProxy, true) => Some(super::policy::in_kube_system(
                &workload.place,
                "Remove the proxy with `linkerd uninject`.",
            )),
            // If the annotation is on the namespace, the namespace gets the only finding.
            (InjectionDecision::Blocked, true) => {
                is_set_on_pod.then(|| super::policy::in_kube_system(&workload.place, &opt_out))
            }
            (InjectionDecision::Blocked, false) => {
                let message = format!("It gets no proxy: {}", self.reason);
                let remedy =
                    format!("To mesh this workload, fix that cause. Otherwise, opt it out. {opt_out}");
                Some(workload.place.finding("mesh.not-injected", Severity::Warn, message, remedy))
            }
            _ => None,
        }
    }
}

fn obstacle(WorkloadSubject { workload, namespace, config }: &WorkloadSubject) -> Option<String> {
    let is_linkerds = ["linkerd.io/control-plane-component", "linkerd.io/cni-resource"]
        .iter()
        .find(|label| workload.pod.labels.contains_key(**label));
    let sidecar = workload.spec.containers.iter().find(|container| is_a_sidecar(container));
    if ["kube-system", "cert-manager"].contains(&workload.namespace.as_str()) {
        Some(format!("the webhook skips the namespace {}", workload.namespace))
    } else if namespace
        .is_some_and(|namespace| namespace.labels.get(WEBHOOKS).is_some_and(|value| value == "disabled"))
    {
        Some(format!("the namespace has the label {WEBHOOKS}=disabled"))
    } else if let Some(label) = is_linkerds {
        Some(format!("the webhook skips pods with the label {label}"))
    } else if workload.spec.host_network {
        Some("it uses the host network".to_owned())
    } else if let Some(sidecar) = sidecar {
        Some(format!("it already has the sidecar {}", sidecar.name))
    } else {
        (workload.spec.mounts_no_token && !config.projects_tokens).then(|| {
            "it mounts no ServiceAccount token, and Linkerd's serviceAccountTokenProjection is off".to_owned()
        })
    }
}

fn is_linkerds_proxy(container: &Container) -> bool {
    container.name == PROXY || container.image.starts_with("cr.l5d.io/linkerd/proxy:")
}

fn is_a_sidecar(container: &Container) -> bool {
    let (names, images): (&[&str], &[&str]) = match container.is_init {
        true => (
            &["linkerd-init", "istio-init", "istio-proxy"],
            &["cr.l5d.io/linkerd/proxy-init:", "gcr.io/istio-release/proxy_init:"],
        ),
        false => (&["istio-proxy"], &["gcr.io/istio-release/proxyv2:"]),
    };
    names.contains(&container.name.as_str())
        || images.iter().any(|prefix| container.image.starts_with(prefix))
}
