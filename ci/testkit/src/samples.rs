//! The public samples beside the source tree, which a checkout may lack.

use std::{
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

/// `path` is under `../shared`. If it is absent, the test is added to the file in `SKIPPED_TESTS`, which ci/test prints.
pub fn shared(path: &str) -> Option<PathBuf> {
    let sample = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared").join(path);
    if !sample.exists() {
        let line =
            format!("{}: ../shared/{path} is absent\n", std::thread::current().name().unwrap_or_default());
        eprint!("skipped {line}");
        if let Some(list) = std::env::var_os("SKIPPED_TESTS") {
            File::options().append(true).create(true).open(list).unwrap().write_all(line.as_bytes()).unwrap();
        }
    }
    sample.exists().then_some(sample)
}
