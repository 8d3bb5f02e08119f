//! Sends a run's findings to a chat, Alertmanager and a Pushgateway, and its heartbeat. Only the heartbeat needs Git.

mod services;

use std::time::Duration;

use anyhow::{Context, Error, Result};
use futures::future::join_all;
use keelwatch_http::Http;
use keelwatch_kube::Cluster;
use keelwatch_notifications::{self as notifications, Hook};
use keelwatch_report::{Edges, MAX_NODES_WITH_EDGES, render_prometheus};
use keelwatch_results::{Run, announce::Notified, network::Overview, to_reviewable_json};
use keelwatch_store::Change;

use self::services::ServiceAddresses;
use crate::{forge, settings::Settings, storage::Storage};

const TIMEOUT: Duration = Duration::from_secs(30);

pub struct Alerts<'a> {
    settings: &'a Settings,
    chat: Option<Hook>,
    /// Each replica of Alertmanager must be given every alert.
    alertmanagers: Vec<Hook>,
    heartbeat: Option<Hook>,
    pushgateway: Option<Hook>,
    services: ServiceAddresses,
}

impl<'a> Alerts<'a> {
    pub fn new(settings: &'a Settings) -> Result<Self> {
        let hook = |url: Option<&str>, flag: &'static str| {
            url.filter(|url| !url.trim().is_empty()).map(str::parse::<Hook>).transpose().context(flag)
        };
        let given = &settings.alerts;
        let alertmanagers = given.alertmanager_url.iter().flat_map(|list| list.split(','));
        Ok(Self {
            chat: hook(given.notify_url.as_deref(), "--notify-url")?,
            alertmanagers: alertmanagers
                .filter_map(|url| hook(Some(url), "--alertmanager-url").transpose())
                .collect::<Result<_>>()?,
            heartbeat: hook(given.heartbeat_url.as_deref(), "--heartbeat-url")?,
            pushgateway: hook(given.pushgateway.as_deref(), "--pushgateway")?,
            services: ServiceAddresses::default(),
            settings,
        })
    }

    pub fn find_services_in(&mut self, cluster: Option<&Cluster>) {
        self.services = ServiceAddresses::in_cluster(cluster);
    }

    pub fn has_receiver(&self) -> bool {
        self.chat.is_some() || !self.alertmanagers.is_empty()
    }

    /// A run of part of a cluster would replace the metrics and alerts of the whole.
    pub fn is_for(run: &Run) -> bool {
        run.is_audit() && !run.scope.is_partial()
    }

    /// Returns what has been announced after this. One receiver that fails does not hold back the others.
    pub async fn announce(&self, run: &Run, known: &Notified) -> (Notified, Vec<Error>) {
        let (news, after) = known.after(run, self.settings.alerts.level());
        let report = self.settings.report.url.as_deref();
        let to_chat = async {
            match self.chat.as_ref().filter(|_| !news.started.is_empty() || !news.ended.is_empty()) {
                Some(hook) => {
                    Ok(notifications::notify(&self.http(hook).await?, hook, run, &news, report).await?)
                }
                None => anyhow::Ok(()),
            }
        };
        let to_alertmanager = async |hook| {
            anyhow::Ok(notifications::post_alerts(&self.http(hook).await?, hook, run, &after, report).await?)
        };
        let (told, posted) = tokio::join!(to_chat, join_all(self.alertmanagers.iter().map(to_alertmanager)));
        let state = if told.is_ok() { after } else { known.after_failing_to_send(&news, run) };
        let posted = posted.into_iter().map(|result| result.context("the alerts did not reach Alertmanager"));
        (state, posted.chain([told.context("the notification failed")]).filter_map(Result::err).collect())
    }

    pub async fn push_metrics(&self, run: &Run) -> Result<()> {
        let Some(gateway) = &self.pushgateway else { return Ok(()) };
        let edges = if Overview::of(&run.data).nodes.len() > MAX_NODES_WITH_EDGES {
            Edges::LeftOut
        } else {
            Edges::Each
        };
        let metrics = render_prometheus(std::slice::from_ref(run), edges);
        let pushing = async {
            anyhow::Ok(notifications::push_metrics(&self.http(gateway).await?, gateway, run, metrics).await?)
        };
        pushing.await.context("the metrics were not pushed")
    }

    /// A heartbeat says that a run is in Git.
    pub async fn beat(&self, is_stored: bool) -> Result<()> {
        match &self.heartbeat {
            Some(hook) if is_stored => {
                let pinging = async { anyhow::Ok(notifications::ping(&self.http(hook).await?, hook).await?) };
                return pinging.await.context("the heartbeat failed");
            }
            Some(_) => tracing::warn!("No heartbeat is sent for a run that is not stored"),
            None => {}
        }
        Ok(())
    }

    async fn http(&self, hook: &Hook) -> Result<Http> {
        let name = hook.host_name().unwrap_or_default();
        let addresses = self.services.of(name).await;
        forge::http(self.settings, TIMEOUT, addresses.as_deref().map(|addresses| (name, addresses)))
    }
}

/// It is recorded after it is sent, so a failure in between repeats a message and never loses one.
pub async fn commit_notified(storage: &Storage, run: &Run, notified: &Notified) -> Result<()> {
    let change = Change {
        files: [(Notified::path(run), to_reviewable_json(notified).into())].into(),
        message: format!("{} {}: record what was notified\n", run.cluster, run.job),
        ..Change::default()
    };
    storage.call(move |store| store.apply(&change)).await.context("what was notified was not recorded")
}
