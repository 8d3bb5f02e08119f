//! Notices when an object is defined more than once.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{DefaultHasher, Hash, Hasher},
};

use keelwatch_results::{Location, Skipped};
use serde_json::Value;

use crate::Object;

#[derive(Default)]
pub struct Definitions {
    by_subject: HashMap<String, Definition>,
    /// Each with the units of the earlier and the later definition.
    replaced: Vec<([usize; 2], Skipped)>,
}

struct Definition {
    units: Vec<usize>,
    /// Of the latest one.
    location: Location,
    content: u64,
    is_conflict: bool,
}

impl Definitions {
    /// `is_named` is whether `-f` names the object's own file.
    pub fn add(&mut self, object: &Object, is_named: bool) {
        let (unit, location, content) = (object.unit, object.location.clone(), hash_of(object.content));
        let earlier = match self.by_subject.entry(object.subject()) {
            Entry::Occupied(earlier) => earlier.into_mut(),
            Entry::Vacant(first) => {
                first.insert(Definition { units: vec![unit], location, content, is_conflict: false });
                return;
            }
        };
        let earlier_unit = earlier.units[earlier.units.len() - 1];
        let is_namespace = object.kind == "Namespace";
        let replacement = match () {
            // Apps that share a namespace often each bring the same Namespace.
            _ if earlier.content == content && (is_namespace || earlier_unit == unit) => None,
            _ if earlier_unit == unit && object.content["metadata"]["name"].is_null() => None,
            _ if earlier_unit == unit => Some("replaced later in the same file"),
            _ if is_namespace && is_named => Some("replaced by a later file"),
            _ => {
                earlier.is_conflict = true;
                None
            }
        };
        self.replaced.extend(replacement.map(|why| {
            let skipped =
                object.skipped(why, "To judge each definition of an object, audit them separately.");
            ([earlier_unit, unit], skipped.at(Some(earlier.location.clone())))
        }));
        earlier.units.extend((earlier_unit != unit).then_some(unit));
        (earlier.location, earlier.content) = (location, content);
    }

    /// For each object that cannot be applied in all its forms, the units that define it.
    pub fn conflicts(&self) -> impl Iterator<Item = &[usize]> {
        self.by_subject.values().filter(|it| it.is_conflict).map(|it| it.units.as_slice())
    }

    /// A definition is replaced only where the later one is in its environment.
    pub fn replaced_in(self, partition: &[(Option<String>, Vec<usize>)]) -> Vec<Skipped> {
        let are_together = |pair: &[usize; 2]| {
            partition.iter().any(|(_, units)| pair.iter().all(|unit| units.binary_search(unit).is_ok()))
        };
        self.replaced.into_iter().filter(|(pair, _)| are_together(pair)).map(|(_, skipped)| skipped).collect()
    }
}

/// Leaves out what kustomize adds.
fn hash_of(object: &Value) -> u64 {
    let mut hasher = DefaultHasher::new();
    [&object["metadata"]["labels"], &object["spec"], &object["data"], &object["webhooks"]].hash(&mut hasher);
    let annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
    annotations
        .filter(|(key, _)| !key.starts_with("config.kubernetes.io/"))
        .for_each(|it| it.hash(&mut hasher));
    hasher.finish()
}
