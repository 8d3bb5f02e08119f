//! Turns an observation into findings. It does no I/O.

mod blocked;
mod limits;
mod skew;
mod steps;
mod truth;
mod wording;

use jiff::Timestamp;
use keelwatch_results::{
    Finding, Judged, Outcome, Scope, Skipped, Status,
    clock::{ClockData, JOB, Method, NodeOffset, NtpOffset, UnmeasuredNode, Validity},
};

use self::{limits::Limits, skew::Skews, truth::Truth};
use crate::{
    Options,
    bounds::{Bounds, Micros, SECOND, micros},
    estimate::{
        apiserver::{self, ApiClock},
        node::{self, Measurement, NodeClock},
    },
    observation::{Node, Observation},
};

/// How long a new node may take to report for the first time.
const JOINING_TIME: Micros = 120 * SECOND;

/// Every clock that could be read, relative to the API server's.
struct Clocks<'a> {
    api: ApiClock,
    auditor: Bounds,
    ntp: Option<(&'a str, Bounds)>,
    nodes: Vec<(&'a Node, Measurement)>,
    /// The measured node whose clock the auditor shares.
    auditor_host: Option<&'a str>,
}

#[derive(Default)]
struct ClockVerdict {
    findings: Vec<Finding>,
    measured: Vec<String>,
    data: ClockData,
    /// What to add to the timeline to get the true time.
    correction: Micros,
}

pub fn decide(observation: &Observation, options: &Options) -> Outcome {
    let limits = Limits::new(options, observation.linkerd_allowance);
    let mut verdict = match apiserver::estimate(observation) {
        Some(api) => judge(observation, options, &limits, api),
        None => ClockVerdict::default(),
    };
    verdict.data.limits = Some(limits.published());
    verdict.data.notes.extend(observation.notes.iter().cloned());
    if let Some(ntp) = &observation.ntp {
        match &ntp.offset {
            Ok(_) => verdict.measured.push(wording::ntp_subject(&ntp.server)),
            Err(reason) => verdict.findings.push(wording::no_reference(&ntp.server, reason)),
        }
    }
    if let Some(served) = observation.certificate {
        verdict.data.certificate =
            Some(Validity { not_before: served.not_before, not_after: served.not_after });
        blocked::explain(&mut verdict, served, observation.finished);
    }
    into_outcome(verdict, observation, options)
}

fn judge(observation: &Observation, options: &Options, limits: &Limits, api: ApiClock) -> ClockVerdict {
    let mut verdict = ClockVerdict::default();
    let nodes = measure_nodes(observation, options, &api, &mut verdict);
    let clocks = Clocks::new(observation, options, api, nodes);
    let truth = Truth::establish(&clocks, limits);
    let skews = Skews::judge(&clocks, &truth, limits);

    verdict.measured = measured_subjects(observation, options, &clocks, &skews);
    verdict.findings.extend(skews.findings);
    verdict.findings.extend(steps::findings(&clocks, observation.auditor_step));
    verdict.correction = api.offset.middle() + truth.offset().middle();
    verdict.data.auditor = Some(clocks.auditor.to_offset());
    verdict.data.ntp =
        clocks.ntp.map(|(server, ntp)| NtpOffset { server: server.to_owned(), offset: ntp.to_offset() });
    verdict.data.nodes = clocks.nodes.iter().zip(skews.node_statuses).map(published_node).collect();
    if api.from_stamps {
        verdict.data.notes.push(wording::DATE_NOT_USED.to_owned());
    }
    verdict
}

/// Returns the nodes that could be measured. The others are added to the verdict, with the reason.
fn measure_nodes<'a>(
    observation: &'a Observation,
    options: &Options,
    api: &ApiClock,
    verdict: &mut ClockVerdict,
) -> Vec<(&'a Node, Measurement)> {
    let now = observation.nodes_listed + api.offset.middle();
    let mut measured = Vec::new();
    for node in &observation.nodes {
        let is_new = node.created.is_some_and(|created| now - created < JOINING_TIME);
        let (reason, is_fault) = match node::estimate(node, api, observation, micros(options.report_interval))
        {
            NodeClock::Measured(measurement) => {
                measured.push((node, measurement));
                continue;
            }
            _ if node.being_removed => ("is being removed".to_owned(), false),
            NodeClock::NeverReported if is_new => ("is still joining".to_owned(), false),
            NodeClock::NeverReported => ("has no Lease and has never reported its status".to_owned(), true),
            NodeClock::Stale(silent_for) => (wording::silence(silent_for), true),
        };
        verdict.findings.extend(is_fault.then(|| wording::stale(&node.name, &reason)));
        verdict.data.unmeasured.push(UnmeasuredNode { name: node.name.clone(), reason });
    }
    measured
}

impl<'a> Clocks<'a> {
    fn new(
        observation: &'a Observation,
        options: &Options,
        api: ApiClock,
        nodes: Vec<(&'a Node, Measurement)>,
    ) -> Self {
        let ntp = observation.ntp.as_ref();
        let own = nodes.iter().find(|(node, _)| Some(&node.name) == options.own_node.as_ref());
        let auditor = Bounds::exactly(observation.auditor_step) - api.offset;
        let auditor_host = own
            .filter(|(_, own)| is_exact(own) && own.offset.gap_to(auditor) < SECOND)
            .map(|(node, _)| node.name.as_str());
        Self {
            ntp: ntp.and_then(|ntp| Some((ntp.server.as_str(), *ntp.offset.as_ref().ok()? - api.offset))),
            api,
            auditor,
            nodes,
            auditor_host,
        }
    }
}

/// An offset estimated from an age is too imprecise to be evidence about another clock.
fn is_exact(measurement: &Measurement) -> bool {
    matches!(measurement.method, Method::Agent | Method::Watch | Method::List)
}

fn published_node(((node, measurement), status): (&(&Node, Measurement), Status)) -> NodeOffset {
    NodeOffset {
        name: node.name.clone(),
        offset: measurement.offset.to_offset(),
        method: Some(measurement.method),
        status: Some(status),
        zone: node.zone.clone(),
    }
}

fn measured_subjects(
    observation: &Observation,
    options: &Options,
    clocks: &Clocks,
    skews: &Skews,
) -> Vec<String> {
    let judged =
        clocks.nodes.iter().zip(&skews.node_statuses).filter(|(_, status)| **status != Status::Unknown);
    let mut subjects: Vec<_> = judged.map(|((node, _), _)| wording::node_subject(&node.name)).collect();
    if !subjects.is_empty() && subjects.len() == observation.nodes.len() && options.node_selector.is_none() {
        subjects = vec![wording::node_subject("*")];
    }
    subjects.extend([wording::APISERVER, wording::AUDITOR].map(str::to_owned));
    subjects
}

fn into_outcome(verdict: ClockVerdict, observation: &Observation, options: &Options) -> Outcome {
    // Results are ordered by their start, so a run dated by a wrong clock would hide the ones after it.
    let correction = if verdict.correction.abs() > SECOND { verdict.correction } else { 0 };
    let time = |time: Micros| Timestamp::from_microsecond(time + correction).unwrap_or(Timestamp::UNIX_EPOCH);
    let trouble = match (&verdict.data.nodes[..], observation.nodes.len(), &options.node_selector) {
        _ if observation.certificate.is_some() => None,
        ([_, ..], _, _) => None,
        ([], 0, Some(selector)) => Some(format!("no node matches the selector {selector:?}")),
        ([], 0, None) => Some("the cluster has no nodes to measure".to_owned()),
        ([], _, _) if verdict.data.auditor.is_none() => {
            Some("the API server's clock could not be read".to_owned())
        }
        ([], _, _) => Some("no node's clock could be measured".to_owned()),
    };
    let unmeasured = verdict.data.unmeasured.iter();
    let skipped = unmeasured.map(|node| Skipped::one("node", format!("node/{}", node.name), &node.reason));
    let sources = ["leases"].into_iter().chain(options.ntp.as_ref().map(|_| "ntp"));
    Outcome {
        job: JOB,
        started: time(observation.started),
        finished: time(observation.finished),
        scope: Scope {
            sources: sources.map(str::to_owned).collect(),
            node_selector: options.node_selector.clone(),
            at: None,
        },
        measured: verdict.measured,
        judged: vec![Judged::new("node", verdict.data.nodes.len())],
        skipped: skipped.collect(),
        findings: verdict.findings,
        data: serde_json::json!(verdict.data),
        trouble,
    }
    .unknown_if_in_trouble(
        "clock.inconclusive",
        "Check that the cluster has nodes, and that --node-selector matches some.",
    )
}
