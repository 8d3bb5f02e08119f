//! One job's sources by its destinations. It is one path for each colour, since a shape for each cell would be megabytes.

use std::{collections::HashMap, fmt::Write};

use keelwatch_results::{
    Key, Severity, Status,
    network::{
        Check, EdgeStatus, JobData, NetworkData,
        cells::{self, Cell, Symbol},
    },
    text::printable,
};
use serde::Serialize;

use super::map_layout::{MapLayout, SIDE};
use crate::{
    Error, Filter,
    filter::takes,
    section::{Chart, Figure},
    template,
};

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

/// The maps of one run, or of one moment in it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct HeatMaps {
    layout: MapLayout,
    maps: Vec<JobMap>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct JobMap {
    id: String,
    title: String,
    /// Row by row.
    grid: Vec<Symbol>,
}

/// What to show for an edge that was not clean over its whole run.
pub enum Fault {
    AsStored,
    Failed,
    NotThen,
}

/// It is given an edge's job, source and destination.
type Faults<'a> = &'a dyn Fn([&str; 3]) -> Fault;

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

/// Returns the status of each node that a finding names, alone or as an end of a link.
pub fn node_statuses(findings: &[(Key, Severity)]) -> HashMap<&str, Status> {
    let mut statuses = HashMap::new();
    for (Key { subject, .. }, severity) in findings {
        let names = subject.strip_prefix("node/").or(subject.strip_prefix("link/"));
        for name in names.into_iter().flat_map(|names| names.split('/')) {
            let worst = statuses.entry(name).or_insert(Status::Pass);
            *worst = Status::from(*severity).max(*worst);
        }
    }
    statuses
}

impl HeatMaps {
    pub fn of(data: &NetworkData, findings: &[(Key, Severity)], filter: &Filter, faults: Faults) -> Self {
        // UDP and ping take the same paths as TCP, so their maps are shown only when they add something.
        let is_shown = |job: &&JobData| match &filter.job {
            None => job.check == Check::Tcp || adds_failures(job, data),
            pattern => takes(pattern, &job.id),
        };
        let layout = MapLayout::of(&data.nodes, &node_statuses(findings));
        let jobs = data.jobs.iter().filter(|job| job.to.is_some()).filter(is_shown);
        Self { maps: jobs.map(|job| JobMap::of(job, data, &layout, filter, faults)).collect(), layout }
    }

    pub fn is_empty(&self) -> bool {
        self.maps.is_empty()
    }

    pub fn without_latency(&self) -> Self {
        let mut flat = self.clone();
        flat.maps
            .iter_mut()
            .flat_map(|map| &mut map.grid)
            .for_each(|symbol| *symbol = symbol.without_latency());
        flat
    }

    /// `values` are the same maps, and may have latencies that these do not draw.
    pub fn figure_with_values_of(&self, values: &Self) -> Result<Figure, Error> {
        let has_latency = self.maps.iter().flat_map(|map| &map.grid).any(|it| *it != it.without_latency());
        let oks = if has_latency { &SHADES[1..6] } else { &[("ok1", "ok")] };
        let legend = [oks, &SHADES[6..], &SHADES[..1], &[("none", "not probed")]].concat();
        let charts = self.maps.iter().zip(&values.maps).map(|(map, values)| self.chart(map, values, &legend));
        Ok(Figure {
            title: "Who reaches whom",
            caption: self.layout.caption(),
            charts: charts.collect::<Result<_, _>>()?,
            legend,
            names: self.layout.names.clone(),
            only_as_file: false,
        })
    }

    fn chart(
        &self,
        map: &JobMap,
        values: &JobMap,
        legend: &[(&'static str, &'static str)],
    ) -> Result<Chart, Error> {
        let (layout, cells) = (&self.layout, self.layout.cells());
        let shades = |row: &[Symbol]| row.iter().map(|symbol| symbol.cell().map(shade)).collect();
        let grid: Vec<Vec<_>> = map.grid.chunks(cells).map(shades).collect();
        let pixel = |cell: usize| ((cell as f64 + 0.5) * SIDE / cells as f64 * 10.0).round() / 10.0;
        let labels = Vec::from_iter(layout.labels.iter().map(|(cell, name)| (pixel(*cell), name.clone())));
        let for_a_page = HeatMap {
            title: &map.title,
            side: SIDE,
            margin: 24 + 6 * labels.iter().map(|(_, name)| name.chars().count()).max().unwrap_or(0),
            cells,
            paths: paths(&grid),
            crosses: if layout.is_small() { crosses(&grid) } else { String::new() },
            rules: [
                ("grid", (1..cells).filter(|_| layout.is_small()).collect()),
                ("zones", layout.zone_starts.clone()),
            ],
            labels: &labels,
            legend: Vec::new(),
        };
        let svg = template::fill("heat_map.xml", &for_a_page)?;
        let for_a_file = template::fill("heat_map.xml", &HeatMap { legend: legend.to_vec(), ..for_a_page })?;
        let encode = |row: &[Symbol]| {
            cells::encode(row.iter().enumerate().filter_map(|(at, it)| Some((at, it.cell()?))))
        };
        let values = Some(Vec::from_iter(values.grid.chunks(cells).map(encode)).join(" "));
        Ok(Chart { values, ..Chart::new(&format!("network-map-{}", map.id), &map.title, &for_a_file, svg) })
    }
}

impl JobMap {
    fn of(job: &JobData, data: &NetworkData, layout: &MapLayout, filter: &Filter, faults: Faults) -> Self {
        let mut grid = vec![Symbol::NOT_PROBED; layout.cells() * layout.cells()];
        for ((row, node), y) in job.rows.iter().zip(&data.nodes).zip(&layout.places) {
            for (column, stored) in cells::symbols(row, data.nodes.len()) {
                let dest = &data.nodes[column].name;
                if filter.names_nodes() && !filter.takes_edge(&job.id, &node.name, dest) {
                    continue;
                }
                let symbol = match stored.is_unclean().then(|| faults([&job.id, &node.name, dest])) {
                    None | Some(Fault::AsStored) => stored,
                    Some(Fault::Failed) => Symbol::FAILED,
                    Some(Fault::NotThen) => Symbol::OK,
                };
                let worst = &mut grid[y * layout.cells() + layout.places[column]];
                *worst = symbol.max(*worst);
            }
        }
        let to = job.to.map_or("", |to| to.as_str());
        Self {
            id: job.id.clone(),
            title: format!("{}: {} to {to}", printable(&job.id), job.from.as_str()),
            grid,
        }
    }
}

fn adds_failures(job: &JobData, data: &NetworkData) -> bool {
    data.evidence
        .iter()
        .flat_map(|evidence| &evidence.edges)
        .any(|edge| data.edges.get(*edge).is_some_and(|edge| edge.job == job.id))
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
