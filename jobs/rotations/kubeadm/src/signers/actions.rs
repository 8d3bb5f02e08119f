//! The code behind each check and change of the three runbooks.

use std::{marker::PhantomData, time::Duration};

use keelwatch_rotation_driver::{Actions, Decision, Error, Record, Rotation};

use super::{
    gates,
    record::Signers,
    runbooks::{Change, Check, Rotating, Runbook, phase_at, stage_of},
};
use crate::{
    HostJobs, RotationOptions, client_cas,
    credential::{cas_among, union},
    host_client::HostClient,
    hosts::wait_for_earlier_jobs,
    preflight,
    preflight::BACKUP_ADVICE,
    task::{Action, HostReport, Phase, SignerGoal},
};

/// With one control-plane host, the API is away for a step that fails, and for taking it back.
const LONGEST_OUTAGE: Duration = Duration::from_secs(300);

pub struct SignerActions<R> {
    pub(super) client: HostClient,
    runbook: PhantomData<R>,
}

pub(super) type SignerRotation<'a, R> = Rotation<'a, Rotating<R>>;

impl<R: Runbook> Actions<Rotating<R>> for SignerActions<R> {
    async fn validate(&self, rotation: &SignerRotation<'_, R>, decision: &Decision) -> Result<(), Error> {
        if matches!(decision, Decision::Nothing(_)) {
            return Ok(());
        }
        self.require_access_that_lasts(rotation)?;
        self.validate_new_ca(rotation).await?;
        self.client.validate(rotation, decision).await
    }

    async fn resume(&self, rotation: &SignerRotation<'_, R>) -> Result<(), Error> {
        rotation.amend(|record| record.credentials.new_keys |= self.client.options.new_keys)?;
        self.client.sought_cas.replace(cas_among(&rotation.credentials()?.all));
        self.expect_outages();
        wait_for_earlier_jobs(&self.client.jobs, rotation).await
    }

    async fn check(&self, rotation: &SignerRotation<'_, R>, check: Check) -> Result<(), Error> {
        match check {
            Check::HostsCanBeRead => self.client.read_all(rotation, self).await.map(drop),
            Check::HostsAreAt(phase) => self.require_hosts_at(rotation, phase).await,
            Check::NoPodIsOlderThan(phase) => self.require_no_stale_pod(rotation, phase).await,
            Check::NothingBreaksAt(phase) => self.require_nothing_to_break(rotation, phase).await,
            Check::NoNewPodKeepsCrashing => {
                preflight::require_no_new_pod_to_crash(&self.client.options, rotation).await
            }
            Check::ExtensionsAcceptNewCa => self.require_extensions_to_follow(rotation, false).await,
            Check::ExtensionsAcceptNewCaAlone => self.require_extensions_to_follow(rotation, true).await,
        }
    }

    async fn change(
        &self,
        rotation: &SignerRotation<'_, R>,
        change: Change,
        target: &str,
    ) -> Result<(), Error> {
        match change {
            Change::PassPreflightAndRecord => self.start(rotation).await,
            Change::SaveEtcdSnapshot => self.save_snapshot(rotation).await,
            Change::ChooseNewSigner => self.choose_new_signer(rotation).await,
            Change::BringHostTo(phase) => self.bring_host_to(rotation, phase, target).await,
            Change::RestartWorkloadFor(phase) => self.restart(rotation, phase, target).await,
            Change::RecordBlockersOf(phase) => self.record_blockers_of(rotation, phase).await,
            Change::RecordTimeOfSwitch => self.record_time_of_switch(rotation).await,
            Change::DeleteUploadedCerts => client_cas::delete_uploaded_certs(rotation.cluster()).await,
            Change::DropOldCaForExtensions => {
                client_cas::drop_old(
                    rotation,
                    client_cas::OF_FRONT_PROXIES,
                    &cas_among(&rotation.credentials()?.old()),
                )
                .await
            }
            Change::ReplaceOwnToken => self.replace_own_token(rotation).await,
            Change::RemoveHostBackups => self.client.clean_up(rotation, self).await,
        }
    }

    async fn workloads(&self, rotation: &SignerRotation<'_, R>) -> Result<Vec<String>, Error> {
        match rotation.read(|record| record.next_stage().map(|stage| stage.change))? {
            Some(Change::RestartWorkloadFor(phase)) => Ok(self.stale_pods(rotation, phase).await?.0),
            _ => Ok(Vec::new()),
        }
    }

    async fn last_hosts(&self) -> Vec<String> {
        self.client.last_hosts().await
    }
}

impl<R: Runbook> SignerActions<R> {
    pub fn new(jobs: HostJobs, options: RotationOptions) -> Self {
        Self { client: HostClient::new(jobs, R::CREDENTIAL, options), runbook: PhantomData }
    }

    fn expect_outages(&self) {
        if R::CREDENTIAL.restarts_the_api_server() {
            self.client.cluster().expect_outages_of(LONGEST_OUTAGE);
        }
    }

    async fn start(&self, rotation: &SignerRotation<'_, R>) -> Result<(), Error> {
        let nodes = self.client.preflight(rotation).await?;
        let reports = Vec::from_iter(nodes.iter().filter_map(|node| self.client.latest(node.name())));
        let mut signers = signers_in_use(reports.iter().map(|report| &**report))?;
        // Whatever an aborted rotation left anywhere must be dropped too.
        let aborted = rotation.store.record::<Rotating<R>>().await?.filter(|earlier| !earlier.is_complete());
        signers.all =
            union(signers.all.iter().chain(aborted.iter().flat_map(|earlier| &earlier.credentials.all)));
        signers.new_keys = self.client.options.new_keys;
        tracing::warn!("{BACKUP_ADVICE}");
        self.client.sought_cas.replace(cas_among(&signers.all));
        self.expect_outages();
        rotation.create_record(signers, &nodes);
        Ok(())
    }

    async fn save_snapshot(&self, rotation: &SignerRotation<'_, R>) -> Result<(), Error> {
        let host = self.first_host(rotation)?;
        let (_, outcome) = self.client.ask(&host, Action::Snapshot).await?;
        let (path, bytes) =
            outcome.snapshot.ok_or_else(|| Error::Failed(format!("{host} saved no snapshot")))?;
        let place = format!("{path} on {host} ({} MB)", bytes.div_ceil(1_000_000));
        rotation.amend(|record| record.credentials.snapshot = Some(place))
    }

    pub(super) fn first_host(&self, rotation: &SignerRotation<'_, R>) -> Result<String, Error> {
        rotation.read(|record| record.hosts.keys().next().cloned().unwrap_or_default())
    }

    async fn bring_host_to(
        &self,
        rotation: &SignerRotation<'_, R>,
        phase: Phase,
        name: &str,
    ) -> Result<(), Error> {
        self.share_keys(rotation).await?;
        let Record { id, done, hosts, credentials: signers, .. } = rotation.read(Clone::clone)?;
        // A host that joins after the old signer has been dropped must not be given it again.
        let has_dropped = phase_at::<R>(Some(done)) == Some(Phase::TrustNew);
        let others = hosts.keys().filter(|other| *other != name);
        let goal = SignerGoal {
            rotation: id,
            phase,
            target: signers.to.clone(),
            both: if has_dropped { vec![signers.to.clone()] } else { signers.all.clone() },
            new_keys: signers.new_keys,
            other_api_servers: others
                .filter_map(|other| self.client.latest(other)?.api_server.clone())
                .collect(),
        };
        if phase == Phase::Switch {
            rotation.update(|record| record.credentials.switched = None).await?;
        }
        let report = self.client.step(rotation, name, Action::Reach(goal)).await?;
        let tried = if has_dropped {
            Some(Phase::TrustNew)
        } else {
            phase_at::<R>(hosts.get(name).and_then(|host| host.tried))
        };
        if let Some((_, reason)) = gates::shortfall(&report, &signers, phase, tried) {
            return Err(Error::Failed(format!("after its step, {reason}")));
        }
        let in_use = report.trusted.iter().find(|signer| Some(signer.key_id()) == report.key.as_ref());
        rotation.amend(|record| {
            if let Some(host) = record.hosts.get_mut(name) {
                host.effective_id = in_use.map(|signer| signer.id());
            }
        })
    }

    async fn require_hosts_at(&self, rotation: &SignerRotation<'_, R>, phase: Phase) -> Result<(), Error> {
        let signers = rotation.credentials()?;
        let excluded = self.client.excluded_static_pods().await?;
        let shortfall = |name: &str, report: &HostReport| {
            let tried = phase_at::<R>(rotation.read(|record| record.hosts.get(name)?.tried).ok().flatten());
            // A host that was interrupted in a later step may be unhealthy because of that, and repeating the step fixes it.
            let trouble =
                report.trouble(&excluded).filter(|_| tried <= Some(phase)).map(|reason| (phase, reason));
            let (phase, reason) = gates::shortfall(report, &signers, phase, tried).or(trouble)?;
            Some((stage_of::<R>(phase), reason))
        };
        self.client.require_all(rotation, self, shortfall).await
    }
}

/// What the control plane trusts, and what its first host signs with.
pub(super) fn signers_in_use<'a>(
    reports: impl Iterator<Item = &'a HostReport> + Clone,
) -> Result<Signers, Error> {
    let own = |report: &HostReport| {
        report.trusted.iter().find(|signer| Some(signer.key_id()) == report.key.as_ref()).cloned()
    };
    let in_use: Option<Vec<_>> = reports.clone().map(own).collect();
    let from = in_use.and_then(|all| all.into_iter().next());
    let from = from.ok_or_else(|| {
        Error::Refused("on a control-plane host, the key does not match what is trusted".to_owned())
    })?;
    Ok(Signers::new(from, union(reports.flat_map(|report| &report.trusted))))
}
