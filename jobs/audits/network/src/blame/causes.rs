//! The causes of one symptom.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use keelwatch_results::network::Network;

use super::{
    cover::{Cover, SetCover},
    evidence::{Layer, PathEvidence, Symptom},
    suspects::{Culprit, Patterns},
    totals::Totals,
};
use crate::model::{EdgeRef, End, HostId, Sweep};

/// A node with more broken links than this is the cause of them, although its other links work.
pub const MAX_LINKS_PER_NODE: usize = 3;
const MAX_LINKS: usize = 12;

#[derive(Debug)]
pub struct Cause {
    pub symptom: Symptom,
    pub culprit: Culprit,
    /// The one-way paths that only this cause explains.
    pub paths: Vec<(Layer, HostId, HostId)>,
    /// The probes that it explains, starting with those of `paths`.
    pub probes: Vec<EdgeRef>,
    /// Other causes that would explain the evidence equally well.
    pub alternatives: Vec<Culprit>,
    /// The zone names that `Culprit::Zones` indexes.
    pub zones: Vec<String>,
    /// For a partition, each host's side.
    pub sides: Vec<Option<u32>>,
    /// For a partial fault, the tries on all of its paths.
    pub totals: Option<Totals>,
    /// For a partial fault, the edges whose outage its rate explains.
    pub chance_outages: Vec<EdgeRef>,
}

pub fn find(sweep: &Sweep, symptom: Symptom, left_out: &HashSet<EdgeRef>) -> Vec<Cause> {
    let mut evidence = PathEvidence::gather(sweep, symptom, left_out);
    if evidence.failures.is_empty() {
        return Vec::new();
    }
    let patterns = Patterns::count(&sweep.hosts, &evidence);
    evidence.failures.retain(|failure| failure.confirmed || patterns.is_in_a_pattern(failure.path));

    let (culprits, problem) = as_set_cover(&evidence, &patterns);
    let covers = problem.covers();
    let implausibility = |set: &u32| match culprits[*set as usize] {
        Culprit::Everywhere if symptom.may_be_a_filter() => 0,
        culprit => implausibility(culprit, &problem.sets[*set as usize], &evidence, &patterns),
    };
    let Some(best) =
        covers.iter().min_by_key(|cover| (cover.len(), cover.iter().map(implausibility).sum::<u32>()))
    else {
        return Vec::new();
    };

    let mut explained: BTreeMap<Culprit, Vec<u32>> =
        best.iter().map(|set| (culprits[*set as usize], problem.sets[*set as usize].clone())).collect();
    gather_links(&mut explained);
    let mut holders = vec![0u32; evidence.failures.len()];
    explained.values().flatten().for_each(|failure| holders[*failure as usize] += 1);

    let cause = |(culprit, mut failures): (Culprit, Vec<u32>)| {
        failures.sort_by_key(|failure| holders[*failure as usize]);
        let own = failures
            .iter()
            .take_while(|failure| holders[**failure as usize] == holders[failures[0] as usize]);
        let own: Vec<_> = own.map(|failure| evidence.failures[*failure as usize].path).collect();
        Cause {
            symptom,
            culprit,
            paths: own.iter().map(|path| (evidence.layer(*path), path.src, path.dest)).collect(),
            probes: failures
                .iter()
                .flat_map(|failure| evidence.failures[*failure as usize].probes)
                .flatten()
                .collect(),
            alternatives: alternatives(culprit, best, &covers, &culprits),
            zones: patterns.zones.clone(),
            sides: own
                .first()
                .filter(|_| culprit == Culprit::Partition)
                .map(|path| patterns.sides(path.layer))
                .unwrap_or_default(),
            totals: None,
            chance_outages: Vec::new(),
        }
    };
    explained.into_iter().map(cause).collect()
}

fn as_set_cover(evidence: &PathEvidence, patterns: &Patterns) -> (Vec<Culprit>, SetCover) {
    let mut culprits = Vec::new();
    let mut positions = HashMap::default();
    let mut problem = SetCover { sets: Vec::new(), holders: Vec::new() };
    for (failure, index) in evidence.failures.iter().zip(0..) {
        let mut holders = Vec::new();
        for (culprit, _) in patterns.suspects(failure.path) {
            let set = *positions.entry(culprit).or_insert_with(|| {
                culprits.push(culprit);
                problem.sets.push(Vec::new());
                culprits.len() as u32 - 1
            });
            if !holders.contains(&set) {
                holders.push(set);
                problem.sets[set as usize].push(index);
            }
        }
        problem.holders.push(holders);
    }
    // A partition that matches a pair of zones exactly is reported as that pair, not as an alternative cause.
    if let Some(partition) = positions.get(&Culprit::Partition).copied() {
        let is_the_same = |(culprit, set): (&Culprit, &Vec<u32>)| {
            matches!(culprit, Culprit::Zones(..)) && *set == problem.sets[partition as usize]
        };
        if culprits.iter().zip(&problem.sets).any(is_the_same) {
            problem.sets[partition as usize].clear();
            problem.holders.iter_mut().for_each(|holders| holders.retain(|set| *set != partition));
        }
    }
    (culprits, problem)
}

/// Breaks ties between explanations of the same size. The lowest score goes to the one that assumes least and
/// has the most natural shape.
fn implausibility(culprit: Culprit, failures: &[u32], evidence: &PathEvidence, patterns: &Patterns) -> u32 {
    let paths = || failures.iter().map(|failure| evidence.failures[*failure as usize].path);
    match culprit {
        Culprit::Link(low, _)
            if paths().all(|path| path.src == low) || paths().all(|path| path.dest == low) =>
        {
            0
        }
        Culprit::Node(host) => {
            // A typical fault breaks one or both of a node's networks, whatever is at the other end.
            let sends: BTreeSet<_> = paths()
                .filter(|path| path.src == host)
                .map(|path| evidence.layer(path))
                .map(|l| (l.from, l.to.family))
                .collect();
            let takes: BTreeSet<_> = paths()
                .filter(|path| path.dest == host)
                .map(|path| evidence.layer(path))
                .map(|l| (l.to.network, l.to.family))
                .collect();
            let spared = evidence.layers.iter().enumerate().any(|(index, layer)| {
                sends.contains(&(layer.from, layer.to.family)) && patterns.out_of(index, host).working > 0
                    || takes.contains(&(layer.to.network, layer.to.family))
                        && patterns.towards(index, host).working > 0
            });
            if spared { 4 } else { 1 }
        }
        Culprit::Zones(..) | Culprit::Link(..) => 2,
        Culprit::Partition | Culprit::Everywhere | Culprit::Scattered => 3,
    }
}

fn alternatives(
    culprit: Culprit,
    best: &Cover,
    covers: &BTreeSet<Cover>,
    culprits: &[Culprit],
) -> Vec<Culprit> {
    let name = |set: &u32| culprits[*set as usize];
    if !best.iter().any(|set| name(set) == culprit) {
        return Vec::new();
    }
    let without_it = covers.iter().filter(|cover| cover.iter().all(|set| name(set) != culprit));
    // The most similar alternative explanations show best what could replace this cause.
    let nearest = without_it.clone().map(|cover| cover.difference(best).count()).min();
    let swaps = without_it
        .filter(|cover| Some(cover.difference(best).count()) == nearest)
        .flat_map(|cover| cover.difference(best));
    swaps.map(name).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Limits the number of findings when no pattern fits. A node with many broken links is blamed for them, and
/// the remaining links become one finding.
fn gather_links(explained: &mut BTreeMap<Culprit, Vec<u32>>) {
    let ends = |culprit: &Culprit| if let Culprit::Link(a, b) = culprit { Some([*a, *b]) } else { None };
    let mut degrees: BTreeMap<HostId, usize> = BTreeMap::new();
    explained.keys().filter_map(ends).flatten().for_each(|host| *degrees.entry(host).or_default() += 1);
    // If every node has many broken links, no node is blamed.
    let typical = degrees.values().sum::<usize>() / degrees.len().max(1);
    let hub = |link: &Culprit| {
        ends(link)?
            .into_iter()
            .max_by_key(|host| degrees[host])
            .filter(|host| degrees[host] > MAX_LINKS_PER_NODE.max(2 * typical))
    };
    let loose = explained.keys().filter(|culprit| ends(culprit).is_some() && hub(culprit).is_none()).count();

    for (link, failures) in explained.extract_if(.., |culprit, _| ends(culprit).is_some()).collect::<Vec<_>>()
    {
        let culprit =
            hub(&link).map_or(if loose > MAX_LINKS { Culprit::Scattered } else { link }, Culprit::Node);
        explained.entry(culprit).or_default().extend(failures);
    }
}

impl Cause {
    pub fn layers(&self) -> BTreeSet<Layer> {
        self.paths.chunk_by(|a, b| a.0 == b.0).map(|same| same[0].0).collect()
    }

    /// Whether nearly all the failures of a partial fault are on paths that this outage breaks.
    pub fn includes(&self, sweep: &Sweep, partial: &Self) -> bool {
        if ![Symptom::Cut, partial.symptom].contains(&self.symptom) {
            return false;
        }
        let separates = self.separation(sweep);
        let families: BTreeSet<_> = self.layers().into_iter().map(|layer| layer.to.family).collect();
        let is_broken = |(layer, src, dest): &&(Layer, HostId, HostId)| {
            families.contains(&layer.to.family)
                && separates((*src, layer.from), Some((*dest, layer.to.network)))
        };
        partial.paths.iter().filter(is_broken).count() * 5 >= partial.paths.len() * 4
    }

    /// Returns the networks of `host` on which this cause's paths fail.
    pub fn networks_of(&self, host: HostId) -> Vec<Network> {
        let own = self.paths.iter().filter(|(_, src, dest)| src != dest);
        let own = own.flat_map(|(layer, src, dest)| [(*src, layer.from), (*dest, layer.to.network)]);
        own.filter(|(end, _)| *end == host)
            .map(|(_, network)| network)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// Returns a test of whether this cause could break traffic between an agent and a server, which may be
    /// outside the cluster.
    pub fn separation<'a>(&'a self, sweep: &'a Sweep) -> impl Fn(End, Option<End>) -> bool + 'a {
        let layers: BTreeSet<_> = self
            .layers()
            .into_iter()
            .flat_map(|l| [(l.from, l.to.network), (l.to.network, l.from)])
            .collect();
        let networks =
            if let Culprit::Node(host) = self.culprit { self.networks_of(host) } else { Vec::new() };
        let zone = |host: HostId| sweep.hosts.get(host as usize).and_then(|host| host.zone.as_ref());
        let side = |host: HostId| self.sides.get(host as usize).copied().flatten();
        move |agent @ (a, from), server| match (self.culprit, server) {
            (Culprit::Node(host), _) => [Some(agent), server]
                .into_iter()
                .flatten()
                .any(|(end, on)| end == host && networks.contains(&on)),
            (_, None) => false,
            (_, Some((_, to))) if !layers.contains(&(from, to)) => false,
            (Culprit::Link(low, high), Some((b, _))) => (a.min(b), a.max(b)) == (low, high),
            (Culprit::Zones(x, y), Some((b, _))) => {
                let [x, y] = [x, y].map(|index| self.zones.get(index as usize));
                [(x, y), (y, x)].contains(&(zone(a), zone(b)))
            }
            (Culprit::Partition, Some((b, _))) => side(a) != side(b),
            (Culprit::Everywhere | Culprit::Scattered, Some(_)) => true,
        }
    }
}
