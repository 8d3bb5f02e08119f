//! The findings that a team has seen and accepted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{DecodeError, Finding, Key, Name, SCHEMA_VERSION, Severity, decode_document, to_reviewable_json};

/// A baseline holds no messages, so that it changes only when a finding does.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Baseline(pub BTreeMap<Key, Severity>);

#[derive(Serialize, Deserialize)]
struct File {
    schema: u32,
    findings: Vec<Accepted>,
}

#[derive(Serialize, Deserialize)]
struct Accepted {
    code: String,
    subject: String,
    severity: Severity,
}

impl Baseline {
    pub fn path(cluster: &Name) -> String {
        format!("{cluster}/baseline.json")
    }

    pub fn of<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Self {
        Self::worst_of(findings.into_iter().map(|finding| (finding.key(), finding.severity)))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let accepted = decode_document::<File>(bytes)?.findings.into_iter();
        Ok(Self::worst_of(
            accepted.map(|Accepted { code, subject, severity }| (Key { code, subject }, severity)),
        ))
    }

    pub fn encode(&self) -> String {
        let accepted = |(Key { code, subject }, severity)| Accepted { code, subject, severity };
        to_reviewable_json(&File {
            schema: SCHEMA_VERSION,
            findings: self.0.clone().into_iter().map(accepted).collect(),
        })
    }

    pub fn severity_of(&self, key: &Key) -> Option<Severity> {
        self.0.get(key).copied()
    }

    /// A finding that got worse counts as new. A finding that is waived, or only `info`, never does.
    pub fn lacks(&self, finding: &Finding) -> bool {
        finding.counts() && self.severity_of(&finding.key()) < Some(finding.severity)
    }

    fn worst_of(findings: impl Iterator<Item = (Key, Severity)>) -> Self {
        let mut worst = BTreeMap::new();
        for (key, severity) in findings {
            let kept = worst.entry(key).or_insert(severity);
            *kept = severity.max(*kept);
        }
        Self(worst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::finding;

    #[test]
    fn a_finding_is_new_unless_it_was_accepted_at_least_as_severe() {
        let saved = Baseline::of([&finding("warn clock.step node/a")]).encode();
        let baseline =
            Baseline::decode(format!("\u{feff}{}", saved.replace('\n', "\r\n")).as_bytes()).unwrap();
        for (line, is_new) in [
            ("warn clock.step node/a", false),
            ("unknown clock.step node/a", false),
            ("info clock.step node/b", false),
            ("fail clock.step node/a", true),
            ("unknown clock.step node/b", true),
            ("warn clock.stale node/a", true),
        ] {
            assert_eq!(baseline.lacks(&finding(line)), is_new, "{line}");
        }
    }
}
