//! `rotate plan`: what a rotation would do, from the API alone.

use jiff::Timestamp;
use keelwatch_kube::{Cluster, Node};
use keelwatch_node_files::paths;
use keelwatch_results::{
    Finding, Outcome, Severity,
    rotation::{Forecast, HostForecast, HostRole, RotationData, RotationState, WorkloadForecast},
};
use keelwatch_rotation_driver::{CLUSTER, Error, Record, Request, Stage, Targets, role_of, status};
use keelwatch_workloads::{Due, Exclusions};

use super::{pods::ca_bundle_note, runbook::RootCa};
use crate::preflight::{self, BACKUP_ADVICE};

/// With systemd's 10 s before it restarts a kubelet, and a leader election.
const CONTROL_PLANE_STEP_SECONDS: u64 = 30;
const WORKER_STEP_SECONDS: u64 = 17;
const POD_SECONDS: u64 = 8;
const GATE_SECONDS: u64 = 8;

const WORKER_FILES: [&str; 2] = ["kubelet.conf", "pki/ca.crt"];
const CONTROL_PLANE_FILES: [&str; 9] = [
    "admin.conf",
    "super-admin.conf",
    "controller-manager.conf",
    "scheduler.conf",
    "manifests/kube-controller-manager.yaml",
    "pki/ca.key",
    "pki/apiserver.crt",
    "pki/apiserver-kubelet-client.crt",
    "pki/keelwatch-signer.pem",
];

/// Covers the stages after those that `record` has done, up to the one that `request` asks for.
pub async fn forecast(
    cluster: &Cluster,
    record: Option<&Record<RootCa>>,
    request: &Request<RootCa>,
    exclusions: &Exclusions,
) -> Result<Outcome, Error> {
    let (nodes, snapshot) = preflight::read_cluster(cluster).await?;
    let now = Timestamp::now() + cluster.clock_correction().await;
    if let Some(obstacle) = preflight::obstacle(&nodes, &snapshot, now).filter(|_| record.is_none()) {
        return Err(Error::Refused(obstacle));
    }
    let stages: Vec<_> = Stage::between(record.map(|record| record.done), request.until).collect();
    let restarts_pods = stages.iter().any(|stage| stage.targets == Targets::Workloads);
    let due = snapshot.due(exclusions, |_| restarts_pods);
    let mut data = record.map_or_else(RotationData::default, status::data);
    if let Some(current) = snapshot.root_cas().first().filter(|_| record.is_none()) {
        data.from_id = Some(current.id());
        data.from_name = Some(current.name_and_expiry());
        data.from_sha256 = Some(current.sha256.clone());
    }
    data.advice = vec![BACKUP_ADVICE.to_owned()];
    data.advice.extend(ca_bundle_note(cluster, &snapshot.root_cas()).await);

    let mut findings =
        Vec::from_iter(status::blocked(&Vec::from_iter(due.blockers.iter().map(ToString::to_string))));
    let health_problems = preflight::health_problems(&nodes, &snapshot, exclusions, now);
    if record.is_none() && !health_problems.is_empty() {
        let message = format!("The preflight would fail: {}", health_problems.join("; "));
        let remedy = "Fix them, exclude them, or use `--force`.";
        findings.push(Finding::new("rotation.preflight", Severity::Fail, CLUSTER, message, remedy));
    }
    let data = RotationData {
        state: RotationState::Planned,
        bundle: None,
        bundle_is_due: false,
        plan: Some(expected(&stages, &nodes, &due, request)),
        ..data
    };
    Ok(status::envelope(&data, findings, now))
}

fn expected(stages: &[&Stage<RootCa>], nodes: &[Node], due: &Due, request: &Request<RootCa>) -> Forecast {
    let number_of = |targets: Targets| stages.iter().filter(|stage| stage.targets == targets).count() as u64;
    let control_plane = nodes.iter().filter(|node| node.is_control_plane()).count();
    let worker_rounds = (nodes.len() - control_plane).div_ceil(request.parallel_workers.get());
    let host_stage =
        control_plane as u64 * CONTROL_PLANE_STEP_SECONDS + worker_rounds as u64 * WORKER_STEP_SECONDS;
    let pods: usize = due.restarts.iter().map(|restart| restart.pods.len()).sum();
    let pod_stage =
        pods as u64 * POD_SECONDS / request.parallel_workloads.get().min(due.restarts.len().max(1)) as u64;
    let workloads = due.restarts.iter().map(|restart| WorkloadForecast {
        subject: restart.workload.subject(),
        replicas: restart.workload.replicas,
        method: restart.method.as_str().to_owned(),
        one_replica: restart.workload.replicas == 1 && restart.workload.kind != "daemonset",
    });
    Forecast {
        hosts: nodes.iter().filter(|_| number_of(Targets::Hosts) > 0).map(host).collect(),
        workloads: workloads.collect(),
        estimate_seconds: number_of(Targets::Hosts) * host_stage
            + number_of(Targets::Workloads) * pod_stage
            + stages.len() as u64 * GATE_SECONDS,
        stages: stages.iter().map(|stage| stage.name.to_string()).collect(),
    }
}

fn host(node: &Node) -> HostForecast {
    let role = role_of(node);
    let (more_files, more_restarts) = match role {
        HostRole::ControlPlane => {
            (&CONTROL_PLANE_FILES[..], &["kube-controller-manager", "kube-scheduler"][..])
        }
        HostRole::Worker => Default::default(),
    };
    let files = WORKER_FILES.iter().chain(more_files).map(|file| format!("{}/{file}", paths::KUBERNETES));
    HostForecast {
        name: node.name().to_owned(),
        role,
        files: files.chain([paths::KUBELET_CLIENT.to_owned()]).collect(),
        restarts: ["kubelet"].iter().chain(more_restarts).map(|name| (*name).to_owned()).collect(),
    }
}
