//! Failures to reach the API server, DNS, a ClusterIP or something outside, where no fault between nodes explains them.

mod backends;
mod confirm;
mod services;
mod wording;

use std::collections::{BTreeMap, BTreeSet};

use keelwatch_results::network::{Check, EdgeStatus, ErrorClass, NODE_DOWN, Network};

use self::confirm::Failure;
use super::{Explained, causes::Cause, evidence::Symptom};
use crate::{
    model::{CLUSTER_DNS, EdgeRef, End, GapKind, HostId, Sweep},
    rate::Rate,
};

/// Whether it is a name that fails to resolve, and the endpoint's subject.
type EndpointSubject<'a> = (bool, &'a str);

/// On entry, `explained` must start with one entry for each of `causes`.
pub fn explain(sweep: &Sweep, causes: &[Cause], explained: &mut Vec<Explained>) {
    let unexplained = put_down_to_known_faults(sweep, causes, explained);
    let mut failures = confirm::beyond_noise(sweep, &unexplained);
    // What one step leaves may be only the noise that was pooled with a real fault.
    let still_beyond_noise = |rest: Vec<Failure>| {
        confirm::beyond_noise(sweep, &Vec::from_iter(rest.iter().map(|failure| failure.at)))
    };
    let failing_services = backends::take_bad_ones(sweep, &mut failures, explained);
    failures = still_beyond_noise(failures);
    services::take_partial_faults(sweep, &mut failures, &failing_services, explained);
    failures = still_beyond_noise(failures);

    let mut by_subject = group_by_subject(sweep, failures.into_iter().map(|failure| failure.at).collect());
    let lone_nodes = take_lone_nodes(sweep, &mut by_subject);
    explained.extend(lone_nodes.into_iter().map(|(host, edges)| wording::node_endpoints(sweep, host, edges)));
    explained.extend(by_subject.into_iter().map(|(subject, edges)| wording::endpoint(sweep, subject, edges)));
}

/// Adds each edge that is not clean to the fault that lies between its agent and a server. Returns the others.
fn put_down_to_known_faults(sweep: &Sweep, causes: &[Cause], explained: &mut [Explained]) -> Vec<EdgeRef> {
    let to_endpoints = sweep.jobs.iter().enumerate().filter(|(_, job)| job.mesh().is_none());
    let edges = to_endpoints.flat_map(|(index, job)| (0..job.edges.len()).map(move |edge| (index, edge)));
    let mut targets = edges.clone().filter_map(|at| sweep.target(at));
    let dns = targets.find(|target| target.subject == CLUSTER_DNS && target.backend_subject.is_none());
    let separations: Vec<_> = causes.iter().map(|cause| cause.separation(sweep)).collect();
    let has_ended: Vec<_> = explained.iter().map(|it| it.finding.until.is_some()).collect();
    let dead_nodes = dead_nodes(sweep, explained);

    let mut unexplained = Vec::new();
    for at in edges.filter(|at| sweep.tally(*at).status() >= EdgeStatus::Degraded) {
        let (job, edge) = sweep.edge(at);
        let class = edge.tally.class().unwrap_or(ErrorClass::Other);
        let server = match sweep.target(at) {
            Some(target) if target.backend_subject.is_some() => Some(target),
            _ if is_lookup(job.check, class) => dns.filter(|_| job.from == Network::Pod),
            target => target,
        };
        let servers = || server.iter().flat_map(|server| server.backends.iter().copied());
        let is_cause = |index: &usize| {
            can_cause(&causes[*index], sweep, at)
                && !(has_ended[*index] && edge.tally.is_ongoing())
                && servers()
                    .map(Some)
                    .chain([None])
                    .any(|server| separations[*index](sweep.source(at), server))
        };
        let dead_server = || {
            servers().find_map(|(host, _)| dead_nodes.get(&host).copied()).filter(|_| is_of_the_path(class))
        };
        match (0..causes.len()).find(is_cause).or_else(dead_server) {
            Some(cause) if !server.is_some_and(|server| server.has_no_backend) => {
                explained[cause].edges.push(at)
            }
            _ => unexplained.push(at),
        }
    }
    unexplained
}

/// Returns the position in `explained` of the finding about each host that is down.
fn dead_nodes(sweep: &Sweep, explained: &[Explained]) -> BTreeMap<HostId, usize> {
    let dead = sweep.gaps.iter().filter(|gap| gap.kind == GapKind::NodeDown);
    let locate = |name: &str| {
        let host = sweep.hosts.iter().position(|host| host.name == name)?;
        let is_its_finding = |it: &Explained| {
            it.finding.code == NODE_DOWN && it.finding.subject.strip_prefix("node/") == Some(name)
        };
        Some((host as HostId, explained.iter().position(is_its_finding)?))
    };
    dead.filter_map(|gap| locate(&gap.host)).collect()
}

fn is_lookup(check: Check, class: ErrorClass) -> bool {
    check == Check::Dns || matches!(class, ErrorClass::Dns | ErrorClass::NoSuchName)
}

/// A fault on the way to a server cannot cause a wrong certificate, status or DNS answer.
fn is_of_the_path(class: ErrorClass) -> bool {
    !matches!(class, ErrorClass::Tls | ErrorClass::Status | ErrorClass::NoSuchName | ErrorClass::WrongAnswer)
}

fn can_cause(cause: &Cause, sweep: &Sweep, at: EdgeRef) -> bool {
    use ErrorClass::*;
    let tally = sweep.tally(at);
    let class = tally.class().unwrap_or(Other);
    // A little loss must not hide an endpoint that fails much more often.
    let errors = Rate { hits: tally.failed_outright(), tries: tally.observations }.share();
    // A lookup sends a query for each search domain, and fails if any one is lost.
    let exchanges = if sweep.edge(at).0.check == Check::Dns { 5.0 } else { 3.0 };
    let is_in_proportion = cause.totals.as_ref().is_none_or(|totals| {
        errors <= exchanges * totals.loss_share() + 0.1
            || tally.failed_outright() <= 2 && !tally.has_never_worked()
    });
    is_in_proportion
        && match cause.symptom {
            Symptom::Cut | Symptom::Loss => is_of_the_path(class),
            Symptom::Mtu => matches!(class, NoAnswer | UploadStalled | DownloadStalled),
            Symptom::Latency => matches!(class, Slow | Retried | Timeout | Dns),
            Symptom::Udp | Symptom::Icmp => false,
        }
}

/// If an agent cannot use the cluster's DNS, all its other lookup failures belong to the same fault.
fn group_by_subject(sweep: &Sweep, edges: Vec<EdgeRef>) -> BTreeMap<EndpointSubject<'_>, Vec<EdgeRef>> {
    let parts = |at: EdgeRef| {
        let (job, edge) = sweep.edge(at);
        let subject = job.target(edge).map_or("", |target| target.subject.as_str());
        ((edge.src, job.from), job.check, edge.tally.class().unwrap_or(ErrorClass::Other), subject)
    };
    let without_dns: BTreeSet<End> =
        edges.iter().map(|at| parts(*at)).filter(|part| part.3 == CLUSTER_DNS).map(|part| part.0).collect();
    let mut by_subject: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for at in edges {
        let (agent, check, class, subject) = parts(at);
        // Imported records have no error cause, and NWPD's HTTPS check resolves its name first.
        let needs_dns = is_lookup(check, class) || check == Check::Https && class == ErrorClass::Other;
        let subject = if needs_dns && without_dns.contains(&agent) {
            (true, CLUSTER_DNS)
        } else {
            (is_lookup(check, class), subject)
        };
        by_subject.entry(subject).or_default().push(at);
    }
    by_subject
}

/// If a node fails several endpoints that most other nodes reach, the node is the cause, for example its
/// kube-proxy.
fn take_lone_nodes(
    sweep: &Sweep,
    by_subject: &mut BTreeMap<EndpointSubject, Vec<EdgeRef>>,
) -> BTreeMap<HostId, Vec<EdgeRef>> {
    let source = |at: &EdgeRef| sweep.edge(*at).1.src;
    let sources = |edges: &Vec<EdgeRef>| edges.iter().map(source).collect::<BTreeSet<_>>();
    let is_rare = |edges: &Vec<EdgeRef>| 2 * sources(edges).len() <= sweep.hosts.len();
    let mut subjects_of: BTreeMap<HostId, usize> = BTreeMap::new();
    by_subject
        .values()
        .filter(|edges| is_rare(edges))
        .flat_map(sources)
        .for_each(|host| *subjects_of.entry(host).or_default() += 1);
    subjects_of.retain(|_, subjects| *subjects >= 2);
    let mut lone: BTreeMap<HostId, Vec<EdgeRef>> = BTreeMap::new();
    // Nodes are blamed only if that reduces the number of findings.
    if subjects_of.len() < subjects_of.values().copied().max().unwrap_or(0) {
        for edges in by_subject.values_mut().filter(|edges| is_rare(edges)) {
            edges
                .extract_if(.., |at| subjects_of.contains_key(&source(at)))
                .for_each(|at| lone.entry(source(&at)).or_default().push(at));
        }
        by_subject.retain(|_, edges| !edges.is_empty());
    }
    lone
}
