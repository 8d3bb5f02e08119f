//! Finds running pods that differ from what a new pod would be.

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{Finding, Severity, text::some_of};
use keelwatch_x509::Bundle;

use super::{identity::MeshIdentity, injection::Injection};
use crate::objects::{RunningPod, Workload};

/// If a workload has a correct pod younger than this, a rollout is assumed to be in progress.
const ROLLOUT_TIME: SignedDuration = SignedDuration::from_mins(10);
const PROXY_CERTIFICATE_LIFE: SignedDuration = SignedDuration::from_hours(24);

/// Also returns whether a restart would change any of the pods.
pub fn judge(
    workload: &Workload,
    injection: &Injection,
    pods: &[&RunningPod],
    identity: &MeshIdentity,
    now: Timestamp,
) -> (Vec<Finding>, bool) {
    let anchors_of = |pod: &RunningPod| Bundle::read(pod.anchors.as_ref()?.as_bytes()).ok();
    let has_other_anchors = |pod: &RunningPod| {
        identity
            .anchors
            .as_ref()
            .zip(anchors_of(pod))
            .is_some_and(|(current, own)| current.as_set() != own.as_set())
            || pod.reads_the_bundle && Some(pod.created) < identity.anchors_changed
    };
    let (right, differing): (Vec<&RunningPod>, Vec<_>) =
        pods.iter().partition(|pod| pod.has_proxy == injection.is_meshed());
    let (outdated, right): (Vec<_>, Vec<_>) = right.into_iter().partition(|pod| has_other_anchors(pod));
    let is_stale = !differing.is_empty() || !outdated.is_empty();
    let is_cut_off = |pod: &&RunningPod| anchors_of(pod).is_some_and(|own| identity.is_cut_off(&own));
    let is_rolling_out = right.iter().any(|pod| now.duration_since(pod.created) < ROLLOUT_TIME);
    if is_stale && is_rolling_out && !outdated.iter().any(is_cut_off) {
        return (Vec::new(), true);
    }
    let names = |pods: &[&RunningPod]| some_of(&Vec::from_iter(pods.iter().map(|pod| &pod.name)));
    let restart = format!("Restart it: `keelwatch mesh restart {} --stale`.", workload.namespace);
    let mut findings = Vec::new();
    if !differing.is_empty() {
        let (what, first) = match injection.is_meshed() {
            true => (
                "have no proxy",
                "Check that the proxy injector is running: pods created while it is down get no proxy. ",
            ),
            false => ("still have a proxy", ""),
        };
        let message = format!("These pods {what}, although {}: {}", injection.reason, names(&differing));
        findings.push(workload.place.finding(
            "mesh.not-injected",
            Severity::Warn,
            message,
            format!("{first}{restart}"),
        ));
    }
    let earlier: Vec<_> = right
        .into_iter()
        .filter(|pod| pod.has_proxy && may_hold_an_old_certificate(pod, identity, now))
        .collect();
    let stale_anchor = match () {
        _ if outdated.iter().any(is_cut_off) => {
            Some((Severity::Fail, "do not trust the anchor now in use, so their connections fail", &outdated))
        }
        _ if !outdated.is_empty() => Some((
            Severity::Warn,
            "started with other trust anchors than the current bundle, so the old anchor is still needed",
            &outdated,
        )),
        _ if !earlier.is_empty() => Some((
            Severity::Info,
            "started before the issuer changed, so the old anchor is still needed",
            &earlier,
        )),
        _ => None,
    };
    findings.extend(stale_anchor.map(|(severity, what, pods)| {
        workload.place.finding(
            "mesh.stale-anchor",
            severity,
            format!("These pods {what}: {}", names(pods)),
            &restart,
        )
    }));
    (findings, is_stale || !earlier.is_empty())
}

/// This matters only while there is a second anchor, which someone might remove.
fn may_hold_an_old_certificate(pod: &RunningPod, identity: &MeshIdentity, now: Timestamp) -> bool {
    let issued = identity
        .issuer
        .first()
        .map(|issuer| issuer.not_before)
        .filter(|issued| now.duration_since(*issued) < PROXY_CERTIFICATE_LIFE);
    identity.anchors.as_ref().is_some_and(|anchors| anchors.len() > 1) && Some(pod.created) < issued
}
