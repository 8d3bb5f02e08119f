//! Where kubeadm keeps things.

pub const KUBERNETES: &str = "/etc/kubernetes";
pub const PKI: &str = "/etc/kubernetes/pki";
pub const CA_CERTIFICATE: &str = "/etc/kubernetes/pki/ca.crt";
pub const CA_KEY: &str = "/etc/kubernetes/pki/ca.key";
pub const API_SERVER_CERTIFICATE: &str = "/etc/kubernetes/pki/apiserver.crt";
pub const KUBELET_PKI: &str = "/var/lib/kubelet/pki";
pub const KUBELET_CLIENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
pub const KUBELET_SERVER: &str = "/var/lib/kubelet/pki/kubelet-server-current.pem";
pub const KUBELET_SELF_SIGNED: &str = "/var/lib/kubelet/pki/kubelet.crt";

/// What the controller manager signs with during a rotation. Certificate and key are one file, so they change together.
pub const SIGNER: &str = "/etc/kubernetes/pki/keelwatch-signer.pem";

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The kubelet keeps all its old certificates and keys. Only the file that `-current.pem` links to is in use.
pub fn is_dated_kubelet_pair(path: &str) -> bool {
    let name = file_name(path);
    let rest = name.strip_prefix("kubelet-client-").or(name.strip_prefix("kubelet-server-"));
    rest.is_some_and(|rest| rest.ends_with(".pem") && rest != "current.pem")
}
