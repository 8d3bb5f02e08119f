//! The interface that every audit implements. docs/architecture.md has the recipe for a new one.
//!
//! An audit implements it on its settings: the struct that holds its flags and its section of the config file.

use std::path::PathBuf;

use anyhow::{Result, bail};
pub use async_trait::async_trait;
use jiff::Timestamp;
use keelwatch_kube::Cluster;
pub use keelwatch_manifests::Input;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{DataSchema, Outcome};

#[async_trait(?Send)]
pub trait Audit {
    fn about(&self) -> About;

    /// Whether these settings make it start a Job on each node, which needs keelwatch's image.
    fn node_jobs(&self) -> NodeJobs {
        NodeJobs::None
    }

    /// Reads the files that the settings name, so that a mistake is reported before any audit starts.
    fn check_settings(&self, _shared: &SharedSettings) -> Result<()> {
        Ok(())
    }

    /// `fleet` is given if `node_jobs` asks for one. The caller removes it, even if this is cancelled.
    async fn audit_cluster(
        &self,
        cluster: &Cluster,
        fleet: Option<&Fleet>,
        context: &Context,
    ) -> Result<Outcome>;

    /// Audits the files of `-f`, if `About::reads_files` is set.
    /// It returns `None` if the user did not name this audit, and the files hold nothing of its kind.
    async fn audit_files(
        &self,
        _files: &Input,
        _is_named: bool,
        _context: &Context,
    ) -> Result<Option<Outcome>> {
        bail!("the {} audit cannot read files", self.about().name())
    }

    /// Whether these settings point it at something other than a cluster, such as plain hosts.
    fn standalone(&self, _is_named_alone: bool, _shared: &SharedSettings) -> Option<Standalone> {
        None
    }

    async fn audit_standalone(&self, _context: &Context) -> Result<Outcome> {
        bail!("the {} audit needs a cluster", self.about().name())
    }
}

/// What the CLI, the schemas, the chart and the pipelines need to know about an audit.
#[derive(Clone, Copy)]
pub struct About {
    /// Its job name is the audit's name: on the command line, in the config file, in the chart and in its codes.
    pub data: DataSchema,
    /// One line for `keelwatch audit --help`.
    pub summary: &'static str,
    /// The heading above its flags.
    pub heading: &'static str,
    /// Its section of `keelwatch config default`.
    pub default_config: &'static str,
    /// The rules of its ClusterRole with default settings, as YAML.
    pub cluster_rules: &'static str,
    pub reads_files: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NodeJobs {
    None,
    /// This flag asked for them.
    ForFlag(&'static str),
    /// The audit cannot run without them.
    Always,
}

/// An audit of something other than a cluster.
pub struct Standalone {
    /// The flag that asked for it.
    pub flag: &'static str,
    /// The folder of its results, unless `--cluster` names another.
    pub default_name: &'static str,
}

/// The settings that more than one audit reads.
#[derive(Debug, Clone, Default)]
pub struct SharedSettings {
    pub node_selector: Option<String>,
    /// From `--namespace`.
    pub namespace: Option<String>,
    pub linkerd_namespace: String,
    /// The day on which to judge certificates, in place of today.
    pub at: Option<Timestamp>,
    pub agent_port: u16,
    pub agent_token_file: Option<PathBuf>,
    /// A flag, a kubeconfig or the pod's ServiceAccount names a cluster.
    pub has_cluster: bool,
}

pub struct Context {
    pub shared: SharedSettings,
    /// It is given a short description of each new step.
    pub progress: fn(&str),
}

impl About {
    pub fn name(&self) -> &'static str {
        self.data.job
    }
}
