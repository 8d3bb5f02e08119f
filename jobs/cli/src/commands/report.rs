//! `keelwatch report`: the results repo as a static site.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use keelwatch_report::{Filter, Unreadable, render_site};
use keelwatch_results::Status;

use super::window::WindowArgs;
use crate::{
    files,
    gate::Gate,
    output,
    reading::Stored,
    settings::{FailOn, Format, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

/// Lists what was written, so that the next report can remove what it no longer has, and nothing else.
const MANIFEST: &str = ".keelwatch-files";

#[derive(Args)]
pub struct ReportArgs {
    /// The folder to write; the entry page is DIR/index.html
    #[arg(long, env = "KEELWATCH_OUT", value_name = "DIR", default_value = "keelwatch-report")]
    out: PathBuf,

    #[command(flatten)]
    window: WindowArgs,
}

pub async fn run(args: &ReportArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let stored =
        Shutdown::listen()?.interrupt(write(&args.out, args.window.filter()?, settings, storage)).await?;
    output::print_statuses(&stored.statuses, settings)?;
    if settings.output.unwrap_or_default() == Format::Table {
        output::print_aggregates(&stored)?;
    }
    tracing::info!("Wrote {}", args.out.join("index.html").display());

    let fail_on = settings.fail_on.unwrap_or(FailOn::Never);
    let is_incomplete = !stored.skipped.is_empty() && fail_on.is_reached_at(Status::Unknown);
    Ok(if is_incomplete { Gate::Closed } else { Gate::after(&stored.statuses, fail_on) })
}

pub async fn write(out: &Path, filter: Filter, settings: &Settings, storage: &Storage) -> Result<Stored> {
    let as_of = filter.until.map_or(Timestamp::now(), |until| until.min(Timestamp::now()));
    let stored = Stored::read(filter, settings, storage).await?;
    let unreadable =
        stored.skipped.iter().map(|file| Unreadable { path: file.path.clone(), reason: file.reason.clone() });
    let mut written = Vec::new();
    render_site(&stored.archive, &stored.statuses, &Vec::from_iter(unreadable), as_of, |path, content| {
        written.push(path.to_owned());
        files::replace(&out.join(path), content)
    })?;
    remove_outdated(out, &written)?;
    Ok(stored)
}

/// A page of a cluster that has gone would keep showing its last verdict.
fn remove_outdated(out: &Path, written: &[String]) -> Result<()> {
    let earlier = fs::read_to_string(out.join(MANIFEST)).unwrap_or_default();
    let is_ours = |path: &&Path| {
        path.starts_with("clusters") && path.components().all(|part| matches!(part, Component::Normal(_)))
    };
    for path in
        earlier.lines().filter(|path| !written.iter().any(|kept| kept == path)).map(Path::new).filter(is_ours)
    {
        // It may be gone already, and its folder stays while anything else is in it.
        let _ = fs::remove_file(out.join(path));
        let _ = path.parent().map(|folder| fs::remove_dir(out.join(folder)));
    }
    files::replace(&out.join(MANIFEST), &(written.join("\n") + "\n"))
}
