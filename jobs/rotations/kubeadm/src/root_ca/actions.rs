//! The code behind each check and change of the runbook.

use keelwatch_rotation_driver::{Actions, CLUSTER, Decision, Error, Rotation};

use super::{
    published,
    runbook::{Change, Check, RootCa},
    state::{RootCaActions, stored_key},
};
use crate::{
    Hosts, client_cas,
    hosts::{leaders, wait_for_earlier_jobs},
    preflight,
    protocol::RootCaStage,
};

impl<H: Hosts> Actions<RootCa> for RootCaActions<H> {
    async fn validate(&self, rotation: &Rotation<'_, RootCa>, decision: &Decision) -> Result<(), Error> {
        self.validate_request(rotation, decision).await
    }

    async fn resume(&self, rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
        wait_for_earlier_jobs(&self.hosts, rotation).await?;
        rotation.amend(|record| self.options.add_to(&mut record.credentials))?;
        self.change(rotation, Change::TrustBothCasInOwnKubeconfig, CLUSTER).await
    }

    async fn check(&self, rotation: &Rotation<'_, RootCa>, check: Check) -> Result<(), Error> {
        match check {
            Check::ClusterIsHealthy => preflight::require_healthy_cluster(&self.options, rotation).await,
            Check::HostsCanBeRotated => self.require_hosts_that_can_be_rotated(rotation).await,
            Check::HostsCanBeRead => self.read_hosts(rotation).await.map(drop),
            Check::OpenSslTellsTheCasApart => self.require_distinct_cas(rotation).await,
            Check::StaticPodsCanRestart => self.require_restartable_static_pods(rotation).await,
            Check::NoHolderBreaksAt(stage) => self.require_no_holder_to_break(rotation, stage).await,
            Check::HostsAreAt(stage) => self.require_hosts_at(rotation, stage).await,
            Check::NamespacesHaveBundleOf(stage) => self.wait_for_bundle(rotation, stage).await,
            Check::WorkloadsRestartedFor(stage) => self.blockers_after(rotation, stage).await.map(drop),
            Check::NoPodIsOlderThan(stage) => self.require_no_stale_pod(rotation, stage).await,
            Check::NoNewPodKeepsCrashing => {
                preflight::require_no_new_pod_to_crash(&self.options, rotation).await
            }
            Check::NewCaAloneIsPublished => published::require_new_ca_alone(rotation).await,
        }
    }

    async fn change(
        &self,
        rotation: &Rotation<'_, RootCa>,
        change: Change,
        target: &str,
    ) -> Result<(), Error> {
        let cas = || rotation.credentials();
        match change {
            Change::StoreOldKey => self.store_old_key(rotation).await,
            Change::ChooseNewCa => self.choose_new_ca(rotation).await,
            Change::RecordCasInUse => self.record_cas_in_use(rotation).await,
            Change::TrustBothCasInOwnKubeconfig => {
                let all = cas()?.all;
                self.change_access(async |access| access.trust(&all).await).await
            }
            Change::BringHostTo(stage) => self.bring_host_to(rotation, stage, target).await,
            Change::PublishBothCas => published::publish_for_joining_nodes(&self.cluster, &cas()?.both).await,
            Change::RestartWorkload(stage) => self.restart(rotation, stage, target).await,
            Change::RestartPodsWithHostCredentials => self.restart_pods_with_host_credentials(rotation).await,
            Change::RecordBlockersAfter(stage) => self.record_blockers_after(rotation, stage).await,
            Change::ReissueOwnCertificate => {
                let cas = cas()?;
                let new_ca = stored_key(rotation, &cas.to).await?;
                self.change_access(async |access| access.reissue(&new_ca, &cas.old(), rotation.now()).await)
                    .await
            }
            Change::PublishNewCaAlone => {
                published::publish_for_joining_nodes(&self.cluster, &(&cas()?.to).into()).await
            }
            Change::DropOldClientCas => {
                client_cas::drop_old(rotation, client_cas::OF_USERS, &cas()?.old()).await
            }
            Change::RemoveHostBackups => self.remove_backups(rotation).await,
            Change::DistrustOldCaInOwnKubeconfig => {
                let old = cas()?.old();
                self.change_access(async |access| access.distrust(&old).await).await
            }
        }
    }

    async fn workloads(&self, rotation: &Rotation<'_, RootCa>) -> Result<Vec<String>, Error> {
        let stage =
            rotation.read(|record| record.next_stage().map_or(RootCaStage::Complete, |stage| stage.name))?;
        Ok(self.stale_pods(rotation, stage).await?.workloads)
    }

    /// Leaders go last, so that there is one election and not three. The holder of the virtual IP goes last of all.
    async fn last_hosts(&self) -> Vec<String> {
        let mut hosts = leaders(&self.cluster).await;
        if let Some((_, survey)) = &*self.last_survey.borrow() {
            hosts
                .extend(survey.iter().filter(|(_, facts)| facts.holds_the_vip).map(|(name, _)| name.clone()));
        }
        hosts
    }
}
