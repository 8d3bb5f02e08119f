//! A small PKI with planted faults, for the demo's certificate audit. Its keys protect nothing.

use std::path::Path;

use anyhow::{Error, Result};
use jiff::{SignedDuration, Timestamp};
use keelwatch_x509::{
    KeyType, PrivateKey,
    issue::{Authority, Usage},
};

use crate::files;

pub const PLANTED: &str = "Wrote a small PKI, with these faults planted in it:
  apiserver.crt expires in 5 days
  front-proxy-client.crt is kept with another certificate's key";

/// Its name, common name and days to live.
type Pair = (&'static str, &'static str, i64);

const FAMILIES: [(Pair, &[Pair]); 3] = [
    (
        ("ca", "kubernetes", 3_650),
        &[("apiserver", "kube-apiserver", 5), ("apiserver-kubelet-client", "kubelet-client", 290)],
    ),
    (("front-proxy-ca", "front-proxy-ca", 3_650), &[("front-proxy-client", "front-proxy-client", 290)]),
    (
        ("etcd/ca", "etcd-ca", 1_200),
        &[("apiserver-etcd-client", "etcd-client", 95), ("etcd/healthcheck-client", "etcd-healthcheck", 95)],
    ),
];

pub fn write(folder: &Path) -> Result<()> {
    let now = Timestamp::now();
    let after = |days: i64| now + SignedDuration::from_hours(days * 24 + 1);
    let new_key = || PrivateKey::generate(KeyType::Ecdsa(256)).map_err(Error::msg);
    let subject = |name: &str| format!("CN={name}").parse().map_err(Error::msg);
    let save = |file: &str, certificate: String, key: &PrivateKey| {
        files::replace(&folder.join(format!("{file}.crt")), &certificate)?;
        files::replace_private(&folder.join(format!("{file}.key")), &key.expose_pem())
    };
    for ((file, name, days), leaves) in FAMILIES {
        let ca = Authority::create(&subject(name)?, new_key()?, now, after(days)).map_err(Error::msg)?;
        save(file, ca.certificate().to_pem(), ca.key())?;
        for (file, name, days) in leaves {
            let key = new_key()?;
            let usage =
                if file.ends_with("-client") { Usage::Client } else { Usage::Server { dns_name: name } };
            let leaf = ca.issue(&subject(name)?, usage, &key, [now, after(*days)]);
            let kept_key = if *file == "front-proxy-client" { new_key()? } else { key };
            save(file, leaf.map_err(Error::msg)?.to_pem(), &kept_key)?;
        }
    }
    Ok(())
}
