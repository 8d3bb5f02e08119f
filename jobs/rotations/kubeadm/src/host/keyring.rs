//! The keys that a control-plane host keeps for a rotation. They go from host to host sealed, and never to the runner.

use keelwatch_node_files::Root;
use keelwatch_x509::{
    Material, PrivateKey,
    issue::Authority,
    seal::{Address, Recipient, Sealed},
};

use super::{
    STATE_FOLDER,
    disk::{Disk, Ownership, RealDisk, Write},
};
use crate::credential::Signer;

/// It holds keys, so it has no `Debug`.
#[derive(Clone)]
pub struct KeptKey {
    pub signer: Signer,
    pub key: PrivateKey,
}

pub struct Keyring<'a>(pub &'a Root);

impl KeptKey {
    /// A key alone is the ServiceAccount key, and one with a certificate is a CA.
    pub fn read(pem: &[u8]) -> Result<Self, String> {
        let Material { certificates, mut keys, .. } = Material::read_whole(pem)?;
        let key = keys.pop().ok_or("it holds no private key")?;
        let signer = match certificates.into_iter().find(|ca| ca.key_id == key.id) {
            Some(ca) => Signer::Ca(ca),
            None => Signer::Key(key.public_key()?),
        };
        Ok(Self { signer, key })
    }

    pub fn authority(&self) -> Result<Authority, String> {
        Authority::new(self.signer.ca().ok_or("it is not a CA")?.clone(), self.key.clone())
    }

    fn expose_pem(&self) -> String {
        self.signer.ca().map(|ca| ca.to_pem()).unwrap_or_default() + &self.key.expose_pem()
    }
}

impl Keyring<'_> {
    pub fn all(&self) -> Result<Vec<KeptKey>, String> {
        let paths = self.0.list(&folder()).map_err(|error| format!("cannot list {}: {error}", folder()))?;
        let read = |path: &String| {
            let pem = self.0.read(path).map_err(|error| error.to_string());
            pem.and_then(|pem| KeptKey::read(&pem)).map_err(|cause| format!("{path}: {cause}"))
        };
        paths.iter().filter(|path| path.ends_with(".pem")).map(read).collect()
    }

    pub fn key_of(&self, signer: &Signer) -> Result<KeptKey, String> {
        let kept = self.all()?.into_iter().find(|kept| kept.signer.key_id() == signer.key_id());
        let kept = kept.ok_or(format!("this host has not been given the key of {}", signer.name()))?;
        Ok(KeptKey { signer: signer.clone(), ..kept })
    }

    pub fn keep(&self, kept: &KeptKey) -> Result<(), String> {
        self.write(&format!("{}/{}.pem", folder(), kept.key.id.short()), kept.expose_pem().into())
    }

    /// It is `None` until `ensure_address` has run.
    pub fn address(&self) -> Option<Address> {
        self.recipient().ok()?.address().ok()
    }

    pub fn ensure_address(&self) -> Result<(), String> {
        if self.0.has(&seed_path()) {
            Ok(())
        } else {
            self.write(&seed_path(), Recipient::random_seed()?.into())
        }
    }

    pub fn seal_for(&self, address: &Address) -> Result<Sealed, String> {
        seal(address, &Vec::from_iter(self.all()?.iter().map(KeptKey::expose_pem)))
    }

    pub fn keep_sealed(&self, sealed: Sealed) -> Result<(), String> {
        let pems: Vec<String> = serde_json::from_slice(&self.recipient()?.open(sealed)?)
            .map_err(|_| "the sealed keys are damaged")?;
        pems.iter().try_for_each(|pem| self.keep(&KeptKey::read(pem.as_bytes())?))
    }

    fn recipient(&self) -> Result<Recipient, String> {
        Recipient::from_seed(&self.0.read(&seed_path()).map_err(|error| format!("{}: {error}", seed_path()))?)
    }

    fn write(&self, path: &str, content: Vec<u8>) -> Result<(), String> {
        RealDisk(self.0).write(&Write::file(path, content, Ownership::private()))
    }
}

/// Each of `pems` is a key, with its certificate if it is a CA's.
pub fn seal(address: &Address, pems: &[String]) -> Result<Sealed, String> {
    address.seal(serde_json::json!(pems).to_string().as_bytes())
}

fn folder() -> String {
    format!("{STATE_FOLDER}/keys")
}

fn seed_path() -> String {
    format!("{}/address", folder())
}
