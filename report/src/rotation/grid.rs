//! Where a rotation stands: each stage, and each host in the stages that go from host to host.

use std::collections::HashMap;

use keelwatch_results::{
    rotation::{RotationData, StepTiming},
    text,
};
use serde::Serialize;

#[derive(Serialize)]
pub struct Grid {
    stages: Vec<(String, Progress)>,
    /// The stages that go from host to host.
    columns: Vec<String>,
    hosts: Vec<(String, Vec<Progress>)>,
    left: Option<String>,
    next_command: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Progress {
    Done,
    Begun,
    Failed,
    Left,
    /// The stage is over, and the host had no part in it.
    Skipped,
}

impl Grid {
    /// Returns `None` if no stage has begun.
    pub fn of(data: &RotationData) -> Option<Self> {
        let steps =
            HashMap::<_, _>::from_iter(data.steps.iter().map(|it| ((&*it.stage, it.host.as_deref()), it)));
        let left = data.progress.as_ref().map_or(&[][..], |progress| &progress.stages_left);
        let is_left = |stage: &str| left.iter().any(|it| it.stage == stage);
        let mut names =
            Vec::from_iter(data.steps.iter().map(|step| &*step.stage).filter(|stage| !is_left(stage)));
        names.dedup();
        names.extend(left.iter().map(|it| &*it.stage));

        let of_stage = |stage: &str| match steps.get(&(stage, None)).map(|step| Progress::of(step)) {
            // A stage that finished is left again if a later one sent the rotation back.
            Some(Progress::Done) if is_left(stage) => Progress::Left,
            Some(progress) => progress,
            None if is_left(stage) => Progress::Left,
            None => Progress::Begun,
        };
        let has_hosts = |stage: &&str| {
            left.iter().any(|it| it.stage == *stage && it.on_hosts)
                || data.steps.iter().any(|step| step.stage == *stage && step.host.is_some())
        };
        let columns = Vec::from_iter(names.iter().copied().filter(has_hosts));
        let of_host = |host: &str, stage: &str| match steps.get(&(stage, Some(host))) {
            Some(step) => Progress::of(step),
            None if of_stage(stage) == Progress::Done => Progress::Skipped,
            None => Progress::Left,
        };
        let hosts = data.hosts.iter().filter(|_| !columns.is_empty());
        let hosts = hosts.map(|host| {
            (host.name.clone(), columns.iter().map(|stage| of_host(&host.name, stage)).collect())
        });
        let mut grid = Self {
            stages: names.iter().map(|stage| ((*stage).to_owned(), of_stage(stage))).collect(),
            hosts: hosts.collect(),
            columns: columns.into_iter().map(str::to_owned).collect(),
            left: None,
            next_command: data.progress.as_ref().and_then(|progress| progress.next_command.clone()),
        };
        grid.left = grid.what_is_left();
        (!data.steps.is_empty()).then_some(grid)
    }

    fn what_is_left(&self) -> Option<String> {
        let mut left =
            self.stages.iter().filter(|(_, progress)| *progress != Progress::Done).map(|(name, _)| name);
        let next = left.next()?;
        let hosts = self.columns.iter().position(|name| name == next).map_or(String::new(), |column| {
            let waiting = self.hosts.iter().filter(|(_, row)| row[column] != Progress::Done).count();
            format!(" on {waiting} of {}", text::count(self.hosts.len(), "host"))
        });
        let later = Some(left.count())
            .filter(|count| *count > 0)
            .map(|count| format!(", then {}", text::count(count, "more stage")));
        Some(format!("{next}{hosts}{}", later.unwrap_or_default()))
    }
}

impl Progress {
    fn of(step: &StepTiming) -> Self {
        match step.finished {
            _ if step.failed => Self::Failed,
            Some(_) => Self::Done,
            None => Self::Begun,
        }
    }
}
