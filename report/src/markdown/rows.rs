//! One finding, one change or one table as Markdown.

use keelwatch_results::{ClusterStatus, Finding, Item, Severity, Status, compare::Change};

use super::{
    MAX_ADVICE,
    text::{code, plain},
};
use crate::{Table, groups};

const TABLE_ROWS: usize = 50;

pub fn render_changes(changes: &[Change]) -> String {
    let of_one_cluster = |changes: &[Change]| {
        format!(
            "### {}\n\n{}",
            code(changes[0].cluster.as_str()),
            changes.iter().map(change_row).collect::<String>()
        )
    };
    let clusters: Vec<_> = changes.chunk_by(|a, b| a.cluster == b.cluster).map(of_one_cluster).collect();
    if clusters.is_empty() { "No findings on either side.\n".to_owned() } else { clusters.join("\n") }
}

pub fn change_row(Change { change, was, finding, .. }: &Change) -> String {
    let subject = code(&finding.subject);
    let finding_code = code(&finding.code);
    let severity = match was {
        Some(was) if *was != finding.severity => format!("{} → {}", was.as_str(), finding.severity.as_str()),
        _ => finding.severity.as_str().to_owned(),
    };
    let message =
        if finding.message.is_empty() { String::new() } else { format!("<br>{}", plain(&finding.message)) };
    format!("- **{}** · {subject} · {finding_code} · {severity}{message}\n", change.as_str())
}

pub fn heading(finding: &Finding) -> String {
    format!("{} · {} · {}{}", severity(finding), code(&finding.subject), code(&finding.code), place(finding))
}

pub fn group_heading(group: &groups::Group) -> String {
    let first = group.first();
    format!(
        "{} · {} · {} · {}",
        severity(first),
        plain(group.title()),
        plain(&group.subjects()),
        code(&first.code)
    )
}

fn severity(finding: &Finding) -> String {
    let sign = if finding.severity == Severity::Info { "ℹ️" } else { sign(finding.severity.into()) };
    format!("{sign} **{}**", finding.severity.as_str())
}

pub fn place(finding: &Finding) -> String {
    finding.location.as_ref().map_or(String::new(), |place| format!(" · {}", code(&place.to_string())))
}

/// The message, the state, and what else is known about a node that is down.
pub fn story(cluster_status: &ClusterStatus, item: &Item) -> String {
    let mut text = plain(&item.finding.message);
    if item.since != item.last_seen || item.missing_since.is_some() || item.finding.waiver.is_some() {
        text += &format!(" ({})", plain(&item.describe_state()));
    }
    for other in cluster_status.folded_into(item).take(MAX_ADVICE) {
        text += &format!("<br>Also {}: {}", code(&other.finding.code), plain(&other.finding.message));
    }
    let more = cluster_status.folded_into(item).skip(MAX_ADVICE).count();
    text.extend((more > 0).then(|| format!("<br>And {more} more")));
    text
}

pub fn sign(status: Status) -> &'static str {
    match status {
        Status::Pass => "✅",
        Status::Unknown => "❔",
        Status::Warn => "⚠️",
        Status::Fail => "❌",
    }
}

pub fn table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
    let rule = (0..table.columns.len())
        .map(|column| if table.is_numeric(column) { "--:" } else { "---" }.to_owned());
    let mut out = line(table.columns.iter().map(|name| (*name).to_owned()).collect()) + &line(rule.collect());
    out.extend(
        table
            .rows
            .iter()
            .take(TABLE_ROWS)
            .map(|row| line(row.iter().map(|cell| plain(&cell.text)).collect())),
    );
    out.extend(
        (table.rows.len() > TABLE_ROWS)
            .then(|| format!("\nThe first {TABLE_ROWS} of {} rows.\n", table.rows.len())),
    );
    format!("<details><summary>{}</summary>\n\n{out}\n</details>\n\n", table.title)
}
