//! Picks edges out of stored sweeps.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use keelwatch_results::{
    Name, Run,
    network::{Edge, EdgeStatus, JOB, NetworkData},
};
use serde::Serialize;

use crate::{Filter, filter::Matches};

#[derive(Serialize)]
pub struct EdgeRow {
    pub cluster: Name,
    pub run: Name,
    /// When the run started.
    pub time: Timestamp,
    #[serde(flatten)]
    pub edge: Edge,
    /// False if only the edge's cell was stored, so that its latency and counts are approximate.
    pub exact: bool,
}

/// Keeps the newest rows, whatever order the runs come in.
pub struct EdgeQuery {
    filter: Filter,
    failed_only: bool,
    limit: usize,
    rows: BTreeMap<(Timestamp, usize), EdgeRow>,
    matches: usize,
    names: Matches,
    sweeps: HashSet<(Name, Name)>,
}

impl EdgeQuery {
    pub fn new(filter: Filter, failed_only: bool, limit: usize) -> Self {
        Self {
            filter,
            failed_only,
            limit,
            rows: BTreeMap::new(),
            matches: 0,
            names: Matches::default(),
            sweeps: HashSet::new(),
        }
    }

    pub fn add(&mut self, run: &Run) {
        let is_new = run.job.as_str() == JOB && self.sweeps.insert((run.cluster.clone(), run.run.clone()));
        if !is_new || !self.filter.overlaps([run.started, run.finished]) {
            return;
        }
        let Some(data) = run.data_of::<NetworkData>() else { return };
        self.names.add(&data, &self.filter);
        data.for_each_edge(|edge, exact| {
            if !self.takes(edge) {
                return;
            }
            self.matches += 1;
            let row = EdgeRow {
                cluster: run.cluster.clone(),
                run: run.run.clone(),
                time: run.started,
                edge: edge.clone(),
                exact,
            };
            self.rows.insert((run.started, self.matches), row);
            if self.rows.len() > self.limit {
                self.rows.pop_first();
            }
        });
    }

    pub fn has_seen_a_sweep(&self) -> bool {
        !self.sweeps.is_empty()
    }

    /// A sentence for each of the filter's patterns that no sweep has a name for.
    pub fn unmatched(&self) -> Vec<String> {
        self.names.complaints(&self.filter)
    }

    /// How many edges matched, counting those beyond the limit.
    pub fn matches(&self) -> usize {
        self.matches
    }

    pub fn into_rows(self) -> Vec<EdgeRow> {
        self.rows.into_values().collect()
    }

    fn takes(&self, edge: &Edge) -> bool {
        let failed_in_the_window = edge.status >= EdgeStatus::Degraded
            && edge.between.is_none_or(|times| self.filter.overlaps(times));
        self.filter.takes_edge(&edge.job, &edge.src, &edge.dest)
            && (!self.failed_only || failed_in_the_window)
    }
}
