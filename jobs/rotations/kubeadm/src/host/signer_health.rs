//! Whether the running servers trust and use what the host's files say, for the credential that is being changed.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelwatch_node_files::{Entry, StaticPod};
use keelwatch_x509::{Subject, issue::Authority};
use serde_json::json;

use super::{
    Filesystem, ThisHost,
    changes::key_in,
    etcd::Etcd,
    health::{PROBE_SUBJECT, admin_client, api_server_address, require_trust},
    http::{Answer, Https},
    keyring::Keyring,
};
use crate::{
    credential::{Credential, Signer, cas_among},
    flags::API_SERVER,
    tokens::TokenFacts,
};

/// The headers with which a front proxy passes a request on. This user may only discover APIs.
pub const PROXIED_USER: [(&str, &str); 2] =
    [("X-Remote-User", "keelwatch-probe"), ("X-Remote-Group", "system:authenticated")];

pub fn problems(host: &ThisHost) -> Vec<String> {
    let check = || {
        let Some(api_server) = api_server_address(host)?.map(|address| format!("https://{address}")) else {
            return Ok(());
        };
        match host.files.credential {
            Credential::RootCa => Ok(()),
            Credential::Leaves => {
                Etcd::of(&host.files)?.map_or(Ok(()), |etcd| etcd.require_working(&host.files))
            }
            Credential::EtcdCa => etcd(&host.files),
            Credential::FrontProxyCa => front_proxy(&host.files, &api_server),
            Credential::ServiceAccountKey => service_account_key(host, &api_server),
        }
    };
    Vec::from_iter(check().err())
}

/// The CAs whose keys this host keeps for the rotation, unless they have expired.
pub fn kept_cas(files: &Filesystem) -> Result<Vec<Authority>, String> {
    let cas = Keyring(&files.whole_host).all()?.into_iter().filter_map(|kept| kept.authority().ok());
    Ok(cas.filter(|ca| ca.certificate().is_valid_at(Timestamp::now())).collect())
}

/// Servers accept only certain names from the front-proxy CA, so a probe takes the name of the real client.
pub fn front_proxy_subject(files: &Filesystem) -> Result<Subject, String> {
    let pod = StaticPod::read(&files.root, API_SERVER)?;
    let path = pod.as_ref().and_then(|pod| pod.flags.get("proxy-client-cert-file")).unwrap_or_default();
    let entry = Entry::of(path, files.read(path));
    Ok(entry.leaf().ok_or("the API server has no front-proxy client certificate")?.subject.clone())
}

fn etcd(files: &Filesystem) -> Result<(), String> {
    let etcd = Etcd::of(files)?.ok_or("there is no etcd on this host")?;
    etcd.require_working(files)?;
    for (url, _) in &etcd.ports {
        require_trust_as_on_disk(files, &format!("etcd at {url}"), |ca| {
            Https::probing(Some(&etcd.trusted), ca, &PROBE_SUBJECT.parse()?)?
                .get(&format!("{url}/version"), &[])
        })?;
    }
    Ok(())
}

fn front_proxy(files: &Filesystem, api_server: &str) -> Result<(), String> {
    let subject = front_proxy_subject(files)?;
    require_trust_as_on_disk(files, "the API server", |ca| {
        Https::probing(Some(&files.trusted()), ca, &subject)?.get(&format!("{api_server}/api"), &PROXIED_USER)
    })
}

pub(super) fn require_trust_as_on_disk(
    files: &Filesystem,
    server: &str,
    ask: impl Fn(&Authority) -> Result<Answer, String>,
) -> Result<(), String> {
    let trusted = cas_among(&files.trusted_signers()?);
    require_trust(server, &trusted, &kept_cas(files)?, |ca| Ok(ask(ca)?.is_authenticated()))
}

/// The token that this asks for is allowed nothing, and stays in this process.
fn service_account_key(host: &ThisHost, api_server: &str) -> Result<(), String> {
    let files = &host.files;
    let admin = admin_client(host)?;
    let on_disk = BTreeSet::from_iter(files.trusted_signers()?.iter().map(Signer::id));
    // An API server whose issuer is not an HTTPS URL publishes no keys.
    let jwks = format!("{api_server}/openid/v1/jwks");
    if !matches!(admin.get(&jwks, &[])?, Answer::Status(404, _)) {
        let keys = admin.json(&jwks, None)?;
        let listed = keys["keys"].as_array().into_iter().flatten().filter_map(|key| key["kid"].as_str());
        if BTreeSet::from_iter(listed.map(str::to_owned)) != on_disk {
            return Err("the API server does not list the keys of sa.pub".to_owned());
        }
    }
    let request = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {"expirationSeconds": 600}});
    let answer = admin.json(
        &format!("{api_server}/api/v1/namespaces/kube-public/serviceaccounts/default/token"),
        Some(&request),
    )?;
    let token = answer["status"]["token"].as_str().unwrap_or_default();
    let key = key_in(&files.root, &files.credential.key_file(&files.layout))?.ok_or("sa.key holds no key")?;
    if TokenFacts::of(token).map(|token| token.kid) != Some(key.public_key()?.kid()) {
        return Err("the API server does not sign tokens with sa.key".to_owned());
    }
    let bearer = format!("Bearer {token}");
    match Https::new(Some(&files.trusted()), None)?
        .get(&format!("{api_server}/api"), &[("Authorization", &bearer)])?
    {
        answer if answer.is_authenticated() => Ok(()),
        _ => Err("the API server refuses a token that it has just issued".to_owned()),
    }
}
