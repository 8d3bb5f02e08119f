//! The audit's flags, which are also its section of the config file.

use clap::{Args, ValueEnum, builder::BoolishValueParser};
use keelwatch_audit::SharedSettings;
use keelwatch_input::Parsed;
use schemars::JsonSchema;
use serde::Deserialize;

use keelwatch_input::fall_back;

use crate::{Options, Version};

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of mesh settings")]
pub struct MeshSettings {
    /// Linkerd's version, such as 2.19 [default: from linkerd-config]
    #[arg(long, env = "KEELWATCH_LINKERD_VERSION", value_name = "VERSION")]
    pub linkerd_version: Option<Parsed<Version>>,

    /// Whether Linkerd's CNI plugin is used [default: from linkerd-config]
    #[arg(long, env = "KEELWATCH_LINKERD_CNI", value_name = "BOOL", hide_short_help = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    linkerd_cni: Option<bool>,

    /// Optional rules to enforce
    #[arg(long = "mesh-policy", env = "KEELWATCH_MESH_POLICY", value_name = "RULE", value_delimiter = ',')]
    #[arg(hide_short_help = true)]
    policies: Option<Vec<Policy>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize, JsonSchema)]
enum Policy {
    /// Monitoring workloads stay out of the mesh
    #[serde(rename = "unmeshed-monitoring")]
    UnmeshedMonitoring,
    /// Outbound port 443 bypasses the proxy
    #[serde(rename = "skip-outbound-443")]
    #[value(name = "skip-outbound-443")]
    SkipOutbound443,
}

impl MeshSettings {
    pub fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: linkerd_version, linkerd_cni, policies)
    }

    pub fn options(&self, shared: &SharedSettings) -> Options {
        let has = |policy| self.policies.iter().flatten().any(|own| *own == policy);
        Options {
            linkerd_namespace: shared.linkerd_namespace.clone(),
            version: self.linkerd_version.clone().map(|version| version.0),
            uses_cni: self.linkerd_cni,
            default_namespace: shared.namespace.clone().unwrap_or("default".to_owned()),
            keep_monitoring_out: has(Policy::UnmeshedMonitoring),
            skip_outbound_443: has(Policy::SkipOutbound443),
            at: shared.at,
        }
    }
}
