//! Agents on a cluster's nodes: starting them as Jobs, reaching them through the API server, and removing them.

mod on_node;
mod pod;
mod services;
mod task;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    time::Duration,
};

use async_recursion::async_recursion as boxed;
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use keelwatch_agent::{Key, Link};
use keelwatch_kube::{Cluster, Error as ApiError, Node, NodeJobs, NodePod, PodState};
use keelwatch_results::{network::Network, text::count};
pub use on_node::{HOST_MOUNT, ORDER_VARIABLE, OnNode, SECRET_MOUNT};
use serde_json::Value;
pub use services::{Backend, KubernetesService};
pub use task::NodeTask;
use tokio::time::{Instant, sleep, timeout};

const CUT_OFF: &str =
    "its agent exited early, which happens when its connection through the API server is lost";
const BASE_START_TIME: Duration = Duration::from_secs(90);
/// The Job controller and the scheduler each handle a few tens of pods a second.
const START_TIME_PER_AGENT: Duration = Duration::from_millis(150);
/// This allows time for the Job of a killed sweep to be deleted after its deadline.
const TURN_MARGIN: Duration = Duration::from_secs(40);
const ATTACH_TIME: Duration = Duration::from_secs(10);
const ATTACH_TRIES: usize = 2;
const CREATES_AT_ONCE: usize = 16;
const ATTACHES_AT_ONCE: usize = 200;
const SILENT: &str = "its kubelet has stopped reporting, so it cannot start a pod";

#[derive(Debug, Clone)]
pub struct AgentOptions {
    pub namespace: String,
    /// The namespace for pods that need the host's network or files.
    pub host_namespace: String,
    pub image: String,
    pub pull_policy: Option<String>,
    pub pull_secrets: Vec<String>,
    pub port: u16,
    pub labels: BTreeMap<String, String>,
    pub priority_class: Option<String>,
    /// The default grows with the number of agents.
    pub start_timeout: Option<Duration>,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} in the namespace {namespace}: {cause}")]
pub struct Error {
    action: &'static str,
    namespace: String,
    pub cause: ApiError,
}

/// The place where an agent should run.
#[derive(Clone, Copy)]
pub struct AgentPlacement<'a> {
    pub node: &'a Node,
    pub network: Network,
    /// Whether the agent is a backend of the Service that `Fleet::expose` creates.
    pub in_service: bool,
}

pub enum Agent {
    /// The agent answers its peers. If `link` is an error, keelwatch cannot send it tasks.
    Running {
        addresses: Vec<SocketAddr>,
        link: Result<Link, String>,
    },
    Absent(String),
    /// Admission does not allow such a pod.
    Refused(String),
}

/// One run's agents. They end by themselves, but `remove` is quicker.
pub struct Fleet {
    cluster: Cluster,
    options: AgentOptions,
    jobs: NodeJobs,
    host_jobs: NodeJobs,
    run: String,
    secret: String,
    /// References to the Jobs whose pods started on the pod network.
    owners: RefCell<Vec<Value>>,
    /// The agent whose Job is named after the port. That Job is a lock: the run that created it owns the port
    /// on every host.
    port_holder: Cell<Option<usize>>,
}

impl Fleet {
    pub fn new(cluster: &Cluster, options: AgentOptions) -> Self {
        let run = format!("{:08x}", fastrand::u32(..));
        let [jobs, host_jobs] = [&options.namespace, &options.host_namespace]
            .map(|namespace| NodeJobs::new(cluster, namespace, &run));
        Self {
            cluster: cluster.clone(),
            options,
            jobs,
            host_jobs,
            run,
            secret: Key::random_secret(),
            owners: RefCell::default(),
            port_holder: Cell::default(),
        }
    }

    /// Starts one agent for each placement, and returns them in order. They run for at most `working_time`
    /// after the start deadline.
    #[boxed(?Send)]
    pub async fn launch(
        &self,
        placements: &[AgentPlacement<'_>],
        working_time: Duration,
        progress: &dyn Fn(&str),
    ) -> Result<Vec<Agent>, Error> {
        let start_time = self.start_time(placements.len());
        self.wait_for_the_port(placements, start_time + working_time, progress).await?;
        let deadline = Instant::now() + start_time;
        progress(&format!(
            "Starting {} in the namespace {}",
            count(placements.len(), "agent"),
            self.options.namespace
        ));
        let creating = placements
            .iter()
            .enumerate()
            .map(|(index, placement)| self.create(index, placement, start_time + working_time));
        let created: Vec<_> = stream::iter(creating).buffered(CREATES_AT_ONCE).try_collect().await?;

        let known: Vec<_> = created.iter().map(|job| job.as_ref().err().cloned()).collect();
        let states = self.wait_for_start(&known, deadline).await?;
        let may_own = |(_, (state, placement)): &(_, (&PodState, &AgentPlacement))| {
            matches!(state, PodState::Running { .. }) && placement.network == Network::Pod
        };
        let owners = created.into_iter().zip(states.iter().zip(placements)).filter(may_own);
        self.owners.replace(owners.filter_map(|(job, _)| job.ok()).collect());

        progress("Attaching to the agents");
        let reaching =
            states.into_iter().zip(placements).map(|(state, placement)| self.reach(state, placement.network));
        Ok(stream::iter(reaching).buffered(ATTACHES_AT_ONCE).collect().await)
    }

    /// Returns why each of the first `count` agents has stopped, if it has.
    #[boxed(?Send)]
    pub async fn ended(&self, count: usize) -> Result<Vec<Option<String>>, Error> {
        let mut pods = self.pods().await?;
        let reason = |index| match pods.remove(&self.job_name(index)) {
            None => Some("its pod was deleted".to_owned()),
            Some(NodePod { state: PodState::Over(_), exit_code: Some(0), .. }) => Some(CUT_OFF.to_owned()),
            Some(NodePod { state: PodState::Running { .. }, .. }) => None,
            Some(NodePod {
                state: PodState::Over(reason) | PodState::Waiting(reason) | PodState::Refused(reason),
                ..
            }) => Some(reason),
        };
        Ok((0..count).map(reason).collect())
    }

    #[boxed(?Send)]
    pub async fn remove(&self) -> Result<(), Error> {
        let removals = self
            .in_use()
            .map(async |jobs| jobs.remove().await.map_err(cannot("delete the agents' Jobs", jobs)));
        join_all(removals).await.into_iter().collect()
    }

    /// Waits for another sweep for as long as this sweep could take.
    async fn wait_for_the_port(
        &self,
        placements: &[AgentPlacement<'_>],
        lifetime: Duration,
        progress: &dyn Fn(&str),
    ) -> Result<(), Error> {
        let first = placements
            .iter()
            .position(|placement| placement.network == Network::Host && !placement.node.is_silent());
        self.port_holder.set(first);
        let Some(index) = first else { return Ok(()) };
        let give_up = Instant::now() + lifetime + TURN_MARGIN;
        let mut has_waited = false;
        loop {
            match self.create(index, &placements[index], lifetime).await {
                Err(error) if error.cause.is_status(409) && Instant::now() < give_up => {
                    if !std::mem::replace(&mut has_waited, true) {
                        progress(&format!("Waiting for another sweep to release port {}", self.options.port));
                    }
                    sleep(Duration::from_secs(2)).await;
                }
                Err(error) if error.cause.is_status(409) => {
                    return Err(Error {
                        action: "get the agents' port from another sweep (choose a different one with \
                             --agent-port)",
                        ..error
                    });
                }
                other => return other.map(drop),
            }
        }
    }

    fn jobs_on(&self, network: Network) -> &NodeJobs {
        let is_apart = network == Network::Host && self.options.host_namespace != self.options.namespace;
        if is_apart { &self.host_jobs } else { &self.jobs }
    }

    /// We may have no rights in the other namespace, or it may not exist.
    fn in_use(&self) -> impl Iterator<Item = &NodeJobs> {
        [&self.jobs, &self.host_jobs].into_iter().filter(|jobs| jobs.may_have_any())
    }

    async fn pods(&self) -> Result<HashMap<String, NodePod>, Error> {
        let mut pods = HashMap::new();
        for jobs in self.in_use() {
            pods.extend(jobs.pods().await.map_err(cannot("list pods", jobs))?);
        }
        Ok(pods)
    }

    /// Returns the Job's owner reference or, if no Job is created, the agent's final state.
    async fn create(
        &self,
        index: usize,
        placement: &AgentPlacement<'_>,
        lifetime: Duration,
    ) -> Result<Result<Value, PodState>, Error> {
        if placement.node.is_silent() {
            return Ok(Err(PodState::Over(SILENT.to_owned())));
        }
        let name = self.job_name(index);
        let jobs = self.jobs_on(placement.network);
        match jobs.create(pod::job(&name, placement, &self.options, &self.secret, lifetime)).await {
            Ok(owner) => Ok(Ok(owner)),
            // GKE Autopilot, and admission policies, refuse the Job itself.
            Err(cause) if placement.network == Network::Host && cause.is_admission_refusal() => {
                Ok(Err(PodState::Refused(cause.to_string())))
            }
            Err(cause) => Err(cannot("create Jobs", jobs)(cause)),
        }
    }

    /// `known` has the state of each agent that has no Job.
    async fn wait_for_start(
        &self,
        known: &[Option<PodState>],
        deadline: Instant,
    ) -> Result<Vec<PodState>, Error> {
        let mut states: Vec<_> = known
            .iter()
            .map(|state| state.clone().unwrap_or(PodState::Waiting("its pod was not created".to_owned())))
            .collect();
        let pause = Duration::from_millis(500 + 2 * known.len() as u64);
        loop {
            sleep(pause).await;
            let mut seen = self.pods().await?;
            let mut refusals = HashMap::new();
            if seen.len() < known.iter().filter(|state| state.is_none()).count() {
                // If Events cannot be read, the only effects are a vaguer reason and a longer wait.
                for jobs in self.in_use() {
                    refusals.extend(jobs.refusals().await.unwrap_or_default());
                }
            }
            for (index, state) in states.iter_mut().enumerate() {
                let name = self.job_name(index);
                if let Some(now) = seen.remove(&name).map(|pod| pod.state).or(refusals.remove(&name)) {
                    *state = now;
                }
            }
            if Instant::now() >= deadline || !states.iter().any(|state| matches!(state, PodState::Waiting(_)))
            {
                return Ok(states);
            }
        }
    }

    async fn reach(&self, state: PodState, network: Network) -> Agent {
        match state {
            PodState::Running { pod, addresses } => Agent::Running {
                addresses: addresses.into_iter().map(|ip| SocketAddr::new(ip, self.options.port)).collect(),
                link: self.attach(&pod, network).await,
            },
            PodState::Waiting(reason) | PodState::Over(reason) => Agent::Absent(reason),
            PodState::Refused(reason) => Agent::Refused(reason),
        }
    }

    async fn attach(&self, pod: &str, network: Network) -> Result<Link, String> {
        let mut problem = String::new();
        for _ in 0..ATTACH_TRIES {
            problem = match timeout(ATTACH_TIME, self.jobs_on(network).attach(pod)).await {
                Ok(Ok((from, to))) => {
                    return Link::over(from, to)
                        .await
                        .map_err(|error| format!("its agent did not answer: {error}"));
                }
                Ok(Err(error)) => error.to_string(),
                Err(_) => "no answer".to_owned(),
            };
            sleep(Duration::from_millis(500)).await;
        }
        Err(format!("keelwatch could not attach to its agent through the kubelet: {problem}"))
    }

    fn start_time(&self, pods: usize) -> Duration {
        self.options.start_timeout.unwrap_or(BASE_START_TIME + START_TIME_PER_AGENT * pods as u32)
    }

    fn job_name(&self, index: usize) -> String {
        match self.port_holder.get() == Some(index) {
            true => format!("keelwatch-agent-port-{}", self.options.port),
            false => format!("keelwatch-agent-{}-{index}", self.run),
        }
    }
}

fn cannot(action: &'static str, jobs: &NodeJobs) -> impl FnOnce(ApiError) -> Error {
    move |cause| Error { action, namespace: jobs.namespace().to_owned(), cause }
}

/// Returns the name that an agent reports to its peers.
pub fn agent_name(node: &str, network: Network) -> String {
    format!("{node}/{}", network.as_str())
}
