//! The code behind each check and change of the runbook.

use k8s_openapi::api::coordination::v1::Lease;
use keelwatch_kube::ObjectRef;
use keelwatch_rotation_driver::{Actions, CLUSTER, Decision, Error, Rotation};

use super::{
    published,
    runbook::{Change, Check, RootCa},
    state::{RootCaActions, stored_key},
};
use crate::Hosts;

impl<H: Hosts> Actions<RootCa> for RootCaActions<H> {
    async fn validate(&self, rotation: &Rotation<'_, RootCa>, decision: &Decision) -> Result<(), Error> {
        self.validate_request(rotation, decision).await
    }

    async fn resume(&self, rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
        self.wait_for_earlier_jobs().await?;
        self.change(rotation, Change::TrustBothCasInOwnKubeconfig, CLUSTER).await
    }

    async fn check(&self, rotation: &Rotation<'_, RootCa>, check: Check) -> Result<(), Error> {
        match check {
            Check::ClusterIsHealthy => self.require_healthy_cluster(rotation).await,
            Check::HostsCanBeRotated => self.require_hosts_that_can_be_rotated(rotation).await,
            Check::HostsCanBeRead => self.read_hosts(rotation).await.map(drop),
            Check::HostsAreAt(stage) => self.require_hosts_at(rotation, stage).await,
            Check::NamespacesHaveBundleOf(stage) => self.wait_for_bundle(rotation, stage).await,
            Check::WorkloadsRestartedFor(stage) => self.confirm_restarts(rotation, stage).await,
            Check::NoPodIsOlderThan(stage) => self.require_no_stale_pod(rotation, stage).await,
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
            Change::RestartWorkload => self.restart(target).await,
            Change::ReissueOwnCertificate => {
                let cas = cas()?;
                let new_ca = stored_key(rotation, &cas.to).await?;
                self.change_access(async |access| access.reissue(&new_ca, &cas.old(), rotation.now()).await)
                    .await
            }
            Change::PublishNewCaAlone => {
                published::publish_for_joining_nodes(&self.cluster, &(&cas()?.to).into()).await
            }
            Change::DropOldClientCas => published::drop_old_client_cas(&self.cluster, &cas()?.old()).await,
            Change::RemoveHostBackups => self.remove_backups(rotation).await,
            Change::DistrustOldCaInOwnKubeconfig => {
                let old = cas()?.old();
                self.change_access(async |access| access.distrust(&old).await).await
            }
        }
    }

    async fn workloads(&self, rotation: &Rotation<'_, RootCa>) -> Result<Vec<String>, Error> {
        Ok(self.stale_pods(rotation).await?.workloads)
    }

    /// The leading controller manager goes last, so that there is one election and not three.
    /// It only affects the order, so a failed read is no error.
    async fn last_host(&self) -> Option<String> {
        let lease = ObjectRef::namespaced::<Lease>("kube-system", "kube-controller-manager");
        let holder = self.cluster.get::<Lease>(&lease).await.ok()??.spec?.holder_identity?;
        Some(holder.rsplit_once('_')?.0.to_owned())
    }
}
