//! Decides which files to read as they are, and renders the kustomizations that cover the others.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashSet},
    env, fs,
    path::{Path, PathBuf},
};

use futures::{StreamExt, stream};
use keelwatch_input::{Source, manifests};
use keelwatch_node_files::read_limited;
use keelwatch_results::{Location, Skipped, text};
use keelwatch_x509::looks_like_material;
use serde_json::{Map, Value};

use crate::{
    PIPE_RENDERED,
    deployers::{self, Target},
    file_subject,
    kustomization::{self, References},
    render::{self, RenderError},
    walk::{Listing, has_objects},
};

const BUILDS_AT_ONCE: usize = 4;
pub const NOT_DEPLOYED: &str = "nothing deploys it";
pub const DELETE_IT: &str = "If it is meant to be deployed, include it somewhere. Otherwise delete it.";
pub(crate) const NO_KUSTOMIZE: &str = "no kustomize or kubectl to render it";
const INSTALL_KUSTOMIZE: &str = "To judge a kustomization, put `kustomize` or `kubectl` on the PATH.";

/// What `-f` names, ready for every audit.
#[derive(Clone, Default)]
pub struct Input {
    pub sources: Vec<Source>,
    /// Charts, templates and kustomizations that were not rendered, and folders that were not entered.
    pub skipped: Vec<Skipped>,
    /// The files that a kustomization includes, or that Flux or Argo CD deploys.
    pub claimed: BTreeSet<PathBuf>,
    pub(crate) known_alternatives: HashSet<PathBuf>,
    pub(crate) units: Vec<Unit>,
    /// What could not be listed, and why.
    pub(crate) errors: Vec<(String, String)>,
    /// The kustomizations that kustomize refused, and why.
    pub(crate) failed_builds: Vec<(String, String)>,
    /// The paths, as Flux and Argo CD objects write them, that lead to something in the input.
    pub(crate) followed: BTreeSet<String>,
    /// The subject and unit of each HelmRelease or Application whose chart the caller has rendered.
    pub(crate) rendered_deployers: BTreeSet<(String, usize)>,
    /// Each audit reads the files again, and a warning is logged only the first time.
    pub(crate) warnings: RefCell<BTreeSet<String>>,
    /// The canonical paths of the files that went into a successful build.
    rendered_files: BTreeSet<PathBuf>,
}

/// One stream of manifests: a file, or the output of a build.
#[derive(Clone)]
pub(crate) struct Unit {
    pub path: String,
    /// Its place in the tree, which decides its environment. For a target of Flux or Argo CD it is under the file
    /// that deploys it.
    pub position: PathBuf,
    pub content: Content,
    pub default_namespace: Option<String>,
    /// Flux's `targetNamespace`, which replaces an object's own.
    pub forced_namespace: Option<String>,
}

#[derive(Clone)]
pub(crate) enum Content {
    /// The position of a named file in `Input::sources`.
    Named(usize),
    InFolder,
    Rendered(String),
}

struct Build {
    /// The kustomization's file.
    file: PathBuf,
    position: PathBuf,
    wrapper: Value,
    references: References,
    default_namespace: Option<String>,
}

/// The listed files, from their canonical path to the path as the user would write it.
type Files = BTreeMap<PathBuf, PathBuf>;

impl Input {
    pub async fn load(sources: Vec<Source>) -> Self {
        Self::load_except(sources, &|_| false, &BTreeSet::new()).await
    }

    /// `claimed_elsewhere` is what the other side of a change claims. Whatever of that is unclaimed here is not
    /// deployed here, so it must not excuse what is.
    pub async fn load_except(
        sources: Vec<Source>,
        is_excluded: &dyn Fn(&Path) -> bool,
        claimed_elsewhere: &BTreeSet<PathBuf>,
    ) -> Self {
        let mut input = Self::default();
        let mut files = input.list(&sources);
        files.retain(|_, path| !is_excluded(path));
        input
            .skipped
            .retain(|it| !it.location.as_ref().is_some_and(|place| is_excluded(place.file.as_ref())));
        input.sources = sources;
        let (mut builds, deployed_files, passed_over) = input.follow_deployers(&files);
        let deployed_builds = builds.len();
        input.add_roots(&files, &mut builds);
        let mut covered = deployed_files;
        covered.extend(builds.iter().flat_map(|build| build.references.files.iter().cloned()));
        let as_listed = |path: &Path| path.strip_prefix(".").unwrap_or(path).to_owned();
        let roots = BTreeSet::from_iter(builds[deployed_builds..].iter().map(|build| as_listed(&build.file)));
        input.claimed =
            covered.iter().filter_map(|real| files.get(real)).map(|path| as_listed(path)).collect();
        input.claimed.retain(|path| !roots.contains(path));
        let is_dormant = |path: &Path| claimed_elsewhere.contains(&as_listed(path));
        let plain = files.iter().filter(|(real, path)| !covered.contains(*real) && !is_kustomization(path));
        let built_folders: BTreeSet<_> =
            builds.iter().flat_map(|it| &it.references.files).filter_map(|it| it.parent()).collect();
        for (real, path) in plain {
            // It would otherwise count as applied, and could excuse what the build lacks.
            if !real.parent().is_some_and(|folder| built_folders.contains(folder)) {
                match is_dormant(path) || passed_over.contains(real) {
                    true if has_objects(path) => input.skip("file", path, NOT_DEPLOYED, DELETE_IT),
                    true => {}
                    false => input.units.push(Unit::of(path, Content::InFolder)),
                }
            } else if has_objects(path) {
                input.skip(
                    "file",
                    path,
                    "its kustomization does not list it",
                    "To judge a file by itself, name it with `-f`.",
                );
            }
        }
        for build in builds.extract_if(deployed_builds.., |build| is_dormant(&build.file)) {
            input.skip("kustomization", build.file.parent().unwrap_or(&build.file), NOT_DEPLOYED, DELETE_IT);
        }
        builds.sort_by(|a, b| a.position.cmp(&b.position));
        input.render(builds).await;
        // A named file may override a Namespace of a folder.
        input.units.sort_by_key(|unit| matches!(unit.content, Content::Named(_)));
        input
    }

    /// Whether a build has already given the objects of this file, as they would be applied.
    pub fn has_rendered(&self, file: &Path) -> bool {
        !self.rendered_files.is_empty()
            && fs::canonicalize(file).is_ok_and(|it| self.rendered_files.contains(&it))
    }

    /// Says so if the object stands for manifests that were not read, as a HelmRelease does.
    pub fn unread_behind(&self, kind: &str, object: &Value, subject: &str) -> Option<Skipped> {
        let name = format!("/{}", object["metadata"]["name"].as_str().unwrap_or_default());
        let start = format!("{}/", kind.to_lowercase());
        // This is asked of plain files too, whose unit and namespace are not known.
        let is_rendered =
            self.rendered_deployers.iter().any(|(own, _)| own.starts_with(&start) && own.ends_with(&name));
        deployers::unread(kind, object, subject, &self.followed).filter(|_| !is_rendered)
    }

    /// Returns an absolute path as the user would write it.
    pub(crate) fn as_given(&self, real: &Path) -> PathBuf {
        let under = |given: &Path| Some(given.join(real.strip_prefix(fs::canonicalize(given).ok()?).ok()?));
        let folders = self.sources.iter().filter_map(|source| match source {
            Source::Folder(folder) => under(folder),
            Source::File { .. } => None,
        });
        let in_current =
            env::current_dir().ok().and_then(|current| Some(real.strip_prefix(current).ok()?.to_owned()));
        folders.chain(in_current).next().unwrap_or(real.to_owned())
    }

    fn list(&mut self, sources: &[Source]) -> Files {
        let mut listing = Listing::default();
        for (index, source) in sources.iter().enumerate() {
            match source {
                Source::Folder(folder) => listing.add_folder(folder),
                Source::File { path, .. } if is_kustomization(Path::new(path)) => {
                    listing.files.push(path.into())
                }
                Source::File { bytes, .. } if looks_like_material(bytes) => {}
                Source::File { path, .. } => {
                    self.units.push(Unit::of(Path::new(path), Content::Named(index)))
                }
            }
        }
        (self.skipped, self.errors) = (listing.skipped, listing.errors);
        // A link to a file is a file of its own, which may be in another environment than its target.
        let real = |path: &Path| match path.is_symlink() {
            true => std::path::absolute(path),
            false => fs::canonicalize(path),
        };
        listing.files.into_iter().map(|path| (real(&path).unwrap_or(path.clone()), path)).collect()
    }

    /// Returns a build for each target that is a kustomization, the plain files that became units, and those in a
    /// target's folder that it leaves out.
    fn follow_deployers(&mut self, files: &Files) -> (Vec<Build>, BTreeSet<PathBuf>, BTreeSet<PathBuf>) {
        let mut passed_over = BTreeSet::new();
        let mut builds = Vec::new();
        let mut deployed_files = BTreeSet::new();
        for (file, target) in
            files.values().flat_map(|file| targets_in(file).into_iter().map(move |it| (file, it)))
        {
            let Some(folder) = target.find_from(file).filter(|it| !it.join("Chart.yaml").exists()) else {
                continue;
            };
            let position = file.strip_prefix(".").unwrap_or(file).join(&target.cluster).join(&target.name);
            let inside = files.range(folder.clone()..).take_while(|(real, _)| real.starts_with(&folder));
            if let Some(file) = kustomization::file_in(&folder) {
                let build = Build::of(self.as_given(&file), &folder, &target.overlay);
                builds.push(Build { position, default_namespace: target.default_namespace.clone(), ..build });
            } else if inside.clone().next().is_some() {
                let mut plain = Vec::new();
                let (taken, others): (Vec<_>, Vec<_>) = inside
                    .partition(|(real, _)| real.strip_prefix(&folder).is_ok_and(|path| target.takes(path)));
                passed_over.extend(others.into_iter().map(|(real, _)| real.clone()));
                for (real, path) in taken {
                    let parents = real.ancestors().skip(1).take_while(|parent| *parent != folder);
                    match parents.filter_map(kustomization::file_in).last() {
                        None => plain.push((real, path)),
                        // Flux generates a kustomization that includes the outermost ones.
                        Some(outermost) if outermost == *real && target.is_flux => {
                            let build =
                                Build::of(path.clone(), real.parent().unwrap_or(&folder), &target.overlay);
                            builds.push(Build { position: below(&position, path), ..build });
                        }
                        Some(_) => {}
                    }
                }
                if !plain.is_empty() && target.overlay.keys().any(|field| field != "namespace") {
                    self.skip("overlay", file, "on files with no kustomization", PIPE_RENDERED);
                }
                deployed_files.extend(plain.iter().map(|(real, _)| (*real).clone()));
                self.units.extend(plain.into_iter().map(|(_, path)| Unit {
                    position: below(&position, path),
                    default_namespace: target.default_namespace.clone(),
                    forced_namespace:
                        target.overlay.get("namespace").and_then(Value::as_str).map(str::to_owned),
                    ..Unit::of(path, Content::InFolder)
                }));
            } else {
                continue;
            }
            if let Some(field) = target.unapplied_field {
                self.skip("overlay", file, &format!("{field} is not applied"), PIPE_RENDERED);
            }
            for file in target.unapplied_files(&folder) {
                self.skip("overlay", &self.as_given(&file), "it is not applied", PIPE_RENDERED);
            }
            self.followed.insert(target.path);
        }
        // A file that names a target is itself applied, by hand or by another target.
        passed_over.retain(|real| targets_in(real).is_empty());
        (builds, deployed_files, passed_over)
    }

    fn skip(&mut self, kind: &str, file: &Path, why: &str, remedy: &str) {
        let path = file.display().to_string();
        let skipped = Skipped::one(kind, file_subject(&path), why).with_remedy(remedy);
        self.skipped.push(skipped.at(Some(Location::of(&path))));
    }

    /// Adds each kustomization that no other build includes. A base is judged through its overlays.
    fn add_roots(&mut self, files: &Files, builds: &mut Vec<Build>) {
        let all = files.iter().filter(|(_, path)| is_kustomization(path));
        let mut candidates: Vec<_> = all
            .filter_map(|(real, path)| Some((real, Build::of(path.clone(), real.parent()?, &Map::new()))))
            .collect();
        // An overlay reads more files than its base, so it comes first.
        candidates.sort_by_key(|(_, build)| std::cmp::Reverse(build.references.files.len()));
        let mut included: BTreeSet<_> =
            builds.iter().flat_map(|build| build.references.files.clone()).collect();
        let mut components = Vec::new();
        for (real, build) in candidates {
            if kustomization::content_of(real)["kind"] == "Component" {
                components.push((real, build));
            } else if !included.contains(real) {
                included.extend(build.references.files.iter().cloned());
                builds.push(build);
            }
        }
        builds.extend(components.into_iter().filter(|(real, _)| !included.contains(*real)).map(
            |(_, mut unused)| {
                unused.wrapper = Value::Null;
                unused
            },
        ));
    }

    async fn render(&mut self, builds: Vec<Build>) {
        let run = async |build: Build| match build.obstacle() {
            Some(why) => (build, Err(why)),
            None => {
                let rendered = render::render(&build.wrapper).await;
                (build, Ok(rendered))
            }
        };
        let done: Vec<_> = stream::iter(builds).map(run).buffered(BUILDS_AT_ONCE).collect().await;
        for (build, rendered) in done {
            let (why, remedy) = match rendered {
                Ok(Ok(text)) => {
                    let Build { file, position, references, default_namespace, .. } = build;
                    self.rendered_files.extend(references.files);
                    self.units.push(Unit {
                        position,
                        default_namespace,
                        ..Unit::of(&file, Content::Rendered(text))
                    });
                    continue;
                }
                Ok(Err(RenderError::Failed(cause))) => {
                    self.failed_builds.push((build.file.display().to_string(), cause));
                    ("kustomize refuses it", PIPE_RENDERED)
                }
                Ok(Err(RenderError::NoProgram)) => (NO_KUSTOMIZE, INSTALL_KUSTOMIZE),
                Err(why) => (why, PIPE_RENDERED),
            };
            self.skip("kustomization", &build.file, why, remedy);
        }
    }
}

impl Unit {
    pub fn of(path: &Path, content: Content) -> Self {
        let position = path.strip_prefix(".").unwrap_or(path).to_owned();
        Self {
            path: path.display().to_string(),
            position,
            content,
            default_namespace: None,
            forced_namespace: None,
        }
    }
}

impl Build {
    fn of(file: PathBuf, real_folder: &Path, overlay: &Map<String, Value>) -> Self {
        let wrapper = render::wrapper(real_folder, overlay);
        let references = References::of(&wrapper, real_folder);
        let position = file.strip_prefix(".").unwrap_or(&file).to_owned();
        Self { file, position, wrapper, references, default_namespace: None }
    }

    /// An audit of files contacts no host, and runs no program that a repo names.
    fn obstacle(&self) -> Option<&'static str> {
        match () {
            _ if self.wrapper.is_null() => Some("a Component that nothing uses"),
            _ if self.references.has_remote => Some("it would fetch from a remote"),
            _ if self.references.has_helm_charts => Some("it needs Helm"),
            _ => None,
        }
    }
}

fn below(position: &Path, path: &Path) -> PathBuf {
    position.join(path.strip_prefix("/").unwrap_or(path))
}

/// Flux's own Kustomization is often kept in a file of this name too.
fn is_kustomization(path: &Path) -> bool {
    kustomization::is_called_one(path) && kustomization::content_of(path)["spec"].is_null()
}

fn targets_in(file: &Path) -> Vec<Target> {
    let bytes = read_limited(file).unwrap_or_default();
    let text = text::decode(&bytes).ok().filter(|text| deployers::may_be_in(text)).unwrap_or_default();
    let of_document = |content: Value| {
        let objects = manifests::objects(&content, 0, &[]).into_iter();
        Vec::from_iter(objects.flat_map(|(kind, object, _)| deployers::targets(kind, object)).flatten())
    };
    manifests::documents(&text).flat_map(|document| document.content).flat_map(of_document).collect()
}
