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
    chart::{self, Layout},
    rows::Rows,
};

pub const MAX_ROWS: usize = 60;

struct Bar {
    label: String,
    times: [Timestamp; 2],
    state: StepState,
}

/// A step that has not ended is drawn up to `as_of`.
pub fn chart(data: &StagesData, as_of: Timestamp, layout: Layout) -> Result<String, Error> {
    let mut bars: Vec<_> = match data.steps.len() {
        ..=MAX_ROWS => data.steps.iter().filter_map(|step| Bar::of(step.label(), &[step], as_of)).collect(),
        _ => steps_by_stage(data)
            .iter()
            .filter_map(|(name, steps)| Bar::of(name.to_string(), steps, as_of))
            .collect(),
    };
    bars.sort_by(|a, b| (a.times[0], &a.label).cmp(&(b.times[0], &b.label)));
    bars.truncate(MAX_ROWS);
    let first = bars.first().map_or(as_of, |bar| bar.times[0]);
    let since_first = |time: Timestamp| time.duration_since(first).as_millis() as i64;
    let total = bars.iter().map(|bar| since_first(bar.times[1])).fold(4, i64::max) as f64;
    let label = |bar: &Bar| {
        let [from, to] = bar.times.map(since_first);
        [bar.label.clone(), format!("{}, {}", bar.state.as_str(), text::duration(to - from))]
    };
    let rows = Rows::new(layout, bars.iter().map(label));
    chart::draw(layout, rows.height(), |canvas| {
        let ticks = rows.even_ticks(|share| chart::round_duration(total * share));
        rows.draw_frame(canvas, ticks, &format!("time since {}", text::time(first)));
        for (row, bar) in bars.iter().enumerate() {
            rows.draw_bar(canvas, row, bar.times.map(|time| since_first(time) as f64 / total), bar.status());
        }
    })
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
