//! `keelwatch comment`: one comment for each cluster on a pull request, kept current.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use jiff::Timestamp;
use keelwatch_input::files::read_document;
use keelwatch_report::Filter;
use keelwatch_results::{ClusterStatus, Run, Severity, pipeline};

use crate::{
    gate::Gate,
    output,
    pull_request::{Comment, PullRequest},
    reading::{self, Stored, read_runs_file},
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

#[derive(Args)]
pub struct CommentArgs {
    /// The pull request's number [default: from the CI's variables]
    #[arg(long, env = "KEELWATCH_PR", value_name = "N")]
    pr: Option<u64>,

    /// Results that `-o json` printed, in place of the repo's latest; - is stdin
    #[arg(long, value_name = "FILE")]
    from: Vec<PathBuf>,

    /// Results to show as advice, which never fails anything
    #[arg(long, value_name = "FILE")]
    advice: Vec<PathBuf>,

    /// The log of a step that did not finish, which is a failure. The step is named after the file
    #[arg(long, value_name = "LOG")]
    failed_step: Vec<PathBuf>,

    /// The log of an advisory step that did not finish
    #[arg(long, value_name = "LOG")]
    failed_advice: Vec<PathBuf>,

    /// Also set a commit status for each cluster, which fails at the --fail-on level
    #[arg(long)]
    status: bool,

    /// The commit that gets the status [default: from the CI's variables, or the pull request's head]
    #[arg(long, env = "KEELWATCH_COMMIT", value_name = "SHA")]
    commit: Option<String>,

    /// Print the comments, and contact no forge
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: &CommentArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let work = async {
        let pull_request = match args.dry_run {
            true => None,
            false => Some(PullRequest::find(args.pr, args.commit.clone(), settings).await?),
        };
        let statuses = read(args, settings, storage).await?;
        let advice = runs_from_files(&args.advice, &args.failed_advice, Severity::Unknown, settings)?;
        let advice = reading::statuses_of(&advice, Default::default(), settings);
        let comments = Vec::from_iter(
            statuses.iter().map(|cluster_status| Comment::on(cluster_status, &advice, settings)),
        );
        let mut default_level = FailOn::Never;
        match &pull_request {
            Some(pull_request) => {
                let is_posted = pull_request.publish(&comments, args.status, settings).await?;
                // The exit code must then take the place of the status.
                if args.status && !is_posted {
                    default_level = FailOn::Fail;
                }
            }
            None => output::print(&Vec::from_iter(comments.into_iter().map(|one| one.body)).join("\n"))?,
        }
        Ok(Gate::after(&statuses, settings.fail_on.unwrap_or(default_level)))
    };
    Shutdown::listen()?.interrupt(work).await
}

async fn read(args: &CommentArgs, settings: &Settings, storage: &Storage) -> Result<Vec<ClusterStatus>> {
    if args.from.is_empty() && args.failed_step.is_empty() {
        return Ok(Stored::read(Filter::default(), settings, storage).await?.statuses);
    }
    let runs = runs_from_files(&args.from, &args.failed_step, Severity::Fail, settings)?;
    ensure!(!runs.is_empty(), "--from has no results for the cluster that --cluster names");
    let mut clusters: Vec<_> = runs.iter().map(|run| run.cluster.clone()).collect();
    clusters.sort();
    clusters.dedup();
    Ok(reading::statuses_of(&runs, reading::baselines(clusters, settings, storage).await?, settings))
}

/// The runs in `files`, and one more that has a finding for each log of a failed step.
fn runs_from_files(
    files: &[PathBuf],
    logs: &[PathBuf],
    severity: Severity,
    settings: &Settings,
) -> Result<Vec<Run>> {
    let mut runs = files.iter().map(|file| read_runs_file(file)).collect::<Result<Vec<_>>>()?.concat();
    runs.retain(|run| settings.cluster.as_deref().is_none_or(|only| *only == run.cluster));
    if !logs.is_empty() {
        let cluster =
            settings.cluster.as_deref().context("name the cluster of a failed step with --cluster")?;
        // A step that never started has no log, and the comment must still be posted.
        let finding = |log: &PathBuf| {
            let text = String::from_utf8_lossy(&read_document(log).unwrap_or_default()).into_owned();
            pipeline::failed_step(&log.file_stem().unwrap_or_default().to_string_lossy(), &text, severity)
        };
        let outcome = pipeline::outcome(logs.iter().map(finding).collect(), Timestamp::now());
        runs.push(Run::new(cluster.clone(), None, outcome, 0));
    }
    Ok(runs)
}
