//! What the plans of all kinds have in common.

use jiff::Timestamp;
use keelwatch_kube::Node;
use keelwatch_results::{
    Finding, Outcome, Severity,
    rotation::{
        Forecast, HostForecast, NotChecked, PlannedBlocker, RotationData, RotationState, WorkloadForecast,
    },
    text::some_of,
};
pub use keelwatch_rotation_driver::Plans;
use keelwatch_rotation_driver::{
    CLUSTER, Error, Kind, Record, Request, RotationStore, Stage, Targets, host_stage_seconds, role_of, status,
};
use keelwatch_workloads::{Restart, WorkloadSnapshot};

use crate::{
    Hosts,
    files::{RotatedFile, files_of, usual_files_of},
    flags::COMPONENTS,
    host_client::{HostClient, Reports},
    preflight::{self, BACKUP_ADVICE},
};

pub const POD_SECONDS: u64 = 8;
pub const GATE_SECONDS: u64 = 5;

/// A plan of leaves or of a signer that is being made, and what it is made from.
pub struct Planning<'a> {
    client: &'a HostClient,
    /// Those that the rotation changes.
    pub nodes: Vec<Node>,
    pub snapshot: WorkloadSnapshot,
    /// It is empty unless the hosts were read.
    pub reports: Reports,
    pub now: Timestamp,
    pub plan: Forecast,
    pub data: RotationData,
    pub host_stages: u64,
    preflight_problems: Vec<String>,
}

impl<'a> Planning<'a> {
    /// Observes the cluster, and makes the same judgements as the preflight.
    pub async fn begin<K: Kind>(
        client: &'a HostClient,
        store: &RotationStore,
        record: Option<&Record<K>>,
        request: &Request<K>,
        with_hosts: bool,
    ) -> Result<Self, Error> {
        let (mut nodes, snapshot) = preflight::read_cluster(client.cluster()).await?;
        let now = Timestamp::now() + client.cluster().clock_correction().await;
        let refuse = |obstacle: Option<String>| {
            obstacle.filter(|_| record.is_none()).map_or(Ok(()), |it| Err(Error::Refused(it)))
        };
        let mut problems = preflight::health_problems(&nodes, &snapshot, &client.options.exclusions, now);
        nodes.retain(|node| K::CHANGES_WORKERS || node.is_control_plane());
        refuse(preflight::obstacle(client.credential, &nodes, &snapshot, now))?;
        let stages = Vec::from_iter(Stage::<K>::between(record.map(|record| record.done), request.until));
        let mut plan = Forecast {
            stages: stages.iter().map(|stage| stage.name.to_string()).collect(),
            ..Forecast::default()
        };
        let mut reports = Reports::new();
        if with_hosts {
            store.ensure_namespace(true).await?;
            reports = client.look_at(&nodes).await?;
            refuse(HostClient::obstacle_in(&nodes, &reports))?;
            problems.extend(HostClient::health_problems_in(&reports));
        } else {
            not_checked(
                &mut plan,
                "The hosts' files, kubelets and health",
                "they need a Job on each host: add --hosts",
            );
        }
        match record {
            None => problems.extend(audit_problems(&client.jobs, with_hosts, &mut plan).await),
            Some(_) => problems.clear(),
        }
        let host_stages = stages.iter().filter(|stage| stage.targets == Targets::Hosts).count() as u64;
        let control_plane = nodes.iter().filter(|node| node.is_control_plane()).count();
        plan.estimate_seconds = stages.len() as u64 * GATE_SECONDS
            + host_stages
                * host_stage_seconds(control_plane, nodes.len() - control_plane, request.parallel_workers);
        let data = RotationData {
            kind: Some(K::NAME.to_owned()),
            state: RotationState::Planned,
            bundle: None,
            bundle_is_due: false,
            advice: vec![BACKUP_ADVICE.to_owned()],
            ..record.map_or_else(RotationData::default, status::data)
        };
        Ok(Self {
            client,
            nodes,
            snapshot,
            reports,
            now,
            plan,
            data,
            host_stages,
            preflight_problems: problems,
        })
    }

    /// The files that will change on a node: as read or, failing that, as kubeadm has them.
    pub fn files_on(&self, name: &str) -> Vec<RotatedFile> {
        let Some(node) = self.nodes.iter().find(|node| node.name() == name) else { return Vec::new() };
        let credential = self.client.credential;
        match self.reports.get(name) {
            Some(report) => files_of(credential, &report.inventory, report.is_control_plane()),
            None => usual_files_of(
                credential,
                &preflight::layout_in_api(&self.snapshot, name),
                node.is_control_plane(),
            ),
        }
    }

    /// `restarts_on` names the components that restart. Other static pods that mount a changed file are added.
    pub fn add_hosts(&mut self, restarts_on: impl Fn(&Node) -> &'static [&'static str]) {
        let host = |node: &Node| {
            let name = node.name();
            let files = self.files_on(name);
            let pods = self.snapshot.relevant_pods(&self.client.options.exclusions).map(|(pod, _)| pod);
            let others = pods.filter(|pod| {
                pod.node == name
                    && pod.is_static()
                    && !pod.component().is_some_and(|name| COMPONENTS.contains(&name))
            });
            let mounting = others.filter(|pod| files.iter().any(|file| file.is_mounted_by(pod)));
            let static_pods = mounting.map(|pod| {
                format!("static pod {}/{}", pod.namespace, pod.name.trim_end_matches(&format!("-{name}")))
            });
            HostForecast {
                name: name.to_owned(),
                role: role_of(node),
                restarts: restarts_on(node)
                    .iter()
                    .map(|name| (*name).to_owned())
                    .chain(static_pods)
                    .collect(),
                files: files.iter().map(|file| file.path.clone()).collect(),
            }
        };
        self.plan.hosts = self.nodes.iter().filter(|_| self.host_stages > 0).map(host).collect();
    }

    pub fn block(&mut self, subject: String, reason: String, stage: impl ToString) {
        self.plan.blockers.push(PlannedBlocker { subject, reason, blocks: stage.to_string() });
    }

    pub fn finish(self) -> Outcome {
        let findings = findings(&self.nodes, &self.snapshot, &self.plan, &self.preflight_problems);
        status::envelope(&RotationData { plan: Some(self.plan), ..self.data }, findings, self.now)
    }
}

/// The preflight's audits that do not pass. What they could not see is noted in the plan.
pub async fn audit_problems(hosts: &impl Hosts, with_pods: bool, plan: &mut Forecast) -> Vec<String> {
    let mut problems = Vec::new();
    for (name, result) in hosts.audit(with_pods).await {
        let (findings, trouble) =
            result.map_or_else(|cause| (Vec::new(), Some(cause)), |it| (it.findings, it.trouble));
        let (unknown, known): (Vec<_>, Vec<_>) =
            findings.iter().partition(|finding| finding.severity == Severity::Unknown);
        let unseen = [preflight::blocking_findings(unknown), Vec::from_iter(trouble)].concat();
        if !unseen.is_empty() {
            not_checked(
                plan,
                &format!("All of the {name} audit"),
                &format!("{}, which would stop a run", some_of(&unseen)),
            );
        }
        let causes = preflight::blocking_findings(known);
        problems.extend(
            (!causes.is_empty()).then(|| format!("the {name} audit does not pass: {}", some_of(&causes))),
        );
    }
    problems
}

pub fn workload_forecast(restart: &Restart, restarts: usize) -> WorkloadForecast {
    WorkloadForecast {
        subject: restart.workload.subject(),
        replicas: restart.workload.replicas,
        method: restart.method.as_str().to_owned(),
        one_replica: restart.workload.replicas == 1 && restart.workload.kind != "daemonset",
        restarts,
    }
}

pub fn findings(
    nodes: &[Node],
    snapshot: &WorkloadSnapshot,
    plan: &Forecast,
    preflight_problems: &[String],
) -> Vec<Finding> {
    let blockers = Vec::from_iter(
        plan.blockers.iter().map(|blocker| format!("{} ({})", blocker.subject, blocker.reason)),
    );
    let mut findings = Vec::from_iter(status::blocked(&blockers));
    if !preflight_problems.is_empty() {
        let message = format!("The preflight would fail: {}", preflight_problems.join("; "));
        let remedy = "Fix them, exclude them, waive them, or use `--force`.";
        findings.push(Finding::new("rotation.preflight", Severity::Fail, CLUSTER, message, remedy));
    }
    if let Some(message) = preflight::misplaced_pods(nodes, snapshot).filter(|_| !plan.hosts.is_empty()) {
        let remedy = "Put the labels back, or move the pods to nodes that they match, before the rotation.";
        findings.push(Finding::new("rotation.misplaced-pods", Severity::Warn, CLUSTER, message, remedy));
    }
    findings
}

pub fn not_checked(plan: &mut Forecast, what: &str, why: &str) {
    plan.not_checked.push(NotChecked { what: what.to_owned(), why: why.to_owned() });
}
