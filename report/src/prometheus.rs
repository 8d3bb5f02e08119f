//! Runs in Prometheus' text format.

use std::{collections::BTreeMap, fmt::Display};

use keelwatch_results::{
    Run, Status,
    certs::CertsData,
    clock::ClockData,
    network::{Edge, NetworkData},
};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Metric {
    name: &'static str,
    kind: &'static str,
    help: &'static str,
}

const fn gauge(name: &'static str, help: &'static str) -> Metric {
    Metric { name, kind: "gauge", help }
}

const STATUS: Metric =
    gauge("keelwatch_run_status", "1 for the status that the run has, and 0 for the others.");
const FINISHED: Metric = gauge("keelwatch_run_finished_timestamp_seconds", "When the run finished.");
const FINDING: Metric = gauge("keelwatch_finding", "1 for each finding.");
const OFFSET: Metric =
    gauge("keelwatch_clock_offset_seconds", "A node's clock minus the API server's clock.");
const UNCERTAINTY: Metric =
    gauge("keelwatch_clock_uncertainty_seconds", "The maximum error of the measured offset.");
const COVERAGE: Metric =
    gauge("keelwatch_network_coverage_ratio", "The share of node pairs that were probed.");
const EXPIRY: Metric = gauge("keelwatch_certificate_expiry_timestamp_seconds", "When a certificate expires.");
/// These two have the names and labels that NWPD uses, so that its dashboards keep working.
const OBSERVATIONS: Metric =
    Metric { name: "nwpd_aggregated_observations", kind: "counter", help: "Tries since the run began." };
const LATENCY: Metric = gauge(
    "nwpd_aggregated_observations_latency_secs",
    "The lowest latency of a sweep, or the latest of a watch.",
);

const INCIDENTS: Metric = Metric {
    name: "keelwatch_network_incidents_total",
    kind: "counter",
    help: "Incidents since the watch began.",
};

/// Above this, a series for every edge would be more than a Pushgateway is meant to hold.
pub const MAX_NODES_WITH_EDGES: usize = 50;

/// All samples of a metric must be written together, whichever run they come from.
#[derive(Default)]
struct Exposition(BTreeMap<Metric, String>);

/// Whether to include NWPD's metrics, which have a series for every edge.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Edges {
    Each,
    LeftOut,
}

pub fn render_prometheus(runs: &[Run], edges: Edges) -> String {
    let mut out = Exposition::default();
    let is_one_cluster = runs.iter().all(|run| run.cluster == runs[0].cluster);
    for run in runs {
        out.add_run(run);
        if let Some(data) = run.data_of() {
            out.add_clock(run.cluster.as_str(), &data);
        }
        if let Some(data) = run.data_of() {
            out.add_certificates(run.cluster.as_str(), &data);
        }
        if let Some(data) = run.data_of() {
            out.add_coverage(run.cluster.as_str(), &data);
            if edges == Edges::Each {
                out.add_edges(run.cluster.as_str(), is_one_cluster, &data);
            }
        }
    }
    out.into_text()
}

/// `edges` have their counts since the watch began. A watch that is not on duty has no `run`.
pub fn render_watch_metrics(run: Option<&Run>, edges: &mut dyn Iterator<Item = Edge>) -> String {
    let mut out = Exposition::default();
    if let Some((run, data)) = run.and_then(|run| Some((run, run.data_of::<NetworkData>()?))) {
        out.add_run(run);
        out.add_coverage(run.cluster.as_str(), &data);
        out.add(INCIDENTS, &[("cluster", run.cluster.as_str())], data.incidents.len());
    }
    // A counter that appears only with its first failure would hide that failure from `increase`.
    edges.for_each(|edge| out.add_edge(&edge, None, true));
    out.into_text()
}

impl Exposition {
    fn into_text(self) -> String {
        let family = |(Metric { name, kind, help }, samples)| {
            format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{samples}")
        };
        self.0.into_iter().map(family).collect()
    }

    fn add_run(&mut self, run: &Run) {
        // The label is not called `job`, because Prometheus uses that for its scrape job.
        let cluster = ("cluster", run.cluster.as_str());
        let audit = ("audit", run.job.as_str());
        for status in [Status::Pass, Status::Unknown, Status::Warn, Status::Fail] {
            self.add(STATUS, &[cluster, audit, ("status", status.as_str())], u8::from(status == run.status));
        }
        self.add(FINISHED, &[cluster, audit], run.finished.as_second());
        for finding in &run.findings {
            let labels = [
                cluster,
                audit,
                ("code", &finding.code),
                ("subject", &finding.subject),
                ("severity", finding.severity.as_str()),
                ("waived", if finding.waiver.is_some() { "true" } else { "false" }),
            ];
            self.add(FINDING, &labels, 1);
        }
    }

    fn add_clock(&mut self, cluster: &str, data: &ClockData) {
        for node in &data.nodes {
            let labels = [("cluster", cluster), ("node", &node.name)];
            self.add(OFFSET, &labels, node.offset.offset_ms as f64 / 1e3);
            self.add(UNCERTAINTY, &labels, node.offset.uncertainty_ms as f64 / 1e3);
        }
    }

    fn add_certificates(&mut self, cluster: &str, data: &CertsData) {
        for own in &data.certificates {
            let labels = [
                ("cluster", cluster),
                ("subject", &own.subject),
                ("issuer", &own.issuer),
                ("sha256", &own.sha256),
                ("ca", if own.ca { "true" } else { "false" }),
                ("found_in", own.found_in.first().map_or("", String::as_str)),
            ];
            self.add(EXPIRY, &labels, own.not_after.as_second());
        }
    }

    fn add_coverage(&mut self, cluster: &str, data: &NetworkData) {
        let share = if data.coverage.pairs == 0 {
            1.0
        } else {
            data.coverage.probed_pairs as f64 / data.coverage.pairs as f64
        };
        self.add(COVERAGE, &[("cluster", cluster)], share);
    }

    fn add_edges(&mut self, cluster: &str, is_one_cluster: bool, data: &NetworkData) {
        data.for_each_edge(|edge, _| self.add_edge(edge, (!is_one_cluster).then_some(cluster), false));
    }

    fn add_edge(&mut self, edge: &Edge, cluster: Option<&str>, with_zeros: bool) {
        let mut labels = vec![("src", edge.src.as_str()), ("dest", &edge.dest), ("jobid", &edge.job)];
        labels.extend(cluster.map(|cluster| ("cluster", cluster)));
        if let Some(us) = edge.latency_us {
            self.add(LATENCY, &labels, f64::from(us) / 1e6);
        }
        for (status, count) in
            [("ok", edge.observations.saturating_sub(edge.failed)), ("failed", edge.failed)]
        {
            if count > 0 || with_zeros {
                self.add(OBSERVATIONS, &[&labels[..], &[("status", status)]].concat(), count);
            }
        }
    }

    fn add(&mut self, metric: Metric, labels: &[(&str, &str)], value: impl Display) {
        let escaped = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let labels: Vec<_> =
            labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escaped(text))).collect();
        *self.0.entry(metric).or_default() += &format!("{}{{{}}} {value}\n", metric.name, labels.join(","));
    }
}
