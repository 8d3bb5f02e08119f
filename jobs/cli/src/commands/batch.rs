//! New runs on their way out: printed, announced, and then stored.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use jiff::Timestamp;
use keelwatch_kube::Cluster;
use keelwatch_results::{
    ClusterStatus, Finding, Name, Outcome, Run, announce::Notified, changes::note as note_changes, network,
    pipeline, text::printable,
};

use crate::{
    alerts::{Alerts, commit_notified},
    changes, logging,
    reading::{
        self,
        earlier::{self, Earlier, Wanted},
    },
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
    /// What Git says has been announced, for each run.
    notified: Vec<Notified>,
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
            notified: Vec::new(),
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
        let statuses = self.judge(shutdown).await?;
        if !self.runs.is_empty() {
            self.record_error(print(&self.runs, &statuses, self.settings));
        }
        self.store(shutdown).await.map(|()| statuses)
    }

    /// Applies the history, the waivers, the baseline and an override.
    pub async fn judge(&mut self, shutdown: &mut Shutdown) -> Result<Vec<ClusterStatus>> {
        logging::end_progress();
        let settings = self.settings;
        let mut statuses = Vec::new();
        if let Some(first) = self.runs.first().map(|run| run.cluster.clone()) {
            let read = shutdown.interrupt(async { Ok(self.compare_with_earlier().await) }).await;
            self.notified = self.record_error(read).unwrap_or_default();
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
        Ok(statuses)
    }

    /// Call it after `judge`. It fails if anything has, from the audits on.
    pub async fn store(mut self, shutdown: &mut Shutdown) -> Result<()> {
        if !self.runs.is_empty() {
            let notified = std::mem::take(&mut self.notified);
            self.announce_and_store(&notified, shutdown).await;
        }
        self.errors.dedup();
        if !self.errors.is_empty() {
            bail!(self.errors.join("; "));
        }
        Ok(())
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

    /// Drops old news, and notes what has changed in the cluster. Returns what Git says has been announced.
    async fn compare_with_earlier(&mut self) -> Vec<Notified> {
        // A watch has done this itself.
        if self.runs.iter().any(|run| run.updated.is_some()) {
            return Vec::new();
        }
        let mut recorded = Vec::new();
        if let Some(cluster) = &self.cluster {
            recorded = changes::recorded(cluster, self.settings).await.unwrap_or_default();
        }
        let may_follow_a_change = |run: &Run| {
            let has_nodes = self.cluster.is_some() && run.job.as_str() == network::JOB;
            (has_nodes || !recorded.is_empty()) && run.findings.iter().any(Finding::counts)
        };
        let wanted = |run: &Run| Wanted {
            cluster: run.cluster.clone(),
            job: run.job.clone(),
            with_latest: earlier::has_old_news(run) || may_follow_a_change(run),
        };
        let wanted: Vec<_> = self.runs.iter().map(wanted).collect();
        let needs_git =
            wanted.iter().any(|it| it.with_latest) || self.alerts.as_ref().is_some_and(Alerts::has_receiver);
        let found = match needs_git && self.settings.no_store != Some(true) {
            true => earlier::read(wanted, self.storage).await,
            false => vec![Earlier::default(); self.runs.len()],
        };
        for (run, earlier) in self.runs.iter_mut().zip(&found) {
            earlier.drop_old_news(run);
            if self.cluster.is_some() {
                note_changes(run, &recorded, earlier.latest.as_ref());
            }
        }
        found.into_iter().map(|earlier| earlier.notified).collect()
    }

    /// `in_git` is what each run's job had announced before.
    async fn announce_and_store(&mut self, in_git: &[Notified], shutdown: &mut Shutdown) {
        let mut alerts = self.alerts.take();
        let mut announced = Vec::new();
        if let Some(alerts) = &mut alerts {
            alerts.find_services_in(self.cluster.as_ref());
            let sent = shutdown.interrupt(async { Ok(self.announce(alerts, in_git).await) }).await;
            announced = self.record_error(sent).unwrap_or_default();
        }
        let mut is_stored = false;
        if self.settings.no_store != Some(true) {
            let kept = self.storage.keep(&self.runs, self.cluster.as_ref(), shutdown).await;
            is_stored = self.record_error(kept).is_some();
        }
        for (index, notified) in announced.iter().filter(|_| is_stored) {
            let committed =
                shutdown.interrupt(commit_notified(self.storage, &self.runs[*index], notified)).await;
            self.record_error(committed);
        }
        if let Some(alerts) = &alerts {
            let beaten = shutdown.interrupt(alerts.beat(is_stored)).await;
            self.record_error(beaten);
        }
    }

    /// Returns the position of each run whose record in Git is now out of date, and the new record.
    async fn announce(&mut self, alerts: &Alerts<'_>, in_git: &[Notified]) -> Vec<(usize, Notified)> {
        let can_remember = self.settings.no_store != Some(true);
        if alerts.has_receiver() && !can_remember {
            tracing::warn!("No notification is sent with --no-store, since every run would repeat it");
        }
        let parking = self.storage.parking(self.cluster.as_ref());
        let mut announced = Vec::new();
        let mut errors = Vec::new();
        for (index, (run, in_git)) in
            self.runs.iter().zip(in_git).enumerate().filter(|(_, (run, _))| Alerts::is_for(run))
        {
            if alerts.has_receiver() && can_remember {
                let in_cluster = match &parking {
                    Some(parking) => parking.notified(&run.job).await,
                    None => Notified::default(),
                };
                let (after, failures) =
                    alerts.announce(run, &in_git.clone().or_later(in_cluster.clone())).await;
                errors.extend(failures);
                if let Some(parking) = parking.as_ref().filter(|_| after != in_cluster) {
                    parking.remember_notified(&run.job, &after).await;
                }
                announced.extend((after != *in_git).then_some((index, after)));
            }
            errors.extend(alerts.push_metrics(run).await.err());
        }
        self.errors.extend(errors.iter().map(|error| format!("{error:#}")));
        announced
    }

    fn record_error<T>(&mut self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| self.errors.push(format!("{error:#}"))).ok()
    }
}
