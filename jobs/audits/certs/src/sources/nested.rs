//! Finds certificates at any depth: in an object's fields, in Helm values, and in the files that those hold.

use keelwatch_input::manifests::{self, from_base64};
use keelwatch_node_files::{Entry, EntryPart, Kubeconfig};
use keelwatch_results::text;
use keelwatch_x509::{Keystore, KeystoreError, Material, embedded_certificates, looks_like_material};
use serde_json::Value;

use super::{kubeadm::role_by_content, pairing};
use crate::observation::{CertLocation, CertSource, Observation, Role, TlsSide};

/// Shorter text holds no certificate, and no key that is worth pairing.
const MIN_CHARS: usize = 60;
/// A Secret's manifest in a ConfigMap may hold a kubeconfig, which encodes its certificates once more.
const MAX_LAYERS: usize = 4;
const GIVE_PASSWORD: &str = "To judge a PKCS#12 keystore, give its password with `--keystore-password-file`.";

pub struct Search<'a> {
    pub seen: &'a mut Observation,
    /// For PKCS#12. Those that are stored beside a keystore are tried too.
    pub passwords: &'a [String],
    layers: usize,
}

impl<'a> Search<'a> {
    pub fn new(seen: &'a mut Observation, passwords: &'a [String]) -> Self {
        Self { seen, passwords, layers: 0 }
    }

    pub fn in_tree(&mut self, value: &Value, place: &CertLocation) {
        let children: Vec<(String, &Value)> = match value {
            Value::Object(fields) => fields.iter().map(|(key, value)| (key.clone(), value)).collect(),
            // A list of variables is like a mapping from their names.
            Value::Array(items) if items.iter().any(is_variable) => {
                let child = |(at, item): (usize, _)| {
                    if is_variable(item) {
                        (text_of(&item["name"]), &item["value"])
                    } else {
                        (at.to_string(), item)
                    }
                };
                items.iter().enumerate().map(child).collect()
            }
            Value::Array(items) => {
                items.iter().enumerate().map(|(at, item)| (at.to_string(), item)).collect()
            }
            _ => return,
        };
        let texts = children.iter().filter_map(|(key, value)| Some((key.as_str(), value.as_str()?)));
        let files = texts.filter(|(key, text)| text.len() >= MIN_CHARS || pairing::is_called_password(key));
        let decoded = |(key, text): (_, &str)| {
            let encoded = from_base64(text).ok().filter(|_| text.len() >= MIN_CHARS);
            (key, encoded.unwrap_or_else(|| text.as_bytes().to_vec()))
        };
        self.in_files(&Vec::from_iter(files.map(decoded)), place);
        for (key, child) in children.iter().filter(|(_, child)| child.is_object() || child.is_array()) {
            self.in_tree(child, &place.within(key));
        }
    }

    /// Searches files that are stored side by side, as the keys of a Secret are.
    pub fn in_files(&mut self, files: &[(&str, Vec<u8>)], place: &CertLocation) {
        for (name, bytes) in files.iter().filter(|(_, bytes)| bytes.len() >= MIN_CHARS) {
            let place = place.within(name);
            if let Some(format) = Keystore::of(bytes) {
                let beside = files.iter().filter(|(name, _)| pairing::is_called_password(name));
                let beside = Vec::from_iter(
                    beside.filter_map(|(_, password)| str::from_utf8(password).ok()).map(str::trim_end),
                );
                self.in_keystore(format, bytes, &beside, &place);
            } else if looks_like_material(bytes) {
                self.in_pem_or_der(name, bytes, files, place);
            } else {
                self.in_text(bytes, &place);
            }
        }
    }

    pub fn in_keystore(
        &mut self,
        format: Keystore,
        bytes: &[u8],
        more_passwords: &[&str],
        place: &CertLocation,
    ) {
        let passwords =
            Vec::from_iter(more_passwords.iter().copied().chain(self.passwords.iter().map(String::as_str)));
        match format.read(bytes, &passwords) {
            Ok(groups) => {
                groups.into_iter().for_each(|group| self.add(Entry::of_material("", group), place.clone()))
            }
            Err(KeystoreError::NeedsPassword) => {
                self.seen.skip("keystore", place, "needs a password", GIVE_PASSWORD)
            }
            Err(KeystoreError::Unreadable(cause)) => self.seen.unreadable(place, &cause),
        }
    }

    /// Searches YAML or JSON field by field, and any other text as a whole.
    pub fn in_text(&mut self, bytes: &[u8], place: &CertLocation) {
        let Some(text) = text::decode(bytes).ok().filter(|text| may_hold_certificates(text)) else { return };
        let documents: Result<Vec<_>, _> =
            manifests::documents(&text).map(|document| document.content).collect();
        let is_structured =
            |all: &Vec<Value>| !all.is_empty() && all.iter().all(|it| it.is_object() || it.is_array());
        match documents.ok().filter(|all| is_structured(all) && self.layers < MAX_LAYERS) {
            Some(documents) => {
                self.layers += 1;
                documents.into_iter().for_each(|document| self.in_document(document, place));
                self.layers -= 1;
            }
            None => {
                for bundle in embedded_certificates(text.as_bytes()) {
                    self.add(Entry { certificates: bundle.to_vec(), ..Entry::default() }, place.clone());
                }
            }
        }
    }

    fn in_document(&mut self, document: Value, place: &CertLocation) {
        let kubeconfig = match Kubeconfig::of(document) {
            Ok(kubeconfig) if kubeconfig.is_kubectls() => kubeconfig,
            Ok(other) => return self.in_tree(&other.expose(), place),
            Err(other) => return self.in_tree(&other, place),
        };
        // The files that it names are in some pod.
        let entries = kubeconfig.entries("", &|_| Err(String::new()));
        for entry in entries.into_iter().filter(|entry| !entry.certificates.is_empty()) {
            let within = |part: String, role| CertSource::new(place.within(&part), role, None);
            let cert_source = match &entry.part {
                EntryPart::User(name) => {
                    within(format!("user {name}"), Role::Identity).used_as(&[TlsSide::Client])
                }
                EntryPart::Cluster(name) => within(format!("cluster {name}"), Role::Trust),
                EntryPart::Whole => continue,
            };
            let problem = entry.problem.clone().filter(|problem| !problem.ends_with(": "));
            self.seen.add(Entry { problem, ..entry }, cert_source);
        }
    }

    fn in_pem_or_der(&mut self, name: &str, bytes: &[u8], beside: &[(&str, Vec<u8>)], place: CertLocation) {
        let mut entry = Entry::of("", Ok(bytes.to_vec()));
        if entry.certificates.is_empty() {
            // Charts show the form of a value with a block such as "-----BEGIN CERTIFICATE-----\n...".
            let is_damaged =
                String::from_utf8_lossy(bytes).contains("CERTIFICATE-----\nMI") && bytes.len() > 400;
            entry
                .problem
                .into_iter()
                .filter(|_| is_damaged)
                .for_each(|cause| self.seen.unreadable(&place, &cause));
            return;
        }
        let keys = beside
            .iter()
            .filter(|(key_name, _)| entry.key.is_none() && pairing::is_key_of(key_name, name, &entry));
        let keys = Vec::from_iter(keys.flat_map(|(_, bytes)| Material::read(bytes).keys).map(|key| key.id));
        entry.choose_key(keys);
        self.add(entry, place);
    }

    fn add(&mut self, entry: Entry, place: CertLocation) {
        let cert_source = CertSource::new(place, role_by_content(&entry), None);
        self.seen.add(entry, cert_source);
    }
}

fn is_variable(item: &Value) -> bool {
    item["name"].is_string()
        && item["value"].is_string()
        && item.as_object().is_some_and(|fields| fields.len() == 2)
}

fn text_of(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

/// Whether the text has PEM, or a run of base64 that is long enough for a certificate. Most text has neither.
pub fn may_hold_certificates(text: &str) -> bool {
    const MIN_RUN: usize = 200;
    /// "-----BEGIN" in base64, and the starts of DER and of a Java keystore. These may be wrapped in short lines.
    const ENCODED_STARTS: [&str; 3] = ["LS0tLS1CRUdJTi", "MII", "/u3+7Q"];
    text.contains("-----BEGIN ")
        || text.split(|c: char| !c.is_ascii_alphanumeric() && !"+/".contains(c)).any(|run| {
            run.len() >= MIN_RUN
                || run.len() >= MIN_CHARS && ENCODED_STARTS.iter().any(|start| run.starts_with(start))
        })
}
