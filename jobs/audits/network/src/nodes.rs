//! Judges nodes by what the API shows: which are down, and which were. It does no I/O.

use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::Node;
use keelwatch_results::{Finding, Severity, network::NODE_DOWN, text};

/// How long a new node may take to become Ready.
const JOIN_TIME: SignedDuration = SignedDuration::from_mins(15);
/// Changes this close together belong to one report of the kubelet, allowing for its clock.
const SAME_MOMENT: SignedDuration = SignedDuration::from_secs(30);
/// A kubelet that restarts can report NotReady for one or two of its 10 s cycles.
const KUBELET_RESTART: SignedDuration = SignedDuration::from_secs(30);
/// This covers a weekly schedule. The caller drops what the last stored run has already reported.
const LOOK_BACK: SignedDuration = SignedDuration::from_hours(8 * 24);
/// A new node has one of these until its cloud controller, autoscaler or CNI plugin has set it up.
const STARTUP_TAINTS: [&str; 5] = [
    "node.cloudprovider.kubernetes.io/uninitialized",
    "node.kubernetes.io/network-unavailable",
    "node.cilium.io/agent-not-ready",
    "karpenter.sh/unregistered",
    "node.cluster.x-k8s.io/uninitialized",
];
/// An administrator sets this on a node that is known to be off.
const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Availability {
    Up,
    /// It should be up, and is not Ready.
    Down,
    Joining,
    /// It is not Ready, and someone has cordoned it.
    InMaintenance,
    Leaving,
}

pub struct NodeEvent {
    pub node: String,
    pub reason: String,
    pub at: Timestamp,
}

/// A time when a node that is Ready again was not.
struct Outage {
    since: Option<Timestamp>,
    until: Timestamp,
    /// It is explained by a restart of the kubelet, or by maintenance.
    is_expected: bool,
}

impl Availability {
    pub fn of(node: &Node, now: Timestamp) -> Self {
        let is_new = node.created().is_some_and(|created| now.duration_since(created) < JOIN_TIME);
        let is_starting =
            has_never_been_ready(node) || STARTUP_TAINTS.iter().any(|taint| node.has_taint(taint));
        match node.is_ready() {
            _ if node.is_being_removed() => Self::Leaving,
            _ if is_new && is_starting => Self::Joining,
            true => Self::Up,
            false if node.is_cordoned() || node.has_taint(OUT_OF_SERVICE_TAINT) => Self::InMaintenance,
            false => Self::Down,
        }
    }
}

/// Returns the findings, and the notes.
pub fn judge(nodes: &[Node], events: &[NodeEvent], now: Timestamp) -> (Vec<Finding>, Vec<String>) {
    let mut findings = Vec::new();
    let mut expected = Vec::new();
    for node in nodes.iter().filter(|node| !node.is_virtual()) {
        match Availability::of(node, now) {
            Availability::Down => findings.push(is_down(node, now)),
            Availability::Up => match last_outage(node, events, now) {
                Some(outage) if outage.is_expected => expected.push(node.name()),
                outage => findings.extend(outage.map(|outage| was_down(node, &outage))),
            },
            Availability::Joining | Availability::InMaintenance | Availability::Leaving => {}
        }
    }
    let note =
        format!("Recently not Ready for a kubelet restart or for maintenance: {}.", text::some_of(&expected));
    (findings, Vec::from_iter((!expected.is_empty()).then_some(note)))
}

fn has_never_been_ready(node: &Node) -> bool {
    let Some(ready) = node.condition("Ready") else { return true };
    let is_as_registered = ready
        .last_transition_time
        .zip(node.created())
        .is_some_and(|(at, created)| at.duration_since(created) < SAME_MOMENT);
    ready.status == "False" && is_as_registered || ready.reason.as_deref() == Some("NodeStatusNeverUpdated")
}

fn last_outage(node: &Node, events: &[NodeEvent], now: Timestamp) -> Option<Outage> {
    let created = node.created()?;
    let until =
        node.condition("Ready")?.last_transition_time.filter(|at| now.duration_since(*at) < LOOK_BACK)?;
    let last_event = |reason: &str| {
        let own = events.iter().filter(|event| event.node == node.name() && event.reason == reason);
        own.map(|event| event.at).filter(|at| *at > created).max()
    };
    let since = last_event("NodeNotReady").filter(|at| *at < until + SAME_MOMENT).map(|at| at.min(until));
    // The node controller sets every condition of a silent node to Unknown, so they all change when it returns.
    let pressure_changed =
        node.condition("MemoryPressure").and_then(|condition| condition.last_transition_time);
    let was_silent = pressure_changed.is_some_and(|at| {
        at.duration_since(created) > SAME_MOMENT && until.duration_since(at).abs() < SAME_MOMENT
    });
    let is_first_readiness = since.is_none() && !was_silent && until.duration_since(created) < JOIN_TIME;
    let is_brief = !was_silent && since.is_some_and(|since| until.duration_since(since) <= KUBELET_RESTART);
    let was_cordoned = node.is_cordoned() || last_event("NodeSchedulable").is_some_and(|at| at >= until);
    (!is_first_readiness).then_some(Outage { since, until, is_expected: is_brief || was_cordoned })
}

fn is_down(node: &Node, now: Timestamp) -> Finding {
    let name = node.name();
    let ready = node.condition("Ready");
    let since = ready.and_then(|ready| ready.last_transition_time).or(node.created());
    let mut message = format!("{name} is not Ready");
    message.extend(
        since.map(|since| format!(" since {}, for {}", text::time_to_the_second(since), length(since, now))),
    );
    message.extend(
        ready
            .and_then(|ready| ready.message.as_deref())
            .map(|said| format!(": {}", text::clipped(&text::printable(said.trim_end_matches('.')), 300))),
    );
    let remedy = match node.is_silent() {
        true => {
            "Check that the machine is running, that it can reach the API server, and `systemctl status kubelet`."
        }
        false => "Check the container runtime, the CNI plugin and `journalctl -u kubelet` on the node.",
    };
    let remedy = format!("{remedy} If it is off on purpose, run `kubectl cordon {name}`.");
    Finding { since, ..Finding::new(NODE_DOWN, Severity::Fail, format!("node/{name}"), message, remedy) }
}

fn was_down(node: &Node, &Outage { since, until, .. }: &Outage) -> Finding {
    let name = node.name();
    let end = text::time_to_the_second(until);
    let message = match since {
        Some(since) => format!(
            "{name} was not Ready from {} to {end}, for {}, and is Ready again",
            text::time_to_the_second(since),
            length(since, until)
        ),
        None => format!(
            "{name} was not Ready until {end}, and is Ready again. The API no longer shows since when"
        ),
    };
    let remedy =
        format!("Look for the cause on {name}: `journalctl --list-boots` and `journalctl -u kubelet`.");
    let finding = Finding::new(NODE_DOWN, Severity::Warn, format!("node/{name}"), message, remedy);
    Finding { since, until: Some(until), ..finding }
}

fn length(from: Timestamp, to: Timestamp) -> String {
    text::duration(to.duration_since(from).as_secs().max(0) * 1_000)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const DAY: i64 = 86_400;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// It was created at second 0. The times are those of the last change of Ready and of MemoryPressure.
    fn node(ready: &str, [changed, pressure_changed]: [i64; 2], spec: Value) -> Node {
        let conditions = json!([
            {"type": "Ready", "status": ready, "lastTransitionTime": at(changed), "message": "It said so."},
            {"type": "MemoryPressure", "status": "False", "lastTransitionTime": at(pressure_changed)},
        ]);
        let metadata = json!({"name": "w1", "creationTimestamp": at(0)});
        serde_json::from_value(
            json!({"metadata": metadata, "spec": spec, "status": {"conditions": conditions}}),
        )
        .unwrap()
    }

    #[test]
    fn only_a_node_that_should_be_up_is_down() {
        use Availability::*;
        let taint = |key: &str| json!({"taints": [{"key": key}]});
        for (ready, changed, spec, now, expected) in [
            ("Unknown", 100, json!({}), 120, Down),
            ("False", 100, json!({}), 120, Down),
            ("False", 1, json!({}), 120, Joining),
            ("False", 1, json!({}), DAY, Down),
            ("True", 20, taint("node.cilium.io/agent-not-ready"), 120, Joining),
            ("True", 20, taint("node.cilium.io/agent-not-ready"), DAY, Up),
            ("True", 20, json!({"unschedulable": true}), DAY, Up),
            ("Unknown", 100, json!({"unschedulable": true}), DAY, InMaintenance),
            ("Unknown", 100, taint("ToBeDeletedByClusterAutoscaler"), DAY, Leaving),
        ] {
            let node = node(ready, [changed, 0], spec);
            assert_eq!(Availability::of(&node, at(now)), expected, "{node:?}");
            assert_eq!(judge(&[node], &[], at(now)).0.len(), usize::from(expected == Down));
        }
        let finding = judge(&[node("Unknown", [100, 100], json!({}))], &[], at(130)).0.remove(0);
        assert_eq!((finding.severity, finding.since), (Severity::Fail, Some(at(100))));
        assert!(
            finding.message.starts_with("w1 is not Ready since 1970-01-01 00:01:40 UTC"),
            "{}",
            finding.message
        );
    }

    #[test]
    fn a_node_that_came_back_is_reported_unless_it_joined_restarted_its_kubelet_or_was_drained() {
        let event = |(reason, second): &(&str, i64)| NodeEvent {
            node: "w1".to_owned(),
            reason: (*reason).to_owned(),
            at: at(*second),
        };
        for (times, events, expected) in [
            ([200, 0], &[][..], None),
            ([200, 200], &[], Some(None)),
            ([200, 200], &[("NodeNotReady", 190)], Some(Some(190))),
            ([DAY, 0], &[], Some(None)),
            ([DAY, 0], &[("NodeNotReady", DAY - 90)], Some(Some(DAY - 90))),
            ([DAY, 0], &[("NodeNotReady", DAY - 10)], None),
            ([DAY, DAY], &[("NodeNotReady", DAY - 90), ("NodeSchedulable", DAY + 20)], None),
        ] {
            let events: Vec<_> = events.iter().map(event).collect();
            let (findings, _) = judge(&[node("True", times, json!({}))], &events, at(times[0] + 60));
            let seen = findings.first().map(|finding| (finding.severity, finding.since, finding.until));
            assert_eq!(
                seen,
                expected.map(|since| (Severity::Warn, since.map(at), Some(at(times[0])))),
                "{times:?}"
            );
        }
    }
}
