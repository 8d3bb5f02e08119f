//! What is kept of each run. Only the newest is kept whole, so a long history stays small.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use crate::{Finding, Name, Run, Scope, Status, coverage::Coverage};

#[derive(Default)]
pub struct History {
    pub clusters: BTreeMap<Name, BTreeMap<Name, JobHistory>>,
}

pub struct JobHistory {
    /// The newest run of the whole cluster; or, if there is none, the newest partial one.
    pub latest: Run,
    sightings: BTreeMap<(Timestamp, Name), Sighting>,
    links_found: BTreeSet<String>,
}

/// A run without its measurements.
pub struct Sighting {
    pub started: Timestamp,
    pub run: Name,
    pub status: Status,
    pub scope: Scope,
    pub findings: Vec<Finding>,
    /// Runs share this, because it rarely changes and can name thousands of nodes.
    coverage: Arc<Coverage>,
}

impl History {
    /// Runs may come in any order, and more than once.
    pub fn add(&mut self, run: Run) {
        let jobs = self.clusters.entry(run.cluster.clone()).or_default();
        let job = jobs.entry(run.job.clone()).or_insert_with(|| JobHistory {
            latest: run.clone(),
            sightings: BTreeMap::new(),
            links_found: BTreeSet::new(),
        });
        job.add(run);
    }

    pub fn has(&self, run: &Run) -> bool {
        let job = self.clusters.get(&run.cluster).and_then(|jobs| jobs.get(&run.job));
        job.is_some_and(|job| job.sightings.contains_key(&(run.order().0, run.run.clone())))
    }

    pub fn jobs(&self) -> impl Iterator<Item = &JobHistory> {
        self.clusters.values().flat_map(BTreeMap::values)
    }
}

impl FromIterator<Run> for History {
    fn from_iter<T: IntoIterator<Item = Run>>(runs: T) -> Self {
        let mut history = Self::default();
        runs.into_iter().for_each(|run| history.add(run));
        history
    }
}

impl JobHistory {
    fn add(&mut self, run: Run) {
        let mut sighting = Sighting::of(&run, self.links_found.iter().map(String::as_str));
        if let Some((_, last)) =
            self.sightings.last_key_value().filter(|(_, last)| last.coverage == sighting.coverage)
        {
            sighting.coverage = Arc::clone(&last.coverage);
        }
        self.sightings.entry((run.order().0, run.run.clone())).or_insert(sighting);
        self.links_found
            .extend(run.findings.iter().map(|f| &f.subject).filter(|s| s.starts_with("link/")).cloned());
        if (!run.scope.is_partial(), run.order()) > (!self.latest.scope.is_partial(), self.latest.order()) {
            self.latest = run;
        }
    }

    /// Oldest first.
    pub fn sightings(&self) -> impl DoubleEndedIterator<Item = &Sighting> + ExactSizeIterator {
        self.sightings.values()
    }

    /// The runs that looked at the same part of the cluster as the latest did, oldest first.
    pub fn comparable(&self) -> impl DoubleEndedIterator<Item = &Sighting> {
        self.sightings().filter(|sighting| sighting.scope.has_same_reach(&self.latest.scope))
    }
}

impl Sighting {
    /// For a sampled sweep, `links` are the link subjects that `rules_out` may be called with.
    pub fn of<'a>(run: &Run, links: impl Iterator<Item = &'a str>) -> Self {
        Self {
            started: run.started,
            run: run.run.clone(),
            status: run.status,
            scope: run.scope.clone(),
            findings: run.findings.clone(),
            coverage: Arc::new(Coverage::of(run, links)),
        }
    }

    /// Whether this run would have reported a finding that an earlier run with the scope `found_in` had.
    pub fn rules_out(&self, subject: &str, found_in: &Scope) -> bool {
        self.scope.includes(found_in) && self.coverage.includes(subject)
    }

    /// Whether more probes of the subject failed than noise explains.
    pub(crate) fn saw_failures(&self, subject: &str) -> bool {
        self.coverage.saw_failures(subject)
    }

    pub(crate) fn covers_the_same_as(&self, other: &Self) -> bool {
        self.coverage == other.coverage
    }
}
