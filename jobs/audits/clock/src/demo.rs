//! The real estimate and verdict, on the timestamps that nodes with wrong clocks would give. The demo has no cluster.

use jiff::Timestamp;
use keelwatch_results::Outcome;

use crate::{
    Options,
    bounds::{MILLISECOND, Micros, SECOND},
    observation::{DateProbe, Lease, Node, Observation, Renewal},
    verdict,
};

const WATCH_TIME: Micros = 22 * SECOND;
const DELAY: Micros = 3 * MILLISECOND;

/// `offsets_ms` has each node's name, and how far its clock is ahead.
pub fn audit_simulated(offsets_ms: &[(String, i64)], finished: Timestamp, options: &Options) -> Outcome {
    let finished = finished.as_microsecond();
    let started = finished - WATCH_TIME;
    let whole_seconds = |time: Micros| time / SECOND * SECOND;
    let probe =
        |sent: Micros| DateProbe { sent, received: sent + DELAY, date: whole_seconds(sent + DELAY / 2) };
    let node = |(name, offset_ms): &(String, i64)| {
        let renewal = |time: Micros| Renewal {
            stamped: time + offset_ms * MILLISECOND,
            written: Some(whole_seconds(time + DELAY)),
            seen: time + 2 * DELAY,
            live: true,
        };
        let renewals = [5, 15].map(|seconds| renewal(started + seconds * SECOND)).into();
        let lease = Lease { duration: 40 * SECOND, renewals, checked: finished };
        Node { name: name.clone(), lease: Some(lease), ..Node::default() }
    };
    let observation = Observation {
        started,
        finished,
        nodes_listed: started,
        watched_for: WATCH_TIME,
        probes: (started..finished).step_by(310 * MILLISECOND as usize).map(probe).collect(),
        nodes: offsets_ms.iter().map(node).collect(),
        notes: vec!["These clocks are simulated".to_owned()],
        ..Observation::default()
    };
    verdict::decide(&observation, options)
}
