//! The text of the findings about endpoints.

use std::collections::BTreeSet;

use keelwatch_results::{
    Severity,
    network::{ErrorClass, Network},
    text::some_of,
};

use super::EndpointSubject;
use crate::{
    blame::{
        Explained,
        totals::Totals,
        wording::{finish, summary},
    },
    model::{AGENTS_SERVICE, CLUSTER_DNS, EdgeRef, HostId, Sweep},
    tally::{State, Tally},
};

/// A partial fault is a failure, and not a warning, if this share of connections or lookups fails.
const FAILING_SHARE: f64 = 0.1;

/// How the edges of one finding fail.
#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    Errors,
    WrongAnswers,
    Retries,
    Slowness,
}

impl Trouble {
    fn of(sweep: &Sweep, edges: &[EdgeRef]) -> Self {
        let sum = |of: fn(&Tally) -> u32| edges.iter().map(|at| of(sweep.tally(*at))).sum::<u32>();
        let [failed, retried, slow] = [sum(|it| it.failed), sum(|it| it.retried), sum(|it| it.slow)];
        let has_wrong_answers =
            edges.iter().any(|at| sweep.tally(*at).class() == Some(ErrorClass::WrongAnswer));
        match severity(sweep, edges) {
            _ if has_wrong_answers => Self::WrongAnswers,
            Severity::Warn if slow > failed + retried => Self::Slowness,
            Severity::Warn if retried > failed => Self::Retries,
            _ => Self::Errors,
        }
    }
}

pub fn service(sweep: &Sweep, node: Option<HostId>, edges: Vec<EdgeRef>) -> Explained {
    let what = match Trouble::of(sweep, &edges) {
        Trouble::Retries => "need a retry",
        Trouble::Slowness => "are slow",
        Trouble::Errors | Trouble::WrongAnswers => "fail in part",
    };
    let message =
        format!("Connections to Services {what} for {}. {}", sources(sweep, &edges), evidence(sweep, &edges));
    let place = node.map_or("the nodes", |host| sweep.name(host));
    let remedy = format!(
        "On {place}, check kube-proxy or what replaces it, `conntrack -S`, and the firewall's FORWARD rules. If \
         first SYNs are lost on an overlay, turn off checksum offload on the tunnel."
    );
    // Each retry costs an application a second.
    let is_mostly_lost = Totals::of(sweep, &edges).loss_share() >= 0.5;
    let severity = if is_mostly_lost { Severity::Fail } else { severity(sweep, &edges) };
    let subject = node.map_or("cluster".to_owned(), |host| format!("node/{}", sweep.name(host)));
    let node = node.map(|host| (host, networks(sweep, &edges)));
    Explained { node, ..finish(sweep, "network.service", severity, subject, message, &remedy, edges) }
}

/// `direct` are the probes of this backend, and `indirect` those through its Service.
pub fn backend(
    sweep: &Sweep,
    service: &str,
    subject: &str,
    backends: usize,
    direct: Vec<EdgeRef>,
    indirect: Vec<EdgeRef>,
) -> Explained {
    let target = sweep.target(direct[0]);
    let address = target.map_or("", |target| &target.name);
    let host = target.and_then(|target| sweep.hosts.get(target.backends.first()?.0 as usize));
    let place = host.map_or(String::new(), |host| format!(" on {}", host.name));
    let (code, kind, remedy) = match service {
        CLUSTER_DNS => (
            "network.dns",
            "DNS pod",
            "Read the pod's log and check its node's firewall. To replace it, delete the pod.",
        ),
        _ => (
            "network.endpoint",
            "API server",
            "Read that API server's log, and check its node's firewall and load.",
        ),
    };
    let what = if Trouble::of(sweep, &direct) == Trouble::Slowness { "is slow" } else { "fails" };
    let mut message = format!(
        "The {kind} at {address}{place}, one of {backends}, {what} for {}. {}",
        sources(sweep, &direct),
        evidence(sweep, &direct)
    );
    if !indirect.is_empty() {
        message += &format!(
            ". Through its Service: {}",
            Totals::of(sweep, &indirect).describe().replacen("Of", "of", 1)
        );
    }
    let mut explained =
        finish(sweep, code, severity(sweep, &direct), subject.to_owned(), message, remedy, direct);
    explained.edges.extend(indirect);
    explained
}

pub fn node_endpoints(sweep: &Sweep, host: HostId, edges: Vec<EdgeRef>) -> Explained {
    let name = sweep.name(host);
    let subjects: BTreeSet<_> =
        edges.iter().filter_map(|at| sweep.target(*at)).map(|to| to.subject.as_str()).collect();
    let subjects = some_of(&Vec::from_iter(subjects));
    let message =
        format!("{name} cannot use {subjects} as most other nodes can. {}", evidence(sweep, &edges));
    let remedy = format!("On {name}, check kube-proxy or what replaces it, and the NAT and egress rules.");
    let node = Some((host, networks(sweep, &edges)));
    let severity = severity(sweep, &edges);
    Explained {
        node,
        ..finish(sweep, "network.endpoint", severity, format!("node/{name}"), message, &remedy, edges)
    }
}

pub fn endpoint(sweep: &Sweep, (is_lookup, subject): EndpointSubject, edges: Vec<EdgeRef>) -> Explained {
    const DNS: &str = "network.dns";
    const ENDPOINT: &str = "network.endpoint";
    let (code, what, remedy) = match (is_lookup, subject, Trouble::of(sweep, &edges)) {
        (true, _, Trouble::Retries) => (
            DNS,
            "DNS queries keep needing a second attempt".to_owned(),
            "Look for `insert_failed` in `conntrack -S`, and for an overloaded DNS server.",
        ),
        (true, _, Trouble::Slowness) => (
            DNS,
            "DNS lookups are slow".to_owned(),
            "Look for an overloaded DNS server, and for a slow upstream under one of the search domains.",
        ),
        (true, _, Trouble::WrongAnswers) => (
            DNS,
            "The cluster's DNS gives wrong answers".to_owned(),
            "If a search domain is named, remove its wildcard record, or take it out of the file that the kubelet's \
             `resolvConf` names. Otherwise look for a `rewrite` or `template` in CoreDNS's config.",
        ),
        (true, CLUSTER_DNS, _) => (
            DNS,
            "The cluster's DNS fails".to_owned(),
            "Check the DNS pods: `kubectl -n kube-system get pods -l k8s-app=kube-dns`.",
        ),
        (true, ..) => (
            DNS,
            format!("{subject} does not resolve"),
            "Check the name, and the upstream resolvers that the nodes use.",
        ),
        (false, _, Trouble::Slowness) => (
            "network.latency",
            format!("{subject} is slow"),
            "Check the load of the endpoint. If the distance explains it, raise --max-latency.",
        ),
        (false, AGENTS_SERVICE, _) => (
            ENDPOINT,
            "A new Service's ClusterIP does not work".to_owned(),
            "Check that kube-proxy, or what replaces it, is running and can reach the API server.",
        ),
        (false, _, trouble) => (
            ENDPOINT,
            format!("{subject} {}", if trouble == Trouble::Retries { "needs retries" } else { "fails" }),
            "Check the endpoint itself, then the egress rules on the path to it. Agents do not use an HTTP proxy.",
        ),
    };
    let mut message = format!("{what} for {}. {}", sources(sweep, &edges), evidence(sweep, &edges));
    if edges.iter().any(|at| sweep.target(*at).is_some_and(|target| target.has_no_backend)) {
        message += ". The Service kube-dns has no ready pod";
    }
    finish(sweep, code, severity(sweep, &edges), format!("endpoint/{subject}"), message, remedy, edges)
}

fn severity(sweep: &Sweep, edges: &[EdgeRef]) -> Severity {
    let has_an_outage = edges.iter().any(|at| sweep.tally(*at).state == State::Failed);
    if has_an_outage || Totals::of(sweep, edges).error_share() >= FAILING_SHARE {
        Severity::Fail
    } else {
        Severity::Warn
    }
}

/// The rate is given unless everything failed.
fn evidence(sweep: &Sweep, edges: &[EdgeRef]) -> String {
    match edges.iter().all(|at| sweep.tally(*at).has_never_worked()) {
        true => summary(sweep, edges),
        false => format!("{}. {}", Totals::of(sweep, edges).describe(), summary(sweep, edges)),
    }
}

/// Returns text such as "pods on w1, w2".
fn sources(sweep: &Sweep, edges: &[EdgeRef]) -> String {
    let names =
        Vec::from_iter(edges.iter().map(|at| sweep.name(sweep.source(*at).0)).collect::<BTreeSet<_>>());
    let nodes = if names.len() == sweep.hosts.len() { "every node".to_owned() } else { some_of(&names) };
    if networks(sweep, edges) == [Network::Pod] { format!("pods on {nodes}") } else { nodes }
}

fn networks(sweep: &Sweep, edges: &[EdgeRef]) -> Vec<Network> {
    Vec::from_iter(edges.iter().map(|at| sweep.source(*at).1).collect::<BTreeSet<_>>())
}
