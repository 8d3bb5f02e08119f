//! Ports on which the proxy would wait for HTTP that never comes.

use std::collections::BTreeMap;

use keelwatch_results::{Finding, Severity};

use super::{
    keys::{OPAQUE, SKIP_INBOUND},
    subject::WorkloadSubject,
};
use crate::{
    objects::{Service, ServicePort, Workload},
    ports::{Ports, Protocol, is_called_http},
};

const CODE: &str = "mesh.protocol-port";

/// A Service's port, with the pod's port that it leads to.
type Route<'a> = (&'a Service, &'a ServicePort, u16);

pub fn judge(subject: &WorkloadSubject, services: &[&Service]) -> Vec<Finding> {
    let WorkloadSubject { workload, config, .. } = subject;
    let opaque = subject.ports(OPAQUE, &config.opaque);
    let skipped = subject.ports(SKIP_INBOUND, &config.skip_inbound);
    let target = |port: &ServicePort| port.target.parse().ok().or(workload.port_named(&port.target));
    let routes: Vec<Route> = services
        .iter()
        .flat_map(|service| {
            service.ports.iter().filter_map(move |port| Some((*service, port, target(port)?)))
        })
        .collect();

    let mut exposed = not_http(workload, &routes);
    exposed.retain(|port, _| {
        !opaque.has(*port) && !skipped.has(*port) && !is_opaque_by_every_service(*port, &routes)
    });
    let mut findings = Vec::from_iter(undetectable(subject, &exposed, &opaque, &routes));
    for route @ (service, _, target) in
        routes.iter().filter(|(_, _, target)| !exposed.contains_key(target) && !skipped.has(*target))
    {
        let (message, remedy) = match (opaque.has(*target), opaque_at_service(subject, route)) {
            (false, true) if service.meta.annotations.contains_key(OPAQUE) => (
                "is opaque on this Service and not",
                format!(
                    "On {}: {}",
                    workload.place.subject,
                    subject.annotate(OPAQUE, opaque.with([*target]))
                ),
            ),
            (true, false) if !config.opaque.has(*target) || service.meta.annotations.contains_key(OPAQUE) => {
                let Some(remedy) = service_remedy(subject, route) else { continue };
                ("is not opaque on this Service and is", remedy)
            }
            _ => continue,
        };
        let message =
            format!("Port {} {message} on the pods of {}, at {target}", route.1.port, workload.place.subject);
        findings.push(service.place.finding(CODE, Severity::Warn, message, remedy));
    }
    findings
}

/// Returns each non-HTTP port with the name of its protocol, and whether its server speaks first.
fn not_http(workload: &Workload, routes: &[Route]) -> BTreeMap<u16, (String, bool)> {
    let mut found = BTreeMap::new();
    let mut add = |port, protocol: &Protocol| {
        _ = found.entry(port).or_insert((protocol.name.to_owned(), protocol.server_speaks_first))
    };
    for container in &workload.spec.containers {
        let of_image = Protocol::of_image(&container.image);
        let plain: Vec<_> = container.ports.iter().filter(|(_, name)| !is_called_http(name)).collect();
        for (port, name) in &plain {
            let by_image = of_image.filter(|protocol| plain.len() == 1 || protocol.also_uses(*port));
            Protocol::named(name)
                .or(Protocol::on_port(*port))
                .or(by_image)
                .into_iter()
                .for_each(|protocol| add(*port, protocol));
        }
        // A server that declares no port listens on a Service's target port, or else on its default port. A
        // client in a Job does not listen.
        if let Some(protocol) =
            of_image.filter(|_| container.ports.is_empty() && !container.is_init && !workload.is_one_shot)
        {
            let sent_to = routes
                .iter()
                .filter(|(_, port, _)| !is_called_http(&port.name) && workload.spec.containers.len() == 1);
            sent_to
                .map(|(.., target)| *target)
                .chain(routes.is_empty().then(|| protocol.default_port()))
                .for_each(|port| add(port, protocol));
        }
    }
    for (_, port, target) in routes.iter().filter(|(_, port, _)| !is_called_http(&port.name)) {
        let named = port.app_protocol.as_deref().and_then(Protocol::named).or(Protocol::named(&port.name));
        let is_declared = workload
            .spec
            .containers
            .iter()
            .flat_map(|container| &container.ports)
            .any(|(own, _)| own == target);
        named
            .or(Protocol::on_port(*target).filter(|_| !is_declared))
            .into_iter()
            .for_each(|protocol| add(*target, protocol));
    }
    for (_, port, target) in routes {
        match port.app_protocol.as_deref() {
            Some("http" | "kubernetes.io/h2c") => _ = found.remove(target),
            Some(other) if !is_called_http(other) && !["tls", "kubernetes.io/wss"].contains(&other) => {
                _ = found.entry(*target).or_insert((other.to_owned(), false))
            }
            _ => {}
        }
    }
    found
}

fn has_opaque_protocol(port: &ServicePort) -> bool {
    port.app_protocol.as_deref().is_some_and(|protocol| !["http", "kubernetes.io/h2c"].contains(&protocol))
}

/// Only the client's proxy uses `appProtocol`. A headless Service bypasses that, and a client outside the
/// cluster has no proxy.
fn is_opaque_by_every_service(port: u16, routes: &[Route]) -> bool {
    let mut own = routes.iter().filter(|(.., target)| *target == port).peekable();
    own.peek().is_some()
        && own.all(|(service, port, _)| {
            has_opaque_protocol(port) && !service.is_headless && !service.is_exposed
        })
}

fn ports_at_service(subject: &WorkloadSubject, service: &Service) -> Ports {
    let set = service.meta.annotations.get(OPAQUE).or_else(|| subject.namespace?.annotations.get(OPAQUE));
    let named = |name: &str| service.ports.iter().find(|port| port.name == name).map(|port| port.port);
    set.map_or(subject.config.opaque.clone(), |text| Ports::read(text, &named).0)
}

fn opaque_at_service(subject: &WorkloadSubject, (service, port, _): &Route) -> bool {
    ports_at_service(subject, service).has(port.port)
}

/// Returns `None` if the Service needs no change.
fn service_remedy(subject: &WorkloadSubject, route @ (service, port, _): &Route) -> Option<String> {
    let is_needed = !service.is_headless && port.app_protocol.is_none() && !opaque_at_service(subject, route);
    let now = ports_at_service(subject, service);
    let ports = Ports::default()
        .with(service.ports.iter().map(|own| own.port).filter(|own| now.has(*own)).chain([port.port]));
    is_needed.then(|| {
        format!("On {}, set `{OPAQUE}: \"{ports}\"` in `metadata.annotations`.", service.place.subject)
    })
}

fn undetectable(
    subject: &WorkloadSubject,
    exposed: &BTreeMap<u16, (String, bool)>,
    opaque: &Ports,
    routes: &[Route],
) -> Option<Finding> {
    let describe = |(port, (protocol, _)): (&u16, &(String, bool))| {
        let dropped = if subject.config.opaque.has(*port) {
            ", which its annotation drops from the defaults"
        } else {
            ""
        };
        format!("{protocol} on port {port}{dropped}")
    };
    let (severity, effect) = match exposed.values().any(|(_, speaks_first)| *speaks_first) {
        true => (Severity::Fail, "each connection waits 10 s"),
        false => (Severity::Warn, "a connection that is idle at first waits 10 s"),
    };
    let message = format!(
        "Neither opaque nor skipped: {}. The proxy looks for HTTP there, so {effect}",
        Vec::from_iter(exposed.iter().map(describe)).join("; ")
    );
    let of_services = routes
        .iter()
        .filter(|(.., target)| exposed.contains_key(target))
        .filter_map(|route| service_remedy(subject, route));
    let remedy = Vec::from_iter(
        [subject.annotate(OPAQUE, opaque.with(exposed.keys().copied()))].into_iter().chain(of_services),
    )
    .join(" ");
    (!exposed.is_empty()).then(|| subject.workload.place.finding(CODE, severity, message, remedy))
}
