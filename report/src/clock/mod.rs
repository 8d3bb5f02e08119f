//! The clock audit's section of the report.

mod offsets;
mod scale;
mod timeline;

use std::cmp::Reverse;

use keelwatch_results::{
    Run, Status,
    clock::{ClockData, Offset},
    text,
};
pub use timeline::Trend;

use crate::{
    Error,
    section::{Cell, Figure, Section, Table},
    zones,
};

/// A chart with more rows than this is unreadable. The table has all rows.
const CHARTED_ROWS: usize = 12;

/// One clock.
struct ClockRow<'a> {
    name: String,
    zone: Option<&'a str>,
    status: Status,
    value: Offset,
    method: &'static str,
}

pub fn section(latest: &Run, trend: &Trend) -> Result<Section, Error> {
    let Some(data) = latest.data_of::<ClockData>() else { return Ok(Section::default()) };
    let nodes = node_rows(latest, &data);
    let references = reference_rows(latest, &data);
    let charted: Vec<_> = nodes.iter().take(CHARTED_ROWS).chain(&references).collect();
    let total = nodes.len() + references.len();

    let mut figures = Vec::new();
    if !charted.is_empty() {
        let mut caption =
            "Each bar spans the uncertainty. A clock is flagged only when its whole bar is past a limit."
                .to_owned();
        caption.extend(
            (charted.len() < total)
                .then(|| format!(" The worst {} of {total} clocks are shown.", charted.len())),
        );
        let draw = |layout| offsets::chart(&charted, data.limits, layout);
        figures.push(Figure::drawn("Offsets in this run", caption, "clock-offsets", draw)?);
    }
    if trend.has_two_times() {
        let caption = "Offsets from the API server, on a log scale. The band has every node, and the lines are the \
            nodes with the largest offsets.";
        let draw = |layout| trend.chart(data.limits, layout);
        figures.push(Figure::drawn("Offsets over time", caption, "clock-history", draw)?);
    }
    let furthest = nodes.iter().max_by_key(|row| row.value.offset_ms.unsigned_abs());
    let headline =
        furthest.map(|row| format!("Furthest of {}: {}", text::count(nodes.len(), "node"), row.offset()));

    let by_zone = zones::worst_first(nodes.iter().map(|row| (row.zone, row.name.as_str(), row.status)));
    let columns = ["Clock", "Zone", "Status", "Offset", "Uncertainty", "Method"];
    let unmeasured = data.unmeasured.iter().map(|node| [Cell::text(&node.name), Cell::text(&node.reason)]);
    let mut tables = Vec::from_iter(zones::table(&by_zone));
    tables.push(Table::new("All clocks", columns, nodes.iter().chain(&references).map(ClockRow::cells)));
    tables.push(Table::new("Not measured", ["Node", "Reason"], unmeasured));
    Ok(Section { headline, figures, tables, notes: data.notes.clone(), ..Section::default() })
}

/// The worst first.
fn node_rows<'a>(run: &Run, data: &'a ClockData) -> Vec<ClockRow<'a>> {
    let mut rows = Vec::from_iter(data.nodes.iter().map(|node| ClockRow {
        name: node.name.clone(),
        zone: node.zone.as_deref(),
        status: node.status.unwrap_or_else(|| status_of(run, &format!("node/{}", node.name))),
        value: node.offset,
        method: node.method.map_or("", |method| method.as_str()),
    }));
    rows.sort_by_key(|row| Reverse((row.status, row.value.offset_ms.unsigned_abs())));
    rows
}

fn reference_rows(run: &Run, data: &ClockData) -> Vec<ClockRow<'static>> {
    let row = |name: String, status, value, method| ClockRow { name, zone: None, status, value, method };
    let auditor =
        data.auditor.map(|own| row("(auditor)".to_owned(), status_of(run, "auditor"), own, "Date header"));
    let ntp =
        data.ntp.iter().map(|ntp| row(format!("(NTP {})", ntp.server), Status::Pass, ntp.offset, "SNTP"));
    auditor.into_iter().chain(ntp).collect()
}

fn status_of(run: &Run, subject: &str) -> Status {
    Status::of(run.findings.iter().filter(|finding| finding.subject == subject))
}

impl ClockRow<'_> {
    fn offset(&self) -> String {
        text::offset(self.value.offset_ms)
    }

    fn uncertainty(&self) -> String {
        format!("±{}", text::duration(self.value.uncertainty_ms))
    }

    fn cells(&self) -> [Cell; 6] {
        [
            Cell::text(&self.name),
            Cell::text(self.zone.unwrap_or_default()),
            Cell::status(self.status),
            Cell::measure(self.value.offset_ms, self.offset()),
            Cell::measure(self.value.uncertainty_ms, self.uncertainty()),
            Cell::text(self.method),
        ]
    }
}

fn ends(offset: Offset) -> [i64; 2] {
    [
        offset.offset_ms.saturating_sub(offset.uncertainty_ms),
        offset.offset_ms.saturating_add(offset.uncertainty_ms),
    ]
}
