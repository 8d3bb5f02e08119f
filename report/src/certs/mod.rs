//! The certificate audit's section of the report.

mod timeline;
mod tree;

use keelwatch_results::{
    Run,
    certs::{CertificateRecord, CertsData},
    text,
};

use crate::{
    Error,
    section::{Cell, Figure, Section, Table},
};

const TABLE_ROWS: usize = 2_000;

pub fn section(latest: &Run) -> Result<Section, Error> {
    let Some(data) = latest.data_of::<CertsData>() else { return Ok(Section::default()) };
    let urgent = by_urgency(&data);
    let Some(next) = urgent
        .iter()
        .filter(|own| own.not_after >= data.at)
        .min_by_key(|own| own.not_after)
        .or(urgent.first())
    else {
        return Ok(Section { notes: data.notes, ..Section::default() });
    };
    let shown = |rows: usize| {
        if urgent.len() > rows {
            format!(" The {rows} most urgent of {} are shown.", urgent.len())
        } else {
            String::new()
        }
    };
    let expiry = format!(
        "The time that each certificate has left, on a scale that stretches the nearest days.{}",
        shown(timeline::MAX_ROWS)
    );
    let unlisted = data
        .unlisted
        .map_or(String::new(), |count| format!(" (and {count} less urgent ones that were not stored)"));
    let signers = "Each certificate is under the one whose key signed it. Where a CA signed many, the most urgent are shown.";
    Ok(Section {
        summary: Some(format!(
            "{}{unlisted}, with {}. The next to expire is {}, on {}",
            text::count(urgent.len(), "distinct certificate"),
            text::count(urgent.iter().filter(|own| own.ca).count(), "CA"),
            next.name(),
            text::time(next.not_after)
        )),
        figures: vec![
            Figure::of("Expiry", expiry, "certs-expiry", timeline::chart(&urgent, data.at)?),
            Figure::of("Who signed what", signers, "certs-signers", tree::chart(&urgent)?),
        ],
        tables: vec![table(&data, TABLE_ROWS)],
        notes: data.notes.clone(),
        ..Section::default()
    })
}

/// Lists the most urgent certificates, up to `rows`.
pub fn table(data: &CertsData, rows: usize) -> Table {
    let row = |own: &CertificateRecord| {
        let days = own.days_left(data.at);
        [
            Cell::text(text::clipped(own.name(), 60)),
            Cell::status(own.status),
            Cell::text(own.not_after.strftime("%Y-%m-%d").to_string()),
            Cell::measure(days, days.to_string()),
            Cell::text(format!("{}{}", own.key_type, if own.ca { ", CA" } else { "" })),
            Cell::text(own.place()),
        ]
    };
    let total = data.certificates.len();
    let title = if total > rows {
        format!("The {rows} most urgent of {total} certificates")
    } else {
        "Certificates".to_owned()
    };
    Table::new(
        title,
        ["Certificate", "Status", "Expires", "Days left", "Key", "Found in"],
        by_urgency(data).into_iter().take(rows).map(row),
    )
}

pub fn by_urgency(data: &CertsData) -> Vec<&CertificateRecord> {
    let mut all: Vec<_> = data.certificates.iter().collect();
    all.sort_by_key(|own| (std::cmp::Reverse(own.status), own.not_after));
    all
}

/// Returns the common name, with the node or object that distinguishes it from other certificates with that
/// name.
fn short_name(own: &CertificateRecord) -> String {
    let name = own.name().rsplit_once("CN=").map_or(own.name(), |(_, name)| name);
    let place = own.found_in.first().map_or(Vec::new(), |place| place.split('/').collect());
    match place[..] {
        ["node", node, .., last] => format!("{name} · {} {last}", crate::chart::host_name(node)),
        [.., last] => format!("{name} · {last}"),
        [] => name.to_owned(),
    }
}
