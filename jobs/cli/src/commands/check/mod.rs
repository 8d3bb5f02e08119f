//! `keelwatch check`: what a change to a repo's manifests makes new or worse.

mod live;
pub mod sides;

use std::{collections::BTreeSet, path::PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use jiff::Timestamp;
use keelwatch_input::Parsed;
use keelwatch_manifests::Rendered;
use keelwatch_pipelines::{
    git::WorkTree,
    release::{self, Release},
    verdict::{self, Verdict},
};
use keelwatch_report::terminal;
use keelwatch_results::{ClusterStatus, Finding, Name, Outcome, Run, Severity, pipeline, text::count};

use self::sides::AuditedSide;
use crate::{
    forge::{self, Hints},
    gate::Gate,
    logging, output,
    pull_request::{Comment, PullRequest, write_step_summary},
    reading,
    settings::{FailOn, Format, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

/// The name of the comment and the status, for a repo with no release of keelwatch.
const DEFAULT_NAME: &str = "manifests";

#[derive(Args)]
pub struct CheckArgs {
    /// Where to look for manifests [default: the whole repo]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// Compare with the merge base of HEAD and this [default: the pull request's target, or the default branch]
    #[arg(long, env = "KEELWATCH_BASE", value_name = "REF")]
    base: Option<String>,

    /// The pull request to comment on [default: from the CI's variables]
    #[arg(long, env = "KEELWATCH_PR", value_name = "N")]
    pr: Option<u64>,

    /// The commit that gets the status [default: from the CI's variables, or the pull request's head]
    #[arg(long, env = "KEELWATCH_COMMIT", value_name = "SHA")]
    commit: Option<String>,

    /// Also read the cluster, for its namespaces and for advice [default: for a pull request, if there is a kubeconfig]
    #[arg(long, env = "KEELWATCH_LIVE", value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    live: Option<bool>,

    /// Print the comment, and contact no forge
    #[arg(long)]
    dry_run: bool,
}

/// The problems that do not count against the change.
#[derive(Default)]
struct Advice {
    findings: Vec<Finding>,
    runs: Vec<Run>,
}

struct Judged {
    cluster_status: ClusterStatus,
    advice: Vec<ClusterStatus>,
    base_name: String,
}

pub async fn run(args: &CheckArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let work = async {
        let hints = Hints::from_ci();
        let is_for_pull_request = args.pr.or(hints.pull).is_some();
        let judged =
            judge(args, hints.base_branch.as_deref(), is_for_pull_request, settings, storage).await?;
        logging::end_progress();
        let level = settings.fail_on.unwrap_or(FailOn::New);
        let cluster_status = &judged.cluster_status;
        let mut new = cluster_status.open().filter(|item| cluster_status.is_new(item));
        let passes = !new.any(|item| level.is_reached_at(item.status()));

        let settings = &Settings { fail_on: Some(FailOn::New), ..settings.clone() };
        let comments = [Comment::on(cluster_status, &judged.advice, settings).with_verdict(passes)];
        match args.dry_run || settings.output == Some(Format::Markdown) {
            true => output::print(&comments[0].body)?,
            false => print(&judged, settings)?,
        }
        if is_for_pull_request && !args.dry_run {
            publish(&comments, args, settings).await?;
        }
        Ok(Gate::closed_if(!passes))
    };
    Shutdown::listen()?.interrupt(work).await
}

async fn judge(
    args: &CheckArgs,
    target: Option<&str>,
    is_for_pull_request: bool,
    settings: &Settings,
    storage: &Storage,
) -> Result<Judged> {
    let tree = WorkTree::around(".".as_ref()).await?;
    let options = sides::options(&args.paths, &tree, settings)?;
    let mut advice = Advice::default();
    let base_name = match args.base.as_deref().or(target) {
        Some(name) => name.to_owned(),
        None => tree.default_branch().await.context("name the branch to compare with in --base")?,
    };
    // A pull request still gets its verdict without a base, with every finding counted as new.
    let base_commit = match merge_base(&tree, &base_name, is_for_pull_request).await {
        Err(error) if !is_for_pull_request => return Err(error),
        found => advice.note("fetch-base", found),
    };
    let has_kubeconfig = !settings.connect_options().files().is_empty();
    let mut context = None;
    if args.live.unwrap_or(is_for_pull_request && has_kubeconfig) {
        context = advice.note("connect", live::context(settings).await);
    }
    let given = context.as_ref().map(|(_, objects)| Rendered::new("cluster", objects.clone()));

    let (base, head) =
        sides::audit_both(&tree, base_commit.as_deref(), &options, given.as_ref(), settings).await?;
    let base = advice.note("render-base", base).unwrap_or_default();
    let mut changed = BTreeSet::new();
    if let Some(commit) = &base_commit {
        changed = tree.changed_since(commit).await?;
    }

    let own = |side: &'_ AuditedSide| {
        release::auditing(&side.releases, settings.cluster.as_deref().map(Name::as_str)).cloned()
    };
    let release = own(&head).or(own(&base));
    let name = settings.cluster.as_deref().cloned();
    let name =
        name.unwrap_or(Name::resembling(release.as_ref().and_then(Release::cluster).unwrap_or(DEFAULT_NAME)));
    let with_chart = &Settings {
        cluster: Some(Parsed(name.clone())),
        ..sides::with_chart(settings, release.as_ref()).unwrap_or(settings.clone())
    };
    if let Some((cluster, _)) = &context {
        advice.add_live(cluster, [&base, &head], with_chart, storage).await;
    }

    let (mut failures, unrendered) = head.failures_since(&base);
    let Verdict { mut outcomes, baseline } =
        verdict::compare(&base.environments, &head.environments, &changed);
    outcomes.iter_mut().for_each(|outcome| outcome.skipped.extend(unrendered.iter().cloned()));
    advice.findings.extend(base.failure_advice(&head));
    advice.findings.extend(verdict::unjudged(
        outcomes.iter().flat_map(|it| &it.skipped).chain(&unrendered),
        &base.environments,
        &changed,
    ));
    failures.extend(sides::nothing_judged(&head, &outcomes, &unrendered).filter(|_| failures.is_empty()));
    advice.findings.extend(head.only_keelwatch().filter(|_| failures.is_empty()));
    failures.iter_mut().for_each(|finding| with_chart.waivers().mark(finding, &name, Timestamp::now()));
    outcomes.extend((!failures.is_empty()).then(|| pipeline::outcome(failures, Timestamp::now())));

    // Each environment's own waivers have been applied.
    let unwaived = &Settings { waivers: None, ..settings.clone() };
    let as_run = |outcome: Outcome| Run::new(name.clone(), None, outcome, fastrand::u16(..));
    let runs = Vec::from_iter(outcomes.into_iter().map(as_run));
    let statuses = reading::statuses_of(&runs, [(name.clone(), baseline)].into(), unwaived);
    let Advice { findings, mut runs } = advice;
    runs.extend((!findings.is_empty()).then(|| as_run(pipeline::outcome(findings, Timestamp::now()))));
    Ok(Judged {
        cluster_status: statuses.into_iter().next().context("nothing was judged")?,
        advice: reading::statuses_of(&runs, Default::default(), with_chart),
        base_name,
    })
}

/// A pipeline's clone is often shallow, and its own branches may be stale.
async fn merge_base(tree: &WorkTree, name: &str, is_for_pull_request: bool) -> Result<String> {
    let mut names = [name.to_owned(), format!("origin/{name}")];
    if is_for_pull_request {
        names.reverse();
    }
    match tree.merge_base(&names).await {
        Err(_) if is_for_pull_request => {
            tree.fetch(name.trim_start_matches("origin/")).await?;
            tree.merge_base(&names).await
        }
        found => found,
    }
}

async fn publish(comments: &[Comment<'_>], args: &CheckArgs, settings: &Settings) -> Result<()> {
    if args.pr.is_none() && !forge::has_credentials(settings) {
        tracing::warn!("Nothing is posted, because KEELWATCH_FORGE_TOKEN is not set");
        write_step_summary(comments);
        return Ok(());
    }
    PullRequest::find(args.pr, args.commit.clone(), settings)
        .await?
        .publish(comments, true, settings)
        .await
        .map(drop)
}

fn print(Judged { cluster_status, advice, base_name }: &Judged, settings: &Settings) -> Result<()> {
    if settings.output.unwrap_or_default() != Format::Table {
        return output::print_runs(&cluster_status.runs, std::slice::from_ref(cluster_status), settings);
    }
    let is_new =
        |finding: &Finding| cluster_status.baseline.as_ref().is_some_and(|baseline| baseline.lacks(finding));
    let only = |run: &Run, is_wanted: &dyn Fn(&Finding) -> bool| {
        run.with_findings(run.findings.iter().filter(|it| is_wanted(it)).cloned().collect())
    };
    let all = || cluster_status.runs.iter().flat_map(|run| &run.findings).filter(|finding| finding.counts());
    let new = all().filter(|finding| is_new(finding)).count();
    let mut parts =
        Vec::from_iter(cluster_status.runs.iter().map(|run| terminal::verdict(&only(run, &is_new))));
    let advice = advice.iter().flat_map(|it| &it.runs).map(|run| match run.procedure() {
        Some(_) => terminal::described(run),
        None => {
            terminal::verdict(&Run { judged: Vec::new(), skipped: Vec::new(), ..only(run, &Finding::counts) })
        }
    });
    let advice = String::from_iter(advice);
    parts.extend((!advice.is_empty()).then(|| format!("Advice, which does not fail the check:\n{advice}")));
    let known = match all().count() - new {
        0 => String::new(),
        known => format!(" Not shown: {} that it already has.", count(known, "finding")),
    };
    parts.push(format!("{} since {base_name}.{known}\n", count(new, "new or worse finding")));
    output::print(&parts.join("\n"))
}

impl Advice {
    fn note<T>(&mut self, step: &str, result: Result<T>) -> Option<T> {
        let note = |error: &anyhow::Error| {
            self.findings.push(pipeline::failed_step(step, &format!("{error:#}"), Severity::Unknown))
        };
        result.inspect_err(note).ok()
    }
}
