//! What the runner asks of a host in every rotation but the root CA's, and what the host answers.
//!
//! Both travel through the API in the clear. A key is only ever sealed, from one control-plane host to another.

use std::time::Duration;

use jiff::Timestamp;
use keelwatch_ca_holders::Holder;
use keelwatch_node_files::Inventory;
use keelwatch_x509::{
    Bundle, Certificate, KeyId, Request,
    seal::{Address, Sealed},
};
use serde::{Deserialize, Serialize};

use crate::{
    credential::{Credential, Signer},
    host::StaleProcess,
    new_ca::CaWishes,
    tokens::TokenFacts,
};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Task {
    pub credential: Credential,
    pub action: Action,
    /// The UIDs of the static pods that the user has excluded.
    pub excluded_pods: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Action {
    /// Only report. The CAs are searched for on the host, besides those that it trusts.
    Look {
        cas: Bundle,
    },
    AskExtensions(Vec<Extension>),
    Sign(Signing),
    /// Seal every key of the rotation for each of these hosts.
    SealKeys(Vec<Address>),
    /// Keep the host's present key for the rotation, and these too.
    KeepKeys {
        sealed: Option<Sealed>,
        generate: Option<CaWishes>,
    },
    Snapshot,
    Renew {
        rotation: String,
        certificates: Bundle,
    },
    /// Put back the certificates that `Renew` replaced.
    TakeRenewalBack {
        rotation: String,
    },
    Reach(SignerGoal),
    CleanUp,
}

/// Certificates to issue again for the keys that they have, so that no key has to move.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Signing {
    pub certificates: Bundle,
    pub not_before: Timestamp,
    pub lifetime: Option<Duration>,
    /// A CA that ends before this is first extended.
    pub extend_cas_before: Option<Timestamp>,
    /// A request for a certificate like this one.
    pub request: Option<(Certificate, Request)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Phase {
    TrustBoth,
    /// Reissue the CA's certificates, or sign tokens with the new key.
    Switch,
    TrustNew,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SignerGoal {
    pub rotation: String,
    pub phase: Phase,
    pub target: Signer,
    /// The signers to trust until the last phase.
    pub both: Vec<Signer>,
    pub new_keys: bool,
    /// The addresses of the other API servers, which must be ready before this one is restarted.
    pub other_api_servers: Vec<String>,
}

/// An aggregated API.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Extension {
    pub subject: String,
    pub path: String,
    /// The name and address of each ready pod behind it.
    pub pods: Vec<(String, String)>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ExtensionAnswer {
    pub subject: String,
    /// The pod that was asked directly, and the CA of the client that asked. `None` is through the API server.
    pub asked: Option<(String, Certificate)>,
    /// Whether the request was served, or why that is not known.
    pub is_served: Result<bool, String>,
}

/// All of it is observed, and none of it is secret.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HostReport {
    pub inventory: Inventory,
    /// Its API server's address. It is `None` on a worker.
    pub api_server: Option<String>,
    /// How it differs from what this rotation can handle.
    pub refusals: Vec<String>,
    pub health_problems: Vec<String>,
    pub stale_processes: Vec<StaleProcess>,
    pub holds_the_vip: bool,
    pub leads_etcd: bool,
    /// The content of the credential's trust file.
    pub trusted: Vec<Signer>,
    /// The key in the credential's key file.
    pub key: Option<KeyId>,
    /// The keys that it keeps for the rotation. Its servers were tested with a client of each CA among them.
    pub kept_keys: Vec<KeyId>,
    /// Where keys can be sealed to, once it keeps any.
    pub address: Option<Address>,
    pub other_holders: Vec<Holder>,
    pub token_files: Vec<(String, TokenFacts)>,
    pub unread_files: Vec<String>,
    pub outcome: ActionOutcome,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ActionOutcome {
    pub signed: Bundle,
    pub sealed: Vec<Sealed>,
    pub generated: Option<Signer>,
    /// The snapshot's path and size.
    pub snapshot: Option<(String, u64)>,
    pub extension_answers: Vec<ExtensionAnswer>,
    /// The controller manager that ran before the step has ended.
    pub restarted_controller_manager: bool,
}

impl Action {
    pub fn may_write(&self) -> bool {
        !matches!(self, Self::Look { .. } | Self::AskExtensions(_) | Self::Sign(_) | Self::SealKeys(_))
    }
}

impl HostReport {
    pub fn is_control_plane(&self) -> bool {
        self.api_server.is_some()
    }

    /// The first sign that the host is not running as its files say.
    pub fn trouble(&self, excluded_pods: &[String]) -> Option<String> {
        let stale = self.stale_processes.iter().find(|process| !process.is_among(excluded_pods));
        stale.map(ToString::to_string).or(self.health_problems.first().cloned())
    }
}
