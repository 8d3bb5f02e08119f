//! `ci/test` tries a sample of a costly test's cases, and `ci/long thorough` tries them all.

/// Of how many cases one is tried. It is odd, so that cases which alternate are all reached.
pub fn stride() -> usize {
    if std::env::var_os("THOROUGH").is_some() { 1 } else { 7 }
}
