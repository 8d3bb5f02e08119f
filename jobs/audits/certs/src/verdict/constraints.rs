//! Finds certificates whose issuer was not allowed to sign them. OpenSSL and Go reject these.

use std::collections::HashMap;

use keelwatch_results::{Finding, Severity};

use super::catalogue::{Catalogue, CatalogueEntry};
use crate::observation::CertSource;

/// No real chain is longer. CAs that have signed each other would otherwise be followed for ever.
const MAX_DEPTH: usize = 10;

pub fn judge(catalogue: &Catalogue) -> Vec<Finding> {
    let is_orphan = |known: &&CatalogueEntry| known.signer.is_none();
    let mut not_cas: HashMap<_, Vec<_>> =
        catalogue.0.iter().filter(is_orphan).map(|known| (&known.certificate.issuer, Vec::new())).collect();
    for known in catalogue.0.iter().filter(|known| !known.certificate.is_ca) {
        not_cas.get_mut(&known.certificate.subject).into_iter().for_each(|all| all.push(known));
    }
    let finding = |known: &CatalogueEntry| {
        let own = known.certificate;
        let same_name = not_cas.get(&own.issuer).into_iter().flatten().copied().take(100);
        let signer = known
            .signer
            .map(|at| &catalogue.0[at])
            .or_else(|| same_name.into_iter().find(|it| own.is_issued_by(it.certificate)))?;
        let fault = match () {
            _ if signer.certificate == own => return None,
            _ if !signer.certificate.is_ca => {
                format!("is signed by {}, which is not a CA", signer.certificate.label())
            }
            _ if !signer.certificate.may_sign => {
                format!("is signed by {}, whose key usage does not allow that", signer.certificate.label())
            }
            _ => past_path_length(known, catalogue)?,
        };
        let remedy = "Reissue it from a CA that may sign it: one with `CA:TRUE`, `keyCertSign` and a `pathlen` that leaves \
             room for every CA below it.";
        Some(known.place().finding(
            "certs.chain",
            Severity::Fail,
            format!("{} {fault}", known.description()),
            remedy,
        ))
    };
    catalogue.0.iter().filter_map(finding).chain(beside_the_wrong_ca(catalogue)).collect()
}

/// A CA with its issuer's name and another key is stored beside it, and the right one is nowhere, as after half a rotation.
fn beside_the_wrong_ca<'a>(catalogue: &'a Catalogue) -> impl Iterator<Item = Finding> + 'a {
    let mut cas = HashMap::new();
    for known in catalogue.0.iter().filter(|known| known.certificate.is_ca) {
        cas.extend(
            known.cert_sources.iter().map(|it| ((it.place.container(), &known.certificate.subject), known)),
        );
    }
    // The other sources are checked against their own chain, or the cluster's CAs.
    let is_alone =
        |it: &&&CertSource| it.certificates.len() == 1 && it.given_cas.is_none() && it.ca_group.is_none();
    let finding = move |known: &CatalogueEntry| {
        let own = known.certificate;
        let (source, ca) = known
            .cert_sources
            .iter()
            .filter(is_alone)
            .find_map(|it| Some((it, cas.get(&(it.place.container(), &own.issuer))?)))?;
        let message = format!(
            "{}, in {}, is not signed by {}, which is beside it and has its issuer's name",
            own.label(),
            source.place,
            ca.certificate.label()
        );
        let remedy = "Put the CA that signed it there, or reissue it from the one that is there.";
        (!own.is_issued_by(ca.certificate))
            .then(|| source.place.finding("certs.chain", Severity::Fail, message, remedy))
    };
    catalogue.0.iter().filter(|known| known.signer.is_none()).filter_map(finding)
}

/// Reports the highest CA that is too deep. One that only serves TLS, with a needless `CA:TRUE`, is not an issuer.
fn past_path_length(known: &CatalogueEntry, catalogue: &Catalogue) -> Option<String> {
    let own = known.certificate;
    let is_an_issuer =
        own.may_sign && own.subject != own.issuer && (own.sans.is_empty() || !known.signs.is_empty());
    let above = |known: &&CatalogueEntry| {
        known.signer.map(|at| &catalogue.0[at]).filter(|signer| signer.certificate != known.certificate)
    };
    let mut cas_below = 1;
    for ca in std::iter::successors(Some(known), above).skip(1).take(MAX_DEPTH).filter(|_| is_an_issuer) {
        let ca = ca.certificate;
        if let Some(limit) = ca.path_length.filter(|limit| cas_below == limit + 1) {
            return Some(format!(
                "is a CA under {}, which has pathlen:{limit}. So nothing that it signs can be verified",
                ca.label()
            ));
        }
        cas_below += u64::from(ca.subject != ca.issuer);
    }
    None
}
