//! How the CLI runs this audit.

use anyhow::{Result, ensure};
use keelwatch_audit::{About, Audit, Context, Input, async_trait};
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{DataSchema, Outcome, mesh::MeshData};

use crate::MeshSettings;

#[async_trait(?Send)]
impl Audit for MeshSettings {
    fn about(&self) -> About {
        About {
            data: DataSchema::of::<MeshData>(),
            summary: "Linkerd's annotations, ports, Jobs and identity",
            heading: "Mesh audit",
            default_config: include_str!("../default-config.yaml"),
            cluster_rules: include_str!("../cluster-rules.yaml"),
            reads_files: true,
        }
    }

    async fn audit_cluster(
        &self,
        cluster: &Cluster,
        _fleet: Option<&Fleet>,
        context: &Context,
    ) -> Result<Outcome> {
        crate::audit_cluster(cluster, &self.options(&context.shared)).await
    }

    async fn audit_files(&self, files: &Input, is_named: bool, context: &Context) -> Result<Option<Outcome>> {
        let (outcome, has_input) = crate::audit_files(files, &self.options(&context.shared));
        ensure!(has_input || !is_named, "-f has no Kubernetes object for the mesh audit");
        Ok(has_input.then_some(outcome))
    }
}
