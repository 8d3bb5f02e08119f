//! Which of a host's files a rotation changes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelwatch_node_files::{Entry, EntryPart, Inventory, Layout, paths};
use keelwatch_workloads::Pod;
use keelwatch_x509::{Bundle, Certificate};

use crate::credential::Credential;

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

    /// A pod that mounts a folder far above it, as a node exporter does, is taken to read it only if it names it.
    pub fn is_read_by(&self, pod: &Pod) -> bool {
        let name = format!("/{}", paths::file_name(&self.path));
        let is_near = pod.host_paths.iter().any(|path| paths::is_within(path, paths::KUBERNETES));
        self.is_mounted_by(pod) && (is_near || pod.arguments.iter().any(|word| word.ends_with(&name)))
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

/// The CAs in a host's file for `credential`.
pub fn cas_of(inventory: &Inventory, credential: Credential) -> Bundle {
    let entry = inventory.file(&credential.trust_file(&inventory.layout));
    entry.map(|entry| entry.certificates.iter().cloned().collect()).unwrap_or_default()
}

/// The CAs in all three of kubeadm's files.
pub fn all_cas(inventory: &Inventory) -> Bundle {
    Credential::CAS.iter().flat_map(|credential| cas_of(inventory, *credential).to_vec()).collect()
}

/// The files that a rotation of `credential` may rewrite. Those of the ServiceAccount key have no time.
pub fn files_of(credential: Credential, inventory: &Inventory, is_control_plane: bool) -> Vec<RotatedFile> {
    let layout = &inventory.layout;
    let leaves_of = |cas: Bundle| {
        let file = |(entry, _): (&Entry, _)| {
            RotatedFile::new(layout, entry.path.clone(), FileContent::Credential, entry.changed)
        };
        Vec::from_iter(leaves_due(inventory, &cas, is_control_plane).map(file))
    };
    match credential {
        Credential::RootCa => rotated_files(inventory, &cas_of(inventory, credential), is_control_plane),
        Credential::Leaves => leaves_of(all_cas(inventory)),
        _ if !is_control_plane => Vec::new(),
        _ => {
            let trust_file = credential.trust_file(layout);
            let changed = inventory.file(&trust_file).and_then(|entry| entry.changed);
            let own = [trust_file, credential.key_file(layout)];
            let own = own.map(|path| RotatedFile::new(layout, path, FileContent::Trust, changed));
            own.into_iter().chain(leaves_of(cas_of(inventory, credential))).collect()
        }
    }
}

/// Like `files_of`, for a host that has not been read.
pub fn usual_files_of(credential: Credential, layout: &Layout, is_control_plane: bool) -> Vec<RotatedFile> {
    let leaves_of = |ca: Credential| {
        let names: &[&str] = match ca {
            Credential::EtcdCa => {
                &["etcd/server", "etcd/peer", "etcd/healthcheck-client", "apiserver-etcd-client"]
            }
            Credential::FrontProxyCa => &["front-proxy-client"],
            _ => &[],
        };
        let file = |name| {
            RotatedFile::new(layout, layout.file(&format!("{name}.crt")), FileContent::Credential, None)
        };
        names.iter().filter(|_| is_control_plane).map(file)
    };
    match credential {
        Credential::RootCa => usual_files(layout, is_control_plane),
        Credential::Leaves => {
            let of_root = usual_files(layout, is_control_plane).into_iter();
            let of_root = of_root.filter(|file| file.content == FileContent::Credential);
            of_root.chain(Credential::CAS.into_iter().flat_map(leaves_of)).collect()
        }
        _ => {
            let own = [credential.trust_file(layout), credential.key_file(layout)].into_iter();
            let own = own
                .filter(|_| is_control_plane)
                .map(|path| RotatedFile::new(layout, path, FileContent::Trust, None));
            own.chain(leaves_of(credential)).collect()
        }
    }
}
