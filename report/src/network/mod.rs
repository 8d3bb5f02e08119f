//! The connectivity sweep's section of the report.

mod aggregate;
mod heat_map;
mod map_layout;
mod moments;
mod strips;

pub use aggregate::Aggregate;
use keelwatch_results::{
    Key, Run,
    network::{Edge, Evidence, JobData, NetworkData},
    text::{self, count},
};
pub use moments::{Moments, PastMaps};
pub use strips::Strips;

use self::heat_map::{Fault, HeatMaps, node_statuses};
use crate::{
    Error, Filter,
    section::{Cell, Section, Table},
    zones,
};

const EVIDENCE_ROWS: usize = 25;

pub fn section(latest: &Run, aggregate: &Aggregate, filter: &Filter) -> Result<Section, Error> {
    let Some(data) = latest.data_of::<NetworkData>() else { return Ok(Section::default()) };
    if data.checked_objects.is_some() {
        return Ok(Section { summary: Some(data.summary()), notes: data.notes, ..Section::default() });
    }
    let findings = Vec::from_iter(latest.findings.iter().map(|finding| (finding.key(), finding.severity)));
    let by_zone = zones::of_sweep(&data.nodes, &node_statuses(&findings));
    let strips = Strips::of(aggregate);

    let maps = HeatMaps::of(&data, &findings, filter, &|_| Fault::AsStored);
    let mut figures =
        Vec::from_iter((!maps.is_empty()).then(|| maps.figure_with_values_of(&maps)).transpose()?);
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
        headline: Some(format!(
            "{} of {} tries failed, on {}",
            data.failed,
            data.observations,
            count(data.nodes.len(), "node")
        )),
        summary: Some(data.summary()),
        figures,
        aggregates: vec![aggregate.totals()],
        strips,
        tables,
        notes: data.notes.clone(),
        evidence: data.evidence.iter().map(|evidence| evidence_table(&data, evidence)).collect(),
        ..Section::default()
    })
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
    let mut title = format!("Evidence from {}", count(evidence.explains, "check"));
    let shown = evidence.edges.len().min(EVIDENCE_ROWS);
    title.extend((shown < evidence.explains).then(|| format!(", of which {shown} are listed")));
    let key = Key { code: evidence.code.clone(), subject: evidence.subject.clone() };
    (key, Table::new(title, ["Job", "Source", "Destination", "Tries failed", "Retried", "Error"], rows))
}
