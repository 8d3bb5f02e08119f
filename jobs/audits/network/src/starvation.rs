//! Which bad tries an agent's own wait for a CPU can explain. It does no I/O.
//!
//! The kernel makes and times a connection, so one that fails or needs a retry counts however busy the node is.

use std::time::Duration;

use keelwatch_results::network::{ErrorClass, Network};

use crate::{
    model::{AGENTS_SERVICE, EdgeRef, End, Sweep},
    tally::Try,
};

/// Returns the shortest wait that explains this try, if any wait does.
pub fn least_wait(tried: &Try, timeout: Duration) -> Option<Duration> {
    use ErrorClass::*;
    match tried.failure.as_ref()?.class {
        Slow => Some(Duration::from_micros(tried.latency_us?.into()) / 2),
        // An echo is awaited for half of the timeout.
        Loss => Some(timeout / 8),
        NoAnswer | UploadStalled | DownloadStalled | Dns => Some(timeout / 4),
        _ => None,
    }
}

/// Returns the agents that can delay a try of this edge. Any pod among `all` may answer for the agents' Service.
pub fn agents_on_edge(
    sweep: &Sweep,
    at: EdgeRef,
    all: impl Iterator<Item = End>,
) -> impl Iterator<Item = End> {
    let is_to_agents = sweep.target(at).is_some_and(|to| to.subject == AGENTS_SERVICE);
    let behind_the_service =
        all.take_while(move |_| is_to_agents).filter(|(_, network)| *network == Network::Pod);
    [sweep.source(at)].into_iter().chain(sweep.far_end(at)).chain(behind_the_service)
}
