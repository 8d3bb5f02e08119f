//! Reading the files and variables that a user names.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use keelwatch_results::{MAX_RESULT_BYTES, text};
use secrecy::SecretString;

use crate::Source;

/// This is far larger than any CA bundle, and larger than a whole rendered chart.
pub const MAX_FILE_BYTES: u64 = 64 << 20;
/// This is far larger than any real config, token, key or known_hosts file.
const MAX_TEXT_BYTES: u64 = 4 << 20;

/// Returns the text with no BOM and with LF line endings, however it was saved.
pub fn read_text(path: &Path) -> Result<String> {
    let read = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_TEXT_BYTES, "it is larger than {} MiB", MAX_TEXT_BYTES >> 20);
        text::decode(&bytes).map(String::from).map_err(anyhow::Error::msg)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a result or a baseline. `-` means stdin.
pub fn read_document(path: &Path) -> Result<Vec<u8>> {
    read_up_to(path, MAX_RESULT_BYTES as u64)
}

/// A file may be a pipe, since the user named it.
pub fn read_source(path: &Path) -> Result<Source> {
    if path != "-" && path.is_dir() {
        return Ok(Source::Folder(path.to_owned()));
    }
    let bytes = read_up_to(path, MAX_FILE_BYTES)?;
    ensure!(
        bytes.len() as u64 <= MAX_FILE_BYTES,
        "{} is larger than {} MiB",
        path.display(),
        MAX_FILE_BYTES >> 20
    );
    Ok(Source::File { path: path.display().to_string(), bytes })
}

/// Reads one byte past the limit, so that the caller can detect a file that is too large.
fn read_up_to(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || {
        let source: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut bytes = Vec::new();
        source.take(limit + 1).read_to_end(&mut bytes).map(|_| bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a token from its file, or else from its variable. A token is never a flag's value, because `ps`
/// would show it.
pub fn read_secret(file: Option<&Path>, variable_name: &str) -> Result<Option<SecretString>> {
    let Some(file) = file else { return Ok(variable(variable_name).map(|token| token.trim().into())) };
    let text = read_text(file)?;
    ensure!(text.trim().lines().count() == 1, "{} must hold one line: the token", file.display());
    Ok(Some(text.trim().into()))
}

/// Treats an empty variable as unset, because CI systems set unknown values to an empty string.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.trim().is_empty())
}
