//! The CAs that a root CA rotation keeps in its record.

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
}

impl RootCas {
    pub fn new(from: &Certificate, all: Bundle) -> Self {
        Self { from: from.clone(), to: from.clone(), both: all.clone(), all, untouched_before: None }
    }

    /// Every CA that is to be dropped.
    pub fn old(&self) -> Bundle {
        self.all.without(std::slice::from_ref(&self.to))
    }

    pub fn goal(&self, rotation: &str, stage: RootCaStage) -> Goal {
        Goal {
            rotation: rotation.to_owned(),
            stage,
            target: self.to.clone(),
            both: self.both.clone(),
            old: self.old(),
        }
    }
}
