//! A control-plane component's manifest.

use keelwatch_input::manifests;
use keelwatch_results::text;
use serde_json::Value;

use crate::{Root, paths};

pub struct StaticPod {
    pub path: String,
    pub text: String,
    pub flags: Flags,
    /// Each hostPath volume's place in the container, and on the host.
    mounts: Vec<(String, String)>,
}

/// A program's flags, written as `--name=value` or `--name value`.
#[derive(Debug, Clone, Default)]
pub struct Flags(Vec<(String, String)>);

impl StaticPod {
    pub const COMPONENTS: [&str; 4] = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"];

    pub fn path_of(component: &str) -> String {
        format!("{}/manifests/{component}.yaml", paths::KUBERNETES)
    }

    /// Returns `None` on a host that does not run the component.
    pub fn read(root: &Root, component: &str) -> Result<Option<Self>, String> {
        let path = Self::path_of(component);
        let read = || Self::parse(&path, &root.read(&path).map_err(|error| error.to_string())?);
        root.has(&path).then(read).transpose().map_err(|cause| format!("{path}: {cause}"))
    }

    pub fn parse(path: &str, bytes: &[u8]) -> Result<Self, String> {
        let text = text::decode(bytes)?.into_owned();
        let spec = &manifests::only_document(&text)?["spec"];
        let lists = ["command", "args"].map(|key| items(&spec["containers"][0][key]));
        let words = Vec::from_iter(lists.into_iter().flatten().filter_map(Value::as_str));
        Ok(Self { path: path.to_owned(), flags: Flags::of(&words), mounts: host_mounts(spec), text })
    }

    /// The host's certificates, keys and kubeconfigs that the flags name.
    pub fn credential_files(&self) -> impl Iterator<Item = String> {
        let is_a_credential =
            |path: &&str| [".crt", ".key", ".pub", ".pem", ".conf"].iter().any(|end| path.ends_with(end));
        self.flags
            .iter()
            .map(|(_, value)| value)
            .filter(is_a_credential)
            .filter_map(|path| self.on_host(path))
    }

    /// Where a path of the container is on the host. It is `None` for a file of the image.
    pub fn on_host(&self, path: &str) -> Option<String> {
        let covering = self.mounts.iter().filter(|(inside, _)| paths::is_within(path, inside));
        let (inside, outside) = covering.max_by_key(|(inside, _)| inside.len())?;
        Some(format!("{outside}{}", path.strip_prefix(inside.as_str())?))
    }

    /// Returns the address at which the component can be reached from its own host.
    pub fn address(&self, default_port: u16) -> (String, u16) {
        let bound = self.flags.get("bind-address").filter(|address| !["0.0.0.0", "::"].contains(address));
        let port = self.flags.get("secure-port").and_then(|port| port.parse().ok()).unwrap_or(default_port);
        (bound.or(self.flags.get("advertise-address")).unwrap_or("127.0.0.1").to_owned(), port)
    }
}

impl Flags {
    pub fn of<S: AsRef<str>>(words: &[S]) -> Self {
        let flag = |(index, word): (usize, &S)| {
            let flag = word.as_ref().strip_prefix("--")?;
            let next = || words.get(index + 1).map(S::as_ref).filter(|next| !next.starts_with('-'));
            let (name, value) = flag.split_once('=').or_else(|| Some((flag, next()?)))?;
            Some((name.to_owned(), value.to_owned()))
        };
        Self(words.iter().enumerate().filter_map(flag).collect())
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// The last one counts.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().rfind(|(own, _)| *own == name).map(|(_, value)| value)
    }
}

fn host_mounts(spec: &Value) -> Vec<(String, String)> {
    let mount = |mount: &Value| {
        let volume = items(&spec["volumes"]).find(|volume| volume["name"] == mount["name"])?;
        let path = |value: &Value| Some(value.as_str()?.trim_end_matches('/').to_owned());
        Some((path(&mount["mountPath"])?, path(&volume["hostPath"]["path"])?))
    };
    items(&spec["containers"][0]["volumeMounts"]).filter_map(mount).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
