//! Reads certificates from files and folders on this machine.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use keelwatch_input::{
    Source,
    manifests::{self, Document},
};
use keelwatch_node_files::{Entry, Kubeconfig, Root, paths, read_limited};
use keelwatch_results::{Location, text};
use keelwatch_x509::looks_like_material;
use walkdir::{DirEntry, WalkDir};

use super::{
    kubeadm::KubeadmLayout,
    objects::{self, Origin},
};
use crate::observation::{CertLocation, Observation, Rank};

const MAX_FILES: usize = 100_000;
const MATERIAL_ENDINGS: [&str; 5] = ["crt", "pem", "cer", "cert", "der"];
/// A file with none of these cannot be a manifest or a kubeconfig that holds a certificate.
const CERTIFICATE_MARKERS: [&str; 7] = [
    "tls.crt",
    "caBundle",
    "certificate-authority",
    "client-certificate",
    "-----BEGIN CERTIFICATE",
    "LS0tLS1CRUdJTiBDRVJUSUZJQ0FURS",
    "kind: Config\n",
];

struct Input {
    /// The path as the user would write it.
    path: String,
    content: Result<Vec<u8>, String>,
    /// The user named this file, so it is reported if it has no certificate.
    is_named: bool,
}

pub fn read(given: &[Source]) -> Result<Observation, String> {
    let mut seen = Observation::default();
    let mut inputs = Vec::new();
    for source in given {
        match source {
            Source::File { path, bytes } => {
                inputs.push(Input { path: path.clone(), content: Ok(bytes.clone()), is_named: true })
            }
            Source::Folder(top) => inputs
                .extend(files_in(top).map_err(|error| format!("cannot read {}: {error}", top.display()))?),
        }
    }
    let pki_folders: Vec<_> = inputs.iter().filter_map(|input| pki_folder_of(&input.path)).collect();
    let mut by_layout: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for input in &inputs {
        let pki = pki_folders.iter().find(|pki| belongs_to(&input.path, pki));
        let entries = entries_of(input, pki.is_some(), &mut seen);
        by_layout.entry(pki).or_default().extend(entries);
    }
    for (pki, entries) in by_layout {
        let pki = pki.copied();
        KubeadmLayout { copy_folder: pki.unwrap_or_default(), node: None, pki }.add(
            &entries,
            |path| place(path, None),
            &mut seen,
        );
    }
    seen.measured.extend(seen.cert_sources.iter().map(|cert_source| cert_source.place.subject.clone()));
    Ok(seen)
}

/// Lists the files, except hidden folders, links to folders, kubeadm's backups and the kubelet's old
/// certificates.
fn files_in(top: &Path) -> io::Result<Vec<Input>> {
    let is_left_out = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        match entry.path().is_dir() {
            true => entry.path_is_symlink() || name.starts_with('.') || name.starts_with("kubeadm-backup"),
            false => paths::is_dated_kubelet_pair(&name),
        }
    };
    let mut inputs = Vec::new();
    for (entry, number) in
        WalkDir::new(top).min_depth(1).into_iter().filter_entry(|e| !is_left_out(e)).zip(1..)
    {
        match entry {
            _ if number > MAX_FILES => {
                return Err(io::Error::other(format!("it holds more than {MAX_FILES} files")));
            }
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => {
                let content = read_limited(&followed(top, entry.path())).map_err(|error| error.to_string());
                let input = Input { path: entry.path().display().to_string(), content, is_named: false };
                inputs.extend(input.may_hold_certificates().then_some(input));
            }
            Err(error) => inputs.push(Input {
                path: error.path().unwrap_or(top).display().to_string(),
                content: Err(error.io_error().map_or(error.to_string(), io::Error::to_string)),
                is_named: true,
            }),
        }
    }
    inputs.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(inputs)
}

/// Resolves a link. In a copy of a host, an absolute link refers to a file in the copy: under `top`, or next
/// to the link.
fn followed(top: &Path, path: &Path) -> PathBuf {
    let Some(target) = fs::read_link(path).ok().filter(|target| target.is_absolute()) else {
        return path.to_owned();
    };
    let beside = target.file_name().map(|name| path.with_file_name(name)).filter(|beside| beside != path);
    let candidates = Root::new(top).resolve(&target).into_iter().chain(beside);
    candidates.into_iter().find(|file| file.is_file()).unwrap_or(target)
}

impl Input {
    fn is_called_material(&self) -> bool {
        self.path.rsplit_once('.').is_some_and(|(_, ending)| MATERIAL_ENDINGS.contains(&ending))
    }

    fn is_called_kubeconfig(&self) -> bool {
        Kubeconfig::KUBEADM_FILES.contains(&paths::file_name(&self.path))
    }

    fn may_hold_certificates(&self) -> bool {
        let has_signs = |bytes: &Vec<u8>| {
            looks_like_material(bytes)
                || text::decode(bytes)
                    .is_ok_and(|text| CERTIFICATE_MARKERS.iter().any(|sign| text.contains(sign)))
        };
        let is_prose = self.path.ends_with(".md") || self.path.ends_with(".key");
        self.is_called_material()
            || self.is_called_kubeconfig()
            || !is_prose && self.content.as_ref().is_ok_and(has_signs)
    }
}

/// Manifests are added directly to `seen`, because their meaning does not depend on the files around them.
fn entries_of(input: &Input, is_in_layout: bool, seen: &mut Observation) -> Vec<Entry> {
    let path = input.path.as_str();
    let text = input
        .content
        .as_deref()
        .ok()
        .filter(|bytes| !looks_like_material(bytes) && !input.is_called_material());
    let Some(text) = text.and_then(|bytes| text::decode(bytes).ok()) else {
        let key = Some(Path::new(path).with_extension("key"))
            .filter(|key| input.is_called_material() && key.exists());
        let key = key.map(|key| read_limited(&key).map_err(|error| error.to_string()));
        return vec![Entry::of(path, input.content.clone()).with_key(key)];
    };
    let is_data = input.is_named
        || input.is_called_kubeconfig()
        || [".yaml", ".yml", ".json"].iter().any(|end| path.ends_with(end));
    let mut entries = Vec::new();
    let mut is_understood = false;
    for Document { line, content, item_lines, template, .. } in manifests::documents(&text) {
        match content.map(Kubeconfig::of) {
            Ok(Ok(kubeconfig)) => entries.extend(kubeconfig_entries(&kubeconfig, path, is_in_layout, seen)),
            Ok(Err(object)) if object["kind"].is_string() => {
                for (kind, object, line) in manifests::objects(&object, line, &item_lines) {
                    let location =
                        Location { line: Some(line), template: template.clone(), ..Location::of(path) };
                    objects::add(kind, object, &Origin::File(location), seen);
                }
            }
            // A chart's template is not YAML until it is rendered.
            Err(problem) if input.is_named || is_data && !text.contains("{{") => {
                seen.unreadable(&place(path, Some(line)), &problem)
            }
            _ => continue,
        }
        is_understood = true;
    }
    if !is_understood && (input.is_named || input.is_called_kubeconfig()) {
        seen.unreadable(&place(path, None), "it is not PEM, DER, a kubeconfig or a manifest");
    }
    entries
}

/// A copy of /etc/kubernetes refers to files on its original host, so those paths must not be read on this
/// machine.
fn kubeconfig_entries(
    kubeconfig: &Kubeconfig,
    path: &str,
    is_in_layout: bool,
    seen: &mut Observation,
) -> Vec<Entry> {
    let folder = Path::new(path).parent().unwrap_or(Path::new(""));
    let elsewhere = RefCell::new(Vec::new());
    let is_a_copy =
        is_in_layout && fs::canonicalize(folder).is_ok_and(|folder| folder != Path::new(paths::KUBERNETES));
    let load = |named: &str| match is_a_copy && named.starts_with('/') {
        true => {
            elsewhere.borrow_mut().push(named.to_owned());
            Err(String::new())
        }
        false => read_limited(&folder.join(named)).map_err(|error| format!("{named}: {error}")),
    };
    let mut entries = kubeconfig.entries(path, &load);
    entries.retain(|entry| !entry.stored_in.as_ref().is_some_and(|named| elsewhere.borrow().contains(named)));
    seen.notes.extend(elsewhere.borrow().first().map(|named| {
        format!("{path} refers to {named} on the host that it was copied from, so that file was not read")
    }));
    entries
}

fn pki_folder_of(path: &str) -> Option<&str> {
    let by_leaf = || path.strip_suffix("/apiserver.crt").or(path.strip_suffix("/front-proxy-ca.crt"));
    path.strip_suffix("/ca.crt").filter(|folder| paths::file_name(folder) == "pki").or_else(by_leaf)
}

/// Whether the path is in the pki folder, is a kubeconfig next to it, or is in the kubelet's folder in a copy
/// of a whole host.
fn belongs_to(path: &str, pki: &str) -> bool {
    let parent = Path::new(path).parent();
    let kubelet = pki.strip_suffix(&paths::PKI[1..]).map(|top| format!("{top}{}", &paths::KUBELET_PKI[1..]));
    Path::new(path).starts_with(pki)
        || parent == Path::new(pki).parent()
        || parent == kubelet.as_ref().map(Path::new)
}

fn place(path: &str, line: Option<usize>) -> CertLocation {
    let location = Location { line, ..Location::of(path) };
    let subject = format!("file/{}", location.file.trim_start_matches('/'));
    CertLocation { location: Some(location), ..CertLocation::new(Rank::File, subject) }
}
