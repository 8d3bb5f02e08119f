//! Reports one finding for each wrong clock, and none for a clock that only looks wrong in comparison with
//! it.

use keelwatch_results::{Finding, Status};

use super::{Clocks, is_exact, limits::Limits, truth::Truth, wording};
use crate::{bounds::Bounds, estimate::node::Measurement};

pub struct Skews {
    pub findings: Vec<Finding>,
    /// The statuses are in the order of `Clocks::nodes`.
    pub node_statuses: Vec<Status>,
}

impl Skews {
    pub fn judge(clocks: &Clocks, truth: &Truth, limits: &Limits) -> Self {
        let shares_api_error = |offset: Bounds| {
            !limits.agree(offset, truth.offset()) && limits.agree(offset, Truth::ApiServer.offset())
        };
        let mut findings = Vec::new();
        let mut node_statuses = Vec::new();
        let mut with_apiserver = Vec::new();
        let mut inconclusive = Vec::new();

        for (node, measurement) in &clocks.nodes {
            let status = judge_node(measurement, truth, limits);
            node_statuses.push(status);
            match status {
                Status::Pass => {}
                Status::Unknown => inconclusive.push((node.name.as_str(), measurement)),
                _ if is_exact(measurement) && shares_api_error(measurement.offset) => {
                    with_apiserver.push(node.name.as_str());
                }
                _ => findings.push(wording::node_skew(&node.name, status, measurement, truth, limits)),
            }
        }

        let all_inconclusive = inconclusive.len() > 1 && inconclusive.len() == clocks.nodes.len();
        if all_inconclusive {
            findings.push(wording::all_inconclusive(&inconclusive, limits));
        } else if clocks.api.replica_gap.is_none() {
            findings
                .extend(inconclusive.iter().map(|(name, own)| wording::node_inconclusive(name, own, limits)));
        }

        match limits.judge(clocks.auditor - truth.offset()) {
            Status::Pass => {}
            _ if clocks.auditor_host.is_some() => {}
            _ if shares_api_error(clocks.auditor) => with_apiserver.push("the auditor"),
            Status::Unknown if inconclusive.len() == clocks.nodes.len() => {}
            Status::Unknown => findings.push(wording::auditor_inconclusive(clocks.auditor, limits)),
            status => findings.push(wording::auditor_skew(status, clocks.auditor, truth, limits)),
        }

        findings.extend(apiserver_finding(clocks, truth, limits, &with_apiserver));
        Self { findings, node_statuses }
    }
}

fn judge_node(measurement: &Measurement, truth: &Truth, limits: &Limits) -> Status {
    let error = measurement.offset - truth.offset();
    let delay_could_explain_it = error.high < 0 && measurement.proven_high >= truth.offset().low;
    if delay_could_explain_it { limits.judge_short_of_failing(error) } else { limits.judge(error) }
}

fn apiserver_finding(clocks: &Clocks, truth: &Truth, limits: &Limits, sharers: &[&str]) -> Option<Finding> {
    match (truth, clocks.api.replica_gap) {
        (Truth::ApiServer, None) => None,
        (Truth::ApiServer, Some(gap)) => {
            let status = limits.judge(Bounds::exactly(gap));
            (status != Status::Pass).then(|| wording::replicas_disagree(status, gap))
        }
        _ => Some(wording::apiserver_skew(limits.judge(truth.offset()), truth, limits, sharers)),
    }
}
