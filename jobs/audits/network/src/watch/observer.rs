//! The state of a watch: the plan, and what the agents have reported. It does no I/O, so the tests can simulate it.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use keelwatch_agent::patrol::{EDGE_IDS, EdgeId, Observation, Plan, Poll, Report};
use keelwatch_node_jobs::Place;
use keelwatch_results::{Finding, changes::ClusterChange, network::Network};

use super::{
    Ms, cadence,
    contacts::Contacts,
    history::{History, Sample},
    milliseconds,
    pace::Pace,
    timestamp,
    tracker::Tracker,
};
use crate::{
    Options,
    model::{AGENTS_SERVICE, EdgeRef, End, GapKind, HostId, Sweep},
    plan::{SAMPLED_PEERS, plan},
    site::Site,
    sweep::Probes,
    tally::Try,
};

/// Above this many hosts, a round of all pairs would take too long to be worth its memory.
const ALL_PAIRS_UP_TO: usize = 100;
/// kube-proxy needs this long to follow a change of a Service's backends.
const BACKEND_CHANGE_TIME: Ms = 5_000;
/// A node stops answering a moment before its agent's last report would have been due.
const REBOOT_MARGIN: Ms = 5_000;

pub struct Observer {
    pub options: Options,
    /// Agents tell watches apart by this.
    pub id: u32,
    pub site: Site,
    /// The nodes that someone has cordoned. If one falls silent, that is maintenance.
    pub cordoned: BTreeSet<String>,
    /// Why the nodes cannot be listed, and since when.
    pub api_problem: Option<(Ms, String)>,
    /// The plan. Its tallies are those of the moment that was last judged.
    pub sweep: Sweep,
    /// In the order of the plan's jobs and edges.
    pub histories: Vec<Vec<History>>,
    pub positions: HashMap<EdgeId, EdgeRef>,
    pub contacts: Contacts,
    pub tracker: Tracker,
    /// The findings of the last verdict that are only for information.
    pub notes: Vec<Finding>,
    pub node_changes: Vec<ClusterChange>,
    /// By node, how many bad tries were put down to a wait for a CPU.
    pub starved_tries: BTreeMap<String, usize>,
    pub pace: Pace,
    pub judged_until: Option<Ms>,
    /// Tries before this belong to an outage that has ended.
    pub rates_from: Ms,
    /// The tries that arrived after their time was judged, and when the last of them did.
    pub late: (HashMap<EdgeId, Vec<Sample>>, Ms),
    /// It has probed for long enough to have found what was already broken.
    pub is_warm: bool,
    /// A node or a backend that was removed on purpose looks like this too, so the API is worth asking.
    pub has_new_failure: bool,
    plan_version: u32,
    next_edge: EdgeId,
    /// What the plan was made from, and when the API last confirmed it.
    planned_from: (String, Ms),
}

impl Observer {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            id: fastrand::u32(..),
            site: Site::default(),
            cordoned: BTreeSet::new(),
            api_problem: None,
            sweep: Sweep::default(),
            histories: Vec::new(),
            positions: HashMap::default(),
            contacts: Contacts::default(),
            tracker: Tracker::default(),
            notes: Vec::new(),
            node_changes: Vec::new(),
            starved_tries: BTreeMap::new(),
            pace: Pace::default(),
            judged_until: None,
            rates_from: Ms::MIN,
            late: Default::default(),
            is_warm: false,
            has_new_failure: false,
            plan_version: 0,
            // Two watches that share agents should not number their edges alike.
            next_edge: fastrand::u32(..EDGE_IDS),
            planned_from: Default::default(),
        }
    }

    /// Takes in the nodes, agents and endpoints as they are now.
    pub fn set_site(&mut self, site: Site, now: Ms) {
        self.note_node_changes(&site, now);
        let new_agents = self.contacts.expect(wanted_agents(&site), now);
        let old_site = std::mem::replace(&mut self.site, site);
        let Site { hosts, members, services, .. } = &self.site;
        let basis = format!("{hosts:?}{members:?}{services:?}");
        if basis != self.planned_from.0 {
            self.replan(&old_site, &new_agents.into_iter().collect(), now);
        }
        self.planned_from = (basis, now);
        self.sweep.gaps.clone_from(&self.site.gaps);
        self.sweep.node_findings.clone_from(&self.site.node_findings);
        self.sweep.host_network_refused.clone_from(&self.site.host_network_refused);
        self.sweep.notes.clone_from(&self.site.notes);
    }

    pub fn poll_for(&self, place: &Place, serial: u32) -> Option<Poll> {
        let agent = self.end_of(place)?;
        let patrol = self.contacts.by_place.get(place)?.patrol;
        let needs_plan = patrol.is_none_or(|patrol| patrol.plan_version != Some(self.plan_version));
        let plan = needs_plan.then(|| Plan {
            version: self.plan_version,
            timeout_ms: self.options.timeout.as_millis() as u64,
            checks: cadence::checks_of(agent, &self.probes(), |(job, edge)| self.histories[job][edge].id),
        });
        Some(Poll {
            watch: self.id,
            serial,
            received: patrol.map(|patrol| (patrol.id, patrol.received)),
            plan,
        })
    }

    pub fn take_report(&mut self, place: &Place, report: Report, now: Ms) {
        let Some((agent, (began, is_late))) = self.end_of(place).zip(self.contacts.hear(place, &report, now))
        else {
            return;
        };
        let late_at = is_late.then_some(now);
        for observation in report.observations {
            let at = began + observation.at_ms() as Ms;
            let own_edge = |id: EdgeId| {
                self.positions.get(&id).copied().filter(|edge| self.sweep.source(*edge) == agent)
            };
            match observation {
                Observation::Clean(id, _, latency_us) => {
                    let Some(edge) = own_edge(id) else { continue };
                    self.take_sample(
                        place,
                        edge,
                        Sample { at, number: 0, tried: Try::clean(latency_us) },
                        late_at,
                    );
                }
                Observation::Unclean(id, _, number, result) => {
                    let Some(edge) = own_edge(id) else { continue };
                    let tried = self.probes().judge(edge, *result);
                    self.take_sample(place, edge, Sample { at, number, tried }, late_at);
                }
                // The datagrams of a sweep or of another watch can have any ID.
                Observation::Heard(id, _, number, datagrams) => {
                    let edge =
                        self.positions.get(&id).filter(|edge| self.sweep.far_end(**edge) == Some(agent));
                    let Some((job, edge)) = edge else { continue };
                    self.histories[*job][*edge].add_heard(at, number, datagrams);
                }
                Observation::Starved(_, waited) => {
                    let Some(contact) = self.contacts.by_place.get_mut(place) else { continue };
                    contact.waits.add(at, waited as Ms);
                }
            }
        }
    }

    pub fn end_of(&self, (node, network): &Place) -> Option<End> {
        Some((self.host_id(node)?, *network)).filter(|end| self.site.members.contains_key(end))
    }

    pub fn host_id(&self, name: &str) -> Option<HostId> {
        Some(self.site.hosts.binary_search_by(|host| host.name.as_str().cmp(name)).ok()? as HostId)
    }

    pub fn place_of(&self, (host, network): End) -> Place {
        (self.site.hosts[host as usize].name.clone(), network)
    }

    pub fn warm_up(&self) -> Ms {
        milliseconds(self.options.warm_up)
    }

    fn take_sample(&mut self, source: &Place, edge: EdgeRef, sample: Sample, late_at: Option<Ms>) {
        let warm_up = self.warm_up();
        if let Some(contact) = self.contacts.by_place.get_mut(source).filter(|_| !sample.tried.has_failed()) {
            contact.online_at.get_or_insert(sample.at);
        }
        let is_new = |end: End| {
            self.contacts.by_place.get(&self.place_of(end)).is_some_and(|it| sample.at < it.ready_by(warm_up))
        };
        let is_warming_up = !self.histories[edge.0][edge.1].is_measured()
            && self.sweep.far_end(edge).into_iter().chain([self.sweep.source(edge)]).any(is_new);
        let history = &mut self.histories[edge.0][edge.1];
        if let Some(now) = late_at.filter(|_| !is_warming_up && self.judged_until >= Some(sample.at)) {
            self.late.0.entry(history.id).or_default().push(sample.clone());
            self.late.1 = now;
            // Late tries are judged together. In the current rates, an outage that is over would look like loss.
            history.rates_from = history.rates_from.max(sample.at + 1);
        }
        self.has_new_failure |= history.add(sample, is_warming_up);
    }

    /// An edge that stays in the plan keeps its ID and its history.
    fn replan(&mut self, old_site: &Site, new_agents: &HashSet<Place>, now: Ms) {
        let Site { hosts, members, services, .. } = &self.site;
        let mut options = self.options.clone();
        if hosts.len() > ALL_PAIRS_UP_TO {
            options.checks.max_peers.get_or_insert(SAMPLED_PEERS);
        }
        let sweep = plan(hosts, members, services, &options);
        let old = std::mem::take(&mut self.sweep);
        let old_histories = std::mem::take(&mut self.histories).into_iter().flatten();
        let mut known: HashMap<_, _> =
            old.edges().map(|(at, ..)| names(&old, at)).zip(old_histories).collect();
        let backends =
            |site: &Site| format!("{:?}{:?}", site.services.api_backends, site.services.dns_backends);
        let have_backends_changed = backends(old_site) != backends(&self.site);
        let have_agents_changed = !new_agents.is_empty() || old_site.members.len() != members.len();
        let new_ends: HashSet<_> = new_agents.iter().filter_map(|place| self.end_of(place)).collect();

        self.positions.clear();
        self.histories = sweep.jobs.iter().map(|job| Vec::with_capacity(job.edges.len())).collect();
        for (at, job, edge) in sweep.edges() {
            let mut history = known.remove(&names(&sweep, at)).unwrap_or_else(|| {
                self.next_edge = (self.next_edge + 1) % EDGE_IDS;
                History::new(self.next_edge)
            });
            if sweep.far_end(at).into_iter().chain([sweep.source(at)]).any(|end| new_ends.contains(&end)) {
                history.start_afresh();
            }
            let has_other_backends = job.target(edge).is_some_and(|to| match to.subject == AGENTS_SERVICE {
                true => have_agents_changed,
                false => have_backends_changed,
            });
            if has_other_backends {
                history.rates_from = now + BACKEND_CHANGE_TIME;
            }
            self.positions.insert(history.id, at);
            self.histories[at.0].push(history);
        }
        self.sweep = sweep;
        self.plan_version += 1;
    }

    fn note_node_changes(&mut self, new: &Site, now: Ms) {
        for host in &new.hosts {
            let Some(old) = self.host_id(&host.name).map(|id| &self.site.hosts[id as usize]) else {
                continue;
            };
            let last_heard = self.contacts.of_node(&host.name).filter_map(|it| it.heard_until()).min();
            let not_before = last_heard.map_or(Ms::MAX, |at| at - REBOOT_MARGIN).min(self.planned_from.1);
            self.node_changes.extend(old.system.changes_to(
                &host.system,
                &host.name,
                [not_before, now].map(timestamp),
            ));
        }
    }

    fn probes(&self) -> Probes<'_> {
        Probes { sweep: &self.sweep, members: &self.site.members, options: &self.options }
    }
}

/// The job, the source and the destination.
pub fn names(sweep: &Sweep, at: EdgeRef) -> [&str; 3] {
    let (job, edge) = sweep.edge(at);
    [&job.id, sweep.name(edge.src), sweep.destination(job, edge)]
}

/// Returns each agent's identity, or the reason why it does not run.
fn wanted_agents(site: &Site) -> BTreeMap<Place, Result<String, String>> {
    let missing = site.gaps.iter().filter(|gap| gap.kind != GapKind::Churn || gap.network.is_some());
    let missing =
        missing.map(|gap| ((gap.host.clone(), gap.network.unwrap_or(Network::Pod)), Err(gap.reason.clone())));
    let running = site.members.iter().map(|((host, network), agent)| {
        (
            (site.hosts[*host as usize].name.clone(), *network),
            Ok(format!("{:?} {:?}", agent.pod, agent.addresses)),
        )
    });
    missing.chain(running).collect()
}
