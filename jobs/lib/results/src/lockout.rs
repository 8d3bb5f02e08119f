//! An expired cluster stops every audit. That is one fault, and the certificate audit reports it.

use crate::{Finding, Run, Severity};

/// The start of that finding's message.
pub const LOCKED_OUT: &str = "The API cannot be used.";
/// What the clock audit says of it.
pub const CERTIFICATE_DATES: &str = "clock.certificate-dates";

/// If one of `runs` reports it, drops those that found nothing else, and returns true. A wrong clock stays, since
/// that may be the real cause.
pub fn keep_only_the_cause(runs: &mut Vec<Run>) -> bool {
    let is_locked_out =
        runs.iter().flat_map(|run| &run.findings).any(|finding| finding.message.starts_with(LOCKED_OUT));
    let is_news = |finding: &Finding| finding.severity >= Severity::Warn && finding.code != CERTIFICATE_DATES;
    runs.retain(|run| !is_locked_out || run.findings.iter().any(is_news));
    is_locked_out
}
