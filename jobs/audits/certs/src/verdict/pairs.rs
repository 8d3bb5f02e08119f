//! Problems that can be seen in a single certificate source, or a single certificate.

use keelwatch_results::{Finding, Severity};
use keelwatch_x509::Bundle;

use super::catalogue::{Catalogue, CatalogueEntry};
use crate::{
    observation::{CertSource, TlsSide},
    sources::access::API_SERVER,
};

/// Skips the `swapped` CAs. They do not match their keys either, but already have a finding.
pub fn wrong_keys(cert_sources: &[CertSource], swapped: &[String]) -> Vec<Finding> {
    let finding = |cert_source: &CertSource| {
        let message = format!(
            "The private key stored with {} does not match {}",
            cert_source.place,
            cert_source.certificates[0].label()
        );
        let remedy = "Restore the key or the certificate that was replaced, or issue a new pair. Whatever loads them will fail at its next start.";
        cert_source.place.finding("certs.key-mismatch", Severity::Fail, message, remedy)
    };
    cert_sources
        .iter()
        .filter(|cert_source| cert_source.has_wrong_key() && !swapped.contains(&cert_source.place.subject))
        .map(finding)
        .collect()
}

pub fn wrong_usages(cert_sources: &[CertSource]) -> Vec<Finding> {
    let finding = |cert_source: &CertSource| {
        let leaf = cert_source.leaf()?;
        let (side, usage) = cert_source.used_as.iter().find_map(|side| match side {
            TlsSide::Server => (!leaf.may_serve).then_some(("server", "serverAuth")),
            TlsSide::Client => (!leaf.may_be_a_client).then_some(("client", "clientAuth")),
        })?;
        let message = format!(
            "{}, in {}, is used by a TLS {side}, but its extended key usage lacks {usage}",
            leaf.label(),
            cert_source.place
        );
        let remedy = format!("Reissue it with `{usage}`. Until then, its peers reject it.");
        Some(cert_source.place.finding("certs.wrong-usage", Severity::Fail, message, &remedy))
    };
    cert_sources.iter().filter_map(finding).collect()
}

/// Verifies each certificate against the CAs stored with it or, if there are none, against its own chain.
pub fn wrong_chains(cert_sources: &[CertSource]) -> Vec<Finding> {
    let finding = |cert_source: &CertSource| {
        let leaf = cert_source.leaf()?;
        let chain = &cert_source.certificates[1..];
        let (severity, cas) = match &cert_source.given_cas {
            Some((cas, is_its_issuers)) if !cert_source.is_verified_by(cas) => {
                (if *is_its_issuers { Severity::Fail } else { Severity::Warn }, cas.labels())
            }
            None if !chain.is_empty()
                && !leaf.is_self_signed()
                && !chain.iter().any(|ca| leaf.is_issued_by(ca)) =>
            {
                // If the name is different too, the chain may just contain an unnecessary root.
                let has_issuer_name = chain.iter().any(|ca| ca.subject == leaf.issuer);
                (
                    if has_issuer_name { Severity::Fail } else { Severity::Warn },
                    Bundle::from_iter(chain.to_vec()).labels(),
                )
            }
            _ => return None,
        };
        if cert_source.place.subject == API_SERVER && has_ca_named_like_issuer(cert_source) {
            return Some(outdated_kubeconfig(cert_source, severity, &cas));
        }
        let message = format!(
            "{}, in {}, was issued by {} and is not signed by {cas}",
            leaf.label(),
            cert_source.place,
            leaf.issuer
        );
        let remedy = "Add the CA that signed this certificate, with any intermediates, to the bundle that its \
             clients use. Or reissue the certificate from a CA that they trust.";
        Some(cert_source.place.finding("certs.chain", severity, message, remedy))
    };
    cert_sources.iter().filter_map(finding).collect()
}

/// A rotation usually keeps the CA's name, so a CA with the right name and the wrong key is likely the old one.
fn has_ca_named_like_issuer(cert_source: &CertSource) -> bool {
    let issuer = &cert_source.certificates[0].issuer;
    let mut trusted = cert_source.given_cas.iter().flat_map(|(cas, _)| cas.iter());
    trusted.any(|ca| ca.subject == *issuer)
}

fn outdated_kubeconfig(api_server: &CertSource, severity: Severity, trusted: &str) -> Finding {
    let message = format!(
        "Your kubeconfig has the cluster's previous CA, or the CA of another cluster. It trusts {trusted}, \
         but the API server's certificate is signed by a different CA with the same name"
    );
    let remedy = "Get a new kubeconfig, or update `certificate-authority-data` in this one.";
    api_server.place.finding("certs.chain", severity, message, remedy)
}

pub fn stale_servers(cert_sources: &[CertSource]) -> Vec<Finding> {
    let finding = |cert_source: &CertSource| {
        let served = cert_source.leaf()?;
        let (file, on_disk) = cert_source.on_disk.as_ref()?;
        let message =
            format!("{} serves {}, but {file} holds {}", cert_source.place, served.label(), on_disk.label());
        let remedy =
            "Check that the file and its key are right, then restart the server so that it loads them.";
        (served != on_disk)
            .then(|| cert_source.place.finding("certs.served-differs", Severity::Warn, message, remedy))
    };
    cert_sources.iter().filter_map(finding).collect()
}

/// A root's signature on itself is ignored, because no client checks it.
pub fn weak(catalogue: &Catalogue) -> Vec<Finding> {
    let finding = |known: &CatalogueEntry| {
        let own = known.certificate;
        let key = own.key_type.is_weak().then(|| format!("has a weak key, {}", own.key_type));
        let hash = own
            .broken_hash
            .filter(|_| own.subject != own.issuer)
            .map(|hash| format!("is signed with {hash}"));
        let faults = Vec::from_iter(key.into_iter().chain(hash)).join(", and ");
        let remedy =
            "Reissue it with RSA of at least 2048 bits, ECDSA or Ed25519, signed with SHA-256 or better.";
        (!faults.is_empty()).then(|| {
            known.place().finding(
                "certs.weak",
                Severity::Warn,
                format!("{} {faults}", known.description()),
                remedy,
            )
        })
    };
    catalogue.0.iter().filter_map(finding).collect()
}
