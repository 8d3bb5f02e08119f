//! Copies of a kubeadm host, whole and with something that is missing, or is not fit for its place.

use std::fs;

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_testkit::{
    kubeadm,
    openssl::{EC, OpenSsl},
};

use super::files::audit;
use crate::support::NONE;

const PKI: &str = "host/etc/kubernetes/pki";

fn host() -> OpenSsl {
    let ssl = OpenSsl::new();
    kubeadm::control_plane(&ssl.path("host"), "cp1", "10.0.0.1", "ECDSA-P256");
    ssl
}

/// The findings while each file has that content, or is missing.
fn audit_with(ssl: &OpenSsl, changes: &[(&str, Option<String>)]) -> Vec<String> {
    let path = |file: &str| format!("{PKI}/{file}");
    let before = Vec::from_iter(changes.iter().map(|(file, _)| (path(file), ssl.read(&path(file)))));
    for (file, content) in changes {
        match content {
            Some(content) => ssl.write(&path(file), content),
            None => fs::remove_file(ssl.path(&path(file))).unwrap(),
        }
    }
    let findings = audit(ssl, "-f host").findings();
    before.into_iter().for_each(|(path, content)| ssl.write(&path, content));
    findings
}

/// With each subject relative to the pki folder.
fn findings_with(ssl: &OpenSsl, changes: &[(&str, Option<String>)]) -> Vec<String> {
    let findings = audit_with(ssl, changes);
    findings.iter().map(|finding| finding.replace(&format!("file/{PKI}/"), "")).collect()
}

#[test]
#[ignore = "needs kubeadm"]
fn a_copy_of_a_kubeadm_host_is_quiet_and_each_fault_in_it_is_one_finding() {
    let ssl = host();
    ssl.ca("other", "/CN=kubernetes", 4000, EC);
    ssl.leaf("stray", "other", "/CN=stray", 100, "");
    let clean = audit(&ssl, "-f host").exits(0);
    assert_eq!(
        (clean.findings(), clean.result()["data"]["certificates"].as_array().unwrap().len()),
        (vec![], 15)
    );
    assert_eq!(audit(&ssl, "-f host/etc/kubernetes").exits(0).findings(), NONE);

    let with = |changes: &[(&str, String)]| {
        let changes = Vec::from_iter(changes.iter().map(|(file, content)| (*file, Some(content.clone()))));
        audit_with(&ssl, &changes).join("; ").replace("file/host/etc/kubernetes/", "")
    };
    let pair = |of: &str, certificate, key| {
        [(certificate, ssl.text(&format!("{of}.crt"))), (key, ssl.text(&format!("{of}.key")))]
    };
    let ca = ssl.text(&format!("{PKI}/ca.crt"));
    let stale = ssl
        .text("host/etc/kubernetes/admin.conf")
        .replace(&STANDARD.encode(&ca), &STANDARD.encode(ssl.text("other.crt")));
    assert_eq!(with(&[("ca.crt", ssl.text("other.crt"))]), "fail certs.chain pki/ca.crt");
    assert_eq!(with(&pair("other", "ca.crt", "ca.key")), "fail certs.chain pki/ca.crt");
    assert_eq!(with(&pair("other", "etcd/ca.crt", "etcd/ca.key")), "fail certs.chain pki/etcd/ca.crt");
    assert_eq!(
        with(&[("front-proxy-ca.crt", ssl.text("other.crt"))]),
        "fail certs.chain pki/front-proxy-ca.crt"
    );
    assert_eq!(with(&pair("stray", "apiserver.crt", "apiserver.key")), "fail certs.chain pki/apiserver.crt");
    assert_eq!(
        with(&[("apiserver.key", ssl.text("stray.key"))]),
        "fail certs.key-mismatch pki/apiserver.crt"
    );
    assert_eq!(with(&[("../admin.conf", stale)]), "fail certs.ca-disagreement admin.conf");
    assert_eq!(
        with(&[("ca.crt", ca.clone() + &ssl.text("other.crt"))]),
        "warn certs.ca-disagreement pki/ca.crt"
    );
    ssl.write(&format!("{PKI}/keelwatch-signer.pem"), &ca);
    assert_eq!(with(&[("ca.crt", ca + &ssl.text("other.crt"))]), "warn certs.rotation-incomplete cluster");
}

#[test]
#[ignore = "needs kubeadm"]
fn a_kubeadm_host_that_lacks_a_ca_or_a_key_says_so() {
    let ssl = host();
    let remove = |file: &str| fs::remove_file(ssl.path(PKI).join(file)).unwrap();
    assert_eq!(audit(&ssl, "-f host").result()["skipped"].as_array().map_or(0, Vec::len), 0);
    fs::remove_dir_all(ssl.path("host/etc/kubernetes/manifests")).unwrap();
    remove("front-proxy-ca.crt");
    remove("apiserver.key");
    let ran = audit(&ssl, "-f host");
    assert_eq!(ran.findings(), ["unknown certs.unreadable file/host/etc/kubernetes/pki/apiserver.crt"]);
    assert_eq!(
        ran.result()["skipped"][0]["what"],
        "the chain of file/host/etc/kubernetes/pki/front-proxy-client.crt"
    );
}

#[test]
#[ignore = "needs kubeadm"]
fn a_missing_certificate_is_unknown_and_in_a_copy_without_keys_is_listed() {
    let ssl = host();
    for name in ["apiserver", "apiserver-kubelet-client", "front-proxy-client", "etcd/server", "etcd/peer"] {
        let [certificate, key] = ["crt", "key"].map(|ending| format!("{name}.{ending}"));
        let expected = [format!("unknown certs.unreadable {certificate}")];
        assert_eq!(findings_with(&ssl, &[(&certificate, None), (&key, None)]), expected);
    }
    ssl.write("some/pki/ca.crt", ssl.read(&format!("{PKI}/ca.crt")));
    ssl.write("some/pki/apiserver.crt", ssl.read(&format!("{PKI}/apiserver.crt")));
    assert!(!audit(&ssl, "-f some").exits(0).stdout.contains("not in the copy"));
    ssl.write(
        "some/pki/apiserver-kubelet-client.crt",
        ssl.read(&format!("{PKI}/apiserver-kubelet-client.crt")),
    );
    assert_eq!(
        audit(&ssl, "-f some").exits(0).result()["skipped"][0]["what"],
        "file/some/pki/front-proxy-client.crt"
    );
}

#[test]
#[ignore = "needs kubeadm"]
fn a_file_that_a_copied_manifest_names_must_be_in_the_copy() {
    let ssl = host();
    kubeadm::local_etcd(&ssl.path("host"));
    for files in [
        &["apiserver-etcd-client.crt"][..],
        &["etcd/peer.crt", "etcd/server.crt"],
        &["front-proxy-ca.crt"],
        &["sa.key"],
    ] {
        let removed = Vec::from_iter(files.iter().map(|file| (*file, None)));
        let expected = Vec::from_iter(files.iter().map(|file| format!("unknown certs.unreadable {file}")));
        assert_eq!(findings_with(&ssl, &removed), expected);
    }
    let skipped = || audit(&ssl, "-f host").exits(0).result()["skipped"][0]["what"].clone();
    ssl.write("host/etc/kubernetes/manifests/etcd.yaml", "a: b\n---\nc: d");
    assert_eq!(skipped(), "file/host/etc/kubernetes/manifests/etcd.yaml");
    fs::remove_dir_all(ssl.path("host/etc/kubernetes/manifests")).unwrap();
    fs::remove_file(ssl.path(PKI).join("sa.key")).unwrap();
    assert_eq!(skipped(), format!("file/{PKI}/sa.key"));
}

#[test]
#[ignore = "needs kubeadm"]
fn a_certificate_must_allow_the_use_that_its_place_has() {
    let ssl = host();
    for (name, ca, right, wrong) in [
        ("apiserver", "ca", "serverAuth", "clientAuth"),
        ("apiserver-kubelet-client", "ca", "clientAuth", "serverAuth"),
        ("front-proxy-client", "front-proxy-ca", "clientAuth", "codeSigning"),
        ("etcd/peer", "etcd/ca", "serverAuth,clientAuth", "serverAuth"),
    ] {
        let with_usage = |usage: &str| {
            ssl.leaf("new", &format!("{PKI}/{ca}"), "/CN=new", 300, &format!("extendedKeyUsage={usage}"));
            let [certificate, key] = ["crt", "key"].map(|ending| format!("{name}.{ending}"));
            findings_with(
                &ssl,
                &[(&certificate, Some(ssl.text("new.crt"))), (&key, Some(ssl.text("new.key")))],
            )
        };
        assert_eq!(with_usage(right), NONE);
        assert_eq!(with_usage(wrong), [format!("fail certs.wrong-usage {name}.crt")]);
    }
}

#[test]
#[ignore = "needs kubeadm"]
fn the_service_account_key_must_be_among_the_public_keys() {
    let ssl = host();
    ssl.run("genrsa -out other.key 2048");
    let other = ssl.run("rsa -in other.key -pubout");
    let own = |file: &str| ssl.text(&format!("{PKI}/{file}"));
    for (file, content, expected) in [
        ("sa.pub", Some(format!("{other}\n{}", own("sa.pub"))), None),
        ("sa.pub", Some(own("sa.key")), None),
        ("sa.key", Some("\0GITCRYPT\0hidden".to_owned()), None),
        ("sa.key", Some(ssl.text("other.key")), Some("fail certs.key-mismatch sa.key")),
        ("sa.pub", Some(other.clone()), Some("fail certs.key-mismatch sa.key")),
        ("sa.key", Some(own("sa.pub")), Some("unknown certs.unreadable sa.key")),
        ("sa.pub", Some(String::new()), Some("unknown certs.unreadable sa.pub")),
        ("sa.pub", None, Some("unknown certs.unreadable sa.pub")),
    ] {
        assert_eq!(findings_with(&ssl, &[(file, content)]), Vec::from_iter(expected));
    }
}
