//! How deep YAML may nest, and how far its aliases may expand. docs/limits.md has the numbers.

use serde::de::IgnoredAny;
use serde_saphyr::{Error, Options};

pub const EXCEEDED: &str = "is past the limits on nesting and on what aliases expand to";

/// A large file may have as many nodes as it spells out, and aliases no more than the usual limits allow.
pub fn of(text: &str) -> Options {
    let mut options = Options::default();
    if let Some(budget) = &mut options.budget {
        budget.max_nodes += text.len() / 8;
        budget.max_events += text.len() / 4;
    }
    options
}

pub fn caused(error: &Error) -> bool {
    let told = error.without_snippet().to_string().to_lowercase();
    told.contains("budget") || told.contains("limit")
}

/// For serde_yaml, whose time grows with the square of the depth, and which copies a text for each alias to it.
/// Any other fault is left for it to find.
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
