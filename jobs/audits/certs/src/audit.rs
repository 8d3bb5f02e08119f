//! How the CLI runs this audit.

use anyhow::{Error, Result};
use keelwatch_audit::{About, Audit, Context, Input, NodeJobs, SharedSettings, Standalone, async_trait};
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{DataSchema, Outcome, certs::CertsData};

use crate::{CertsSettings, audit_offline};

#[async_trait(?Send)]
impl Audit for CertsSettings {
    fn about(&self) -> About {
        About {
            data: DataSchema::of::<CertsData>(),
            summary: "Expiry, and whether the certificates, keys and CAs fit together",
            heading: "Certificate audit",
            default_config: include_str!("../default-config.yaml"),
            cluster_rules: include_str!("../cluster-rules.yaml"),
            reads_files: true,
        }
    }

    fn node_jobs(&self) -> NodeJobs {
        if self.hosts == Some(true) { NodeJobs::ForFlag("--hosts") } else { NodeJobs::None }
    }

    async fn audit_cluster(
        &self,
        cluster: &Cluster,
        fleet: Option<&Fleet>,
        context: &Context,
    ) -> Result<Outcome> {
        let options = self.options(&context.shared);
        crate::audit_cluster(cluster, fleet, &options, &self.keystore_passwords()?, &context.progress)
            .await
            .map_err(Error::msg)
    }

    async fn audit_files(&self, files: &Input, is_named: bool, context: &Context) -> Result<Option<Outcome>> {
        let options = self.options(&context.shared);
        let (outcome, has_certificates) =
            audit_offline(files, &options, &self.keystore_passwords()?).await.map_err(Error::msg)?;
        Ok((is_named || has_certificates).then_some(outcome))
    }

    fn standalone(&self, is_named_alone: bool, shared: &SharedSettings) -> Option<Standalone> {
        (is_named_alone && self.has_only_endpoints(shared))
            .then_some(Standalone { flag: "--endpoint", default_name: "endpoints" })
    }

    async fn audit_standalone(&self, context: &Context) -> Result<Outcome> {
        let audited = audit_offline(&Input::default(), &self.options(&context.shared), &[]).await;
        Ok(audited.map_err(Error::msg)?.0)
    }
}
