//! The files that follow from the choices. It does no I/O.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use include_dir::{Dir, include_dir};
use serde_json::{Value, json};

use super::{Choices, Ci, Deployer, VERSION};

static CHART: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../manifests/keelwatch");
const HEADER: &str =
    "# `keelwatch init` wrote this file, and upgrades it for as long as you leave it unchanged.\n";
pub const GITLAB_ROOT: &str = ".gitlab-ci.yml";

pub struct File {
    pub text: String,
    /// It is written once, and is then the user's.
    pub is_users: bool,
}

pub fn all(folder: &str, choices: &Choices) -> Result<BTreeMap<String, File>> {
    let mut files = BTreeMap::new();
    let mut add = |path: String, text: String, is_users| files.insert(path, File { text, is_users });
    let mut folders = vec![&CHART];
    while let Some(inner) = folders.pop() {
        folders.extend(inner.dirs());
        for file in inner.files() {
            let text = file.contents_utf8().context("the chart is not text")?;
            add(format!("{folder}/chart/{}", file.path().display()), text.to_owned(), false);
        }
    }
    let values = placeholders(folder, choices);
    add(format!("{folder}/values.yaml"), filled(include_str!("templates/values.yaml"), &values), true);
    let both_releases = |template: &str| {
        let of_part = |(part, name): (&str, &Value)| {
            let mut values = values.clone();
            values["part"] = part.into();
            values["name"] = name.clone();
            filled(template, &values)
        };
        [("audits", &values["release"]), ("rotation", &values["rotation_release"])].map(of_part).concat()
    };
    let release = match choices.deploy_with {
        Deployer::Helmfile => filled(include_str!("templates/helmfile.yaml"), &values),
        Deployer::Argocd => both_releases(include_str!("templates/argocd.yaml")),
        Deployer::Flux => both_releases(include_str!("templates/flux.yaml")),
        Deployer::Helm => String::new(),
    };
    if let Some(path) = choices.release_file(folder) {
        add(path, format!("{HEADER}{release}"), false);
    }
    let pipeline = match choices.ci {
        Ci::Cloudbuild => include_str!("templates/cloudbuild.yaml"),
        Ci::Github => include_str!("templates/github.yaml"),
        Ci::Gitlab => include_str!("templates/gitlab.yaml"),
        Ci::None => "",
    };
    if let Some(path) = choices.pipeline_file(folder) {
        if choices.ci == Ci::Gitlab {
            add(GITLAB_ROOT.to_owned(), format!("include:\n  - local: {path}\n"), true);
        }
        add(path, format!("{HEADER}{}", filled(pipeline, &values)), false);
    }
    Ok(files)
}

impl Choices {
    /// Argo CD's and Flux's are in a folder of their own, so that either can apply all of that folder.
    pub(super) fn release_file(&self, folder: &str) -> Option<String> {
        match self.deploy_with {
            Deployer::Helmfile => Some(format!("{folder}/helmfile.yaml")),
            Deployer::Argocd => Some(format!("{folder}/argocd/applications.yaml")),
            Deployer::Flux => Some(format!("{folder}/flux/releases.yaml")),
            Deployer::Helm => None,
        }
    }

    pub(super) fn pipeline_file(&self, folder: &str) -> Option<String> {
        match self.ci {
            Ci::Cloudbuild => Some(format!("{folder}/cloudbuild-pr.yaml")),
            Ci::Github => Some(format!(".github/workflows/keelwatch-{}.yaml", self.cluster)),
            Ci::Gitlab => Some(format!("{folder}/gitlab-ci.yml")),
            Ci::None => None,
        }
    }

    pub(super) fn image(&self) -> String {
        format!("{}:{}", self.image_repository, self.image_tag.as_deref().unwrap_or(VERSION))
    }

    pub(super) fn secret(&self) -> String {
        format!("{}-git", self.release)
    }

    pub(super) fn has_results_over_http(&self) -> bool {
        self.results.starts_with("http://") || self.results.starts_with("https://")
    }
}

fn placeholders(folder: &str, choices: &Choices) -> Value {
    let Choices { cluster, namespace, release, results, flux_source, .. } = choices;
    let is_on_a_known_forge =
        ["https://github.com/", "https://gitlab.com/"].iter().any(|host| results.starts_with(host));
    json!({
        "cluster": cluster,
        "cluster_variable": format!("KEELWATCH_CLUSTER={cluster}"),
        "job": format!("keelwatch-{cluster}"),
        "image_repository": choices.image_repository,
        "image_tag": choices.image_tag.clone().unwrap_or_default(),
        "ci_image": format!("{}-ci", choices.image()),
        "results": results,
        "review": is_on_a_known_forge,
        "secret": choices.secret(),
        "namespace": namespace,
        "release": release,
        "rotation_release": format!("{release}-rotation"),
        "needs": format!("{namespace}/{release}"),
        "chart": format!("./{folder}/chart"),
        "chart_values": format!("./{folder}/chart/values.yaml"),
        "values": format!("./{folder}/values.yaml"),
        "repo_url": choices.repo_url,
        "branch": choices.branch,
        "source_namespace": flux_source[0],
        "source": flux_source[1],
    })
}

/// Each `@name@` becomes that value as JSON, which YAML reads as the same text whatever it holds.
fn filled(template: &str, values: &Value) -> String {
    let mut text = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once('@') {
        let known =
            after.split_once('@').and_then(|(name, after)| Some((values.get(name)?.to_string(), after)));
        let (value, after) = known.unwrap_or(("@".to_owned(), after));
        text += before;
        text += &value;
        rest = after;
    }
    text + rest
}
