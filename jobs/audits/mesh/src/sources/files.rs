//! Reads objects from manifest files.

use std::collections::BTreeMap;

use keelwatch_manifests::{Collection, Environment, Input, Object, Reading};

use crate::{
    Options,
    objects::{Objects, UNREADABLE},
};

impl Collection for Objects {
    fn add(&mut self, object: &Object) -> Result<bool, String> {
        self.add(object.kind, object.content, object.namespace, (Some(object.location.clone()), object.unit))
    }

    fn merge(&mut self, later: Self) {
        self.namespaces.extend(later.namespaces);
        self.services.extend(later.services);
        self.servers.extend(later.servers);
        self.control.extend(later.control);
        self.pods.extend(later.pods);
        self.skipped.extend(later.skipped);
        for (subject, workload) in later.workloads {
            // A workload's own definition says more than one of its pods does.
            if !workload.is_known_from_a_pod() || !self.workloads.contains_key(&subject) {
                self.workloads.insert(subject, workload);
            }
        }
    }
}

pub fn read(input: &Input, options: &Options) -> Reading<Objects> {
    let mut reading = keelwatch_manifests::read(input, &options.default_namespace, UNREADABLE);
    share_namespaces(&mut reading.environments);
    reading
}

/// An environment that lacks a Namespace gets it from the others, if they agree on it. Otherwise its workloads
/// would pass as not meshed.
fn share_namespaces(environments: &mut [Environment<Objects>]) {
    let mut agreed = BTreeMap::new();
    for (name, namespace) in environments.iter().flat_map(|it| &it.objects.namespaces) {
        let first = agreed.entry(name.clone()).or_insert_with(|| Some(namespace.clone()));
        first.take_if(|(meta, _)| meta.annotations != namespace.0.annotations);
    }
    for Environment { name: environment, objects } in environments {
        for workload in objects.workloads.values() {
            let name = &workload.namespace;
            if let Some(Some(namespace)) = agreed.get(name).filter(|_| !objects.namespaces.contains_key(name))
            {
                objects.namespaces.insert(name.clone(), namespace.clone());
                objects.notes.push(format!(
                    "{} does not define the Namespace {name}, so it is taken from the other environments",
                    environment.as_deref().unwrap_or_default()
                ));
            }
        }
    }
}
