//! Which of a host's files a root CA rotation changes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelwatch_node_files::{Entry, EntryPart, Inventory, Layout, paths};
use keelwatch_workloads::Pod;
use keelwatch_x509::{Bundle, Certificate};

#[derive(Debug, Clone)]
pub struct RotatedFile {
    pub path: String,
    /// The same file under kubeadm's name for its folder, which may be a link.
    usual_path: String,
    pub content: FileContent,
    /// By the host's clock.
    pub changed: Option<Timestamp>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum FileContent {
    /// The CA, or its key.
    Trust,
    /// A certificate that is reissued, perhaps beside the CA.
    Credential,
    /// The key of such a certificate. Only `--new-keys` changes it.
    Key,
}

impl RotatedFile {
    fn new(layout: &Layout, path: String, content: FileContent, changed: Option<Timestamp>) -> Self {
        Self { usual_path: path.replacen(&layout.pki, paths::PKI, 1), path, content, changed }
    }

    pub fn is_mounted_by(&self, pod: &Pod) -> bool {
        pod.mounts(&self.path) || pod.mounts(&self.usual_path)
    }

    /// A pod's start is in whole seconds, so one from the same second may have read the old content.
    pub fn is_newer_than(&self, pod: &Pod) -> bool {
        pod.started.is_some_and(|started| self.changed.is_none_or(|changed| started <= changed))
    }
}

/// The files that hold one of `cas`, or a certificate from one, and that the host's steps rewrite.
pub fn rotated_files(inventory: &Inventory, cas: &Bundle, is_control_plane: bool) -> Vec<RotatedFile> {
    let layout = &inventory.layout;
    let mut files = BTreeMap::new();
    for entry in &inventory.entries {
        let is_embedded = matches!(entry.part, EntryPart::Cluster(_))
            && entry.stored_in != Some(layout.ca_certificate())
            && cas.overlaps(&entry.certificates);
        if is_embedded || entry.path == layout.ca_certificate() {
            files.insert(entry.path.clone(), (FileContent::Trust, entry.changed));
        }
        if is_control_plane && entry.path == layout.ca_certificate() {
            files.insert(layout.ca_key(), (FileContent::Trust, entry.changed));
        }
    }
    for (entry, _) in leaves_due(inventory, cas, is_control_plane) {
        files.insert(entry.path.clone(), (FileContent::Credential, entry.changed));
        if entry.path.ends_with(".crt") {
            files.insert(paths::key_beside(&entry.path), (FileContent::Key, entry.changed));
        }
    }
    files
        .into_iter()
        .map(|(path, (content, changed))| RotatedFile::new(layout, path, content, changed))
        .collect()
}

/// The files that kubeadm makes, for a host that has not been read.
pub fn usual_files(layout: &Layout, is_control_plane: bool) -> Vec<RotatedFile> {
    let kubeconfig = |name: &str| format!("{}/{name}.conf", paths::KUBERNETES);
    let mut files = vec![
        (layout.ca_certificate(), FileContent::Trust),
        (kubeconfig("kubelet"), FileContent::Trust),
        (paths::KUBELET_CLIENT.to_owned(), FileContent::Credential),
    ];
    if is_control_plane {
        files.push((layout.ca_key(), FileContent::Trust));
        for name in ["admin", "super-admin", "controller-manager", "scheduler"] {
            files.push((kubeconfig(name), FileContent::Credential));
        }
        for name in ["apiserver", "apiserver-kubelet-client"] {
            files.push((layout.file(&format!("{name}.crt")), FileContent::Credential));
            files.push((layout.file(&format!("{name}.key")), FileContent::Key));
        }
    }
    files.into_iter().map(|(path, content)| RotatedFile::new(layout, path, content, None)).collect()
}

/// The leaves of an old CA that this host is to have reissued. A worker gets only its own identity.
pub fn leaves_due<'a>(
    inventory: &'a Inventory,
    old: &'a Bundle,
    is_control_plane: bool,
) -> impl Iterator<Item = (&'a Entry, &'a Certificate)> {
    let held = inventory.entries.iter().filter(|entry| entry.stored_in.is_none() && entry.key.is_some());
    held.filter_map(|entry| Some((entry, entry.leaf()?))).filter(move |(_, leaf)| {
        !leaf.is_ca
            && old.iter().any(|ca| leaf.is_issued_by(ca))
            && (is_control_plane || is_node_identity(leaf, None))
    })
}

/// With no `node`, any node's identity counts.
pub fn is_node_identity(leaf: &Certificate, node: Option<&str>) -> bool {
    let names: Vec<_> = leaf.subject.values("CN").map(|name| name.strip_prefix("system:node:")).collect();
    leaf.subject.values("O").eq(["system:nodes"])
        && matches!(names[..], [Some(name)] if node.is_none_or(|node| node == name))
}
