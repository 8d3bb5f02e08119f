//! One module for each command that does more than print.

pub mod agent;
mod audit;
mod batch;
pub mod check;
pub mod comment;
mod demo;
pub mod deploy;
pub mod diff;
mod fleet;
pub mod image;
mod import;
pub mod init;
pub mod mesh;
pub mod on_node;
mod own_check;
mod prune;
pub mod query;
pub mod report;
pub mod rescue;
pub mod review;
pub mod rotate;
pub mod stages;
mod watch;
mod window;

use anyhow::{Context, Result, bail};
use clap::CommandFactory;
use keelwatch_results::{changes::ChangeKind, manual, to_reviewable_json};

use self::{rotate::RotateCommand, stages::StagesCommand};
use crate::{
    args::{Cli, Command, ConfigCommand, RecordedChange, ResultsCommand},
    audits, changes,
    gate::Gate,
    output,
    settings::{self, Settings},
    storage::Storage,
};

pub fn run(cli: &Cli, settings: &Settings) -> Result<Gate> {
    // Storage is opened before the runtime, because libgit2 must be set up while there is one thread.
    let storage = || Storage::open(settings);
    let fleet = || Storage::open_fleet(settings);
    let text = match &cli.command {
        Command::Audit { audits, files, override_reason, all_contexts, .. } => {
            let storage = Storage::open_for_audit(settings)?;
            let contexts = match all_contexts {
                true => settings.connect_options().all_contexts()?,
                false => settings.contexts(),
            };
            if files.is_empty() && (*all_contexts || contexts.len() > 1) {
                return block_on(fleet::run(
                    contexts,
                    audits,
                    override_reason.as_deref(),
                    settings,
                    &storage,
                ));
            }
            return block_on(audit::run(audits, files, override_reason.as_deref(), settings, &storage));
        }
        Command::Watch { .. } => return block_on(watch::run(settings, &Storage::open_for_audit(settings)?)),
        Command::Init(args) => return block_on(init::run(args, settings)),
        Command::Image(command) => return block_on(image::run(command)),
        Command::Check { args, .. } => {
            let settings = &Settings { no_store: Some(true), ..settings.clone() };
            return block_on(check::run(args, settings, &Storage::open_for_audit(settings)?));
        }
        Command::Deploy { args, .. } => return block_on(deploy::run(args, settings, storage()?)),
        Command::Results(ResultsCommand::Add { file, job, .. }) => {
            return block_on(own_check::run(file, job, settings, &Storage::open_for_audit(settings)?));
        }
        Command::Report { args, .. } => return block_on(report::run(args, settings, &fleet()?)),
        Command::Query(args) => return block_on(query::run(args, settings, &fleet()?)),
        Command::Diff(args) => return block_on(diff::run(args, settings, &fleet()?)),
        Command::Comment { args, .. } => return block_on(comment::run(args, settings, &storage()?)),
        Command::Review { args, .. } => return block_on(review::run(args, settings, &storage()?)),
        Command::Results(ResultsCommand::ImportNwpd { dir }) => {
            return block_on(import::run(dir, settings, &storage()?));
        }
        Command::Results(ResultsCommand::Prune { dry_run, .. }) => {
            return block_on(prune::run(*dry_run, settings, &storage()?));
        }
        Command::Results(ResultsCommand::RecordChange { kind, name }) => {
            return block_on(record_change(*kind, name, settings));
        }
        Command::Mesh(command) => return block_on(mesh::run(command, settings)),
        Command::Agent(args) => return block_on(agent::run(args)),
        Command::Demo => {
            let settings = demo::settings(settings);
            return block_on(demo::run(&settings, &Storage::open(&settings)?));
        }
        Command::Stages(StagesCommand::Run(args)) => {
            return block_on(stages::run(args, settings, &storage()?));
        }
        Command::Rescue(args) => return block_on(rescue::run(args, settings)),
        Command::Rotate(RotateCommand::Restore) => rotate::restore()?,
        Command::Rotate(command) => return block_on(rotate::run(command, settings, &storage()?)),
        Command::Stages(StagesCommand::Graph { plan }) => stages::graph(plan)?,
        Command::Stages(StagesCommand::Argo(args)) => stages::to_argo(args, settings)?,
        Command::Stages(StagesCommand::Dismiss { run, reason }) => {
            return block_on(stages::dismiss::run(run, reason, settings, &storage()?));
        }
        Command::Stages(StagesCommand::Schema) => to_reviewable_json(&keelwatch_stages::json_schema()),
        Command::OnNode { task } => return on_node::run(*task),
        Command::Explain { code } => explain(code.as_deref())?,
        Command::Results(ResultsCommand::Schema) => {
            to_reviewable_json(&keelwatch_results::json_schema(audits::all().iter().map(|about| about.data)))
        }
        Command::Config(ConfigCommand::Audits) => to_reviewable_json(&audits::for_the_chart()),
        Command::Config(ConfigCommand::Flags) => crate::reference::page(),
        Command::Config(ConfigCommand::Schema) => to_reviewable_json(&schemars::schema_for!(Settings)),
        Command::Config(ConfigCommand::Default) => settings::default_file(),
        Command::Config(ConfigCommand::Check { file }) => {
            let file = file.as_ref().or(cli.config.as_ref()).context("name the config file to check")?;
            settings::load(file)?;
            format!("{} is valid\n", file.display())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), "keelwatch", &mut script);
            String::from_utf8(script)?
        }
    };
    output::print(&text)?;
    Ok(Gate::Open)
}

fn block_on(command: impl Future<Output = Result<Gate>>) -> Result<Gate> {
    // A sweep holds a connection to every agent, and an agent hundreds to its peers.
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::debug!("cannot raise the limit on open files: {error}");
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(command);
    // A Git call or a name lookup that outlived its deadline must not hold up the exit.
    runtime.shutdown_background();
    result
}

async fn record_change(kind: RecordedChange, name: &str, settings: &Settings) -> Result<Gate> {
    let kind = match kind {
        RecordedChange::Deploy => ChangeKind::Deploy,
        RecordedChange::Rotation => ChangeKind::Rotation,
    };
    tracing::info!("Recorded {}", changes::record(kind, name, settings).await?.describe());
    Ok(Gate::Open)
}

fn explain(code: Option<&str>) -> Result<String> {
    let codes = || manual::sections().map(|(code, _)| code);
    let Some(code) = code else { return Ok(codes().map(|code| format!("{code}\n")).collect()) };
    match (manual::section(code), keelwatch_input::closest(code, codes())) {
        (Some(section), _) => Ok(format!("{code}\n\n{section}\n")),
        (None, Some(near)) => bail!("there is no finding code {code:?}; did you mean {near}?"),
        (None, None) => bail!("there is no finding code {code:?}; `keelwatch explain` lists them"),
    }
}
