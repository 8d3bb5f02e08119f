//! Which agents the watch hears from, and the times for which it has nothing from them. It does no I/O.

use std::collections::BTreeMap;

use keelwatch_agent::patrol::Report;
use keelwatch_node_jobs::Place;
use keelwatch_results::network::WatchGap;

use super::{Ms, starvation::Waits, timestamp};

/// An outage this long is never missed, so a shorter break in the observations is no gap.
pub const LEAST_GAP: Ms = 10_000;
/// An agent is polled every second.
const SILENCE: Ms = 4_000;
/// A new node's agents get this long to pull their image and start.
pub const START_TIME: Ms = 90_000;
/// Once a new agent has a network, its other routes and the new Service get this long to come up.
pub const ROUTES_TIME: Ms = 15_000;

#[derive(Default)]
pub struct Contacts {
    pub by_place: BTreeMap<Place, Contact>,
    /// When the first agent began to probe.
    pub began: Option<Ms>,
    closed_gaps: Vec<Gap>,
}

/// An agent that should be there.
pub struct Contact {
    /// Its pod and addresses, while it runs.
    pub identity: Option<String>,
    /// When it got that identity.
    pub since: Ms,
    /// When a probe from it first worked.
    pub online_at: Option<Ms>,
    /// Why it is not heard from, as far as that is known.
    pub problem: String,
    /// It is, or just was, stopped or in maintenance. Until this time, failures to reach it are no fault.
    pub away_until: Ms,
    pub patrol: Option<PatrolState>,
    pub waits: Waits,
    has_been_heard: bool,
    /// Its observations are complete up to here, apart from the closed gaps.
    watched_until: Ms,
}

#[derive(Clone, Copy)]
pub struct PatrolState {
    pub id: u32,
    pub received: u64,
    pub plan_version: Option<u32>,
    /// When it began, by the watch's clock.
    pub began: Ms,
}

#[derive(Clone)]
pub struct Gap {
    pub node: String,
    pub from: Ms,
    pub until: Option<Ms>,
    pub reason: String,
    /// A new agent was starting, in the usual time.
    pub is_start_up: bool,
}

impl Contacts {
    /// `wanted` has each agent's identity, or the reason why it does not run. Returns the agents that are new.
    pub fn expect(&mut self, wanted: BTreeMap<Place, Result<String, String>>, now: Ms) -> Vec<Place> {
        for (place, gone) in self.by_place.extract_if(.., |place, _| !wanted.contains_key(place)) {
            self.closed_gaps
                .extend(gone.gap(&place, self.began, now).map(|gap| Gap { until: Some(now), ..gap }));
        }
        let mut new = Vec::new();
        for (place, state) in wanted {
            let contact = self.by_place.entry(place.clone()).or_insert_with(|| Contact::new(now));
            if contact.identity.as_ref() != state.as_ref().ok() {
                contact.since = now;
                contact.online_at = None;
                new.push(place);
            }
            match state {
                Ok(identity) => contact.identity = Some(identity),
                Err(problem) => (contact.identity, contact.problem) = (None, problem),
            }
        }
        new
    }

    /// Returns when the report's patrol began, and whether the report is about a time that is long past.
    pub fn hear(&mut self, place: &Place, report: &Report, now: Ms) -> Option<(Ms, bool)> {
        let contact = self.by_place.get_mut(place)?;
        let known = contact.patrol.filter(|patrol| patrol.id == report.patrol);
        // The report that was quickest on its way gives the best estimate.
        let began = known.map_or(Ms::MAX, |patrol| patrol.began).min(now - report.now_ms as Ms);
        contact.patrol = Some(PatrolState {
            id: report.patrol,
            received: report.count,
            plan_version: report.plan_version,
            began,
        });
        report.plan_version?; // An agent with no plan has probed nothing.
        let [from, until] = report.covers_ms.map(|ms| began + ms as Ms);
        let is_late = !contact.is_heard(now);
        self.began.get_or_insert(from);
        self.closed_gaps
            .extend(contact.gap(place, self.began, from).map(|gap| Gap { until: Some(from), ..gap }));
        contact.watched_until = until;
        contact.has_been_heard = true;
        contact.problem = "its agent restarted, or had no room for more observations".to_owned();
        Some((began, is_late))
    }

    /// An agent that is silent may still deliver what it observed, so an open gap is listed only after `patience`.
    pub fn gaps(&self, now: Ms, patience: Ms) -> Vec<Gap> {
        let open = self.by_place.iter().filter_map(|(place, contact)| contact.gap(place, self.began, now));
        let open = open.filter(|gap| now - gap.from >= patience);
        let mut gaps: Vec<_> = self.closed_gaps.iter().cloned().chain(open).collect();
        gaps.sort_by(|a, b| (&a.node, a.from).cmp(&(&b.node, b.from)));
        // A node's two agents mostly fail together.
        gaps.dedup_by(|next, kept| {
            let is_same = next.node == kept.node && kept.until.is_none_or(|until| next.from <= until);
            if is_same {
                kept.until = kept.until.zip(next.until).map(|(a, b)| a.max(b));
                kept.is_start_up &= next.is_start_up;
            }
            is_same
        });
        gaps
    }

    /// When any agent was last heard from.
    pub fn last_heard(&self) -> Option<Ms> {
        self.by_place.values().filter_map(Contact::heard_until).max()
    }

    /// The time up to which half of the agents have reported.
    pub fn mostly_heard_until(&self) -> Option<Ms> {
        let mut times: Vec<_> = self.by_place.values().filter_map(Contact::heard_until).collect();
        times.sort_unstable();
        times.get(times.len() / 2).copied()
    }

    pub fn of_node<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Contact> {
        let from = (node.to_owned(), keelwatch_results::network::Network::Host);
        self.by_place.range(from..).take_while(move |((name, _), _)| name == node).map(|(_, contact)| contact)
    }
}

impl Contact {
    fn new(now: Ms) -> Self {
        Self {
            identity: None,
            since: now,
            online_at: None,
            problem: "its agent has not answered yet".to_owned(),
            away_until: Ms::MIN,
            patrol: None,
            waits: Waits::default(),
            has_been_heard: false,
            watched_until: now,
        }
    }

    pub fn heard_until(&self) -> Option<Ms> {
        self.has_been_heard.then_some(self.watched_until)
    }

    pub fn is_heard(&self, now: Ms) -> bool {
        self.heard_until().is_some_and(|until| now - until < SILENCE)
    }

    /// Until this time, an edge of this agent that has never worked may still be coming up.
    pub fn ready_by(&self, warm_up: Ms) -> Ms {
        self.online_at.map_or(Ms::MAX, |at| at + ROUTES_TIME).min(self.since + warm_up)
    }

    fn gap(&self, (node, _): &Place, watch_began: Option<Ms>, until: Ms) -> Option<Gap> {
        let from = self.watched_until.max(watch_began.unwrap_or(Ms::MIN));
        let is_start_up = !self.has_been_heard && until - from < START_TIME;
        let gap = Gap { node: node.clone(), from, until: None, reason: self.problem.clone(), is_start_up };
        (until - from >= LEAST_GAP).then_some(gap)
    }
}

impl Gap {
    pub fn published(&self) -> WatchGap {
        WatchGap {
            node: Some(self.node.clone()),
            started: timestamp(self.from),
            ended: self.until.map(timestamp),
            reason: self.reason.clone(),
        }
    }
}
