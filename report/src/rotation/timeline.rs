//! When each stage ran, and each host within it.

use jiff::Timestamp;
use keelwatch_results::{
    Status,
    rotation::{RotationData, StepTiming},
    text,
};

use crate::{
    Error,
    chart::{self, Align, GRID, INK, MUTED, WIDTH, host_name, shorten, status_colour},
};

const MAX_HOSTS_IN_A_STAGE: usize = 12;
const LEFT: i32 = 200;
const RIGHT: i32 = WIDTH - 160;
const ROW_HEIGHT: i32 = 20;

/// The axis is working time, since a rotation may wait days for its next approval.
pub fn chart(data: &RotationData, as_of: Timestamp) -> Result<Option<String>, Error> {
    let stages = data.steps.iter().filter(|step| step.host.is_none());
    let seconds = |from: Timestamp, to: Timestamp| to.duration_since(from).as_secs().max(0);
    let mut rows = Vec::new();
    let mut total = 0;
    for stage in stages {
        let mut hosts: Vec<_> =
            data.steps.iter().filter(|step| step.stage == stage.stage && step.host.is_some()).collect();
        hosts.sort_by_key(|step| (!step.failed, step.started));
        // A stage that was resumed has hosts from before its latest try.
        let first = hosts.iter().map(|step| step.started).fold(stage.started, Timestamp::min);
        let span = |step: &StepTiming, from| {
            [total + seconds(first, from), total + seconds(first, step.finished.unwrap_or(as_of))]
        };
        rows.push((stage, span(stage, first)));
        rows.extend(
            hosts.into_iter().take(MAX_HOSTS_IN_A_STAGE).map(|step| (step, span(step, step.started))),
        );
        total = span(stage, first)[1];
    }
    let total = rows.iter().map(|(_, [_, to])| *to).fold(total, i64::max).max(4);
    let bottom = 8 + ROW_HEIGHT * rows.len() as i32;
    let x_of = |at: i64| LEFT + (at as f64 / total as f64 * f64::from(RIGHT - LEFT)) as i32;
    let svg = chart::draw(bottom + 46, |canvas| {
        for at in (0..=4).map(|quarter| total / 4 * quarter) {
            canvas.line([(x_of(at), 4), (x_of(at), bottom)], GRID, 1);
            canvas.text(
                &if at == 0 { "0".to_owned() } else { text::duration(at * 1_000) },
                (x_of(at), bottom + 13),
                Align::Centre,
                MUTED,
            );
        }
        canvas.text("working time", (LEFT.midpoint(RIGHT), bottom + 35), Align::Centre, MUTED);
        for ((step, [from, to]), y) in rows.iter().zip((8 + ROW_HEIGHT / 2..).step_by(ROW_HEIGHT as usize)) {
            let (status, word) = match (step.failed, step.finished) {
                (true, _) => (Status::Fail, "failed, "),
                (_, None) => (Status::Warn, "in progress, "),
                _ => (Status::Pass, ""),
            };
            let (label, indent, half, ink) = match &step.host {
                Some(host) => (shorten(host_name(host), 22), 28, 3, MUTED),
                None => (step.stage.clone(), 8, 6, INK),
            };
            let left = x_of(*from);
            let right = x_of(*to).max(x_of(*from) + 2);
            canvas.text(&label, (indent, y), Align::Left, ink);
            canvas.shade(
                [(left, y - half), (right, y - half), (right, y + half), (left, y + half)],
                status_colour(status),
                1.0,
            );
            canvas.text(
                &format!("{word}{}", text::duration((to - from).max(1) * 1_000)),
                (RIGHT + 12, y),
                Align::Left,
                ink,
            );
        }
    });
    Ok(Some(svg?).filter(|_| !rows.is_empty()))
}
