//! Results as text for a terminal.

mod clock;
mod network;
mod table;

use keelwatch_results::{
    Run, certs::CertsData, mesh::MeshData, rotation::RotationData, stages::StagesData, text::printable,
};

pub use self::{
    network::edges,
    table::{changes, cluster_status, dated_verdict, of_section, verdict},
};

/// The run's measurements, then its findings and its verdict.
pub fn described(run: &Run) -> String {
    let parts = [clock::measurements, network::measurements, certificates, workloads, stages, rotation]
        .map(|part| part(run));
    Vec::from_iter(parts.into_iter().flatten().chain([table::verdict(run)])).join("\n")
}

fn rotation(run: &Run) -> Option<String> {
    let data: RotationData = run.data_of()?;
    let tables = crate::rotation::tables(&data);
    let bundle = data.bundle.as_ref().filter(|_| data.bundle_is_due);
    let heading = match data.kind.as_deref() {
        Some("mesh-anchor") => "The bundle of trust anchors",
        _ => "The bundle for clients outside the cluster",
    };
    let parts = tables.iter().map(table::of_section).chain(bundle.map(|pem| format!("{heading}:\n{pem}")));
    let summary = format!("{}{}.\n", table::notes(&data.advice), printable(&crate::rotation::summary(&data)));
    Some(Vec::from_iter(parts.chain([summary])).join("\n"))
}

fn certificates(run: &Run) -> Option<String> {
    const ROWS: usize = 100;
    let data: CertsData = run.data_of()?;
    let rest = data.certificates.len().saturating_sub(ROWS);
    let more = if rest > 0 { format!("And {rest} more, which `-o json` lists.\n") } else { String::new() };
    let table = table::of_section(&crate::certs::table(&data, ROWS));
    Some(table + &more + &table::notes(&data.notes))
}

fn workloads(run: &Run) -> Option<String> {
    const ROWS: usize = 50;
    let data: MeshData = run.data_of()?;
    let table = match data.workloads.len() {
        0 => String::new(),
        1..=ROWS => table::of_section(&crate::mesh::workload_table(&data, ROWS)),
        _ => table::of_section(&crate::mesh::coverage_table(&data)),
    };
    Some(table + &table::notes(&data.notes))
}

fn stages(run: &Run) -> Option<String> {
    let data: StagesData = run.data_of()?;
    let table = table::of_section(&crate::stages::stage_table(&data));
    Some(format!("{table}Run {}: {}.\n", run.run, data.state.as_str()))
}
