//! Reads the Kubernetes objects in the files and folders of `-f`, one at a time.

use std::path::Path;

use keelwatch_input::{
    Source,
    manifests::{self, Document},
};
use keelwatch_node_files::read_limited;
use keelwatch_results::{Finding, Location, Severity, text};
use keelwatch_x509::looks_like_material;
use serde_json::Value;
use walkdir::WalkDir;

pub struct Object<'a> {
    pub kind: &'a str,
    pub content: &'a Value,
    /// The namespace that it gets if it names none.
    pub default_namespace: &'a str,
    pub location: Location,
}

/// What was left out.
#[derive(Default)]
pub struct Reading {
    pub unreadable: Vec<Finding>,
    pub notes: Vec<String>,
}

/// `visit` returns what is wrong with an object that it cannot use. That, like a broken document, becomes a finding
/// with the code `unreadable_code`.
pub fn read(
    sources: &[Source],
    default_namespace: &str,
    unreadable_code: &str,
    visit: &mut dyn FnMut(Object) -> Result<(), String>,
) -> Reading {
    let mut reader =
        ManifestReader { reading: Reading::default(), default_namespace, unreadable_code, visit };
    for source in sources {
        match source {
            Source::File { path, bytes } if !looks_like_material(bytes) => reader.add_file(path, bytes),
            Source::File { .. } => {}
            Source::Folder(folder) => reader.add_folder(folder),
        }
    }
    reader.reading
}

struct ManifestReader<'a> {
    reading: Reading,
    default_namespace: &'a str,
    unreadable_code: &'a str,
    visit: &'a mut dyn FnMut(Object) -> Result<(), String>,
}

impl ManifestReader<'_> {
    /// Hidden folders, links to folders and charts' templates are left out.
    fn add_folder(&mut self, folder: &Path) {
        let mut walk = WalkDir::new(folder).min_depth(1).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    let place = Location::of(&error.path().unwrap_or(folder).display().to_string());
                    self.broken(place, &error.io_error().map_or(error.to_string(), ToString::to_string));
                    continue;
                }
            };
            let path = entry.path().display().to_string();
            let name = entry.file_name().to_string_lossy();
            if entry.file_type().is_dir() {
                if name == "templates" && entry.path().with_file_name("Chart.yaml").exists() {
                    self.reading
                        .notes
                        .push(format!("{path} is not rendered: pipe `helm template` to `-f -`"));
                    walk.skip_current_dir();
                } else if name.starts_with('.') {
                    walk.skip_current_dir();
                }
            } else if [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending)) {
                match read_limited(entry.path()) {
                    // A folder of manifests can contain other programs' files, which may not be valid
                    // Kubernetes YAML.
                    Ok(bytes) if text::decode(&bytes).is_ok_and(|text| !text.contains("kind")) => {}
                    Ok(bytes) => self.add_file(&path, &bytes),
                    Err(error) => self.broken(Location::of(&path), &error.to_string()),
                }
            }
        }
    }

    fn add_file(&mut self, path: &str, bytes: &[u8]) {
        let text = match text::decode(bytes) {
            Ok(text) => text,
            Err(problem) => return self.broken(Location::of(path), &problem),
        };
        for Document { line, content, item_lines, template, namespace } in manifests::documents(&text) {
            let at = |line| Location { line: Some(line), template: template.clone(), ..Location::of(path) };
            let Ok(content) = content.inspect_err(|problem| self.broken(at(line), problem)) else { continue };
            let objects = manifests::objects(&content, line, &item_lines);
            let default_namespace = namespace.as_deref().unwrap_or(self.default_namespace);
            for (kind, content, line) in objects.into_iter().filter(|(kind, ..)| !kind.is_empty()) {
                let visited = (self.visit)(Object { kind, content, default_namespace, location: at(line) });
                visited.unwrap_or_else(|problem| self.broken(at(line), &format!("line {line}: {problem}")));
            }
        }
    }

    fn broken(&mut self, location: Location, problem: &str) {
        let message = format!("{}: {problem}", location.file);
        let subject = format!("file/{}", location.file.trim_start_matches('/'));
        let remedy = "Fix the file, then run the audit again. The other documents were checked.";
        let finding = Finding::new(self.unreadable_code, Severity::Unknown, subject, message, remedy);
        self.reading.unreadable.push(Finding { location: Some(location), ..finding });
    }
}
