//! How long each stage took.

use jiff::Timestamp;
use keelwatch_results::{Status, rotation::RotationData, text};

use crate::{
    Error,
    chart::{self, Layout},
    rows::Rows,
};

/// The axis is working time, since a rotation may wait days for its next approval.
pub fn chart(data: &RotationData, as_of: Timestamp, layout: Layout) -> Result<String, Error> {
    let (mut bars, mut labels, mut total) = (Vec::new(), Vec::new(), 0);
    for stage in data.steps.iter().filter(|step| step.host.is_none()) {
        // A stage that was resumed has hosts from before its latest try.
        let own = data.steps.iter().filter(|step| step.stage == stage.stage);
        let first = own.map(|step| step.started).fold(stage.started, Timestamp::min);
        let seconds = stage.finished.unwrap_or(as_of).duration_since(first).as_secs().max(0);
        let (status, word) = match (stage.failed, stage.finished) {
            (true, _) => (Status::Fail, "failed, "),
            (_, None) => (Status::Warn, "unfinished, "),
            _ => (Status::Pass, ""),
        };
        labels.push([stage.stage.clone(), format!("{word}{}", text::duration(seconds.max(1) * 1_000))]);
        bars.push(([total, total + seconds], status));
        total += seconds;
    }
    let total = total.max(4) as f64;
    let rows = Rows::new(layout, labels);
    chart::draw(layout, rows.height(), |canvas| {
        rows.draw_frame(
            canvas,
            rows.even_ticks(|share| chart::round_duration(total * share * 1e3)),
            "working time",
        );
        for (row, (span, status)) in bars.into_iter().enumerate() {
            rows.draw_bar(canvas, row, span.map(|at| at as f64 / total), status);
        }
    })
}
