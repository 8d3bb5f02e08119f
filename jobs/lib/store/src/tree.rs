//! Reading a branch's tip and committing on top of it, with no index or work tree.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use git2::{
    Commit, ErrorClass, ErrorCode, FileMode, Oid, Repository, Signature, Tree, build::TreeUpdateBuilder,
};

use crate::Error;

/// One commit.
#[derive(Debug, Clone, Default)]
pub struct Change {
    /// Contents by path. A result of many megabytes has two paths, which share it.
    pub files: BTreeMap<String, Arc<String>>,
    /// Files and folders to remove. A missing one is not an error.
    pub removed: BTreeSet<String>,
    pub message: String,
}

/// A branch's newest commit, or the lack of one.
pub struct Tip<'r> {
    repo: &'r Repository,
    commit: Option<Commit<'r>>,
    tree: Tree<'r>,
}

impl<'r> Tip<'r> {
    pub fn at(repo: &'r Repository, id: Option<Oid>) -> Result<Self, Error> {
        let commit = id.map(|id| repo.find_commit(id)).transpose()?;
        let tree = match &commit {
            Some(commit) => commit.tree()?,
            None => repo.find_tree(repo.treebuilder(None)?.write()?)?,
        };
        Ok(Self { repo, commit, tree })
    }

    pub fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Error> {
        let entry = match self.tree.get_path(path.as_ref()) {
            // NotFound with any other class means that a folder's object is missing, and the repo is damaged.
            Err(error) if error.code() == ErrorCode::NotFound && error.class() == ErrorClass::Tree => {
                return Ok(None);
            }
            found => found?,
        };
        match entry.to_object(self.repo)?.as_blob() {
            Some(blob) => Ok(Some(blob.content().to_vec())),
            None => Err(Error::BadFile { path: path.to_owned(), problem: "is not a file".to_owned() }),
        }
    }

    /// Writes the commit but moves no reference. `None` if there is nothing to commit.
    pub fn commit(&self, change: &Change) -> Result<Option<Oid>, Error> {
        // Removals are a separate pass, so that one change can remove a folder and write it again.
        let mut removals = TreeUpdateBuilder::new();
        for path in change.removed.iter().filter(|path| self.tree.get_path(path.as_ref()).is_ok()) {
            removals.remove(path.as_str());
        }
        let remaining = self.repo.find_tree(removals.create_updated(self.repo, &self.tree)?)?;
        let mut update = TreeUpdateBuilder::new();
        for (path, content) in &change.files {
            update.upsert(path.as_str(), self.repo.blob(content.as_bytes())?, FileMode::Blob);
        }
        let tree = self.repo.find_tree(update.create_updated(self.repo, &remaining)?)?;
        if tree.id() == self.tree.id() {
            return Ok(None);
        }
        // Git's own user.name and user.email, where they are set: some forges check the author.
        let author =
            self.repo.signature().or_else(|_| Signature::now("keelwatch", "keelwatch@keelwatch.invalid"))?;
        let parents: Vec<_> = self.commit.iter().collect();
        Ok(Some(self.repo.commit(None, &author, &author, &change.message, &tree, &parents)?))
    }
}

pub fn if_found<T>(result: Result<T, git2::Error>) -> Result<Option<T>, git2::Error> {
    match result {
        Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn branch_ref(branch: &str) -> String {
    format!("refs/heads/{branch}")
}
