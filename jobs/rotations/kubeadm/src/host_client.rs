//! The runner's side of a `Task`: sending it, and remembering what each host last reported.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use async_recursion::async_recursion as boxed;
use k8s_openapi::api::coordination::v1::Lease;
use keelwatch_kube::{Cluster, Node, ObjectRef};
use keelwatch_results::text::some_of;
use keelwatch_rotation_driver::{Actions, Decision, Error, Kind, Rotation, cannot};
use keelwatch_workloads::pods;
use keelwatch_x509::Bundle;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::{
    sync::OnceCell,
    time::{Instant, sleep},
};

use crate::{
    HostJobs, Hosts, RotationOptions,
    credential::Credential,
    flags::CONTROLLER_MANAGER,
    hosts::{Answers, all_answered, leaders, wait_for_earlier_jobs, without_leaving_nodes},
    preflight,
    protocol::Order,
    task::{Action, ActionOutcome, HostReport, Task},
};

/// One stage's last read of the hosts also serves as the next stage's first.
const READ_LIFE: Duration = Duration::from_secs(5);
/// A controller manager that lost its API server exits, and takes a while to come back.
const RECOVERY_TIME: Duration = Duration::from_secs(45);

/// By the name of each node.
pub type Reports = BTreeMap<String, Rc<HostReport>>;

pub struct HostClient {
    pub jobs: HostJobs,
    pub credential: Credential,
    pub options: RotationOptions,
    /// The CAs that hosts are searched for, besides those that they trust.
    pub sought_cas: RefCell<Bundle>,
    latest: RefCell<Reports>,
    /// When every host was last read, unless one has been changed since.
    last_read: Cell<Option<Instant>>,
    /// The leader of etcd, and the holder of a virtual IP, as last seen.
    busiest_hosts: RefCell<Vec<String>>,
    excluded_static_pods: OnceCell<Vec<String>>,
}

impl HostClient {
    pub fn new(jobs: HostJobs, credential: Credential, options: RotationOptions) -> Self {
        Self {
            jobs,
            credential,
            options,
            sought_cas: RefCell::default(),
            latest: RefCell::default(),
            last_read: Cell::default(),
            busiest_hosts: RefCell::default(),
            excluded_static_pods: OnceCell::new(),
        }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.jobs.cluster
    }

    /// Refuses a new rotation on a cluster that cannot have one.
    pub async fn validate<K: Kind>(
        &self,
        rotation: &Rotation<'_, K>,
        decision: &Decision,
    ) -> Result<(), Error> {
        if *decision != Decision::Begin {
            return Ok(());
        }
        let (mut nodes, snapshot) = preflight::read_cluster(self.cluster()).await?;
        nodes.retain(|node| K::CHANGES_WORKERS || node.is_control_plane());
        preflight::obstacle(self.credential, &nodes, &snapshot, rotation.now())
            .map_or(Ok(()), |it| Err(Error::Refused(it)))
    }

    /// Reads the hosts for the first time, and runs the audits. Returns the nodes that the rotation will change.
    pub async fn preflight<K: Kind>(&self, rotation: &Rotation<'_, K>) -> Result<Vec<Node>, Error> {
        preflight::require_healthy_cluster(&self.options, rotation).await?;
        wait_for_earlier_jobs(&self.jobs, rotation).await?;
        let mut nodes = self.nodes().await?;
        nodes.retain(|node| K::CHANGES_WORKERS || node.is_control_plane());
        let audits = async { Ok(self.jobs.audit(true).await) };
        let (reports, audits) = tokio::try_join!(self.read(rotation, &nodes), audits)?;
        nodes.retain(|node| reports.contains_key(node.name()));
        Self::obstacle_in(&nodes, &reports).map_or(Ok(()), |obstacle| Err(Error::Refused(obstacle)))?;
        let problems =
            audits.into_iter().filter_map(preflight::audit_problem).chain(Self::health_problems_in(&reports));
        preflight::fail_unless_forced(&self.options, &Vec::from_iter(problems))?;
        self.last_read.set(Some(Instant::now()));
        Ok(nodes)
    }

    pub fn obstacle_in(nodes: &[Node], reports: &Reports) -> Option<String> {
        let problem_of = |node: &Node| {
            let report = reports.get(node.name())?;
            let is_mislabelled = node.is_control_plane() != report.is_control_plane();
            let wrong_label =
                is_mislabelled.then_some("its control-plane label does not match its manifests");
            Some(format!("{}: {}", node.name(), wrong_label.or(report.refusals.first().map(String::as_str))?))
        };
        let problems = Vec::from_iter(nodes.iter().filter_map(problem_of));
        (!problems.is_empty()).then(|| format!("these hosts cannot be rotated: {}", some_of(&problems)))
    }

    pub fn health_problems_in(reports: &Reports) -> impl Iterator<Item = String> {
        reports
            .iter()
            .filter_map(|(name, report)| Some(format!("on {name}, {}", report.health_problems.first()?)))
    }

    /// Reads every host of the rotation. A step on a host must not call this, because it may take in new nodes.
    pub async fn read_all<K: Kind>(
        &self,
        rotation: &Rotation<'_, K>,
        actions: &impl Actions<K>,
    ) -> Result<Reports, Error> {
        let nodes = rotation.current_nodes(actions).await?;
        let is_recent = self.last_read.get().is_some_and(|taken| taken.elapsed() < READ_LIFE);
        let known: Option<Reports> =
            nodes.iter().map(|node| Some((node.name().to_owned(), self.latest(node.name())?))).collect();
        if let Some(reports) = known.filter(|_| is_recent) {
            return Ok(reports);
        }
        rotation.report_waiting("every host is being read");
        let reports = self.read(rotation, &nodes).await?;
        self.last_read.set(Some(Instant::now()));
        Ok(reports)
    }

    /// Reads every host until `shortfall` finds nothing, or for long enough. Each host that still falls short is sent
    /// back to the stage that `shortfall` names, and the run stops.
    pub async fn require_all<K: Kind>(
        &self,
        rotation: &Rotation<'_, K>,
        actions: &impl Actions<K>,
        shortfall: impl Fn(&str, &HostReport) -> Option<(K::StageName, String)>,
    ) -> Result<(), Error> {
        let give_up = Instant::now() + RECOVERY_TIME;
        loop {
            let reports = self.read_all(rotation, actions).await?;
            let short = Vec::from_iter(
                reports.iter().filter_map(|(name, report)| Some((name, shortfall(name, report)?))),
            );
            let Some((name, (_, reason))) = short.first() else { return Ok(()) };
            if Instant::now() > give_up {
                rotation
                    .update(|record| {
                        short.iter().for_each(|(name, (stage, _))| record.send_back(Some(name), *stage))
                    })
                    .await?;
                let described = short
                    .iter()
                    .map(|(name, (stage, reason))| format!("{name} must do {stage} again, because {reason}"));
                return Err(Error::Failed(some_of(&Vec::from_iter(described))));
            }
            rotation.report_waiting(&format!("on {name}, {reason}"));
            sleep(READ_LIFE).await;
        }
    }

    /// Leaves out the nodes that are leaving the cluster.
    pub async fn read<K: Kind>(&self, rotation: &Rotation<'_, K>, nodes: &[Node]) -> Result<Reports, Error> {
        let answers = self.send(nodes, self.look()).await?;
        Ok(self.remember_read(all_answered(without_leaving_nodes(rotation, answers).await?)?))
    }

    pub async fn look_at(&self, nodes: &[Node]) -> Result<Reports, Error> {
        Ok(self.remember_read(all_answered(self.send(nodes, self.look()).await?)?))
    }

    /// What the host last reported. After a step, that covers only its files.
    pub fn latest(&self, name: &str) -> Option<Rc<HostReport>> {
        self.latest.borrow().get(name).cloned()
    }

    pub async fn latest_or_read(&self, name: &str) -> Result<Rc<HostReport>, Error> {
        match self.latest(name) {
            Some(report) => Ok(report),
            None => self.ask(name, self.look()).await.map(|(report, _)| report),
        }
    }

    pub async fn ask(&self, name: &str, action: Action) -> Result<(Rc<HostReport>, ActionOutcome), Error> {
        let node = self.cluster().node(name).await.map_err(cannot(format!("read the node {name}")))?;
        let node = node.ok_or_else(|| Error::Failed(format!("the node {name} was deleted")))?;
        let may_write = action.may_write();
        let answer = self.send(&[node], action).await?.remove(name);
        let mut report = answer.unwrap_or(Err("it gave no answer".to_owned())).map_err(Error::Failed)?;
        let outcome = std::mem::take(&mut report.outcome);
        let report = Rc::new(report);
        if may_write || self.latest(name).is_none() {
            self.last_read.take();
            self.latest.borrow_mut().insert(name.to_owned(), Rc::clone(&report));
        }
        Ok((report, outcome))
    }

    /// Changes a host. The Job has waited for it to be healthy, so only its files are left to judge.
    pub async fn step<K: Kind>(
        &self,
        rotation: &Rotation<'_, K>,
        name: &str,
        action: Action,
    ) -> Result<Rc<HostReport>, Error> {
        rotation.report_waiting("its Job is changing its files and restarting what reads them");
        let leader_before = self.controller_managers_lease().await;
        let (report, outcome) = self.ask(name, action).await?;
        let was_here = |(holder, _): &(String, String)| holder.starts_with(&format!("{name}_"));
        if let Some((holder, _)) =
            leader_before.filter(was_here).filter(|_| outcome.restarted_controller_manager)
        {
            self.release_lease_of(&holder).await;
        }
        Ok(report)
    }

    /// The backups hold keys.
    pub async fn clean_up<K: Kind>(
        &self,
        rotation: &Rotation<'_, K>,
        actions: &impl Actions<K>,
    ) -> Result<(), Error> {
        let answers = self.send(&rotation.current_nodes(actions).await?, Action::CleanUp).await?;
        all_answered(without_leaving_nodes(rotation, answers).await?).map(drop)
    }

    /// Leaders go last, so that there is one election and not three.
    pub async fn last_hosts(&self) -> Vec<String> {
        [leaders(self.cluster()).await, self.busiest_hosts.borrow().clone()].concat()
    }

    pub async fn nodes(&self) -> Result<Vec<Node>, Error> {
        self.cluster().nodes(None).await.map_err(cannot("list nodes"))
    }

    #[boxed(?Send)]
    pub async fn send(&self, nodes: &[Node], action: Action) -> Result<Answers<HostReport>, Error> {
        let task =
            Task { credential: self.credential, action, excluded_pods: self.excluded_static_pods().await? };
        self.jobs.run_order(&Vec::from_iter(nodes), &Order::Task(Box::new(task)), false, None).await
    }

    /// Their UIDs.
    pub async fn excluded_static_pods(&self) -> Result<Vec<String>, Error> {
        let list = async || {
            let all = pods(self.cluster(), None).await.map_err(cannot("list pods"))?;
            Ok(all
                .into_iter()
                .filter(|pod| self.options.exclusions.has(pod, None))
                .filter_map(|pod| pod.static_uid)
                .collect())
        };
        self.excluded_static_pods.get_or_try_init(list).await.cloned()
    }

    fn look(&self) -> Action {
        Action::Look { cas: self.sought_cas.borrow().clone() }
    }

    fn remember_read(&self, reports: BTreeMap<String, HostReport>) -> Reports {
        let reports = Reports::from_iter(reports.into_iter().map(|(name, report)| (name, Rc::new(report))));
        self.latest.borrow_mut().extend(reports.clone());
        if reports.values().any(|report| report.is_control_plane()) {
            let those =
                |is_so: fn(&HostReport) -> bool| reports.iter().filter(move |(_, report)| is_so(report));
            let busiest = those(|report| report.holds_the_vip).chain(those(|report| report.leads_etcd));
            self.busiest_hosts.replace(busiest.map(|(name, _)| name.clone()).collect());
        }
        reports
    }

    /// Its holder, and its resourceVersion.
    async fn controller_managers_lease(&self) -> Option<(String, String)> {
        let lease = self.cluster().get::<Lease>(&lease()).await.ok()??;
        lease.spec?.holder_identity.zip(lease.metadata.resource_version)
    }

    /// The controller manager does not give up its Lease when it stops, so every controller would pause for 15 s.
    async fn release_lease_of(&self, ended_process: &str) {
        let Some((_, version)) =
            self.controller_managers_lease().await.filter(|(holder, _)| holder == ended_process)
        else {
            return;
        };
        let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"holderIdentity": ""}});
        if let Err(error) = self.cluster().patch::<IgnoredAny>(&lease(), &patch).await {
            tracing::debug!("the controller manager's Lease is left to expire: {error}");
        }
    }
}

fn lease() -> ObjectRef {
    ObjectRef::namespaced::<Lease>("kube-system", CONTROLLER_MANAGER)
}
