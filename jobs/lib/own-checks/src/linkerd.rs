//! The output of `linkerd check -o json`. It stops at a fatal error, so only the checks that it lists were measured.

use anyhow::Result;
use keelwatch_results::Severity;
use serde::Deserialize;

use crate::Checked;

#[derive(Deserialize)]
struct Output {
    success: bool,
    categories: Option<Vec<Category>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Category {
    category_name: String,
    checks: Option<Vec<Check>>,
}

#[derive(Deserialize)]
struct Check {
    description: String,
    result: String,
    error: Option<String>,
    hint: Option<String>,
}

pub fn read(text: &str) -> Result<Checked> {
    let mut checked = Checked { checks: Some(0), ..Checked::default() };
    for output in serde_json::Deserializer::from_str(text).into_iter() {
        let Output { success, categories } = output?;
        let mut has_failed = false;
        for Category { category_name, checks } in categories.into_iter().flatten() {
            for Check { description, result, error, hint } in checks.into_iter().flatten() {
                // Some descriptions go on with details that change from run to run.
                let subject = checked.ran("check", description.lines().next().unwrap_or_default());
                let severity = match result.as_str() {
                    "success" => continue,
                    "warning" => Severity::Warn,
                    "error" => Severity::Fail,
                    _ => Severity::Unknown,
                };
                has_failed |= severity == Severity::Fail;
                let finding =
                    checked.add(&category_name, severity, &subject, error.as_ref().unwrap_or(&result));
                finding.remedy = hint.map(|hint| format!("See {hint}")).unwrap_or_default();
            }
        }
        if !success && !has_failed {
            checked.add("failed", Severity::Fail, "check", "linkerd check failed, and named no check");
        }
    }
    Ok(checked)
}
