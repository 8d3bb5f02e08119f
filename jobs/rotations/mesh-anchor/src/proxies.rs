//! Decides which proxies a stage has yet to reach. It does no I/O.

use std::collections::HashMap;

use jiff::Timestamp;
use keelwatch_workloads::{Pod, Proxy};
use keelwatch_x509::{Bundle, Certificate};

use crate::runbook::{Anchors, MeshStage};

const COMPONENT: &str = "linkerd.io/control-plane-component";

/// What is known beside the pods themselves.
pub struct Evidence<'a> {
    pub anchors: &'a Anchors,
    /// When the bundle last changed.
    pub bundle_changed: Option<Timestamp>,
    /// The chain that each proxy served on a new connection, by its pod's UID. One that could not be asked is absent.
    pub served: HashMap<String, Vec<Certificate>>,
    pub now: Timestamp,
}

pub fn is_control_plane(pod: &Pod) -> bool {
    pod.labels.contains_key(COMPONENT)
}

pub fn is_identity(pod: &Pod) -> bool {
    pod.labels.get(COMPONENT).is_some_and(|name| name == "identity")
}

pub fn asks_proxies(stage: MeshStage) -> bool {
    matches!(stage, MeshStage::ControlPlaneUpdateCerts | MeshStage::PodsUpdateCerts)
}

/// `own` has the SHA-256 of each anchor. Others, such as those of linked clusters, make no difference.
pub fn trusts_exactly(own: &[String], needed: &Bundle, dropped: &Bundle) -> bool {
    needed.iter().all(|it| own.contains(&it.sha256)) && !dropped.iter().any(|it| own.contains(&it.sha256))
}

impl Evidence<'_> {
    pub fn is_behind(&self, pod: &Pod, stage: MeshStage) -> bool {
        let Some(proxy) = &pod.proxy else {
            // It was created while the injector was down.
            let was_meshed = pod.owner_subject().is_some_and(|owner| self.anchors.restarted.contains(&owner));
            return was_meshed && !stage.is_of_control_plane();
        };
        is_control_plane(pod) == stage.is_of_control_plane()
            && match stage {
                MeshStage::ControlPlaneTrustBothCas | MeshStage::PodsTrustBothCas => {
                    !self.trusts(pod, proxy, &self.anchors.needed(), &Bundle::default())
                        || self.anchors.was_down && self.predates_switch(pod)
                }
                MeshStage::ControlPlaneUpdateCerts | MeshStage::PodsUpdateCerts => {
                    !self.has_new_certificate(pod)
                }
                _ => {
                    !self.trusts(pod, proxy, &Bundle::from(&self.anchors.to.anchor), &self.anchors.dropped())
                }
            }
    }

    /// A proxy that takes the bundle from the ConfigMap does not show it, so its start must be later than the change.
    fn trusts(&self, pod: &Pod, proxy: &Proxy, needed: &Bundle, dropped: &Bundle) -> bool {
        match &proxy.anchors {
            Some(own) => trusts_exactly(own, needed, dropped),
            None => self.bundle_changed.is_some_and(|changed| pod.created > changed),
        }
    }

    fn has_new_certificate(&self, pod: &Pod) -> bool {
        // A rollback from before the switch, and a new issuer under the same anchor, leave every certificate good.
        let is_any_good = !self.anchors.from_is_in_use || self.anchors.issuer_only;
        let is_good = |chain: &Vec<Certificate>| {
            chain
                .split_first()
                .is_some_and(|(leaf, rest)| Bundle::from(&self.anchors.to.anchor).verifies(leaf, rest))
                && chain.iter().all(|it| it.not_after > self.now)
        };
        // One replica of the identity service may have missed the change of its Secret.
        let may_have_old_issuer =
            is_identity(pod) && self.anchors.from_is_in_use && self.predates_switch(pod);
        !may_have_old_issuer
            && self.served.get(&pod.uid).map_or(is_any_good || !self.predates_identity(pod), is_good)
    }

    /// Times are in whole seconds, so a pod from the same second counts as older.
    fn predates_switch(&self, pod: &Pod) -> bool {
        self.anchors.switched.is_none_or(|switched| pod.created <= switched)
    }

    /// Until the last old identity pod has gone, even a new pod may get a certificate from the old issuer.
    fn predates_identity(&self, pod: &Pod) -> bool {
        match is_identity(pod) {
            true => self.predates_switch(pod),
            false => self.anchors.identity_restarted.is_none_or(|restarted| pod.created <= restarted),
        }
    }
}
