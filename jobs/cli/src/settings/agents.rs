use std::{collections::BTreeMap, path::PathBuf, str::FromStr};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum, builder::BoolishValueParser};
use keelwatch_agent::DEFAULT_PORT;
use keelwatch_input::{ObjectName, Parsed, Span};
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::{AgentOptions, Fleet};
use schemars::JsonSchema;
use serde::Deserialize;

use keelwatch_input::fall_back;

use super::Settings;

pub const NEEDS_IMAGE: &str =
    "it runs a pod on each node, so it needs keelwatch's image: give --image REF, or install the chart";

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of agent settings")]
pub struct AgentSettings {
    /// Where the agents run [default: --namespace]
    #[arg(id = "agent-namespace", long, env = "KEELWATCH_AGENT_NAMESPACE", value_name = "NAME")]
    #[arg(hide_short_help = true)]
    namespace: Option<Parsed<ObjectName>>,

    /// Where the pods that need the host's network or files run [default: --agent-namespace]
    #[arg(long = "agent-host-namespace", env = "KEELWATCH_AGENT_HOST_NAMESPACE", value_name = "NAME")]
    #[arg(hide_short_help = true)]
    host_namespace: Option<Parsed<ObjectName>>,

    /// The TCP and UDP port on which agents answer each other [default: 12990]
    #[arg(long = "agent-port", env = "KEELWATCH_AGENT_PORT", value_name = "PORT")]
    #[arg(hide_short_help = true)]
    port: Option<std::num::NonZeroU16>,

    /// More labels for the agents' pods and their owners
    #[arg(
        long = "agent-label",
        env = "KEELWATCH_AGENT_LABEL",
        value_name = "KEY=VALUE",
        value_delimiter = ','
    )]
    #[arg(hide_short_help = true)]
    labels: Option<Vec<Parsed<Label>>>,

    /// The agents' priority class
    #[arg(long = "agent-priority-class", env = "KEELWATCH_AGENT_PRIORITY_CLASS", value_name = "NAME")]
    #[arg(hide_short_help = true)]
    priority_class: Option<Parsed<ObjectName>>,

    /// The requests of each per-node pod [default: cpu=10m,memory=16Mi]
    #[arg(long = "agent-requests", env = "KEELWATCH_AGENT_REQUESTS", value_name = "NAME=QUANTITY")]
    #[arg(value_delimiter = ',', hide_short_help = true)]
    requests: Option<Vec<Parsed<Resource>>>,

    /// The limits of each per-node pod [default: memory=128Mi for an agent, and 256Mi for other pods]
    #[arg(long = "agent-limits", env = "KEELWATCH_AGENT_LIMITS", value_name = "NAME=QUANTITY")]
    #[arg(value_delimiter = ',', hide_short_help = true)]
    limits: Option<Vec<Parsed<Resource>>>,

    /// Run agents as user 65532. Turn it off where the platform assigns the user, as OpenShift does [default: true]
    #[arg(long = "agent-fixed-user", env = "KEELWATCH_AGENT_FIXED_USER", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(hide_short_help = true)]
    fixed_user: Option<bool>,

    /// When nodes pull the image [default: as Kubernetes decides]
    #[arg(long = "agent-pull-policy", env = "KEELWATCH_AGENT_PULL_POLICY", value_name = "POLICY")]
    #[arg(hide_short_help = true)]
    pull_policy: Option<PullPolicy>,

    /// Secrets in the agents' namespace with which to pull the image
    #[arg(
        long = "agent-pull-secret",
        env = "KEELWATCH_AGENT_PULL_SECRET",
        value_name = "NAME",
        value_delimiter = ','
    )]
    #[arg(hide_short_help = true)]
    pull_secrets: Option<Vec<Parsed<ObjectName>>>,

    /// How long pods have to start [default: 90s, and 150ms more for each]
    #[arg(long = "agent-start-timeout", env = "KEELWATCH_AGENT_START_TIMEOUT", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    start_timeout: Option<Parsed<Span>>,

    /// With --peers, the file that holds the agents' token [default: the variable KEELWATCH_AGENT_TOKEN]
    #[arg(id = "agent-token-file", long, env = "KEELWATCH_AGENT_TOKEN_FILE", value_name = "FILE")]
    #[arg(hide_short_help = true)]
    pub token_file: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, ValueEnum, Deserialize, JsonSchema)]
#[value(rename_all = "verbatim")]
enum PullPolicy {
    Always,
    IfNotPresent,
    Never,
}

#[derive(Debug, Clone)]
struct Label(String, String);

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text
            .split_once('=')
            .filter(|(key, _)| !key.is_empty())
            .ok_or_else(|| format!("{text:?} is not KEY=VALUE"))?;
        Ok(Self(key.to_owned(), value.to_owned()))
    }
}

/// A request or a limit, such as `cpu=100m`.
#[derive(Debug, Clone)]
struct Resource(Label);

impl FromStr for Resource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const NAMES: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];
        const UNITS: [&str; 10] = ["", "m", "k", "M", "G", "T", "Ki", "Mi", "Gi", "Ti"];
        let Label(name, quantity) = text.parse()?;
        let number = quantity.trim_end_matches(char::is_alphabetic);
        let is_quantity = number.parse::<f64>().is_ok_and(|number| number >= 0.0)
            && UNITS.contains(&&quantity[number.len()..]);
        if !NAMES.contains(&name.as_str()) {
            return Err(format!("{name:?} is not one of {}", NAMES.join(", ")));
        } else if !is_quantity {
            return Err(format!("{quantity:?} is not a quantity, such as 100m or 64Mi"));
        }
        Ok(Self(Label(name, quantity)))
    }
}

fn by_name(resources: Option<Vec<Parsed<Resource>>>) -> BTreeMap<String, String> {
    resources.into_iter().flatten().map(|Parsed(Resource(Label(name, quantity)))| (name, quantity)).collect()
}

impl AgentSettings {
    pub(super) fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: namespace, host_namespace, port, labels, priority_class, requests, limits, fixed_user, pull_policy, pull_secrets, start_timeout, token_file)
    }

    pub fn port(&self) -> u16 {
        self.port.map_or(DEFAULT_PORT, u16::from)
    }
}

impl Settings {
    pub fn fleet(&self, cluster: &Cluster) -> Result<Fleet> {
        Ok(Fleet::new(cluster, self.agent_options(cluster)?))
    }

    pub fn agent_options(&self, cluster: &Cluster) -> Result<AgentOptions> {
        let agents = self.agents.clone();
        let namespace =
            agents.namespace.as_ref().map_or(cluster.namespace().to_owned(), |name| name.to_string());
        Ok(AgentOptions {
            port: agents.port(),
            host_namespace: agents.host_namespace.map_or(namespace.clone(), |name| name.to_string()),
            namespace,
            node_selector: self.shared().node_selector,
            image: self.image.clone().context(NEEDS_IMAGE)?,
            pull_policy: agents.pull_policy.map(|policy| format!("{policy:?}")),
            pull_secrets: agents.pull_secrets.iter().flatten().map(|name| name.to_string()).collect(),
            labels: agents
                .labels
                .into_iter()
                .flatten()
                .map(|Parsed(Label(key, value))| (key, value))
                .collect(),
            priority_class: agents.priority_class.map(|name| name.to_string()),
            requests: by_name(agents.requests),
            limits: by_name(agents.limits),
            has_fixed_user: agents.fixed_user != Some(false),
            start_timeout: agents.start_timeout.map(|span| span.0.0),
        })
    }
}
