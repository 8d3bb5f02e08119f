//! Agents that are started for this sweep, one on each network of each node.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Event;
use keelwatch_kube::{Cluster, Collection, Node};
use keelwatch_node_jobs::{Agent, AgentPlan, Fleet, NodeLabel, agent_name};
use keelwatch_results::{network::Network, text::some_of};

use super::{Site, SiteAgent, endpoints::Lookups};
use crate::{
    Error, Options,
    model::{End, Gap, GapKind, Host},
    nodes::{self, Availability, NodeEvent},
};

/// The time allowed for attaching, retries and the packet size search, in addition to the warm-up and the
/// rounds.
const SWEEP_TIME: Duration = Duration::from_secs(90);
const SWEEP_TIME_PER_NODE: Duration = Duration::from_millis(100);

/// `now` is by the API server's clock.
pub async fn start(
    cluster: &Cluster,
    fleet: &Fleet,
    nodes: &[Node],
    now: Timestamp,
    options: &Options,
    progress: &dyn Fn(&str),
) -> Result<Site, Error> {
    let (mut site, wanted) = site_without_agents(nodes, now, options);
    let (networks, isolated) = placement(options);
    let plan = AgentPlan { listed: nodes, wanted: &wanted, networks: &networks, isolated: &isolated };
    let working_time = options.warm_up
        + options.duration
        + SWEEP_TIME
        + 20 * options.timeout
        + SWEEP_TIME_PER_NODE * wanted.len() as u32;
    let mut agents = fleet.launch(&plan, working_time, progress).await?;
    for id in 0..site.hosts.len() {
        for network in &networks {
            if let Some(agent) = agents.remove(&(site.hosts[id].name.clone(), *network)) {
                add_agent(&mut site, (id as u32, *network), agent);
            }
        }
    }
    let hellos = Vec::from_iter(site.links.values().map(|link| link.hello().clone()));
    Lookups::make(cluster, fleet).await.add_to(&mut site, &hellos, options);
    Ok(site)
}

/// Returns the networks that get agents, and the labels of the isolated nodes.
pub fn placement(options: &Options) -> (Vec<Network>, Vec<NodeLabel>) {
    let networks = options.host_network.then_some(Network::Host).into_iter().chain([Network::Pod]);
    (networks.collect(), options.isolated.iter().map(|pool| pool.0.clone()).collect())
}

/// Also returns the nodes that get agents.
pub fn site_without_agents<'a>(
    nodes: &'a [Node],
    now: Timestamp,
    options: &Options,
) -> (Site, Vec<&'a Node>) {
    let mut site = Site::default();
    let mut wanted = Vec::new();
    for node in nodes.iter().filter(|node| node.takes_node_pods()) {
        let availability = Availability::of(node, now);
        match gap_of(availability) {
            Some((kind, reason)) => site.gaps.push(whole_node_gap(node.name(), kind, reason)),
            None => wanted.push(node),
        }
        if availability != Availability::Joining {
            site.hosts.push(Host {
                name: node.name().to_owned(),
                zone: node.zone().map(str::to_owned),
                pool: options.isolated.iter().find_map(|pool| pool.name_for(node)),
                warm_up: None,
                system: node.system(),
            });
        }
    }
    let mut note = |what: &str, is_skipped: fn(&Node) -> bool| {
        let names: Vec<_> = nodes.iter().filter(|node| is_skipped(node)).map(Node::name).collect();
        site.notes.extend((!names.is_empty()).then(|| format!("{what} are not swept: {}.", some_of(&names))));
    };
    note("Nodes that do not run Linux", |node| !node.is_linux());
    note("Virtual nodes", Node::is_virtual);
    (site, wanted)
}

fn add_agent(site: &mut Site, end @ (id, network): End, agent: Agent) {
    match agent {
        Agent::Running { pod, addresses, link } => {
            let name = agent_name(&site.hosts[id as usize].name, network);
            site.add_member(end, SiteAgent { name, pod: Some(pod), addresses, ..Default::default() }, link)
        }
        Agent::Refused(reason) if network == Network::Host => site.host_network_refused = Some(reason),
        Agent::Refused(reason) => {
            site.add_gap(end, GapKind::Absent, format!("its pod was refused: {reason}"))
        }
        Agent::NoNetwork(reason) => site.add_gap(end, GapKind::NoPodNetwork, reason),
        Agent::Absent(reason) => site.add_gap(end, GapKind::Absent, reason),
    }
}

/// Marks the agents that stopped and the nodes that changed while the sweep ran, and judges the nodes.
pub async fn note_changes(
    cluster: &Cluster,
    fleet: &Fleet,
    before: &[Node],
    now: Timestamp,
    options: &Options,
    site: &mut Site,
) {
    let pods: Vec<_> = site.members.values().filter_map(|member| member.pod.as_deref()).collect();
    let (after, ended, events) = tokio::join!(
        cluster.nodes(options.node_selector.as_deref()),
        fleet.ended(&pods),
        node_events(cluster)
    );
    if after.is_err() || ended.is_err() {
        site.notes.push(
            "keelwatch could not check whether nodes or agents were removed during the sweep.".to_owned(),
        );
    }
    for (member, reason) in site.members.values_mut().zip(ended.unwrap_or_default()) {
        member.gone = reason.map(|reason| (GapKind::Absent, reason));
    }
    let after = after.as_deref().unwrap_or(before);
    apply_churn(site, before, after, now);
    let (findings, notes) = nodes::judge(after, &events, now);
    site.node_findings = findings;
    site.notes.extend(notes);
}

/// Without them, a node's outage is reported with its end alone.
async fn node_events(cluster: &Cluster) -> Vec<NodeEvent> {
    let events = Collection::namespaced::<Event>("default").with_fields("involvedObject.kind=Node");
    let slim = |event: Event| {
        Some(NodeEvent {
            node: event.involved_object.name?,
            reason: event.reason?,
            at: event.last_timestamp?.0,
        })
    };
    cluster
        .list_as(&events, slim)
        .await
        .map(|(events, _)| events.into_iter().flatten().collect())
        .unwrap_or_default()
}

fn apply_churn(site: &mut Site, before: &[Node], after: &[Node], now: Timestamp) {
    let staying: HashMap<_, _> =
        after.iter().filter(|node| node.takes_node_pods()).map(|node| (node.name(), node)).collect();
    let change_of = |name: &str| match staying.get(name) {
        Some(node) => gap_of(Availability::of(node, now)).map(|(kind, reason)| (kind, reason.to_owned())),
        None => Some((GapKind::Churn, "it left the cluster during the sweep".to_owned())),
    };
    for ((id, _), member) in &mut site.members {
        member.gone = change_of(&site.hosts[*id as usize].name).or(member.gone.take());
    }
    for gap in &mut site.gaps {
        let came_back = || (GapKind::Absent, "it was not Ready when the sweep began".to_owned());
        if let Some(change) = change_of(&gap.host).or((gap.kind == GapKind::NodeDown).then(came_back)) {
            (gap.kind, gap.reason) = change;
        }
    }
    let known: HashSet<_> = before.iter().map(Node::name).collect();
    let joined = after.iter().filter(|node| node.takes_node_pods() && !known.contains(node.name()));
    let reason = "it joined the cluster during the sweep";
    site.gaps.extend(joined.map(|node| whole_node_gap(node.name(), GapKind::Churn, reason)));
}

fn gap_of(availability: Availability) -> Option<(GapKind, &'static str)> {
    match availability {
        Availability::Up => None,
        Availability::Down => Some((GapKind::NodeDown, "it is not Ready")),
        Availability::Joining => Some((GapKind::Churn, "it is still being added to the cluster")),
        Availability::InMaintenance => {
            Some((GapKind::Churn, "it is cordoned and not Ready, as during maintenance"))
        }
        Availability::Leaving => Some((GapKind::Churn, "it is being removed")),
    }
}

fn whole_node_gap(host: &str, kind: GapKind, reason: &str) -> Gap {
    Gap { host: host.to_owned(), network: None, kind, reason: reason.to_owned() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{NetworkSettings, blame, model::Sweep};

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    fn ready() -> serde_json::Value {
        json!({"conditions": [{"type": "Ready", "status": "True"}]})
    }

    fn nodes(names: &[&str]) -> Vec<Node> {
        names
            .iter()
            .map(|name| {
                serde_json::from_value(json!({"metadata": {"name": name}, "status": ready()})).unwrap()
            })
            .collect()
    }

    #[test]
    fn a_node_that_leaves_and_one_that_joins_are_not_covered_and_no_fault() {
        let mut sweep: Sweep =
            blame::simulated::sweep(3, 1, &[blame::simulated::SimulatedFault::NodeIn(2, Network::Pod)], 0);
        let members = (0..3).flat_map(|id| {
            [Network::Host, Network::Pod].map(|network| ((id, network), SiteAgent::default()))
        });
        let mut site = Site { hosts: sweep.hosts.clone(), members: members.collect(), ..Default::default() };
        apply_churn(&mut site, &nodes(&["n0", "n1", "n2"]), &nodes(&["n0", "n1", "n3"]), NOW);
        site.drop_stopped_agents(&mut sweep);

        let verdict = blame::explain(&sweep);
        assert_eq!(
            blame::simulated::lines(&verdict),
            ["info network.not-covered node/n2", "info network.not-covered node/n3"]
        );
        for words in ["n2 was not swept: it left", "n3 was not swept: it joined"] {
            assert!(verdict.iter().any(|explained| explained.finding.message.starts_with(words)));
        }
    }

    #[test]
    fn a_node_that_dies_during_the_sweep_is_one_failure() {
        let mut sweep = blame::simulated::sweep(3, 1, &[blame::simulated::SimulatedFault::NodeDown(2)], 0);
        let members = (0..3).flat_map(|id| {
            [Network::Host, Network::Pod].map(|network| ((id, network), SiteAgent::default()))
        });
        let mut site = Site { hosts: sweep.hosts.clone(), members: members.collect(), ..Default::default() };
        let mut after = nodes(&["n0", "n1"]);
        let silent = json!({"conditions": [{"type": "Ready", "status": "Unknown"}]});
        after.push(serde_json::from_value(json!({"metadata": {"name": "n2"}, "status": silent})).unwrap());
        apply_churn(&mut site, &nodes(&["n0", "n1", "n2"]), &after, NOW);
        site.node_findings = nodes::judge(&after, &[], NOW).0;
        site.drop_stopped_agents(&mut sweep);
        assert_eq!(blame::simulated::lines(&blame::explain(&sweep)), ["fail network.node-down node/n2"]);
    }

    #[test]
    fn windows_nodes_virtual_nodes_and_nodes_being_removed_are_not_swept() {
        let mut objects = json!([
            {"metadata": {"name": "linux", "labels": {"kubernetes.io/os": "linux"}}},
            {"metadata": {"name": "windows", "labels": {"kubernetes.io/os": "windows"}}},
            {"metadata": {"name": "fargate", "labels": {"eks.amazonaws.com/compute-type": "fargate"}}},
            {"metadata": {"name": "going", "deletionTimestamp": "2026-01-01T00:00:00Z"}},
        ]);
        objects.as_array_mut().unwrap().iter_mut().for_each(|node| node["status"] = ready());
        let nodes: Vec<Node> = serde_json::from_value(objects).unwrap();
        let options = NetworkSettings::default().options(&Default::default()).unwrap();
        let (site, wanted) = site_without_agents(&nodes, NOW, &options);
        assert_eq!(Vec::from_iter(wanted.into_iter().map(Node::name)), ["linux"]);
        assert!(site.gaps.is_empty() && site.notes[1] == "Virtual nodes are not swept: fargate.");
    }
}
