//! Alerts for Alertmanager, which is given every alert each time and removes the duplicates itself.

use jiff::{SignedDuration, Timestamp};
use keelwatch_http::{Error, Http, Repeat};
use keelwatch_results::{
    Run, Severity,
    announce::{Alert, Notified},
};
use reqwest::Method;
use serde_json::{Value, json};
use url::Url;

use crate::Hook;

/// An alert that is not sent again ends by itself after this long. This covers a daily schedule.
const AUDIT_ALERT_LIFE: SignedDuration = SignedDuration::from_hours(26);
/// This covers a watch that is killed, and replaced only by the next hour's.
const WATCH_ALERT_LIFE: SignedDuration = SignedDuration::from_hours(2);

pub async fn post_alerts(
    http: &Http,
    hook: &Hook,
    run: &Run,
    state: &Notified,
    report: Option<&Url>,
) -> Result<(), Error> {
    let alerts: Vec<_> =
        state.alerts().map(|(alert, resolved_at)| body(alert, resolved_at, run, report)).collect();
    if alerts.is_empty() {
        return Ok(());
    }
    let url = hook.with_path("/api/v2/alerts", "/api/v2/alerts");
    http.send(http.request(Method::POST, url).json(&alerts), Repeat::Safe).await.map(drop)
}

fn body(alert: &Alert, resolved_at: Option<Timestamp>, run: &Run, report: Option<&Url>) -> Value {
    let life = if run.updated.is_some() { WATCH_ALERT_LIFE } else { AUDIT_ALERT_LIFE };
    let ends_at = resolved_at.unwrap_or(run.finished + life);
    let severity = match alert.severity {
        Severity::Fail => "critical",
        Severity::Warn => "warning",
        Severity::Unknown | Severity::Info => "info",
    };
    let (code, subject) = (&alert.key.code, &alert.key.subject);
    json!({
        "labels": {
            "alertname": "KeelwatchFinding", "cluster": run.cluster, "audit": run.job,
            "code": code, "subject": subject, "severity": severity,
        },
        "annotations": {
            "summary": format!("{code}: {subject} in {}", run.cluster), "description": alert.message, "remedy": alert.remedy,
        },
        "startsAt": alert.since.unwrap_or(run.started).min(ends_at),
        "endsAt": ends_at,
        "generatorURL": report.map(Url::as_str),
    })
}
