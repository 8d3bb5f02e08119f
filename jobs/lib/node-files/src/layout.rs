//! Where one host keeps the cluster's certificates. kubeadm's `certificatesDir` moves them, as Kubespray does.

use serde::{Deserialize, Serialize};

use crate::{Flags, Root, StaticPod, paths};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub pki: String,
}

impl Default for Layout {
    fn default() -> Self {
        Self { pki: paths::PKI.to_owned() }
    }
}

impl Layout {
    /// Takes the folder from the API server's manifest or, on a worker, from the kubelet's `clientCAFile`.
    pub fn read(root: &Root, kubelets_ca: Option<&str>) -> Self {
        match StaticPod::read(root, "kube-apiserver") {
            Ok(Some(pod)) => Self::of_api_server(&pod.flags),
            _ => Self::around(kubelets_ca),
        }
    }

    pub fn of_api_server(flags: &Flags) -> Self {
        Self::around(flags.get("client-ca-file"))
    }

    /// Jobs mount only /etc/kubernetes, so a folder elsewhere cannot be used.
    fn around(ca_file: Option<&str>) -> Self {
        let folder = ca_file.and_then(|path| path.strip_suffix("/ca.crt"));
        let folder = folder
            .filter(|folder| paths::is_within(folder, paths::KUBERNETES) && *folder != paths::KUBERNETES);
        folder.map_or_else(Self::default, |folder| Self { pki: folder.to_owned() })
    }

    /// Uses kubeadm's name for the folder if that is a link to it.
    pub fn by_kubeadms_name(self, root: &Root) -> Self {
        if root.is_same(&self.pki, paths::PKI) { Self::default() } else { self }
    }

    /// Returns `path` by this layout's name for its folder, so that one file has one name.
    pub fn own_name(&self, root: &Root, path: &str) -> String {
        match path.rsplit_once('/') {
            Some((folder, name)) if root.is_same(folder, &self.pki) => self.file(name),
            _ => path.to_owned(),
        }
    }

    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.pki)
    }

    pub fn ca_certificate(&self) -> String {
        self.file("ca.crt")
    }

    pub fn ca_key(&self) -> String {
        self.file("ca.key")
    }

    pub fn signer(&self) -> String {
        self.file(paths::SIGNER_NAME)
    }
}
