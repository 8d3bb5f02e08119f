//! Finds the cluster's own endpoints: the API server, DNS, and a Service in front of the agents.

use std::{collections::HashMap, net::IpAddr};

use k8s_openapi::api::core::v1::ConfigMap;
use keelwatch_agent::protocol::REVISION;
use keelwatch_kube::{Cluster, ObjectRef};
use keelwatch_node_jobs::{Backend, Fleet};
use keelwatch_results::network::{Check, Network};

use super::{ClusterEndpoints, ServiceBackend, Site};
use crate::{
    Options,
    checks::Endpoint,
    model::{End, HostId},
};

/// An endpoint that cannot be found is not checked, and a note says so.
pub async fn find(cluster: &Cluster, fleet: &Fleet, options: &Options, site: &mut Site) -> ClusterEndpoints {
    let (api_internal, agents_service, api, dns, advertised) = tokio::join!(
        fleet.kubernetes_service(),
        fleet.expose(),
        fleet.backends("default", "kubernetes"),
        fleet.backends("kube-system", "kube-dns"),
        advertised_address(cluster),
    );
    let has_old_agents = site.links.values().any(|link| link.hello().revision < REVISION);
    let not_checked = [
        api_internal.as_ref().err().map(|why| format!("The API server and the cluster's DNS were not checked: {why}.")),
        agents_service.as_ref().err().map(|why| format!("No ClusterIP was checked: {why}.")),
        api.is_none().then(|| "The API servers were not checked one by one: their endpoints cannot be read.".to_owned()),
        dns.is_none().then(|| {
            "The DNS pods were not checked one by one: the endpoints of kube-system/kube-dns cannot be read.".to_owned()
        }),
        has_old_agents.then(|| {
            "The image is older than this command, so each DNS pod and a missing name were not checked.".to_owned()
        }),
    ];
    site.notes.extend(not_checked.into_iter().flatten());

    let api = api.unwrap_or_default();
    let by_backend = |Backend { address, .. }: &Backend| {
        Endpoint::new(Check::Https, &address.to_string(), &address.ip().to_string(), address.port())
    };
    let named = options.api_server.clone().or(advertised);
    let pod_links = site.links.iter().filter(|((_, network), _)| *network == Network::Pod);
    let mut search_domains = pod_links.flat_map(|(_, link)| &link.hello().search_domains);
    ClusterEndpoints {
        api_internal: api_internal.ok(),
        api_external: named.map_or_else(|| api.iter().map(by_backend).collect(), |one| vec![one]),
        api_external_discovered: options.api_server.is_none(),
        api_backends: api_servers(&api, site),
        dns_backends: dns.map(|pods| dns_pods(&pods, site)),
        cluster_domain: search_domains.find_map(|domain| Some(domain.strip_prefix("svc.")?.to_owned())),
        agents_service: agents_service.unwrap_or_default(),
        has_old_agents,
    }
}

fn api_servers(backends: &[Backend], site: &Site) -> Vec<ServiceBackend> {
    let by_address: HashMap<IpAddr, End> = site
        .members
        .iter()
        .flat_map(|(end, agent)| agent.addresses.iter().map(|at| (at.ip(), *end)))
        .collect();
    let server = |Backend { address, .. }: &Backend| ServiceBackend {
        address: *address,
        subject: format!("endpoint/apiserver/{}", address.ip()),
        place: by_address.get(&address.ip()).copied(),
    };
    backends.iter().map(server).collect()
}

fn dns_pods(backends: &[Backend], site: &Site) -> Vec<ServiceBackend> {
    let pod = |Backend { address, node, pod }: &Backend| {
        let host = site.hosts.iter().position(|host| Some(&host.name) == node.as_ref());
        ServiceBackend {
            address: *address,
            subject: pod
                .as_ref()
                .map_or(format!("endpoint/dns/{}", address.ip()), |pod| format!("pod/{pod}")),
            // A pod on a node that is not swept is still on the pod network.
            place: Some((host.map_or(HostId::MAX, |id| id as HostId), Network::Pod)),
        }
    };
    backends.iter().map(pod).collect()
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
