//! How deep YAML may nest, and how far its aliases may expand. docs/limits.md has the numbers.

use serde::de::IgnoredAny;
use serde_saphyr::{Error, Options};

pub const EXCEEDED: &str = "is past the limits on nesting and on what aliases expand to";

/// The limits grow with the file's size. A large file may have many nodes, but aliases cannot expand far
/// beyond them.
pub fn of(text: &str) -> Options {
    let mut options = Options::default();
    if let Some(budget) = &mut options.budget {
        budget.max_nodes += text.len() / 8;
        budget.max_events += text.len() / 4;
    }
    options
}

pub fn caused(error: &Error) -> bool {
    let message = error.without_snippet().to_string().to_lowercase();
    message.contains("budget") || message.contains("limit")
}

/// Call this before using serde_yaml, whose time grows with the square of the depth, and which copies a
/// string for each alias to it. Other errors are left for serde_yaml to report.
pub fn check(yaml: &str) -> Result<(), String> {
    match serde_saphyr::from_multiple_with_options::<IgnoredAny>(yaml, of(yaml)) {
        Err(error) if caused(&error) => {
            let place =
                error.location().map_or(String::new(), |at| format!(":{}:{}", at.line(), at.column()));
            Err(format!("{place}: it {EXCEEDED}"))
        }
        _ => Ok(()),
    }
}
