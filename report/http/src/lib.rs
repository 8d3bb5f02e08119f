//! An HTTP client with one deadline. It waits for rate limits, and retries only requests that are safe to
//! repeat.

mod error;

use std::{error::Error as _, net::IpAddr, sync::Arc, time::Duration};

use jiff::Timestamp;
use keelwatch_results::text::{clipped, printable};
use reqwest::{Client, Method, Request, RequestBuilder, StatusCode, header::HeaderMap, redirect};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::Value;
use tokio::time::{Instant, sleep};
use url::Url;

pub use crate::error::Error;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
const TRIES: u32 = 4;
/// GitHub asks clients to wait this long when its response names no time.
const UNSTATED_WAIT: Duration = Duration::from_secs(60);
/// Gitea sends all of a pull request's comments at once.
const MAX_ANSWER_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Http {
    client: Client,
    deadline: Instant,
}

pub struct Answer {
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// Whether doing it twice is the same as doing it once.
#[derive(Clone, Copy, PartialEq)]
pub enum Repeat {
    Safe,
    Unsafe,
}

impl Http {
    /// `extra_cas` is PEM, trusted in addition to the system's CAs. Every request must end within `timeout`
    /// from now.
    pub fn new(extra_cas: Option<&str>, timeout: Duration) -> Result<Self, Error> {
        Self::with_known_host(extra_cas, timeout, None)
    }

    /// The known host is reached at its addresses, with no DNS lookup.
    pub fn with_known_host(
        extra_cas: Option<&str>,
        timeout: Duration,
        known_host: Option<(&str, &[IpAddr])>,
    ) -> Result<Self, Error> {
        let unusable = |cause: String| Error::Setting(format!("cannot set up TLS: {cause}"));
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let added = extra_cas.map(|pem| {
            roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten())
        });
        if added.is_some_and(|(valid, _)| valid == 0) {
            return Err(Error::Setting("it holds no PEM certificate".to_owned()));
        }
        let tls = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(|error| unusable(error.to_string()))?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut client = Client::builder()
            .tls_backend_preconfigured(tls)
            // A redirect would carry GitLab's token to any host, and turn a POST into a GET that seems to succeed.
            .redirect(redirect::Policy::none())
            .user_agent(concat!("keelwatch/", env!("CARGO_PKG_VERSION")));
        if let Some((name, addresses)) = known_host {
            client =
                client.resolve_to_addrs(name, &Vec::from_iter(addresses.iter().map(|ip| (*ip, 0).into())));
        }
        Ok(Self {
            client: client.build().map_err(|error| unusable(error.to_string()))?,
            deadline: Instant::now() + timeout,
        })
    }

    pub fn request(&self, method: Method, url: Url) -> RequestBuilder {
        self.client.request(method, url)
    }

    pub async fn send(&self, request: RequestBuilder, repeat: Repeat) -> Result<Answer, Error> {
        let request = request.build().map_err(|error| Error::Setting(error.without_url().to_string()))?;
        let host = request.url().origin().ascii_serialization();
        let mut failures = 0;
        let mut limits = 0;
        loop {
            let error = match self.send_once(&request).await {
                Err(cause) => Error::Transport { host: host.clone(), cause },
                Ok((status, answer)) if status.is_success() => return Ok(answer),
                Ok((status, answer)) => match rate_limit_wait(status, &answer, limits, Timestamp::now()) {
                    Some(wait) => Error::RateLimited { host: host.clone(), wait },
                    None => Error::Status {
                        host: host.clone(),
                        code: status.as_u16(),
                        message: message_in(status, &answer, &request),
                    },
                },
            };
            let should_retry = match error {
                // A rate-limited request has had no effect, so it is always safe to repeat.
                Error::RateLimited { wait, .. } => {
                    limits += 1;
                    tracing::info!(
                        "{host} limits the rate of requests, and asks for a wait of {} s",
                        wait.as_secs()
                    );
                    self.wait(wait).await
                }
                _ => {
                    failures += 1;
                    repeat == Repeat::Safe && error.is_transient() && self.back_off(failures).await
                }
            };
            if !should_retry {
                return Err(error);
            }
        }
    }

    /// Waits before another try. Returns false if there should be no more tries.
    pub async fn back_off(&self, failures: u32) -> bool {
        failures < TRIES && self.wait(Duration::from_millis(250 << failures)).await
    }

    async fn wait(&self, time: Duration) -> bool {
        let is_in_time = time < self.deadline.saturating_duration_since(Instant::now());
        if is_in_time {
            sleep(time).await;
        }
        is_in_time
    }

    async fn send_once(&self, request: &Request) -> Result<(StatusCode, Answer), String> {
        let mut request = request.try_clone().ok_or("the request cannot be repeated")?;
        *request.timeout_mut() =
            Some(REQUEST_TIMEOUT.min(self.deadline.saturating_duration_since(Instant::now())));
        let mut response = self.client.execute(request).await.map_err(root_cause)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(root_cause)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err(format!("its answer is over {} MiB", MAX_ANSWER_BYTES >> 20));
            }
        }
        Ok((response.status(), Answer { headers: std::mem::take(response.headers_mut()), body }))
    }
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok().map(str::trim)
    }
}

fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    std::iter::successors(error.source(), |cause| (*cause).source())
        .last()
        .map_or(error.to_string(), ToString::to_string)
}

/// GitHub refuses with 403 both for a limit and for a lack of rights.
fn rate_limit_wait(
    status: StatusCode,
    answer: &Answer,
    earlier_limits: u32,
    now: Timestamp,
) -> Option<Duration> {
    if ![StatusCode::FORBIDDEN, StatusCode::TOO_MANY_REQUESTS].contains(&status) {
        return None;
    }
    let number = |name| answer.header(name)?.parse::<i64>().ok();
    let date = |name| Some(jiff::fmt::rfc2822::parse(answer.header(name)?).ok()?.timestamp().as_second());
    // This uses the server's clock, because ours may be wrong.
    let from_now = |second: i64| second.saturating_sub(date("date").unwrap_or(now.as_second()));
    let reset = || number("x-ratelimit-reset").filter(|_| number("x-ratelimit-remaining") == Some(0));
    let stated = number("retry-after").or_else(|| date("retry-after").or_else(reset).map(from_now));
    let is_limit = status == StatusCode::TOO_MANY_REQUESTS
        || String::from_utf8_lossy(&answer.body).contains("rate limit");
    let unstated = is_limit.then(|| UNSTATED_WAIT * (1 << earlier_limits.min(6)));
    stated.map(|seconds| Duration::from_secs(seconds.max(1).unsigned_abs())).or(unstated)
}

fn message_in(status: StatusCode, answer: &Answer, request: &Request) -> String {
    if status.is_redirection() {
        return "it has moved: use its new URL or name".to_owned();
    }
    let json: Value = serde_json::from_slice(&answer.body).unwrap_or_default();
    let parts =
        [&json["message"], &json["error"], &json["errors"]].into_iter().filter(|part| !part.is_null());
    let said: Vec<_> =
        parts.map(|part| part.as_str().map_or_else(|| part.to_string(), str::to_owned)).collect();
    let mut message = if said.is_empty() {
        status.canonical_reason().unwrap_or_default().to_owned()
    } else {
        said.join(" ")
    };
    // Some servers quote the token or the path that they did not accept.
    let tokens = request.headers().values().filter(|value| value.is_sensitive());
    let tokens = tokens.filter_map(|value| value.to_str().ok()?.rsplit(' ').next());
    for secret in tokens.chain([request.url().path()]).filter(|secret| secret.len() > 3) {
        message = message.replace(secret, "…");
    }
    printable(&clipped(&message, 300))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_limit_is_told_from_a_refusal_and_its_wait_is_the_one_stated() {
        let date = ("date", "Thu, 01 Jan 1970 00:16:40 GMT");
        let [spent, unspent] = ["0", "9"].map(|left| ("x-ratelimit-remaining", left));
        let reset = ("x-ratelimit-reset", "1030");
        for (status, headers, body, earlier, seconds) in [
            (403, vec![("retry-after", "7"), spent, reset], "", 0, Some(7)),
            (403, vec![spent, reset, date], "", 0, Some(30)),
            (429, vec![("retry-after", "Thu, 01 Jan 1970 00:16:45 GMT"), date], "", 0, Some(5)),
            (403, vec![unspent, reset], "You have exceeded a secondary rate limit", 0, Some(60)),
            (429, vec![], "", 1, Some(120)),
            (403, vec![unspent, reset], "Resource not accessible by integration", 0, None),
        ] {
            let headers =
                headers.into_iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            let answer = Answer { headers: headers.collect(), body: body.into() };
            let wait = rate_limit_wait(status.try_into().unwrap(), &answer, earlier, Timestamp::MAX);
            assert_eq!(wait.map(|wait| wait.as_secs()), seconds, "{:?}", answer.headers);
        }
    }
}
