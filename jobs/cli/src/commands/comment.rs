//! `keelwatch comment`: one comment for each cluster on a pull request, kept current.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use jiff::Timestamp;
use keelwatch_forge::{CommitStatus, Forge, Marker, Posted, keep_current};
use keelwatch_input::files::read_document;
use keelwatch_report::{Filter, markdown::Summary};
use keelwatch_results::{ClusterStatus, Run, Severity, pipeline};
use keelwatch_review::marked;

use crate::{
    forge::{self, Hints},
    gate::Gate,
    output,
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

struct Comment<'a> {
    cluster_status: &'a ClusterStatus,
    marker: Marker,
    body: String,
}

/// Where the comments go.
struct PullRequest {
    forge: Forge,
    pull: u64,
    commit: Option<String>,
}

pub async fn run(args: &CommentArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let pull_request = (!args.dry_run).then(|| PullRequest::find(args, settings)).transpose()?;
    let work = async {
        let statuses = read(args, settings, storage).await?;
        let advice = runs_from_files(&args.advice, &args.failed_advice, Severity::Unknown, settings)?;
        let advice = reading::statuses_of(&advice, Default::default(), settings);
        let comments = Vec::from_iter(
            statuses.iter().map(|cluster_status| Comment::on(cluster_status, &advice, settings)),
        );
        match &pull_request {
            Some(pull_request) => pull_request.post_all(&comments, args.status, settings).await?,
            None => output::print(&Vec::from_iter(comments.into_iter().map(|one| one.body)).join("\n"))?,
        }
        Ok(Gate::after(&statuses, settings.fail_on.unwrap_or(FailOn::Never)))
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

impl<'a> Comment<'a> {
    fn on(cluster_status: &'a ClusterStatus, advice: &[ClusterStatus], settings: &Settings) -> Self {
        let report_url = settings.report.url.as_ref().map(|url| url.as_str());
        let mut summary = match settings.fail_on {
            Some(FailOn::New) => Summary::of_what_is_new(cluster_status, report_url),
            _ => Summary::of(cluster_status, report_url),
        };
        advice
            .iter()
            .filter(|advice| advice.cluster == cluster_status.cluster)
            .for_each(|advice| summary.add_advice(advice));
        let (marker, body) = marked(cluster_status, &summary);
        Self { cluster_status, marker, body }
    }
}

impl PullRequest {
    fn find(args: &CommentArgs, settings: &Settings) -> Result<Self> {
        let hints = Hints::from_ci();
        let repo = hints.repo(settings)?;
        let pull = args.pr.or(hints.pull).context("name the pull request with --pr")?;
        // The CI's commit belongs to the CI's pull request.
        let commit =
            args.commit.clone().or(hints.commit.filter(|_| hints.pull.is_none_or(|own| own == pull)));
        Ok(Self { forge: forge::connect(repo, settings, None)?, pull, commit })
    }

    async fn post_all(&self, comments: &[Comment<'_>], with_status: bool, settings: &Settings) -> Result<()> {
        let author = match &settings.forge.user {
            Some(name) => name.clone(),
            None => self
                .forge
                .own_name()
                .await
                .context("cannot learn whose the forge token is (--forge-user would say)")?,
        };
        let place = format!("pull request {} of {}", self.pull, self.forge.repo().name);
        for Comment { cluster_status, marker, body } in comments {
            let posted = keep_current(&self.forge, self.pull, &author, marker, body).await;
            let posted = posted.with_context(|| format!("cannot comment on {place}"))?;
            let outcome = match posted {
                Posted::Created => "is posted",
                Posted::Updated => "is updated",
                Posted::Unchanged => "is current already",
                Posted::Superseded => "shows a newer run, and is left as it is",
            };
            tracing::info!("The comment for {} on {place} {outcome}", cluster_status.cluster);
            // An older run still sets the status of its own commit, if we know which that is.
            if with_status && (posted != Posted::Superseded || self.commit.is_some()) {
                self.set_status(cluster_status, settings).await.context("cannot set the commit status")?;
            }
        }
        Ok(())
    }

    async fn set_status(&self, cluster_status: &ClusterStatus, settings: &Settings) -> Result<()> {
        let commit = match &self.commit {
            Some(commit) => commit.clone(),
            None => self.forge.head_of(self.pull).await?,
        };
        let status = CommitStatus {
            name: &format!("keelwatch/{}", cluster_status.cluster),
            passes: !settings.fail_on.unwrap_or(FailOn::Fail).is_reached_in(cluster_status),
            description: &cluster_status.tally(),
            url: settings.report.url.as_ref().map(|url| url.as_str()),
        };
        Ok(self.forge.set_status(&commit, &status).await?)
    }
}
