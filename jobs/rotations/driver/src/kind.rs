//! What a kind of rotation gives the driver: a list of stages, and the code that carries them out.

use std::fmt::{Debug, Display};

use jiff::Timestamp;
use keelwatch_results::{Outcome, rotation::RotationData};
use serde::{Serialize, de::DeserializeOwned};

use crate::{Decision, Error, Record, Request, Rotation, RotationStore};

/// The target of a change that is made once, and the subject of a rotation's findings.
pub const CLUSTER: &str = "cluster";

/// A kind's runbook and decisions. It does no I/O.
pub trait Kind: Clone + 'static {
    /// It is stored in the record, so that no kind continues another's rotation.
    const NAME: &'static str;
    /// The first stage must call `Rotation::create_record`. The keys are deleted after the last.
    const STAGES: &'static [Stage<Self>];
    /// If this is false, the record lists only the control plane, and a worker that is down stops nothing.
    const CHANGES_WORKERS: bool = true;

    /// Its order must be that of `STAGES`.
    type StageName: Copy + Ord + Debug + Display + Serialize + DeserializeOwned;
    type Check: Copy;
    type Change: Copy;
    /// What the record holds about the old and the new credential. It must hold no key.
    type Credentials: Clone + Serialize + DeserializeOwned;

    /// Where a run stops unless it is told to go further.
    fn default_until() -> Self::StageName {
        Stage::<Self>::last().name
    }

    /// Swaps the old and the new credential for a rollback, and returns the last stage that then counts as done.
    fn turn_back(record: &mut Record<Self>, now: Timestamp) -> Result<Self::StageName, Error>;

    /// Adds the credentials, and what people must do at this point, to a result.
    fn describe(record: &Record<Self>, data: &mut RotationData);

    /// More keys for the record's ConfigMap, which audits and people read.
    fn published(_credentials: &Self::Credentials) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

/// One stage of a runbook. The fields are in the order in which they run, and all must be safe to repeat.
pub struct Stage<K: Kind> {
    pub name: K::StageName,
    /// What must be observed before anything is changed.
    pub gate: &'static [K::Check],
    /// Changes made once, before the targets.
    pub prepare: &'static [K::Change],
    pub targets: Targets,
    /// The change made to each target.
    pub change: K::Change,
    /// What must be observed afterwards.
    pub verify: &'static [K::Check],
    /// Changes made once, after the targets have been verified.
    pub finish: &'static [K::Change],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Targets {
    Cluster,
    /// Control-plane hosts one at a time, then workers. The record tracks each host.
    Hosts,
    /// Those that `Actions::workloads` lists.
    Workloads,
}

/// A kind's I/O.
pub trait Actions<K: Kind> {
    /// Refuses whatever can be refused, before anything is created. It must change nothing.
    fn validate(
        &self,
        rotation: &Rotation<K>,
        decision: &Decision,
    ) -> impl Future<Output = Result<(), Error>>;

    /// Called under the lock before an existing rotation continues. Its last runner may have been killed.
    fn resume(&self, rotation: &Rotation<K>) -> impl Future<Output = Result<(), Error>>;

    fn check(&self, rotation: &Rotation<K>, check: K::Check) -> impl Future<Output = Result<(), Error>>;

    /// `target` is a node's name, a workload's subject, or `CLUSTER`.
    fn change(
        &self,
        rotation: &Rotation<K>,
        change: K::Change,
        target: &str,
    ) -> impl Future<Output = Result<(), Error>>;

    /// The subjects of the workloads that the current stage must change.
    fn workloads(&self, rotation: &Rotation<K>) -> impl Future<Output = Result<Vec<String>, Error>>;

    /// The hosts to change last among those of their role, in order, such as leaders.
    fn last_hosts(&self) -> impl Future<Output = Vec<String>>;
}

/// `rotate plan`: what a rotation would do, and what would stop it. It changes nothing.
pub trait Plans<K: Kind> {
    /// Covers the stages after those that `record` has done, up to the one that `request` asks for.
    fn forecast(
        &self,
        store: &RotationStore,
        record: Option<&Record<K>>,
        request: &Request<K>,
        with_hosts: bool,
    ) -> impl Future<Output = Result<Outcome, Error>>;
}

impl<K: Kind> Stage<K> {
    pub fn first() -> &'static Self {
        &K::STAGES[0]
    }

    pub fn last() -> &'static Self {
        &K::STAGES[K::STAGES.len() - 1]
    }

    /// The stages after `done`, up to and including `until`.
    pub fn between(done: Option<K::StageName>, until: K::StageName) -> impl Iterator<Item = &'static Self> {
        K::STAGES.iter().filter(move |stage| Some(stage.name) > done && stage.name <= until)
    }

    pub(crate) fn before(name: K::StageName) -> Option<K::StageName> {
        K::STAGES.iter().map(|stage| stage.name).rfind(|earlier| *earlier < name)
    }

    /// StarlingX's name for this stage, if it has states of its own.
    pub(crate) fn phase(&self) -> Option<String> {
        (self.targets != Targets::Cluster).then(|| self.name.to_string().replace("hosts-", "host-"))
    }
}
