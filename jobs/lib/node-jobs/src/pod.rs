//! An agent's pod. On the pod network it meets the `restricted` Pod Security level.

use std::{collections::BTreeMap, time::Duration};

use keelwatch_results::network::Network;
use serde_json::{Value, json};

use crate::{AgentOptions, Fleet, agent_name};

pub const NETWORK_LABEL: &str = "keelwatch/network";
pub const IN_SERVICE_LABEL: &str = "keelwatch/in-service";
const USER: u32 = 65532;

pub fn labels(options: &AgentOptions, network: Network, in_service: bool) -> BTreeMap<String, String> {
    let mut labels = options.labels_for("agent");
    labels.insert(NETWORK_LABEL.to_owned(), network.as_str().to_owned());
    labels.insert(IN_SERVICE_LABEL.to_owned(), in_service.to_string());
    labels
}

impl Fleet {
    pub(crate) fn agent_pod(&self, network: Network, lifetime: Duration) -> Value {
        let mut pod = spec(&self.options, network, &self.secret, lifetime);
        // In a sweep, stdin closes with the coordinator's connection, however that ends, and the agent exits.
        pod["containers"][0]["stdinOnce"] = (!self.is_standing).into();
        pod
    }
}

fn spec(options: &AgentOptions, network: Network, secret: &str, lifetime: Duration) -> Value {
    let on_host = network == Network::Host;
    let container = json!({
        "name": "agent",
        "image": options.image,
        "imagePullPolicy": options.pull_policy,
        "args": [
            "agent", "--stdin",
            format!("--name={}", agent_name("$(NODE_NAME)", network)),
            format!("--port={}", options.port),
            "--address=$(POD_IPS)",
            format!("--lifetime={}s", lifetime.as_secs()),
        ],
        "env": [
            {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            {"name": "POD_IPS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}},
            // The token only lets this run's agents recognise each other. It does not authorise tasks.
            {"name": "KEELWATCH_AGENT_TOKEN", "value": secret},
        ],
        "stdin": true,
        "resources": options.resources("128Mi"),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
    });
    // A pod may allow itself ICMP sockets, but not on the host's network.
    let user = options.has_fixed_user.then_some(USER);
    let groups = user.map_or(format!("0 {}", i32::MAX), |user| format!("{user} {user}"));
    let sysctls = (!on_host).then(|| json!([{"name": "net.ipv4.ping_group_range", "value": groups}]));
    let mut pod = options.pod_with(container);
    pod["hostNetwork"] = on_host.into();
    pod["dnsPolicy"] = if on_host { "Default" } else { "ClusterFirst" }.into();
    pod["securityContext"] = json!({
        "runAsNonRoot": true, "runAsUser": user, "runAsGroup": user,
        "seccompProfile": {"type": "RuntimeDefault"}, "sysctls": sysctls,
    });
    pod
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

    /// By default there is no CPU limit, because throttling would be measured as latency.
    pub(crate) fn resources(&self, memory_limit: &str) -> Value {
        let mut resources =
            json!({"requests": {"cpu": "10m", "memory": "16Mi"}, "limits": {"memory": memory_limit}});
        for (section, given) in [("requests", &self.requests), ("limits", &self.limits)] {
            given.iter().for_each(|(name, quantity)| resources[section][name] = quantity.as_str().into());
        }
        resources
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
