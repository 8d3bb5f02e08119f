//! Reads and changes the certificates in a kubeconfig, and preserves everything else.

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_input::manifests;
use keelwatch_results::text;
use keelwatch_x509::{Bundle, Certificate, PrivateKey};
use serde_json::Value;

use crate::{Entry, EntryPart};

const AUTHORITY: &str = "certificate-authority";
const CERTIFICATE: &str = "client-certificate";
const KEY: &str = "client-key";

/// Reads a file that a kubeconfig names.
pub type Load<'a> = &'a dyn Fn(&str) -> Result<Vec<u8>, String>;

/// It holds keys, so it has no `Debug`.
#[derive(Clone, PartialEq)]
pub struct Kubeconfig(Value);

impl Kubeconfig {
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        Self::of(manifests::only_document(&text::decode(bytes)?)?)
            .map_err(|_| "it is not a kubeconfig".to_owned())
    }

    /// Returns the document as the error if it is not a kubeconfig.
    pub fn of(document: Value) -> Result<Self, Value> {
        let is_config = document["kind"] == "Config" || document["kind"].is_null();
        let has_lists = document["clusters"].is_array() || document["users"].is_array();
        if is_config && has_lists { Ok(Self(document)) } else { Err(document) }
    }

    /// Helm values may have lists called `clusters` and `users` too.
    pub fn is_kubectls(&self) -> bool {
        let has_section = |list: &str, section| {
            self.0[list].as_array().into_iter().flatten().any(|it| it[section].is_object())
        };
        self.0["kind"] == "Config" || has_section("clusters", "cluster") || has_section("users", "user")
    }

    pub fn expose(self) -> Value {
        self.0
    }

    pub fn expose_yaml(&self) -> Result<String, String> {
        manifests::to_yaml(&self.0)
    }

    /// Returns one entry for each cluster that has a CA, and each user that has a certificate.
    pub fn entries(&self, path: &str, load: Load) -> Vec<Entry> {
        let entry = |part, section: &Value, field| {
            let entry = Entry::of(path, content(section, field, load)?).with_key(content(section, KEY, load));
            let stored_in = named_file(section, field).map(str::to_owned);
            Some(Entry { part, stored_in, ..entry })
        };
        let clusters =
            self.named("cluster").map(|(name, it)| entry(EntryPart::Cluster(name.to_owned()), it, AUTHORITY));
        let users =
            self.named("user").map(|(name, it)| entry(EntryPart::User(name.to_owned()), it, CERTIFICATE));
        clusters.chain(users).flatten().collect()
    }

    /// The names of a context's cluster and user. By default, the current context's.
    pub fn context(&self, name: Option<&str>) -> Option<[String; 2]> {
        let context = self.section("context", name.or(self.0["current-context"].as_str())?)?;
        Some(["cluster", "user"].map(|key| context[key].as_str().unwrap_or_default().to_owned()))
    }

    pub fn server(&self, cluster: &str) -> Option<&str> {
        self.section("cluster", cluster)?["server"].as_str()
    }

    pub fn authority(&self, cluster: &str, load: Load) -> Result<Bundle, String> {
        let section = self.section("cluster", cluster).and_then(|section| content(section, AUTHORITY, load));
        Bundle::read(&section.ok_or("it names no CA")??)
    }

    /// The PEM of a user's certificate, then that of its key.
    pub fn expose_client(&self, user: &str, load: Load) -> Option<Result<Vec<u8>, String>> {
        let section = self.section("user", user)?;
        let certificate = content(section, CERTIFICATE, load)?;
        let key = content(section, KEY, load)?;
        Some(certificate.and_then(|certificate| Ok([certificate, key?].join(&b'\n'))))
    }

    pub fn set_authority(&mut self, cluster: &str, bundle: &Bundle) {
        self.embed("cluster", cluster, AUTHORITY, &bundle.to_pem());
    }

    pub fn set_client(&mut self, user: &str, certificate: &Certificate, key: &PrivateKey) {
        self.embed("user", user, CERTIFICATE, &certificate.to_pem());
        self.embed("user", user, KEY, &key.expose_pem());
    }

    /// For a certificate of the key that the user already has.
    pub fn set_client_certificate(&mut self, user: &str, certificates: &Bundle) {
        self.embed("user", user, CERTIFICATE, &certificates.to_pem());
    }

    pub fn copy_user(&mut self, name: &str, from: &Self, its_name: &str) {
        let users = self.0.get_mut("users").and_then(Value::as_array_mut).into_iter().flatten();
        for (item, user) in users.filter(|item| item["name"] == name).zip(from.section("user", its_name)) {
            item["user"] = user.clone();
        }
    }

    pub fn cluster_names(&self) -> Vec<String> {
        self.named("cluster").map(|(name, _)| name.to_owned()).collect()
    }

    fn named<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = (&'a str, &'a Value)> {
        let list = self.0[format!("{kind}s")].as_array().into_iter().flatten();
        list.map(move |item| (item["name"].as_str().unwrap_or_default(), &item[kind]))
    }

    fn section<'a>(&'a self, kind: &'a str, name: &str) -> Option<&'a Value> {
        self.named(kind).find(|(own, _)| *own == name).map(|(_, section)| section)
    }

    fn embed(&mut self, kind: &str, name: &str, field: &str, pem: &str) {
        let list = self.0.get_mut(format!("{kind}s")).and_then(Value::as_array_mut).into_iter().flatten();
        let named = list.filter(|item| item["name"].as_str().unwrap_or_default() == name);
        for section in named.filter_map(|item| item.get_mut(kind)?.as_object_mut()) {
            section.shift_remove(field);
            section.insert(format!("{field}-data"), STANDARD.encode(pem).into());
        }
    }
}

fn embedded<'a>(section: &'a Value, field: &str) -> Option<&'a str> {
    section[format!("{field}-data")].as_str().filter(|data| !data.is_empty())
}

fn named_file<'a>(section: &'a Value, field: &str) -> Option<&'a str> {
    section[field].as_str().filter(|path| !path.is_empty() && embedded(section, field).is_none())
}

fn content(section: &Value, field: &str, load: Load) -> Option<Result<Vec<u8>, String>> {
    let decoded = |data| manifests::from_base64(data).map_err(|cause| format!("{field}-data: {cause}"));
    embedded(section, field).map(decoded).or_else(|| named_file(section, field).map(load))
}
