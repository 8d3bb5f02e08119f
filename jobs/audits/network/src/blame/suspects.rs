//! What could explain each failure.
//!
//! A suspect fits a layer only if the paths that it would break there do fail, all or nearly all of them.

use std::collections::{BTreeMap, HashMap};

use super::evidence::{Path, PathEvidence};
use crate::model::{Host, HostId};

/// This many unconfirmed failures in one pattern are unlikely to be chance.
const PATTERN: u32 = 3;
/// A link is no alternative to a pattern of this many failures, and there would be millions to consider.
const OVERWHELMING: u32 = 1_000;
pub const NO_GROUP: u32 = u32::MAX;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Culprit {
    /// The lower host comes first. The link may be broken in one direction or both.
    Link(HostId, HostId),
    Node(HostId),
    /// Positions in `Patterns::zones`, lower first.
    Zones(u32, u32),
    Partition,
    /// Every path of a layer.
    Everywhere,
    /// Too many links to list, with nothing in common.
    Scattered,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Count {
    pub failing: u32,
    pub working: u32,
}

#[derive(Default)]
struct LayerCounts {
    all: Count,
    out_of: Vec<Count>,
    into: Vec<Count>,
    between_zones: BTreeMap<(u32, u32), Count>,
    /// For each host, the group of two or more that it can talk to.
    sides: Vec<u32>,
    across_sides: u32,
}

pub struct Patterns {
    layers: Vec<LayerCounts>,
    /// A zone of one host is just that host, and is left out.
    pub zones: Vec<String>,
    zone_of: Vec<u32>,
}

impl Count {
    fn fits(self) -> bool {
        self.failing > 0 && self.working * 5 <= self.failing + self.working
    }
}

impl Patterns {
    pub fn count(hosts: &[Host], evidence: &PathEvidence) -> Self {
        let (zones, zone_of) = zones(hosts);
        let empty = || LayerCounts {
            out_of: vec![Count::default(); hosts.len()],
            into: vec![Count::default(); hosts.len()],
            ..Default::default()
        };
        let mut layers: Vec<_> = evidence.layers.iter().map(|_| empty()).collect();
        let mut groups = vec![Groups::new(hosts.len()); layers.len()];
        let failing = evidence.failures.iter().map(|failure| (failure.path, true));
        for (Path { layer, src, dest }, fails) in
            failing.chain(evidence.working.iter().map(|path| (*path, false)))
        {
            // A host and its own pod do not need the network between nodes, so they prove nothing about it.
            if src == dest {
                continue;
            }
            let counts = &mut layers[usize::from(layer)];
            let zones = (zone_of[src as usize], zone_of[dest as usize]);
            let between =
                (zones.0.max(zones.1) != NO_GROUP).then(|| counts.between_zones.entry(zones).or_default());
            for count in [&mut counts.all, &mut counts.out_of[src as usize], &mut counts.into[dest as usize]]
                .into_iter()
                .chain(between)
            {
                *(if fails { &mut count.failing } else { &mut count.working }) += 1;
            }
            if !fails {
                groups[usize::from(layer)].join(src, dest);
            }
        }
        layers.iter_mut().zip(groups).for_each(|(counts, groups)| counts.sides = groups.of_two_or_more());
        let mut patterns = Self { layers, zones, zone_of };
        for failure in &evidence.failures {
            patterns.layers[usize::from(failure.path.layer)].across_sides +=
                u32::from(patterns.crosses_sides(failure.path));
        }
        patterns
    }

    /// Returns each suspect that fits, with the number of failing paths that its pattern has in this layer.
    pub fn suspects(&self, path @ Path { layer, src, dest }: Path) -> impl Iterator<Item = (Culprit, u32)> {
        let counts = &self.layers[usize::from(layer)];
        let from = self.zone_of[src as usize];
        let to = self.zone_of[dest as usize];
        let fitting = [
            (Culprit::Node(src), Some(counts.out_of[src as usize])),
            (Culprit::Node(dest), Some(counts.into[dest as usize])),
            (
                Culprit::Zones(from.min(to), from.max(to)),
                counts.between_zones.get(&(from, to)).copied().filter(|_| src != dest),
            ),
            (Culprit::Everywhere, Some(counts.all)),
        ];
        let fitting = fitting
            .into_iter()
            .filter_map(|(culprit, count)| Some((culprit, count.filter(|count| count.fits())?.failing)));
        let partition = self.crosses_sides(path).then_some((Culprit::Partition, counts.across_sides));
        let patterns = fitting.chain(partition);
        let may_be_the_link = patterns.clone().all(|(_, failing)| failing < OVERWHELMING);
        patterns.chain(may_be_the_link.then_some((Culprit::Link(src.min(dest), src.max(dest)), 1)))
    }

    pub fn is_in_a_pattern(&self, path: Path) -> bool {
        self.suspects(path).any(|(_, failing)| failing >= PATTERN)
    }

    pub fn out_of(&self, layer: usize, host: HostId) -> Count {
        self.layers[layer].out_of[host as usize]
    }

    pub fn towards(&self, layer: usize, host: HostId) -> Count {
        self.layers[layer].into[host as usize]
    }

    /// For each host, its side of a partition of this layer.
    pub fn sides(&self, layer: u16) -> Vec<Option<u32>> {
        self.layers[usize::from(layer)]
            .sides
            .iter()
            .map(|side| (*side != NO_GROUP).then_some(*side))
            .collect()
    }

    fn crosses_sides(&self, Path { layer, src, dest }: Path) -> bool {
        let sides = &self.layers[usize::from(layer)].sides;
        let from = sides[src as usize];
        let to = sides[dest as usize];
        from != to && from.max(to) != NO_GROUP
    }
}

/// Returns the zones' names, and each host's position among them.
pub fn zones(hosts: &[Host]) -> (Vec<String>, Vec<u32>) {
    let mut sizes: BTreeMap<&str, usize> = BTreeMap::new();
    hosts
        .iter()
        .filter_map(|host| host.zone.as_deref())
        .for_each(|zone| *sizes.entry(zone).or_default() += 1);
    // A zone that contains every host gives no information.
    sizes.retain(|_, size| (2..hosts.len()).contains(size));
    let names: Vec<String> = sizes.into_keys().map(str::to_owned).collect();
    let position = |host: &Host| names.binary_search(host.zone.as_ref()?).ok();
    let zone_of =
        hosts.iter().map(|host| position(host).map_or(NO_GROUP, |position| position as u32)).collect();
    (names, zone_of)
}

/// Union-find.
#[derive(Clone)]
struct Groups(Vec<u32>);

impl Groups {
    fn new(hosts: usize) -> Self {
        Self((0..hosts as u32).collect())
    }

    fn root(&mut self, mut host: u32) -> u32 {
        while self.0[host as usize] != host {
            self.0[host as usize] = self.0[self.0[host as usize] as usize];
            host = self.0[host as usize];
        }
        host
    }

    fn join(&mut self, a: u32, b: u32) {
        let a = self.root(a);
        let b = self.root(b);
        self.0[a.max(b) as usize] = a.min(b);
    }

    fn of_two_or_more(mut self) -> Vec<u32> {
        let roots: Vec<_> = (0..self.0.len() as u32).map(|host| self.root(host)).collect();
        let mut sizes: HashMap<u32, usize> = HashMap::new();
        roots.iter().for_each(|root| *sizes.entry(*root).or_default() += 1);
        roots.iter().map(|root| if sizes[root] >= 2 { *root } else { NO_GROUP }).collect()
    }
}
