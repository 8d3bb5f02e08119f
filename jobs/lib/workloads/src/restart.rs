//! Restarts one workload, one step at a time.

use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::{Cluster, Error};
use keelwatch_results::text::some_of;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::{
    Exclusions, Method, Pod, Restart, WorkloadSnapshot,
    snapshot::{RESTARTED_AT, Workload},
};

#[derive(Debug, PartialEq)]
pub enum RestartProgress {
    Done,
    /// The value says what the restart is waiting for.
    Waiting(String),
}

/// Takes the next step towards replacing the pods created up to `cutoff`. Call it until it is done.
/// It keeps no state, so it is safe to interrupt and call again.
pub async fn advance(
    cluster: &Cluster,
    subject: &str,
    exclusions: &Exclusions,
    cutoff: impl Fn(&WorkloadSnapshot, &str) -> Option<Timestamp>,
) -> Result<RestartProgress, Error> {
    let namespace = subject.split('/').nth(1).unwrap_or_default();
    let snapshot = WorkloadSnapshot::read(cluster, Some(namespace)).await?;
    let Some(workload) = snapshot.workloads.iter().find(|workload| workload.subject() == subject) else {
        return Ok(RestartProgress::Done);
    };
    let cutoff = cutoff(&snapshot, namespace);
    let due = snapshot.due(exclusions, |pod| Some(pod.created) <= cutoff);
    let is_settled = snapshot.is_settled(workload);
    let blocker = due.blockers.iter().find(|blocker| blocker.subject == subject);
    let awaited = match due.restarts.iter().find(|restart| restart.workload.subject() == subject) {
        None if is_settled && blocker.is_none() => return Ok(RestartProgress::Done),
        Some(Restart { method: Method::Rollout, pods, .. }) => {
            roll_out(cluster, workload, cutoff).await?;
            format!(
                "these old pods have not been replaced yet: {}",
                some_of(&Vec::from_iter(pods.iter().map(|pod| &pod.name)))
            )
        }
        Some(Restart { method: Method::Eviction, pods, .. }) if is_settled => {
            evict(cluster, pods[pods.len() - 1]).await?
        }
        _ => blocker.map_or("its pods are not all ready".to_owned(), |blocker| blocker.reason.clone()),
    };
    Ok(RestartProgress::Waiting(format!("{subject} has not restarted: {awaited}")))
}

/// Restarts the workload as `kubectl rollout restart` does, but only once.
async fn roll_out(cluster: &Cluster, workload: &Workload, cutoff: Option<Timestamp>) -> Result<(), Error> {
    let now = cluster.date().await?.unwrap_or(Timestamp::now());
    // A timestamp in the future was written by a machine with a fast clock.
    let is_needed = workload
        .restarted_at
        .is_none_or(|stamp| Some(stamp) <= cutoff || stamp > now + SignedDuration::from_secs(5));
    // A pod created in the same second as the cutoff would need another restart.
    if is_needed && Some(now) > cutoff {
        let patch = json!({"spec": {"template": {"metadata": {"annotations": {RESTARTED_AT: now}}}}});
        cluster.patch::<IgnoredAny>(&workload.object(), &patch).await?;
    }
    Ok(())
}

async fn evict(cluster: &Cluster, pod: &Pod) -> Result<String, Error> {
    match cluster.evict(&pod.namespace, &pod.name, &pod.uid).await {
        Err(refusal) if [404, 409, 429].iter().any(|code| refusal.is_status(*code)) => {
            Ok(format!("{} was not evicted: {refusal}", pod.name))
        }
        evicted => evicted.map(|()| format!("{} is being replaced", pod.name)),
    }
}
