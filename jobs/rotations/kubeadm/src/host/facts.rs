//! What a host tells the runner. All of it is observed, and none of it is secret.

use keelwatch_ca_holders::Holder;
use keelwatch_node_files::{Inventory, StaticPod};
use keelwatch_x509::{
    Bundle,
    issue::Authority,
    seal::{Address, Sealed},
};
use serde::{Deserialize, Serialize};

use super::{
    Filesystem, ThisHost,
    changes::authority_on_disk,
    health,
    other_holders::other_holders,
    processes::{StaleProcess, stale_processes},
    refusals::refusals,
};
use crate::{
    credential::Credential,
    files::{RotatedFile, rotated_files},
    flags::{CONTROLLER_MANAGER, SIGNING_CERTIFICATE},
};

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HostFacts {
    pub inventory: Inventory,
    /// The file that the controller manager's manifest has it sign with. `None` on a worker.
    pub signs_with: Option<String>,
    /// How it differs from what a rotation can handle.
    pub refusals: Vec<String>,
    /// Why a rotation could not get the key of the CA. It matters only at the start.
    pub key_problem: Option<String>,
    pub key: Option<Sealed>,
    /// What does not work.
    pub health_problems: Vec<String>,
    pub stale_processes: Vec<StaleProcess>,
    /// The CAs whose clients the API server was tested with.
    pub probed: Bundle,
    /// The control plane's virtual IP is on this host.
    pub holds_the_vip: bool,
    /// Files that depend on the CA, and that a rotation does not change.
    pub other_holders: Vec<Holder>,
    /// Files that may be such holders, each with why it could not be read.
    pub unread_files: Vec<String>,
}

impl HostFacts {
    pub(super) fn gather(host: &ThisHost, key_for: Option<&Address>, cas: &Bundle) -> Result<Self, String> {
        let files = &host.files;
        let mut facts = Self::of_files(files, cas)?;
        facts.inventory = Inventory::take(&files.root, &files.layout, &host.address);
        facts.refusals.extend(host.supervisor.clone().err());
        facts.stale_processes = stale_processes(files)?.into_iter().map(|(stale, _)| stale).collect();
        facts.health_problems = health::health_problems(host);
        facts.probed = health::probing_cas(host)?.iter().map(|ca| ca.certificate().clone()).collect();
        facts.holds_the_vip = health::holds_the_vip(host);
        match (facts.is_control_plane().then(|| signing_ca(files)), key_for) {
            (Some(Ok(authority)), Some(recipient)) => {
                facts.key = Some(recipient.seal(authority.expose_pem().as_bytes())?)
            }
            (found, _) => facts.key_problem = found.and_then(Result::err),
        }
        Ok(facts)
    }

    pub(super) fn of_files(files: &Filesystem, cas: &Bundle) -> Result<Self, String> {
        let Filesystem { root, layout, .. } = files;
        let inventory = Inventory::on_disk(root, layout);
        let signs_with = StaticPod::read(root, CONTROLLER_MANAGER)?
            .map(|pod| layout.own_name(root, pod.flags.get(SIGNING_CERTIFICATE).unwrap_or_default()));
        let (other_holders, unread_files) =
            other_holders(files, &inventory, &files.trusted().with(cas), signs_with.is_some());
        Ok(Self {
            refusals: refusals(files, &inventory, signs_with.is_some())?,
            inventory,
            signs_with,
            other_holders,
            unread_files,
            ..Self::default()
        })
    }

    pub fn is_control_plane(&self) -> bool {
        self.signs_with.is_some()
    }

    pub fn trusted(&self) -> Bundle {
        let entry = self.inventory.file(&self.inventory.layout.ca_certificate());
        entry.map(|entry| entry.certificates.iter().cloned().collect()).unwrap_or_default()
    }

    pub(crate) fn rotated_files(&self) -> Vec<RotatedFile> {
        rotated_files(&self.inventory, &self.trusted(), self.is_control_plane())
    }
}

/// After an aborted rotation there may be no ca.key for the moment, so the signer file is used instead.
fn signing_ca(files: &Filesystem) -> Result<Authority, String> {
    let Filesystem { root, layout, .. } = files;
    let signer = || Authority::read(&root.read(&layout.signer()).ok()?).ok();
    authority_on_disk(files, Credential::RootCa).or_else(|cause| signer().ok_or(cause)).map_err(|cause| match root.has(&layout.ca_key()) {
        true => cause,
        false => format!(
            "there is no {}, so the CA is external: have its owner issue the new certificates, as kubeadm's external CA mode describes",
            layout.ca_key()
        ),
    })
}
