//! All the certificates that a kubeadm node stores and serves.

use jiff::Timestamp;
use keelwatch_x509::Certificate;
use serde::{Deserialize, Serialize};

use crate::{Entry, EntryPart, Kubeconfig, Layout, Root, StaticPod, TokenKeys, paths, tls};

pub const KUBELET_PORT: u16 = 10250;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Inventory {
    pub entries: Vec<Entry>,
    pub served: Vec<Served>,
    #[serde(default)]
    pub layout: Layout,
    /// The real folder, if the entries have kubeadm's name for it and that is a link.
    #[serde(default)]
    pub pki_links_to: Option<String>,
    /// It is known only where the folder of the kubelet's socket is mounted.
    #[serde(default)]
    pub kubelet_started: Option<Timestamp>,
    /// Only the certificate audit reads them.
    #[serde(default)]
    pub token_keys: Option<TokenKeys>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Served {
    /// `apiserver` or `kubelet`.
    pub by: String,
    /// The file that it should be serving.
    pub from: String,
    pub chain: Result<Vec<Certificate>, String>,
}

impl Inventory {
    pub fn on_disk(root: &Root, layout: &Layout) -> Self {
        let mut entries = Vec::new();
        for folder in [paths::KUBERNETES, &layout.pki, &layout.file("etcd"), paths::KUBELET_PKI] {
            match root.list(folder) {
                Ok(files) => entries.extend(files.iter().flat_map(|path| entries_of(root, path))),
                Err(error) => entries.push(Entry::of(folder, Err(error.to_string()))),
            }
        }
        for entry in &mut entries {
            entry.changed = root.changed(&entry.path);
            entry.stored_in = entry.stored_in.as_deref().map(|path| layout.own_name(root, path));
        }
        let kubelet_started = root.changed(&format!("{}/kubelet.sock", paths::KUBELET_SOCKETS));
        Self { entries, layout: layout.clone(), kubelet_started, ..Self::default() }
    }

    /// Reads the files, and makes a new TLS handshake with the node's kubelet and, if it has one, its API
    /// server.
    pub fn take(root: &Root, layout: &Layout, node_address: &str) -> Self {
        let served = |by: &str, from: &str, chain| Served { by: by.to_owned(), from: from.to_owned(), chain };
        let usual = layout.file("apiserver.crt");
        let api_server = StaticPod::read(root, "kube-apiserver").transpose().map(|pod| match pod {
            Ok(pod) => {
                let (host, port) = pod.address(6443);
                let file = layout.own_name(root, pod.flags.get("tls-cert-file").unwrap_or(&usual));
                served("apiserver", &file, tls::served_chain(&host, port))
            }
            Err(problem) => served("apiserver", &usual, Err(problem)),
        });
        let file =
            if root.has(paths::KUBELET_SERVER) { paths::KUBELET_SERVER } else { paths::KUBELET_SELF_SIGNED };
        let kubelet = served("kubelet", file, tls::served_chain(node_address, KUBELET_PORT));
        Self { served: api_server.into_iter().chain([kubelet]).collect(), ..Self::on_disk(root, layout) }
    }

    /// Adds the certificates, keys and kubeconfigs that the control plane's manifests name, if they are missing or are
    /// outside the usual folders.
    pub fn add_named_files(&mut self, root: &Root) {
        for component in StaticPod::COMPONENTS {
            let Ok(Some(pod)) = StaticPod::read(root, component) else { continue };
            for path in pod.credential_files() {
                let path = self.layout.own_name(root, &path);
                let is_listed =
                    self.entries.iter().any(|entry| root.is_same(&entry.path, &path) || entry.path == path);
                if is_listed || !paths::is_within(&path, paths::KUBERNETES) {
                    continue;
                } else if root.has(&path) {
                    self.entries.extend(
                        entries_of(root, &path).into_iter().filter(|entry| !entry.certificates.is_empty()),
                    );
                } else {
                    let problem = format!("it is missing, and {component} needs it at its next start");
                    self.entries.push(Entry::of(&path, Err(problem)));
                }
            }
        }
    }

    pub fn file(&self, path: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| entry.path == path && entry.part == EntryPart::Whole)
    }
}

/// A key is reported with the certificate of the same name. A key with no certificate, such as `sa.key`, is
/// not read here.
pub(crate) fn entries_of(root: &Root, path: &str) -> Vec<Entry> {
    let read = |path: &str| root.read(path).map_err(|error| error.to_string());
    match path.rsplit_once('.') {
        _ if paths::file_name(path).starts_with('.') || paths::is_dated_kubelet_pair(path) => Vec::new(),
        Some((_, "crt" | "pem")) => {
            let key = paths::key_beside(path);
            vec![Entry::of(path, read(path)).with_key(root.has(&key).then(|| read(&key)))]
        }
        Some((_, "conf")) => {
            let load = |named: &str| match named.starts_with('/') {
                true => read(named).map_err(|cause| format!("{named}: {cause}")),
                false => read(&format!("{path}/../{named}")).map_err(|cause| format!("{named}: {cause}")),
            };
            match read(path).and_then(|bytes| Kubeconfig::read(&bytes)) {
                Ok(kubeconfig) => kubeconfig.entries(path, &load),
                // Other programs keep `.conf` files here too, such as a cloud provider's.
                Err(_) if !Kubeconfig::KUBEADM_FILES.contains(&paths::file_name(path)) => Vec::new(),
                Err(problem) => vec![Entry::of(path, Err(problem))],
            }
        }
        _ => Vec::new(),
    }
}

impl Kubeconfig {
    pub const KUBEADM_FILES: [&str; 6] = [
        "admin.conf",
        "super-admin.conf",
        "controller-manager.conf",
        "scheduler.conf",
        "kubelet.conf",
        "bootstrap-kubelet.conf",
    ];
}
