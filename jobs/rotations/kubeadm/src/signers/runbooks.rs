//! The stages of each of the three rotations, in order.

use std::{fmt, marker::PhantomData};

use keelwatch_rotation_driver::{Stage, Targets};
use serde::{Deserialize, Serialize};

use self::{Change::*, Check::*, SignerStage::*};
use crate::{
    credential::Credential,
    task::Phase::{self, *},
};

pub type EtcdCa = Rotating<Etcd>;
pub type FrontProxyCa = Rotating<FrontProxy>;
pub type ServiceAccountKey = Rotating<Tokens>;

impl Runbook for Etcd {
    const NAME: &'static str = "etcd-ca";
    const CREDENTIAL: Credential = Credential::EtcdCa;
    const PAUSE: SignerStage = PodsTrustBothCas;
    const STAGES: &'static [Stage<EtcdCa>] = &[
        once(Start, PassPreflightAndRecord),
        once(Snapshot, SaveEtcdSnapshot),
        once(NewCa, ChooseNewSigner),
        Stage {
            gate: &[HostsCanBeRead],
            verify: &[HostsAreAt(TrustBoth)],
            finish: &[DeleteUploadedCerts],
            ..on_hosts(HostsTrustBothCas, TrustBoth)
        },
        Stage { finish: &[RecordBlockersOf(Switch)], ..on_pods(PodsTrustBothCas, TrustBoth) },
        Stage {
            gate: &[HostsAreAt(TrustBoth), NoPodIsOlderThan(TrustBoth), NothingBreaksAt(Switch)],
            verify: &[HostsAreAt(Switch)],
            ..on_hosts(HostsUpdateCerts, Switch)
        },
        Stage { finish: &[RecordBlockersOf(TrustNew)], ..on_pods(PodsUpdateCerts, Switch) },
        Stage {
            gate: &[HostsAreAt(Switch), NoPodIsOlderThan(Switch), NothingBreaksAt(TrustNew)],
            verify: &[HostsAreAt(TrustNew)],
            finish: &[DeleteUploadedCerts],
            ..on_hosts(HostsTrustNewCa, TrustNew)
        },
        Stage {
            gate: &[HostsAreAt(TrustNew), NothingBreaksAt(TrustNew), NoNewPodKeepsCrashing],
            ..once(Complete, RemoveHostBackups)
        },
    ];
}

impl Runbook for FrontProxy {
    const NAME: &'static str = "front-proxy-ca";
    const CREDENTIAL: Credential = Credential::FrontProxyCa;
    const PAUSE: SignerStage = HostsTrustBothCas;
    const STAGES: &'static [Stage<FrontProxyCa>] = &[
        once(Start, PassPreflightAndRecord),
        once(NewCa, ChooseNewSigner),
        Stage {
            gate: &[HostsCanBeRead],
            verify: &[HostsAreAt(TrustBoth)],
            finish: &[DeleteUploadedCerts, RecordBlockersOf(Switch)],
            ..on_hosts(HostsTrustBothCas, TrustBoth)
        },
        Stage {
            gate: &[HostsAreAt(TrustBoth), ExtensionsAcceptNewCa, NothingBreaksAt(Switch)],
            verify: &[HostsAreAt(Switch)],
            finish: &[RecordBlockersOf(TrustNew)],
            ..on_hosts(HostsUpdateCerts, Switch)
        },
        Stage {
            gate: &[HostsAreAt(Switch), ExtensionsAcceptNewCa, NothingBreaksAt(TrustNew)],
            verify: &[HostsAreAt(TrustNew)],
            finish: &[DeleteUploadedCerts],
            ..on_hosts(HostsTrustNewCa, TrustNew)
        },
        Stage {
            gate: &[HostsAreAt(TrustNew)],
            verify: &[ExtensionsAcceptNewCaAlone],
            ..once(PodsTrustNewCa, DropOldCaForExtensions)
        },
        Stage {
            gate: &[HostsAreAt(TrustNew), NothingBreaksAt(TrustNew), NoNewPodKeepsCrashing],
            ..once(Complete, RemoveHostBackups)
        },
    ];
}

impl Runbook for Tokens {
    const NAME: &'static str = "service-account-key";
    const CREDENTIAL: Credential = Credential::ServiceAccountKey;
    const PAUSE: SignerStage = HostsTrustBothKeys;
    const STAGES: &'static [Stage<ServiceAccountKey>] = &[
        once(Start, PassPreflightAndRecord),
        once(NewKey, ChooseNewSigner),
        Stage {
            gate: &[HostsCanBeRead],
            verify: &[HostsAreAt(TrustBoth)],
            finish: &[DeleteUploadedCerts, RecordBlockersOf(Switch)],
            ..on_hosts(HostsTrustBothKeys, TrustBoth)
        },
        Stage {
            gate: &[HostsAreAt(TrustBoth), NothingBreaksAt(Switch)],
            verify: &[HostsAreAt(Switch)],
            finish: &[DeleteUploadedCerts, RecordTimeOfSwitch],
            ..on_hosts(HostsUseNewKey, Switch)
        },
        Stage { finish: &[RecordBlockersOf(TrustNew)], ..on_pods(PodsUseNewKey, Switch) },
        Stage {
            gate: &[HostsAreAt(Switch), NoPodIsOlderThan(Switch), NothingBreaksAt(TrustNew)],
            prepare: &[ReplaceOwnToken],
            verify: &[HostsAreAt(TrustNew)],
            finish: &[DeleteUploadedCerts],
            ..on_hosts(HostsTrustNewKey, TrustNew)
        },
        Stage {
            gate: &[HostsAreAt(TrustNew), NothingBreaksAt(TrustNew), NoNewPodKeepsCrashing],
            ..once(Complete, RemoveHostBackups)
        },
    ];
}

pub trait Runbook: Clone + 'static {
    const NAME: &'static str;
    const CREDENTIAL: Credential;
    /// The last stage that affects nothing outside the control plane. A run stops there by default.
    const PAUSE: SignerStage;
    const STAGES: &'static [Stage<Rotating<Self>>];
}

/// The driver's `Kind` for a runbook.
#[derive(Clone)]
pub struct Rotating<R>(PhantomData<R>);

#[derive(Clone)]
pub struct Etcd;
#[derive(Clone)]
pub struct FrontProxy;
#[derive(Clone)]
pub struct Tokens;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SignerStage {
    Start,
    Snapshot,
    NewCa,
    NewKey,
    HostsTrustBothCas,
    HostsTrustBothKeys,
    PodsTrustBothCas,
    HostsUpdateCerts,
    HostsUseNewKey,
    PodsUpdateCerts,
    PodsUseNewKey,
    HostsTrustNewCa,
    HostsTrustNewKey,
    PodsTrustNewCa,
    Complete,
}

#[derive(Clone, Copy)]
pub enum Check {
    HostsCanBeRead,
    HostsAreAt(Phase),
    NoPodIsOlderThan(Phase),
    /// No object, file or verifier that keelwatch can see, and does not change, would stop working.
    NothingBreaksAt(Phase),
    /// Each aggregated API answers through each API server, and each of its pods takes a client of the new CA.
    ExtensionsAcceptNewCa,
    ExtensionsAcceptNewCaAlone,
    NoNewPodKeepsCrashing,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    PassPreflightAndRecord,
    SaveEtcdSnapshot,
    ChooseNewSigner,
    BringHostTo(Phase),
    RestartWorkloadFor(Phase),
    /// So that a paused rotation shows what would stop it.
    RecordBlockersOf(Phase),
    RecordTimeOfSwitch,
    DeleteUploadedCerts,
    DropOldCaForExtensions,
    ReplaceOwnToken,
    RemoveHostBackups,
}

const fn once<R: Runbook>(name: SignerStage, change: Change) -> Stage<Rotating<R>> {
    Stage { name, gate: &[], prepare: &[], targets: Targets::Cluster, change, verify: &[], finish: &[] }
}

const fn on_hosts<R: Runbook>(name: SignerStage, phase: Phase) -> Stage<Rotating<R>> {
    Stage { targets: Targets::Hosts, ..once(name, BringHostTo(phase)) }
}

const fn on_pods<R: Runbook>(name: SignerStage, phase: Phase) -> Stage<Rotating<R>> {
    Stage { gate: &[HostsCanBeRead], targets: Targets::Workloads, ..once(name, RestartWorkloadFor(phase)) }
}

/// The stage that makes this change, if the runbook has one.
pub fn stage_with<R: Runbook>(change: Change) -> Option<SignerStage> {
    R::STAGES.iter().find(|stage| stage.change == change).map(|stage| stage.name)
}

pub fn stage_of<R: Runbook>(phase: Phase) -> SignerStage {
    stage_with::<R>(BringHostTo(phase)).unwrap_or(Complete)
}

/// The last phase whose stage of hosts is no later than `stage`.
pub fn phase_at<R: Runbook>(stage: Option<SignerStage>) -> Option<Phase> {
    [TrustNew, Switch, TrustBoth].into_iter().find(|phase| Some(stage_of::<R>(*phase)) <= stage)
}

impl fmt::Display for SignerStage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}
