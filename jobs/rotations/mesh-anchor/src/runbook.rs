//! The stages of the rotation, in order, and what its record holds.

use std::{collections::BTreeSet, fmt};

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::rotation::RotationData;
use keelwatch_rotation_driver::{Error, Kind, Record, Stage, Targets};
use keelwatch_x509::{Bundle, Certificate};
use serde::{Deserialize, Serialize};

use self::{
    Check::{ControlPlaneIsReady, IssuerIsNew, LinkedClustersAreReady, Passed},
    MeshStage::*,
};

const STAGES: &[Stage<MeshAnchor>] = &[
    once(Start, &[], Change::PassPreflightAndRecord),
    once(NewCa, &[], Change::StoreKeys),
    restarts(
        ControlPlaneTrustBothCas,
        &[],
        &[Change::PublishBothAnchors, Change::SwitchIssuerIfMeshIsDown, Change::RestartIdentity],
        &[Passed(ControlPlaneTrustBothCas)],
    ),
    restarts(
        PodsTrustBothCas,
        &[Passed(ControlPlaneTrustBothCas), ControlPlaneIsReady],
        &[],
        &[Passed(PodsTrustBothCas)],
    ),
    Stage {
        verify: &[IssuerIsNew],
        ..once(
            UpdateIssuer,
            &[
                Passed(ControlPlaneTrustBothCas),
                Passed(PodsTrustBothCas),
                LinkedClustersAreReady(UpdateIssuer),
            ],
            Change::SwitchIssuer,
        )
    },
    restarts(
        ControlPlaneUpdateCerts,
        &[IssuerIsNew, Passed(ControlPlaneTrustBothCas)],
        &[Change::RestartIdentity],
        &[Passed(ControlPlaneUpdateCerts)],
    ),
    restarts(
        PodsUpdateCerts,
        &[IssuerIsNew, Passed(ControlPlaneTrustBothCas), ControlPlaneIsReady],
        &[],
        &[Passed(PodsUpdateCerts)],
    ),
    restarts(
        ControlPlaneTrustNewCa,
        &[
            IssuerIsNew,
            Passed(ControlPlaneUpdateCerts),
            Passed(PodsUpdateCerts),
            LinkedClustersAreReady(ControlPlaneTrustNewCa),
        ],
        &[Change::DropOldAnchor, Change::RestartIdentity],
        &[Passed(ControlPlaneTrustNewCa)],
    ),
    restarts(
        PodsTrustNewCa,
        &[Passed(ControlPlaneTrustNewCa), ControlPlaneIsReady],
        &[],
        &[Passed(PodsTrustNewCa)],
    ),
    once(
        Complete,
        &[IssuerIsNew, Passed(ControlPlaneTrustNewCa), Passed(PodsTrustNewCa), ControlPlaneIsReady],
        Change::UpdateCopiesOfBundle,
    ),
];

/// A rollback to an anchor or an issuer with less time left than this would be an outage.
pub const LEAST_LIFE: SignedDuration = SignedDuration::from_hours(1);

const fn once(name: MeshStage, gate: &'static [Check], change: Change) -> Stage<MeshAnchor> {
    Stage { name, gate, prepare: &[], targets: Targets::Cluster, change, verify: &[], finish: &[] }
}

const fn restarts(
    name: MeshStage,
    gate: &'static [Check],
    prepare: &'static [Change],
    verify: &'static [Check],
) -> Stage<MeshAnchor> {
    Stage { name, gate, prepare, targets: Targets::Workloads, change: Change::Restart, verify, finish: &[] }
}

#[derive(Clone)]
pub struct MeshAnchor;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MeshStage {
    Start,
    NewCa,
    ControlPlaneTrustBothCas,
    PodsTrustBothCas,
    UpdateIssuer,
    ControlPlaneUpdateCerts,
    PodsUpdateCerts,
    ControlPlaneTrustNewCa,
    PodsTrustNewCa,
    Complete,
}

#[derive(Clone, Copy)]
pub enum Check {
    /// The bundle, and every running proxy that this stage covers, is as the stage leaves it.
    Passed(MeshStage),
    /// Otherwise a restarted pod would get no proxy, or no certificate.
    ControlPlaneIsReady,
    IssuerIsNew,
    LinkedClustersAreReady(MeshStage),
}

#[derive(Clone, Copy)]
pub enum Change {
    PassPreflightAndRecord,
    StoreKeys,
    PublishBothAnchors,
    /// An identity service starts only if its issuer is valid, so with an expired one this comes first.
    SwitchIssuerIfMeshIsDown,
    SwitchIssuer,
    DropOldAnchor,
    /// It goes before the rest of the control plane, which gets its certificates from it.
    RestartIdentity,
    Restart,
    /// A sync may have put the old anchor back in Linkerd's own settings.
    UpdateCopiesOfBundle,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Anchors {
    pub from: Side,
    /// Until the stage `new-ca` it is a copy of `from`.
    pub to: Side,
    pub issuer_only: bool,
    /// The issuer or its anchor had expired when the bundle was to change, so there is no traffic to protect.
    pub was_down: bool,
    /// Proxies may have certificates from `from`. It is false only in a rollback from before the issuer's switch.
    pub from_is_in_use: bool,
    /// The switch of the issuer has begun.
    pub to_is_in_use: bool,
    /// When the change of the issuer began, until the identity service has accepted it.
    pub switch_began: Option<Timestamp>,
    /// When the new issuer was first seen in its Secret.
    pub switched: Option<Timestamp>,
    /// When the last identity pod from before that had gone.
    pub identity_restarted: Option<Timestamp>,
    /// The workloads whose restart has begun. They had a proxy, and must come back with one.
    pub restarted: BTreeSet<String>,
    /// The bundle that the rotation is paused for.
    pub awaited_bundle: Option<Bundle>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Side {
    /// `old` or `new`. Its entries in the rotation's Secret are named after this.
    pub name: String,
    pub anchor: Certificate,
    pub has_anchor_key: bool,
    /// The issuer that the rotation's Secret has for it. cert-manager makes its own.
    pub issuer: Option<Certificate>,
    /// keelwatch made the anchor, so nobody else has its key.
    pub is_generated: bool,
}

impl Side {
    /// No proxy's certificate outlasts its issuer, or that one's anchor.
    pub fn is_down(&self, issuer: &[Certificate], now: Timestamp) -> bool {
        issuer.iter().chain([&self.anchor]).any(|it| it.not_after < now)
    }
}

impl Anchors {
    pub fn starting_from(from: Side, issuer_only: bool, was_down: bool) -> Self {
        Self {
            to: from.clone(),
            from,
            issuer_only,
            was_down,
            from_is_in_use: true,
            to_is_in_use: false,
            switch_began: None,
            switched: None,
            identity_restarted: None,
            restarted: BTreeSet::new(),
            awaited_bundle: None,
        }
    }

    /// The mesh may have come back since it was found down: by hand, or through the rotation that is now rolled back.
    /// Its traffic must then be protected.
    pub fn notice_recovery(&mut self, issuer: &[Certificate], now: Timestamp) {
        let works = issuer.split_first().is_some_and(|(first, rest)| self.dropped().verifies(first, rest))
            && !self.from.is_down(issuer, now);
        self.was_down &= !works;
    }

    /// The times of an earlier switch say nothing about the certificates that were issued since.
    pub fn begin_switch(&mut self, is_issuer_new: bool, now: Timestamp) {
        self.to_is_in_use = true;
        (self.switched, self.identity_restarted) = (None, None);
        self.switch_began = self.switch_began.or((!is_issuer_new).then_some(now));
    }

    /// What every proxy must trust while certificates from both are about.
    pub fn needed(&self) -> Bundle {
        let from = (self.from_is_in_use && !self.was_down).then(|| self.from.anchor.clone());
        from.into_iter().chain([self.to.anchor.clone()]).collect()
    }

    /// What no proxy may trust in the end.
    pub fn dropped(&self) -> Bundle {
        Bundle::from(&self.from.anchor).without(std::slice::from_ref(&self.to.anchor))
    }

    /// Whether this chain, with the issuer first, is what the switch should leave.
    pub fn is_new_issuer(&self, chain: &[Certificate], now: Timestamp) -> bool {
        chain.split_first().is_some_and(|(issuer, rest)| {
            let is_the_old_one = self.issuer_only && self.from.issuer.as_ref() == Some(issuer);
            let can_issue = issuer.may_sign && Bundle::from(&self.to.anchor).lets_issue(issuer, rest);
            can_issue && issuer.is_valid_at(now) && !is_the_old_one
        })
    }
}

impl Kind for MeshAnchor {
    const NAME: &'static str = "mesh-anchor";
    const STAGES: &'static [Stage<Self>] = STAGES;

    type StageName = MeshStage;
    type Check = Check;
    type Change = Change;
    type Credentials = Anchors;

    fn turn_back(record: &mut Record<Self>, now: Timestamp) -> Result<MeshStage, Error> {
        let anchors = &mut record.credentials;
        let old = &anchors.from;
        // With the anchor's key a new issuer can be made. Without it, or if only the issuer changed, the old one is used.
        let issuer = old
            .issuer
            .as_ref()
            .filter(|_| anchors.to_is_in_use && (anchors.issuer_only || !old.has_anchor_key));
        if let Some(ending) =
            [&old.anchor].into_iter().chain(issuer).find(|it| it.not_after.duration_since(now) < LEAST_LIFE)
        {
            return Err(Error::Refused(format!(
                "cannot roll back to {}, which has less than an hour left: continue the rotation instead",
                ending.name_and_expiry()
            )));
        }
        std::mem::swap(&mut anchors.from, &mut anchors.to);
        if record.done == Start {
            anchors.from.issuer = None;
        }
        (anchors.from_is_in_use, anchors.to_is_in_use) = (anchors.to_is_in_use, false);
        (anchors.switch_began, anchors.switched) = (None, None);
        (anchors.identity_restarted, anchors.awaited_bundle) = (None, None);
        Ok(NewCa)
    }

    fn describe(record: &Record<Self>, data: &mut RotationData) {
        let Anchors { from, to, issuer_only, awaited_bundle, .. } = &record.credentials;
        let shown = |side: &Side| if *issuer_only { side.issuer.clone() } else { Some(side.anchor.clone()) };
        let (from, to) = (shown(from), shown(to).filter(|_| record.done > Start));
        (data.from_id, data.to_id) = (from.as_ref().map(Certificate::id), to.as_ref().map(Certificate::id));
        [data.from_sha256, data.to_sha256] = [&from, &to].map(|it| it.as_ref().map(|it| it.sha256.clone()));
        [data.from_name, data.to_name] = [&from, &to].map(|it| it.as_ref().map(Certificate::name_and_expiry));
        data.bundle = awaited_bundle.as_ref().map(Bundle::to_pem);
        data.bundle_is_due = awaited_bundle.is_some();
    }
}

impl MeshStage {
    pub fn is_of_control_plane(self) -> bool {
        [ControlPlaneTrustBothCas, ControlPlaneUpdateCerts, ControlPlaneTrustNewCa].contains(&self)
    }
}

impl fmt::Display for MeshStage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}
