//! New runs on their way out: printed, stored, and then announced.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use jiff::Timestamp;
use keelwatch_kube::Cluster;
use keelwatch_results::{ClusterStatus, Name, Outcome, Run, pipeline, text::printable};

use crate::{
    alerts::{Alerts, Memory},
    logging, reading,
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

type Print = fn(&[Run], &[ClusterStatus], &Settings) -> Result<()>;

pub struct Batch<'a> {
    settings: &'a Settings,
    storage: &'a Storage,
    pub runs: Vec<Run>,
    /// Why the job as a whole has failed.
    pub errors: Vec<String>,
    pub alerts: Option<Alerts<'a>>,
    /// Where to park what Git does not take.
    pub cluster: Option<Cluster>,
    /// With this, what the audits found or could not do is put on record, and fails nothing.
    pub override_reason: Option<&'a str>,
}

impl<'a> Batch<'a> {
    pub fn new(settings: &'a Settings, storage: &'a Storage) -> Self {
        Self {
            settings,
            storage,
            runs: Vec::new(),
            errors: Vec::new(),
            alerts: None,
            cluster: None,
            override_reason: None,
        }
    }

    pub fn add(&mut self, cluster: Name, uid: Option<String>, mut outcome: Outcome) {
        self.errors.extend(outcome.trouble.take().map(|trouble| format!("{}: {trouble}", outcome.job)));
        self.runs.push(Run::new(cluster, uid, outcome, fastrand::u16(..)));
    }

    /// Prints first, so that the results are out whatever becomes of Git; and stores even if printing fails.
    pub async fn print_and_store(
        mut self,
        print: Print,
        shutdown: &mut Shutdown,
    ) -> Result<Vec<ClusterStatus>> {
        logging::end_progress();
        let settings = self.settings;
        let mut statuses = Vec::new();
        if let Some(first) = self.runs.first().map(|run| run.cluster.clone()) {
            let dropping = reading::drop_old_news(&mut self.runs, settings, self.storage);
            let dropped = shutdown
                .interrupt(async {
                    dropping.await;
                    Ok(())
                })
                .await;
            self.record_error(dropped);
            let waivers = settings.waivers();
            self.runs.iter_mut().for_each(|run| waivers.apply(run, Timestamp::now()));
            let mut baselines = BTreeMap::new();
            if settings.needs_baseline() {
                let read = shutdown.interrupt(reading::baselines(vec![first], settings, self.storage)).await;
                baselines = self.record_error(read).unwrap_or_default();
            }
            statuses = reading::statuses_of(&self.runs, baselines, settings);
        }
        if let Some(reason) = self.override_reason.filter(|_| !shutdown.was_asked()) {
            self.record_override(reason, &statuses)?;
        }
        if !self.runs.is_empty() {
            self.record_error(print(&self.runs, &statuses, settings));
            self.store_and_notify(shutdown).await;
        }
        if !self.errors.is_empty() {
            bail!(self.errors.join("; "));
        }
        Ok(statuses)
    }

    fn record_override(&mut self, reason: &str, statuses: &[ClusterStatus]) -> Result<()> {
        let fail_on = self.settings.fail_on.unwrap_or(FailOn::Fail);
        let mut obstacles = std::mem::take(&mut self.errors);
        for cluster_status in statuses {
            let findings = cluster_status.open().map(|item| &item.finding);
            let stopping =
                findings.filter(|finding| fail_on.is_reached_by(finding, cluster_status.baseline.as_ref()));
            obstacles.extend(stopping.map(|finding| format!("{} {}", finding.code, finding.subject)));
        }
        if obstacles.is_empty() {
            return Ok(());
        }
        let (name, uid) = match (self.runs.first(), &self.cluster) {
            (Some(run), _) => (run.cluster.clone(), run.cluster_uid.clone()),
            (None, Some(cluster)) => (self.settings.cluster_name(cluster)?, None),
            (None, None) => bail!(obstacles.join("; ")),
        };
        let finding = pipeline::overridden(reason, &obstacles);
        tracing::warn!("{}", printable(&finding.message));
        self.add(name, uid, pipeline::outcome(vec![finding], Timestamp::now()));
        Ok(())
    }

    async fn store_and_notify(&mut self, shutdown: &mut Shutdown) {
        let mut memory = Memory::default();
        if self.settings.no_store != Some(true) {
            let kept = self.storage.keep(&self.runs, self.cluster.as_ref(), shutdown).await;
            memory.git = self.record_error(kept).map(|()| self.storage);
            memory.cluster = self.storage.parking(self.cluster.as_ref());
        }
        if let Some(alerts) = self.alerts.take() {
            let failures = shutdown.interrupt(async { Ok(alerts.send(&self.runs, &memory).await) }).await;
            let failures = self.record_error(failures).unwrap_or_default();
            self.errors.extend(failures.iter().map(|error| format!("{error:#}")));
        }
    }

    fn record_error<T>(&mut self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.errors.push(format!("{error:#}"))).ok()
    }
}
