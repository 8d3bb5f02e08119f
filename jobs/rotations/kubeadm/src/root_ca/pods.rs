//! Restarting the pods that started before their namespace's bundle changed.

use std::time::Duration;

use jiff::SignedDuration;
use keelwatch_kube::Cluster;
use keelwatch_results::text::some_of;
use keelwatch_rotation_driver::{Error, Record, Rotation, Wait, cannot, status::listed, wait_for};
use keelwatch_workloads::{RestartProgress, WorkloadSnapshot, advance, published};
use keelwatch_x509::Bundle;

use super::{runbook::RootCa, state::RootCaActions};
use crate::protocol::RootCaStage;

/// It covers a leader election, and then the controller manager's 20 writes a second.
const PUBLISH_TIME: Duration = Duration::from_secs(600);
/// The record must fit in a ConfigMap.
const MAX_RECORDED_BLOCKERS: usize = 500;

pub struct StalePods {
    /// The subjects of the workloads that can be restarted.
    pub workloads: Vec<String>,
    /// What cannot be restarted, each with the reason.
    blockers: Vec<String>,
}

impl<H> RootCaActions<H> {
    pub(super) async fn wait_for_bundle(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<(), Error> {
        wait_for(PUBLISH_TIME, async || self.bundle_is_published(rotation, stage).await).await
    }

    pub(super) async fn stale_pods(&self, rotation: &Rotation<'_, RootCa>) -> Result<StalePods, Error> {
        let untouched_before = rotation.read(|record| record.credentials.untouched_before)?;
        let snapshot = WorkloadSnapshot::read(&self.cluster, None).await.map_err(cannot("list workloads"))?;
        let due = snapshot.due(&self.options.exclusions, |pod| {
            snapshot.predates_root_ca(pod) && Some(pod.created) >= untouched_before
        });
        Ok(StalePods {
            workloads: due.restarts.iter().map(|restart| restart.workload.subject()).collect(),
            blockers: due.blockers.iter().map(ToString::to_string).collect(),
        })
    }

    /// It is safe to repeat, because a pod that has been replaced is no longer stale.
    pub(super) async fn restart(&self, subject: &str) -> Result<(), Error> {
        tracing::info!("Restarting {subject}");
        wait_for(self.options.workload_timeout, async || {
            let progress =
                advance(&self.cluster, subject, &self.options.exclusions, WorkloadSnapshot::root_ca_changed)
                    .await;
            Ok(match progress.map_err(cannot(format!("restart {subject}")))? {
                RestartProgress::Done => Wait::Ready(()),
                RestartProgress::Waiting(awaited) => Wait::Waiting(awaited),
            })
        })
        .await
    }

    /// Pods that cannot be restarted go on record, and will stop the next stage.
    pub(super) async fn confirm_restarts(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<(), Error> {
        let mut blockers = self.blockers_after(rotation, stage).await?;
        blockers.truncate(MAX_RECORDED_BLOCKERS);
        let note = ca_bundle_note(&self.cluster, &rotation.credentials()?.old()).await;
        let record_them = |record: &mut Record<RootCa>| {
            record.blockers = blockers;
            record.notes = Vec::from_iter(note);
        };
        rotation.update(record_them).await
    }

    pub(super) async fn require_no_stale_pod(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<(), Error> {
        let blockers = self.blockers_after(rotation, stage).await?;
        if !blockers.is_empty() {
            return Err(Error::Failed(format!(
                "these pods started before the bundle changed, and keelwatch cannot restart them: {}",
                listed(&blockers)
            )));
        }
        rotation.update(|record| record.blockers.clear()).await
    }

    /// If anything that `stage` could have restarted is stale, the rotation is sent back to that stage.
    async fn blockers_after(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<Vec<String>, Error> {
        let published = self.bundle_is_published(rotation, stage).await?;
        let StalePods { workloads, blockers } = self.stale_pods(rotation).await?;
        let reason = match published {
            Wait::Waiting(reason) => reason,
            Wait::Ready(()) if workloads.is_empty() => return Ok(blockers),
            Wait::Ready(()) => {
                format!("these have pods from before the bundle changed: {}", some_of(&workloads))
            }
        };
        rotation.update(|record| record.send_back(None, stage)).await?;
        Err(Error::Failed(format!("{stage} must be done again, because {reason}")))
    }

    async fn bundle_is_published(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<Wait<()>, Error> {
        let cas = rotation.credentials()?;
        let unwanted = if stage == RootCaStage::PodsTrustBothCas { Bundle::default() } else { cas.old() };
        let by_namespace = published(&self.cluster, None).await.map_err(cannot("list kube-root-ca.crt"))?;
        let is_right = |held: &Bundle| held.contains(&cas.to) && !held.overlaps(&unwanted);
        let mut behind: Vec<_> = by_namespace
            .iter()
            .filter(|(_, held)| !is_right(&held.cas))
            .map(|(namespace, _)| namespace)
            .collect();
        behind.sort();
        if !behind.is_empty() {
            return Ok(Wait::Waiting(format!("kube-root-ca.crt is not up to date in {}", some_of(&behind))));
        }
        // A pod from the very second of the change would count as stale.
        let settled_at = by_namespace
            .values()
            .filter_map(|held| held.changed)
            .max()
            .map(|latest| latest + SignedDuration::from_secs(1));
        let is_too_soon = settled_at.is_some()
            && self.cluster.date().await.map_err(cannot("read the API server's clock"))? <= settled_at;
        if is_too_soon || by_namespace.is_empty() {
            return Ok(Wait::Waiting("kube-root-ca.crt is still changing".to_owned()));
        }
        Ok(Wait::Ready(()))
    }
}

/// Names the webhooks, APIServices and CRDs that trust one of the `old` CAs.
pub(super) async fn ca_bundle_note(cluster: &Cluster, old: &Bundle) -> Option<String> {
    let subjects = keelwatch_certs::ca_bundles_containing(cluster, old).await;
    let advice = "The rotation does not change a caBundle. Add the new CA to it, reissue that server's certificate, then remove the old CA";
    (!subjects.is_empty())
        .then(|| format!("The old CA is in the caBundle of {}. {advice}.", listed(&subjects)))
}
