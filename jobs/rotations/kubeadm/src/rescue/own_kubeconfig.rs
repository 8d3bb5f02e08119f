//! `--kubeconfig-out`: a kubeconfig that works after the rescue. Its key never leaves this machine.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use keelwatch_node_files::{Entry, EntryPart, Kubeconfig};
use keelwatch_x509::{Bundle, Certificate, PrivateKey, Request};
use serde_json::json;

use super::{plan::LEAF_MARGIN, protocol::HostState};
use crate::{
    access::write_privately, credential::Credential, files::cas_of, host::renewal::renew_kubeconfig,
    task::Signing,
};

pub struct OwnKubeconfig {
    path: PathBuf,
    kubeconfig: Kubeconfig,
    entries: Vec<Entry>,
    /// For a new file: its key, and the certificate of admin.conf, whose names it gets.
    new_user: Option<(PrivateKey, Certificate)>,
    cas: Bundle,
}

const NAME: &str = "kubernetes";

impl OwnKubeconfig {
    /// An existing file keeps everything but this cluster's old certificates. A new one is the admin's.
    pub fn read(path: &Path, signer: &HostState) -> Result<Self, String> {
        let path = fs::canonicalize(path).unwrap_or(path.to_owned());
        let named = |cause: &str| format!("--kubeconfig-out {}: {cause}", path.display());
        let cas = cas_of(&signer.inventory, Credential::RootCa);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(named(&error.to_string())),
            read => read.unwrap_or_default(),
        };
        if bytes.is_empty() {
            let is_the_admins = |entry: &&Entry| {
                entry.path.ends_with("/admin.conf") && matches!(entry.part, EntryPart::User(_))
            };
            let admin = signer.inventory.entries.iter().find(is_the_admins).and_then(Entry::leaf);
            let (admin, server) = admin
                .zip(signer.server.as_ref())
                .ok_or(named("the control-plane host has no admin.conf to copy"))?;
            let new_user = Some((PrivateKey::generate(admin.key_type)?, admin.clone()));
            return Ok(Self {
                kubeconfig: blank(server).ok_or(named("it cannot be made"))?,
                path,
                entries: Vec::new(),
                new_user,
                cas,
            });
        }
        let kubeconfig = Kubeconfig::read(&bytes)
            .map_err(|cause| named(&format!("it will not be replaced, because {cause}")))?;
        let folder = path.parent().unwrap_or(Path::new("."));
        let entries =
            kubeconfig.entries("", &|file| fs::read(folder.join(file)).map_err(|error| error.to_string()));
        match entries
            .iter()
            .flat_map(|entry| &entry.certificates)
            .any(|own| cas.iter().any(|ca| own.is_issued_by(ca)))
        {
            true => Ok(Self { path, kubeconfig, entries, new_user: None, cas }),
            false => Err(named("it has no certificate of this cluster, so it will not be replaced")),
        }
    }

    /// Adds what it needs signed.
    pub fn add_to(&self, signing: &mut Signing, now: Timestamp) -> Result<(), String> {
        let is_due = |own: &&Certificate| {
            !own.is_ca && own.not_after < now + LEAF_MARGIN && self.cas.iter().any(|ca| own.is_issued_by(ca))
        };
        let due = self.entries.iter().filter_map(Entry::leaf).filter(is_due);
        signing.certificates = signing.certificates.with(&Vec::from_iter(due.cloned()));
        if let Some((key, like)) = &self.new_user {
            signing.request = Some((like.clone(), Request::new(&like.subject, key)?));
        }
        Ok(())
    }

    /// Returns whether there was anything to write.
    pub fn write(mut self, signed: &Bundle) -> Result<bool, String> {
        if let Some((key, _)) = &self.new_user {
            let own = signed
                .iter()
                .find(|new| new.key_id == key.id)
                .ok_or("the host did not sign the new kubeconfig")?;
            let newest =
                |ca: &Certificate| signed.iter().find(|new| new.has_identity_of(ca)).unwrap_or(ca).clone();
            self.kubeconfig.set_authority(NAME, &self.cas.iter().map(newest).collect());
            self.kubeconfig.set_client(NAME, own, key);
        } else if !renew_kubeconfig(&mut self.kubeconfig, &self.entries, signed) {
            return Ok(false);
        }
        let written = write_privately(&self.path, &self.kubeconfig.expose_yaml()?);
        written.map(|()| true).map_err(|error| format!("cannot write {}: {error}", self.path.display()))
    }
}

fn blank(server: &str) -> Option<Kubeconfig> {
    let document = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": NAME,
        "clusters": [{"name": NAME, "cluster": {"server": server}}],
        "contexts": [{"name": NAME, "context": {"cluster": NAME, "user": NAME}}],
        "users": [{"name": NAME, "user": {}}],
    });
    Kubeconfig::of(document).ok()
}
