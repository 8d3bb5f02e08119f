//! Decides which clock is correct.

use super::{Clocks, is_exact, limits::Limits};
use crate::bounds::Bounds;

const API_SERVER: Bounds = Bounds { low: 0, high: 0 };

/// The right time, relative to the API server's.
#[derive(Debug, Clone, Copy)]
pub enum Truth<'a> {
    ApiServer,
    Majority { offset: Bounds, witnesses: usize },
    Reference { offset: Bounds, server: &'a str },
}

impl<'a> Truth<'a> {
    pub fn establish(clocks: &Clocks<'a>, limits: &Limits) -> Self {
        match clocks.ntp {
            Some((_, offset)) if limits.agree(offset, API_SERVER) => Self::ApiServer,
            Some((server, offset)) => Self::Reference { offset, server },
            None => majority_against_apiserver(clocks, limits).unwrap_or(Self::ApiServer),
        }
    }

    pub fn offset(&self) -> Bounds {
        match self {
            Self::ApiServer => API_SERVER,
            Self::Majority { offset, .. } | Self::Reference { offset, .. } => *offset,
        }
    }
}

/// Each machine has one vote, and more than half are needed to outvote the API server. It is never outvoted
/// if an auditor outside the cluster agrees with it, because a pool of workers can share one bad time source.
fn majority_against_apiserver(clocks: &Clocks, limits: &Limits) -> Option<Truth<'static>> {
    let outside_auditor = clocks.auditor_host.is_none().then_some(clocks.auditor);
    if outside_auditor.is_some_and(|auditor| limits.agree(auditor, API_SERVER)) {
        return None;
    }
    let nodes = || clocks.nodes.iter().filter(|(_, measurement)| is_exact(measurement));
    let api_is_on_a_node =
        nodes().any(|(node, own)| node.control_plane && limits.agree(own.offset, API_SERVER));
    let mut votes: Vec<Bounds> = nodes().map(|(_, measurement)| measurement.offset).collect();
    votes.extend(outside_auditor);
    votes.extend((!api_is_on_a_node).then_some(API_SERVER));

    // If more than half agree, the median is among them.
    votes.sort_by_key(|vote| vote.middle());
    let median = *votes.get(votes.len() / 2)?;
    let agreeing: Vec<_> = votes.iter().copied().filter(|vote| limits.agree(*vote, median)).collect();
    let offset = agreeing
        .iter()
        .fold(median, |so_far, vote| if vote.gap_to(so_far) == 0 { so_far.meet(*vote) } else { so_far });
    let outvoted = 2 * agreeing.len() > votes.len() && !limits.agree(offset, API_SERVER);
    outvoted.then_some(Truth::Majority { offset, witnesses: agreeing.len() })
}
