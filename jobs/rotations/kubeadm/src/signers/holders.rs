//! What depends on the old signer, and only its owner can update.

use jiff::Timestamp;
use keelwatch_ca_holders::{Dependence, Unsearched, search};
use keelwatch_rotation_driver::{Error, cannot, status::listed};
use keelwatch_workloads::{Blocker, pods};

use super::{
    SignerActions,
    actions::SignerRotation,
    record::Signers,
    runbooks::{Change, Runbook, stage_with},
    token_users,
};
use crate::{
    credential::{Credential, cas_among},
    holder_search::{holders_on, is_the_upload, require_a_whole_search, unread_files},
    host_client::Reports,
    task::Phase,
};

/// The record must fit in a ConfigMap.
const MAX_RECORDED_BLOCKERS: usize = 500;

/// What was found, without what the user has excluded.
#[derive(Default)]
pub struct Holders {
    pub found: Vec<Dependant>,
    pub unsearched: Vec<Unsearched>,
    /// Each as a subject, and why it could not be read.
    pub unread_files: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub struct Dependant {
    pub subject: String,
    pub reason: String,
    pub breaks_at: Phase,
}

impl Holders {
    /// One that has appeared since an earlier phase's gate counts too. A verifier is only a sign that never goes away,
    /// so the user vouches for it once.
    fn breaking_at(&self, phase: Phase) -> Vec<String> {
        let breaking = self.found.iter().filter(|it| {
            it.breaks_at == phase || it.breaks_at < phase && !it.subject.starts_with(token_users::VERIFIER)
        });
        breaking.map(|dependant| format!("{} ({})", dependant.subject, dependant.reason)).collect()
    }
}

impl<R: Runbook> SignerActions<R> {
    pub(super) async fn require_nothing_to_break(
        &self,
        rotation: &SignerRotation<'_, R>,
        phase: Phase,
    ) -> Result<(), Error> {
        let mut holders = self.holders_now(rotation).await?;
        require_a_whole_search(R::CREDENTIAL.noun(), holders.unsearched.pop(), &holders.unread_files)?;
        match holders.breaking_at(phase) {
            none if none.is_empty() => rotation.amend(|record| record.blockers.clear()),
            breaking => Err(self.stop_for(rotation, breaking).await),
        }
    }

    /// Records the blockers, and returns the error that ends the run. Nearly every cluster has some for its
    /// ServiceAccount key, so there they are a pause and not a failure.
    pub(super) async fn stop_for(
        &self,
        rotation: &SignerRotation<'_, R>,
        mut blockers: Vec<String>,
    ) -> Error {
        let names = listed(&blockers);
        blockers.truncate(MAX_RECORDED_BLOCKERS);
        match rotation.update(|record| record.blockers = blockers).await {
            Err(error) => error,
            Ok(()) if R::CREDENTIAL == Credential::ServiceAccountKey => Error::Paused(format!(
                "Paused, because these would break. Update or exclude them, then run the same command: {names}"
            )),
            Ok(()) => Error::Failed(format!("these would break, so update or exclude them first: {names}")),
        }
    }

    pub(super) async fn record_blockers_of(
        &self,
        rotation: &SignerRotation<'_, R>,
        phase: Phase,
    ) -> Result<(), Error> {
        let holders = self.holders_now(rotation).await?;
        let mut blockers = holders.breaking_at(phase);
        let before = if phase == Phase::Switch { Phase::TrustBoth } else { Phase::Switch };
        if stage_with::<R>(Change::RestartWorkloadFor(before)).is_some() {
            let (_, pods) = self.stale_pods(rotation, before).await?;
            blockers.extend(pods.iter().filter(|pod| !pod.ends_by_itself).map(Blocker::to_string));
        }
        blockers.truncate(MAX_RECORDED_BLOCKERS);
        rotation.amend(|record| record.blockers = blockers)
    }

    /// Workers are not changed, but a network plugin may keep a token or etcd's certificates on them.
    async fn holders_now(&self, rotation: &SignerRotation<'_, R>) -> Result<Holders, Error> {
        let mut reports = self.client.read_all(rotation, self).await?;
        reports.extend(self.client.read(rotation, &self.workers_to_search().await?).await?);
        self.find_holders(&reports, &rotation.credentials()?, rotation.now()).await
    }

    pub(super) async fn workers_to_search(&self) -> Result<Vec<keelwatch_kube::Node>, Error> {
        let mut nodes = self.client.nodes().await?;
        nodes.retain(|node| {
            R::CREDENTIAL != Credential::FrontProxyCa
                && !node.is_control_plane()
                && !node.is_being_removed()
                && !self.client.options.exclusions.has_subject(&format!("node/{}/file/", node.name()))
        });
        Ok(nodes)
    }

    pub(super) async fn find_holders(
        &self,
        reports: &Reports,
        signers: &Signers,
        now: Timestamp,
    ) -> Result<Holders, Error> {
        let cluster = self.client.cluster();
        let exclusions = &self.client.options.exclusions;
        let is_wanted = |kind: &str| !exclusions.has_subject(&format!("{kind}/*"));
        let mut holders = Holders::default();
        if R::CREDENTIAL == Credential::ServiceAccountKey {
            holders = token_users::search(cluster, signers, exclusions, now).await;
            holders.found.extend(token_users::on_hosts(reports, signers, now));
            if signers.has_old_tokens && !signers.old().is_empty() {
                holders
                    .found
                    .extend(token_users::verifiers(&pods(cluster, None).await.map_err(cannot("list pods"))?));
            }
        } else {
            let old = cas_among(&signers.old());
            let new = Vec::from_iter(signers.new_one().and_then(|new| new.ca()).cloned());
            let mut search = search(cluster, &old.with(&new), &is_wanted).await;
            let ca_secret = signers.ca_secret.as_deref();
            search.holders.retain(|holder| !is_the_upload(holder, cluster.namespace(), ca_secret));
            for (node, report) in reports {
                search.holders.extend(holders_on(node, &report.other_holders));
            }
            search
                .holders
                .retain(|holder| !exclusions.has_object(&holder.subject, &holder.namespace, &holder.labels));
            holders.unsearched = search.unsearched;
            for holder in search.holders {
                let (dependence, breaks_at) = match holder.dependence(&old, &new, now) {
                    Some(trust @ Dependence::TrustsOldOnly) => (trust, Phase::Switch),
                    Some(issued @ Dependence::IssuedByOld(_)) => (issued, Phase::TrustNew),
                    Some(Dependence::TrustsBoth) | None => continue,
                };
                holders.found.push(Dependant {
                    reason: holder.describe(&dependence),
                    subject: holder.subject,
                    breaks_at,
                });
            }
        }
        holders.found.retain(|dependant| !exclusions.has_subject(&dependant.subject));
        holders.found.dedup();
        for (node, report) in reports {
            holders.unread_files.extend(unread_files(node, &report.unread_files, exclusions));
        }
        Ok(holders)
    }
}
