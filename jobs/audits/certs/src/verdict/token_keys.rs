//! Every API server must accept the ServiceAccount tokens that any of them signs.

use keelwatch_results::{Finding, Severity, text::some_of};

use crate::observation::TokenIssuer;

/// A signing key that no API server accepts is the file to fix. Otherwise it is each list that lacks a key.
pub fn judge(issuers: &[TokenIssuer]) -> Vec<Finding> {
    let beside =
        |one: &TokenIssuer| Vec::from_iter(issuers.iter().filter(|it| it.copy_folder == one.copy_folder));
    let is_accepted =
        |signer: &TokenIssuer| beside(signer).iter().any(|it| it.accepts.contains(&signer.signs_with));
    let stray_keys = issuers.iter().filter(|signer| !is_accepted(signer)).map(|signer| {
        let message = format!(
            "The ServiceAccount key in {} is not in {}, so the tokens that it signs are rejected",
            signer.signing_file, signer.verifying_file
        );
        let remedy = "Restore the file that was replaced. An API server reads both only when it starts.";
        signer.signing_file.finding("certs.key-mismatch", Severity::Fail, message, remedy)
    });
    let short_lists = issuers.iter().filter_map(|verifier| {
        let rejected = beside(verifier)
            .into_iter()
            .filter(|it| is_accepted(it) && !verifier.accepts.contains(&it.signs_with));
        let rejected = Vec::from_iter(rejected.map(|signer| signer.signing_file.subject.as_str()));
        let message = format!(
            "{} lacks the ServiceAccount key in {}, so that API server rejects some tokens",
            verifier.verifying_file,
            some_of(&rejected)
        );
        let remedy =
            "Give every control-plane host a file with all the public keys, then restart its API server.";
        (!rejected.is_empty())
            .then(|| verifier.verifying_file.finding("certs.key-mismatch", Severity::Fail, message, remedy))
    });
    stray_keys.chain(short_lists).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::observation::{CertLocation, Rank};

    /// Each host is its copy's folder, then the letter of its signing key, then those of the keys that it accepts.
    fn subjects(hosts: &[(&str, char, &str)]) -> Vec<String> {
        let key = |letter: char| serde_json::from_value(json!(letter)).unwrap();
        let issuer = |(&(folder, signs_with, accepts), host): (&(&str, char, &str), usize)| TokenIssuer {
            copy_folder: folder.to_owned(),
            signing_file: CertLocation::new(Rank::File, format!("cp{host}/sa.key")),
            signs_with: key(signs_with),
            verifying_file: CertLocation::new(Rank::File, format!("cp{host}/sa.pub")),
            accepts: accepts.chars().map(key).collect(),
        };
        judge(&Vec::from_iter(hosts.iter().zip(1..).map(issuer))).into_iter().map(|it| it.subject).collect()
    }

    #[test]
    fn the_file_that_differs_from_the_other_hosts_is_named() {
        assert_eq!(subjects(&[("", 'a', "a"), ("", 'b', "a"), ("", 'a', "a")]), ["cp2/sa.key"]);
        assert_eq!(subjects(&[("", 'a', "a"), ("", 'a', "b"), ("", 'a', "a")]), ["cp2/sa.pub"]);
        assert_eq!(subjects(&[("", 'b', "ab"), ("", 'a', "ab"), ("", 'a', "a")]), ["cp3/sa.pub"]);
        assert_eq!(subjects(&[("", 'a', "a"), ("", 'b', "b")]), ["cp1/sa.pub", "cp2/sa.pub"]);
    }

    #[test]
    fn an_orderly_rotation_and_copies_of_two_clusters_are_quiet() {
        assert!(subjects(&[("", 'a', "ab"), ("", 'a', "a")]).is_empty());
        assert!(subjects(&[("", 'b', "ab"), ("", 'a', "ab")]).is_empty());
        assert!(subjects(&[("prod", 'a', "a"), ("test", 'b', "b")]).is_empty());
    }
}
