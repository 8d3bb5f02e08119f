//! Where each Kubernetes distribution keeps a node's certificates.

use crate::{Entry, Inventory, Root, inventory::entries_of, paths};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Distribution {
    #[default]
    Kubeadm,
    K3s,
    Rke2,
}

/// Under the data folder of k3s or RKE2. A node that is not a server has only the first.
const RANCHER_FOLDERS: [&str; 5] = [
    "agent",
    "server/tls",
    "server/tls/etcd",
    "server/tls/kube-scheduler",
    "server/tls/kube-controller-manager",
];

impl Distribution {
    pub const ALL: [Self; 3] = [Self::Kubeadm, Self::K3s, Self::Rke2];

    pub fn name(self) -> &'static str {
        match self {
            Self::Kubeadm => "kubeadm",
            Self::K3s => "k3s",
            Self::Rke2 => "rke2",
        }
    }

    /// The folders that a Job mounts, each with its hostPath type.
    pub fn mounts(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Kubeadm => &[
                (paths::KUBERNETES, "Directory"),
                (paths::KUBELET_PKI, "Directory"),
                (paths::KUBELET_SOCKETS, "DirectoryOrCreate"),
            ],
            Self::K3s => &[("/var/lib/rancher/k3s", "Directory")],
            Self::Rke2 => &[("/var/lib/rancher/rke2", "Directory")],
        }
    }

    /// Guesses from a kubelet's version, such as `v1.33.4+k3s1`.
    pub fn of_kubelet(version: &str) -> Self {
        Self::ALL.into_iter().find(|it| version.contains(&format!("+{}", it.name()))).unwrap_or_default()
    }

    /// Returns `None` for kubeadm, whose folders `Inventory::take` knows.
    pub fn inventory(self, root: &Root) -> Option<Inventory> {
        let (top, _) = self.mounts().first().filter(|_| self != Self::Kubeadm)?;
        let mut entries = Vec::new();
        for folder in RANCHER_FOLDERS.map(|folder| format!("{top}/{folder}")) {
            match root.list(&folder) {
                Ok(files) => entries.extend(
                    files.iter().filter(|it| it.ends_with(".crt")).flat_map(|it| entries_of(root, it)),
                ),
                Err(error) => entries.push(Entry::of(&folder, Err(error.to_string()))),
            }
        }
        entries.extend(entries.is_empty().then(|| Entry::of(top, Err("it holds no certificate".to_owned()))));
        Some(Inventory { entries, ..Inventory::default() })
    }
}
