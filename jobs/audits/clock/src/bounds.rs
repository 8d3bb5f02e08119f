//! Time differences that are known only to lie in an interval.

use std::{
    ops::{Neg, Sub},
    time::Duration,
};

use keelwatch_results::clock::Offset;

/// Microseconds: since the Unix epoch for a time, and signed for a difference.
pub type Micros = i64;

pub const MILLISECOND: Micros = 1_000;
pub const SECOND: Micros = 1_000_000;

pub fn micros(duration: Duration) -> Micros {
    duration.as_micros().try_into().unwrap_or(Micros::MAX)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Bounds {
    pub low: Micros,
    pub high: Micros,
}

impl Bounds {
    pub fn new(low: Micros, high: Micros) -> Self {
        Self { low: low.min(high), high: low.max(high) }
    }

    pub fn exactly(value: Micros) -> Self {
        Self::new(value, value)
    }

    pub fn middle(self) -> Micros {
        self.low.midpoint(self.high)
    }

    /// The smallest possible distance from zero.
    pub fn at_least(self) -> Micros {
        self.low.max(-self.high).max(0)
    }

    /// The largest possible distance from zero.
    pub fn at_most(self) -> Micros {
        self.high.max(-self.low)
    }

    /// The space between two intervals: zero if they overlap.
    pub fn gap_to(self, other: Self) -> Micros {
        (self - other).at_least()
    }

    /// Returns the intersection. For intervals that do not overlap, it returns the gap between them.
    pub fn meet(self, other: Self) -> Self {
        Self::new(self.low.max(other.low), self.high.min(other.high))
    }

    /// Returns the smallest interval that contains both.
    pub fn span(self, other: Self) -> Self {
        Self::new(self.low.min(other.low), self.high.max(other.high))
    }

    /// Converts to whole milliseconds, rounded so that the result still covers the interval.
    pub fn to_offset(self) -> Offset {
        let offset_ms = (self.middle() + MILLISECOND / 2).div_euclid(MILLISECOND);
        let reach = (self - Self::exactly(offset_ms * MILLISECOND)).at_most();
        Offset { offset_ms, uncertainty_ms: (reach + MILLISECOND - 1) / MILLISECOND }
    }
}

impl Sub for Bounds {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self::new(self.low - other.high, self.high - other.low)
    }
}

impl Neg for Bounds {
    type Output = Self;

    fn neg(self) -> Self {
        Self::new(-self.high, -self.low)
    }
}
