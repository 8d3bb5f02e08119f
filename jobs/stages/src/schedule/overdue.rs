//! Builds the message for a missed deadline: what each step waited for, and which steps held the slots.

use std::collections::HashSet;

use keelwatch_results::{
    stages::{StepRecord, StepState},
    text::{self, some_of},
};

use super::Scheduler;
use crate::Action;

impl<A> Scheduler<'_, A> {
    pub(super) fn overdue(&self, at: usize) -> String {
        let stage = &self.plan.stages[at];
        let steps = &self.stages[at].steps;
        let queued: HashSet<_> =
            self.queue.iter().filter(|(stage, _)| *stage == at).map(|(_, index)| *index).collect();
        let labels = |is_meant: &dyn Fn(&StepRecord, bool) -> bool| {
            let meant =
                steps.iter().enumerate().filter(|(index, step)| is_meant(step, queued.contains(index)));
            meant.map(|(_, step)| step.label()).collect::<Vec<_>>()
        };
        let awaited = if matches!(stage.action, Action::Until(..)) {
            "waited for `until` to succeed"
        } else {
            "waited to be retried"
        };
        let groups = [
            (labels(&|step, _| step.state == StepState::Running), "had not finished"),
            (labels(&|_, is_queued| is_queued), "waited for a slot"),
            (labels(&|step, is_queued| step.state == StepState::Waiting && !is_queued), awaited),
            (
                labels(&|step, is_queued| step.state == StepState::Pending && !is_queued),
                "waited for earlier items",
            ),
        ];
        let groups = groups.iter().filter(|(labels, _)| !labels.is_empty());
        let mut waits: Vec<_> = groups.map(|(labels, what)| format!("{} {what}", some_of(labels))).collect();
        if waits.is_empty() {
            waits.push("it waited for the list of nodes".to_owned());
        }
        waits.extend(
            steps
                .iter()
                .find_map(|step| Some(format!("the last try of {}: {}", step.label(), step.error.as_ref()?))),
        );

        let holders: Vec<_> = self.running().map(|id| self.step(id).label()).collect();
        let slots = match (holders.len(), self.plan.parallelism) {
            (0, _) => "No slot was held".to_owned(),
            (held, limit) => format!("Slots held: {held} of {limit}, by {}", some_of(&holders)),
        };
        let timeout = text::duration(stage.timeout.as_millis() as i64);
        format!("{} passed its deadline of {timeout}: {}. {slots}", stage.name, waits.join("; "))
    }
}
