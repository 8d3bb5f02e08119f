//! What a check learns from the live cluster. It only reads, and none of it can fail a pull request.

use anyhow::Result;
use clap::Parser;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
use keelwatch_audit::NodeJobs;
use keelwatch_kube::{Cluster, Collection, ObjectRef};
use keelwatch_results::{Name, Run};
use serde_json::json;

use super::{Advice, sides::AuditedSide};
use crate::{
    commands::rotate::{self, RotateCommand},
    logging,
    settings::{self, Settings},
    storage::Storage,
};

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Preview {
    #[command(subcommand)]
    command: RotateCommand,

    #[arg(long, global = true)]
    namespace: Option<keelwatch_input::ObjectName>,
}

/// A chart seldom renders its namespace or Linkerd's settings, and both decide who is meshed.
pub async fn context(settings: &Settings) -> Result<(Cluster, String)> {
    logging::progress("Reading the cluster's namespaces");
    let cluster = settings.connect().await?;
    let (namespaces, _) = cluster.list::<Namespace>(&Collection::all::<Namespace>()).await?;
    let linkerd = ObjectRef::namespaced::<ConfigMap>(&settings.shared().linkerd_namespace, "linkerd-config");
    let linkerd = cluster.get::<ConfigMap>(&linkerd).await?;
    let objects = namespaces.iter().map(|it| json!(it)).chain(linkerd.iter().map(|it| json!(it)));
    Ok((cluster, objects.map(|object| format!("---\n{object}\n")).collect()))
}

impl Advice {
    /// `settings` name the cluster.
    pub(super) async fn add_live(
        &mut self,
        cluster: &Cluster,
        [base, head]: [&AuditedSide; 2],
        settings: &Settings,
        storage: &Storage,
    ) {
        let only_reading = json!({"noStore": true, "clock": {"quick": true, "agents": false}, "certs": {"hosts": false, "secrets": false}});
        let Some(only_reading) = self.note("live", settings::from_chart(&only_reading)) else { return };
        let settings = &only_reading.or(settings.clone());
        let Some(name) = self.note("live", settings.cluster_name(cluster)) else { return };
        for audit in settings.audits().into_iter().filter(|audit| audit.node_jobs() == NodeJobs::None) {
            let audited = audit.audit_cluster(cluster, None, &settings.audit_context()).await;
            let outcome = self.note(&format!("live/{}", audit.about().name()), audited);
            self.runs.extend(outcome.map(|outcome| Run::new(name.clone(), None, outcome, 0)));
        }
        let rotation_of = |side: &AuditedSide| {
            let own = side
                .releases
                .iter()
                .filter(|release| release.cluster().map(Name::resembling).as_ref() == Some(&name));
            own.filter_map(|release| release.rotation.clone()).next()
        };
        if let Some(job) = rotation_of(head).filter(|job| Some(job) != rotation_of(base).as_ref()) {
            let previewed = self.note("rotation", preview(job.preview(), settings, storage).await);
            self.runs.extend(previewed.into_iter().flatten());
        }
    }
}

async fn preview(arguments: Vec<String>, settings: &Settings, storage: &Storage) -> Result<Vec<Run>> {
    let Preview { command, namespace } = Preview::try_parse_from(arguments)?;
    rotate::preview(
        &command,
        &Settings { namespace: namespace.map(keelwatch_input::Parsed), ..settings.clone() },
        storage,
    )
    .await
}
