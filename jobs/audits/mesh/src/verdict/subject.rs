//! A workload, with everything that affects how Linkerd treats it.

use keelwatch_input::manifests::placeholder;

use super::keys::{AWAIT, INJECT, NATIVE_SIDECAR, OPAQUE, SHUTDOWN, SKIP_INBOUND, SKIP_OUTBOUND, boolean};
use crate::{
    config::Config,
    objects::{Meta, PROXY, Workload},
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

    /// Whether setting this annotation on the pod would change nothing.
    pub fn already_has(&self, key: &str, value: &str) -> bool {
        let switch = |is_on| if is_on { "enabled" } else { "disabled" };
        let is_list = |default| self.ports(key, default) == Ports::read(value, &|_| None).0;
        match (key, self.setting(key)) {
            (OPAQUE, _) => is_list(&self.config.opaque),
            (SKIP_INBOUND, _) => is_list(&self.config.skip_inbound),
            (SKIP_OUTBOUND, _) => is_list(&self.config.skip_outbound),
            (_, Some(own)) => own == value,
            (AWAIT, None) => value == switch(self.config.awaits_proxy),
            (SHUTDOWN, None) => value == switch(self.config.has_shutdown_endpoint == Some(true)),
            _ => {
                NATIVE_SIDECAR.contains(&key)
                    && boolean(value).is_some()
                    && boolean(value) == self.has_native_sidecar()
            }
        }
    }

    /// Why the workload cannot be judged yet, if a value that the verdict depends on is filled in later.
    pub fn unresolved(&self) -> Option<&'static str> {
        let inherited = self.namespace.into_iter().flat_map(|namespace| &namespace.unresolved);
        let inherited = inherited.filter(|(key, _)| !self.workload.pod.annotations.contains_key(key));
        let mut all = self.workload.pod.unresolved.iter().chain(inherited);
        all.find(|(key, _)| [INJECT, OPAQUE, SKIP_INBOUND].contains(&key.as_str()))
            .map(|(_, why)| *why)
            .or_else(|| {
                let depends_on_it =
                    self.namespace.is_none() && !self.workload.pod.annotations.contains_key(INJECT);
                placeholder(&self.workload.namespace).filter(|_| depends_on_it)
            })
    }

    pub fn is_linkerds_own(&self) -> bool {
        let labels = &self.workload.pod.labels;
        ["linkerd.io/extension", "linkerd.io/control-plane-component"]
            .iter()
            .any(|key| labels.contains_key(*key))
    }

    /// Returns `None` if neither the workload, Linkerd's config nor its version says.
    pub fn has_native_sidecar(&self) -> Option<bool> {
        let own_proxy = self.workload.spec.containers.iter().find(|container| container.name == PROXY);
        let annotated = self.native_sidecar_setting().map(|(_, is_on)| is_on);
        own_proxy.map(|proxy| proxy.is_init).or(annotated).or(self.config.native_sidecars)
    }

    /// Every version that has native sidecars knows the alpha key.
    pub fn use_native_sidecar(&self) -> String {
        self.annotate(self.native_sidecar_setting().map_or(NATIVE_SIDECAR[2], |(key, _)| key), true)
    }

    fn native_sidecar_setting(&self) -> Option<(&'static str, bool)> {
        NATIVE_SIDECAR.iter().find_map(|key| Some((*key, boolean(self.setting(key)?)?)))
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
