//! Restarting the pods that may have read the old signer's token or certificate, and would keep using it.

use std::time::Duration;

use jiff::Timestamp;
use keelwatch_results::text::some_of;
use keelwatch_rotation_driver::{Error, Wait, cannot};
use keelwatch_workloads::{Blocker, Pod, RestartError, RestartRequest, WorkloadSnapshot};
use tokio::time::sleep;

use super::{
    SignerActions,
    actions::SignerRotation,
    record::Signers,
    runbooks::{Change, Runbook, stage_with},
};
use crate::{
    credential::Credential,
    files::{FileContent, RotatedFile, files_of},
    task::Phase,
};

/// Whether the pod uses what `phase` changes. `files` are those that change on its node.
pub fn is_affected(
    credential: Credential,
    phase: Phase,
    pod: &Pod,
    files: &[RotatedFile],
    since: impl Fn(Option<&RotatedFile>) -> bool,
) -> bool {
    if credential == Credential::ServiceAccountKey {
        return !pod.token_audiences.is_empty() && since(None);
    }
    let changes = if phase == Phase::TrustBoth { FileContent::Trust } else { FileContent::Credential };
    files.iter().any(|file| file.content == changes && file.is_read_by(pod) && since(Some(file)))
}

impl<R: Runbook> SignerActions<R> {
    /// A pod's creation time is in whole seconds, and the API servers' clocks may differ by a little.
    pub(super) async fn record_time_of_switch(&self, rotation: &SignerRotation<'_, R>) -> Result<(), Error> {
        if rotation.credentials()?.switched.is_none() {
            let date = rotation.cluster().date().await.map_err(cannot("read the API server's clock"))?;
            let now = date.unwrap_or(rotation.now());
            rotation.update(|record| record.credentials.switched = Some(now)).await?;
            sleep(Duration::from_secs(2)).await;
        }
        Ok(())
    }

    /// The subjects of the workloads to restart, and what cannot be restarted.
    pub(super) async fn stale_pods(
        &self,
        rotation: &SignerRotation<'_, R>,
        phase: Phase,
    ) -> Result<(Vec<String>, Vec<Blocker>), Error> {
        let exclusions = &self.client.options.exclusions;
        let signers = rotation.credentials()?;
        let snapshot =
            WorkloadSnapshot::read(rotation.cluster(), None).await.map_err(cannot("list workloads"))?;
        let due = snapshot.due(exclusions, |pod| self.is_stale(&signers, phase, pod));
        let mut workloads = Vec::from_iter(due.restarts.iter().map(|restart| restart.workload.subject()));
        let mut blockers = due.blockers;
        // A workload that its restart has broken has no old pod left, and must not be forgotten for that.
        let is_listed = |subject: &String| {
            workloads.contains(subject) || blockers.iter().any(|it| it.subject == *subject)
        };
        let unfinished = signers
            .restarting
            .iter()
            .filter(|subject| !is_listed(subject) && snapshot.has_workload(subject, exclusions));
        workloads.splice(..0, Vec::from_iter(unfinished.cloned()));
        // keelwatch's own Jobs, such as a watch, are never restarted, but they too would lose their tokens.
        let own_jobs = snapshot.pods.iter().filter(|pod| {
            pod.is_keelwatchs()
                && !pod.is_finished
                && !exclusions.is_own_pod(pod)
                && !exclusions.was_asked_for(pod, None)
        });
        let with_old_token = own_jobs.filter(|pod| {
            R::CREDENTIAL == Credential::ServiceAccountKey && self.is_stale(&signers, phase, pod)
        });
        blockers.extend(with_old_token.map(|pod| Blocker {
            subject: pod.subject(),
            reason: "it is one of keelwatch's Jobs".to_owned(),
            ends_by_itself: true,
        }));
        Ok((workloads, blockers))
    }

    pub(super) async fn restart(
        &self,
        rotation: &SignerRotation<'_, R>,
        phase: Phase,
        subject: &str,
    ) -> Result<(), Error> {
        let signers = rotation.credentials()?;
        rotation.update(|record| record.credentials.restarting.insert(subject.to_owned())).await?;
        let request = RestartRequest {
            subject,
            exclusions: &self.client.options.exclusions,
            is_due: &|_, pod| self.is_stale(&signers, phase, pod),
            timeout: self.client.options.workload_timeout,
            report: &|awaited| rotation.report_waiting(awaited),
        };
        request.run(rotation.cluster()).await.map_err(|error| match error {
            RestartError::Api(cause) => cannot(format!("restart {subject}"))(cause),
            RestartError::Stalled(cause) => Error::Failed(cause),
        })?;
        rotation.amend(|record| record.credentials.restarting.remove(subject)).map(drop)
    }

    /// Waits for the pods that will end by themselves. One that could have been restarted sends the rotation back.
    pub(super) async fn require_no_stale_pod(
        &self,
        rotation: &SignerRotation<'_, R>,
        phase: Phase,
    ) -> Result<(), Error> {
        let look = async || {
            let (workloads, blockers) = self.stale_pods(rotation, phase).await?;
            if let Some(stage) =
                stage_with::<R>(Change::RestartWorkloadFor(phase)).filter(|_| !workloads.is_empty())
            {
                rotation.update(|record| record.send_back(None, stage)).await?;
                return Err(Error::SentBack(format!(
                    "{stage} must be done again, for {}",
                    some_of(&workloads)
                )));
            }
            let described = Vec::from_iter(blockers.iter().map(Blocker::to_string));
            if blockers.iter().any(|blocker| !blocker.ends_by_itself) {
                return Err(self.stop_for(rotation, described).await);
            }
            Ok(match described.is_empty() {
                true => Wait::Ready(()),
                false => Wait::Waiting(format!(
                    "these pods may use the old {}, and have not ended: {}",
                    R::CREDENTIAL.noun(),
                    some_of(&described)
                )),
            })
        };
        rotation.wait_for(self.client.options.job_timeout, look).await
    }

    /// Until the time of the switch is known, every pod may have an old token.
    fn is_stale(&self, signers: &Signers, phase: Phase, pod: &Pod) -> bool {
        let report = self.client.latest(&pod.node).filter(|_| !pod.host_paths.is_empty());
        let files =
            report.map(|report| files_of(R::CREDENTIAL, &report.inventory, report.is_control_plane()));
        is_affected(R::CREDENTIAL, phase, pod, &files.unwrap_or_default(), |file| match file {
            Some(file) => file.is_newer_than(pod),
            None => signers.has_old_tokens && pod.created <= signers.switched.unwrap_or(Timestamp::MAX),
        })
    }
}
