//! Copies of this program with its libraries, which run on a host that has no container runtime left.

use std::{collections::BTreeSet, fs};

use keelwatch_node_files::{Root, paths};

use super::{
    STATE_FOLDER,
    disk::{Disk, Ownership, RealDisk, Write},
};

/// The running program, as files that need nothing else from a host.
pub struct OwnProgram {
    /// Where each file is read from, and what its copy is called.
    pub files: Vec<(String, String)>,
}

impl OwnProgram {
    pub fn find() -> Result<Self, String> {
        let maps = fs::read_to_string("/proc/self/maps")
            .map_err(|error| format!("cannot find this program's libraries: {error}"))?;
        let mapped = maps.lines().filter_map(|line| line.split_whitespace().nth(5));
        let libraries = BTreeSet::from_iter(mapped.filter(|path| paths::file_name(path).contains(".so")));
        let named = libraries.into_iter().map(|path| (path, soname(paths::file_name(path))));
        let all = named.chain([("/proc/self/exe", "keelwatch")]);
        Ok(Self { files: all.map(|(source, name)| (source.to_owned(), name.to_owned())).collect() })
    }

    /// The words that run the copies in `folder`.
    pub fn command_in(&self, folder: &str) -> Vec<String> {
        let loader = self.files.iter().map(|(_, name)| name).find(|name| name.starts_with("ld-"));
        let through = loader
            .map(|loader| [format!("{folder}/{loader}"), "--library-path".to_owned(), folder.to_owned()]);
        through.into_iter().flatten().chain([format!("{folder}/keelwatch")]).collect()
    }
}

/// The loader looks for `libz.so.1`, which is usually a link to a file such as `libz.so.1.2.13`.
fn soname(file: &str) -> &str {
    let version = file.find(".so.").map_or(file.len(), |at| at + ".so.".len());
    file[version..].find('.').map_or(file, |dot| &file[..version + dot])
}

pub(super) fn install_restore_program(root: &Root) -> Result<(), String> {
    let script = format!("{STATE_FOLDER}/keelwatch");
    let disk = RealDisk(root);
    let runnable = Ownership { mode: 0o700, ..Ownership::private() };
    let program = OwnProgram::find()?;
    let folder = format!("{STATE_FOLDER}/lib");
    let command = program.command_in(&folder).join(" ");
    let text = format!("#!/bin/sh\n# keelwatch {}\nexec {command} \"$@\"\n", env!("CARGO_PKG_VERSION"));
    // The script is written last, so it shows that the rest is whole.
    if root.read(&script).is_ok_and(|there| there == text.as_bytes()) {
        return Ok(());
    }
    for (source, name) in &program.files {
        let bytes = fs::read(source).map_err(|error| format!("cannot read {source}: {error}"))?;
        disk.write(&Write::file(&format!("{folder}/{name}"), bytes, runnable))?;
    }
    disk.write(&Write::file(&script, text, runnable))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_library_is_copied_under_the_name_that_the_loader_looks_for() {
        let files = ["libz.so.1.2.13", "libc.so.6", "ld-linux-x86-64.so.2", "libfaketime.so"];
        assert_eq!(
            files.map(super::soname),
            ["libz.so.1", "libc.so.6", "ld-linux-x86-64.so.2", "libfaketime.so"]
        );
    }
}
