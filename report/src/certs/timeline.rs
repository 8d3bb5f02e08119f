//! How long each certificate has left.

use jiff::Timestamp;
use keelwatch_results::{certs::CertificateRecord, text::count};

use super::short_name;
use crate::{
    Error,
    chart::{self, Layout, status_colour},
    rows::Rows,
};

pub const MAX_ROWS: usize = 20;
const MAX_DAYS: f64 = 3_660.0;
const TICKS: [(f64, &str); 5] =
    [(0.0, "now"), (7.0, "7 d"), (30.0, "30 d"), (365.0, "1 y"), (3_650.0, "10 y")];

pub fn chart(urgent: &[&CertificateRecord], at: Timestamp, layout: Layout) -> Result<String, Error> {
    let shown = &urgent[..urgent.len().min(MAX_ROWS)];
    let left = |own: &CertificateRecord| match usize::try_from(own.days_left(at)) {
        _ if own.not_before > at => "not yet valid".to_owned(),
        Ok(days) => count(days, "day"),
        Err(_) => "expired".to_owned(),
    };
    let rows = Rows::new(layout, shown.iter().map(|own| [short_name(own), left(own)]));
    let x_of = |days: f64| rows.x(days.max(0.0).ln_1p() / MAX_DAYS.ln_1p());
    chart::draw(layout, rows.height(), |canvas| {
        let ticks = TICKS.map(|(days, label)| (x_of(days), label.to_owned()));
        rows.draw_frame(canvas, ticks, &format!("time left on {}", at.strftime("%Y-%m-%d")));
        for (row, own) in shown.iter().enumerate() {
            let end = (x_of(own.days_left(at) as f64), rows.y(row));
            canvas.line([(rows.left, end.1), end], status_colour(own.status), 2);
            canvas.marker(end, own.status);
        }
    })
}
