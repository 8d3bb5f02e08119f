//! What a copy of kubeadm's pki folder must have besides the certificates that were found in it.

use std::{collections::BTreeMap, path::Path};

use keelwatch_manifests::placeholder_remedy;
use keelwatch_node_files::{KeyFile, StaticPod, TokenKeys, paths, read_limited};

use super::files::{encryption_of, place, whole_file_placeholder};
use crate::observation::Observation;

/// Certificates that only kubeadm names so, and those that a host with one of them cannot start without. A copy may
/// have no manifests to name them.
const NEEDED_TOGETHER: [(&[&str], &[&str]); 2] = [
    (
        &["apiserver-kubelet-client", "front-proxy-client"],
        &["apiserver", "apiserver-kubelet-client", "front-proxy-client"],
    ),
    (&["etcd/server", "etcd/peer"], &["etcd/server", "etcd/peer"]),
];

const COPY_IT_ALL: &str = "Copy the whole folder.";

pub fn add(pki: &str, seen: &mut Observation) {
    add_missing_files(pki, seen);
    add_token_keys(pki, seen);
}

fn exists(path: &str) -> bool {
    Path::new(path).symlink_metadata().is_ok()
}

fn read(path: &str) -> Result<Vec<u8>, String> {
    read_limited(Path::new(path)).map_err(|error| error.to_string())
}

/// A copy without keys may be a selection, so what it lacks is only listed.
fn add_missing_files(pki: &str, seen: &mut Observation) {
    let has = |file: &str| exists(&format!("{pki}/{file}"));
    let mut needed_by = BTreeMap::new();
    for (signs, needed) in NEEDED_TOGETHER {
        let Some(found) = signs.iter().find(|name| has(&format!("{name}.crt"))) else { continue };
        needed_by
            .extend(needed.iter().map(|name| (format!("{name}.crt"), format!("a host with {found}.crt"))));
    }
    needed_by.extend(files_named_in_manifests(pki, seen));
    let has_keys = NEEDED_TOGETHER.iter().flat_map(|(_, all)| *all).any(|name| has(&format!("{name}.key")));
    for (file, user) in needed_by.iter().filter(|(file, _)| !has(file)) {
        let missing = place(&format!("{pki}/{file}"), None);
        if has_keys {
            seen.unreadable(&missing, &format!("it is missing, and {user} needs it to start"));
        } else if file.ends_with(".crt") {
            seen.skip("certificate", &missing, "not in the copy", COPY_IT_ALL);
        }
    }
}

/// Returns each certificate or ServiceAccount key within the pki folder, with a component whose flags name it.
/// Other keys are judged with their certificates.
fn files_named_in_manifests(pki: &str, seen: &mut Observation) -> Vec<(String, String)> {
    let mut named = Vec::new();
    let folder = Path::new(pki).with_file_name("manifests");
    for component in StaticPod::COMPONENTS {
        let path = format!("{}/{component}.yaml", folder.display());
        match exists(&path).then(|| StaticPod::parse(&path, &read(&path)?)) {
            None => {}
            Some(Err(_)) => seen.skip("manifest", &place(&path, None), "not readable as a pod", COPY_IT_ALL),
            Some(Ok(pod)) => {
                let within_pki =
                    |path: String| Some(path.strip_prefix(paths::PKI)?.strip_prefix('/')?.to_owned());
                let files = pod.credential_files().filter_map(within_pki);
                let judged = files.filter(|file| file.ends_with(".crt") || file == "sa.key");
                named.extend(judged.map(|file| (file, component.to_owned())));
            }
        }
    }
    named
}

fn add_token_keys(pki: &str, seen: &mut Observation) {
    let [signing, verifying] = ["sa.key", "sa.pub"].map(|name| format!("{pki}/{name}"));
    if !exists(&signing) {
        if exists(&verifying) || exists(&format!("{pki}/apiserver.key")) {
            seen.skip("key", &place(&signing, None), "not in the copy", COPY_IT_ALL);
        }
        return;
    }
    let (private, public) = (read(&signing), read(&verifying));
    let hidden_by = |bytes: &Vec<u8>| {
        encryption_of(bytes).or(str::from_utf8(bytes).ok().and_then(whole_file_placeholder))
    };
    if let Some(why) = private.iter().chain(&public).find_map(hidden_by) {
        return seen.skip("key", &place(&signing, None), why, placeholder_remedy(why));
    }
    let keys = TokenKeys {
        signing: KeyFile::signing(&signing, private),
        verifying: vec![KeyFile::verifying(&verifying, public)],
    };
    seen.add_token_keys(&keys, pki, |path| place(path, None));
    // A finding is resolved only by a run that has measured its subject.
    seen.measured.extend([signing, verifying].map(|path| place(&path, None).subject));
}
