//! Reads certificates from files and folders on this machine.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use keelwatch_input::{Source, manifests};
use keelwatch_manifests::{GIT_CRYPT_HEADER, Input, PIPE_RENDERED, placeholder_remedy};
use keelwatch_node_files::{Entry, Kubeconfig, Root, paths, read_limited};
use keelwatch_results::{Location, text};
use keelwatch_x509::{Keystore, Material, looks_like_material};
use walkdir::{DirEntry, WalkDir};

use super::{
    kubeadm::KubeadmLayout,
    kubeadm_copy,
    manifests::ManifestReader,
    nested::{self, Search},
    pairing,
};
use crate::observation::{CertLocation, Observation, Rank};

const MAX_FILES: usize = 100_000;
const MATERIAL_ENDINGS: [&str; 10] = ["crt", "pem", "cer", "cert", "der", "p12", "pfx", "jks", "p7b", "p7c"];
const DATA_ENDINGS: [&str; 3] = ["yaml", "yml", "json"];
/// Certificates in these are examples and test data, and nothing loads them.
const PROSE_AND_CODE_ENDINGS: [&str; 10] =
    ["md", "rst", "adoc", "html", "key", "go", "rs", "java", "py", "sum"];
/// A file with none of these may hold certificates only as `nested::may_hold_certificates` finds them.
const CERTIFICATE_MARKERS: [&str; 5] =
    ["tls.crt", "caBundle", "certificate-authority", "client-certificate", "kind: Config\n"];

struct File {
    /// The path as the user would write it.
    path: String,
    content: Result<Vec<u8>, String>,
    /// The user named this file, so it is reported if it has no certificate.
    is_named: bool,
}

/// The names in each folder that may be a key's.
type KeyNames = BTreeMap<PathBuf, Vec<String>>;

pub fn read(given: &Input, passwords: &[String]) -> Result<Observation, String> {
    let mut seen = Observation { unrendered: given.skipped.clone(), ..Observation::default() };
    let mut reader = ManifestReader { input: given, passwords, seen: &mut seen };
    reader.add_rendered();
    let mut inputs = Vec::new();
    for source in &given.sources {
        match source {
            Source::File { path, bytes } => {
                inputs.push(File { path: path.clone(), content: Ok(bytes.clone()), is_named: true })
            }
            Source::Folder(top) => inputs
                .extend(files_in(top).map_err(|error| format!("cannot read {}: {error}", top.display()))?),
        }
    }
    inputs.retain(|file| !file.is_called_data() || !given.has_rendered(Path::new(&file.path)));
    let mut key_names = KeyNames::new();
    let pki_folders: Vec<_> = inputs.iter().filter_map(|input| pki_folder_of(&input.path)).collect();
    let mut by_layout: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for input in &inputs {
        let pki = pki_folders.iter().find(|pki| belongs_to(&input.path, pki));
        let entries = entries_of(input, pki.is_some(), &mut key_names, &mut reader);
        by_layout.entry(pki).or_default().extend(entries);
    }
    for (pki, entries) in by_layout {
        let pki = pki.copied();
        pki.iter().for_each(|pki| kubeadm_copy::add(pki, &mut seen));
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
fn files_in(top: &Path) -> io::Result<Vec<File>> {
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
                let input = File { path: entry.path().display().to_string(), content, is_named: false };
                inputs.extend(input.may_hold_certificates().then_some(input));
            }
            Err(error) => inputs.push(File {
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

impl File {
    fn has_ending(&self, endings: &[&str]) -> bool {
        self.path
            .rsplit_once('.')
            .is_some_and(|(_, ending)| endings.contains(&ending.to_lowercase().as_str()))
    }

    fn is_called_material(&self) -> bool {
        self.has_ending(&MATERIAL_ENDINGS)
    }

    fn is_called_data(&self) -> bool {
        self.has_ending(&DATA_ENDINGS)
    }

    fn is_called_kubeconfig(&self) -> bool {
        Kubeconfig::KUBEADM_FILES.contains(&paths::file_name(&self.path))
    }

    /// Every manifest is read, so that the audit can say what it could not see into.
    fn may_hold_certificates(&self) -> bool {
        let is_manifest =
            |text: &str| self.is_called_data() && (text.contains("kind") || text.contains("sops"));
        let has_signs = |bytes: &Vec<u8>| {
            looks_like_material(bytes)
                || encryption_of(bytes).is_some()
                || Keystore::of(bytes).is_some()
                || text::decode(bytes).is_ok_and(|text| is_manifest(&text) || mentions_certificates(&text))
        };
        self.is_called_material()
            || self.is_called_kubeconfig()
            || !self.has_ending(&PROSE_AND_CODE_ENDINGS) && self.content.as_ref().is_ok_and(has_signs)
            || self.content.is_err() && self.is_called_data()
    }
}

fn mentions_certificates(text: &str) -> bool {
    CERTIFICATE_MARKERS.iter().any(|sign| text.contains(sign)) || nested::may_hold_certificates(text)
}

/// Returns what depends on the files around it. The rest is added directly to the observation.
fn entries_of(
    file: &File,
    is_in_layout: bool,
    key_names: &mut KeyNames,
    reader: &mut ManifestReader,
) -> Vec<Entry> {
    let whole = place(&file.path, None);
    let bytes = file.content.as_deref().unwrap_or_default();
    if let Some(tool) = encryption_of(bytes) {
        let skipped = whole.skipped("file", tool, placeholder_remedy(tool));
        if file.is_called_material() { &mut reader.seen.skipped } else { &mut reader.seen.unrendered }
            .push(skipped);
        return Vec::new();
    }
    if let Some(format) = Keystore::of(bytes) {
        Search::new(reader.seen, reader.passwords).in_keystore(format, bytes, &[], &whole);
        return Vec::new();
    }
    let text = text::decode(bytes).ok().filter(|_| file.content.is_ok() && !looks_like_material(bytes));
    match text {
        Some(text) if !file.is_called_material() => documents_of(file, &text, is_in_layout, reader),
        Some(text) if let Some(why) = whole_file_placeholder(&text) => {
            reader.seen.skip("file", &whole, why, placeholder_remedy(why));
            Vec::new()
        }
        _ => vec![with_its_key(file, key_names, reader.seen)],
    }
}

/// For a file of which nothing can be read: one from git-crypt, or variables from SOPS.
pub(super) fn encryption_of(bytes: &[u8]) -> Option<&'static str> {
    let has_sops_variables = || str::from_utf8(bytes).is_ok_and(|text| text.contains("\nsops_mac=ENC["));
    if bytes.starts_with(GIT_CRYPT_HEADER) {
        Some("git-crypt")
    } else {
        has_sops_variables().then_some(manifests::ENCRYPTED)
    }
}

/// SOPS wraps a file that is not YAML or JSON in a JSON object.
pub(super) fn whole_file_placeholder(text: &str) -> Option<&'static str> {
    if text.contains("ENC[") { Some(manifests::ENCRYPTED) } else { manifests::placeholder(text) }
}

/// `NAME.key` must be readable. A key by another convention is used if it is.
fn with_its_key(file: &File, key_names: &mut KeyNames, seen: &mut Observation) -> Entry {
    let path = Path::new(&file.path);
    let mut entry = Entry::of(&file.path, file.content.clone());
    if !file.is_called_material() {
        return entry;
    }
    if let Some(key) = Some(path.with_extension("key")).filter(|key| key.exists()) {
        let content = read_limited(&key).map_err(|error| error.to_string());
        return match content
            .as_ref()
            .ok()
            .and_then(|bytes| whole_file_placeholder(str::from_utf8(bytes).ok()?))
        {
            Some(why) => {
                seen.skip("key", &place(&key.display().to_string(), None), why, placeholder_remedy(why));
                entry
            }
            None => entry.with_key(Some(content)),
        };
    }
    let names = key_names.entry(path.with_file_name(".")).or_insert_with_key(|folder| {
        let names = fs::read_dir(folder)
            .into_iter()
            .flatten()
            .flatten()
            .map(|it| it.file_name().to_string_lossy().into_owned());
        names.filter(|name| pairing::may_be_a_key(name)).collect()
    });
    let own = names.iter().filter(|name| pairing::is_key_of(name, paths::file_name(&file.path), &entry));
    let keys = own
        .flat_map(|name| read_limited(&path.with_file_name(name)))
        .flat_map(|bytes| Material::read(&bytes).keys);
    let keys = keys.map(|key| key.id).collect();
    entry.choose_key(keys);
    entry
}

fn documents_of(file: &File, text: &str, is_in_layout: bool, reader: &mut ManifestReader) -> Vec<Entry> {
    let path = file.path.as_str();
    let is_expected_to_parse = file.is_named || file.is_called_kubeconfig();
    let places_before = reader.seen.cert_sources.len() + reader.seen.skipped.len();
    let mut entries = Vec::new();
    let (mut is_understood, mut has_other_text) = (false, false);
    for document in manifests::documents(text) {
        let here = place(path, Some(document.line));
        match document.content.clone().map(Kubeconfig::of) {
            Ok(Ok(kubeconfig)) if kubeconfig.is_kubectls() => {
                entries.extend(kubeconfig_entries(&kubeconfig, path, is_in_layout, reader.seen));
                is_understood = true;
            }
            Ok(Ok(values)) => is_understood |= reader.add_document(&document, &values.expose(), &here),
            Ok(Err(content)) if content.is_object() || content.is_array() => {
                is_understood |= reader.add_document(&document, &content, &here)
            }
            // A chart's template is not YAML until it is rendered.
            Err(_) if !is_expected_to_parse && text.contains("{{") => {
                has_other_text = true;
                if text.contains("kind") && mentions_certificates(text) && !is_in_a_chart(path) {
                    reader.seen.unrendered.push(place(path, None).skipped(
                        "template",
                        "not rendered",
                        PIPE_RENDERED,
                    ));
                }
            }
            Err(problem)
                if file.is_called_kubeconfig()
                    || file.is_called_data() && (file.is_named || mentions_certificates(text))
                    || path == "-" =>
            {
                reader.seen.unreadable(&here, &problem);
                is_understood = true;
            }
            _ => has_other_text = true,
        }
    }
    if has_other_text {
        Search::new(reader.seen, reader.passwords).in_text(text.as_bytes(), &place(path, None));
    }
    is_understood |= reader.seen.cert_sources.len() + reader.seen.skipped.len() > places_before;
    if !is_understood && is_expected_to_parse {
        reader
            .seen
            .unreadable(&place(path, None), "it is not PEM, DER, a keystore, a kubeconfig or a manifest");
    }
    entries
}

fn is_in_a_chart(path: &str) -> bool {
    Path::new(path).ancestors().any(|folder| folder.join("Chart.yaml").is_file())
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

pub(super) fn place(path: &str, line: Option<usize>) -> CertLocation {
    let location = Location { line, ..Location::of(path) };
    let subject = format!("file/{}", location.file.trim_start_matches('/'));
    CertLocation { location: Some(location), ..CertLocation::new(Rank::File, subject) }
}
