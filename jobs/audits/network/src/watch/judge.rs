//! Judges one moment of a watch: the recent tries become a sweep, and its verdict goes to the tracker. It does no I/O.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};
use jiff::SignedDuration;
use keelwatch_agent::patrol::EdgeId;
use keelwatch_results::{
    Finding, Severity,
    network::{Check, ErrorClass, NODE_DOWN},
};

use super::{
    Ms, cadence,
    contacts::{ROUTES_TIME, START_TIME},
    history::{self, Course, History, LEAST_OUTAGE, Moment},
    milliseconds,
    observer::Observer,
    timestamp,
    tracker::{EdgeState, Evidence, Fault, Standing},
};
use crate::{
    blame::{self, Explained},
    incidents,
    model::{
        AGENTS_SERVICE, API_EXTERNAL, API_INTERNAL, Destinations, Edge, EdgeRef, End, EndpointTarget,
        GapKind, Job, Sweep,
    },
    tally::{State, Tally},
};

pub const NOT_COVERED: &str = "network.not-covered";
/// A try's result can wait one poll for its turn, and then needs a moment to arrive.
const REPORT_TIME: Ms = 1_500;
/// After an outage, tries that began just before its end still fail.
const AFTERMATH: Ms = 2_000;
/// Every edge is tried within 5 s, and a failure is confirmed within 7 s more.
const FIRST_VERDICT_TIME: Ms = 12_000;
/// Connections through the API server also break, and are made again, when nothing is wrong with it.
const API_OUTAGE: Ms = 8_000;
/// Agents that were out of reach together come back within this time of each other.
const LATE_REPORTS_TIME: Ms = 5_000;
/// An agent that is still silent then may have the other half of a fault, and is waited for this long.
const LAST_LATE_REPORT_TIME: Ms = 30_000;

/// How one agent stands at the moment that is judged.
#[derive(Clone, Copy)]
struct AgentStanding {
    is_heard: bool,
    is_new: bool,
    is_away: bool,
}

/// The course of each edge, or `None` if its failures are excused.
type Courses = Vec<Vec<Option<Course>>>;

struct MomentEvidence<'a> {
    observer: &'a Observer,
    courses: &'a Courses,
    agents: &'a HashMap<End, AgentStanding>,
    now: Ms,
}

impl Observer {
    /// A moment is judged this much later, when the tries that began in it have all been reported.
    pub fn lag(&self) -> Ms {
        milliseconds(self.options.timeout) + REPORT_TIME
    }

    /// Judges the next moment, if one is due. Returns whether the watch is still behind.
    pub fn judge(&mut self, wall_time: Ms) -> bool {
        let next = self.pace.advance(wall_time, self.contacts.mostly_heard_until());
        next.inspect(|at| self.judge_as_at(*at)).is_some_and(|at| at < wall_time)
    }

    fn judge_as_at(&mut self, wall_time: Ms) {
        let now = wall_time - self.lag();
        let Some(began) = self.contacts.began.filter(|began| *began <= now) else { return };
        self.drop_starved_tries(now);
        self.note_absences(wall_time);
        let agents = self.agent_standings(now, wall_time);
        let courses = self.courses(&agents, now);
        self.set_tallies(&courses, &agents, now);
        let (verdict, notes) = self.verdict(wall_time);
        self.notes = notes;
        self.is_warm = self.is_warm || self.has_warmed_up(began, now);

        let mut tracker = std::mem::take(&mut self.tracker);
        tracker.update(verdict, &MomentEvidence { observer: self, courses: &courses, agents: &agents, now });
        self.tracker = tracker;
        self.judged_until = Some(now);
        let are_all_back = agents.values().all(|agent| agent.is_heard || agent.is_away);
        let wait = if are_all_back { LATE_REPORTS_TIME } else { LAST_LATE_REPORT_TIME };
        if wall_time - self.late.1 >= wait {
            self.judge_late_tries();
        }
    }

    /// A silent agent is away if its node is cordoned, or if its host refuses connections, so that nothing listens.
    fn note_absences(&mut self, wall_time: Ms) {
        let is_to_an_agent =
            |job: &Job| job.check == Check::Tcp && job.mesh().is_some_and(|to| to.port.is_none());
        let refused = self
            .sweep
            .edges()
            .filter(|(at, job, _)| is_to_an_agent(job) && self.histories[at.0][at.1].is_refused());
        let refusing: HashSet<_> =
            refused.filter_map(|(at, ..)| Some(self.place_of(self.sweep.far_end(at)?))).collect();
        for (place, contact) in self.contacts.by_place.iter_mut().filter(|(_, it)| !it.is_heard(wall_time)) {
            if self.cordoned.contains(&place.0) || refusing.contains(place) {
                contact.away_until = wall_time + ROUTES_TIME;
            }
        }
    }

    fn agent_standings(&self, now: Ms, wall_time: Ms) -> HashMap<End, AgentStanding> {
        let standing = |end: &End| {
            let contact = self.contacts.by_place.get(&self.place_of(*end))?;
            let standing = AgentStanding {
                is_heard: contact.is_heard(wall_time),
                is_new: now < contact.ready_by(self.warm_up()),
                is_away: now < contact.away_until,
            };
            Some((*end, standing))
        };
        self.site.members.keys().filter_map(standing).collect()
    }

    /// While the paths to a server's node are excused, nothing could take the blame for a share of its failures.
    fn courses(&mut self, agents: &HashMap<End, AgentStanding>, now: Ms) -> Courses {
        let is_unsettled = |end: &End| agents.get(end).is_some_and(|agent| agent.is_new || agent.is_away);
        let has_starting_pod = self.has_starting_pod();
        let is_target_unsettled = |to: &EndpointTarget| {
            to.backends.iter().any(is_unsettled) || has_starting_pod && to.subject == AGENTS_SERVICE
        };
        let mut courses = Courses::new();
        for (index, job) in self.sweep.jobs.iter().enumerate() {
            let unsettled_targets: Vec<_> = match &job.to {
                Destinations::Endpoints(targets) => targets.iter().map(is_target_unsettled).collect(),
                Destinations::Hosts(_) => Vec::new(),
            };
            let course = |(edge, history): (&Edge, &mut History)| {
                let course = history.course_at(now);
                let source = (edge.src, job.from);
                let ends = job.mesh().map(|to| (edge.dest, to.network)).into_iter().chain([source]);
                let mut ends = ends.filter_map(|end| agents.get(&end));
                let is_to_endpoint = job.mesh().is_none();
                let is_excused =
                    ends.any(|it| it.is_away || it.is_new && (is_to_endpoint || course.worked_at.is_none()));
                let is_in_doubt = unsettled_targets.get(edge.dest as usize) == Some(&true);
                if is_excused || is_in_doubt {
                    history.rates_from = history.rates_from.max(now + AFTERMATH);
                }
                (!is_excused).then_some(course)
            };
            courses.push(job.edges.iter().zip(&mut self.histories[index]).map(course).collect());
        }
        courses
    }

    fn has_starting_pod(&self) -> bool {
        self.site.gaps.iter().any(|gap| gap.kind == GapKind::Churn && gap.network.is_some())
    }

    fn set_tallies(&mut self, courses: &Courses, agents: &HashMap<End, AgentStanding>, now: Ms) {
        let is_filtered = |at: EdgeRef, course: &Course| {
            cadence::may_be_filtered(&self.sweep.jobs[at.0]) && course.worked_at.is_none()
        };
        let measured = || self.sweep.edges().filter_map(|(at, ..)| Some((at, courses[at.0][at.1].as_ref()?)));
        let changes = measured().filter(|(at, course)| !is_filtered(*at, course));
        let changed_at =
            changes.filter_map(|(_, it)| it.outage().map(|outage| outage.first).or(it.outage_ended_at)).max();
        let of_outages = self.tracker.open().filter(|it| !it.fault.is_rate).flat_map(|it| &it.fault.edges);
        let recoveries = of_outages
            .filter_map(|id| self.positions.get(id).and_then(|at| courses[at.0][at.1]?.outage_ended_at));
        let outages = self.tracker.all.iter().filter(|it| !it.fault.is_rate);
        let ends = outages.filter_map(|it| Some(it.incident.ended?.as_millisecond()));
        let rates_from = recoveries.chain(ends).map(|at| at + AFTERMATH).fold(self.rates_from, Ms::max);

        // A check that may be filtered is seldom tried, so only an outage on its own path makes its last try stale.
        let ended = measured().filter(|(at, _)| self.sweep.jobs[at.0].check == Check::Tcp);
        let ended_on_path: HashMap<_, _> =
            ended.filter_map(|(at, it)| Some((self.sweep.path(at), it.outage_ended_at?))).collect();
        let tally = |(at, course): (EdgeRef, &Course)| {
            let changed_at = if is_filtered(at, course) {
                ended_on_path.get(&self.sweep.path(at)).copied()
            } else {
                changed_at
            };
            let changed_at = changed_at.unwrap_or(Ms::MIN);
            let moment = Moment { now, rates_from, changed_at };
            let is_heard = agents.get(&self.sweep.source(at)).is_some_and(|agent| agent.is_heard);
            is_heard.then(|| (at, self.histories[at.0][at.1].tally_at(course, moment)))
        };
        let tallies: Vec<_> = measured().filter_map(tally).collect();
        self.rates_from = rates_from;
        replace_tallies(&mut self.sweep, tallies);
        mark_lost_answers(&mut self.sweep);
        for (at, ..) in self.sweep.edges().filter(|(_, _, edge)| edge.tally.state == State::Failed) {
            self.histories[at.0][at.1].total.state = State::Failed;
        }
    }

    /// Returns the faults, and the findings that are only for information.
    fn verdict(&self, wall_time: Ms) -> (Vec<Fault>, Vec<Finding>) {
        let mut explained = blame::explain(&self.sweep);
        // A watch has its own account of what it does not cover.
        explained.retain(|it| it.finding.code != NOT_COVERED || it.finding.subject == "network/host");
        fold_into_dead_nodes(&mut explained);
        join_api_outages(&self.sweep, &mut explained);
        explained.extend(self.api_outage(wall_time).map(Explained::from));
        let (faults, notes): (Vec<_>, Vec<_>) = explained.into_iter().partition(|it| it.finding.counts());
        let mut by_key: BTreeMap<_, Fault> = BTreeMap::new();
        for fault in faults.into_iter().filter(|it| self.has_lasted(it)).map(|it| self.fault(&self.sweep, it))
        {
            match by_key.get_mut(&fault.finding.key()) {
                Some(same) => same.edges.extend(fault.edges),
                None => drop(by_key.insert(fault.finding.key(), fault)),
            }
        }
        (by_key.into_values().collect(), notes.into_iter().map(|it| it.finding).collect())
    }

    /// The failures of a single moment are no fault, however many they are.
    fn has_lasted(&self, Explained { finding, edges, .. }: &Explained) -> bool {
        let tallies = || edges.iter().map(|at| self.sweep.tally(*at));
        let times = || {
            tallies()
                .filter(|it| it.state != State::Suspect)
                .filter_map(|it| Some(it.problem.as_ref()?.between))
        };
        let seconds = times().map(|[_, last]| last).max().zip(times().map(|[first, _]| first).min());
        edges.is_empty()
            || finding.code == NODE_DOWN
            || tallies().any(|tally| tally.state == State::Failed)
            || seconds.is_some_and(|(last, first)| (last - first) * 1_000 >= LEAST_OUTAGE)
    }

    fn fault(&self, sweep: &Sweep, Explained { finding, edges, node, .. }: Explained) -> Fault {
        let has_outage = edges.is_empty() || edges.iter().any(|at| sweep.tally(*at).state == State::Failed);
        Fault {
            is_rate: incidents::is_a_rate(&finding.code) || !has_outage && finding.code != NODE_DOWN,
            edges: edges.iter().map(|at| self.histories[at.0][at.1].id).collect(),
            node: node.map(|(host, networks)| (sweep.name(host).to_owned(), networks)),
            finding,
        }
    }

    /// The agents report through the API server, so they cannot tell of its outage until that is over.
    fn api_outage(&self, wall_time: Ms) -> Option<Finding> {
        let (_, problem) = self.api_problem.as_ref()?;
        let since = self.contacts.last_heard().filter(|at| wall_time - at >= API_OUTAGE)?;
        let message = format!(
            "The watch cannot reach the API server: {problem}. The agents keep their observations meanwhile"
        );
        let remedy = "Check the API servers, etcd and their load balancer.";
        let finding = Finding::new(
            "network.endpoint",
            Severity::Fail,
            format!("endpoint/{API_INTERNAL}"),
            message,
            remedy,
        );
        Some(Finding { since: Some(timestamp(since)), ..finding })
    }

    fn has_warmed_up(&self, began: Ms, now: Ms) -> bool {
        let running = self.contacts.by_place.values().filter(|contact| contact.identity.is_some());
        let ready_by = running.map(|contact| contact.ready_by(self.warm_up())).max().unwrap_or(began);
        let has_waited_for_all = !self.has_starting_pod()
            && now >= (began + FIRST_VERDICT_TIME).max(ready_by + FIRST_VERDICT_TIME / 2);
        // In a large cluster, some node is always joining.
        has_waited_for_all || now >= began + START_TIME.max(self.warm_up()) + ROUTES_TIME
    }

    /// Finds the faults that began and ended while their agents could not be reached.
    pub fn judge_late_tries(&mut self) {
        if self.late.0.is_empty() {
            return;
        }
        let margin = SignedDuration::from_millis(LATE_REPORTS_TIME);
        let mut sweep = Sweep { gaps: Vec::new(), node_findings: Vec::new(), ..self.sweep.clone() };
        let mut tallies: BTreeMap<_, _> =
            sweep.edges().map(|(at, ..)| (at, Tally { state: State::Ok, ..Tally::default() })).collect();
        for (id, mut samples) in std::mem::take(&mut self.late.0) {
            let Some(at) = self.positions.get(&id).copied() else { continue };
            // From a node that is cut off or in maintenance, everything looks broken.
            let (node, _) = self.place_of(sweep.source(at));
            let subject = format!("node/{node}");
            let own: Vec<_> = self
                .tracker
                .all
                .iter()
                .filter(|it| it.incident.subject == subject || it.fault.edges.contains(&id))
                .collect();
            samples.retain(|it| {
                own.iter().all(|known| {
                    !known.incident.overlaps(timestamp(it.at) - margin, timestamp(it.at) + margin)
                })
            });
            let ends = sweep.far_end(at).into_iter().chain([sweep.source(at)]);
            let away_until = ends
                .filter_map(|end| Some(self.contacts.by_place.get(&self.place_of(end))?.away_until))
                .max();
            samples.retain(|sample| Some(sample.at) > away_until && self.starved_agent(at, sample).is_none());
            if !samples.is_empty() {
                tallies.insert(at, history::tally_of(samples));
            }
        }
        replace_tallies(&mut sweep, tallies);
        for explained in blame::explain(&sweep).into_iter().filter(|it| it.finding.counts()) {
            let found = incidents::of_finding(&sweep, &explained);
            let fault = self.fault(&sweep, explained);
            let least = SignedDuration::from_millis(LEAST_OUTAGE);
            for incident in
                found.into_iter().filter(|it| it.ended.is_some_and(|end| end >= it.started + least))
            {
                self.tracker.add_past(incident, fault.clone());
            }
        }
    }
}

pub fn replace_tallies(sweep: &mut Sweep, tallies: impl IntoIterator<Item = (EdgeRef, Tally)>) {
    sweep.jobs.iter_mut().flat_map(|job| &mut job.edges).for_each(|edge| edge.tally = Tally::default());
    tallies.into_iter().for_each(|((job, edge), tally)| sweep.jobs[job].edges[edge].tally = tally);
}

/// The datagrams on a path show whether its connections fail on the way there or on the way back.
fn mark_lost_answers(sweep: &mut Sweep) {
    let problems =
        || sweep.edges().filter_map(|(at, job, edge)| Some((at, job.check, edge.tally.problem.as_deref()?)));
    let lossy = problems().filter(|(_, check, _)| *check == Check::Udp);
    let are_echoes_lost: HashMap<_, _> =
        lossy.map(|(at, _, it)| (sweep.path(at), it.lost_echoes * 2 > it.lost_datagrams)).collect();
    let timed_out =
        problems().filter(|(_, check, it)| *check == Check::Tcp && it.failure.class == ErrorClass::Timeout);
    let lost: Vec<_> = timed_out
        .map(|(at, ..)| at)
        .filter(|at| are_echoes_lost.get(&sweep.path(*at)) == Some(&true))
        .collect();
    for (job, edge) in lost {
        sweep.jobs[job].edges[edge].tally.problem.iter_mut().for_each(|problem| problem.answer_lost = true);
    }
}

/// A watch goes on probing a node that is down, to see when it returns. Those failures are the same fault.
fn fold_into_dead_nodes(explained: &mut Vec<Explained>) {
    let mut dead: Vec<_> = explained.extract_if(.., |it| it.finding.code == NODE_DOWN).collect();
    for node in &mut dead {
        for other in explained.extract_if(.., |it| it.finding.subject == node.finding.subject) {
            node.edges.extend(other.edges);
            node.node = node.node.take().or(other.node);
        }
    }
    explained.append(&mut dead);
}

/// If most nodes have lost the API server's Service, its own address failing too is the same outage.
fn join_api_outages(sweep: &Sweep, explained: &mut Vec<Explained>) {
    let position = |name: &str| {
        explained.iter().position(|it| it.finding.subject.strip_prefix("endpoint/") == Some(name))
    };
    let Some((internal, external)) = position(API_INTERNAL).zip(position(API_EXTERNAL)) else { return };
    let sources: HashSet<_> = explained[internal].edges.iter().map(|at| sweep.source(*at).0).collect();
    if 2 * sources.len() > sweep.hosts.len() {
        let edges = std::mem::take(&mut explained[external].edges);
        explained[internal].edges.extend(edges);
        explained.remove(external);
    }
}

impl Evidence for MomentEvidence<'_> {
    fn now(&self) -> Ms {
        self.now
    }

    fn edge(&self, id: EdgeId) -> Option<EdgeState> {
        let at = *self.observer.positions.get(&id)?;
        let course = self.courses[at.0][at.1]?;
        let tally = self.observer.sweep.tally(at);
        let standing = match (course.streak, course.working_since) {
            _ if tally.state == State::NotRun => Standing::Unknown,
            (Some(streak), _) if tally.state >= State::Suspect => {
                Standing::Failing { since: streak.first, last_worked: course.worked_at }
            }
            (_, Some(since)) => Standing::Working { since },
            (_, None) => Standing::Unknown,
        };
        let unclean_between =
            tally.problem.as_ref().map(|problem| problem.between.map(|second| second * 1_000));
        Some(EdgeState { standing, unclean_between })
    }

    fn covers(&self, subject: &str) -> bool {
        let observer = self.observer;
        let is_ready = |end: Option<End>| {
            end.and_then(|end| self.agents.get(&end))
                .is_some_and(|it| it.is_heard && !it.is_new && !it.is_away)
        };
        let covers_node = |node: &str| {
            let mut own = observer.contacts.by_place.keys().filter(|(name, _)| name == node);
            observer.cordoned.contains(node) || own.all(|place| is_ready(observer.end_of(place)))
        };
        observer.is_warm
            && self.agents.values().any(|agent| agent.is_heard)
            && match subject.split('/').collect::<Vec<_>>()[..] {
                ["node", node] => covers_node(node),
                ["link", a, b] => covers_node(a) && covers_node(b),
                _ => true,
            }
    }
}
