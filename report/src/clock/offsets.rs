//! Each clock's offset, with its uncertainty as an error bar.

use keelwatch_results::clock::Limits;

use super::{ClockRow, ends, scale::Scale};
use crate::{
    Error,
    chart::{self, Align, GRID, INK, MUTED, WIDTH, shorten, status_colour},
};

const ROW_HEIGHT: i32 = 26;
const TOP: i32 = 26;
const NAME_CHARS: usize = 28;
const CHAR_WIDTH: i32 = 7;
const RIGHT: i32 = WIDTH - 150;

pub fn chart(rows: &[&ClockRow], limits: Option<Limits>) -> Result<String, Error> {
    let longest_name = rows.iter().map(|row| row.name.chars().count().min(NAME_CHARS)).max().unwrap_or(0);
    let left = 20 + CHAR_WIDTH * longest_name as i32;
    let bottom = TOP + ROW_HEIGHT * rows.len() as i32;
    let scale = Scale::new(rows.iter().flat_map(|row| ends(row.value)), limits, left, RIGHT);

    chart::draw(bottom + 48, |canvas| {
        for (x, label) in scale.ticks(54) {
            canvas.line([(x, TOP), (x, bottom)], if x == scale.pixel(0) { MUTED } else { GRID }, 1);
            canvas.text(&label, (x, bottom + 13), Align::Centre, MUTED);
        }
        for (x, status) in scale.limit_lines(limits) {
            canvas.dashed((x, TOP - 4), (x, bottom), status_colour(status));
            canvas.text(status.as_str(), (x, TOP - 14), Align::Centre, status_colour(status));
        }
        let title = "← behind  ·  offset from the API server, log scale  ·  ahead →";
        canvas.text(title, (scale.pixel(0), bottom + 36), Align::Centre, MUTED);

        for (row, y) in rows.iter().zip((TOP + ROW_HEIGHT / 2..).step_by(ROW_HEIGHT as usize)) {
            let [low, high] = ends(row.value).map(|ms| scale.pixel(ms));
            let colour = status_colour(row.status);
            canvas.text(&shorten(&row.name, NAME_CHARS), (left - 10, y), Align::Right, INK);
            canvas.line([(low, y), (high, y)], colour, 2);
            for x in [low, high] {
                canvas.line([(x, y - 5), (x, y + 5)], colour, 1);
            }
            canvas.marker((scale.pixel(row.value.offset_ms), y), row.status);
            canvas.text(
                &format!("{} {}", row.offset(), row.uncertainty()),
                (WIDTH - 4, y),
                Align::Right,
                INK,
            );
        }
    })
}
