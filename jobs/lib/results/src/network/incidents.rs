//! When each fault was under way, and when nobody was watching.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Key, Severity, text};

/// One unbroken spell of one fault. A fault that flaps has one finding and several incidents.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Incident {
    pub code: String,
    pub subject: String,
    /// The worst that it had.
    pub severity: Severity,
    pub started: Timestamp,
    /// It was under way when probing began, so it may be older than `started`.
    #[serde(default, skip_serializing_if = "super::is_zero")]
    pub may_be_older: bool,
    /// Not set if it was still under way at the end of the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<Timestamp>,
    /// What the probes showed.
    pub evidence: String,
}

/// A time for which a watch has no observations.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WatchGap {
    /// Not set if it is the whole cluster that nobody watched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    pub started: Timestamp,
    /// Not set if it lasted to the end of the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<Timestamp>,
    pub reason: String,
}

impl Incident {
    pub fn key(&self) -> Key {
        Key { code: self.code.clone(), subject: self.subject.clone() }
    }

    pub fn overlaps(&self, from: Timestamp, to: Timestamp) -> bool {
        self.started <= to && self.ended.is_none_or(|ended| ended >= from)
    }

    /// Returns text such as "10:00:05 to 10:00:25 (20 s)", in UTC.
    pub fn times(&self) -> String {
        let from = format!(
            "{}{}",
            if self.may_be_older { "at least " } else { "" },
            self.started.strftime("%H:%M:%S")
        );
        match self.ended {
            Some(ended) => {
                format!(
                    "{from} to {} ({})",
                    ended.strftime("%H:%M:%S"),
                    text::time_between(self.started, ended)
                )
            }
            None => format!("{from} until now"),
        }
    }
}
