//! The commands. Flags that the config file also has are in `settings`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand, ValueEnum, builder::NonEmptyStringValueParser};
use keelwatch_input::{Parsed, Span};
use keelwatch_network::NetworkSettings;
use keelwatch_results::Name;

use crate::{
    audits::{self, AuditFlags},
    commands::{
        agent::AgentArgs, check::CheckArgs, comment::CommentArgs, deploy::DeployArgs, diff::DiffArgs,
        image::ImageCommand, init::InitArgs, mesh::MeshCommand, on_node, query::QueryArgs,
        report::ReportArgs, rescue::RescueArgs, review::ReviewArgs, rotate::RotateCommand,
        stages::StagesCommand,
    },
    settings::{
        self, AgentSettings, AlertSettings, CheckSettings, ForgeSettings, PruneSettings, ReportSettings,
        ReviewSettings, Settings, WatchSettings,
    },
};

const EXIT_CODES: &str = "Exit codes: 0 passed; 1 findings at the --fail-on level; 2 could not run, or could not store the result.";

/// Audits the foundations of a Kubernetes cluster and keeps the results in Git.
#[derive(Parser)]
#[command(name = "keelwatch", version, after_help = EXIT_CODES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,

    /// YAML file of settings. Flags and KEELWATCH_* variables override it
    #[arg(long, global = true, env = "KEELWATCH_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,

    #[command(flatten)]
    pub flags: Settings,
}

#[derive(Subcommand)]
pub enum Command {
    /// Try keelwatch with no cluster: real agents and planted faults on loopback
    Demo,
    /// Run audits, print the results and commit them
    #[command(after_help = EXIT_CODES)]
    Audit {
        /// The audits to run [default: all]
        #[arg(value_parser = audits::name_parser())]
        audits: Vec<String>,

        /// Audit these files and folders in place of a cluster; - is stdin
        #[arg(short, long = "file", value_name = "PATH")]
        files: Vec<PathBuf>,

        /// Audit the cluster of every context in the kubeconfig, side by side
        #[arg(long, conflicts_with = "files")]
        all_contexts: bool,

        /// Exit 0 whatever is found, and store this reason
        #[arg(long = "override", value_name = "REASON", value_parser = NonEmptyStringValueParser::new(), conflicts_with = "files")]
        override_reason: Option<String>,

        #[command(flatten)]
        flags: Box<AuditFlags>,

        #[command(flatten, next_help_heading = "Agents")]
        agents: Box<AgentSettings>,

        #[command(flatten, next_help_heading = "Alerts")]
        alerts: AlertSettings,
    },
    /// Probe the network without a break, and report each incident as it begins and ends
    #[command(after_help = EXIT_CODES)]
    Watch {
        #[command(flatten)]
        watch: WatchSettings,

        #[command(flatten, next_help_heading = "Probes")]
        network: Box<NetworkSettings>,

        #[command(flatten, next_help_heading = "Agents")]
        agents: Box<AgentSettings>,

        #[command(flatten, next_help_heading = "Alerts")]
        alerts: AlertSettings,
    },
    /// Add keelwatch to an existing repo, or upgrade its files there
    Init(InitArgs),
    /// Push keelwatch's image to a registry
    #[command(subcommand)]
    Image(ImageCommand),
    /// Audit a repo's manifests, and fail on what a change makes new or worse
    #[command(
        after_help = "Exit codes: 0 nothing is new or worse; 1 something is, or cannot be rendered; 2 could not run."
    )]
    Check {
        #[command(flatten)]
        args: CheckArgs,

        #[command(flatten, next_help_heading = "Rendering")]
        check: CheckSettings,

        #[command(flatten, next_help_heading = "Forge")]
        forge: ForgeSettings,
    },
    /// Run a deploy command between two audits of the cluster
    #[command(after_help = EXIT_CODES)]
    Deploy {
        #[command(flatten)]
        args: DeployArgs,

        #[command(flatten, next_help_heading = "Rendering")]
        check: CheckSettings,
    },
    /// Render the results repo as a static site, and print each cluster's status
    Report {
        #[command(flatten)]
        args: ReportArgs,

        #[command(flatten)]
        report: ReportSettings,
    },
    /// Compare the findings of two runs, files or Git revisions
    Diff(DiffArgs),
    /// Keep one comment for each cluster current on a pull request
    Comment {
        #[command(flatten)]
        args: CommentArgs,

        #[command(flatten)]
        report: ReportSettings,

        #[command(flatten, next_help_heading = "Forge")]
        forge: ForgeSettings,
    },
    /// Keep a pull request open in the results repo while findings differ from the accepted baseline
    Review {
        #[command(flatten)]
        args: ReviewArgs,

        #[command(flatten)]
        review: ReviewSettings,

        #[command(flatten)]
        report: ReportSettings,

        #[command(flatten, next_help_heading = "Forge")]
        forge: ForgeSettings,
    },
    /// Run, draw or export a plan of ordered stages
    #[command(subcommand)]
    Stages(StagesCommand),
    /// Renew or rotate a kubeadm cluster's credentials, in stages that can be resumed and rolled back
    #[command(subcommand)]
    Rotate(RotateCommand),
    /// Bring back a kubeadm cluster whose certificates have expired
    Rescue(RescueArgs),
    /// Make Linkerd's trust anchor, or restart workloads to pick up changes to the mesh
    #[command(subcommand)]
    Mesh(MeshCommand),
    /// List the probes of stored network sweeps
    Query(QueryArgs),
    /// Answer peers and probe them, on a plain host or in a pod
    Agent(AgentArgs),
    #[command(hide = true)]
    OnNode { task: on_node::TaskName },
    /// Print what a finding code means and what to do about it
    Explain {
        /// Such as clock.node-skew [default: list the codes]
        code: Option<String>,
    },
    /// Work with stored results
    #[command(subcommand)]
    Results(ResultsCommand),
    /// Work with the config file
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
pub enum ResultsCommand {
    /// Store the findings of your own check: keelwatch's JSON, SARIF, JUnit or `linkerd check -o json`
    Add {
        /// - is stdin
        file: PathBuf,

        /// The check's name, which is the first part of its findings' codes
        #[arg(long, value_name = "NAME")]
        job: Name,

        #[command(flatten, next_help_heading = "Alerts")]
        alerts: Box<AlertSettings>,
    },
    /// Turn the output of `nwpdcli collect` into results, one for each hour
    ImportNwpd { dir: PathBuf },
    /// Thin out old runs, keeping every change in the findings
    Prune {
        /// Say what would go, and change nothing
        #[arg(long)]
        dry_run: bool,

        #[command(flatten)]
        prune: PruneSettings,
    },
    /// Record in the cluster that a deploy or a rotation begins, so that findings which follow it say so
    RecordChange {
        kind: RecordedChange,

        /// The commit, or the rotation's name
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        name: String,
    },
    /// Print the JSON Schema of a result
    Schema,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum RecordedChange {
    Deploy,
    Rotation,
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Print a config file with every key, explained
    Default,
    /// Check a config file
    Check {
        /// [default: the one given with --config]
        file: Option<PathBuf>,
    },
    /// Print the JSON Schema of the config file
    Schema,
    /// Print the list of audits that the chart reads
    #[command(hide = true)]
    Audits,
    /// Print the manual's page of flags
    #[command(hide = true)]
    Flags,
}

impl Cli {
    /// Flags and variables, over the config file.
    pub fn settings(&self) -> Result<Settings> {
        let mut given = self.flags.clone();
        match &self.command {
            Command::Audit { flags, agents, alerts, .. } => {
                flags.copy_into(&mut given);
                given.agents = *agents.clone();
                given.alerts = alerts.clone();
            }
            Command::Watch { watch, network, agents, alerts } => {
                given.network = *network.clone();
                // In the config file, `network.duration` is that of a sweep.
                let duration = network.duration.map(|Parsed(span)| Parsed(Span(span.0)));
                given.watch = WatchSettings { duration, ..watch.clone() };
                given.agents = *agents.clone();
                given.alerts = alerts.clone();
            }
            Command::Check { check, forge, .. } => {
                given.check = check.clone();
                given.forge = forge.clone();
            }
            Command::Deploy { check, .. } => given.check = check.clone(),
            Command::Results(ResultsCommand::Add { alerts, .. }) => given.alerts = *alerts.clone(),
            Command::Rotate(command) => given.agents = command.agents().cloned().unwrap_or_default(),
            Command::Report { report, .. } => given.report = report.clone(),
            Command::Comment { report, forge, .. } => {
                (given.report, given.forge) = (report.clone(), forge.clone())
            }
            Command::Review { review, report, forge, .. } => {
                given.review = review.clone();
                given.report = report.clone();
                given.forge = forge.clone();
            }
            Command::Results(ResultsCommand::Prune { prune, .. }) => given.prune = prune.clone(),
            _ => {}
        }
        given.report.url = given.report.url.or(given.alerts.report_url.clone());
        let is_of_files = matches!(&self.command, Command::Audit { files, .. } if !files.is_empty());
        let mut settings = match &self.config {
            Some(file) => given.or(settings::load(file)?),
            None => given,
        };
        // Auditing a file must not create a repo beside it.
        if is_of_files && settings.results.is_none() {
            settings.no_store = Some(true);
        }
        let takes_several = matches!(&self.command, Command::Audit { .. } | Command::Config(_));
        let is_given_here = self.flags.context.is_some();
        let uses_cluster =
            !matches!(&self.command, Command::Report { .. } | Command::Diff(_) | Command::Query(_));
        ensure!(
            settings.contexts().len() <= 1 || takes_several || !is_given_here && !uses_cluster,
            "only `keelwatch audit` takes several contexts: choose one with --context"
        );
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    /// clap would give the value of either flag to both.
    #[test]
    fn no_command_has_an_argument_with_the_id_of_a_global_flag() {
        fn ids(command: &clap::Command) -> Vec<clap::Id> {
            command
                .get_arguments()
                .map(|argument| argument.get_id().clone())
                .chain(command.get_subcommands().flat_map(ids))
                .collect()
        }
        let top = Cli::command();
        let is_global = |id: &clap::Id| top.get_arguments().any(|global| global.get_id() == id);
        assert_eq!(Vec::from_iter(top.get_subcommands().flat_map(ids).filter(is_global)), [""; 0]);
    }

    #[test]
    fn the_manuals_page_of_flags_is_current() {
        Cli::command().debug_assert();
        assert!(crate::reference::page() == include_str!("../../../docs/flags.md"), "run ci/schemas");
    }
}
