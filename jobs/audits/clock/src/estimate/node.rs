//! One node's clock against the API server's.
//!
//! Delay can only make a node look slow. So every reading gives a strict lower bound, while the upper bound
//! rests on how long a write usually takes. `proven_high` is the looser upper bound that needs no such guess.

use keelwatch_results::clock::Method;

use super::apiserver::ApiClock;
use crate::{
    bounds::{Bounds, MILLISECOND, Micros, SECOND},
    observation::{Lease, Node, Observation, Renewal},
};

/// A kubelet abandons a Lease write after this long, and retries with a new timestamp.
const WRITE_TIMEOUT: Micros = 10 * SECOND;
/// How long the node controller takes to notice silence, with a margin.
const NOTICE_TIME: Micros = 60 * SECOND;
/// A jump counts as a step only if it exceeds the proven bounds by this much.
const STEP_MARGIN: Micros = SECOND;
/// The delay is usually far below its allowance. Widening the other end by this much makes the middle the
/// most likely value.
const CENTRING: Micros = 25 * MILLISECOND;
/// Timer and scheduling noise on a kubelet's wait.
const WAIT_NOISE: Micros = 20 * MILLISECOND;

#[derive(Debug, Clone, Copy)]
pub enum NodeClock {
    Measured(Measurement),
    /// The node has stopped reporting. The value is the minimum time since its last report, if that is known.
    Stale(Option<Micros>),
    NeverReported,
}

#[derive(Debug, Clone, Copy)]
pub struct Measurement {
    pub offset: Bounds,
    pub proven_high: Micros,
    pub method: Method,
    pub step: Option<ClockJump>,
}

/// Whose clock jumped between two of a node's renewals, and by how much.
#[derive(Debug, Clone, Copy)]
pub enum ClockJump {
    Node(Micros),
    ApiServer(Micros),
}

/// A renewal, as evidence of the node's offset.
#[derive(Debug, Clone, Copy)]
struct RenewalReading {
    stamped: Micros,
    /// The offset according to the API server's timestamp, which does not depend on the auditor's clock.
    by_stamp: Bounds,
    proven_high: Micros,
    /// The offset minus the delay, according to the time at which the renewal arrived.
    by_arrival: Option<Bounds>,
}

pub fn estimate(node: &Node, api: &ApiClock, seen: &Observation, report_interval: Micros) -> NodeClock {
    match (from_kubelet(node, api, seen, report_interval), node.by_agent) {
        // Only the renewals show whether a reading was taken before or after a step.
        (stepped @ NodeClock::Measured(Measurement { step: Some(_), .. }), _) => stepped,
        (_, Some(offset)) if api.step.is_none() => NodeClock::Measured(Measurement {
            offset,
            proven_high: offset.high,
            method: Method::Agent,
            step: None,
        }),
        (by_kubelet, _) => by_kubelet,
    }
}

fn from_kubelet(node: &Node, api: &ApiClock, seen: &Observation, report_interval: Micros) -> NodeClock {
    let by_age = |time: Micros, at: Micros, max_age: Micros, method: Method| {
        if node.silent {
            return NodeClock::Stale(None);
        }
        let offset = Bounds::new(time - at, time - at + max_age) - api.offset;
        NodeClock::Measured(Measurement { offset, proven_high: offset.high, method, step: None })
    };
    match (node.lease.as_ref().and_then(|lease| Some((lease, lease.renewals.last()?))), node.heartbeat) {
        (Some((lease, last)), _) => silence(lease, api, seen.watched_for)
            .map(|silent_for| NodeClock::Stale(Some(silent_for)))
            .or_else(|| from_renewals(lease, api).map(NodeClock::Measured))
            .unwrap_or_else(|| {
                by_age(last.stamped, last.seen, lease.duration + NOTICE_TIME, Method::LeaseAge)
            }),
        // After a change of status, the next periodic report moves by up to half a period.
        (None, Some(heartbeat)) => {
            by_age(heartbeat, seen.nodes_listed, report_interval * 3 / 2 + NOTICE_TIME, Method::Heartbeat)
        }
        (None, None) => NodeClock::NeverReported,
    }
}

/// A kubelet waits a quarter of the Lease's duration after each write, and up to 4% more.
fn renewal_wait(lease: &Lease) -> Micros {
    lease.duration / 4
}

fn wait_jitter(lease: &Lease) -> Micros {
    renewal_wait(lease) / 25 + WAIT_NOISE
}

/// Returns the time since the node last renewed, if that is too long. It does not use the node's own clock.
fn silence(lease: &Lease, api: &ApiClock, watched_for: Micros) -> Option<Micros> {
    let [only @ Renewal { live: false, .. }] = lease.renewals[..] else { return None };
    // After a step, the old stamp and the present time are not from the same clock.
    let written = only.written.filter(|_| api.step.is_none());
    let age = written.map_or(0, |written| lease.checked + api.offset.low - written - SECOND);
    let missed_two = watched_for > 2 * (renewal_wait(lease) + wait_jitter(lease));
    (missed_two || age > lease.duration).then_some(age.max(watched_for))
}

fn from_renewals(lease: &Lease, api: &ApiClock) -> Option<Measurement> {
    let all = readings(lease, api);
    let (current, step) = since_last_step(lease, &all);
    let delay = api.usual_delay() + write_slowness(lease, current);
    let with_delay = |bounds: Bounds| Bounds::new(bounds.low, bounds.high + delay);
    let mut by_stamp = current.iter().map(|reading| with_delay(reading.by_stamp));
    let newest_by_stamp = by_stamp.clone().next_back()?;
    let quickest_by_stamp = by_stamp.clone().max_by_key(|bounds| bounds.low)?;
    let arrivals = || current.iter().filter_map(|reading| reading.by_arrival);
    // A single arrival may have been slow, and there is no second one to compare it with.
    let doubt = if arrivals().count() == 1 { wait_jitter(lease) } else { 0 };
    let quickest = arrivals().max_by_key(|bounds| bounds.low);
    let (offset, method) = match quickest
        .map(|bounds| with_delay(Bounds::new(bounds.low - CENTRING - doubt, bounds.high + doubt)))
    {
        None => (newest_by_stamp, Method::List),
        Some(by_arrival) if by_stamp.any(|bounds| bounds.gap_to(by_arrival) == 0) => {
            (by_arrival, Method::Watch)
        }
        // The watch lags, or another replica took the writes. Either reading may be the true one.
        Some(by_arrival) => (by_arrival.span(newest_by_stamp), Method::Watch),
    };
    // A quicker write shows that this one was slow, as while the API server restarts, or that the clock went back.
    let offset = if quickest_by_stamp.low > offset.high { offset.span(quickest_by_stamp) } else { offset };
    let proven_high = current.iter().map(|reading| reading.proven_high).min()?;
    Some(Measurement { offset, proven_high, method, step })
}

fn readings(lease: &Lease, api: &ApiClock) -> Vec<RenewalReading> {
    let mut previous_write: Option<Micros> = None;
    let mut readings = Vec::new();
    for renewal in &lease.renewals {
        let timed = renewal.live && api.step.is_none_or(|step| renewal.seen > step.before);
        let arrival_as_stamp = timed.then_some(renewal.seen + api.offset.high - SECOND);
        let Some(written) = renewal.written.or(arrival_as_stamp) else { continue };
        // The stamp was made a full wait after the previous write, unless this write came too soon for that.
        let stamped_after = match previous_write.map(|previous| (previous, previous + renewal_wait(lease))) {
            Some((_, waited)) if waited < written + SECOND => waited,
            Some((previous, _)) => previous.min(written),
            None => Micros::MIN,
        };
        readings.push(RenewalReading {
            stamped: renewal.stamped,
            by_stamp: Bounds::new(renewal.stamped - written - SECOND, renewal.stamped - written),
            proven_high: renewal.stamped - stamped_after.max(written - WRITE_TIMEOUT),
            by_arrival: timed.then(|| Bounds::exactly(renewal.stamped - renewal.seen) - api.offset),
        });
        previous_write = Some(written);
    }
    readings
}

fn since_last_step<'a>(
    lease: &Lease,
    readings: &'a [RenewalReading],
) -> (&'a [RenewalReading], Option<ClockJump>) {
    let step_before = |index: usize| step_between(lease, &readings[index - 1], &readings[index]);
    let last =
        (1..readings.len()).rev().find_map(|index| Some((&readings[index..], Some(step_before(index)?))));
    last.unwrap_or((readings, None))
}

/// Two readings that no delay can reconcile show a step, of the node's clock or of the one that stamped them.
fn step_between(lease: &Lease, before: &RenewalReading, after: &RenewalReading) -> Option<ClockJump> {
    let proven = |reading: &RenewalReading| Bounds::new(reading.by_stamp.low, reading.proven_high);
    if proven(before).gap_to(proven(after)) <= STEP_MARGIN {
        return None;
    }
    let against_stamps = (after.by_stamp - before.by_stamp).middle();
    // A third clock decides whether the node's clock stepped: the auditor's, or else the kubelet's own timer.
    Some(match before.by_arrival.zip(after.by_arrival).map(|(before, after)| (after - before).middle()) {
        Some(size) if size.abs() > STEP_MARGIN => ClockJump::Node(size),
        None if (after.stamped - before.stamped - renewal_wait(lease)).abs() > STEP_MARGIN => {
            ClockJump::Node(against_stamps)
        }
        _ => ClockJump::ApiServer(-against_stamps),
    })
}

/// The kubelet's wait starts when its write has finished, so slow writes space the stamps out.
fn write_slowness(lease: &Lease, readings: &[RenewalReading]) -> Micros {
    let excess =
        readings.windows(2).map(|pair| pair[1].stamped - pair[0].stamped - renewal_wait(lease)).min();
    excess.filter(|excess| (wait_jitter(lease)..WRITE_TIMEOUT).contains(excess)).unwrap_or(0)
}
