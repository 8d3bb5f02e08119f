//! Checks that the API server would trust the certificate with which a webhook or an aggregated API is served.

use std::collections::HashMap;

use keelwatch_results::{Finding, Severity};

use crate::observation::{CertLocation, CertSource};

/// The serving Secret is the one in the Service's namespace whose certificate is for that Service's name.
pub fn wrong_ca_bundles(cert_sources: &[CertSource]) -> Vec<Finding> {
    let clients =
        Vec::from_iter(cert_sources.iter().filter_map(|it| Some((it, it.trusts_service.as_deref()?))));
    let mut serving: HashMap<&str, Vec<&CertSource>> =
        clients.iter().map(|(_, name)| (*name, Vec::new())).collect();
    for secret in
        cert_sources.iter().filter(|it| !clients.is_empty() && it.place.subject.starts_with("secret/"))
    {
        let Some(leaf) = secret.leaf() else { continue };
        let names = leaf.sans.iter().filter_map(|san| san.strip_prefix("DNS:"));
        for name in names.chain(leaf.subject.values("CN")) {
            let add_to = |service: &str, all: &mut Vec<_>| {
                all.extend(is_in_namespace_of(secret, service).then_some(secret));
            };
            match name.strip_prefix("*.") {
                None => serving.get_mut(name).into_iter().for_each(|all| add_to(name, all)),
                Some(domain) => serving
                    .iter_mut()
                    .filter(|(service, _)| service.split_once('.').is_some_and(|(_, own)| own == domain))
                    .for_each(|(service, all)| add_to(service, all)),
            }
        }
    }
    let finding = |(client, service): &(&CertSource, &str)| {
        let nearest = serving[service].iter().map(|it| nearness(&it.place, &client.place)).max()?;
        let secrets = Vec::from_iter(
            serving[service].iter().filter(|it| nearness(&it.place, &client.place) == nearest),
        );
        let cas = client.bundle();
        let rejected = secrets.iter().find(|it| !it.is_verified_by(&cas))?;
        let problem = format!(
            "{} holds {}, which did not sign {}",
            client.place,
            cas.labels(),
            rejected.certificates[0].label()
        );
        let secret = &rejected.place.subject;
        let Some(verified) = secrets.iter().find(|it| it.is_verified_by(&cas)) else {
            let message =
                format!("{problem}, with which {secret} serves {service}. So the API server cannot call it");
            let remedy = "Put the CA of that Secret in the caBundle, or issue both again together, and restart the \
                 server. Helm charts that generate them do so at every render.";
            return Some(client.place.finding("certs.chain", Severity::Fail, message, remedy));
        };
        let message = format!(
            "{problem} in {secret}, but did sign the certificate in {}. Either may be serving {service}",
            verified.place
        );
        let remedy = "See which Secret the server mounts, and delete the other. If it mounts the one that is not \
             signed, put that Secret's CA in the caBundle.";
        // A Secret may keep its previous certificate under another key.
        (verified.place.subject != *secret)
            .then(|| client.place.finding("certs.chain", Severity::Unknown, message, remedy))
    };
    clients.iter().filter_map(finding).collect()
}

/// A Secret in a manifest may name no namespace.
fn is_in_namespace_of(secret: &CertSource, service: &str) -> bool {
    match Vec::from_iter(secret.place.subject.split('/'))[..] {
        [_, namespace, _] => service.split('.').nth(1) == Some(namespace),
        _ => true,
    }
}

/// A repo may have the same Secret for each environment. The right one shares the most of its path.
fn nearness(one: &CertLocation, other: &CertLocation) -> usize {
    let (Some(one), Some(other)) = (&one.location, &other.location) else { return 0 };
    one.file.split('/').zip(other.file.split('/')).filter(|(ours, theirs)| ours == theirs).count()
}
