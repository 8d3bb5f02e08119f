//! Chat messages, heartbeats and the Pushgateway.

use std::{fmt, str::FromStr};

use keelwatch_http::{Error, Http, Repeat};
use keelwatch_results::{
    Run,
    announce::News,
    text::{clipped, count, printable},
};
use reqwest::Method;
use serde_json::json;
use url::Url;

const MAX_LINES: usize = 15;

/// A URL that is never shown in full, because anyone who knows it can use it.
#[derive(Clone)]
pub struct Hook(Url);

impl FromStr for Hook {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let url = Url::parse(text.trim()).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        url.map(Self)
            .ok_or_else(|| Error::Setting("it must be a URL that starts with https:// or http://".to_owned()))
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.origin().ascii_serialization())
    }
}

pub async fn ping(http: &Http, Hook(url): &Hook) -> Result<(), Error> {
    http.send(http.request(Method::GET, url.clone()), Repeat::Safe).await.map(drop)
}

/// Replaces the metrics of this cluster and job, so that a resolved finding leaves no series behind.
pub async fn push_metrics(
    http: &Http,
    Hook(gateway): &Hook,
    run: &Run,
    metrics: String,
) -> Result<(), Error> {
    let mut url = gateway.clone();
    let root = gateway.path().trim_end_matches('/').trim_end_matches("/metrics");
    url.set_path(&format!("{root}/metrics/job/keelwatch/cluster/{}/audit/{}", run.cluster, run.job));
    let request =
        http.request(Method::PUT, url).header("content-type", "text/plain; version=0.0.4").body(metrics);
    http.send(request, Repeat::Safe).await.map(drop)
}

/// The request is not retried here. After a failure, the next run sends the notification.
pub async fn notify(http: &Http, Hook(url): &Hook, run: &Run, news: &News) -> Result<(), Error> {
    let request = http.request(Method::POST, url.clone()).json(&json!({"text": message(run, news)}));
    http.send(request, Repeat::Unsafe).await.map(drop)
}

fn message(run: &Run, News { started, ended }: &News) -> String {
    let parts = [(started.len(), "new failure"), (ended.len(), "resolved failure")];
    let parts: Vec<_> =
        parts.iter().filter(|(number, _)| *number > 0).map(|(number, noun)| count(*number, noun)).collect();
    let mut lines = vec![format!("keelwatch: *{}* {}: {}", run.cluster, run.job, parts.join(", "))];
    let failing = started.iter().map(|f| {
        format!(
            "❌ `{}` `{}` {}",
            escape_mentions(&f.subject),
            escape_mentions(&f.code),
            escape_mentions(&f.message)
        )
    });
    let over = ended.iter().map(|key| {
        format!("✅ `{}` `{}` no longer fails", escape_mentions(&key.subject), escape_mentions(&key.code))
    });
    lines.extend(failing.chain(over).take(MAX_LINES));
    lines.extend(
        (started.len() + ended.len())
            .checked_sub(MAX_LINES)
            .filter(|more| *more > 0)
            .map(|more| format!("and {more} more")),
    );
    lines.join("\n")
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
    use keelwatch_results::testing::{finding, run};

    use super::*;

    #[test]
    fn a_message_is_bounded_and_can_wake_no_channel() {
        let news = News { started: vec![finding("fail clock.step <!channel>\n@here"); 20], ended: vec![] };
        let message = message(&run(0, &[]), &news);
        assert!(
            message.starts_with("keelwatch: *prod* clock: 20 new failures\n")
                && message.ends_with("\nand 5 more")
        );
        assert!(
            !message.contains("<!") && !message.contains("@here") && message.lines().count() == 17,
            "{message}"
        );
    }
}
