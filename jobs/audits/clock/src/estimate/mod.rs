//! Turns timestamps into offsets. This module does not know the limits or decide which clock is wrong.

pub mod apiserver;
pub mod node;

use crate::bounds::Micros;

/// Returns the upper median, which is the cautious choice for a delay.
pub fn median(values: impl IntoIterator<Item = Micros>) -> Option<Micros> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_unstable();
    values.get(values.len() / 2).copied()
}
