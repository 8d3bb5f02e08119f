//! The certificate audit. OpenSSL and kubeadm make its input.

mod cluster;
mod files;
mod hidden;
mod kubeadm_copies;
mod partial;

use std::path::Path;

use crate::support::User;

/// Fails if a line of any of these keys' PEM is in `texts`, in any commit of the results, or in their report.
#[track_caller]
pub fn assert_no_key_leaked(user: &User, keys: &[String], texts: &[&str]) {
    use base64::{Engine, engine::general_purpose::STANDARD};

    user.run("report --results keelwatch-results").exits(0);
    let stored =
        [user.git(Path::new("keelwatch-results"), "log --all -p"), user.read("keelwatch-report/index.html")];
    let all = texts.concat() + &stored.concat();
    assert!(all.contains("sha256") && !keys.is_empty() && !all.contains("PRIVATE KEY"));
    for key in keys {
        let encoded = STANDARD.encode(key);
        let pieces = key.lines().filter(|line| line.len() == 64).chain([&encoded[60..100]]);
        pieces.for_each(|piece| assert!(!all.contains(piece), "key material has leaked"));
    }
}
