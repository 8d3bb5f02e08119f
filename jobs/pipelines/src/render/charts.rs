//! Renders the repo's own Helm charts: as Flux or Argo CD would install them, or else with the values beside them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use keelwatch_input::{files::read_text, manifests::only_document};
use keelwatch_manifests::{DELETE_IT, Input, NOT_DEPLOYED, Object, Rendered, argo_overrides, each_object};
use keelwatch_results::{Location, Skipped};
use serde_json::Value;

use super::{Options, Rendering, normalised};
use crate::process::{self, text_of};

const SOURCE: &str = "# Source: ";

pub struct Charts {
    /// The folder and name of every chart in the repo, except libraries and subcharts.
    names: BTreeMap<PathBuf, String>,
    /// Those in the paths that are checked, which nothing has been seen to install.
    unclaimed: BTreeSet<PathBuf>,
}

#[derive(Default)]
struct Install {
    chart: PathBuf,
    release: String,
    namespace: Option<String>,
    value_files: Vec<PathBuf>,
    /// YAML, laid over the files.
    values: Option<String>,
    /// Arguments such as `--set=a=b`.
    parameters: Vec<String>,
}

/// A HelmRelease or an Application, all of whose sources are charts of this repo.
struct Deployer {
    subject: String,
    file: String,
    unit: usize,
    installs: Vec<Install>,
}

impl Charts {
    pub fn among(checked: &[PathBuf], all_files: &[PathBuf]) -> Self {
        let folders = |files: &[PathBuf]| {
            BTreeSet::from_iter(
                files
                    .iter()
                    .filter(|file| file.ends_with("Chart.yaml"))
                    .filter_map(|file| file.parent().map(Path::to_owned)),
            )
        };
        let all = folders(all_files);
        let is_subchart = |folder: &Path| {
            folder
                .parent()
                .filter(|it| it.ends_with("charts"))
                .and_then(Path::parent)
                .is_some_and(|it| all.contains(it))
        };
        let name_of = |folder: &PathBuf| {
            let about = read_text(&folder.join("Chart.yaml"))
                .ok()
                .and_then(|text| only_document(&text).ok())
                .unwrap_or_default();
            (about["type"] != "library")
                .then(|| (folder.clone(), about["name"].as_str().unwrap_or_default().to_owned()))
        };
        let names = all.iter().filter(|folder| !is_subchart(folder)).filter_map(name_of).collect();
        Self { names, unclaimed: folders(checked) }
    }

    /// Helm names a template after its chart. This gives it its path in the repo, if the chart is there.
    pub fn point_to_sources(&self, stream: &mut Rendered) {
        let used = stream.text.lines().find_map(|line| line.strip_prefix(SOURCE)?.split('/').next());
        let mut own = self.names.iter().filter(|(_, name)| Some(name.as_str()) == used);
        if let (Some((folder, name)), None) = (own.next(), own.next()) {
            stream.text = with_sources_in(&stream.text, name, folder);
        }
    }

    /// A helmfile's release may be switched off, and its chart is then not installed at all.
    pub fn mark_those_named_in(&mut self, helmfile: &Path, rendered: &[Rendered]) {
        let text = read_text(helmfile).unwrap_or_default();
        let words = text.split(|c: char| c.is_whitespace() || "\"',{}[]".contains(c));
        let paths = BTreeSet::from_iter(
            words.filter(|word| word.contains('/')).map(|word| normalised(&helmfile.with_file_name(word))),
        );
        let is_rendered = |folder: &Path| {
            let source = format!("{SOURCE}{}", folder.join("").display());
            rendered.iter().any(|stream| stream.text.contains(&source))
        };
        self.unclaimed.retain(|folder| !paths.contains(folder) && !is_rendered(folder));
    }

    pub(super) async fn render(
        mut self,
        shared: &mut Input,
        rendering: &mut Rendering,
        options: &Options,
        claimed_elsewhere: &BTreeSet<PathBuf>,
    ) {
        let mut deployers = Vec::new();
        each_object(shared, "default", &mut |object| deployers.extend(self.deployer(&object)));
        for Deployer { subject, file, unit, installs } in deployers {
            for install in installs {
                self.unclaimed.remove(&install.chart);
                let stream = self.template(&install).await;
                let placed = |stream| {
                    vec![Rendered { path: file.clone(), name: subject.clone(), beside: Some(unit), ..stream }]
                };
                rendering.add(&format!("{file}/{}", install.release), None, stream.map(placed));
            }
            shared.mark_deployer_rendered(subject, unit);
        }
        shared.claimed.extend(self.names.keys().filter(|chart| !self.unclaimed.contains(*chart)).cloned());
        shared.mark_helm_rendered();
        for chart in self.unclaimed.iter().filter(|chart| self.names.contains_key(*chart)) {
            let path = Path::new(".").join(chart).display().to_string();
            if claimed_elsewhere.contains(chart) {
                let skipped = Skipped::one("Helm chart", format!("file/{}", chart.display()), NOT_DEPLOYED);
                shared.skipped.push(skipped.with_remedy(DELETE_IT).at(Some(Location::of(&path))));
                continue;
            }
            for (environment, value_files) in values_beside(chart) {
                if environment.as_ref().is_none_or(|name| options.wants(name)) {
                    let is_a_guess = value_files.is_empty();
                    let failures = rendering.failures.len();
                    let install = Install {
                        chart: chart.clone(),
                        release: self.names[chart].to_lowercase(),
                        value_files,
                        ..Install::default()
                    };
                    rendering.add(
                        &path,
                        environment.as_deref(),
                        self.template(&install).await.map(|it| vec![it]),
                    );
                    rendering.failures[failures..]
                        .iter_mut()
                        .for_each(|failure| failure.is_a_guess = is_a_guess);
                }
            }
        }
    }

    fn deployer(&self, object: &Object) -> Option<Deployer> {
        let group = object.content["apiVersion"].as_str()?.split('/').next()?;
        let spec = &object.content["spec"];
        let installs = match (group, object.kind) {
            ("helm.toolkit.fluxcd.io", "HelmRelease") => vec![flux_install(object)?],
            ("argoproj.io", "Application") => {
                let sources = spec["sources"].as_array().into_iter().flatten().chain(spec.get("source"));
                // A source with only a `ref` lends its files to the others.
                let deployed = sources.filter(|source| source["ref"].is_null() || !source["path"].is_null());
                deployed.map(|source| argo_install(object.content, source)).collect::<Option<_>>()?
            }
            _ => return None,
        };
        let is_local =
            !installs.is_empty() && installs.iter().all(|it: &Install| self.names.contains_key(&it.chart));
        is_local.then(|| Deployer {
            subject: object.subject(),
            file: object.location.file.clone(),
            unit: object.unit,
            installs,
        })
    }

    async fn template(&self, install: &Install) -> Result<Rendered> {
        let mut helm = process::command("helm");
        helm.args(["template", "--skip-tests", "--dependency-update"]);
        helm.args(install.namespace.iter().map(|name| format!("--namespace={name}")));
        for file in &install.value_files {
            helm.arg("--values").arg(Path::new(".").join(file));
        }
        let inline = tempfile::NamedTempFile::new()?;
        if let Some(values) = &install.values {
            fs::write(&inline, values)?;
            helm.arg("--values").arg(inline.path());
        }
        helm.args(&install.parameters)
            .args(["--", &install.release])
            .arg(Path::new(".").join(&install.chart));
        let text = with_sources_in(&text_of(&mut helm).await?, &self.names[&install.chart], &install.chart);
        let path = install.chart.join("Chart.yaml").display().to_string();
        Ok(Rendered { default_namespace: install.namespace.clone(), ..Rendered::new(&path, text) })
    }
}

/// Values that come from the cluster are unknown, so such a release stays listed as not rendered.
fn flux_install(release: &Object) -> Option<Install> {
    let spec = &release.content["spec"];
    let chart = Some(&spec["chart"]["spec"]).filter(|it| it["sourceRef"]["kind"] == "GitRepository")?;
    let name = release.content["metadata"]["name"].as_str()?;
    let target = spec["targetNamespace"].as_str();
    let usual_name = target.map_or(name.to_owned(), |namespace| format!("{namespace}-{name}"));
    (spec["valuesFrom"].is_null() && spec["postRenderers"].is_null()).then_some(Install {
        chart: normalised(chart["chart"].as_str()?.as_ref()),
        release: spec["releaseName"].as_str().map_or(usual_name, str::to_owned),
        namespace: Some(target.unwrap_or(release.namespace).to_owned()),
        value_files: texts(&chart["valuesFiles"]).map(|file| normalised(file.as_ref())).collect(),
        values: spec.get("values").map(Value::to_string),
        parameters: Vec::new(),
    })
}

fn argo_install(application: &Value, source: &Value) -> Option<Install> {
    let chart = normalised(source["path"].as_str().filter(|_| source["plugin"].is_null())?.as_ref());
    let helm = &source["helm"];
    // `$values/x.yaml` and `/x.yaml` start from the root of a repo.
    let locate = |file: &str| match file.strip_prefix('$').and_then(|it| it.split_once('/')) {
        Some((_, path)) => normalised(path.as_ref()),
        None => normalised(&chart.join(file)),
    };
    let is_needed = |file: &PathBuf| helm["ignoreMissingValueFiles"] != true || file.exists();
    let parameter = |it: &Value| {
        let flag = if it["forceString"] == true { "--set-string" } else { "--set" };
        Some(format!(
            "{flag}={}={}",
            it["name"].as_str()?,
            it["value"].as_str().unwrap_or_default().replace(',', "\\,")
        ))
    };
    let file_parameter = |it: &Value| {
        Some(format!("--set-file={}={}", it["name"].as_str()?, locate(it["path"].as_str()?).display()))
    };
    let from_files = helm["fileParameters"].as_array().into_iter().flatten().filter_map(file_parameter);
    let name = application["metadata"]["name"].as_str()?;
    if !argo_overrides(&chart, name).is_empty() {
        return None;
    }
    Some(Install {
        release: helm["releaseName"].as_str().unwrap_or(name).to_owned(),
        namespace: application["spec"]["destination"]["namespace"].as_str().map(str::to_owned),
        value_files: texts(&helm["valueFiles"]).map(locate).filter(is_needed).collect(),
        values: helm.get("valuesObject").map(Value::to_string).or(helm["values"].as_str().map(str::to_owned)),
        parameters: helm["parameters"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(parameter)
            .chain(from_files)
            .collect(),
        chart,
    })
}

/// Each environment of a chart that nothing installs, with its values.
fn values_beside(chart: &Path) -> Vec<(Option<String>, Vec<PathBuf>)> {
    // This is the layout that `keelwatch init` writes.
    let shared =
        Some(chart.with_file_name("values.yaml")).filter(|file| chart.ends_with("chart") && file.is_file());
    let files_in = |folder: &'static str| {
        let files = fs::read_dir(Path::new(".").join(chart).join(folder)).into_iter().flatten().flatten();
        files.map(move |file| format!("{folder}{}", file.file_name().to_string_lossy()))
    };
    let of_environment = |name: &str| {
        let stem = name.strip_suffix(".yaml").or(name.strip_suffix(".yml"))?;
        let environment = stem.strip_prefix("values")?.strip_prefix(['-', '.', '/'])?;
        Some((Some(environment.to_owned()), shared.iter().cloned().chain([chart.join(name)]).collect()))
    };
    let named =
        BTreeMap::from_iter(files_in("").chain(files_in("values/")).filter_map(|name| of_environment(&name)));
    if named.is_empty() { vec![(None, Vec::from_iter(shared))] } else { Vec::from_iter(named) }
}

fn with_sources_in(text: &str, name: &str, folder: &Path) -> String {
    text.replace(&format!("{SOURCE}{name}/"), &format!("{SOURCE}{}", folder.join("").display()))
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}
