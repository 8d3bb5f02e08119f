//! A large cluster by zone, the worst first.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use keelwatch_results::{Status, network::NodeInfo, text};

use crate::section::{Cell, Table};

/// Fewer nodes than this are easier to read one by one.
const MIN_NODES: usize = 25;
pub const NO_ZONE: &str = "(no zone)";

pub struct Zone<'a> {
    pub name: &'a str,
    nodes: usize,
    /// The nodes that do not pass, the worst first.
    not_passing: Vec<(Reverse<Status>, &'a str)>,
}

/// Groups nodes by zone. Each item is a node's zone, name and status.
pub fn worst_first<'a>(nodes: impl Iterator<Item = (Option<&'a str>, &'a str, Status)>) -> Vec<Zone<'a>> {
    let mut zones = BTreeMap::new();
    for (zone, node, status) in nodes {
        let name = zone.unwrap_or(NO_ZONE);
        let zone = zones.entry(name).or_insert(Zone { name, nodes: 0, not_passing: Vec::new() });
        zone.nodes += 1;
        zone.not_passing.extend((status > Status::Pass).then_some((Reverse(status), node)));
    }
    let mut zones: Vec<_> = zones.into_values().collect();
    zones.iter_mut().for_each(|zone| zone.not_passing.sort());
    zones.sort_by_key(|zone| Reverse((zone.status(), zone.not_passing.len())));
    zones
}

/// `named` has the status of each node that does not pass.
pub fn of_sweep<'a>(nodes: &'a [NodeInfo], named: &HashMap<&str, Status>) -> Vec<Zone<'a>> {
    let status_of = |name: &str| named.get(name).copied().unwrap_or(Status::Pass);
    worst_first(nodes.iter().map(|node| (node.zone.as_deref(), &*node.name, status_of(&node.name))))
}

pub fn table(zones: &[Zone]) -> Option<Table> {
    let row = |zone: &Zone| {
        let names: Vec<_> = zone.not_passing.iter().map(|(_, name)| name).collect();
        let nodes = Cell::count(zone.nodes);
        let not_passing = Cell::count(names.len());
        [
            Cell::text(zone.name),
            Cell::status(zone.status()),
            nodes,
            not_passing,
            Cell::text(text::some_of(&names)),
        ]
    };
    let is_useful = zones.len() > 1 && zones.iter().map(|zone| zone.nodes).sum::<usize>() >= MIN_NODES;
    let columns = ["Zone", "Status", "Nodes", "Not passing", "Worst nodes"];
    is_useful.then(|| Table::new("By zone, the worst first", columns, zones.iter().map(row)).unfolded())
}

impl Zone<'_> {
    fn status(&self) -> Status {
        self.not_passing.first().map_or(Status::Pass, |(Reverse(status), _)| *status)
    }
}
