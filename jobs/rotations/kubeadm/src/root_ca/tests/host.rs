//! A host reduced to what it trusts and what it holds. The tests of `host` cover its real files.

use jiff::{SignedDuration, Timestamp};
use keelwatch_ca_holders::Holder;
use keelwatch_node_files::{Entry, Inventory, Layout, paths};
use keelwatch_x509::{
    Bundle, Certificate, KeyType, PrivateKey, Request,
    issue::{Authority, Usage},
};

use crate::{
    host::HostFacts,
    hosts::Delivery,
    protocol::{Goal, Order, RootCaStage, SigningRequest},
};

#[derive(Clone)]
pub struct FakeHost {
    pub trusted: Bundle,
    /// The kubelet's client certificate. On the control plane, it also stands for what the API server serves.
    pub leaf: Certificate,
    key: PrivateKey,
    /// What the controller manager signs with. A worker has none.
    pub signer: Option<Authority>,
    has_signer_file: bool,
    pub has_backups: bool,
    pub skips_probes: bool,
    pub holds_the_vip: bool,
    pub other_holders: Vec<Holder>,
    pub unread_files: Vec<String>,
    /// When its certificate was last written.
    pub leaf_changed: Timestamp,
}

pub fn new_key() -> PrivateKey {
    PrivateKey::generate(KeyType::Ecdsa(256)).unwrap()
}

pub fn client_certificate(ca: &Authority, subject: &str, key: &PrivateKey) -> Certificate {
    let validity = [Timestamp::now(), Timestamp::now() + SignedDuration::from_hours(1_000)];
    ca.issue(&subject.parse().unwrap(), Usage::Client, key, validity).unwrap()
}

impl FakeHost {
    pub fn new(name: &str, ca: &Authority, is_control_plane: bool) -> Self {
        let key = new_key();
        Self {
            trusted: ca.certificate().into(),
            leaf: client_certificate(ca, &format!("O=system:nodes CN=system:node:{name}"), &key),
            key,
            signer: is_control_plane.then(|| ca.clone()),
            has_signer_file: false,
            has_backups: false,
            skips_probes: false,
            holds_the_vip: false,
            other_holders: Vec::new(),
            unread_files: Vec::new(),
            leaf_changed: Timestamp::UNIX_EPOCH,
        }
    }

    /// `stored_key` reads the rotation's Secret.
    pub fn execute(
        &mut self,
        delivery: &Delivery,
        stored_key: impl Fn(&Certificate) -> Option<Authority>,
    ) -> Result<HostFacts, String> {
        assert!(!delivery.with_keys || self.signer.is_some(), "a worker was given the keys");
        let mut sealed_key = None;
        match &delivery.order {
            Order::Survey { key_for: Some(recipient), .. } => {
                let signer = self.signer.as_ref().expect("a worker was asked for the key");
                sealed_key = Some(recipient.seal(signer.expose_pem().as_bytes())?);
            }
            Order::Survey { key_for: None, .. } | Order::Systemd(_) | Order::Task(_) => {}
            Order::Reach(goal) => {
                self.reach(goal, delivery, stored_key(&goal.target).filter(|_| delivery.with_keys))?
            }
            Order::CleanUp if self.has_signer_file => {
                return Err("the controller manager still uses its own signer".to_owned());
            }
            Order::CleanUp => self.has_backups = false,
        }
        let probed = self
            .trusted
            .iter()
            .filter(|ca| delivery.with_keys && !self.skips_probes && stored_key(ca).is_some());
        Ok(HostFacts { key: sealed_key, probed: probed.cloned().collect(), ..self.facts() })
    }

    fn reach(&mut self, goal: &Goal, delivery: &Delivery, new_ca: Option<Authority>) -> Result<(), String> {
        self.has_backups = true;
        match goal.stage {
            RootCaStage::HostsTrustBothCas => {
                self.trusted = self.trusted.with(&goal.both);
                self.has_signer_file = self.signer.is_some() && self.trusted.len() > 1;
            }
            _ if !self.trusted.contains(&goal.target) => {
                return Err("it does not trust the new CA yet".to_owned());
            }
            RootCaStage::HostsUpdateCerts if self.leaf.is_issued_by(&goal.target) => {}
            RootCaStage::HostsUpdateCerts => {
                let request = Request::new(&self.leaf.subject, &self.key)?;
                self.leaf = match (&new_ca, delivery.sign) {
                    (Some(ca), _) => ca.reissue_on_request(&self.leaf, &request, Timestamp::now())?,
                    (None, Some(sign)) => sign(&SigningRequest { current: self.leaf.clone(), request })?,
                    (None, None) => return Err("it has no way to get a certificate".to_owned()),
                };
                self.signer = new_ca;
            }
            _ if !self.leaf.is_issued_by(&goal.target) => {
                return Err("its certificate is still from the old CA".to_owned());
            }
            _ => {
                self.trusted = (&goal.target).into();
                self.has_signer_file = false;
            }
        }
        Ok(())
    }

    fn facts(&self) -> HostFacts {
        let layout = Layout::default();
        let entry = |path: &str, certificates: Vec<Certificate>, key: Option<&PrivateKey>| Entry {
            path: path.to_owned(),
            certificates,
            key: key.map(|key| key.id.clone()),
            changed: Some(if path == paths::KUBELET_CLIENT {
                self.leaf_changed
            } else {
                Timestamp::UNIX_EPOCH
            }),
            ..Entry::default()
        };
        let signer_file = self.signer.as_ref().filter(|_| self.has_signer_file);
        let mut entries = vec![
            entry(&layout.ca_certificate(), self.trusted.to_vec(), self.signer.as_ref().map(Authority::key)),
            entry(paths::KUBELET_CLIENT, vec![self.leaf.clone()], Some(&self.key)),
        ];
        entries.extend(
            signer_file.map(|ca| entry(&layout.signer(), vec![ca.certificate().clone()], Some(ca.key()))),
        );
        let signs_with = if self.has_signer_file { layout.signer() } else { layout.ca_certificate() };
        HostFacts {
            inventory: Inventory { entries, ..Inventory::default() },
            holds_the_vip: self.holds_the_vip,
            other_holders: self.other_holders.clone(),
            unread_files: self.unread_files.clone(),
            signs_with: self.signer.as_ref().map(|_| signs_with),
            ..HostFacts::default()
        }
    }
}
