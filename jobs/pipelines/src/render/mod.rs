//! Renders the repo in the current folder into its environments. docs/check.md has the rules.

mod charts;
mod helmfiles;

use std::{
    collections::{BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
pub use helmfiles::NAMES as HELMFILE_NAMES;
use keelwatch_input::{Source, files::read_text, manifests::documents};
use keelwatch_manifests::{Input, Rendered};
use keelwatch_results::{Location, Skipped};
use walkdir::WalkDir;
use wildmatch::WildMatch;

use self::{charts::Charts, helmfiles::Helmfile};
use crate::process::{self, text_of};

const DEFAULT: &str = "default";

/// Paths are relative to the root of the repo.
#[derive(Default)]
pub struct Options {
    pub paths: Vec<PathBuf>,
    pub excluded: Vec<String>,
    /// With none, all are rendered.
    pub environments: Vec<String>,
    /// It takes the place of the search.
    pub command: Option<Vec<String>>,
}

#[derive(Default)]
pub struct Side {
    pub environments: Vec<Environment>,
    pub failures: Vec<Failure>,
    /// The files and charts that something in the repo includes or installs.
    pub claimed: BTreeSet<PathBuf>,
}

pub struct Environment {
    /// It is `None` if the repo names no environments.
    pub name: Option<String>,
    pub input: Input,
}

pub struct Failure {
    /// The file or folder.
    pub path: String,
    pub environment: Option<String>,
    pub cause: String,
    /// Nothing says which values the chart is installed with, so its defaults were tried.
    pub is_a_guess: bool,
}

/// What one run of a renderer gave.
struct Output {
    /// With none, it is part of every environment.
    environment: Option<String>,
    streams: Vec<Rendered>,
}

#[derive(Default)]
struct Rendering {
    outputs: Vec<Output>,
    failures: Vec<Failure>,
}

/// `claimed_elsewhere` is `Side::claimed` of the other side of a change.
pub async fn render(options: &Options, claimed_elsewhere: &BTreeSet<PathBuf>) -> Result<Side> {
    let mut rendering = Rendering::default();
    let mut shared = Input::default();
    if let Some(command) = &options.command {
        rendering.run_command(command, &options.environments).await;
    } else {
        let files = files_in(&options.paths);
        let is_left_out = |path: &Path| options.excludes(path) || helmfiles::is_one(path);
        shared = Input::load_except(sources(&options.paths), &is_left_out, claimed_elsewhere).await;
        namespaces_outside(options).into_iter().for_each(|namespace| shared.add_rendered(namespace));
        shared.skipped.extend(options.excluded.iter().map(|path| Skipped::all(path, "excluded")));
        for (path, cause) in shared.failed_kustomizations() {
            rendering.add(&path, None, Err(anyhow::anyhow!(cause)));
        }
        let files = Vec::from_iter(files.into_iter().filter(|file| !options.excludes(file)));
        let mut charts = Charts::among(&files, &files_in(&[".".into()]));
        for helmfile in Helmfile::all_among(&files) {
            rendering.run_helmfile(&helmfile, options, &mut charts).await;
        }
        charts.render(&mut shared, &mut rendering, options, claimed_elsewhere).await;
    }
    rendering.into_side(shared, options)
}

impl Side {
    /// The folders that hold different environments of its tree.
    pub fn alternatives(&self) -> HashSet<PathBuf> {
        self.environments.iter().flat_map(|it| it.input.alternatives()).collect()
    }

    pub fn add_alternatives(&mut self, folders: &HashSet<PathBuf>) {
        self.environments.iter_mut().for_each(|it| it.input.add_alternatives(folders));
    }
}

impl Options {
    fn excludes(&self, path: &Path) -> bool {
        let path = path.strip_prefix(".").unwrap_or(path);
        let patterns =
            self.excluded.iter().map(|it| WildMatch::new(it.trim_start_matches("./").trim_end_matches('/')));
        patterns.into_iter().any(|pattern| path.ancestors().any(|it| pattern.matches(&it.to_string_lossy())))
    }

    fn wants(&self, environment: &str) -> bool {
        self.environments.is_empty() || self.environments.iter().any(|name| name == environment)
    }
}

impl Failure {
    /// As a part of a finding's subject.
    pub fn name(&self) -> String {
        Vec::from_iter([&self.path].into_iter().chain(&self.environment).cloned()).join("/")
    }

    pub fn as_skipped(&self) -> Skipped {
        let remedy = "To judge the chart, put its values beside it, as values-ENVIRONMENT.yaml.";
        let skipped = Skipped::one(
            "Helm chart",
            format!("file/{}", self.path),
            "it does not render with its own values",
        );
        skipped.with_remedy(remedy).at(Some(Location::of(&self.path)))
    }
}

impl Rendering {
    fn add(&mut self, path: &str, environment: Option<&str>, streams: Result<Vec<Rendered>>) {
        let environment = environment.map(str::to_owned);
        match streams {
            Ok(streams) => self.outputs.push(Output { environment, streams }),
            Err(error) => {
                // The folder is a temporary copy, whose name means nothing to the reader.
                let folder = std::env::current_dir().unwrap_or_default();
                let cause = format!("{error:#}").replace(&format!("{}/", folder.display()), "");
                let path = path.trim_start_matches("./").to_owned();
                self.failures.push(Failure { path, environment, cause, is_a_guess: false });
            }
        }
    }

    async fn run_command(&mut self, command: &[String], environments: &[String]) {
        let names =
            if environments.is_empty() { vec![None] } else { environments.iter().map(Some).collect() };
        for name in names.into_iter().map(|name| name.map(String::as_str)) {
            let words = Vec::from_iter(
                command.iter().map(|word| word.replace("{environment}", name.unwrap_or_default())),
            );
            let run = async {
                let text = text_of(process::command(&words[0]).args(&words[1..])).await?;
                ensure!(!text.trim().is_empty(), "{} printed nothing", words[0]);
                Ok(vec![Rendered::new("rendered", text)])
            };
            self.add("command", name, run.await);
        }
    }

    async fn run_helmfile(&mut self, helmfile: &Helmfile, options: &Options, charts: &mut Charts) {
        let path = helmfile.path.display().to_string();
        let names = match &helmfile.environments {
            Ok(names) if names.is_empty() => vec![None],
            Ok(names) => names.iter().filter(|name| options.wants(name)).map(Some).collect(),
            Err(_) if !options.environments.is_empty() => options.environments.iter().map(Some).collect(),
            Err(cause) => {
                let advice =
                    format!("its environments cannot be listed, so name them with --environment: {cause}");
                return self.add(&path, None, Err(anyhow::anyhow!(advice)));
            }
        };
        charts.mark_those_named_in(&helmfile.path, &[]);
        for name in names.into_iter().map(|name| name.map(String::as_str)) {
            let mut streams = helmfile.render(name).await;
            streams.iter_mut().flatten().for_each(|stream| charts.point_to_sources(stream));
            charts.mark_those_named_in(&helmfile.path, streams.as_deref().unwrap_or_default());
            self.add(&path, name, streams);
        }
        // Every helmfile has this environment, but many cannot be rendered in it, and so do not use it.
        if helmfile.has_unnamed_default
            && options.wants(DEFAULT)
            && let Ok(mut streams) = helmfile.render(None).await
        {
            streams.iter_mut().for_each(|stream| charts.point_to_sources(stream));
            self.add(&path, Some(DEFAULT), Ok(streams));
        }
    }

    fn into_side(self, shared: Input, options: &Options) -> Result<Side> {
        let named = self
            .outputs
            .iter()
            .map(|it| &it.environment)
            .chain(self.failures.iter().map(|it| &it.environment));
        let names = BTreeSet::from_iter(named.flatten().cloned());
        // A typo would otherwise leave an environment out, and pass.
        for wanted in &options.environments {
            ensure!(
                names.contains(wanted) || wanted == DEFAULT,
                "no helmfile or chart has the environment {wanted}. To check one overlay, give its path"
            );
        }
        let names = if names.is_empty() { vec![None] } else { names.into_iter().map(Some).collect() };
        let environment = |name: Option<String>| {
            let mut input = shared.clone();
            let own = self.outputs.iter().filter(|it| it.environment.is_none() || it.environment == name);
            own.flat_map(|it| it.streams.clone()).for_each(|stream| input.add_rendered(stream));
            Environment { name, input }
        };
        Ok(Side {
            environments: names.into_iter().map(environment).collect(),
            failures: self.failures,
            claimed: shared.claimed.clone(),
        })
    }
}

/// A Namespace decides who is meshed, so it counts even if it is outside the paths that are checked.
fn namespaces_outside(options: &Options) -> Vec<Rendered> {
    let inside = BTreeSet::from_iter(files_in(&options.paths));
    let is_yaml = |file: &Path| file.extension().is_some_and(|it| it == "yaml" || it == "yml");
    let outside = files_in(&[".".into()])
        .into_iter()
        .filter(|it| is_yaml(it) && !inside.contains(it) && !options.excludes(it));
    let namespaces_in = |file: PathBuf| {
        let text = read_text(&file).ok().filter(|text| text.contains("Namespace") && !text.contains("{{"))?;
        let objects =
            documents(&text).filter_map(|it| it.content.ok()).filter(|it| it["kind"] == "Namespace");
        let text = String::from_iter(objects.map(|object| format!("---\n{object}\n")));
        (!text.is_empty()).then(|| Rendered::new(&file.display().to_string(), text))
    };
    outside.filter_map(namespaces_in).collect()
}

/// A path that one side of the change lacks has nothing to give.
fn sources(paths: &[PathBuf]) -> Vec<Source> {
    let read = |path: &PathBuf| match path.is_dir() {
        true => Some(Source::Folder(path.clone())),
        false if helmfiles::is_one(path) => None,
        false => Some(Source::File { path: path.display().to_string(), bytes: std::fs::read(path).ok()? }),
    };
    paths.iter().filter_map(read).collect()
}

fn files_in(paths: &[PathBuf]) -> Vec<PathBuf> {
    let is_visible = |entry: &walkdir::DirEntry| {
        entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.')
    };
    let entries =
        paths.iter().flat_map(|path| WalkDir::new(path).into_iter().filter_entry(is_visible).flatten());
    let files = entries.filter(|entry| entry.path().is_file()).map(|entry| normalised(entry.path()));
    Vec::from_iter(BTreeSet::from_iter(files))
}

/// Resolves `.` and `..`, and drops a leading `/`, without looking at the disk.
fn normalised(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            std::path::Component::ParentDir => _ = plain.pop(),
            std::path::Component::Normal(name) => plain.push(name),
            _ => {}
        }
    }
    plain
}
