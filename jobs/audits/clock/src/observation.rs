//! Everything that the audit saw, as plain data. Each time says whose clock it was read from.
//!
//! "The timeline" is the auditor's clock as it stood at the start, carried forward by its monotonic clock.

use keelwatch_kube::ServedCertificate;

use crate::bounds::{Bounds, Micros};

#[derive(Debug, Clone, Default)]
pub struct Observation {
    /// On the timeline.
    pub started: Micros,
    pub finished: Micros,
    /// How far the auditor's wall clock had left the timeline by the end.
    pub auditor_step: Micros,
    pub probes: Vec<DateProbe>,
    pub nodes: Vec<Node>,
    /// On the timeline, just after the nodes were listed.
    pub nodes_listed: Micros,
    /// For how long a renewal would certainly have been seen.
    pub watched_for: Micros,
    pub ntp: Option<NtpAnswer>,
    pub linkerd_allowance: Option<Micros>,
    /// Set when the certificate's dates kept the audit out, so that there are no nodes.
    pub certificate: Option<ServedCertificate>,
    pub notes: Vec<String>,
}

/// One request, timed on the timeline, and the `Date` header of its answer.
#[derive(Debug, Clone, Copy)]
pub struct DateProbe {
    pub sent: Micros,
    pub received: Micros,
    /// Truncated to a second.
    pub date: Micros,
}

#[derive(Debug, Clone)]
pub struct NtpAnswer {
    pub server: String,
    /// The server's clock less the timeline, or why there is no answer.
    pub offset: Result<Bounds, String>,
}

#[derive(Debug, Clone, Default)]
pub struct Node {
    pub name: String,
    pub zone: Option<String>,
    pub control_plane: bool,
    /// By the API server's clock.
    pub created: Option<Micros>,
    pub being_removed: bool,
    /// The node controller has given up hearing from it: Ready is Unknown.
    pub silent: bool,
    /// By the node's clock, truncated to a second.
    pub heartbeat: Option<Micros>,
    pub lease: Option<Lease>,
    /// Its clock less the API server's, as an agent on it measured that.
    pub by_agent: Option<Bounds>,
}

#[derive(Debug, Clone)]
pub struct Lease {
    pub duration: Micros,
    /// Oldest first, and never empty.
    pub renewals: Vec<Renewal>,
    /// On the timeline: when the last renewal was last known to be the newest.
    pub checked: Micros,
}

#[derive(Debug, Clone, Copy)]
pub struct Renewal {
    /// By the node's clock, just before it sent the write.
    pub stamped: Micros,
    /// By the API server's clock as it took the write, truncated to a second.
    pub written: Option<Micros>,
    /// On the timeline.
    pub seen: Micros,
    /// Seen as it happened, and not in a list or a backlog.
    pub live: bool,
}
