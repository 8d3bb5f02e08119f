//! keelwatch's own small form.

use anyhow::{Result, ensure};
use keelwatch_results::{Severity, Skipped};
use serde::Deserialize;

use crate::Checked;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    findings: Vec<Entry>,
    measured: Option<Vec<String>>,
    #[serde(default)]
    skipped: Vec<Skipped>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    code: String,
    severity: Severity,
    subject: String,
    #[serde(default)]
    message: String,
    #[serde(default)]
    remedy: String,
}

pub fn read(text: &str) -> Result<Checked> {
    let File { findings, measured, skipped } = serde_json::from_str(text)?;
    let has_measured_nothing =
        findings.is_empty() && measured.as_ref().map_or(!skipped.is_empty(), Vec::is_empty);
    let mut checked =
        Checked { skipped, measured: measured.unwrap_or(vec!["*".to_owned()]), ..Checked::default() };
    if has_measured_nothing {
        checked.incomplete("It lists nothing that it measured");
    }
    for (index, Entry { code, severity, subject, message, remedy }) in findings.into_iter().enumerate() {
        ensure!(
            !code.trim().is_empty() && !subject.trim().is_empty(),
            "findings[{index}] needs a code and a subject"
        );
        checked.add(&code, severity, &subject, &message).remedy = remedy;
    }
    Ok(checked)
}
