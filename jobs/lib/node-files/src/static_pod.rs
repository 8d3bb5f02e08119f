//! A control-plane component's manifest.

use keelwatch_input::manifests;
use keelwatch_results::text;

use crate::{Root, paths};

pub struct StaticPod {
    pub path: String,
    pub text: String,
    arguments: Vec<String>,
}

impl StaticPod {
    pub fn path_of(component: &str) -> String {
        format!("{}/manifests/{component}.yaml", paths::KUBERNETES)
    }

    /// Returns `None` on a host that does not run the component.
    pub fn read(root: &Root, component: &str) -> Result<Option<Self>, String> {
        let path = Self::path_of(component);
        let read = || {
            let text = text::decode(&root.read(&path).map_err(|error| error.to_string())?)?.into_owned();
            let pod = manifests::only_document(&text)?;
            let lists = ["command", "args"].map(|key| pod["spec"]["containers"][0][key].as_array());
            let words = lists.into_iter().flatten().flatten().filter_map(|word| word.as_str());
            Ok(Self { path: path.clone(), arguments: words.map(str::to_owned).collect(), text })
        };
        root.has(&path).then(read).transpose().map_err(|cause: String| format!("{path}: {cause}"))
    }

    /// Returns the flags that are written as `--name=value`.
    pub fn flags(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.arguments.iter().filter_map(|word| word.strip_prefix("--")?.split_once('='))
    }

    pub fn flag(&self, name: &str) -> Option<&str> {
        self.flags().rfind(|(own, _)| *own == name).map(|(_, value)| value)
    }

    /// Returns the address at which the component can be reached from its own host.
    pub fn address(&self, default_port: u16) -> (String, u16) {
        let bound = self.flag("bind-address").filter(|address| !["0.0.0.0", "::"].contains(address));
        let port = self.flag("secure-port").and_then(|port| port.parse().ok()).unwrap_or(default_port);
        (bound.or(self.flag("advertise-address")).unwrap_or("127.0.0.1").to_owned(), port)
    }
}
