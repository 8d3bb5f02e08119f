//! When each finding was under way. The report and `history.json` call these incidents.

use std::cmp::Reverse;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::findings::LAPSE;
use crate::{
    Finding, Key, Run, Severity,
    network::{Incident, NetworkData},
};

/// One unbroken spell of one finding, over any number of runs.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spell {
    pub code: String,
    pub subject: String,
    /// The worst that it had.
    pub severity: Severity,
    /// When it was first seen. It may be older, unless `exact_start` is set.
    pub started: Timestamp,
    pub last_seen: Timestamp,
    /// When it was seen to be over, if it was. It may have ended sooner, unless `exact_end` is set.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exact_start: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exact_end: bool,
    /// Every run that had it had waived it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub waived: bool,
}

impl Spell {
    /// `run` is when the run that has the finding started and finished.
    pub(crate) fn of_finding(finding: &Finding, run: [Timestamp; 2]) -> Self {
        let started = finding.since.unwrap_or(run[0]).min(finding.until.unwrap_or(run[1]));
        Self {
            code: finding.code.clone(),
            subject: finding.subject.clone(),
            severity: finding.severity,
            started,
            last_seen: finding.until.unwrap_or(run[1]),
            ended: finding.until,
            exact_start: finding.since.is_some(),
            exact_end: finding.until.is_some(),
            waived: finding.waiver.is_some(),
        }
    }

    /// Those that the run timed itself.
    pub fn timed_by(run: &Run) -> Vec<Self> {
        let incidents =
            NetworkData::incidents_of(run).into_iter().chain(NetworkData::inferred_incidents_of(run));
        incidents.map(|incident| Self::of_incident(&incident, run.finished)).collect()
    }

    fn of_incident(incident: &Incident, run_finished: Timestamp) -> Self {
        Self {
            code: incident.code.clone(),
            subject: incident.subject.clone(),
            severity: incident.severity,
            started: incident.started,
            last_seen: incident.ended.unwrap_or(run_finished).max(incident.started),
            ended: incident.ended,
            exact_start: !incident.may_be_older,
            exact_end: incident.ended.is_some(),
            waived: false,
        }
    }

    pub fn key(&self) -> Key {
        Key { code: self.code.clone(), subject: self.subject.clone() }
    }

    /// The time in which it was, or may have been, under way.
    pub fn span(&self) -> [Timestamp; 2] {
        [self.started, self.ended.unwrap_or(self.last_seen).max(self.started)]
    }

    /// Whether it was under way at some point between these times, or no run had yet shown that it was over.
    pub fn may_cover(&self, [from, to]: [Timestamp; 2]) -> bool {
        self.started <= to
            && self.ended.map_or(from.duration_since(self.last_seen) < LAPSE, |ended| ended > from)
    }

    /// Makes one spell of two that are of the same fault.
    pub(crate) fn absorb(&mut self, other: &Self) {
        if (other.started, !other.exact_start) < (self.started, !self.exact_start) {
            (self.started, self.exact_start) = (other.started, other.exact_start);
        }
        // Of two that were last seen together, the one that knows more about the end is taken.
        let end = |it: &Self| (it.last_seen, it.exact_end, it.ended.map(Reverse));
        if end(other) > end(self) {
            (self.last_seen, self.ended, self.exact_end) = (other.last_seen, other.ended, other.exact_end);
        }
        self.severity = self.severity.max(other.severity);
        self.waived &= other.waived;
    }

    /// Watches that overlap list the same incident, so those that overlap are joined. The oldest comes first.
    pub fn joined(mut spells: Vec<Self>) -> Vec<Self> {
        spells.sort_by(|a, b| (&a.code, &a.subject, a.started).cmp(&(&b.code, &b.subject, b.started)));
        spells.dedup_by(|next, kept| {
            let overlaps =
                (&next.code, &next.subject) == (&kept.code, &kept.subject) && next.started <= kept.last_seen;
            if overlaps {
                kept.absorb(next);
            }
            overlaps
        });
        spells.sort_by_key(|spell| spell.started);
        spells
    }
}
