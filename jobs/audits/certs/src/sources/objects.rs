//! The certificates in a Kubernetes object, whether it is live or in a manifest.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;
use keelwatch_input::manifests::{ENCRYPTED, from_base64, placeholder, secret_entry, secret_placeholder};
use keelwatch_manifests::{PIPE_SOPS, placeholder_remedy};
use keelwatch_node_files::{Entry, Kubeconfig};
use keelwatch_results::{Location, Severity};
use keelwatch_x509::Certificate;
use serde_json::Value;

use super::{nested::Search, pairing};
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

pub fn subject_of(kind: &str, object: &Value) -> String {
    let [namespace, name] =
        ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default());
    Vec::from_iter([&kind.to_lowercase(), namespace, name].into_iter().filter(|part| !part.is_empty()))
        .join("/")
}

pub fn add(kind: &str, object: &Value, origin: &Origin, passwords: &[String], seen: &mut Observation) {
    let mut place = CertLocation::new(Rank::Object, subject_of(kind, object));
    if let Origin::File(location) = origin {
        place.location = Some(location.clone());
    }
    let is_live = matches!(origin, Origin::Live(_));
    // A controller replaces such a caBundle once the object is applied.
    let annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
    let is_replaced = !is_live && annotations.into_iter().any(|(key, _)| key.contains("/inject-ca"));
    let mut add_bundle = |field: String, client: &Value| {
        let service = service_name(&client["service"]).filter(|_| !is_replaced);
        add_ca_bundle(kind, &client["caBundle"], service, place.at(field), seen);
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
        "ConfigMap" => add_config_map(object, &place, is_live, &mut Search::new(seen, passwords)),
        "Secret" => add_secret(object, &place, origin, &mut Search::new(seen, passwords)),
        "SealedSecret" => {
            let mut keys = object["spec"]["encryptedData"].as_object().into_iter().flatten();
            if keys.any(|(key, _)| pairing::is_called_certificate(key)) {
                seen.skip(
                    kind,
                    &place,
                    "sealed",
                    "To judge a sealed certificate, audit its cluster with `--secrets`.",
                );
            }
        }
        // `metadata` may have an earlier version of the object, in kubectl's annotation.
        _ => {
            let fields = object.as_object().into_iter().flatten().filter(|(key, _)| *key != "metadata");
            fields.for_each(|(key, field)| Search::new(seen, passwords).in_tree(field, &place.at(key)));
        }
    }
}

fn service_name(service: &Value) -> Option<String> {
    Some(format!("{}.{}.svc", service["name"].as_str()?, service["namespace"].as_str()?))
}

fn add_ca_bundle(
    kind: &str,
    value: &Value,
    service: Option<String>,
    place: CertLocation,
    seen: &mut Observation,
) {
    match value.as_str().unwrap_or_default() {
        "" => {}
        PLACEHOLDER if kind == "CustomResourceDefinition" => {
            let message = format!(
                "{place} is the placeholder {PLACEHOLDER}. Since Kubernetes 1.31 the API server does not serve a new CRD \
                 with it, and refuses it in an update once the real CA has been filled in"
            );
            let remedy = "Remove the caBundle field, and let the controller that injects the CA add it.";
            seen.findings.push(place.finding("certs.placeholder", Severity::Warn, message, remedy));
        }
        PLACEHOLDER => {
            let remedy = "To judge a caBundle that a controller fills in, audit the cluster once it has.";
            seen.skip("caBundle", &place, &format!("the placeholder {PLACEHOLDER}"), remedy);
        }
        text if let Some(why) = placeholder(text) => {
            seen.skip("caBundle", &place, why, placeholder_remedy(why))
        }
        text => {
            let cert_source =
                CertSource { trusts_service: service, ..CertSource::new(place, Role::Trust, None) };
            seen.add(pem_certificates(from_base64(text)), cert_source);
        }
    }
}

/// Reads a field in which Go expects certificates as PEM. Other forms, and PEM of another kind such as a request, would
/// otherwise pass.
fn pem_certificates(content: Result<Vec<u8>, String>) -> Entry {
    let text = String::from_utf8_lossy(content.as_deref().unwrap_or_default());
    let is_pem = text.lines().any(|line| line.trim_end() == "-----BEGIN CERTIFICATE-----");
    let entry = Entry::of("", content);
    let held = if entry.key.is_some() { "a private key" } else { "PEM of another kind" };
    let problem = match entry.certificates.is_empty() {
        true => Some(format!("it holds {held}, and no certificate")),
        false => (!is_pem)
            .then(|| "Go would find no certificate in it: it must be PEM, with its line breaks".to_owned()),
    };
    Entry { problem: entry.problem.clone().or(problem), ..entry }
}

fn add_config_map(object: &Value, place: &CertLocation, is_live: bool, search: &mut Search) {
    let [namespace, name] =
        ["namespace", "name"].map(|key| object["metadata"][key].as_str().unwrap_or_default());
    let name = (namespace, name);
    let binary = object["binaryData"].as_object().into_iter().flatten();
    let mut others =
        Vec::from_iter(binary.filter_map(|(key, it)| Some((key.as_str(), from_base64(it.as_str()?).ok()?))));
    for (key, text) in object["data"].as_object().into_iter().flatten() {
        let text = text.as_str().unwrap_or_default();
        let (rank, role, ca_kind) = match (name, key.as_str()) {
            _ if let Some(why) =
                placeholder(text).filter(|_| !is_live && pairing::is_called_certificate(key)) =>
            {
                search.seen.skip("ConfigMap", place, why, placeholder_remedy(why));
                continue;
            }
            ((_, ROOT_CA), "ca.crt") => (Rank::RootConfigMap, Role::Trust, CaKind::Cluster),
            (CLUSTER_INFO, "kubeconfig") => (Rank::Object, Role::Trust, CaKind::Cluster),
            (SHARED_CLIENT_CAS, "client-ca-file") => (Rank::Object, Role::TrustOrSeparate, CaKind::Cluster),
            (SHARED_CLIENT_CAS, "requestheader-client-ca-file") => {
                (Rank::Object, Role::TrustOrSeparate, CaKind::FrontProxy)
            }
            _ => {
                others.push((key, text.into()));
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
        entries.into_iter().for_each(|entry| search.seen.add(entry, cert_source.clone()));
    }
    search.in_files(&others, place);
}

fn add_secret(object: &Value, place: &CertLocation, origin: &Origin, search: &mut Search) {
    let maps = ["data", "stringData"].iter().filter_map(|map| object[map].as_object());
    let keys = BTreeSet::from_iter(maps.flat_map(|map| map.keys()).map(String::as_str));
    let unresolved =
        |key: &str| secret_placeholder(object, key).filter(|_| matches!(origin, Origin::File(_)));
    let is_part_of_a_pair = |key: &str| pairing::is_called_certificate(key) || key == "tls.key";
    match keys.iter().filter(|key| is_part_of_a_pair(key)).find_map(|key| unresolved(key)) {
        Some(why) => search.seen.skip("Secret", place, why, placeholder_remedy(why)),
        None if object["sops"].is_object() => {
            search.seen.unrendered.push(place.skipped("Secret", ENCRYPTED, PIPE_SOPS))
        }
        None => {}
    }
    if object["type"] == "kubernetes.io/tls"
        && let Some(missing) = ["tls.crt", "tls.key"].into_iter().find(|key| !keys.contains(key))
    {
        search.seen.unreadable(
            place,
            &format!("it has no {missing}, and Kubernetes refuses a TLS Secret without one"),
        );
    }
    let content = |key: &str| secret_entry(object, key).filter(|_| unresolved(key).is_none());
    let mut others = keys.clone();
    // An empty half of a pair is a fault. One that is filled in later is not.
    let is_certificate_due =
        keys.contains("tls.crt") && unresolved("tls.crt").is_none() && content("tls.key").is_some();
    if let Some(own) = content("tls.crt").or(is_certificate_due.then(|| Ok(Vec::new()))) {
        let is_key_due = keys.contains("tls.key") && unresolved("tls.key").is_none();
        let entry = pem_certificates(own).with_key(content("tls.key").or(is_key_due.then(|| Ok(Vec::new()))));
        add_tls_pair(entry, content("ca.crt"), place, origin, search.seen);
        others.retain(|key| !["tls.crt", "tls.key", "ca.crt"].contains(key));
    }
    let mut files = Vec::new();
    for key in others {
        match content(key) {
            Some(Ok(bytes)) => files.push((key, bytes)),
            Some(Err(cause)) if pairing::is_called_certificate(key) => {
                search.seen.unreadable(&place.at(key), &cause)
            }
            _ => {}
        }
    }
    search.in_files(&files, place);
}

fn add_tls_pair(
    entry: Entry,
    cas: Option<Result<Vec<u8>, String>>,
    place: &CertLocation,
    origin: &Origin,
    seen: &mut Observation,
) {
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
    if let Some(cas) = cas.map(|content| Entry::of("", content)) {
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
