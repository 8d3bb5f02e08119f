//! From timestamps to offsets. Nothing here knows the limits or blames a clock.

pub mod apiserver;
pub mod node;

use crate::bounds::Micros;

/// The upper median, which is the cautious one for a delay.
pub fn median(values: impl IntoIterator<Item = Micros>) -> Option<Micros> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied()
}
