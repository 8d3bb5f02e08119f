//! The parts of `-o table` that every job shares.

use comfy_table::{CellAlignment, Table, presets};
use console::{StyledObject, style};
use keelwatch_results::{
    ClusterStatus, Finding, Run, Skipped, State, Status,
    compare::{Change, ChangeKind},
    text::{printable, tally},
};

/// The findings, then the verdict: the end of the output is what stays on the screen.
pub fn verdict(run: &Run) -> String {
    let findings: String = run.findings.iter().map(finding).collect();
    let word = run.verdict(run.status);
    let status = coloured(word, if word == run.status.as_str() { run.status } else { Status::Unknown });
    format!("{findings}{}{} {}: {status} ({})\n", coverage(run), run.cluster, run.job, tally(&run.findings))
}

fn coverage(run: &Run) -> String {
    let remedies = Skipped::remedies(&run.skipped).into_iter().map(|remedy| format!("  {remedy}"));
    run.coverage_summary().into_iter().chain(remedies).map(|line| printable(&line) + "\n").collect()
}

pub fn dated_verdict(run: &Run) -> String {
    format!("{}, at {}\n", verdict(run).trim_end(), run.finished)
}

/// Lists the latest runs, then the earlier findings that are still open because those runs did not measure
/// them.
pub fn cluster_status(cluster_status: &ClusterStatus) -> impl Iterator<Item = String> {
    let unmeasured = cluster_status
        .open()
        .filter(|item| item.state == State::Unmeasured && item.finding.counts())
        .map(|item| {
            let Finding { code, subject, severity, .. } = &item.finding;
            let line = format!(
                "{} {code} {subject}: was {}, and {}",
                cluster_status.cluster,
                severity.as_str(),
                item.describe_state()
            );
            format!("{}  {}\n", coloured("unknown", Status::Unknown), printable(&line))
        });
    cluster_status.all_runs().map(dated_verdict).chain(unmeasured)
}

fn finding(finding: &Finding) -> String {
    let label = if finding.waiver.is_some() { "waived" } else { finding.severity.as_str() };
    let code = printable(&finding.code);
    let subject = style(printable(&finding.subject)).bold();
    let place = finding.location.as_ref().map_or(String::new(), |place| printable(&format!("  {place}")));
    let advice = match &finding.waiver {
        Some(waiver) => format!("Waived until {}: {}", waiver.expires, waiver.reason),
        None => format!("Remedy: {}", finding.remedy),
    };
    let more = format!("More: {}, or `keelwatch explain {}`", finding.docs, finding.code);
    let [message, advice, more] = [&finding.message, &advice, &more].map(|line| printable(line));
    format!(
        "{}  {code}  {subject}{place}\n  {message}\n  {advice}\n  {}\n\n",
        coloured(label, finding.status()),
        style(more).dim()
    )
}

pub fn changes(changes: &[Change]) -> String {
    let (same, changed): (Vec<_>, Vec<_>) =
        changes.iter().partition(|change| change.change == ChangeKind::Unchanged);
    let row = |Change { cluster, change, was, finding }: &&Change| {
        let earlier = was
            .filter(|was| *was != finding.severity)
            .map_or(String::new(), |was| format!("{} → ", was.as_str()));
        let severity = format!(
            "{earlier}{}{}",
            finding.severity.as_str(),
            if finding.waiver.is_some() { ", waived" } else { "" }
        );
        [
            change.as_str().to_owned(),
            cluster.to_string(),
            severity,
            finding.code.clone(),
            finding.subject.clone(),
            finding.message.clone(),
        ]
    };
    let header = ["CHANGE", "CLUSTER", "SEVERITY", "CODE", "SUBJECT", "MESSAGE"];
    let table =
        if changed.is_empty() { String::new() } else { columns(header, &[], changed.iter().map(row)) };
    format!("{table}{} changed, {} unchanged.\n", changed.len(), same.len())
}

pub fn of_section(table: &crate::Table) -> String {
    let numbers: Vec<_> = (0..table.columns.len()).filter(|column| table.is_numeric(*column)).collect();
    let rows = table.rows.iter().map(|row| row.iter().map(|cell| cell.text.clone()).collect());
    aligned(table.columns.iter().map(|name| name.to_uppercase()).collect(), &numbers, rows)
}

/// Columns without rules, as kubectl prints them. `numbers` are the columns to align right.
pub fn columns<const N: usize>(
    header: [&str; N],
    numbers: &[usize],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    aligned(header.map(str::to_owned).into(), numbers, rows.map(Vec::from))
}

fn aligned(header: Vec<String>, numbers: &[usize], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.map(|row| row.iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 3));
        if numbers.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}

pub fn notes(notes: &[String]) -> String {
    notes.iter().map(|note| format!("Note: {}\n", printable(note))).collect()
}

fn coloured(word: &str, status: Status) -> StyledObject<String> {
    let word = style(word.to_uppercase()).bold();
    match status {
        Status::Pass => word.green(),
        Status::Unknown => word.cyan(),
        Status::Warn => word.yellow(),
        Status::Fail => word.red(),
    }
}
