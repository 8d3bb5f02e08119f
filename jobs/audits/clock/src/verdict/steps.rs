//! A step is seen as a change between two clocks. This module decides which of them stepped.

use keelwatch_results::Finding;

use super::{Clocks, wording};
use crate::{
    bounds::{Micros, SECOND},
    estimate::{apiserver::ApiClockJump, median, node},
    observation::Node,
};

/// Two readings of one step agree to within the resolution of the stamps at both ends.
const SAME_STEP: Micros = 2 * SECOND;

pub fn findings(clocks: &Clocks, wall_clock_step: Micros) -> Vec<Finding> {
    let (api_step, timeline_step) = match clocks.api.step {
        Some(step) if is_auditor_step(step, clocks, wall_clock_step) => (None, Some(-step.size)),
        Some(step) => (Some(step.size), None),
        None => (seen_in_stamps(clocks), None),
    };

    let mut findings = Vec::from_iter(api_step.map(wording::apiserver_step));
    let mut host_stepped = false;
    for (node, measurement) in &clocks.nodes {
        if let Some(node::ClockJump::Node(size)) = measurement.step {
            findings.push(wording::node_step(&node.name, size));
            host_stepped |= clocks.auditor_host == Some(&node.name);
        }
    }
    let auditor_step = (wall_clock_step.abs() > SECOND).then_some(wall_clock_step).or(timeline_step);
    findings.extend(auditor_step.filter(|_| !host_stepped).map(wording::auditor_step));
    findings
}

/// A sleeping laptop's monotonic clock stands still, which looks like a step of every other clock.
fn is_auditor_step(step: ApiClockJump, clocks: &Clocks, wall_clock_step: Micros) -> bool {
    let wall_clock_kept_up =
        wall_clock_step.abs() > SECOND && (wall_clock_step - step.size).abs() <= SAME_STEP;
    let workers = clocks.nodes.iter().filter(|(node, _)| !node.control_plane);
    let workers_moved = median(workers.filter_map(|(node, _)| change_across(step, node)));
    let workers_kept_up = step.size.abs() > SAME_STEP && workers_moved.is_some_and(|moved| moved <= SECOND);
    wall_clock_kept_up || workers_kept_up
}

/// Returns how far a node's clock moved relative to the API server's timestamps, if it renewed after the
/// step.
fn change_across(step: ApiClockJump, node: &Node) -> Option<Micros> {
    let [first, .., last] = node.lease.as_ref()?.renewals[..] else { return None };
    let change = (last.stamped - last.written?) - (first.stamped - first.written?);
    (last.live && last.seen > step.before).then_some(change.abs())
}

/// The API server may have stepped just before the audit began, after the listed Leases were written.
fn seen_in_stamps(clocks: &Clocks) -> Option<Micros> {
    median(clocks.nodes.iter().filter_map(|(_, measurement)| match measurement.step {
        Some(node::ClockJump::ApiServer(size)) => Some(size),
        _ => None,
    }))
}
