//! How the CLI runs this audit.

use anyhow::{Error, Result};
use keelwatch_audit::{About, Audit, Context, NodeJobs, SharedSettings, Standalone, async_trait};
use keelwatch_input::Source;
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{DataSchema, Finding, Outcome, certs::CertsData};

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
        crate::audit_cluster(cluster, fleet, &self.options(&context.shared), &context.progress)
            .await
            .map_err(Error::msg)
    }

    async fn audit_files(
        &self,
        files: &[Source],
        is_named: bool,
        context: &Context,
    ) -> Result<Option<Outcome>> {
        let outcome = audit_offline(files, &self.options(&context.shared)).await.map_err(Error::msg)?;
        let found_something = outcome.trouble.is_none() || outcome.findings.iter().any(is_about_an_object);
        Ok((is_named || found_something).then_some(outcome))
    }

    fn standalone(&self, is_named_alone: bool, shared: &SharedSettings) -> Option<Standalone> {
        (is_named_alone && self.has_only_endpoints(shared))
            .then_some(Standalone { flag: "--endpoint", default_name: "endpoints" })
    }

    async fn audit_standalone(&self, context: &Context) -> Result<Outcome> {
        audit_offline(&[], &self.options(&context.shared)).await.map_err(Error::msg)
    }
}

/// The other findings are about files that held nothing this audit could read.
fn is_about_an_object(finding: &Finding) -> bool {
    !finding.subject.starts_with("file/") && finding.subject != "source/files"
}
