//! Renders and audits one side of a change, in a copy of the repo.

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use keelwatch_input::manifests::documents;
use keelwatch_manifests::{Input, Rendered, each_object};
use keelwatch_pipelines::{
    git::WorkTree,
    release::{self, Release, releases_in},
    render::{self, Failure, Options, Side},
    verdict::Audited,
};
use keelwatch_results::{Finding, Location, Name, Outcome, Severity, Skipped, pipeline};

use crate::{
    commands::audit::audit_input,
    logging,
    settings::{self, Settings},
};

#[derive(Default)]
pub struct AuditedSide {
    pub environments: Vec<Audited>,
    pub releases: Vec<Release>,
    failures: Vec<Failure>,
    /// Folders whose files are not here.
    missing: Vec<PathBuf>,
}

/// A copy of the repo, which is the current folder while it lives. Both sides then name their files alike.
pub struct Entered {
    folder: tempfile::TempDir,
    previous: PathBuf,
}

pub fn options(paths: &[PathBuf], tree: &WorkTree, settings: &Settings) -> Result<Options> {
    let from_root = |path: &PathBuf| {
        let real = path.canonicalize().with_context(|| format!("cannot read {}", path.display()))?;
        let inside = real
            .strip_prefix(&tree.root)
            .ok()
            .with_context(|| format!("{} is outside the repo", path.display()))?;
        Ok(if inside == "" { ".".into() } else { inside.to_owned() })
    };
    let given = &settings.check;
    let split = |command: &str| {
        shlex::split(command)
            .filter(|words| !words.is_empty())
            .context("--render is empty, or has an unclosed quote")
    };
    let options = Options {
        paths: if paths.is_empty() {
            vec![".".into()]
        } else {
            paths.iter().map(from_root).collect::<Result<_>>()?
        },
        excluded: given.exclude_paths.clone().unwrap_or_default(),
        environments: given.environments.iter().flatten().filter(|name| !name.is_empty()).cloned().collect(),
        command: given.render.as_deref().map(split).transpose()?,
    };
    if let Some(command) = &given.render {
        ensure!(paths.is_empty(), "--render takes the place of the search, so leave out the paths");
        ensure!(
            !command.contains("{environment}") || !options.environments.is_empty(),
            "--render has {{environment}}, so name the environments with --environment"
        );
    }
    Ok(options)
}

pub async fn audit_work_tree(
    tree: &WorkTree,
    options: &Options,
    live: Option<&Rendered>,
    settings: &Settings,
) -> Result<AuditedSide> {
    logging::progress("Rendering the work tree");
    let copy = Entered::new()?;
    let missing = tree.copy_to(copy.path()).await?;
    Ok(AuditedSide { missing, ..audit(render::render(options).await?, live, settings).await })
}

pub async fn audit_commit(
    tree: &WorkTree,
    commit: &str,
    options: &Options,
    live: Option<&Rendered>,
    settings: &Settings,
) -> Result<AuditedSide> {
    logging::progress("Rendering the merge base");
    let copy = Entered::new()?;
    tree.export_to(commit, copy.path()).await?;
    Ok(audit(render::render(options).await?, live, settings).await)
}

async fn audit(
    Side { environments, failures }: Side,
    live: Option<&Rendered>,
    settings: &Settings,
) -> AuditedSide {
    let releases = Vec::from_iter(environments.iter().map(|environment| releases_in(&environment.input)));
    let mut side = AuditedSide { releases: releases.concat(), failures, ..AuditedSide::default() };
    let cluster = settings.cluster.as_deref().map(Name::as_str);
    let is_alone = environments.len() == 1;
    for (render::Environment { name, mut input }, releases) in environments.into_iter().zip(&releases) {
        let of_cluster = release::auditing(releases, cluster);
        let release =
            of_cluster.or(release::auditing(releases, None)).or(release::auditing(&side.releases, cluster));
        let is_the_live_one =
            is_alone || of_cluster.is_some() && cluster.is_some() || name.as_deref() == cluster;
        if let Some(live) = live.filter(|_| is_the_live_one) {
            add_what_the_repo_lacks(&mut input, live);
        }
        match audit_environment(&input, release, settings).await {
            Ok(outcomes) => side.environments.push(Audited { name, outcomes }),
            Err(error) => {
                let cause = format!("{error:#}");
                side.failures.push(Failure {
                    path: "audit".to_owned(),
                    environment: name,
                    cause,
                    is_a_guess: false,
                });
            }
        }
    }
    side
}

async fn audit_environment(
    input: &Input,
    release: Option<&Release>,
    settings: &Settings,
) -> Result<Vec<Outcome>> {
    let settings = with_chart(settings, release)?;
    let name =
        release.and_then(Release::cluster).map(Name::resembling).or(settings.cluster.as_deref().cloned());
    let name = name.unwrap_or(Name::resembling(super::DEFAULT_NAME));
    let mut outcomes = audit_input(&[], input, &settings).await?;
    for outcome in &mut outcomes {
        ensure!(
            outcome.trouble.is_none() || !outcome.findings.is_empty(),
            "{}",
            outcome.trouble.take().unwrap_or_default()
        );
        outcome
            .findings
            .iter_mut()
            .for_each(|finding| settings.waivers().mark(finding, &name, Timestamp::now()));
    }
    Ok(outcomes)
}

/// The chart's limits and waivers apply, under the flags and the config file.
pub fn with_chart(settings: &Settings, release: Option<&Release>) -> Result<Settings> {
    let Some(release) = release else { return Ok(settings.clone()) };
    let of_chart = settings::from_chart(&release.config_for_a_pull_request())?;
    let waivers = [&settings.waivers, &of_chart.waivers].into_iter().flatten().flatten().cloned().collect();
    Ok(Settings { waivers: Some(waivers), ..settings.clone().or(of_chart) })
}

/// What the repo defines is what the cluster will have after the merge.
fn add_what_the_repo_lacks(input: &mut Input, live: &Rendered) {
    let identity = |object: &serde_json::Value| format!("{} {}", object["kind"], object["metadata"]["name"]);
    let mut defined = BTreeSet::new();
    each_object(input, "", &mut |object| _ = defined.insert(identity(object.content)));
    let lacking =
        documents(&live.text).filter_map(|it| it.content.ok()).filter(|it| !defined.contains(&identity(it)));
    input.add_rendered(Rendered {
        text: lacking.map(|object| format!("---\n{object}\n")).collect(),
        ..live.clone()
    });
}

/// A repo in which nothing could be judged must not pass.
pub fn nothing_judged(outcomes: &[Outcome], unrendered: &[Skipped]) -> Option<Finding> {
    let skipped = Vec::from_iter(
        outcomes.iter().flat_map(|it| &it.skipped).chain(unrendered).cloned().collect::<BTreeSet<_>>(),
    );
    let has_judged = outcomes.iter().flat_map(|it| &it.judged).any(|it| it.count > 0);
    let log = match skipped.is_empty() {
        _ if has_judged => return None,
        true if !outcomes.is_empty() => return None,
        true => "No manifest was found. If a program makes them, name it with --render".to_owned(),
        false => format!(
            "Nothing was judged. Skipped {}. Name a command that renders them with --render",
            Skipped::summary(&skipped)
        ),
    };
    Some(pipeline::failed_step("audit-head", &log, Severity::Fail))
}

impl AuditedSide {
    /// What the head cannot render fails, even if the base could not either: the change to it is unjudged. The
    /// exception is a chart that never rendered, and whose values are unknown. That is returned as skipped.
    pub fn failures_since(&self, base: &Self) -> (Vec<Finding>, Vec<Skipped>) {
        let is_excused = |failure: &&Failure| {
            failure.is_a_guess && !failure.cause.contains("is not installed") && base.has_failed_at(failure)
        };
        let (excused, failing): (Vec<_>, Vec<_>) = self.failures.iter().partition(is_excused);
        let missing = self.missing.iter().map(|folder| {
            let path = folder.display().to_string();
            let skipped =
                Skipped::one("folder", format!("file/{path}"), "its files are not in this checkout");
            skipped
                .with_remedy("To judge a submodule, run `git submodule update --init`.")
                .at(Some(Location::of(&path)))
        });
        let findings = failing.into_iter().map(|failure| finding("render-head", failure, Severity::Fail));
        (findings.collect(), excused.into_iter().map(Failure::as_skipped).chain(missing).collect())
    }

    pub fn failure_advice(&self, head: &Self) -> impl Iterator<Item = Finding> {
        self.failures
            .iter()
            .filter(|it| !head.has_failed_at(it))
            .map(|it| finding("render-base", it, Severity::Unknown))
    }

    fn has_failed_at(&self, failure: &Failure) -> bool {
        self.failures.iter().any(|own| own.name() == failure.name())
    }
}

fn finding(step: &str, failure: &Failure, severity: Severity) -> Finding {
    let remedy =
        "Fix the error. To leave it out of the check, use --environment or --exclude-path.".to_owned();
    let finding = pipeline::failed_step(step, &failure.cause, severity);
    Finding { subject: format!("{}/{}", finding.subject, failure.name()), remedy, ..finding }
}

impl Entered {
    pub fn new() -> Result<Self> {
        let copy = Self {
            folder: tempfile::Builder::new().prefix("keelwatch-").tempdir()?,
            previous: env::current_dir()?,
        };
        env::set_current_dir(copy.path())?;
        Ok(copy)
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        let _ = env::set_current_dir(&self.previous);
    }
}
