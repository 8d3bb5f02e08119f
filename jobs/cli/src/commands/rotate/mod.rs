//! `keelwatch rotate`: connect, confirm, run, print.

mod args;

use std::{cell::RefCell, path::Path, time::Duration};

use anyhow::{Context, Result, bail, ensure};
pub use args::RotateCommand;
use clap::ValueEnum;
use jiff::Timestamp;
use keelwatch_audit::{Context as AuditContext, SharedSettings};
use keelwatch_kube::{Cluster, ConnectOptions, Error as ApiError};
use keelwatch_kubeadm::{
    HostJobs, PreflightAudits, RotationOptions,
    leaves::{Leaves, LeavesActions},
    root_ca::{RootCa, RootCaActions},
    signers::{EtcdCa, FrontProxyCa, ServiceAccountKey, SignerActions},
};
use keelwatch_mesh_anchor::{MeshAnchor, MeshAnchorActions};
use keelwatch_report::terminal;
use keelwatch_results::{ClusterStatus, Name, Outcome, Run, rotation::ROTATION_RECORD};
use keelwatch_rotation_driver::{
    Actions, Decision, Driver, Ending, History, Kind, Plans, Request, RotationStore, Stage,
};

use self::args::{KindName, stage_named};
use crate::{
    cluster_name,
    confirm::confirm,
    gate::Gate,
    logging, output, reading,
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

/// After a signal, the last commit gets this long.
const DRAIN_TIME: Duration = Duration::from_secs(10);

type Print<'a> = &'a dyn Fn(&[Run], &[ClusterStatus], &Settings) -> Result<()>;

struct RotateContext<'a> {
    settings: &'a Settings,
    storage: &'a Storage,
    driver: Driver,
    cluster_name: Name,
    print: Print<'a>,
}

pub fn restore() -> Result<String> {
    keelwatch_kubeadm::host::restore(&keelwatch_node_files::Root::new("/")).map_err(anyhow::Error::msg)
}

pub async fn run(command: &RotateCommand, settings: &Settings, storage: &Storage) -> Result<Gate> {
    run_with(command, settings, storage, &output::print_runs).await
}

/// Returns what `rotate plan` or `rotate status` would print.
pub async fn preview(command: &RotateCommand, settings: &Settings, storage: &Storage) -> Result<Vec<Run>> {
    ensure!(
        matches!(command, RotateCommand::Plan { hosts: false, .. } | RotateCommand::Status { .. }),
        "a preview must change nothing"
    );
    let kept = RefCell::new(Vec::new());
    let keep = |runs: &[Run], _: &[ClusterStatus], _: &Settings| {
        kept.borrow_mut().extend_from_slice(runs);
        Ok(())
    };
    run_with(command, settings, storage, &keep).await?;
    Ok(kept.into_inner())
}

async fn run_with(
    command: &RotateCommand,
    settings: &Settings,
    storage: &Storage,
    print: Print<'_>,
) -> Result<Gate> {
    command.validate()?;
    let mut shutdown = Shutdown::listen()?;
    let spare_kubeconfig = command.run_args().and_then(|args| args.kubeconfig_out.as_deref());
    let context = shutdown.interrupt(RotateContext::open(settings, storage, spare_kubeconfig, print)).await?;
    let kind = shutdown.interrupt(context.kind_of(command)).await?;
    let cluster = context.cluster();
    let root_ca = |jobs, options| RootCaActions::new(cluster, jobs, options);
    let gate = match kind {
        KindName::RootCa => context.on_hosts::<RootCa, _>(command, None, root_ca, &mut shutdown).await,
        KindName::Leaves => context.renew(command, &mut shutdown).await,
        KindName::EtcdCa => {
            context.on_hosts::<EtcdCa, _>(command, None, SignerActions::new, &mut shutdown).await
        }
        KindName::FrontProxyCa => {
            context.on_hosts::<FrontProxyCa, _>(command, None, SignerActions::new, &mut shutdown).await
        }
        KindName::ServiceAccountKey => {
            context.on_hosts::<ServiceAccountKey, _>(command, None, SignerActions::new, &mut shutdown).await
        }
        KindName::MeshAnchor => {
            let actions = |_| {
                Ok(MeshAnchorActions::new(
                    cluster,
                    command.mesh_options(settings.shared().linkerd_namespace)?,
                ))
            };
            context.carry_out::<MeshAnchor, _>(command, None, actions, &mut shutdown).await
        }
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
        print: Print<'a>,
    ) -> Result<Self> {
        let (cluster, cluster_uid) = connect(settings, spare_kubeconfig).await?;
        let pods_namespace = cluster.context().is_none().then(|| cluster.namespace().to_owned());
        let namespace = settings.namespace.as_ref().map(|name| name.to_string()).or(pods_namespace);
        let cluster_name = cluster_name::find(&cluster, settings, storage).await?;
        let driver = Driver {
            history: History::new(cluster_name.clone(), cluster_uid),
            store: RotationStore::open(&cluster, namespace.as_deref()).await?,
            runner: format!("{}-{:08x}", gethostname::gethostname().to_string_lossy(), fastrand::u32(..)),
            show_progress: logging::live,
        };
        Ok(Self { settings, storage, driver, cluster_name, print })
    }

    async fn kind_of(&self, command: &RotateCommand) -> Result<KindName> {
        if let Some(kind) = command.kind() {
            return Ok(kind);
        }
        let Some(name) = self.driver.store.kind_on_record().await? else { return Ok(KindName::default()) };
        KindName::from_str(&name, false)
            .ok()
            .with_context(|| format!("the latest rotation is of the kind {name:?}, from a newer keelwatch"))
    }

    /// For the kinds that work through Jobs on the hosts.
    async fn on_hosts<K: Kind, A: Actions<K> + Plans<K>>(
        &self,
        command: &RotateCommand,
        default_id: Option<Name>,
        actions: impl Fn(HostJobs, RotationOptions) -> A,
        shutdown: &mut Shutdown,
    ) -> Result<Gate> {
        let actions = |starts_pods| {
            let options = command.options()?;
            Ok(actions(self.host_jobs(starts_pods)?, options))
        };
        self.carry_out(command, default_id, actions, shutdown).await
    }

    /// `default_id` is for a run that was given none. `actions` is told whether the command may start pods.
    async fn carry_out<K: Kind, A: Actions<K> + Plans<K>>(
        &self,
        command: &RotateCommand,
        default_id: Option<Name>,
        actions: impl Fn(bool) -> Result<A>,
        shutdown: &mut Shutdown,
    ) -> Result<Gate> {
        let last = Stage::<K>::last().name;
        let (request, run_args) = match command {
            RotateCommand::Run { id, until, run_args, new, .. } => {
                let until = stage_named::<K>(until.as_deref(), K::default_until())?;
                let mut request = run_args.request(id.as_ref().or(default_id.as_ref()), until);
                request.flags.extend(new.issuer_only.then(|| "--issuer-only".to_owned()));
                (request, run_args)
            }
            RotateCommand::Rollback { id, until, run_args, .. } => {
                let until = stage_named::<K>(until.as_deref(), last)?;
                (Request { rollback: true, ..run_args.request(id.as_ref(), until) }, run_args)
            }
            RotateCommand::Plan { until, hosts, pace, .. } => {
                let request = pace.request(stage_named::<K>(until.as_deref(), last)?);
                let actions = actions(*hosts)?;
                return shutdown.interrupt(Box::pin(self.plan(&request, &actions, *hosts))).await;
            }
            RotateCommand::Abort { id, .. } => {
                let abort = async { Ok(self.driver.abort::<K>(id.as_ref().map(Name::as_str)).await?) };
                return self.print(shutdown.interrupt(abort).await?, FailOn::Never);
            }
            RotateCommand::Status { .. } | RotateCommand::Restore => {
                let status = async { Ok(self.driver.status::<K>().await?) };
                return self.print(shutdown.interrupt(status).await?, FailOn::Never);
            }
        };
        let actions = actions(true)?;
        Box::pin(self.rotate(request, &actions, run_args.yes, shutdown)).await
    }

    /// A renewal that is under way is continued whether or not it is still due, and under its own name.
    async fn renew(&self, command: &RotateCommand, shutdown: &mut Shutdown) -> Result<Gate> {
        let store = &self.driver.store;
        let record = shutdown.interrupt(async { Ok(store.record::<Leaves>().await?) }).await?;
        let unfinished = record.filter(|record| !record.is_complete()).map(|record| record.id);
        if let (RotateCommand::Run { if_expiring_within: Some(within), .. }, None) = (command, &unfinished) {
            let actions = LeavesActions::new(self.host_jobs(true)?, command.options()?);
            let look = async { Ok(actions.unless_due(store, within.0).await?) };
            if let Some(not_due) = shutdown.interrupt(Box::pin(look)).await? {
                return self.print(not_due, FailOn::Never);
            }
        }
        let id = unfinished.unwrap_or(Timestamp::now().strftime("leaves-%Y%m%d-%H%M%S").to_string());
        self.on_hosts::<Leaves, _>(command, Some(Name::resembling(&id)), LeavesActions::new, shutdown).await
    }

    async fn plan<K: Kind>(
        &self,
        request: &Request<K>,
        actions: &impl Plans<K>,
        with_hosts: bool,
    ) -> Result<Gate> {
        let record = self.driver.store.record().await?.filter(|record| !record.is_complete());
        self.print(
            actions.forecast(&self.driver.store, record.as_ref(), request, with_hosts).await?,
            FailOn::Fail,
        )
    }

    async fn rotate<K: Kind>(
        &self,
        mut request: Request<K>,
        actions: &(impl Actions<K> + Plans<K>),
        is_confirmed: bool,
        shutdown: &mut Shutdown,
    ) -> Result<Gate> {
        request.flags.extend(self.global_flags_to_repeat());
        let request = &request;
        if !is_confirmed {
            shutdown.interrupt(self.confirm(request, actions)).await?;
        }
        let stop = async { shutdown.next().await.to_owned() };
        let commit = async |runs| self.commit(runs).await;
        let end = tokio::select! {
            end = Box::pin(self.driver.run(request, actions, stop)) => end?,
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
                cluster_name: self.cluster_name.clone(),
            },
        })
    }

    /// The results repo is left out, because its URL may hold a password.
    fn global_flags_to_repeat(&self) -> Vec<String> {
        let namespace = Some(self.driver.store.namespace()).filter(|namespace| *namespace != ROTATION_RECORD);
        let linkerd = self.settings.shared().linkerd_namespace;
        let values = [
            ("--namespace", namespace),
            ("--image", self.settings.image.as_deref()),
            ("--linkerd-namespace", Some(linkerd.as_str()).filter(|name| *name != "linkerd")),
        ];
        values
            .into_iter()
            .filter_map(|(flag, value)| Some([flag.to_owned(), value?.to_owned()]))
            .flatten()
            .collect()
    }

    async fn confirm<K: Kind>(&self, request: &Request<K>, actions: &impl Plans<K>) -> Result<()> {
        let (decision, record) = self.driver.preview(request).await?;
        if matches!(decision, Decision::Nothing(_)) {
            return Ok(());
        }
        let forecast = actions.forecast(&self.driver.store, record.as_ref(), request, false).await?;
        let plan = terminal::described(&self.driver.history.as_run(forecast));
        let question = format!("{plan}\nChange {} up to {}?", self.cluster().address(), request.until);
        confirm(&question, "read `keelwatch rotate plan`").await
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
        (self.print)(&runs, &statuses, self.settings)?;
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
            bail!("{error}: if the cluster's certificates have expired, run `keelwatch rescue`")
        }
        uid => uid.with_context(|| format!("cannot reach {}", cluster.address())).map(|uid| (cluster, uid)),
    }
}
