//! `keelwatch init`: add keelwatch to an existing repo, or upgrade what an earlier run added.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use keelwatch_image::ImageName;
use keelwatch_pipelines::{
    git::{self, WorkTree},
    init::{self, Action, Choices, Ci, Deployer, Record},
};
use keelwatch_results::text::{count, printable, some_of};
use keelwatch_store::Location;

use crate::{gate::Gate, output, settings::Settings};

const DEFAULT_NAME: &str = "keelwatch";
/// The chart cuts its objects' names at 40 characters, and adds `-rotation` and `-keelwatch` before that.
const MAX_RELEASE_CHARS: usize = 30;
/// The chart's other namespaces add `-rotation` at most.
const MAX_NAMESPACE_CHARS: usize = 54;

#[derive(Args)]
pub struct InitArgs {
    /// The repo
    #[arg(default_value = ".")]
    dir: PathBuf,

    /// Where in the repo the files go; use one for each cluster
    #[arg(long, value_name = "PATH", default_value = DEFAULT_NAME)]
    folder: String,

    /// The Helm release's name [default: keelwatch]
    #[arg(long, value_name = "NAME")]
    release: Option<String>,

    /// What installs the chart [default: what the repo uses, or else helm]
    #[arg(long, value_name = "TOOL")]
    deploy_with: Option<DeployerName>,

    /// Which pipeline to write for pull requests [default: what the repo uses]
    #[arg(long, value_name = "CI")]
    ci: Option<CiName>,

    /// Say what would be written, and write nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum DeployerName {
    Helmfile,
    Argocd,
    Flux,
    Helm,
}

#[derive(Clone, Copy, ValueEnum)]
enum CiName {
    Cloudbuild,
    Github,
    Gitlab,
    None,
}

pub async fn run(args: &InitArgs, settings: &Settings) -> Result<Gate> {
    let tree = WorkTree::around(&args.dir).await?;
    let inside = std::fs::canonicalize(&args.dir)?.strip_prefix(&tree.root)?.join(&args.folder);
    let folder = &checked_folder(&inside)?;
    let earlier = Record::read(&tree.root, folder)?;
    let earlier_choices = earlier.as_ref().map(|record| &record.choices);
    let choices = choose(args, settings, earlier_choices, &tree).await?;
    if let Some(other) = earlier_choices.map(|it| &it.cluster).filter(|name| **name != choices.cluster) {
        bail!("{folder}/ is for the cluster {other}: give {} a --folder of its own", choices.cluster);
    }
    let actions = init::write(&tree.root, folder, &choices, earlier.as_ref(), args.dry_run)?;

    let mut text = describe(folder, &actions, args.dry_run);
    let seen_by_git = tree.files().await?;
    let written =
        actions.iter().filter(|(_, action)| *action != Action::Remove && !args.dry_run).map(|(path, _)| path);
    let ignored =
        Vec::from_iter(written.filter(|path| seen_by_git.binary_search(&PathBuf::from(path)).is_err()));
    if !ignored.is_empty() {
        text += &format!(
            "\nGit ignores {}. Change .gitignore, or add them with `git add --force`.\n",
            some_of(&ignored)
        );
    }
    let in_values = |it: &Choices| {
        (
            it.cluster.clone(),
            it.image_repository.clone(),
            it.image_tag.clone(),
            it.results.clone(),
            it.release.clone(),
        )
    };
    let has_own_values = actions.contains(&(format!("{folder}/values.yaml"), Action::KeepUsers));
    if has_own_values && earlier_choices.map(in_values) != Some(in_values(&choices)) {
        text += &format!(
            "\n{folder}/values.yaml is yours, and was left as it is. Check that it matches the flags that you gave.\n"
        );
    }
    if actions.iter().any(|(_, action)| [Action::Create, Action::Upgrade].contains(action)) {
        let steps = init::remaining_steps(folder, &choices, &actions);
        // An upgrade needs only the new image and a sync.
        let needed = if earlier_choices.is_some_and(|it| *it == choices) { &steps[..2] } else { &steps[..] };
        text += "\nNext, from the root of the repo:\n";
        text.extend(
            needed
                .iter()
                .zip(1..)
                .map(|(step, number)| format!("\n{number}. {}\n", step.replace('\n', "\n     "))),
        );
    }
    output::print(&text).map(|()| Gate::Open)
}

/// A flag comes first, then what the last run chose, then what the repo shows.
async fn choose(
    args: &InitArgs,
    settings: &Settings,
    earlier: Option<&Choices>,
    tree: &WorkTree,
) -> Result<Choices> {
    let origin =
        git::origin(&tree.root).await.and_then(|url| url.parse::<Location>().ok()).map(|it| it.to_string());
    let detected = init::detect(&tree.root, &tree.files().await?, origin.as_deref());
    let or_earlier =
        |given: Option<String>, field: fn(&Choices) -> &String| given.or(earlier.map(field).cloned());
    let image = settings.image.as_deref().map(str::parse::<ImageName>).transpose().context("--image")?;
    let deploy_with = args.deploy_with.map(|name| match name {
        DeployerName::Helmfile => Deployer::Helmfile,
        DeployerName::Argocd => Deployer::Argocd,
        DeployerName::Flux => Deployer::Flux,
        DeployerName::Helm => Deployer::Helm,
    });
    let ci = args.ci.map(|name| match name {
        CiName::Cloudbuild => Ci::Cloudbuild,
        CiName::Github => Ci::Github,
        CiName::Gitlab => Ci::Gitlab,
        CiName::None => Ci::None,
    });
    let choices = Choices {
        cluster: or_earlier(settings.cluster.as_deref().map(ToString::to_string), |it| &it.cluster)
            .context("name the cluster with --cluster, such as prod")?,
        image_tag: match &image {
            Some(image) => Some(image.tag.clone()).filter(|tag| tag != init::VERSION),
            None => earlier.and_then(|it| it.image_tag.clone()),
        },
        image_repository: or_earlier(image.map(|it| it.repository), |it| &it.image_repository).context(
            "say where the image will be with --image, such as registry.example.com/platform/keelwatch",
        )?,
        results: or_earlier(settings.results.clone(), |it| &it.results)
            .context("give the URL of the Git repo for the results with --results")?,
        namespace: or_earlier(settings.namespace.as_ref().map(|it| it.to_string()), |it| &it.namespace)
            .unwrap_or(DEFAULT_NAME.to_owned()),
        release: or_earlier(args.release.clone(), |it| &it.release).unwrap_or(DEFAULT_NAME.to_owned()),
        deploy_with: deploy_with.or(earlier.map(|it| it.deploy_with)).unwrap_or(detected.deploy_with),
        ci: ci.or(earlier.map(|it| it.ci)).unwrap_or(detected.ci),
        repo_url: earlier.and_then(|it| it.repo_url.clone()).or(origin),
        branch: earlier
            .map(|it| it.branch.clone())
            .or(tree.default_branch().await)
            .unwrap_or("HEAD".to_owned()),
        flux_source: earlier.map_or(detected.flux_source, |it| it.flux_source.clone()),
    };
    check(&choices).map(|()| choices)
}

/// The stored choices are checked too, because they end up in paths and in commands that the user will paste.
fn check(choices: &Choices) -> Result<()> {
    choices.cluster.parse::<keelwatch_results::Name>().context("--cluster")?;
    let tag = choices.image_tag.as_deref().unwrap_or(init::VERSION);
    format!("{}:{tag}", choices.image_repository).parse::<ImageName>().context("--image")?;
    for (flag, name, max) in [
        ("--release", &choices.release, MAX_RELEASE_CHARS),
        ("--namespace", &choices.namespace, MAX_NAMESPACE_CHARS),
    ] {
        let is_label = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
            && name.trim_matches('-') == name;
        ensure!(
            is_label && (1..=max).contains(&name.len()),
            "{flag} must be up to {max} lower-case letters, digits and hyphens"
        );
    }
    let results: Location = choices.results.parse()?;
    ensure!(
        matches!(results, Location::Remote(_)),
        "--results must be an HTTPS or SSH URL, because a path would vanish with each pod"
    );
    let has_login = url::Url::parse(&choices.results).is_ok_and(|url| {
        url.password().is_some() || url.scheme().starts_with("http") && !url.username().is_empty()
    });
    ensure!(
        !has_login,
        "--results must hold no credentials, because it is committed: the token goes in a Secret"
    );
    ensure!(
        choices.deploy_with != Deployer::Argocd || choices.repo_url.is_some(),
        "Argo CD needs this repo's URL: add it with `git remote add origin URL`"
    );
    Ok(())
}

fn checked_folder(path: &Path) -> Result<String> {
    let parts = Vec::from_iter(
        path.components().filter(|it| it.as_os_str() != ".").map(|it| it.as_os_str().to_string_lossy()),
    );
    let is_plain = |part: &str| part.parse::<keelwatch_results::Name>().is_ok();
    ensure!(
        !parts.is_empty() && parts.iter().all(|part| is_plain(part)),
        "{} must be a folder inside the repo, whose names have only letters, digits, '.', '_' and '-'",
        path.display()
    );
    Ok(parts.join("/"))
}

fn describe(folder: &str, actions: &[(String, Action)], is_dry_run: bool) -> String {
    let chart = format!("{folder}/chart/");
    let mut lines = String::new();
    for (action, done, planned) in [
        (Action::Create, "Wrote", "Would write"),
        (Action::Upgrade, "Upgraded", "Would upgrade"),
        (Action::Remove, "Removed", "Would remove"),
    ] {
        let verb = if is_dry_run { planned } else { done };
        let paths = actions.iter().filter(|(_, own)| *own == action).map(|(path, _)| path);
        let (of_chart, others): (Vec<_>, Vec<_>) = paths.partition(|path| path.starts_with(&chart));
        lines.extend(
            (!of_chart.is_empty()).then(|| format!("{verb} {} in {chart}\n", count(of_chart.len(), "file"))),
        );
        lines.extend(others.iter().map(|path| format!("{verb} {}\n", printable(path))));
    }
    for (path, _) in actions.iter().filter(|(_, action)| *action == Action::KeepEdited) {
        lines += &format!(
            "Kept your version of {}. To get keelwatch's, move it away and run `keelwatch init` again\n",
            printable(path)
        );
    }
    if lines.is_empty() { format!("{folder}/ is up to date.\n") } else { lines }
}
