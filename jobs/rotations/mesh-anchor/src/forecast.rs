//! `rotate plan mesh-anchor`.

use jiff::Timestamp;
use keelwatch_results::{
    Finding, Outcome, Severity,
    rotation::{Forecast, NotChecked, PlannedBlocker, RotationData, RotationState, WorkloadForecast},
    text::some_of,
};
use keelwatch_rotation_driver::{
    CLUSTER, Error, Kind, Plans, Record, Request, RotationStore, Stage, Targets, status,
};
use keelwatch_workloads::{Restart, WorkloadSnapshot};

use crate::{
    MeshAnchor, MeshAnchorActions, MeshStage, preflight,
    proxies::{is_control_plane, is_identity},
    runbook::Anchors,
};

const POD_SECONDS: u64 = 15;
const STAGE_SECONDS: u64 = 5;

impl Plans<MeshAnchor> for MeshAnchorActions {
    async fn forecast(
        &self,
        store: &RotationStore,
        record: Option<&Record<MeshAnchor>>,
        request: &Request<MeshAnchor>,
        _with_hosts: bool,
    ) -> Result<Outcome, Error> {
        let now = Timestamp::now() + self.cluster.clock_correction().await;
        let anchors = match record {
            Some(record) => record.credentials.clone(),
            None => self.at_the_start(store, now).await?,
        };
        let problems = if record.is_none() { self.health_problems(&anchors).await? } else { Vec::new() };
        let snapshot = self.snapshot(None).await?;
        let stages =
            Vec::from_iter(Stage::<MeshAnchor>::between(record.map(|record| record.done), request.until));
        let restarting =
            Vec::from_iter(stages.iter().filter(|it| it.targets == Targets::Workloads).map(|it| it.name));
        let due = snapshot.due(&self.options.exclusions, |pod| pod.proxy.is_some());
        let mut workloads =
            Vec::from_iter(due.restarts.iter().map(|restart| planned(restart, &restarting, &anchors)));
        workloads.retain(|workload| workload.restarts > 0);
        let pod_restarts: usize =
            workloads.iter().map(|workload| workload.replicas * workload.restarts).sum();
        let blockers = preflight::blockers(&snapshot, &self.options.exclusions)
            .into_iter()
            .filter(|_| !anchors.issuer_only);
        let plan = Forecast {
            stages: stages.iter().map(|stage| stage.name.to_string()).collect(),
            estimate_seconds: stages.len() as u64 * STAGE_SECONDS + (pod_restarts / request.parallel_workloads) as u64 * POD_SECONDS,
            blockers: blockers
                .map(|it| PlannedBlocker { subject: it.subject, reason: it.reason, blocks: MeshStage::UpdateIssuer.to_string() })
                .collect(),
            not_checked: vec![NotChecked {
                what: "Proxies outside Kubernetes that have no ExternalWorkload, and clusters that link to this one without an exported Service".to_owned(),
                why: "they cannot be seen from here".to_owned(),
            }],
            workloads,
            ..Forecast::default()
        };
        let mut data = record.map_or_else(RotationData::default, status::data);
        data.advice.extend(self.advice(&anchors, &snapshot).await?);
        let from =
            anchors.from.issuer.as_ref().filter(|_| anchors.issuer_only).unwrap_or(&anchors.from.anchor);
        data.from_name = Some(from.name_and_expiry());
        let data = RotationData {
            kind: Some(MeshAnchor::NAME.to_owned()),
            state: RotationState::Planned,
            plan: Some(plan),
            ..data
        };
        let remedy = "Fix it, or exclude those pods. `--force` starts the rotation anyway.";
        let preflight = (!problems.is_empty()).then(|| {
            Finding::new("rotation.preflight", Severity::Fail, CLUSTER, problems.join("; "), remedy)
        });
        Ok(status::envelope(&data, preflight.into_iter().collect(), now))
    }
}

impl MeshAnchorActions {
    async fn advice(&self, anchors: &Anchors, snapshot: &WorkloadSnapshot) -> Result<Vec<String>, Error> {
        let install = self.install();
        let mut advice = Vec::new();
        let pauses = |what: &str, owner: crate::install::Owner| {
            format!("{} owns {what}, so the rotation pauses for you to change it there.", owner.name())
        };
        advice.extend(anchors.was_down.then(|| {
            "The issuer or its anchor has expired, so the mesh is already down. Both are replaced at once, and each pod restarts once.".to_owned()
        }));
        advice.extend(install.issuer().await?.owner.map(|owner| pauses("the issuer", owner)));
        if anchors.issuer_only {
            return Ok(advice);
        }
        advice.extend(install.trust_roots().await?.owner.map(|owner| pauses("the bundle", owner)));
        advice.extend(install.signer().await?.owner.map(|owner| pauses("the anchor's Secret", owner)));
        let by_hand = snapshot.workloads.iter().filter(|workload| workload.written_anchors.is_some());
        let by_hand = Vec::from_iter(by_hand.map(|workload| workload.subject()));
        advice.extend((!by_hand.is_empty()).then(|| {
            format!("These have the anchors written into their templates, so you must inject them again each time the bundle changes: {}.", some_of(&by_hand))
        }));
        let links = install.links().await?;
        advice.extend((!links.is_empty()).then(|| {
            format!("The rotation pauses twice for linked clusters and machines: {}.", some_of(&links))
        }));
        let excluded = snapshot
            .pods
            .iter()
            .filter(|pod| pod.proxy.is_some() && !pod.is_finished && self.options.exclusions.has(pod, None));
        let excluded = Vec::from_iter(excluded.map(|pod| pod.subject()));
        advice.extend((!excluded.is_empty()).then(|| {
            format!("These are excluded, and are cut off from the mesh unless you restart them in each stage of pods: {}.", some_of(&excluded))
        }));
        Ok(advice)
    }
}

/// The count is the most that it can be. A proxy that renews its certificate in time is spared one restart.
fn planned(restart: &Restart, stages: &[MeshStage], anchors: &Anchors) -> WorkloadForecast {
    let pod = restart.pods[0];
    let own = stages.iter().filter(|stage| stage.is_of_control_plane() == is_control_plane(pod));
    let restarts = match () {
        _ if anchors.was_down => own.filter(|stage| **stage <= MeshStage::PodsTrustBothCas).count(),
        _ if anchors.issuer_only => {
            own.filter(|stage| **stage == MeshStage::ControlPlaneUpdateCerts && is_identity(pod)).count()
        }
        _ => own.count(),
    };
    WorkloadForecast {
        subject: restart.workload.subject(),
        replicas: restart.pods.len(),
        method: restart.method.as_str().to_owned(),
        one_replica: restart.pods.len() == 1 && restart.workload.kind != "daemonset",
        restarts,
    }
}
