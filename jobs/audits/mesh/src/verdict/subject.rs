//! A workload, with everything that affects how Linkerd treats it.

use super::keys::OPAQUE;
use crate::{
    config::Config,
    objects::{Meta, Workload},
    ports::Ports,
};

pub struct WorkloadSubject<'a> {
    pub workload: &'a Workload,
    /// This is `None` if the namespace is not in the input.
    pub namespace: Option<&'a Meta>,
    pub config: &'a Config,
}

impl WorkloadSubject<'_> {
    /// Returns the pod's annotation, or else its namespace's.
    pub fn setting(&self, key: &str) -> Option<&str> {
        let inherited = || self.namespace.filter(|_| !key.starts_with("config.beta."))?.annotations.get(key);
        self.workload.pod.annotations.get(key).or_else(inherited).map(String::as_str)
    }

    pub fn ports(&self, key: &str, default: &Ports) -> Ports {
        let resolve = |name: &str| self.workload.port_named(name).filter(|_| key == OPAQUE);
        self.setting(key).map_or(default.clone(), |text| Ports::read(text, &resolve).0)
    }

    /// Returns a remedy that says where to set this annotation.
    pub fn annotate(&self, key: &str, value: impl std::fmt::Display) -> String {
        let path = self.workload.pod_path;
        format!(
            "Set `{key}: \"{value}\"` in {}.",
            if path.contains(' ') { path.to_owned() } else { format!("`{path}.annotations`") }
        )
    }
}
