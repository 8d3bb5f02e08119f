//! How the CLI runs this audit.

use anyhow::Result;
use keelwatch_audit::{About, Audit, Context, NodeJobs, async_trait};
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{DataSchema, Outcome, clock::ClockData};

use crate::ClockSettings;

#[async_trait(?Send)]
impl Audit for ClockSettings {
    fn about(&self) -> About {
        About {
            data: DataSchema::of::<ClockData>(),
            summary: "The clocks of the nodes, the API server and this machine",
            heading: "Clock audit",
            default_config: include_str!("../default-config.yaml"),
            cluster_rules: include_str!("../cluster-rules.yaml"),
            reads_files: false,
        }
    }

    fn node_jobs(&self) -> NodeJobs {
        if self.agents == Some(true) { NodeJobs::ForFlag("--agents") } else { NodeJobs::None }
    }

    async fn audit_cluster(
        &self,
        cluster: &Cluster,
        fleet: Option<&Fleet>,
        context: &Context,
    ) -> Result<Outcome> {
        Ok(crate::audit_cluster(cluster, fleet, &self.options(&context.shared), &context.progress).await?)
    }
}
