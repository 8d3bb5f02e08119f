//! A host's files, made by the real kubeadm with no cluster.

use std::{fs, os::unix::fs::symlink, path::Path, process::Command};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::json;

use crate::process::stdout_of;

/// Under `root`. CAs that are there already are used, as on a second control-plane host.
pub fn control_plane(root: &Path, name: &str, address: &str, key_type: &str) {
    let kubernetes = root.join("etc/kubernetes");
    let documents = [
        json!({"kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": address}, "nodeRegistration": {"name": name, "criSocket": "unix:///none"}}),
        json!({"kind": "ClusterConfiguration", "kubernetesVersion": "v1.34.3", "encryptionAlgorithm": key_type}),
    ];
    let documents = documents.map(|mut document| {
        document["apiVersion"] = "kubeadm.k8s.io/v1beta4".into();
        document.to_string()
    });
    fs::create_dir_all(&kubernetes).unwrap();
    // kubeadm reads its config after it has changed root.
    fs::write(root.join("kubeadm.yaml"), documents.join("\n---\n")).unwrap();
    for phase in ["certs", "kubeconfig", "control-plane"] {
        init_phase(root, [phase, "all"]);
    }
    hand_over_to_the_kubelet(root);
}

/// Adds etcd's static pod to a control-plane host.
pub fn local_etcd(root: &Path) {
    init_phase(root, ["etcd", "local"]);
}

fn init_phase(root: &Path, phase: [&str; 2]) {
    let mut kubeadm = Command::new("unshare");
    kubeadm.args(["--map-root-user", "--net", "kubeadm", "init", "phase"]).args(phase);
    stdout_of(kubeadm.arg("--rootfs").arg(root).args(["--config", "/kubeadm.yaml"]));
}

/// A worker with the node identity of the control-plane host under `like`.
pub fn worker(root: &Path, like: &Path) {
    for file in ["etc/kubernetes/pki/ca.crt", "etc/kubernetes/kubelet.conf", "var/lib/kubelet/pki"] {
        let folder = root.join(file).parent().unwrap().to_owned();
        fs::create_dir_all(&folder).unwrap();
        stdout_of(Command::new("cp").arg("-a").arg(like.join(file)).arg(folder));
    }
}

/// What a kubelet's first start and `kubeadm init phase kubelet-finalize` leave.
fn hand_over_to_the_kubelet(root: &Path) {
    const CURRENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    const DATED: &str = "/var/lib/kubelet/pki/kubelet-client-2026-01-01-00-00-00.pem";
    let file = root.join("etc/kubernetes/kubelet.conf");
    let mut pair = Vec::new();
    let mut lines = String::new();
    for line in fs::read_to_string(&file).unwrap().lines() {
        match line.split_once("-data: ").filter(|(key, _)| key.contains("client-")) {
            Some((key, data)) => {
                pair.extend(STANDARD.decode(data).unwrap());
                lines += &format!("{key}: {CURRENT}\n");
            }
            None => lines += &format!("{line}\n"),
        }
    }
    fs::write(file, lines).unwrap();
    fs::create_dir_all(root.join("var/lib/kubelet/pki")).unwrap();
    fs::write(root.join(&DATED[1..]), pair).unwrap();
    symlink(DATED, root.join(&CURRENT[1..])).unwrap();
}
