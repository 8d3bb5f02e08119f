//! Every setting is declared once, and is a flag, a `KEELWATCH_*` variable and a config key.

mod agents;

mod file;
mod installed;
mod pipelines;

mod reports;
mod watch;

use std::{collections::BTreeSet, path::PathBuf};

pub use agents::{AgentSettings, NEEDS_IMAGE};
use anyhow::{Context, Result};

use clap::{Args, ValueEnum, builder::BoolishValueParser};

pub use file::{default_file, from_chart, load};
use keelwatch_audit::{Context as AuditContext, SharedSettings};
use keelwatch_input::{ObjectName, Parsed, fall_back};
pub use keelwatch_input::{Span, span_or};
use keelwatch_kube::{Cluster, ConnectOptions};
use keelwatch_results::Name;

pub use pipelines::{CheckSettings, GitHubAppSettings};
use reports::WaiverSetting;
pub use reports::{AlertSettings, ForgeKind, ForgeSettings, PruneSettings, ReportSettings, ReviewSettings};
use schemars::JsonSchema;
use serde::Deserialize;

pub use watch::{ListenAddress, WatchSettings};

use crate::{audits::with_the_audits, logging};

/// It is a macro so that each audit in the list gets a section.
macro_rules! define_settings { ($($audit:ident: $settings:ty,)*) => {
    #[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
    #[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of keys to values")]
    #[schemars(title = "keelwatch config")]
    #[command(about = None, long_about = None)]
    pub struct Settings {
        /// What to print on stdout [default: table]
        #[arg(short, long, global = true, env = "KEELWATCH_OUTPUT", value_name = "FORMAT")]
        pub output: Option<Format>,

        /// Exit 1 on a finding of this level or worse [default: fail for an audit, else never]
        #[arg(long, global = true, env = "KEELWATCH_FAIL_ON", value_name = "LEVEL")]
        pub fail_on: Option<FailOn>,

        /// Findings that do not count as new: a results file, a run or a Git revision [default: the accepted baseline]
        #[arg(long, global = true, env = "KEELWATCH_BASELINE", value_name = "SOURCE")]
        pub baseline: Option<String>,

        /// The form of the log lines on stderr [default: text]
        #[arg(long, global = true, env = "KEELWATCH_LOG_FORMAT", value_name = "FORMAT")]
        pub log_format: Option<LogFormat>,

        /// How much to log [default: info]
        #[arg(long, global = true, env = "KEELWATCH_LOG_LEVEL", value_name = "LEVEL")]
        pub log_level: Option<LogLevel>,

        /// The kubeconfig [default: as for kubectl]
        #[arg(long, global = true, env = "KEELWATCH_KUBECONFIG", value_name = "FILE", help_heading = "Cluster")]
        pub kubeconfig: Option<PathBuf>,

        /// The kubeconfig context to use; `audit` takes several
        #[arg(long, global = true, env = "KEELWATCH_CONTEXT", value_name = "NAME", help_heading = "Cluster")]
        #[serde(deserialize_with = "one_or_several")]
        #[schemars(with = "Option<Contexts>")]
        pub context: Option<Vec<String>>,

        /// The namespace for keelwatch's own objects
        #[arg(
            short,
            long,
            global = true,
            env = "KEELWATCH_NAMESPACE",
            value_name = "NAME",
            help_heading = "Cluster"
        )]
        pub namespace: Option<Parsed<ObjectName>>,

        /// Audit only the nodes that match this label selector
        #[arg(
            short = 'l',
            long,
            global = true,
            env = "KEELWATCH_NODE_SELECTOR",
            value_name = "SELECTOR",
            help_heading = "Cluster"
        )]
        pub node_selector: Option<String>,

        /// The cluster's name in the results repo [default: the context's]
        #[arg(long, global = true, env = "KEELWATCH_CLUSTER", value_name = "NAME", help_heading = "Cluster")]
        pub cluster: Option<Parsed<Name>>,

        /// keelwatch's own image, for the Jobs that run on each node
        #[arg(long, global = true, env = "KEELWATCH_IMAGE", value_name = "REF", help_heading = "Cluster")]
        pub image: Option<String>,

        /// The Git repo of results [default: ./keelwatch-results]
        // Text, and hidden from --help, because a URL may hold a token.
        #[arg(
            long,
            global = true,
            env = "KEELWATCH_RESULTS",
            hide_env_values = true,
            value_name = "PATH|URL",
            help_heading = "Results"
        )]
        pub results: Option<String>,

        /// More repos for report, diff and query to read, each with an optional #BRANCH
        #[arg(
            long,
            global = true,
            env = "KEELWATCH_ALSO_RESULTS",
            hide_env_values = true,
            value_delimiter = ',',
            value_name = "PATH|URL",
            help_heading = "Results"
        )]
        pub also_results: Option<Vec<String>>,

        /// The branch that holds the results; report, diff and query take a pattern [default: the repo's default, or main]
        #[arg(long, global = true, env = "KEELWATCH_BRANCH", value_name = "NAME", help_heading = "Results")]
        pub branch: Option<String>,

        /// Print the results without committing them
        #[arg(long, global = true, env = "KEELWATCH_NO_STORE", help_heading = "Results", value_name = "BOOL")]
        #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
        pub no_store: Option<bool>,

        /// The ConfigMap that holds results until Git takes them [default: in a pod, keelwatch-parked]
        #[arg(long, global = true, env = "KEELWATCH_PARK_IN", value_name = "NAME", help_heading = "Results")]
        pub park_in: Option<Parsed<ObjectName>>,

        /// The ConfigMap in which deploys and rotations are recorded [default: keelwatch-changes]
        #[arg(skip)]
        pub changes_in: Option<Parsed<ObjectName>>,

        #[command(flatten, next_help_heading = "Results")]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub git: GitSettings,

        #[command(flatten, next_help_heading = "Results")]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub github_app: GitHubAppSettings,

        #[arg(skip)]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub check: CheckSettings,

        $(
            #[arg(skip)]
            #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
            pub $audit: $settings,
        )*

        #[arg(skip)]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub agents: AgentSettings,

        #[arg(skip)]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub watch: WatchSettings,

        #[arg(skip)]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub alerts: AlertSettings,

        #[arg(skip)]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub report: ReportSettings,

        #[arg(skip)]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub review: ReviewSettings,

        #[arg(skip)]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub forge: ForgeSettings,

        #[arg(skip)]
        #[serde(deserialize_with = "keelwatch_input::empty_if_null")]
        pub prune: PruneSettings,

        /// Findings that do not count, each for a reason and until a date
        #[arg(skip)]
        pub waivers: Option<Vec<WaiverSetting>>,
    }

    impl Settings {
        pub fn or(self, fallback: Self) -> Self {
            fall_back!(self, fallback: output, fail_on, log_format, log_level, kubeconfig, context, namespace,
                node_selector, cluster, image, results, also_results, branch, no_store, park_in, changes_in, baseline, git, github_app, check, agents, watch, alerts,
                report, review, forge, prune, waivers $(, $audit)*)
        }
    }
}}
with_the_audits!(define_settings);

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of Git settings")]
pub struct GitSettings {
    /// A file that holds the token for HTTPS [default: the variable KEELWATCH_GIT_TOKEN]
    #[arg(id = "git-token-file", long, global = true, env = "KEELWATCH_GIT_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// The user name that goes with the token or key [default: x-access-token, or git for SSH]
    #[arg(id = "git-user", long, global = true, env = "KEELWATCH_GIT_USER", value_name = "NAME")]
    pub user: Option<String>,

    /// A private key for SSH [default: the SSH agent, then the keys in ~/.ssh]
    #[arg(
        id = "git-ssh-key",
        long,
        global = true,
        env = "KEELWATCH_GIT_SSH_KEY",
        hide_env_values = true,
        value_name = "FILE"
    )]
    pub ssh_key: Option<PathBuf>,

    /// The host keys to trust for SSH [default: ~/.ssh/known_hosts]
    #[arg(
        id = "git-known-hosts",
        long,
        global = true,
        env = "KEELWATCH_GIT_KNOWN_HOSTS",
        value_name = "FILE"
    )]
    pub known_hosts: Option<PathBuf>,

    /// CA certificates to trust for HTTPS, beside the system's
    #[arg(id = "git-ca-file", long, global = true, env = "KEELWATCH_GIT_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,

    /// How long to keep trying to reach the repo [default: 2m]
    #[arg(id = "git-timeout", long, global = true, env = "KEELWATCH_GIT_TIMEOUT", value_name = "DURATION")]
    pub timeout: Option<Parsed<Span>>,
}

impl Settings {
    pub async fn connect(&self) -> Result<Cluster> {
        Ok(Cluster::connect(&self.connect_options()).await?)
    }

    /// Each is listed once.
    pub fn contexts(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        self.context.iter().flatten().filter(|name| seen.insert(*name)).cloned().collect()
    }

    pub fn in_context(&self, name: String) -> Self {
        Self { context: Some(vec![name]), ..self.clone() }
    }

    pub fn connect_options(&self) -> ConnectOptions {
        ConnectOptions {
            kubeconfig: self.kubeconfig.clone(),
            context: self.contexts().into_iter().next(),
            namespace: self.namespace.as_ref().map(|name| name.to_string()),
        }
    }

    pub fn cluster_name(&self, cluster: &Cluster) -> Result<Name> {
        let given = self.cluster.as_deref().cloned();
        given.or(cluster.context().map(Name::resembling)).context("in a pod, name the cluster with --cluster")
    }

    pub fn shared(&self) -> SharedSettings {
        SharedSettings {
            node_selector: self.node_selector.clone().filter(|selector| !selector.trim().is_empty()),
            namespace: self.namespace.as_ref().map(|name| name.to_string()),
            linkerd_namespace: self.clock.linkerd_namespace(),
            at: self.certs.at(),
            agent_port: self.agents.port(),
            agent_token_file: self.agents.token_file.clone(),
            has_cluster: self.connect_options().names_a_cluster(),
        }
    }

    pub fn audit_context(&self) -> AuditContext {
        AuditContext { shared: self.shared(), progress: logging::progress }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "a context's name, or a list of them")]
#[schemars(inline)]
enum Contexts {
    One(String),
    Number(u64),
    Several(Vec<String>),
}

fn one_or_several<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Option::deserialize(input)?.map(|contexts| match contexts {
        Contexts::One(name) => vec![name],
        Contexts::Number(name) => vec![name.to_string()],
        Contexts::Several(names) => names,
    }))
}

impl GitSettings {
    fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: token_file, user, ssh_key, known_hosts, ca_file, timeout)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Table,
    Json,
    Markdown,
    Junit,
    Sarif,
    Prometheus,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FailOn {
    Fail,
    Warn,
    Unknown,
    New,
    Never,
}

#[derive(Debug, Clone, Copy, Default, ValueEnum, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Debug, Clone, Copy, Default, ValueEnum, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}
