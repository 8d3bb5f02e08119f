//! How a host differs from what the rotations of leaves and signers can change safely.

use keelwatch_node_files::{Inventory, StaticPod, paths};

use super::{
    Filesystem,
    refusals::{dated_in_the_future, kubelet_problems, links, missing, unreadable},
};
use crate::{
    credential::Credential,
    files::{cas_of, files_of},
    flags::{API_SERVER, CONTROLLER_MANAGER, ETCD, EXTERNAL_ETCD},
};

#[derive(Clone, Copy)]
enum Names {
    TrustFile,
    KeyFile,
    Leaf,
}

pub fn refusals(files: &Filesystem, inventory: &Inventory) -> Result<Vec<String>, String> {
    let is_control_plane = files.is_control_plane();
    let mut problems = Vec::from_iter(unreadable(inventory));
    problems.extend(missing(files, is_control_plane));
    problems.extend(links(files, inventory));
    problems.extend(dated_in_the_future(inventory));
    if files.credential == Credential::Leaves {
        problems.extend(kubelet_problems(files));
        problems.extend(unreadable_leaves(files, inventory));
    } else if is_control_plane {
        problems.extend(signer_problem(files, inventory)?);
    }
    Ok(problems)
}

/// A certificate that cannot be read would otherwise be passed over, and expire.
fn unreadable_leaves(files: &Filesystem, inventory: &Inventory) -> Vec<String> {
    let is_kubeadms = |path: &str| {
        paths::is_within(path, &files.layout.file("etcd"))
            || path.starts_with(&files.layout.file("front-proxy"))
    };
    let entries = inventory.entries.iter().filter(|entry| is_kubeadms(&entry.path));
    entries.filter_map(|entry| Some(format!("{}: {}", entry.path, entry.problem.as_ref()?))).collect()
}

fn signer_problem(files: &Filesystem, inventory: &Inventory) -> Result<Option<String>, String> {
    let Filesystem { root, layout, credential, .. } = files;
    let key_file = credential.key_file(layout);
    if *credential == Credential::EtcdCa && !root.has(&StaticPod::path_of(ETCD)) {
        return Ok(Some(EXTERNAL_ETCD.to_owned()));
    } else if let Err(cause) = files.trusted_signers() {
        return Ok(Some(cause));
    } else if !root.has(&key_file) {
        return Ok(Some(format!(
            "there is no {key_file}, so the {} is external: its owner must replace it",
            credential.noun()
        )));
    }
    let own = cas_of(inventory, *credential);
    if let Some(other) =
        Credential::CAS.iter().find(|other| *other != credential && own.overlaps(&cas_of(inventory, **other)))
    {
        return Ok(Some(format!(
            "the {} is the {} too, so they cannot be rotated apart",
            credential.noun(),
            other.noun()
        )));
    }
    let leaves = files_of(*credential, inventory, true);
    for (component, flag, names) in expected_flags(*credential) {
        let Some(pod) = StaticPod::read(root, component)? else { continue };
        let values =
            Vec::from_iter(pod.flags.iter().filter(|(name, _)| name == flag).map(|(_, value)| value));
        let is_right = |value: &str| match names {
            Names::TrustFile => root.is_same(value, &credential.trust_file(layout)),
            Names::KeyFile => root.is_same(value, &key_file),
            Names::Leaf => leaves.iter().any(|leaf| root.is_same(value, &leaf.path)),
        };
        if !matches!(values[..], [only] if is_right(only)) {
            return Ok(Some(format!(
                "{component} does not have --{flag} as kubeadm sets it, on a file of the {}",
                credential.noun()
            )));
        }
    }
    Ok(None)
}

fn expected_flags(credential: Credential) -> &'static [(&'static str, &'static str, Names)] {
    match credential {
        Credential::EtcdCa => &[
            (ETCD, "trusted-ca-file", Names::TrustFile),
            (ETCD, "peer-trusted-ca-file", Names::TrustFile),
            (ETCD, "cert-file", Names::Leaf),
            (ETCD, "peer-cert-file", Names::Leaf),
            (API_SERVER, "etcd-cafile", Names::TrustFile),
            (API_SERVER, "etcd-certfile", Names::Leaf),
        ],
        Credential::FrontProxyCa => &[
            (API_SERVER, "requestheader-client-ca-file", Names::TrustFile),
            (API_SERVER, "proxy-client-cert-file", Names::Leaf),
        ],
        Credential::ServiceAccountKey => &[
            (API_SERVER, "service-account-key-file", Names::TrustFile),
            (API_SERVER, "service-account-signing-key-file", Names::KeyFile),
            (CONTROLLER_MANAGER, "service-account-private-key-file", Names::KeyFile),
        ],
        Credential::RootCa | Credential::Leaves => &[],
    }
}
