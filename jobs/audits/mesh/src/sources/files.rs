//! Reads objects from manifest files.

use std::path::Path;

use keelwatch_input::{
    Source,
    manifests::{self, Document},
};
use keelwatch_node_files::read_limited;
use keelwatch_results::{Location, Severity, text};
use keelwatch_x509::looks_like_material;
use walkdir::WalkDir;

use crate::{
    Options,
    objects::{ObjectLocation, Objects, UNREADABLE},
};

pub fn read(sources: &[Source], options: &Options) -> Objects {
    let mut reader = ManifestReader { objects: Objects::default(), namespace: &options.default_namespace };
    for source in sources {
        match source {
            Source::File { path, bytes } if !looks_like_material(bytes) => reader.add_file(path, bytes),
            Source::File { .. } => {}
            Source::Folder(folder) => reader.add_folder(folder),
        }
    }
    reader.objects
}

struct ManifestReader<'a> {
    objects: Objects,
    namespace: &'a str,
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
                    self.objects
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
            let namespace = namespace.as_deref();
            for (kind, object, line) in objects.into_iter().filter(|(kind, ..)| !kind.is_empty()) {
                let added =
                    self.objects.add(kind, object, namespace.unwrap_or(self.namespace), Some(at(line)));
                added.unwrap_or_else(|problem| self.broken(at(line), &format!("line {line}: {problem}")));
            }
        }
    }

    fn broken(&mut self, location: Location, problem: &str) {
        let message = format!("{}: {problem}", location.file);
        let subject = format!("file/{}", location.file.trim_start_matches('/'));
        let place = ObjectLocation { subject, location: Some(location) };
        self.objects.findings.push(place.finding(
            UNREADABLE,
            Severity::Unknown,
            message,
            "Fix the file, then run the audit again. The other documents were checked.",
        ));
    }
}
