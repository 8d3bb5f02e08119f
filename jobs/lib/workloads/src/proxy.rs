//! The facts about a pod's Linkerd proxy.

use k8s_openapi::api::core::v1::{Container, PodSpec};
use keelwatch_x509::Bundle;

const CONTAINER: &str = "linkerd-proxy";
const DEFAULT_ADMIN_PORT: u16 = 4191;

#[derive(Debug, Clone, Default)]
pub struct Proxy {
    /// The SHA-256 of each trust anchor. It is `None` if they come from the ConfigMap, as in the control plane.
    pub anchors: Option<Vec<String>>,
    /// The name in its certificate.
    pub identity: String,
    pub admin_port: u16,
}

impl Proxy {
    pub(crate) fn of(spec: &PodSpec, namespace: &str) -> Option<Self> {
        let proxy =
            spec.init_containers.iter().flatten().chain(&spec.containers).find(|it| it.name == CONTAINER)?;
        let fingerprints = |pem: &str| {
            Bundle::read(pem.as_bytes()).unwrap_or_default().iter().map(|it| it.sha256.clone()).collect()
        };
        let admin = proxy.ports.iter().flatten().find(|port| port.name.as_deref() == Some("linkerd-admin"));
        let name = variable(proxy, "LINKERD2_PROXY_IDENTITY_LOCAL_NAME").unwrap_or_default();
        let parts = [
            ("$(_pod_sa)", Some(spec.service_account_name.as_deref().unwrap_or("default"))),
            ("$(_pod_ns)", Some(namespace)),
            ("$(_l5d_ns)", variable(proxy, "_l5d_ns")),
            ("$(_l5d_trustdomain)", variable(proxy, "_l5d_trustdomain")),
        ];
        Some(Self {
            anchors: variable(proxy, "LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS").map(fingerprints),
            identity: parts
                .iter()
                .fold(name.to_owned(), |name, (part, value)| name.replace(part, value.unwrap_or_default())),
            admin_port: admin
                .and_then(|port| port.container_port.try_into().ok())
                .unwrap_or(DEFAULT_ADMIN_PORT),
        })
    }
}

fn variable<'a>(container: &'a Container, name: &str) -> Option<&'a str> {
    container.env.iter().flatten().find(|variable| variable.name == name)?.value.as_deref()
}
