//! Reads certificates from YAML and JSON files, and from rendered kustomizations.

use keelwatch_input::manifests::{self, Document, ENCRYPTED};
use keelwatch_manifests::{Input, PIPE_SOPS};
use keelwatch_results::{Location, Skipped};
use serde_json::Value;

use super::{
    nested::Search,
    objects::{self, Origin},
};
use crate::observation::{CertLocation, Observation};

pub struct ManifestReader<'a> {
    pub input: &'a Input,
    pub passwords: &'a [String],
    pub seen: &'a mut Observation,
}

impl ManifestReader<'_> {
    pub fn add_rendered(&mut self) {
        let input = self.input;
        keelwatch_manifests::each_rendered_object(input, "", &mut |object| {
            let mut content = object.content.clone();
            if let Some(metadata) =
                content["metadata"].as_object_mut().filter(|_| !object.namespace.is_empty())
            {
                metadata.insert("namespace".to_owned(), object.namespace.into());
            }
            self.add_object(object.kind, &content, object.location);
        });
    }

    /// Returns whether the document is Kubernetes objects. Any other, such as Helm values, is searched as it is.
    pub fn add_document(&mut self, document: &Document, content: &Value, file: &CertLocation) -> bool {
        let objects = manifests::objects(content, document.line, &document.item_lines);
        let is_encrypted = |kind: &str| manifests::placeholder(kind) == Some(ENCRYPTED);
        if content["sops"].is_object()
            && objects.iter().all(|(kind, ..)| kind.is_empty() || is_encrypted(kind))
        {
            self.seen.unrendered.push(file.skipped("file", ENCRYPTED, PIPE_SOPS));
            return true;
        }
        if objects.iter().all(|(kind, ..)| kind.is_empty()) {
            Search::new(self.seen, self.passwords).in_tree(content, file);
            return false;
        }
        for (kind, object, line) in objects {
            let location = file.location.clone().map(|it| Location {
                line: Some(line),
                template: document.template.clone(),
                ..it
            });
            location.into_iter().for_each(|location| self.add_object(kind, object, location));
        }
        true
    }

    fn add_object(&mut self, kind: &str, object: &Value, location: Location) {
        self.seen.objects += 1;
        let unread = self.input.unread_behind(kind, object, &objects::subject_of(kind, object));
        self.seen.unrendered.extend(unread.map(|it: Skipped| it.at(Some(location.clone()))));
        objects::add(kind, object, &Origin::File(location), self.passwords, self.seen);
    }
}
