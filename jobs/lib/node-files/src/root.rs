//! A host's files under a mount. Links are resolved as on the host, and cannot lead outside the mount.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Read},
    path::{Component, Path, PathBuf},
};

use jiff::Timestamp;
use keelwatch_input::files::MAX_FILE_BYTES;

const MAX_LINKS: usize = 40;

#[derive(Debug, Clone)]
pub struct Root(PathBuf);

impl Root {
    pub fn new(mount: impl Into<PathBuf>) -> Self {
        Self(mount.into())
    }

    /// Returns the real location of `path`, after following links. The file does not have to exist.
    pub fn resolve(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let mut reached = PathBuf::new();
        let mut links = 0;
        let mut to_go = steps(path.as_ref());
        while let Some(step) = to_go.pop() {
            if step == ".." {
                reached.pop();
                continue;
            }
            let Ok(target) = fs::read_link(self.0.join(&reached).join(&step)) else {
                reached.push(step);
                continue;
            };
            links += 1;
            if links > MAX_LINKS {
                return Err(io::Error::other("it has too many levels of symbolic links"));
            } else if target.is_absolute() {
                reached.clear();
            }
            to_go.extend(steps(&target));
        }
        Ok(self.0.join(reached))
    }

    /// Returns the location of `path` itself, even if it is a link.
    pub fn locate(&self, path: &str) -> io::Result<PathBuf> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok(self.resolve(folder)?.join(name))
    }

    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        read_limited(&self.resolve(path)?)
    }

    /// Whether two paths lead to the same place.
    pub fn is_same(&self, one: &str, other: &str) -> bool {
        self.resolve(one).is_ok_and(|place| self.resolve(other).is_ok_and(|its| its == place))
    }

    /// When `path` was last written, or last made to point elsewhere.
    pub fn changed(&self, path: &str) -> Option<Timestamp> {
        let modified =
            |place: io::Result<PathBuf>| place.and_then(|at| at.symlink_metadata()?.modified()).ok();
        modified(self.locate(path)).max(modified(self.resolve(path)))?.try_into().ok()
    }

    /// A broken link counts as present.
    pub fn has(&self, path: &str) -> bool {
        self.locate(path).is_ok_and(|path| path.symlink_metadata().is_ok())
    }

    /// Returns the paths in a folder, sorted. A missing folder is treated as empty.
    pub fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        let entries = match fs::read_dir(self.resolve(folder)?) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let path = |entry: io::Result<fs::DirEntry>| {
            Ok(format!("{folder}/{}", entry?.file_name().to_string_lossy()))
        };
        let mut paths = entries.map(path).collect::<io::Result<Vec<_>>>()?;
        paths.sort();
        Ok(paths)
    }
}

/// Returns the path's components in reverse order.
fn steps(path: &Path) -> Vec<OsString> {
    let is_a_step = |part: &Component| matches!(part, Component::Normal(_) | Component::ParentDir);
    path.components().rev().filter(is_a_step).map(|part| part.as_os_str().to_owned()).collect()
}

/// Reads only regular files, because opening a pipe could block for ever.
pub fn read_limited(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match fs::metadata(path)? {
        file if !file.is_file() => Err(io::Error::other("it is not a regular file")),
        file if file.len() > MAX_FILE_BYTES => {
            Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)))
        }
        _ => File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map(|_| bytes),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_resolve_under_the_mount_and_never_outside_it() {
        let mount = tempfile::tempdir().unwrap();
        fs::create_dir(mount.path().join("pki")).unwrap();
        fs::write(mount.path().join("pki/dated"), "pair").unwrap();
        for (link, target) in [
            ("current", "/pki/dated"),
            ("near", "current"),
            ("out", "../../../../etc/passwd"),
            ("loop", "loop"),
        ] {
            symlink(target, mount.path().join("pki").join(link)).unwrap();
        }
        let root = Root::new(mount.path());
        assert_eq!(root.read("/pki/near").unwrap(), b"pair");
        assert_eq!(root.resolve("/pki/out").unwrap(), mount.path().join("etc/passwd"));
        assert_eq!(
            root.read("/pki/loop").unwrap_err().to_string(),
            "it has too many levels of symbolic links"
        );
    }
}
