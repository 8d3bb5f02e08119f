//! Manifests that the caller has rendered, with Helm or helmfile, added to an input.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use crate::{
    Input,
    definitions::Definitions,
    each_object, environments,
    input::{Content, NO_KUSTOMIZE, Unit},
};

#[derive(Clone)]
pub struct Rendered {
    /// The file that it was rendered from.
    pub path: String,
    /// This tells it from others of the same file.
    pub name: String,
    pub text: String,
    pub default_namespace: Option<String>,
    /// The `Object::unit` of what deploys it, whose environment it shares.
    pub beside: Option<usize>,
}

impl Rendered {
    pub fn new(path: &str, text: String) -> Self {
        Self { path: path.to_owned(), name: String::new(), text, default_namespace: None, beside: None }
    }
}

impl Input {
    pub fn add_rendered(&mut self, Rendered { path, name, text, default_namespace, beside }: Rendered) {
        let parent = beside.map_or(PathBuf::from(&path), |unit| self.units[unit].position.clone());
        let unit = Unit::of(Path::new(&path), Content::Rendered(text));
        self.units.push(Unit { position: parent.join(name), default_namespace, ..unit });
    }

    /// The folders that hold different environments, going by the kinds of object that audits judge.
    pub fn alternatives(&self) -> HashSet<PathBuf> {
        const KINDS: [&str; 9] = [
            "CronJob",
            "DaemonSet",
            "Deployment",
            "Job",
            "Namespace",
            "NetworkPolicy",
            "Service",
            "StatefulSet",
            "ValidatingWebhookConfiguration",
        ];
        let mut definitions = Definitions::default();
        each_object(self, "default", &mut |object| {
            if KINDS.contains(&object.kind) {
                definitions.add(&object, matches!(self.units[object.unit].content, Content::Named(_)));
            }
        });
        let positions = Vec::from_iter(self.units.iter().map(|unit| unit.position.as_path()));
        environments::alternatives(&positions, definitions.conflicts())
    }

    /// Both sides of a change must have the same environments. Otherwise, deleting prod's copy of an object would
    /// make staging's look shared.
    pub fn add_alternatives(&mut self, folders: &HashSet<PathBuf>) {
        self.known_alternatives.extend(folders.iter().cloned());
    }

    /// The caller has dealt with every chart and helmfile.
    pub fn mark_helm_rendered(&mut self) {
        self.skipped.retain(|it| !matches!(it.kind.as_deref(), Some("Helm chart" | "helmfile")));
    }

    /// The caller has rendered what this HelmRelease or Application installs.
    pub fn mark_deployer_rendered(&mut self, subject: String, unit: usize) {
        self.rendered_deployers.insert((subject, unit));
    }

    /// The path of each kustomization that should have been built and was not, with the cause.
    pub fn failed_kustomizations(&self) -> Vec<(String, String)> {
        let without_program = self.skipped.iter().filter(|it| it.why == NO_KUSTOMIZE);
        let without_program =
            without_program.filter_map(|it| Some((it.location.clone()?.file, it.why.clone())));
        self.failed_builds.iter().cloned().chain(without_program).collect()
    }
}
