//! The settings that only `keelwatch watch` has. It also reads those of the network audit.

use std::{net::SocketAddr, str::FromStr, time::Duration};

use clap::Args;
use keelwatch_input::{Parsed, Span, fall_back, span_or};
use schemars::JsonSchema;
use serde::Deserialize;

const DEFAULT_DURATION: Duration = Duration::from_secs(3_600);

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of watch settings")]
pub struct WatchSettings {
    /// How long a watch runs, unless --duration says otherwise [default: 1h]
    #[arg(skip)]
    pub duration: Option<Parsed<Span>>,

    /// Serve /metrics for Prometheus here, such as 127.0.0.1:9090, or :9090 for every address
    #[arg(long, env = "KEELWATCH_METRICS_ADDRESS", value_name = "[ADDRESS]:PORT")]
    pub metrics_address: Option<Parsed<ListenAddress>>,
}

/// The addresses to try, in order.
#[derive(Debug, Clone)]
pub struct ListenAddress(pub Vec<SocketAddr>);

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A socket on every IPv6 address takes IPv4 too, but a host may have no IPv6.
        let hosts: &[&str] = if text.starts_with(':') { &["[::]", "0.0.0.0"] } else { &[""] };
        let addresses: Result<_, _> = hosts.iter().map(|host| format!("{host}{text}").parse()).collect();
        addresses.map(Self).map_err(|_| format!("{text:?} is not ADDRESS:PORT or :PORT"))
    }
}

impl WatchSettings {
    pub(super) fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: duration, metrics_address)
    }

    pub fn duration(&self) -> Duration {
        span_or(self.duration, DEFAULT_DURATION)
    }
}
