//! Aggregated APIs, which take the API servers' word for who a user is because of the front-proxy CA.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::{
    api::{core::v1::Service, discovery::v1::EndpointSlice},
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use keelwatch_kube::{Cluster, Collection, Node, ObjectRef};
use keelwatch_rotation_driver::{Error, cannot};
use keelwatch_x509::Certificate;
use tokio::time::{Instant, sleep};

use super::{SignerActions, actions::SignerRotation, runbooks::Runbook};
use crate::{
    host::http::authority,
    hosts::all_answered,
    task::{Action, Extension, ExtensionAnswer},
};

/// Servers watch the ConfigMap, or poll it every minute.
const RELOAD_TIME: Duration = Duration::from_secs(75);

impl<R: Runbook> SignerActions<R> {
    pub(super) async fn require_extensions_to_follow(
        &self,
        rotation: &SignerRotation<'_, R>,
        alone: bool,
    ) -> Result<(), Error> {
        let new = rotation.credentials()?.to;
        let give_up = Instant::now() + RELOAD_TIME;
        loop {
            let problems =
                self.extension_problems(&rotation.current_nodes(self).await?, new.ca(), alone).await?;
            let described =
                Vec::from_iter(problems.iter().map(|(subject, reason)| format!("{subject} ({reason})")));
            match described.first() {
                None => return rotation.amend(|record| record.blockers.clear()),
                Some(_) if Instant::now() > give_up => return Err(self.stop_for(rotation, described).await),
                Some(first) => rotation.report_waiting(first),
            }
            sleep(Duration::from_secs(2)).await;
        }
    }

    /// Each as a subject and a reason. With no `new` CA, only the answers through the API servers are judged.
    pub(super) async fn extension_problems(
        &self,
        nodes: &[Node],
        new: Option<&Certificate>,
        alone: bool,
    ) -> Result<BTreeSet<(String, String)>, Error> {
        let extensions = self.extensions().await?;
        if extensions.is_empty() {
            return Ok(BTreeSet::new());
        }
        let reports =
            all_answered(self.client.send(nodes, Action::AskExtensions(extensions.clone())).await?)?;
        let on_each_host = reports.iter().flat_map(|(host, report)| {
            let answers = &report.outcome.extension_answers;
            extensions
                .iter()
                .filter_map(move |it| Some((it.subject.clone(), problem(it, host, answers, new, alone)?)))
        });
        Ok(on_each_host.collect())
    }

    pub(super) async fn extensions(&self) -> Result<Vec<Extension>, Error> {
        let cluster = self.client.cluster();
        let (services, _) = cluster
            .list::<APIService>(&Collection::all::<APIService>())
            .await
            .map_err(cannot("list APIServices"))?;
        let mut extensions = Vec::new();
        for APIService { metadata, spec, .. } in services {
            let subject = format!("apiservice/{}", metadata.name.unwrap_or_default());
            let spec = spec.unwrap_or_default();
            let Some(service) =
                spec.service.filter(|_| !self.client.options.exclusions.has_subject(&subject))
            else {
                continue;
            };
            let [namespace, name] = [service.namespace, service.name].map(Option::unwrap_or_default);
            extensions.push(Extension {
                subject,
                path: format!(
                    "/apis/{}/{}",
                    spec.group.unwrap_or_default(),
                    spec.version.unwrap_or_default()
                ),
                pods: ready_pods(cluster, &namespace, &name, service.port.unwrap_or(443)).await?,
            });
        }
        Ok(extensions)
    }
}

/// The name and address of each.
async fn ready_pods(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
    port: i32,
) -> Result<Vec<(String, String)>, Error> {
    let action = format!("read the endpoints of the Service {namespace}/{name}");
    let service = cluster
        .get::<Service>(&ObjectRef::namespaced::<Service>(namespace, name))
        .await
        .map_err(cannot(&action))?;
    let ports = service.and_then(|service| service.spec?.ports).unwrap_or_default();
    let port_name =
        ports.into_iter().find(|own| own.port == port).and_then(|own| own.name).unwrap_or_default();
    let selector = format!("kubernetes.io/service-name={name}");
    let slices = Collection::namespaced::<EndpointSlice>(namespace).with_labels(selector.as_str());
    let mut pods = Vec::new();
    for slice in cluster.list::<EndpointSlice>(&slices).await.map_err(cannot(&action))?.0 {
        let target =
            slice.ports.iter().flatten().find(|own| own.name.as_deref().unwrap_or_default() == port_name);
        let Some(target) = target.and_then(|own| u16::try_from(own.port?).ok()) else { continue };
        for endpoint in slice
            .endpoints
            .into_iter()
            .filter(|it| it.conditions.as_ref().and_then(|state| state.ready) != Some(false))
        {
            let Some(address) = endpoint.addresses.into_iter().next() else { continue };
            let address = authority((address, target));
            let pod = endpoint.target_ref.and_then(|pod| pod.name);
            pods.push((pod.map_or(address.clone(), |pod| format!("{namespace}/{pod}")), address));
        }
    }
    Ok(pods)
}

/// A pod that was not asked, or gave no clear answer, has shown nothing.
fn problem(
    extension: &Extension,
    host: &str,
    answers: &[ExtensionAnswer],
    new: Option<&Certificate>,
    alone: bool,
) -> Option<String> {
    let own = || answers.iter().filter(|answer| answer.subject == extension.subject);
    let through_api_server = own().find(|answer| answer.asked.is_none()).map(|answer| &answer.is_served);
    let of_pod = |(pod, _): &(String, String)| {
        let asked = || {
            own().filter_map(|answer| {
                Some((&answer.asked.as_ref().filter(|(name, _)| name == pod)?.1, &answer.is_served))
            })
        };
        let accepts_old = asked().any(|(ca, is_served)| Some(ca) != new && *is_served != Ok(false));
        match asked().find(|(ca, _)| Some(*ca) == new).map(|(_, is_served)| is_served) {
            None => Some(format!("its pod {pod} was not asked with a client of the new CA")),
            Some(Err(cause)) => Some(format!("its pod {pod} cannot be asked from {host}: {cause}")),
            Some(Ok(false)) => Some(format!("its pod {pod} does not accept the new CA: restart it")),
            Some(Ok(true)) => {
                (alone && accepts_old).then(|| format!("its pod {pod} still accepts the old CA: restart it"))
            }
        }
    };
    let of_pods = new.and_then(|_| match extension.pods.is_empty() {
        true => Some("its Service has no ready pod to ask".to_owned()),
        false => extension.pods.iter().find_map(of_pod),
    });
    of_pods.or_else(|| match through_api_server {
        Some(Ok(true)) => None,
        Some(Err(cause)) => Some(format!("it does not answer through the API server on {host}: {cause}")),
        _ => Some(format!("it refuses the API server on {host}")),
    })
}

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, Timestamp};
    use keelwatch_x509::{KeyType, PrivateKey, issue::Authority};

    use super::*;

    #[test]
    fn one_stale_or_silent_pod_is_named_although_the_api_answers() {
        let now = Timestamp::now();
        let ca = || {
            let key = PrivateKey::generate(KeyType::Ecdsa(256)).unwrap();
            Authority::create(&"CN=ca".parse().unwrap(), key, now, now + SignedDuration::from_hours(1))
                .unwrap()
                .certificate()
                .clone()
        };
        let [old, new] = [ca(), ca()];
        let extension = Extension {
            subject: "a".to_owned(),
            path: String::new(),
            pods: ["p1", "p2"].map(|pod| (pod.to_owned(), String::new())).into(),
        };
        let answer = |asked: Option<(&str, &Certificate)>, is_served| ExtensionAnswer {
            subject: "a".to_owned(),
            asked: asked.map(|(pod, ca)| (pod.to_owned(), ca.clone())),
            is_served,
        };
        let timeout = || Err("timed out".to_owned());
        for (through, to_new, to_old, alone, expected) in [
            (Ok(true), Some(Ok(true)), Ok(true), false, ""),
            (Ok(true), Some(Ok(true)), Ok(false), true, ""),
            (Ok(true), Some(Ok(false)), Ok(true), false, "p2 does not accept the new CA"),
            (Ok(true), Some(Ok(true)), Ok(true), true, "p2 still accepts the old CA"),
            (Ok(true), Some(Ok(true)), timeout(), true, "p2 still accepts the old CA"),
            (Ok(true), Some(timeout()), Ok(true), false, "p2 cannot be asked from cp1"),
            (Ok(true), None, Ok(true), false, "p2 was not asked"),
            (timeout(), Some(Ok(true)), Ok(true), false, "does not answer through the API server on cp1"),
        ] {
            let mut answers = vec![
                answer(None, through),
                answer(Some(("p1", &new)), Ok(true)),
                answer(Some(("p2", &old)), to_old),
            ];
            answers.extend(to_new.map(|is_served| answer(Some(("p2", &new)), is_served)));
            let found = problem(&extension, "cp1", &answers, Some(&new), alone).unwrap_or_default();
            assert!(
                found.contains(expected) && found.is_empty() == expected.is_empty(),
                "{found:?} for {expected:?}"
            );
        }
    }
}
