//! An audit can see traces of a fault that ended before it ran. Only the first run after that fault reports it.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::Run;
use tokio::time::timeout;

use crate::{settings::Settings, storage::Storage};

/// The result is printed first, so it waits only briefly for Git.
const READ_TIME: Duration = Duration::from_secs(10);
/// With no earlier run to go by, this is assumed to be the time between runs, as it is in the chart.
const USUAL_GAP: SignedDuration = SignedDuration::from_hours(1);

pub async fn drop_old_news(runs: &mut [Run], settings: &Settings, storage: &Storage) {
    for run in runs
        .iter_mut()
        .filter(|run| run.findings.iter().any(|it| it.until.is_some_and(|end| end < run.started)))
    {
        let previous =
            if settings.no_store == Some(true) { None } else { previous_start(run, storage).await };
        run.drop_findings_that_ended_before(previous.unwrap_or(run.started - USUAL_GAP).min(run.started));
    }
}

async fn previous_start(run: &Run, storage: &Storage) -> Option<Timestamp> {
    let path = run.latest_path();
    let reading = storage.call(move |store| store.snapshot()?.read(&path, Run::decode));
    let previous = timeout(READ_TIME, reading).await.ok()?.ok()??;
    (!previous.scope.is_partial()).then_some(previous.started)
}
