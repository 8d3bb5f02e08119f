//! `keelwatch stages`: run, draw or export a plan.

pub mod dismiss;
mod lock;
mod record;
mod run;

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use clap::{Args, Subcommand, ValueEnum, builder::NonEmptyStringValueParser};
use keelwatch_input::{ObjectName, files::read_text};
use keelwatch_results::{Name, to_reviewable_json};
use keelwatch_stages::{Command, Plan, argo, journal, parse_plan};
pub use run::run;

use crate::settings::Settings;

#[derive(Subcommand)]
pub enum StagesCommand {
    /// Run a plan, or continue it from its journal
    Run(RunArgs),
    /// Check a plan, and print its graph as Mermaid
    Graph { plan: PathBuf },
    /// Print a plan as an Argo Workflow
    Argo(ArgoArgs),
    /// Give up an unfinished run, so that it no longer counts against its cluster
    Dismiss {
        run: Name,

        /// Why, for the record
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        reason: String,
    },
    /// Print the JSON Schema of a plan
    Schema,
}

#[derive(Args)]
pub struct RunArgs {
    plan: PathBuf,

    /// The journal to write and to continue from [default: the plan's last run if that is unfinished, or a new one]
    #[arg(long, value_name = "NAME")]
    run_id: Option<Name>,

    /// Where steps run
    #[arg(long, value_name = "KIND", default_value = "local")]
    executor: ExecutorKind,

    /// How many tries may run at once [default: the plan's]
    #[arg(long, value_name = "N")]
    parallelism: Option<NonZeroUsize>,

    /// Let this stage start; it may be repeated
    #[arg(long, value_name = "STAGE", value_delimiter = ',', conflicts_with = "undo")]
    approve: Vec<String>,

    /// Run the undo of each step that finished, in reverse order
    #[arg(long)]
    undo: bool,

    /// Continue although the plan has changed since the run began; finished steps are still not repeated
    #[arg(long)]
    accept_changed_plan: bool,

    /// Undo the recorded steps, although the runner was killed and may have finished others
    #[arg(long, requires = "undo")]
    accept_unknown_steps: bool,
}

#[derive(Args)]
pub struct ArgoArgs {
    plan: PathBuf,

    /// Print the ServiceAccount and roles that the Workflow needs in the namespace of -n, and not the Workflow
    #[arg(long)]
    rbac: bool,

    /// For the stages that name none
    #[arg(long, value_name = "NAME", default_value = "keelwatch-stages")]
    service_account: ObjectName,

    /// An image with kubectl, which lists the nodes of withNodes
    #[arg(long, value_name = "REF", default_value = "registry.k8s.io/kubectl:v1.34.0")]
    kubectl_image: String,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ExecutorKind {
    /// As processes on this machine
    Local,
    /// As Jobs in the namespace that -n names
    Kubernetes,
}

pub fn graph(file: &Path) -> Result<String> {
    Ok(keelwatch_report::stages::mermaid(&journal::blank(&load(file)?, "")))
}

pub fn to_argo(args: &ArgoArgs, settings: &Settings) -> Result<String> {
    let plan = load(&args.plan)?;
    let service_account = &args.service_account.to_string();
    if args.rbac {
        let namespace = settings.namespace.as_ref().context("name the Workflow's namespace with -n")?;
        return Ok(to_reviewable_json(&argo::rbac(&plan, service_account, &namespace.to_string())));
    }
    let options = argo::Options {
        image: settings.image.as_deref(),
        service_account,
        kubectl_image: &args.kubectl_image,
    };
    let workflow = argo::workflow(&plan, &options);
    Ok(to_reviewable_json(&workflow.map_err(|problem| anyhow!("{}: {problem}", args.plan.display()))?))
}

fn load(file: &Path) -> Result<Plan<Command>> {
    parse_plan(&read_text(file)?).map_err(|problem| anyhow!("{}{problem}", file.display()))
}
