//! The keys with which one API server signs and verifies ServiceAccount tokens.

use keelwatch_x509::{KeyId, Material, PublicKey};
use serde::{Deserialize, Serialize};

use crate::{Layout, Root, StaticPod, paths};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TokenKeys {
    pub signing: KeyFile,
    pub verifying: Vec<KeyFile>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeyFile {
    pub path: String,
    /// It is never an empty list.
    pub keys: Result<Vec<KeyId>, String>,
}

impl TokenKeys {
    /// Reads the files that the API server's manifest names. It is `None` if one is missing, or is outside the
    /// folder that Jobs mount.
    pub fn read(root: &Root, layout: &Layout) -> Option<Self> {
        let pod = StaticPod::read(root, "kube-apiserver").ok()??;
        let read = |named: &str, parse: fn(&str, Result<Vec<u8>, String>) -> KeyFile| {
            let path = layout.own_name(root, &pod.on_host(named)?);
            let is_there = paths::is_within(&path, paths::KUBERNETES) && root.has(&path);
            is_there.then(|| parse(&path, root.read(&path).map_err(|error| error.to_string())))
        };
        let verifying = pod.flags.iter().filter(|(name, _)| *name == "service-account-key-file");
        let verifying =
            verifying.map(|(_, named)| read(named, KeyFile::verifying)).collect::<Option<Vec<_>>>()?;
        let signing = read(pod.flags.get("service-account-signing-key-file")?, KeyFile::signing)?;
        (!verifying.is_empty()).then_some(Self { signing, verifying })
    }
}

impl KeyFile {
    /// Kubernetes signs with the first private key.
    pub fn signing(path: &str, content: Result<Vec<u8>, String>) -> Self {
        let first =
            |bytes: Vec<u8>| Vec::from_iter(Material::read(&bytes).keys.first().map(|key| key.id.clone()));
        Self::of(path, content.map(first), "it holds no private key")
    }

    /// Kubernetes also takes the public key from a private key or a certificate.
    pub fn verifying(path: &str, content: Result<Vec<u8>, String>) -> Self {
        let all = |bytes: Vec<u8>| {
            let Material { certificates, keys, .. } = Material::read(&bytes);
            let public = PublicKey::all_in(&String::from_utf8_lossy(&bytes)).into_iter().map(|key| key.id);
            let others =
                keys.into_iter().map(|key| key.id).chain(certificates.iter().map(|it| it.key_id.clone()));
            public.chain(others).collect()
        };
        Self::of(path, content.map(all), "it holds no public key")
    }

    fn of(path: &str, keys: Result<Vec<KeyId>, String>, if_empty: &str) -> Self {
        let keys = keys.and_then(|keys| if keys.is_empty() { Err(if_empty.to_owned()) } else { Ok(keys) });
        Self { path: path.to_owned(), keys }
    }
}
