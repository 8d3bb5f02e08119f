//! The facts about a Deployment, DaemonSet or StatefulSet that decide how it can be restarted.

use jiff::Timestamp;
use k8s_openapi::{
    api::{
        apps::v1::{DaemonSet, Deployment, StatefulSet},
        core::v1::{PodSpec, PodTemplateSpec},
    },
    apimachinery::pkg::{apis::meta::v1::ObjectMeta, util::intstr::IntOrString},
};
use keelwatch_kube::ObjectRef;
use kube::core::{Selector, SelectorExt};

use crate::{Labels, Pod, Proxy};

pub const RESTARTED_AT: &str = "kubectl.kubernetes.io/restartedAt";

#[derive(Debug, Clone, Default)]
pub struct Workload {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub labels: Labels,
    pub replicas: usize,
    /// How many pods its own rollout may take down at once.
    pub takes_down: usize,
    pub is_paused: bool,
    /// It is set if a change to the template would not replace every pod, as with OnDelete or a partition.
    pub(crate) by_hand: Option<ManualRollout>,
    /// A new pod may be unable to start while an old one runs: they share a host port or a volume, or repel each other.
    pub(crate) cannot_surge: bool,
    pub(crate) claims: Vec<String>,
    pub restarted_at: Option<Timestamp>,
    /// The SHA-256 of each trust anchor that is written into its template, as by `linkerd inject --manual`.
    pub written_anchors: Option<Vec<String>>,
}

/// What shows whether a pod would come back as it is now.
#[derive(Debug, Clone)]
pub(crate) enum ManualRollout {
    /// Its controller has not yet reported on the latest template.
    Unknown,
    DaemonSet {
        is_up_to_date: bool,
    },
    /// Pods below the partition are recreated from the `current` revision, and the others from `update`.
    StatefulSet {
        partition: i32,
        current: String,
        update: String,
    },
}

impl Workload {
    pub fn subject(&self) -> String {
        format!("{}/{}/{}", self.kind, self.namespace, self.name)
    }

    pub(crate) fn owns(&self, pod: &Pod) -> bool {
        pod.namespace == self.namespace
            && pod.owner.as_ref().is_some_and(|(kind, name)| kind == self.kind && *name == self.name)
    }

    /// Whether the pod's replacement could differ from it.
    pub(crate) fn holds_back_a_change_to(&self, pod: &Pod) -> bool {
        match &self.by_hand {
            None => false,
            Some(ManualRollout::Unknown) => true,
            Some(ManualRollout::DaemonSet { is_up_to_date }) => !is_up_to_date,
            Some(ManualRollout::StatefulSet { partition, current, update }) => {
                let ordinal = pod.name.rsplit('-').next().and_then(|number| number.parse::<i32>().ok());
                let next = if ordinal.is_some_and(|ordinal| ordinal < *partition) { current } else { update };
                pod.labels.get("controller-revision-hash") != Some(next)
            }
        }
    }

    pub(crate) fn object(&self) -> ObjectRef {
        match self.kind {
            "daemonset" => ObjectRef::namespaced::<DaemonSet>(&self.namespace, &self.name),
            "statefulset" => ObjectRef::namespaced::<StatefulSet>(&self.namespace, &self.name),
            _ => ObjectRef::namespaced::<Deployment>(&self.namespace, &self.name),
        }
    }

    pub(crate) fn of_deployment(Deployment { metadata, spec, .. }: Deployment) -> Self {
        let spec = spec.unwrap_or_default();
        let replicas = spec.replicas.unwrap_or(1);
        let rolling = spec.strategy.unwrap_or_default().rolling_update.map(|rolling| {
            let [unavailable, surge] =
                [rolling.max_unavailable, rolling.max_surge].map(|number| share(number, replicas));
            // Kubernetes rounds the first down and the second up, and never lets both be zero.
            (unavailable as usize).max(usize::from(surge == 0.0))
        });
        Self {
            takes_down: rolling.unwrap_or(replicas.max(0) as usize),
            is_paused: spec.paused == Some(true),
            ..Self::of("deployment", metadata, spec.template, replicas)
        }
    }

    pub(crate) fn of_daemon_set(DaemonSet { metadata, spec, status }: DaemonSet) -> Self {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let is_on_delete =
            spec.update_strategy.is_some_and(|strategy| strategy.type_.as_deref() == Some("OnDelete"));
        let by_hand = match status.observed_generation < metadata.generation {
            true => ManualRollout::Unknown,
            false => ManualRollout::DaemonSet {
                is_up_to_date: status.updated_number_scheduled.unwrap_or(0)
                    >= status.current_number_scheduled,
            },
        };
        Self {
            by_hand: is_on_delete.then_some(by_hand),
            ..Self::of("daemonset", metadata, spec.template, status.desired_number_scheduled)
        }
    }

    pub(crate) fn of_stateful_set(StatefulSet { metadata, spec, status }: StatefulSet) -> Self {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let strategy = spec.update_strategy.unwrap_or_default();
        let is_on_delete = strategy.type_.as_deref() == Some("OnDelete");
        let partition =
            strategy.rolling_update.and_then(|rolling| rolling.partition).filter(|_| !is_on_delete);
        let by_hand = match (status.current_revision, status.update_revision) {
            (Some(current), Some(update)) if status.observed_generation >= metadata.generation => {
                ManualRollout::StatefulSet { partition: partition.unwrap_or(0), current, update }
            }
            _ => ManualRollout::Unknown,
        };
        Self {
            by_hand: (is_on_delete || partition > Some(0)).then_some(by_hand),
            ..Self::of("statefulset", metadata, spec.template, spec.replicas.unwrap_or(1))
        }
    }

    fn of(kind: &'static str, metadata: ObjectMeta, template: PodTemplateSpec, replicas: i32) -> Self {
        let ObjectMeta { annotations, labels, .. } = template.metadata.unwrap_or_default();
        let pod = template.spec.unwrap_or_default();
        let claims =
            pod.volumes.iter().flatten().filter_map(|volume| volume.persistent_volume_claim.as_ref());
        Self {
            kind,
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            labels: metadata.labels.unwrap_or_default(),
            replicas: replicas.max(0) as usize,
            takes_down: 1,
            written_anchors: Proxy::of(&pod, "").and_then(|proxy| proxy.anchors),
            cannot_surge: uses_a_host_port(&pod) || repels_itself(&pod, &labels.unwrap_or_default()),
            claims: claims.map(|claim| claim.claim_name.clone()).collect(),
            restarted_at: annotations.and_then(|all| all.get(RESTARTED_AT)?.parse().ok()),
            ..Self::default()
        }
    }
}

fn uses_a_host_port(pod: &PodSpec) -> bool {
    let mut ports = pod.containers.iter().flat_map(|container| container.ports.iter().flatten());
    ports.any(|port| port.host_port > Some(0) || pod.host_network == Some(true))
}

fn repels_itself(pod: &PodSpec, labels: &Labels) -> bool {
    let anti_affinity = pod.affinity.as_ref().and_then(|affinity| affinity.pod_anti_affinity.as_ref());
    let required =
        anti_affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
    let mut selectors = required.into_iter().flatten().filter_map(|term| term.label_selector.clone());
    selectors
        .any(|selector| Selector::try_from(selector).ok().is_none_or(|selector| selector.matches(labels)))
}

fn share(number: Option<IntOrString>, of: i32) -> f64 {
    match number {
        Some(IntOrString::Int(number)) => number.into(),
        Some(IntOrString::String(percent)) => {
            percent.trim_end_matches('%').parse().unwrap_or(25.0) * f64::from(of) / 100.0
        }
        None => f64::from(of) / 4.0,
    }
}
