//! What comes before any host is changed: validation, the preflight, and the stages `start` and `new-ca`.

use std::time::Duration;

use keelwatch_kube::Node;
use keelwatch_results::{Finding, Outcome, rotation::RotationState, text::some_of};
use keelwatch_rotation_driver::{Decision, Error, Rotation, cannot};
use keelwatch_workloads::published;
use keelwatch_x509::{Bundle, issue::Authority, seal::Recipient};
use tokio::time::{Instant, sleep};

use super::{
    credentials::RootCas,
    hosts::{cas_of_the_control_plane, set_effective_ids},
    new_ca::differs_from,
    runbook::RootCa,
    state::{Preflight, RootCaActions, Survey, store_key},
};
use crate::{
    Hosts,
    preflight::{self, BACKUP_ADVICE},
    protocol::RootCaStage,
};

/// Pods are briefly not ready after a kubelet restarts.
const SETTLE_TIME: Duration = Duration::from_secs(20);
/// An expiry that is near, or an aborted rotation, is the very reason for this one.
const EXPECTED_FINDINGS: [&str; 2] = ["certs.expiring", "certs.rotation-incomplete"];

impl<H: Hosts> RootCaActions<H> {
    pub(super) async fn validate_request(
        &self,
        rotation: &Rotation<'_, RootCa>,
        decision: &Decision,
    ) -> Result<(), Error> {
        let uploaded = self.options.new_ca.uploaded(rotation.store, rotation.now()).await;
        let record = rotation.read(Clone::clone).ok().filter(|record| record.done >= RootCaStage::NewCa);
        let old = match record {
            Some(record) => {
                // The uploaded CA's source is no longer needed, so it is no error if it has been deleted.
                let chosen = &record.credentials.to;
                if uploaded.is_ok_and(|uploaded| uploaded.is_some_and(|given| given.certificate() != chosen))
                {
                    return Err(Error::Refused(format!(
                        "{} already has its new CA, {}",
                        record.id,
                        chosen.label()
                    )));
                }
                record.credentials.old()
            }
            None => {
                let uploaded = uploaded?;
                let current = self.published_cas().await?;
                if let Some(uploaded) = uploaded {
                    differs_from(uploaded.certificate(), &current).map_err(Error::Refused)?;
                }
                current
            }
        };
        let to_be_dropped = if matches!(decision, Decision::Nothing(_)) { Bundle::default() } else { old };
        self.access.borrow().require_access_without(&to_be_dropped)?;
        if *decision == Decision::Begin {
            let (nodes, snapshot) = preflight::read_cluster(&self.cluster).await?;
            preflight::obstacle(&nodes, &snapshot, rotation.now())
                .map_or(Ok(()), |obstacle| Err(Error::Refused(obstacle)))?;
        }
        Ok(())
    }

    /// This comes before the first Job, which would wait for a node that is down.
    pub(super) async fn require_healthy_cluster(&self, rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
        let deadline = Instant::now() + SETTLE_TIME;
        loop {
            let (nodes, snapshot) = preflight::read_cluster(&self.cluster).await?;
            let problems =
                preflight::health_problems(&nodes, &snapshot, &self.options.exclusions, rotation.now());
            if problems.is_empty() || Instant::now() > deadline {
                return self.fail_unless_forced(&problems);
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// The same read of the hosts also fetches the CA's key, sealed so that only this process can open it.
    pub(super) async fn require_hosts_that_can_be_rotated(
        &self,
        rotation: &Rotation<'_, RootCa>,
    ) -> Result<(), Error> {
        self.wait_for_earlier_jobs().await?;
        let nodes = rotation.cluster().nodes(None).await.map_err(cannot("list nodes"))?;
        let recipient = Recipient::new().map_err(Error::Failed)?;
        let address = recipient.address().map_err(Error::Failed)?;
        let audits = async { Ok(self.hosts.audit().await) };
        let (mut survey, audits) = tokio::try_join!(self.survey(&nodes, Some(address), false), audits)?;
        require_kubeadm_layout(&nodes, &survey)?;
        self.fail_unless_forced(&Vec::from_iter(audits.into_iter().filter_map(audit_problem)))?;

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
        rotation.amend(|record| set_effective_ids(record, &survey))?;
        self.remember(survey);
        Ok(())
    }

    /// The key is in the Secret before the record names it, and nothing trusts the CA until the record does.
    pub(super) async fn choose_new_ca(&self, rotation: &Rotation<'_, RootCa>) -> Result<(), Error> {
        let cas = rotation.credentials()?;
        let new_ca = &self.options.new_ca;
        let (authority, state) = match new_ca.uploaded(rotation.store, rotation.now()).await? {
            Some(uploaded) => {
                // A Secret may have changed since the request was validated.
                differs_from(uploaded.certificate(), &self.published_cas().await?).map_err(Error::Refused)?;
                (uploaded, RotationState::NewCaUploaded)
            }
            None => (
                new_ca.generate(&cas.from, rotation.now()).map_err(Error::Refused)?,
                RotationState::NewCaGenerated,
            ),
        };
        store_key(rotation, &authority).await?;

        rotation.amend(|record| {
            record.credentials.to = authority.certificate().clone();
            record.credentials.all = cas.all.with(std::slice::from_ref(authority.certificate()));
            record.state = state;
        })
    }

    async fn published_cas(&self) -> Result<Bundle, Error> {
        let published =
            published(&self.cluster, Some("kube-system")).await.map_err(cannot("read kube-root-ca.crt"))?;
        Ok(published.into_values().next().unwrap_or_default().cas)
    }

    fn fail_unless_forced(&self, failed_checks: &[String]) -> Result<(), Error> {
        if self.options.force {
            failed_checks.iter().for_each(|check| tracing::warn!("--force overrides this check: {check}"));
        } else if !failed_checks.is_empty() {
            return Err(Error::Failed(format!("The preflight failed: {}", failed_checks.join("; "))));
        }
        Ok(())
    }
}

fn audit_problem((name, result): (&str, Result<Outcome, String>)) -> Option<String> {
    let blocks = |finding: &&Finding| finding.counts() && !EXPECTED_FINDINGS.contains(&finding.code.as_str());
    let causes = match result {
        Ok(outcome) => {
            let findings = outcome.findings.iter().filter(blocks);
            findings
                .map(|finding| format!("{} {}", finding.code, finding.subject))
                .chain(outcome.trouble)
                .collect()
        }
        Err(cause) => vec![cause],
    };
    (!causes.is_empty()).then(|| format!("the {name} audit does not pass: {}", some_of(&causes)))
}

fn require_kubeadm_layout(nodes: &[Node], survey: &Survey) -> Result<(), Error> {
    let problem_of = |node: &Node| {
        let facts = survey.get(node.name())?;
        let is_mislabelled = node.is_control_plane() != facts.signs_with.is_some();
        let wrong_label =
            is_mislabelled.then(|| "its control-plane label does not match its manifests".to_owned());
        Some(format!("{}: {}", node.name(), facts.layout.first().cloned().or(wrong_label)?))
    };
    let problems: Vec<_> = nodes.iter().filter_map(problem_of).collect();
    if problems.is_empty() {
        return Ok(());
    }
    Err(Error::Refused(format!("these hosts cannot be rotated: {}", some_of(&problems))))
}
