//! One job's sources by its destinations. It is one path for each colour, since a shape for each cell would be megabytes.

use std::{cmp::Reverse, collections::HashMap, fmt::Write};

use keelwatch_results::{
    Status,
    network::{
        EdgeStatus, JobData, NetworkData,
        cells::{self, Cell},
    },
    text::printable,
};
use serde::Serialize;

use crate::{
    Error, Filter,
    chart::{host_name, shorten},
    section::Chart,
    template,
    zones::{NO_ZONE, Zone},
};

const SIDE: f64 = 280.0;
/// With more nodes, a cell stands for several and shows the worst of them.
const MAX_CELLS: usize = 100;
/// With more nodes, only zones and the nodes that findings name are labelled.
const MAX_LABELS: usize = 20;
const LABEL_SPACING: f64 = 12.0;
const LABEL_CHARS: usize = 16;

/// From best to worst: the CSS class, and what it means.
const SHADES: [(&str, &str); 8] = [
    ("not-run", "could not run"),
    ("ok1", "ok, under 1 ms"),
    ("ok2", "1 to 5 ms"),
    ("ok3", "5 to 25 ms"),
    ("ok4", "25 to 100 ms"),
    ("ok5", "over 100 ms"),
    ("degraded", "degraded"),
    ("failed", "failed"),
];

/// Where each node is, which all the maps of a run share.
pub struct HeatMapLayout {
    cells: usize,
    /// The cell of each node.
    places: Vec<usize>,
    /// The first cell of each zone but the first.
    zone_starts: Vec<usize>,
    /// Pixels, and the names there.
    labels: Vec<(f64, String)>,
}

#[derive(Serialize)]
struct HeatMap<'a> {
    title: &'a str,
    /// The size of the square, and of the margin for labels next to it, in pixels.
    side: f64,
    margin: usize,
    cells: usize,
    /// Each shade's class, and its path in units of cells.
    paths: Vec<(&'static str, String)>,
    /// Crosses on failed cells, where there is room, so that colour is not the only sign.
    crosses: String,
    rules: [(&'static str, Vec<usize>); 2],
    labels: &'a [(f64, String)],
    legend: Vec<(&'static str, &'static str)>,
}

pub fn legend() -> Vec<(&'static str, &'static str)> {
    SHADES[1..].iter().chain(&SHADES[..1]).copied().chain([("none", "not probed")]).collect()
}

impl HeatMapLayout {
    /// `named` are the nodes that findings point at.
    pub fn of(data: &NetworkData, zones: &[Zone], named: &HashMap<&str, Status>) -> Self {
        let nodes = &data.nodes;
        let cells = data.nodes.len().clamp(1, MAX_CELLS);
        let ranks: HashMap<_, _> = zones.iter().enumerate().map(|(rank, zone)| (zone.name, rank)).collect();
        let zone_of = |node: usize| nodes[node].zone.as_deref().unwrap_or(NO_ZONE);
        let mut order: Vec<_> = (0..nodes.len()).collect();
        order.sort_by_key(|node| (ranks.get(zone_of(*node)), &nodes[*node].name));
        let mut places = vec![0; nodes.len()];
        order.iter().enumerate().for_each(|(rank, node)| places[*node] = rank * cells / nodes.len());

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
        let pixel = |node: usize| ((places[node] as f64 + 0.5) * SIDE / cells as f64 * 10.0).round() / 10.0;
        let mut labels: Vec<(f64, String)> = Vec::new();
        for (name, choices) in of_nodes.chain(of_zones) {
            let is_free = |at: &f64| labels.iter().all(|(taken, _)| (at - taken).abs() >= LABEL_SPACING);
            let free = choices.into_iter().map(pixel).find(is_free);
            labels.extend(free.map(|at| (at, shorten(&printable(name), LABEL_CHARS))));
        }
        Self {
            cells,
            zone_starts: by_zone.iter().skip(1).map(|zone| places[zone[0]]).collect(),
            places,
            labels,
        }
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

    pub fn chart(&self, data: &NetworkData, job: &JobData, filter: &Filter) -> Result<Chart, Error> {
        let mut grid = vec![vec![None; self.cells]; self.cells];
        for ((row, node), src) in job.rows.iter().zip(&data.nodes).zip(&self.places) {
            for (dest, cell) in cells::decode(row, data.nodes.len()) {
                if filter.takes_edge(&job.id, &node.name, &data.nodes[dest].name) {
                    let worst = &mut grid[*src][self.places[dest]];
                    *worst = (*worst).max(Some(shade(cell)));
                }
            }
        }
        let is_small = data.nodes.len() <= MAX_LABELS;
        let title = format!(
            "{}: {} to {}",
            printable(&job.id),
            job.from.as_str(),
            job.to.map_or("", |to| to.as_str())
        );
        let for_a_page = HeatMap {
            title: &title,
            side: SIDE,
            margin: 24 + 6 * self.labels.iter().map(|(_, name)| name.chars().count()).max().unwrap_or(0),
            cells: self.cells,
            paths: paths(&grid),
            crosses: if is_small { crosses(&grid) } else { String::new() },
            rules: [
                ("grid", (1..self.cells).filter(|_| is_small).collect()),
                ("zones", self.zone_starts.clone()),
            ],
            labels: &self.labels,
            legend: Vec::new(),
        };
        let svg = template::fill("heat_map.xml", &for_a_page)?;
        let for_a_file = template::fill("heat_map.xml", &HeatMap { legend: legend(), ..for_a_page })?;
        Ok(Chart::new(&format!("network-map-{}", job.id), &title, &for_a_file, svg))
    }
}

fn shade(cell: Cell) -> usize {
    match cell.status {
        EdgeStatus::NotRun => 0,
        EdgeStatus::Ok => {
            1 + [1_000, 5_000, 25_000, 100_000]
                .iter()
                .filter(|limit| cell.latency_us >= Some(**limit))
                .count()
        }
        EdgeStatus::Degraded => 6,
        EdgeStatus::Failed => 7,
    }
}

/// A run of cells is a line one cell thick.
fn paths(grid: &[Vec<Option<usize>>]) -> Vec<(&'static str, String)> {
    let mut paths = SHADES.map(|(class, _)| (class, String::new()));
    for (y, row) in grid.iter().enumerate() {
        let mut x = 0;
        for run in row.chunk_by(|a, b| a == b) {
            if let Some(shade) = run[0] {
                let _ = write!(paths[shade].1, "M{x} {y}h{}", run.len());
            }
            x += run.len();
        }
    }
    paths.into_iter().filter(|(_, path)| !path.is_empty()).collect()
}

fn crosses(grid: &[Vec<Option<usize>>]) -> String {
    let failed = grid.iter().enumerate().flat_map(|(y, row)| {
        (0..row.len()).filter(|x| row[*x] == Some(SHADES.len() - 1)).map(move |x| (x, y))
    });
    failed.map(|(x, y)| format!("M{x} {y}m.35-.15l.3.3m0-.3l-.3.3")).collect()
}
