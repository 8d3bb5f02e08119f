//! `keelwatch watch`: probe without a break, and announce and store each incident as it begins and ends.

mod announcing;
mod duty;
mod live;
mod metrics;
mod session;
mod storing;

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};
use futures::FutureExt;
use jiff::SignedDuration;
use keelwatch_agent::Key;
use keelwatch_kube::Cluster;
use keelwatch_network::{Peer, watch::Watch};
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{ClusterStatus, Name, Run, network};

use self::session::Session;
use super::{audit, batch::Batch};
use crate::{
    alerts::Alerts,
    gate::Gate,
    logging, output,
    reading::{
        self,
        earlier::{self, Earlier, Wanted},
    },
    settings::{FailOn, NEEDS_IMAGE, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

/// What is watched.
enum Target {
    Cluster(Box<Cluster>, Box<Fleet>),
    Peers(Vec<Peer>, Key),
}

pub async fn run(settings: &Settings, storage: &Storage) -> Result<Gate> {
    let mut shutdown = Shutdown::listen()?;
    ensure!(!settings.watch.duration().is_zero(), "--duration must be more than 0 for a watch");
    let alerts = Alerts::new(settings)?;
    let listener = metrics::listen(settings.watch.metrics_address.as_deref()).await?;
    let (target, session) = shutdown.interrupt(prepare(settings, storage, alerts)).await?;

    let watching = async {
        tokio::select! {
            probed = target.probe(&session.watch) => probed,
            () = session.stay_on_duty() => Ok(()),
            never = session.keep_announcing() => never,
            never = session.keep_committing() => never,
            never = session.keep_parking() => never,
            never = session.serve_metrics(listener) => never,
            never = session.show_live() => never,
        }
    };
    let mut watched = shutdown.interrupt(watching).await;
    // At a terminal, this is the usual way to end a watch. After SIGTERM, a Job must fail, so that it is replaced.
    if shutdown.was_asked_by("SIGINT") {
        (watched, shutdown) = (Ok(()), Shutdown::listen()?);
    }
    if watched.is_ok() {
        watched = shutdown.interrupt(session.take_duty().map(Ok)).await;
    }
    logging::end_progress();
    let result = session.last_result();
    if let Target::Cluster(_, fleet) = &target {
        audit::remove(fleet, &mut shutdown).await;
    }
    match finish(&session, result, watched, &mut shutdown).await {
        // A Job that fails is run again, and would take the duty back from the watch that will push what is parked.
        Err(error) if session.is_relieved() => {
            tracing::error!("{error:#}");
            Ok(Gate::Open)
        }
        finished => finished,
    }
}

async fn prepare<'a>(
    settings: &'a Settings,
    storage: &'a Storage,
    mut alerts: Alerts<'a>,
) -> Result<(Target, Session<'a>)> {
    let shared = settings.shared();
    let (target, network, name) = match settings.network.read_peers(&shared)? {
        Some((peers, key)) => {
            let name = settings.cluster.as_deref().cloned().unwrap_or(Name::resembling("hosts"));
            (Target::Peers(peers, key), settings.network.clone(), name)
        }
        None => {
            let cluster = settings.connect().await?;
            let settings = if settings.image.is_none() {
                settings.with_installed_image(&cluster).await
            } else {
                settings.clone()
            };
            ensure!(settings.image.is_some(), "cannot watch the cluster: {NEEDS_IMAGE}");
            let name = crate::cluster_name::find(&cluster, &settings, storage).await?;
            let fleet = Fleet::for_a_watch(&cluster, settings.agent_options(&cluster)?).await;
            (Target::Cluster(Box::new(cluster), Box::new(fleet)), settings.network, name)
        }
    };
    let options =
        keelwatch_network::Options { duration: settings.watch.duration(), ..network.options(&shared)? };
    let cluster =
        if let Target::Cluster(cluster, _) = &target { Some(Cluster::clone(cluster)) } else { None };
    alerts.find_services_in(cluster.as_ref());

    let is_stored = settings.no_store != Some(true);
    let wanted = Wanted { cluster: name.clone(), job: Name::resembling(network::JOB), with_latest: true };
    let earlier =
        if is_stored { earlier::read(vec![wanted], storage).await.remove(0) } else { Earlier::default() };
    let parking = storage.parking(cluster.as_ref()).filter(|_| is_stored);
    let previous = duty::last_hand_over(parking.as_ref(), &earlier).await;
    let (uid, correction) = match &cluster {
        Some(cluster) => (cluster.uid().await.ok().flatten(), cluster.clock_correction().await),
        None => (None, SignedDuration::ZERO),
    };
    let watch = Watch::new(options, cluster.is_none(), correction, previous.as_ref());
    let identity = session::Identity { cluster: name, uid };
    Ok((
        target,
        Session::new(
            watch,
            identity,
            earlier,
            session::Outlets { settings, storage, alerts, cluster, parking },
        ),
    ))
}

impl Target {
    async fn probe(&self, watch: &Watch) -> Result<()> {
        match self {
            Self::Cluster(cluster, fleet) => {
                fleet.keep_alive_during(watch.run_on_cluster(cluster, fleet, &logging::progress)).await
            }
            Self::Peers(peers, key) => watch.run_on_peers(peers, key).await,
        }
    }
}

async fn finish(
    session: &Session<'_>,
    (run, trouble): (Run, Option<String>),
    watched: Result<()>,
    shutdown: &mut Shutdown,
) -> Result<Gate> {
    let session::Outlets { settings, storage, cluster, .. } = &session.outlets;
    let mut batch = Batch::new(settings, storage);
    batch.errors.extend(watched.err().map(|error| format!("{error:#}")).or(trouble));
    // A watch that never began must not replace the result of one that is running.
    if !session.watch.has_begun() {
        bail!(batch.errors.pop().unwrap_or("the watch was stopped before any agent had reported".to_owned()));
    }
    if session.is_on_duty() {
        let errors = shutdown.interrupt(async { Ok(session.announce_and_hand_over(&run).await) }).await;
        batch.errors.extend(errors.unwrap_or_default().iter().map(|error| format!("{error:#}")));
    }
    batch.cluster = cluster.clone();
    batch.runs.push(run.clone());
    let statuses = batch.print_and_store(output::print_runs, shutdown).await?;
    shutdown.interrupt(session.after_commit(&run)).await?;
    Ok(gate(&run, &statuses, settings))
}

/// A failure closes the gate even if it has ended.
fn gate(run: &Run, statuses: &[ClusterStatus], settings: &Settings) -> Gate {
    let baselines: BTreeMap<_, _> =
        statuses.iter().filter_map(|it| Some((it.cluster.clone(), it.baseline.clone()?))).collect();
    let at_its_worst =
        reading::statuses_of(&[run.with_findings(run.findings_at_their_worst())], baselines, settings);
    Gate::after(&at_its_worst, settings.fail_on.unwrap_or(FailOn::Fail))
}
