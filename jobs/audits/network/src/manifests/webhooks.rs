//! Fail-closed webhooks that would block the pods which are needed to bring them back.

use k8s_openapi::api::admissionregistration::v1::{RuleWithOperations, ValidatingWebhook};
use keelwatch_results::{Finding, Severity};

use super::{
    objects::Objects,
    selector::{Answer, Labels},
};

const SYSTEM_NAMESPACE: &str = "kube-system";

pub fn check(objects: &Objects) -> Vec<Finding> {
    let remedy = "Exempt kube-system and the webhook's own namespace with a `namespaceSelector` on \
                  `kubernetes.io/metadata.name`, or set `failurePolicy: Ignore`.";
    let mut findings = Vec::new();
    for configuration in objects.webhooks.values() {
        for (severity, message) in configuration.spec.iter().flat_map(|hook| lockouts(hook, objects)) {
            findings.push(configuration.finding("network.webhook-lockout", severity, message, remedy));
        }
    }
    findings
}

fn lockouts(hook: &ValidatingWebhook, objects: &Objects) -> Vec<(Severity, String)> {
    if hook.failure_policy.as_deref() == Some("Ignore") || !hook.rules.iter().flatten().any(covers_new_pods) {
        return Vec::new();
    }
    let has_conditions = hook.match_conditions.as_ref().is_some_and(|conditions| !conditions.is_empty());
    let lockout = |namespace: &str, pods: Answer, place: String| {
        let in_namespace = objects.namespace_labels(namespace).match_opt_in(hook.namespace_selector.as_ref());
        let severity = in_namespace
            .min(pods)
            .min(if has_conditions { Answer::Maybe } else { Answer::Yes })
            .severity()?;
        let message = match severity {
            Severity::Fail => {
                format!("While the webhook {} is down, no pod can be created in {place}", hook.name)
            }
            _ => format!(
                "While the webhook {} is down, it may block new pods in {place}. That depends on labels or match \
                 conditions that keelwatch cannot judge from these files",
                hook.name
            ),
        };
        Some((severity, message))
    };
    let service = hook.client_config.service.as_ref();
    let own = service.and_then(|service| {
        let pods =
            own_pods(objects, &service.namespace, &service.name).match_opt_in(hook.object_selector.as_ref());
        lockout(
            &service.namespace,
            pods,
            format!("its own namespace, {}, so it cannot come back", service.namespace),
        )
    });
    let any_pod =
        Labels { are_complete: true, ..Labels::default() }.match_opt_in(hook.object_selector.as_ref());
    let system =
        lockout(SYSTEM_NAMESPACE, any_pod, format!("{SYSTEM_NAMESPACE}, where DNS and the CNI plugin run"));
    own.into_iter().chain(system).collect()
}

fn covers_new_pods(rule: &RuleWithOperations) -> bool {
    let has = |list: &Option<Vec<String>>, wanted: &[&str]| {
        list.iter().flatten().any(|given| given == "*" || wanted.contains(&given.as_str()))
    };
    has(&rule.operations, &["CREATE"])
        && has(&rule.api_groups, &[""])
        && has(&rule.resources, &["pods", "*/*"])
        && rule.scope.as_deref() != Some("Cluster")
}

/// Returns the labels of the pods behind the webhook's Service, as far as the manifests show them.
fn own_pods(objects: &Objects, namespace: &str, service: &str) -> Labels {
    let selector =
        objects.services.get(&(namespace.to_owned(), service.to_owned())).cloned().unwrap_or_default();
    let behind_it = objects.workloads_in(namespace).find(|workload| {
        !selector.is_empty()
            && selector.iter().all(|(key, value)| workload.spec.pod_labels.get(key) == Some(value))
    });
    behind_it.map_or(Labels { known: selector, are_complete: false }, |workload| workload.labels())
}
