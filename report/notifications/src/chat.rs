//! Messages for a Slack-compatible webhook.

use keelwatch_http::{Error, Http, Repeat};
use keelwatch_results::{
    Finding, Run, Severity,
    announce::{News, Resolved},
    text::{clipped, count, printable, time_between, time_to_the_second},
};
use reqwest::Method;
use serde_json::json;
use url::Url;

use crate::Hook;

const MAX_FINDINGS: usize = 15;

/// The request is not retried here, because that could repeat the message.
pub async fn notify(
    http: &Http,
    Hook(url): &Hook,
    run: &Run,
    news: &News,
    report: Option<&Url>,
) -> Result<(), Error> {
    let request = http.request(Method::POST, url.clone()).json(&json!({"text": message(run, news, report)}));
    http.send(request, Repeat::Unsafe).await.map(drop)
}

fn message(run: &Run, News { started, ended }: &News, report: Option<&Url>) -> String {
    let mut severities = started.iter().map(|it| it.severity).chain(ended.iter().map(|it| it.alert.severity));
    let noun = if severities.all(|severity| severity == Severity::Fail) { "failure" } else { "finding" };
    let parts =
        [(started.len(), "new"), (ended.len(), "resolved")].into_iter().filter(|(number, _)| *number > 0);
    let parts: Vec<_> = parts.map(|(number, kind)| count(number, &format!("{kind} {noun}"))).collect();
    let mut lines = vec![format!("keelwatch: *{}* {}: {}", run.cluster, run.job, parts.join(", "))];
    lines.extend(
        started.iter().map(|finding| start(finding, run)).chain(ended.iter().map(end)).take(MAX_FINDINGS),
    );
    let more = (started.len() + ended.len()).saturating_sub(MAX_FINDINGS);
    lines.extend((more > 0).then(|| format!("and {more} more")));
    lines.extend(report.map(|url| format!("Report: {url}")));
    lines.join("\n")
}

fn start(finding: &Finding, run: &Run) -> String {
    let sign = match finding.severity {
        Severity::Fail => "❌",
        Severity::Warn => "⚠️",
        Severity::Unknown | Severity::Info => "❔",
    };
    let since = time_to_the_second(finding.since.unwrap_or(run.started));
    let when = match (finding.since, finding.until) {
        (_, Some(until)) => format!("From {since}, and over by {}.", time_to_the_second(until)),
        (Some(_), None) => format!("Since {since}."),
        (None, None) => format!("First seen at {since}."),
    };
    let [subject, code, mut message, remedy] =
        [&finding.subject, &finding.code, &finding.message, &finding.remedy]
            .map(|text| escape_mentions(text));
    // It is the end of the message, which may have been cut off.
    if let Some(coincidence) =
        finding.coincidence.as_deref().map(escape_mentions).filter(|it| !message.contains(it))
    {
        message += &format!(" {coincidence}");
    }
    format!("{sign} `{subject}` `{code}` {message}\n    {when} {remedy}")
}

fn end(Resolved { alert, until, .. }: &Resolved) -> String {
    let [subject, code] = [&alert.key.subject, &alert.key.code].map(|text| escape_mentions(text));
    let what = if alert.severity == Severity::Fail { "no longer fails" } else { "is resolved" };
    let length =
        alert.since.map_or(String::new(), |since| format!(", after {}", time_between(since, *until)));
    format!("✅ `{subject}` `{code}` {what}, as of {}{length}", time_to_the_second(*until))
}

/// Escapes mentions and links. Slack uses `<…>` for them, and Slack-compatible servers also use `@name` and
/// `[…](…)`.
fn escape_mentions(text: &str) -> String {
    let escaped =
        printable(&clipped(text, 400)).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    escaped.replace('@', "@\u{200b}").replace("](", "]\u{200b}(").replace('`', "'")
}

#[cfg(test)]
mod tests {
    use keelwatch_results::testing::{finding, hour, run};

    use super::*;

    #[test]
    fn a_message_is_bounded_and_can_wake_no_channel() {
        let hostile =
            Finding { remedy: "<!here>\n".to_owned(), ..finding("fail clock.step <!channel>\n@here") };
        let message = message(&run(0, &[]), &News { started: vec![hostile; 20], ended: vec![] }, None);
        assert!(
            message.starts_with("keelwatch: *prod* clock: 20 new failures\n")
                && message.ends_with("\nand 5 more")
        );
        assert!(
            !message.contains("<!") && !message.contains("@here") && message.lines().count() == 32,
            "{message}"
        );
    }

    #[test]
    fn a_message_says_what_since_when_the_remedy_and_where_the_report_is() {
        let warning = Finding { since: Some(hour(1)), ..finding("warn clock.step node/w1") };
        let report = "https://reports.example.com/".parse().ok();
        assert_eq!(
            message(&run(2, &[]), &News { started: vec![warning], ended: vec![] }, report.as_ref()),
            "keelwatch: *prod* clock: 1 new finding\n⚠️ `node/w1` `clock.step` What was found\n    \
             Since 2026-01-01 01:00:00 UTC. What to do.\nReport: https://reports.example.com/"
        );
    }
}
