//! Sends an audit's results to a Pushgateway, a chat and a heartbeat service.

use std::time::Duration;

use anyhow::{Context, Result};
use keelwatch_http::Http;
use keelwatch_notifications::{self as notifications, Hook};
use keelwatch_parking::Parking;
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

/// Where it can be recorded what has been notified.
#[derive(Default)]
pub struct Memory<'a> {
    /// It is set if the runs were stored.
    pub git: Option<&'a Storage>,
    /// This copy lets a notification go out, once, while Git is down.
    pub cluster: Option<Parking>,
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

    /// One service that fails does not hold back the others.
    pub async fn send(&self, runs: &[Run], memory: &Memory<'_>) -> Vec<anyhow::Error> {
        let can_remember = memory.git.is_some() || memory.cluster.is_some();
        let mut results = Vec::new();
        // A run of part of a cluster would replace the metrics and alerts of the whole.
        for run in runs.iter().filter(|run| run.is_audit() && !run.scope.is_partial()) {
            if let Some(gateway) = &self.pushgateway {
                results.push(self.push(gateway, run).await.context("the metrics were not pushed"));
            }
            if let Some(hook) = self.notify.as_ref().filter(|_| can_remember) {
                results.push(self.announce(hook, run, memory).await.context("the notification failed"));
            }
        }
        if let Some((hook, _)) = self.heartbeat.as_ref().zip(memory.git) {
            results.push(
                async { anyhow::Ok(notifications::ping(&self.http()?, hook).await?) }
                    .await
                    .context("the heartbeat failed"),
            );
        }
        if !can_remember && self.notify.is_some() {
            tracing::warn!("No notification is sent for a run that is neither stored nor parked");
        }
        if memory.git.is_none() && self.heartbeat.is_some() {
            tracing::warn!("No heartbeat is sent for a run that is not stored");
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
    async fn announce(&self, hook: &Hook, run: &Run, memory: &Memory<'_>) -> Result<()> {
        let mut in_git = Notified::default();
        if let Some(storage) = memory.git {
            let path = Notified::path(run);
            let reading =
                storage.call(move |store| store.snapshot()?.read(&path, decode_document::<Notified>));
            in_git = reading.await?.unwrap_or_default();
        }
        let in_cluster = match &memory.cluster {
            Some(parking) => parking.notified(&run.job).await,
            None => Notified::default(),
        };
        let (news, after) = in_git.clone().or_later(in_cluster.clone()).after(run);
        if !news.started.is_empty() || !news.ended.is_empty() {
            notifications::notify(&self.http()?, hook, run, &news).await?;
        }
        if let Some(parking) = memory.cluster.as_ref().filter(|_| after != in_cluster) {
            parking.remember_notified(&run.job, &after).await;
        }
        if let Some(storage) = memory.git.filter(|_| after != in_git) {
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
