//! Objects and files that depend on the old CA, and that only their owners can update.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelwatch_ca_holders::{Dependence, Unsearched, search};
use keelwatch_node_files::{Kubeconfig, paths};
use keelwatch_rotation_driver::{Error, Record, Rotation, status::listed};
use keelwatch_x509::Bundle;

use super::{runbook::RootCa, state::RootCaActions};
use crate::{
    holder_search::{holders_on, is_the_upload, require_a_whole_search, unread_files},
    hosts::{Hosts, Survey},
    protocol::RootCaStage,
};

/// The record must fit in a ConfigMap.
const MAX_RECORDED_BLOCKERS: usize = 500;
pub const SECRETS_NOT_SEARCHED: &str =
    "Secrets were not searched for the old CA. Add `--secrets` to search them.";

/// What was found, without what the user has excluded.
#[derive(Default)]
pub struct Holders {
    pub found: Vec<FoundHolder>,
    pub unsearched: Vec<Unsearched>,
    /// Each as a subject, and why it could not be read.
    pub unread_files: Vec<String>,
}

pub struct FoundHolder {
    pub subject: String,
    pub reason: String,
    /// It is `None` for one that keeps working.
    pub breaks_at: Option<RootCaStage>,
}

impl Holders {
    /// One that has appeared since an earlier stage's gate counts too.
    fn breaking_at(&self, stage: RootCaStage) -> Vec<String> {
        let breaking = self.found.iter().filter(|holder| holder.breaks_at.is_some_and(|own| own <= stage));
        breaking.map(|holder| format!("{} ({})", holder.subject, holder.reason)).collect()
    }
}

impl<H: Hosts> RootCaActions<H> {
    pub(super) async fn require_no_holder_to_break(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<(), Error> {
        let mut holders = self.holders_now(rotation).await?;
        require_a_whole_search("CA", holders.unsearched.pop(), &holders.unread_files)?;
        match holders.breaking_at(stage) {
            none if none.is_empty() => Ok(()),
            breaking => Err(Error::Failed(format!(
                "these would break, so update or exclude them first: {}",
                listed(&breaking)
            ))),
        }
    }

    pub(super) async fn record_blockers_after(
        &self,
        rotation: &Rotation<'_, RootCa>,
        stage: RootCaStage,
    ) -> Result<(), Error> {
        let pods = self.stale_pods(rotation, stage).await?.blockers;
        let mut blockers: Vec<_> =
            pods.iter().filter(|pod| !pod.ends_by_itself).map(ToString::to_string).collect();
        let holders = self.holders_now(rotation).await?;
        let mut notes = Vec::from_iter(
            (!rotation.credentials()?.search_secrets).then(|| SECRETS_NOT_SEARCHED.to_owned()),
        );
        notes.extend(holders.unsearched.iter().map(|Unsearched { kind, cause }| {
            format!("The {kind}s could not be searched for the old CA: {cause}.")
        }));
        notes.extend(unknown_readers(&*self.read_hosts(rotation).await?));
        match stage {
            RootCaStage::PodsTrustBothCas => {
                blockers.extend(holders.breaking_at(RootCaStage::HostsUpdateCerts))
            }
            RootCaStage::HostsUpdateCerts => {
                blockers.extend(holders.breaking_at(RootCaStage::HostsTrustNewCa))
            }
            _ if holders.found.is_empty() => {}
            _ => {
                let subjects = Vec::from_iter(holders.found.iter().map(|holder| holder.subject.clone()));
                notes.push(format!("Remove the old CA, and its certificates, from {}.", listed(&subjects)));
            }
        }
        blockers.truncate(MAX_RECORDED_BLOCKERS);
        let record_them = |record: &mut Record<RootCa>| {
            record.blockers = blockers;
            record.notes = notes;
        };
        rotation.amend(record_them)
    }

    async fn holders_now(&self, rotation: &Rotation<'_, RootCa>) -> Result<Holders, Error> {
        let survey = self.read_hosts(rotation).await?;
        let cas = rotation.credentials()?;
        let ca_secret = cas.ca_secret.as_deref();
        Ok(self
            .find_holders(&survey, &cas.old_and_new(), cas.search_secrets, ca_secret, rotation.now())
            .await)
    }

    pub(super) async fn find_holders(
        &self,
        survey: &Survey,
        (old, new): &(Bundle, Bundle),
        with_secrets: bool,
        ca_secret: Option<&str>,
        now: Timestamp,
    ) -> Holders {
        let exclusions = &self.options.exclusions;
        let is_wanted =
            |kind: &str| (kind != "secret" || with_secrets) && !exclusions.has_subject(&format!("{kind}/*"));
        let mut search = search(&self.cluster, &old.with(new), &is_wanted).await;
        let mut holders = Holders { unsearched: search.unsearched, ..Holders::default() };
        for (node, facts) in survey {
            search.holders.extend(holders_on(node, &facts.other_holders));
            holders.unread_files.extend(unread_files(node, &facts.unread_files, exclusions));
        }
        for holder in search.holders {
            if is_the_upload(&holder, self.cluster.namespace(), ca_secret)
                || exclusions.has_object(&holder.subject, &holder.namespace, &holder.labels)
            {
                continue;
            }
            let Some(dependence) = holder.dependence(old, new, now) else { continue };
            let breaks_at = match dependence {
                Dependence::TrustsOldOnly => Some(RootCaStage::HostsUpdateCerts),
                Dependence::IssuedByOld(_) => Some(RootCaStage::HostsTrustNewCa),
                Dependence::TrustsBoth => None,
            };
            holders.found.push(FoundHolder {
                reason: holder.describe(&dependence),
                subject: holder.subject,
                breaks_at,
            });
        }
        holders
    }
}

/// A note about the kubeconfigs that are updated although they are not kubeadm's.
pub fn unknown_readers(survey: &Survey) -> Option<String> {
    let is_foreign = |path: &String| {
        path.ends_with(".conf") && !Kubeconfig::KUBEADM_FILES.contains(&paths::file_name(path))
    };
    let files = survey.values().flat_map(|facts| facts.rotated_files()).map(|file| file.path);
    let foreign = Vec::from_iter(BTreeSet::from_iter(files.filter(is_foreign)));
    (!foreign.is_empty()).then(|| {
        format!("Each stage of hosts rewrites {}. Pods that mount them are restarted, but you must restart any other reader before the next stage.", listed(&foreign))
    })
}
