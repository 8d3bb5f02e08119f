//! Settings taken from an installed chart, so that an audit from a laptop runs the agents that its CronJobs do.

use k8s_openapi::api::core::v1::ConfigMap;
use keelwatch_kube::{Cluster, Collection};

use super::{Settings, file};

const USUAL_NAMESPACE: &str = "keelwatch";
const SELECTOR: &str = "app.kubernetes.io/name=keelwatch,app.kubernetes.io/component=config";

impl Settings {
    pub fn chart_namespace(&self) -> String {
        self.namespace.as_ref().map_or(USUAL_NAMESPACE.to_owned(), |name| name.to_string())
    }

    /// Only one namespace is asked: whoever could plant a config in any would choose what runs on the nodes.
    pub async fn installed(&self, cluster: &Cluster) -> Option<Self> {
        read(cluster, &self.chart_namespace()).await
    }

    pub async fn with_installed_image(&self, cluster: &Cluster) -> Self {
        let namespace = self.chart_namespace();
        let mut settings = self.clone();
        if let Some(installed) = self.installed(cluster).await {
            tracing::info!(
                "Using the image and the agents' settings of the chart in the namespace {namespace}"
            );
            settings.image = installed.image;
            settings.agents = settings.agents.or(installed.agents);
            settings.network.host_network = settings.network.host_network.or(installed.network.host_network);
            settings.network.isolated = settings.network.isolated.or(installed.network.isolated);
        }
        settings
    }
}

async fn read(cluster: &Cluster, namespace: &str) -> Option<Settings> {
    let listed = cluster
        .list::<ConfigMap>(&Collection::namespaced::<ConfigMap>(namespace).with_labels(SELECTOR))
        .await;
    let (maps, _) = listed.inspect_err(|error| tracing::debug!("no chart is found: {error}")).ok()?;
    let text = maps.into_iter().next()?.data?.remove("config.yaml")?;
    file::parse(&text)
        .inspect_err(|problem| tracing::warn!("The installed chart's config.yaml{problem}"))
        .ok()
}
