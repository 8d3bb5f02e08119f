//! `rotate plan`: what a rotation would do, and what would stop it. It changes no host.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelwatch_kube::Node;
use keelwatch_node_files::StaticPod;
use keelwatch_results::{
    Outcome,
    rotation::{Forecast, HostForecast, PlannedBlocker, RotationData, RotationState},
    text::{count, duration},
};
use keelwatch_rotation_driver::{
    Error, Kind, Record, Request, RotationStore, Stage, Targets, host_stage_seconds, role_of, status,
};
use keelwatch_workloads::{Pod, WorkloadSnapshot};
use keelwatch_x509::Bundle;

use super::{
    holders::unknown_readers, hosts::trusted_survey, pods::WOULD_STAY_DOWN, runbook::RootCa,
    state::RootCaActions,
};
use crate::{
    NewCa,
    credential::Credential,
    files::{FileContent, RotatedFile, usual_files},
    flags::{CONTROLLER_MANAGER, SCHEDULER},
    hosts::{Hosts, Survey},
    planning::{GATE_SECONDS, POD_SECONDS, Plans, audit_problems, findings, not_checked, workload_forecast},
    preflight::{self, BACKUP_ADVICE},
    protocol::RootCaStage::{self, *},
};

/// What a plan is made from.
struct Observed<'a> {
    record: Option<&'a Record<RootCa>>,
    request: &'a Request<RootCa>,
    nodes: Vec<Node>,
    snapshot: WorkloadSnapshot,
    /// It is empty unless the hosts were read.
    survey: Survey,
    host_files: BTreeMap<String, Vec<RotatedFile>>,
    now: Timestamp,
}

impl<H: Hosts> Plans<RootCa> for RootCaActions<H> {
    async fn forecast(
        &self,
        store: &RotationStore,
        record: Option<&Record<RootCa>>,
        request: &Request<RootCa>,
        with_hosts: bool,
    ) -> Result<Outcome, Error> {
        let observed = self.observe(store, record, request, with_hosts).await?;
        let mut plan = Forecast {
            stages: observed.stages().map(|stage| stage.name.to_string()).collect(),
            ..Forecast::default()
        };
        let mut data = observed.data();
        match self.validate_options(store, record, observed.now).await {
            // The Secret may be created only once the plan is approved, and a reviewer may be unable to read it.
            Err(error) if matches!(self.options.new_ca, NewCa::Secret(_)) => {
                not_checked(&mut plan, "The new CA", &error.to_string())
            }
            validated => drop(validated?),
        }
        let preflight_problems = self.check_preflight(&observed, &mut plan).await;
        self.add_hosts(&observed, &mut plan);
        self.add_workloads(&observed, &mut plan, &mut data.advice);
        data.advice.extend(unknown_readers(&observed.survey));
        self.add_holders(&observed, &mut plan).await;
        plan.blockers.sort_by_key(|blocker| {
            RootCa::STAGES.iter().position(|stage| stage.name.to_string() == blocker.blocks)
        });

        let findings = findings(&observed.nodes, &observed.snapshot, &plan, &preflight_problems);
        Ok(status::envelope(&RotationData { plan: Some(plan), ..data }, findings, observed.now))
    }
}

impl<H: Hosts> RootCaActions<H> {
    async fn observe<'a>(
        &self,
        store: &RotationStore,
        record: Option<&'a Record<RootCa>>,
        request: &'a Request<RootCa>,
        with_hosts: bool,
    ) -> Result<Observed<'a>, Error> {
        let refuse = |obstacle: Option<String>| {
            obstacle.filter(|_| record.is_none()).map_or(Ok(()), |it| Err(Error::Refused(it)))
        };
        let (nodes, snapshot) = preflight::read_cluster(&self.cluster).await?;
        let now = Timestamp::now() + self.cluster.clock_correction().await;
        refuse(preflight::obstacle(Credential::RootCa, &nodes, &snapshot, now))?;
        let mut survey = Survey::new();
        if with_hosts {
            store.ensure_namespace(true).await?;
            let cas = record.map(|record| record.credentials.all.clone()).unwrap_or_default();
            survey = trusted_survey(&nodes, self.ask_hosts(&nodes, &cas, None, false).await?)?;
            refuse(preflight::host_obstacle(&nodes, &survey))?;
        }
        let files_of = |node: &Node| match survey.get(node.name()) {
            Some(facts) => facts.rotated_files(),
            None => usual_files(&preflight::layout_in_api(&snapshot, node.name()), node.is_control_plane()),
        };
        let host_files = nodes.iter().map(|node| (node.name().to_owned(), files_of(node))).collect();
        Ok(Observed { record, request, nodes, snapshot, survey, host_files, now })
    }

    /// Returns the health checks that fail. A rotation that has started is past them.
    async fn check_preflight(&self, observed: &Observed<'_>, plan: &mut Forecast) -> Vec<String> {
        let Observed { nodes, snapshot, survey, now, .. } = observed;
        if survey.is_empty() {
            not_checked(
                plan,
                "The hosts' files, kubelets and health",
                "they need a Job on each host: add --hosts",
            );
        }
        if observed.record.is_some() {
            return Vec::new();
        }
        let mut problems = preflight::health_problems(nodes, snapshot, &self.options.exclusions, *now);
        problems.extend(preflight::host_health_problems(survey));
        problems.extend(audit_problems(&self.hosts, !survey.is_empty(), plan).await);
        problems
    }

    fn add_hosts(&self, observed: &Observed, plan: &mut Forecast) {
        let Observed { nodes, snapshot, host_files, request, .. } = observed;
        let host_stages = observed.stages().filter(|stage| stage.targets == Targets::Hosts).count() as u64;
        let control_plane = nodes.iter().filter(|node| node.is_control_plane()).count();
        plan.estimate_seconds += host_stages
            * host_stage_seconds(control_plane, nodes.len() - control_plane, request.parallel_workers)
            + plan.stages.len() as u64 * GATE_SECONDS;
        if host_stages == 0 {
            return;
        }
        let static_pods: Vec<_> = self.static_pods_to_restart(snapshot, host_files).collect();
        for pod in static_pods.iter().filter(|pod| pod.runs_to_completion) {
            block(
                plan,
                pod.subject(),
                format!("it mounts a file that will change, and {WOULD_STAY_DOWN}"),
                HostsTrustBothCas,
            );
        }
        let new_keys =
            self.options.new_keys || observed.record.is_some_and(|record| record.credentials.new_keys);
        plan.hosts = nodes.iter().map(|node| observed.host(node, &static_pods, new_keys)).collect();
    }

    fn add_workloads(&self, observed: &Observed, plan: &mut Forecast, advice: &mut Vec<String>) {
        let due =
            observed.snapshot.due(&self.options.exclusions, |pod| !observed.restarts_of(pod).is_empty());
        let mut pod_restarts = 0;
        for restart in &due.restarts {
            let restarts = restart.pods.iter().map(|pod| observed.restarts_of(pod).len()).max().unwrap_or(0);
            pod_restarts += restarts * restart.pods.len();
            plan.workloads.push(workload_forecast(restart, restarts));
        }
        let at_once = observed.request.parallel_workloads.get().min(due.restarts.len().max(1));
        plan.estimate_seconds += (pod_restarts / at_once) as u64 * POD_SECONDS;

        let (ending, stuck): (Vec<_>, Vec<_>) =
            due.blockers.into_iter().partition(|blocker| blocker.ends_by_itself);
        for blocker in stuck {
            let is_its_pod = |pod: &&Pod| {
                pod.subject() == blocker.subject || pod.owner_subject().as_ref() == Some(&blocker.subject)
            };
            let first_restart = observed
                .snapshot
                .pods
                .iter()
                .filter(is_its_pod)
                .flat_map(|pod| observed.restarts_of(pod))
                .min();
            let next =
                Stage::<RootCa>::between(first_restart, Complete).next().map_or(Complete, |stage| stage.name);
            block(plan, blocker.subject, blocker.reason, next);
        }
        if !ending.is_empty() {
            let limit = duration(self.options.job_timeout.as_millis() as i64);
            advice.push(format!("The rotation waits up to {limit} for Jobs to end after each round of restarts. Jobs have {} now.", count(ending.len(), "running pod")));
        }
    }

    /// Holders are listed whatever `--until` is, because their owners need time.
    async fn add_holders(&self, observed: &Observed<'_>, plan: &mut Forecast) {
        let with_secrets = self.options.search_secrets
            || observed.record.is_some_and(|record| record.credentials.search_secrets);
        let old_and_new =
            observed.record.map_or((observed.snapshot.root_cas(), Bundle::default()), |record| {
                record.credentials.old_and_new()
            });
        let ca_secret = observed.record.and_then(|record| record.credentials.ca_secret.as_deref());
        let holders =
            self.find_holders(&observed.survey, &old_and_new, with_secrets, ca_secret, observed.now).await;
        for holder in holders.found {
            if let Some(stage) = holder.breaks_at.filter(|stage| Some(*stage) > observed.done()) {
                block(plan, holder.subject, holder.reason, stage);
            }
        }
        if !with_secrets {
            not_checked(plan, "Secrets", "they were not searched for the old CA: add --secrets");
        }
        for unsearched in holders.unsearched {
            not_checked(
                plan,
                &format!("{}/*", unsearched.kind),
                &format!("they could not be searched: {}", unsearched.cause),
            );
        }
        holders.unread_files.iter().for_each(|problem| not_checked(plan, "A file on a host", problem));
        not_checked(
            plan,
            "Clients outside the cluster",
            "their certificates are on record only for an hour after a CSR",
        );
    }
}

impl Observed<'_> {
    fn done(&self) -> Option<RootCaStage> {
        self.record.map(|record| record.done)
    }

    fn stages(&self) -> impl Iterator<Item = &'static Stage<RootCa>> {
        Stage::between(self.done(), self.request.until)
    }

    /// The stages that will restart this pod's workload, including one that was done but has missed the pod.
    fn restarts_of(&self, pod: &Pod) -> Vec<RootCaStage> {
        let is_a_credential =
            |file: &RotatedFile| file.content != FileContent::Trust && file.is_mounted_by(pod);
        let mounts_credentials = self.host_files.get(&pod.node).into_iter().flatten().any(is_a_credential);
        let planned = self.stages().filter(|stage| {
            stage.targets == Targets::Workloads || stage.name == HostsUpdateCerts && mounts_credentials
        });
        let seen = self.record.and_then(|record| record.credentials.bundle_seen).map(|(_, time)| time);
        let missed = self.done().filter(|done| {
            [PodsTrustBothCas, PodsTrustNewCa].contains(done) && self.snapshot.predates_root_ca(pod, seen)
        });
        missed.into_iter().chain(planned.map(|stage| stage.name)).collect()
    }

    fn host(&self, node: &Node, static_pods: &[&Pod], new_keys: bool) -> HostForecast {
        let name = node.name();
        let changed =
            self.host_files[name].iter().filter(|file| new_keys || file.content != FileContent::Key);
        let mut files: Vec<_> = changed.map(|file| file.path.clone()).collect();
        let mut restarts = vec!["kubelet".to_owned()];
        if node.is_control_plane() {
            files.extend([
                preflight::layout_in_api(&self.snapshot, name).signer(),
                StaticPod::path_of(CONTROLLER_MANAGER),
            ]);
            restarts.extend([CONTROLLER_MANAGER, SCHEDULER].map(str::to_owned));
        }
        let own = static_pods.iter().filter(|pod| pod.node == name);
        restarts.extend(own.map(|pod| {
            format!("static pod {}/{}", pod.namespace, pod.name.trim_end_matches(&format!("-{name}")))
        }));
        HostForecast { name: name.to_owned(), role: role_of(node), files, restarts }
    }

    fn data(&self) -> RotationData {
        let mut data = self.record.map_or_else(RotationData::default, status::data);
        if let Some(current) = self.snapshot.root_cas().first().filter(|_| self.record.is_none()) {
            data.from_id = Some(current.id());
            data.from_name = Some(current.name_and_expiry());
            data.from_sha256 = Some(current.sha256.clone());
        }
        RotationData {
            kind: Some(RootCa::NAME.to_owned()),
            state: RotationState::Planned,
            bundle: None,
            bundle_is_due: false,
            advice: vec![BACKUP_ADVICE.to_owned()],
            ..data
        }
    }
}

fn block(plan: &mut Forecast, subject: String, reason: String, stage: RootCaStage) {
    plan.blockers.push(PlannedBlocker { subject, reason, blocks: stage.to_string() });
}
