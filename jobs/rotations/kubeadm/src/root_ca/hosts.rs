//! Reading the hosts, judging what they report, and bringing one to a stage.

use std::{rc::Rc, time::Duration};

use keelwatch_kube::Node;
use keelwatch_results::{rotation::HostRole, text::some_of};
use keelwatch_rotation_driver::{Error, HostRecord, Record, Rotation, cannot};
use keelwatch_x509::{Bundle, seal::Address};
use tokio::time::{Instant, sleep};

use super::{
    gates,
    runbook::RootCa,
    state::{RootCaActions, stored_key},
};
use crate::{
    host::HostFacts,
    hosts::{Answers, Delivery, Hosts, Survey, all_answered, without_leaving_nodes},
    protocol::{Goal, Order, RootCaStage, SigningRequest},
};

const SURVEY_LIFE: Duration = Duration::from_secs(5);

/// A host that must repeat a stage.
struct Shortfall {
    host: String,
    stage: RootCaStage,
    reason: String,
}

impl<H: Hosts> RootCaActions<H> {
    pub(super) async fn record_cas_in_use(&self, rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
        let in_use = cas_of_the_control_plane(&*self.read_hosts(rotation).await?);
        let record_them = |record: &mut Record<RootCa>| {
            let cas = &mut record.credentials;
            cas.both = in_use.with(std::slice::from_ref(&cas.to));
            cas.all = cas.all.with(&in_use);
        };
        rotation.update(record_them).await
    }

    /// Reads every host again. A host that falls short is sent back to an earlier stage, and the run stops.
    pub(super) async fn require_hosts_at(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<(), Error> {
        let mut shortfalls = self.shortfalls(rotation, stage).await?;
        // A load balancer may have been switching between two API servers.
        if !shortfalls.is_empty() {
            sleep(SURVEY_LIFE).await;
            shortfalls = self.shortfalls(rotation, stage).await?;
        }
        if shortfalls.is_empty() {
            return Ok(());
        }
        rotation
            .update(|record| shortfalls.iter().for_each(|it| record.send_back(Some(&it.host), it.stage)))
            .await?;
        let describe = |Shortfall { host, stage, reason }: &Shortfall| {
            format!("{host} must do {stage} again, because {reason}")
        };
        Err(Error::Failed(some_of(&Vec::from_iter(shortfalls.iter().map(describe)))))
    }

    pub(super) async fn bring_host_to(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
        name: &str,
    ) -> Result<(), Error> {
        self.last_survey.take();
        let node = self.cluster.node(name).await.map_err(cannot(format!("read the node {name}")))?;
        let host = rotation.read(|record| record.hosts.get(name).cloned())?;
        let (node, host) = node.zip(host).ok_or_else(|| Error::Failed("its node was deleted".to_owned()))?;
        let is_worker = host.role == HostRole::Worker;
        let goal = self.goal(rotation, stage).await?;
        let new_ca = stored_key(rotation, &goal.target).await?;
        let sign = |request: &SigningRequest| gates::grant(request, name, &goal.old, &new_ca, rotation.now());
        let delivery = Delivery {
            order: Order::Reach(goal.clone()),
            with_keys: !is_worker,
            sign: if is_worker && stage == RootCaStage::HostsUpdateCerts { Some(&sign) } else { None },
        };
        rotation.report_waiting("its Job is changing its files and restarting what reads them");
        let answer = self.hosts.send(&[&node], delivery).await?.remove(name);
        let facts = answer.unwrap_or(Err("it gave no answer".to_owned())).map_err(Error::Failed)?;
        // The Job has already waited for the host to be healthy, so only its files are judged here.
        let files = HostFacts { health_problems: Vec::new(), stale_processes: Vec::new(), ..facts };
        self.host_files.borrow_mut().insert(name.to_owned(), files.rotated_files());
        if let Some((_, reason)) = gates::shortfall(&files, &goal, host.tried) {
            return Err(Error::Failed(format!("after its step, {reason}")));
        }
        rotation.amend(|record| {
            if let Some(host) = record.hosts.get_mut(name) {
                host.effective_id = effective_id(&files);
            }
        })
    }

    /// The backups and the controller manager's signer hold keys.
    pub(super) async fn remove_backups(&self, rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
        let nodes = rotation.current_nodes(self).await?;
        let delivery = Delivery { order: Order::CleanUp, with_keys: false, sign: None };
        let answers = self.hosts.send(&Vec::from_iter(&nodes), delivery).await?;
        all_answered(without_leaving_nodes(rotation, answers).await?).map(drop)
    }

    /// One stage's last read of the hosts also serves as the next stage's first.
    pub(super) async fn read_hosts(&self, rotation: &Rotation<'_, RootCa>) -> Result<Rc<Survey>, Error> {
        let nodes = rotation.current_nodes(self).await?;
        let recent = self.last_survey.borrow().clone().filter(|(taken, _)| taken.elapsed() < SURVEY_LIFE);
        if let Some((_, survey)) = recent.filter(|(_, survey)| survey.keys().eq(nodes.iter().map(Node::name)))
        {
            return Ok(survey);
        }
        rotation.report_waiting("every host is being read");
        let answers = self.ask_hosts(&nodes, &rotation.credentials()?.all, None, true).await?;
        let survey = trusted_survey(&nodes, without_leaving_nodes(rotation, answers).await?)?;
        rotation.update(|record| set_effective_ids(record, &survey)).await?;
        Ok(self.remember(survey))
    }

    pub(super) fn remember(&self, survey: Survey) -> Rc<Survey> {
        self.host_files
            .replace(survey.iter().map(|(name, facts)| (name.clone(), facts.rotated_files())).collect());
        let survey = Rc::new(survey);
        self.last_survey.replace(Some((Instant::now(), Rc::clone(&survey))));
        survey
    }

    /// `key_for` and `with_keys` apply to the control plane only.
    pub(super) async fn ask_hosts(
        &self,
        nodes: &[Node],
        cas: &Bundle,
        key_for: Option<Address>,
        with_keys: bool,
    ) -> Result<Answers, Error> {
        let (control_plane, workers): (Vec<_>, Vec<_>) =
            nodes.iter().partition(|node| node.is_control_plane());
        let delivery = |key_for, with_keys| Delivery {
            order: Order::Survey { key_for, cas: cas.clone() },
            with_keys,
            sign: None,
        };
        let (mut answers, of_workers) = tokio::try_join!(
            self.hosts.send(&control_plane, delivery(key_for, with_keys)),
            self.hosts.send(&workers, delivery(None, false)),
        )?;
        answers.extend(of_workers);
        Ok(answers)
    }

    async fn goal(&self, rotation: &Rotation<'_, RootCa>, stage: RootCaStage) -> Result<Goal, Error> {
        let mut goal = rotation.read(|record| record.credentials.goal(&record.id, stage))?;
        // A host that joins after the old CA has been dropped must not be given it again.
        if rotation.read(|record| record.done >= RootCaStage::HostsTrustNewCa)? {
            goal.both = Bundle::from(&goal.target);
        }
        goal.excluded_pods = self.excluded_static_pods().await?;
        Ok(goal)
    }

    async fn shortfalls(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<Vec<Shortfall>, Error> {
        let survey = self.read_hosts(rotation).await?;
        let goal = self.goal(rotation, stage).await?;
        rotation.read(|record| {
            let judge = |(name, host): (&String, &HostRecord<RootCa>)| {
                let (stage, reason) = match survey.get(name) {
                    Some(facts) => gates::shortfall(facts, &goal, host.tried)
                        .or_else(|| Some((stage, gates::untested(facts, &goal)?)))?,
                    None => (stage, "it gave no answer".to_owned()),
                };
                Some(Shortfall { host: name.clone(), stage, reason })
            };
            record.hosts.iter().filter_map(judge).collect()
        })
    }
}

/// A worker's own claim to be part of the control plane is never believed.
pub(super) fn trusted_survey(nodes: &[Node], answers: Answers) -> Result<Survey, Error> {
    let survey = all_answered(answers)?;
    let claims_control_plane = |node: &&Node| {
        !node.is_control_plane() && survey.get(node.name()).is_some_and(HostFacts::is_control_plane)
    };
    match nodes.iter().find(claims_control_plane) {
        Some(node) => {
            Err(Error::Refused(format!("{} has a control plane's manifests, but not its label", node.name())))
        }
        None => Ok(survey),
    }
}

pub(super) fn set_effective_ids(record: &mut Record<RootCa>, survey: &Survey) {
    for (name, host) in &mut record.hosts {
        host.effective_id = survey.get(name).and_then(effective_id);
    }
}

fn effective_id(facts: &HostFacts) -> Option<String> {
    facts.trusted().first().map(|ca| ca.id())
}

/// A worker's CAs are left out: whatever a worker added would come to be trusted by every API server.
pub(super) fn cas_of_the_control_plane(survey: &Survey) -> Bundle {
    let control_plane = survey.values().filter(|facts| facts.is_control_plane());
    control_plane.flat_map(|facts| facts.trusted().to_vec()).collect()
}
