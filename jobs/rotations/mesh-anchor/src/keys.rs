//! Makes or takes the new anchor and issuer, and keeps them and the old ones in the rotation's Secret.

use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use keelwatch_rotation_driver::{Error, RotationStore};
use keelwatch_x509::{Certificate, KeyType, Material, PrivateKey, issue::Authority};

use crate::{MeshAnchorActions, NewAnchor, actions::Run, install::Signer, preflight, runbook::Side};

const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);

/// An anchor, with its key if that is known.
pub struct Anchor {
    pub certificate: Certificate,
    pub authority: Option<Authority>,
}

impl Side {
    pub fn anchor_entry(&self) -> String {
        format!("{}-anchor.pem", self.name)
    }

    /// The certificate's, then the key's.
    pub fn issuer_entries(&self) -> [String; 2] {
        ["crt", "key"].map(|ending| format!("{}-issuer.{ending}", self.name))
    }
}

impl MeshAnchorActions {
    /// Nothing outside the rotation's own Secret changes, so a repeat may make another anchor.
    pub(crate) async fn store_keys(&self, run: &Run<'_>) -> Result<(), Error> {
        let (store, now) = (run.store, run.now());
        let mut anchors = run.credentials()?;
        let (issuer, signer) = (self.install().issuer().await?, self.install().signer().await?);
        let old_key = signer.authority.as_ref().filter(|it| *it.certificate() == anchors.from.anchor);
        let is_by_hand = signer.certificate.is_none();
        let new = self.anchor_to_use(store, &anchors.from.anchor, old_key, &signer, now).await?;
        anchors.from.has_anchor_key = old_key.is_some();
        anchors.to = Side {
            name: "new".to_owned(),
            anchor: new.certificate,
            has_anchor_key: new.authority.is_some(),
            issuer: None,
            is_generated: !anchors.issuer_only && matches!(self.options.anchor, NewAnchor::Generate { .. }),
        };
        let mut entries = Vec::new();
        entries.extend(old_key.map(|it| (anchors.from.anchor_entry(), it.expose_pem().into_bytes())));
        entries.extend(
            new.authority.as_ref().map(|it| (anchors.to.anchor_entry(), it.expose_pem().into_bytes())),
        );
        if is_by_hand {
            anchors.from.issuer = Some(issuer.chain[0].clone());
            entries.extend(
                anchors.from.issuer_entries().into_iter().zip(issuer.entries.map(|(_, content)| content)),
            );
        }
        if let Some(authority) = new.authority.as_ref().filter(|_| is_by_hand) {
            let made = new_issuer(authority, &issuer.chain[0], now)?;
            anchors.to.issuer = Some(made.certificate().clone());
            entries.extend(anchors.to.issuer_entries().into_iter().zip(expose_pair(&made)));
        }
        for (name, content) in entries {
            store.store_key(&name, &content).await?;
        }
        run.amend(|record| record.credentials = anchors)
    }

    /// Also refuses whatever is wrong with the anchor that the user gave.
    pub(crate) async fn anchor_to_use(
        &self,
        store: &RotationStore,
        old: &Certificate,
        old_key: Option<&Authority>,
        signer: &Signer,
        now: Timestamp,
    ) -> Result<Anchor, Error> {
        let issuer_only = self.options.issuer_only;
        let anchor = match &self.options.anchor {
            NewAnchor::File(name, pem) => given(pem).map_err(|cause| format!("{name}: {cause}")),
            NewAnchor::Secret(name) => given(&store.users_secret(name, &["tls.crt", "tls.key"]).await?),
            NewAnchor::Generate { .. } if issuer_only => {
                Ok(Anchor { certificate: old.clone(), authority: old_key.cloned() })
            }
            NewAnchor::Generate { expiry, subject } => {
                let last_day = expiry.and_then(|day| TimeZone::UTC.to_timestamp(day.at(23, 59, 59, 0)).ok());
                let until = last_day
                    .unwrap_or(now + old.not_after.duration_since(old.not_before).clamp(YEAR, YEAR * 10));
                let key = PrivateKey::generate(KeyType::Ecdsa(256));
                let made = key.and_then(|key| {
                    Authority::create(subject.as_ref().unwrap_or(&old.subject), key, now, until)
                });
                made.map(|it| Anchor { certificate: it.certificate().clone(), authority: Some(it) })
            }
        };
        let anchor = anchor.map_err(Error::Refused)?;
        let obstacle = match () {
            _ if issuer_only && anchor.certificate != *old => {
                Some(format!("with --issuer-only, the anchor that you give must be the present one, {}", old.label()))
            }
            _ if issuer_only && !old.is_valid_at(now) => Some("the anchor has expired too, so leave out --issuer-only".to_owned()),
            _ if issuer_only && signer.certificate.is_none() && anchor.authority.is_none() => Some(
                "the anchor's key is not in the cluster: give it with --ca-file. If nobody has it, as after a plain `linkerd \
                 install`, leave out --issuer-only"
                    .to_owned(),
            ),
            _ if issuer_only => None,
            _ if signer.secret.is_none() && matches!(self.options.anchor, NewAnchor::Generate { .. }) => Some(
                "cert-manager signs the issuer outside the cluster, where a generated anchor cannot go. Make the new anchor \
                 there, and give its certificate with --ca-file"
                    .to_owned(),
            ),
            _ if anchor.certificate.key_id == old.key_id => Some("the new anchor has the key of the present one".to_owned()),
            _ => preflight::new_anchor_obstacle(&anchor.certificate, now),
        };
        obstacle.map_or(Ok(anchor), |obstacle| Err(Error::Refused(obstacle)))
    }
}

fn given(pem: &[u8]) -> Result<Anchor, String> {
    match Material::read_whole(pem)? {
        Material { certificates, keys, .. } if keys.is_empty() && certificates.len() == 1 => {
            Ok(Anchor { certificate: certificates[0].clone(), authority: None })
        }
        _ => Authority::read(pem)
            .map(|it| Anchor { certificate: it.certificate().clone(), authority: Some(it) }),
    }
}

/// It has the old one's name and a new key, and lasts as long as the old one, or else a year.
pub fn new_issuer(anchor: &Authority, old: &Certificate, now: Timestamp) -> Result<Authority, Error> {
    let until = now + old.not_after.duration_since(old.not_before).max(YEAR);
    let key = PrivateKey::generate(KeyType::Ecdsa(256));
    key.and_then(|key| anchor.issue_intermediate(&old.subject, key, [now, until])).map_err(Error::Failed)
}

/// Linkerd reads a key of any of the usual forms.
pub fn expose_pair(authority: &Authority) -> [Vec<u8>; 2] {
    [authority.certificate().to_pem(), authority.key().expose_pem()].map(String::into_bytes)
}
