//! An agent's pod. On the pod network it meets the `restricted` Pod Security level.

use std::{collections::BTreeMap, time::Duration};

use keelwatch_kube::NodeJob;
use keelwatch_results::network::Network;
use serde_json::{Value, json};

use crate::{AgentOptions, AgentPlacement, agent_name};

pub const IN_SERVICE_LABEL: &str = "keelwatch/in-service";
const USER: u32 = 65532;

pub fn job<'a>(
    name: &'a str,
    placement: &AgentPlacement<'a>,
    options: &AgentOptions,
    secret: &str,
    lifetime: Duration,
) -> NodeJob<'a> {
    let on_host = placement.network == Network::Host;
    let mut labels = options.labels_for("agent");
    let own = [
        ("keelwatch/network", placement.network.as_str()),
        (IN_SERVICE_LABEL, if placement.in_service { "true" } else { "false" }),
    ];
    labels.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));

    let container = json!({
        "name": "agent",
        "image": options.image,
        "imagePullPolicy": options.pull_policy,
        "args": [
            "agent", "--stdin",
            format!("--name={}", agent_name(placement.node.name(), placement.network)),
            format!("--port={}", options.port),
            "--address=$(POD_IPS)",
            format!("--lifetime={}s", lifetime.as_secs()),
        ],
        "env": [
            {"name": "POD_IPS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}},
            // The token only lets this run's agents recognise each other. It does not authorise tasks.
            {"name": "KEELWATCH_AGENT_TOKEN", "value": secret},
        ],
        // Stdin closes with the coordinator's connection, however that ends, and the agent exits.
        "stdin": true, "stdinOnce": true,
        // No CPU limit: throttling would be measured as latency.
        "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"memory": "128Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
    });
    // A pod may allow itself ICMP sockets, but not on the host's network.
    let sysctls =
        (!on_host).then(|| json!([{"name": "net.ipv4.ping_group_range", "value": format!("{USER} {USER}")}]));
    let mut pod = options.pod_with(container);
    pod["hostNetwork"] = on_host.into();
    pod["dnsPolicy"] = if on_host { "Default" } else { "ClusterFirst" }.into();
    pod["securityContext"] = json!({
        "runAsNonRoot": true, "runAsUser": USER, "runAsGroup": USER,
        "seccompProfile": {"type": "RuntimeDefault"}, "sysctls": sysctls,
    });
    NodeJob { name, node: placement.node.name(), labels, pod, lifetime }
}

impl AgentOptions {
    /// Returns the pod spec that agents and node tasks have in common.
    pub(crate) fn pod_with(&self, container: Value) -> Value {
        json!({
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "terminationGracePeriodSeconds": 2,
            "priorityClassName": self.priority_class,
            "imagePullSecrets": Vec::from_iter(self.pull_secrets.iter().map(|name| json!({"name": name}))),
            "containers": [container],
        })
    }

    pub(crate) fn labels_for(&self, component: &str) -> BTreeMap<String, String> {
        let own = [("app.kubernetes.io/name", "keelwatch"), ("app.kubernetes.io/component", component)];
        self.labels
            .clone()
            .into_iter()
            .chain(own.map(|(key, value)| (key.to_owned(), value.to_owned())))
            .collect()
    }
}
