//! How the CLI runs this audit.

use anyhow::{Context as _, Result, anyhow, ensure};
use keelwatch_agent::Key;
use keelwatch_audit::{About, Audit, Context, Input, NodeJobs, SharedSettings, Standalone, async_trait};
use keelwatch_input::files::read_text;
use keelwatch_kube::Cluster;
use keelwatch_node_jobs::Fleet;
use keelwatch_results::{DataSchema, Outcome, network::NetworkData};

use crate::{NetworkSettings, Peer, audit_peers, manifests, parse_peers};

#[async_trait(?Send)]
impl Audit for NetworkSettings {
    fn about(&self) -> About {
        About {
            data: DataSchema::of::<NetworkData>(),
            summary: "Connectivity between all nodes and pods, and to the API server and DNS",
            heading: "Network audit",
            default_config: include_str!("../default-config.yaml"),
            cluster_rules: include_str!("../cluster-rules.yaml"),
            reads_files: true,
        }
    }

    fn node_jobs(&self) -> NodeJobs {
        NodeJobs::Always
    }

    fn check_settings(&self, shared: &SharedSettings) -> Result<()> {
        self.options(shared).map(drop)
    }

    async fn audit_cluster(
        &self,
        cluster: &Cluster,
        fleet: Option<&Fleet>,
        context: &Context,
    ) -> Result<Outcome> {
        let fleet = fleet.context("the network audit needs agents on the nodes")?;
        Ok(crate::audit_cluster(cluster, fleet, &self.options(&context.shared)?, &context.progress).await?)
    }

    async fn audit_files(&self, files: &Input, is_named: bool, context: &Context) -> Result<Option<Outcome>> {
        let audit = manifests::audit(files, context.shared.namespace.as_deref().unwrap_or("default"));
        ensure!(audit.has_input || !is_named, "-f has no Kubernetes object for the network audit");
        Ok((is_named || audit.is_relevant).then_some(audit.outcome))
    }

    fn standalone(&self, _is_named_alone: bool, _shared: &SharedSettings) -> Option<Standalone> {
        self.peers.is_some().then_some(Standalone { flag: "--peers", default_name: "hosts" })
    }

    async fn audit_standalone(&self, Context { shared, progress }: &Context) -> Result<Outcome> {
        let options = self.options(shared)?;
        let (peers, key) = self.read_peers(shared)?.context("name the hosts with --peers")?;
        Ok(audit_peers(&peers, &key, &options, progress).await)
    }
}

impl NetworkSettings {
    /// Returns the hosts of `--peers`, and the key of their agents.
    pub fn read_peers(&self, shared: &SharedSettings) -> Result<Option<(Vec<Peer>, Key)>> {
        let Some(file) = &self.peers else { return Ok(None) };
        let peers = parse_peers(&read_text(file)?, shared.agent_port)
            .map_err(|problem| anyhow!("{}:{problem}", file.display()))?;
        Ok(Some((peers, Key::read(shared.agent_token_file.as_deref())?)))
    }
}
