//! Reads objects from manifest files.

use keelwatch_input::Source;
use keelwatch_manifests::Object;

use crate::{
    Options,
    objects::{Objects, UNREADABLE},
};

pub fn read(sources: &[Source], options: &Options) -> Objects {
    let mut objects = Objects::default();
    let mut add = |object: Object| {
        objects.add(object.kind, object.content, object.default_namespace, Some(object.location))
    };
    let reading = keelwatch_manifests::read(sources, &options.default_namespace, UNREADABLE, &mut add);
    objects.findings.extend(reading.unreadable);
    objects.notes.extend(reading.notes);
    objects
}
