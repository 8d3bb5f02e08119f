//! `keelwatch deploy`: run a deploy command between two audits of the cluster.

use std::{collections::BTreeSet, fs, path::PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use k8s_openapi::api::{batch::v1::Job, core::v1::ConfigMap};
use keelwatch_input::{Span, files::read_source};
use keelwatch_kube::{Cluster, Collection, ObjectRef};
use keelwatch_manifests::Input;
use keelwatch_pipelines::{
    deploy::{self, COMMIT_TIME},
    git::{Commit, WorkTree},
    release::{self, Release, releases_in},
    render,
};
use keelwatch_results::{
    Baseline, ClusterStatus, Name,
    changes::ChangeKind,
    network,
    text::{printable, some_of},
};
use serde_json::{Map, Value, json};

use super::{audit, check::sides};
use crate::{
    audits, changes,
    gate::Gate,
    output,
    settings::{self, FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

/// In the work folder, once the first audit has let the deploy through.
const BEFORE_FILE: &str = "findings-before.json";

#[derive(Args)]
pub struct DeployArgs {
    /// Where to look for keelwatch's release [default: the whole repo]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,

    /// Manifests that are rendered already, in place of the search
    #[arg(long, value_name = "FILE", conflicts_with = "paths")]
    rendered: Option<PathBuf>,

    /// Deploy whatever the first audit finds [default: the commit's Keelwatch-Override line]
    #[arg(long = "override", value_name = "REASON")]
    override_reason: Option<String>,

    /// Do only this part, for a CI that gives each its own step [default: all three]
    #[arg(long, requires = "work")]
    step: Option<Step>,

    /// A folder that the steps share
    #[arg(long, value_name = "DIR")]
    work: Option<PathBuf>,

    /// The deadline for COMMAND
    #[arg(long, value_name = "DURATION", default_value = "30m")]
    deploy_timeout: Span,

    /// What deploys, such as: helmfile sync
    #[arg(last = true)]
    command: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Step {
    Before,
    Apply,
    After,
}

struct Deploy<'a> {
    args: &'a DeployArgs,
    /// The flags and the config file, which go over the chart's config.
    given: &'a Settings,
    /// Those of the audit after the deploy.
    settings: Settings,
    config: Map<String, Value>,
    storage: Storage,
    cluster: Cluster,
    release: Release,
    commit: Commit,
    before_file: PathBuf,
}

pub async fn run(args: &DeployArgs, settings: &Settings, storage: Storage) -> Result<Gate> {
    let runs = |step| args.step.is_none_or(|only| only == step);
    ensure!(!runs(Step::Apply) || !args.command.is_empty(), "give the command that deploys after `--`");
    let mut shutdown = Shutdown::listen()?;
    let scratch = tempfile::tempdir()?;
    let before_file = args.work.as_deref().unwrap_or(scratch.path()).join(BEFORE_FILE);
    let deploy = shutdown.interrupt(Deploy::prepare(args, before_file, settings, storage)).await?;

    if runs(Step::Before) && deploy.audit_before(&mut shutdown).await? == Gate::Closed {
        tracing::error!(
            "Nothing was deployed. To deploy all the same, give a reason in --override or a Keelwatch-Override line"
        );
        return Ok(Gate::Closed);
    }
    if runs(Step::Apply) && shutdown.interrupt(deploy.apply()).await? == Gate::Closed {
        return Ok(Gate::Closed);
    }
    if runs(Step::After) { deploy.audit_after(&mut shutdown).await } else { Ok(Gate::Open) }
}

impl<'a> Deploy<'a> {
    async fn prepare(
        args: &'a DeployArgs,
        before_file: PathBuf,
        given: &'a Settings,
        storage: Storage,
    ) -> Result<Self> {
        let tree = WorkTree::around(".".as_ref()).await?;
        let releases = releases(args, &tree, given).await?;
        let release = release::auditing(&releases, given.cluster.as_deref().map(Name::as_str))
            .context("the manifests must have one release of keelwatch: choose among several with --cluster or --environment")?;
        let has_rotation =
            releases.iter().any(|it| it.rotation.is_some() && it.cluster() == release.cluster());
        let config = deploy::config_after(release, has_rotation);
        let settings = given.clone().or(settings::from_chart(&config.clone().into())?);
        Ok(Self {
            args,
            given,
            storage: storage.reopened(&settings)?,
            cluster: settings.connect().await?,
            settings,
            config,
            release: release.clone(),
            commit: tree.head().await?,
            before_file,
        })
    }

    /// It stops the deploy on a finding that is neither accepted nor waived.
    async fn audit_before(&self, shutdown: &mut Shutdown) -> Result<Gate> {
        let _ = fs::remove_file(&self.before_file);
        let (installed, has_room_for_agents) = shutdown.interrupt(self.installed()).await?;
        let config =
            deploy::config_before(self.config.clone(), installed.as_ref().and_then(release::config_in));
        let mut settings = self.given.clone().or(settings::from_chart(&config.into())?);
        settings.fail_on.get_or_insert(FailOn::New);
        let mut named = self.enabled_audits();
        if !has_room_for_agents && named.extract_if(.., |name| name == network::JOB).count() > 0 {
            tracing::info!("The network audit is left out, until the chart has made room for its agents");
        }
        let statuses = self.audit(&named, self.override_reason(), &settings, shutdown).await?;
        let gate = audit::gate(&statuses, self.override_reason(), &settings);
        if gate == Gate::Open {
            let found = Baseline::of(statuses.iter().flat_map(ClusterStatus::open).map(|item| &item.finding));
            let write = || {
                fs::create_dir_all(self.before_file.with_file_name(""))
                    .and_then(|()| fs::write(&self.before_file, found.encode()))
            };
            write().with_context(|| format!("cannot write {}", self.before_file.display()))?;
        }
        Ok(gate)
    }

    async fn apply(&self) -> Result<Gate> {
        self.findings_before()?;
        let (installed, _) = self.installed().await?;
        let deployed = installed.as_ref().and_then(|it| it["metadata"]["annotations"][COMMIT_TIME].as_str());
        if deploy::is_overtaken(self.commit.time, deployed) && self.override_reason().is_none() {
            tracing::error!(
                "A newer commit has been deployed. To go back, revert it, or give a reason in --override"
            );
            return Ok(Gate::Closed);
        }
        let names =
            |jobs: Vec<Job>| BTreeSet::from_iter(jobs.into_iter().filter_map(|job| job.metadata.name));
        let earlier_rotations = names(self.rotation_jobs().await?);
        self.record(ChangeKind::Deploy, &self.commit.short_id).await;
        self.run_command().await?;
        for name in names(self.rotation_jobs().await?).difference(&earlier_rotations) {
            self.record(ChangeKind::Rotation, name).await;
        }
        let patch = json!({"metadata": {"annotations": {COMMIT_TIME: self.commit.time.to_string()}}});
        let patched = self.cluster.patch::<Value>(&self.config_map(), &patch).await;
        patched.context("the command succeeded, but keelwatch's ConfigMap cannot be marked as deployed")?;
        Ok(Gate::Open)
    }

    /// It fails on what the deploy made new or worse, and rolls nothing back.
    async fn audit_after(&self, shutdown: &mut Shutdown) -> Result<Gate> {
        let before = self.findings_before()?;
        let jobs = shutdown.interrupt(self.rotation_jobs()).await?;
        let is_rotating =
            jobs.iter().any(|job| job.status.as_ref().is_some_and(|status| status.active > Some(0)));
        let level = self.settings.fail_on.unwrap_or(FailOn::New);
        let settings = Settings { fail_on: Some(FailOn::New), ..self.settings.clone() };
        let statuses = self.audit(&self.enabled_audits(), None, &settings, shutdown).await?;
        let mut regressions = Vec::new();
        for cluster_status in &statuses {
            let accepted = cluster_status.baseline.clone().unwrap_or_default();
            let findings = cluster_status.open().map(|item| &item.finding);
            let counted = findings.filter(|it| {
                deploy::is_regression(it, &before, &accepted) && level.is_reached_at(it.status())
            });
            regressions.extend(counted.map(|it| printable(&format!("{} {}", it.code, it.subject))));
        }
        match (regressions.is_empty(), is_rotating) {
            (true, _) => tracing::info!("The deploy made nothing new or worse"),
            // A rotation restarts kubelets and pods, and checks each stage itself.
            (false, true) => {
                tracing::warn!("Not counted, because a rotation is running: {}", some_of(&regressions))
            }
            (false, false) => tracing::error!("New or worse since the deploy: {}", some_of(&regressions)),
        }
        Ok(Gate::closed_if(!regressions.is_empty() && !is_rotating))
    }

    async fn audit(
        &self,
        named: &[String],
        reason: Option<&str>,
        settings: &Settings,
        shutdown: &mut Shutdown,
    ) -> Result<Vec<ClusterStatus>> {
        if named.is_empty() {
            tracing::warn!("The chart has no audit to run");
            return Ok(Vec::new());
        }
        let mut batch = audit::new_batch(reason, settings, &self.storage)?;
        batch.cluster =
            Some(audit::audit_cluster(named, settings, &self.storage, &mut batch, shutdown).await?);
        batch.print_and_store(output::print_verdicts, shutdown).await
    }

    async fn run_command(&self) -> Result<()> {
        let [program, arguments @ ..] = &self.args.command[..] else { bail!("there is no command") };
        let mut command = tokio::process::Command::new(program);
        // Stdout is for the results.
        let running = command.args(arguments).stdout(std::io::stderr()).kill_on_drop(true).status();
        let ended = tokio::time::timeout(self.args.deploy_timeout.0, running)
            .await
            .context("--deploy-timeout passed")?;
        let status = ended.with_context(|| format!("cannot run {program}"))?;
        ensure!(status.success(), "{program} ended with {status}");
        Ok(())
    }

    /// The first deploy has nowhere to record itself, and that must not stop it.
    async fn record(&self, kind: ChangeKind, name: &str) {
        let namespace = self.release.namespace.parse().ok().map(keelwatch_input::Parsed);
        if let Err(error) =
            changes::record(kind, name, &Settings { namespace, ..self.settings.clone() }).await
        {
            tracing::info!("The change is not recorded: {error:#}");
        }
    }

    /// Returns the chart's ConfigMap, and whether the chart has the network audit.
    async fn installed(&self) -> Result<(Option<Value>, bool)> {
        let sweep = ObjectRef::namespaced::<k8s_openapi::api::batch::v1::CronJob>(
            &self.release.namespace,
            &self.release.object_name(network::JOB),
        );
        let read = async {
            anyhow::Ok((
                self.cluster.get(&self.config_map()).await?,
                self.cluster.get::<Value>(&sweep).await?.is_some(),
            ))
        };
        read.await.context("cannot read the installed chart")
    }

    async fn rotation_jobs(&self) -> Result<Vec<Job>> {
        let jobs = Collection::namespaced::<Job>(&self.release.namespace)
            .with_labels("app.kubernetes.io/component=rotation");
        Ok(self.cluster.list(&jobs).await.context("cannot list the rotation's Jobs")?.0)
    }

    fn findings_before(&self) -> Result<Baseline> {
        let bytes =
            fs::read(&self.before_file).ok().context("the step `before` has not passed with this --work")?;
        Ok(Baseline::decode(&bytes)?)
    }

    fn config_map(&self) -> ObjectRef {
        ObjectRef::namespaced::<ConfigMap>(&self.release.namespace, &self.release.object_name("config"))
    }

    fn enabled_audits(&self) -> Vec<String> {
        let names = audits::all().into_iter().map(|about| about.name().to_owned());
        names.filter(|name| self.release.cron_jobs.contains(&self.release.object_name(name))).collect()
    }

    fn override_reason(&self) -> Option<&str> {
        let given = self.args.override_reason.as_deref().filter(|reason| !reason.trim().is_empty());
        given.or(deploy::override_in(&self.commit.message))
    }
}

async fn releases(args: &DeployArgs, tree: &WorkTree, settings: &Settings) -> Result<Vec<Release>> {
    if let Some(file) = &args.rendered {
        return Ok(releases_in(&Input::load(vec![read_source(file)?]).await));
    }
    let options = sides::options(&args.paths, tree, settings)?;
    let copy = sides::RepoCopy::new()?;
    tree.copy_to(copy.path()).await?;
    let find = async {
        let side = render::render(&options, &BTreeSet::new()).await?;
        if let Some(failure) = side.failures.iter().find(|failure| !failure.is_a_guess) {
            bail!("cannot render {}: {}", failure.name(), failure.cause);
        }
        Ok(side.environments.iter().flat_map(|environment| releases_in(&environment.input)).collect())
    };
    copy.within(find).await?
}
