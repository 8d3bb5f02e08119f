//! What is remembered of a run: all but its measurements.

use std::sync::Arc;

use jiff::Timestamp;

use super::Spell;
use crate::{
    Finding, Name, Run, Scope, Status,
    changes::ClusterChange,
    coverage::Coverage,
    data::Figures,
    formats::Format,
    network::{NetworkData, WatchGap},
};

pub struct Sighting {
    pub started: Timestamp,
    pub finished: Timestamp,
    /// What orders it among the runs.
    pub(super) at: Timestamp,
    pub run: Name,
    pub status: Status,
    pub scope: Scope,
    pub findings: Vec<Finding>,
    /// The plan or the rotation that it is a part of.
    pub procedure: Option<String>,
    /// Those that the run timed itself, oldest first.
    pub(super) incidents: Vec<Spell>,
    pub(super) gaps: Vec<WatchGap>,
    pub(super) changes: Vec<ClusterChange>,
    pub(super) figures: Figures,
    /// Runs share this, because it rarely changes and can name thousands of nodes.
    pub(super) coverage: Arc<Coverage>,
}

impl Sighting {
    /// For a sampled sweep, `links` are the link subjects that `rules_out` may be called with.
    pub fn of<'a>(run: &Run, links: impl Iterator<Item = &'a str>) -> Self {
        let close = |gap: WatchGap| WatchGap { ended: gap.ended.or(Some(run.finished)), ..gap };
        let mut incidents = Spell::timed_by(run);
        incidents.sort_by_key(|spell| spell.started);
        Self {
            started: run.started,
            finished: run.finished,
            at: run.order().0,
            run: run.run.clone(),
            status: run.status,
            scope: run.scope.clone(),
            findings: run.findings.clone(),
            procedure: run.procedure().map(str::to_owned),
            incidents,
            gaps: NetworkData::gaps_of(run).into_iter().map(close).collect(),
            changes: run.changes.clone(),
            figures: Format::of_job(run.job.as_str()).map_or(Vec::new(), |it| (it.figures)(&run.data)),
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
}
