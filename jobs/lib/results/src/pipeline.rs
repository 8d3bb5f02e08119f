//! Findings about a pipeline itself: steps that failed, and gates that were overridden.

use jiff::Timestamp;

use crate::{Finding, Outcome, Scope, Severity, text};

pub const JOB: &str = "pipeline";

const LOG_LINES: usize = 8;
const MAX_CHARS: usize = 1_000;

pub fn failed_step(name: &str, log: &str, severity: Severity) -> Finding {
    let lines: Vec<_> = log.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let tail: Vec<_> = lines[lines.len().saturating_sub(LOG_LINES)..].join(" ").chars().collect();
    let message = match String::from_iter(&tail[tail.len().saturating_sub(MAX_CHARS)..]) {
        tail if tail.is_empty() => format!("The step {name} did not finish, and left no log"),
        tail => format!("The step {name} did not finish. Its log ends: {tail}"),
    };
    let remedy = "Read the build's log, fix the error, then run the build again. Until then, this step's checks \
         have not run.";
    Finding::new("pipeline.step-failed", severity, format!("step/{name}"), message, remedy)
}

/// `obstacles` are what would have stopped the pipeline.
pub fn overridden(reason: &str, obstacles: &[String]) -> Finding {
    let reason = text::clipped(reason.trim(), MAX_CHARS);
    let obstacles = text::some_of(obstacles);
    let message = format!(
        "A gate was overridden: {reason}. Without the override, the pipeline would have stopped at \
         {obstacles}"
    );
    Finding::new("pipeline.override", Severity::Info, "gate", message, "")
}

pub fn outcome(findings: Vec<Finding>, now: Timestamp) -> Outcome {
    Outcome {
        job: JOB,
        started: now,
        finished: now,
        scope: Scope::default(),
        measured: Vec::new(),
        findings,
        data: serde_json::json!({}),
        judged: Vec::new(),
        skipped: Vec::new(),
        trouble: None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_log_keeps_its_end_where_the_cause_is() {
        let log = format!("{}\n\n{}é the cause\n", "early\n".repeat(50), "x".repeat(5_000));
        let message = failed_step("render", &log, Severity::Fail).message;
        assert!(message.ends_with("é the cause") && !message.contains("early") && message.len() < 1_100);
    }
}
