//! Flux's and Argo CD's objects, which stand for manifests that are somewhere else.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use keelwatch_results::Skipped;
use serde_json::{Map, Value, json};
use wildmatch::WildMatch;

use crate::{NOT_RENDERED, PIPE_HELM, PIPE_RENDERED};

const FLUX: &str = "kustomize.toolkit.fluxcd.io";
const ARGO: &str = "argoproj.io";
/// Both tools have these fields of a kustomization, under the same names.
const SHARED_FIELDS: [&str; 6] =
    ["namespace", "namePrefix", "nameSuffix", "patches", "components", "commonAnnotations"];
const OLD_PATCH_FIELDS: [&str; 2] = ["patchesStrategicMerge", "patchesJson6902"];
const NAME_THE_REPO: &str =
    "To judge what Flux or Argo CD deploys from another folder or repo, name that with `-f`.";

/// A folder that a Flux Kustomization or an Argo CD Application deploys.
pub struct Target {
    pub name: String,
    /// It is relative to the root of a Git repo, which may not be this one.
    pub path: String,
    /// What the tool lays over the folder, as the fields of a kustomization.
    pub overlay: Map<String, Value>,
    /// For objects that name none.
    pub default_namespace: Option<String>,
    /// The cluster that Argo CD deploys it to, unless that is its own.
    pub cluster: String,
    is_recursive: bool,
    /// Argo CD's patterns of files.
    include: Option<String>,
    exclude: Option<String>,
    pub is_flux: bool,
    /// A field that keelwatch does not apply, although it says something that an audit reads.
    pub unapplied_field: Option<&'static str>,
}

pub fn may_be_in(text: &str) -> bool {
    text.contains(FLUX) || text.contains(ARGO) && text.contains("Application")
}

/// Returns an entry for each source of the object. It is `None` for a chart, a plugin or a repo's root.
pub fn targets(kind: &str, object: &Value) -> Vec<Option<Target>> {
    let spec = &object["spec"];
    let target = |path: &Value, overlay: &Value| {
        let fields =
            SHARED_FIELDS.iter().filter_map(|key| Some(((*key).to_owned(), overlay.get(key)?.clone())));
        Target {
            name: object["metadata"]["name"].as_str().unwrap_or_default().to_owned(),
            path: path.as_str().unwrap_or_default().trim_start_matches("./").trim_matches('/').to_owned(),
            overlay: fields
                .chain(images_in(overlay))
                .chain(replicas_in(overlay))
                .chain(labels_in(overlay))
                .collect(),
            is_flux: group_of(object) == FLUX,
            unapplied_field: [
                ("commonMetadata", &spec["commonMetadata"]),
                ("managedNamespaceMetadata", &spec["syncPolicy"]["managedNamespaceMetadata"]),
            ]
            .into_iter()
            .find(|(_, metadata)| {
                ["linkerd.io/", "pod-security."].iter().any(|key| metadata.to_string().contains(key))
            })
            .map(|(name, _)| name)
            .or(OLD_PATCH_FIELDS.into_iter().find(|name| !overlay[name].is_null())),
            default_namespace: None,
            cluster: String::new(),
            is_recursive: true,
            include: None,
            exclude: None,
        }
    };
    let names_a_folder = |target: &Target| !["", "."].contains(&target.path.as_str());
    match (group_of(object), kind) {
        (FLUX, "Kustomization") => {
            let mut target = target(&spec["path"], spec);
            target
                .overlay
                .extend(spec.get("targetNamespace").map(|name| ("namespace".to_owned(), name.clone())));
            vec![Some(target).filter(names_a_folder)]
        }
        (ARGO, "Application") => {
            let sources = spec["sources"].as_array().into_iter().flatten().chain(spec.get("source"));
            let of_source = |source: &Value| {
                let is_plain = ["chart", "helm", "plugin"].iter().all(|key| source[key].is_null());
                let target = Target {
                    default_namespace: spec["destination"]["namespace"].as_str().map(str::to_owned),
                    is_recursive: source["directory"]["recurse"] == true,
                    include: source["directory"]["include"].as_str().map(str::to_owned),
                    exclude: source["directory"]["exclude"].as_str().map(str::to_owned),
                    cluster: cluster_of(&spec["destination"]),
                    ..target(&source["path"], &source["kustomize"])
                };
                Some(target).filter(|target| is_plain && names_a_folder(target))
            };
            sources.map(of_source).collect()
        }
        _ => Vec::new(),
    }
}

/// Argo CD writes each as `[OLD=]NEW[:TAG]`. Only a new name can change what an audit makes of an image.
fn images_in(overlay: &Value) -> Option<(String, Value)> {
    let as_kustomize_has_it = |image: &Value| match image.as_str() {
        Some(text) => text.split_once('=').map(|(name, new)| json!({"name": name, "newName": new})),
        None => Some(image.clone()),
    };
    let images = Vec::from_iter(overlay["images"].as_array()?.iter().filter_map(as_kustomize_has_it));
    (!images.is_empty()).then(|| ("images".to_owned(), images.into()))
}

/// Argo CD takes a count as a number or as a string.
fn replicas_in(overlay: &Value) -> Option<(String, Value)> {
    let as_kustomize_has_it = |entry: &Value| {
        let count = entry["count"].as_u64().or_else(|| entry["count"].as_str()?.parse().ok());
        json!({"name": entry["name"], "count": count})
    };
    Some(("replicas".to_owned(), overlay["replicas"].as_array()?.iter().map(as_kustomize_has_it).collect()))
}

fn labels_in(overlay: &Value) -> Option<(String, Value)> {
    let labels = json!([{
        "pairs": overlay["commonLabels"].as_object()?,
        "includeSelectors": overlay["labelWithoutSelector"] != true,
        "includeTemplates": overlay["labelIncludeTemplates"] == true,
    }]);
    Some(("labels".to_owned(), labels))
}

/// The files in an Application's folder with which Argo CD overrides its source.
pub fn argo_overrides(folder: &Path, application: &str) -> Vec<PathBuf> {
    let names = [".argocd-source.yaml".to_owned(), format!(".argocd-source-{application}.yaml")];
    names.into_iter().map(|name| folder.join(name)).filter(|file| file.is_file()).collect()
}

fn cluster_of(destination: &Value) -> String {
    let named = destination["name"].as_str().or(destination["server"].as_str()).unwrap_or_default();
    let is_its_own = named == "in-cluster" || named.contains("kubernetes.default.svc");
    if is_its_own { String::new() } else { named.trim_start_matches("https://").replace('/', "-") }
}

impl Target {
    /// `file` is relative to the target's folder.
    pub fn takes(&self, file: &Path) -> bool {
        let matches = |patterns: &String| {
            let mut each = patterns.trim_matches(['{', '}']).split(',');
            each.any(|pattern| WildMatch::new(pattern.trim()).matches(&file.to_string_lossy()))
        };
        (self.is_recursive || file.iter().count() == 1)
            && self.include.as_ref().filter(|it| !it.is_empty()).is_none_or(matches)
            && !self.exclude.as_ref().is_some_and(matches)
    }

    /// The files with which its tool changes what is deployed from `folder`. keelwatch does not follow them.
    pub fn unapplied_files(&self, folder: &Path) -> Vec<PathBuf> {
        if !self.is_flux {
            return argo_overrides(folder, &self.name);
        }
        let up_to_the_root = folder.ancestors().take(Path::new(&self.path).iter().count() + 1);
        up_to_the_root.map(|folder| folder.join(".sourceignore")).filter(|file| file.is_file()).collect()
    }

    /// Looks for the folder from each parent of the file that names it, up to the root of its repo.
    pub fn find_from(&self, file: &Path) -> Option<PathBuf> {
        let file = fs::canonicalize(file).ok()?;
        let repo = file.ancestors().find(|folder| folder.join(".git").exists()).unwrap_or(Path::new("/"));
        let parents = file.ancestors().skip(1).take_while(|folder| folder.starts_with(repo));
        parents
            .filter_map(|parent| fs::canonicalize(parent.join(&self.path)).ok())
            .find(|folder| folder.is_dir())
    }
}

/// Says so if the object stands for manifests that were not read. `followed` has the paths of the targets that were.
pub fn unread(kind: &str, object: &Value, subject: &str, followed: &BTreeSet<String>) -> Option<Skipped> {
    let targets = targets(kind, object);
    let is_followed = |target: &Option<Target>| target.as_ref().is_some_and(|it| followed.contains(&it.path));
    let (noun, why, remedy) = match (group_of(object), kind) {
        ("helm.toolkit.fluxcd.io" | "helm.fluxcd.io", "HelmRelease") | ("helm.cattle.io", "HelmChart") => {
            (kind, NOT_RENDERED, PIPE_HELM)
        }
        (ARGO, "ApplicationSet")
        | ("template.openshift.io", "Template")
        | ("fluxcd.controlplane.io", "ResourceSet") => (kind, NOT_RENDERED, PIPE_RENDERED),
        _ if targets.iter().all(is_followed) => return None,
        (FLUX, _) => ("Flux Kustomization", "its source is not in the input", NAME_THE_REPO),
        _ if targets.iter().any(Option::is_none) => (kind, NOT_RENDERED, PIPE_HELM),
        _ => (kind, "its source is not in the input", NAME_THE_REPO),
    };
    Some(Skipped::one(noun, subject, why).with_remedy(remedy))
}

fn group_of(object: &Value) -> &str {
    object["apiVersion"].as_str().unwrap_or_default().split('/').next().unwrap_or_default()
}
