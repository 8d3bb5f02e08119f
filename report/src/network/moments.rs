//! The heat maps of earlier runs, and of each incident within a run.

use std::{cmp::Reverse, collections::BTreeSet};

use foldhash::HashMap;
use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{
    Key, Run, Severity, Spell, manual,
    network::{Edge, NetworkData},
    text,
};
use serde::Serialize;

use super::heat_map::{Fault, HeatMaps};
use crate::{Error, Filter, section::Figure};

const MAX_KEPT: usize = 200;
const INCIDENTS_OF_A_RUN: usize = 50;
/// The share of a page that these maps may take.
const MAX_BYTES: usize = 400_000;
/// An incident's times and those of its edges' errors may differ by this much.
const SLACK: SignedDuration = SignedDuration::from_secs(10);

/// Times whose maps look the same, apart from latency, share them.
#[derive(Default)]
pub struct Moments {
    by_look: HashMap<(HeatMaps, BTreeSet<Key>), Moment>,
    /// When each run started.
    runs: Vec<i64>,
    dropped: usize,
}

struct Moment {
    severity: Option<Severity>,
    spans: Vec<Span>,
    /// With latencies. It is kept while there is one span.
    in_full: Option<HeatMaps>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    times: [Timestamp; 2],
    /// Otherwise it is a whole run.
    is_incident: bool,
}

#[derive(Serialize)]
pub struct PastMaps {
    maps: Vec<PastMap>,
    runs: Vec<i64>,
    left_out: usize,
}

#[derive(Serialize)]
struct PastMap {
    id: String,
    heading: String,
    /// Unix seconds: the start of each run that it shows, and the start and end of each incident.
    runs: Vec<i64>,
    incidents: Vec<[i64; 2]>,
    figure: Figure,
    #[serde(skip)]
    faults: BTreeSet<Key>,
    #[serde(skip)]
    spans: Vec<Span>,
}

impl Moments {
    pub fn add(&mut self, run: &Run, data: &NetworkData, filter: &Filter) {
        if data.nodes.is_empty() {
            return;
        }
        self.runs.push(run.started.as_second());
        let incidents = Spell::timed_by(run);
        let in_full =
            HashMap::from_iter(data.edges.iter().map(|edge| ([&*edge.job, &*edge.src, &*edge.dest], edge)));
        let worst_on = |edge: [&str; 3], spells: &[&Spell]| {
            let own = spells.iter().filter(|spell| concerns(spell, edge, in_full.get(&edge).copied()));
            own.map(|spell| spell.severity).max()
        };

        // A run's cells count all of its time, so between its incidents it shows only what they do not explain.
        let all = Vec::from_iter(&incidents);
        let between = |edge: [&str; 3]| worst_on(edge, &all).map_or(Fault::AsStored, |_| Fault::NotThen);
        let timed = BTreeSet::from_iter(incidents.iter().map(Spell::key));
        let untimed =
            run.findings.iter().filter(|it| it.severity > Severity::Info && !timed.contains(&it.key()));
        let faults = Vec::from_iter(untimed.map(|finding| (finding.key(), finding.severity)));
        let span = Span { times: [run.started, run.finished], is_incident: false };
        self.add_moment(HeatMaps::of(data, &faults, filter, &between), faults, span);

        for incident in
            incidents.iter().rev().filter(|it| filter.overlaps(it.span())).take(INCIDENTS_OF_A_RUN)
        {
            let at_once =
                Vec::from_iter(incidents.iter().filter(|other| overlap(other.span(), incident.span())));
            let then = |edge: [&str; 3]| match worst_on(edge, &at_once) {
                Some(Severity::Fail) => Fault::Failed,
                Some(_) => Fault::AsStored,
                None => Fault::NotThen,
            };
            let faults = Vec::from_iter(at_once.iter().map(|spell| (spell.key(), spell.severity)));
            let span = Span { times: incident.span(), is_incident: true };
            self.add_moment(HeatMaps::of(data, &faults, filter, &then), faults, span);
        }
    }

    fn add_moment(&mut self, maps: HeatMaps, faults: Vec<(Key, Severity)>, span: Span) {
        if maps.is_empty() {
            return;
        }
        let severity = faults.iter().map(|(_, severity)| *severity).max();
        let look = (maps.without_latency(), faults.into_iter().map(|(key, _)| key).collect());
        let moment =
            self.by_look.entry(look).or_insert(Moment { severity, spans: Vec::new(), in_full: None });
        moment.severity = moment.severity.max(severity);
        moment.in_full = moment.spans.is_empty().then_some(maps);
        moment.spans.push(span);
        if self.by_look.len() > MAX_KEPT {
            let least = self.by_look.iter().min_by_key(|(_, it)| it.rank()).map(|(look, _)| look.clone());
            self.dropped += least.and_then(|look| self.by_look.remove(&look)).iter().len();
        }
    }

    /// Returns `None` if the latest run's own maps are all there is.
    pub fn draw(&self) -> Result<Option<PastMaps>, Error> {
        let mut moments = Vec::from_iter(&self.by_look);
        moments.sort_by_key(|((_, faults), moment)| (Reverse(moment.rank()), faults));
        let (mut maps, mut bytes) = (Vec::new(), 0);
        for ((flat, faults), moment) in &moments {
            let values = moment.in_full.as_ref().filter(|_| bytes < MAX_BYTES / 2).unwrap_or(flat);
            let figure = flat.figure_with_values_of(values)?;
            bytes += figure.bytes_on_a_page();
            if bytes > MAX_BYTES && !maps.is_empty() {
                break;
            }
            maps.push(PastMap::of(moment, faults, figure, maps.len()));
        }
        maps.sort_by_key(|map| Reverse(map.spans.last().copied()));
        let mut runs = self.runs.clone();
        runs.sort_unstable();
        let has_a_past = runs.len() > 1 || maps.iter().any(|map| !map.incidents.is_empty());
        Ok((has_a_past && !maps.is_empty()).then(|| PastMaps {
            left_out: self.dropped + moments.len() - maps.len(),
            maps,
            runs,
        }))
    }
}

impl Moment {
    /// The worst and the newest are kept.
    fn rank(&self) -> (Option<Severity>, Option<Span>) {
        (self.severity, self.spans.iter().max().copied())
    }
}

impl PastMap {
    fn of(moment: &Moment, faults: &BTreeSet<Key>, figure: Figure, number: usize) -> Self {
        let mut spans = moment.spans.clone();
        spans.sort();
        spans.dedup();
        let seconds = |is_incident| {
            spans
                .iter()
                .filter(move |it| it.is_incident == is_incident)
                .map(|it| it.times.map(Timestamp::as_second))
        };
        let what = Vec::from_iter(
            faults.iter().map(|key| format!("{} ({})", manual::title(&key.code), key.subject)),
        );
        let what = if what.is_empty() { "No fault".to_owned() } else { text::some_of(&what) };
        let [from, to] = [spans[0].times[0], spans[spans.len() - 1].times[1]].map(text::time_to_the_second);
        let when = match spans.len() {
            1 if from == to => format!("at {from}"),
            1 => format!("from {from} to {to}"),
            times => format!("{times} times from {from} to {to}"),
        };
        Self {
            id: format!("map-{number}"),
            heading: format!("{what}, {when}"),
            runs: seconds(false).map(|[started, _]| started).collect(),
            incidents: seconds(true).collect(),
            figure,
            faults: faults.clone(),
            spans,
        }
    }
}

impl PastMaps {
    pub fn link_to(&self, incident: &Spell) -> Option<String> {
        let key = incident.key();
        let is_then = |span: &Span| overlap(span.times, [incident.started, incident.last_seen]);
        let map = self.maps.iter().find(|map| map.faults.contains(&key) && map.spans.iter().any(is_then))?;
        Some(format!("#{}", map.id))
    }
}

/// `in_full` has the times of the edge's errors, if they were stored.
fn concerns(incident: &Spell, [_, src, dest]: [&str; 3], in_full: Option<&Edge>) -> bool {
    let is_on_its_path = match incident.subject.split('/').collect::<Vec<_>>()[..] {
        ["node", name] => src == name || dest == name,
        ["link", a, b] => [[a, b], [b, a]].contains(&[src, dest]),
        ["endpoint" | "pod", ..] => false,
        _ => true,
    };
    let [from, to] = incident.span();
    let widened = [from.saturating_sub(SLACK).unwrap_or(from), to.saturating_add(SLACK).unwrap_or(to)];
    is_on_its_path && in_full.and_then(|edge| edge.between).is_none_or(|errors| overlap(errors, widened))
}

fn overlap(a: [Timestamp; 2], b: [Timestamp; 2]) -> bool {
    a[0] <= b[1] && b[0] <= a[1]
}
