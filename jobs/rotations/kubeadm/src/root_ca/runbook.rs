//! The stages of a root CA rotation, in order.

use jiff::Timestamp;
use keelwatch_results::{rotation::RotationData, text::time};
use keelwatch_rotation_driver::{Error, Kind, Record, Stage, Targets};

use super::credentials::RootCas;
use crate::{
    new_ca::LEAST_LIFE,
    protocol::RootCaStage::{self, *},
};

const STAGES: &[Stage<RootCa>] = &[
    Stage {
        name: Start,
        gate: &[Check::ClusterIsHealthy, Check::HostsCanBeRotated],
        prepare: &[],
        targets: Targets::Cluster,
        change: Change::StoreOldKey,
        verify: &[],
        finish: &[],
    },
    Stage {
        name: NewCa,
        gate: &[],
        prepare: &[],
        targets: Targets::Cluster,
        change: Change::ChooseNewCa,
        verify: &[],
        finish: &[],
    },
    Stage {
        name: HostsTrustBothCas,
        gate: &[Check::HostsCanBeRead, Check::OpenSslTellsTheCasApart, Check::StaticPodsCanRestart],
        prepare: &[Change::RecordCasInUse, Change::TrustBothCasInOwnKubeconfig],
        targets: Targets::Hosts,
        change: Change::BringHostTo(HostsTrustBothCas),
        verify: &[Check::HostsAreAt(HostsTrustBothCas)],
        finish: &[Change::PublishBothCas],
    },
    Stage {
        name: PodsTrustBothCas,
        gate: &[Check::NamespacesHaveBundleOf(PodsTrustBothCas)],
        prepare: &[],
        targets: Targets::Workloads,
        change: Change::RestartWorkload(PodsTrustBothCas),
        verify: &[Check::WorkloadsRestartedFor(PodsTrustBothCas)],
        finish: &[Change::RecordBlockersAfter(PodsTrustBothCas)],
    },
    Stage {
        name: HostsUpdateCerts,
        gate: &[
            Check::NoPodIsOlderThan(PodsTrustBothCas),
            Check::HostsAreAt(HostsTrustBothCas),
            Check::OpenSslTellsTheCasApart,
            Check::NoHolderBreaksAt(HostsUpdateCerts),
        ],
        prepare: &[Change::ReissueOwnCertificate],
        targets: Targets::Hosts,
        change: Change::BringHostTo(HostsUpdateCerts),
        verify: &[Check::HostsAreAt(HostsUpdateCerts)],
        finish: &[Change::RestartPodsWithHostCredentials, Change::RecordBlockersAfter(HostsUpdateCerts)],
    },
    Stage {
        name: HostsTrustNewCa,
        gate: &[
            Check::NoPodIsOlderThan(HostsUpdateCerts),
            Check::HostsAreAt(HostsUpdateCerts),
            Check::NoHolderBreaksAt(HostsTrustNewCa),
        ],
        prepare: &[Change::ReissueOwnCertificate],
        targets: Targets::Hosts,
        change: Change::BringHostTo(HostsTrustNewCa),
        verify: &[Check::HostsAreAt(HostsTrustNewCa)],
        finish: &[Change::PublishNewCaAlone, Change::DropOldClientCas],
    },
    Stage {
        name: PodsTrustNewCa,
        gate: &[Check::NamespacesHaveBundleOf(PodsTrustNewCa)],
        prepare: &[],
        targets: Targets::Workloads,
        change: Change::RestartWorkload(PodsTrustNewCa),
        verify: &[Check::WorkloadsRestartedFor(PodsTrustNewCa)],
        finish: &[Change::RecordBlockersAfter(PodsTrustNewCa)],
    },
    Stage {
        name: Complete,
        gate: &[
            Check::NewCaAloneIsPublished,
            Check::NoPodIsOlderThan(PodsTrustNewCa),
            Check::HostsAreAt(HostsTrustNewCa),
            Check::NoHolderBreaksAt(Complete),
            Check::NoNewPodKeepsCrashing,
        ],
        prepare: &[],
        targets: Targets::Cluster,
        change: Change::RemoveHostBackups,
        verify: &[],
        finish: &[Change::DistrustOldCaInOwnKubeconfig],
    },
];

#[derive(Clone)]
pub struct RootCa;

#[derive(Clone, Copy)]
pub enum Check {
    ClusterIsHealthy,
    HostsCanBeRotated,
    HostsCanBeRead,
    OpenSslTellsTheCasApart,
    StaticPodsCanRestart,
    HostsAreAt(RootCaStage),
    /// A holder is an object or a file with the old CA, or a certificate from it, that keelwatch does not change.
    NoHolderBreaksAt(RootCaStage),
    NamespacesHaveBundleOf(RootCaStage),
    /// Pods that cannot be restarted do not fail this check.
    WorkloadsRestartedFor(RootCaStage),
    NoPodIsOlderThan(RootCaStage),
    NewCaAloneIsPublished,
    NoNewPodKeepsCrashing,
}

#[derive(Clone, Copy)]
pub enum Change {
    StoreOldKey,
    ChooseNewCa,
    RecordCasInUse,
    TrustBothCasInOwnKubeconfig,
    BringHostTo(RootCaStage),
    PublishBothCas,
    RestartWorkload(RootCaStage),
    RestartPodsWithHostCredentials,
    /// So that a paused rotation shows what would stop its next stage.
    RecordBlockersAfter(RootCaStage),
    ReissueOwnCertificate,
    PublishNewCaAlone,
    DropOldClientCas,
    RemoveHostBackups,
    DistrustOldCaInOwnKubeconfig,
}

const SHARE_THE_BUNDLE: &str = "Before hosts-update-certs, give the bundle to every client outside the cluster: people's kubeconfigs, \
    the pipeline, and whatever deploys from another cluster. A client that trusts only the old CA fails from that stage on.";
const WHAT_WILL_STOP: &str = "At hosts-trust-new-ca, every client certificate from the old CA stops working: copies of admin.conf, \
    such as ~/.kube/config, and those issued to people and pipelines. Tokens, ServiceAccounts and OIDC keep working.";
const HOW_TO_REISSUE: &str = "To replace them in time, run `--until hosts-update-certs`. Then copy /etc/kubernetes/admin.conf from \
    a control-plane host, and issue the others with a CertificateSigningRequest for kubernetes.io/kube-apiserver-client.";
const AFTERWARDS: &str = "Client certificates from the old CA no longer work. Issue new ones with `kubeadm kubeconfig user`. \
    Saved join commands are stale: `kubeadm token create --print-join-command` gives a new one.";

impl Kind for RootCa {
    const NAME: &'static str = "root-ca";
    const STAGES: &'static [Stage<Self>] = STAGES;

    type StageName = RootCaStage;
    type Check = Check;
    type Change = Change;
    type Credentials = RootCas;

    /// Up to here, no client outside the cluster is affected.
    fn default_until() -> RootCaStage {
        PodsTrustBothCas
    }

    fn turn_back(record: &mut Record<Self>, now: Timestamp) -> Result<RootCaStage, Error> {
        let cas = &mut record.credentials;
        if cas.from.not_after.duration_since(now) < LEAST_LIFE {
            return Err(Error::Refused(format!(
                "cannot roll back to {}, which has less than a day left (until {}): continue the rotation instead",
                cas.from.label(),
                time(cas.from.not_after)
            )));
        }
        let is_early =
            cas.all.len() <= 2 && record.hosts.values().all(|host| host.tried < Some(HostsUpdateCerts));
        cas.untouched_before = record.steps.iter().map(|step| step.started).min().filter(|_| is_early);
        cas.bundle_seen = None;
        cas.restarting.clear();
        std::mem::swap(&mut cas.from, &mut cas.to);
        Ok(NewCa)
    }

    fn describe(record: &Record<Self>, data: &mut RotationData) {
        let cas = &record.credentials;
        data.from_id = Some(cas.from.id());
        data.from_sha256 = Some(cas.from.sha256.clone());
        data.from_name = Some(cas.from.name_and_expiry());
        if record.done >= NewCa {
            data.to_id = Some(cas.to.id());
            data.to_sha256 = Some(cas.to.sha256.clone());
            data.to_name = Some(cas.to.name_and_expiry());
            data.hosts.iter_mut().for_each(|host| host.target_id.clone_from(&data.to_id));
            data.bundle =
                Some(if record.done >= HostsTrustNewCa { cas.to.to_pem() } else { cas.all.to_pem() });
            data.bundle_is_due = record.done >= PodsTrustBothCas;
        }
        let advice: &[&str] = match record.done {
            Start | NewCa | HostsTrustBothCas => &[],
            PodsTrustBothCas => &[SHARE_THE_BUNDLE, WHAT_WILL_STOP, HOW_TO_REISSUE],
            HostsUpdateCerts => &[WHAT_WILL_STOP, HOW_TO_REISSUE],
            HostsTrustNewCa | PodsTrustNewCa | Complete => &[AFTERWARDS],
        };
        data.advice = advice.iter().map(|text| (*text).to_owned()).collect();
    }

    fn published(cas: &RootCas) -> Vec<(&'static str, String)> {
        vec![("bundle.pem", cas.all.to_pem())]
    }
}
