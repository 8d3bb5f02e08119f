//! Turns each second's verdict into incidents that open once a fault is confirmed, and close only on evidence. It does
//! no I/O.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use jiff::{SignedDuration, Timestamp};
use keelwatch_agent::patrol::EdgeId;
use keelwatch_results::{
    Finding, Key, Severity,
    network::{Incident, NODE_DOWN, NODE_UNREACHABLE, Network},
};

use super::{Ms, timestamp};
use crate::incidents;

/// How many verdicts in a row must have a fault.
const TO_OPEN_AN_OUTAGE: u32 = 2;
const TO_OPEN_A_RATE: u32 = 4;
/// While a fault begins or ends, its edges can briefly look like another.
const TO_MOVE_THE_BLAME: u32 = 7;
/// How long a fault must be missing from the verdicts.
const TO_CLOSE_AN_OUTAGE: Ms = 1_000;
const TO_CLOSE_IN_DOUBT: Ms = 10_000;
const TO_CLOSE_A_RATE: Ms = 30_000;
/// Blame that moves this early corrects the incident. Later, it is another one.
const YOUNG: SignedDuration = SignedDuration::from_secs(30);
/// The start of an outage is put at most this long before its first failure.
const MAX_LEAD: Ms = 5_000;
/// A try that began during an outage can fail this long after it.
const LAST_TRY: Ms = 3_000;
/// Further outages lengthen the last one.
const MAX_INCIDENTS_PER_FAULT: usize = 100;

/// A fault in one verdict.
#[derive(Clone)]
pub struct Fault {
    pub finding: Finding,
    pub edges: BTreeSet<EdgeId>,
    pub is_rate: bool,
    /// The node at fault and its networks, if the cause is one node.
    pub node: Option<(String, Vec<Network>)>,
}

#[derive(Clone, Copy)]
pub struct EdgeState {
    pub standing: Standing,
    /// The first and the last recent try that was not clean.
    pub unclean_between: Option<[Ms; 2]>,
}

#[derive(Clone, Copy)]
pub enum Standing {
    Working {
        since: Ms,
    },
    Failing {
        since: Ms,
        last_worked: Option<Ms>,
    },
    /// Its agent is silent.
    Unknown,
}

/// What the probes show at one moment.
pub trait Evidence {
    fn now(&self) -> Ms;
    /// Returns `None` for an edge that is no longer probed.
    fn edge(&self, id: EdgeId) -> Option<EdgeState>;
    /// Whether a fault of this subject would be seen now.
    fn covers(&self, subject: &str) -> bool;
}

pub struct Tracked {
    pub incident: Incident,
    /// As it was in the verdict that had the most evidence, but with every edge that it ever had.
    pub fault: Fault,
    most_edges: usize,
    last_unclean: Option<Ms>,
    missing_since: Option<Ms>,
    /// For an incident of an earlier watch that this one has not seen, when that watch last saw it.
    last_seen_earlier: Option<Ms>,
}

#[derive(Default)]
pub struct Tracker {
    pub all: Vec<Tracked>,
    /// It grows whenever an incident opens, closes or changes its code, subject or severity.
    pub revision: u64,
    unconfirmed: BTreeMap<Key, u32>,
}

impl Tracker {
    pub fn open(&self) -> impl Iterator<Item = &Tracked> {
        self.all.iter().filter(|tracked| tracked.is_open())
    }

    pub fn has_unconfirmed(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    pub fn update(&mut self, mut verdict: Vec<Fault>, evidence: &dyn Evidence) {
        // An outage opens before the lesser faults that it may account for.
        verdict.sort_by_key(|fault| Reverse(fault.finding.severity));
        let seen: BTreeSet<_> = verdict.iter().map(|fault| fault.finding.key()).collect();
        self.unconfirmed.retain(|key, _| seen.contains(key));
        for tracked in self.all.iter_mut().filter(|it| it.is_open() && !seen.contains(&it.incident.key())) {
            tracked.missing_since.get_or_insert(evidence.now());
        }
        for fault in verdict {
            match self.position_of_open(&fault.finding.key()) {
                Some(index) => self.revision += u64::from(self.all[index].renew(fault, evidence)),
                None => self.consider(fault, evidence),
            }
        }
        for tracked in self.all.iter_mut().filter(|tracked| tracked.is_open()) {
            if let Some(end) = tracked.end(evidence) {
                tracked.incident.ended = Some(timestamp(end).max(tracked.incident.started));
                self.revision += 1;
            }
        }
    }

    /// Continues an incident that was open when an earlier watch last looked.
    pub fn inherit(&mut self, incident: Incident, remedy: &str, last_seen: Ms) {
        self.revision += 1;
        let is_the_same = |tracked: &&mut Tracked| tracked.incident.key() == incident.key();
        match self.all.iter_mut().find(is_the_same) {
            Some(own)
                if own.incident.may_be_older || incident.started < own.incident.started && own.is_open() =>
            {
                own.incident.started = own.incident.started.min(incident.started);
                own.incident.may_be_older = incident.may_be_older;
                own.incident.severity = own.incident.severity.max(incident.severity);
            }
            Some(own) if own.incident.overlaps(incident.started - YOUNG, incident.started + YOUNG) => {}
            _ => {
                let finding = Finding {
                    remedy: remedy.to_owned(),
                    ..Finding::bare(&incident.key(), incident.severity)
                };
                let is_rate = incidents::is_a_rate(&incident.code);
                let fault = Fault { finding, edges: BTreeSet::new(), is_rate, node: None };
                self.all
                    .push(Tracked { last_seen_earlier: Some(last_seen), ..Tracked::new(incident, fault) });
            }
        }
    }

    /// Adds an incident that ended before its observations arrived, unless a known one accounts for it.
    pub fn add_past(&mut self, incident: Incident, fault: Fault) {
        let until = incident.ended.unwrap_or(Timestamp::MAX);
        let is_api = |subject: &str| subject.starts_with("endpoint/apiserver");
        let accounts_for_it = |known: &Tracked| {
            known.incident.overlaps(incident.started, until)
                && (known.incident.subject == incident.subject
                    || is_api(&known.incident.subject) && is_api(&incident.subject)
                    || !known.fault.edges.is_disjoint(&fault.edges)
                    || known.cuts_link(&incident.subject) && known.spans(incident.started, until))
        };
        if !self.all.iter().any(accounts_for_it) {
            self.all.push(Tracked::new(incident, fault));
            self.revision += 1;
        }
    }

    fn consider(&mut self, fault: Fault, evidence: &dyn Evidence) {
        let key = fault.finding.key();
        let former = self.all.iter().position(|tracked| tracked.is_replaced_by(&fault));
        let has_known_edges = self.open().any(|tracked| tracked.has_most_edges_of(&fault));
        let needed = match fault.is_rate {
            _ if key.code == NODE_DOWN => 1,
            _ if former.is_some() || has_known_edges => TO_MOVE_THE_BLAME,
            false if self.may_be_an_echo(&fault, evidence) => TO_MOVE_THE_BLAME,
            true => TO_OPEN_A_RATE,
            false => TO_OPEN_AN_OUTAGE,
        };
        let is_part_of_an_outage = self.is_part_of_an_outage(&fault, evidence);
        let verdicts = self.unconfirmed.entry(key.clone()).or_default();
        *verdicts += 1;
        if *verdicts < needed || is_part_of_an_outage {
            return;
        }
        self.unconfirmed.remove(&key);
        self.revision += 1;
        let now = timestamp(evidence.now());
        let is_corrected = |index: &usize| {
            let incident = &self.all[*index].incident;
            incident.code != NODE_DOWN
                && (incident.subject == key.subject || now.duration_since(incident.started) < YOUNG)
        };
        let index = former.filter(is_corrected).unwrap_or_else(|| self.begin(&fault, evidence));
        let tracked = &mut self.all[index];
        (tracked.incident.code, tracked.incident.subject) = (key.code, key.subject);
        tracked.most_edges = 0;
        tracked.renew(fault, evidence);
    }

    /// Checks that are seldom made lag behind an outage. During it, pings fail on paths where TCP has not been tried
    /// yet, and after it they look broken until their next try. Only a failure since its end counts.
    fn is_part_of_an_outage(&self, fault: &Fault, evidence: &dyn Evidence) -> bool {
        let unclean = fault.edges.iter().filter_map(|id| evidence.edge(*id)?.unclean_between);
        let Some(last) = unclean.map(|[_, last]| last).max() else { return false };
        let is_lesser_outage = !fault.is_rate && fault.finding.severity < Severity::Fail;
        let accounts_for_it = |outage: &Tracked| {
            !outage.fault.is_rate
                && (outage.incident.subject == fault.finding.subject && outage.incident.code != fault.finding.code
                    || outage.cuts_link(&fault.finding.subject))
                // With the same edges, it may be the better blame for an outage that is still open.
                && !(outage.is_open() && outage.has_most_edges_of(fault))
                && match outage.missing_since {
                    Some(over) => last <= over + LAST_TRY,
                    None => {
                        is_lesser_outage && outage.is_open() && outage.incident.severity == Severity::Fail
                    }
                }
        };
        self.all.iter().any(accounts_for_it)
    }

    /// Agents that come back from an outage first report what they saw of it, which can look like another fault.
    fn may_be_an_echo(&self, fault: &Fault, evidence: &dyn Evidence) -> bool {
        let lately = evidence.now() - TO_CLOSE_IN_DOUBT;
        let edges: Vec<_> = fault.edges.iter().filter_map(|id| evidence.edge(*id)).collect();
        let is_a_recent_outage = |tracked: &Tracked| {
            !tracked.fault.is_rate && tracked.incident.ended.is_none_or(|end| end >= timestamp(lately))
        };
        onset(&edges, false).is_some_and(|(began, _)| began < lately)
            && self.all.iter().any(is_a_recent_outage)
    }

    /// Returns the position of the fault's incident.
    fn begin(&mut self, fault: &Fault, evidence: &dyn Evidence) -> usize {
        let key = fault.finding.key();
        let earlier: Vec<_> =
            (0..self.all.len()).filter(|index| self.all[*index].incident.key() == key).collect();
        if let Some(last) = earlier.last().filter(|_| earlier.len() >= MAX_INCIDENTS_PER_FAULT) {
            self.all[*last].incident.ended = None;
            return *last;
        }
        // An edge that another fault had already broken says nothing about when this one began.
        let is_its_own = |id: &&EdgeId| self.open().all(|other| !other.fault.edges.contains(id));
        let own: Vec<_> = fault.edges.iter().filter(is_its_own).filter_map(|id| evidence.edge(*id)).collect();
        let (started, may_be_older) = match onset(&own, fault.is_rate) {
            Some((at, may_be_older)) => (timestamp(at), may_be_older),
            None => (fault.finding.since.unwrap_or(timestamp(evidence.now())), false),
        };
        let last_end = earlier.iter().filter_map(|index| self.all[*index].incident.ended).max();
        let incident = Incident {
            code: key.code,
            subject: key.subject,
            severity: fault.finding.severity,
            started: last_end.map_or(started, |end| started.max(end)),
            may_be_older,
            ended: None,
            evidence: String::new(),
        };
        self.all.push(Tracked::new(incident, fault.clone()));
        self.all.len() - 1
    }

    fn position_of_open(&self, key: &Key) -> Option<usize> {
        self.all.iter().position(|tracked| tracked.is_open() && tracked.incident.key() == *key)
    }
}

impl Tracked {
    fn new(incident: Incident, fault: Fault) -> Self {
        Self {
            incident,
            fault,
            most_edges: 0,
            last_unclean: None,
            missing_since: None,
            last_seen_earlier: None,
        }
    }

    pub fn is_open(&self) -> bool {
        self.incident.ended.is_none()
    }

    fn is_replaced_by(&self, fault: &Fault) -> bool {
        self.is_open()
            && self.missing_since.is_some()
            && (self.incident.subject == fault.finding.subject || self.has_most_edges_of(fault))
    }

    /// Whether it is an outage of a node at one end of this link.
    fn cuts_link(&self, subject: &str) -> bool {
        let ends = self.incident.subject.strip_prefix("node/").zip(subject.strip_prefix("link/"));
        [NODE_UNREACHABLE, NODE_DOWN].contains(&self.incident.code.as_str())
            && ends.is_some_and(|(node, link)| link.split('/').any(|end| end == node))
    }

    fn spans(&self, from: Timestamp, until: Timestamp) -> bool {
        let margin = SignedDuration::from_millis(LAST_TRY);
        self.incident.started - margin <= from && self.incident.ended.is_none_or(|end| until <= end + margin)
    }

    fn has_most_edges_of(&self, fault: &Fault) -> bool {
        2 * fault.edges.intersection(&self.fault.edges).count() > fault.edges.len()
    }

    /// Returns whether it has become worse.
    fn renew(&mut self, mut fault: Fault, evidence: &dyn Evidence) -> bool {
        self.missing_since = None;
        self.last_seen_earlier = None;
        let unclean = fault.edges.iter().filter_map(|id| evidence.edge(*id)?.unclean_between);
        let last = first_beyond_noise(unclean.map(|[_, last]| Reverse(last)).collect());
        self.last_unclean = self.last_unclean.max(last.map(|Reverse(at)| at));
        let is_worse = fault.finding.severity > self.incident.severity;
        self.incident.severity = self.incident.severity.max(fault.finding.severity);
        if is_worse || fault.edges.len() >= self.most_edges {
            self.most_edges = fault.edges.len();
            self.incident.evidence = incidents::evidence(&fault.finding.message);
            self.fault.finding = fault.finding;
            self.fault.node = fault.node.or(self.fault.node.take());
        }
        self.fault.edges.append(&mut fault.edges);
        is_worse
    }

    /// Returns when it ended, once that is shown.
    fn end(&self, evidence: &dyn Evidence) -> Option<Ms> {
        let missing_since = self.missing_since?;
        let missing_for = evidence.now() - missing_since;
        let standings: Vec<_> =
            self.fault.edges.iter().filter_map(|id| Some(evidence.edge(*id)?.standing)).collect();
        let working_since = |standing: &Standing| {
            if let Standing::Working { since } = standing { Some(*since) } else { None }
        };
        let mut recoveries: Vec<_> = standings.iter().filter_map(working_since).collect();
        recoveries.sort_unstable();
        let recovered_at = recoveries.get(recoveries.len() / 2).copied();
        let is_failing = standings.iter().any(|standing| matches!(standing, Standing::Failing { .. }));
        let is_seen = match standings.is_empty() {
            true => evidence.covers(&self.incident.subject),
            false => is_failing || recovered_at.is_some(),
        };
        let (wait, end) = match recovered_at {
            _ if self.fault.is_rate => (TO_CLOSE_A_RATE, self.last_unclean),
            Some(at) if !is_failing => (TO_CLOSE_AN_OUTAGE, Some(at)),
            at => (TO_CLOSE_IN_DOUBT, at),
        };
        // The probes of a node that was only NotReady worked all along.
        let end = end.filter(|at| timestamp(*at) >= self.incident.started);
        (is_seen && missing_for >= wait).then(|| self.last_seen_earlier.or(end).unwrap_or(missing_since))
    }
}

/// Returns when a fault began, and whether it may be older than that.
fn onset(edges: &[EdgeState], is_rate: bool) -> Option<(Ms, bool)> {
    let failing = edges.iter().filter_map(|edge| match edge.standing {
        Standing::Failing { since, last_worked } if !is_rate => Some((since, last_worked)),
        _ => None,
    });
    let Some(first_failure) = failing.clone().map(|(since, _)| since).min() else {
        let firsts = edges.iter().filter_map(|edge| Some(edge.unclean_between?[0]));
        return Some((first_beyond_noise(firsts.collect())?, false));
    };
    let last_worked =
        failing.filter_map(|(_, last_worked)| last_worked).filter(|at| *at <= first_failure).max();
    let lead = last_worked.map_or(0, |at| ((first_failure - at) / 2).min(MAX_LEAD));
    Some((first_failure - lead, last_worked.is_none()))
}

/// The edges of a lossy node also lose the odd packet before and after, so the most extreme times are passed over.
fn first_beyond_noise<T: Ord>(mut times: Vec<T>) -> Option<T> {
    times.sort_unstable();
    let passed_over = if times.len() < 4 { 0 } else { 1 + times.len() / 10 };
    times.into_iter().nth(passed_over)
}

#[cfg(test)]
mod tests {
    use keelwatch_results::testing::finding;

    use super::*;

    /// Edge 0 is TCP, which works again from second 10. Edge 1 is ping, which last failed at `last_ping`.
    struct Probes {
        second: Ms,
        last_ping: Ms,
    }

    impl Evidence for Probes {
        fn now(&self) -> Ms {
            self.second * 1_000
        }

        fn edge(&self, id: EdgeId) -> Option<EdgeState> {
            let failing = Standing::Failing { since: 0, last_worked: None };
            let standing =
                if id == 0 && self.second >= 10 { Standing::Working { since: 10_000 } } else { failing };
            let last = if id == 0 { 9 } else { self.last_ping };
            Some(EdgeState { standing, unclean_between: Some([0, last.min(self.second) * 1_000]) })
        }

        fn covers(&self, _: &str) -> bool {
            true
        }
    }

    fn fault(line: &str, edge: EdgeId) -> Fault {
        Fault { finding: finding(line), edges: [edge].into(), is_rate: false, node: None }
    }

    /// The node a is unreachable until second 10.
    fn track(ping_subject: &str, ping_from: Ms, last_ping: Ms) -> Tracker {
        let mut tracker = Tracker::default();
        for second in 1..25 {
            let ping = (second >= ping_from).then(|| fault(&format!("warn network.icmp {ping_subject}"), 1));
            let outage = (second < 10).then(|| fault("fail network.node-unreachable node/a", 0));
            tracker.update(ping.into_iter().chain(outage).collect(), &Probes { second, last_ping });
        }
        tracker
    }

    #[test]
    fn ping_is_a_fault_of_its_own_only_if_it_fails_elsewhere_or_after_the_nodes_outage() {
        for ping_from in [1, 5, 10] {
            for (subject, last_ping, incidents) in [
                ("node/a", 9, 1),
                ("link/b/a", 9, 1),
                ("link/b/aa", 9, 2),
                ("node/a", 20, 2),
                ("link/a/b", 20, 2),
            ] {
                let found = track(subject, ping_from, last_ping).all.len();
                assert_eq!(found, incidents, "{subject} from {ping_from} until {last_ping}");
            }
        }
    }

    #[test]
    fn a_link_that_is_reported_late_is_part_of_its_nodes_outage_unless_it_outlasted_that() {
        for (subject, until, incidents) in
            [("link/b/a", 9_000, 1), ("link/b/a", 20_000, 2), ("link/b/c", 9_000, 2)]
        {
            let mut tracker = track("node/a", 99, 0);
            let incident = Incident {
                subject: subject.to_owned(),
                started: timestamp(2_000),
                ended: Some(timestamp(until)),
                ..tracker.all[0].incident.clone()
            };
            tracker.add_past(incident, fault(&format!("fail network.link {subject}"), 2));
            assert_eq!(tracker.all.len(), incidents, "{subject} until {until}");
        }
    }
}
