//! What the report gathers from the runs as they stream past, and where each job plugs in.

use std::collections::BTreeMap;

use keelwatch_results::{self as results, History, Name, Run};

use crate::{Error, Filter, Section, Table, certs, clock, mesh, network, rotation, stages};

#[derive(Default)]
pub struct Archive {
    pub history: History,
    pub(crate) filter: Filter,
    trends: BTreeMap<Name, Trends>,
}

/// What each job's charts need of the runs before the latest.
#[derive(Default)]
struct Trends {
    clock: clock::Trend,
    network: network::Aggregate,
}

impl Archive {
    pub fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// Runs may come in any order, and more than once.
    pub fn add(&mut self, run: Run) {
        if self.history.has(&run) || self.filter.until.is_some_and(|until| run.started > until) {
            return;
        }
        let trends = self.trends.entry(run.cluster.clone()).or_default();
        if self.filter.overlaps([run.started, run.finished]) {
            trends.clock.add(&run);
            trends.network.add(&run, &self.filter);
        }
        self.history.add(run);
    }

    /// A job that this version does not know has its findings and history, and an empty section.
    pub fn section(&self, latest: &Run) -> Result<Section, Error> {
        let Some(trends) = self.trends.get(&latest.cluster) else { return Ok(Section::default()) };
        match latest.job.as_str() {
            results::clock::JOB => clock::section(latest, &trends.clock),
            results::network::JOB => network::section(latest, &trends.network, &self.filter),
            results::certs::JOB => certs::section(latest),
            results::mesh::JOB => mesh::section(latest),
            results::rotation::JOB => rotation::section(latest),
            results::stages::JOB => stages::section(latest),
            _ => Ok(Section::default()),
        }
    }

    /// Returns a job's totals over the time window, for outputs that have no charts.
    pub fn aggregates(&self, latest: &Run) -> Vec<Table> {
        let trends =
            self.trends.get(&latest.cluster).filter(|_| latest.job.as_str() == results::network::JOB);
        let tables = |Trends { network, .. }: &Trends| {
            [
                Some(network.incidents.table()),
                Some(network.totals()),
                network::Strips::of(network).map(|strips| strips.table()),
            ]
        };
        trends.into_iter().flat_map(tables).flatten().collect()
    }
}
