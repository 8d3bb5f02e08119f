//! What must hold before a rotation starts. It does no I/O.

use std::collections::HashSet;

use jiff::Timestamp;
use keelwatch_results::text::some_of;
use keelwatch_workloads::{Blocker, Exclusions, Workload, WorkloadSnapshot};
use keelwatch_x509::{Bundle, Certificate, KeyType};

use crate::{
    install::Signer,
    proxies::{is_control_plane, is_identity, trusts_exactly},
};

const NEEDED_DEPLOYMENTS: [&str; 2] = ["linkerd-destination", "linkerd-proxy-injector"];

/// The anchor of the bundle that the issuer is from. If it was renewed with the same key, that is the later one.
pub fn anchor_in_use(anchors: &Bundle, issuer: &[Certificate]) -> Result<Certificate, String> {
    let signing = anchors.iter().filter(|anchor| Bundle::from(*anchor).verifies(&issuer[0], &issuer[1..]));
    signing.max_by_key(|anchor| anchor.not_after).cloned().ok_or_else(|| {
        format!(
            "the issuer {} is not signed by any trust anchor: add its anchor to the bundle first",
            issuer[0].label()
        )
    })
}

pub fn signer_obstacle(signer: &Signer, issuer_only: bool) -> Option<String> {
    let maker = signer.made_by.as_ref().filter(|_| !issuer_only)?;
    Some(format!(
        "cert-manager makes the anchor itself, through the Certificate {maker}, and would replace the new one with a third \
         that no proxy trusts. Delete that Certificate, and keep its Secret"
    ))
}

/// The rules of `linkerd check`, and room for an issuer.
pub fn new_anchor_obstacle(anchor: &Certificate, now: Timestamp) -> Option<String> {
    let fault = match () {
        _ if !anchor.may_sign => "is not a CA",
        _ if !anchor.is_valid_at(now) => "has expired, or is not valid yet",
        _ if anchor.path_length == Some(0) => "has pathlen:0, which leaves no room for an issuer",
        _ if !matches!(anchor.key_type, KeyType::Ecdsa(256) | KeyType::Rsa(2048 | 4096)) => {
            "must be ECDSA P-256, or RSA of 2048 or 4096 bits"
        }
        _ => return None,
    };
    Some(format!("the anchor {} {fault}", anchor.label()))
}

pub fn control_plane_trouble(snapshot: &WorkloadSnapshot) -> Option<String> {
    let running =
        snapshot.pods.iter().filter(|pod| !pod.is_finished && !pod.is_terminating && !pod.runs_to_completion);
    let pods = Vec::from_iter(running.filter(|pod| is_control_plane(pod)));
    let unready = Vec::from_iter(pods.iter().filter(|pod| !pod.is_ready).map(|pod| pod.subject()));
    let is_scaled_to_zero = |workload: &&Workload| {
        NEEDED_DEPLOYMENTS.contains(&workload.name.as_str())
            && pods.iter().all(|pod| pod.owner_subject() != Some(workload.subject()))
    };
    match () {
        _ if !pods.iter().any(|pod| is_identity(pod)) => {
            Some("Linkerd's identity service has no pod".to_owned())
        }
        _ if let Some(workload) = snapshot.workloads.iter().find(is_scaled_to_zero) => {
            Some(format!("{} has no pod", workload.subject()))
        }
        _ if unready.is_empty() => None,
        _ => Some(format!("these pods of Linkerd's control plane are not ready: {}", some_of(&unready))),
    }
}

/// The gates do not look at excluded pods, so they would pass while the control plane had only the old anchor.
pub fn require_control_plane_included(
    snapshot: &WorkloadSnapshot,
    exclusions: &Exclusions,
) -> Result<(), String> {
    let included = HashSet::<_>::from_iter(snapshot.relevant_pods(exclusions).map(|(pod, _)| &pod.uid));
    let meshed = snapshot.pods.iter().filter(|pod| pod.proxy.is_some() && !pod.is_finished);
    let excluded = meshed.filter(|pod| is_control_plane(pod) && !included.contains(&pod.uid));
    match Vec::from_iter(excluded.map(|pod| pod.subject())) {
        none if none.is_empty() => Ok(()),
        pods => {
            Err(format!("Linkerd's control plane must restart, but these are excluded: {}", some_of(&pods)))
        }
    }
}

/// The meshed pods that keelwatch cannot restart, and that will not end by themselves.
pub fn blockers(snapshot: &WorkloadSnapshot, exclusions: &Exclusions) -> Vec<Blocker> {
    let all = snapshot.due(exclusions, |pod| pod.proxy.is_some()).blockers;
    all.into_iter().filter(|blocker| !blocker.ends_by_itself).collect()
}

/// The workloads whose templates have anchors written into them that a restart would not change. They count even with no pod.
pub fn outdated_templates(
    snapshot: &WorkloadSnapshot,
    exclusions: &Exclusions,
    needed: &Bundle,
    dropped: &Bundle,
) -> Vec<Blocker> {
    let is_outdated = |it: &&Workload| {
        it.written_anchors.as_ref().is_some_and(|own| !trusts_exactly(own, needed, dropped))
            && !exclusions.has_object(&it.subject(), &it.namespace, &it.labels)
    };
    let blocker = |workload: &Workload| Blocker {
        subject: workload.subject(),
        reason: "its template has other anchors written into it: run `linkerd inject --manual` again"
            .to_owned(),
        ends_by_itself: false,
    };
    snapshot.workloads.iter().filter(is_outdated).map(blocker).collect()
}
