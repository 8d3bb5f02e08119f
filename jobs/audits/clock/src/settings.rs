//! The audit's flags, which are also its section of the config file.

use std::time::Duration;

use clap::{Args, builder::BoolishValueParser};
use keelwatch_audit::SharedSettings;
use keelwatch_input::{ObjectName, Parsed, Span, span_or};
use schemars::JsonSchema;
use serde::Deserialize;

use keelwatch_input::fall_back;

use crate::{NtpServer, Options};

/// Two renewals from every kubelet, at up to 10.4 s apart.
const WATCH_TIME: Duration = Duration::from_secs(22);

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of clock settings")]
pub struct ClockSettings {
    /// Read the Leases once: instant, but only accurate to about 0.5 s
    #[arg(long, env = "KEELWATCH_QUICK", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    quick: Option<bool>,

    /// Also measure with an agent on each node, to a millisecond or two; needs --image
    #[arg(long, env = "KEELWATCH_AGENTS", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(hide_short_help = true)]
    pub agents: Option<bool>,

    /// Warn about a clock that is off by more than this [default: 1s]
    #[arg(long, env = "KEELWATCH_WARN_SKEW", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    warn_skew: Option<Parsed<Span>>,

    /// Fail a clock that is off by more than this [default: 10s]
    #[arg(long, env = "KEELWATCH_MAX_SKEW", value_name = "DURATION")]
    max_skew: Option<Parsed<Span>>,

    /// Also compare the cluster with this NTP server
    #[arg(long, env = "KEELWATCH_NTP", value_name = "HOST[:PORT]")]
    ntp: Option<Parsed<NtpServer>>,

    /// How long to watch renewals [default: 22s]
    #[arg(long, env = "KEELWATCH_WATCH_TIME", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    watch_time: Option<Parsed<Span>>,

    /// How often kubelets report their status; used only for nodes with no Lease [default: 5m]
    #[arg(long, env = "KEELWATCH_REPORT_INTERVAL", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    report_interval: Option<Parsed<Span>>,

    /// Where Linkerd is, for its clock skew allowance and the mesh audit [default: linkerd]
    #[arg(long, env = "KEELWATCH_LINKERD_NAMESPACE", value_name = "NAME")]
    #[arg(hide_short_help = true)]
    linkerd_namespace: Option<Parsed<ObjectName>>,
}

impl ClockSettings {
    pub fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: quick, agents, warn_skew, max_skew, ntp, watch_time, report_interval, linkerd_namespace)
    }

    pub fn linkerd_namespace(&self) -> String {
        self.linkerd_namespace.as_ref().map_or("linkerd".to_owned(), |name| name.to_string())
    }

    /// The same limits, for a check that takes one look and does not watch.
    pub fn for_preflight(&self) -> Self {
        Self { quick: Some(true), agents: Some(false), ..self.clone() }
    }

    pub fn options(&self, shared: &SharedSettings) -> Options {
        let clock = self.clone();
        Options {
            watch_time: (clock.quick != Some(true)).then(|| span_or(clock.watch_time, WATCH_TIME)),
            warn_skew: span_or(clock.warn_skew, Duration::from_secs(1)),
            max_skew: span_or(clock.max_skew, Duration::from_secs(10)),
            report_interval: span_or(clock.report_interval, Duration::from_secs(300)),
            ntp: clock.ntp.map(|server| server.0),
            node_selector: shared.node_selector.clone(),
            linkerd_namespace: shared.linkerd_namespace.clone(),
            own_node: std::env::var("KEELWATCH_NODE_NAME").ok(),
        }
    }
}
