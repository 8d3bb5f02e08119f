//! What a job says about itself, as data. The site, the Markdown report and the terminal all show this.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelwatch_results::{Key, Name, Severity, Status, text};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{Error, certs::TreeRow, chart::Layout, network::Strips, rotation::Grid};

const DETAILS_OF_A_CELL: usize = 200;

#[derive(Default, Serialize)]
pub struct Section {
    /// A few words for the job's tile.
    pub headline: Option<String>,
    pub summary: Option<String>,
    pub(crate) grid: Option<Grid>,
    pub(crate) tree: Vec<TreeRow>,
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
    /// For heat maps, what each row and column stands for.
    pub names: Vec<String>,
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
    /// The same for a narrow screen, unless `svg` suits that too.
    pub phone_svg: Option<String>,
    /// For a heat map, its rows as a result has them.
    pub values: Option<String>,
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
    /// What it sorts by, if not by its text.
    pub order: Option<i64>,
    pub is_number: bool,
    pub is_badge: bool,
    /// An address within the site.
    pub link: Option<String>,
    /// Lines that a page shows on request, and searches.
    pub details: Vec<String>,
}

impl Figure {
    pub(crate) fn drawn(
        title: &'static str,
        caption: impl Into<String>,
        name: &str,
        draw: impl Fn(Layout) -> Result<String, Error>,
    ) -> Result<Self, Error> {
        let mut figure =
            Self { only_as_file: false, ..Self::only_as_file(title, caption, name, draw(Layout::Wide)?) };
        figure.charts[0].phone_svg = Some(draw(Layout::Phone)?);
        Ok(figure)
    }

    pub(crate) fn only_as_file(
        title: &'static str,
        caption: impl Into<String>,
        name: &str,
        svg: String,
    ) -> Self {
        let charts = vec![Chart::new(name, title, &svg, svg.clone())];
        Self {
            title,
            caption: caption.into(),
            legend: Vec::new(),
            charts,
            names: Vec::new(),
            only_as_file: true,
        }
    }

    pub(crate) fn bytes_on_a_page(&self) -> usize {
        let charts =
            self.charts.iter().map(|chart| chart.svg.len() + chart.values.as_ref().map_or(0, String::len));
        charts.chain(self.names.iter().map(|name| name.len() + 3)).sum::<usize>() + self.caption.len()
    }
}

impl Chart {
    pub(crate) fn new(name: &str, label: &str, for_a_file: &str, svg: String) -> Self {
        let file = format!("{}.svg", Name::resembling(name));
        let standalone = crate::chart::standalone(for_a_file);
        Self { file, label: label.to_owned(), standalone, svg, phone_svg: None, values: None }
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
        self.rows.iter().any(|row| row[column].is_number)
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
        Self { text, order: Some(value.into()), is_number: true, ..Self::default() }
    }

    pub(crate) fn time(prefix: &str, time: Timestamp) -> Self {
        Self {
            order: Some(time.as_second()),
            ..Self::text(prefix.to_owned() + &text::time_to_the_second(time))
        }
    }

    pub(crate) fn status(status: Status) -> Self {
        Self { is_badge: true, order: Some(status as i64), ..Self::text(status.as_str()) }
    }

    pub(crate) fn severity(severity: Severity) -> Self {
        Self { is_badge: true, order: Some(severity as i64), ..Self::text(severity.as_str()) }
    }

    /// `total` is how many there are, of which `details` may have only some.
    pub(crate) fn with_details(self, mut details: Vec<String>, total: usize) -> Self {
        details.truncate(DETAILS_OF_A_CELL);
        details.extend((total > details.len()).then(|| format!("and {} more", total - details.len())));
        Self { details, ..self }
    }
}

/// Text that is safe in a path and an address, and differs where the originals do.
pub(crate) fn slug(text: &str) -> String {
    let name = Name::resembling(&text::clipped(text, 30));
    if name.as_str() == text {
        text.to_owned()
    } else {
        format!("{name}-{:02x}{:02x}", Sha256::digest(text)[0], Sha256::digest(text)[1])
    }
}
