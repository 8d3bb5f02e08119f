//! Everything that the audit saw, as plain data. The comment on each time says which clock it was read from.
//!
//! "The timeline" is the auditor's wall clock at the start of the audit, advanced by its monotonic clock.

use keelwatch_kube::ServedCertificate;

use crate::bounds::{Bounds, Micros};

#[derive(Debug, Clone, Default)]
pub struct Observation {
    /// `started` and `finished` are on the timeline.
    pub started: Micros,
    pub finished: Micros,
    /// The difference between the auditor's wall clock and the timeline at the end of the audit.
    pub auditor_step: Micros,
    pub probes: Vec<DateProbe>,
    pub nodes: Vec<Node>,
    /// The time on the timeline just after the nodes were listed.
    pub nodes_listed: Micros,
    /// The length of the period in which no renewal could have been missed.
    pub watched_for: Micros,
    pub ntp: Option<NtpAnswer>,
    pub linkerd_allowance: Option<Micros>,
    /// This is set when the certificate's dates made TLS fail. There are then no nodes.
    pub certificate: Option<ServedCertificate>,
    pub notes: Vec<String>,
}

/// One request, timed on the timeline, and the `Date` header of its answer.
#[derive(Debug, Clone, Copy)]
pub struct DateProbe {
    pub sent: Micros,
    pub received: Micros,
    /// The header's value, which is truncated to a second.
    pub date: Micros,
}

#[derive(Debug, Clone)]
pub struct NtpAnswer {
    pub server: String,
    /// The server's clock minus the timeline, or the reason why there is no answer.
    pub offset: Result<Bounds, String>,
}

#[derive(Debug, Clone, Default)]
pub struct Node {
    pub name: String,
    pub zone: Option<String>,
    pub control_plane: bool,
    /// The creation time, by the API server's clock.
    pub created: Option<Micros>,
    pub being_removed: bool,
    /// The node controller has stopped hearing from the node, so Ready is Unknown.
    pub silent: bool,
    /// The last Ready heartbeat, by the node's clock and truncated to a second.
    pub heartbeat: Option<Micros>,
    pub lease: Option<Lease>,
    /// The node's clock minus the API server's, as measured by an agent on the node.
    pub by_agent: Option<Bounds>,
}

#[derive(Debug, Clone)]
pub struct Lease {
    pub duration: Micros,
    /// Oldest first, and never empty.
    pub renewals: Vec<Renewal>,
    /// The latest time on the timeline at which the last renewal was known to be the newest.
    pub checked: Micros,
}

#[derive(Debug, Clone, Copy)]
pub struct Renewal {
    /// The node's clock just before it sent the write.
    pub stamped: Micros,
    /// The API server's clock when it accepted the write, truncated to a second.
    pub written: Option<Micros>,
    /// When the auditor saw the renewal, on the timeline.
    pub seen: Micros,
    /// The renewal was seen as it happened, not in a list or a backlog.
    pub live: bool,
}
