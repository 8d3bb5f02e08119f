//! Who signed what.

use std::collections::BTreeMap;

use keelwatch_results::{Status, certs::CertificateRecord};

use super::short_name;
use crate::{
    Error,
    chart::{self, Align, INK, MUTED, WIDTH, shorten},
};

const MAX_ROOTS: usize = 12;
const MAX_CHILDREN: usize = 10;
const MAX_DEPTH: i32 = 4;
const MAX_ROWS: usize = 90;
const ROW_HEIGHT: i32 = 22;
const INDENT: i32 = 26;

struct TreeRow {
    depth: i32,
    text: String,
    /// The status and the expiry date. It is `None` for a line that is not a certificate.
    status: Option<(Status, String)>,
}

type Children<'a> = BTreeMap<&'a str, Vec<&'a CertificateRecord>>;

pub fn chart(urgent: &[&CertificateRecord]) -> Result<String, Error> {
    let mut children = Children::new();
    let mut roots = Vec::new();
    for own in urgent {
        match own.signed_by.as_deref().filter(|signer| *signer != own.sha256) {
            Some(signer) => children.entry(signer).or_default().push(own),
            None => roots.push(*own),
        }
    }
    roots.sort_by_key(|root| std::cmp::Reverse(children.get(root.sha256.as_str()).map_or(0, Vec::len)));
    let mut rows = Vec::new();
    add_rows(&roots, MAX_ROOTS, 0, &children, &mut rows);

    let y_of = |row: usize| 8 + ROW_HEIGHT / 2 + ROW_HEIGHT * row as i32;
    chart::draw(y_of(rows.len()), |canvas| {
        for (at, TreeRow { depth, text, status }) in rows.iter().enumerate() {
            let x = 16 + depth * INDENT;
            let y = y_of(at);
            if let Some(parent) = rows[..at].iter().rposition(|row| row.depth < *depth) {
                canvas.line([(x - INDENT, y_of(parent) + 8), (x - INDENT, y), (x - 9, y)], MUTED, 1);
            }
            canvas.text(
                &shorten(text, 80),
                (x + 14, y),
                Align::Left,
                if status.is_some() { INK } else { MUTED },
            );
            if let Some((status, end)) = status {
                canvas.marker((x, y), *status);
                canvas.text(end, (WIDTH - 12, y), Align::Right, MUTED);
            }
        }
    })
}

fn add_rows(
    siblings: &[&CertificateRecord],
    most: usize,
    depth: i32,
    children: &Children,
    rows: &mut Vec<TreeRow>,
) {
    for (at, own) in siblings.iter().enumerate() {
        if at == most || rows.len() >= MAX_ROWS {
            return rows.push(TreeRow {
                depth,
                text: format!("and {} more", siblings.len() - at),
                status: None,
            });
        }
        let unseen =
            own.signed_by.is_none().then(|| format!(", issued by {}, which was not found", own.issuer));
        let end = format!("until {}", own.not_after.strftime("%Y-%m-%d"));
        rows.push(TreeRow {
            depth,
            text: short_name(own) + &unseen.unwrap_or_default(),
            status: Some((own.status, end)),
        });
        if let Some(signed) = children.get(own.sha256.as_str()).filter(|_| depth < MAX_DEPTH) {
            add_rows(signed, MAX_CHILDREN, depth + 1, children, rows);
        }
    }
}
