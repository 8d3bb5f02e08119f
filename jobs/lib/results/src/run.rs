//! The envelope that every job's result shares.

use std::cmp::Reverse;

use jiff::{Timestamp, tz::TimeZone};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Data, Finding, Judged, Name, RunData, Severity, Skipped, Status, changes::ClusterChange, formats::Format,
    network::NetworkData, rotation::RotationData,
};

/// Raised only when an older reader would misread a result. New fields do not raise it.
pub const SCHEMA_VERSION: u32 = 1;

/// One run of one keelwatch job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(title = "keelwatch result")]
pub struct Run {
    /// The version of this format.
    pub schema: u32,
    /// The version of keelwatch that wrote it.
    pub tool: String,
    pub cluster: Name,
    /// The UID of the kube-system namespace, where it could be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_uid: Option<String>,
    pub job: Name,
    /// Unique within the cluster and job.
    pub run: Name,
    pub started: Timestamp,
    pub finished: Timestamp,
    /// Set for a watch, which is stored again as it goes on. It takes the place of `started` in the order of runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub updated: Option<Timestamp>,
    pub status: Status,
    #[serde(default)]
    pub scope: Scope,
    /// The subjects that were covered. `KIND/*` stands for every one of that kind, and `*` for all.
    #[serde(default)]
    pub measured: Vec<String>,
    /// How much an audit judged.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub judged: Vec<Judged>,
    /// What was in scope, and was not judged.
    #[serde(default)]
    pub skipped: Vec<Skipped>,
    /// Worst first, and those that are waived last.
    pub findings: Vec<Finding>,
    /// The deploys, rotations and changes of nodes during this run and shortly before it, oldest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub changes: Vec<ClusterChange>,
    /// The job's own measurements.
    #[serde(default)]
    #[schemars(with = "serde_json::Value")]
    pub data: Data,
}

/// What was asked for. Only runs of like scope are comparable.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Scope {
    #[serde(default)]
    pub sources: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<String>,
    /// The day that was asked about, if it was not the day of the run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at: Option<Timestamp>,
}

impl Scope {
    pub const FILES: &str = "files";

    /// A partial run does not represent the whole cluster.
    pub fn is_partial(&self) -> bool {
        self.node_selector.is_some() || self.at.is_some() || self.is_of_files()
    }

    pub fn has_same_reach(&self, other: &Self) -> bool {
        (&self.node_selector, self.at, self.is_of_files())
            == (&other.node_selector, other.at, other.is_of_files())
    }

    fn is_of_files(&self) -> bool {
        self.sources.iter().any(|source| source == Self::FILES)
    }

    /// Whether this scope covers the same part of the cluster as `other`, with at least the same sources.
    pub fn includes(&self, other: &Self) -> bool {
        self.has_same_reach(other) && other.sources.iter().all(|source| self.sources.contains(source))
    }
}

/// What a job found, before it gets a cluster name and a run ID.
#[derive(Debug, Clone)]
pub struct Outcome {
    pub job: &'static str,
    pub started: Timestamp,
    pub finished: Timestamp,
    pub scope: Scope,
    pub measured: Vec<String>,
    /// The first is what the audit exists for, and is given even if it is zero.
    pub judged: Vec<Judged>,
    pub skipped: Vec<Skipped>,
    pub findings: Vec<Finding>,
    pub data: serde_json::Value,
    /// The reason why the job could not be completed, although it has partial results.
    pub trouble: Option<String>,
}

impl Outcome {
    /// `trouble` is not stored, so this adds it as a finding if the result would otherwise be a pass.
    pub fn unknown_if_in_trouble(mut self, code: &str, remedy: &str) -> Self {
        if let (Some(trouble), Status::Pass) = (&self.trouble, Status::of(&self.findings)) {
            let message = format!("Nothing was measured: {trouble}");
            self.findings.push(Finding::new(code, Severity::Unknown, "cluster", message, remedy));
        }
        self
    }

    /// For an input that holds things to judge, all of which were skipped.
    pub fn add_nothing_judged(&mut self, code: &str) {
        let message = format!("Nothing was judged. Skipped {}", Skipped::summary(&self.skipped));
        let remedy = Skipped::remedies(&self.skipped).join(" ");
        self.findings.push(Finding::new(code, Severity::Unknown, "source/files", message, remedy));
        self.findings = Finding::one_for_each_key(std::mem::take(&mut self.findings));
    }
}

impl Run {
    pub fn new(cluster: Name, cluster_uid: Option<String>, outcome: Outcome, random: u16) -> Self {
        let mut run = Self {
            schema: SCHEMA_VERSION,
            tool: env!("CARGO_PKG_VERSION").to_owned(),
            cluster,
            cluster_uid,
            job: Name::resembling(outcome.job),
            run: run_id(outcome.started, random),
            started: whole_seconds(outcome.started),
            finished: whole_seconds(outcome.finished),
            updated: None,
            status: Status::Unknown,
            scope: outcome.scope,
            measured: outcome.measured,
            judged: outcome.judged,
            skipped: outcome.skipped,
            findings: outcome.findings,
            changes: Vec::new(),
            data: outcome.data.into(),
        };
        run.tidy();
        run
    }

    /// Restores the order and the status after a change to the findings.
    pub(crate) fn tidy(&mut self) {
        self.findings.sort_by_cached_key(|f| (f.waiver.is_some(), Reverse(f.severity), f.key()));
        self.status = Status::of(&self.findings);
    }

    pub fn drop_findings_that_ended_before(&mut self, time: Timestamp) {
        self.findings.retain(|finding| finding.until.is_none_or(|until| until >= time));
        self.tidy();
    }

    /// A fault that has ended is at most a warning in `findings`. Here it has the severity of its worst incident.
    pub fn findings_at_their_worst(&self) -> Vec<Finding> {
        let incidents = NetworkData::incidents_of(self);
        let at_its_worst = |finding: &Finding| {
            let own = incidents.iter().filter(|it| finding.until.is_some() && it.key() == finding.key());
            Finding {
                severity: own.map(|it| it.severity).fold(finding.severity, Severity::max),
                ..finding.clone()
            }
        };
        self.findings.iter().map(at_its_worst).collect()
    }

    pub fn with_findings(&self, findings: Vec<Finding>) -> Self {
        let mut run = Self { findings, ..self.clone() };
        run.tidy();
        run
    }

    /// An audit runs repeatedly. The other jobs are procedures, whose records are never pruned.
    pub fn is_audit(&self) -> bool {
        ![crate::stages::JOB, crate::rotation::JOB, crate::pipeline::JOB].contains(&self.job.as_str())
    }

    /// The plan or the rotation that this run is a part of.
    pub fn procedure(&self) -> Option<&str> {
        (Format::of_job(self.job.as_str())?.procedure)(&self.data)
    }

    /// The name of the stage plan, if this is its journal.
    pub fn plan(&self) -> Option<&str> {
        self.procedure().filter(|_| self.job.as_str() == crate::stages::JOB)
    }

    /// The stage plan that it is of; or its node selector, if it audited those nodes as they were then.
    pub fn part(&self) -> Option<&str> {
        let is_live = self.is_audit() && self.scope.at.is_none() && !self.scope.is_of_files();
        self.plan().or(self.scope.node_selector.as_deref().filter(|_| is_live))
    }

    /// The word for `status`, except that an unfinished rotation never reads as a pass.
    pub fn verdict(&self, status: Status) -> &'static str {
        let unfinished = self.data_of::<RotationData>().and_then(|data| data.unfinished());
        unfinished.filter(|_| status == Status::Pass).map_or(status.as_str(), |activity| activity.as_str())
    }

    /// Sorts runs from oldest to newest.
    pub fn order(&self) -> (Timestamp, &Name) {
        (self.updated.unwrap_or(self.started), &self.run)
    }

    pub fn path(&self) -> String {
        let day = TimeZone::UTC.to_datetime(self.started).strftime("%Y/%m/%d");
        format!("{}/{}/{day}/{}.json", self.cluster, self.job, self.run)
    }

    pub fn latest_path(&self) -> String {
        format!("{}/{}/latest.json", self.cluster, self.job)
    }

    /// The job's `data` as its own type, if this is a run of that job.
    pub fn data_of<T: RunData>(&self) -> Option<T> {
        (self.job.as_str() == T::JOB).then(|| T::deserialize(&*self.data).ok()).flatten()
    }
}

/// The suffix starts with the millisecond, so that runs within one second still sort by time.
fn run_id(started: Timestamp, random: u16) -> Name {
    let second = started.strftime("%Y%m%dT%H%M%SZ");
    Name::resembling(&format!("{second}-{:03x}{:03x}", started.subsec_millisecond(), random & 0xfff))
}

fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or(time)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::Severity;

    pub fn run_at(started: &str, severities: &[Severity]) -> Run {
        let started = started.parse().unwrap();
        let outcome = Outcome {
            job: "example",
            started,
            finished: started,
            scope: Scope::default(),
            measured: vec![],
            judged: vec![],
            skipped: vec![],
            findings: severities
                .iter()
                .map(|s| Finding::new("clock.step", *s, "auditor", "m", "r"))
                .collect(),
            data: serde_json::json!({}),
            trouble: None,
        };
        Run::new("prod".parse().unwrap(), None, outcome, 0xfa1c)
    }

    #[test]
    fn a_run_is_filed_under_its_utc_day() {
        let run = run_at("2026-12-26T00:30:00.25+01:00", &[]);
        assert_eq!(run.path(), "prod/example/2026/12/25/20261225T233000Z-0faa1c.json");
    }

    #[test]
    fn runs_within_one_second_sort_by_time() {
        let early = run_at("2026-12-25T09:00:00.009Z", &[]);
        let late = run_at("2026-12-25T09:00:00.9Z", &[]);
        assert!(early.order() < late.order());
    }

    #[test]
    fn the_status_is_the_worst_finding_and_it_comes_first() {
        use Severity::*;
        for (severities, status) in [
            (&[][..], Status::Pass),
            (&[Info], Status::Pass),
            (&[Info, Unknown], Status::Unknown),
            (&[Unknown, Warn], Status::Warn),
            (&[Warn, Fail, Info], Status::Fail),
        ] {
            let run = run_at("2026-12-25T09:00:00Z", severities);
            assert_eq!(run.status, status);
            assert_eq!(run.findings.first().map(|f| f.severity), severities.iter().copied().max());
        }
    }
}
