//! The code behind each check and change of a renewal.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use keelwatch_results::{
    Outcome,
    rotation::{HostRole, RotationData},
    text::duration,
};
use keelwatch_rotation_driver::{Actions, Decision, Error, Kind, Record, Rotation, RotationStore, status};
use keelwatch_x509::{Bundle, Certificate, issue::BACKDATE};
use tokio::sync::Mutex;

use super::{
    due, leftovers,
    runbook::{Change, Check, Leaves, LeavesStage, Renewal, lasting_until},
};
use crate::{
    HostJobs, RotationOptions,
    access::Access,
    credential::Credential,
    files::{cas_of, is_node_identity},
    host_client::{HostClient, Reports},
    hosts::wait_for_earlier_jobs,
    preflight,
    task::{Action, Signing},
};

/// An order travels in one variable, which Linux limits to 128 KiB.
const SIGNED_AT_ONCE: usize = 40;

pub struct LeavesActions {
    pub(super) client: HostClient,
    access: Access,
    /// Each new certificate, by the one that it replaces.
    signed: Mutex<BTreeMap<Certificate, Certificate>>,
}

impl Actions<Leaves> for LeavesActions {
    async fn validate(&self, rotation: &Rotation<'_, Leaves>, decision: &Decision) -> Result<(), Error> {
        self.access.require_access_without(&Bundle::default())?;
        let on_record = rotation.read(|record| record.credentials.lifetime_seconds).ok();
        let asked = self.client.options.lifetime.map(|lifetime| lifetime.as_secs());
        if *decision == Decision::Resume && asked.is_some() && on_record != Some(asked) {
            return Err(Error::Refused(
                "this renewal began with another --lifetime: complete it, then renew again".to_owned(),
            ));
        }
        self.client.validate(rotation, decision).await
    }

    async fn resume(&self, rotation: &Rotation<'_, Leaves>) -> Result<(), Error> {
        wait_for_earlier_jobs(&self.client.jobs, rotation).await
    }

    async fn check(&self, rotation: &Rotation<'_, Leaves>, check: Check) -> Result<(), Error> {
        match check {
            Check::HostsCanBeRead => self.client.read_all(rotation, self).await.map(drop),
            Check::HostsUseTheirCertificates => {
                let renewal = rotation.credentials()?;
                let excluded = self.client.excluded_static_pods().await?;
                let shortfall = |_: &str, report: &_| {
                    let reason = due::shortfall(report, &renewal, rotation.request.rollback)
                        .or_else(|| report.trouble(&excluded))?;
                    Some((LeavesStage::HostsUpdateCerts, reason))
                };
                self.client.require_all(rotation, self, shortfall).await
            }
        }
    }

    async fn change(
        &self,
        rotation: &Rotation<'_, Leaves>,
        change: Change,
        target: &str,
    ) -> Result<(), Error> {
        match change {
            Change::PassPreflightAndRecord => self.start(rotation).await,
            Change::RenewHost => self.renew_host(rotation, target).await,
            Change::RenewOwnCertificate => self.renew_own_certificate(rotation).await,
            Change::NoteLeftovers => self.note_leftovers(rotation).await,
            Change::RemoveHostBackups => self.client.clean_up(rotation, self).await,
        }
    }

    async fn workloads(&self, _: &Rotation<'_, Leaves>) -> Result<Vec<String>, Error> {
        Ok(Vec::new())
    }

    async fn last_hosts(&self) -> Vec<String> {
        self.client.last_hosts().await
    }
}

impl LeavesActions {
    pub fn new(jobs: HostJobs, options: RotationOptions) -> Self {
        Self {
            access: Access::new(&jobs.cluster, options.kubeconfig_out.as_deref()),
            client: HostClient::new(jobs, Credential::Leaves, options),
            signed: Mutex::default(),
        }
    }

    /// Reads every host. If nothing expires `within` that time, it returns the result that says so.
    pub async fn unless_due(
        &self,
        store: &RotationStore,
        within: Duration,
    ) -> Result<Option<Outcome>, Error> {
        let (nodes, snapshot) = preflight::read_cluster(store.cluster()).await?;
        let now = Timestamp::now() + store.cluster().clock_correction().await;
        let refuse = |obstacle: Option<String>| obstacle.map_or(Ok(()), |it| Err(Error::Refused(it)));
        refuse(preflight::obstacle(Credential::Leaves, &nodes, &snapshot, now))?;
        store.ensure_namespace(true).await?;
        let staying = Vec::from_iter(nodes.into_iter().filter(|node| !node.is_being_removed()));
        let reports = self.client.look_at(&staying).await?;
        refuse(HostClient::obstacle_in(&staying, &reports))?;
        let cas = signing_cas(&reports)?;
        let mut leaves = reports.values().flat_map(|report| due::leaves(report, &cas));
        if leaves.any(|(entry, leaf)| due::is_expiring(entry, leaf, &cas, within, now)) {
            return Ok(None);
        }
        let within = duration(within.as_millis() as i64);
        let mut advice = vec![format!(
            "No certificate that needs a renewal expires within {within}, so nothing was changed."
        )];
        advice.extend(leftovers::ending_cas(&reports, &cas));
        let from_name = first_end(&reports, &cas).map(lasting_until);
        let data = RotationData {
            kind: Some(Leaves::NAME.to_owned()),
            from_name,
            advice,
            ..RotationData::default()
        };
        Ok(Some(status::envelope(&data, Vec::new(), now)))
    }

    async fn start(&self, rotation: &Rotation<'_, Leaves>) -> Result<(), Error> {
        let nodes = self.client.preflight(rotation).await?;
        let reports = self.latest_reports(nodes.iter().map(|node| node.name()));
        let cas = signing_cas(&reports)?;
        let start = rotation.now() - BACKDATE;
        let renewal = Renewal {
            not_before: Timestamp::from_second(start.as_second()).unwrap_or(start),
            lifetime_seconds: self.client.options.lifetime.map(|lifetime| lifetime.as_secs()),
            old_end: first_end(&reports, &cas),
            new_end: None,
            cas,
        };
        rotation.create_record(renewal, &nodes);
        Ok(())
    }

    async fn renew_host(&self, rotation: &Rotation<'_, Leaves>, name: &str) -> Result<(), Error> {
        let is_rollback = rotation.request.rollback;
        let id = rotation.read(|record| record.id.clone())?;
        let action = match is_rollback {
            true => Action::TakeRenewalBack { rotation: id },
            false => {
                self.client.latest_or_read(name).await?;
                let pending = self.pending_on(rotation, name)?;
                Action::Renew { rotation: id, certificates: self.sign(rotation, &pending).await? }
            }
        };
        let report = self.client.step(rotation, name, action).await?;
        let shortfall = due::shortfall(&report, &rotation.credentials()?, is_rollback);
        shortfall.map_or(Ok(()), |reason| Err(Error::Failed(format!("after its step, {reason}"))))
    }

    /// A worker gets again what it was given as that node, and nothing else, whatever it says that it is.
    fn pending_on(&self, rotation: &Rotation<'_, Leaves>, name: &str) -> Result<Vec<Certificate>, Error> {
        let Some(report) = self.client.latest(name) else { return Ok(Vec::new()) };
        let is_worker = rotation
            .read(|record| record.hosts.get(name).is_none_or(|host| host.role == HostRole::Worker))?;
        let renewal = rotation.credentials()?;
        let granted = |(_, leaf): (_, &Certificate)| match is_worker && !is_node_identity(leaf, Some(name)) {
            true => Err(Error::Failed(format!("{} is not the identity of the node {name}", leaf.subject))),
            false => Ok(leaf.clone()),
        };
        due::pending(&report, &renewal, false).map(granted).collect()
    }

    /// Has a control-plane host sign these. The same Job signs what the next hosts and the user will need.
    async fn sign(&self, rotation: &Rotation<'_, Leaves>, needed: &[Certificate]) -> Result<Bundle, Error> {
        let mut signed = self.signed.lock().await;
        if needed.iter().any(|old| !signed.contains_key(old)) {
            let Record { hosts, credentials: renewal, .. } = rotation.read(Clone::clone)?;
            let own = self.access.renewable(&renewal.cas).cloned();
            let others = hosts.keys().flat_map(|name| self.pending_on(rotation, name).unwrap_or_default());
            let unsigned =
                needed.iter().cloned().chain(own).chain(others).filter(|old| !signed.contains_key(old));
            let certificates = Bundle::from_iter(unsigned.take(SIGNED_AT_ONCE.max(needed.len())));
            let signing = Signing {
                certificates: certificates.clone(),
                not_before: renewal.not_before,
                lifetime: renewal.lifetime_seconds.map(Duration::from_secs),
                ..Signing::default()
            };
            let signer = hosts
                .iter()
                .find(|(_, host)| host.role == HostRole::ControlPlane)
                .map_or("", |(name, _)| name);
            let (_, outcome) = self.client.ask(signer, Action::Sign(signing)).await?;
            let renewal_of = |old: &Certificate| {
                Some((old.clone(), outcome.signed.iter().find(|new| new.has_identity_of(old))?.clone()))
            };
            signed.extend(certificates.iter().filter_map(renewal_of));
        }
        Ok(needed.iter().filter_map(|old| signed.get(old)).cloned().collect())
    }

    /// A rollback leaves the user the newer certificate, which works as well.
    async fn renew_own_certificate(&self, rotation: &Rotation<'_, Leaves>) -> Result<(), Error> {
        let renewal = rotation.credentials()?;
        let is_due = |own: &&Certificate| renewal.is_newer_than(own) && !rotation.request.rollback;
        let own = Vec::from_iter(self.access.renewable(&renewal.cas).filter(is_due).cloned());
        self.access.renew(self.sign(rotation, &own).await?.first().cloned()).await.map(drop)
    }

    async fn note_leftovers(&self, rotation: &Rotation<'_, Leaves>) -> Result<(), Error> {
        let Record { hosts, credentials: Renewal { cas, .. }, .. } = rotation.read(Clone::clone)?;
        let reports = self.latest_reports(hosts.keys().map(String::as_str));
        let notes = leftovers::after_renewal(&self.client, &reports, &cas).await?;
        rotation.amend(|record| {
            record.credentials.new_end = first_end(&reports, &cas);
            record.notes = notes;
        })
    }

    fn latest_reports<'a>(&self, names: impl Iterator<Item = &'a str>) -> Reports {
        names.filter_map(|name| Some((name.to_owned(), self.client.latest(name)?))).collect()
    }
}

/// The CAs of the first control-plane host, which signs for all.
pub(super) fn signing_cas(reports: &Reports) -> Result<Bundle, Error> {
    let first = reports.iter().find(|(_, report)| report.is_control_plane());
    let (name, report) =
        first.ok_or_else(|| Error::Refused("no control-plane host could be read".to_owned()))?;
    let cas = due::cas_with_keys(&report.inventory);
    match cas.overlaps(&cas_of(&report.inventory, Credential::RootCa)) {
        true => Ok(cas),
        false => Err(Error::Refused(format!(
            "{name} does not have the key of the root CA, so that CA is external: have its owner issue the new certificates"
        ))),
    }
}

pub(super) fn first_end(reports: &Reports, cas: &Bundle) -> Option<Timestamp> {
    reports.values().flat_map(|report| due::leaves(report, cas)).map(|(_, leaf)| leaf.not_after).min()
}
