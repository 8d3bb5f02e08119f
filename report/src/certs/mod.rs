//! The certificate audit's section of the report.

mod timeline;
mod tree;

use keelwatch_results::{
    Run,
    certs::{CertificateRecord, CertsData},
    text,
};

pub(crate) use self::tree::TreeRow;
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
    let tree = tree::rows(&urgent);
    let soonest = match urgent.iter().filter(|own| own.not_after < data.at).count() {
        0 => format!("the next expires in {}", text::count(next.days_left(data.at) as usize, "day")),
        expired => format!("{expired} expired"),
    };
    Ok(Section {
        headline: Some(format!(
            "{}; {soonest}",
            text::count(urgent.len() + data.unlisted.unwrap_or(0), "certificate")
        )),
        summary: Some(format!(
            "{}{unlisted}, with {}. The next to expire is {}, on {}",
            text::count(urgent.len(), "distinct certificate"),
            text::count(urgent.iter().filter(|own| own.ca).count(), "CA"),
            next.name(),
            text::time(next.not_after)
        )),
        figures: vec![
            Figure::drawn("Expiry", expiry, "certs-expiry", |layout| {
                timeline::chart(&urgent, data.at, layout)
            })?,
            Figure::only_as_file("Who signed what", signers, "certs-signers", tree::chart(&tree)?),
        ],
        tables: vec![full_table(&data)],
        tree,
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
    let columns = ["Certificate", "Status", "Expires", "Days left", "Key", "Found in"];
    Table::new(title(data, rows), columns, by_urgency(data).into_iter().take(rows).map(row))
}

/// It has each certificate's issuer, its names, and every place that holds it.
fn full_table(data: &CertsData) -> Table {
    let all_of = |first: String, all: &[String], total: usize| match total {
        ..=1 => Cell::text(first),
        _ => Cell::text(first).with_details(all.to_vec(), total),
    };
    let row = |own: &CertificateRecord| {
        let days = own.days_left(data.at);
        let more_names =
            if own.sans.len() > 1 { format!(" and {} more", own.sans.len() - 1) } else { String::new() };
        let about = vec![
            format!("{}{}", own.key_type, if own.ca { ", CA" } else { "" }),
            format!("SHA-256 {}", own.sha256),
        ];
        [
            Cell::text(own.name()).with_details(about, 0),
            Cell::status(own.status),
            Cell {
                order: Some(own.not_after.as_second()),
                ..Cell::text(own.not_after.strftime("%Y-%m-%d").to_string())
            },
            Cell::measure(days, days.to_string()),
            Cell::text(&own.issuer),
            all_of(own.sans.first().cloned().unwrap_or_default() + &more_names, &own.sans, own.sans.len()),
            all_of(own.place(), &own.found_in, own.places),
        ]
    };
    let columns = ["Certificate", "Status", "Expires", "Days left", "Issuer", "Names", "Found in"];
    Table::new(title(data, TABLE_ROWS), columns, by_urgency(data).into_iter().take(TABLE_ROWS).map(row))
        .unfolded()
}

fn title(data: &CertsData, rows: usize) -> String {
    match data.certificates.len() {
        total if total > rows => format!("The {rows} most urgent of {total} certificates; -o json lists all"),
        _ => "Certificates".to_owned(),
    }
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
