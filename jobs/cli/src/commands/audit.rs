//! `keelwatch audit`: measure, print, store.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, anyhow, bail, ensure};
use clap::ValueEnum;
use keelwatch_input::Source;
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{Finding, Name, Outcome};
use tokio::task::spawn_blocking;

use super::{agent::read_key, batch::Batch};
use crate::{
    alerts::Alerts,
    args::Audit,
    files::{read_source, read_text},
    gate::Gate,
    logging::progress,
    output,
    settings::{FailOn, NEEDS_IMAGE, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

const CLEAN_UP_TIME: Duration = Duration::from_secs(10);

pub async fn run(
    named: &[Audit],
    files: &[PathBuf],
    override_reason: Option<&str>,
    settings: &Settings,
    storage: &Storage,
) -> Result<Gate> {
    let mut shutdown = Shutdown::listen()?;
    let mut batch = Batch::new(settings, storage);
    batch.override_reason = override_reason;
    batch.alerts = Some(Alerts::new(settings)?);
    let name_or = |default| settings.cluster.as_deref().cloned().unwrap_or(Name::resembling(default));
    match &settings.network.peers {
        _ if !files.is_empty() => {
            for outcome in shutdown.interrupt(audit_files(named, files, settings)).await? {
                batch.add(name_or("files"), None, outcome);
            }
        }
        _ if named == [Audit::Certs] && settings.has_only_endpoints() => {
            batch.add(name_or("endpoints"), None, shutdown.interrupt(certs_offline(&[], settings)).await?);
        }
        Some(peers) => {
            ensure!(
                named.iter().all(|audit| *audit == Audit::Network),
                "--peers is for the network audit alone"
            );
            batch.add(name_or("hosts"), None, shutdown.interrupt(sweep_peers(peers, settings)).await?);
        }
        None => batch.cluster = Some(audit_cluster(named, settings, &mut batch, &mut shutdown).await?),
    }
    let statuses = batch.keep(output::print_runs, &mut shutdown).await?;
    Ok(if override_reason.is_some() {
        Gate::Open
    } else {
        Gate::after(&statuses, settings.fail_on.unwrap_or(FailOn::Fail))
    })
}

/// As opposed to a file that the certificate audit could make nothing of.
fn is_of_an_object(finding: &Finding) -> bool {
    !finding.subject.starts_with("file/") && finding.subject != "source/files"
}

/// With no audit named, one that finds nothing of its kind is left out.
async fn audit_files(named: &[Audit], files: &[PathBuf], settings: &Settings) -> Result<Vec<Outcome>> {
    ensure!(
        named.iter().all(|audit| [Audit::Certs, Audit::Mesh].contains(audit)),
        "-f is for the certs and mesh audits"
    );
    let paths = files.to_vec();
    // On another thread, so that a signal is still heard while stdin is awaited.
    let sources =
        spawn_blocking(move || paths.iter().map(|path| read_source(path)).collect::<Result<Vec<_>>>())
            .await??;
    let mut outcomes = Vec::new();
    if named.is_empty() || named.contains(&Audit::Certs) {
        let outcome = certs_offline(&sources, settings).await?;
        outcomes.extend(
            (!named.is_empty() || outcome.trouble.is_none() || outcome.findings.iter().any(is_of_an_object))
                .then_some(outcome),
        );
    }
    if named.is_empty() || named.contains(&Audit::Mesh) {
        let (outcome, has_input) = keelwatch_mesh::audit_files(&sources, &settings.mesh_options());
        ensure!(has_input || named.is_empty(), "-f has no Kubernetes object for the mesh audit");
        outcomes.extend(has_input.then_some(outcome));
    }
    ensure!(!outcomes.is_empty(), "-f has no certificate and no Kubernetes object that could be read");
    Ok(outcomes)
}

async fn certs_offline(files: &[Source], settings: &Settings) -> Result<Outcome> {
    keelwatch_certs::audit_offline(files, &settings.certs_options()).await.map_err(anyhow::Error::msg)
}

async fn sweep_peers(file: &Path, settings: &Settings) -> Result<Outcome> {
    let peers = keelwatch_network::parse_peers(&read_text(file)?, settings.agents.port())
        .map_err(|problem| anyhow!("{}:{problem}", file.display()))?;
    let options = settings.network_options()?;
    let key = read_key(settings.agents.token_file.as_deref())?;
    Ok(keelwatch_network::audit_peers(&peers, &key, &options, &progress).await)
}

async fn audit_cluster(
    named: &[Audit],
    settings: &Settings,
    batch: &mut Batch<'_>,
    shutdown: &mut Shutdown,
) -> Result<Cluster> {
    let cluster = shutdown.interrupt(settings.connect()).await?;
    let name = settings.cluster_name(&cluster)?;
    let settings =
        &match settings.image.is_none() && asked_for(named).any(|audit| uses_agents(audit, settings)) {
            true => shutdown.interrupt(async { Ok(settings.with_installed_image(&cluster).await) }).await?,
            false => settings.clone(),
        };
    let audits = choose(named, settings)?;
    let network = settings.network_options()?;
    for audit in audits {
        let fleet = uses_agents(audit, settings).then(|| settings.fleet(&cluster)).transpose()?;
        let outcome = async {
            anyhow::Ok(match (audit, &fleet) {
                (Audit::Network, Some(fleet)) => {
                    keelwatch_network::audit_cluster(&cluster, fleet, &network, &progress).await?
                }
                (Audit::Network, None) => bail!(NEEDS_IMAGE),
                (Audit::Certs, fleet) => {
                    let options = settings.certs_options();
                    let audit = keelwatch_certs::audit_cluster(&cluster, fleet.as_ref(), &options, &progress);
                    audit.await.map_err(anyhow::Error::msg)?
                }
                (Audit::Mesh, _) => keelwatch_mesh::audit_cluster(&cluster, &settings.mesh_options())
                    .await
                    .map_err(anyhow::Error::msg)?,
                (Audit::Clock, fleet) => {
                    keelwatch_clock::audit(&cluster, fleet.as_ref(), &settings.clock_options(), &progress)
                        .await?
                }
            })
        };
        let uid = async {
            Ok(cluster
                .uid()
                .await
                .inspect_err(|error| tracing::debug!("no cluster UID: {error}"))
                .ok()
                .flatten())
        };
        match shutdown.interrupt(async { tokio::try_join!(outcome, uid) }).await {
            Ok((outcome, uid)) => batch.add(name.clone(), uid, outcome),
            Err(error) => batch.troubles.push(format!("{error:#}")),
        }
        if let Some(fleet) = &fleet {
            remove(fleet, shutdown).await;
        }
        if shutdown.was_asked() {
            break;
        }
    }
    Ok(cluster)
}

fn asked_for(named: &[Audit]) -> impl Iterator<Item = Audit> {
    Audit::value_variants().iter().copied().filter(|audit| named.is_empty() || named.contains(audit))
}

/// With none named, all that can run. One that is named must be able to.
fn choose(named: &[Audit], settings: &Settings) -> Result<Vec<Audit>> {
    let mut audits = Vec::new();
    for audit in asked_for(named) {
        match audit {
            _ if settings.image.is_some() || !uses_agents(audit, settings) => audits.push(audit),
            Audit::Network if named.is_empty() => {
                tracing::warn!("The network audit is left out: {NEEDS_IMAGE}")
            }
            Audit::Network => bail!("cannot run the network audit: {NEEDS_IMAGE}"),
            Audit::Clock => bail!("cannot use --agents: {NEEDS_IMAGE}"),
            Audit::Certs | Audit::Mesh => bail!("cannot use --hosts: {NEEDS_IMAGE}"),
        }
    }
    Ok(audits)
}

fn uses_agents(audit: Audit, settings: &Settings) -> bool {
    match audit {
        Audit::Clock => settings.clock.agents == Some(true),
        Audit::Network => true,
        Audit::Mesh => false,
        Audit::Certs => settings.certs.hosts == Some(true),
    }
}

async fn remove(fleet: &Fleet, shutdown: &mut Shutdown) {
    let removing = async { Ok(tokio::time::timeout(CLEAN_UP_TIME, fleet.remove()).await??) };
    if let Err(error) = shutdown.drain(CLEAN_UP_TIME, removing).await {
        tracing::warn!("The agents are left to end by themselves: {error:#}");
    }
}
