//! Finds the cluster's own endpoints: the API server, DNS, and a Service in front of the agents.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
};

use k8s_openapi::api::core::v1::ConfigMap;
use keelwatch_agent::protocol::Hello;
use keelwatch_kube::{Cluster, ObjectRef};
use keelwatch_node_jobs::{Backend, Fleet, KubernetesService};
use keelwatch_results::network::{Check, Network};

use super::{ClusterEndpoints, ServiceBackend, Site};
use crate::{
    Options,
    checks::Endpoint,
    model::{End, HostId},
};

/// The revision of the agent protocol that added lookups at one server, and of a name that must not exist.
const DNS_CHECKS_REVISION: u32 = 1;

/// What the API says about the cluster's endpoints.
#[derive(Clone)]
pub struct Lookups {
    api_internal: Result<KubernetesService, String>,
    agents_service: Result<Vec<SocketAddr>, String>,
    api: Option<Vec<Backend>>,
    dns: Option<Vec<Backend>>,
    advertised: Option<Endpoint>,
}

impl Lookups {
    /// It also creates the Service in front of the agents.
    pub async fn make(cluster: &Cluster, fleet: &Fleet) -> Self {
        let (api_internal, agents_service, [api, dns], advertised) = tokio::join!(
            fleet.kubernetes_service(),
            fleet.expose(),
            backends(fleet),
            advertised_address(cluster)
        );
        Self {
            api_internal,
            agents_service: agents_service.map_err(|error| error.to_string()),
            api,
            dns,
            advertised,
        }
    }

    /// Reads again what can change: the backends, and the CA during a rotation. What cannot be read stays as it was.
    pub async fn refresh(&mut self, fleet: &Fleet) {
        let (api_internal, [api, dns]) = tokio::join!(fleet.kubernetes_service(), backends(fleet));
        if api_internal.is_ok() {
            self.api_internal = api_internal;
        }
        self.api = api.or(self.api.take());
        self.dns = dns.or(self.dns.take());
    }

    /// An endpoint that could not be found is not checked, and a note says so.
    pub fn add_to(self, site: &mut Site, hellos: &[Hello], options: &Options) {
        site.services = endpoints(self, site, hellos, options);
    }
}

async fn backends(fleet: &Fleet) -> [Option<Vec<Backend>>; 2] {
    tokio::join!(fleet.backends("default", "kubernetes"), fleet.backends("kube-system", "kube-dns")).into()
}

fn endpoints(lookups: Lookups, site: &mut Site, hellos: &[Hello], options: &Options) -> ClusterEndpoints {
    let Lookups { api_internal, agents_service, api, dns, advertised } = lookups;
    let has_old_agents = hellos.iter().any(|hello| hello.revision < DNS_CHECKS_REVISION);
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
    let in_pods = hellos.iter().filter(|hello| hello.name.ends_with(Network::Pod.as_str()));
    let mut search_domains = in_pods.flat_map(|hello| &hello.search_domains);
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
