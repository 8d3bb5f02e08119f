//! The audit's flags, which are also its section of the config file.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, ensure};
use clap::{Args, builder::BoolishValueParser};
use keelwatch_audit::SharedSettings;
use keelwatch_input::files::read_text;
use keelwatch_input::{Parsed, Span, SpanOrZero, span_or};
use keelwatch_results::network::Check;
use schemars::JsonSchema;
use serde::Deserialize;

use keelwatch_input::fall_back;

use crate::{Checks, Endpoint, Options, Pool, nwpd};

const DEFAULT_PERIOD: Duration = Duration::from_secs(5);
const POD_WARM_UP: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of network settings")]
pub struct NetworkSettings {
    /// Sweep the hosts in this file, which run `keelwatch agent`
    #[arg(long, env = "KEELWATCH_PEERS", value_name = "FILE")]
    pub peers: Option<PathBuf>,

    /// Also check tcp://HOST:PORT, https://HOST/PATH#STATUS, dns://NAME or ping://ADDRESS from every node
    #[arg(
        long = "target",
        env = "KEELWATCH_TARGET",
        hide_env_values = true,
        value_name = "URL",
        value_delimiter = ','
    )]
    targets: Option<Vec<Parsed<Endpoint>>>,

    /// CA certificates to trust for HTTPS targets, beside the system's
    #[arg(long, env = "KEELWATCH_TARGET_CA_FILE", value_name = "FILE")]
    #[arg(hide_short_help = true)]
    target_ca_file: Option<PathBuf>,

    /// The API server's address from outside [default: from cluster-info, or else its replicas]
    #[arg(long, env = "KEELWATCH_API_SERVER", value_name = "https://HOST:PORT")]
    #[arg(hide_short_help = true)]
    api_server: Option<Parsed<Endpoint>>,

    /// Run the jobs of this network-problem-detector agent config in place of the default ones
    #[arg(long, env = "KEELWATCH_NWPD_CONFIG", value_name = "FILE")]
    #[arg(hide_short_help = true)]
    nwpd_config: Option<PathBuf>,

    /// Nodes with this label are not meant to reach the others
    #[arg(long, env = "KEELWATCH_ISOLATED", value_name = "KEY[=VALUE]", value_delimiter = ',')]
    #[arg(hide_short_help = true)]
    pub isolated: Option<Vec<Parsed<Pool>>>,

    /// Sweep the host network as well as the pod network [default: true]
    #[arg(long, env = "KEELWATCH_HOST_NETWORK", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(hide_short_help = true)]
    pub host_network: Option<bool>,

    /// Ping the nodes too [default: true]
    #[arg(long, env = "KEELWATCH_PING", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(hide_short_help = true)]
    pub ping: Option<bool>,

    /// Send UDP between the nodes too, which shows loss and its direction [default: true]
    #[arg(long, env = "KEELWATCH_UDP", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(hide_short_help = true)]
    udp: Option<bool>,

    /// Probe every pair even above 300 nodes
    #[arg(long, env = "KEELWATCH_ALL_PAIRS", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(hide_short_help = true)]
    all_pairs: Option<bool>,

    /// Keep probing for this long [default: one round for an audit, and 1h for a watch]
    #[arg(long, env = "KEELWATCH_DURATION", value_name = "DURATION")]
    pub duration: Option<Parsed<SpanOrZero>>,

    /// The time between rounds, or in a watch between probes of an endpoint [default: 5s]
    #[arg(long, env = "KEELWATCH_PERIOD", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    pub period: Option<Parsed<Span>>,

    /// Multiply the period of endpoint checks by the number of nodes to the power 0.6
    #[arg(long, env = "KEELWATCH_SCALE_PERIOD", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(hide_short_help = true)]
    scale_period: Option<bool>,

    /// How long to wait for a new pod that has no network yet [default: 60s; with --peers, 0s]
    #[arg(long, env = "KEELWATCH_WARM_UP", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    pub warm_up: Option<Parsed<SpanOrZero>>,

    /// The timeout of each step of a probe [default: 2s]
    #[arg(long, env = "KEELWATCH_PROBE_TIMEOUT", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    pub probe_timeout: Option<Parsed<Span>>,

    /// Warn when round trips often take longer than this [default: 250ms]
    #[arg(long, env = "KEELWATCH_MAX_LATENCY", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    max_latency: Option<Parsed<Span>>,

    /// Set ClusterNetworkProblem and HostNetworkProblem on the node at fault, and clear them on recovery
    #[arg(long, env = "KEELWATCH_NODE_CONDITIONS", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(hide_short_help = true)]
    node_conditions: Option<bool>,
}

impl NetworkSettings {
    pub fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: peers, targets, target_ca_file, api_server, nwpd_config, isolated, host_network, ping, udp,
            all_pairs, duration, period, scale_period, warm_up, probe_timeout, max_latency, node_conditions)
    }

    fn checks(&self) -> Result<Checks> {
        let period = span_or(self.period, DEFAULT_PERIOD);
        let scale_period = self.scale_period == Some(true);
        let mut checks = match &self.nwpd_config {
            Some(path) => read_nwpd_config(path, self.period.map(|_| period))?,
            None => Checks::standard(period, scale_period),
        };
        if self.ping == Some(false) {
            checks.remove(Check::Ping);
        }
        if self.udp == Some(false) {
            checks.remove(Check::Udp);
        }
        let ca_pem = self.target_ca_file.as_deref().map(read_certificates).transpose()?;
        for target in self.targets.iter().flatten() {
            checks.add_endpoint(&target.0.clone().trusting(ca_pem.clone()), period, scale_period);
        }
        Ok(checks)
    }

    /// Reads the files that the settings name.
    pub fn options(&self, shared: &SharedSettings) -> Result<Options> {
        let network = self.clone();
        Ok(Options {
            checks: network.checks()?,
            node_selector: shared.node_selector.clone(),
            isolated: network.isolated.into_iter().flatten().map(|pool| pool.0).collect(),
            host_network: network.host_network != Some(false),
            api_server: network.api_server.map(|endpoint| endpoint.0),
            timeout: span_or(network.probe_timeout, Duration::from_secs(2)),
            warm_up: network
                .warm_up
                .map_or(if network.peers.is_some() { Duration::ZERO } else { POD_WARM_UP }, |span| span.0.0),
            duration: network.duration.map_or(Duration::ZERO, |span| span.0.0),
            max_latency: span_or(network.max_latency, Duration::from_millis(250)),
            all_pairs: network.all_pairs == Some(true),
            node_conditions: network.node_conditions == Some(true),
            seed: fastrand::u64(..),
        })
    }
}

fn read_nwpd_config(path: &Path, period: Option<Duration>) -> Result<Checks> {
    let yaml = read_text(path)?;
    let config = keelwatch_input::yaml::parse(&yaml, |_| None)
        .map_err(|problem| anyhow!("{}{problem}", path.display()))?
        .unwrap_or_default();
    nwpd::read_config(config, &yaml, period)
        .map_err(|(line, problem)| anyhow!("{}:{line}: {problem}", path.display()))
}

/// The text is sent to every agent, so a key must not be in it.
fn read_certificates(path: &Path) -> Result<String> {
    let pem = read_text(path)?;
    ensure!(
        pem.contains("BEGIN CERTIFICATE") && !pem.contains("PRIVATE KEY"),
        "{} must hold PEM certificates, and no key",
        path.display()
    );
    Ok(pem)
}
