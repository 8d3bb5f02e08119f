//! Leaves this program beside the backups, with its libraries, so that it runs on a host that has no runtime left.

use std::{collections::BTreeSet, fs};

use keelwatch_node_files::{Root, paths};

use super::{
    STATE_FOLDER,
    disk::{Disk, Ownership, RealDisk, Write},
};

pub fn install_restore_program(root: &Root) -> Result<(), String> {
    let script = format!("{STATE_FOLDER}/keelwatch");
    let disk = RealDisk(root);
    let runnable = Ownership { mode: 0o700, ..Ownership::private() };
    let maps = fs::read_to_string("/proc/self/maps")
        .map_err(|error| format!("cannot find this program's libraries: {error}"))?;
    let libraries: BTreeSet<_> = maps
        .lines()
        .filter_map(|line| line.split_whitespace().nth(5))
        .filter(|path| path.contains(".so"))
        .collect();
    let loader = libraries.iter().map(|path| paths::file_name(path)).find(|name| name.starts_with("ld-"));
    let folder = format!("{STATE_FOLDER}/lib");
    let through =
        loader.map_or(String::new(), |loader| format!("{folder}/{loader} --library-path {folder} "));
    let text = format!(
        "#!/bin/sh\n# keelwatch {}\nexec {through}{folder}/keelwatch \"$@\"\n",
        env!("CARGO_PKG_VERSION")
    );
    // The script is written last, so it shows that the rest is whole.
    if root.read(&script).is_ok_and(|there| there == text.as_bytes()) {
        return Ok(());
    }
    let named = libraries.iter().map(|path| (*path, paths::file_name(path)));
    for (source, name) in named.chain([("/proc/self/exe", "keelwatch")]) {
        let bytes = fs::read(source).map_err(|error| format!("cannot read {source}: {error}"))?;
        disk.write(&Write::file(&format!("{folder}/{name}"), bytes, runnable))?;
    }
    disk.write(&Write::file(&script, text, runnable))
}
