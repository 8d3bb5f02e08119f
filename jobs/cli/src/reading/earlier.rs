//! What Git holds from a job's earlier runs. A result is printed and announced first, so this waits only briefly.

use std::time::Duration;

use jiff::SignedDuration;
use keelwatch_results::{Name, Run, announce::Notified, decode_document};
use tokio::time::timeout;

use crate::storage::Storage;

const READ_TIME: Duration = Duration::from_secs(8);
/// With no earlier run to go by, this is assumed to be the time between runs, as it is in the chart.
const USUAL_GAP: SignedDuration = SignedDuration::from_hours(1);

#[derive(Default, Clone)]
pub struct Earlier {
    pub latest: Option<Run>,
    pub notified: Notified,
}

pub struct Wanted {
    pub cluster: Name,
    pub job: Name,
    pub with_latest: bool,
}

/// Returns one for each that is wanted. What cannot be read in time counts as missing.
pub async fn read(wanted: Vec<Wanted>, storage: &Storage) -> Vec<Earlier> {
    let nothing = vec![Earlier::default(); wanted.len()];
    let reading = storage.call(move |store| {
        let snapshot = store.snapshot()?;
        let read = |Wanted { cluster, job, with_latest }| {
            let latest =
                with_latest.then(|| snapshot.read(&format!("{cluster}/{job}/latest.json"), Run::decode));
            let notified = snapshot.read(&format!("{cluster}/{job}/notified.json"), decode_document);
            Earlier {
                latest: latest.and_then(Result::ok).flatten().filter(|run| !run.scope.is_partial()),
                notified: notified.ok().flatten().unwrap_or_default(),
            }
        };
        Ok(wanted.into_iter().map(read).collect())
    });
    timeout(READ_TIME, reading).await.ok().and_then(Result::ok).unwrap_or(nothing)
}

pub fn has_old_news(run: &Run) -> bool {
    run.findings.iter().any(|finding| finding.until.is_some_and(|end| end < run.started))
}

impl Earlier {
    /// An audit can see traces of a fault that ended before it ran. Only the first run after that fault reports it.
    pub fn drop_old_news(&self, run: &mut Run) {
        let previous_start =
            self.latest.as_ref().map_or(run.started - USUAL_GAP, |previous| previous.started);
        run.drop_findings_that_ended_before(previous_start.min(run.started));
    }
}
