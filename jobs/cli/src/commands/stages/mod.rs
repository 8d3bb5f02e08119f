//! `keelwatch stages`: run, draw or export a plan.

mod lock;
mod record;
mod run;

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use clap::{Args, Subcommand, ValueEnum};
use keelwatch_input::files::read_text;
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
    Argo { plan: PathBuf },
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

pub fn to_argo(file: &Path, settings: &Settings) -> Result<String> {
    let workflow = argo::workflow(&load(file)?, settings.image.as_deref());
    Ok(to_reviewable_json(&workflow.map_err(|problem| anyhow!("{}: {problem}", file.display()))?))
}

fn load(file: &Path) -> Result<Plan<Command>> {
    parse_plan(&read_text(file)?).map_err(|problem| anyhow!("{}{problem}", file.display()))
}
