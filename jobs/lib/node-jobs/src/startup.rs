//! Follows one agent's pod until it runs, or until there is no point in waiting. It does no I/O.

use std::{collections::HashMap, time::Duration};

use keelwatch_kube::{Error as ApiError, NodePod, PodState};

/// How IPAM plugins with a fixed range say that it is used up. AWS's plugin is not among them, because it is often
/// only waiting for more addresses.
const RANGE_IS_FULL: [&str; 4] = [
    "no IP addresses available",
    "range is full",
    "Could not allocate IP in range",
    "No IPs available in pools",
];
/// How containerd and CRI-O say that the CNI plugin failed.
const CNI_FAILED: [&str; 3] =
    ["failed to setup network", "failed to create pod network sandbox", "NetworkNotReady"];
/// A pod that is terminating frees its address within this time.
const FULL_RANGE_WAIT: Duration = Duration::from_secs(8);

#[derive(Clone)]
pub struct Startup {
    /// The name of its DaemonSet or Job.
    controller: String,
    pub state: PodState,
    /// When its node was first seen to have no free address, counted from the start of the wait.
    range_full_at: Option<Duration>,
}

impl Startup {
    pub fn of(controller: String) -> Self {
        Self {
            controller,
            state: PodState::Waiting("its pod was not created".to_owned()),
            range_full_at: None,
        }
    }

    pub fn refused(cause: &ApiError) -> Self {
        Self { state: PodState::Refused(cause.to_string()), ..Self::of(String::new()) }
    }

    /// `refusals` are keyed by controller, and `warnings` by the pod's UID.
    pub fn update(
        &mut self,
        pod: Option<NodePod>,
        refusals: &HashMap<String, PodState>,
        warnings: &HashMap<String, String>,
        now: Duration,
    ) {
        self.state = match pod {
            None => refusals.get(&self.controller).unwrap_or(&self.state).clone(),
            // The status of a pod without a sandbox or a volume says no more than this.
            Some(NodePod { state: PodState::Waiting(reason), uid, name, .. })
                if reason.ends_with("ContainerCreating") =>
            {
                PodState::Waiting(warnings.get(&uid).map_or(reason, |event| quote(event, &name)))
            }
            Some(pod) => pod.state,
        };
        self.range_full_at = self.waits_with(&RANGE_IS_FULL).then(|| self.range_full_at.unwrap_or(now));
    }

    pub fn may_start(&self, now: Duration) -> bool {
        matches!(self.state, PodState::Waiting(_))
            && self.range_full_at.is_none_or(|at| now < at + FULL_RANGE_WAIT)
    }

    pub fn has_no_network(&self) -> bool {
        self.waits_with(&RANGE_IS_FULL) || self.waits_with(&CNI_FAILED)
    }

    fn waits_with(&self, phrases: &[&str]) -> bool {
        matches!(&self.state, PodState::Waiting(reason) if phrases.iter().any(|phrase| reason.contains(phrase)))
    }
}

/// Leaves out the names of the pod and its sandbox, so that nodes with the same problem have the same reason.
fn quote(event: &str, pod: &str) -> String {
    let is_sandbox_id = |word: &str| word.chars().filter(char::is_ascii_hexdigit).count() >= 64;
    let words =
        event.split(' ').map(|word| if is_sandbox_id(word) || word.contains(pod) { "…" } else { word });
    format!("its pod did not start, with the Event {}", Vec::from_iter(words).join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_event(message: &str) -> Startup {
        let pod = NodePod {
            running_at: Vec::new(),
            name: "agent-x".to_owned(),
            uid: "uid".to_owned(),
            labels: HashMap::new(),
            node: None,
            is_deleted: false,
            exit_code: None,
            state: PodState::Waiting("its pod did not start: ContainerCreating".to_owned()),
        };
        let mut startup = Startup::of(String::new());
        startup.update(
            Some(pod),
            &HashMap::new(),
            &[("uid".to_owned(), message.to_owned())].into(),
            Duration::ZERO,
        );
        startup
    }

    #[test]
    fn a_full_range_ends_the_wait_and_other_events_only_explain_it() {
        let sandbox =
            format!("FailedCreatePodSandBox: failed to setup network for sandbox \"{}\":", "a".repeat(64));
        for (event, may_start, has_no_network) in [
            (format!("{sandbox} no IP addresses available in range set"), false, true),
            (format!("{sandbox} failed to assign an IP address to container"), true, true),
            ("FailedCreatePodSandBox: failed to pull image \"pause\"".to_owned(), true, false),
        ] {
            let startup = after_event(&event);
            assert_eq!(
                (startup.may_start(FULL_RANGE_WAIT), startup.has_no_network()),
                (may_start, has_no_network)
            );
            let PodState::Waiting(reason) = startup.state else { panic!("{event}") };
            assert!(reason.contains("FailedCreatePodSandBox") && !reason.contains("aaaa"), "{reason}");
        }
    }
}
