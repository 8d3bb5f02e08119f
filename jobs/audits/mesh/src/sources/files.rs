//! Reads objects from manifest files.

use std::collections::{BTreeMap, BTreeSet};

use keelwatch_manifests::{Collection, Environment, Input, Object, Reading};
use keelwatch_results::Severity;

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
        self.schedules.extend(later.schedules);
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
        let first = agreed.entry(name.clone()).or_insert_with(|| Ok(namespace.clone()));
        if first.as_ref().is_ok_and(|(meta, _)| meta.annotations != namespace.0.annotations) {
            *first = Err(namespace.1.clone());
        }
    }
    for Environment { name: environment, objects } in environments {
        let environment = environment.as_deref().unwrap_or_default();
        let lacking = objects
            .workloads
            .values()
            .map(|it| it.namespace.clone())
            .filter(|it| !objects.namespaces.contains_key(it));
        for name in BTreeSet::from_iter(lacking) {
            match agreed.get(&name) {
                Some(Ok(namespace)) => {
                    objects.notes.push(format!("{environment} does not define the Namespace {name}, so it is taken from the other environments"));
                    objects.namespaces.insert(name, namespace.clone());
                }
                Some(Err(place)) => objects.findings.push(place.finding(
                    "mesh.not-covered",
                    Severity::Unknown,
                    "Other environments define this Namespace in different ways, and this one does not. Its workloads were judged \
                     as if it had no Linkerd annotation",
                    "Name the folders of one environment together with `-f`.",
                )),
                None => {}
            }
        }
    }
}
