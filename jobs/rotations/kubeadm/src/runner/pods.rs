//! Restarting the pods that started before their namespace's bundle changed.

use std::time::Duration;

use jiff::SignedDuration;
use keelwatch_results::{rotation::Stage, text::some_of};
use keelwatch_workloads::{Due, RestartProgress, WorkloadSnapshot, advance, published};

use super::{Rotation, wait_for};
use crate::{Error, status};

/// A leader election, and then the controller manager's 20 writes a second.
const PUBLISH_TIME: Duration = Duration::from_secs(600);

impl Rotation<'_> {
    pub(super) async fn stale_workloads(&self, stage: Stage) -> Result<Vec<String>, Error> {
        wait_for(PUBLISH_TIME, async || self.bundle_is_out(stage).await).await?;
        let snapshot = WorkloadSnapshot::read(self.cluster(), None).await?;
        Ok(self.due_in(&snapshot).restarts.iter().map(|restart| restart.workload.subject()).collect())
    }

    /// It can be cut off and run again: what has been restarted is no longer stale.
    pub(super) async fn restart(&self, subject: &str) -> Result<(), Error> {
        tracing::info!("Restarting {subject}");
        let pace = &self.request.pace;
        wait_for(pace.workload_timeout, async || {
            Ok(
                match advance(self.cluster(), subject, &pace.exclusions, WorkloadSnapshot::root_ca_changed)
                    .await?
                {
                    RestartProgress::Done => Ok(()),
                    RestartProgress::Waiting(awaited) => Err(awaited),
                },
            )
        })
        .await
    }

    /// What cannot be restarted is put on record, and stops the stage after this one.
    pub(super) async fn confirm_restarts(&self, stage: Stage) -> Result<(), Error> {
        let mut blockers = self.blockers_at(stage).await?;
        blockers.truncate(500);
        let holders = keelwatch_certs::bundles_that_hold(self.cluster(), &self.record()?.old()).await;
        self.note(|record, _| {
            (record.blockers, record.notes) = (blockers, Vec::from_iter(status::bundle_holders(&holders)))
        })
        .await
    }

    pub(super) async fn require_pods_at(&self, stage: Stage) -> Result<(), Error> {
        let blockers = self.blockers_at(stage).await?;
        if !blockers.is_empty() {
            return Err(Error::Failed(format!(
                "these started before the bundle changed, and cannot be restarted: {}",
                status::listed(&blockers)
            )));
        }
        self.note(|record, _| record.blockers.clear()).await
    }

    async fn blockers_at(&self, stage: Stage) -> Result<Vec<String>, Error> {
        let published = self.bundle_is_out(stage).await?;
        let snapshot = WorkloadSnapshot::read(self.cluster(), None).await?;
        let Due { restarts, blockers } = self.due_in(&snapshot);
        let stale: Vec<_> = restarts.iter().map(|restart| restart.workload.subject()).collect();
        let Some(reason) = published.err().or((!stale.is_empty())
            .then(|| format!("these have pods from before the bundle changed: {}", some_of(&stale))))
        else {
            return Ok(blockers.iter().map(ToString::to_string).collect());
        };
        self.note(|record, _| record.send_back(None, stage)).await?;
        Err(Error::Failed(format!("{stage} must be done again, since {reason}")))
    }

    async fn bundle_is_out(&self, stage: Stage) -> Result<Result<(), String>, Error> {
        let record = self.record()?;
        let all = published(self.cluster(), None).await?;
        let is_right = |cas: &keelwatch_x509::Bundle| {
            cas.contains(&record.to) && (stage == Stage::PodsTrustBothCas || !cas.overlaps(&record.old()))
        };
        let mut behind: Vec<_> = all
            .iter()
            .filter(|(_, published)| !is_right(&published.cas))
            .map(|(namespace, _)| namespace)
            .collect();
        behind.sort();
        // A pod from the very second of the change would count as stale.
        let latest = all.values().filter_map(|published| published.changed).max();
        let is_too_soon = latest.is_some()
            && self.cluster().date().await? <= latest.map(|latest| latest + SignedDuration::from_secs(1));
        Ok(match () {
            _ if !behind.is_empty() => {
                Err(format!("kube-root-ca.crt is not up to date in {}", some_of(&behind)))
            }
            _ if is_too_soon || all.is_empty() => Err("kube-root-ca.crt is still changing".to_owned()),
            _ => Ok(()),
        })
    }

    fn due_in<'s>(&self, snapshot: &'s WorkloadSnapshot) -> Due<'s> {
        let untouched_before = self.record.borrow().as_ref().and_then(|record| record.untouched_before);
        snapshot.due(&self.request.pace.exclusions, |pod| {
            snapshot.predates_root_ca(pod) && Some(pod.created) >= untouched_before
        })
    }
}
