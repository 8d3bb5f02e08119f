//! The flags of the control plane that name the root CA. They are read from manifests, and from mirror pods.

use keelwatch_node_files::{Flags, Layout, paths};

pub const API_SERVER: &str = "kube-apiserver";
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";
pub const SCHEDULER: &str = "kube-scheduler";
pub const ETCD: &str = "etcd";
/// kubeadm's own static pods. Each reloads its files, is restarted by name, or does not use the root CA.
pub const COMPONENTS: [&str; 4] = [API_SERVER, CONTROLLER_MANAGER, SCHEDULER, ETCD];
pub const EXTERNAL_ETCD: &str = "etcd is external, so keelwatch can neither reach its members' files nor restart them. \
    Rotate its CA with the tool that installed it";
pub const SIGNING_CERTIFICATE: &str = "cluster-signing-cert-file";
pub const SIGNING_KEY: &str = "cluster-signing-key-file";

/// The flags that may name the CA's files, since the rotation restarts or repoints what reads them.
pub fn known_uses(component: &str) -> &'static [&'static str] {
    match component {
        API_SERVER => &["client-ca-file"],
        CONTROLLER_MANAGER => &["client-ca-file", "root-ca-file", SIGNING_CERTIFICATE, SIGNING_KEY],
        _ => &[],
    }
}

/// Why a rotation cannot handle these flags. `own_name` gives a path as `layout` would write it.
pub fn flag_problems(
    component: &str,
    flags: &Flags,
    layout: &Layout,
    own_name: impl Fn(&str) -> String,
) -> Vec<String> {
    let known = known_uses(component);
    let ca_files = [layout.ca_certificate(), layout.ca_key(), layout.signer()];
    let names_the_ca = |value: &str| ca_files.contains(&own_name(value));
    let unknown = flags.iter().filter(|(flag, value)| names_the_ca(value) && !known.contains(flag));
    let mut problems: Vec<_> = unknown.map(|(flag, _)| would_not_reload(component, flag)).collect();
    for flag in known {
        match flags.get(flag) {
            Some(value) if names_the_ca(value) => {}
            Some(value) => problems.push(format!(
                "{component} has --{flag}={value}, and a rotation needs ca.crt and ca.key in one folder under {}",
                paths::KUBERNETES
            )),
            None => problems.push(format!("{component} does not have --{flag} as kubeadm sets it")),
        }
    }
    problems
}

pub fn would_not_reload(component: &str, flag: &str) -> String {
    format!("{component} has --{flag} on the root CA, and would not reload it")
}
