//! What a job says about itself, as data. The site, the Markdown report and the terminal all show this.

use std::collections::BTreeMap;

use keelwatch_results::{Key, Status};
use serde::Serialize;

use crate::network::Strips;

#[derive(Default, Serialize)]
pub struct Section {
    pub summary: Option<String>,
    pub figures: Vec<Figure>,
    /// What the runs in the time window add up to.
    pub aggregates: Vec<Table>,
    pub(crate) strips: Option<Strips>,
    /// Details of the latest run.
    pub tables: Vec<Table>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub evidence: BTreeMap<Key, Table>,
}

/// One chart, or several of a kind with one legend.
#[derive(Serialize)]
pub struct Figure {
    pub title: &'static str,
    pub caption: String,
    /// CSS classes and their meanings, for charts that have no legend of their own on a page.
    pub legend: Vec<(&'static str, &'static str)>,
    pub charts: Vec<Chart>,
    /// The page shows a richer version instead, so this figure is only written as a file.
    pub only_as_file: bool,
}

#[derive(Serialize)]
pub struct Chart {
    /// The file's name, safe in a path.
    pub file: String,
    pub label: String,
    /// The SVG for embedding in a page, which supplies the styles.
    pub svg: String,
    #[serde(skip)]
    pub standalone: String,
}

#[derive(Clone, Serialize)]
pub struct Table {
    pub title: String,
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Cell>>,
    pub folded: bool,
}

#[derive(Clone, Default, Serialize)]
pub struct Cell {
    pub text: String,
    /// What a number sorts by.
    pub value: Option<i64>,
    pub is_badge: bool,
}

impl Figure {
    pub(crate) fn of(title: &'static str, caption: impl Into<String>, name: &str, svg: String) -> Self {
        let chart = Chart::new(name, title, &svg, svg.clone());
        Self { title, caption: caption.into(), legend: Vec::new(), charts: vec![chart], only_as_file: false }
    }
}

impl Chart {
    pub(crate) fn new(name: &str, label: &str, for_a_file: &str, svg: String) -> Self {
        let file = format!("{}.svg", keelwatch_results::Name::resembling(name));
        Self { file, label: label.to_owned(), standalone: crate::chart::standalone(for_a_file), svg }
    }
}

impl Table {
    pub(crate) fn new<const N: usize>(
        title: impl Into<String>,
        columns: [&'static str; N],
        rows: impl IntoIterator<Item = [Cell; N]>,
    ) -> Self {
        let rows = rows.into_iter().map(Vec::from).collect();
        Self { title: title.into(), columns: columns.into(), rows, folded: true }
    }

    pub(crate) fn unfolded(self) -> Self {
        Self { folded: false, ..self }
    }

    pub fn is_numeric(&self, column: usize) -> bool {
        self.rows.iter().any(|row| row[column].value.is_some() && !row[column].is_badge)
    }
}

impl Cell {
    pub(crate) fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    pub(crate) fn count(number: impl TryInto<i64>) -> Self {
        let value = number.try_into().unwrap_or(i64::MAX);
        Self::measure(value, value.to_string())
    }

    pub(crate) fn measure(value: impl Into<i64>, text: String) -> Self {
        Self { text, value: Some(value.into()), is_badge: false }
    }

    pub(crate) fn status(status: Status) -> Self {
        Self { is_badge: true, ..Self::measure(status as i64, status.as_str().to_owned()) }
    }
}
