//! Where a rotation stands. The record only says what to try next: the gates check whether that is safe.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelwatch_kube::Node;
use keelwatch_results::rotation::{HostRole, RotationState, StepTiming};
use serde::{Deserialize, Serialize};

use crate::{Error, Kind, Stage};

pub const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Record<K: Kind> {
    pub version: u32,
    /// Records from 0.1.0 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    pub id: String,
    pub state: RotationState,
    /// The last stage that has finished.
    pub done: K::StageName,
    pub rollback: bool,
    #[serde(flatten)]
    pub credentials: K::Credentials,
    pub hosts: BTreeMap<String, HostRecord<K>>,
    pub steps: Vec<StepTiming>,
    pub failure: Option<String>,
    /// Pods that keelwatch cannot restart, each with the reason.
    pub blockers: Vec<String>,
    pub notes: Vec<String>,
    /// A runner has begun a stage and has not stopped on purpose. Only its Lease shows whether it is still alive.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_running: bool,
    /// The last runner's `--until` and `Request::flags`, for the command that continues the rotation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<K::StageName>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct HostRecord<K: Kind> {
    pub uid: String,
    pub role: HostRole,
    pub done: Option<K::StageName>,
    /// The furthest stage that may have changed the host.
    pub tried: Option<K::StageName>,
    pub state: Option<RotationState>,
    pub effective_id: Option<String>,
}

impl<K: Kind> Record<K> {
    pub fn new(id: &str, credentials: K::Credentials, nodes: &[Node]) -> Self {
        Self {
            version: VERSION,
            kind: Some(K::NAME.to_owned()),
            id: id.to_owned(),
            state: RotationState::Started,
            done: Stage::<K>::first().name,
            rollback: false,
            credentials,
            hosts: nodes.iter().map(|node| (node.name().to_owned(), HostRecord::of(node))).collect(),
            steps: Vec::new(),
            failure: None,
            blockers: Vec::new(),
            notes: Vec::new(),
            is_running: false,
            until: None,
            flags: Vec::new(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.done == Stage::<K>::last().name
    }

    pub fn next_stage(&self) -> Option<&'static Stage<K>> {
        K::STAGES.iter().find(|stage| stage.name > self.done)
    }

    /// Makes the next run repeat `stage`: on `host`, and on every target that has not finished it.
    pub fn send_back(&mut self, host: Option<&str>, stage: K::StageName) {
        let before = Stage::<K>::before(stage);
        self.done = self.done.min(before.unwrap_or(stage));
        if let Some(host) = host.and_then(|name| self.hosts.get_mut(name)) {
            host.done = host.done.min(before);
        }
    }

    pub(crate) fn hosts_waiting_for(
        &self,
        stage: K::StageName,
    ) -> impl Iterator<Item = (&String, &HostRecord<K>)> {
        self.hosts.iter().filter(move |(_, host)| host.done < Some(stage))
    }

    /// A rollback is a rotation like any other, whose new credential is the old one.
    pub(crate) fn turn_back(&mut self, now: Timestamp) -> Result<(), Error> {
        self.done = K::turn_back(self, now)?;
        self.rollback = true;
        self.state = RotationState::Started;
        self.failure = None;
        self.steps.clear();
        self.blockers.clear();
        self.notes.clear();
        for host in self.hosts.values_mut() {
            host.done = None;
            host.tried = None;
            host.state = None;
        }
        Ok(())
    }

    /// Brings the hosts into line with the cluster's nodes, and returns the names of those that have joined.
    pub(crate) fn sync_hosts(&mut self, nodes: &[Node]) -> Vec<String> {
        let by_name: BTreeMap<_, _> = nodes.iter().map(|node| (node.name(), node)).collect();
        self.hosts.retain(|name, host| {
            let same = by_name.get(name.as_str()).filter(|node| node.uid() == host.uid);
            // kubeadm labels a control-plane host only after it has registered.
            same.inspect(|node| host.role = role_of(node)).is_some()
        });
        self.steps.retain(|step| step.host.as_ref().is_none_or(|host| self.hosts.contains_key(host)));
        let joined: Vec<_> = nodes.iter().filter(|node| !self.hosts.contains_key(node.name())).collect();
        self.hosts.extend(joined.iter().map(|node| (node.name().to_owned(), HostRecord::of(node))));
        joined.iter().map(|node| node.name().to_owned()).collect()
    }

    pub(crate) fn drop_host(&mut self, name: &str) {
        self.hosts.remove(name);
        self.steps.retain(|step| step.host.as_deref() != Some(name));
    }

    /// With no `host`, it is the stage as a whole that begins.
    pub(crate) fn begin(&mut self, stage: &Stage<K>, host: Option<&str>, now: Timestamp) {
        let name = stage.name.to_string();
        self.steps.retain(|step| step.stage != name || step.host.as_deref() != host);
        self.steps.push(StepTiming {
            stage: name,
            host: host.map(str::to_owned),
            started: now,
            finished: None,
            failed: false,
        });
        // A host that joined late does an earlier stage than the rotation is at.
        let state = stage.phase().map(RotationState::Updating);
        if host.is_none() {
            self.set_state(state.clone());
            self.failure = None;
            self.is_running = true;
        }
        if let Some(host) = host.and_then(|name| self.hosts.get_mut(name)) {
            host.tried = host.tried.max(Some(stage.name));
            host.state = state;
        }
    }

    pub(crate) fn finish_host(&mut self, stage: &Stage<K>, name: &str, now: Timestamp) {
        self.end_step(stage, Some(name), now, false);
        if let Some(host) = self.hosts.get_mut(name) {
            host.done = Some(stage.name);
            host.state = stage.phase().map(RotationState::Updated);
        }
    }

    pub(crate) fn finish_stage(&mut self, stage: &Stage<K>, now: Timestamp) {
        self.end_step(stage, None, now, false);
        self.done = stage.name;
        self.is_running &= Some(stage.name) < self.until;
        let completed = self.is_complete().then_some(RotationState::Completed);
        self.set_state(completed.or(stage.phase().map(RotationState::Updated)));
    }

    pub(crate) fn fail(&mut self, stage: &Stage<K>, host: Option<&str>, cause: &str, now: Timestamp) {
        self.end_step(stage, host, now, true);
        self.end_step(stage, None, now, true);
        self.is_running = false;
        let on_host = host.map_or(String::new(), |host| format!(" on {host}"));
        self.failure = Some(format!("{} failed{on_host}: {cause}", stage.name));
        self.set_state(stage.phase().map(RotationState::Failed));
        if let Some(host) = host.and_then(|name| self.hosts.get_mut(name)) {
            host.state = Some(self.state.clone());
        }
    }

    /// A stage with no state of its own keeps the previous one, except that any progress ends an abort.
    fn set_state(&mut self, state: Option<RotationState>) {
        if let Some(state) = state {
            self.state = state;
        } else if self.state == RotationState::Aborted {
            let last_phase = Stage::<K>::between(None, self.done).filter_map(Stage::phase).last();
            self.state = last_phase.map_or(RotationState::Started, RotationState::Updated);
        }
    }

    fn end_step(&mut self, stage: &Stage<K>, host: Option<&str>, now: Timestamp, failed: bool) {
        let name = stage.name.to_string();
        for step in self.steps.iter_mut().filter(|step| step.stage == name && step.host.as_deref() == host) {
            step.finished = Some(now);
            step.failed = failed;
        }
    }
}

impl<K: Kind> HostRecord<K> {
    fn of(node: &Node) -> Self {
        Self {
            uid: node.uid().to_owned(),
            role: role_of(node),
            done: None,
            tried: None,
            state: None,
            effective_id: None,
        }
    }
}

pub fn role_of(node: &Node) -> HostRole {
    if node.is_control_plane() { HostRole::ControlPlane } else { HostRole::Worker }
}
