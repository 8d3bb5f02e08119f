//! The credentials that kubeadm makes, and where a host keeps each.

use keelwatch_node_files::Layout;
use keelwatch_x509::{Bundle, Certificate, KeyId, PublicKey};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Credential {
    #[default]
    RootCa,
    Leaves,
    EtcdCa,
    FrontProxyCa,
    ServiceAccountKey,
}

/// The public half of what signs: a CA signs certificates, and the ServiceAccount key signs tokens.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Signer {
    Ca(Certificate),
    Key(PublicKey),
}

impl Credential {
    pub const CAS: [Self; 3] = [Self::RootCa, Self::EtcdCa, Self::FrontProxyCa];

    /// The file of the signers that are trusted.
    pub fn trust_file(self, layout: &Layout) -> String {
        layout.file(match self {
            Self::RootCa | Self::Leaves => "ca.crt",
            Self::EtcdCa => "etcd/ca.crt",
            Self::FrontProxyCa => "front-proxy-ca.crt",
            Self::ServiceAccountKey => "sa.pub",
        })
    }

    pub fn key_file(self, layout: &Layout) -> String {
        keelwatch_node_files::paths::key_beside(&self.trust_file(layout))
    }

    /// Whether the API server must restart for a change to it.
    pub fn restarts_the_api_server(self) -> bool {
        matches!(self, Self::EtcdCa | Self::ServiceAccountKey)
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::RootCa => "root CA",
            Self::Leaves => "certificates",
            Self::EtcdCa => "etcd CA",
            Self::FrontProxyCa => "front-proxy CA",
            Self::ServiceAccountKey => "ServiceAccount key",
        }
    }
}

impl Signer {
    pub fn read_all(credential: Credential, pem: &[u8]) -> Result<Vec<Self>, String> {
        Ok(match credential {
            Credential::ServiceAccountKey => PublicKey::read_whole(pem)?.into_iter().map(Self::Key).collect(),
            _ => Bundle::read(pem)?.iter().cloned().map(Self::Ca).collect(),
        })
    }

    pub fn key_id(&self) -> &KeyId {
        match self {
            Self::Ca(ca) => &ca.key_id,
            Self::Key(key) => &key.id,
        }
    }

    pub fn ca(&self) -> Option<&Certificate> {
        match self {
            Self::Ca(ca) => Some(ca),
            Self::Key(_) => None,
        }
    }

    /// For a key, it is the `kid` of its tokens.
    pub fn id(&self) -> String {
        match self {
            Self::Ca(ca) => ca.id(),
            Self::Key(key) => key.kid(),
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Ca(ca) => ca.name_and_expiry(),
            Self::Key(key) => format!("the key {}", &key.kid()[..8]),
        }
    }

    pub fn to_pem(&self) -> String {
        match self {
            Self::Ca(ca) => ca.to_pem(),
            Self::Key(key) => key.to_pem(),
        }
    }
}

pub fn cas_among(signers: &[Signer]) -> Bundle {
    signers.iter().filter_map(Signer::ca).cloned().collect()
}

/// Each signer once, in the order in which they first appear.
pub fn union<'a>(signers: impl IntoIterator<Item = &'a Signer>) -> Vec<Signer> {
    let mut all = Vec::new();
    for signer in signers {
        if !all.contains(signer) {
            all.push(signer.clone());
        }
    }
    all
}
