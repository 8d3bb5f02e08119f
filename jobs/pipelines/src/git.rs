//! The user's own repo, through their own Git. Both sides of a change are copied, so rendering writes nothing to it.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tokio::process::Command;

use crate::process::{self, stdout_of, text_of};

const SUBMODULE_MODE: &str = "160000";
const TOKEN_VARIABLE: &str = "KEELWATCH_FORGE_TOKEN";

pub struct WorkTree {
    pub root: PathBuf,
}

pub struct Commit {
    pub short_id: String,
    /// In seconds since 1970.
    pub time: i64,
    pub message: String,
}

pub async fn origin(folder: &Path) -> Option<String> {
    let mut git = WorkTree { root: folder.to_owned() }.git(&["config", "--get", "remote.origin.url"]);
    Some(text_of(&mut git).await.ok()?.trim().to_owned())
}

impl WorkTree {
    pub async fn around(folder: &Path) -> Result<Self> {
        let inside = Self { root: folder.to_owned() };
        let root = inside.line(&["rev-parse", "--show-toplevel"]).await;
        Ok(Self {
            root: root.with_context(|| format!("{} is not in a Git work tree", folder.display()))?.into(),
        })
    }

    pub async fn head(&self) -> Result<Commit> {
        let log = self.line(&["log", "-1", "--no-show-signature", "--format=%h %ct %B"]).await?;
        let mut parts = log.splitn(3, ' ').map(str::to_owned);
        let short_id = parts.next().unwrap_or_default();
        let time = parts.next().unwrap_or_default().parse()?;
        Ok(Commit { short_id, time, message: parts.next().unwrap_or_default() })
    }

    /// The branch that the remote calls its default, or else the one that is checked out.
    pub async fn default_branch(&self) -> Option<String> {
        let of_remote = self.line(&["symbolic-ref", "--short", "refs/remotes/origin/HEAD"]).await.ok();
        let mut own = None;
        for name in ["master", "main"] {
            own = self.commit_of(name).await.map(|_| name.to_owned()).or(own);
        }
        let current = self.line(&["symbolic-ref", "--short", "HEAD"]).await.ok();
        of_remote.and_then(|name| Some(name.strip_prefix("origin/")?.to_owned())).or(own).or(current)
    }

    /// Uses the first of `names` that exists.
    pub async fn merge_base(&self, names: &[String]) -> Result<String> {
        for name in names {
            if let Some(commit) = self.commit_of(name).await {
                let found = self.line(&["merge-base", "HEAD", &commit]).await;
                return found.ok().with_context(|| {
                    format!("HEAD and {name} have no commit in common: in a shallow clone, run `git fetch --unshallow`")
                });
            }
        }
        bail!("the repo has no branch, tag or commit {}", names.join(" or "))
    }

    /// Makes `origin/BRANCH`, with all history, in a pipeline's shallow clone.
    pub async fn fetch(&self, branch: &str) -> Result<()> {
        let mut git = self.git(&[]);
        if let Some(token) = std::env::var_os(TOKEN_VARIABLE) {
            // The helper expands the variable, so the token is in no argument.
            let helper = format!(
                "credential.helper=!f() {{ echo username=x-access-token; echo \"password=${TOKEN_VARIABLE}\"; }}; f"
            );
            git.env(TOKEN_VARIABLE, token).args(["-c", "credential.helper=", "-c", &helper]);
        }
        git.args(["fetch", "--quiet"]);
        let head = self.line(&["rev-parse", "HEAD"]).await?;
        let is_shallow = self.line(&["rev-parse", "--is-shallow-repository"]).await? == "true";
        git.args(is_shallow.then_some("--unshallow"));
        git.args(["origin", &format!("+refs/heads/{branch}:refs/remotes/origin/{branch}")])
            .args(is_shallow.then_some(head));
        stdout_of(&mut git).await.map(drop)
    }

    /// What differs from this commit, with uncommitted and new files.
    pub async fn changed_since(&self, commit: &str) -> Result<BTreeSet<PathBuf>> {
        let changed = self.paths(&["diff", "--name-only", "--no-renames", "-z", commit, "--"]).await?;
        let new = self.paths(&["ls-files", "-z", "--others", "--exclude-standard"]).await?;
        Ok(changed.into_iter().chain(new).collect())
    }

    /// The files as they are now, without those that Git ignores.
    pub async fn files(&self) -> Result<Vec<PathBuf>> {
        let tracked = self.paths(&["ls-files", "-z", "--recurse-submodules"]).await?;
        let new = self.paths(&["ls-files", "-z", "--others", "--exclude-standard"]).await?;
        Ok(Vec::from_iter(BTreeSet::from_iter(tracked.into_iter().chain(new))))
    }

    /// Returns the folders whose files could not be copied, such as a submodule that is not checked out.
    pub async fn copy_to(&self, target: &Path) -> Result<Vec<PathBuf>> {
        let mut left_out = Vec::new();
        for file in self.files().await? {
            let from = self.root.join(&file);
            let to = target.join(&file);
            let copy = || {
                fs::create_dir_all(to.parent().unwrap_or(target))?;
                if from.is_symlink() {
                    symlink(fs::read_link(&from)?, &to)
                } else {
                    fs::copy(&from, &to).map(drop)
                }
            };
            if from.is_symlink() || from.is_file() {
                copy().with_context(|| format!("cannot copy {}", file.display()))?;
            } else if from.is_dir() && !to.exists() {
                left_out.push(file);
            }
        }
        Ok(left_out)
    }

    /// `git archive` would leave out what is marked `export-ignore`.
    pub async fn export_to(&self, commit: &str, target: &Path) -> Result<()> {
        fs::create_dir_all(target)?;
        let scratch = tempfile::tempdir()?;
        let prefix = format!("--prefix={}/", target.display());
        for arguments in [&["read-tree", commit][..], &["checkout-index", "--all", &prefix]] {
            let mut git = self.git(&["-c", "core.sparseCheckout=false"]);
            stdout_of(git.args(arguments).env("GIT_INDEX_FILE", scratch.path().join("index"))).await?;
        }
        let entries = self.line(&["ls-tree", "-r", "-z", commit]).await?;
        for (about, path) in entries.split('\0').filter_map(|entry| entry.split_once('\t')) {
            let submodule = Self { root: self.root.join(path) };
            if let [SUBMODULE_MODE, _, commit] = about.split(' ').collect::<Vec<_>>()[..]
                && submodule.root.join(".git").exists()
            {
                Box::pin(submodule.export_to(commit, &target.join(path))).await?;
            }
        }
        Ok(())
    }

    async fn commit_of(&self, name: &str) -> Option<String> {
        self.line(&["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{name}^{{commit}}")])
            .await
            .ok()
    }

    async fn paths(&self, arguments: &[&str]) -> Result<Vec<PathBuf>> {
        let listed = stdout_of(&mut self.git(arguments)).await?;
        Ok(listed
            .split(|byte| *byte == 0)
            .filter(|path| !path.is_empty())
            .map(|path| OsStr::from_bytes(path).into())
            .collect())
    }

    async fn line(&self, arguments: &[&str]) -> Result<String> {
        Ok(text_of(&mut self.git(arguments)).await?.trim_end_matches('\n').to_owned())
    }

    fn git(&self, arguments: &[&str]) -> Command {
        let mut git = process::command("git");
        git.arg("-C").arg(&self.root).args(arguments);
        git
    }
}
