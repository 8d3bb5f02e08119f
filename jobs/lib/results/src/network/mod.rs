//! The `data` of a connectivity sweep.

pub mod cells;
mod incidents;

use std::collections::{BTreeMap, HashMap};

use jiff::{SignedDuration, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use self::cells::Cell;
pub use self::incidents::{Incident, WatchGap};
use crate::{
    Finding, Run, RunData, Severity,
    changes::NodeSystem,
    data::{Figures, NodeName, figure, list},
    text,
};

pub const JOB: &str = "network";
pub const NODE_DOWN: &str = "network.node-down";
pub const NODE_UNREACHABLE: &str = "network.node-unreachable";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NetworkData {
    /// Every try of every probe, after the warm-up.
    pub observations: u64,
    /// The tries that failed, including those that a retry made good.
    pub failed: u64,
    /// The tries that worked only because a SYN or a DNS query was sent again.
    #[serde(skip_serializing_if = "is_zero")]
    pub retried: u64,
    pub rounds: u32,
    pub coverage: Coverage,
    /// How long it took until the last probe that failed at first began to work.
    pub warm_up_ms: u64,
    /// In the order of every job's rows.
    pub nodes: Vec<NodeInfo>,
    pub jobs: Vec<JobData>,
    /// Edges in full: each finding's evidence, then the others that were not clean. All of them in a small sweep.
    pub edges: Vec<Edge>,
    pub evidence: Vec<Evidence>,
    /// Oldest first. A watch, a sweep with a duration and an import have them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub incidents: Vec<Incident>,
    /// For a watch, the times that nobody watched: during it, and since the watch before.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<WatchGap>,
    /// For a watch that samples peers, what its sample is drawn from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sample_seed: Option<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    /// The subjects for which more probes failed than noise explains, whichever finding took the blame. The run
    /// resolves no earlier finding about them.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failing_subjects: Vec<String>,
    /// For an audit of manifests, which probes nothing: how many objects it checked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checked_objects: Option<usize>,
}

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}

/// The start of a `NetworkData`, which is cheap to read even from a large sweep.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Overview<'a> {
    pub observations: u64,
    pub coverage: Coverage,
    #[serde(borrow)]
    pub nodes: Vec<NodeName<'a>>,
    pub failing_subjects: Vec<String>,
}

impl<'a> Overview<'a> {
    pub fn of(data: &'a Value) -> Self {
        Self::deserialize(data).unwrap_or_default()
    }
}

impl RunData for NetworkData {
    const JOB: &'static str = JOB;
    const IS_FLAKY: bool = true;

    fn figures(data: &Value) -> Figures {
        let medians = list(data, "jobs").iter().filter(|job| job["to"].is_string());
        let medians = medians.filter_map(|job| job["latency_us"]["median"].as_i64());
        let nodes = figure("nodes", [list(data, "nodes").len()]);
        [nodes, figure("failed_tries", data["failed"].as_i64()), figure("median_us", medians)]
            .into_iter()
            .flatten()
            .collect()
    }

    fn listed_nodes(data: &Value) -> Vec<&str> {
        Overview::of(data).nodes.iter().map(|node| node.name).collect()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Coverage {
    pub nodes: usize,
    pub covered_nodes: usize,
    /// Ordered pairs of nodes that are meant to reach each other.
    pub pairs: u64,
    pub probed_pairs: u64,
    /// How many peers each node probed, if not all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sampled_peers: Option<usize>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct NodeInfo {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub zone: Option<String>,
    /// How long its agents took to reach anything, if that was not at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warm_up_ms: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_covered: Option<String>,
    #[serde(flatten)]
    pub system: NodeSystem,
}

/// One check from one network, such as `tcp-p2p`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobData {
    pub id: String,
    pub check: Check,
    pub from: Network,
    /// Set when the destinations are the nodes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub to: Option<Network>,
    /// The destinations, when they are not the nodes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub endpoints: Vec<String>,
    pub observations: u64,
    pub failed: u64,
    /// How many times each clean edge was typically probed.
    pub observations_per_edge: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latency_us: Option<Latency>,
    /// For each source node, a cell for each destination. A number repeats the cell after it.
    /// `-` not probed, `?` could not run, `!` failed, `~` degraded, `.` ok; a letter is ok with
    /// a latency of about 10 µs × 1.25^n, where n counts from `a` to `z` and on from `A` to `Z`.
    pub rows: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Latency {
    pub min: u32,
    pub median: u32,
    pub p95: u32,
    pub max: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Network {
    Host,
    Pod,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Check {
    Tcp,
    Udp,
    Ping,
    Https,
    Dns,
}

/// One job's probes from one source to one destination.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Edge {
    pub job: String,
    pub src: String,
    pub dest: String,
    pub status: EdgeStatus,
    pub observations: u32,
    pub failed: u32,
    /// The tries that worked only because a SYN or a DNS query was sent again.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub retried: u32,
    /// The tries that worked, but took longer than the limit.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub slow: u32,
    /// The most tries that one check needed, if more than one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attempts: Option<u16>,
    /// The lowest that was seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latency_us: Option<u32>,
    /// The distribution of the tries' latency, in microseconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latency_spread_us: Option<Latency>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorClass>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The times of the first and the last error.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub between: Option<[Timestamp; 2]>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum EdgeStatus {
    #[default]
    Ok,
    /// The probe could not be made, which says nothing about the network.
    NotRun,
    /// It worked, but not every time or not well.
    Degraded,
    Failed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum ErrorClass {
    Timeout,
    Refused,
    Unreachable,
    Reset,
    /// By the sender's own firewall.
    Blocked,
    /// It connected, but got no response.
    NoAnswer,
    WrongPeer,
    UploadStalled,
    DownloadStalled,
    Loss,
    Slow,
    /// A SYN or a DNS query was answered only when it was sent again.
    Retried,
    Dns,
    NoSuchName,
    WrongAnswer,
    Tls,
    Status,
    CouldNotRun,
    Other,
}

/// The edges behind one finding.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Evidence {
    pub code: String,
    pub subject: String,
    /// How many edges it explains.
    pub explains: usize,
    /// Some or all of them, as positions in `edges`.
    pub edges: Vec<usize>,
}

impl Latency {
    pub fn of(mut samples: Vec<u32>) -> Option<Self> {
        samples.sort_unstable();
        let last = samples.len().checked_sub(1)?;
        let [min, median, p95, max] = [0, 50, 95, 100].map(|percent| samples[last * percent / 100]);
        Some(Self { min, median, p95, max })
    }
}

impl JobData {
    /// Describes what the job probes.
    pub fn target(&self) -> String {
        self.to.map_or_else(|| text::some_of(&self.endpoints), |network| format!("{}s", network.as_str()))
    }
}

impl NetworkData {
    pub fn nodes_of(run: &Run) -> Vec<NodeInfo> {
        list_in(run, "nodes")
    }

    pub fn incidents_of(run: &Run) -> Vec<Incident> {
        list_in(run, "incidents")
    }

    pub fn gaps_of(run: &Run) -> Vec<WatchGap> {
        list_in(run, "gaps")
    }

    /// 0.1.0 stored no incidents for an import or a long sweep, but its evidence has the times of the errors.
    pub(crate) fn inferred_incidents_of(run: &Run) -> Vec<Incident> {
        const MARGIN: SignedDuration = SignedDuration::from_mins(2);
        let is_long = run.finished.duration_since(run.started) > MARGIN * 2;
        let is_untimed = is_long && !run.findings.is_empty() && list(&run.data, "incidents").is_empty();
        let Some(data) = is_untimed.then(|| run.data_of::<Self>()).flatten() else { return Vec::new() };
        let incident = |evidence: &Evidence| {
            let is_its = |it: &&Finding| it.code == evidence.code && it.subject == evidence.subject;
            let finding = run.findings.iter().find(is_its).filter(|it| it.severity > Severity::Info)?;
            let times = || evidence.edges.iter().filter_map(|edge| data.edges.get(*edge)?.between).flatten();
            let (first, last) = (times().min()?, times().max()?);
            Some(Incident {
                code: finding.code.clone(),
                subject: finding.subject.clone(),
                severity: finding.severity,
                started: first,
                may_be_older: first.duration_since(run.started) < MARGIN,
                ended: (run.finished.duration_since(last) >= MARGIN).then_some(last),
                evidence: String::new(),
            })
        };
        data.evidence.iter().filter_map(incident).collect()
    }

    /// Describes what the sweep covered.
    pub fn summary(&self) -> String {
        if let Some(objects) = self.checked_objects {
            return format!("Checked {} in manifests", text::count(objects, "object"));
        }
        let Coverage { nodes, covered_nodes, pairs, probed_pairs, sampled_peers } = self.coverage;
        let mut summary = format!(
            "Covered {covered_nodes} of {} and {probed_pairs} of {pairs} pairs",
            text::count(nodes, "node")
        );
        summary
            .extend(sampled_peers.map(|peers| format!(", sampling {} for each", text::count(peers, "peer"))));
        summary.extend((self.rounds > 1).then(|| format!(", in {} rounds", self.rounds)));
        summary += &format!("; {} of {} tries failed", self.failed, self.observations);
        summary.extend((self.retried > 0).then(|| format!(", and {} needed a retry", self.retried)));
        summary.extend(
            (self.warm_up_ms > 0)
                .then(|| format!("; the warm-up took {}", text::duration(self.warm_up_ms as i64))),
        );
        summary
    }

    pub fn destinations<'a>(&'a self, job: &'a JobData) -> Vec<&'a str> {
        match job.to {
            Some(_) => self.nodes.iter().map(|node| node.name.as_str()).collect(),
            None => job.endpoints.iter().map(String::as_str).collect(),
        }
    }

    /// Visits every probed edge. An edge that is not stored in full in `edges` is rebuilt from its cell, and
    /// passed with `false`.
    pub fn for_each_edge(&self, visit: impl FnMut(&Edge, bool)) {
        self.for_each_edge_unless(|_, _| false, visit);
    }

    /// Leaves out each row that `takes_row` returns true for. It is offered those that have no edge in full.
    pub fn for_each_edge_unless<'a>(
        &'a self,
        mut takes_row: impl FnMut(&'a JobData, &'a str) -> bool,
        mut visit: impl FnMut(&Edge, bool),
    ) {
        let mut in_full: HashMap<_, BTreeMap<_, _>> = HashMap::new();
        for edge in &self.edges {
            in_full.entry((&*edge.job, &*edge.src)).or_default().insert(&*edge.dest, edge);
        }
        for job in &self.jobs {
            let destinations = self.destinations(job);
            for (node, row) in self.nodes.iter().zip(&job.rows) {
                let kept = in_full.get(&(&*job.id, &*node.name));
                if kept.is_none() && takes_row(job, row) {
                    continue;
                }
                // One `Edge` is reused, because a long history has hundreds of millions of cells.
                let mut made = Edge { job: job.id.clone(), src: node.name.clone(), ..Edge::default() };
                for (column, cell) in cells::decode(row, destinations.len()) {
                    match kept.and_then(|kept| kept.get(destinations[column])) {
                        Some(edge) => visit(edge, true),
                        None => visit(fill_in(&mut made, job, destinations[column], cell), false),
                    }
                }
            }
        }
    }
}

/// Reads one list, which costs much less than reading the whole of a large sweep.
fn list_in<T: DeserializeOwned>(run: &Run, field: &str) -> Vec<T> {
    let list = run.data.get(field).filter(|_| run.job.as_str() == JOB);
    list.and_then(|list| Vec::deserialize(list).ok()).unwrap_or_default()
}

fn fill_in<'a>(edge: &'a mut Edge, job: &JobData, dest: &str, cell: Cell) -> &'a Edge {
    dest.clone_into(&mut edge.dest);
    edge.status = cell.status;
    edge.latency_us = cell.latency_us;
    edge.observations = if cell.status == EdgeStatus::NotRun { 0 } else { job.observations_per_edge.max(1) };
    edge.failed = if cell.status == EdgeStatus::Failed { edge.observations } else { 0 };
    edge
}

impl Network {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Pod => "pod",
        }
    }
}

impl EdgeStatus {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::NotRun => "not-run",
            Self::Degraded => "degraded",
            Self::Failed => "failed",
        }
    }
}

impl Edge {
    /// Describes the error's class and detail.
    pub fn problem(&self) -> String {
        let class = self.error.and_then(|class| serde_json::json!(class).as_str().map(str::to_owned));
        class.into_iter().chain(self.detail.clone()).collect::<Vec<_>>().join(": ")
    }
}
