//! Estimates the API server's clock, relative to the auditor's timeline.

use super::median;
use crate::{
    bounds::{Bounds, MILLISECOND, Micros, SECOND},
    observation::{DateProbe, Observation},
};

/// Readings of one clock may differ by this much through slewing and cached headers.
const SAME_CLOCK: Micros = 500 * MILLISECOND;

/// What etcd and a busy API server add to a write and its watch event, beyond the network.
const STORAGE_DELAY: Micros = 40 * MILLISECOND;

#[derive(Debug, Clone, Copy)]
pub struct ApiClock {
    /// The API server's clock minus the timeline, at the end of the audit.
    pub offset: Bounds,
    pub round_trip: Micros,
    pub step: Option<ApiClockJump>,
    /// The minimum difference between the replicas' clocks, if they disagree.
    pub replica_gap: Option<Micros>,
    /// The `Date` header was missing or came from a proxy, so the timestamps on Leases were used.
    pub from_stamps: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct ApiClockJump {
    pub size: Micros,
    /// The time on the timeline by which the step had happened.
    pub before: Micros,
}

impl ApiClock {
    /// How long a renewal ordinarily takes from the node's stamp to the auditor.
    pub fn usual_delay(&self) -> Micros {
        STORAGE_DELAY + 2 * self.round_trip
    }
}

pub fn estimate(observation: &Observation) -> Option<ApiClock> {
    let stamps = stamp_bounds(observation);
    let round_trip = round_trip(&observation.probes);
    let by_stamps = || {
        let low = stamps.iter().map(|stamp| stamp.low).max()?;
        let high = stamps.iter().map(|stamp| stamp.high).min()?;
        let offset = Bounds::new(low, high.min(low + SECOND + STORAGE_DELAY + round_trip));
        (low <= high).then_some(ApiClock {
            offset,
            round_trip,
            step: None,
            replica_gap: None,
            from_stamps: true,
        })
    };
    let Some((offset, step)) = from_dates(&observation.probes) else { return by_stamps() };
    let by_dates = ApiClock { offset, round_trip, step, replica_gap: None, from_stamps: false };
    let gaps: Vec<_> =
        stamps.iter().map(|stamp| stamp.gap_to(offset)).filter(|gap| *gap > SAME_CLOCK).collect();
    if step.is_some() || gaps.is_empty() {
        return Some(by_dates);
    }
    // Stamps that agree with each other and not with `Date` mean that a proxy wrote the header.
    by_stamps().or(Some(ApiClock { replica_gap: gaps.into_iter().max(), ..by_dates }))
}

/// Returns when to send the next probe, so that the server answers just as its second is estimated to change.
/// Whichever second the response shows, the interval is halved.
pub fn next_probe_time(probes: &[DateProbe], earliest: Micros) -> Micros {
    let Some((offset, _)) = from_dates(probes) else { return earliest };
    let answered = earliest + round_trip(probes) / 2 + offset.middle();
    earliest + (-answered).rem_euclid(SECOND)
}

/// Returns the server's clock minus the clock that timed the probes, or `None` if either of them stepped.
pub fn steady_offset(probes: &[DateProbe]) -> Option<Bounds> {
    from_dates(probes).filter(|(_, step)| step.is_none()).map(|(offset, _)| offset)
}

/// Narrows the interval from the newest probe backwards, for as long as the probes are consistent with one
/// clock.
fn from_dates(probes: &[DateProbe]) -> Option<(Bounds, Option<ApiClockJump>)> {
    let (offset, agreeing) = newest_agreeing(probes)?;
    let (earlier, later) = probes.split_at(probes.len() - agreeing);
    let step = newest_agreeing(earlier)
        .map(|(old, _)| ApiClockJump { size: (offset - old).middle(), before: later[0].received });
    Some((offset, step))
}

fn newest_agreeing(probes: &[DateProbe]) -> Option<(Bounds, usize)> {
    let mut each = probes.iter().rev().map(|p| Bounds::new(p.date - p.received, p.date + SECOND - p.sent));
    let mut offset = each.next()?;
    let mut agreeing = 1;
    for bounds in each {
        if bounds.gap_to(offset) > SAME_CLOCK {
            break;
        }
        offset = offset.meet(bounds);
        agreeing += 1;
    }
    Some((offset, agreeing))
}

/// A renewal that came after the first list was written between the audit's start and when it was seen.
fn stamp_bounds(observation: &Observation) -> Vec<Bounds> {
    let leases = observation.nodes.iter().filter_map(|node| node.lease.as_ref());
    leases
        .flat_map(|lease| lease.renewals.iter().skip(1))
        .filter_map(|renewal| {
            let written = renewal.written?;
            Some(Bounds::new(written - renewal.seen, written + SECOND - observation.started))
        })
        .collect()
}

fn round_trip(probes: &[DateProbe]) -> Micros {
    median(probes.iter().map(|probe| probe.received - probe.sent)).unwrap_or(0)
}
