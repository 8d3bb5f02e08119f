//! Files on the host that depend on a CA or on the ServiceAccount key, and that a rotation does not change.

use std::{collections::BTreeSet, io::ErrorKind};

use keelwatch_ca_holders::Holder;
use keelwatch_node_files::{Entry, EntryPart, Inventory, StaticPod, paths};
use keelwatch_x509::Bundle;
use walkdir::WalkDir;

use super::Filesystem;
use crate::{credential::Credential, files::leaves_due, flags::COMPONENTS, tokens::TokenFacts};

/// Network plugins keep a kubeconfig in the second and third.
const FOLDERS: [&str; 4] =
    [paths::KUBERNETES, "/etc/cni/net.d", "/var/lib/kube-router", "/var/lib/kube-proxy"];
const MAX_DEPTH: usize = 4;
/// A file or folder with one of these words in its name is a backup. kubeadm keeps its own in `tmp`.
const BACKUP_WORDS: [&str; 6] = ["tmp", "bak", "old", "orig", "backup", "backups"];

/// Returns the holders, and what could not be read.
pub fn other_holders(
    files: &Filesystem,
    inventory: &Inventory,
    cas: &Bundle,
    is_control_plane: bool,
) -> (Vec<Holder>, Vec<String>) {
    let layout = &files.layout;
    let reissued: Vec<_> = leaves_due(inventory, cas, is_control_plane).map(|(entry, _)| entry).collect();
    let is_rotated = |entry: &&Entry| {
        matches!(entry.part, EntryPart::Cluster(_)) && files.credential == Credential::RootCa
            || [files.credential.trust_file(layout), layout.signer()].contains(&entry.path)
            || entry.stored_in.as_ref().is_some_and(|path| inventory.file(path).is_some())
            || reissued.contains(entry)
    };
    let holder = |path: &str| Holder { subject: path.to_owned(), ..Holder::default() };
    let mut holders = Vec::new();
    for entry in inventory.entries.iter().filter(|entry| !is_rotated(entry) && !is_a_backup(&entry.path)) {
        let pem = Bundle::from_iter(entry.certificates.clone()).to_pem();
        holders.extend(holder(&entry.path).all_in(pem.as_bytes(), cas));
    }
    let (candidates, mut unread) = candidates(files, inventory);
    for path in candidates.iter().filter(|path| {
        inventory.entries.iter().all(|entry| {
            entry.path != **path
                || entry.problem.is_some() && entry.certificates.is_empty() && entry.stored_in.is_none()
        })
    }) {
        match files.whole_host.read(path) {
            Ok(content) => holders.extend(holder(path).all_in(&content, cas)),
            Err(error) => unread.push(format!("{path}: {error}")),
        }
    }
    (holders, unread)
}

/// Returns the files that hold a ServiceAccount's token, and what could not be read.
pub fn token_files(files: &Filesystem, inventory: &Inventory) -> (Vec<(String, TokenFacts)>, Vec<String>) {
    let (candidates, mut unread) = candidates(files, inventory);
    let mut found = Vec::new();
    for path in candidates {
        match files.whole_host.read(&path) {
            Ok(content) => {
                found.extend(TokenFacts::all_in(&content).into_iter().map(|token| (path.clone(), token)))
            }
            Err(error) => unread.push(format!("{path}: {error}")),
        }
    }
    (found, unread)
}

/// Files of more than a megabyte are logs and programs.
fn candidates(files: &Filesystem, inventory: &Inventory) -> (BTreeSet<String>, Vec<String>) {
    let host = &files.whole_host;
    let mut named = Vec::from_iter(
        [&files.kubelet.client_ca_file, &files.kubelet.tls_cert_file].into_iter().flatten().cloned(),
    );
    let mut unread = Vec::new();
    // A kubeconfig may name a file outside the folders that a step can change.
    let out_of_reach = inventory.entries.iter().filter(|entry| entry.problem.is_some());
    named.extend(out_of_reach.filter_map(|entry| entry.stored_in.clone()));
    let homes =
        host.list("/home").inspect_err(|error| unread.push(format!("/home: {error}"))).unwrap_or_default();
    let homes = homes.into_iter().chain(["/root".to_owned()]);
    named.extend(homes.map(|home| format!("{home}/.kube/config")));
    for pod in COMPONENTS.iter().filter_map(|component| StaticPod::read(&files.root, component).ok()?) {
        named.extend(pod.flags.iter().filter_map(|(_, value)| pod.on_host(value)));
    }
    for (folder, place) in FOLDERS
        .iter()
        .filter_map(|folder| Some((folder, host.resolve(folder).ok().filter(|place| place.exists())?)))
    {
        for found in WalkDir::new(&place).max_depth(MAX_DEPTH) {
            match found {
                Ok(file) => named.extend(
                    file.path().strip_prefix(&place).map(|rest| format!("{folder}/{}", rest.display())),
                ),
                Err(error) => unread.push(format!("{folder}: {error}")),
            }
        }
    }
    let mut files_to_read = BTreeSet::from_iter(named.iter().map(|path| files.layout.own_name(host, path)));
    files_to_read.retain(|path| {
        !is_a_backup(path) && !paths::file_name(path).starts_with('.') && !path.ends_with(".key")
    });
    files_to_read.retain(|path| match host.resolve(path).and_then(|place| place.metadata()) {
        Ok(file) => file.is_file() && file.len() < 1 << 20,
        Err(error) => {
            let is_absent = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
            unread.extend((!is_absent).then(|| format!("{path}: {error}")));
            false
        }
    });
    (files_to_read, unread)
}

fn is_a_backup(path: &str) -> bool {
    path.ends_with('~')
        || path.split(|letter: char| !letter.is_ascii_alphabetic()).any(|word| BACKUP_WORDS.contains(&word))
}
