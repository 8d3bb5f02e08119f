//! What a copy of kubeadm's pki folder must have besides the certificates that were found in it.

use std::path::Path;

use keelwatch_manifests::placeholder_remedy;
use keelwatch_node_files::{KeyFile, TokenKeys, read_limited};

use super::files::{encryption_of, place, whole_file_placeholder};
use crate::observation::Observation;

/// Certificates that only kubeadm names so, and those that a host with one of them cannot start without.
const NEEDED_TOGETHER: [(&[&str], &[&str]); 2] = [
    (
        &["apiserver-kubelet-client", "front-proxy-client"],
        &["apiserver", "apiserver-kubelet-client", "front-proxy-client"],
    ),
    (&["etcd/server", "etcd/peer"], &["etcd/server", "etcd/peer"]),
];

pub fn add(pki: &str, seen: &mut Observation) {
    add_missing_certificates(pki, seen);
    add_token_keys(pki, seen);
}

fn exists(path: &str) -> bool {
    Path::new(path).symlink_metadata().is_ok()
}

/// A copy without keys may be a selection, so what it lacks is only listed.
fn add_missing_certificates(pki: &str, seen: &mut Observation) {
    let has = |name: &str, ending: &str| exists(&format!("{pki}/{name}.{ending}"));
    for (signs, needed) in NEEDED_TOGETHER {
        let Some(found) = signs.iter().find(|name| has(name, "crt")) else { continue };
        for name in needed.iter().filter(|name| !has(name, "crt")) {
            let missing = place(&format!("{pki}/{name}.crt"), None);
            if has(found, "key") {
                seen.unreadable(
                    &missing,
                    &format!("it is missing, and a host with {found}.crt needs it to start"),
                );
            } else {
                seen.skip("certificate", &missing, "not in the copy", "Copy the whole folder.");
            }
        }
    }
}

fn add_token_keys(pki: &str, seen: &mut Observation) {
    let [signing, verifying] = ["sa.key", "sa.pub"].map(|name| format!("{pki}/{name}"));
    if !exists(&signing) {
        return;
    }
    let read = |path: &str| read_limited(Path::new(path)).map_err(|error| error.to_string());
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
