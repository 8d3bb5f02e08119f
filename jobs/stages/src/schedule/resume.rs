//! What a run takes over from the previous run. The journal can mark a step as done, but can never approve
//! one.

use std::collections::{BTreeSet, HashMap, VecDeque};

use keelwatch_results::{
    Name,
    stages::{StageState, StepRecord, StepState, item_text},
};
use serde_json::Value;

use super::Progress;
use crate::Plan;

/// One stage in the journal.
#[derive(Debug, Clone, Default)]
pub struct Past {
    pub succeeded: bool,
    pub steps: Vec<StepRecord>,
}

pub fn progress<A>(plan: &Plan<A>, mut past: Vec<Past>, approved: &BTreeSet<String>) -> Vec<Progress> {
    let mut was_clean = vec![false; past.len()];
    for at in plan.in_order.iter().copied() {
        let followed_success = plan.needs[at].iter().all(|need| was_clean[*need]);
        // A report or clean-up stage that ran after a failure must run again after the retry.
        if plan.stages[at].always && !followed_success {
            past[at].succeeded = false;
            let finished = past[at].steps.iter_mut().filter(|step| step.state == StepState::Succeeded);
            finished.for_each(|step| step.state = StepState::Pending);
        }
        was_clean[at] = past[at].succeeded && followed_success;
    }
    // An approval is required again while any of the work that it guards is unfinished. Work behind a later
    // approval is not counted.
    let is_spent = |gate: usize| {
        let guarded = plan.downstream(gate, |at| !plan.stages[at].approval);
        let is_left =
            |at: &usize| !past[*at].succeeded && !plan.stages[*at].approval && !plan.stages[*at].always;
        past[gate].succeeded && !guarded.iter().any(is_left)
    };
    let asks = plan
        .stages
        .iter()
        .enumerate()
        .map(|(at, stage)| stage.approval && !approved.contains(stage.name.as_str()) && !is_spent(at));
    let asks: Vec<_> = asks.collect();
    let progress = |((past, needs_approval), needs): ((Past, bool), &Vec<usize>)| Progress {
        state: StageState::Pending,
        steps: past.steps,
        problem: None,
        deadline: None,
        is_done: past.succeeded,
        needs_approval,
        is_clean: false,
        blockers: needs.len(),
        unadmitted: VecDeque::new(),
        admitted: 0,
        failures: Vec::new(),
    };
    past.into_iter().zip(asks).zip(&plan.needs).map(progress).collect()
}

/// Gives the stage a step for each item. A step that succeeded is kept even if its item is gone, so that an
/// undo can find it.
pub fn match_steps(progress: &mut Progress, stage: &Name, items: Vec<Option<Value>>) {
    let key = |item: &Option<Value>| item.as_ref().map(item_text);
    let mut earlier: HashMap<_, _> = progress.steps.drain(..).map(|step| (key(&step.item), step)).collect();
    let step = |item| earlier.remove(&key(&item)).unwrap_or_else(|| StepRecord::new(stage, item));
    progress.steps = items.into_iter().map(step).collect();
    progress.unadmitted = (0..progress.steps.len())
        .filter(|index| progress.steps[*index].state != StepState::Succeeded)
        .collect();
    for step in progress
        .steps
        .iter_mut()
        .filter(|step| ![StepState::Succeeded, StepState::Running].contains(&step.state))
    {
        *step = StepRecord { tries: step.tries, ..StepRecord::new(stage, step.item.take()) };
    }

    let mut gone: Vec<_> = earlier.into_values().filter(|step| step.state == StepState::Succeeded).collect();
    gone.sort_by_key(|step| step.order);
    progress.steps.append(&mut gone);
    progress.failures = vec![0; progress.steps.len()];
}
