//! The hidden first line that identifies keelwatch's own comment or pull request.

use std::fmt;

use jiff::Timestamp;
use keelwatch_results::Name;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Marker {
    pub cluster: Name,
    /// The start and the name of the newest run in it.
    pub as_of: (Timestamp, Name),
    /// This changes only when the findings do.
    pub fingerprint: String,
}

impl Marker {
    /// Reads only the first line, so a marker that is quoted further down is ignored.
    pub fn of(body: &str) -> Option<Self> {
        let words: Vec<_> = body.trim_start().lines().next()?.split_whitespace().collect();
        let ["<!--", "keelwatch", cluster, started, run, fingerprint, "-->"] = words[..] else { return None };
        let as_of = (started.parse().ok()?, run.parse().ok()?);
        Some(Self { cluster: cluster.parse().ok()?, as_of, fingerprint: fingerprint.to_owned() })
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cluster, as_of: (started, run), fingerprint } = self;
        write!(f, "<!-- keelwatch {cluster} {started} {run} {fingerprint} -->\n\n")
    }
}
