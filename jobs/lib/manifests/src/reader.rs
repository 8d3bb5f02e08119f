//! Hands an audit each object of the input, and sorts what it keeps into environments.

use std::{
    borrow::Cow,
    collections::HashMap,
    path::{Path, PathBuf},
};

use keelwatch_input::{
    Source,
    manifests::{self, Document, ENCRYPTED},
};
use keelwatch_node_files::read_limited;
use keelwatch_results::{Finding, Location, Severity, Skipped, text};
use serde_json::Value;

use crate::{
    Environment, GIT_CRYPT_HEADER, Input, NOT_RENDERED, PIPE_RENDERED, PIPE_SOPS,
    definitions::Definitions,
    environments, file_subject,
    input::{Content, Unit},
    kinds, render,
};

const KINDS_WITHOUT_NAMESPACE: [&str; 4] =
    ["Namespace", "ClusterIssuer", "ValidatingWebhookConfiguration", "MutatingWebhookConfiguration"];

pub struct Object<'a> {
    pub kind: &'a str,
    pub content: &'a Value,
    /// Its own namespace, or the one that it would be given.
    pub namespace: &'a str,
    pub location: Location,
    /// Which file or build it is from. Two overlays of one base have the same location.
    pub unit: usize,
}

/// What an audit keeps of the objects.
pub trait Collection: Default + Clone {
    /// Returns whether it kept the object, or what is wrong with one that it cannot use.
    fn add(&mut self, object: &Object) -> Result<bool, String>;

    /// Adds the objects of a later file.
    fn merge(&mut self, later: Self);
}

pub struct Reading<T> {
    /// There is always at least one.
    pub environments: Vec<Environment<T>>,
    /// How many objects there were, of any kind.
    pub objects: usize,
    /// Broken files, documents and objects.
    pub unreadable: Vec<Finding>,
    pub failed_builds: Vec<Finding>,
    pub skipped: Vec<Skipped>,
    pub notes: Vec<String>,
}

/// The findings get the code `unreadable_code`.
pub fn read<T: Collection>(input: &Input, default_namespace: &str, unreadable_code: &str) -> Reading<T> {
    let mut reader = Reader::new(input, default_namespace);
    let mut definitions = Definitions::default();
    let mut collections = Vec::new();
    for (index, unit) in input.units.iter().enumerate() {
        let mut collection = T::default();
        reader.read_unit(index, &mut |object| {
            if collection.add(&object)? {
                definitions.add(&object, matches!(unit.content, Content::Named(_)));
            }
            Ok(())
        });
        collections.push(collection);
    }
    let positions = Vec::from_iter(input.units.iter().map(|unit| unit.position.as_path()));
    let mut alternatives = environments::alternatives(&positions, definitions.conflicts());
    alternatives.extend(input.known_alternatives.iter().cloned());
    let partition = environments::partition(&positions, &alternatives);
    let finding = |(location, problem): (Location, String), remedy| {
        let message = format!("{}: {problem}", location.file);
        let finding =
            Finding::new(unreadable_code, Severity::Unknown, file_subject(&location.file), message, remedy);
        Finding { location: Some(location), ..finding }
    };
    let fix_it = "Fix the file, then run the audit again. The other documents were checked.";
    let unlisted = input.errors.iter().map(|(path, cause)| (Location::of(path), cause.clone()));
    let mut skipped = [input.skipped.clone(), reader.skipped, definitions.replaced_in(&partition)].concat();
    skipped.sort();
    skipped.dedup();
    Reading {
        environments: assemble(partition, collections),
        objects: reader.objects,
        unreadable: unlisted.chain(reader.broken).map(|problem| finding(problem, fix_it)).collect(),
        failed_builds: input.failed_build_findings(unreadable_code),
        skipped,
        notes: reader.notes,
    }
}

/// For an audit that reads plain files by itself. It returns nothing about what it could not read.
pub fn each_rendered_object(input: &Input, default_namespace: &str, visit: &mut dyn FnMut(Object)) {
    visit_units(input, default_namespace, |unit| matches!(unit.content, Content::Rendered(_)), visit)
}

/// It returns nothing about what it could not read.
pub fn each_object(input: &Input, default_namespace: &str, visit: &mut dyn FnMut(Object)) {
    visit_units(input, default_namespace, |_| true, visit)
}

fn visit_units(
    input: &Input,
    default_namespace: &str,
    is_wanted: fn(&Unit) -> bool,
    visit: &mut dyn FnMut(Object),
) {
    let mut reader = Reader::new(input, default_namespace);
    reader.visits_everything = true;
    for (index, _) in input.units.iter().enumerate().filter(|(_, unit)| is_wanted(unit)) {
        reader.read_unit(index, &mut |object| {
            visit(object);
            Ok(())
        });
    }
}

impl Input {
    pub fn failed_build_findings(&self, code: &str) -> Vec<Finding> {
        let finding = |(path, cause): &(String, String)| {
            let message = format!("kustomize cannot build {path}, so its objects were not judged: {cause}");
            let remedy = "Run `kubectl kustomize` on its folder for the details, and fix it. Or pipe your own build's output to `-f -`.";
            let finding = Finding::new(code, Severity::Unknown, file_subject(path), message, remedy);
            Finding { location: Some(Location::of(path)), ..finding }
        };
        self.failed_builds.iter().map(finding).collect()
    }
}

impl Object<'_> {
    /// Such as `deployment/shop/web`.
    pub fn subject(&self) -> String {
        let metadata = &self.content["metadata"];
        let name = metadata["name"].as_str().or(metadata["generateName"].as_str()).unwrap_or_default();
        match KINDS_WITHOUT_NAMESPACE.contains(&self.kind) {
            true => format!("{}/{name}", self.kind.to_lowercase()),
            false => format!("{}/{}/{name}", self.kind.to_lowercase(), self.namespace),
        }
    }

    pub(crate) fn skipped(&self, why: &str, remedy: &str) -> Skipped {
        Skipped::one(self.kind, self.subject(), why).with_remedy(remedy).at(Some(self.location.clone()))
    }
}

/// A collection is copied only for the environments that share it.
fn assemble<T: Collection>(
    partition: Vec<(Option<String>, Vec<usize>)>,
    mut collections: Vec<T>,
) -> Vec<Environment<T>> {
    let mut uses_left = vec![0; collections.len()];
    partition.iter().flat_map(|(_, units)| units).for_each(|unit| uses_left[*unit] += 1);
    let mut environments = Vec::new();
    for (name, units) in partition {
        let mut objects = T::default();
        for unit in units {
            uses_left[unit] -= 1;
            let own = &mut collections[unit];
            objects.merge(if uses_left[unit] == 0 { std::mem::take(own) } else { own.clone() });
        }
        environments.push(Environment { name, objects });
    }
    environments.extend(environments.is_empty().then(|| Environment { name: None, objects: T::default() }));
    environments
}

struct Reader<'a> {
    input: &'a Input,
    default_namespace: &'a str,
    /// Even encrypted Secrets, and objects that stand for others.
    visits_everything: bool,
    objects: usize,
    broken: Vec<(Location, String)>,
    skipped: Vec<Skipped>,
    notes: Vec<String>,
    /// The kind, name and line of each object in the files that rendered objects came from.
    origins: HashMap<PathBuf, Vec<(String, String, usize)>>,
}

type Visit<'a> = &'a mut dyn FnMut(Object) -> Result<(), String>;

impl<'a> Reader<'a> {
    fn new(input: &'a Input, default_namespace: &'a str) -> Self {
        let (broken, skipped, notes, origins) = Default::default();
        Self {
            input,
            default_namespace,
            visits_everything: false,
            objects: 0,
            broken,
            skipped,
            notes,
            origins,
        }
    }

    fn read_unit(&mut self, index: usize, visit: Visit) {
        let unit = &self.input.units[index];
        let bytes = match (&unit.content, &self.input.sources) {
            (Content::Rendered(text), _) => Ok(Cow::Borrowed(text.as_bytes())),
            (Content::Named(index), sources) if let Source::File { bytes, .. } = &sources[*index] => {
                Ok(bytes.into())
            }
            _ => read_limited(Path::new(&unit.path)).map(Cow::Owned).map_err(|error| error.to_string()),
        };
        if bytes.as_ref().is_ok_and(|bytes| bytes.starts_with(GIT_CRYPT_HEADER)) {
            return self.skip_file("file", unit, "git-crypt");
        }
        let text = match bytes.as_ref().map_err(Clone::clone).and_then(|bytes| text::decode(bytes)) {
            Ok(text) => text,
            Err(problem) => return self.broken.push((Location::of(&unit.path), problem)),
        };
        // A folder also holds other programs' files, which may not be valid Kubernetes YAML.
        let is_in_folder = matches!(unit.content, Content::InFolder);
        if is_in_folder && !text.contains("kind") && !text.contains("apiVersion") {
            return;
        }
        for document in manifests::documents(&text) {
            let location = Location { line: Some(document.line), ..Location::of(&unit.path) };
            match &document.content {
                Ok(content) => self.read_document(index, &document, content, visit),
                Err(_) if is_in_folder && text.contains("{{") => {
                    self.skip_file("template", unit, NOT_RENDERED)
                }
                Err(problem) => {
                    self.broken.push((Location { template: document.template, ..location }, problem.clone()))
                }
            }
        }
    }

    fn read_document(&mut self, index: usize, document: &Document, content: &Value, visit: Visit) {
        let unit = &self.input.units[index];
        let inherited = document.namespace.as_ref().or(unit.default_namespace.as_ref());
        let inherited = inherited.map_or(self.default_namespace, String::as_str);
        let objects = manifests::objects(content, document.line, &document.item_lines);
        if let Some(line) = document.repeated_key.filter(|_| content["kind"].is_string()) {
            let warning =
                format!("{}: line {line} repeats a key. As with kubectl, its last value is used", unit.path);
            if self.input.warnings.borrow_mut().insert(warning.clone()) {
                tracing::warn!("{}", text::printable(&warning));
            }
            self.notes.push(warning);
        }
        if content["kind"].is_null()
            && ["apiVersion", "metadata", "spec"].iter().all(|key| !content[key].is_null())
        {
            let location = Location { line: Some(document.line), ..Location::of(&unit.path) };
            self.broken.push((location, format!("line {}: the object has no kind", document.line)));
        }
        for (kind, content, line) in objects.into_iter().filter(|(kind, ..)| !kind.is_empty()) {
            self.objects += 1;
            let own = content["metadata"]["namespace"].as_str().filter(|name| !name.is_empty());
            let location = match unit.content {
                Content::Rendered(_) => self.origin_of(kind, content).unwrap_or_else(|| Location {
                    template: document.template.clone(),
                    ..Location::of(&unit.path)
                }),
                _ => Location {
                    line: Some(line),
                    template: document.template.clone(),
                    ..Location::of(&unit.path)
                },
            };
            let namespace = unit.forced_namespace.as_deref().or(own).unwrap_or(inherited);
            let object = Object { kind, content, namespace, location: location.clone(), unit: index };
            if manifests::placeholder(kind) == Some(ENCRYPTED) {
                self.skip_file("file", unit, ENCRYPTED);
            } else if let Some(skipped) = self.reason_to_skip(&object) {
                self.skipped.push(skipped);
            } else if let Err(problem) = visit(object) {
                self.broken.push((location, format!("line {line}: {problem}")));
            }
        }
    }

    fn reason_to_skip(&self, object: &Object) -> Option<Skipped> {
        match object.kind {
            _ if self.visits_everything => None,
            "Secret" if object.content["sops"].is_object() => Some(object.skipped(ENCRYPTED, PIPE_SOPS)),
            kind if kinds::is_unknown(kind, object.content) => {
                Some(object.skipped("no such kind", "Correct its `kind` or its `apiVersion`."))
            }
            _ if self.input.rendered_deployers.contains(&(object.subject(), object.unit)) => None,
            kind => {
                let unread = crate::deployers::unread(kind, object.content, "", &self.input.followed)?;
                Some(Skipped { what: object.subject(), ..unread }.at(Some(object.location.clone())))
            }
        }
    }

    fn skip_file(&mut self, kind: &str, unit: &Unit, why: &str) {
        let remedy = if why == ENCRYPTED { PIPE_SOPS } else { PIPE_RENDERED };
        let skipped = Skipped::one(kind, file_subject(&unit.path), why).with_remedy(remedy);
        self.skipped.push(skipped.at(Some(Location::of(&unit.path))));
    }

    /// kustomize may have added a prefix or a suffix to the name.
    fn origin_of(&mut self, kind: &str, object: &Value) -> Option<Location> {
        let file = render::origin_of(object)?;
        let location = Location::of(&self.input.as_given(&file).display().to_string());
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let in_file = self.origins.entry(file).or_insert_with_key(|file| objects_in(file));
        let matching =
            in_file.iter().filter(|(its_kind, its_name, _)| its_kind == kind && name.contains(its_name));
        Some(Location {
            line: matching.max_by_key(|(_, name, _)| name.len()).map(|(.., line)| *line),
            ..location
        })
    }
}

fn objects_in(file: &Path) -> Vec<(String, String, usize)> {
    let bytes = read_limited(file).unwrap_or_default();
    let text = text::decode(&bytes).unwrap_or_default();
    let describe = |Document { line, content, .. }| {
        let content: Value = content.ok()?;
        Some((content["kind"].as_str()?.to_owned(), content["metadata"]["name"].as_str()?.to_owned(), line))
    };
    manifests::documents(&text).filter_map(describe).collect()
}
