//! Changing one path at a time, so that a reader sees the old content or the new and never a part.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Write as _},
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, symlink},
    path::{Path, PathBuf},
};

use keelwatch_node_files::{Root, paths};
use serde::{Deserialize, Serialize};

use super::key_swap::is_part_of_a_swap;

const DRAFT_ENDING: &str = ".keelwatch-draft";

/// It may hold a key, so it has no `Debug`.
#[derive(Clone, PartialEq)]
pub struct Write {
    pub path: String,
    pub content: Content<Vec<u8>>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Content<B> {
    File(B, Ownership),
    Link(PathBuf),
    Absent,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Ownership {
    pub mode: u32,
    pub user: u32,
    pub group: u32,
}

pub trait Disk {
    fn root(&self) -> &Root;
    fn write(&self, write: &Write) -> Result<(), String>;
}

pub struct RealDisk<'a>(pub &'a Root);

impl Disk for RealDisk<'_> {
    fn root(&self) -> &Root {
        self.0
    }

    fn write(&self, Write { path, content }: &Write) -> Result<(), String> {
        self.0
            .locate(path)
            .and_then(|at| replace(&at, content))
            .map_err(|error| format!("cannot write {path}: {error}"))
    }
}

impl Write {
    pub fn file(path: &str, content: impl Into<Vec<u8>>, ownership: Ownership) -> Self {
        Self { path: path.to_owned(), content: Content::File(content.into(), ownership) }
    }

    /// New content for a file that exists, with its mode and owner.
    pub fn over(root: &Root, path: &str, content: impl Into<Vec<u8>>) -> Result<Self, String> {
        Ok(Self::file(path, content, Ownership::of(root, path)?))
    }

    pub fn removal(path: &str) -> Self {
        Self { path: path.to_owned(), content: Content::Absent }
    }
}

impl Ownership {
    pub fn of(root: &Root, path: &str) -> Result<Self, String> {
        let file = root.resolve(path).and_then(fs::metadata).map_err(|error| format!("{path}: {error}"))?;
        Ok(Self { mode: file.mode() & 0o7777, user: file.uid(), group: file.gid() })
    }

    pub fn private() -> Self {
        Self {
            mode: 0o600,
            user: rustix::process::geteuid().as_raw(),
            group: rustix::process::getegid().as_raw(),
        }
    }
}

/// What is at `path` itself, without following a link.
pub fn content_of(root: &Root, path: &str) -> Result<Content<Vec<u8>>, String> {
    let cannot = |error: io::Error| format!("cannot read {path}: {error}");
    match fs::read_link(root.locate(path).map_err(cannot)?) {
        Ok(target) => Ok(Content::Link(target)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Content::Absent),
        Err(_) => Ok(Content::File(root.read(path).map_err(cannot)?, Ownership::of(root, path)?)),
    }
}

pub fn is_draft(path: &str) -> bool {
    paths::file_name(path).ends_with(DRAFT_ENDING)
}

/// The draft's name starts with a dot, since the kubelet runs any other file in its manifests folder as a pod.
fn replace(path: &Path, content: &Content<Vec<u8>>) -> io::Result<()> {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(ErrorKind::InvalidInput.into());
    };
    let draft = folder.join(format!(".{}{DRAFT_ENDING}", name.display()));
    remove_if_there(&draft)?;
    match content {
        Content::Absent => remove_if_there(path)?,
        Content::Link(target) => symlink(target, &draft).and_then(|()| fs::rename(&draft, path))?,
        Content::File(bytes, Ownership { mode, user, group }) => {
            fs::create_dir_all(folder)?;
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
            file.write_all(bytes)?;
            fchown(&file, Some(*user), Some(*group))?;
            file.set_permissions(Permissions::from_mode(*mode))?;
            file.sync_all()?;
            fs::rename(&draft, path)?;
        }
    }
    File::open(folder)?.sync_all()?;
    if is_part_of_a_swap(folder) && fs::read_dir(folder)?.next().is_none() {
        fs::remove_dir(folder)?;
    }
    Ok(())
}

fn remove_if_there(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
