//! Reasons not to believe a job's latest result. No run stores these findings: whoever reads the results adds them.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use crate::{
    Finding, Name, Policy, Run, Series, Severity,
    stages::{RunState, StagesData},
    text,
};

pub const SILENT: &str = "report.silent";
pub const UNREADABLE: &str = "report.unreadable";
pub const FUTURE: &str = "report.future";

/// The maximum age for a job that has too few runs to show a schedule.
pub const DEFAULT_MAX_AGE: Duration = Duration::from_secs(48 * 3_600);
/// This allows enough time for a commit that has to be retried.
const ABANDONED_AFTER: SignedDuration = SignedDuration::from_mins(5);
const MAX_LEAD: SignedDuration = SignedDuration::from_hours(1);

/// Without `is_scheduled`, runs that show no schedule are taken to have been made by hand, and may stop.
pub fn silence(series: Series, is_scheduled: bool, policy: &Policy) -> Option<Finding> {
    let Run { job: name, finished, .. } = series.latest;
    let age = Duration::try_from(policy.now.duration_since(*finished)).ok()?;
    let usual = series.longest_usual_silence().or(is_scheduled.then_some(DEFAULT_MAX_AGE))?;
    let allowed = policy.max_age.unwrap_or(usual);
    let [age_text, allowed_text] = [age, allowed].map(|time| text::duration(time.as_millis() as i64));
    let part = series.latest.part().map_or(String::new(), |selector| format!(" of {selector}"));
    (age > allowed).then(|| {
        Finding::new(
            SILENT,
            Severity::Warn,
            format!("job/{name}"),
            format!("The {name} audit{part} last reported {age_text} ago, at {finished}, and is expected within {allowed_text}"),
            format!("Check the CronJob and the log of its last Job: `kubectl get cronjobs,jobs -A -l \
                 app.kubernetes.io/name=keelwatch`. Until it runs again, the {name} results are out of \
                 date."),
        )
    })
}

/// Such a run stays the latest until its time comes, and so hides every run that is made meanwhile.
pub fn from_the_future(series: Series, policy: &Policy) -> Option<Finding> {
    let run = series.latest;
    let is_just_made = policy.max_age == Some(Duration::MAX);
    (!is_just_made && run.started.duration_since(policy.now) > MAX_LEAD).then(|| {
        let message = format!(
            "The run {} is dated {}, which has not come yet, so it hides newer runs",
            run.run,
            text::time(run.started)
        );
        let remedy = format!(
            "If this machine's clock is right, delete `{}` and `{}` from the results repo.",
            run.path(),
            run.latest_path()
        );
        Finding::new(FUTURE, Severity::Unknown, format!("job/{}", run.job), message, remedy)
    })
}

pub fn unreadable(job: &Name, path: &str, reason: &str) -> Finding {
    let message = format!("{path} cannot be read, and may hold a failure: {reason}");
    let remedy = "Upgrade keelwatch if the file is from a newer one. Otherwise restore it from Git's history, or delete it.";
    Finding::new(UNREADABLE, Severity::Unknown, format!("job/{job}"), message, remedy)
}

/// A runner that is killed cannot report that, but its journal has the time by which it should have been
/// updated.
pub fn abandonment(run: &Run, now: Timestamp) -> Option<Finding> {
    let journal: StagesData = run.data_of()?;
    let is_running = [RunState::Running, RunState::Undoing].contains(&journal.state);
    (is_running && now.duration_since(journal.due?) > ABANDONED_AFTER).then(|| {
        let message = format!(
            "The run {} is unfinished, and its runner has not reported since {}",
            run.run, run.finished
        );
        let remedy = format!("To resume it, run the same command again with `--run-id {}`.", run.run);
        Finding::new(SILENT, Severity::Warn, format!("job/{}", run.job), message, remedy)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_that_cannot_be_read_is_no_pass() {
        assert!(unreadable(&Name::resembling("clock"), "a.json", "it is cut off").counts());
    }
}
