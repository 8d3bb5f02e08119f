//! `mesh restart`: chooses workloads, and restarts them one at a time.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use keelwatch_kube::{Cluster, ObjectRef};
use keelwatch_results::mesh::MeshData;
use keelwatch_workloads::{Exclusions, RestartRequest, WorkloadSnapshot};
use serde::{Deserialize, Serialize, Serializer, de::IgnoredAny};
use tokio::time::sleep;

use crate::{Options, audit_cluster, objects::UNREADABLE};

#[derive(Serialize)]
pub struct WorkloadRestart {
    pub subject: String,
    pub state: RestartState,
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RestartState {
    Planned,
    Restarted,
    Failed,
    Blocked,
}

impl RestartState {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Planned => "planned",
            Self::Restarted => "restarted",
            Self::Failed => "failed",
            Self::Blocked => "blocked",
        }
    }
}

impl Serialize for RestartState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

/// An empty `namespaces` means all namespaces. With `only_stale`, an audit with those options selects the
/// workloads.
pub async fn plan(
    cluster: &Cluster,
    namespaces: &[String],
    only_stale: Option<&Options>,
) -> Result<Vec<WorkloadRestart>> {
    for name in namespaces {
        let namespace = cluster.get::<IgnoredAny>(&ObjectRef::cluster_scoped::<Namespace>(name)).await?;
        ensure!(namespace.is_some(), "there is no namespace {name}");
    }
    let stale = match only_stale {
        Some(options) => Some(stale_workloads(cluster, options).await?),
        None => None,
    };
    let only_namespace = if let [only] = namespaces { Some(only.as_str()) } else { None };
    let snapshot = WorkloadSnapshot::read(cluster, only_namespace).await?;
    let mut due = snapshot.due(&Exclusions::default(), |pod| {
        let (kind, name) = pod.owner.clone().unwrap_or(("pod".to_owned(), pod.name.clone()));
        let subject = format!("{kind}/{}/{name}", pod.namespace);
        let is_chosen = stale.as_ref().map_or(kind != "job", |stale| stale.contains(&subject));
        is_chosen && !pod.is_terminating && (namespaces.is_empty() || namespaces.contains(&pod.namespace))
    });
    // Every other proxy gets its certificate from the identity service, and its anchors from the injector.
    due.restarts.sort_by_key(|restart| {
        let component = restart.pods[0].labels.get("linkerd.io/control-plane-component");
        (component.is_none(), component.is_none_or(|name| name != "identity"))
    });
    let planned = due.restarts.iter().map(|restart| WorkloadRestart {
        subject: restart.workload.subject(),
        state: RestartState::Planned,
        detail: format!("by {}", restart.method.as_str()),
    });
    let blocked = due.blockers.iter().map(|blocker| WorkloadRestart {
        subject: blocker.subject.clone(),
        state: RestartState::Blocked,
        detail: blocker.reason.clone(),
    });
    Ok(planned.chain(blocked).collect())
}

/// It stops at the first failure, because whatever broke that workload is likely to break the next.
pub async fn execute(
    cluster: &Cluster,
    plan: &mut [WorkloadRestart],
    timeout: Duration,
    progress: &dyn Fn(&str),
) -> Result<()> {
    let cutoff = cluster.date().await?.unwrap_or(Timestamp::now());
    // A pod created in the same second as the cutoff would count as old.
    sleep(Duration::from_secs(1)).await;
    for workload in plan.iter_mut().filter(|workload| workload.state == RestartState::Planned) {
        progress(&format!("Restarting {}", workload.subject));
        let request = RestartRequest {
            subject: &workload.subject,
            exclusions: &Exclusions::default(),
            is_due: &|_, pod| pod.created <= cutoff,
            timeout,
            report: &|_| {},
        };
        if let Err(cause) = request.run(cluster).await {
            workload.state = RestartState::Failed;
            workload.detail = cause.to_string();
            break;
        }
        workload.state = RestartState::Restarted;
    }
    Ok(())
}

async fn stale_workloads(cluster: &Cluster, options: &Options) -> Result<Vec<String>> {
    let outcome = audit_cluster(cluster, options).await?;
    if let Some(unread) = outcome.findings.iter().find(|finding| finding.code == UNREADABLE) {
        bail!("cannot find out which workloads are stale: {}", unread.message);
    }
    let workloads = MeshData::deserialize(&outcome.data)?.workloads.into_iter();
    Ok(workloads.filter(|workload| workload.stale).map(|workload| workload.subject).collect())
}
