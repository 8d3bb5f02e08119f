//! `keelwatch rotate`: connect, confirm, run, print.

mod args;
mod history;

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
pub use args::RotateCommand;
use jiff::Timestamp;
use keelwatch_kube::{Cluster, ConnectOptions, Error as ApiError};
use keelwatch_kubeadm::{Decision, Error, Ledger, Observer, Request, Tools};
use keelwatch_results::{Outcome, rotation::Stage};

use self::{args::RunArgs, history::History};
use crate::{
    gate::Gate,
    logging, output, reading,
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

/// After a signal, for the last commit.
const DRAIN_TIME: Duration = Duration::from_secs(10);

struct Session<'a> {
    settings: &'a Settings,
    cluster: Cluster,
    ledger: Ledger,
    history: History<'a>,
}

impl RotateCommand {
    pub fn run_args(&self) -> Option<&RunArgs> {
        match self {
            Self::Run { run_args, .. } | Self::Rollback { run_args, .. } => Some(run_args),
            _ => None,
        }
    }
}

pub fn restore() -> Result<String> {
    keelwatch_kubeadm::host::restore(&keelwatch_node_files::Root::new("/")).map_err(anyhow::Error::msg)
}

pub async fn run(command: &RotateCommand, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let mut shutdown = Shutdown::listen()?;
    let spare = command.run_args().and_then(|run_args| run_args.kubeconfig_out.as_deref());
    let session = shutdown.interrupt(Session::open(settings, storage, spare)).await?;
    let gate = match command {
        RotateCommand::Plan { until, pace } => shutdown.interrupt(session.plan(*until, &pace.pace())).await,
        RotateCommand::Run { id, until, force, run_args, new_ca } => {
            let request = Request { force: *force, ..run_args.request(Some(id), *until, new_ca)? };
            session.go(&request, run_args.yes, &mut shutdown).await
        }
        RotateCommand::Rollback { id, until, run_args } => {
            let request =
                Request { rollback: true, ..run_args.request(id.as_ref(), *until, &Default::default())? };
            session.go(&request, run_args.yes, &mut shutdown).await
        }
        RotateCommand::Abort { id, .. } => {
            shutdown.interrupt(session.abort(id.as_ref().map(|id| id.as_str()))).await
        }
        RotateCommand::Status | RotateCommand::Restore => shutdown.interrupt(session.status()).await,
    };
    let saved = shutdown.drain(DRAIN_TIME, session.history.save()).await;
    let gate = gate?;
    saved.with_context(|| {
        format!("the rotation is as shown, but its history was not stored in {}", storage.location())
    })?;
    Ok(gate)
}

impl<'a> Session<'a> {
    async fn open(settings: &'a Settings, storage: &'a Storage, spare: Option<&Path>) -> Result<Self> {
        let (cluster, cluster_uid) = connect(settings, spare).await?;
        let in_a_pod = cluster.context().is_none().then(|| cluster.namespace().to_owned());
        let namespace = settings.namespace.as_ref().map(|name| name.to_string()).or(in_a_pod);
        let history = History {
            storage: Some(storage).filter(|_| settings.no_store != Some(true)),
            cluster: settings.cluster_name(&cluster)?,
            cluster_uid,
            unsaved: Default::default(),
        };
        Ok(Self { settings, ledger: Ledger::open(&cluster, namespace.as_deref()).await?, cluster, history })
    }

    async fn plan(&self, until: Stage, pace: &keelwatch_kubeadm::Pace) -> Result<Gate> {
        let record = self.ledger.record().await?.filter(|record| !record.is_complete());
        self.print(
            keelwatch_kubeadm::forecast(&self.ledger, record.as_ref(), until, pace).await?,
            FailOn::Fail,
        )
    }

    async fn status(&self) -> Result<Gate> {
        self.print(
            keelwatch_kubeadm::outcome(self.ledger.record().await?.as_ref(), None, self.now().await),
            FailOn::Never,
        )
    }

    async fn abort(&self, id: Option<&str>) -> Result<Gate> {
        let record = keelwatch_kubeadm::abort(&self.ledger, id, &holder()).await?;
        let outcome = keelwatch_kubeadm::outcome(Some(&record), None, self.now().await);
        self.history.changed(outcome.clone());
        self.print(outcome, FailOn::Never)
    }

    async fn go(&self, request: &Request, is_confirmed: bool, shutdown: &mut Shutdown) -> Result<Gate> {
        let settings = self.settings;
        let tools = Tools {
            agents: settings.agent_options(&self.cluster).context("cannot rotate")?,
            clock: Box::new(settings.clock.for_preflight()),
            certs: Box::new(settings.certs.for_preflight()),
            context: keelwatch_audit::Context {
                shared: keelwatch_audit::SharedSettings {
                    node_selector: None,
                    at: None,
                    ..settings.shared()
                },
                progress: |_| {},
            },
        };
        if !is_confirmed {
            shutdown.interrupt(self.confirm(request)).await?;
        }
        let holder = holder();
        let stop = async { shutdown.next().await.to_owned() };
        let ended = tokio::select! {
            ended = Box::pin(keelwatch_kubeadm::run(&self.ledger, request, &tools, &self.history, &holder, stop)) => ended?,
            never = self.history.keep_saving() => never,
        };
        logging::end_progress();
        if let Some(pause) = &ended.pause {
            tracing::warn!("{pause}");
        }
        match ended.error {
            Some(Error::Refused(cause)) => bail!(cause),
            error => self.print(ended.outcome, FailOn::Never).map(|_| Gate::closed_if(error.is_some())),
        }
    }

    /// On stderr, since stdout carries the result alone.
    async fn confirm(&self, request: &Request) -> Result<()> {
        let mut record = self.ledger.record().await?;
        match keelwatch_kubeadm::decide(record.as_ref(), request).map_err(anyhow::Error::msg)? {
            Decision::Nothing(_) => return Ok(()),
            Decision::Begin => record = None,
            Decision::TurnBack => record.iter_mut().for_each(keelwatch_kubeadm::Record::turn_back),
            Decision::Resume => {}
        }
        let forecast =
            keelwatch_kubeadm::forecast(&self.ledger, record.as_ref(), request.until, &request.pace).await?;
        ensure!(
            io::stdin().is_terminal(),
            "there is no terminal to ask on: read `keelwatch rotate plan`, then give --yes"
        );
        eprint!(
            "{}\nChange {} up to {}? Type yes: ",
            keelwatch_report::terminal::described(&self.history.as_run(forecast)),
            self.cluster.address(),
            request.until
        );
        let answer = tokio::task::spawn_blocking(|| io::stdin().lines().next()).await?;
        ensure!(answer.transpose()?.is_some_and(|answer| answer.trim() == "yes"), "nothing was changed");
        Ok(())
    }

    fn print(&self, outcome: Outcome, fail_on: FailOn) -> Result<Gate> {
        let runs = [self.history.as_run(outcome)];
        let statuses = reading::statuses_of(&runs, Default::default(), self.settings);
        output::print_runs(&runs, &statuses, self.settings)?;
        Ok(Gate::after(&statuses, self.settings.fail_on.unwrap_or(fail_on)))
    }

    async fn now(&self) -> Timestamp {
        Timestamp::now() + self.cluster.clock_correction().await
    }
}

/// The same command must go on after the kubeconfig that it names has stopped working.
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

fn holder() -> String {
    format!("{}-{:08x}", gethostname::gethostname().to_string_lossy(), fastrand::u32(..))
}
