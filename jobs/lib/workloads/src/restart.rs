//! Restarts one workload, and watches it until its old pods are gone.

use std::time::Duration;

use async_recursion::async_recursion as boxed;
use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::{Cluster, Error};
use keelwatch_results::text::some_of;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::{
    Exclusions, Method, Pod, Restart, WorkloadSnapshot,
    workload::{RESTARTED_AT, Workload},
};

const MIN_POLL: Duration = Duration::from_millis(250);
const MAX_POLL: Duration = Duration::from_secs(5);

pub struct RestartRequest<'a> {
    pub subject: &'a str,
    pub exclusions: &'a Exclusions,
    /// Whether a pod must be replaced. It must be false for every pod that is created from now on.
    pub is_due: &'a dyn Fn(&WorkloadSnapshot, &Pod) -> bool,
    /// How long the workload may make no progress. A rollout that keeps moving can take any time.
    pub timeout: Duration,
    /// Called with what the restart is waiting for.
    pub report: &'a dyn Fn(&str),
}

#[derive(Debug, thiserror::Error)]
pub enum RestartError {
    #[error("{0}")]
    Api(#[from] Error),
    #[error("{0}")]
    Stalled(String),
}

/// What to do after one look at the workload.
enum NextStep<'a> {
    Patch,
    Evict(&'a Pod),
    Wait(String),
}

impl RestartRequest<'_> {
    /// It is safe to interrupt and to repeat, because a pod that has been replaced is no longer due.
    #[boxed(?Send)]
    pub async fn run(&self, cluster: &Cluster) -> Result<(), RestartError> {
        let namespace = self.subject.split('/').nth(1).unwrap_or_default();
        let started = Instant::now();
        let mut last_progress = started;
        let mut least_left = usize::MAX;
        let mut our_stamp = None;
        loop {
            let snapshot = WorkloadSnapshot::read(cluster, Some(namespace)).await?;
            let Some(workload) =
                snapshot.workloads.iter().find(|workload| workload.subject() == self.subject)
            else {
                return Ok(());
            };
            let is_due = |pod: &Pod| workload.owns(pod) && (self.is_due)(&snapshot, pod);
            let due = snapshot.due(self.exclusions, is_due);
            let unsettled = snapshot.unsettled_pods(workload);
            let step = match (due.restarts.first(), due.blockers.first()) {
                (Some(restart), _) => next_step(&snapshot, restart, our_stamp),
                (None, Some(blocker)) => NextStep::Wait(blocker.reason.clone()),
                (None, None) if unsettled > 0 => NextStep::Wait("its pods are not all ready".to_owned()),
                (None, None) => return Ok(()),
            };
            let awaited = match step {
                NextStep::Patch => {
                    our_stamp = Some(patch(cluster, workload).await?);
                    "its rollout has only just begun".to_owned()
                }
                NextStep::Evict(pod) => evict(cluster, pod).await?,
                NextStep::Wait(awaited) => awaited,
            };
            // An old pod that goes is progress, even though its replacement is not ready yet.
            let left = 2 * snapshot.relevant_pods(self.exclusions).filter(|(pod, _)| is_due(pod)).count()
                + unsettled;
            if left < least_left {
                least_left = left;
                last_progress = Instant::now();
            } else if last_progress.elapsed() > self.timeout {
                return Err(RestartError::Stalled(format!(
                    "after {} s with no progress, {} has not restarted: {awaited}",
                    self.timeout.as_secs(),
                    self.subject
                )));
            }
            (self.report)(&awaited);
            sleep((started.elapsed() / 20).clamp(MIN_POLL, MAX_POLL)).await;
        }
    }
}

/// The template is patched once at most. If that leaves old pods, as when an operator reverts it, they are evicted.
fn next_step<'a>(
    snapshot: &WorkloadSnapshot,
    restart: &Restart<'a>,
    our_stamp: Option<Timestamp>,
) -> NextStep<'a> {
    let Restart { workload, method, pods } = restart;
    let is_settled = snapshot.unsettled_pods(workload) == 0;
    let newest_due = pods.iter().map(|pod| pod.created).max();
    let is_rolling_out = match our_stamp {
        Some(stamp) => workload.restarted_at == Some(stamp) && newest_due <= Some(stamp),
        // A runner that was killed, or a person, may have begun the rollout.
        None => workload.restarted_at > newest_due && !is_settled,
    };
    if *method == Method::Rollout && is_rolling_out {
        let names = Vec::from_iter(pods.iter().map(|pod| &pod.name));
        NextStep::Wait(format!("these old pods have not been replaced yet: {}", some_of(&names)))
    } else if *method == Method::Rollout && our_stamp.is_none() {
        NextStep::Patch
    } else if let Err(reason) = snapshot.require_eviction_to_be_allowed(pods) {
        NextStep::Wait(format!("its controller undid the rollout, and {reason}"))
    } else if is_settled {
        NextStep::Evict(pods[pods.len() - 1])
    } else {
        NextStep::Wait("its pods are not all ready".to_owned())
    }
}

/// Does what `kubectl rollout restart` does, and returns the time that it wrote.
async fn patch(cluster: &Cluster, workload: &Workload) -> Result<Timestamp, Error> {
    let now = cluster.date().await?.unwrap_or(Timestamp::now());
    // The same value again would change nothing.
    let stamp = if workload.restarted_at == Some(now) { now + SignedDuration::from_secs(1) } else { now };
    let patch = json!({"spec": {"template": {"metadata": {"annotations": {RESTARTED_AT: stamp}}}}});
    cluster.patch::<IgnoredAny>(&workload.object(), &patch).await?;
    Ok(stamp)
}

async fn evict(cluster: &Cluster, pod: &Pod) -> Result<String, Error> {
    match cluster.evict(&pod.namespace, &pod.name, &pod.uid).await {
        Err(refusal) if [404, 409, 429].iter().any(|code| refusal.is_status(*code)) => {
            Ok(format!("{} was not evicted: {refusal}", pod.name))
        }
        evicted => evicted.map(|()| format!("{} is being replaced", pod.name)),
    }
}
