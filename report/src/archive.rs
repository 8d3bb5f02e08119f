//! What the report gathers from the runs as they stream past, and where each job plugs in.

use std::collections::BTreeMap;

use keelwatch_results::{
    self as results, ClusterStatus, History, HistoryFile, JobHistory, Name, Past, Run, Status,
    network::NetworkData,
};

use crate::{
    Error, Filter, Section, Table, certs, clock,
    filter::Matches,
    mesh, network, rotation,
    section::{Figure, slug},
    stages,
    timeline::Timeline,
};

#[derive(Default)]
pub struct Archive {
    pub history: History,
    pub(crate) filter: Filter,
    matches: Matches,
    trends: BTreeMap<Name, Trends>,
}

/// What each job's charts need of the runs before the latest.
#[derive(Default)]
struct Trends {
    clock: clock::Trend,
    network: network::Aggregate,
    moments: network::Moments,
}

impl Archive {
    pub fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// Whether it has a use for a run that `history.json` covers. With `until`, any of them may be the latest.
    pub fn needs_old_run(&self, job: &Name, status: Status) -> bool {
        match job.as_str() {
            _ if self.filter.until.is_some() => true,
            results::clock::JOB => status > Status::Pass,
            job => job == results::network::JOB,
        }
    }

    /// Call this before adding any of the job's runs.
    pub fn add_thinned(&mut self, cluster: Name, job: Name, file: HistoryFile) {
        if job.as_str() == results::clock::JOB {
            let days = file.scopes.iter().flat_map(|thinned| &thinned.past.days);
            let trend = &mut self.trends.entry(cluster.clone()).or_default().clock;
            days.filter(|day| self.filter.overlaps([day.between[1]; 2])).for_each(|day| trend.add_day(day));
        }
        self.history.add_thinned(cluster, job, file, self.filter.until);
    }

    /// Runs may come in any order, and more than once.
    pub fn add(&mut self, run: Run) {
        if self.history.has(&run) || self.filter.until.is_some_and(|until| run.started > until) {
            return;
        }
        let trends = self.trends.entry(run.cluster.clone()).or_default();
        if self.filter.overlaps([run.started, run.finished]) {
            trends.clock.add(&run);
            if let Some(data) = run.data_of::<NetworkData>() {
                self.matches.add(&data, &self.filter);
                trends.network.add(&run, &data, &self.filter);
                trends.moments.add(&run, &data, &self.filter);
            }
        }
        self.history.add(run);
    }

    /// A sentence for each of the filter's patterns that no sweep has a name for.
    pub fn unmatched(&self) -> Vec<String> {
        self.matches.complaints(&self.filter)
    }

    /// A job that this version does not know has its findings and history, and an empty section.
    pub fn section(&self, latest: &Run) -> Result<Section, Error> {
        let Some(trends) = self.trends.get(&latest.cluster) else { return Ok(Section::default()) };
        let Some(part) = latest.part().filter(|_| !self.is_of_main_series(latest)) else {
            return self.section_with(latest, trends);
        };
        // The charts of earlier runs, and the files with plain names, are those of the job's main series.
        let mut section = self.section_with(latest, &Trends::default())?;
        for chart in section.figures.iter_mut().flat_map(|figure| &mut figure.charts) {
            chart.file = chart.file.replace(".svg", &format!("-{}.svg", slug(part)));
        }
        Ok(section)
    }

    fn section_with(&self, latest: &Run, trends: &Trends) -> Result<Section, Error> {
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

    pub(crate) fn is_of_main_series(&self, run: &Run) -> bool {
        self.history.job_of(run).is_none_or(|job| job.latest.part() == run.part())
    }

    pub(crate) fn past_maps(&self, cluster: &Name) -> Result<Option<network::PastMaps>, Error> {
        self.trends.get(cluster).map_or(Ok(None), |trends| trends.moments.draw())
    }

    pub(crate) fn pasts(&self, cluster_status: &ClusterStatus) -> Vec<(&JobHistory, Past)> {
        let jobs = self.history.clusters.get(&cluster_status.cluster).into_iter().flat_map(BTreeMap::values);
        jobs.map(|job| (job, job.past())).collect()
    }

    /// The cluster's timeline up to its newest run, as an image.
    pub fn timeline(&self, cluster_status: &ClusterStatus) -> Result<Option<Figure>, Error> {
        let pasts = self.pasts(cluster_status);
        let timeline =
            Timeline::of(cluster_status, pasts.iter().map(|(job, past)| (*job, past)), &self.filter);
        timeline.figure(cluster_status.runs.iter().map(|run| run.finished).max().unwrap_or_default())
    }

    /// Returns a job's totals over the time window, for outputs that have no charts.
    pub fn aggregates(&self, cluster_status: &ClusterStatus, latest: &Run) -> Vec<Table> {
        let job = self.history.job_of(latest).filter(|_| latest.job.as_str() == results::network::JOB);
        let Some((job, Trends { network, .. })) = job.zip(self.trends.get(&latest.cluster)) else {
            return Vec::new();
        };
        let incidents = Timeline::of(cluster_status, [(job, &job.past())], &self.filter).table(&|_| None);
        [incidents, network.totals()]
            .into_iter()
            .chain(network::Strips::of(network).map(|it| it.table()))
            .collect()
    }
}
