//! `keelwatch audit`: measure, print, store.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use keelwatch_audit::{Audit, Input, NodeJobs, Standalone};
use keelwatch_input::files::read_source;
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{ClusterStatus, Name, Outcome, lockout};
use tokio::task::spawn_blocking;

use super::batch::Batch;
use crate::{
    alerts::Alerts,
    cluster_name,
    gate::Gate,
    output,
    settings::{FailOn, NEEDS_IMAGE, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

const CLEAN_UP_TIME: Duration = Duration::from_secs(10);

/// `named` are the audits on the command line. With none, all are meant.
pub async fn run(
    named: &[String],
    files: &[PathBuf],
    override_reason: Option<&str>,
    settings: &Settings,
    storage: &Storage,
) -> Result<Gate> {
    let mut shutdown = Shutdown::listen()?;
    let mut batch = new_batch(override_reason, settings, storage)?;
    let name_or = |default| settings.cluster.as_deref().cloned().unwrap_or(Name::resembling(default));
    if !files.is_empty() {
        for outcome in shutdown.interrupt(audit_files(named, files, settings)).await? {
            batch.add(name_or("files"), None, outcome);
        }
    } else if let Some((audit, Standalone { default_name, .. })) = standalone(named, settings)? {
        let outcome = shutdown.interrupt(audit.audit_standalone(&settings.audit_context())).await?;
        batch.add(name_or(default_name), None, outcome);
    } else {
        batch.cluster = Some(audit_cluster(named, settings, storage, &mut batch, &mut shutdown).await?);
    }
    let statuses = batch.print_and_store(output::print_runs, &mut shutdown).await?;
    Ok(gate(&statuses, override_reason, settings))
}

pub fn new_batch<'a>(
    override_reason: Option<&'a str>,
    settings: &'a Settings,
    storage: &'a Storage,
) -> Result<Batch<'a>> {
    let mut batch = Batch::new(settings, storage);
    batch.override_reason = override_reason;
    batch.alerts = Some(Alerts::new(settings)?);
    Ok(batch)
}

pub fn gate(statuses: &[ClusterStatus], override_reason: Option<&str>, settings: &Settings) -> Gate {
    match override_reason {
        Some(_) => Gate::Open,
        None => Gate::after(statuses, settings.fail_on.unwrap_or(FailOn::Fail)),
    }
}

fn asked_for<'a>(named: &[String], settings: &'a Settings) -> Vec<&'a dyn Audit> {
    let mut audits = settings.audits();
    audits.retain(|audit| named.is_empty() || named.iter().any(|name| name == audit.about().name()));
    audits
}

async fn audit_files(named: &[String], files: &[PathBuf], settings: &Settings) -> Result<Vec<Outcome>> {
    let reads_files = |audit: &&dyn Audit| audit.about().reads_files;
    if !named.is_empty() && !asked_for(named, settings).iter().all(reads_files) {
        let readers: Vec<_> =
            settings.audits().into_iter().filter(reads_files).map(|audit| audit.about().name()).collect();
        bail!("-f is for the {} audits", readers.join(", "));
    }
    let paths = files.to_vec();
    // Another thread reads them, so that a signal is still handled while stdin blocks.
    let sources =
        spawn_blocking(move || paths.iter().map(|path| read_source(path)).collect::<Result<Vec<_>>>())
            .await??;
    let outcomes = audit_input(named, &Input::load(sources).await, settings).await?;
    ensure!(!outcomes.is_empty(), "-f has no certificate and no Kubernetes object that could be read");
    Ok(outcomes)
}

pub async fn audit_input(named: &[String], input: &Input, settings: &Settings) -> Result<Vec<Outcome>> {
    let mut audits = asked_for(named, settings);
    // Scripts rely on this order of the results.
    audits.sort_by_key(|audit| audit.about().name());
    let context = settings.audit_context();
    let mut outcomes = Vec::new();
    for audit in audits.into_iter().filter(|audit| audit.about().reads_files) {
        outcomes.extend(audit.audit_files(input, !named.is_empty(), &context).await?);
    }
    Ok(outcomes)
}

/// The audit whose settings point it at something other than a cluster. One that was named takes precedence.
fn standalone<'a>(named: &[String], settings: &'a Settings) -> Result<Option<(&'a dyn Audit, Standalone)>> {
    let shared = settings.shared();
    for audit in asked_for(named, settings).into_iter().chain(settings.audits()) {
        let name = audit.about().name();
        if let Some(target) = audit.standalone(named == [name], &shared) {
            ensure!(named.iter().all(|other| other == name), "{} is for the {name} audit alone", target.flag);
            return Ok(Some((audit, target)));
        }
    }
    Ok(None)
}

pub async fn audit_cluster(
    named: &[String],
    settings: &Settings,
    storage: &Storage,
    batch: &mut Batch<'_>,
    shutdown: &mut Shutdown,
) -> Result<Cluster> {
    let cluster = shutdown.interrupt(settings.connect()).await?;
    let name = shutdown.interrupt(cluster_name::find(&cluster, settings, storage)).await?;
    let needs_image = asked_for(named, settings).iter().any(|audit| audit.node_jobs() != NodeJobs::None);
    let settings = &match needs_image && settings.image.is_none() {
        true => shutdown.interrupt(async { Ok(settings.with_installed_image(&cluster).await) }).await?,
        false => settings.clone(),
    };
    let audits = runnable(named, settings)?;
    let context = settings.audit_context();
    settings.audits().iter().try_for_each(|audit| audit.check_settings(&context.shared))?;
    for audit in audits {
        let fleet = (audit.node_jobs() != NodeJobs::None).then(|| settings.fleet(&cluster)).transpose()?;
        let auditing = audit.audit_cluster(&cluster, fleet.as_ref(), &context);
        let outcome = async {
            match &fleet {
                Some(fleet) => fleet.keep_alive_during(auditing).await,
                None => auditing.await,
            }
        };
        let uid = async {
            let uid = cluster.uid().await.inspect_err(|error| tracing::debug!("no cluster UID: {error}"));
            Ok(uid.ok().flatten())
        };
        match shutdown.interrupt(async { tokio::try_join!(outcome, uid) }).await {
            Ok((outcome, uid)) => batch.add(name.clone(), uid, outcome),
            Err(error) => batch.errors.push(format!("{error:#}")),
        }
        if let Some(fleet) = &fleet {
            remove(fleet, shutdown).await;
        }
        if shutdown.was_asked() {
            break;
        }
    }
    if !shutdown.was_asked() && lockout::keep_only_the_cause(&mut batch.runs) {
        batch
            .errors
            .drain(..)
            .for_each(|error| tracing::warn!("Left out, because the cluster has expired: {error}"));
    }
    Ok(cluster)
}

/// With no audit named, one that cannot run without the image is left out. Anything else that needs it is an error.
fn runnable<'a>(named: &[String], settings: &'a Settings) -> Result<Vec<&'a dyn Audit>> {
    let mut audits = Vec::new();
    for audit in asked_for(named, settings) {
        let name = audit.about().name();
        match audit.node_jobs() {
            _ if settings.image.is_some() => audits.push(audit),
            NodeJobs::None => audits.push(audit),
            NodeJobs::Always if named.is_empty() => {
                tracing::warn!("The {name} audit is left out: {NEEDS_IMAGE}")
            }
            NodeJobs::Always => bail!("cannot run the {name} audit: {NEEDS_IMAGE}"),
            NodeJobs::ForFlag(flag) => bail!("cannot use {flag}: {NEEDS_IMAGE}"),
        }
    }
    Ok(audits)
}

pub async fn remove(fleet: &Fleet, shutdown: &mut Shutdown) {
    let removing = async { Ok(tokio::time::timeout(CLEAN_UP_TIME, fleet.remove()).await??) };
    if let Err(error) = shutdown.drain(CLEAN_UP_TIME, removing).await {
        tracing::warn!("Could not delete the agents, which will expire by themselves: {error:#}");
    }
}
