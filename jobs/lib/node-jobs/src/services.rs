//! The Services that agents probe: the API server's, and one made for the run.

use std::net::{IpAddr, SocketAddr};

use async_recursion::async_recursion as boxed;
use k8s_openapi::api::{
    core::v1::{ConfigMap, Service},
    discovery::v1::EndpointSlice,
};
use keelwatch_agent::protocol::Https;
use keelwatch_kube::{Collection, ObjectRef, RUN_LABEL};
use keelwatch_results::network::Network;
use serde_json::json;

use crate::{Error, Fleet, cannot, pod::IN_SERVICE_LABEL};

#[derive(Debug, Clone)]
pub struct KubernetesService {
    pub address: SocketAddr,
    pub ca_pem: String,
}

#[derive(Debug, Clone)]
pub struct Backend {
    pub address: SocketAddr,
    pub node: Option<String>,
    /// `NAMESPACE/NAME`, if the backend is a pod.
    pub pod: Option<String>,
}

impl KubernetesService {
    /// Uses the IP address, so that the request does not depend on DNS. Agents have no token, so 401 and 403
    /// are accepted too.
    pub fn request(&self) -> Https {
        Https {
            host: self.address.ip().to_string(),
            port: self.address.port(),
            path: "/version".to_owned(),
            server_name: Some("kubernetes.default.svc".to_owned()),
            verify: true,
            ca_pem: Some(self.ca_pem.clone()),
            statuses: vec![200, 401, 403],
        }
    }
}

impl Fleet {
    /// Makes a Service in front of the agents, which is deleted with them, and returns its addresses.
    #[boxed(?Send)]
    pub async fn expose(&self) -> Result<Vec<SocketAddr>, Error> {
        let name = format!("keelwatch-agents-{}", self.run);
        let Some(owner) = self.owner_of(Network::Pod) else { return Ok(Vec::new()) };
        let service = json!({
            "apiVersion": "v1", "kind": "Service",
            "metadata": {"name": name, "labels": {RUN_LABEL: self.run}, "ownerReferences": [owner.reference()]},
            "spec": {
                "selector": {RUN_LABEL: self.run, IN_SERVICE_LABEL: "true"},
                "ports": [{"port": self.options.port}],
                "ipFamilyPolicy": "PreferDualStack",
            },
        });
        let services = Collection::namespaced::<Service>(&self.options.namespace);
        let created = self
            .cluster
            .create(&services, &name, &service)
            .await
            .map_err(cannot("create a Service", &self.jobs))?;
        Ok(addresses(created))
    }

    #[boxed(?Send)]
    pub async fn kubernetes_service(&self) -> Result<KubernetesService, String> {
        let root_ca = ObjectRef::namespaced::<ConfigMap>(&self.options.namespace, "kube-root-ca.crt");
        let kubernetes = ObjectRef::namespaced::<Service>("default", "kubernetes");
        let (service, ca) = tokio::try_join!(
            self.cluster.get::<Service>(&kubernetes),
            self.cluster.get::<ConfigMap>(&root_ca),
        )
        .map_err(|error| error.to_string())?;
        Ok(KubernetesService {
            address: service
                .and_then(|service| addresses(service).first().copied())
                .ok_or("there is no Service default/kubernetes")?,
            ca_pem: ca
                .and_then(|ca| ca.data?.remove("ca.crt"))
                .ok_or("there is no ConfigMap kube-root-ca.crt")?,
        })
    }

    /// Returns a Service's ready backends, or `None` if they cannot be read or there is no such Service.
    #[boxed(?Send)]
    pub async fn backends(&self, namespace: &str, service: &str) -> Option<Vec<Backend>> {
        let selector = format!("kubernetes.io/service-name={service}");
        let slices = Collection::namespaced::<EndpointSlice>(namespace).with_labels(selector.as_str());
        let listed = self.cluster.list::<EndpointSlice>(&slices).await;
        let (slices, _) =
            listed.inspect_err(|error| tracing::debug!("no backends for {service}: {error}")).ok()?;
        (!slices.is_empty()).then(|| slices.into_iter().flat_map(ready_backends).collect())
    }
}

fn ready_backends(slice: EndpointSlice) -> impl Iterator<Item = Backend> {
    // DNS has TCP ports too, one of them for metrics.
    let port = slice.ports.into_iter().flatten().min_by_key(|port| port.protocol.as_deref() != Some("UDP"));
    let port = port.and_then(|port| u16::try_from(port.port?).ok()).unwrap_or(0);
    let ready = slice
        .endpoints
        .into_iter()
        .filter(|endpoint| endpoint.conditions.as_ref().and_then(|c| c.ready) != Some(false));
    ready.filter_map(move |endpoint| {
        Some(Backend {
            address: SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, port),
            node: endpoint.node_name,
            pod: endpoint.target_ref.and_then(|pod| Some(format!("{}/{}", pod.namespace?, pod.name?))),
        })
    })
}

fn addresses(service: Service) -> Vec<SocketAddr> {
    let spec = service.spec.unwrap_or_default();
    let port = spec.ports.into_iter().flatten().find_map(|port| u16::try_from(port.port).ok());
    let ips = spec.cluster_ips.into_iter().flatten().filter_map(|ip| ip.parse::<IpAddr>().ok());
    ips.filter_map(|ip| Some(SocketAddr::new(ip, port?))).collect()
}
