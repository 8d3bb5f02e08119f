//! TLS Secrets, as the API server would list them.

use std::time::SystemTime;

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, PKCS_RSA_SHA256};
use serde_json::{Value, json};

/// It is a TLS Secret if it has both of the entries that the API server then requires.
pub fn secret(namespace: &str, name: &str, files: &[(&str, &str)]) -> Value {
    let data: Value = files.iter().map(|(key, text)| (*key, STANDARD.encode(text))).collect();
    let is_a_pair = ["tls.crt", "tls.key"].iter().all(|key| data.get(key).is_some());
    let secret_type = if is_a_pair { "kubernetes.io/tls" } else { "Opaque" };
    json!({"apiVersion": "v1", "kind": "Secret", "type": secret_type, "metadata": {"namespace": namespace, "name": name}, "data": data})
}

/// Each has a certificate of its own, an RSA key and the CA. The first has expired.
pub fn many(number: usize) -> Vec<String> {
    let rsa = || KeyPair::generate_for(&PKCS_RSA_SHA256).unwrap();
    let mut ca = CertificateParams::default();
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    // Keys are slow to make, and the audit reads every one afresh whether or not it is the same.
    let ca = CertifiedIssuer::self_signed(ca, rsa()).unwrap();
    let key = rsa();
    let one = |index: usize| {
        let name = format!("app-{index}.team-{}.example.com", index % 500);
        let mut leaf = CertificateParams::new([format!("www.{name}"), name.clone()]).unwrap();
        leaf.distinguished_name.push(DnType::CommonName, name);
        leaf.not_after = SystemTime::from(crate::clock(if index == 0 { -1 } else { 60 } * 86_400_000)).into();
        let files = [leaf.signed_by(&key, &ca).unwrap().pem(), key.serialize_pem(), ca.pem()];
        let files = [("tls.crt", &*files[0]), ("tls.key", &files[1]), ("ca.crt", &files[2])];
        secret(&format!("team-{}", index % 500), &format!("app-{index}"), &files).to_string()
    };
    (0..number).map(one).collect()
}
