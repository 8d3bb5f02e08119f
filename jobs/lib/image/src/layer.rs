//! The files of the image. The same program on the same machine always gives the same bytes.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use findshlibs::{SharedLibrary, TargetSharedLibrary};
use flate2::{Compression, write::GzEncoder};
use tar::{EntryType, Header};

pub const CA_BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
const PROGRAM: &str = "/usr/local/bin/keelwatch";
const OVERLAY: &str = "/opt/keelwatch";
/// Before 2.34, glibc loads these only when it first looks up a name.
const LOADED_LATER: [&str; 3] = ["libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2"];

pub struct Program {
    file: PathBuf,
    /// By the paths at which the loader found them. The loader is one of them.
    libraries: BTreeSet<PathBuf>,
}

pub struct Layer {
    pub compressed: Vec<u8>,
    /// The digest before compression.
    pub diff_id: String,
}

/// Each path, with its mode and content. A folder has no content.
#[derive(Default)]
struct Files(BTreeMap<PathBuf, (u32, Option<Vec<u8>>)>);

impl Program {
    pub fn running() -> Result<Self> {
        ensure!(
            cfg!(target_os = "linux"),
            "an image needs a Linux build of keelwatch: run this on Linux, or use a released image"
        );
        let file = std::env::current_exe().context("cannot find this program's own file")?;
        ensure!(!is_loader(&file), "this keelwatch is in the pipelines' image: push from a released program");
        let mut libraries = BTreeSet::new();
        TargetSharedLibrary::each(|library| _ = libraries.insert(PathBuf::from(library.name())));
        let folders = Vec::from_iter(libraries.iter().filter_map(|path| path.parent().map(Path::to_owned)));
        libraries.extend(folders.iter().flat_map(|folder| LOADED_LATER.map(|name| folder.join(name))));
        libraries.retain(|path| path.is_absolute() && path.is_file() && *path != file);
        Ok(Self { file, libraries })
    }

    /// The image has no cache of the loader's, so libraries outside its usual folders must be pointed to.
    pub fn library_path(&self) -> Option<String> {
        let folders = self.libraries.iter().filter_map(|path| path.parent()?.to_str());
        let unusual = folders.filter(|folder| !folder.starts_with("/lib") && !folder.starts_with("/usr/lib"));
        let unusual = Vec::from_iter(BTreeSet::from_iter(unusual));
        (!unusual.is_empty()).then(|| format!("LD_LIBRARY_PATH={}", unusual.join(":")))
    }
}

impl Layer {
    pub fn standalone(program: &Program) -> Result<Self> {
        let mut files = Files::default();
        files.copy(&program.file, PROGRAM.as_ref())?;
        program.libraries.iter().try_for_each(|library| files.copy(library, library))?;
        files.add(CA_BUNDLE, 0o644, ca_bundle());
        files.add("/usr/share/doc/keelwatch/LICENSE", 0o644, include_str!("../../../../LICENSE"));
        files.add("/etc/passwd", 0o644, "keelwatch:x:65532:65532::/tmp:/sbin/nologin\n");
        files.add("/etc/group", 0o644, "keelwatch:x:65532:\n");
        files.add("/etc/nsswitch.conf", 0o644, "hosts: files dns\n");
        files.0.insert("/tmp".into(), (0o1777, None));
        files.into_layer()
    }

    /// The libraries are kept apart from the base's, and a script starts the program with its own loader.
    pub fn overlay(program: &Program) -> Result<Self> {
        let moved = |file: &Path| Path::new(OVERLAY).join(file.file_name().unwrap_or_default());
        let mut files = Files::default();
        files.copy(&program.file, &moved(PROGRAM.as_ref()))?;
        program.libraries.iter().try_for_each(|library| files.copy(library, &moved(library)))?;
        let loader = program.libraries.iter().find(|library| is_loader(library));
        let loader =
            loader.map_or(String::new(), |it| format!("{} --library-path {OVERLAY} ", moved(it).display()));
        files.add(PROGRAM, 0o755, format!("#!/bin/sh\nexec {loader}{OVERLAY}/keelwatch \"$@\"\n"));
        files.into_layer()
    }
}

impl Files {
    fn add(&mut self, path: impl AsRef<Path>, mode: u32, content: impl Into<Vec<u8>>) {
        let path = path.as_ref();
        self.0.extend(path.ancestors().skip(1).map(|folder| (folder.to_owned(), (0o755, None))));
        self.0.insert(path.to_owned(), (mode, Some(content.into())));
    }

    /// A path such as `/opt/bin/../lib/x.so` needs each folder that it passes through.
    fn copy(&mut self, from: &Path, to: &Path) -> Result<()> {
        let content = fs::read(from).with_context(|| format!("cannot read {}", from.display()))?;
        let mut path = PathBuf::new();
        for part in to {
            if part == ".." {
                self.0.extend(path.ancestors().map(|folder| (folder.to_owned(), (0o755, None))));
                path.pop();
            } else {
                path.push(part);
            }
        }
        self.add(path, 0o755, content);
        Ok(())
    }

    fn into_layer(self) -> Result<Layer> {
        let mut archive = tar::Builder::new(Vec::new());
        for (path, (mode, content)) in self.0.into_iter().filter(|(path, _)| path != "/") {
            let mut header = Header::new_gnu();
            header.set_entry_type(if content.is_some() { EntryType::Regular } else { EntryType::Directory });
            header.set_mode(mode);
            header.set_uid(0);
            header.set_gid(0);
            header.set_mtime(0);
            let content = content.unwrap_or_default();
            header.set_size(content.len() as u64);
            archive.append_data(&mut header, path.strip_prefix("/")?, &content[..])?;
        }
        let archive = archive.into_inner()?;
        let mut compressing = GzEncoder::new(Vec::new(), Compression::default());
        compressing.write_all(&archive)?;
        Ok(Layer { compressed: compressing.finish()?, diff_id: crate::digest(&archive) })
    }
}

fn is_loader(file: &Path) -> bool {
    file.file_name()
        .and_then(|name| name.to_str())
        .is_some_and(|name| name.starts_with("ld-") || name.starts_with("ld64."))
}

fn ca_bundle() -> String {
    let as_pem = |der: &[u8]| {
        let lines = Vec::from_iter(der.chunks(48).map(|line| STANDARD.encode(line)));
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n"))
    };
    let all =
        BTreeSet::from_iter(rustls_native_certs::load_native_certs().certs.iter().map(|der| as_pem(der)));
    if all.is_empty() {
        tracing::warn!("This machine has no CA certificates, so the image will trust no public Git server");
    }
    all.into_iter().collect()
}
