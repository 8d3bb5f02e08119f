//! Starts agents as short-lived DaemonSets. Karpenter and the cluster autoscaler ignore such pods.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use async_recursion::async_recursion as boxed;
use futures::{StreamExt, TryStreamExt, stream};
use keelwatch_agent::Link;
use keelwatch_kube::{Node, NodeJob, NodePod, Owner, PodState};
use keelwatch_results::{network::Network, text::count};
use tokio::time::{Instant, sleep, timeout};

use crate::{
    AgentPlan, CREATES_AT_ONCE, Error, Fleet, cannot,
    placement::Group,
    pod::{self, NETWORK_LABEL},
    startup::Startup,
};

const CUT_OFF: &str =
    "its agent exited early, which happens when its connection through the API server is lost";
/// Pods that start without trouble cost no list of Events.
const EVENTS_AFTER: Duration = Duration::from_secs(2);
const ATTACH_TIME: Duration = Duration::from_secs(10);
const ATTACH_TRIES: usize = 2;
const ATTACHES_AT_ONCE: usize = 200;

pub enum Agent {
    /// The agent answers its peers. If `link` is an error, keelwatch cannot send it tasks.
    Running {
        pod: String,
        addresses: Vec<SocketAddr>,
        link: Result<Link, String>,
    },
    Absent(String),
    /// The CNI plugin gave its pod no address or no network.
    NoNetwork(String),
    /// Admission does not allow such a pod.
    Refused(String),
}

/// A node's name, and one of its networks.
pub type Place = (String, Network);

impl Fleet {
    /// Starts an agent on each network of each wanted node. They run for at most `working_time` after the start
    /// deadline.
    #[boxed(?Send)]
    pub async fn launch(
        &self,
        plan: &AgentPlan<'_>,
        working_time: Duration,
        progress: &dyn Fn(&str),
    ) -> Result<HashMap<(String, Network), Agent>, Error> {
        let mut startups = self.create_all_agents(plan, working_time, progress).await?;
        self.wait_for_start(&mut startups, self.start_time(plan.wanted.len() * plan.networks.len())).await?;

        progress("Attaching to the agents");
        let reach = async |(place, startup): (Place, Startup)| {
            let agent = self.reach(startup, place.1).await;
            (place, agent)
        };
        Ok(stream::iter(startups).map(reach).buffer_unordered(ATTACHES_AT_ONCE).collect().await)
    }

    /// Returns why each of these pods has stopped, if it has.
    #[boxed(?Send)]
    pub async fn ended(&self, names: &[&str]) -> Result<Vec<Option<String>>, Error> {
        let mut pods: HashMap<_, _> =
            self.pods().await?.into_iter().map(|pod| (pod.name.clone(), pod)).collect();
        let reason = |name: &&str| match pods.remove(*name) {
            None => Some("its pod was deleted".to_owned()),
            Some(NodePod { state: PodState::Over(_), exit_code: Some(0), .. }) => Some(CUT_OFF.to_owned()),
            Some(NodePod { state: PodState::Running { .. }, .. }) => None,
            Some(NodePod {
                state: PodState::Over(reason) | PodState::Waiting(reason) | PodState::Refused(reason),
                ..
            }) => Some(reason),
        };
        Ok(names.iter().map(reason).collect())
    }

    pub(crate) async fn create_all_agents(
        &self,
        plan: &AgentPlan<'_>,
        working_time: Duration,
        progress: &dyn Fn(&str),
    ) -> Result<HashMap<Place, Startup>, Error> {
        let agents = plan.wanted.len() * plan.networks.len();
        let lifetime = self.start_time(agents) + working_time;
        progress(&format!("Starting {} in the namespace {}", count(agents, "agent"), self.options.namespace));
        let mut startups = HashMap::new();
        for network in plan.networks.iter().filter(|_| agents > 0) {
            match self.create_agents(plan, *network, lifetime, progress).await {
                Ok(created) => startups.extend(created),
                // GKE Autopilot, and admission policies, refuse the Job itself.
                Err(error) if *network == Network::Host && error.cause.is_admission_refusal() => {
                    let refused = |node: &&Node| (place(node, *network), Startup::refused(&error.cause));
                    startups.extend(plan.wanted.iter().map(refused));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(startups)
    }

    async fn create_agents(
        &self,
        plan: &AgentPlan<'_>,
        network: Network,
        lifetime: Duration,
        progress: &dyn Fn(&str),
    ) -> Result<Vec<(Place, Startup)>, Error> {
        let owner = self.create_owner(network, lifetime, progress).await?;
        let mut created = Vec::new();
        for (index, group) in
            plan.groups_on(network, self.options.node_selector.as_deref()).iter().enumerate()
        {
            let name = self.object_name(format!("{}{index}", network.as_str()));
            let controllers = match self.create_daemon_set(&name, &owner, group, lifetime).await {
                Ok(()) => vec![name; group.nodes.len()],
                Err(error) if error.cause.is_lack_of_access() => {
                    tracing::warn!(
                        "Starting a Job on each node, which can hold back autoscalers, because keelwatch {error}"
                    );
                    self.create_jobs(&name, group, lifetime).await?
                }
                Err(error) => return Err(error),
            };
            let places = group.nodes.iter().map(|node| place(node, network));
            created.extend(places.zip(controllers.into_iter().map(Startup::of)));
        }
        Ok(created)
    }

    async fn create_daemon_set(
        &self,
        name: &str,
        owner: &Owner,
        group: &Group<'_>,
        lifetime: Duration,
    ) -> Result<(), Error> {
        let jobs = self.jobs_on(group.network);
        let labels = pod::labels(&self.options, group.network, group.in_service);
        let pod = self.agent_pod(group.network, lifetime);
        let created = jobs.create_daemon_set(name, owner, labels, pod, &group.node_terms).await;
        created.map_err(cannot("create DaemonSets", jobs))
    }

    /// For an account that may create only Jobs. Returns their names.
    async fn create_jobs(
        &self,
        prefix: &str,
        group: &Group<'_>,
        lifetime: Duration,
    ) -> Result<Vec<String>, Error> {
        let jobs = self.jobs_on(group.network);
        let create = async |(index, node): (usize, &&Node)| {
            let name = format!("{prefix}-{index}");
            let labels = pod::labels(&self.options, group.network, group.in_service);
            let pod = self.agent_pod(group.network, lifetime);
            let created =
                jobs.create(NodeJob { name: &name, node: node.name(), labels, pod, lifetime }).await;
            created.map(|()| name).map_err(cannot("create Jobs", jobs))
        };
        stream::iter(group.nodes.iter().enumerate().map(create)).buffered(CREATES_AT_ONCE).try_collect().await
    }

    async fn wait_for_start(
        &self,
        startups: &mut HashMap<Place, Startup>,
        start_time: Duration,
    ) -> Result<(), Error> {
        let began = Instant::now();
        let pause = Duration::from_millis(300 + 2 * startups.len() as u64);
        while began.elapsed() < start_time
            && startups.values().any(|startup| startup.may_start(began.elapsed()))
        {
            sleep(pause).await;
            let mut pods = self.pods().await?;
            // A DaemonSet replaces a pod that is deleted, and the replacement is the one to keep.
            pods.sort_by_key(|pod| !pod.is_deleted);
            let mut pods: HashMap<_, _> =
                pods.into_iter().filter_map(|pod| Some((place_of(&pod)?, pod))).collect();

            let (refusals, warnings) = match began.elapsed() >= EVENTS_AFTER {
                true => self.refusals_and_warnings().await,
                false => Default::default(),
            };
            for (place, startup) in startups.iter_mut() {
                startup.update(pods.remove(place), &refusals, &warnings, began.elapsed());
            }
        }
        Ok(())
    }

    /// If Events cannot be read, the only effects are a vaguer reason and a longer wait.
    pub(crate) async fn refusals_and_warnings(&self) -> (HashMap<String, PodState>, HashMap<String, String>) {
        let mut refusals = HashMap::new();
        let mut warnings = HashMap::new();
        for jobs in self.in_use() {
            refusals.extend(jobs.refusals().await.unwrap_or_default());
            warnings.extend(jobs.pod_warnings().await.unwrap_or_default());
        }
        (refusals, warnings)
    }

    pub(crate) async fn pods(&self) -> Result<Vec<NodePod>, Error> {
        let mut pods = Vec::new();
        for jobs in self.in_use() {
            pods.extend(jobs.pods().await.map_err(cannot("list pods", jobs))?);
        }
        Ok(pods)
    }

    async fn reach(&self, startup: Startup, network: Network) -> Agent {
        let has_no_network = startup.has_no_network();
        match startup.state {
            PodState::Running { pod, addresses } => Agent::Running {
                addresses: addresses.into_iter().map(|ip| SocketAddr::new(ip, self.options.port)).collect(),
                link: self.attach(&pod, network).await,
                pod,
            },
            PodState::Waiting(reason) if has_no_network => Agent::NoNetwork(reason),
            PodState::Waiting(reason) | PodState::Over(reason) => Agent::Absent(reason),
            PodState::Refused(reason) => Agent::Refused(reason),
        }
    }

    #[boxed(?Send)]
    pub async fn attach(&self, pod: &str, network: Network) -> Result<Link, String> {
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
}

pub(crate) fn place(node: &Node, network: Network) -> Place {
    (node.name().to_owned(), network)
}

pub(crate) fn place_of(pod: &NodePod) -> Option<Place> {
    let label = pod.labels.get(NETWORK_LABEL)?;
    let network = [Network::Host, Network::Pod].into_iter().find(|network| network.as_str() == label)?;
    Some((pod.node.clone()?, network))
}
