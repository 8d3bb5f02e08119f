//! The clock audit's measurements, as a table.

use keelwatch_results::{
    Run, Status,
    clock::{ClockData, Offset},
    text,
};

use super::table;

pub fn measurements(run: &Run) -> Option<String> {
    let data = run.data_of::<ClockData>()?;
    let nodes = data.nodes.iter().map(|node| {
        let method = node.method.map_or("", |m| m.as_str());
        let status = node.status.map_or("", Status::as_str);
        row(&format!("node/{}", node.name), node.offset, method, status)
    });
    let auditor_status = Status::of(run.findings.iter().filter(|finding| finding.subject == "auditor"));
    let auditor = data.auditor.map(|offset| row("auditor", offset, "date", auditor_status.as_str()));
    let ntp = data.ntp.map(|ntp| row(&format!("ntp/{}", ntp.server), ntp.offset, "sntp", ""));

    let header = ["CLOCK", "FROM API SERVER", "UNCERTAINTY", "METHOD", "STATUS"];
    let mut out = table::columns(header, &[1, 2], nodes.chain(auditor).chain(ntp));
    if !data.unmeasured.is_empty() {
        let names: Vec<_> = data.unmeasured.iter().map(|node| text::printable(&node.name)).collect();
        out += &format!("Not measured: {}\n", text::some_of(&names));
    }
    Some(out + &table::notes(&data.notes))
}

fn row(clock: &str, offset: Offset, method: &str, status: &str) -> [String; 5] {
    let uncertainty = format!("±{}", text::duration(offset.uncertainty_ms));
    [clock.to_owned(), text::offset(offset.offset_ms), uncertainty, method.to_owned(), status.to_owned()]
}
