//! The agents of a watch. They outlive a broken connection, and a node that joins gets its own.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use async_recursion::async_recursion as boxed;
use keelwatch_kube::{Cluster, Node, NodePod, PodState};
use keelwatch_results::network::Network;
use tokio::time::Instant;

use crate::{
    AgentOptions, AgentPlan, Error, Fleet,
    launch::{Place, place, place_of},
    owners::port_lock,
    startup::Startup,
};

/// A watch takes one of this many ports above that of a sweep. Then a sweep can run during it, and so can the
/// watch that takes over, even if the agents of one that was killed have not expired yet.
const WATCH_PORTS: u16 = 3;

pub enum Presence {
    Running {
        pod: String,
        addresses: Vec<SocketAddr>,
    },
    /// It still has time to start.
    Starting(String),
    Absent(String),
    /// The CNI plugin gave its pod no address or no network.
    NoNetwork(String),
    /// Admission does not allow such a pod.
    Refused(String),
}

pub struct StandingAgents<'a> {
    fleet: &'a Fleet,
    /// What an agent on each network starts as.
    unstarted: Vec<(Network, Startup)>,
    /// The agents that do not run, and since when.
    waiting: HashMap<Place, (Instant, Startup)>,
}

impl Fleet {
    pub async fn for_a_watch(cluster: &Cluster, options: AgentOptions) -> Self {
        let mut fleet = Self { is_standing: true, ..Self::new(cluster, options) };
        let sweep_port = fleet.options.port;
        for port in (1..=WATCH_PORTS).map(|step| sweep_port.saturating_add(step)) {
            fleet.options.port = port;
            if !fleet.jobs_on(Network::Host).has_job(&port_lock(port)).await.unwrap_or(false) {
                break;
            }
        }
        fleet
    }

    /// It does not wait for the agents to start.
    #[boxed(?Send)]
    pub async fn start_standing<'a>(
        &'a self,
        plan: &AgentPlan<'_>,
        working_time: Duration,
        progress: &dyn Fn(&str),
    ) -> Result<StandingAgents<'a>, Error> {
        let created = self.create_all_agents(plan, working_time, progress).await?;
        let first_on = |network: &Network| {
            let (_, startup) = created.iter().find(|((_, on), _)| on == network)?;
            Some((*network, startup.clone()))
        };
        let unstarted = plan.networks.iter().filter_map(first_on).collect();
        Ok(StandingAgents { fleet: self, unstarted, waiting: HashMap::new() })
    }
}

impl StandingAgents<'_> {
    /// Returns the state of the agent on each network of each of `nodes`.
    #[boxed(?Send)]
    pub async fn survey(&mut self, nodes: &[&Node]) -> Result<HashMap<Place, Presence>, Error> {
        let mut pods = self.fleet.pods().await?;
        pods.sort_by_key(|pod| !pod.is_deleted);
        let mut pods: HashMap<_, _> =
            pods.into_iter().filter_map(|pod| Some((place_of(&pod)?, pod))).collect();
        let (refusals, warnings) = match self.waiting.is_empty() {
            true => Default::default(),
            false => self.fleet.refusals_and_warnings().await,
        };
        let start_time = self.fleet.start_time(nodes.len() * self.unstarted.len());
        let mut waited = std::mem::take(&mut self.waiting);
        let mut found = HashMap::new();
        for (node, (network, unstarted)) in
            nodes.iter().flat_map(|node| self.unstarted.iter().map(move |it| (node, it)))
        {
            let place = place(node, *network);
            let presence = match pods.remove(&place) {
                Some(NodePod { name, running_at, .. }) if !running_at.is_empty() => {
                    let with_port = |ip| SocketAddr::new(ip, self.fleet.options.port);
                    Presence::Running {
                        pod: name,
                        addresses: running_at.into_iter().map(with_port).collect(),
                    }
                }
                pod => {
                    let (since, mut startup) =
                        waited.remove(&place).unwrap_or((Instant::now(), unstarted.clone()));
                    startup.update(pod, &refusals, &warnings, since.elapsed());
                    let presence = presence_of(&startup, since.elapsed(), start_time);
                    self.waiting.insert(place.clone(), (since, startup));
                    presence
                }
            };
            found.insert(place, presence);
        }
        Ok(found)
    }
}

fn presence_of(startup: &Startup, waited: Duration, start_time: Duration) -> Presence {
    match startup.state.clone() {
        PodState::Waiting(reason) if waited < start_time && startup.may_start(waited) => {
            Presence::Starting(reason)
        }
        PodState::Waiting(reason) if startup.has_no_network() => Presence::NoNetwork(reason),
        PodState::Waiting(reason) | PodState::Over(reason) => Presence::Absent(reason),
        PodState::Refused(reason) => Presence::Refused(reason),
        PodState::Running { .. } => Presence::Starting("its pod has no address".to_owned()),
    }
}
