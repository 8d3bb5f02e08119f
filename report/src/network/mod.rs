//! The connectivity sweep's section of the report.

mod aggregate;
mod heat_map;
mod incidents;
mod strips;

use std::collections::HashMap;

pub use aggregate::Aggregate;
use keelwatch_results::{
    Key, Run, Status,
    network::{Check, Edge, Evidence, JobData, NetworkData},
    text::{self, count},
};
pub use strips::Strips;

use crate::{
    Error, Filter,
    filter::takes,
    section::{Cell, Figure, Section, Table},
    zones::{self, Zone},
};

const EVIDENCE_ROWS: usize = 25;

pub fn section(latest: &Run, aggregate: &Aggregate, filter: &Filter) -> Result<Section, Error> {
    let Some(data) = latest.data_of::<NetworkData>() else { return Ok(Section::default()) };
    if data.checked_objects.is_some() {
        return Ok(Section { summary: Some(data.summary()), notes: data.notes, ..Section::default() });
    }
    let statuses = node_statuses(latest);
    let status_of = |name: &str| statuses.get(name).copied().unwrap_or(Status::Pass);
    let by_zone = zones::worst_first(
        data.nodes.iter().map(|node| (node.zone.as_deref(), &*node.name, status_of(&node.name))),
    );
    let strips = Strips::of(aggregate);

    let mut figures = Vec::from_iter(aggregate.incidents.figure()?);
    figures.extend(heat_maps(&data, &by_zone, &statuses, filter)?);
    figures.extend(strips.as_ref().map(Strips::figure).transpose()?);
    let not_covered = data
        .nodes
        .iter()
        .filter_map(|node| Some([Cell::text(&node.name), Cell::text(node.not_covered.as_ref()?)]));
    let columns = ["Job", "To", "Tries", "Failed", "Median", "95th percentile", "Slowest"];
    let mut tables = Vec::from_iter(zones::table(&by_zone));
    tables.push(Table::new("Jobs in this run", columns, data.jobs.iter().map(job_row)));
    tables.push(Table::new("Not covered", ["Node", "Reason"], not_covered));
    Ok(Section {
        summary: Some(data.summary()),
        figures,
        aggregates: vec![aggregate.incidents.table(), aggregate.totals()],
        strips,
        tables,
        notes: data.notes.clone(),
        evidence: data.evidence.iter().map(|evidence| evidence_table(&data, evidence)).collect(),
    })
}

/// Returns the status of each node that a finding names, alone or as an end of a link.
fn node_statuses(run: &Run) -> HashMap<&str, Status> {
    let mut statuses = HashMap::new();
    for finding in &run.findings {
        let names = finding.subject.strip_prefix("node/").or(finding.subject.strip_prefix("link/"));
        for name in names.into_iter().flat_map(|names| names.split('/')) {
            let worst = statuses.entry(name).or_insert(Status::Pass);
            *worst = Status::from(finding.severity).max(*worst);
        }
    }
    statuses
}

fn heat_maps(
    data: &NetworkData,
    zones: &[Zone],
    named: &HashMap<&str, Status>,
    filter: &Filter,
) -> Result<Option<Figure>, Error> {
    // UDP and ping take the same paths as TCP, so their maps are shown only when they add something.
    let is_shown = |job: &&JobData| match &filter.job {
        None => job.check == Check::Tcp || adds_failures(job, data),
        pattern => takes(pattern, &job.id),
    };
    let layout = heat_map::HeatMapLayout::of(data, zones, named);
    let jobs = data.jobs.iter().filter(|job| job.to.is_some()).filter(is_shown);
    let charts = jobs.map(|job| layout.chart(data, job, filter)).collect::<Result<Vec<_>, _>>()?;
    Ok((!charts.is_empty()).then(|| Figure {
        title: "Who reaches whom",
        caption: layout.caption(),
        legend: heat_map::legend(),
        charts,
        only_as_file: false,
    }))
}

fn adds_failures(job: &JobData, data: &NetworkData) -> bool {
    data.evidence
        .iter()
        .flat_map(|evidence| &evidence.edges)
        .any(|edge| data.edges.get(*edge).is_some_and(|edge| edge.job == job.id))
}

fn job_row(job: &JobData) -> [Cell; 7] {
    let [median, p95, max] =
        job.latency_us.map(|us| [us.median, us.p95, us.max].map(latency)).unwrap_or_default();
    [
        Cell::text(&job.id),
        Cell::text(job.target()),
        Cell::count(job.observations),
        Cell::count(job.failed),
        median,
        p95,
        max,
    ]
}

fn latency(microseconds: u32) -> Cell {
    Cell::measure(microseconds, text::latency(microseconds))
}

/// The probes behind one finding.
fn evidence_table(data: &NetworkData, evidence: &Evidence) -> (Key, Table) {
    let row = |edge: &Edge| {
        let tries = Cell::measure(edge.failed, format!("{} of {}", edge.failed, edge.observations));
        [
            Cell::text(&edge.job),
            Cell::text(&edge.src),
            Cell::text(&edge.dest),
            tries,
            Cell::count(edge.retried),
            Cell::text(edge.problem()),
        ]
    };
    let rows = evidence.edges.iter().filter_map(|edge| data.edges.get(*edge)).take(EVIDENCE_ROWS).map(row);
    let title = format!("Evidence from {}", count(evidence.explains, "check"));
    let key = Key { code: evidence.code.clone(), subject: evidence.subject.clone() };
    (key, Table::new(title, ["Job", "Source", "Destination", "Tries failed", "Retried", "Error"], rows))
}
