//! Ports on which the proxy would wait for HTTP that never comes.

use std::collections::BTreeMap;

use keelwatch_results::{Finding, Severity};

use super::{
    keys::{OPAQUE, SKIP_INBOUND},
    subject::WorkloadSubject,
};
use crate::{
    config::Config,
    objects::{Meta, Server, Service, ServicePort, Workload},
    ports::{Ports, Protocol, is_called_http},
};

pub const CODE: &str = "mesh.protocol-port";

/// A Service's port, with the pod's port that it leads to.
pub type Route<'a> = (&'a Service, &'a ServicePort, u16);

pub fn judge(subject: &WorkloadSubject, services: &[&Service], servers: &[&Server]) -> Vec<Finding> {
    let WorkloadSubject { workload, config, .. } = subject;
    let opaque = subject.ports(OPAQUE, &config.opaque);
    let skipped = subject.ports(SKIP_INBOUND, &config.skip_inbound);
    let routes = routes(workload, services);
    let mut protocols = not_http(workload, &routes);
    protocols.retain(|port, _| !skipped.has(*port));

    // A Server decides its port's protocol, whatever an annotation says.
    let servers: BTreeMap<_, _> =
        servers.iter().filter_map(|it| Some((it.port_of(workload)?, *it))).collect();
    let with_server =
        |(port, server): (&u16, &&Server)| wrong_server(workload, server, *port, protocols.get(port)?);
    let mut findings = Vec::from_iter(servers.iter().filter_map(with_server));

    let mut exposed = protocols;
    exposed.retain(|port, _| {
        !opaque.has(*port) && !servers.contains_key(port) && !is_opaque_by_every_service(*port, &routes)
    });
    findings.extend(undetectable(subject, &exposed, &opaque, &routes));
    let is_settled =
        |port: &u16| exposed.contains_key(port) || skipped.has(*port) || servers.contains_key(port);
    let others = Vec::from_iter(routes.iter().copied().filter(|(.., target)| !is_settled(target)));
    findings.extend(others.chunk_by(is_same_service).flat_map(|own| disagreements(subject, &opaque, own)));
    findings
}

/// The routes of one Service are next to each other.
pub fn routes<'a>(workload: &Workload, services: &[&'a Service]) -> Vec<Route<'a>> {
    let target = |port: &ServicePort| port.target.parse().ok().or(workload.port_named(&port.target));
    let of_service = |service: &&'a Service| {
        Vec::from_iter(service.ports.iter().filter_map(|port| Some((*service, port, target(port)?))))
    };
    services.iter().flat_map(of_service).collect()
}

fn is_same_service(one: &Route, other: &Route) -> bool {
    one.0.place.subject == other.0.place.subject
}

fn wrong_server(
    workload: &Workload,
    server: &Server,
    port: u16,
    (protocol, speaks_first): &(String, bool),
) -> Option<Finding> {
    let (severity, effect) = match () {
        _ if server.passes_bytes_through() => return None,
        _ if server.is_http() => (Severity::Fail, "so its connections fail"),
        _ if *speaks_first => (Severity::Fail, "which overrides opaque-ports, so each connection waits 10 s"),
        _ => {
            (Severity::Warn, "which overrides opaque-ports, so a connection that is idle at first waits 10 s")
        }
    };
    let message = format!(
        "{} has {protocol} on port {port}, but this Server's proxyProtocol is {}, {effect}",
        workload.place.subject, server.protocol
    );
    Some(server.place.finding(CODE, severity, message, "Set `proxyProtocol: \"opaque\"` in `spec`."))
}

/// Finds the ports that are opaque on only one of a Service and its pods. `routes` are those of one Service.
fn disagreements(subject: &WorkloadSubject, opaque: &Ports, routes: &[Route]) -> Vec<Finding> {
    let service = routes[0].0;
    let workload = &subject.workload.place.subject;
    let is_annotated = service.meta.annotations.contains_key(OPAQUE);
    let (on_service, not_on_service): (Vec<Route>, Vec<Route>) =
        routes.iter().partition(|route| opaque_at_service(subject, route));
    let only_on_service =
        Vec::from_iter(on_service.into_iter().filter(|(.., to)| is_annotated && !opaque.has(*to)));
    let only_on_pods = not_on_service.into_iter().filter(|(_, port, to)| {
        opaque.has(*to) && port.app_protocol.is_none() && (is_annotated || !subject.config.opaque.has(*to))
    });
    let only_on_pods = Vec::from_iter(only_on_pods);
    let on_pods = subject.annotate(OPAQUE, opaque.with(only_on_service.iter().map(|(.., target)| *target)));
    let cases = [
        (&only_on_service, "is opaque on this Service and not", Some(format!("On {workload}: {on_pods}"))),
        (&only_on_pods, "is not opaque on this Service and is", service_remedy(subject, &only_on_pods)),
    ];
    let mut findings = Vec::new();
    for (routes, fault, remedy) in cases {
        for ((_, port, target), remedy) in routes.iter().zip(remedy.iter().cycle()) {
            let message = format!("Port {} {fault} on the pods of {workload}, at {target}", port.port);
            findings.push(service.place.finding(CODE, Severity::Warn, message, remedy));
        }
    }
    findings
}

/// Returns each non-HTTP port with the name of its protocol, and whether its server speaks first.
pub fn not_http(workload: &Workload, routes: &[Route]) -> BTreeMap<u16, (String, bool)> {
    let mut found = BTreeMap::new();
    let mut add = |port, protocol: &Protocol| {
        _ = found.entry(port).or_insert((protocol.name_on(port).to_owned(), protocol.server_speaks_first))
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

pub fn ports_at_service(service: &Service, namespace: Option<&Meta>, config: &Config) -> Ports {
    let set = service.meta.annotations.get(OPAQUE).or_else(|| namespace?.annotations.get(OPAQUE));
    let named = |name: &str| service.ports.iter().find(|port| port.name == name).map(|port| port.port);
    set.map_or(config.opaque.clone(), |text| Ports::read(text, &named).0)
}

pub fn opaque_at_service(subject: &WorkloadSubject, (service, port, _): &Route) -> bool {
    ports_at_service(service, subject.namespace, subject.config).has(port.port)
}

/// Makes all these routes of one Service opaque. Returns `None` if the Service needs no change.
pub fn service_remedy(subject: &WorkloadSubject, routes: &[Route]) -> Option<String> {
    let service = routes.first().map(|(service, ..)| service).filter(|service| !service.is_headless)?;
    let now = ports_at_service(service, subject.namespace, subject.config);
    let is_missing = |own: &ServicePort| {
        own.app_protocol.is_none()
            && !now.has(own.port)
            && routes.iter().any(|(_, port, _)| port.port == own.port)
    };
    let wanted = service.ports.iter().filter(|own| now.has(own.port) || is_missing(own));
    let ports = Ports::default().with(wanted.map(|own| own.port));
    service.ports.iter().any(is_missing).then(|| {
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
    let to_exposed =
        Vec::from_iter(routes.iter().copied().filter(|(.., target)| exposed.contains_key(target)));
    let of_services = to_exposed.chunk_by(is_same_service).filter_map(|own| service_remedy(subject, own));
    let remedy = Vec::from_iter(
        [subject.annotate(OPAQUE, opaque.with(exposed.keys().copied()))].into_iter().chain(of_services),
    )
    .join(" ");
    let place = &subject.workload.place;
    let ports = exposed.keys().map(|port| format!("{} {port}", place.subject));
    (!exposed.is_empty()).then(|| place.finding(CODE, severity, message, remedy).standing_for(ports))
}
