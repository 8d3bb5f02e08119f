//! A watch's result so far. It does no I/O.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelwatch_results::{
    Finding, Key, Outcome, Scope, Severity,
    network::{self as published, Incident, NetworkData, WatchGap},
    text::{self, count, some_of},
};

use super::{
    Ms,
    contacts::Gap,
    judge::{NOT_COVERED, replace_tallies},
    observer::{Observer, names},
    starvation, timestamp,
    tracker::Tracked,
};
use crate::{
    blame::Explained,
    incidents,
    model::{self, GapKind, Sweep},
    publish,
};

/// If more nodes than this have gaps, they share one finding.
const MAX_NODES_WITH_GAPS: usize = 3;
const MAX_GAPS: usize = 200;
/// The list of nodes may be out of date for this long.
const API_PATIENCE: Ms = 60_000;

impl Observer {
    /// `before` is the gap since the watch before. An agent counts as missing after a silence of `patience`.
    pub fn outcome(
        &self,
        scope: Scope,
        started: Ms,
        before: Option<&WatchGap>,
        now: Ms,
        patience: Ms,
    ) -> Outcome {
        let gaps = self.contacts.gaps(now, patience);
        let unjudged: Vec<_> = self.pace.gaps(now, patience).map(unjudged_gap).collect();
        let sweep = self.totals(&gaps);
        let mut verdict: Vec<_> =
            self.by_fault().into_values().map(|tracked| self.explained(&tracked)).collect();
        let others = self
            .gap_findings(&gaps, now)
            .into_iter()
            .chain(self.doubts(&unjudged, now))
            .chain(before.map(gap_before));
        verdict.extend(others.chain(self.notes.clone()).map(Explained::from));

        let mut incidents: Vec<_> = self.tracker.all.iter().map(|tracked| tracked.incident.clone()).collect();
        incidents.sort_by_key(|incident| incident.started);
        let data = NetworkData {
            incidents,
            gaps: before
                .cloned()
                .into_iter()
                .chain(unjudged)
                .chain(gaps.iter().take(MAX_GAPS).map(Gap::published))
                .collect(),
            sample_seed: sweep.ring.as_ref().map(|_| self.options.seed as u32),
            ..publish::data(&sweep, &verdict)
        };
        let span = [started, self.judged_until.unwrap_or(now).max(started)].map(timestamp);
        publish::outcome_with(&sweep, data, verdict, scope, span)
    }

    pub fn open_faults(&self) -> Vec<Explained> {
        self.tracker.open().map(|tracked| self.explained(&[tracked])).collect()
    }

    /// Each edge has its counts since the watch began, and its latest latency.
    pub fn counters(&self) -> impl Iterator<Item = published::Edge> {
        self.sweep.edges().map(|(at, ..)| {
            let history = &self.histories[at.0][at.1];
            let [job, src, dest] = names(&self.sweep, at).map(str::to_owned);
            let [observations, failed] = [history.total.observations, history.total.failed];
            published::Edge {
                job,
                src,
                dest,
                observations,
                failed,
                latency_us: history.last_latency_us,
                ..Default::default()
            }
        })
    }

    /// The plan with every try of the watch, and the nodes that are not watched now.
    fn totals(&self, gaps: &[Gap]) -> Sweep {
        let mut sweep = self.sweep.clone();
        replace_tallies(
            &mut sweep,
            self.sweep.edges().map(|(at, ..)| (at, self.histories[at.0][at.1].total.clone())),
        );
        sweep.notes.extend(starvation::note(&self.starved_tries));
        let silent = gaps
            .iter()
            .filter(|gap| gap.until.is_none() && self.sweep.gaps.iter().all(|it| it.host != gap.node));
        sweep.gaps.extend(silent.map(|gap| model::Gap {
            host: gap.node.clone(),
            network: None,
            kind: GapKind::Unresponsive,
            reason: gap.reason.clone(),
        }));
        sweep
    }

    fn by_fault(&self) -> BTreeMap<Key, Vec<&Tracked>> {
        let mut by_fault: BTreeMap<_, Vec<_>> = BTreeMap::new();
        self.tracker
            .all
            .iter()
            .for_each(|tracked| by_fault.entry(tracked.incident.key()).or_default().push(tracked));
        by_fault.values_mut().for_each(|own| own.sort_by_key(|it| (it.is_open(), it.incident.started)));
        by_fault
    }

    /// `own` are the incidents of one fault, in order. As in a sweep, a fault that has ended is at most a warning.
    fn explained(&self, own: &[&Tracked]) -> Explained {
        let incidents: Vec<Incident> = own.iter().map(|tracked| tracked.incident.clone()).collect();
        let (first, Tracked { incident: last, fault, .. }) = (&incidents[0], own[own.len() - 1]);
        let finding = Finding {
            severity: if last.ended.is_some() { last.severity.min(Severity::Warn) } else { last.severity },
            message: format!("{}. {}", last.evidence, incidents::listing(&incidents)),
            since: (!first.may_be_older).then_some(first.started),
            until: last.ended,
            ..fault.finding.clone()
        };
        Explained {
            finding,
            worst: last.severity,
            edges: fault.edges.iter().filter_map(|id| self.positions.get(id).copied()).collect(),
            node: fault.node.clone().and_then(|(name, networks)| Some((self.host_id(&name)?, networks))),
        }
    }

    /// The agents of a node that is down or cut off cannot report either. That is the same fault.
    fn gap_findings(&self, gaps: &[Gap], now: Ms) -> Vec<Finding> {
        let is_explained = |gap: &Gap| {
            let [from, until] = [gap.from, gap.until.unwrap_or(now)].map(timestamp);
            let subject = format!("node/{}", gap.node);
            let mut failures =
                self.tracker.all.iter().map(|it| &it.incident).filter(|it| it.severity == Severity::Fail);
            gap.is_start_up
                || self.cordoned.contains(&gap.node)
                || gap.until.is_some() && self.host_id(&gap.node).is_none()
                || failures.any(|it| {
                    it.subject == subject
                        && it.overlaps(from, until)
                        && (gap.until.is_some() || it.ended.is_none())
                })
        };
        let gaps: Vec<_> = gaps.iter().filter(|gap| !is_explained(gap)).collect();
        let by_node: Vec<_> = gaps.chunk_by(|a, b| a.node == b.node).collect();
        let finding = |subject: String, who: String, gaps: &[&Gap]| {
            let first = gaps.iter().min_by_key(|gap| gap.from)?;
            let until = gaps
                .iter()
                .map(|gap| gap.until)
                .collect::<Option<Vec<_>>>()
                .and_then(|ends| ends.into_iter().max());
            let length = text::time_between(timestamp(first.from), timestamp(first.until.unwrap_or(now)));
            let more = if gaps.len() > 1 {
                format!(". There are {} in all", count(gaps.len(), "gap"))
            } else {
                String::new()
            };
            let from = text::time_to_the_second(timestamp(first.from));
            let message = format!(
                "The watch has no observations from {who} for {length} from {from}: {}{more}",
                first.reason
            );
            let remedy = "Fix the error that stops the agent from running or from being reached.";
            let finding = Finding::new(NOT_COVERED, Severity::Unknown, subject, message, remedy);
            Some(Finding { since: Some(timestamp(first.from)), until: until.map(timestamp), ..finding })
        };
        if by_node.len() > MAX_NODES_WITH_GAPS {
            let names: Vec<_> = by_node.iter().map(|own| own[0].node.as_str()).collect();
            let who = format!("{} ({})", count(names.len(), "node"), some_of(&names));
            return Vec::from_iter(finding("cluster".to_owned(), who, &gaps));
        }
        by_node
            .iter()
            .filter_map(|own| finding(format!("node/{}", own[0].node), own[0].node.clone(), own))
            .collect()
    }

    /// Returns what keeps the watch as a whole from vouching for the cluster.
    fn doubts(&self, unjudged: &[WatchGap], now: Ms) -> Option<Finding> {
        let (message, remedy) = match &self.api_problem {
            _ if !self.is_warm => (
                "The watch has not run for long enough to judge every path".to_owned(),
                "Let it run for a minute or more.",
            ),
            Some((since, problem)) if now - since >= API_PATIENCE => (
                format!("The watch cannot see which nodes join or leave: {problem}"),
                "Check the API server, and that the watch may list nodes and its agents' pods.",
            ),
            _ => {
                let gap = unjudged.first()?;
                let length = text::time_between(gap.started, gap.ended.unwrap_or(timestamp(now)));
                let from = text::time_to_the_second(gap.started);
                (
                    format!("The watch has no verdict on {length} from {from}: {}", gap.reason),
                    "Raise the watch's CPU request and limit, or watch fewer nodes.",
                )
            }
        };
        Some(Finding::new(NOT_COVERED, Severity::Unknown, "cluster", message, remedy))
    }
}

fn unjudged_gap((from, until): (Ms, Option<Ms>)) -> WatchGap {
    let reason = "the watch was frozen, or too short of CPU to keep up".to_owned();
    WatchGap { node: None, started: timestamp(from), ended: until.map(timestamp), reason }
}

/// It is not in the time that the result is about, so it does not change the status.
fn gap_before(gap: &WatchGap) -> Finding {
    let until = gap.ended.unwrap_or(Timestamp::MAX);
    let message = format!(
        "Nobody watched for {}, from {} until this watch began",
        text::time_between(gap.started, until),
        text::time_to_the_second(gap.started)
    );
    let remedy = "If watches are meant to follow each other, find out why the last one stopped early or this one started late.";
    Finding::new("network.not-watched", Severity::Info, "watch", message, remedy)
}
