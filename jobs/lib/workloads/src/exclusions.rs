//! What the user has taken responsibility for.

use wildmatch::WildMatch;

use crate::{Labels, Pod, workload::Workload};

#[derive(Debug, Clone, Default)]
pub struct Exclusions {
    pub namespaces: Vec<String>,
    /// `KEY` or `KEY=VALUE`, on an object or on a pod's workload.
    pub labels: Vec<String>,
    /// Such as `secret/argocd/*`.
    pub subjects: Vec<String>,
    /// Workloads that may be restarted although that ships a change which is being held back.
    pub allowed_held_back: Vec<String>,
    /// The namespace and name of the pod that this process runs in.
    pub own_pod: Option<(String, String)>,
}

impl Exclusions {
    pub fn has_subject(&self, subject: &str) -> bool {
        matches_any(&self.subjects, subject)
    }

    pub fn has_object(&self, subject: &str, namespace: &str, labels: &Labels) -> bool {
        let is_on_it = |label: &String| match label.split_once('=') {
            Some((key, value)) => labels.get(key).is_some_and(|own| own == value),
            None => labels.contains_key(label),
        };
        self.has_subject(subject)
            || self.namespaces.iter().any(|excluded| excluded == namespace)
            || self.labels.iter().any(is_on_it)
    }

    pub fn has(&self, pod: &Pod, workload: Option<&Workload>) -> bool {
        self.was_asked_for(pod, workload) || pod.is_keelwatchs() || self.is_own_pod(pod)
    }

    pub fn is_own_pod(&self, pod: &Pod) -> bool {
        self.own_pod
            .as_ref()
            .is_some_and(|(namespace, name)| (namespace, name) == (&pod.namespace, &pod.name))
    }

    /// Whether the user's flags exclude the pod.
    pub fn was_asked_for(&self, pod: &Pod, workload: Option<&Workload>) -> bool {
        self.has_object(&pod.subject(), &pod.namespace, &pod.labels)
            || pod.owner_subject().is_some_and(|owner| self.has_subject(&owner))
            || workload.is_some_and(|own| self.has_object(&own.subject(), &own.namespace, &own.labels))
    }

    pub(crate) fn allows_held_back(&self, workload: &Workload) -> bool {
        matches_any(&self.allowed_held_back, &workload.subject())
    }
}

fn matches_any(patterns: &[String], subject: &str) -> bool {
    patterns.iter().any(|pattern| WildMatch::new(pattern).matches(subject))
}
