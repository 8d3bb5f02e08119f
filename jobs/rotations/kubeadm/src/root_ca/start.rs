//! What comes before any host is changed: validation, the preflight, and the stages `start` and `new-ca`.

use jiff::Timestamp;
use keelwatch_results::rotation::RotationState;
use keelwatch_rotation_driver::{Decision, Error, Record, Rotation, RotationStore, cannot};
use keelwatch_workloads::published;
use keelwatch_x509::{Bundle, issue::Authority, seal::Recipient};

use super::{
    credentials::RootCas,
    hosts::{cas_of_the_control_plane, set_effective_ids, trusted_survey},
    runbook::RootCa,
    state::{Preflight, RootCaActions, store_key},
};
use crate::{
    Hosts,
    credential::Credential,
    hosts::{wait_for_earlier_jobs, without_leaving_nodes},
    new_ca::{InUse, NewCa, differs_from},
    preflight::{self, BACKUP_ADVICE},
    protocol::RootCaStage,
};

impl<H: Hosts> RootCaActions<H> {
    pub(super) async fn validate_request(
        &self,
        rotation: &Rotation<'_, RootCa>,
        decision: &Decision,
    ) -> Result<(), Error> {
        let record = rotation.read(Clone::clone).ok();
        let old = self.validate_options(rotation.store, record.as_ref(), rotation.now()).await?;
        let to_be_dropped = if matches!(decision, Decision::Nothing(_)) { Bundle::default() } else { old };
        self.access.borrow().require_access_without(&to_be_dropped)?;
        if matches!(decision, Decision::Nothing(_)) {
            return Ok(());
        }
        let (nodes, snapshot) = preflight::read_cluster(&self.cluster).await?;
        rotation.expect_workloads(snapshot.due(&self.options.exclusions, |_| true).restarts.len());
        match preflight::obstacle(Credential::RootCa, &nodes, &snapshot, rotation.now())
            .filter(|_| *decision == Decision::Begin)
        {
            Some(obstacle) => Err(Error::Refused(obstacle)),
            None => Ok(()),
        }
    }

    /// Checks the flags against the record and the cluster's CAs. Returns the CAs that are to be dropped.
    pub(super) async fn validate_options(
        &self,
        store: &RotationStore,
        record: Option<&Record<RootCa>>,
        now: Timestamp,
    ) -> Result<Bundle, Error> {
        let uploaded = self.options.new_ca.uploaded(store, now).await;
        let Some(record) = record.filter(|record| record.done >= RootCaStage::NewCa) else {
            let uploaded = uploaded?;
            let in_use = InUse { cas: self.published_cas().await?, served: Vec::new() };
            if let Some(uploaded) = uploaded {
                require_acceptable(&uploaded, &in_use)?;
            } else if let (NewCa::Generate { subject: Some(_), .. }, Some(old)) =
                (&self.options.new_ca, in_use.cas.first())
            {
                self.options.new_ca.generate(old, &in_use, now).map_err(Error::Refused)?;
            }
            return Ok(in_use.cas);
        };
        // The uploaded CA's source is no longer needed, so it is no error if it has been deleted.
        let chosen = &record.credentials.to;
        if uploaded.is_ok_and(|uploaded| uploaded.is_some_and(|given| given.certificate() != chosen)) {
            return Err(Error::Refused(format!("{} already has its new CA, {}", record.id, chosen.label())));
        }
        let has_reissued =
            record.hosts.values().any(|host| host.tried >= Some(RootCaStage::HostsUpdateCerts));
        if self.options.new_keys && !record.credentials.new_keys && has_reissued {
            return Err(Error::Refused(format!(
                "it is too late for --new-keys, because {} has already reissued certificates: complete it, then rotate again",
                record.id
            )));
        }
        Ok(record.credentials.old())
    }

    /// 0.1.0 may have chosen such a CA. A rollback is the way out of that, so it is never stopped.
    pub(super) async fn require_distinct_cas(&self, rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
        if rotation.request.rollback {
            return Ok(());
        }
        let cas = rotation.credentials()?;
        let survey = self.read_hosts(rotation).await?;
        let in_use = InUse::of(cas.all.with(&cas_of_the_control_plane(&survey)), &survey);
        in_use.require_distinct(&cas.to).map_err(|cause| {
            Error::Failed(format!("{cause}. Run `keelwatch rotate rollback`, then start a new rotation"))
        })
    }

    /// The same read of the hosts also fetches the CA's key, sealed so that only this process can open it.
    pub(super) async fn require_hosts_that_can_be_rotated(
        &self,
        rotation: &Rotation<'_, RootCa>,
    ) -> Result<(), Error> {
        wait_for_earlier_jobs(&self.hosts, rotation).await?;
        let mut nodes = rotation.cluster().nodes(None).await.map_err(cannot("list nodes"))?;
        let recipient = Recipient::new().map_err(Error::Failed)?;
        let address = recipient.address().map_err(Error::Failed)?;
        let audits = async { Ok(self.hosts.audit(true).await) };
        let only_trusted = Bundle::default();
        let (answers, audits) =
            tokio::try_join!(self.ask_hosts(&nodes, &only_trusted, Some(address), false), audits)?;
        let mut survey = trusted_survey(&nodes, without_leaving_nodes(rotation, answers).await?)?;
        nodes.retain(|node| survey.contains_key(node.name()));
        preflight::host_obstacle(&nodes, &survey).map_or(Ok(()), |obstacle| Err(Error::Refused(obstacle)))?;
        let problems = audits
            .into_iter()
            .filter_map(preflight::audit_problem)
            .chain(preflight::host_health_problems(&survey));
        preflight::fail_unless_forced(&self.options, &Vec::from_iter(problems))?;

        let sealed_keys = survey.values_mut().filter_map(|facts| facts.key.take());
        let keys = sealed_keys
            .map(|sealed| Authority::read(&recipient.open(sealed)?))
            .collect::<Result<_, _>>()
            .map_err(Error::Failed)?;
        self.preflight.replace(Some(Preflight { nodes, survey, keys }));
        Ok(())
    }

    pub(super) async fn store_old_key(&self, rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
        let Preflight { nodes, survey, keys } =
            self.preflight.take().ok_or_else(|| Error::Failed("the preflight has not run".to_owned()))?;
        let old = keys
            .first()
            .ok_or_else(|| Error::Refused("no control-plane host has the CA's key".to_owned()))?;
        for key in &keys {
            store_key(rotation, key).await?;
        }
        // Whatever an aborted rotation left anywhere must be dropped too.
        let aborted = rotation.store.record::<RootCa>().await?.filter(|earlier| !earlier.is_complete());
        let left_behind = aborted.map(|earlier| earlier.credentials.all).unwrap_or_default();
        let cas = Bundle::from(old.certificate()).with(&cas_of_the_control_plane(&survey)).with(&left_behind);
        tracing::warn!("{BACKUP_ADVICE}");
        self.change_access(async |access| access.trust(&cas).await).await?;
        rotation.create_record(RootCas::new(old.certificate(), cas), &nodes);
        rotation.amend(|record| self.options.add_to(&mut record.credentials))?;
        rotation.amend(|record| set_effective_ids(record, &survey))?;
        self.remember(survey);
        Ok(())
    }

    /// The key is in the Secret before the record names it, and nothing trusts the CA until the record does.
    pub(super) async fn choose_new_ca(&self, rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
        let cas = rotation.credentials()?;
        let new_ca = &self.options.new_ca;
        let in_use = InUse::of(cas.all.clone(), &*self.read_hosts(rotation).await?);
        let (authority, state) = match new_ca.uploaded(rotation.store, rotation.now()).await? {
            Some(uploaded) => {
                // A Secret may have changed since the request was validated.
                differs_from(uploaded.certificate(), &self.published_cas().await?).map_err(Error::Refused)?;
                in_use.require_distinct(uploaded.certificate()).map_err(Error::Refused)?;
                (uploaded, RotationState::NewCaUploaded)
            }
            None => (
                new_ca.generate(&cas.from, &in_use, rotation.now()).map_err(Error::Refused)?,
                RotationState::NewCaGenerated,
            ),
        };
        store_key(rotation, &authority).await?;

        rotation.amend(|record| {
            record.credentials.to = authority.certificate().clone();
            record.credentials.all = cas.all.with(std::slice::from_ref(authority.certificate()));
            record.credentials.ca_secret = new_ca.secret_name();
            record.state = state;
        })
    }

    async fn published_cas(&self) -> Result<Bundle, Error> {
        let published =
            published(&self.cluster, Some("kube-system")).await.map_err(cannot("read kube-root-ca.crt"))?;
        Ok(published.into_values().next().unwrap_or_default().cas)
    }
}

fn require_acceptable(uploaded: &Authority, in_use: &InUse) -> Result<(), Error> {
    let new = uploaded.certificate();
    differs_from(new, &in_use.cas).and_then(|()| in_use.require_distinct(new)).map_err(Error::Refused)
}
