//! Sends an audit's results to a Pushgateway, a chat and a heartbeat service.

use std::time::Duration;

use anyhow::{Context, Result};
use keelwatch_http::Http;
use keelwatch_notifications::{self as notifications, Hook};
use keelwatch_report::{Edges, render_prometheus};
use keelwatch_results::{Run, announce::Notified, decode_document, network::NetworkData, to_reviewable_json};
use keelwatch_store::Change;

use crate::{forge, settings::Settings, storage::Storage};

const TIMEOUT: Duration = Duration::from_secs(30);
/// Above this, a series for every edge would be more than a Pushgateway is meant to hold.
const MAX_NODES_WITH_EDGES: usize = 50;

pub struct Alerts<'a> {
    settings: &'a Settings,
    notify: Option<Hook>,
    heartbeat: Option<Hook>,
    pushgateway: Option<Hook>,
}

impl<'a> Alerts<'a> {
    pub fn new(settings: &'a Settings) -> Result<Self> {
        let hook = |url: &Option<String>, flag: &'static str| {
            url.as_deref()
                .filter(|url| !url.trim().is_empty())
                .map(str::parse::<Hook>)
                .transpose()
                .context(flag)
        };
        Ok(Self {
            notify: hook(&settings.alerts.notify_url, "--notify-url")?,
            heartbeat: hook(&settings.alerts.heartbeat_url, "--heartbeat-url")?,
            pushgateway: hook(&settings.alerts.pushgateway, "--pushgateway")?,
            settings,
        })
    }

    /// `stored_in` has the runs, if they were stored. One service that fails does not hold back the others.
    pub async fn send(&self, runs: &[Run], stored_in: Option<&Storage>) -> Vec<anyhow::Error> {
        let mut results = Vec::new();
        // A run of part of a cluster would replace the metrics and alerts of the whole.
        for run in runs.iter().filter(|run| run.is_audit() && !run.scope.is_partial()) {
            if let Some(gateway) = &self.pushgateway {
                results.push(self.push(gateway, run).await.context("the metrics were not pushed"));
            }
            if let Some((hook, storage)) = self.notify.as_ref().zip(stored_in) {
                results.push(self.announce(hook, run, storage).await.context("the notification failed"));
            }
        }
        if let Some((hook, _)) = self.heartbeat.as_ref().zip(stored_in) {
            results.push(
                async { anyhow::Ok(notifications::ping(&self.http()?, hook).await?) }
                    .await
                    .context("the heartbeat failed"),
            );
        }
        if stored_in.is_none() && (self.notify.is_some() || self.heartbeat.is_some()) {
            tracing::warn!("No notification or heartbeat is sent for a run that is not stored");
        }
        results.into_iter().filter_map(Result::err).collect()
    }

    async fn push(&self, gateway: &Hook, run: &Run) -> Result<()> {
        let is_large =
            run.data_of::<NetworkData>().is_some_and(|data| data.nodes.len() > MAX_NODES_WITH_EDGES);
        let metrics =
            render_prometheus(std::slice::from_ref(run), if is_large { Edges::LeftOut } else { Edges::Each });
        Ok(notifications::push_metrics(&self.http()?, gateway, run, metrics).await?)
    }

    /// A notification is recorded after it is sent, so a failure in between repeats a message and never loses one.
    async fn announce(&self, hook: &Hook, run: &Run, storage: &Storage) -> Result<()> {
        let path = Notified::path(run);
        let reading = storage.call(move |store| store.snapshot()?.read(&path, decode_document::<Notified>));
        let before = reading.await?.unwrap_or_default();
        let (news, after) = before.after(run);
        if !news.started.is_empty() || !news.ended.is_empty() {
            notifications::notify(&self.http()?, hook, run, &news).await?;
        }
        if after != before {
            let files = [(Notified::path(run), to_reviewable_json(&after).into())].into();
            let change = Change {
                files,
                message: format!("{} {}: record what was notified\n", run.cluster, run.job),
                ..Change::default()
            };
            storage.call(move |store| store.apply(&change)).await?;
        }
        Ok(())
    }

    fn http(&self) -> Result<Http> {
        forge::http(self.settings, TIMEOUT)
    }
}
