//! `keelwatch audit` of several contexts, side by side.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use futures::{StreamExt, stream};

use super::audit;
use crate::{gate::Gate, output, settings::Settings, shutdown::Shutdown, storage::Storage};

const CLUSTERS_AT_ONCE: usize = 8;

/// A cluster that cannot be audited gives exit 2, after the others are printed and stored.
pub async fn run(
    contexts: Vec<String>,
    named: &[String],
    override_reason: Option<&str>,
    settings: &Settings,
    storage: &Storage,
) -> Result<Gate> {
    ensure!(
        settings.cluster.is_none(),
        "--cluster names one cluster: leave it out to audit several contexts"
    );
    ensure!(settings.baseline.is_none(), "--baseline is for one cluster: leave it out to use each one's own");
    let mut shutdown = Shutdown::listen()?;
    let each = Vec::from_iter(contexts.into_iter().map(|context| settings.in_context(context)));
    let each = shutdown.interrupt(async { Ok(one_for_each_cluster(each).await) }).await?;
    // Every listener exists before the first audit, so that a signal also reaches the clusters that are waiting.
    let listeners = each.iter().map(|_| Shutdown::listen()).collect::<Result<Vec<_>>>()?;
    let measure = async |(settings, mut shutdown)| {
        let mut batch = audit::new_batch(override_reason, settings, storage)?;
        batch.cluster =
            Some(audit::audit_cluster(named, settings, storage, &mut batch, &mut shutdown).await?);
        let statuses = batch.judge(&mut shutdown).await?;
        anyhow::Ok((batch, statuses, shutdown))
    };
    let measured = stream::iter(each.iter().zip(listeners).enumerate())
        .map(async |(index, own)| (index, measure(own).await))
        .buffer_unordered(CLUSTERS_AT_ONCE);
    let mut errors = Vec::new();
    let mut statuses = Vec::new();
    let mut batches = Vec::new();
    for (index, measured) in measured.collect::<BTreeMap<_, _>>().await {
        let context = each[index].contexts().join("");
        match measured {
            Ok((batch, own, shutdown)) => {
                statuses.extend(own);
                batches.push((context, batch, shutdown));
            }
            Err(error) => errors.push(error.context(format!("context {context}"))),
        }
    }
    let runs = Vec::from_iter(batches.iter().flat_map(|(_, batch, _)| batch.runs.clone()));
    errors.extend(output::print_runs(&runs, &statuses, settings).err());
    for (context, batch, mut shutdown) in batches {
        errors.extend(batch.store(&mut shutdown).await.with_context(|| format!("context {context}")).err());
    }
    if !errors.is_empty() {
        bail!(Vec::from_iter(errors.iter().map(|error| format!("{error:#}"))).join("; "));
    }
    Ok(audit::gate(&statuses, override_reason, settings))
}

/// Several contexts often name one cluster, and two sweeps of it would want the same ports.
async fn one_for_each_cluster(all: Vec<Settings>) -> Vec<Settings> {
    let uid_of = async |settings: &Settings| settings.connect().await.ok()?.uid().await.ok()?;
    let uids: Vec<_> = stream::iter(&all).map(uid_of).buffered(CLUSTERS_AT_ONCE).collect().await;
    let mut first_context = BTreeMap::new();
    let is_first = |(settings, uid): &(Settings, Option<String>)| {
        let context = settings.contexts().join("");
        let first = uid.clone().map_or(&context, |uid| first_context.entry(uid).or_insert(context.clone()));
        if *first != context {
            tracing::info!("The context {context} is left out, because it is the same cluster as {first}");
        }
        *first == context
    };
    all.into_iter().zip(uids).filter(is_first).map(|(settings, _)| settings).collect()
}
