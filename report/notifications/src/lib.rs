//! Chat messages, Alertmanager, heartbeats and the Pushgateway.

mod alertmanager;
mod chat;

use std::{fmt, str::FromStr};

use keelwatch_http::{Error, Http, Repeat};
use keelwatch_results::Run;
use reqwest::Method;
use url::Url;

pub use crate::{alertmanager::post_alerts, chat::notify};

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

impl Hook {
    /// It is `None` for an address.
    pub fn host_name(&self) -> Option<&str> {
        self.0.domain()
    }

    /// Adds `path` to the server's root. The user may have given the root with `usual_end` after it.
    fn with_path(&self, usual_end: &str, path: &str) -> Url {
        let mut url = self.0.clone();
        url.set_path(&format!("{}{path}", self.0.path().trim_end_matches('/').trim_end_matches(usual_end)));
        url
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
pub async fn push_metrics(http: &Http, gateway: &Hook, run: &Run, metrics: String) -> Result<(), Error> {
    let url = gateway
        .with_path("/metrics", &format!("/metrics/job/keelwatch/cluster/{}/audit/{}", run.cluster, run.job));
    let request =
        http.request(Method::PUT, url).header("content-type", "text/plain; version=0.0.4").body(metrics);
    http.send(request, Repeat::Safe).await.map(drop)
}
