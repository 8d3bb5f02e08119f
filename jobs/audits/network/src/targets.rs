//! Turns the endpoints that a job wants into tasks for the agents. It does no I/O.

use std::collections::BTreeMap;

use keelwatch_agent::protocol::{Https, Task};
use keelwatch_node_jobs::KubernetesService;
use keelwatch_results::network::{Check, Network};

use crate::{
    checks::{Endpoint, WantedEndpoint},
    model::{AGENTS_SERVICE, API_EXTERNAL, API_INTERNAL, CLUSTER_DNS, End, EndpointTarget, Host},
    site::{ClusterEndpoints, ServiceBackend, SiteAgent},
};

const API_NAME: &str = "kubernetes.default";
const MISSING_NAME: &str = "keelwatch-no-such-name.default";

pub fn targets(
    wanted: &WantedEndpoint,
    check: Check,
    hosts: &[Host],
    members: &BTreeMap<End, SiteAgent>,
    services: &ClusterEndpoints,
) -> Vec<EndpointTarget> {
    match wanted {
        WantedEndpoint::Given(endpoint) => given(endpoint, check).into_iter().collect(),
        WantedEndpoint::ApiInternal | WantedEndpoint::SearchedNames | WantedEndpoint::Backends => {
            match (&services.api_internal, check) {
                (None, _) => Vec::new(),
                (Some(api), Check::Dns) => cluster_dns(wanted, api, services),
                (Some(api), _) => api_internal(wanted, check, api, services),
            }
        }
        WantedEndpoint::ApiExternal => services
            .api_external
            .iter()
            .filter_map(|endpoint| api_external(endpoint, check, services))
            .collect(),
        WantedEndpoint::Service => {
            let in_service =
                |(id, network): &End| *network == Network::Pod && hosts[*id as usize].pool.is_none();
            let target = |to: &std::net::SocketAddr| EndpointTarget {
                name: format!("{AGENTS_SERVICE}{}", if to.is_ipv4() { "" } else { "-ipv6" }),
                subject: AGENTS_SERVICE.to_owned(),
                is_cluster_ip: true,
                task: Some(Task::Peer { to: *to, name: None, mark: 0 }),
                backends: members.keys().copied().filter(in_service).collect(),
                ..Default::default()
            };
            services.agents_service.iter().map(target).collect()
        }
    }
}

fn given(endpoint: &Endpoint, check: Check) -> Option<EndpointTarget> {
    let task = match check {
        Check::Https => Task::Https(endpoint.request()),
        Check::Dns if endpoint.is_named() => {
            let name = format!("{}.", endpoint.host.trim_end_matches('.'));
            Task::Lookup { name, expect: None, server: None, must_not_exist: false }
        }
        Check::Dns => return None,
        Check::Ping => Task::Ping { to: endpoint.host.parse().ok()? },
        Check::Tcp | Check::Udp => Task::Connect { host: endpoint.host.clone(), port: endpoint.port },
    };
    let name = if check == Check::Dns { endpoint.host.trim_end_matches('.') } else { &endpoint.name };
    Some(EndpointTarget {
        name: name.to_owned(),
        subject: name.to_owned(),
        task: Some(task),
        ..Default::default()
    })
}

fn cluster_dns(
    wanted: &WantedEndpoint,
    api: &KubernetesService,
    services: &ClusterEndpoints,
) -> Vec<EndpointTarget> {
    let pods = services.dns_backends.as_deref().unwrap_or_default();
    let lookup = |name: String, server, must_not_exist| EndpointTarget {
        name: name.trim_end_matches('.').to_owned(),
        subject: CLUSTER_DNS.to_owned(),
        task: Some(Task::Lookup { name, expect: Some(api.address.ip()), server, must_not_exist }),
        backends: places(pods),
        has_no_backend: services.dns_backends.as_ref().is_some_and(Vec::is_empty),
        ..Default::default()
    };
    let absolute = format!("{}.", full_name(API_NAME, services));
    match wanted {
        WantedEndpoint::SearchedNames => {
            // With the usual `ndots` of 5, even a full name is tried under every search domain first.
            let names =
                [API_NAME.to_owned(), full_name(API_NAME, services)].map(|name| lookup(name, None, false));
            let missing = lookup(full_name(MISSING_NAME, services), None, true);
            names.into_iter().chain((!services.has_old_agents).then_some(missing)).collect()
        }
        WantedEndpoint::Backends if services.has_old_agents => Vec::new(),
        WantedEndpoint::Backends => {
            pods.iter().map(|pod| direct(pod, lookup(absolute.clone(), Some(pod.address), false))).collect()
        }
        _ => vec![lookup(absolute, None, false)],
    }
}

fn api_internal(
    wanted: &WantedEndpoint,
    check: Check,
    api: &KubernetesService,
    services: &ClusterEndpoints,
) -> Vec<EndpointTarget> {
    let target = |name: String, task| EndpointTarget {
        name,
        subject: API_INTERNAL.to_owned(),
        is_cluster_ip: true,
        task: Some(task),
        backends: places(&services.api_backends),
        ..Default::default()
    };
    let replica = |backend: &ServiceBackend| {
        let request = KubernetesService { address: backend.address, ..api.clone() }.request();
        direct(backend, target(String::new(), Task::Https(request)))
    };
    // The destinations are named as NWPD names them.
    match (wanted, check) {
        (WantedEndpoint::Backends, _) => services.api_backends.iter().map(replica).collect(),
        (_, Check::Https) => vec![target(full_name(API_NAME, services), Task::Https(api.request()))],
        _ => {
            let connect = Task::Connect { host: api.address.ip().to_string(), port: api.address.port() };
            vec![target("kubernetes".to_owned(), connect)]
        }
    }
}

/// Turns the target for a Service into one for a single backend.
fn direct(backend: &ServiceBackend, service: EndpointTarget) -> EndpointTarget {
    EndpointTarget {
        name: backend.address.to_string(),
        backend_subject: Some(backend.subject.clone()),
        is_cluster_ip: false,
        backends: backend.place.into_iter().collect(),
        ..service
    }
}

fn places(backends: &[ServiceBackend]) -> Vec<End> {
    backends.iter().filter_map(|backend| backend.place).collect()
}

fn full_name(name: &str, services: &ClusterEndpoints) -> String {
    format!("{name}.svc.{}", services.cluster_domain.as_deref().unwrap_or("cluster.local"))
}

fn api_external(endpoint: &Endpoint, check: Check, services: &ClusterEndpoints) -> Option<EndpointTarget> {
    let mut target =
        EndpointTarget { discovered: services.api_external_discovered, ..given(endpoint, check)? };
    if check != Check::Dns {
        target.subject = API_EXTERNAL.to_owned();
        target.backends = places(&services.api_backends);
    }
    if let (Some(Task::Https(request)), Some(api)) = (&mut target.task, &services.api_internal) {
        // A certificate need not list the address of a replica, but it does have the Service's name.
        let internal = api.request();
        let server_name = internal.server_name.clone().filter(|_| target.discovered && !endpoint.is_named());
        *request = Https { host: endpoint.host.clone(), port: endpoint.port, server_name, ..internal };
    }
    Some(target)
}
