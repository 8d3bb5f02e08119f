//! Each edge that failed, with a strip that shows when.

use std::{cmp::Reverse, fmt::Write};

use jiff::Timestamp;
use keelwatch_results::{Status, network::EdgeStatus, text};
use serde::Serialize;

use super::aggregate::{Aggregate, EdgeFailures};
use crate::{
    Error,
    chart::{self, Align, GRID, INK, Layout, MUTED, WIDTH, shorten, status_colour},
    section::{Cell, Figure, Table},
};

const MAX_CELLS: usize = 60;
/// With long node names, this many rows are about 500 KB of page.
const MAX_ROWS: usize = 1_000;
/// Rows also end once they list this many times between them, which is about 200 KB.
const MAX_TIMES: usize = 10_000;
const CHARTED_ROWS: usize = 20;

const CLEAN: u8 = b'.';
const DEGRADED: u8 = b'~';
const FAILED: u8 = b'!';

#[derive(Serialize)]
pub struct Strips {
    title: String,
    caption: String,
    /// Each is one run, or several in a row.
    cells: usize,
    ends: [String; 2],
    rows: Vec<StripRow>,
}

#[derive(Serialize)]
struct StripRow {
    job: String,
    src: String,
    dest: String,
    runs: usize,
    failed_tries: u64,
    last: Timestamp,
    /// The first and last Unix second of each stretch of time in which it failed.
    times: Vec<[i64; 2]>,
    error: String,
    /// A symbol for each cell.
    strip: String,
    degraded_path: String,
    failed_path: String,
}

impl Strips {
    /// Returns `None` if no edge failed.
    pub fn of(aggregate: &Aggregate) -> Option<Self> {
        let ranks = ranks(&aggregate.runs);
        let cells = aggregate.runs.len().min(MAX_CELLS);
        let name = |position: u32| &aggregate.names[position as usize];
        let last = |failures: &EdgeFailures| {
            failures.runs.iter().map(|(run, ..)| aggregate.runs[*run as usize][0]).max()
        };
        let mut edges: Vec<_> = aggregate.edges.iter().collect();
        edges.sort_by_cached_key(|(key, failures)| {
            let outright =
                failures.runs.iter().filter(|(_, status, _)| *status == EdgeStatus::Failed).count();
            (Reverse((outright > 0, last(failures), outright, failures.failed_tries)), key.map(name))
        });
        let row = |(key, failures): &(&[u32; 3], &EdgeFailures)| {
            let mut strip = vec![CLEAN; cells];
            for (run, status, _) in &failures.runs {
                let cell = &mut strip[ranks[*run as usize] * cells / ranks.len()];
                *cell = if *status == EdgeStatus::Failed || *cell == FAILED { FAILED } else { DEGRADED };
            }
            let [job, src, dest] = key.map(|position| name(position).clone());
            StripRow {
                job,
                src,
                dest,
                runs: failures.runs.len(),
                failed_tries: failures.failed_tries,
                last: last(failures).unwrap_or_default(),
                times: times(failures, &aggregate.runs, &ranks),
                error: failures.error.map_or(String::new(), |(_, error)| text::clipped(name(error), 120)),
                degraded_path: path(&strip, DEGRADED),
                failed_path: path(&strip, FAILED),
                strip: strip.into_iter().map(char::from).collect(),
            }
        };
        let mut listed = 0;
        let has_room = |row: &StripRow| {
            listed += row.times.len();
            listed - row.times.len() < MAX_TIMES
        };
        let rows: Vec<_> = edges.iter().take(MAX_ROWS).map(row).take_while(has_room).collect();
        let each = if cells < aggregate.runs.len() { "the worst of several runs" } else { "one run" };
        let ends = [aggregate.runs.iter().min()?[0], aggregate.runs.iter().max()?[0]].map(text::time);
        (!rows.is_empty()).then(|| Self {
            title: match edges.len() {
                all if all == rows.len() => "Failing edges".to_owned(),
                all => format!("The worst {} of {all} failing edges", rows.len()),
            },
            caption: format!("Each cell of a strip is {each}, from {} to {}.", ends[0], ends[1]),
            cells,
            ends,
            rows,
        })
    }

    pub fn table(&self) -> Table {
        let row = |row: &StripRow| {
            let [job, src, dest, strip, error] =
                [&row.job, &row.src, &row.dest, &row.strip, &row.error].map(Cell::text);
            [job, src, dest, Cell::count(row.runs), Cell::count(row.failed_tries), strip, error]
        };
        let columns = ["Job", "Source", "Destination", "Runs", "Failed tries", "History", "Last error"];
        Table::new(
            format!("{} (! failed, ~ degraded, oldest first)", self.title),
            columns,
            self.rows.iter().map(row),
        )
    }

    /// Draws the worst few edges, for outputs that cannot show a table with strips.
    pub fn figure(&self) -> Result<Figure, Error> {
        const LEFT: i32 = 430;
        const LENGTH: i32 = WIDTH - LEFT - 10;
        let rows = &self.rows[..self.rows.len().min(CHARTED_ROWS)];
        let bottom = 34 + 22 * rows.len() as i32;
        let x_of = |cell: usize| LEFT + LENGTH * cell as i32 / self.cells as i32;
        let svg = chart::draw(Layout::Wide, bottom + 26, |canvas| {
            let mut mark = |symbol: u8, [left, right]: [i32; 2], y: i32| {
                let (colour, half) = match symbol {
                    FAILED => (status_colour(Status::Fail), 8),
                    DEGRADED => (status_colour(Status::Warn), 4),
                    _ => (GRID, 2),
                };
                canvas.shade(
                    [(left, y - half), (right, y - half), (right, y + half), (left, y + half)],
                    colour,
                    1.0,
                );
            };
            let legend = [
                (FAILED, "failed", LEFT),
                (DEGRADED, "degraded", LEFT + 90),
                (CLEAN, "no failure seen", LEFT + 210),
            ];
            legend.iter().for_each(|(symbol, _, x)| mark(*symbol, [*x, x + 14], 14));
            for (row, y) in rows.iter().zip((44..).step_by(22)) {
                row.strip
                    .bytes()
                    .enumerate()
                    .for_each(|(cell, symbol)| mark(symbol, [x_of(cell), x_of(cell + 1) - 1], y));
            }
            legend.iter().for_each(|(_, meaning, x)| canvas.text(meaning, (x + 20, 14), Align::Left, INK));
            for (row, y) in rows.iter().zip((44..).step_by(22)) {
                let [src, dest] = [&row.src, &row.dest].map(|name| shorten(chart::host_name(name), 17));
                canvas.text(&shorten(&row.job, 17), (8, y), Align::Left, MUTED);
                canvas.text(&format!("{src} → {dest}"), (LEFT - 12, y), Align::Right, INK);
            }
            canvas.text(&self.ends[0], (LEFT, bottom + 12), Align::Left, MUTED);
            canvas.text(&self.ends[1], (LEFT + LENGTH, bottom + 12), Align::Right, MUTED);
        })?;
        let caption = format!("The worst {}. {}", text::count(rows.len(), "edge"), self.caption);
        Ok(Figure::only_as_file("Failing edges over time", caption, "network-edges", svg))
    }
}

/// Each run's position in the order of time.
fn ranks(runs: &[[Timestamp; 2]]) -> Vec<usize> {
    let mut order: Vec<_> = (0..runs.len()).collect();
    order.sort_by_key(|run| runs[*run]);
    let mut ranks = vec![0; runs.len()];
    order.into_iter().enumerate().for_each(|(rank, run)| ranks[run] = rank);
    ranks
}

/// Failures in two sweeps running are one stretch, since nothing was seen to work between them.
fn times(failures: &EdgeFailures, runs: &[[Timestamp; 2]], ranks: &[usize]) -> Vec<[i64; 2]> {
    const LONGEST_SWEEP_SECONDS: i64 = 300;
    let mut all = Vec::from_iter(failures.runs.iter().map(|(run, _, errors)| {
        let whole = runs[*run as usize].map(Timestamp::as_second);
        let is_sweep = whole[1] - whole[0] <= LONGEST_SWEEP_SECONDS;
        (ranks[*run as usize], is_sweep, errors.map_or(whole, |times| times.map(Timestamp::as_second)))
    }));
    all.sort_unstable();
    let stretches = all.chunk_by(|a, b| a.0 + 1 == b.0 && a.1 && b.1);
    stretches.map(|own| [own[0].2[0], own[own.len() - 1].2[1]]).collect()
}

fn path(strip: &[u8], symbol: u8) -> String {
    let mut path = String::new();
    let mut x = 0;
    for stretch in strip.chunk_by(|a, b| a == b) {
        if stretch[0] == symbol {
            let _ = write!(path, "M{x} 0h{}", stretch.len());
        }
        x += stretch.len();
    }
    path
}
