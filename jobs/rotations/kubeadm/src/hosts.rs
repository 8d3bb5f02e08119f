//! How a rotation reaches the hosts.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{batch::v1::Job, coordination::v1::Lease};
use keelwatch_audit::{Audit, Context, NodeJobs};
use keelwatch_kube::{Cluster, Collection, Node, ObjectRef};
use keelwatch_node_files::paths;
use keelwatch_node_jobs::{AgentOptions, Fleet, NodeTask};
use keelwatch_results::{Name, Outcome, Waivers, rotation::ROTATION_RECORD, text::some_of};
use keelwatch_rotation_driver::{Error, Kind, Rotation, Wait, cannot};
use keelwatch_x509::Certificate;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::{
    flags::CONTROLLER_MANAGER,
    host::HostFacts,
    protocol::{Order, STATE_FOLDER, SigningRequest},
};

/// It covers a step, its health check, its undo and the check after that.
pub const STEP_TIME: Duration = Duration::from_secs(330);
const SURVEY_TIME: Duration = Duration::from_secs(60);
/// It lets a Job start on a node that is at its pod limit, by preempting another pod.
const PRIORITY_CLASS: &str = "system-node-critical";
const KUBE_VIP_LEASE: &str = "plndr-cp-lock";
const SURVEY_TASK: &str = "survey";
const STEP_TASK: &str = "rotate";
const READ_MOUNTS: [(&str, &str); 2] = [(paths::KUBERNETES, "Directory"), (paths::KUBELET_PKI, "Directory")];
const WRITE_MOUNTS: [(&str, &str); 3] = [READ_MOUNTS[0], READ_MOUNTS[1], (STATE_FOLDER, "DirectoryOrCreate")];

/// Each node's facts, or why it gave none, by name.
pub type Answers<T = HostFacts> = BTreeMap<String, Result<T, String>>;
/// Each host's facts, by the name of its node.
pub type Survey = BTreeMap<String, HostFacts>;
/// Each audit's name, with its result or why it has none.
pub type AuditResults = Vec<(&'static str, Result<Outcome, String>)>;
type Sign<'a> = &'a dyn Fn(&SigningRequest) -> Result<Certificate, String>;

pub trait Hosts {
    fn send(&self, nodes: &[&Node], delivery: Delivery) -> impl Future<Output = Result<Answers, Error>>;

    /// The name of a step that is still running on some host, perhaps for a runner that was killed.
    fn running_step(&self) -> impl Future<Output = Result<Option<String>, Error>>;

    /// Runs the audits of the preflight, with the user's waivers applied.
    fn audit(&self, with_pods: bool) -> impl Future<Output = AuditResults>;
}

/// An order, with what the host is given to carry it out.
pub struct Delivery<'a> {
    pub order: Order,
    /// Whether the host can read the rotation's Secret. Only control-plane hosts ever may.
    pub with_keys: bool,
    /// Answers a worker's requests for certificates.
    pub sign: Option<Sign<'a>>,
}

/// Reaches each host with a Job.
pub struct HostJobs {
    /// Its default namespace is where the Jobs run.
    pub cluster: Cluster,
    /// A plan that starts no pod needs none.
    pub agents: Option<AgentOptions>,
    pub preflight: PreflightAudits,
}

pub struct PreflightAudits {
    pub audits: Vec<Box<dyn Audit>>,
    pub context: Context,
    pub waivers: Waivers,
    pub cluster_name: Name,
}

impl Hosts for HostJobs {
    async fn send(
        &self,
        nodes: &[&Node],
        Delivery { order, with_keys, sign }: Delivery<'_>,
    ) -> Result<Answers, Error> {
        let reply = sign.map(|sign| {
            move |question: &str| {
                let request =
                    serde_json::from_str(question).map_err(|_| "the request cannot be read".to_owned());
                json!(request.and_then(|request| sign(&request))).to_string()
            }
        });
        self.run_order(nodes, &order, with_keys, reply.as_ref().map(|reply| reply as &dyn Fn(&str) -> String))
            .await
    }

    async fn running_step(&self) -> Result<Option<String>, Error> {
        let selector = format!("app.kubernetes.io/name=keelwatch,app.kubernetes.io/component={STEP_TASK}");
        let steps = Collection::namespaced::<Job>(self.cluster.namespace()).with_labels(selector.as_str());
        let name_if_running = |job: Job| {
            let has_ended =
                job.status.is_some_and(|status| status.succeeded > Some(0) || status.failed > Some(0));
            job.metadata.name.filter(|_| !has_ended)
        };
        let (names, _) = self.cluster.list_as(&steps, name_if_running).await.map_err(cannot("list Jobs"))?;
        Ok(names.into_iter().flatten().next())
    }

    async fn audit(&self, with_pods: bool) -> AuditResults {
        let PreflightAudits { audits, context, waivers, cluster_name } = &self.preflight;
        let mut results = Vec::new();
        for audit in audits {
            let fleet = self.fleet().filter(|_| with_pods && audit.node_jobs() != NodeJobs::None);
            let mut outcome = audit.audit_cluster(&self.cluster, fleet.as_ref(), context).await;
            if let Some(fleet) = &fleet {
                remove(fleet).await;
            }
            for finding in outcome.iter_mut().flat_map(|outcome| &mut outcome.findings) {
                waivers.mark(finding, cluster_name, Timestamp::now());
            }
            results.push((audit.about().name(), outcome.map_err(|error| format!("{error:#}"))));
        }
        results
    }
}

impl HostJobs {
    pub(crate) async fn run_order<T: DeserializeOwned>(
        &self,
        nodes: &[&Node],
        order: &Order,
        with_keys: bool,
        reply: Option<&dyn Fn(&str) -> String>,
    ) -> Result<Answers<T>, Error> {
        let may_write = match order {
            Order::Task(task) => task.action.may_write(),
            other => !matches!(other, Order::Survey { .. }),
        };
        let task = NodeTask {
            name: if may_write { STEP_TASK } else { SURVEY_TASK },
            order: json!(order).to_string(),
            mounts: if may_write { &WRITE_MOUNTS } else { &READ_MOUNTS },
            may_write,
            sees_processes: true,
            secret: with_keys.then_some(ROTATION_RECORD),
            working_time: if may_write { STEP_TIME } else { SURVEY_TIME },
            reply,
        };
        let fleet =
            self.fleet().ok_or_else(|| Error::Refused("reading the hosts needs --image".to_owned()))?;
        let answers = fleet
            .run_task(nodes, &task)
            .await
            .map_err(|error| Error::from_api(error.to_string(), &error.cause))?;
        remove(&fleet).await;
        let parse = |answer: String| {
            serde_json::from_str(&answer)
                .map_err(|_| "its answer cannot be read: use the image of this version".to_owned())
        };
        let names = nodes.iter().map(|node| node.name().to_owned());
        Ok(names.zip(answers.into_iter().map(|answer| answer.and_then(parse))).collect())
    }

    fn fleet(&self) -> Option<Fleet> {
        let mut agents = self.agents.clone()?;
        agents.host_namespace = self.cluster.namespace().to_owned();
        agents.priority_class.get_or_insert_with(|| PRIORITY_CLASS.to_owned());
        Some(Fleet::new(&self.cluster, agents))
    }
}

/// A runner that was killed may have left a host in the middle of its step.
pub async fn wait_for_earlier_jobs<K: Kind>(
    hosts: &impl Hosts,
    rotation: &Rotation<'_, K>,
) -> Result<(), Error> {
    rotation
        .wait_for(STEP_TIME * 2, async || {
            Ok(match hosts.running_step().await? {
                Some(job) => Wait::Waiting(format!("the Job {job} is still running on its host")),
                None => Wait::Ready(()),
            })
        })
        .await
}

pub async fn without_leaving_nodes<K: Kind, T>(
    rotation: &Rotation<'_, K>,
    answers: Answers<T>,
) -> Result<Answers<T>, Error> {
    let mut kept = Answers::new();
    for (name, answer) in answers {
        if answer.is_ok() || !rotation.drop_host_if_leaving(&name).await? {
            kept.insert(name, answer);
        }
    }
    Ok(kept)
}

pub fn all_answered<T>(answers: Answers<T>) -> Result<BTreeMap<String, T>, Error> {
    let unread: Vec<_> = answers
        .iter()
        .filter_map(|(name, answer)| Some(format!("{name}: {}", answer.as_ref().err()?)))
        .collect();
    if !unread.is_empty() {
        return Err(Error::Failed(format!("not every host could be read: {}", some_of(&unread))));
    }
    Ok(answers.into_iter().filter_map(|(name, answer)| Some((name, answer.ok()?))).collect())
}

/// The hosts that lead the controller manager, and kube-vip. It only affects an order, so a failed read is no error.
pub async fn leaders(cluster: &Cluster) -> Vec<String> {
    let mut hosts = Vec::new();
    for name in [CONTROLLER_MANAGER, KUBE_VIP_LEASE] {
        let lease = cluster.get::<Lease>(&ObjectRef::namespaced::<Lease>("kube-system", name)).await;
        let holder = lease.ok().flatten().and_then(|lease| lease.spec?.holder_identity);
        hosts.extend(holder.and_then(|holder| Some(holder.split('_').next()?.to_owned())));
    }
    hosts
}

async fn remove(fleet: &Fleet) {
    if let Err(error) = fleet.remove().await {
        tracing::warn!("Could not delete the Jobs, which will expire by themselves: {error}");
    }
}
