//! An undo is also a plan: the finished steps in reverse order, one at a time.

use std::{cmp::Reverse, collections::HashMap, num::NonZeroUsize};

use keelwatch_results::stages::{StageKind, StageState, StagesData, StepRecord, StepState};

use crate::{
    Action, Items, Plan, Stage,
    schedule::{Past, Progress},
};

pub struct Undo<A> {
    pub plan: Plan<A>,
    /// For each of its stages, the positions in the journal of the steps that it undoes.
    steps: Vec<Vec<usize>>,
}

impl<A: Clone> Undo<A> {
    pub fn of(plan: &Plan<A>, journal: &StagesData) -> Self {
        let by_name: HashMap<_, _> = plan.stages.iter().map(|stage| (&stage.name, stage)).collect();
        let is_undone = |at: &usize| {
            journal.steps[*at].state == StepState::Succeeded
                && by_name.contains_key(&journal.steps[*at].stage)
        };
        let mut finished: Vec<_> = (0..journal.steps.len()).filter(is_undone).collect();
        finished.sort_by_key(|at| Reverse(journal.steps[*at].order));
        let steps: Vec<_> = finished
            .chunk_by(|a, b| journal.steps[*a].stage == journal.steps[*b].stage)
            .map(<[_]>::to_vec)
            .collect();

        let stage = |steps: &Vec<usize>| {
            let done = by_name[&journal.steps[steps[0]].stage];
            let items: Option<Vec<_>> = steps.iter().map(|at| journal.steps[*at].item.clone()).collect();
            Stage {
                items: items.map_or(Items::None, Items::List),
                parallelism: NonZeroUsize::new(1),
                retries: done.retries,
                backoff: done.backoff,
                // Steps that ran in parallel now run one after another, so each step gets the stage's whole
                // timeout.
                try_timeout: Some(done.timeout),
                timeout: done.timeout.saturating_mul(steps.len() as u32),
                ..Stage::new(done.name.clone(), done.undo.clone().map_or(Action::Barrier, Action::Run))
            }
        };
        let needs = (0..steps.len()).map(|at| Vec::from_iter(at.checked_sub(1))).collect();
        Self {
            plan: Plan::linked(
                plan.name.clone(),
                NonZeroUsize::MIN,
                steps.iter().map(stage).collect(),
                needs,
            ),
            steps,
        }
    }

    /// The count of tries continues, because a Job's name contains that number.
    pub fn past(&self, journal: &StagesData) -> Vec<Past> {
        let fresh = |step: &StepRecord| StepRecord {
            tries: step.tries,
            ..StepRecord::new(&step.stage, step.item.clone())
        };
        self.steps
            .iter()
            .map(|steps| Past {
                succeeded: false,
                steps: steps.iter().map(|at| fresh(&journal.steps[*at])).collect(),
            })
            .collect()
    }

    pub fn write_into(&self, journal: &mut StagesData, progress: &[Progress]) {
        let positions: HashMap<_, _> =
            journal.stages.iter().enumerate().map(|(at, stage)| (stage.name.clone(), at)).collect();
        // No stage may be skipped as done on a later run. Its steps say what is left to do.
        journal.stages.iter_mut().for_each(|stage| (stage.state, stage.problem) = (StageState::Undone, None));
        for ((steps, progress), stage) in self.steps.iter().zip(progress).zip(&self.plan.stages) {
            for (at, undoing) in steps.iter().zip(&progress.steps) {
                let step = &mut journal.steps[*at];
                step.tries = undoing.tries;
                step.error = undoing.error.clone();
                if undoing.state == StepState::Succeeded || progress.state == StageState::Succeeded {
                    step.state = StepState::Undone;
                    step.output = None;
                }
            }
            let record = &mut journal.stages[positions[&stage.name]];
            record.lacks_undo = record.kind == StageKind::Run
                && matches!(stage.action, Action::Barrier)
                && progress.state == StageState::Succeeded;
            if progress.state != StageState::Succeeded && record.problem.is_none() {
                record.state =
                    if progress.problem.is_some() { StageState::Failed } else { StageState::Pending };
                record.problem = progress.problem.clone();
                record.problem.iter_mut().for_each(|problem| problem.message.insert_str(0, "the undo of "));
            }
        }
    }
}
