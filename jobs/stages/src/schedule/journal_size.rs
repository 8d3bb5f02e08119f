//! Refuses a list whose steps would not fit in the journal. Finished steps that are not stored run again after a restart.

use keelwatch_results::{MAX_RESULT_BYTES, stages::StepRecord};
use serde_json::Value;

use super::Scheduler;
use crate::Items;

/// The rest is left for errors, the stages and the findings.
const MAX_BYTES: usize = MAX_RESULT_BYTES / 10 * 9;
/// The record of a step that has finished, without its stage's name and its item.
const STEP_BYTES: usize = 270;
/// The indentation of an item's lines in the journal.
const INDENT_BYTES: usize = 12;

impl<A> Scheduler<'_, A> {
    /// Every stage that takes this list is counted, so the plan stops before it has done a part of the work.
    pub(super) fn overflow(&self, at: usize, items: &[Option<Value>]) -> Option<String> {
        // What the plan's file lists is limited when the file is read.
        if matches!(self.plan.stages[at].items, Items::None | Items::List(_)) {
            return None;
        }
        let item_bytes: usize = items.iter().flatten().map(stored_bytes).sum();
        let source = self.plan.source_of(at);
        let takes_the_list =
            |other: usize| other == at || source.is_some() && self.plan.source_of(other) == source;
        let bytes_of = |other: usize| {
            let each = STEP_BYTES + self.plan.stages[other].name.as_str().len();
            let steps = &self.stages[other].steps;
            match takes_the_list(other) {
                true => items.len() * each + item_bytes,
                false => steps.len() * each + steps.iter().map(values_bytes).sum::<usize>(),
            }
        };
        let total: usize = (0..self.stages.len()).map(bytes_of).sum();
        (total > MAX_BYTES).then(|| {
            format!(
                "{} has {} items, for which the plan's journal would need {} MiB of its {}: split the list between runs",
                self.plan.stages[at].name,
                items.len(),
                total.div_ceil(1 << 20),
                MAX_BYTES >> 20
            )
        })
    }
}

fn values_bytes(step: &StepRecord) -> usize {
    step.item.iter().chain(step.output.iter().flatten()).map(stored_bytes).sum()
}

fn stored_bytes(value: &Value) -> usize {
    format!("{value:#}").lines().map(|line| line.len() + INDENT_BYTES).sum()
}
