//! Certificates that are trusted together.

use std::{
    collections::{BTreeSet, VecDeque},
    ops::Deref,
};

use keelwatch_results::text::some_of;
use serde::{Deserialize, Serialize};

use crate::{Certificate, Material};

/// The certificates are kept in order, because kubeadm pairs the first with `ca.key`. There are no
/// duplicates.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Bundle(Vec<Certificate>);

impl Bundle {
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        let bundle = Self::from_iter(Material::read_whole(bytes)?.certificates);
        if bundle.is_empty() { Err("it holds no certificate".to_owned()) } else { Ok(bundle) }
    }

    pub fn to_pem(&self) -> String {
        self.iter().map(Certificate::to_pem).collect()
    }

    pub fn with(&self, more: &[Certificate]) -> Self {
        self.iter().chain(more).cloned().collect()
    }

    pub fn without(&self, gone: &[Certificate]) -> Self {
        self.iter().filter(|ca| !gone.contains(ca)).cloned().collect()
    }

    pub fn as_set(&self) -> BTreeSet<&Certificate> {
        self.iter().collect()
    }

    pub fn overlaps(&self, other: &[Certificate]) -> bool {
        self.iter().any(|ca| other.contains(ca))
    }

    /// Whether a chain of signatures leads from `leaf` to one of these CAs, within each CA's flags and path length.
    /// `others` may be used as intermediates. Dates are not checked.
    pub fn verifies(&self, leaf: &Certificate, others: &[Certificate]) -> bool {
        self.has_path(leaf, others, 0)
    }

    /// Whether what `issuer` signs would be verified.
    pub fn lets_issue(&self, issuer: &Certificate, others: &[Certificate]) -> bool {
        self.has_path(issuer, others, u64::from(issuer.subject != issuer.issuer))
    }

    /// Searches the shortest paths first, because those fit the most path lengths.
    fn has_path(&self, start: &Certificate, others: &[Certificate], cas_below: u64) -> bool {
        let mut unused: Vec<_> = others.iter().collect();
        let mut reached = VecDeque::from([(start, cas_below)]);
        while let Some((next, cas_below)) = reached.pop_front() {
            let has_signed_it = |ca: &Certificate| {
                ca.may_sign && ca.path_length.is_none_or(|limit| cas_below <= limit) && next.is_issued_by(ca)
            };
            if self.iter().any(|ca| ca == next || has_signed_it(ca)) {
                return true;
            }
            let signers = unused.extract_if(.., |ca| has_signed_it(ca));
            reached.extend(signers.map(|ca| (ca, cas_below + u64::from(ca.subject != ca.issuer))));
        }
        false
    }

    pub fn labels(&self) -> String {
        some_of(&Vec::from_iter(self.iter().map(Certificate::label)))
    }
}

impl FromIterator<Certificate> for Bundle {
    fn from_iter<T: IntoIterator<Item = Certificate>>(certificates: T) -> Self {
        let mut seen = BTreeSet::new();
        Self(certificates.into_iter().filter(|certificate| seen.insert(certificate.clone())).collect())
    }
}

impl From<&Certificate> for Bundle {
    fn from(only: &Certificate) -> Self {
        Self(vec![only.clone()])
    }
}

impl Deref for Bundle {
    type Target = [Certificate];

    fn deref(&self) -> &[Certificate] {
        &self.0
    }
}
