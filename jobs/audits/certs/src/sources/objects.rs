//! The certificates in a Kubernetes object, whether it is live or in a manifest.

use std::collections::HashMap;

use jiff::Timestamp;
use keelwatch_input::manifests::{from_base64, secret_entry};
use keelwatch_node_files::{Entry, Kubeconfig};
use keelwatch_results::{Location, Severity};
use keelwatch_x509::Certificate;
use serde_json::Value;

use super::kubeadm::role_by_content;
use crate::observation::{CaGroup, CaKind, CertLocation, CertSource, Observation, Rank, Renewal, Role};

pub const ROOT_CA: &str = "kube-root-ca.crt";
pub const CLUSTER_INFO: (&str, &str) = ("kube-public", "cluster-info");
pub const SHARED_CLIENT_CAS: (&str, &str) = ("kube-system", "extension-apiserver-authentication");
/// Charts put this base64 line break in a caBundle that a controller fills in later.
const PLACEHOLDER: &str = "Cg==";

pub enum Origin<'a> {
    Live(&'a HashMap<String, Managed>),
    File(Location),
}

/// A cert-manager Certificate.
pub struct Managed {
    name: String,
    renewal_time: Option<Timestamp>,
}

impl Managed {
    /// Returns the subject of the Certificate's Secret, and the parsed Certificate.
    pub fn of(certificate: &Value) -> Option<(String, Self)> {
        let namespace = certificate["metadata"]["namespace"].as_str()?;
        let name = certificate["metadata"]["name"].as_str()?;
        let renewal_time = certificate["status"]["renewalTime"].as_str().and_then(|time| time.parse().ok());
        let secret = format!("secret/{namespace}/{}", certificate["spec"]["secretName"].as_str()?);
        Some((secret, Self { name: format!("{namespace}/{name}"), renewal_time }))
    }

    fn renewal_of(&self, leaf: &Certificate) -> Renewal {
        let due = leaf.cert_manager_renewal(self.renewal_time);
        Renewal::Automatic { by: format!("cert-manager, through the Certificate {},", self.name), due }
    }
}

pub fn add(kind: &str, object: &Value, origin: &Origin, seen: &mut Observation) {
    let [namespace, name] =
        ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default());
    let parts = [&kind.to_lowercase(), namespace, name];
    let mut place = CertLocation::new(
        Rank::Object,
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("/"),
    );
    if let Origin::File(location) = origin {
        place.location = Some(location.clone());
    }
    let mut add_bundle = |field: String, holder: &Value| {
        if let Some(text) = holder["caBundle"].as_str().filter(|text| !["", PLACEHOLDER].contains(text)) {
            seen.add(Entry::of("", from_base64(text)), CertSource::new(place.at(field), Role::Trust, None));
        }
    };
    match kind {
        "ValidatingWebhookConfiguration" | "MutatingWebhookConfiguration" => {
            for webhook in object["webhooks"].as_array().into_iter().flatten() {
                add_bundle(
                    format!("caBundle of {}", webhook["name"].as_str().unwrap_or_default()),
                    &webhook["clientConfig"],
                );
            }
        }
        "APIService" => add_bundle("caBundle".to_owned(), &object["spec"]),
        "CustomResourceDefinition" => {
            add_bundle("caBundle".to_owned(), &object["spec"]["conversion"]["webhook"]["clientConfig"])
        }
        "ConfigMap" => {
            add_config_map(object, (namespace, name), &place, matches!(origin, Origin::Live(_)), seen)
        }
        "Secret" => add_secret(object, &place, origin, seen),
        _ => {}
    }
}

fn add_config_map(
    object: &Value,
    name: (&str, &str),
    place: &CertLocation,
    is_live: bool,
    seen: &mut Observation,
) {
    for (key, text) in object["data"].as_object().into_iter().flatten() {
        let text = text.as_str().unwrap_or_default();
        let (rank, role, ca_kind) = match (name, key.as_str()) {
            ((_, ROOT_CA), "ca.crt") => (Rank::RootConfigMap, Role::Trust, CaKind::Cluster),
            (CLUSTER_INFO, "kubeconfig") => (Rank::Object, Role::Trust, CaKind::Cluster),
            (SHARED_CLIENT_CAS, "client-ca-file") => (Rank::Object, Role::TrustOrSeparate, CaKind::Cluster),
            (SHARED_CLIENT_CAS, "requestheader-client-ca-file") => {
                (Rank::Object, Role::TrustOrSeparate, CaKind::FrontProxy)
            }
            _ => {
                add_if_it_has_certificates(text.as_bytes(), place.at(key), seen);
                continue;
            }
        };
        let cert_source = CertSource::new(
            CertLocation { rank, ..place.at(key) },
            role,
            CaGroup::live(ca_kind).filter(|_| is_live),
        );
        let entries = match (key.as_str(), Kubeconfig::read(text.as_bytes())) {
            ("kubeconfig", Ok(kubeconfig)) => kubeconfig
                .entries("", &|_| Err("it refers to a file, which is not available here".to_owned())),
            ("kubeconfig", Err(problem)) => vec![Entry::of("", Err(problem))],
            _ => vec![Entry::of("", Ok(text.into()))],
        };
        entries.into_iter().for_each(|entry| seen.add(entry, cert_source.clone()));
    }
}

fn add_secret(object: &Value, place: &CertLocation, origin: &Origin, seen: &mut Observation) {
    let content = |key: &str| secret_entry(object, key);
    let Some(own) = content("tls.crt") else {
        for key in
            ["data", "stringData"].iter().filter_map(|map| object[map].as_object()).flat_map(|map| map.keys())
        {
            add_if_it_has_certificates(
                &content(key).and_then(Result::ok).unwrap_or_default(),
                place.at(key),
                seen,
            );
        }
        return;
    };
    let has_key_field = ["data", "stringData"].iter().any(|map| object[map]["tls.key"].is_string());
    let entry = Entry::of("", own).with_key(content("tls.key").or(has_key_field.then(|| Ok(Vec::new()))));
    if entry.leaf() != entry.certificates.first() {
        let message = format!(
            "In {}, the server's certificate is not the first, so Go and OpenSSL compare the key with the \
             wrong certificate",
            place.at("tls.crt")
        );
        seen.findings.push(place.finding(
            "certs.chain",
            Severity::Warn,
            message,
            "Put the server's own certificate first, and then its CAs.",
        ));
    }
    let mut cert_source = CertSource::new(place.at("tls.crt"), Role::Identity, None);
    if let (Origin::Live(managed), Some(leaf)) = (origin, entry.leaf()) {
        cert_source.renewal =
            managed.get(&place.subject).map_or(Renewal::ByHand, |managed| managed.renewal_of(leaf));
    }
    if let Some(cas) = content("ca.crt").map(|content| Entry::of("", content)) {
        // Some servers keep the CA of their clients there.
        let is_its_issuers = cert_source.renewal != Renewal::ByHand
            || cas
                .certificates
                .iter()
                .any(|ca| entry.certificates.iter().any(|own| own.issuer == ca.subject));
        cert_source.given_cas = (!cas.certificates.is_empty())
            .then(|| (cas.certificates.iter().cloned().collect(), is_its_issuers));
        seen.add(
            cas,
            CertSource::new(CertLocation { rank: Rank::Copy, ..place.at("ca.crt") }, Role::Trust, None),
        );
    }
    seen.add(entry, cert_source);
}

fn add_if_it_has_certificates(bytes: &[u8], place: CertLocation, seen: &mut Observation) {
    if String::from_utf8_lossy(bytes).lines().any(|line| line.starts_with("-----BEGIN CERTIFICATE-----")) {
        let entry = Entry::of("", Ok(bytes.to_vec()));
        let cert_source = CertSource::new(place, role_by_content(&entry), None);
        seen.add(entry, cert_source);
    }
}
