//! Each finding of one job, followed from run to run.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Sighting, Spell};
use crate::{Baseline, Finding, Key, Scope, Severity};

/// A finding is dropped when runs have not measured its subject for this long.
pub const LAPSE: SignedDuration = SignedDuration::from_hours(7 * 24);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// The latest run is the first to have it.
    New,
    /// The latest run has it at a higher severity than the one before.
    Worse,
    Ongoing,
    /// No run has measured its subject since the last run that reported it.
    Unmeasured,
    Resolved,
    /// It went unmeasured for so long that it is no longer followed.
    Lapsed,
}

impl State {
    pub fn is_open(self) -> bool {
        self < Self::Resolved
    }
}

pub struct TrackedFinding<'a> {
    /// The finding as it was last reported.
    pub finding: &'a Finding,
    pub state: State,
    /// The first and the last run that had it, without a break.
    pub seen: [Timestamp; 2],
    /// When a run first left it out, if the latest does.
    pub missing_since: Option<Timestamp>,
    /// The worst severity that it had in that time.
    pub worst: Severity,
    /// The finding's severity, ignoring changes that were not confirmed.
    pub settled: Option<Severity>,
    /// How many runs had it in that time.
    runs: usize,
    scope: &'a Scope,
    recent: Vec<Option<Severity>>,
    /// The incident that is under way.
    incident: Option<Spell>,
}

/// A finding that was open after the last of the old runs, with all that is needed to follow it further.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OpenFinding {
    pub finding: Finding,
    /// That of the last run that had it.
    pub scope: Scope,
    pub worst: Severity,
    /// The first and the last run that had it.
    pub seen: [Timestamp; 2],
    /// How many runs had it.
    pub runs: usize,
    /// When runs stopped measuring its subject.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub missing_since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incident: Option<Spell>,
}

pub struct Followed<'a> {
    pub findings: BTreeMap<Key, TrackedFinding<'a>>,
    /// The incidents that have ended, or are no longer followed.
    pub over: Vec<Spell>,
}

/// `open` is what was open before the first of these runs. A change is confirmed once `confirm_runs` runs agree on it.
/// Until then, the severity in `accepted` applies.
pub fn follow<'a>(
    open: &'a [OpenFinding],
    sightings: impl Iterator<Item = &'a Sighting>,
    confirm_runs: usize,
    accepted: &Baseline,
) -> Followed<'a> {
    let carried =
        open.iter().map(|open| (open.finding.key(), TrackedFinding::carried(open, confirm_runs, accepted)));
    let mut entries = BTreeMap::from_iter(carried);
    let mut watched = BTreeSet::from_iter(entries.keys().cloned());
    let mut over = Vec::new();
    for sighting in sightings {
        let mut timed = BTreeMap::<Key, Vec<&Spell>>::new();
        sighting.incidents.iter().for_each(|spell| timed.entry(spell.key()).or_default().push(spell));
        let mut present = BTreeSet::new();
        for finding in &sighting.findings {
            let key = finding.key();
            let own = timed.remove(&key).unwrap_or_default();
            let entry = entries
                .entry(key.clone())
                .or_insert_with(|| TrackedFinding::unseen(finding, sighting, accepted));
            if present.insert(key) {
                entry.found(finding, sighting, confirm_runs);
                entry.follow_incident(&own, sighting, &mut over);
            }
        }
        over.extend(timed.into_values().flatten().cloned());
        watched.retain(|key| {
            let entry = entries.get_mut(key).filter(|_| !present.contains(key));
            entry.is_some_and(|entry| entry.missing(sighting, confirm_runs, &mut over))
        });
        watched.append(&mut present);
    }
    Followed { findings: entries, over }
}

impl Followed<'_> {
    pub fn open(&self) -> impl Iterator<Item = OpenFinding> {
        self.findings.values().filter(|it| it.state.is_open()).map(|it| OpenFinding {
            finding: it.finding.clone(),
            scope: it.scope.clone(),
            worst: it.worst,
            runs: it.runs,
            seen: it.seen,
            missing_since: it.missing_since,
            incident: it.incident.clone(),
        })
    }
}

impl<'a> TrackedFinding<'a> {
    fn unseen(finding: &'a Finding, sighting: &'a Sighting, accepted: &Baseline) -> Self {
        Self {
            finding,
            state: State::Lapsed,
            seen: [sighting.started; 2],
            missing_since: None,
            worst: finding.severity,
            runs: 0,
            settled: accepted.severity_of(&finding.key()),
            scope: &sighting.scope,
            recent: Vec::new(),
            incident: None,
        }
    }

    fn carried(open: &'a OpenFinding, confirm_runs: usize, accepted: &Baseline) -> Self {
        let OpenFinding { finding, seen, missing_since, .. } = open;
        let lasted = Some(finding.severity).filter(|it| *it > Severity::Info && open.runs >= confirm_runs);
        Self {
            finding,
            state: if missing_since.is_some() { State::Unmeasured } else { State::Ongoing },
            seen: *seen,
            missing_since: *missing_since,
            worst: open.worst,
            runs: open.runs,
            settled: lasted.or(accepted.severity_of(&finding.key())),
            scope: &open.scope,
            recent: Vec::new(),
            incident: open.incident.clone(),
        }
    }

    /// `timed` are the finding's incidents, if the run timed them itself.
    fn follow_incident(&mut self, timed: &[&Spell], sighting: &Sighting, over: &mut Vec<Spell>) {
        let by_the_run = (timed.is_empty() && self.finding.severity > Severity::Info)
            .then(|| Spell::of_finding(self.finding, [sighting.started, sighting.finished]));
        let waived = self.finding.waiver.is_some();
        let mut spells =
            Vec::from_iter(timed.iter().map(|it| Spell { waived, ..(*it).clone() }).chain(by_the_run));
        if let Some(earlier) = self.incident.take() {
            match spells.first_mut().filter(|next| !next.exact_start || next.started <= earlier.last_seen) {
                Some(next) => next.absorb(&earlier),
                None => {
                    let by =
                        spells.first().map_or(sighting.started, |next| next.started.min(sighting.started));
                    over.push(Spell { ended: Some(by.max(earlier.last_seen)), ..earlier });
                }
            }
        }
        self.worst = spells.iter().map(|spell| spell.severity).fold(self.worst, Severity::max);
        self.incident = spells.pop_if(|last| last.ended.is_none());
        over.append(&mut spells);
    }

    fn found(&mut self, finding: &'a Finding, sighting: &'a Sighting, confirm_runs: usize) {
        self.worst = if self.state.is_open() { self.worst.max(finding.severity) } else { finding.severity };
        self.runs = if self.state.is_open() { self.runs.saturating_add(1) } else { 1 };
        (self.state, self.seen) = match self.state.is_open() {
            false => (State::New, [sighting.started; 2]),
            true if finding.severity > self.finding.severity => {
                (State::Worse, [self.seen[0], sighting.started])
            }
            true => (State::Ongoing, [self.seen[0], sighting.started]),
        };
        self.finding = finding;
        self.scope = &sighting.scope;
        self.missing_since = None;
        self.note(Some(finding.severity), confirm_runs);
    }

    /// Returns whether later runs can still change anything.
    fn missing(&mut self, sighting: &Sighting, confirm_runs: usize, over: &mut Vec<Spell>) -> bool {
        let since = *self.missing_since.get_or_insert(sighting.started);
        if sighting.rules_out(&self.finding.subject, self.scope) {
            if self.state.is_open() {
                self.state = State::Resolved;
                self.missing_since = Some(sighting.started);
            }
            self.note(None, confirm_runs);
            over.extend(
                self.incident
                    .take()
                    .map(|it| Spell { ended: Some(sighting.started.max(it.last_seen)), ..it }),
            );
        } else if self.finding.severity == Severity::Info || sighting.started.duration_since(since) >= LAPSE {
            self.state = if self.state.is_open() { State::Lapsed } else { self.state };
            self.settled = None;
            self.recent = Vec::new();
            over.extend(self.incident.take());
        } else if self.state.is_open() {
            self.state = State::Unmeasured;
        }
        self.state.is_open() || self.settled.is_some()
    }

    fn note(&mut self, severity: Option<Severity>, confirm_runs: usize) {
        self.recent.push(severity.filter(|severity| *severity > Severity::Info));
        self.recent.drain(..self.recent.len().saturating_sub(confirm_runs));
        if let (true, Some(least), Some(most)) =
            (self.recent.len() == confirm_runs, self.recent.iter().min(), self.recent.iter().max())
        {
            self.settled = self.settled.clamp(*least, *most);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        History, Run,
        testing::{hour, run},
    };

    /// A letter for each run: `F` and `W` have the finding, `.` measured its node, `?` did not. They are a day apart.
    fn after(runs: &str) -> (State, i64, Option<Severity>) {
        let run = |(day, letter)| match (day as i64 * 24, letter) {
            (at, 'F') => run(at, &["fail clock.node-skew node/w1"]),
            (at, 'W') => run(at, &["warn clock.node-skew node/w1"]),
            (at, '?') => Run { measured: vec![], ..run(at, &[]) },
            (at, _) => run(at, &[]),
        };
        let history: History = runs.chars().enumerate().map(run).collect();
        let entries =
            follow(&[], history.jobs().next().unwrap().series().recent(), 2, &Baseline::default()).findings;
        let entry = entries.values().next().unwrap();
        (entry.state, entry.seen[0].duration_since(hour(0)).as_hours() / 24, entry.settled)
    }

    #[test]
    fn a_finding_is_resolved_only_by_a_run_that_measured_its_subject() {
        for (runs, state, since) in [
            (".F", State::New, 1),
            (".FF", State::Ongoing, 1),
            ("WF", State::Worse, 0),
            ("FW", State::Ongoing, 0),
            ("F?", State::Unmeasured, 0),
            ("F?F", State::Ongoing, 0),
            ("F?.", State::Resolved, 0),
            ("F.?", State::Resolved, 0),
            ("F.F", State::New, 2),
            ("F???????", State::Unmeasured, 0),
            ("F????????", State::Lapsed, 0),
        ] {
            assert_eq!((after(runs).0, after(runs).1), (state, since), "{runs}");
        }
    }

    #[test]
    fn a_change_settles_once_two_runs_agree_on_it() {
        let warn = Some(Severity::Warn);
        let fail = Some(Severity::Fail);
        for (runs, settled) in [
            ("F", None),
            ("F.F.F", None),
            ("FF", fail),
            ("F?F", fail),
            ("WFWF", warn),
            ("FFWF", fail),
            ("FF.", fail),
            ("FF.?", fail),
            ("FF.F.", fail),
            ("FF..", None),
            ("FF..F", None),
        ] {
            assert_eq!(after(runs).2, settled, "{runs}");
        }
    }

    #[test]
    fn a_run_that_asked_for_less_resolves_nothing() {
        let mut with_ntp = run(0, &["fail clock.node-skew node/w1"]);
        with_ntp.scope.sources.push("ntp".to_owned());
        let mut partial = run(2, &[]);
        partial.scope.sources = with_ntp.scope.sources.clone();
        partial.scope.node_selector = Some("a=b".into());
        let history: History = [with_ntp, run(1, &[]), partial].into_iter().collect();
        let entries =
            follow(&[], history.jobs().next().unwrap().series().recent(), 1, &Baseline::default()).findings;
        assert_eq!(entries.values().next().unwrap().state, State::Unmeasured);
    }
}
