//! The probes of many sweeps, added up by job, and by edge where one ever failed.

use std::collections::BTreeMap;

use foldhash::HashMap;
use jiff::Timestamp;
use keelwatch_results::{
    Run,
    network::{Edge, EdgeStatus, NetworkData, cells},
    text::count,
};

use crate::{
    Filter,
    filter::takes,
    section::{Cell, Table},
};

#[derive(Default)]
pub struct Aggregate {
    /// When each run started and finished, in the order that they came.
    pub(super) runs: Vec<[Timestamp; 2]>,
    /// The key is the job, source and destination, as positions in `names`.
    pub(super) edges: HashMap<[u32; 3], EdgeFailures>,
    pub(super) names: Vec<String>,
    positions: HashMap<String, u32>,
    jobs: BTreeMap<String, Totals>,
}

#[derive(Default)]
pub(super) struct EdgeFailures {
    /// Positions in `runs`, how the edge was in that run, and the times of its first and last error if they are known.
    pub runs: Vec<(u32, EdgeStatus, Option<[Timestamp; 2]>)>,
    pub failed_tries: u64,
    /// The newest error that a run kept.
    pub error: Option<(Timestamp, u32)>,
}

#[derive(Default)]
struct Totals {
    observations: u64,
    failed: u64,
    latency_sum_us: u64,
    latencies: u64,
}

impl Aggregate {
    pub fn add(&mut self, run: &Run, data: &NetworkData, filter: &Filter) {
        self.runs.push([run.started, run.finished]);
        let is_narrowed = filter.names_nodes();
        let mut totals: HashMap<&str, Totals> =
            data.jobs.iter().map(|job| (&*job.id, Totals::default())).collect();
        let mut add_edge = |edge: &Edge, _| {
            if let (true, Some(totals)) =
                (filter.takes_edge(&edge.job, &edge.src, &edge.dest), totals.get_mut(&*edge.job))
            {
                totals.add_edge(edge);
                if edge.status >= EdgeStatus::Degraded
                    && edge.between.is_none_or(|times| filter.overlaps(times))
                {
                    self.add_failure(edge, run.started);
                }
            }
        };
        // Nearly every row of a long history is clean, and then only its latencies matter.
        let mut clean_rows = Vec::new();
        data.for_each_edge_unless(
            |job, row| {
                let is_clean = !is_narrowed && cells::is_clean(row);
                clean_rows.extend(is_clean.then_some((job, row)));
                is_clean
            },
            &mut add_edge,
        );
        for rows in clean_rows.chunk_by(|a, b| a.0.id == b.0.id) {
            let (job, totals) = (rows[0].0, totals.entry(&rows[0].0.id).or_default());
            let columns = data.destinations(job).len();
            for us in rows
                .iter()
                .flat_map(|(_, row)| cells::symbols(row, columns))
                .filter_map(|(_, it)| it.cell()?.latency_us)
            {
                totals.add(&Totals { latency_sum_us: us.into(), latencies: 1, ..Totals::default() });
            }
        }
        for job in data.jobs.iter().filter(|job| takes(&filter.job, &job.id)) {
            let of_edges = totals.remove(&*job.id).unwrap_or_default();
            // A job's own totals are exact, and those of its edges only where they were stored in full.
            let [observations, failed] = if is_narrowed {
                [of_edges.observations, of_edges.failed]
            } else {
                [job.observations, job.failed]
            };
            self.jobs.entry(job.id.clone()).or_default().add(&Totals { observations, failed, ..of_edges });
        }
    }

    fn add_failure(&mut self, edge: &Edge, at: Timestamp) {
        let key = [&edge.job, &edge.src, &edge.dest].map(|name| self.position_of(name));
        let error = edge.error.map(|_| (at, self.position_of(&edge.problem())));
        let failures = self.edges.entry(key).or_default();
        failures.runs.push((self.runs.len() as u32 - 1, edge.status, edge.between));
        failures.failed_tries += u64::from(edge.failed);
        failures.error = failures.error.max(error);
    }

    fn position_of(&mut self, name: &str) -> u32 {
        self.positions.get(name).copied().unwrap_or_else(|| {
            let position = self.names.len() as u32;
            self.names.push(name.to_owned());
            self.positions.insert(name.to_owned(), position);
            position
        })
    }

    pub fn totals(&self) -> Table {
        let row = |(id, totals): (&String, &Totals)| {
            let share = totals.failed as f64 / totals.observations as f64;
            let mean =
                totals.latency_sum_us.checked_div(totals.latencies).map(|us| super::latency(us as u32));
            let share = Cell::measure((share * 1e6) as i64, format!("{:.2}%", share * 100.0));
            [
                Cell::text(id),
                Cell::count(totals.observations),
                Cell::count(totals.failed),
                share,
                mean.unwrap_or_default(),
            ]
        };
        Table::new(
            format!("Jobs over {}", count(self.runs.len(), "run")),
            ["Job", "Tries", "Failed", "Share", "Mean latency"],
            self.jobs.iter().filter(|(_, totals)| totals.observations > 0).map(row),
        )
    }
}

impl Totals {
    fn add_edge(&mut self, edge: &Edge) {
        self.add(&Self {
            observations: edge.observations.into(),
            failed: edge.failed.into(),
            latency_sum_us: edge.latency_us.unwrap_or(0).into(),
            latencies: edge.latency_us.is_some().into(),
        });
    }

    fn add(&mut self, more: &Self) {
        self.observations = self.observations.saturating_add(more.observations);
        self.failed = self.failed.saturating_add(more.failed);
        self.latency_sum_us += more.latency_sum_us;
        self.latencies += more.latencies;
    }
}
