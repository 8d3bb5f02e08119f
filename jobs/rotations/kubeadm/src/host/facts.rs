//! What a host tells the runner. All of it is observed, and none of it is secret.

use keelwatch_node_files::{
    Entry, EntryPart, Inventory, Kubeconfig, Root, StaticPod,
    paths::{self, CA_CERTIFICATE, CA_KEY, SIGNER},
};
use keelwatch_x509::{
    Bundle,
    seal::{Address, Sealed},
};
use serde::{Deserialize, Serialize};

use super::{
    ThisHost,
    changes::{CONTROLLER_MANAGER, SIGNING_FLAGS, authority_on_disk},
    disk::{Content, content_of},
    health,
};

/// The flags that may name the CA's files, since the rotation restarts or repoints what reads them.
const KNOWN_USES: [(&str, &[&str]); 3] = [
    ("kube-apiserver", &["client-ca-file"]),
    (CONTROLLER_MANAGER, &["client-ca-file", "root-ca-file", SIGNING_FLAGS[0].0, SIGNING_FLAGS[1].0]),
    ("kube-scheduler", &[]),
];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct HostFacts {
    pub inventory: Inventory,
    /// The file that the controller manager's manifest has it sign with. `None` on a worker.
    pub signs_with: Option<String>,
    /// How it differs from what a rotation can handle.
    pub layout: Vec<String>,
    /// What does not work, or has not restarted since its files changed.
    #[serde(rename = "ailments")]
    pub health_problems: Vec<String>,
    pub key: Option<Sealed>,
}

impl HostFacts {
    pub(super) fn gather(host: &ThisHost, key_for: Option<&Address>) -> Result<Self, String> {
        let mut facts = Self::of_files(&host.root)?;
        facts.inventory = Inventory::take(&host.root, &host.address);
        facts.health_problems = health::health_problems(host);
        if let Some(recipient) = key_for.filter(|_| facts.signs_with.is_some()) {
            // After an aborted rotation there may be no ca.key for the moment, so the signer file is used instead.
            let signer = || {
                keelwatch_x509::issue::Authority::read(
                    &host.root.read(SIGNER).map_err(|error| error.to_string())?,
                )
            };
            match authority_on_disk(&host.root).or_else(|cause| signer().map_err(|_| cause)) {
                Ok(authority) => facts.key = Some(recipient.seal(authority.expose_pem().as_bytes())?),
                Err(_) if !host.root.has(CA_KEY) => facts.layout.push(format!(
                    "there is no {CA_KEY}, so the CA is external: have its owner issue the new certificates, as kubeadm's external CA mode describes"
                )),
                Err(cause) => facts.layout.push(cause),
            }
        }
        Ok(facts)
    }

    pub(super) fn of_files(root: &Root) -> Result<Self, String> {
        let inventory = Inventory::on_disk(root);
        let signs_with = StaticPod::read(root, CONTROLLER_MANAGER)?
            .map(|pod| pod.flag(SIGNING_FLAGS[0].0).unwrap_or_default().to_owned());
        Ok(Self {
            layout: layout(root, &inventory, signs_with.is_some())?,
            inventory,
            signs_with,
            ..Self::default()
        })
    }

    pub fn trusted(&self) -> Bundle {
        self.inventory
            .file(CA_CERTIFICATE)
            .map(|entry| entry.certificates.iter().cloned().collect())
            .unwrap_or_default()
    }
}

/// It covers only the files that depend on the cluster's CA.
pub fn unreadable(inventory: &Inventory) -> impl Iterator<Item = String> {
    let is_needed = |entry: &&Entry| {
        let name = paths::file_name(&entry.path);
        let is_kubeadms = entry.path.starts_with(&format!("{}/apiserver", paths::PKI))
            || Kubeconfig::KUBEADM_FILES.contains(&name);
        is_kubeadms
            || [CA_CERTIFICATE, SIGNER, paths::KUBELET_CLIENT, paths::KUBELET_SERVER]
                .contains(&entry.path.as_str())
    };
    inventory
        .entries
        .iter()
        .filter(is_needed)
        .filter_map(|entry| Some(format!("{}: {}", entry.path, entry.problem.as_ref()?)))
}

fn layout(root: &Root, inventory: &Inventory, is_control_plane: bool) -> Result<Vec<String>, String> {
    let mut problems: Vec<_> = unreadable(inventory).collect();
    let needed = [
        "kubelet.conf",
        "pki/ca.crt",
        "controller-manager.conf",
        "scheduler.conf",
        "pki/apiserver.crt",
        "manifests/kube-apiserver.yaml",
    ];
    let needed = needed[..if is_control_plane { needed.len() } else { 2 }]
        .iter()
        .map(|name| format!("{}/{name}", paths::KUBERNETES));
    problems.extend(needed.filter(|path| !root.has(path)).map(|path| format!("there is no {path}")));

    let changed = inventory
        .entries
        .iter()
        .filter(|entry| !matches!(entry.part, EntryPart::User(_)))
        .map(|entry| entry.path.clone());
    for path in changed
        .chain([CA_KEY.to_owned(), StaticPod::path_of(CONTROLLER_MANAGER)])
        .filter(|path| path.starts_with(paths::KUBERNETES))
    {
        problems.extend(
            matches!(content_of(root, &path), Ok(Content::Link(_))).then(|| format!("{path} is a link")),
        );
    }
    let cas_in = |path: &str| {
        inventory.file(path).map(|entry| Bundle::from_iter(entry.certificates.clone())).unwrap_or_default()
    };
    let shared = ["etcd/ca.crt", "front-proxy-ca.crt"]
        .into_iter()
        .filter(|name| cas_in(&format!("{}/{name}", paths::PKI)).overlaps(&cas_in(CA_CERTIFICATE)));
    problems.extend(
        shared.map(|name| format!("{name} is the root CA too, and must first be given a CA of its own")),
    );
    for (component, known) in KNOWN_USES {
        let Some(pod) = StaticPod::read(root, component)? else { continue };
        let others = pod
            .flags()
            .filter(|(flag, value)| [CA_CERTIFICATE, CA_KEY].contains(value) && !known.contains(flag));
        problems
            .extend(others.map(|(flag, _)| {
                format!("{component} has --{flag} on the root CA, and would not reload it")
            }));
        let moved = known.iter().filter(|flag| {
            pod.flag(flag).is_none_or(|value| ![CA_CERTIFICATE, CA_KEY, SIGNER].contains(&value))
        });
        problems.extend(moved.map(|flag| format!("{component} does not have --{flag} as kubeadm sets it")));
    }
    Ok(problems)
}
