//! The plan of a signer's rotation.

use keelwatch_node_files::Flags;
use keelwatch_results::{
    Outcome,
    text::{count, duration, some_of},
};
use keelwatch_rotation_driver::{Error, Record, Request, RotationStore, Stage};
use keelwatch_workloads::Pod;
use keelwatch_x509::PublicKey;
use serde_json::Value;

use super::{
    SignerActions,
    actions::signers_in_use,
    pods::is_affected,
    record::Signers,
    runbooks::{Change, Rotating, Runbook, stage_of},
};
use crate::{
    client_cas,
    credential::{Credential, Signer},
    flags::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER},
    host_client::Reports,
    planning::{POD_SECONDS, Planning, Plans, not_checked, workload_forecast},
    task::Phase,
};

/// How long an API server is away when it restarts. It is an estimate for the plan, and no deadline.
const RESTART_SECONDS: u64 = 20;
const SHUTDOWN_ADVICE: &str = "An API server that stops can drop a request that it has only just accepted. To lose none, first give \
    each a `--shutdown-delay-duration` that is longer than the load balancer needs to see /readyz fail.";

impl<R: Runbook> Plans<Rotating<R>> for SignerActions<R> {
    async fn forecast(
        &self,
        store: &RotationStore,
        record: Option<&Record<Rotating<R>>>,
        request: &Request<Rotating<R>>,
        with_hosts: bool,
    ) -> Result<Outcome, Error> {
        let mut planning = Planning::begin(&self.client, store, record, request, with_hosts).await?;
        let changes = Vec::from_iter(
            Stage::<Rotating<R>>::between(record.map(|record| record.done), request.until)
                .map(|stage| stage.change),
        );
        planning.add_hosts(|_| match R::CREDENTIAL {
            Credential::EtcdCa => &["kubelet", API_SERVER, ETCD, CONTROLLER_MANAGER, SCHEDULER],
            Credential::ServiceAccountKey => &["kubelet", API_SERVER, CONTROLLER_MANAGER, SCHEDULER],
            _ => &[],
        });
        add_outages::<R>(&mut planning, &changes);
        self.add_workloads(&mut planning, &changes);
        if R::CREDENTIAL == Credential::FrontProxyCa {
            self.add_extensions(&mut planning, with_hosts).await;
        }
        let signers = match record {
            Some(record) => Some(record.credentials.clone()),
            None if with_hosts => Some(signers_in_use(planning.reports.values().map(|report| &**report))?),
            None => self.published_signers().await,
        };
        match signers {
            Some(signers) => self.add_holders(&mut planning, &signers, record, with_hosts).await?,
            None => not_checked(
                &mut planning.plan,
                &format!("What depends on the {}", R::CREDENTIAL.noun()),
                "only the hosts have it: add --hosts",
            ),
        }
        Ok(planning.finish())
    }
}

impl<R: Runbook> SignerActions<R> {
    fn add_workloads(&self, planning: &mut Planning, changes: &[Change]) {
        let phases = [Phase::TrustBoth, Phase::Switch]
            .into_iter()
            .filter(|phase| changes.contains(&Change::RestartWorkloadFor(*phase)));
        let restarts_of = |pod: &Pod| {
            let files = if pod.host_paths.is_empty() { Vec::new() } else { planning.files_on(&pod.node) };
            phases.clone().filter(|phase| is_affected(R::CREDENTIAL, *phase, pod, &files, |_| true)).count()
        };
        let due = planning.snapshot.due(&self.client.options.exclusions, |pod| restarts_of(pod) > 0);
        let forecast = |restart| {
            workload_forecast(restart, restart.pods.iter().map(|pod| restarts_of(pod)).max().unwrap_or(0))
        };
        let workloads = Vec::from_iter(due.restarts.iter().map(forecast));
        let blockers = due.blockers;
        planning.plan.estimate_seconds +=
            workloads.iter().map(|it| (it.restarts * it.replicas) as u64 * POD_SECONDS).sum::<u64>();
        planning.plan.workloads = workloads;
        let next =
            if R::CREDENTIAL == Credential::ServiceAccountKey { Phase::TrustNew } else { Phase::Switch };
        for blocker in blockers.into_iter().filter(|blocker| !blocker.ends_by_itself) {
            planning.block(blocker.subject, blocker.reason, stage_of::<R>(next));
        }
    }

    async fn add_extensions(&self, planning: &mut Planning<'_>, with_hosts: bool) {
        let look = async {
            let problems = if with_hosts {
                self.extension_problems(&planning.nodes, None, false).await?
            } else {
                Default::default()
            };
            Ok::<_, Error>((self.extensions().await?, problems))
        };
        match look.await {
            Ok((extensions, problems)) => {
                let subjects = Vec::from_iter(extensions.iter().map(|extension| &extension.subject));
                planning.data.advice.extend((!subjects.is_empty()).then(|| {
                    format!("Each pod of these must take the new CA before it is used. Restart any that does not reload it: {}.", some_of(&subjects))
                }));
                problems.into_iter().for_each(|(subject, reason)| {
                    planning.block(subject, reason, stage_of::<R>(Phase::Switch))
                });
            }
            Err(error) => not_checked(&mut planning.plan, "Aggregated APIs", &error.to_string()),
        }
    }

    /// They are listed whatever `--until` is, because their owners need time.
    async fn add_holders(
        &self,
        planning: &mut Planning<'_>,
        signers: &Signers,
        record: Option<&Record<Rotating<R>>>,
        with_hosts: bool,
    ) -> Result<(), Error> {
        let mut reports = Reports::clone(&planning.reports);
        if with_hosts {
            reports.extend(self.client.look_at(&self.workers_to_search().await?).await?);
        }
        let holders = self.find_holders(&reports, signers, planning.now).await?;
        for dependant in holders.found {
            let stage = stage_of::<R>(dependant.breaks_at);
            if record.is_none_or(|record| stage > record.done) {
                planning.block(dependant.subject, dependant.reason, stage);
            }
        }
        let plan = &mut planning.plan;
        plan.blockers.sort_by_key(|blocker| {
            R::STAGES.iter().position(|stage| stage.name.to_string() == blocker.blocks)
        });
        holders.unsearched.iter().for_each(|it| {
            not_checked(plan, &format!("{}/*", it.kind), &format!("they could not be searched: {}", it.cause))
        });
        holders.unread_files.iter().for_each(|problem| not_checked(plan, "A file on a host", problem));
        not_checked(plan, "Clients and verifiers outside the cluster", "nothing in the cluster lists them");
        if record.is_none() {
            planning.data.from_id = Some(signers.from.id());
            planning.data.from_name = Some(signers.from.name());
        }
        Ok(())
    }

    /// The signers as far as the API shows them. It does not show etcd's.
    async fn published_signers(&self) -> Option<Signers> {
        let cluster = self.client.cluster();
        let all: Vec<_> = match R::CREDENTIAL {
            Credential::FrontProxyCa => client_cas::read(cluster, client_cas::OF_FRONT_PROXIES)
                .await
                .ok()??
                .iter()
                .cloned()
                .map(Signer::Ca)
                .collect(),
            Credential::ServiceAccountKey => {
                let jwks = cluster.token_keys().await.ok()?;
                let read = |key: &Value| {
                    PublicKey::from_jwk(key["n"].as_str()?, key["e"].as_str()?).map(Signer::Key)
                };
                jwks["keys"].as_array()?.iter().map(read).collect::<Option<_>>()?
            }
            _ => return None,
        };
        Some(Signers::new(all.first()?.clone(), all))
    }
}

/// One API server, or two members of etcd, cannot cover for each other.
fn add_outages<R: Runbook>(planning: &mut Planning, changes: &[Change]) {
    let restarts = |phase: &Phase| match R::CREDENTIAL {
        Credential::EtcdCa => *phase != Phase::Switch,
        other => other.restarts_the_api_server(),
    };
    let phases = [Phase::TrustBoth, Phase::Switch, Phase::TrustNew];
    let rounds = phases
        .iter()
        .filter(|phase| restarts(phase) && changes.contains(&Change::BringHostTo(**phase)))
        .count();
    let hosts = planning.nodes.len();
    planning.plan.estimate_seconds += (rounds * hosts) as u64 * RESTART_SECONDS;
    if rounds > 0 && (hosts == 1 || hosts == 2 && R::CREDENTIAL == Credential::EtcdCa) {
        planning.plan.api_outage_seconds = (rounds * hosts) as u64 * RESTART_SECONDS;
        planning.data.advice.push(format!(
            "With {}, the API will be away {}, for about {} each. Running pods are not affected. The host's Job finishes or takes \
             its step back without the API.",
            count(hosts, "control-plane node"),
            count(rounds * hosts, "time"),
            duration(RESTART_SECONDS as i64 * 1_000)
        ));
    } else if rounds > 0 && planning.snapshot.pods.iter().any(stops_without_notice) {
        planning.data.advice.push(SHUTDOWN_ADVICE.to_owned());
    }
}

fn stops_without_notice(pod: &Pod) -> bool {
    pod.component() == Some(API_SERVER) && Flags::of(&pod.arguments).get("shutdown-delay-duration").is_none()
}
