//! The sweep's measurements, and queried edges, as tables.

use keelwatch_results::{
    Run,
    network::{Incident, JobData, NetworkData},
    text,
};

use super::table;
use crate::query::EdgeRow;

const TARGET_CHARS: usize = 40;

pub fn measurements(run: &Run) -> Option<String> {
    let data = run.data_of::<NetworkData>()?;
    let row = |job: &JobData| {
        let [median, p95] =
            job.latency_us.map(|us| [us.median, us.p95].map(text::latency)).unwrap_or_default();
        [
            job.id.clone(),
            text::clipped(&job.target(), TARGET_CHARS),
            job.observations.to_string(),
            job.failed.to_string(),
            median,
            p95,
        ]
    };
    let header = ["JOB", "TO", "TRIES", "FAILED", "MEDIAN", "P95"];
    let mut out = match data.jobs.is_empty() {
        true => String::new(),
        false => table::columns(header, &[2, 3, 4, 5], data.jobs.iter().map(row)),
    };
    out += &format!("{}.\n", data.summary());
    Some(out + &table::notes(&data.notes) + &incidents(&data))
}

fn incidents(data: &NetworkData) -> String {
    let row =
        |it: &Incident| [it.severity.as_str().to_owned(), it.code.clone(), it.subject.clone(), it.times()];
    match data.incidents.is_empty() {
        true => String::new(),
        false => format!(
            "\n{}",
            table::columns(["WORST", "INCIDENT", "SUBJECT", "UTC"], &[], data.incidents.iter().map(row))
        ),
    }
}

pub fn edges(rows: &[EdgeRow]) -> String {
    let row = |EdgeRow { cluster, time, edge, exact, .. }: &EdgeRow| {
        let about = if *exact { "" } else { "~" };
        [
            time.to_string(),
            cluster.to_string(),
            edge.job.clone(),
            edge.src.clone(),
            edge.dest.clone(),
            edge.status.as_str().to_owned(),
            format!("{about}{}/{}", edge.failed, edge.observations),
            edge.latency_us.map_or(String::new(), |us| format!("{about}{}", text::latency(us))),
            edge.problem(),
        ]
    };
    table::columns(
        ["TIME", "CLUSTER", "JOB", "SOURCE", "DESTINATION", "STATUS", "FAILED", "LATENCY", "ERROR"],
        &[6, 7],
        rows.iter().map(row),
    )
}
