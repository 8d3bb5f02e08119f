//! What a kustomization refers to.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use keelwatch_input::manifests;
use keelwatch_node_files::read_limited;
use keelwatch_results::text;
use serde_json::Value;

const FILE_NAMES: [&str; 3] = ["kustomization.yaml", "kustomization.yml", "Kustomization"];
/// The fields whose values may be paths or URLs. `literals`, inline patches and the like are not among them.
const PATH_FIELDS: [&str; 15] = [
    "resources",
    "bases",
    "components",
    "crds",
    "generators",
    "transformers",
    "validators",
    "configurations",
    "patchesStrategicMerge",
    "path",
    "files",
    "envs",
    "env",
    "valuesFile",
    "additionalValuesFiles",
];

/// Everything that a build would read, at any depth. The paths are canonical.
#[derive(Default)]
pub struct References {
    pub files: BTreeSet<PathBuf>,
    pub has_remote: bool,
    pub has_helm_charts: bool,
}

pub fn is_called_one(path: &Path) -> bool {
    FILE_NAMES.iter().any(|name| path.ends_with(name))
}

pub fn file_in(folder: &Path) -> Option<PathBuf> {
    FILE_NAMES.iter().map(|name| folder.join(name)).find(|file| file.is_file())
}

/// Returns null if the file cannot be read. kustomize then says why.
pub fn content_of(file: &Path) -> Value {
    let text = read_limited(file).ok().and_then(|bytes| text::decode(&bytes).ok().map(String::from));
    text.and_then(|text| manifests::documents(&text).next()?.content.ok()).unwrap_or_default()
}

impl References {
    /// `folder` is where the kustomization's relative paths start.
    pub fn of(kustomization: &Value, folder: &Path) -> Self {
        let mut references = Self::default();
        references.follow(kustomization, folder);
        references
    }

    fn follow(&mut self, kustomization: &Value, folder: &Path) {
        self.has_helm_charts |= kustomization["helmCharts"].is_array();
        for written in paths_in(kustomization, false) {
            // A generator's file may be written as KEY=PATH.
            let candidates = [Some(written), written.split_once('=').map(|(_, path)| path)];
            match candidates.into_iter().flatten().find_map(|path| fs::canonicalize(folder.join(path)).ok()) {
                None => self.has_remote |= is_remote(written),
                Some(base) if base.is_dir() => {
                    let file = file_in(&base).and_then(|file| fs::canonicalize(file).ok());
                    if let Some(file) = file.filter(|file| self.files.insert(file.clone())) {
                        self.follow(&content_of(&file), &base);
                    }
                }
                Some(file) => _ = self.files.insert(file),
            }
        }
    }
}

fn paths_in(value: &Value, is_path_field: bool) -> Vec<&str> {
    match value {
        Value::String(text) if is_path_field && !text.trim_end().contains('\n') => vec![text],
        Value::Array(items) => items.iter().flat_map(|item| paths_in(item, is_path_field)).collect(),
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(key, value)| paths_in(value, PATH_FIELDS.contains(&key.as_str())))
            .collect(),
        _ => Vec::new(),
    }
}

/// kustomize takes URLs, `user@host:repo` and `github.com/…`, with or without `git::` in front.
fn is_remote(path: &str) -> bool {
    let path = path.to_lowercase();
    ["://", "@", "github.com", "git::"].iter().any(|sign| path.contains(sign))
}
