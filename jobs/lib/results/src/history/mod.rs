//! Each job's runs over time. Only the newest is kept whole, so a long history stays small.

pub(crate) mod findings;
mod past;
mod retention;
mod series;
mod sighting;
mod spell;
#[cfg(test)]
mod tests;
mod thinned;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

pub use self::{
    findings::State,
    past::{Day, Past},
    retention::{Retention, Thinning},
    series::Series,
    sighting::Sighting,
    spell::Spell,
    thinned::{HistoryFile, Kept, Thinned},
};
use crate::{Name, Run};

#[derive(Default)]
pub struct History {
    pub clusters: BTreeMap<Name, BTreeMap<Name, JobHistory>>,
    /// By cluster and job, until the job's first run is added.
    thinned: BTreeMap<(Name, Name), HistoryFile>,
}

pub struct JobHistory {
    /// The newest run of the whole cluster; or, if there is none, the newest partial one.
    pub latest: Run,
    /// What orders `latest`.
    latest_order: (bool, Timestamp, Name),
    /// The newest run of each stage plan, and of each node selector.
    parts: BTreeMap<String, Run>,
    thinned: HistoryFile,
    /// The runs that `thinned` does not cover.
    sightings: BTreeMap<(Timestamp, Name), Sighting>,
    links_found: BTreeSet<String>,
}

impl History {
    /// Call this before adding any of the job's runs. With `until`, what came later is left out.
    pub fn add_thinned(&mut self, cluster: Name, job: Name, mut file: HistoryFile, until: Option<Timestamp>) {
        file.scopes =
            file.scopes.into_iter().map(|it| it.rewound_to(until.unwrap_or(Timestamp::MAX))).collect();
        self.thinned.entry((cluster, job)).or_default().merge(file);
    }

    /// Runs may come in any order, and more than once.
    pub fn add(&mut self, run: Run) {
        let jobs = self.clusters.entry(run.cluster.clone()).or_default();
        let job = jobs.entry(run.job.clone()).or_insert_with(|| {
            JobHistory::new(
                &run,
                self.thinned.remove(&(run.cluster.clone(), run.job.clone())).unwrap_or_default(),
            )
        });
        job.add(run);
    }

    pub fn has(&self, run: &Run) -> bool {
        self.job_of(run).is_some_and(|job| job.sightings.contains_key(&(run.order().0, run.run.clone())))
    }

    pub fn job_of(&self, run: &Run) -> Option<&JobHistory> {
        self.clusters.get(&run.cluster)?.get(&run.job)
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
    fn new(first: &Run, thinned: HistoryFile) -> Self {
        let open = thinned.scopes.iter().flat_map(|it| &it.open).map(|open| &open.finding.subject);
        Self {
            latest: first.clone(),
            latest_order: (false, Timestamp::MIN, first.run.clone()),
            parts: BTreeMap::new(),
            links_found: open.filter(|subject| subject.starts_with("link/")).cloned().collect(),
            thinned,
            sightings: BTreeMap::new(),
        }
    }

    fn add(&mut self, run: Run) {
        let is_covered = self.thinned.has_kept(run.run.as_str());
        if !is_covered {
            self.add_sighting(&run);
        }
        let order = (!run.scope.is_partial(), run.order().0, run.run.clone());
        let run = match self.thinned.of(&run.scope).filter(|it| is_covered || it.is_rewound) {
            Some(thinned) => thinned.stand_in(&run),
            None => run,
        };
        if let Some(part) = run.part()
            && self.parts.get(part).is_none_or(|known| known.order() < run.order())
        {
            self.parts.insert(part.to_owned(), run.clone());
        }
        if order > self.latest_order {
            (self.latest_order, self.latest) = (order, run);
        }
    }

    fn add_sighting(&mut self, run: &Run) {
        let mut sighting = Sighting::of(run, self.links_found.iter().map(String::as_str));
        if let Some((_, last)) =
            self.sightings.last_key_value().filter(|(_, last)| last.coverage == sighting.coverage)
        {
            sighting.coverage = Arc::clone(&last.coverage);
        }
        self.sightings.entry((run.order().0, run.run.clone())).or_insert(sighting);
        self.links_found
            .extend(run.findings.iter().map(|f| &f.subject).filter(|s| s.starts_with("link/")).cloned());
    }

    /// The runs that `history.json` does not cover, oldest first.
    pub fn sightings(&self) -> impl DoubleEndedIterator<Item = &Sighting> + ExactSizeIterator {
        self.sightings.values()
    }

    /// The runs that can be compared with this one.
    pub fn series_of<'a>(&'a self, latest: &'a Run) -> Series<'a> {
        Series { job: self, latest }
    }

    /// That of `latest`.
    pub fn series(&self) -> Series<'_> {
        self.series_of(&self.latest)
    }

    /// That of each stage plan and node selector but the one that `latest` has.
    pub fn other_series(&self) -> impl Iterator<Item = Series<'_>> {
        self.parts.values().filter(|run| run.part() != self.latest.part()).map(|run| self.series_of(run))
    }

    /// What every series adds up to.
    pub fn past(&self) -> Past {
        let mut past = self.series().past();
        self.other_series().for_each(|series| past.add(series.past()));
        past.tidy();
        past
    }
}
