//! The frame of a chart that has a label, a bar and a value in each row.

use keelwatch_results::Status;

use crate::chart::{Align, CHAR_WIDTH, Canvas, GRID, INK, Layout, MUTED, shorten, status_colour};

const TOP: i32 = 24;
const MARGIN: i32 = 30;

/// On a phone, the label and the value go above the bar, which then has the whole width.
pub struct Rows {
    layout: Layout,
    labels: Vec<[String; 2]>,
    /// The ends of the bars' axis.
    pub left: i32,
    pub right: i32,
}

impl Rows {
    /// Each item is a row's label and its value.
    pub fn new(layout: Layout, labels: impl IntoIterator<Item = [String; 2]>) -> Self {
        const MOST_CHARS: [usize; 2] = [54, 24];
        let labels = Vec::from_iter(labels);
        let [label, value] = [0, 1].map(|part| {
            let longest = labels.iter().map(|row| row[part].chars().count()).max().unwrap_or(0);
            if layout == Layout::Wide { CHAR_WIDTH * longest.min(MOST_CHARS[part]) as i32 } else { 0 }
        });
        Self { layout, labels, left: MARGIN + label, right: layout.width() - MARGIN - value }
    }

    pub fn height(&self) -> i32 {
        self.bottom() + 46
    }

    pub fn top(&self) -> i32 {
        TOP
    }

    pub fn bottom(&self) -> i32 {
        TOP + self.row_height() * self.labels.len() as i32
    }

    /// The middle of a row's bar.
    pub fn y(&self, row: usize) -> i32 {
        TOP + self.row_height() * (row as i32 + 1) - 12
    }

    /// `share` is from 0 at the left to 1 at the right.
    pub fn x(&self, share: f64) -> i32 {
        self.left + (share.clamp(0.0, 1.0) * f64::from(self.right - self.left)) as i32
    }

    pub fn draw_frame(
        &self,
        canvas: &mut Canvas,
        ticks: impl IntoIterator<Item = (i32, String)>,
        title: &str,
    ) {
        for (x, label) in ticks {
            canvas.line([(x, TOP), (x, self.bottom())], GRID, 1);
            canvas.text(&label, (x, self.bottom() + 13), Align::Centre, MUTED);
        }
        canvas.text(title, (self.left.midpoint(self.right), self.bottom() + 35), Align::Centre, MUTED);
        for (row, [label, value]) in self.labels.iter().enumerate() {
            let (y, width) = (self.y(row), self.layout.width());
            if self.layout == Layout::Wide {
                let room = (self.left - MARGIN) / CHAR_WIDTH;
                canvas.text(&shorten(label, room as usize), (self.left - 14, y), Align::Right, INK);
                canvas.text(value, (self.right + 16, y), Align::Left, INK);
            } else {
                let room = (width / CHAR_WIDTH) as usize - value.chars().count().min(30);
                canvas.text(&shorten(label, room), (2, y - 16), Align::Left, INK);
                canvas.text(value, (width - 2, y - 16), Align::Right, INK);
            }
        }
    }

    /// A bar is never too short to see.
    pub fn draw_bar(&self, canvas: &mut Canvas, row: usize, shares: [f64; 2], status: Status) {
        let [left, right] = shares.map(|share| self.x(share));
        let (right, y) = (right.max(left + 2), self.y(row));
        canvas.shade(
            [(left, y - 6), (right, y - 6), (right, y + 6), (left, y + 6)],
            status_colour(status),
            1.0,
        );
    }

    /// Evenly spaced ticks, which `label` names by their share of the axis.
    pub fn even_ticks(&self, label: impl Fn(f64) -> String) -> Vec<(i32, String)> {
        let parts = if self.layout == Layout::Wide { 4 } else { 2 };
        (0..=parts)
            .map(|part| f64::from(part) / f64::from(parts))
            .map(|share| (self.x(share), label(share)))
            .collect()
    }

    fn row_height(&self) -> i32 {
        if self.layout == Layout::Wide { 24 } else { 38 }
    }
}
