//! The rescue of a worker from its own console, with a bootstrap token. Its Node and its pods stay.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use keelwatch_node_files::{Entry, Kubeconfig, paths};
use keelwatch_x509::{Bundle, Certificate};
use serde_json::json;

use super::{backup, replace};
use crate::host::{
    ThisHost,
    disk::{Disk, Ownership, RealDisk, Write},
    health::KubeconfigAccess,
    http::{Https, authority},
    kubelet::{KUBELET_KUBECONFIG, running_kubelet},
};

/// kubeadm's kubelet falls back on this file when its certificate has expired.
const BOOTSTRAP_KUBECONFIG: &str = "/etc/kubernetes/bootstrap-kubelet.conf";
const REQUEST_TIME: Duration = Duration::from_secs(90);

/// Returns where the backup is.
pub fn rejoin(host: &ThisHost, token: &str) -> Result<String, String> {
    let files = &host.files;
    let server = format!("https://{}", authority(KubeconfigAccess::read(host, KUBELET_KUBECONFIG)?.server));
    let extended = extensions_of(&files.trusted(), &published_cas(&server)?);
    let backup = backup::begin(files, false, false)?.backup;
    replace(host, &extended)?;
    let has_valid_certificate = || {
        let entry = Entry::of("", files.read(paths::KUBELET_CLIENT));
        entry.leaf().is_some_and(|own| own.is_valid_at(Timestamp::now()))
    };
    if !has_valid_certificate() {
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "rescue",
            "clusters": [{"name": "rescue", "cluster": {"server": server, "certificate-authority": files.layout.ca_certificate()}}],
            "contexts": [{"name": "rescue", "context": {"cluster": "rescue", "user": "rescue"}}],
            "users": [{"name": "rescue", "user": {"token": token}}],
        });
        let disk = RealDisk(&files.root);
        disk.write(&Write::file(BOOTSTRAP_KUBECONFIG, kubeconfig.to_string(), Ownership::private()))?;
        host.supervisor.clone()?.restart(running_kubelet().as_ref())?;
        let give_up = Instant::now() + REQUEST_TIME;
        while !has_valid_certificate() && Instant::now() < give_up {
            sleep(Duration::from_millis(300));
        }
        disk.write(&Write::removal(BOOTSTRAP_KUBECONFIG))?;
    }
    match has_valid_certificate() {
        true => host.settle_within(REQUEST_TIME, false).map(|()| backup),
        false => Err("the kubelet was not given a certificate: check the token, and look for its request in `kubectl get csr`".to_owned()),
    }
}

/// The server cannot be verified until the CA is replaced, so nothing that it says is believed by itself.
fn published_cas(server: &str) -> Result<Bundle, String> {
    let answer = Https::new(None, None)?
        .json(&format!("{server}/api/v1/namespaces/kube-public/configmaps/cluster-info"), None)?;
    let kubeconfig = Kubeconfig::read(answer["data"]["kubeconfig"].as_str().unwrap_or_default().as_bytes())?;
    kubeconfig
        .authority(kubeconfig.cluster_names().first().map_or("", String::as_str), &|_| Err(String::new()))
}

/// Those of `offered` that only the holder of a trusted CA's key can have made.
fn extensions_of(trusted: &Bundle, offered: &Bundle) -> Bundle {
    let extends = |new: &Certificate, old: &Certificate| {
        new.has_identity_of(old) && new.is_signed_by(old) == Some(true) && new.not_after > old.not_after
    };
    offered.iter().filter(|new| trusted.iter().any(|old| extends(new, old))).cloned().collect()
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use keelwatch_x509::{KeyType, PrivateKey, issue::Authority};

    use super::*;

    #[test]
    fn only_the_same_key_with_a_later_end_is_accepted_as_the_ca() {
        let now = Timestamp::now();
        let hours = |number| now + SignedDuration::from_hours(number);
        let ca = |end| {
            Authority::create(
                &"CN=kubernetes".parse().unwrap(),
                PrivateKey::generate(KeyType::Ecdsa(256)).unwrap(),
                now,
                end,
            )
            .unwrap()
        };
        let own = ca(hours(2));
        let offered = [ca(hours(9)), own.extended(hours(1)).unwrap(), own.extended(hours(9)).unwrap()]
            .map(|ca| ca.certificate().clone());
        assert_eq!(
            extensions_of(&own.certificate().into(), &Bundle::from_iter(offered.clone()))[..],
            offered[2..]
        );
    }
}
