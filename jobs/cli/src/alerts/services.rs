//! Finds a receiver that is a Service through the API, so that it is reached without the cluster's DNS.

use std::{cell::RefCell, collections::HashMap, net::IpAddr, time::Duration};

use k8s_openapi::api::{core::v1::Service, discovery::v1::EndpointSlice};
use keelwatch_kube::{Cluster, Collection, ObjectRef};
use tokio::{net::lookup_host, time::timeout};

const LOOKUP_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct ServiceAddresses {
    cluster: Option<Cluster>,
    /// The last answer for each name, for when the API server is down too.
    known: RefCell<HashMap<String, Vec<IpAddr>>>,
}

#[derive(Debug, PartialEq)]
struct ServiceName<'a> {
    /// The host name of one pod of a headless Service.
    pod: Option<&'a str>,
    service: &'a str,
    namespace: Option<&'a str>,
}

impl ServiceAddresses {
    /// A Service's address is of use only in a pod.
    pub fn in_cluster(cluster: Option<&Cluster>) -> Self {
        Self { cluster: cluster.filter(|cluster| cluster.context().is_none()).cloned(), ..Self::default() }
    }

    /// Returns `None` for a name that is left to DNS.
    pub async fn of(&self, host: &str) -> Option<Vec<IpAddr>> {
        let (cluster, name) = self.cluster.as_ref().zip(ServiceName::parse(host))?;
        if let Ok(Some(addresses)) = timeout(LOOKUP_TIME, look_up(cluster, name)).await {
            self.known.borrow_mut().insert(host.to_owned(), addresses);
        }
        self.known.borrow().get(host).cloned()
    }
}

impl<'a> ServiceName<'a> {
    fn parse(host: &'a str) -> Option<Self> {
        let labels: Vec<_> = host.split('.').collect();
        let (pod, service, namespace) = match labels[..] {
            [service] if !service.is_empty() => (None, service, None),
            [service, namespace] | [service, namespace, "svc", ..] => (None, service, Some(namespace)),
            [pod, service, namespace, "svc", ..] => (Some(pod), service, Some(namespace)),
            _ => return None,
        };
        Some(Self { pod, service, namespace })
    }
}

async fn look_up(
    cluster: &Cluster,
    ServiceName { pod, service, namespace }: ServiceName<'_>,
) -> Option<Vec<IpAddr>> {
    let namespace = namespace.unwrap_or(cluster.namespace());
    let spec =
        cluster.get::<Service>(&ObjectRef::namespaced::<Service>(namespace, service)).await.ok()??.spec?;
    if let Some(name) = spec.external_name {
        return Some(lookup_host((name, 0)).await.ok()?.map(|address| address.ip()).collect());
    }
    if let Some(address) = spec.cluster_ip.and_then(|ip| ip.parse().ok()) {
        return Some(vec![address]);
    }
    let selector = format!("kubernetes.io/service-name={service}");
    let slices = Collection::namespaced::<EndpointSlice>(namespace).with_labels(selector.as_str());
    let endpoints =
        cluster.list::<EndpointSlice>(&slices).await.ok()?.0.into_iter().flat_map(|slice| slice.endpoints);
    let ready =
        endpoints.filter(|it| it.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false));
    let wanted = ready.filter(|endpoint| pod.is_none() || endpoint.hostname.as_deref() == pod);
    let addresses: Vec<_> =
        wanted.flat_map(|endpoint| endpoint.addresses).filter_map(|ip| ip.parse().ok()).collect();
    (!addresses.is_empty()).then_some(addresses)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_a_services_name_is_recognised() {
        let name = |pod, namespace| Some(ServiceName { pod, service: "am", namespace });
        assert_eq!(ServiceName::parse("am"), name(None, None));
        for host in ["am.mon", "am.mon.svc", "am.mon.svc.cluster.local."] {
            assert_eq!(ServiceName::parse(host), name(None, Some("mon")));
        }
        assert_eq!(ServiceName::parse("am-0.am.mon.svc"), name(Some("am-0"), Some("mon")));
        assert_eq!([ServiceName::parse("hooks.slack.com"), ServiceName::parse("")], [None, None]);
    }
}
