//! Where a rotation stands. It says what to try next; whether that is safe is always looked up afresh.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelwatch_kube::Node;
use keelwatch_results::rotation::{HostRole, Stage, StepTiming};
use keelwatch_x509::{Bundle, Certificate};
use serde::{Deserialize, Serialize};

use crate::{Request, host::Goal, new_ca::LEAST_LIFE};

pub const VERSION: u32 = 1;
pub const STARTED: &str = "update-started";
const COMPLETED: &str = "update-completed";
pub const ABORTED: &str = "update-aborted";

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub id: String,
    pub state: String,
    pub done: Stage,
    pub rollback: bool,
    pub from: Certificate,
    /// The same as `from` until there is a new CA.
    pub to: Certificate,
    /// Every CA that has been seen or made.
    pub cas: Bundle,
    /// Those that must be trusted until the switch.
    pub both: Bundle,
    pub hosts: BTreeMap<String, HostRecord>,
    pub steps: Vec<StepTiming>,
    pub failure: Option<String>,
    /// Pods that nothing can restart, each with the reason.
    pub blockers: Vec<String>,
    pub notes: Vec<String>,
    /// In an early rollback, pods from before this still trust the old CA alone, and need no restart.
    pub untouched_before: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostRecord {
    pub uid: String,
    pub role: HostRole,
    pub done: Option<Stage>,
    /// The furthest stage that may have changed it.
    pub tried: Option<Stage>,
    pub state: Option<String>,
    pub effective_id: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Begin,
    Resume,
    TurnBack,
    /// With the reason.
    Nothing(String),
}

pub fn decide(record: Option<&Record>, request: &Request) -> Result<Decision, String> {
    let Some(record) = record else {
        return if request.rollback {
            Err("there is no rotation to roll back".to_owned())
        } else {
            Ok(Decision::Begin)
        };
    };
    let Record { id, state, done, .. } = record;
    let is_this_one = request.id.as_ref().is_none_or(|asked| asked.as_str() == id);
    match (is_this_one, request.rollback, record.rollback) {
        (false, true, _) => Err(format!("the cluster's rotation is {id}")),
        (false, false, _) if record.is_complete() || state == ABORTED => Ok(Decision::Begin),
        (false, false, _) => {
            Err(format!("another rotation, {id}, is at {state}: finish it, roll it back, or abort it first"))
        }
        (true, true, false) if record.is_complete() => {
            Err(format!("{id} is complete and its old key is deleted, so it cannot be rolled back"))
        }
        (true, true, false) => Ok(Decision::TurnBack),
        (true, false, true) if record.is_complete() => {
            Err(format!("{id} was rolled back: give the next rotation a new --id"))
        }
        (true, false, true) => {
            Err(format!("{id} is being rolled back: go on with `keelwatch rotate rollback`"))
        }
        _ if record.is_complete() => {
            Ok(Decision::Nothing(format!("{id} is complete, so nothing was changed")))
        }
        _ if *done >= request.until => Ok(Decision::Nothing(format!(
            "{id} has already finished {done}, so --until {} changes nothing",
            request.until
        ))),
        _ => Ok(Decision::Resume),
    }
}

impl Record {
    pub fn new(id: &str, from: &Certificate, cas: Bundle, nodes: &[Node]) -> Self {
        Self {
            version: VERSION,
            id: id.to_owned(),
            state: STARTED.to_owned(),
            done: Stage::Start,
            rollback: false,
            from: from.clone(),
            to: from.clone(),
            both: cas.clone(),
            cas,
            hosts: nodes.iter().map(|node| (node.name().to_owned(), HostRecord::of(node))).collect(),
            steps: Vec::new(),
            failure: None,
            blockers: Vec::new(),
            notes: Vec::new(),
            untouched_before: None,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.done == Stage::Complete
    }

    pub fn old(&self) -> Bundle {
        self.cas.without(std::slice::from_ref(&self.to))
    }

    pub fn goal(&self, stage: Stage) -> Goal {
        Goal {
            rotation: self.id.clone(),
            stage,
            target: self.to.clone(),
            both: self.both.clone(),
            old: self.old(),
        }
    }

    pub fn may_turn_back(&self, now: Timestamp) -> Result<(), String> {
        if self.from.not_after.duration_since(now) >= LEAST_LIFE {
            return Ok(());
        }
        Err(format!("cannot go back to {}, which has less than a day left: go on instead", self.from.label()))
    }

    /// From here on it is a rotation like any other, whose new CA is the old one.
    pub fn turn_back(&mut self) {
        let is_early =
            self.cas.len() <= 2 && self.hosts.values().all(|host| host.tried < Some(Stage::HostsUpdateCerts));
        self.untouched_before = self.steps.iter().map(|step| step.started).min().filter(|_| is_early);
        std::mem::swap(&mut self.from, &mut self.to);
        self.rollback = true;
        self.done = Stage::NewCa;
        self.state = STARTED.to_owned();
        self.failure = None;
        (self.steps, self.blockers, self.notes) = Default::default();
        self.hosts.values_mut().for_each(|host| (host.done, host.tried, host.state) = Default::default());
    }

    /// Follows the cluster's nodes, and gives the names of those that have joined.
    pub fn enrol(&mut self, nodes: &[Node]) -> Vec<String> {
        self.hosts.retain(|name, host| {
            let same = nodes.iter().find(|node| node.name() == name && node.uid() == host.uid);
            // kubeadm labels a control-plane host only after it has registered.
            same.inspect(|node| host.role = role_of(node)).is_some()
        });
        let joined: Vec<_> = nodes.iter().filter(|node| !self.hosts.contains_key(node.name())).collect();
        for node in &joined {
            self.hosts.insert(node.name().to_owned(), HostRecord::of(node));
            self.send_back(None, Stage::HostsTrustBothCas);
        }
        joined.iter().map(|node| node.name().to_owned()).collect()
    }

    /// The next run does `stage` again, for that host and whatever else is not done.
    pub fn send_back(&mut self, host: Option<&str>, stage: Stage) {
        self.done = self.done.min(stage.previous().unwrap_or(stage));
        if let Some(host) = host.and_then(|name| self.hosts.get_mut(name)) {
            host.done = host.done.min(stage.previous());
        }
    }

    pub fn waiting_for(&self, stage: Stage) -> impl Iterator<Item = (&String, &HostRecord)> {
        self.hosts.iter().filter(move |(_, host)| host.done < Some(stage))
    }

    pub fn begin(&mut self, stage: Stage, host: Option<&str>, now: Timestamp) {
        self.steps.retain(|step| (step.stage, step.host.as_deref()) != (stage, host));
        self.steps.push(StepTiming {
            stage,
            host: host.map(str::to_owned),
            started: now,
            finished: None,
            failed: false,
        });
        if let Some(name) = phase(stage) {
            self.state = format!("updating-{name}");
        }
        match host.and_then(|name| self.hosts.get_mut(name)) {
            Some(host) => (host.tried, host.state) = (host.tried.max(Some(stage)), Some(self.state.clone())),
            None => self.failure = None,
        }
    }

    pub fn finish(&mut self, stage: Stage, host: Option<&str>, now: Timestamp) {
        self.end_step(stage, host, now, false);
        let state = phase(stage).map(|name| format!("updated-{name}"));
        match host.and_then(|name| self.hosts.get_mut(name)) {
            Some(host) => (host.done, host.state) = (Some(stage), state),
            None if stage == Stage::Complete => (self.done, self.state) = (stage, COMPLETED.to_owned()),
            None => (self.done, self.state) = (stage, state.unwrap_or(self.state.clone())),
        }
    }

    pub fn fail(&mut self, stage: Stage, host: Option<&str>, cause: &str, now: Timestamp) {
        [host, None].into_iter().for_each(|host| self.end_step(stage, host, now, true));
        self.failure = Some(format!(
            "{stage} failed{}: {cause}",
            host.map_or(String::new(), |host| format!(" on {host}"))
        ));
        if let Some(name) = phase(stage) {
            self.state = format!("updating-{name}-failed");
        }
        if let Some(host) = host.and_then(|name| self.hosts.get_mut(name)) {
            host.state = Some(self.state.clone());
        }
    }

    fn end_step(&mut self, stage: Stage, host: Option<&str>, now: Timestamp, failed: bool) {
        let own = self.steps.iter_mut().filter(|step| (step.stage, step.host.as_deref()) == (stage, host));
        own.for_each(|step| (step.finished, step.failed) = (Some(now), failed));
    }
}

impl HostRecord {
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

/// StarlingX's name for a stage, where it has states of its own.
fn phase(stage: Stage) -> Option<String> {
    (stage.is_of_hosts() || stage.is_of_pods()).then(|| stage.as_str().replace("hosts-", "host-"))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use keelwatch_x509::{KeyType, PrivateKey, issue::Authority};
    use serde_json::json;

    use super::*;
    use crate::{NewCa, Pace};

    fn nodes(names_and_uids: &[(&str, &str)]) -> Vec<Node> {
        let node = |(name, uid): &(&str, &str)| json!({"metadata": {"name": name, "uid": uid}});
        serde_json::from_value(names_and_uids.iter().map(node).collect()).unwrap()
    }

    fn record_at(done: Stage) -> Record {
        let key = PrivateKey::generate(KeyType::Ecdsa(256)).unwrap();
        let now = Timestamp::now();
        let ca =
            Authority::create(&"CN=a".parse().unwrap(), key, now, now + Duration::from_secs(60)).unwrap();
        let mut record =
            Record::new("r1", ca.certificate(), ca.certificate().into(), &nodes(&[("a", "1"), ("b", "2")]));
        ["a", "b"].into_iter().map(Some).chain([None]).for_each(|host| record.finish(done, host, now));
        record
    }

    fn decision(record: &Record, id: &str, rollback: bool, until: Stage) -> String {
        let one = std::num::NonZeroUsize::MIN;
        let request = Request {
            id: id.parse().ok(),
            rollback,
            until,
            only_host: None,
            force: true,
            window: None,
            new_ca: NewCa::Generate { expiry: None, subject: None },
            kubeconfig_out: None,
            pace: Pace {
                workers: one,
                workloads: one,
                workload_timeout: Duration::ZERO,
                exclusions: Default::default(),
            },
        };
        format!("{:?}", decide(Some(record), &request))
    }

    #[test]
    fn one_rotation_at_a_time_and_never_backwards_by_accident() {
        let paused = record_at(Stage::PodsTrustBothCas);
        let complete = record_at(Stage::Complete);
        let aborted = Record { state: ABORTED.to_owned(), ..paused.clone() };
        let mut turned = paused.clone();
        turned.turn_back();
        for (record, id, rollback, until, expected) in [
            (&paused, "r1", false, Stage::Complete, "Resume"),
            (&paused, "r1", false, Stage::NewCa, "changes nothing"),
            (&paused, "r2", false, Stage::Complete, "another rotation"),
            (&paused, "", true, Stage::Complete, "TurnBack"),
            (&paused, "r2", true, Stage::Complete, "the cluster's rotation is r1"),
            (&aborted, "r2", false, Stage::Complete, "Begin"),
            (&turned, "r1", false, Stage::Complete, "being rolled back"),
            (&turned, "r1", true, Stage::Complete, "Resume"),
            (&complete, "r1", false, Stage::Complete, "nothing was changed"),
            (&complete, "", true, Stage::Complete, "cannot be rolled back"),
            (&complete, "r2", false, Stage::Complete, "Begin"),
        ] {
            let decided = decision(record, id, rollback, until);
            assert!(decided.contains(expected), "{decided} for {expected}");
        }
    }

    #[test]
    fn a_node_that_joins_or_is_rebuilt_is_the_only_one_to_start_over() {
        let mut record = record_at(Stage::HostsUpdateCerts);
        assert_eq!((record.enrol(&nodes(&[("a", "1")])).len(), record.done), (0, Stage::HostsUpdateCerts));
        let mut record = record_at(Stage::HostsUpdateCerts);
        assert_eq!(record.enrol(&nodes(&[("a", "1"), ("b", "new"), ("c", "3")])), ["b", "c"]);
        let waiting: Vec<_> =
            record.waiting_for(Stage::HostsTrustBothCas).map(|(name, _)| name.as_str()).collect();
        assert_eq!((record.done, waiting), (Stage::NewCa, vec!["b", "c"]));
    }

    #[test]
    fn a_host_that_is_labelled_after_it_joined_is_of_the_control_plane() {
        let mut record = record_at(Stage::HostsTrustBothCas);
        let labels = json!({"node-role.kubernetes.io/control-plane": ""});
        let labelled = json!({"metadata": {"name": "a", "uid": "1", "labels": labels}});
        assert_eq!(record.hosts["a"].role, HostRole::Worker);
        assert!(record.enrol(&[serde_json::from_value(labelled).unwrap()]).is_empty());
        assert_eq!(record.hosts["a"].role, HostRole::ControlPlane);
    }

    #[test]
    fn a_rollback_needs_a_day_of_the_old_ca() {
        let record = record_at(Stage::HostsUpdateCerts);
        let last_chance = record.from.not_after - LEAST_LIFE;
        assert_eq!(record.may_turn_back(last_chance), Ok(()));
        assert!(record.may_turn_back(last_chance + Duration::from_secs(1)).unwrap_err().contains("go on"));
    }

    #[test]
    fn a_rollback_spares_older_pods_only_until_a_host_has_tried_new_certificates() {
        let mut early = record_at(Stage::NewCa);
        let started = Timestamp::UNIX_EPOCH;
        early.begin(Stage::HostsTrustBothCas, Some("a"), started);
        early.begin(Stage::PodsTrustBothCas, None, Timestamp::now());
        let mut late = early.clone();
        late.begin(Stage::HostsUpdateCerts, Some("a"), Timestamp::now());
        early.turn_back();
        late.turn_back();
        assert_eq!((early.untouched_before, late.untouched_before), (Some(started), None));
    }
}
