//! The ConfigMap in which pipelines record their deploys and rotations, for audits to read.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use keelwatch_kube::Cluster;
use keelwatch_parking::Parking;
use keelwatch_results::{
    SCHEMA_VERSION,
    changes::{ChangeKind, ClusterChange},
    text,
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use crate::settings::Settings;

const DEFAULT_NAME: &str = "keelwatch-changes";
const KEY: &str = "changes.json";
const MAX_CHANGES: usize = 200;
const MAX_NAME_CHARS: usize = 200;
const READ_TIME: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
struct Record {
    schema: u32,
    changes: Vec<ClusterChange>,
}

/// Returns `None` if they cannot be read. Then a finding only goes without its coincidence.
pub async fn recorded(cluster: &Cluster, settings: &Settings) -> Option<Vec<ClusterChange>> {
    let record = timeout(READ_TIME, config_map(cluster, settings).record::<Record>(KEY)).await.ok()?;
    let record = record.inspect_err(|error| tracing::debug!("no record of deploys: {error}")).ok()?;
    Some(record.map(|record| record.changes).unwrap_or_default())
}

pub async fn record(kind: ChangeKind, name: &str, settings: &Settings) -> Result<ClusterChange> {
    let cluster = settings.connect().await?;
    let map = config_map(&cluster, settings);
    let failed = || format!("cannot record the change in the ConfigMap {map}");
    // Helm refuses to install over an object that it did not make.
    ensure!(
        map.exists().await.with_context(failed)?,
        "there is no ConfigMap {map}: install the chart, or create it empty"
    );
    let now = Timestamp::now() + cluster.clock_correction().await;
    let to = text::clipped(&text::printable(name.trim()), MAX_NAME_CHARS);
    let change = ClusterChange {
        kind,
        at: Timestamp::from_second(now.as_second())?,
        not_before: None,
        node: None,
        from: None,
        to,
    };
    let add = |record: Option<Record>| {
        let mut changes = record.map(|record| record.changes).unwrap_or_default();
        changes.push(change.clone());
        Record {
            schema: SCHEMA_VERSION,
            changes: changes.split_off(changes.len().saturating_sub(MAX_CHANGES)),
        }
    };
    map.change_record(KEY, add).await.with_context(failed)?;
    Ok(change)
}

fn config_map(cluster: &Cluster, settings: &Settings) -> Parking {
    let name = settings.changes_in.as_ref().map_or(DEFAULT_NAME.to_owned(), |name| name.to_string());
    let is_in_a_pod = cluster.context().is_none();
    Parking::named(
        &if is_in_a_pod { cluster.clone() } else { cluster.in_namespace(&settings.chart_namespace()) },
        &name,
    )
}
