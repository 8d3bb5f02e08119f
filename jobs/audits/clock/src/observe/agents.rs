//! Measuring with agents. A few anchors read the API server's clock, and all agents exchange timestamps with them.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use futures::future::join_all;
use keelwatch_agent::{
    Link,
    protocol::{Https, ProbeResult, Reading, Task},
};
use keelwatch_kube::Node;
use keelwatch_node_jobs::{Agent, AgentPlan, Fleet};
use keelwatch_results::network::Network;

use crate::{
    bounds::{Bounds, MILLISECOND, Micros},
    estimate::apiserver::{next_probe_time, steady_offset},
    observation::DateProbe,
};

const ANCHORS: usize = 3;
/// Each probe halves the interval, from one second down to the round-trip time.
const DATE_PROBES: usize = 14;
/// This allows time for the request to reach the agent, and for the agent to connect.
const LEAD_TIME: Micros = 250 * MILLISECOND;
const STEP_TIMEOUT: Duration = Duration::from_secs(2);
const WORKING_TIME: Duration = Duration::from_secs(120);

struct ConnectedAgent<'a> {
    node: &'a Node,
    address: SocketAddr,
    link: Link,
}

/// Returns each node's clock minus the API server's, for the nodes whose agent could measure it.
pub async fn measure(
    fleet: &Fleet,
    nodes: &[Node],
    progress: &dyn Fn(&str),
) -> Result<HashMap<String, Bounds>, String> {
    let api = fleet.kubernetes_service().await?.request();
    let mut members = start(fleet, nodes, progress).await?;
    members.sort_by_key(|member| !member.node.is_control_plane());

    progress("Exchanging timestamps between the agents");
    let read_api = members
        .iter_mut()
        .take(ANCHORS)
        .map(async |anchor| Some((anchor.address, api_offset(&mut anchor.link, &api).await?)));
    let anchors: Vec<_> = join_all(read_api).await.into_iter().flatten().collect();
    if anchors.is_empty() {
        return Err("no agent could read the API server's clock".to_owned());
    }
    let offsets = members
        .iter_mut()
        .map(async |member| Some((member.node.name().to_owned(), own_offset(member, &anchors).await?)));
    Ok(join_all(offsets).await.into_iter().flatten().collect())
}

async fn start<'a>(
    fleet: &Fleet,
    nodes: &'a [Node],
    progress: &dyn Fn(&str),
) -> Result<Vec<ConnectedAgent<'a>>, String> {
    let wanted: Vec<_> = nodes.iter().filter(|node| node.takes_node_pods() && !node.is_silent()).collect();
    let plan = AgentPlan { listed: nodes, wanted: &wanted, networks: &[Network::Pod], isolated: &[] };
    let mut agents = fleet.launch(&plan, WORKING_TIME, progress).await.map_err(|error| error.to_string())?;
    let mut members = Vec::new();
    let mut problem = "no node can run an agent".to_owned();
    for node in wanted {
        match agents.remove(&(node.name().to_owned(), Network::Pod)) {
            Some(Agent::Running { addresses, link: Ok(link), .. }) => members
                .extend(addresses.first().map(|address| ConnectedAgent { node, address: *address, link })),
            Some(
                Agent::Running { link: Err(reason), .. }
                | Agent::Absent(reason)
                | Agent::NoNetwork(reason)
                | Agent::Refused(reason),
            ) => problem = format!("on {}, {reason}", node.name()),
            None => {}
        }
    }
    if members.is_empty() { Err(problem) } else { Ok(members) }
}

/// Returns the API server's clock minus the agent's.
async fn api_offset(link: &mut Link, api: &Https) -> Option<Bounds> {
    let mut probes: Vec<DateProbe> = Vec::new();
    for _ in 0..DATE_PROBES {
        let at_us = probes.last().map_or(0, |last| next_probe_time(&probes, last.received + LEAD_TIME));
        let outcomes = link.run(vec![Task::Date { server: api.clone(), at_us }], STEP_TIMEOUT).await.ok()?;
        if let [ProbeResult { reading: Some(Reading::Date { sent_us, received_us, date_us }), .. }] =
            outcomes[..]
        {
            probes.push(DateProbe { sent: sent_us, received: received_us, date: date_us });
        }
    }
    steady_offset(&probes)
}

/// Measures the node's offset through the anchor that gives the narrowest interval.
async fn own_offset(member: &mut ConnectedAgent<'_>, anchors: &[(SocketAddr, Bounds)]) -> Option<Bounds> {
    let tasks = anchors.iter().map(|(to, _)| Task::Time { to: *to }).collect();
    let outcomes = member.link.run(tasks, STEP_TIMEOUT).await.ok()?;
    let by_each =
        anchors.iter().zip(outcomes).filter_map(|((_, api_less_anchor), outcome)| match outcome.reading? {
            Reading::Offset { low_us, high_us } => Some(-Bounds::new(low_us, high_us) - *api_less_anchor),
            _ => None,
        });
    by_each.min_by_key(|offset| offset.high - offset.low)
}
