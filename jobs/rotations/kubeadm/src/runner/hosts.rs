//! Sending Jobs to hosts, and judging what they find.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use k8s_openapi::api::{batch::v1::Job, coordination::v1::Lease};
use keelwatch_kube::{Collection, Node, ObjectRef};
use keelwatch_node_files::paths;
use keelwatch_node_jobs::{AgentOptions, Fleet, NodeTask};
use keelwatch_results::{
    rotation::{HostRole, ROTATION_RECORD, Stage},
    text::some_of,
};
use keelwatch_x509::{Bundle, seal::Address};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{Rotation, Survey, wait_for};
use crate::{
    Error, gates, health,
    host::{Facts, Order, STATE_FOLDER},
};

const MOUNTS: [(&str, &str); 3] = [
    (paths::KUBERNETES, "Directory"),
    (paths::KUBELET_PKI, "Directory"),
    (STATE_FOLDER, "DirectoryOrCreate"),
];
const SURVEY_TASK: &str = "survey";
const STEP_TASK: &str = "rotate";
/// For a step, its health check, its undo and the check after that.
const STEP_TIME: Duration = Duration::from_secs(330);
const READY_TIME: Duration = Duration::from_secs(45);
const SURVEY_LIFE: Duration = Duration::from_secs(5);
const NODE_CHECK_LIFE: Duration = Duration::from_secs(30);

impl Rotation<'_> {
    pub(super) async fn learn_cas_in_use(&self) -> Result<(), Error> {
        let hosts = self.look_at_hosts().await?;
        let in_use = cas_of_the_control_plane(&hosts);
        self.note(|record, _| {
            record.both = in_use.with(std::slice::from_ref(&record.to));
            record.cas = record.cas.with(&in_use);
        })
        .await
    }

    /// Reads every host again. One that falls short is sent back, and the run stops.
    pub(super) async fn require_hosts_at(&self, stage: Stage) -> Result<(), Error> {
        let mut shortfalls = self.shortfalls(stage).await?;
        // A balancer may have been between two API servers.
        if !shortfalls.is_empty() {
            sleep(SURVEY_LIFE).await;
            shortfalls = self.shortfalls(stage).await?;
        }
        if shortfalls.is_empty() {
            return Ok(());
        }
        self.note(|record, _| {
            shortfalls.iter().for_each(|(host, stage, _)| record.send_back(Some(host), *stage))
        })
        .await?;
        let told: Vec<_> = shortfalls
            .iter()
            .map(|(host, stage, reason)| format!("{host} must do {stage} again, since {reason}"))
            .collect();
        Err(Error::Failed(some_of(&told)))
    }

    pub(super) async fn change_host(&self, stage: Stage, name: &str) -> Result<(), Error> {
        let is_worker = self.record()?.hosts.get(name).is_none_or(|host| host.role == HostRole::Worker);
        // What a worker does locks no other node out, so it need not list them all each time.
        if !is_worker || self.nodes_checked.get().is_none_or(|checked| checked.elapsed() > NODE_CHECK_LIFE) {
            self.require_same_nodes().await?;
        }
        let Some(node) = self.cluster().node(name).await? else {
            return Ok(());
        };
        self.last_survey.take();
        self.note(|record, now| record.begin(stage, Some(name), now)).await?;
        tracing::info!("{stage}: {name}");

        let record = self.record()?;
        let ca = self.ledger.key_of(&record.to).await?;
        let old = record.old();
        let sign = |question: &str| {
            let signing_request =
                serde_json::from_str(question).map_err(|_| "the request cannot be read".to_owned());
            json!(signing_request.and_then(|signing_request| gates::grant(
                &signing_request,
                name,
                &old,
                &ca,
                self.now()
            )))
            .to_string()
        };
        let order = Order::Reach(record.goal(stage));
        let mut task = task_for(&order, !is_worker);
        if is_worker && stage == Stage::HostsUpdateCerts {
            task.reply = Some(&sign);
        }
        let mut answer = self.send(&[&node], &task).await?;
        let facts = answer.remove(name).unwrap_or(Err("it gave no answer".to_owned()))?;
        if let Some((_, reason)) = gates::shortfall(
            &Facts { health_problems: Vec::new(), ..facts },
            &record.goal(stage),
            record.hosts[name].tried,
        ) {
            return Err(Error::Failed(format!("after its step, {reason}")));
        }
        self.note(|record, now| {
            record.finish(stage, Some(name), now);
            if let Some(host) = record.hosts.get_mut(name).filter(|_| stage == Stage::HostsTrustNewCa) {
                host.effective_id = Some(record.to.id());
            }
        })
        .await
    }

    /// Removes the backups and the signer, which hold keys.
    pub(super) async fn clean_up(&self) -> Result<(), Error> {
        let nodes = self.require_same_nodes().await?;
        let old = self.record()?.old();
        all_answered(self.send(&Vec::from_iter(&nodes), &task_for(&Order::CleanUp, false)).await?)?;
        self.change_access(async |access| access.distrust(&old).await).await
    }

    /// A runner that was killed may have left a host in the middle of its step.
    pub(super) async fn wait_for_earlier_jobs(&self) -> Result<(), Error> {
        let selector = format!("app.kubernetes.io/name=keelwatch,app.kubernetes.io/component={STEP_TASK}");
        let at_work = |job: Job| {
            let has_ended =
                job.status.is_some_and(|status| status.succeeded > Some(0) || status.failed > Some(0));
            job.metadata.name.filter(|_| !has_ended)
        };
        wait_for(STEP_TIME * 2, async || {
            let (jobs, _) = self
                .cluster()
                .list_as(
                    &Collection::namespaced::<Job>(self.ledger.namespace()).with_labels(selector.as_str()),
                    at_work,
                )
                .await?;
            Ok(jobs
                .into_iter()
                .flatten()
                .next()
                .map_or(Ok(()), |job| Err(format!("the Job {job} is still at work on its host"))))
        })
        .await
    }

    /// Where the leading controller manager runs. It only affects the order, so not to know is no error.
    pub(super) async fn controller_manager_host(&self) -> Option<String> {
        let url = &ObjectRef::namespaced::<Lease>("kube-system", "kube-controller-manager");
        let holder = self.cluster().get::<Lease>(url).await.ok()??.spec?.holder_identity?;
        Some(holder.rsplit_once('_')?.0.to_owned())
    }

    /// Only control-plane hosts are ever given the Secret.
    pub(super) async fn survey(
        &self,
        nodes: &[Node],
        key_for: Option<Address>,
        with_keys: bool,
    ) -> Result<Survey, Error> {
        let (control_plane, workers): (Vec<_>, Vec<_>) =
            nodes.iter().partition(|node| node.is_control_plane());
        let orders = [Order::Survey { key_for }, Order::Survey { key_for: None }];
        let tasks = [task_for(&orders[0], with_keys), task_for(&orders[1], false)];
        let (mut answers, more) =
            tokio::try_join!(self.send(&control_plane, &tasks[0]), self.send(&workers, &tasks[1]))?;
        answers.extend(more);
        let hosts = all_answered(answers)?;
        // A worker's word that it is of the control plane counts for nothing.
        let impostor = workers
            .iter()
            .find(|node| hosts.get(node.name()).is_some_and(|facts| facts.signs_with.is_some()));
        match impostor {
            Some(node) => Err(Error::Refused(format!(
                "{} has a control plane's manifests, and not its label",
                node.name()
            ))),
            None => Ok(hosts),
        }
    }

    pub(super) async fn remember(&self, hosts: Survey) -> Result<Rc<Survey>, Error> {
        self.note(|record, _| {
            for (name, host) in &mut record.hosts {
                host.effective_id = hosts.get(name).and_then(|facts| Some(facts.trusted().first()?.id()));
            }
        })
        .await?;
        let hosts = Rc::new(hosts);
        self.last_survey.replace(Some((Instant::now(), Rc::clone(&hosts))));
        Ok(hosts)
    }

    pub(super) fn agent_options(&self) -> AgentOptions {
        AgentOptions { host_namespace: self.ledger.namespace().to_owned(), ..self.tools.agents.clone() }
    }

    async fn shortfalls(&self, stage: Stage) -> Result<Vec<(String, Stage, String)>, Error> {
        let hosts = self.look_at_hosts().await?;
        let record = self.record()?;
        let goal = record.goal(stage);
        let judge = |(name, facts): (&String, &Facts)| {
            let (stage, reason) = gates::shortfall(facts, &goal, record.hosts.get(name)?.tried)?;
            Some((name.clone(), stage, reason))
        };
        Ok(hosts.iter().filter_map(judge).collect())
    }

    /// One stage's last look serves as the next one's first.
    async fn look_at_hosts(&self) -> Result<Rc<Survey>, Error> {
        let nodes = self.require_same_nodes().await?;
        let recent = self.last_survey.borrow().clone().filter(|(taken, _)| taken.elapsed() < SURVEY_LIFE);
        match recent {
            Some((_, hosts)) => Ok(hosts),
            None => self.remember(self.survey(&nodes, None, true).await?).await,
        }
    }

    async fn require_same_nodes(&self) -> Result<Vec<Node>, Error> {
        let all_ready = async || {
            let nodes = self.cluster().nodes(None).await?;
            let down = health::down(&nodes);
            Ok(if down.is_empty() {
                Ok(nodes)
            } else {
                Err(format!("these nodes are down, and would be locked out: {}", some_of(&down)))
            })
        };
        let nodes = wait_for(READY_TIME, all_ready).await?;
        let joined = self.note(|record, _| record.enrol(&nodes)).await?;
        if !joined.is_empty() {
            return Err(Error::Failed(format!(
                "these nodes have joined, and the next run takes them through the stages so far: {}",
                some_of(&joined)
            )));
        }
        if let Some(host) =
            self.request.only_host.as_ref().filter(|host| nodes.iter().all(|node| node.name() != *host))
        {
            return Err(Error::Refused(format!("--host: there is no node {host}")));
        }
        self.nodes_checked.set(Some(Instant::now()));
        Ok(nodes)
    }

    async fn send(
        &self,
        nodes: &[&Node],
        task: &NodeTask<'_>,
    ) -> Result<BTreeMap<String, Result<Facts, String>>, Error> {
        let fleet = Fleet::new(self.cluster(), self.agent_options());
        let answers = fleet.run_task(nodes, task).await.map_err(|error| Error::Refused(error.to_string()))?;
        if let Err(error) = fleet.remove().await {
            tracing::warn!("The Jobs are left to remove themselves: {error}");
        }
        let read = |answer: String| {
            serde_json::from_str(&answer)
                .map_err(|_| "its answer cannot be read: use the image of this version".to_owned())
        };
        Ok(nodes
            .iter()
            .map(|node| node.name().to_owned())
            .zip(answers.into_iter().map(|answer| answer.and_then(read)))
            .collect())
    }
}

/// Never a worker's: whatever it added would come to be trusted by every API server.
pub(super) fn cas_of_the_control_plane(hosts: &Survey) -> Bundle {
    hosts
        .values()
        .filter(|facts| facts.signs_with.is_some())
        .flat_map(|facts| facts.trusted().to_vec())
        .collect()
}

fn task_for<'a>(order: &Order, with_keys: bool) -> NodeTask<'a> {
    let may_write = !matches!(order, Order::Survey { .. });
    NodeTask {
        name: if may_write { STEP_TASK } else { SURVEY_TASK },
        order: json!(order).to_string(),
        mounts: &MOUNTS[..if may_write { 3 } else { 2 }],
        may_write,
        sees_processes: true,
        secret: with_keys.then_some(ROTATION_RECORD),
        working_time: if may_write { STEP_TIME } else { Duration::from_secs(60) },
        reply: None,
    }
}

fn all_answered(answers: BTreeMap<String, Result<Facts, String>>) -> Result<Survey, Error> {
    let silent: Vec<_> = answers
        .iter()
        .filter_map(|(name, answer)| Some(format!("{name}: {}", answer.as_ref().err()?)))
        .collect();
    match silent.is_empty() {
        true => Ok(answers.into_iter().filter_map(|(name, answer)| Some((name, answer.ok()?))).collect()),
        false => Err(Error::Failed(format!("not every host could be read: {}", some_of(&silent)))),
    }
}
