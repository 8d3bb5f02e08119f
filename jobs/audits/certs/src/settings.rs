//! The audit's flags, which are also its section of the config file.

use std::{path::PathBuf, str::FromStr, time::Duration};

use clap::{Args, ValueEnum, builder::BoolishValueParser};
use jiff::{Timestamp, civil::Date, tz::TimeZone};
use keelwatch_audit::SharedSettings;
use keelwatch_input::{Parsed, SpanOrZero, files};
use keelwatch_node_files::Distribution;
use schemars::JsonSchema;
use serde::Deserialize;

use keelwatch_input::fall_back;

use crate::{Endpoint, Options};

pub const WARN_DAYS: u64 = 30;
pub const WARN_CA_DAYS: u64 = 180;

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a mapping of certificate settings"
)]
pub struct CertsSettings {
    /// Also read Secrets and cert-manager's Certificates
    #[arg(long, env = "KEELWATCH_SECRETS", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub secrets: Option<bool>,

    /// Also read each node's files, with a Job on each; needs --image
    #[arg(long, env = "KEELWATCH_HOSTS", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub hosts: Option<bool>,

    /// Where --hosts finds certificates [default: by the kubelet's version]
    #[arg(long, env = "KEELWATCH_HOST_LAYOUT", value_name = "NAME", hide_short_help = true)]
    host_layout: Option<HostLayout>,

    /// Also read what these TLS servers serve
    #[arg(long = "endpoint", env = "KEELWATCH_ENDPOINT", value_name = "HOST:PORT", value_delimiter = ',')]
    endpoints: Option<Vec<Parsed<Endpoint>>>,

    /// A file of passwords for PKCS#12 keystores, one on each line
    #[arg(long, env = "KEELWATCH_KEYSTORE_PASSWORD_FILE", value_name = "FILE", hide_short_help = true)]
    keystore_password_file: Option<PathBuf>,

    /// Fail a certificate that expires within this time [default: 7d]
    #[arg(long, env = "KEELWATCH_FAIL_WITHIN", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    fail_within: Option<Parsed<SpanOrZero>>,

    /// Warn if a certificate expires within this time [default: 30d]
    #[arg(long, env = "KEELWATCH_WARN_WITHIN", value_name = "DURATION")]
    warn_within: Option<Parsed<SpanOrZero>>,

    /// Warn about a CA that expires within this time [default: 180d]
    #[arg(long, env = "KEELWATCH_WARN_CA_WITHIN", value_name = "DURATION")]
    #[arg(hide_short_help = true)]
    warn_ca_within: Option<Parsed<SpanOrZero>>,

    /// Judge expiry as of this day, such as 2027-06-01
    #[arg(long, env = "KEELWATCH_AT", value_name = "DATE")]
    at: Option<Parsed<Moment>>,
}

#[derive(Debug, Clone, Copy, ValueEnum, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum HostLayout {
    Kubeadm,
    K3s,
    Rke2,
}

/// A time, or the start of a day in UTC.
#[derive(Debug, Clone, Copy)]
struct Moment(Timestamp);

impl FromStr for Moment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let day = || {
            text.parse::<Date>()
                .and_then(|day| TimeZone::UTC.to_timestamp(day.into()))
                .ok()
                .filter(|_| text.len() == 10)
        };
        let moment = text.parse().ok().or_else(day);
        moment
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not a date, such as 2027-06-01 or 2027-06-01T12:00:00Z"))
    }
}

impl CertsSettings {
    pub fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: secrets, hosts, host_layout, endpoints, keystore_password_file, fail_within, warn_within, warn_ca_within, at)
    }

    /// Endpoints need no cluster, so where there is none to be found they are audited alone.
    pub(crate) fn has_only_endpoints(&self, shared: &SharedSettings) -> bool {
        let wants_cluster = self.secrets == Some(true) || self.hosts == Some(true);
        self.endpoints.as_ref().is_some_and(|all| !all.is_empty()) && !wants_cluster && !shared.has_cluster
    }

    pub(crate) fn keystore_passwords(&self) -> anyhow::Result<Vec<String>> {
        let text = self.keystore_password_file.as_deref().map(files::read_text).transpose()?;
        Ok(text.iter().flat_map(|text| text.lines()).map(str::to_owned).collect())
    }

    pub fn at(&self) -> Option<Timestamp> {
        self.at.map(|at| at.0.0)
    }

    /// The same thresholds, for a check of the cluster's own certificates on every host.
    pub fn for_preflight(&self) -> Self {
        Self { hosts: Some(true), secrets: Some(false), endpoints: None, ..self.clone() }
    }

    pub fn options(&self, shared: &SharedSettings) -> Options {
        let certs = self.clone();
        let or_days = |span: Option<Parsed<SpanOrZero>>, days: u64| {
            span.map_or(Duration::from_secs(days * 86_400), |span| span.0.0)
        };
        Options {
            fail_within: or_days(certs.fail_within, 7),
            warn_within: or_days(certs.warn_within, WARN_DAYS),
            warn_ca_within: or_days(certs.warn_ca_within, WARN_CA_DAYS),
            at: shared.at,
            secrets: certs.secrets == Some(true),
            host_layout: certs.host_layout.map(|layout| match layout {
                HostLayout::Kubeadm => Distribution::Kubeadm,
                HostLayout::K3s => Distribution::K3s,
                HostLayout::Rke2 => Distribution::Rke2,
            }),
            endpoints: certs.endpoints.into_iter().flatten().map(|endpoint| endpoint.0).collect(),
            node_selector: shared.node_selector.clone(),
        }
    }
}
