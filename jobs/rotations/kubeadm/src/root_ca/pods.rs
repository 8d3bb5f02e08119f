//! Restarting the pods that started before their namespace's bundle changed, or before a file that they mount did.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::text::some_of;
use keelwatch_rotation_driver::{Error, Rotation, Wait, cannot, status::listed};
use keelwatch_workloads::{Blocker, Pod, RestartError, RestartRequest, WorkloadSnapshot, pods};
use keelwatch_x509::Bundle;
use tokio::time::sleep;

use super::{runbook::RootCa, state::RootCaActions};
use crate::{
    Hosts,
    files::{FileContent, RotatedFile},
    flags::COMPONENTS,
    protocol::RootCaStage,
};

/// It covers a leader election, and then the controller manager's 20 writes a second.
const PUBLISH_TIME: Duration = Duration::from_secs(600);
pub(super) const WOULD_STAY_DOWN: &str = "would not start again without restartPolicy: Always";

pub struct StalePods {
    /// The subjects of the workloads that can be restarted.
    pub workloads: Vec<String>,
    pub blockers: Vec<Blocker>,
}

/// Which pods a stage must restart.
struct Staleness {
    stage: RootCaStage,
    /// The bundle does not change at `hosts-update-certs`, and it may already have changed again for a later stage.
    checks_the_bundle: bool,
    bundle_seen: Option<Timestamp>,
    restarting: BTreeSet<String>,
    untouched_before: Option<Timestamp>,
    host_files: BTreeMap<String, Vec<RotatedFile>>,
}

impl Staleness {
    fn applies_to(&self, snapshot: &WorkloadSnapshot, pod: &Pod) -> bool {
        let is_about_trust = self.stage != RootCaStage::HostsUpdateCerts;
        let mut files = self.host_files.get(&pod.node).into_iter().flatten();
        let has_an_old_file = files.any(|file| {
            (is_about_trust || file.content != FileContent::Trust)
                && file.is_mounted_by(pod)
                && file.is_newer_than(pod)
        });
        Some(pod.created) >= self.untouched_before
            && (has_an_old_file || self.checks_the_bundle && snapshot.predates_root_ca(pod, self.bundle_seen))
    }
}

impl<H: Hosts> RootCaActions<H> {
    pub(super) async fn wait_for_bundle(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<(), Error> {
        let look = async || self.bundle_is_published(rotation, stage, &self.snapshot().await?).await;
        rotation.wait_for(PUBLISH_TIME, look).await?;
        if rotation.credentials()?.bundle_seen.is_none_or(|(seen_at, _)| seen_at != stage) {
            let now = self.server_time().await?;
            rotation.update(|record| record.credentials.bundle_seen = Some((stage, now))).await?;
            // A pod from this very second would count as stale.
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    pub(super) async fn stale_pods(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<StalePods, Error> {
        let staleness = self.staleness(rotation, stage).await?;
        Ok(self.stale_among(&self.snapshot().await?, &staleness))
    }

    pub(super) async fn restart(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
        subject: &str,
    ) -> Result<(), Error> {
        let staleness = self.staleness(rotation, stage).await?;
        rotation.update(|record| record.credentials.restarting.insert(subject.to_owned())).await?;
        let request = RestartRequest {
            subject,
            exclusions: &self.options.exclusions,
            is_due: &|snapshot, pod| staleness.applies_to(snapshot, pod),
            timeout: self.options.workload_timeout,
            report: &|awaited| rotation.report_waiting(awaited),
        };
        request.run(&self.cluster).await.map_err(|error| match error {
            RestartError::Api(cause) => cannot(format!("restart {subject}"))(cause),
            RestartError::Stalled(cause) => Error::Failed(cause),
        })?;
        rotation.amend(|record| record.credentials.restarting.remove(subject)).map(drop)
    }

    /// Their certificates stop working at the next stage, which comes before the next stage of pods.
    pub(super) async fn restart_pods_with_host_credentials(
        &self,
        rotation: &Rotation<'_, RootCa>,
    ) -> Result<(), Error> {
        for subject in self.stale_pods(rotation, RootCaStage::HostsUpdateCerts).await?.workloads {
            tracing::info!("Restarting {subject}, which mounts a certificate that has been reissued");
            self.restart(rotation, RootCaStage::HostsUpdateCerts, &subject).await?;
        }
        Ok(())
    }

    /// Waits for the pods that will end by themselves, unless another pod would stop the stage anyway.
    pub(super) async fn require_no_stale_pod(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<(), Error> {
        let look = async || {
            let (ending, stuck): (Vec<_>, Vec<_>) = self
                .blockers_after(rotation, stage)
                .await?
                .into_iter()
                .partition(|blocker| blocker.ends_by_itself);
            let names =
                |blockers: &[Blocker]| listed(&Vec::from_iter(blockers.iter().map(Blocker::to_string)));
            if !stuck.is_empty() {
                Err(Error::Failed(format!(
                    "these pods started before {stage}, and keelwatch cannot restart them: {}",
                    names(&stuck)
                )))
            } else if !ending.is_empty() {
                Ok(Wait::Waiting(format!(
                    "these pods started before {stage}, and have not ended: {}",
                    names(&ending)
                )))
            } else {
                Ok(Wait::Ready(()))
            }
        };
        rotation.wait_for(self.options.job_timeout, look).await?;
        rotation.amend(|record| record.blockers.clear())
    }

    /// If anything that `stage` could have restarted is stale, the rotation is sent back to that stage.
    pub(super) async fn blockers_after(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<Vec<Blocker>, Error> {
        let staleness = self.staleness(rotation, stage).await?;
        let snapshot = self.snapshot().await?;
        let StalePods { workloads, blockers } = self.stale_among(&snapshot, &staleness);
        let published = match stage {
            RootCaStage::HostsUpdateCerts => Wait::Ready(()),
            _ => self.wait_briefly_for_bundle(rotation, stage, &snapshot).await?,
        };
        let reason = match published {
            Wait::Waiting(reason) => reason,
            Wait::Ready(()) if workloads.is_empty() => return Ok(blockers),
            Wait::Ready(()) => format!("these have pods from before it: {}", some_of(&workloads)),
        };
        rotation.update(|record| record.send_back(None, stage)).await?;
        Err(Error::SentBack(format!("{stage} must be done again, because {reason}")))
    }

    /// A host's step stops such a pod's container, and only `restartPolicy: Always` brings it back.
    pub(super) async fn require_restartable_static_pods(
        &self,
        rotation: &Rotation<'_, RootCa>,
    ) -> Result<(), Error> {
        let host_files = self.staleness(rotation, RootCaStage::HostsTrustBothCas).await?.host_files;
        let snapshot = self.snapshot().await?;
        let stuck = self.static_pods_to_restart(&snapshot, &host_files).filter(|pod| pod.runs_to_completion);
        match Vec::from_iter(stuck.map(Pod::subject)) {
            none if none.is_empty() => Ok(()),
            stuck => Err(Error::Failed(format!(
                "these static pods mount a file that will change, and {WOULD_STAY_DOWN}: {}",
                listed(&stuck)
            ))),
        }
    }

    pub(super) fn static_pods_to_restart<'a>(
        &'a self,
        snapshot: &'a WorkloadSnapshot,
        host_files: &'a BTreeMap<String, Vec<RotatedFile>>,
    ) -> impl Iterator<Item = &'a Pod> {
        let pods = snapshot.relevant_pods(&self.options.exclusions).map(|(pod, _)| pod);
        let others = pods
            .filter(|pod| pod.is_static() && pod.component().is_none_or(|name| !COMPONENTS.contains(&name)));
        others
            .filter(|pod| host_files.get(&pod.node).into_iter().flatten().any(|file| file.is_mounted_by(pod)))
    }

    pub(super) async fn excluded_static_pods(&self) -> Result<Vec<String>, Error> {
        let list = async || {
            let all = pods(&self.cluster, None).await.map_err(cannot("list pods"))?;
            Ok(all
                .into_iter()
                .filter(|pod| self.options.exclusions.has(pod, None))
                .filter_map(|pod| pod.static_uid)
                .collect())
        };
        self.excluded_static_pods.get_or_try_init(list).await.cloned()
    }

    async fn staleness(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<Staleness, Error> {
        if rotation
            .read(|record| record.hosts.keys().any(|name| !self.host_files.borrow().contains_key(name)))?
        {
            self.read_hosts(rotation).await?;
        }
        let cas = rotation.credentials()?;
        let tried: BTreeMap<_, _> = rotation
            .read(|record| record.hosts.iter().map(|(name, host)| (name.clone(), host.tried)).collect())?;
        let is_dropping_the_old_ca = tried.values().any(|tried| *tried >= Some(RootCaStage::HostsTrustNewCa));
        // A host that has begun a later stage passed this one's gate, and its files have changed again since.
        let mut host_files = self.host_files.borrow().clone();
        host_files.retain(|name, _| tried.get(name).is_none_or(|tried| *tried <= Some(stage)));
        Ok(Staleness {
            stage,
            checks_the_bundle: stage == RootCaStage::PodsTrustNewCa
                || stage == RootCaStage::PodsTrustBothCas && !is_dropping_the_old_ca,
            restarting: cas.restarting,
            bundle_seen: cas.bundle_seen.filter(|(seen_at, _)| *seen_at == stage).map(|(_, time)| time),
            untouched_before: cas.untouched_before,
            host_files,
        })
    }

    fn stale_among(&self, snapshot: &WorkloadSnapshot, staleness: &Staleness) -> StalePods {
        let due = snapshot.due(&self.options.exclusions, |pod| staleness.applies_to(snapshot, pod));
        let mut workloads: Vec<_> = due.restarts.iter().map(|restart| restart.workload.subject()).collect();
        // A workload that its restart has broken has no old pod left, and must not be forgotten for that.
        let is_blocked = |subject: &String| due.blockers.iter().any(|blocker| blocker.subject == *subject);
        let mut unfinished = staleness.restarting.clone();
        unfinished.retain(|subject| {
            !workloads.contains(subject)
                && !is_blocked(subject)
                && snapshot.has_workload(subject, &self.options.exclusions)
        });
        workloads.splice(..0, unfinished);
        StalePods { workloads, blockers: due.blockers }
    }

    /// A namespace that was created a moment ago has no bundle yet, which is no reason to repeat a stage.
    async fn wait_briefly_for_bundle(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
        snapshot: &WorkloadSnapshot,
    ) -> Result<Wait<()>, Error> {
        if let Wait::Ready(()) = self.bundle_is_published(rotation, stage, snapshot).await? {
            return Ok(Wait::Ready(()));
        }
        sleep(Duration::from_secs(2)).await;
        self.bundle_is_published(rotation, stage, &self.snapshot().await?).await
    }

    async fn bundle_is_published(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
        snapshot: &WorkloadSnapshot,
    ) -> Result<Wait<()>, Error> {
        let cas = rotation.credentials()?;
        let unwanted = if stage == RootCaStage::PodsTrustBothCas { Bundle::default() } else { cas.old() };
        let is_behind = |namespace: &&str| {
            snapshot
                .published
                .get(*namespace)
                .is_none_or(|held| !held.cas.contains(&cas.to) || held.cas.overlaps(&unwanted))
        };
        // A namespace that is being deleted loses its ConfigMap before its pods.
        let pods = snapshot.relevant_pods(&self.options.exclusions).filter(|(pod, _)| !pod.is_terminating);
        let namespaces =
            pods.map(|(pod, _)| &pod.namespace).chain(snapshot.published.keys()).map(String::as_str);
        let behind: BTreeSet<_> = namespaces.chain(["kube-system"]).filter(is_behind).collect();
        if !behind.is_empty() {
            return Ok(Wait::Waiting(format!(
                "kube-root-ca.crt is missing or not up to date in {}",
                some_of(&Vec::from_iter(behind))
            )));
        }
        // A pod from the very second of the change would count as stale.
        let latest = snapshot.published.values().filter_map(|held| held.changed).max();
        if Some(self.server_time().await? - SignedDuration::from_secs(1)) <= latest {
            return Ok(Wait::Waiting("kube-root-ca.crt is still changing".to_owned()));
        }
        Ok(Wait::Ready(()))
    }

    async fn server_time(&self) -> Result<Timestamp, Error> {
        let date = self.cluster.date().await.map_err(cannot("read the API server's clock"))?;
        date.ok_or_else(|| {
            Error::Failed(
                "the API server's answers have no Date header, so the age of pods cannot be judged"
                    .to_owned(),
            )
        })
    }

    async fn snapshot(&self) -> Result<WorkloadSnapshot, Error> {
        WorkloadSnapshot::read(&self.cluster, None).await.map_err(cannot("list workloads"))
    }
}
