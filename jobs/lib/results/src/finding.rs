//! Findings and how they add up to a status.

use std::{collections::BTreeMap, fmt};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Waived, manual};

/// How bad a finding is. `unknown` means that its subject could not be judged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Info,
    Unknown,
    Warn,
    Fail,
}

/// The worst severity in a run that is not waived, with `pass` for `info` or none.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Pass,
    Unknown,
    Warn,
    Fail,
}

/// One cause. Across runs it is identified by its cluster, code and subject.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Finding {
    /// `JOB.CODE`, such as `clock.node-skew`.
    pub code: String,
    pub severity: Severity,
    /// What is at fault, such as `node/w2`. It never holds a measured value.
    pub subject: String,
    /// What was found, with the evidence.
    pub message: String,
    /// What to do about it.
    #[serde(default)]
    pub remedy: String,
    /// The code's section of the manual, relative to the root of the source tree.
    #[serde(default)]
    pub docs: String,
    /// When it began, if that is known better than from the times of runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    /// When it ended, if it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// The sentence of `message` that names a change in the cluster shortly before it began. It claims no cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub coincidence: Option<String>,
    /// Where in the audited files it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub location: Option<Location>,
    /// If this is set, the finding does not count towards a status or an exit code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiver: Option<Waived>,
    /// For a finding about files that stands for several things, the severity of each. It is not stored.
    #[serde(skip)]
    pub parts: BTreeMap<Part, Severity>,
}

/// One of the things that a finding stands for, so that a change which adds one can be told from one that does not.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Part {
    /// Such as one of the workloads that a policy cuts off.
    pub item: String,
    /// It is empty if the files hold one environment.
    pub environment: String,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub struct Location {
    pub file: String,
    /// Counted from 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
    /// The Helm template that was rendered to this place, from its `# Source:` line.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub template: Option<String>,
}

/// What identifies a finding within a cluster.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key {
    pub code: String,
    pub subject: String,
}

impl Key {
    pub fn job(&self) -> &str {
        self.code.split('.').next().unwrap_or_default()
    }
}

impl Location {
    pub fn of(path: &str) -> Self {
        Self { file: path.trim_start_matches("./").to_owned(), line: None, template: None }
    }

    /// Returns the file and line to edit. A line number in rendered output does not apply to the template.
    pub fn to_edit(&self) -> (&str, Option<usize>) {
        self.template.as_deref().map_or((&self.file, self.line), |template| (template, None))
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (file, line) = self.to_edit();
        f.write_str(file)?;
        line.map_or(Ok(()), |line| write!(f, ":{line}"))
    }
}

impl Finding {
    pub fn new(
        code: &str,
        severity: Severity,
        subject: impl Into<String>,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        debug_assert!(manual::section(code).is_some(), "docs/findings.md has no section for {code}");
        let key = Key { code: code.to_owned(), subject: subject.into() };
        Self { message: message.into(), remedy: remedy.into(), ..Self::bare(&key, severity) }
    }

    /// Creates a finding with only the fields that a baseline holds.
    pub fn bare(Key { code, subject }: &Key, severity: Severity) -> Self {
        Self {
            code: code.clone(),
            severity,
            subject: subject.clone(),
            message: String::new(),
            remedy: String::new(),
            docs: manual::link(code),
            since: None,
            until: None,
            coincidence: None,
            location: None,
            waiver: None,
            parts: BTreeMap::new(),
        }
    }

    /// Merges findings with the same code and subject into one finding, with the worse severity.
    pub fn one_for_each_key(mut findings: Vec<Self>) -> Vec<Self> {
        const MAX_CHARS: usize = 1_500;
        findings.sort_by_cached_key(|finding| (finding.key(), std::cmp::Reverse(finding.severity)));
        findings.dedup_by(|next, first| {
            let is_same = (&next.code, &next.subject) == (&first.code, &first.subject);
            if is_same && first.location.is_some() {
                first.add_parts_of(next);
            }
            for (kept, more, joint) in
                [(&mut first.message, &next.message, ". "), (&mut first.remedy, &next.remedy, " ")]
            {
                if is_same && !kept.contains(more) {
                    *kept = crate::text::clipped(&format!("{kept}{joint}{more}"), MAX_CHARS);
                }
            }
            is_same
        });
        findings
    }

    /// A further mistake in the same place is a numbered part, so that a change which adds one is seen. `other` must
    /// not be worse than this finding.
    fn add_parts_of(&mut self, other: &Self) {
        self.parts = self.all_parts();
        let is_repeated = self.message.contains(&other.message);
        for (mut part, severity) in other.all_parts() {
            let item = part.item.clone();
            let mut number = 1;
            while !is_repeated && self.parts.contains_key(&part) {
                number += 1;
                part.item = format!("{item} #{number}");
            }
            self.parts.entry(part).or_insert(severity);
        }
    }

    pub fn standing_for(self, items: impl IntoIterator<Item = String>) -> Self {
        let part = |item| (Part { item, environment: String::new() }, self.severity);
        Self { parts: items.into_iter().map(part).collect(), ..self }
    }

    /// With none given, it stands for its subject.
    pub fn all_parts(&self) -> BTreeMap<Part, Severity> {
        match self.parts.is_empty() {
            true => [(Part { item: self.subject.clone(), environment: String::new() }, self.severity)].into(),
            false => self.parts.clone(),
        }
    }

    pub fn key(&self) -> Key {
        Key { code: self.code.clone(), subject: self.subject.clone() }
    }

    pub fn status(&self) -> Status {
        if self.waiver.is_some() { Status::Pass } else { self.severity.into() }
    }

    /// Whether the finding is neither waived nor only `info`.
    pub fn counts(&self) -> bool {
        self.status() > Status::Pass
    }
}

impl Severity {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Info => "info",
            other => Status::from(other).as_str(),
        }
    }
}

impl From<Severity> for Status {
    fn from(severity: Severity) -> Self {
        match severity {
            Severity::Info => Self::Pass,
            Severity::Unknown => Self::Unknown,
            Severity::Warn => Self::Warn,
            Severity::Fail => Self::Fail,
        }
    }
}

impl Status {
    pub fn of<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Self {
        findings.into_iter().map(Finding::status).max().unwrap_or(Self::Pass)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Unknown => "unknown",
            Self::Warn => "warn",
            Self::Fail => "fail",
        }
    }
}
