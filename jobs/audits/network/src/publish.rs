//! Turns a sweep and its verdict into a result that is small enough for Git and has the evidence for every
//! finding. It does no I/O.

use std::collections::{BTreeSet, HashMap, HashSet};

use jiff::Timestamp;
use keelwatch_results::{
    Finding, Judged, Outcome, Scope, Skipped,
    network::{
        self as published, Check, Coverage, EdgeStatus, ErrorClass, Evidence, JOB, JobData, Latency,
        NetworkData, NodeInfo,
        cells::{self, Cell},
    },
};

use crate::{
    blame::{self, Explained},
    incidents,
    model::{Destinations, EdgeRef, HostId, Job, Sweep},
    tally::State,
};

/// A sweep with at most this many edges stores them all in full. That is about six nodes.
const ALL_EDGES_UP_TO: usize = 500;
const MAX_EDGES: usize = 400;
const MIN_EVIDENCE: usize = 2;
/// Above this, `node/*` stands for the nodes that had failures.
const MAX_FAILING_NODES: usize = 50;

pub fn outcome(sweep: &Sweep, mut verdict: Vec<Explained>, scope: Scope, span: [Timestamp; 2]) -> Outcome {
    let incidents = incidents::of_sweep(sweep, &mut verdict);
    outcome_with(sweep, NetworkData { incidents, ..data(sweep, &verdict) }, verdict, scope, span)
}

pub fn outcome_with(
    sweep: &Sweep,
    data: NetworkData,
    verdict: Vec<Explained>,
    scope: Scope,
    [started, finished]: [Timestamp; 2],
) -> Outcome {
    let trouble = match (data.observations, sweep.hosts.len()) {
        (0, 0) => Some("there is no node to sweep"),
        (0, _) => Some("nothing could be probed"),
        _ => None,
    };
    Outcome {
        job: JOB,
        started,
        finished,
        measured: measured(sweep, &data, scope.is_partial()),
        judged: vec![
            Judged::new("node", data.coverage.covered_nodes),
            Judged::new("pair", data.coverage.probed_pairs as usize),
        ],
        skipped: skipped(sweep, &data),
        scope,
        findings: Finding::one_for_each_key(verdict.into_iter().map(|explained| explained.finding).collect()),
        data: serde_json::json!(data),
        trouble: trouble.map(str::to_owned),
    }
    .unknown_if_in_trouble("network.not-covered", "Sweep two hosts or more, or name an endpoint to probe.")
}

fn skipped(sweep: &Sweep, data: &NetworkData) -> Vec<Skipped> {
    let nodes = blame::reasons(sweep)
        .into_iter()
        .map(|(node, (_, reason))| Skipped::one("node", format!("node/{node}"), reason));
    let unprobed = data.coverage.pairs.saturating_sub(data.coverage.probed_pairs);
    let unsampled = (data.coverage.sampled_peers.is_some() && unprobed > 0)
        .then(|| Skipped::all(format!("{unprobed} pairs of nodes"), "not in this run's sample"));
    let host_network =
        sweep.host_network_refused.iter().map(|_| Skipped::all("the host network", "agents may not use it"));
    nodes.chain(unsampled).chain(host_network).collect()
}

pub fn data(sweep: &Sweep, verdict: &[Explained]) -> NetworkData {
    // In ring order a sampled host's peers are side by side, which keeps its row short.
    let order: Vec<HostId> = sweep
        .ring
        .as_ref()
        .map_or_else(|| (0..sweep.hosts.len() as HostId).collect(), |(_, order)| order.clone());
    let mut position = vec![0; order.len()];
    order.iter().enumerate().for_each(|(index, host)| position[*host as usize] = index);

    let gaps = blame::reasons(sweep);
    let node = |id: &HostId| {
        let host = &sweep.hosts[*id as usize];
        let not_covered = gaps.get(host.name.as_str()).map(|(_, reason)| reason.clone());
        NodeInfo {
            name: host.name.clone(),
            zone: host.zone.clone(),
            warm_up_ms: host.warm_up.map(|time| time.as_millis() as u64),
            not_covered,
            system: host.system.clone(),
        }
    };
    let nodes: Vec<_> = order.iter().map(node).collect();
    let jobs: Vec<_> =
        sweep.jobs.iter().filter(|job| !job.edges.is_empty()).map(|job| job_data(job, &position)).collect();
    let (kept, evidence) = choose_edges(sweep, verdict);
    NetworkData {
        observations: jobs.iter().map(|job| job.observations).sum(),
        failed: jobs.iter().map(|job| job.failed).sum(),
        retried: sweep.edges().map(|(_, _, edge)| u64::from(edge.tally.retried)).sum(),
        rounds: sweep.rounds,
        coverage: coverage(sweep, &nodes),
        warm_up_ms: sweep.warm_up.as_millis() as u64,
        nodes,
        jobs,
        edges: kept.into_iter().map(|at| edge(sweep, at)).collect(),
        evidence,
        notes: sweep.notes.iter().cloned().chain(could_not_run(sweep)).collect(),
        failing_subjects: failing_subjects(sweep, verdict),
        ..NetworkData::default()
    }
}

/// Includes the endpoints whose failures were put down to another fault, and the nodes at the ends of failing
/// paths if no one node is to blame.
fn failing_subjects(sweep: &Sweep, verdict: &[Explained]) -> Vec<String> {
    let mut subjects = BTreeSet::new();
    let mut nodes = BTreeSet::new();
    for Explained { finding, edges, node, .. } in
        verdict.iter().filter(|it| it.finding.counts() && !it.edges.is_empty())
    {
        subjects.insert(finding.subject.clone());
        for (job, edge) in edges.iter().map(|at| sweep.edge(*at)) {
            match job.target(edge) {
                Some(target) => {
                    subjects.insert(
                        target.backend_subject.clone().unwrap_or(format!("endpoint/{}", target.subject)),
                    );
                    nodes.extend((finding.subject == "cluster").then_some(edge.src));
                }
                None => nodes.extend([edge.src, edge.dest].into_iter().filter(|_| node.is_none())),
            }
        }
    }
    match nodes.len() {
        ..=MAX_FAILING_NODES => {
            subjects.extend(nodes.into_iter().map(|id| format!("node/{}", sweep.name(id))))
        }
        _ => subjects.extend(["node/*".to_owned()]),
    }
    subjects.into_iter().collect()
}

fn job_data(job: &Job, position: &[usize]) -> JobData {
    let mut rows = vec![Vec::new(); position.len()];
    for edge in
        job.edges.iter().filter(|edge| edge.tally.state != State::NotRun || edge.tally.problem.is_some())
    {
        let column = if job.mesh().is_some() { position[edge.dest as usize] } else { edge.dest as usize };
        // UDP and ping take the same path as TCP, whose latency the matrix has already.
        let median = Latency::of(edge.tally.latencies.clone()).map(|latency| latency.median);
        let latency_us =
            median.or(edge.tally.latency_us).filter(|_| job.mesh().is_none() || job.check == Check::Tcp);
        rows[position[edge.src as usize]].push((column, Cell { status: edge.tally.status(), latency_us }));
    }
    rows.iter_mut().for_each(|row| row.sort_by_key(|(column, _)| *column));
    let tallies = || job.edges.iter().map(|edge| &edge.tally);
    // Imported records keep only each edge's lowest latency.
    let latencies = tallies().flat_map(|tally| match tally.latencies.is_empty() {
        true => tally.latency_us.as_slice(),
        false => &tally.latencies,
    });
    let mut observations: Vec<_> = tallies().map(|tally| tally.observations).collect();
    observations.sort_unstable();
    JobData {
        id: job.id.clone(),
        check: job.check,
        from: job.from,
        to: job.mesh().map(|mesh| mesh.network),
        endpoints: match &job.to {
            Destinations::Hosts(_) => Vec::new(),
            Destinations::Endpoints(targets) => targets.iter().map(|target| target.name.clone()).collect(),
        },
        observations: tallies().map(|tally| u64::from(tally.observations)).sum(),
        failed: tallies().map(|tally| u64::from(tally.failed)).sum(),
        observations_per_edge: observations
            .get(observations.len().saturating_sub(1) / 2)
            .copied()
            .unwrap_or(0),
        latency_us: Latency::of(latencies.copied().collect()),
        rows: rows.into_iter().map(cells::encode).collect(),
    }
}

/// The findings share the space evenly. Any space left goes to the other edges that failed or were degraded.
fn choose_edges(sweep: &Sweep, verdict: &[Explained]) -> (Vec<EdgeRef>, Vec<Evidence>) {
    let with_edges = || verdict.iter().filter(|explained| !explained.edges.is_empty());
    let share = (MAX_EDGES * 3 / 4 / with_edges().count().max(1)).max(MIN_EVIDENCE);
    let mut kept = Vec::new();
    let mut positions = HashMap::new();
    let mut keep = |at: EdgeRef| {
        *positions.entry(at).or_insert_with(|| {
            kept.push(at);
            kept.len() - 1
        })
    };
    let evidence = |Explained { finding, edges, .. }: &Explained| {
        let is_bracketed = |at: &&EdgeRef| {
            sweep.edge(**at).1.tally.problem.as_ref().is_some_and(|problem| problem.bracket.is_some())
        };
        let spread = edges.iter().step_by(edges.len().div_ceil(share));
        let chosen: BTreeSet<_> =
            edges.iter().find(is_bracketed).into_iter().chain(spread).map(|at| keep(*at)).collect();
        Evidence {
            code: finding.code.clone(),
            subject: finding.subject.clone(),
            explains: edges.len(),
            edges: chosen.into_iter().collect(),
        }
    };
    let evidence = with_edges().map(evidence).collect();

    let is_small = sweep.jobs.iter().map(|job| job.edges.len()).sum::<usize>() <= ALL_EDGES_UP_TO;
    let wanted = [EdgeStatus::Failed, EdgeStatus::Degraded]
        .into_iter()
        .chain([EdgeStatus::NotRun, EdgeStatus::Ok].into_iter().filter(|_| is_small));
    let others =
        wanted.flat_map(|status| sweep.edges().filter(move |(_, _, edge)| edge.tally.status() == status));
    let room = if is_small { usize::MAX } else { MAX_EDGES.saturating_sub(kept.len()) };
    kept.extend(others.map(|(at, _, _)| at).filter(|at| !positions.contains_key(at)).take(room));
    (kept, evidence)
}

fn edge(sweep: &Sweep, at: EdgeRef) -> published::Edge {
    let (job, edge) = sweep.edge(at);
    let tally = &edge.tally;
    let problem = tally.problem.as_deref().filter(|_| tally.status() != EdgeStatus::Ok);
    let detail = problem.map(|problem| {
        let lost = if problem.answer_lost { "; the probe arrived, but the response was lost" } else { "" };
        let bracket =
            problem.bracket.map(|(passes, stalls)| format!("; {passes} bytes pass, {stalls} do not"));
        format!("{}{lost}{}", problem.failure.detail, bracket.unwrap_or_default())
    });
    published::Edge {
        job: job.id.clone(),
        src: sweep.name(edge.src).to_owned(),
        dest: sweep.destination(job, edge).to_owned(),
        status: tally.status(),
        observations: tally.observations,
        failed: tally.failed,
        retried: tally.retried,
        slow: tally.slow,
        attempts: Some(tally.attempts).filter(|attempts| *attempts > 1),
        latency_us: tally.latency_us,
        latency_spread_us: Latency::of(tally.latencies.clone()),
        error: problem.map(|problem| problem.failure.class),
        detail: detail.filter(|detail| !detail.is_empty()),
        between: problem
            .map(|problem| problem.between.map(|second| Timestamp::from_second(second).unwrap_or_default())),
    }
}

fn coverage(sweep: &Sweep, nodes: &[NodeInfo]) -> Coverage {
    let mut pool_sizes: HashMap<_, u64> = HashMap::new();
    sweep.hosts.iter().for_each(|host| *pool_sizes.entry(&host.pool).or_default() += 1);
    let probed = sweep
        .jobs
        .iter()
        .filter(|job| job.mesh().is_some() && job.check == Check::Tcp)
        .flat_map(|job| &job.edges);
    let probed: HashSet<_> = probed
        .filter(|edge| edge.tally.observations > 0 && edge.src != edge.dest)
        .map(|edge| (edge.src, edge.dest))
        .collect();
    Coverage {
        nodes: nodes.len(),
        covered_nodes: nodes.iter().filter(|node| node.not_covered.is_none()).count(),
        pairs: pool_sizes.values().map(|size| size * (size - 1)).sum(),
        probed_pairs: probed.len() as u64,
        sampled_peers: sweep.ring.as_ref().map(|(peers, _)| *peers),
    }
}

fn could_not_run(sweep: &Sweep) -> impl Iterator<Item = String> {
    sweep.jobs.iter().filter_map(|job| {
        let problem = job
            .edges
            .iter()
            .filter_map(|edge| edge.tally.problem.as_ref())
            .find(|p| p.failure.class == ErrorClass::CouldNotRun)?;
        Some(format!("{} could not run: {}.", job.id, problem.failure.detail))
    })
}

fn measured(sweep: &Sweep, data: &NetworkData, is_partial: bool) -> Vec<String> {
    let covered = data.nodes.iter().filter(|node| node.not_covered.is_none() && data.observations > 0);
    let mut subjects: BTreeSet<_> = covered.map(|node| format!("node/{}", node.name)).collect();
    if !subjects.is_empty() && subjects.len() == data.nodes.len() && !is_partial {
        subjects = BTreeSet::from(["node/*".to_owned()]);
        subjects.extend(sweep.ring.is_none().then(|| "link/*".to_owned()));
    }
    for job in &sweep.jobs {
        let Destinations::Endpoints(targets) = &job.to else { continue };
        let probed: BTreeSet<_> =
            job.edges.iter().filter(|edge| edge.tally.observations > 0).map(|edge| edge.dest).collect();
        for target in probed.iter().map(|dest| &targets[*dest as usize]) {
            subjects.insert(
                match target.backend_subject.as_deref().and_then(|subject| subject.rsplit_once('/')) {
                    // If every backend was probed, one that had a finding and is not among them is gone.
                    Some((kind, _)) if probed.len() == targets.len() => format!("{kind}/*"),
                    Some((kind, name)) => format!("{kind}/{name}"),
                    None => format!("endpoint/{}", target.subject),
                },
            );
        }
    }
    subjects.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use keelwatch_results::{Run, network::Network};

    use super::*;
    use crate::blame::simulated::{SimulatedFault, sweep};

    fn stored(mut sweep: Sweep) -> (String, NetworkData) {
        sweep.hosts.iter_mut().for_each(|host| host.name += ".eu-west-1.compute.internal.example");
        // Latency that varies from edge to edge, as it does, so that no row compresses.
        let mut random = fastrand::Rng::with_seed(1);
        sweep
            .jobs
            .iter_mut()
            .flat_map(|job| &mut job.edges)
            .for_each(|edge| edge.tally.latency_us = Some(random.u32(100..5_000)));
        let outcome = outcome(&sweep, blame::explain(&sweep), Scope::default(), [Timestamp::UNIX_EPOCH; 2]);
        let run = Run::new("prod".parse().unwrap(), None, outcome, 0);
        (run.encode(), run.data_of().unwrap())
    }

    #[test]
    fn a_dual_stack_result_for_100_nodes_fits_in_300_kb_with_evidence_for_every_finding() {
        let (json, data) = stored(sweep(
            100,
            3,
            &[
                SimulatedFault::Ipv6,
                SimulatedFault::NodeIn(3, Network::Pod),
                SimulatedFault::Link(7, 9),
                SimulatedFault::Mtu(5),
            ],
            1,
        ));
        assert!(json.len() <= 300_000, "{}", json.len());
        assert_eq!(data.evidence.len(), 4);
        for evidence in &data.evidence {
            assert!(
                !evidence.edges.is_empty()
                    && evidence.edges.iter().all(|edge| data.edges[*edge].status == EdgeStatus::Failed)
            );
        }
    }

    #[test]
    fn a_sampled_result_reads_back_with_the_same_failures_and_says_that_it_is_a_sample() {
        let (_, data) = stored(sweep(400, 3, &[SimulatedFault::NodeIn(3, Network::Pod)], 1));
        assert_eq!(
            (data.coverage.sampled_peers, data.coverage.probed_pairs, data.coverage.pairs),
            (Some(32), 400 * 32, 400 * 399)
        );
        let mut edges = 0;
        let mut failed = Vec::new();
        data.for_each_edge(|edge, _| {
            edges += 1;
            failed.extend((edge.status == EdgeStatus::Failed).then(|| edge.dest.starts_with("n3.")));
        });
        assert_eq!((edges, failed), (4 * 400 * 32, vec![true; 2 * 32]));
    }
}
