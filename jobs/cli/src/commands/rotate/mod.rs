//! `keelwatch rotate`: connect, confirm, run, print.

mod args;

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
pub use args::RotateCommand;
use keelwatch_audit::{Context as AuditContext, SharedSettings};
use keelwatch_kube::{Cluster, ConnectOptions, Error as ApiError};
use keelwatch_kubeadm::{
    HostJobs, PreflightAudits,
    root_ca::{RootCa, RootCaActions, RootCaOptions},
};
use keelwatch_report::terminal;
use keelwatch_results::{Outcome, Run, rotation::ROTATION_RECORD};
use keelwatch_rotation_driver::{Decision, Driver, Ending, History, Request, RotationStore};

use crate::{
    gate::Gate,
    logging, output, reading,
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

/// After a signal, the last commit gets this long.
const DRAIN_TIME: Duration = Duration::from_secs(10);

struct RotateContext<'a> {
    settings: &'a Settings,
    storage: &'a Storage,
    driver: Driver,
}

pub fn restore() -> Result<String> {
    keelwatch_kubeadm::host::restore(&keelwatch_node_files::Root::new("/")).map_err(anyhow::Error::msg)
}

pub async fn run(command: &RotateCommand, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let mut shutdown = Shutdown::listen()?;
    let spare_kubeconfig = command.run_args().and_then(|args| args.kubeconfig_out.as_deref());
    let context = shutdown.interrupt(RotateContext::open(settings, storage, spare_kubeconfig)).await?;
    let gate = match command {
        RotateCommand::Plan { until, hosts, pace, new_ca, .. } => {
            shutdown.interrupt(context.plan(&pace.request(*until), pace.options(new_ca)?, *hosts)).await
        }
        RotateCommand::Run { id, until, force, run_args, new_ca } => {
            let request = run_args.request(Some(id), *until);
            context.rotate(request, run_args.options(new_ca, *force)?, run_args.yes, &mut shutdown).await
        }
        RotateCommand::Rollback { id, until, run_args } => {
            let request = Request { rollback: true, ..run_args.request(id.as_ref(), *until) };
            context
                .rotate(request, run_args.options(&Default::default(), false)?, run_args.yes, &mut shutdown)
                .await
        }
        RotateCommand::Abort { id, .. } => {
            shutdown.interrupt(context.abort(id.as_ref().map(|id| id.as_str()))).await
        }
        RotateCommand::Status | RotateCommand::Restore => shutdown.interrupt(context.status()).await,
    };
    let saved = shutdown
        .drain(DRAIN_TIME, context.driver.history.save(&async |runs| context.commit(runs).await))
        .await;
    let gate = gate?;
    saved.with_context(|| {
        format!("the rotation is as shown, but its history was not stored in {}", storage.location())
    })?;
    Ok(gate)
}

impl<'a> RotateContext<'a> {
    async fn open(
        settings: &'a Settings,
        storage: &'a Storage,
        spare_kubeconfig: Option<&Path>,
    ) -> Result<Self> {
        let (cluster, cluster_uid) = connect(settings, spare_kubeconfig).await?;
        let pods_namespace = cluster.context().is_none().then(|| cluster.namespace().to_owned());
        let namespace = settings.namespace.as_ref().map(|name| name.to_string()).or(pods_namespace);
        let driver = Driver {
            history: History::new(settings.cluster_name(&cluster)?, cluster_uid),
            store: RotationStore::open(&cluster, namespace.as_deref()).await?,
            runner: format!("{}-{:08x}", gethostname::gethostname().to_string_lossy(), fastrand::u32(..)),
            show_progress: logging::live,
        };
        Ok(Self { settings, storage, driver })
    }

    async fn plan(
        &self,
        request: &Request<RootCa>,
        options: RootCaOptions,
        with_hosts: bool,
    ) -> Result<Gate> {
        let actions = RootCaActions::new(self.cluster(), self.host_jobs(with_hosts)?, options);
        let record = self.driver.store.record().await?.filter(|record| !record.is_complete());
        self.print(
            actions.forecast(&self.driver.store, record.as_ref(), request, with_hosts).await?,
            FailOn::Fail,
        )
    }

    async fn status(&self) -> Result<Gate> {
        self.print(self.driver.status::<RootCa>().await?, FailOn::Never)
    }

    async fn abort(&self, id: Option<&str>) -> Result<Gate> {
        self.print(self.driver.abort::<RootCa>(id).await?, FailOn::Never)
    }

    async fn rotate(
        &self,
        mut request: Request<RootCa>,
        options: RootCaOptions,
        is_confirmed: bool,
        shutdown: &mut Shutdown,
    ) -> Result<Gate> {
        request.flags.extend(self.global_flags_to_repeat());
        let request = &request;
        let actions = RootCaActions::new(self.cluster(), self.host_jobs(true)?, options);
        if !is_confirmed {
            shutdown.interrupt(self.confirm(request, &actions)).await?;
        }
        let stop = async { shutdown.next().await.to_owned() };
        let commit = async |runs| self.commit(runs).await;
        let end = tokio::select! {
            end = Box::pin(self.driver.run(request, &actions, stop)) => end?,
            never = self.driver.history.keep_saving(&commit) => never,
        };
        logging::end_progress();
        if let Ending::Paused(reason) = &end.ending {
            tracing::warn!("{reason}");
        }
        self.print(end.outcome, FailOn::Never)?;
        Ok(Gate::closed_if(end.ending == Ending::Failed))
    }

    /// The preflight's audits use the user's limits, but always cover every node, as of today.
    fn host_jobs(&self, starts_pods: bool) -> Result<HostJobs> {
        let settings = self.settings;
        let shared = SharedSettings { node_selector: None, at: None, ..settings.shared() };
        Ok(HostJobs {
            cluster: self.cluster().clone(),
            agents: starts_pods
                .then(|| settings.agent_options(self.cluster()))
                .transpose()
                .context("cannot reach the hosts")?,
            preflight: PreflightAudits {
                audits: vec![
                    Box::new(settings.clock.for_preflight()),
                    Box::new(settings.certs.for_preflight()),
                ],
                context: AuditContext { shared, progress: |_| {} },
                waivers: settings.waivers(),
                cluster_name: settings.cluster_name(self.cluster())?,
            },
        })
    }

    /// The results repo is left out, because its URL may hold a password.
    fn global_flags_to_repeat(&self) -> impl Iterator<Item = String> {
        let namespace = Some(self.driver.store.namespace()).filter(|namespace| *namespace != ROTATION_RECORD);
        let values = [("--namespace", namespace), ("--image", self.settings.image.as_deref())];
        values.into_iter().filter_map(|(flag, value)| Some([flag.to_owned(), value?.to_owned()])).flatten()
    }

    /// It asks on stderr, because stdout carries only the result.
    async fn confirm(&self, request: &Request<RootCa>, actions: &RootCaActions<HostJobs>) -> Result<()> {
        let (decision, record) = self.driver.preview(request).await?;
        if matches!(decision, Decision::Nothing(_)) {
            return Ok(());
        }
        let forecast = actions.forecast(&self.driver.store, record.as_ref(), request, false).await?;
        ensure!(
            io::stdin().is_terminal(),
            "there is no terminal to ask on: read `keelwatch rotate plan`, then give --yes"
        );
        let plan = terminal::described(&self.driver.history.as_run(forecast));
        eprint!("{plan}\nChange {} up to {}? Type yes: ", self.cluster().address(), request.until);
        let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?;
        ensure!(answer.transpose()?.is_some_and(|answer| answer.trim() == "yes"), "nothing was changed");
        Ok(())
    }

    async fn commit(&self, runs: Vec<Run>) -> Result<()> {
        if self.settings.no_store == Some(true) {
            return Ok(());
        }
        self.storage.call(move |store| store.save(&runs)).await
    }

    fn print(&self, outcome: Outcome, fail_on: FailOn) -> Result<Gate> {
        let runs = [self.driver.history.as_run(outcome)];
        let statuses = reading::statuses_of(&runs, Default::default(), self.settings);
        output::print_runs(&runs, &statuses, self.settings)?;
        Ok(Gate::after(&statuses, self.settings.fail_on.unwrap_or(fail_on)))
    }

    fn cluster(&self) -> &Cluster {
        self.driver.store.cluster()
    }
}

/// The same command must still work after the kubeconfig that it names has stopped working.
async fn connect(settings: &Settings, spare: Option<&Path>) -> Result<(Cluster, Option<String>)> {
    let mut cluster = settings.connect().await?;
    let mut uid = cluster.uid().await;
    if let (Err(ApiError::Untrusted(_) | ApiError::Unauthorized), Some(spare)) =
        (&uid, spare.filter(|spare| spare.exists()))
    {
        tracing::info!("The kubeconfig no longer works, so {} is used", spare.display());
        let options = ConnectOptions {
            kubeconfig: Some(spare.to_owned()),
            context: cluster.context().map(str::to_owned),
            ..settings.connect_options()
        };
        cluster = Cluster::connect(&options).await?;
        uid = cluster.uid().await;
    }
    match uid {
        Err(error @ ApiError::CertificateDates(_)) => {
            bail!(
                "{error}: run `keelwatch audit certs`, and see \"Expired certificates\" in docs/rotation.md"
            )
        }
        uid => uid.with_context(|| format!("cannot reach {}", cluster.address())).map(|uid| (cluster, uid)),
    }
}
