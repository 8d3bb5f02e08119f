//! What a per-node pod is doing, and why it does not run.

use std::{collections::HashMap, net::IpAddr};

use k8s_openapi::api::core::v1::{Affinity, ContainerStateTerminated, ContainerStatus};
use keelwatch_results::text::printable;
use serde::{Deserialize, de::IgnoredAny};

pub struct NodePod {
    pub name: String,
    pub uid: String,
    pub labels: HashMap<String, String>,
    /// The node that it runs on, or is meant to.
    pub node: Option<String>,
    pub is_deleted: bool,
    pub exit_code: Option<i32>,
    pub state: PodState,
    /// Its addresses while its container runs, even if that has been restarted. Otherwise it is empty.
    pub running_at: Vec<IpAddr>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum PodState {
    Running {
        pod: String,
        addresses: Vec<IpAddr>,
    },
    /// The pod may still start.
    Waiting(String),
    /// It will not start, or it has ended.
    Over(String),
    /// Admission does not allow such a pod.
    Refused(String),
}

#[derive(Deserialize)]
pub(crate) struct SlimPod {
    metadata: SlimMeta,
    #[serde(default)]
    spec: SlimSpec,
    #[serde(default)]
    status: k8s_openapi::api::core::v1::PodStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SlimMeta {
    name: String,
    #[serde(default)]
    uid: String,
    #[serde(default)]
    labels: HashMap<String, String>,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SlimSpec {
    node_name: Option<String>,
    affinity: Option<Affinity>,
}

impl From<SlimPod> for NodePod {
    fn from(mut pod: SlimPod) -> Self {
        Self {
            name: pod.name().to_owned(),
            uid: pod.metadata.uid.clone(),
            labels: std::mem::take(&mut pod.metadata.labels),
            node: pod.node(),
            is_deleted: pod.is_deleted(),
            exit_code: pod.exit_code(),
            running_at: pod.running_at(),
            state: state_of(pod),
        }
    }
}

impl SlimPod {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn is_deleted(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Also returns `None` for a program that could not be started. The pod's state describes that case
    /// better.
    pub fn exit_code(&self) -> Option<i32> {
        let ended = first_end(self.status.container_statuses.as_ref()?.first()?)?;
        (ended.reason.as_deref() != Some("StartError")).then_some(ended.exit_code)
    }

    fn running_at(&self) -> Vec<IpAddr> {
        let container = self.status.container_statuses.iter().flatten().next();
        let is_running = container.and_then(|it| it.state.as_ref()).is_some_and(|it| it.running.is_some());
        let addresses = self.status.pod_ips.iter().flatten().filter_map(|ip| ip.ip.parse().ok());
        addresses.filter(|_| is_running && !self.is_deleted()).collect()
    }

    /// Until a pod is scheduled, only its affinity names its node.
    fn node(&self) -> Option<String> {
        let wanted = || {
            let affinity = self.spec.affinity.as_ref()?.node_affinity.as_ref()?;
            let required = affinity.required_during_scheduling_ignored_during_execution.as_ref()?;
            let field = required.node_selector_terms.first()?.match_fields.as_ref()?.first()?;
            field.values.as_ref()?.first().cloned()
        };
        self.spec.node_name.clone().or_else(wanted)
    }
}

/// A DaemonSet restarts its containers, but a per-node pod is of no use after its first run.
fn first_end(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    [&container.last_state, &container.state]
        .into_iter()
        .find_map(|state| state.as_ref()?.terminated.as_ref())
}

pub(crate) fn state_of(SlimPod { metadata, spec, status }: SlimPod) -> PodState {
    let explained = |reason: Option<String>, message: Option<String>| {
        one_line(&Vec::from_iter(reason.into_iter().chain(message)).join(": "))
    };
    let container = status.container_statuses.into_iter().flatten().next().unwrap_or_default();
    let ended = first_end(&container).cloned();
    let container = container.state.unwrap_or_default();
    let unscheduled =
        status.conditions.into_iter().flatten().find(|c| c.type_ == "PodScheduled" && c.status == "False");
    let addresses: Vec<IpAddr> =
        status.pod_ips.into_iter().flatten().filter_map(|ip| ip.ip.parse().ok()).collect();
    if metadata.deletion_timestamp.is_some() {
        PodState::Over("its pod was deleted".to_owned())
    } else if let Some(ended) = ended {
        PodState::Over(format!(
            "its pod ended with {}",
            explained(Some(format!("code {}", ended.exit_code)), ended.message.or(ended.reason))
        ))
    } else if status.phase.as_deref() == Some("Failed") {
        PodState::Over(format!("its pod failed: {}", explained(status.reason, status.message)))
    } else if let Some(waiting) = container.waiting {
        let is_permanent =
            matches!(waiting.reason.as_deref(), Some("ErrImageNeverPull" | "InvalidImageName"));
        let reason = format!("its pod did not start: {}", explained(waiting.reason, waiting.message));
        if is_permanent { PodState::Over(reason) } else { PodState::Waiting(reason) }
    } else if container.running.is_some() && !addresses.is_empty() {
        PodState::Running { pod: metadata.name, addresses }
    } else if container.running.is_some() {
        PodState::Waiting("its pod has no address".to_owned())
    } else if let Some(unscheduled) = unscheduled {
        PodState::Waiting(format!(
            "its pod stayed Pending: {}",
            explained(unscheduled.reason, unscheduled.message)
        ))
    } else if spec.node_name.is_none() {
        PodState::Waiting("the scheduler did not place its pod".to_owned())
    } else {
        PodState::Waiting("its kubelet did not start the pod".to_owned())
    }
}

/// How a ResourceQuota or a LimitRange refuses a pod's requests and limits, however long it waits.
const RESOURCE_REFUSALS: [&str; 4] =
    ["must specify", "usage per Container is", "usage per Pod is", "limit to request ratio"];

/// Interprets the message of a `FailedCreate` Event.
pub(crate) fn refusal(message: &str) -> PodState {
    // The start of the message names the pod, which would make the reason different for every node.
    let cause = one_line(message.split_once("is forbidden: ").map_or(message, |(_, cause)| cause));
    if RESOURCE_REFUSALS.iter().any(|words| cause.contains(words)) {
        PodState::Over(format!(
            "its pod could not be created: {cause}. Set --agent-requests and --agent-limits, or agents.resources \
             in the chart"
        ))
    } else if cause.contains("violates PodSecurity")
        || cause.contains("denied")
        || cause.contains("security context constraint")
    {
        PodState::Refused(cause)
    } else {
        PodState::Waiting(format!("its pod could not be created: {cause}"))
    }
}

pub(crate) fn one_line(text: &str) -> String {
    printable(text.trim()).chars().take(600).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn state(status: Value) -> PodState {
        state_of(serde_json::from_value(json!({"metadata": {"name": "p"}, "status": status})).unwrap())
    }

    fn container(state: Value) -> Value {
        json!([{"name": "c", "image": "", "imageID": "", "ready": false, "restartCount": 0, "state": state}])
    }

    #[test]
    fn a_pod_with_no_address_is_not_a_target() {
        let running = container(json!({"running": {}}));
        assert_eq!(
            state(json!({"containerStatuses": running})),
            PodState::Waiting("its pod has no address".to_owned())
        );
        let addresses = vec!["10.0.0.1".parse().unwrap(), "fd00::1".parse().unwrap()];
        let status = json!({"containerStatuses": running, "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}]});
        assert_eq!(state(status), PodState::Running { pod: "p".to_owned(), addresses });
    }

    #[test]
    fn a_pod_that_does_not_start_says_why_and_whether_to_wait() {
        let pending = json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Too many pods"}]});
        assert_eq!(
            state(pending),
            PodState::Waiting("its pod stayed Pending: Unschedulable: Too many pods".to_owned())
        );
        let ended = container(json!({"terminated": {"exitCode": 2, "message": "port in use\n"}}));
        assert_eq!(
            state(json!({"containerStatuses": ended})),
            PodState::Over("its pod ended with code 2: port in use".to_owned())
        );
    }

    #[test]
    fn a_container_that_was_restarted_has_ended() {
        let mut restarted = container(json!({"running": {}}));
        restarted[0]["lastState"] = json!({"terminated": {"exitCode": 137, "reason": "OOMKilled"}});
        assert_eq!(
            state(json!({"containerStatuses": restarted, "podIPs": [{"ip": "10.0.0.1"}]})),
            PodState::Over("its pod ended with code 137: OOMKilled".to_owned())
        );
    }

    #[test]
    fn a_full_quota_may_pass_and_pod_security_will_not() {
        assert!(matches!(refusal("pods \"x\" is forbidden: exceeded quota: q"), PodState::Waiting(_)));
        assert!(matches!(
            refusal("pods \"x\" is forbidden: violates PodSecurity \"baseline\""),
            PodState::Refused(_)
        ));
    }
}
