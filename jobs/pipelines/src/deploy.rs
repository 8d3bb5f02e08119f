//! The decisions of a deploy between two audits. It does no I/O.

use keelwatch_results::{Baseline, Finding};
use serde_json::{Map, Value, json};

use crate::release::Release;

/// On the chart's ConfigMap: when the commit that was deployed last was made.
pub const COMMIT_TIME: &str = "keelwatch/commit-time";
const TRAILER: &str = "keelwatch-override:";

/// The config of the audit that follows the deploy. A pipeline's audits alert nobody.
pub fn config_after(release: &Release, has_rotation: bool) -> Map<String, Value> {
    let mut config = release.config.clone();
    config.remove("alerts");
    // Each stage of a rotation is approved by a merge, so an unfinished one must not stop the pipeline.
    if has_rotation {
        let waiver = json!({"code": "certs.rotation-incomplete", "subject": "*", "expires": "2999-12-31",
            "reason": "The values ask for this rotation"});
        let others = config.get("waivers").and_then(Value::as_array).cloned().unwrap_or_default();
        config.insert("waivers".to_owned(), others.into_iter().chain([waiver]).collect());
    }
    config
}

/// As the CronJobs audit today, but with this commit's waivers and results repo. With no chart yet, it starts no pod.
pub fn config_before(
    mut after: Map<String, Value>,
    installed: Option<Map<String, Value>>,
) -> Map<String, Value> {
    const OF_THIS_COMMIT: [&str; 5] = ["cluster", "results", "branch", "git", "waivers"];
    let Some(mut config) = installed else {
        after.remove("image");
        for (section, key) in [("clock", "agents"), ("certs", "hosts")] {
            after.get_mut(section).and_then(Value::as_object_mut).map(|section| section.remove(key));
        }
        return after;
    };
    config.retain(|key, _| key != "alerts" && !OF_THIS_COMMIT.contains(&key.as_str()));
    config.extend(after.into_iter().filter(|(key, _)| OF_THIS_COMMIT.contains(&key.as_str())));
    config
}

/// It may be on any line: forges put their own text after a commit's, which would hide it from Git's trailers.
pub fn override_in(commit_message: &str) -> Option<&str> {
    let reasons = commit_message.lines().filter_map(|line| {
        let (key, reason) = line.split_at_checked(TRAILER.len())?;
        key.eq_ignore_ascii_case(TRAILER).then_some(reason.trim())
    });
    reasons.rev().find(|reason| !reason.is_empty())
}

/// Builds can overtake each other, and an old one can be tried again.
pub fn is_overtaken(commit_time: i64, deployed_time: Option<&str>) -> bool {
    deployed_time.and_then(|time| time.parse::<i64>().ok()).is_some_and(|deployed| commit_time < deployed)
}

/// The first audit may have measured less than the second, so what the team has accepted is not the deploy's fault.
pub fn is_regression(finding: &Finding, before: &Baseline, accepted: &Baseline) -> bool {
    before.lacks(finding) && accepted.lacks(finding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_audit_judges_as_the_cron_jobs_do_and_starts_no_pod_without_a_chart() {
        let map = |value: Value| value.as_object().unwrap().clone();
        let after = map(json!({"image": "new", "clock": {"agents": true, "maxSkew": "1h"}, "waivers": [1]}));
        let installed = map(json!({"image": "old", "clock": {}, "alerts": {}, "branch": "b", "waivers": []}));
        assert_eq!(
            Value::from(config_before(after.clone(), Some(installed))),
            json!({"image": "old", "clock": {}, "waivers": [1]})
        );
        assert_eq!(
            Value::from(config_before(after, None)),
            json!({"clock": {"maxSkew": "1h"}, "waivers": [1]})
        );
    }

    #[test]
    fn an_override_needs_a_reason_and_an_older_commit_is_overtaken() {
        assert_eq!(override_in("Fix\n\nkeelwatch-Override: MTU \r\n\nReviewed-on: x"), Some("MTU"));
        assert_eq!(override_in("Fix the Keelwatch-Override: docs\nKeelwatch-Override:"), None);
        assert_eq!(
            [Some("8"), Some("7"), None].map(|deployed| is_overtaken(7, deployed)),
            [true, false, false]
        );
    }
}
