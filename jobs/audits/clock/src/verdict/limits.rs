//! Compares an interval with the limits.

use keelwatch_results::{Status, clock};

use crate::{
    Options,
    bounds::{Bounds, MILLISECOND, Micros, micros},
};

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub warn: Micros,
    pub max: Micros,
    pub from_linkerd: bool,
}

impl Limits {
    pub fn new(options: &Options, linkerd_allowance: Option<Micros>) -> Self {
        let stricter = linkerd_allowance.filter(|allowance| *allowance < micros(options.max_skew));
        Self {
            warn: micros(options.warn_skew),
            max: stricter.unwrap_or(micros(options.max_skew)),
            from_linkerd: stricter.is_some(),
        }
    }

    /// A clock fails only if its whole interval is past the limit, and passes only if its whole interval is
    /// within it.
    pub fn judge(&self, error: Bounds) -> Status {
        if error.at_least() > self.max { Status::Fail } else { self.judge_short_of_failing(error) }
    }

    pub fn judge_short_of_failing(&self, error: Bounds) -> Status {
        if error.at_least() > self.warn {
            Status::Warn
        } else if error.at_most() > self.max {
            Status::Unknown
        } else {
            Status::Pass
        }
    }

    /// Clocks this close count as one.
    pub fn tolerance(&self) -> Micros {
        self.warn.min(self.max)
    }

    pub fn agree(&self, one: Bounds, other: Bounds) -> bool {
        one.gap_to(other) <= self.tolerance()
    }

    pub fn published(&self) -> clock::Limits {
        clock::Limits {
            warn_ms: self.warn / MILLISECOND,
            max_ms: self.max / MILLISECOND,
            from_linkerd: self.from_linkerd,
        }
    }
}
