//! Reading what people write, with errors that name the place and suggest the fix. Only `files` does I/O.

mod address;
pub mod files;
mod limits;
pub mod manifests;
mod values;
pub mod yaml;

pub use address::{host_and_port, is_host_name};
pub use values::{ObjectName, Parsed, Span, SpanOrZero, empty_if_null, span_or};

/// One `-f` argument. A file is read before any audit starts, because stdin or a pipe can be read only once.
#[derive(Clone)]
pub enum Source {
    File { path: String, bytes: Vec<u8> },
    Folder(std::path::PathBuf),
}

/// Returns the known word that `given` is most likely a typo of.
pub fn closest<'a>(given: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |word: &str| word.to_lowercase().replace(['-', '_'], "");
    let scored = known.map(|word| (strsim::jaro_winkler(&plain(given), &plain(word)), word));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, word)| word)
}

/// Returns "did you mean `x`?" or, if nothing is close, the list of valid values.
pub fn suggestion<'a>(given: &str, known: impl Iterator<Item = &'a str> + Clone) -> String {
    const SHOWN: usize = 25;
    match (closest(given, known.clone()), Vec::from_iter(known.take(SHOWN + 1))) {
        (Some(near), _) => format!("did you mean `{near}`?"),
        (None, all) if all.is_empty() => "there is none".to_owned(),
        (None, all) if all.len() > SHOWN => format!("use one of {}, …", all[..SHOWN].join(", ")),
        (None, all) => format!("use one of {}", all.join(", ")),
    }
}
