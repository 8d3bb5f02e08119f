//! Which key belongs to which certificate, by the names that tools give them.

use keelwatch_node_files::Entry;

/// These say what a file or a field holds, and not whose it is.
const ROLE_WORDS: [&str; 18] = [
    "pk8",
    "crt",
    "cert",
    "certs",
    "certificate",
    "cer",
    "pem",
    "der",
    "key",
    "private",
    "priv",
    "privkey",
    "privatekey",
    "public",
    "chain",
    "fullchain",
    "data",
    "base64",
];

/// `server.crt` goes with `server.key`, `ca-cert.pem` with `ca-key.pem`, and `certData` with `keyData`.
pub fn is_key_of(key_name: &str, certificate_name: &str, certificate: &Entry) -> bool {
    // certbot's chain.pem and Istio's cert-chain.pem may hold only the CAs above the key's own certificate.
    let is_only_the_chain = words(certificate_name).contains(&"chain".to_owned())
        && certificate.leaf().is_some_and(|it| it.is_ca);
    key_name != certificate_name
        && may_be_a_key(key_name)
        && owner(key_name) == owner(certificate_name)
        && !is_only_the_chain
}

pub fn may_be_a_key(name: &str) -> bool {
    words(name).iter().any(|word| word.ends_with("key") || word == "pk8")
}

/// Whether a key of a Secret is named as one that holds a certificate.
pub fn is_called_certificate(name: &str) -> bool {
    const WORDS: [&str; 10] =
        ["crt", "cert", "certificate", "cer", "p12", "pfx", "jks", "p7b", "kubeconfig", "fullchain"];
    let words = words(name);
    let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(&word.as_str()));
    (has(&WORDS) || has(&["pem"]) && !has(&["key", "privkey"])) && !is_called_password(name)
}

pub fn is_called_password(name: &str) -> bool {
    words(name).iter().any(|word| {
        word.ends_with("password") || ["pass", "passphrase", "storepass", "pwd"].contains(&word.as_str())
    })
}

fn owner(name: &str) -> Vec<String> {
    words(name).into_iter().filter(|word| !ROLE_WORDS.contains(&word.as_str())).collect()
}

/// Splits at punctuation, and where a capital follows a small letter.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (letter, before) in name.chars().zip([' '].into_iter().chain(name.chars())) {
        spaced.extend((letter.is_uppercase() && before.is_lowercase()).then_some(' '));
        spaced.push(if letter.is_alphanumeric() { letter.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_conventions_of_tools_and_meshes_pair_and_others_do_not() {
        let pairs = |certificate, key| is_key_of(key, certificate, &Entry::default());
        for (certificate, key) in [
            ("server.crt", "server.key"),
            ("server.pem", "server-key.pem"),
            ("crt.pem", "key.pem"),
            ("ca-cert.pem", "ca-key.pem"),
            ("fullchain.pem", "privkey.pem"),
            ("public.crt", "private.key"),
            ("certData", "keyData"),
            ("crtPEM", "keyPEM"),
            ("certificate", "key"),
            ("TLS_CERT", "TLS_KEY"),
        ] {
            assert!(pairs(certificate, key), "{certificate}");
        }
        for (certificate, key) in
            [("ca.crt", "tls.key"), ("root-cert.pem", "key.pem"), ("caCertificate", "key")]
        {
            assert!(!pairs(certificate, key), "{certificate}");
        }
    }
}
