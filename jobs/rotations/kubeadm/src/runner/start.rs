//! `start`, with its preflight, and `new-ca`.

use std::{cell::RefCell, time::Duration};

use keelwatch_kube::Node;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{Finding, rotation::Stage, text::some_of};
use keelwatch_workloads::WorkloadSnapshot;
use keelwatch_x509::{Bundle, issue::Authority, seal::Recipient};

use super::{Rotation, Survey, hosts::cas_of_the_control_plane, wait_for};
use crate::{Error, Record, health, status};

/// Pods are briefly not ready after a kubelet restarts.
const SETTLE_TIME: Duration = Duration::from_secs(20);

impl Rotation<'_> {
    pub(super) async fn start(&self) -> Result<(), Error> {
        let started = self.now();
        let nodes = self.fit_nodes().await?;
        // Before the first Job, which a node that is down would keep waiting.
        self.insist_on(self.health_problems().await?)?;
        self.wait_for_earlier_jobs().await?;
        let recipient = Recipient::new()?;
        let (mut hosts, audits) =
            tokio::try_join!(self.survey(&nodes, Some(recipient.address()?), false), self.audit())?;
        refuse_layout(&nodes, &hosts)?;
        self.insist_on(audits)?;

        let mut keys = Vec::new();
        for sealed in hosts.values_mut().filter_map(|facts| facts.key.take()) {
            keys.push(Authority::read(&recipient.open(sealed)?)?);
        }
        let old = keys
            .first()
            .ok_or_else(|| Error::Refused("no control-plane host has the CA's key".to_owned()))?;
        for key in &keys {
            self.ledger.keep_key(key).await?;
        }
        // What an aborted rotation left anywhere must be dropped too.
        let earlier =
            self.ledger.record().await?.filter(|earlier| !earlier.is_complete()).map(|earlier| earlier.cas);
        let cas = Bundle::from(old.certificate())
            .with(&cas_of_the_control_plane(&hosts))
            .with(&earlier.unwrap_or_default());
        let id = self.request.id.as_ref().map_or("", |id| id.as_str());
        self.record.replace(Some(Record::new(id, old.certificate(), cas.clone(), &nodes)));
        tracing::warn!("{}", status::BACKUP_ADVICE);
        self.change_access(async |access| access.trust(&cas).await).await?;
        self.note(|record, now| {
            record.begin(Stage::Start, None, started.round(jiff::Unit::Second).unwrap_or(now).min(now));
            record.finish(Stage::Start, None, now);
        })
        .await?;
        self.ledger.request_abort(false).await?;
        self.remember(hosts).await.map(drop)
    }

    /// The nodes, unless the cluster is of a kind or in a state that cannot be rotated.
    pub(super) async fn fit_nodes(&self) -> Result<Vec<Node>, Error> {
        let (nodes, snapshot) =
            tokio::try_join!(self.cluster().nodes(None), WorkloadSnapshot::read(self.cluster(), None))?;
        health::obstacle(&nodes, &snapshot, self.now())
            .map_or(Ok(nodes), |obstacle| Err(Error::Refused(obstacle)))
    }

    /// The key is in the Secret before the record names it.
    pub(super) async fn choose_new_ca(&self) -> Result<(), Error> {
        let (ca, how) = match &self.uploaded {
            Some(uploaded) => (uploaded.clone(), "uploaded"),
            None => (
                self.request.new_ca.generate(&self.record()?.from, self.now()).map_err(Error::Refused)?,
                "generated",
            ),
        };
        self.ledger.keep_key(&ca).await?;
        let cas = self.record()?.cas.with(std::slice::from_ref(ca.certificate()));
        self.change_access(async |access| access.trust(&cas).await).await?;
        self.note(|record, now| {
            record.begin(Stage::NewCa, None, now);
            record.to = ca.certificate().clone();
            record.cas = cas.clone();
            record.state = format!("update-new-rootca-cert-{how}");
            record.finish(Stage::NewCa, None, now);
        })
        .await
    }

    async fn health_problems(&self) -> Result<Vec<String>, Error> {
        let cluster = self.cluster();
        let last = RefCell::new(Vec::new());
        let look = async || {
            let (nodes, snapshot) =
                tokio::try_join!(cluster.nodes(None), WorkloadSnapshot::read(cluster, None))?;
            last.replace(health::health_problems(
                &nodes,
                &snapshot,
                &self.request.pace.exclusions,
                self.now(),
            ));
            Ok(last.borrow().first().cloned().map_or(Ok(()), Err))
        };
        match wait_for(SETTLE_TIME, look).await {
            Ok(()) | Err(Error::Failed(_)) => Ok(last.take()),
            Err(refused) => Err(refused),
        }
    }

    /// An expiry that is near is the very reason for a rotation.
    async fn audit(&self) -> Result<Vec<String>, Error> {
        let cluster = self.cluster();
        let fleet = Fleet::new(self.cluster(), self.agent_options());
        let clock = self.tools.clock.audit_cluster(cluster, None, &self.tools.context).await;
        let certs = self
            .tools
            .certs
            .audit_cluster(cluster, Some(&fleet), &self.tools.context)
            .await
            .map_err(|error| error.to_string());
        fleet.remove().await.map_err(|error| error.to_string())?;
        let stands_in_the_way = |finding: &&Finding| {
            finding.counts()
                && !["certs.expiring", "certs.rotation-incomplete"].contains(&finding.code.as_str())
        };
        let problems = |(name, outcome): (&str, Result<keelwatch_results::Outcome, String>)| {
            let causes = outcome.map_or_else(
                |cause| vec![cause],
                |outcome| {
                    let findings = outcome
                        .findings
                        .iter()
                        .filter(stands_in_the_way)
                        .map(|finding| format!("{} {}", finding.code, finding.subject));
                    findings.chain(outcome.trouble).collect()
                },
            );
            (!causes.is_empty()).then(|| format!("the {name} audit does not pass: {}", some_of(&causes)))
        };
        Ok([("clock", clock.map_err(|error| error.to_string())), ("certificate", certs)]
            .into_iter()
            .filter_map(problems)
            .collect())
    }

    fn insist_on(&self, failed_checks: Vec<String>) -> Result<(), Error> {
        if self.request.force {
            failed_checks.iter().for_each(|check| tracing::warn!("--force overrides this check: {check}"));
        } else if !failed_checks.is_empty() {
            return Err(Error::Failed(format!("The preflight failed: {}", failed_checks.join("; "))));
        }
        Ok(())
    }
}

fn refuse_layout(nodes: &[Node], hosts: &Survey) -> Result<(), Error> {
    let problems = nodes.iter().filter_map(|node| {
        let facts = hosts.get(node.name())?;
        let mislabelled = (node.is_control_plane() != facts.signs_with.is_some())
            .then(|| "its control-plane label does not fit its manifests".to_owned());
        Some(format!("{}: {}", node.name(), facts.layout.first().cloned().or(mislabelled)?))
    });
    match Vec::from_iter(problems) {
        problems if problems.is_empty() => Ok(()),
        problems => Err(Error::Refused(format!("these hosts cannot be rotated: {}", some_of(&problems)))),
    }
}
