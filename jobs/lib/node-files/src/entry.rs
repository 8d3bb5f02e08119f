//! The public facts about one file, or one part of a kubeconfig.

use jiff::Timestamp;
use keelwatch_x509::{Certificate, KeyId, Material};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    pub path: String,
    pub part: EntryPart,
    pub certificates: Vec<Certificate>,
    pub key: Option<KeyId>,
    /// Why some or all of it could not be read.
    pub problem: Option<String>,
    /// The file that a kubeconfig names, where it does not hold the certificate itself.
    pub stored_in: Option<String>,
    /// When its file was last written, by the host's clock.
    #[serde(default)]
    pub changed: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub enum EntryPart {
    #[default]
    Whole,
    /// The CAs of the kubeconfig's cluster of this name.
    Cluster(String),
    User(String),
}

impl Entry {
    pub fn of(path: &str, content: Result<Vec<u8>, String>) -> Self {
        match content {
            Ok(bytes) => Self::of_material(path, Material::read(&bytes)),
            Err(problem) => {
                Self::of_material(path, Material { problems: vec![problem], ..Material::default() })
            }
        }
    }

    pub fn of_material(path: &str, Material { certificates, keys, problems }: Material) -> Self {
        let key = keys.into_iter().next().map(|key| key.id);
        Self {
            path: path.to_owned(),
            certificates,
            key,
            problem: problems.into_iter().next(),
            ..Self::default()
        }
    }

    /// Adds the private key that is stored with the certificate.
    pub fn with_key(self, key: Option<Result<Vec<u8>, String>>) -> Self {
        let Some(Self { key, problem, .. }) = key.map(|content| Self::of("", content)) else { return self };
        let problem = problem.or(key.is_none().then(|| "it holds no private key".to_owned()));
        Self {
            key,
            problem: self.problem.clone().or(problem.map(|cause| format!("its key: {cause}"))),
            ..self
        }
    }

    /// Of the keys that are named as its own, takes one that matches, or else the first.
    pub fn choose_key(&mut self, candidates: Vec<KeyId>) {
        let matching = candidates.iter().find(|key| self.certificates.iter().any(|own| own.key_id == **key));
        self.key = self.key.take().or(matching.or(candidates.first()).cloned());
    }

    /// Returns the certificate that matches the key or, failing that, the first one that is not a CA.
    pub fn leaf(&self) -> Option<&Certificate> {
        let all = || self.certificates.iter();
        all()
            .find(|own| Some(&own.key_id) == self.key.as_ref())
            .or(all().find(|own| !own.is_ca))
            .or(all().next())
    }
}
