//! A kind's stages as a plan of typed steps for the stage runner.

use std::{num::NonZeroUsize, time::Duration};

use keelwatch_results::{Name, rotation::HostRole};
use keelwatch_stages::{Action, Items, Plan};

use crate::{Error, Kind, Request, Stage, Targets};

/// Every step has deadlines of its own, and a stage has as many steps as the cluster has hosts.
const STAGE_TIME: Duration = Duration::from_secs(14 * 86_400);

/// One part of a stage.
#[derive(Clone)]
pub struct Step<K: Kind> {
    pub stage: &'static Stage<K>,
    pub part: StagePart,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StagePart {
    /// Checks the gate, and prepares.
    Enter,
    /// Lists the targets for the `Change` that follows.
    List(TargetGroup),
    Change(TargetGroup),
    /// Makes the change if its target is the cluster, verifies, finishes, and records the stage as done.
    Leave,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TargetGroup {
    Hosts(HostRole),
    Workloads,
}

/// One chain of the stages after `done`. With `--host`, it ends with the first stage of hosts.
pub fn plan<K: Kind>(done: Option<K::StageName>, request: &Request<K>) -> Result<Plan<Step<K>>, Error> {
    let mut chain: Vec<keelwatch_stages::Stage<Step<K>>> = Vec::new();
    for stage in Stage::<K>::between(done, request.until) {
        let groups: &[_] = match stage.targets {
            Targets::Cluster => &[],
            Targets::Hosts => {
                &[TargetGroup::Hosts(HostRole::ControlPlane), TargetGroup::Hosts(HostRole::Worker)]
            }
            Targets::Workloads => &[TargetGroup::Workloads],
        };
        let on_targets = groups.iter().flat_map(|group| [StagePart::List(*group), StagePart::Change(*group)]);
        for part in [StagePart::Enter].into_iter().chain(on_targets).chain([StagePart::Leave]) {
            let step = Step { stage, part };
            let previous = chain.last().map(|previous| previous.name.to_string());
            let mut link = keelwatch_stages::Stage::new(step.name(), Action::Run(step));
            if let (StagePart::Change(group), Some(list)) = (part, &previous) {
                link.items = Items::OutputOf(list.clone());
                link.parallelism = Some(group.parallelism(request));
            }
            link.depends = Vec::from_iter(previous);
            link.timeout = STAGE_TIME;
            chain.push(link);
        }
        if stage.targets == Targets::Hosts && request.only_host.is_some() {
            break;
        }
    }
    let slots = request.parallel_workers.max(request.parallel_workloads);
    Plan::new(Name::resembling("rotation"), slots, chain).map_err(|error| Error::Refused(error.to_string()))
}

impl<K: Kind> Step<K> {
    /// For the log and the progress line.
    fn name(&self) -> Name {
        let stage = self.stage.name;
        Name::resembling(&match self.part {
            StagePart::Enter => format!("{stage}-gate"),
            StagePart::List(group) => format!("{stage}-list-{}", group.as_str()),
            StagePart::Change(group) => format!("{stage}-on-{}", group.as_str()),
            StagePart::Leave => stage.to_string(),
        })
    }
}

impl TargetGroup {
    fn as_str(self) -> &'static str {
        match self {
            Self::Hosts(role) => role.as_str(),
            Self::Workloads => "workloads",
        }
    }

    fn parallelism<K: Kind>(self, request: &Request<K>) -> NonZeroUsize {
        match self {
            Self::Hosts(HostRole::ControlPlane) => NonZeroUsize::MIN,
            Self::Hosts(HostRole::Worker) => request.parallel_workers,
            Self::Workloads => request.parallel_workloads,
        }
    }
}
