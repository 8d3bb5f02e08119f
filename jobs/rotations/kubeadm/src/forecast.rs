//! `rotate plan`: what a rotation would do, from the API alone.

use jiff::Timestamp;
use keelwatch_kube::Node;
use keelwatch_node_files::paths;
use keelwatch_results::{
    Finding, Outcome, Severity,
    rotation::{Forecast, HostForecast, HostRole, RotationData, Stage, WorkloadForecast},
};

use keelwatch_workloads::{Due, WorkloadSnapshot};

use crate::{Error, Ledger, Pace, Record, health, record::role_of, status};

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

/// Of the stages after those that `record` has done, up to `until`.
pub async fn forecast(
    ledger: &Ledger,
    record: Option<&Record>,
    until: Stage,
    pace: &Pace,
) -> Result<Outcome, Error> {
    let cluster = &ledger.cluster;
    let (nodes, snapshot) = tokio::try_join!(cluster.nodes(None), WorkloadSnapshot::read(cluster, None))?;
    let now = Timestamp::now() + cluster.clock_correction().await;
    if let Some(obstacle) = health::obstacle(&nodes, &snapshot, now).filter(|_| record.is_none()) {
        return Err(Error::Refused(obstacle));
    }
    let stages: Vec<_> = Stage::ALL
        .into_iter()
        .filter(|stage| record.is_none_or(|record| *stage > record.done) && *stage <= until)
        .collect();
    let due = snapshot.due(&pace.exclusions, |_| stages.iter().any(|stage| stage.is_of_pods()));
    let mut data = record.map_or_else(RotationData::default, status::data);
    if let Some(current) = snapshot.root_cas().first().filter(|_| record.is_none()) {
        data.from_id = Some(current.id());
        data.from_sha256 = Some(current.sha256.clone());
    }
    data.advice = vec![status::BACKUP_ADVICE.to_owned()];
    data.advice.extend(status::bundle_holders(
        &keelwatch_certs::bundles_that_hold(cluster, &snapshot.root_cas()).await,
    ));

    let mut findings =
        Vec::from_iter(status::blocked(&Vec::from_iter(due.blockers.iter().map(ToString::to_string))));
    let health_problems = health::health_problems(&nodes, &snapshot, &pace.exclusions, now);
    if record.is_none() && !health_problems.is_empty() {
        let message = format!("The preflight would fail: {}", health_problems.join("; "));
        let remedy = "Mend them, exclude them, or use `--force`.";
        findings.push(Finding::new("rotation.preflight", Severity::Fail, status::SUBJECT, message, remedy));
    }
    let data = RotationData {
        state: "planned".to_owned(),
        bundle: None,
        plan: Some(expected(stages, &nodes, &due, pace)),
        ..data
    };
    Ok(status::envelope(&data, findings, now))
}

fn expected(stages: Vec<Stage>, nodes: &[Node], due: &Due, pace: &Pace) -> Forecast {
    let number_of = |test: fn(Stage) -> bool| stages.iter().filter(|stage| test(**stage)).count() as u64;
    let control_plane = nodes.iter().filter(|node| node.is_control_plane()).count();
    let worker_rounds = (nodes.len() - control_plane).div_ceil(pace.workers.get());
    let host_stage =
        control_plane as u64 * CONTROL_PLANE_STEP_SECONDS + worker_rounds as u64 * WORKER_STEP_SECONDS;
    let pods: usize = due.restarts.iter().map(|restart| restart.pods.len()).sum();
    let pod_stage = pods as u64 * POD_SECONDS / pace.workloads.get().min(due.restarts.len().max(1)) as u64;
    let workloads = due.restarts.iter().map(|restart| WorkloadForecast {
        subject: restart.workload.subject(),
        replicas: restart.workload.replicas,
        method: restart.method.as_str().to_owned(),
        one_replica: restart.workload.replicas == 1 && restart.workload.kind != "daemonset",
    });
    Forecast {
        hosts: nodes.iter().filter(|_| number_of(Stage::is_of_hosts) > 0).map(host).collect(),
        workloads: workloads.collect(),
        estimate_seconds: number_of(Stage::is_of_hosts) * host_stage
            + number_of(Stage::is_of_pods) * pod_stage
            + stages.len() as u64 * GATE_SECONDS,
        stages,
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
