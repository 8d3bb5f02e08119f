//! When each step ran.

use jiff::Timestamp;
use keelwatch_results::{
    Status,
    stages::{StagesData, StepRecord, StepState},
    text,
};

use super::steps_by_stage;
use crate::{
    Error,
    chart::{self, Align, GRID, INK, MUTED, WIDTH, shorten, status_colour},
};

const MAX_ROWS: usize = 60;
const LEFT: i32 = 230;
const RIGHT: i32 = WIDTH - 170;
const ROW_HEIGHT: i32 = 22;

struct Bar {
    label: String,
    times: [Timestamp; 2],
    state: StepState,
}

/// Returns `None` if no step has started. A step that has not ended is drawn up to `as_of`.
pub fn chart(data: &StagesData, as_of: Timestamp) -> Result<Option<String>, Error> {
    let mut bars: Vec<_> = match data.steps.len() {
        ..=MAX_ROWS => data.steps.iter().filter_map(|step| Bar::of(step.label(), &[step], as_of)).collect(),
        _ => steps_by_stage(data)
            .iter()
            .filter_map(|(name, steps)| Bar::of(name.to_string(), steps, as_of))
            .collect(),
    };
    bars.sort_by(|a, b| (a.times[0], &a.label).cmp(&(b.times[0], &b.label)));
    bars.truncate(MAX_ROWS);
    let Some(first) = bars.first().map(|bar| bar.times[0]) else { return Ok(None) };
    let Some(last) = bars.iter().map(|bar| bar.times[1]).max() else { return Ok(None) };
    let since_first = |time: Timestamp| time.duration_since(first).as_millis() as i64;
    let span = since_first(last).max(4);
    let bottom = 8 + ROW_HEIGHT * bars.len() as i32;
    let x_of = |ms: i64| LEFT + (ms as f64 / span as f64 * f64::from(RIGHT - LEFT)) as i32;

    let svg = chart::draw(bottom + 46, |canvas| {
        for ms in (0..=4).map(|quarter| span / 4 * quarter) {
            canvas.line([(x_of(ms), 4), (x_of(ms), bottom)], GRID, 1);
            canvas.text(&text::duration(ms), (x_of(ms), bottom + 13), Align::Centre, MUTED);
        }
        canvas.text(
            &format!("time since {}", text::time(first)),
            (LEFT.midpoint(RIGHT), bottom + 35),
            Align::Centre,
            MUTED,
        );
        for (bar, y) in bars.iter().zip((8 + ROW_HEIGHT / 2..).step_by(ROW_HEIGHT as usize)) {
            let [from, to] = bar.times.map(since_first);
            let left = x_of(from);
            let right = x_of(to).max(x_of(from) + 2);
            canvas.text(&shorten(&bar.label, 30), (LEFT - 10, y), Align::Right, INK);
            canvas.shade(
                [(left, y - 6), (right, y - 6), (right, y + 6), (left, y + 6)],
                status_colour(bar.status()),
                1.0,
            );
            canvas.text(
                &format!("{}, {}", bar.state.as_str(), text::duration(to - from)),
                (RIGHT + 12, y),
                Align::Left,
                INK,
            );
        }
    });
    svg.map(Some)
}

impl Bar {
    fn of(label: String, steps: &[&StepRecord], as_of: Timestamp) -> Option<Self> {
        let from = steps.iter().filter_map(|step| step.started).min()?;
        let to =
            steps.iter().filter_map(|step| step.finished.or(step.started.map(|_| as_of))).max()?.max(from);
        let worst_first = [
            StepState::Failed,
            StepState::Running,
            StepState::Waiting,
            StepState::Pending,
            StepState::Succeeded,
        ];
        let state = worst_first.into_iter().find(|state| steps.iter().any(|step| step.state == *state));
        Some(Self { label, times: [from, to], state: state.unwrap_or(StepState::Undone) })
    }

    fn status(&self) -> Status {
        match self.state {
            StepState::Succeeded => Status::Pass,
            StepState::Failed => Status::Fail,
            StepState::Running | StepState::Waiting => Status::Warn,
            StepState::Pending | StepState::Undone => Status::Unknown,
        }
    }
}
