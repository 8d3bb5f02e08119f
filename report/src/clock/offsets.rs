//! Each clock's offset, with its uncertainty as an error bar.

use keelwatch_results::clock::Limits;

use super::{ClockRow, ends, scale::Scale};
use crate::{
    Error,
    chart::{self, Align, Layout, status_colour},
    rows::Rows,
};

pub fn chart(clocks: &[&ClockRow], limits: Option<Limits>, layout: Layout) -> Result<String, Error> {
    let label =
        |clock: &&ClockRow| [clock.name.clone(), format!("{} {}", clock.offset(), clock.uncertainty())];
    let rows = Rows::new(layout, clocks.iter().map(label));
    let scale = Scale::new(clocks.iter().flat_map(|clock| ends(clock.value)), limits, rows.left, rows.right);

    chart::draw(layout, rows.height(), |canvas| {
        rows.draw_frame(canvas, scale.ticks(54), "← behind the API server  ·  log scale  ·  ahead →");
        for (x, status) in scale.limit_lines(limits) {
            canvas.dashed((x, rows.top() - 4), (x, rows.bottom()), status_colour(status));
            canvas.text(status.as_str(), (x, rows.top() - 14), Align::Centre, status_colour(status));
        }
        for (row, clock) in clocks.iter().enumerate() {
            let [low, high] = ends(clock.value).map(|ms| scale.pixel(ms));
            let (y, colour) = (rows.y(row), status_colour(clock.status));
            canvas.line([(low, y), (high, y)], colour, 2);
            for x in [low, high] {
                canvas.line([(x, y - 5), (x, y + 5)], colour, 1);
            }
            canvas.marker((scale.pixel(clock.value.offset_ms), y), clock.status);
        }
    })
}
