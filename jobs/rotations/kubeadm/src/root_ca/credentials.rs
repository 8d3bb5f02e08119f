//! The CAs that a root CA rotation keeps in its record.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelwatch_x509::{Bundle, Certificate};
use serde::{Deserialize, Serialize};

use crate::protocol::{Goal, RootCaStage};

#[derive(Clone, Serialize, Deserialize)]
pub struct RootCas {
    pub from: Certificate,
    /// It is the same as `from` until there is a new CA.
    pub to: Certificate,
    /// Every CA that has been seen or made.
    #[serde(rename = "cas")]
    pub all: Bundle,
    /// The CAs that must be trusted until the switch.
    pub both: Bundle,
    /// In an early rollback, pods from before this time still trust the old CA alone, and need no restart.
    pub untouched_before: Option<Timestamp>,
    /// Once any run has asked for `--new-keys`, it holds for the rest of the rotation.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub new_keys: bool,
    /// So does `--secrets`. Leaving it out later must not open a gate.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub search_secrets: bool,
    /// The Secret that the new CA came from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_secret: Option<String>,
    /// Workloads whose restart has begun, and whose new pods have not been seen ready.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub restarting: BTreeSet<String>,
    /// When a stage of pods first saw its bundle in every namespace. It dates a ConfigMap that has no managedFields.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bundle_seen: Option<(RootCaStage, Timestamp)>,
}

impl RootCas {
    pub fn new(from: &Certificate, all: Bundle) -> Self {
        Self {
            from: from.clone(),
            to: from.clone(),
            both: all.clone(),
            all,
            untouched_before: None,
            new_keys: false,
            search_secrets: false,
            ca_secret: None,
            restarting: BTreeSet::new(),
            bundle_seen: None,
        }
    }

    /// Every CA that is to be dropped.
    pub fn old(&self) -> Bundle {
        self.all.without(std::slice::from_ref(&self.to))
    }

    /// What a holder depends on if it is to break. Before there is a new CA, that is every CA.
    pub fn old_and_new(&self) -> (Bundle, Bundle) {
        let new = if self.to == self.from { Bundle::default() } else { Bundle::from(&self.to) };
        (self.all.without(&new), new)
    }

    pub fn goal(&self, rotation: &str, stage: RootCaStage) -> Goal {
        Goal {
            rotation: rotation.to_owned(),
            stage,
            target: self.to.clone(),
            both: self.both.clone(),
            old: self.old(),
            new_keys: self.new_keys,
            excluded_pods: Vec::new(),
        }
    }
}
