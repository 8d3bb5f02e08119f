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
    /// Whether anything was read beside keelwatch's own release, and the objects that only point to others.
    has_own_objects: bool,
}

/// A temporary folder for one side of a change.
pub struct RepoCopy(tempfile::TempDir);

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

/// Returns the base and the head. With no commit, the base is empty.
pub async fn audit_both(
    tree: &WorkTree,
    base_commit: Option<&str>,
    options: &Options,
    live: Option<&Rendered>,
    settings: &Settings,
) -> Result<(Result<AuditedSide>, AuditedSide)> {
    let [base_copy, head_copy] = [RepoCopy::new()?, RepoCopy::new()?];
    logging::progress("Rendering the work tree");
    let missing = tree.copy_to(head_copy.path()).await?;
    let mut head = head_copy.within(render::render(options, &BTreeSet::new())).await??;
    let render_base = async {
        let Some(commit) = base_commit else { return Ok(Side::default()) };
        logging::progress("Rendering the merge base");
        tree.export_to(commit, base_copy.path()).await?;
        base_copy.within(render::render(options, &head.claimed)).await?
    };
    let mut base = render_base.await;
    if let Ok(base) = &mut base {
        // Only now is it known what the change has stopped deploying.
        if base.claimed.difference(&head.claimed).any(|path| head_copy.path().join(path).exists()) {
            head = head_copy.within(render::render(options, &base.claimed)).await??;
        }
        let mut alternatives = base_copy.within(async { base.alternatives() }).await?;
        alternatives.extend(head_copy.within(async { head.alternatives() }).await?);
        base.add_alternatives(&alternatives);
        head.add_alternatives(&alternatives);
    }
    let base = async { base_copy.within(audit(base?, live, settings)).await }.await;
    Ok((base, AuditedSide { missing, ..head_copy.within(audit(head, live, settings)).await? }))
}

async fn audit(
    Side { environments, failures, .. }: Side,
    live: Option<&Rendered>,
    settings: &Settings,
) -> AuditedSide {
    let releases = Vec::from_iter(environments.iter().map(|environment| releases_in(&environment.input)));
    let mut side = AuditedSide { releases: releases.concat(), failures, ..AuditedSide::default() };
    let cluster = settings.cluster.as_deref().map(Name::as_str);
    let is_of_the_cluster = |(environment, releases): (&render::Environment, &Vec<Release>)| {
        cluster.is_some()
            && (environment.name.as_deref() == cluster || release::auditing(releases, cluster).is_some())
    };
    let matches = Vec::from_iter(environments.iter().zip(&releases).map(is_of_the_cluster));
    for (index, render::Environment { name, mut input }) in environments.into_iter().enumerate() {
        let own = &releases[index];
        each_object(&input, "", &mut |object| {
            let api = object.content["apiVersion"].as_str().unwrap_or_default();
            let only_points = ["fluxcd.io/", "argoproj.io/", "kustomize.config.k8s.io/"]
                .iter()
                .any(|group| api.contains(group));
            side.has_own_objects |=
                !only_points && object.content["metadata"]["labels"]["app.kubernetes.io/name"] != "keelwatch";
        });
        let release = release::auditing(own, cluster)
            .or(release::auditing(own, None))
            .or(release::auditing(&side.releases, cluster));
        // If nothing says which environment the cluster is, it may be any.
        if let Some(live) = live.filter(|_| matches[index] || !matches.contains(&true)) {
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
pub fn nothing_judged(head: &AuditedSide, outcomes: &[Outcome], unrendered: &[Skipped]) -> Option<Finding> {
    let skipped = Vec::from_iter(BTreeSet::from_iter(
        outcomes.iter().flat_map(|it| &it.skipped).chain(unrendered).cloned(),
    ));
    let mut judged = outcomes.iter().flat_map(|it| &it.judged).filter(|it| it.count > 0);
    let has_judged = judged.any(|it| head.has_own_objects || it.kind == "certificate");
    let log = match skipped.is_empty() {
        _ if has_judged => return None,
        true if !outcomes.is_empty() => return None,
        true => "No manifest was found. If a program makes them, name it with --render".to_owned(),
        false => format!(
            "Nothing of yours was judged. Skipped {}. Name a command that renders them with --render",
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

    /// A repo may hold nothing but keelwatch's release. Its owner should still know that the pass says no more.
    pub fn only_keelwatch(&self) -> Option<Finding> {
        let message = "The repo has no Kubernetes objects but keelwatch's own";
        let remedy = "If a program makes your manifests, name it with --render.";
        (!self.has_own_objects && !self.releases.is_empty())
            .then(|| Finding::new("pipeline.not-judged", Severity::Unknown, "source/files", message, remedy))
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

impl RepoCopy {
    pub fn new() -> Result<Self> {
        Ok(Self(tempfile::Builder::new().prefix("keelwatch-").tempdir()?))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// It is the current folder while `work` runs, so that both sides name their files alike.
    pub async fn within<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let previous = env::current_dir()?;
        env::set_current_dir(self.path())?;
        let done = work.await;
        env::set_current_dir(previous)?;
        Ok(done)
    }
}
