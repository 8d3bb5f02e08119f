//! One workload's restart, a move at a time.

use http::Method as Verb;
use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::{Cluster, Error};
use keelwatch_results::text::some_of;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::{
    Exclusions, Method, Pod, Restart, WorkloadSnapshot,
    snapshot::{RESTARTED_AT, Workload},
};

/// Makes the next move towards replacing the pods created up to `cutoff`, and says what is still awaited.
/// Call it until it gives `Ok(())`. It keeps no state, so it can be cut off and begun again.
pub async fn advance(
    cluster: &Cluster,
    subject: &str,
    exclusions: &Exclusions,
    cutoff: impl Fn(&WorkloadSnapshot, &str) -> Option<Timestamp>,
) -> Result<Result<(), String>, Error> {
    let namespace = subject.split('/').nth(1).unwrap_or_default();
    let snapshot = WorkloadSnapshot::read(cluster, Some(namespace)).await?;
    let Some(workload) = snapshot.workloads.iter().find(|workload| workload.subject() == subject) else {
        return Ok(Ok(()));
    };
    let cutoff = cutoff(&snapshot, namespace);
    let due = snapshot.due(exclusions, |pod| Some(pod.created) <= cutoff);
    let is_settled = snapshot.is_settled(workload);
    let blocker = due.blockers.iter().find(|blocker| blocker.starts_with(&format!("{subject} ")));
    let awaited = match due.restarts.iter().find(|restart| restart.workload.subject() == subject) {
        None if is_settled && blocker.is_none() => return Ok(Ok(())),
        Some(Restart { method: Method::Rollout, pods, .. }) => {
            roll_out(cluster, workload, cutoff).await?;
            format!(
                "these pods are still there: {}",
                some_of(&Vec::from_iter(pods.iter().map(|pod| &pod.name)))
            )
        }
        Some(Restart { method: Method::Eviction, pods, .. }) if is_settled => {
            evict(cluster, pods[pods.len() - 1]).await?
        }
        _ => blocker.cloned().unwrap_or("its pods are not all ready".to_owned()),
    };
    Ok(Err(format!("{subject} has not restarted: {awaited}")))
}

/// As `kubectl rollout restart` does, and only once.
async fn roll_out(cluster: &Cluster, workload: &Workload, cutoff: Option<Timestamp>) -> Result<(), Error> {
    let now = cluster.date().await?.unwrap_or(Timestamp::now());
    // A stamp from the future is that of somebody's fast clock.
    let is_needed = workload
        .restarted_at
        .is_none_or(|stamp| Some(stamp) <= cutoff || stamp > now + SignedDuration::from_secs(5));
    // A pod made in the second of the cutoff would itself be due.
    if is_needed && Some(now) > cutoff {
        let url =
            format!("/apis/apps/v1/namespaces/{}/{}s/{}", workload.namespace, workload.kind, workload.name);
        let patch = json!({"spec": {"template": {"metadata": {"annotations": {RESTARTED_AT: now}}}}});
        cluster.request::<IgnoredAny>(Verb::PATCH, &url, Some(&patch)).await?;
    }
    Ok(())
}

async fn evict(cluster: &Cluster, pod: &Pod) -> Result<String, Error> {
    let url = format!("/api/v1/namespaces/{}/pods/{}/eviction", pod.namespace, pod.name);
    // A StatefulSet's next pod has the same name.
    let options = json!({"preconditions": {"uid": pod.uid}});
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}, "deleteOptions": options});
    match cluster.request::<IgnoredAny>(Verb::POST, &url, Some(&eviction)).await {
        Err(refusal) if [404, 409, 429].iter().any(|code| refusal.is_status(*code)) => {
            Ok(format!("{} was not evicted: {refusal}", pod.name))
        }
        evicted => evicted.map(|_| format!("{} is being replaced", pod.name)),
    }
}
