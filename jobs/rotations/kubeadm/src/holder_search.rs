//! What the searches for holders of the root CA and of the other signers have in common.

use keelwatch_ca_holders::{Holder, Unsearched};
use keelwatch_rotation_driver::{Error, cannot, status::listed};
use keelwatch_workloads::Exclusions;

pub fn file_subject(node: &str, path: &str) -> String {
    format!("node/{node}/file{path}")
}

/// A host knows its files by their paths alone.
pub fn holders_on(node: &str, files: &[Holder]) -> impl Iterator<Item = Holder> {
    files.iter().map(|file| Holder { subject: file_subject(node, &file.subject), ..file.clone() })
}

/// A rollback drops the CA that `--ca-secret` supplied, and that Secret must not stop it. Whatever else shares the
/// rotation's namespace is a holder like any other.
pub fn is_the_upload(holder: &Holder, rotations_namespace: &str, ca_secret: Option<&str>) -> bool {
    ca_secret.is_some_and(|name| holder.subject == format!("secret/{rotations_namespace}/{name}"))
}

/// Turns a host's `PATH: cause` into `SUBJECT: cause`, and leaves out what the user has excluded.
pub fn unread_files(node: &str, problems: &[String], exclusions: &Exclusions) -> Vec<String> {
    let all = problems.iter().map(|problem| file_subject(node, problem));
    all.filter(|problem| !exclusions.has_subject(problem.split(": ").next().unwrap_or_default())).collect()
}

/// What could not be read may be what would break.
pub fn require_a_whole_search(
    noun: &str,
    unsearched: Option<Unsearched>,
    unread_files: &[String],
) -> Result<(), Error> {
    if let Some(Unsearched { kind, cause }) = unsearched {
        let action =
            format!("search the {kind}s for the old {noun}, which `--exclude '{kind}/*'` would skip");
        Err(cannot(action)(cause))
    } else if unread_files.is_empty() {
        Ok(())
    } else {
        let files = listed(unread_files);
        Err(Error::Failed(format!("these files may depend on the old {noun}, and cannot be read: {files}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unread_file_counts_unless_it_is_the_one_excluded() {
        let problems = ["/etc/a: denied", "/etc/b: denied"].map(str::to_owned);
        let exclusions = Exclusions { subjects: vec!["node/w1/file/etc/a".to_owned()], ..Default::default() };
        assert_eq!(unread_files("w1", &problems, &exclusions), ["node/w1/file/etc/b: denied"]);
        assert_eq!(unread_files("w2", &problems, &exclusions).len(), 2);
    }
}
