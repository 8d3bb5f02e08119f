//! `CLUSTER/JOB/history.json`: what a job's old runs showed, so that most of them can be deleted.

use jiff::{Timestamp, tz::TimeZone};
use serde::{Deserialize, Serialize};

use super::{
    Past, Sighting, Spell,
    findings::{OpenFinding, follow},
};
use crate::{
    Baseline, DecodeError, Finding, Name, Run, SCHEMA_VERSION, Scope, Status, Waived, decode_document,
    to_reviewable_json,
};

const WAIVED: &str = "It was waived at this time";
const PRUNED: &str = "It was under way at this time. The runs that found it have been pruned";

/// What one job's old runs showed. `keelwatch results prune` writes it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct HistoryFile {
    pub schema: u32,
    /// One for the whole cluster, and one for each part of it that was audited by itself.
    pub scopes: Vec<Thinned>,
}

/// The old runs that looked at one part of the cluster.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Thinned {
    pub scope: Scope,
    /// The time of the newest run that this covers.
    pub through: Timestamp,
    /// The findings that were open after that run.
    pub open: Vec<OpenFinding>,
    #[serde(flatten)]
    pub past: Past,
    /// The runs that this covers, and whose files are still there.
    pub kept: Vec<Kept>,
    /// What was open in the history of the branch that the cluster moved from.
    #[serde(skip)]
    open_before_the_move: Vec<OpenFinding>,
    /// It has been cut back to an earlier time.
    #[serde(skip)]
    pub(super) is_rewound: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Kept {
    pub run: Name,
    pub started: Timestamp,
    pub status: Status,
}

impl Default for HistoryFile {
    fn default() -> Self {
        Self { schema: SCHEMA_VERSION, scopes: Vec::new() }
    }
}

impl HistoryFile {
    pub const NAME: &str = "history.json";

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        decode_document(bytes)
    }

    pub fn encode(&self) -> String {
        to_reviewable_json(self)
    }

    pub fn of(&self, scope: &Scope) -> Option<&Thinned> {
        self.scopes.iter().find(|own| own.scope.has_same_reach(scope))
    }

    pub fn kept(&self) -> impl Iterator<Item = &Kept> {
        self.scopes.iter().flat_map(|own| &own.kept)
    }

    pub fn has_kept(&self, run: &str) -> bool {
        self.kept().any(|kept| kept.run.as_str() == run)
    }

    /// A cluster that moved to another branch or repo has a file in each. The newer one says what is open.
    pub fn merge(&mut self, other: Self) {
        for mut older in other.scopes {
            let Some(newer) = self.scopes.iter_mut().find(|own| own.scope.has_same_reach(&older.scope))
            else {
                self.scopes.push(older);
                continue;
            };
            if older.through > newer.through {
                std::mem::swap(newer, &mut older);
            }
            newer.kept.append(&mut older.kept);
            newer.open_before_the_move.append(&mut older.open);
            newer.past.add(older.into_past());
            newer.past.tidy();
        }
    }
}

impl Thinned {
    pub(super) fn empty(scope: &Scope) -> Self {
        Self {
            scope: scope.clone(),
            through: Timestamp::MIN,
            open: Vec::new(),
            past: Past::default(),
            kept: Vec::new(),
            open_before_the_move: Vec::new(),
            is_rewound: false,
        }
    }

    /// Returns this with more runs, oldest first. One that was stored late adds its incidents, but has no say in what is open.
    pub(super) fn with(&self, runs: &[&Sighting]) -> Self {
        let (late, later) = runs.split_at(runs.partition_point(|run| run.at <= self.through));
        let followed = follow(&self.open, later.iter().copied(), 1, &Baseline::default());
        let mut next = Self {
            open: followed.open().collect(),
            past: self.past.clone(),
            kept: self.kept.clone(),
            ..Self::empty(&self.scope)
        };
        next.through = later.last().map_or(self.through, |run| run.at);
        next.past.incidents.extend(followed.over.into_iter().chain(self.incidents_of_late(late)));
        runs.iter().for_each(|run| next.past.add_run(run));
        next.past.tidy();
        next
    }

    /// Late runs are compared only with each other, and only where no run that this covers came between them.
    fn incidents_of_late(&self, late: &[&Sighting]) -> Vec<Spell> {
        let mut stretches =
            Vec::from_iter(late.chunk_by(|a, b| !self.past.has_a_run_between(a.started, b.started)));
        stretches.extend(late.is_empty().then_some(late));
        let mut incidents = Vec::new();
        for (number, stretch) in stretches.into_iter().enumerate() {
            let open = if number == 0 { &self.open_before_the_move[..] } else { &[] };
            let followed = follow(open, stretch.iter().copied(), 1, &Baseline::default());
            incidents.extend(
                followed.open().filter_map(|open| open.incident).map(|spell| self.ended_by_next_run(spell)),
            );
            incidents.extend(followed.over);
        }
        incidents
    }

    /// If the next run that this covers had the finding too, the two incidents are made to meet, and so are joined.
    fn ended_by_next_run(&self, spell: Spell) -> Spell {
        let next_run = self.past.run_times().find(|time| *time > spell.last_seen);
        let known =
            self.past.incidents.iter().chain(self.open.iter().filter_map(|open| open.incident.as_ref()));
        let next = known
            .filter(|it| it.key() == spell.key() && it.started > spell.last_seen)
            .min_by_key(|it| it.started);
        match next.filter(|next| Some(next.started) <= next_run) {
            Some(next)
                if !next.exact_start && !self.past.has_a_run_between(spell.last_seen, next.started) =>
            {
                Spell { last_seen: next.started, ..spell }
            }
            Some(next) => Spell { ended: Some(next.started), ..spell },
            None => Spell { ended: next_run, ..spell },
        }
    }

    /// It includes the incidents that are still under way.
    pub(super) fn into_past(self) -> Past {
        let mut past = self.past;
        past.incidents.extend(self.open.into_iter().filter_map(|open| open.incident));
        past.tidy();
        past
    }

    /// Returns this as it would have been at an earlier time. What was open then has the worst severity that it reached.
    pub(super) fn rewound_to(self, time: Timestamp) -> Self {
        if time >= self.through {
            return self;
        }
        let (scope, kept) = (self.scope.clone(), self.kept.clone());
        let mut past = self.into_past();
        past.days.retain(|day| day.between[0] <= time);
        past.days.last_mut().into_iter().for_each(|day| day.cut_at(time));
        past.incidents.retain(|spell| spell.started <= time);
        past.gaps.retain(|gap| gap.started <= time);
        past.changes.retain(|change| change.at <= time);
        let then = Vec::from_iter(past.incidents.extract_if(.., |spell| spell.may_cover([time; 2])));
        let reopen = |spell: Spell| {
            let waiver = spell.waived.then(|| Waived {
                reason: WAIVED.to_owned(),
                expires: TimeZone::UTC.to_datetime(time).date(),
            });
            let last_seen = spell.last_seen.min(time);
            OpenFinding {
                finding: Finding {
                    message: PRUNED.to_owned(),
                    waiver,
                    ..Finding::bare(&spell.key(), spell.severity)
                },
                scope: scope.clone(),
                worst: spell.severity,
                seen: [spell.started, last_seen],
                runs: 1,
                missing_since: past.run_times().find(|run| *run > last_seen),
                incident: Some(Spell { last_seen, ended: None, exact_end: false, ..spell }),
            }
        };
        let open = then.into_iter().map(reopen).collect();
        Self { through: time, open, past, kept, is_rewound: true, ..Self::empty(&scope) }
    }

    /// A run that was kept speaks for the later ones that were not, so it gets their findings and their time.
    pub(super) fn stand_in(&self, kept: &Run) -> Run {
        let last_run = self.past.days.last().map_or(kept.finished, |day| day.between[1].max(kept.finished));
        let reported = self.open.iter().filter(|open| open.missing_since.is_none());
        let as_stored = |open: &OpenFinding| {
            let stored = kept.findings.iter().find(|it| it.key() == open.finding.key());
            stored.filter(|it| it.severity == open.finding.severity).unwrap_or(&open.finding).clone()
        };
        Run { finished: last_run, ..kept.with_findings(reported.map(as_stored).collect()) }
    }
}
