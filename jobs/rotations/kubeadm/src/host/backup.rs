//! What a step replaced. It is on disk before each write, so a step that is cut off anywhere can be undone.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
};

use keelwatch_node_files::{Root, paths};
use serde::{Deserialize, Serialize};

use super::{
    STATE_FOLDER,
    disk::{Content, Disk, Ownership, Write, content_of},
};

pub struct Backup<'a> {
    disk: &'a dyn Disk,
    journal: Journal,
}

/// `last-step.json`. A later version must be able to read it.
#[derive(Default, Serialize, Deserialize)]
struct Journal {
    name: String,
    folder: String,
    finished: bool,
    /// Each path with what it held, oldest first. A file's content is the path of its copy.
    replaced: Vec<(String, Content<String>)>,
}

fn journal_path() -> String {
    format!("{STATE_FOLDER}/last-step.json")
}

impl<'a> Backup<'a> {
    pub fn last(disk: &'a dyn Disk) -> Result<Option<Self>, String> {
        let Content::File(bytes, _) = content_of(disk.root(), &journal_path())? else { return Ok(None) };
        let journal = serde_json::from_slice(&bytes)
            .map_err(|error| format!("{} is damaged: {error}", journal_path()))?;
        Ok(Some(Self { disk, journal }))
    }

    /// Continues the backup of an interrupted try of this step, or starts a new one. A new one is not on disk until
    /// something is replaced.
    pub fn continued(disk: &'a dyn Disk, name: &str) -> Result<Self, String> {
        if let Some(unfinished) =
            Self::last(disk)?.filter(|last| last.journal.name == name && !last.journal.finished)
        {
            return Ok(unfinished);
        }
        let earlier =
            disk.root().list(&format!("{STATE_FOLDER}/backups")).map_err(|error| error.to_string())?;
        let folder = format!("{STATE_FOLDER}/backups/{:03}-{name}", earlier.len() + 1);
        Ok(Self { disk, journal: Journal { name: name.to_owned(), folder, ..Journal::default() } })
    }

    pub fn name(&self) -> &str {
        &self.journal.name
    }

    pub fn paths(&self) -> Vec<String> {
        self.journal.replaced.iter().map(|(path, _)| path.clone()).collect()
    }

    pub fn apply(&mut self, write: &Write) -> Result<(), String> {
        let before = match content_of(self.disk.root(), &write.path)? {
            Content::File(bytes, ownership) => {
                let Journal { folder, replaced, .. } = &self.journal;
                let copy = format!("{folder}/{:02}-{}", replaced.len() + 1, paths::file_name(&write.path));
                self.disk.write(&Write::file(&copy, bytes, Ownership::private()))?;
                Content::File(copy, ownership)
            }
            Content::Link(target) => Content::Link(target),
            Content::Absent => Content::Absent,
        };
        self.journal.replaced.push((write.path.clone(), before));
        self.save()?;
        self.disk.write(write)
    }

    pub fn finish(mut self) -> Result<(), String> {
        self.journal.finished = true;
        if self.journal.replaced.is_empty() { Ok(()) } else { self.save() }
    }

    /// Newest first, so it passes only through states that the step passed through. Returns the number undone.
    pub fn undo(&mut self) -> Result<usize, String> {
        let number = self.journal.replaced.len();
        while let Some((path, before)) = self.journal.replaced.pop() {
            let content = match before {
                Content::File(copy, ownership) => Content::File(
                    self.disk.root().read(&copy).map_err(|error| format!("cannot read {copy}: {error}"))?,
                    ownership,
                ),
                Content::Link(target) => Content::Link(target),
                Content::Absent => Content::Absent,
            };
            // On a full disk the write that failed changed nothing, and must not stand in the way of the rest.
            if content_of(self.disk.root(), &path)? != content {
                self.disk.write(&Write { path, content })?;
            }
            self.save()?;
        }
        Ok(number)
    }

    pub fn save(&self) -> Result<(), String> {
        let json = serde_json::to_vec_pretty(&self.journal).map_err(|error| error.to_string())?;
        self.disk.write(&Write::file(&journal_path(), json, Ownership::private()))
    }
}

/// Keeps two steps, or a step and a restore, off one host. It ends with its holder.
pub fn lock(root: &Root) -> Result<File, String> {
    let open = || {
        let folder = root.resolve(STATE_FOLDER)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
        File::open(folder)
    };
    let folder = open().map_err(|error| format!("cannot open {STATE_FOLDER}: {error}"))?;
    folder.try_lock().map_err(|_| "another step is running on this host")?;
    Ok(folder)
}

/// The folder itself is a mount, and stays.
pub fn remove_all(root: &Root) -> Result<(), String> {
    let remove = |path: &String| match root.locate(path)? {
        folder if folder.symlink_metadata()?.is_dir() => fs::remove_dir_all(folder),
        file => fs::remove_file(file),
    };
    let removed: io::Result<()> = root.list(STATE_FOLDER).and_then(|all| all.iter().try_for_each(remove));
    removed.map_err(|error| format!("cannot empty {STATE_FOLDER}: {error}"))
}
