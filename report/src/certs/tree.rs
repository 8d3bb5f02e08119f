//! Who signed what.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use keelwatch_results::{Status, certs::CertificateRecord};
use serde::Serialize;

use super::short_name;
use crate::{
    Error,
    chart::{self, Align, INK, Layout, MUTED, WIDTH, shorten},
};

/// This many that need attention are shown, each with every CA above it.
const MAX_URGENT: usize = 100;
/// Beside those, each CA shows this many of the certificates that it signed, while the tree is short.
const HEALTHY_CHILDREN: usize = 5;
const SHORT_TREE: usize = 40;
const MAX_DEPTH: i32 = 12;
const ROW_HEIGHT: i32 = 22;
const INDENT: i32 = 26;

#[derive(Serialize)]
pub struct TreeRow {
    depth: i32,
    text: String,
    /// The status and the expiry date. It is `None` for a line that is not a certificate.
    status: Option<(Status, String)>,
}

struct Tree<'a> {
    /// By the signer's SHA-256, which is empty for the roots.
    children: HashMap<&'a str, Vec<&'a CertificateRecord>>,
    /// The urgent certificates and the CAs above them, each with the rank of the most urgent that it leads to.
    needed: HashMap<&'a str, usize>,
}

/// `by_urgency` has the most urgent first.
pub fn rows(by_urgency: &[&CertificateRecord]) -> Vec<TreeRow> {
    let by_hash = HashMap::<_, _>::from_iter(by_urgency.iter().map(|own| (own.sha256.as_str(), *own)));
    let signer = |own: &CertificateRecord| {
        by_hash.get(own.signed_by.as_deref()?).copied().filter(|it| it.sha256 != own.sha256)
    };
    let mut tree = Tree { children: HashMap::new(), needed: HashMap::new() };
    for (rank, own) in by_urgency.iter().enumerate() {
        let mut seen = HashSet::new();
        let chain = Vec::from_iter(
            std::iter::successors(Some(*own), |it| signer(it)).take_while(|it| seen.insert(&it.sha256)),
        );
        // CAs that signed each other have no root, so each is shown as one.
        let is_in_a_ring =
            chain.last().and_then(|last| signer(last)).is_some_and(|it| it.sha256 == own.sha256);
        let parent = signer(own).filter(|_| !is_in_a_ring).map_or("", |it| it.sha256.as_str());
        tree.children.entry(parent).or_default().push(own);
        for needed in chain.iter().filter(|_| rank < MAX_URGENT && own.status > Status::Pass) {
            tree.needed.entry(&needed.sha256).or_insert(rank);
        }
    }
    let mut rows = Vec::new();
    tree.add_rows("", 0, &mut rows);
    rows
}

impl Tree<'_> {
    fn add_rows(&self, signer: &str, depth: i32, rows: &mut Vec<TreeRow>) {
        let mut siblings = self.children.get(signer).cloned().unwrap_or_default();
        let rank = |own: &CertificateRecord| self.needed.get(&*own.sha256).copied();
        siblings.sort_by_key(|own| {
            (rank(own).unwrap_or(usize::MAX), Reverse(self.children.get(&*own.sha256).map(Vec::len)))
        });
        let most = siblings.iter().filter(|own| rank(own).is_some()).count()
            + HEALTHY_CHILDREN * if depth == 0 { 3 } else { 1 };
        for (at, own) in siblings.iter().enumerate() {
            if depth > MAX_DEPTH
                || rank(own).is_none() && (at >= most || rows.len() + self.needed.len() >= SHORT_TREE)
            {
                let urgent = siblings[at..].iter().filter(|it| it.status > Status::Pass).count();
                let urgent =
                    if urgent > 0 { format!(", of which {urgent} need attention") } else { String::new() };
                return rows.push(TreeRow {
                    depth,
                    text: format!("and {} more{urgent}", siblings.len() - at),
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
            if !own.sha256.is_empty() {
                self.add_rows(&own.sha256, depth + 1, rows);
            }
        }
    }
}

pub fn chart(rows: &[TreeRow]) -> Result<String, Error> {
    let y_of = |row: usize| 8 + ROW_HEIGHT / 2 + ROW_HEIGHT * row as i32;
    chart::draw(Layout::Wide, y_of(rows.len()), |canvas| {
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
