//! Failures to reach the API server, DNS, a ClusterIP or something outside, where no fault between nodes explains them.

use std::collections::{BTreeMap, BTreeSet};

use keelwatch_results::network::{Check, ErrorClass};

use super::{Explained, causes::Cause, evidence::Symptom, wording};
use crate::{
    model::{CLUSTER_DNS, EdgeRef, End, HostId, Sweep},
    tally::State,
};

/// Whether it is a name that fails to resolve, and the endpoint's subject.
pub type EndpointSubject<'a> = (bool, &'a str);

/// On entry, `explained` must have one entry for each of `causes`.
pub fn explain(sweep: &Sweep, causes: &[Cause], explained: &mut Vec<Explained>) {
    let separations: Vec<_> = causes.iter().map(|cause| cause.separation(sweep)).collect();
    let dns_backends = sweep
        .edges()
        .filter_map(|(_, job, edge)| job.target(edge))
        .find(|target| target.subject == CLUSTER_DNS);
    let mut unexplained = Vec::new();
    for at in failures(sweep) {
        let (job, edge) = sweep.edge(at);
        let Some(target) = job.target(edge) else { continue };
        let class = edge.tally.class().unwrap_or(ErrorClass::Other);
        let server = if is_lookup(job.check, class) {
            dns_backends.filter(|_| job.from == keelwatch_results::network::Network::Pod)
        } else {
            Some(target)
        };
        let servers =
            || server.iter().flat_map(|server| server.backends.iter().copied().map(Some)).chain([None]);
        let is_cause = |index: &usize| {
            can_cause(causes[*index].symptom, class)
                && servers().any(|server| separations[*index]((edge.src, job.from), server))
        };
        match (0..causes.len()).find(is_cause).filter(|_| !server.is_some_and(|server| server.has_no_backend))
        {
            Some(cause) => explained[cause].edges.push(at),
            None => unexplained.push(at),
        }
    }

    let mut by_subject = group_by_subject(sweep, unexplained);
    explained.extend(
        take_lone_nodes(sweep, &mut by_subject)
            .into_iter()
            .map(|(host, edges)| wording::node_endpoints(sweep, host, edges)),
    );
    explained.extend(by_subject.into_iter().map(|(subject, edges)| wording::endpoint(sweep, subject, edges)));
}

/// A failure that was never retried counts only if nearly every node has it.
fn failures(sweep: &Sweep) -> Vec<EdgeRef> {
    let mut failures = Vec::new();
    for (index, job) in sweep.jobs.iter().enumerate().filter(|(_, job)| job.mesh().is_none()) {
        let mut counts: BTreeMap<u32, (usize, usize)> = BTreeMap::new();
        for edge in &job.edges {
            let (failing, all) = counts.entry(edge.dest).or_default();
            *failing += usize::from(edge.tally.state >= State::Suspect);
            *all += 1;
        }
        let is_common = |dest: &u32| counts[dest].0 >= 3 && counts[dest].0 * 5 >= counts[dest].1 * 4;
        let failing = job.edges.iter().enumerate().filter(|(_, edge)| {
            edge.tally.state == State::Failed || edge.tally.state == State::Suspect && is_common(&edge.dest)
        });
        failures.extend(failing.map(|(edge, _)| (index, edge)));
    }
    failures
}

fn is_lookup(check: Check, class: ErrorClass) -> bool {
    check == Check::Dns || matches!(class, ErrorClass::Dns | ErrorClass::NoSuchName)
}

/// A fault between nodes cannot cause a wrong certificate, status or DNS answer.
fn can_cause(symptom: Symptom, class: ErrorClass) -> bool {
    use ErrorClass::*;
    match symptom {
        Symptom::Cut => !matches!(class, Tls | Status | NoSuchName | WrongAnswer),
        Symptom::Mtu => matches!(class, NoAnswer | UploadStalled | DownloadStalled),
        Symptom::Loss | Symptom::Latency => matches!(class, Retried | Timeout | Dns),
        Symptom::Icmp => false,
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
