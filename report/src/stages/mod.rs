//! A stage plan's section of the report.

mod graph;
mod timeline;

use std::collections::HashMap;

pub use graph::mermaid;
use keelwatch_results::{
    Name, Run,
    stages::{RunState, StageRecord, StagesData, StepRecord, StepState},
    text,
};

use crate::{
    Error,
    section::{Cell, Figure, Section, Table},
};

/// A graph with more boxes than this is unreadable.
pub const MAX_DRAWN_STAGES: usize = 80;
const STEP_ROWS: usize = 2_000;

pub fn section(latest: &Run) -> Result<Section, Error> {
    let Some(data) = latest.data_of::<StagesData>() else { return Ok(Section::default()) };
    let mut figures = Vec::new();
    if (1..=MAX_DRAWN_STAGES).contains(&data.stages.len()) {
        let caption = "A stage starts when those above it have succeeded. A dashed line leads to one that runs after a failure too.";
        figures.push(Figure::drawn("Stages", caption, "stages-graph", |layout| graph::chart(&data, layout))?);
    }
    if data.steps.iter().any(|step| step.started.is_some()) {
        let mut caption = "Each bar runs from a step's first try to its end, waits included. In a large plan, a bar is a whole stage.".to_owned();
        let is_cut = data.stages.len() > timeline::MAX_ROWS;
        caption.extend(is_cut.then(|| {
            format!(" The first {} of {} stages are shown.", timeline::MAX_ROWS, data.stages.len())
        }));
        let draw = |layout| timeline::chart(&data, latest.finished, layout);
        figures.push(Figure::drawn("Timeline", caption, "stages-timeline", draw)?);
    }
    let done = data.steps.iter().filter(|step| step.state == StepState::Succeeded).count();
    let too_many = (data.stages.len() > MAX_DRAWN_STAGES)
        .then(|| "There are too many stages to draw as a graph.".to_owned());

    let mut steps: Vec<_> = data.steps.iter().collect();
    steps.sort_by_key(|step| step.state != StepState::Failed);
    let title = if steps.len() > STEP_ROWS {
        format!("The first {STEP_ROWS} of {} steps", steps.len())
    } else {
        "Steps".to_owned()
    };
    let steps = Table::new(
        title,
        ["Step", "State", "Tries", "Took", "Last error"],
        steps.into_iter().take(STEP_ROWS).map(step_row),
    );
    Ok(Section {
        headline: Some(format!("{done} of {} done", text::count(data.steps.len(), "step"))),
        notes: Vec::from_iter(too_many),
        summary: Some(format!(
            "The plan {} is {}, with the {} executor at parallelism {}",
            data.plan,
            state_in_words(&data),
            data.executor,
            data.parallelism
        )),
        figures,
        tables: vec![stage_table(&data), steps],
        ..Section::default()
    })
}

fn state_in_words(data: &StagesData) -> &'static str {
    match data.state {
        RunState::Succeeded => "done",
        RunState::Failed => "stopped by a failure",
        RunState::Waiting => "waiting for an approval",
        RunState::Undoing => "being undone",
        other => other.as_str(),
    }
}

pub fn stage_table(data: &StagesData) -> Table {
    let by_stage = steps_by_stage(data);
    let row = |stage: &StageRecord| {
        let steps = by_stage.get(&stage.name).map_or(&[][..], Vec::as_slice);
        let done = steps.iter().filter(|step| step.state == StepState::Succeeded).count();
        let share = if steps.is_empty() {
            Cell::default()
        } else {
            Cell::measure(done as i64, format!("{done}/{}", steps.len()))
        };
        let state = if stage.lacks_undo { "has no undo" } else { stage.state.as_str() };
        [Cell::text(stage.name.as_str()), Cell::text(state), share, took(steps)]
    };
    Table::new("Stages", ["Stage", "State", "Done", "Took"], data.stages.iter().map(row))
}

fn steps_by_stage(data: &StagesData) -> HashMap<&Name, Vec<&StepRecord>> {
    let mut by_stage: HashMap<_, Vec<_>> = HashMap::new();
    data.steps.iter().for_each(|step| by_stage.entry(&step.stage).or_default().push(step));
    by_stage
}

fn step_row(step: &StepRecord) -> [Cell; 5] {
    let error = Cell::text(step.error.clone().unwrap_or_default());
    [Cell::text(step.label()), Cell::text(step.state.as_str()), Cell::count(step.tries), took(&[step]), error]
}

fn took(steps: &[&StepRecord]) -> Cell {
    let span = steps
        .iter()
        .filter_map(|step| step.started)
        .min()
        .zip(steps.iter().filter_map(|step| step.finished).max());
    let ms = span.map(|(from, to)| to.duration_since(from).as_millis() as i64);
    ms.map_or(Cell::default(), |ms| Cell::measure(ms, text::duration(ms)))
}
