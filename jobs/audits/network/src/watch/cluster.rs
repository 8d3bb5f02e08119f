//! Follows a cluster's nodes, agents and endpoints for as long as a watch runs.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use jiff::Timestamp;
use keelwatch_kube::{Cluster, Node};
use keelwatch_node_jobs::{AgentPlan, Fleet, Place, Presence, StandingAgents, agent_name};
use keelwatch_results::network::Network;
use tokio::time::{Instant, sleep, timeout};

use super::{LAST_VERDICT_TIME, Watch, timestamp};
use crate::{
    Error, Options, conditions,
    model::GapKind,
    nodes::{self, Availability},
    site::{
        Site, SiteAgent,
        cluster::{placement, site_without_agents},
        endpoints::Lookups,
    },
};

/// The agents get this much more than the watch's duration: for its start, and for the last verdict.
const EXTRA_LIFETIME: Duration = Duration::from_secs(180);
const USUAL_PAUSE: Duration = Duration::from_secs(10);
const SHORTEST_PAUSE: Duration = Duration::from_secs(2);
const API_TIME: Duration = Duration::from_secs(5);
/// The pauses and the deadline grow by their own length for every so many nodes.
const NODES_PER_STEP: f64 = 200.0;

impl Watch {
    /// The caller removes the fleet afterwards, even if this is cancelled.
    pub async fn run_on_cluster(
        &self,
        cluster: &Cluster,
        fleet: &Fleet,
        progress: &dyn Fn(&str),
    ) -> Result<()> {
        let options = self.observer.borrow().options.clone();
        let nodes = cluster.nodes(options.node_selector.as_deref()).await.map_err(Error::Nodes)?;
        let (networks, isolated) = placement(&options);
        // No node is left out by name, because one that is down now needs its agents when it returns.
        let wanted = Vec::from_iter(&nodes);
        let plan = AgentPlan { listed: &nodes, wanted: &wanted, networks: &networks, isolated: &isolated };
        let lifetime = options.duration + options.warm_up + LAST_VERDICT_TIME + EXTRA_LIFETIME;
        let agents = fleet.start_standing(&plan, lifetime, progress).await?;
        let following = self.follow(cluster, fleet, agents, Lookups::make(cluster, fleet).await, &options);
        let attach = async |(_, network): &Place, agent: &SiteAgent| {
            fleet.attach(agent.pod.as_deref().unwrap_or_default(), *network).await
        };
        tokio::select! {
            result = self.run(attach) => result,
            never = following => never,
        }
    }

    async fn follow<T>(
        &self,
        cluster: &Cluster,
        fleet: &Fleet,
        mut agents: StandingAgents<'_>,
        mut lookups: Lookups,
        options: &Options,
    ) -> T {
        loop {
            let scale = 1.0 + self.observer.borrow().site.hosts.len() as f64 / NODES_PER_STEP;
            let looking = async {
                let nodes = cluster
                    .nodes(options.node_selector.as_deref())
                    .await
                    .map_err(|error| error.to_string())?;
                let eligible = Vec::from_iter(nodes.iter().filter(|node| node.takes_node_pods()));
                let (presences, ()) = tokio::join!(agents.survey(&eligible), lookups.refresh(fleet));
                Ok((presences.map_err(|error| error.to_string())?, nodes))
            };
            let looked = timeout(API_TIME.mul_f64(scale), looking).await;
            match looked.unwrap_or(Err("it does not answer".to_owned())) {
                Ok((presences, nodes)) => {
                    self.take_cluster(&nodes, presences, lookups.clone(), options);
                    if options.node_conditions {
                        self.set_conditions(cluster, &nodes).await;
                    }
                }
                Err(problem) => {
                    let api_problem = &mut self.observer.borrow_mut().api_problem;
                    *api_problem =
                        Some((api_problem.as_ref().map_or(self.clock.now(), |(since, _)| *since), problem));
                }
            }
            self.pause(scale).await;
        }
    }

    /// It is cut short by anything that a change in the cluster could explain.
    async fn pause(&self, scale: f64) {
        let until = Instant::now() + USUAL_PAUSE.mul_f64(scale);
        let revision = self.revision();
        sleep(SHORTEST_PAUSE.mul_f64(scale)).await;
        let is_worth_a_look = || {
            let mut observer = self.observer.borrow_mut();
            let is_silent = observer.contacts.last_heard().is_none_or(|at| self.clock.now() - at > 2_000);
            std::mem::take(&mut observer.has_new_failure)
                || is_silent
                || !observer.is_warm
                || observer.tracker.revision != revision
        };
        while Instant::now() < until && !is_worth_a_look() {
            sleep(Duration::from_millis(250)).await;
        }
    }

    fn take_cluster(
        &self,
        nodes: &[Node],
        presences: HashMap<Place, Presence>,
        lookups: Lookups,
        options: &Options,
    ) {
        let now = self.clock.now();
        let mut site = site_of(nodes, presences, timestamp(now), options);
        lookups.add_to(&mut site, self.pod_hello.borrow().as_slice(), options);
        let mut observer = self.observer.borrow_mut();
        observer.api_problem = None;
        observer.cordoned =
            nodes.iter().filter(|node| node.is_cordoned()).map(|node| node.name().to_owned()).collect();
        observer.set_site(site, now);
    }

    async fn set_conditions(&self, cluster: &Cluster, nodes: &[Node]) {
        let changes = match &*self.observer.borrow() {
            observer if observer.is_warm => {
                conditions::changes(nodes, &observer.sweep, &observer.open_faults())
            }
            _ => return,
        };
        let applied = timeout(API_TIME, conditions::apply_all(cluster, changes)).await;
        if let Ok(result) = applied {
            self.condition_trouble.replace(result.err());
        }
    }
}

fn site_of(
    nodes: &[Node],
    mut presences: HashMap<Place, Presence>,
    now: Timestamp,
    options: &Options,
) -> Site {
    let (mut site, _) = site_without_agents(nodes, now, options);
    let availability: HashMap<_, _> =
        nodes.iter().map(|node| (node.name(), Availability::of(node, now))).collect();
    for end @ (id, network) in
        (0..site.hosts.len() as u32).flat_map(|id| [(id, Network::Host), (id, Network::Pod)])
    {
        let node = site.hosts[id as usize].name.clone();
        let Some(presence) = presences.remove(&(node.clone(), network)) else { continue };
        match (presence, availability[node.as_str()]) {
            // A node that is down is still probed, to see when it returns.
            (Presence::Running { pod, addresses }, Availability::Up | Availability::Down) => {
                let agent = SiteAgent {
                    name: agent_name(&node, network),
                    pod: Some(pod),
                    addresses,
                    ..Default::default()
                };
                site.members.insert(end, agent);
            }
            (Presence::Refused(reason), _) if network == Network::Host => {
                site.host_network_refused = Some(reason)
            }
            (Presence::Refused(reason), Availability::Up) => {
                site.add_gap(end, GapKind::Absent, format!("its pod was refused: {reason}"))
            }
            (Presence::Starting(reason), Availability::Up) => site.add_gap(end, GapKind::Churn, reason),
            (Presence::Absent(reason), Availability::Up) => site.add_gap(end, GapKind::Absent, reason),
            (Presence::NoNetwork(reason), Availability::Up) => {
                site.add_gap(end, GapKind::NoPodNetwork, reason)
            }
            _ => {}
        }
    }
    let (findings, _) = nodes::judge(nodes, &[], now);
    site.node_findings = findings.into_iter().filter(|finding| finding.until.is_none()).collect();
    site
}
