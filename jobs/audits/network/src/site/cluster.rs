//! Agents that are started for this sweep, one on each network of each node.

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    time::Duration,
};

use k8s_openapi::api::core::v1::ConfigMap;
use keelwatch_kube::{Cluster, Node, ObjectRef};
use keelwatch_node_jobs::{Agent, AgentPlacement, Backend, Fleet, agent_name};
use keelwatch_results::{
    network::{Check, Network},
    text::some_of,
};

use super::{ClusterEndpoints, Site};
use crate::{
    Error, Options,
    checks::Endpoint,
    model::{End, Gap, GapKind, Host, HostId},
};

/// The time allowed for attaching, retries and the packet size search, in addition to the warm-up and the
/// rounds.
const SWEEP_TIME: Duration = Duration::from_secs(90);
const SWEEP_TIME_PER_NODE: Duration = Duration::from_millis(100);

pub async fn start(
    cluster: &Cluster,
    fleet: &Fleet,
    nodes: &[Node],
    options: &Options,
    progress: &dyn Fn(&str),
) -> Result<Site, Error> {
    let swept = swept(nodes);
    let host = |node: &&Node| Host {
        name: node.name().to_owned(),
        zone: node.zone().map(str::to_owned),
        pool: options.isolated.iter().find_map(|pool| pool.name_for(node)),
        warm_up: None,
    };
    let mut site = Site { hosts: swept.iter().map(host).collect(), ..Default::default() };
    let other_systems: Vec<_> = nodes.iter().filter(|node| !node.is_linux()).map(Node::name).collect();
    if !other_systems.is_empty() {
        site.notes.push(format!("Nodes that do not run Linux are not swept: {}.", some_of(&other_systems)));
    }

    let ends = ends(swept.len(), options);
    let place = |(id, network): &End| {
        let in_service = *network == Network::Pod && site.hosts[*id as usize].pool.is_none();
        AgentPlacement { node: swept[*id as usize], network: *network, in_service }
    };
    let working_time = options.warm_up
        + options.duration
        + SWEEP_TIME
        + 20 * options.timeout
        + SWEEP_TIME_PER_NODE * swept.len() as u32;
    let agents = fleet.launch(&Vec::from_iter(ends.iter().map(place)), working_time, progress).await?;
    for (end @ (id, network), agent) in ends.into_iter().zip(agents) {
        match agent {
            Agent::Running { addresses, link } => {
                site.add_member(end, agent_name(swept[id as usize].name(), network), addresses, link)
            }
            Agent::Refused(reason) if network == Network::Host => site.host_network_refused = Some(reason),
            Agent::Refused(reason) => {
                site.add_gap(end, GapKind::Absent, format!("its pod was refused: {reason}"))
            }
            Agent::Absent(reason) => site.add_gap(end, GapKind::Absent, reason),
        }
    }
    site.services = find_services(cluster, fleet, options, &mut site).await;
    Ok(site)
}

/// Marks the agents that stopped, and the nodes that joined or left, while the sweep ran.
pub async fn note_changes(
    cluster: &Cluster,
    fleet: &Fleet,
    before: &[Node],
    options: &Options,
    site: &mut Site,
) {
    let ends = ends(site.hosts.len(), options);
    let (after, ended) =
        match tokio::join!(cluster.nodes(options.node_selector.as_deref()), fleet.ended(ends.len())) {
            (Ok(after), Ok(ended)) => (after, ended),
            _ => {
                return site.notes.push(
                    "keelwatch could not check whether nodes or agents were removed during the sweep."
                        .to_owned(),
                );
            }
        };
    for (end, reason) in ends.into_iter().zip(ended) {
        if let (Some(member), Some(reason)) = (site.members.get_mut(&end), reason) {
            member.gone = Some((GapKind::Absent, reason));
        }
    }
    apply_churn(site, before, &after);
}

fn apply_churn(site: &mut Site, before: &[Node], after: &[Node]) {
    const LEFT: &str = "it left the cluster during the sweep";
    let staying: HashSet<_> = swept(after).into_iter().map(Node::name).collect();
    for (_, member) in
        site.members.iter_mut().filter(|((id, _), _)| !staying.contains(&*site.hosts[*id as usize].name))
    {
        member.gone = Some((GapKind::Churn, LEFT.to_owned()));
    }
    for gap in site.gaps.iter_mut().filter(|gap| !staying.contains(&*gap.host)) {
        gap.kind = GapKind::Churn;
        gap.reason = LEFT.to_owned();
    }
    let known: HashSet<_> = before.iter().map(Node::name).collect();
    let joined = swept(after).into_iter().filter(|node| !known.contains(node.name()));
    let reason = "it joined the cluster during the sweep";
    site.gaps.extend(joined.map(|node| Gap {
        host: node.name().to_owned(),
        network: None,
        kind: GapKind::Churn,
        reason: reason.to_owned(),
    }));
}

fn swept(nodes: &[Node]) -> Vec<&Node> {
    nodes.iter().filter(|node| node.is_linux() && !node.is_being_removed()).collect()
}

fn ends(hosts: usize, options: &Options) -> Vec<End> {
    let networks = options.host_network.then_some(Network::Host).into_iter().chain([Network::Pod]);
    (0..hosts as HostId).flat_map(|id| networks.clone().map(move |network| (id, network))).collect()
}

/// An endpoint that cannot be found is not checked, and a note says so.
async fn find_services(
    cluster: &Cluster,
    fleet: &Fleet,
    options: &Options,
    site: &mut Site,
) -> ClusterEndpoints {
    let (api_internal, agents_service, api, dns, advertised) = tokio::join!(
        fleet.kubernetes_service(),
        fleet.expose(),
        fleet.backends("default", "kubernetes"),
        fleet.backends("kube-system", "kube-dns"),
        advertised_address(cluster),
    );
    site.notes.extend(
        api_internal
            .as_ref()
            .err()
            .map(|why| format!("The API server and the cluster's DNS were not checked: {why}.")),
    );
    site.notes.extend(agents_service.as_ref().err().map(|why| format!("No ClusterIP was checked: {why}.")));

    let api = api.unwrap_or_default();
    let by_backend = |backend: &Backend| {
        Endpoint::new(
            Check::Https,
            &backend.address.to_string(),
            &backend.address.ip().to_string(),
            backend.address.port(),
        )
    };
    let api_external = options
        .api_server
        .clone()
        .or(advertised)
        .map_or_else(|| api.iter().map(by_backend).collect(), |one| vec![one]);

    let by_address: HashMap<IpAddr, End> =
        site.members.iter().flat_map(|(end, m)| m.addresses.iter().map(|a| (a.ip(), *end))).collect();
    let on_pod_network = |backend: &Backend| {
        let position = site.hosts.iter().position(|host| Some(&host.name) == backend.node.as_ref());
        // A backend on a node that is not swept still counts as one.
        (position.map_or(HostId::MAX, |id| id as HostId), Network::Pod)
    };
    let pod_links = site.links.iter().filter(|((_, network), _)| *network == Network::Pod);
    ClusterEndpoints {
        api_internal: api_internal.ok(),
        api_external,
        api_external_discovered: options.api_server.is_none(),
        api_backends: api
            .iter()
            .filter_map(|backend| by_address.get(&backend.address.ip()).copied())
            .collect(),
        dns_backends: dns.map(|backends| backends.iter().map(on_pod_network).collect()),
        cluster_domain: pod_links
            .flat_map(|(_, link)| &link.hello().search_domains)
            .find_map(|d| Some(d.strip_prefix("svc.")?.to_owned())),
        agents_service: agents_service.unwrap_or_default(),
    }
}

/// The address that kubeadm gives to joining nodes. The kubeconfig's own may be a tunnel that no node can reach.
async fn advertised_address(cluster: &Cluster) -> Option<Endpoint> {
    let info = cluster
        .get::<ConfigMap>(&ObjectRef::namespaced::<ConfigMap>("kube-public", "cluster-info"))
        .await
        .ok()??;
    let kubeconfig: serde_yaml::Value = serde_yaml::from_str(info.data?.get("kubeconfig")?).ok()?;
    let endpoint: Endpoint = kubeconfig["clusters"][0]["cluster"]["server"].as_str()?.parse().ok()?;
    let is_local =
        endpoint.host == "localhost" || endpoint.host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback());
    (!is_local).then_some(endpoint)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{blame, model::Sweep, site::SiteAgent};

    fn nodes(names: &[&str]) -> Vec<Node> {
        names
            .iter()
            .map(|name| serde_json::from_value(json!({"metadata": {"name": name}})).unwrap())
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
        apply_churn(&mut site, &nodes(&["n0", "n1", "n2"]), &nodes(&["n0", "n1", "n3"]));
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
    fn windows_nodes_and_nodes_being_removed_are_not_swept() {
        let objects = json!([
            {"metadata": {"name": "linux", "labels": {"kubernetes.io/os": "linux"}}},
            {"metadata": {"name": "windows", "labels": {"kubernetes.io/os": "windows"}}},
            {"metadata": {"name": "going", "deletionTimestamp": "2026-01-01T00:00:00Z"}},
        ]);
        let nodes: Vec<Node> = serde_json::from_value(objects).unwrap();
        assert_eq!(Vec::from_iter(swept(&nodes).into_iter().map(Node::name)), ["linux"]);
    }
}
