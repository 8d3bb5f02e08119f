//! What the three rotations keep in their record, and how it is shown.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelwatch_results::{rotation::RotationData, text::time};
use keelwatch_rotation_driver::{Error, Kind, Record, Stage};
use serde::{Deserialize, Serialize};

use super::runbooks::{Change, Check, Rotating, Runbook, SignerStage, phase_at, stage_with};
use crate::{
    credential::{Credential, Signer},
    new_ca::LEAST_LIFE,
    task::Phase,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Signers {
    pub from: Signer,
    /// It is the same as `from` until there is a new one.
    pub to: Signer,
    pub is_chosen: bool,
    /// Every signer that has been seen or made.
    pub all: Vec<Signer>,
    pub new_keys: bool,
    /// The Secret that the new CA came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_secret: Option<String>,
    /// Where the snapshot of etcd is, for people.
    pub snapshot: Option<String>,
    /// Whether a key that is to be dropped has signed tokens. In an early rollback, none has.
    pub has_old_tokens: bool,
    /// A pod that was created after this has only tokens from the new key.
    pub switched: Option<Timestamp>,
    /// Workloads whose restart has begun, and whose new pods have not been seen ready.
    pub restarting: BTreeSet<String>,
}

impl Signers {
    pub fn new(from: Signer, all: Vec<Signer>) -> Self {
        Self {
            to: from.clone(),
            from,
            is_chosen: false,
            all,
            new_keys: false,
            ca_secret: None,
            snapshot: None,
            has_old_tokens: true,
            switched: None,
            restarting: BTreeSet::new(),
        }
    }

    /// Every signer that is to be dropped.
    pub fn old(&self) -> Vec<Signer> {
        self.all.iter().filter(|signer| Some(*signer) != self.new_one()).cloned().collect()
    }

    pub fn new_one(&self) -> Option<&Signer> {
        Some(&self.to).filter(|_| self.is_chosen)
    }
}

impl<R: Runbook> Kind for Rotating<R> {
    const NAME: &'static str = R::NAME;
    const STAGES: &'static [Stage<Self>] = R::STAGES;
    const CHANGES_WORKERS: bool = false;

    type StageName = SignerStage;
    type Check = Check;
    type Change = Change;
    type Credentials = Signers;

    fn default_until() -> SignerStage {
        R::PAUSE
    }

    fn turn_back(record: &mut Record<Self>, now: Timestamp) -> Result<SignerStage, Error> {
        let has_switched = record.hosts.values().any(|host| phase_at::<R>(host.tried) >= Some(Phase::Switch));
        let signers = &mut record.credentials;
        if let Some(old) = signers.from.ca().filter(|ca| ca.not_after.duration_since(now) < LEAST_LIFE) {
            return Err(Error::Refused(format!(
                "cannot roll back to {}, which has less than a day left (until {}): continue the rotation instead",
                old.label(),
                time(old.not_after)
            )));
        }
        signers.has_old_tokens = has_switched || signers.all.len() > 2;
        signers.is_chosen = true;
        signers.switched = None;
        signers.restarting.clear();
        std::mem::swap(&mut signers.from, &mut signers.to);
        Ok(stage_with::<R>(Change::ChooseNewSigner).unwrap_or(SignerStage::Start))
    }

    fn describe(record: &Record<Self>, data: &mut RotationData) {
        let signers = &record.credentials;
        let sha256 = |signer: &Signer| signer.ca().map(|ca| ca.sha256.clone());
        let phase = phase_at::<R>(Some(record.done));
        data.from_id = Some(signers.from.id());
        data.from_name = Some(signers.from.name());
        data.from_sha256 = sha256(&signers.from);
        if Some(record.done) >= stage_with::<R>(Change::ChooseNewSigner) {
            data.to_id = Some(signers.to.id());
            data.to_name = Some(signers.to.name());
            data.to_sha256 = sha256(&signers.to);
            data.hosts.iter_mut().for_each(|host| host.target_id.clone_from(&data.to_id));
            data.bundle =
                Some(if phase == Some(Phase::TrustNew) { signers.to.to_pem() } else { pem_of(&signers.all) });
            data.bundle_is_due = phase == Some(Phase::TrustBoth) && R::CREDENTIAL != Credential::FrontProxyCa;
        }
        let snapshot = signers.snapshot.as_ref().filter(|_| !record.is_complete());
        data.advice.extend(snapshot.map(|place| {
            format!("A verified snapshot of etcd is in {place}. It is deleted when the rotation completes.")
        }));
        data.advice.extend(advice(R::CREDENTIAL, phase).map(str::to_owned));
    }

    fn published(signers: &Signers) -> Vec<(&'static str, String)> {
        let key = match R::CREDENTIAL {
            Credential::EtcdCa => "etcd-ca.pem",
            Credential::FrontProxyCa => "front-proxy-ca.pem",
            _ => "sa.pub",
        };
        vec![(key, pem_of(&signers.all))]
    }
}

fn pem_of(signers: &[Signer]) -> String {
    signers.iter().map(Signer::to_pem).collect()
}

/// What people must do once `phase` is done.
fn advice(credential: Credential, phase: Option<Phase>) -> Option<&'static str> {
    Some(match (credential, phase?) {
        (Credential::EtcdCa, Phase::TrustBoth) => {
            "Before hosts-update-certs, give the bundle to whatever else connects to etcd, such as Prometheus and backup jobs."
        }
        (Credential::EtcdCa, Phase::Switch) => {
            "Before hosts-trust-new-ca, give those clients a new certificate, such as etcd/healthcheck-client.crt with its key \
             from a control-plane host."
        }
        (Credential::ServiceAccountKey, Phase::TrustBoth) => {
            "Before hosts-use-new-key, give both keys to whatever verifies tokens by itself, and allow an hour for its cache. \
             `kubectl get --raw /openid/v1/jwks` prints them as a JWKS."
        }
        (Credential::ServiceAccountKey, Phase::Switch) => {
            "At hosts-trust-new-key, every token from the old key stops working. Those from `kubectl create token`, and copies \
             outside the cluster, cannot be seen: issue them again first."
        }
        _ => return None,
    })
}
