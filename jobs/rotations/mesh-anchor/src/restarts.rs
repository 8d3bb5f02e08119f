//! Looks at the running proxies, restarts those that are behind, and gates on the rest.

use std::{collections::HashSet, time::Duration};

use futures::{StreamExt, stream};
use keelwatch_results::text::some_of;
use keelwatch_rotation_driver::{Error, Wait, cannot, status::listed};
use keelwatch_workloads::{Blocker, Pod, RestartError, RestartRequest, WorkloadSnapshot};
use keelwatch_x509::Bundle;

use crate::{
    MeshAnchorActions, MeshStage,
    actions::Run,
    preflight,
    proxies::{self, Evidence, is_identity},
};

const ASKED_AT_ONCE: usize = 16;
const READY_TIME: Duration = Duration::from_secs(120);
const UNASKED: &str =
    "These proxies could not be asked for their certificate, and were judged by when they started: ";

/// The pods at one moment, and the UIDs of those that a stage has yet to reach.
struct Survey {
    snapshot: WorkloadSnapshot,
    behind: HashSet<String>,
}

impl MeshAnchorActions {
    pub(crate) async fn workloads_behind(
        &self,
        run: &Run<'_>,
        stage: MeshStage,
    ) -> Result<Vec<String>, Error> {
        Ok(self.behind(&self.survey(run, stage, None, &|_| true).await?).0)
    }

    pub(crate) async fn restart_identity(&self, run: &Run<'_>, stage: MeshStage) -> Result<(), Error> {
        let survey = self.survey(run, stage, Some(&self.options.linkerd_namespace), &is_identity).await?;
        let (workloads, blockers) = self.behind(&survey);
        if let Some(blocker) = blockers.iter().find(|it| !it.ends_by_itself) {
            return Err(Error::Failed(format!("the identity service cannot be restarted: {blocker}")));
        }
        // An identity pod that is behind at this stage may have been signing with the old issuer until now.
        if !workloads.is_empty() && stage == MeshStage::ControlPlaneUpdateCerts {
            run.update(|record| record.credentials.identity_restarted = None).await?;
        }
        for subject in workloads {
            self.restart(run, stage, &subject).await?;
        }
        if run.read(|record| {
            record.credentials.switched.is_some() && record.credentials.identity_restarted.is_none()
        })? {
            let now = self.api_servers_time(run).await?;
            run.update(|record| record.credentials.identity_restarted = Some(now)).await?;
        }
        Ok(())
    }

    pub(crate) async fn restart(&self, run: &Run<'_>, stage: MeshStage, subject: &str) -> Result<(), Error> {
        let namespace = subject.split('/').nth(1);
        let is_own = |pod: &Pod| pod.owner_subject().is_some_and(|owner| owner == subject);
        let behind = self.survey(run, stage, namespace, &is_own).await?.behind;
        run.update(|record| record.credentials.restarted.insert(subject.to_owned())).await?;
        // Times are in whole seconds, so a pod from the same second as a change would count as older.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let request = RestartRequest {
            subject,
            exclusions: &self.options.exclusions,
            is_due: &|_, pod| behind.contains(&pod.uid),
            timeout: self.options.workload_timeout,
            report: &|awaited| run.report_waiting(awaited),
        };
        request.run(&self.cluster).await.map_err(|error| match error {
            RestartError::Api(cause) => cannot(format!("restart {subject}"))(cause),
            RestartError::Stalled(cause) => Error::Failed(cause),
        })?;
        // The injector's failure policy is Ignore. Going on would take one workload after another out of the mesh.
        let snapshot = self.snapshot(namespace).await?;
        if snapshot.relevant_pods(&self.options.exclusions).any(|(pod, _)| is_own(pod) && pod.proxy.is_none())
        {
            return Err(Error::Failed(format!(
                "{subject} came back with no proxy. Check Linkerd's proxy injector, or exclude the workload if it has left the mesh"
            )));
        }
        run.amend(|record| record.credentials.restarted.remove(subject)).map(drop)
    }

    /// Sends the rotation back to `stage` for what that can restart, and waits for pods that will end by themselves.
    pub(crate) async fn require_no_proxy_behind(&self, run: &Run<'_>, stage: MeshStage) -> Result<(), Error> {
        let names = |blockers: &[Blocker]| Vec::from_iter(blockers.iter().map(Blocker::to_string));
        let look = async || {
            let survey = self.survey(run, stage, None, &|_| true).await?;
            let templates = names(&self.outdated_templates(run, stage, &survey.snapshot)?);
            if !templates.is_empty() {
                let message = format!("{stage} cannot reach these: {}", listed(&templates));
                run.amend(|record| record.blockers = templates)?;
                return Err(Error::Failed(message));
            }
            let (workloads, blockers) = self.behind(&survey);
            let (ending, stuck): (Vec<_>, Vec<_>) = blockers.into_iter().partition(|it| it.ends_by_itself);
            run.amend(|record| record.blockers = names(&stuck))?;
            if !workloads.is_empty() {
                run.update(|record| record.send_back(None, stage)).await?;
                Err(Error::SentBack(format!(
                    "these have proxies that {stage} has not reached: {}",
                    listed(&workloads)
                )))
            } else if !stuck.is_empty() {
                Err(Error::Failed(format!(
                    "{stage} cannot reach these, which keelwatch cannot restart: {}",
                    listed(&names(&stuck))
                )))
            } else if !ending.is_empty() {
                Ok(Wait::Waiting(format!(
                    "these pods started before {stage}, and have not ended: {}",
                    listed(&names(&ending))
                )))
            } else {
                Ok(Wait::Ready(()))
            }
        };
        run.wait_for(self.options.job_timeout, look).await
    }

    pub(crate) async fn require_control_plane_ready(&self, run: &Run<'_>) -> Result<(), Error> {
        let look = async || {
            let snapshot = self.snapshot(Some(&self.options.linkerd_namespace)).await?;
            Ok(preflight::control_plane_trouble(&snapshot).map_or(Wait::Ready(()), Wait::Waiting))
        };
        run.wait_for(READY_TIME, look).await
    }

    pub(crate) async fn snapshot(&self, namespace: Option<&str>) -> Result<WorkloadSnapshot, Error> {
        WorkloadSnapshot::read(&self.cluster, namespace).await.map_err(cannot("list pods and workloads"))
    }

    fn outdated_templates(
        &self,
        run: &Run<'_>,
        stage: MeshStage,
        snapshot: &WorkloadSnapshot,
    ) -> Result<Vec<Blocker>, Error> {
        let anchors = run.credentials()?;
        let (needed, dropped) = match stage {
            MeshStage::PodsTrustBothCas => (anchors.needed(), Bundle::default()),
            MeshStage::PodsTrustNewCa => (Bundle::from(&anchors.to.anchor), anchors.dropped()),
            _ => return Ok(Vec::new()),
        };
        Ok(preflight::outdated_templates(snapshot, &self.options.exclusions, &needed, &dropped))
    }

    fn behind(&self, survey: &Survey) -> (Vec<String>, Vec<Blocker>) {
        let due = survey.snapshot.due(&self.options.exclusions, |pod| survey.behind.contains(&pod.uid));
        (due.restarts.iter().map(|restart| restart.workload.subject()).collect(), due.blockers)
    }

    async fn survey(
        &self,
        run: &Run<'_>,
        stage: MeshStage,
        namespace: Option<&str>,
        is_wanted: &dyn Fn(&Pod) -> bool,
    ) -> Result<Survey, Error> {
        let anchors = run.credentials()?;
        let bundle_changed = self.install().trust_roots().await?.changed;
        let snapshot = self.snapshot(namespace).await?;
        preflight::require_control_plane_included(&snapshot, &self.options.exclusions)
            .map_err(Error::Failed)?;
        let pods = Vec::from_iter(
            snapshot.relevant_pods(&self.options.exclusions).map(|(pod, _)| pod).filter(|pod| is_wanted(pod)),
        );
        // A certificate that expires while the others are being asked was good when it was served.
        let mut evidence =
            Evidence { anchors: &anchors, bundle_changed, served: Default::default(), now: run.now() };
        let to_ask = pods.iter().filter(|pod| {
            proxies::asks_proxies(stage)
                && proxies::is_control_plane(pod) == stage.is_of_control_plane()
                && pod.started.is_some()
        });
        let ask = async |pod: &&Pod| {
            let proxy = pod.proxy.as_ref()?;
            let chain = self
                .cluster
                .chain_served_by_pod((&pod.namespace, &pod.name), proxy.admin_port, &proxy.identity)
                .await;
            Some((pod.uid.clone(), chain.map_err(|cause| format!("{} ({cause})", pod.subject()))))
        };
        let mut unasked = Vec::new();
        for (uid, chain) in stream::iter(to_ask)
            .map(ask)
            .buffered(ASKED_AT_ONCE)
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .flatten()
        {
            match chain {
                Ok(chain) => _ = evidence.served.insert(uid, chain),
                Err(described) => unasked.push(described),
            }
        }
        if proxies::asks_proxies(stage)
            && namespace.is_none()
            && (stage == MeshStage::PodsUpdateCerts || !unasked.is_empty())
        {
            run.amend(|record| {
                record.notes.retain(|note| !note.starts_with(UNASKED));
                record
                    .notes
                    .extend((!unasked.is_empty()).then(|| format!("{UNASKED}{}.", some_of(&unasked))));
            })?;
        }
        let behind =
            pods.iter().filter(|pod| evidence.is_behind(pod, stage)).map(|pod| pod.uid.clone()).collect();
        Ok(Survey { snapshot, behind })
    }
}
