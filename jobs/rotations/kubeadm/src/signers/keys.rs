//! Making the new signer on one control-plane host, and getting its key to the others.

use keelwatch_results::rotation::RotationState;
use keelwatch_rotation_driver::{Error, Record};
use keelwatch_x509::{issue::Authority, seal::Address};

use super::{
    SignerActions,
    actions::SignerRotation,
    runbooks::{Rotating, Runbook, phase_at},
};
use crate::{
    credential::{Signer, cas_among, union},
    files::all_cas,
    host::{keyring, signer_changes::in_use},
    hosts::all_answered,
    task::{Action, HostReport, Phase},
};

impl<R: Runbook> SignerActions<R> {
    pub(super) async fn validate_new_ca(&self, rotation: &SignerRotation<'_, R>) -> Result<(), Error> {
        let options = &self.client.options;
        let uploaded = options.new_ca.uploaded(rotation.store, rotation.now()).await;
        let record = rotation.read(Clone::clone).ok().filter(|record| record.credentials.is_chosen);
        let Some(Record { id, hosts, credentials: signers, .. }) = record else { return uploaded.map(drop) };
        // The uploaded CA's source is no longer needed, so it is no error if it has been deleted.
        if uploaded
            .is_ok_and(|uploaded| uploaded.is_some_and(|given| Some(given.certificate()) != signers.to.ca()))
        {
            return Err(Error::Refused(format!("{id} already has its new CA, {}", signers.to.name())));
        }
        let has_reissued = hosts.values().any(|host| phase_at::<R>(host.tried) >= Some(Phase::Switch));
        match options.new_keys && !signers.new_keys && has_reissued {
            true => Err(Error::Refused(format!(
                "it is too late for --new-keys, because {id} has already reissued certificates: complete it, then rotate again"
            ))),
            false => Ok(()),
        }
    }

    /// The key is on a host before the record names it, and on every host before anything trusts it.
    pub(super) async fn choose_new_signer(&self, rotation: &SignerRotation<'_, R>) -> Result<(), Error> {
        if !rotation.credentials()?.is_chosen {
            let host = self.first_host(rotation)?;
            let new_ca = &self.client.options.new_ca;
            let (report, outcome) =
                self.client.ask(&host, Action::KeepKeys { sealed: None, generate: new_ca.wishes() }).await?;
            let (new, state) = match new_ca.uploaded(rotation.store, rotation.now()).await? {
                Some(ca) => (self.upload(&host, &report, &ca).await?, RotationState::NewCaUploaded),
                None => {
                    let generated =
                        outcome.generated.ok_or_else(|| Error::Failed(format!("{host} generated no key")))?;
                    (generated, RotationState::NewCaGenerated)
                }
            };
            let choose = |record: &mut Record<Rotating<R>>| {
                let signers = &mut record.credentials;
                signers.all = union(signers.all.iter().chain([&new]));
                signers.to = new.clone();
                signers.is_chosen = true;
                signers.ca_secret = new_ca.secret_name();
                self.client.sought_cas.replace(cas_among(&signers.all));
                record.state = state;
            };
            rotation.update(choose).await?;
        }
        self.share_keys(rotation).await
    }

    /// Makes every host keep the new key, and its own. It starts no Job if they are known to.
    pub(super) async fn share_keys(&self, rotation: &SignerRotation<'_, R>) -> Result<(), Error> {
        let Record { hosts, credentials: signers, .. } = rotation.read(Clone::clone)?;
        let mut holder = None;
        let mut lacking = Vec::new();
        for name in hosts.keys() {
            match self.client.latest_or_read(name).await?.kept_keys.contains(signers.to.key_id()) {
                true => holder = Some(name.clone()),
                false => lacking.push(name.clone()),
            }
        }
        if lacking.is_empty() {
            return Ok(());
        }
        // Each host now keeps the key that it uses, which in a rollback may be the very one that is lacking.
        let mut nodes = self.client.nodes().await?;
        nodes.retain(|node| lacking.iter().any(|name| name == node.name()));
        let reports =
            all_answered(self.client.send(&nodes, Action::KeepKeys { sealed: None, generate: None }).await?)?;
        let newly_holding = reports.iter().find(|(_, report)| report.kept_keys.contains(signers.to.key_id()));
        let holder = holder.or(newly_holding.map(|(name, _)| name.clone())).ok_or_else(|| {
            Error::Failed(format!(
                "no host has the key of {} any more: abort this rotation, and start another",
                signers.to.name()
            ))
        })?;
        let addresses =
            reports.iter().map(|(name, report)| address_of(name, report)).collect::<Result<_, _>>()?;
        let (_, outcome) = self.client.ask(&holder, Action::SealKeys(addresses)).await?;
        let give = reports.keys().zip(outcome.sealed).map(|(name, sealed)| {
            self.client.ask(name, Action::KeepKeys { sealed: Some(sealed), generate: None })
        });
        futures::future::try_join_all(give).await.map(drop)
    }

    async fn upload(&self, host: &str, report: &HostReport, ca: &Authority) -> Result<Signer, Error> {
        let new = ca.certificate();
        if let Some(same) = all_cas(&report.inventory).iter().find(|ca| ca.key_id == new.key_id) {
            return Err(Error::Refused(format!(
                "the new CA has the key of {}, which the cluster has now",
                same.label()
            )));
        }
        in_use(&report.inventory, R::CREDENTIAL).require_distinct(new).map_err(Error::Refused)?;
        let sealed = keyring::seal(&address_of(host, report)?, &[ca.expose_pem()]).map_err(Error::Failed)?;
        self.client.ask(host, Action::KeepKeys { sealed: Some(sealed), generate: None }).await?;
        Ok(Signer::Ca(new.clone()))
    }
}

fn address_of(name: &str, report: &HostReport) -> Result<Address, Error> {
    report.address.clone().ok_or_else(|| Error::Failed(format!("{name} gave no address to seal keys to")))
}
