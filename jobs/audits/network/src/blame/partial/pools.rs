//! Pools the tries by link, by node and by pair of zones, and picks the pool that stands out most.

use foldhash::HashMap;

use super::{Search, ordered, rate_of};
use crate::{
    blame::{
        causes::MAX_LINKS_PER_NODE,
        suspects::{Culprit, NO_GROUP},
    },
    model::{Edge, HostId, Job},
    rate::{Measure, Pooled, needed_evidence},
};

/// With less evidence than this, paths count as clean.
const SLIGHT_EVIDENCE: f64 = 3.0;

pub struct Pools<'a> {
    search: &'a Search<'a>,
    /// A host and its own pods do not use the network between nodes, so they are pooled only as a link.
    all: Pooled,
    nodes: Vec<Pooled>,
    zones: HashMap<(u32, u32), Pooled>,
    /// Only the links that have a hit.
    links: HashMap<(HostId, HostId), Pooled>,
}

impl<'a> Pools<'a> {
    /// The paths of the causes found so far are left out.
    pub fn gather(search: &'a Search) -> Self {
        let open = || {
            let edges =
                search.jobs.iter().flat_map(|(_, job)| job.edges.iter().map(move |edge| (*job, edge)));
            edges.filter(|(_, edge)| search.culprit_of(edge).is_none())
        };
        let mut pools = Self {
            search,
            all: Pooled::default(),
            nodes: vec![Pooled::default(); search.sweep.hosts.len()],
            zones: HashMap::default(),
            links: HashMap::default(),
        };
        let mut has_hits = vec![false; search.sweep.hosts.len()];
        for (_, edge) in open().filter(|(_, edge)| rate_of(edge, search.measure).hits > 0) {
            pools.links.entry(ordered(edge.src, edge.dest)).or_default();
            has_hits[edge.src as usize] = true;
            has_hits[edge.dest as usize] = true;
        }
        open().for_each(|(job, edge)| pools.add(job, edge, &has_hits));
        pools
    }

    fn add(&mut self, job: &Job, edge: &Edge, has_hits: &[bool]) {
        let rate = rate_of(edge, self.search.measure);
        // A node with no hit cannot stand out, and most have none.
        let ends = [edge.src, edge.dest].map(|host| Some(host as usize).filter(|host| has_hits[*host]));
        if let [Some(_), Some(_)] = ends
            && let Some(link) = self.links.get_mut(&ordered(edge.src, edge.dest))
        {
            link.add(job.check, rate);
        }
        if edge.src == edge.dest {
            return;
        }
        self.all.add(job.check, rate);
        ends.into_iter().flatten().for_each(|host| self.nodes[host].add(job.check, rate));
        let zones @ (_, high) = self.search.zones_of(edge);
        if high != NO_GROUP {
            self.zones.entry(zones).or_default().add(job.check, rate);
        }
    }

    /// With few tries, a part may be above the noise although it neither stands out nor lifts the whole above it.
    pub fn worst(&self) -> Option<Culprit> {
        self.worst_part(|pool| pool.stands_out_from(&self.all, self.measure()))
            .or_else(|| self.the_whole())
            .or_else(|| self.worst_part(|pool| pool.evidence(self.measure())))
            .or_else(|| self.worst_path_to_own_pods())
    }

    fn worst_part(&self, evidence_of: impl Fn(&Pooled) -> f64) -> Option<Culprit> {
        let links = self.links_between_nodes().map(|((a, b), pool)| (Culprit::Link(a, b), pool));
        let nodes = self.nodes.iter().zip(0..).map(|(pool, host)| (Culprit::Node(host), pool));
        let zones = self.zones.iter().map(|((a, b), pool)| (Culprit::Zones(*a, *b), pool));
        let scored = links.chain(nodes).chain(zones).filter_map(|(culprit, pool)| {
            let evidence = evidence_of(pool);
            (evidence >= self.needed_for(culprit)).then_some((evidence, culprit, pool))
        });
        // On a tie, a link assumes least.
        let (_, culprit, pool) = scored.max_by(|a, b| a.0.total_cmp(&b.0).then(b.1.cmp(&a.1)))?;
        Some(self.lone_link_within(culprit, pool).unwrap_or(culprit))
    }

    /// A node or a pair of zones is not the cause if a few links have all of its hits, and its other links are clean.
    fn lone_link_within(&self, culprit: Culprit, pool: &Pooled) -> Option<Culprit> {
        let zone = |host: HostId| self.search.zone_of[host as usize];
        let is_within = |(a, b): (HostId, HostId)| match culprit {
            Culprit::Node(host) => a == host || b == host,
            Culprit::Zones(low, high) => ordered(zone(a), zone(b)) == (low, high),
            _ => false,
        };
        let mut links: Vec<_> = self.links_between_nodes().filter(|(ends, _)| is_within(*ends)).collect();
        let evidence = |pool: &Pooled| pool.evidence(self.measure());
        links.sort_by(|a, b| evidence(b.1).total_cmp(&evidence(a.1)).then(a.0.cmp(&b.0)));
        let (a, b) = links.first()?.0;
        let mut worst_few = Pooled::default();
        let is_all_in_a_few = links.iter().take(MAX_LINKS_PER_NODE).any(|(_, link)| {
            worst_few = worst_few + **link;
            evidence(&(*pool - worst_few)) < SLIGHT_EVIDENCE
                && worst_few.stands_out_from(pool, self.measure()) >= self.needed_for(Culprit::Link(a, b))
        });
        is_all_in_a_few.then_some(Culprit::Link(a, b))
    }

    fn the_whole(&self) -> Option<Culprit> {
        let only_link = match Vec::from_iter(self.links_between_nodes().take(2))[..] {
            [((a, b), _)] => Some(Culprit::Link(a, b)),
            _ => None,
        };
        (self.all.evidence(self.measure()) >= needed_evidence(1))
            .then(|| only_link.or_else(|| self.node_with_all_hits()).unwrap_or(Culprit::Everywhere))
    }

    /// Clean paths get few tries, so a node can have every hit and still not stand out as far as usual.
    fn node_with_all_hits(&self) -> Option<Culprit> {
        let rest_is_clean = |pool: &Pooled| (self.all - *pool).evidence(self.measure()) < SLIGHT_EVIDENCE;
        let nodes = self.nodes.iter().zip(0..).filter(|(pool, _)| rest_is_clean(pool));
        let scored = nodes.map(|(pool, host)| (pool.stands_out_from(&self.all, self.measure()), host));
        let (evidence, host) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
        (evidence >= SLIGHT_EVIDENCE).then_some(Culprit::Node(host))
    }

    fn worst_path_to_own_pods(&self) -> Option<Culprit> {
        let own = self.links.iter().filter(|((a, b), _)| a == b);
        let failing =
            own.filter(|(_, pool)| pool.evidence(self.measure()) >= needed_evidence(self.nodes.len()));
        failing.map(|((host, _), _)| Culprit::Link(*host, *host)).min()
    }

    fn links_between_nodes(&self) -> impl Iterator<Item = ((HostId, HostId), &Pooled)> {
        self.links.iter().map(|(ends, pool)| (*ends, pool)).filter(|((a, b), _)| a != b)
    }

    fn needed_for(&self, culprit: Culprit) -> f64 {
        let hosts = self.nodes.len();
        needed_evidence(if matches!(culprit, Culprit::Link(..)) { hosts * hosts / 2 } else { hosts })
    }

    fn measure(&self) -> Measure {
        self.search.measure
    }
}
