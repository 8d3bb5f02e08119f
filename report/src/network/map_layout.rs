//! Where each node is on a heat map, and which of them are labelled.

use std::{cmp::Reverse, collections::HashMap};

use keelwatch_results::{Status, network::NodeInfo, text::printable};

use crate::{
    chart::{host_name, shorten},
    zones::{self, NO_ZONE},
};

/// The side of a map, in pixels.
pub const SIDE: f64 = 280.0;
/// With more nodes, a cell stands for several and shows the worst of them.
const MAX_CELLS: usize = 100;
/// With more nodes, only zones and the nodes that findings name are labelled.
const MAX_LABELS: usize = 20;
const LABEL_SPACING: f64 = 12.0;
const LABEL_CHARS: usize = 16;

/// All the maps of a run share this.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MapLayout {
    /// The cell of each node.
    pub places: Vec<usize>,
    /// What each cell stands for.
    pub names: Vec<String>,
    /// The first cell of each zone but the first.
    pub zone_starts: Vec<usize>,
    /// Cells, and the names there.
    pub labels: Vec<(usize, String)>,
}

impl MapLayout {
    /// `named` are the nodes that findings point at.
    pub fn of(nodes: &[NodeInfo], named: &HashMap<&str, Status>) -> Self {
        let cells = nodes.len().clamp(1, MAX_CELLS);
        let zones = zones::of_sweep(nodes, named);
        let ranks: HashMap<_, _> = zones.iter().enumerate().map(|(rank, zone)| (zone.name, rank)).collect();
        let zone_of = |node: usize| nodes[node].zone.as_deref().unwrap_or(NO_ZONE);
        let mut order: Vec<_> = (0..nodes.len()).collect();
        order.sort_by_cached_key(|node| (ranks.get(zone_of(*node)), &nodes[*node].name));
        let mut places = vec![0; nodes.len()];
        order.iter().enumerate().for_each(|(rank, node)| places[*node] = rank * cells / nodes.len());
        let name_of_cell = |own: &[usize]| {
            let worst =
                own.iter().rev().max_by_key(|node| named.get(&*nodes[**node].name)).unwrap_or(&own[0]);
            let name = printable(&nodes[*worst].name);
            if own.len() > 1 { format!("{name} and {} more", own.len() - 1) } else { name }
        };
        let names = order.chunk_by(|a, b| places[*a] == places[*b]).map(name_of_cell).collect();

        let by_zone: Vec<_> = order.chunk_by(|a, b| zone_of(*a) == zone_of(*b)).collect();
        let is_small = nodes.len() <= MAX_LABELS;
        let mut labelled: Vec<_> =
            order.iter().filter(|node| is_small || named.contains_key(&*nodes[**node].name)).collect();
        labelled.sort_by_key(|node| Reverse(named.get(&*nodes[**node].name)));
        // Each name has a list of possible positions. Zones are placed last, because their labels can move.
        let of_nodes = labelled.into_iter().map(|node| (host_name(&nodes[*node].name), vec![*node]));
        let of_zones = by_zone.iter().filter(|_| !is_small && zones.len() > 1);
        let of_zones = of_zones
            .map(|zone| (zone_of(zone[0]), [2, 1, 3].map(|quarter| zone[zone.len() * quarter / 4]).into()));
        let mut labels: Vec<(usize, String)> = Vec::new();
        for (name, choices) in of_nodes.chain(of_zones) {
            let is_clear_of = |cell: usize, taken: usize| {
                cell.abs_diff(taken) as f64 * SIDE / cells as f64 >= LABEL_SPACING
            };
            let is_free = |cell: &usize| labels.iter().all(|(taken, _)| is_clear_of(*cell, *taken));
            let free = choices.into_iter().map(|node| places[node]).find(is_free);
            labels.extend(free.map(|cell| (cell, shorten(&printable(name), LABEL_CHARS))));
        }
        Self {
            zone_starts: by_zone.iter().skip(1).map(|zone| places[zone[0]]).collect(),
            places,
            names,
            labels,
        }
    }

    pub fn cells(&self) -> usize {
        self.names.len().max(1)
    }

    pub fn is_small(&self) -> bool {
        self.places.len() <= MAX_LABELS
    }

    pub fn caption(&self) -> String {
        let mut caption =
            "A row is a source and a column is a destination. A failed column is a node that cannot be \
            reached; a failed row is one that reaches no other."
                .to_owned();
        caption.extend(
            (!self.zone_starts.is_empty()).then_some(" Nodes are grouped by zone, the worst zone first."),
        );
        caption.extend(
            (self.places.len() > MAX_CELLS).then_some(" Each cell shows the worst of several nodes."),
        );
        caption
    }
}
