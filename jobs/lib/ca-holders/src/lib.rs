//! Finds what holds a CA, or a certificate from it: before a rotation to protect it, and afterwards to report it.

mod objects;

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelwatch_x509::{Bundle, Certificate, embedded_certificates};
pub use objects::{Search, Unsearched, search};
use serde::{Deserialize, Serialize};

/// Certificates that are stored together, in an API object or in a file.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Holder {
    /// Such as `secret/argocd/prod`, or a file's path.
    pub subject: String,
    /// The key or field that holds them.
    pub field: Option<String>,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    pub certificates: Bundle,
}

/// How a holder depends on a CA that is being replaced.
#[derive(Debug, Clone, PartialEq)]
pub enum Dependence {
    /// It trusts the old CA and not the new one, so it rejects whatever the new one issues.
    TrustsOldOnly,
    /// It keeps working, and keeps accepting whatever the old CA's key signs.
    TrustsBoth,
    /// It has this certificate from the old CA, which is rejected once that CA is dropped.
    IssuedByOld(Certificate),
}

impl Holder {
    /// One holder for each group of certificates in `content`, if that group has anything to do with `cas`.
    pub fn all_in(&self, content: &[u8], cas: &Bundle) -> Vec<Self> {
        let is_related =
            |held: &Bundle| held.iter().any(|own| cas.iter().any(|ca| own == ca || own.is_issued_by(ca)));
        let groups = embedded_certificates(content).into_iter().filter(is_related);
        groups.map(|certificates| Self { certificates, ..self.clone() }).collect()
    }

    /// A CA that is stored with a certificate from it is that certificate's chain. An expired one breaks nothing.
    pub fn dependence(&self, old: &Bundle, new: &[Certificate], now: Timestamp) -> Option<Dependence> {
        let is_from_old =
            |own: &&Certificate| !old.contains(own) && old.iter().any(|ca| own.is_issued_by(ca));
        let mut issued = self.certificates.iter().filter(is_from_old).peekable();
        if issued.peek().is_some() {
            return issued.find(|own| own.not_after > now).cloned().map(Dependence::IssuedByOld);
        }
        let trust =
            if self.certificates.overlaps(new) { Dependence::TrustsBoth } else { Dependence::TrustsOldOnly };
        self.certificates.overlaps(old).then_some(trust)
    }

    /// A phrase such as "its data.config still trusts the old CA".
    pub fn describe(&self, dependence: &Dependence) -> String {
        let place = self.field.as_ref().map_or("it".to_owned(), |field| format!("its {field}"));
        match dependence {
            Dependence::TrustsOldOnly => format!("{place} trusts the old CA and not the new one"),
            Dependence::TrustsBoth => format!("{place} still trusts the old CA"),
            Dependence::IssuedByOld(own) => format!("{place} holds {}, from the old CA", own.label()),
        }
    }
}
