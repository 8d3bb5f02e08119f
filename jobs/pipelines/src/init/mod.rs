//! Adds keelwatch to a repo, and upgrades what it added. docs/adopt.md describes the files.

mod detect;
mod files;
mod steps;
mod upgrade;

use std::{collections::BTreeMap, fs, path::Path};

use anyhow::{Context, Result, ensure};
pub use detect::{Detected, detect};
use keelwatch_input::files::read_text;
use keelwatch_results::to_reviewable_json;
use serde::{Deserialize, Serialize};
pub use steps::remaining_steps;
pub use upgrade::Action;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const RECORD: &str = "init.json";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Deployer {
    Helmfile,
    Argocd,
    Flux,
    Helm,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ci {
    Cloudbuild,
    Github,
    Gitlab,
    None,
}

/// All that the files follow from. It is stored, so that an upgrade needs no flags.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Choices {
    pub cluster: String,
    pub image_repository: String,
    /// With none, it is the version of the keelwatch that writes the files.
    pub image_tag: Option<String>,
    pub results: String,
    pub namespace: String,
    pub release: String,
    pub deploy_with: Deployer,
    pub ci: Ci,
    /// The user's repo and its branch, for Argo CD.
    pub repo_url: Option<String>,
    pub branch: String,
    /// The namespace and name of Flux's GitRepository.
    pub flux_source: [String; 2],
}

/// `FOLDER/init.json`.
#[derive(Serialize, Deserialize)]
pub struct Record {
    version: String,
    pub choices: Choices,
    /// The hash of each file that keelwatch owns, as it wrote it.
    files: BTreeMap<String, String>,
}

impl Record {
    pub fn read(repo: &Path, folder: &str) -> Result<Option<Self>> {
        let path = repo.join(folder).join(RECORD);
        if !path.exists() {
            return Ok(None);
        }
        let record: Self = serde_json::from_str(&read_text(&path)?)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let is_newer = semver::Version::parse(&record.version).ok() > semver::Version::parse(VERSION).ok();
        ensure!(
            !is_newer,
            "{} is from keelwatch {}, and this is {VERSION}: upgrade keelwatch",
            path.display(),
            record.version
        );
        Ok(Some(record))
    }
}

/// Returns what was done with each file. If any of it cannot be done, nothing is written.
pub fn write(
    repo: &Path,
    folder: &str,
    choices: &Choices,
    earlier: Option<&Record>,
    is_dry_run: bool,
) -> Result<Vec<(String, Action)>> {
    let wanted = files::all(folder, choices)?;
    let recorded = earlier.map(|record| record.files.clone()).unwrap_or_default();
    let present = |path: &str| {
        let path = repo.join(path);
        ensure!(!path.is_symlink(), "{} is a link, which keelwatch will not write through", path.display());
        path.exists().then(|| read_text(&path)).transpose()
    };
    let plan = upgrade::plan(folder, &wanted, &recorded, &present)?;
    if is_dry_run {
        return Ok(plan.actions);
    }
    let record = Record { version: VERSION.to_owned(), choices: choices.clone(), files: plan.hashes };
    for (path, action) in &plan.actions {
        match action {
            Action::Create | Action::Upgrade => write_whole(&repo.join(path), &wanted[path].text)?,
            Action::Remove => {
                fs::remove_file(repo.join(path)).with_context(|| format!("cannot remove {path}"))?
            }
            Action::Current | Action::KeepUsers | Action::KeepEdited => {}
        }
    }
    write_whole(&repo.join(folder).join(RECORD), &to_reviewable_json(&record))?;
    Ok(plan.actions)
}

/// A file that was half written would look like one that the user had edited.
fn write_whole(path: &Path, text: &str) -> Result<()> {
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let draft = path.with_extension("keelwatch-draft");
        fs::write(&draft, text)
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| _ = fs::remove_file(&draft))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
