//! Finds helmfiles and their environments, and renders them.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use keelwatch_input::{files::read_text, manifests::only_document};
use keelwatch_manifests::Rendered;
use serde_json::Value;
use walkdir::WalkDir;
use wildmatch::WildMatch;

use super::normalised;
use crate::process::{self, stdout_of};

pub const NAMES: [&str; 3] = ["helmfile.yaml", "helmfile.yml", "helmfile.yaml.gotmpl"];
const FOLDER: &str = "helmfile.d";
const MAX_DEPTH: usize = 8;
/// Helm does not write a release's namespace into its objects, and one release may go to several clusters.
const OUTPUT_LAYOUT: &str = r#"{{ .OutputDir }}/{{ or .Release.KubeContext "_" | urlquery }}/{{ or .Release.Namespace "default" }}/{{ .Release.Name }}"#;

pub struct Helmfile {
    pub path: PathBuf,
    /// It is empty if there is only the default one.
    pub environments: Result<Vec<String>, String>,
    /// It names environments, and `default` is not among them.
    pub has_unnamed_default: bool,
}

pub fn is_one(file: &Path) -> bool {
    let is_state = [".yaml", ".yml", ".yaml.gotmpl"].iter().any(|end| file.to_string_lossy().ends_with(end));
    let is_named_like_one = file.file_name().is_some_and(|name| name.to_string_lossy().contains("helmfile"));
    let has_releases = || {
        read_text(file).is_ok_and(|text| {
            text.lines().any(|line| line.starts_with("releases:") || line.starts_with("helmfiles:"))
        })
    };
    NAMES.iter().any(|name| file.ends_with(name))
        || is_state
            && (file.parent().is_some_and(|it| it.ends_with(FOLDER)) || is_named_like_one && has_releases())
}

impl Helmfile {
    /// One that another includes is rendered through that one, except in environments that only it has.
    pub fn all_among(files: &[PathBuf]) -> Vec<Self> {
        let all = Vec::from_iter(files.iter().filter(|file| is_one(file)));
        let names_of = |file: &Path| environments_of(file, file, MAX_DEPTH).map(BTreeSet::from_iter);
        let includes = |key: &str, parent: &Path, file: &Path| {
            let matches = |pattern: &PathBuf| {
                WildMatch::new(&pattern.to_string_lossy()).matches(&file.to_string_lossy())
            };
            parent != file && paths_under(key, parent, parent).iter().any(matches)
        };
        let helmfile = |path: &PathBuf| {
            let parents = Vec::from_iter(all.iter().filter(|parent| includes("helmfiles", parent, path)));
            let theirs =
                BTreeSet::from_iter(parents.iter().flat_map(|parent| names_of(parent).unwrap_or_default()));
            let is_default = |name: &String| name == super::DEFAULT;
            let names = names_of(path).map(|names| Vec::from_iter(names.difference(&theirs).cloned()));
            let has_own = names.as_ref().is_ok_and(|names| !names.iter().all(is_default));
            (parents.is_empty() || has_own).then(|| Self {
                path: path.clone(),
                has_unnamed_default: parents.is_empty() && has_own && !names.iter().flatten().any(is_default),
                environments: names.map(|names| if has_own { names } else { Vec::new() }),
            })
        };
        let is_a_base = |file: &Path| all.iter().any(|parent| includes("bases", parent, file));
        all.iter().copied().filter(|file| !is_a_base(file)).filter_map(helmfile).collect()
    }

    /// Returns a stream for each release.
    pub async fn render(&self, environment: Option<&str>) -> Result<Vec<Rendered>> {
        let output = tempfile::tempdir()?;
        let mut helmfile = process::command("helmfile");
        helmfile.arg("--file").arg(Path::new(".").join(&self.path));
        helmfile.args(environment.map(|name| format!("--environment={name}")));
        helmfile.args(["--quiet", "--allow-no-matching-release", "template", "--skip-tests"]);
        stdout_of(helmfile.args(["--output-dir-template", OUTPUT_LAYOUT, "--output-dir"]).arg(output.path()))
            .await?;

        let mut streams = Vec::new();
        for release in WalkDir::new(output.path()).min_depth(3).max_depth(3).sort_by_file_name() {
            let release = release?.into_path();
            let mut text = String::new();
            for file in WalkDir::new(&release).sort_by_file_name() {
                let file = file?;
                if file.file_type().is_file() {
                    text += &format!("---\n{}\n", String::from_utf8_lossy(&fs::read(file.path())?));
                }
            }
            let name = release.strip_prefix(output.path())?;
            streams.push(Rendered {
                name: name.display().to_string(),
                default_namespace: name.iter().nth(1).map(|namespace| namespace.display().to_string()),
                ..Rendered::new(&self.path.display().to_string(), text)
            });
        }
        Ok(streams)
    }
}

/// A base's paths start from the helmfile that uses it, which is `top`.
fn environments_of(file: &Path, top: &Path, depth: usize) -> Result<Vec<String>, String> {
    let mut names = Vec::new();
    for section in sections("environments", file)? {
        names.extend(section.as_object().into_iter().flatten().map(|(name, _)| name.clone()));
    }
    if names.iter().any(|name| name.contains(PLACEHOLDER)) {
        return Err(format!("{} makes their names with a template", file.display()));
    }
    if let Some(depth) = depth.checked_sub(1) {
        for base in paths_under("bases", file, top).into_iter().filter(|base| base.is_file()) {
            names.extend(environments_of(&base, top, depth)?);
        }
    }
    Ok(names)
}

fn paths_under(key: &str, file: &Path, top: &Path) -> Vec<PathBuf> {
    let sections = sections(key, file).unwrap_or_default();
    let entries = sections.iter().filter_map(Value::as_array).flatten();
    let paths = entries.filter_map(|entry| entry.as_str().or(entry["path"].as_str()));
    paths.map(|path| normalised(&top.with_file_name(path))).collect()
}

const PLACEHOLDER: &str = "TEMPLATED";

/// The value of each top-level `key`. The file as a whole may be a template that is not valid YAML.
fn sections(key: &str, file: &Path) -> Result<Vec<Value>, String> {
    let text = without_templates(&read_text(file).map_err(|error| format!("{error:#}"))?);
    let mut sections = Vec::new();
    for document in text.split("\n---") {
        let own = document.lines().skip_while(|line| !line.starts_with(&format!("{key}:")));
        let is_inside = |(index, line): &(usize, &str)| *index == 0 || !line.starts_with(char::is_alphabetic);
        let block =
            String::from_iter(own.enumerate().take_while(is_inside).map(|(_, line)| format!("{line}\n")));
        // The whole document is tried first, because the block may use an anchor from elsewhere.
        match only_document(document) {
            Ok(whole) => sections.push(whole[key].clone()),
            Err(_) if block.is_empty() => {}
            Err(_) => sections.push(
                only_document(&block).map_err(|cause| format!("{}: {cause}", file.display()))?[key].clone(),
            ),
        }
    }
    Ok(sections)
}

/// Drops each line that is only an action, such as `{{ end }}`, and puts a word in place of any other action.
fn without_templates(text: &str) -> String {
    let mut pieces = text.split("{{");
    let first = pieces.next().unwrap_or_default().to_owned();
    let filled = pieces
        .fold(first, |all, piece| all + PLACEHOLDER + piece.split_once("}}").map_or(piece, |(_, rest)| rest));
    String::from_iter(
        filled.lines().filter(|line| line.trim() != PLACEHOLDER).map(|line| format!("{line}\n")),
    )
}
