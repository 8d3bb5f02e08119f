//! Offsets over time: the range of all nodes, and a line for each of the few nodes with the largest offsets.

use std::{cmp::Reverse, collections::BTreeMap};

use jiff::Timestamp;
use keelwatch_results::{
    Day, Name, Run,
    clock::{ClockData, Limits, OFFSETS, Offset},
};

use super::{ends, scale::Scale};
use crate::{
    Error,
    chart::{self, Align, Canvas, GRID, INK, Layout, MUTED, SERIES, shorten, status_colour},
};

const LEFT: i32 = 64;
const TOP: i32 = 10;
const BOTTOM: i32 = 270;
/// Runs closer together than this many pixels are drawn as one, by their worst value.
const COLUMN: i32 = 3;
/// With more points than this, dots and error bars would hide the lines.
const MAX_DOTS: usize = 60;
const NODES_KEPT: usize = 8;

#[derive(Default)]
pub struct Trend(BTreeMap<(Timestamp, Name), Digest>);

impl Trend {
    pub fn add(&mut self, run: &Run) {
        self.0.extend(Digest::of(run).map(|digest| ((run.started, run.run.clone()), digest)));
    }

    /// For a day whose runs were pruned.
    pub fn add_day(&mut self, day: &Day) {
        let digest = day.figures.get(OFFSETS).map(|range| Digest { range: *range, furthest: Vec::new() });
        self.0.extend(digest.map(|digest| ((day.between[1], Name::resembling("day")), digest)));
    }

    pub fn has_two_times(&self) -> bool {
        self.0.len() > 1
    }

    pub fn chart(&self, limits: Option<Limits>, layout: Layout) -> Result<String, Error> {
        chart(&Vec::from_iter(self.0.iter().map(|((started, _), digest)| (*started, digest))), limits, layout)
    }
}

/// What the chart needs of one run.
struct Digest {
    range: [i64; 2],
    furthest: Vec<(String, Offset)>,
}

impl Digest {
    fn of(run: &Run) -> Option<Self> {
        let mut nodes = run.data_of::<ClockData>()?.nodes;
        let offsets = || nodes.iter().map(|node| node.offset.offset_ms);
        let range = [offsets().min()?, offsets().max()?];
        nodes.sort_by_key(|node| Reverse(certain_distance(node.offset)));
        // This avoids `into_iter`, whose `collect` would keep the capacity for all nodes in every run.
        let furthest = nodes.iter().take(NODES_KEPT).map(|node| (node.name.clone(), node.offset)).collect();
        Some(Self { range, furthest })
    }
}

/// Ranks a small, exact offset above a large one that is only uncertainty.
fn certain_distance(offset: Offset) -> i64 {
    offset.offset_ms.saturating_abs().saturating_sub(offset.uncertainty_ms)
}

fn right(layout: Layout) -> i32 {
    layout.width() - if layout == Layout::Wide { 190 } else { 40 }
}

fn chart(runs: &[(Timestamp, &Digest)], limits: Option<Limits>, layout: Layout) -> Result<String, Error> {
    let [first, last] =
        [runs.first(), runs.last()].map(|run| run.map_or(Timestamp::UNIX_EPOCH, |(time, _)| *time));
    let seconds = (last.as_second() - first.as_second()).max(1);
    let x_of = |time: Timestamp| {
        let pixels = (time.as_second() - first.as_second()) * i64::from(right(layout) - LEFT) / seconds;
        LEFT + pixels as i32 / COLUMN * COLUMN
    };
    let columns: Vec<_> = runs.iter().map(|(time, digest)| (x_of(*time), *digest)).collect();
    let extremes = runs
        .iter()
        .flat_map(|(_, digest)| digest.furthest.iter().flat_map(|(_, own)| ends(*own)).chain(digest.range));
    let scale = Scale::new(extremes, limits, BOTTOM, TOP);

    chart::draw(layout, BOTTOM + if layout == Layout::Wide { 46 } else { 112 }, |canvas| {
        draw_axes(canvas, &scale, limits, (first, seconds), layout);
        draw_range(canvas, &scale, &columns, layout);
        draw_nodes(canvas, &scale, &columns, layout);
    })
}

fn draw_axes(
    canvas: &mut Canvas,
    scale: &Scale,
    limits: Option<Limits>,
    (first, seconds): (Timestamp, i64),
    layout: Layout,
) {
    let right = right(layout);
    for (y, label) in scale.ticks(20) {
        canvas.line([(LEFT, y), (right, y)], if y == scale.pixel(0) { MUTED } else { GRID }, 1);
        canvas.text(&label, (LEFT - 10, y), Align::Right, MUTED);
    }
    for (y, status) in scale.limit_lines(limits) {
        canvas.dashed((LEFT, y), (right, y), status_colour(status));
        canvas.text(status.as_str(), (right + 8, y), Align::Left, status_colour(status));
    }
    let format = match seconds {
        0..1_200 => "%H:%M:%S",
        1_200..2_600_000 => "%b %d %H:%M",
        _ => "%Y-%m-%d",
    };
    let steps = seconds.min(if layout == Layout::Wide { 4 } else { 2 });
    for step in 0..=steps {
        let x = LEFT + (i64::from(right - LEFT) * step / steps) as i32;
        let time = Timestamp::from_second(first.as_second() + seconds * step / steps).unwrap_or(first);
        canvas.line([(x, BOTTOM), (x, BOTTOM + 5)], MUTED, 1);
        canvas.text(&time.strftime(format).to_string(), (x, BOTTOM + 16), Align::Centre, MUTED);
    }
    canvas.text("start of run, UTC", (LEFT.midpoint(right), BOTTOM + 37), Align::Centre, MUTED);
}

fn draw_range(canvas: &mut Canvas, scale: &Scale, columns: &[(i32, &Digest)], layout: Layout) {
    let mut ranges = BTreeMap::new();
    for (x, digest) in columns {
        let [low, high] = ranges.entry(*x).or_insert(digest.range);
        *low = digest.range[0].min(*low);
        *high = digest.range[1].max(*high);
    }
    let upper = ranges.iter().map(|(x, [_, high])| (*x, scale.pixel(*high)));
    let lower = ranges.iter().rev().map(|(x, [low, _])| (*x, scale.pixel(*low)));
    canvas.shade(upper.chain(lower).collect::<Vec<_>>(), MUTED, 0.15);

    let (x, y) = legend_entry(canvas, layout, 0, "all nodes");
    canvas.shade([(x, y - 5), (x + 14, y - 5), (x + 14, y + 5), (x, y + 5)], MUTED, 0.15);
}

fn draw_nodes(canvas: &mut Canvas, scale: &Scale, columns: &[(i32, &Digest)], layout: Layout) {
    let mut nodes: BTreeMap<&str, BTreeMap<i32, Offset>> = BTreeMap::new();
    for (x, digest) in columns {
        for (name, offset) in &digest.furthest {
            let worst = nodes.entry(name).or_default().entry(*x).or_insert(*offset);
            *worst = std::cmp::max_by_key(*worst, *offset, |offset| certain_distance(*offset));
        }
    }
    let mut nodes: Vec<_> = nodes.into_iter().collect();
    nodes.sort_by_key(|(_, points)| Reverse(points.values().copied().map(certain_distance).max()));
    let of_runs = columns.iter().filter(|(_, digest)| !digest.furthest.is_empty());
    let mut all_columns: Vec<_> = of_runs.map(|(x, _)| *x).collect();
    all_columns.dedup();

    for (index, ((name, points), colour)) in nodes.iter().zip(SERIES).enumerate().rev() {
        // A line is broken where the node was not among the furthest, or was not measured.
        for stretch in all_columns.split(|x| !points.contains_key(x)).filter(|stretch| !stretch.is_empty()) {
            let line: Vec<_> = stretch.iter().map(|x| (*x, scale.pixel(points[x].offset_ms))).collect();
            if line.len() == 1 || all_columns.len() <= MAX_DOTS {
                for (x, y) in &line {
                    canvas.line(ends(points[x]).map(|ms| (*x, scale.pixel(ms))), colour, 1);
                    canvas.dot((*x, *y), 3, colour);
                }
            }
            canvas.line(line, colour, 2);
        }
        let (x, y) = legend_entry(canvas, layout, index as i32 + 1, name);
        canvas.line([(x, y), (x + 14, y)], colour, 3);
    }
}

/// Writes the label, and returns where its sample goes.
fn legend_entry(canvas: &mut Canvas, layout: Layout, index: i32, label: &str) -> (i32, i32) {
    let (x, y) = match layout {
        Layout::Wide => (right(layout) + 48, TOP + 8 + 20 * index),
        Layout::Phone => (20 + index % 2 * 165, BOTTOM + 60 + 20 * (index / 2)),
    };
    canvas.text(&shorten(chart::host_name(label), 16), (x + 20, y), Align::Left, INK);
    (x, y)
}
