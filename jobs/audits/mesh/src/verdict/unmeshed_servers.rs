//! Servers outside the mesh. A meshed client's own proxy still looks for HTTP on the way to them.

use std::collections::{BTreeMap, HashMap};

use keelwatch_results::{Finding, Severity};

use super::{
    keys::{OPAQUE, SKIP_OUTBOUND},
    protocols::{CODE, Route, not_http, opaque_at_service, ports_at_service, routes, service_remedy},
    subject::WorkloadSubject,
};
use crate::{
    config::Config,
    objects::{Meta, Service, ServicePort},
    ports::{Ports, Protocol, is_called_http},
};

/// The distinct lists of outbound ports that meshed workloads skip.
#[derive(Default)]
pub struct MeshedClients<'a> {
    by_namespace: HashMap<&'a str, Vec<Ports>>,
    anywhere: Vec<Ports>,
}

impl<'a> MeshedClients<'a> {
    pub fn add(&mut self, client: &WorkloadSubject<'a>) {
        if client.is_linkerds_own() {
            return;
        }
        let skipped = client.ports(SKIP_OUTBOUND, &client.config.skip_outbound);
        for lists in [self.by_namespace.entry(&client.workload.namespace).or_default(), &mut self.anywhere] {
            lists.extend((!lists.contains(&skipped)).then(|| skipped.clone()));
        }
    }

    /// Who calls whom is not known. Other namespaces count only where every connection would stall.
    fn may_detect(&self, namespace: &str, port: u16, server_speaks_first: bool) -> bool {
        let lists = if server_speaks_first { Some(&self.anywhere) } else { self.by_namespace.get(namespace) };
        lists.into_iter().flatten().any(|skipped| !skipped.has(port))
    }
}

pub fn judge(server: &WorkloadSubject, services: &[&Service], clients: &MeshedClients) -> Vec<Finding> {
    let routes = routes(server.workload, services);
    let protocols = not_http(server.workload, &routes);
    let on_pod = server.ports(OPAQUE, &server.config.opaque);
    let is_detected = |route @ (service, port, target): &&Route| {
        let Some((_, speaks_first)) = protocols.get(target) else { return false };
        // The webhook annotates a Service whose target port is opaque by default.
        let is_by_default =
            server.config.opaque.has(*target) && !service.meta.annotations.contains_key(OPAQUE);
        let (is_opaque, dialled) = match service.is_headless {
            true => (on_pod.has(*target), *target),
            false => {
                (is_by_default || port.app_protocol.is_some() || opaque_at_service(server, route), port.port)
            }
        };
        !is_opaque && clients.may_detect(&service.namespace, dialled, *speaks_first)
    };
    let mut by_service = BTreeMap::<_, Vec<Route>>::new();
    for route in routes.iter().filter(is_detected) {
        by_service.entry(&route.0.place.subject).or_default().push(*route);
    }
    let finding = |routes: Vec<Route>| {
        let service = routes[0].0;
        let ports =
            routes.iter().map(|(_, port, target)| format!("{} on port {}", protocols[target].0, port.port));
        let message = format!(
            "Not opaque: {}. {} has no proxy, but a meshed client's proxy looks for HTTP there, and waits 10 s for a \
             client that does not speak first",
            Vec::from_iter(ports).join("; "),
            server.workload.place.subject
        );
        let remedy = service_remedy(server, &routes).unwrap_or_else(|| {
            let ports = on_pod.with(routes.iter().map(|(.., target)| *target));
            format!("On {}: {}", server.workload.place.subject, server.annotate(OPAQUE, ports))
        });
        service.place.finding(CODE, Severity::Warn, message, remedy)
    };
    by_service.into_values().map(finding).collect()
}

/// A Service with no selector has no pods to show its protocol, so only its ports' names and numbers do.
pub fn outside_the_cluster(
    service: &Service,
    namespace: Option<&Meta>,
    config: &Config,
    clients: &MeshedClients,
) -> Option<Finding> {
    let opaque = ports_at_service(service, namespace, config);
    let detected_protocol = |port: &ServicePort| {
        let protocol = Protocol::named(&port.name).or(Protocol::on_port(port.port))?;
        let is_settled = is_called_http(&port.name) || port.app_protocol.is_some() || opaque.has(port.port);
        (!is_settled && clients.may_detect(&service.namespace, port.port, protocol.server_speaks_first))
            .then(|| (port.port, format!("{} on port {}", protocol.name_on(port.port), port.port)))
    };
    let (ports, protocols): (Vec<_>, Vec<_>) = service.ports.iter().filter_map(detected_protocol).unzip();
    let message = format!(
        "Not opaque: {}. A meshed client's proxy looks for HTTP there, and waits 10 s for a client that does not speak first",
        protocols.join("; ")
    );
    let own = service.ports.iter().map(|it| it.port).filter(|port| opaque.has(*port) || ports.contains(port));
    let remedy = format!(
        "Set `{OPAQUE}: \"{}\"` in `metadata.annotations`. If the Service has no cluster IP, have its clients skip the \
         port instead, with {SKIP_OUTBOUND}.",
        Ports::default().with(own)
    );
    let is_known = !service.meta.unresolved.iter().any(|(key, _)| key == OPAQUE);
    (is_known && !ports.is_empty()).then(|| service.place.finding(CODE, Severity::Warn, message, remedy))
}
