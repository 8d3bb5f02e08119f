//! Where kubeadm keeps things.

pub const KUBERNETES: &str = "/etc/kubernetes";
/// The default. `Layout` has a host's real folder.
pub const PKI: &str = "/etc/kubernetes/pki";
pub const KUBELET_PKI: &str = "/var/lib/kubelet/pki";
pub const KUBELET_CLIENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const KUBELET_SERVER: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";
pub const KUBELET_SELF_SIGNED: &str = "/var/lib/kubelet/pki/kubelet.crt";
/// The kubelet makes its socket here each time it starts.
pub const KUBELET_SOCKETS: &str = "/var/lib/kubelet/pod-resources";

/// What the controller manager signs with during a rotation. Certificate and key are one file, so they change together.
pub const SIGNER_NAME: &str = "keelwatch-signer.pem";

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Whether `path` is `folder` or lies under it, by their names alone.
pub fn is_within(path: &str, folder: &str) -> bool {
    std::path::Path::new(path).starts_with(folder)
}

/// The key that is stored beside a certificate.
pub fn key_beside(certificate: &str) -> String {
    format!("{}.key", certificate.rsplit_once('.').map_or(certificate, |(stem, _)| stem))
}

/// The kubelet keeps all its old certificates and keys. Only the file that `-current.pem` links to is in use.
pub fn is_dated_kubelet_pair(path: &str) -> bool {
    let name = file_name(path);
    let rest = name.strip_prefix("kubelet-client-").or(name.strip_prefix("kubelet-server-"));
    rest.is_some_and(|rest| rest.ends_with(".pem") && rest != "current.pem")
}
