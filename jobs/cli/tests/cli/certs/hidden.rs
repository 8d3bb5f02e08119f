//! Certificates that are not in a plain PEM file, and chains that only look right.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_testkit::{
    openssl::{EC, OpenSsl},
    secrets::secret,
};
use serde_json::{Value, json};

use super::files::audit;
use crate::support::NONE;

pub const CA: &str = "basicConstraints=CA:TRUE";

/// With `ca`, `good` and `gone`, which has expired.
pub fn certificates() -> OpenSsl {
    let ssl = OpenSsl::new();
    ssl.ca("ca", "/CN=ca", 4000, EC);
    ssl.leaf("good", "ca", "/CN=good", 300, "subjectAltName=DNS:hook.a.svc");
    ssl.leaf("gone", "ca", "/CN=gone", -1, "basicConstraints=CA:FALSE");
    ssl
}

pub fn opaque(entries: &[(&str, Vec<u8>)]) -> Value {
    let data = Value::from_iter(entries.iter().map(|(key, bytes)| (*key, STANDARD.encode(bytes))));
    json!({"kind": "Secret", "metadata": {"name": "s", "namespace": "a"}, "data": data})
}

pub fn findings_in(ssl: &OpenSsl, objects: &[Value]) -> Vec<String> {
    ssl.write("in.yaml", Vec::from_iter(objects.iter().map(Value::to_string)).join("\n---\n"));
    audit(ssl, "-f in.yaml --fail-on never").exits(0).findings()
}

/// One key entry, as `keytool -storetype JKS` writes it. The key and the digest are not read.
fn java_keystore(der: &[u8]) -> Vec<u8> {
    let head = b"\xfe\xed\xfe\xed\0\0\0\x02\0\0\0\x01\0\0\0\x01\0\x01a\0\0\0\0\0\0\0\0\0\0\0\x03key\0\0\0\x01\0\x05X.509";
    [head, &(der.len() as u32).to_be_bytes()[..], der, &[0; 20]].concat()
}

#[test]
fn an_expired_certificate_is_found_in_every_container_in_a_folder_or_a_secret() {
    let ssl = certificates();
    ssl.run("x509 -in gone.crt -outform DER -out gone.der");
    ssl.run("crl2pkcs7 -nocrl -certfile gone.crt -certfile ca.crt -out pem.p7b");
    ssl.run("crl2pkcs7 -nocrl -certfile gone.crt -outform DER -out der.p7b");
    let export = "pkcs12 -export -in gone.crt -inkey gone.key -certfile ca.crt";
    ssl.run(&format!("{export} -passout pass: -out open.p12"));
    ssl.run(&format!("{export} -passout pass: -legacy -out legacy.pfx"));
    ssl.run(&format!("{export} -passout pass:hunter2 -out locked.p12"));
    ssl.write("store.jks", java_keystore(&ssl.read("gone.der")));
    for file in ["gone.der", "pem.p7b", "der.p7b", "open.p12", "legacy.pfx", "store.jks"] {
        ssl.write("in/store", ssl.read(file));
        assert_eq!(audit(&ssl, "-f in").exits(1).findings(), ["fail certs.expired file/in/store"], "{file}");
        assert_eq!(
            findings_in(&ssl, &[opaque(&[(file, ssl.read(file))])]),
            ["fail certs.expired secret/a/s"],
            "{file}"
        );
        let bytes = ssl.read(file);
        for cut in [bytes.len() / 2, 24] {
            ssl.write("cut.p12", &bytes[..cut]);
            audit(&ssl, "-f cut.p12").exits(2).says("cut.p12");
        }
    }

    let locked = audit(&ssl, "-f locked.p12").exits(0);
    assert_eq!(locked.findings(), ["unknown certs.not-covered source/files"]);
    assert_eq!(locked.result()["skipped"][0]["why"], "needs a password");
    ssl.write("passwords", "other\r\nhunter2\r\n");
    audit(&ssl, "-f locked.p12 --keystore-password-file passwords").exits(1).never_shows("hunter2");
    let with_password = opaque(&[("user.p12", ssl.read("locked.p12")), ("user.password", "hunter2".into())]);
    assert_eq!(findings_in(&ssl, &[with_password]), ["fail certs.expired secret/a/s"]);
}

#[test]
fn an_expired_certificate_is_found_however_deep_it_is_kept() {
    let ssl = certificates();
    let [pem, key] = ["gone.crt", "gone.key"].map(|name| ssl.text(name));
    let user =
        json!({"client-certificate-data": STANDARD.encode(&pem), "client-key-data": STANDARD.encode(&key)});
    let kubeconfig = json!({"kind": "Config", "users": [{"name": "u", "user": user}]}).to_string();
    let argo =
        json!({"tlsClientConfig": {"certData": STANDARD.encode(&pem), "keyData": STANDARD.encode(&key)}});
    let named = |kind: &str, field: &str, content| json!({"kind": kind, "metadata": {"name": "s", "namespace": "a"}, field: content});
    let with_good_pair = [
        ("tls.crt", ssl.read("good.crt")),
        ("tls.key", ssl.read("good.key")),
        ("old.pem", ssl.read("gone.crt")),
    ];
    for (object, subject) in [
        (opaque(&[("value", kubeconfig.into())]), "secret/a/s"),
        (opaque(&[("config", argo.to_string().into())]), "secret/a/s"),
        (opaque(&[("app.toml", format!("[tls]\ncert = {pem:?}").into())]), "secret/a/s"),
        (opaque(&with_good_pair), "secret/a/s"),
        (named("Route", "spec", json!({"tls": {"certificate": pem, "key": key}})), "route/a/s"),
        (
            named("ConfigMap", "data", json!({"values.yaml": json!({"tls": [{"crt": pem}]}).to_string()})),
            "configmap/a/s",
        ),
        (json!({"ingress": {"tls": {"cert": pem}}}), "file/in.yaml"),
    ] {
        assert_eq!(
            findings_in(&ssl, std::slice::from_ref(&object)),
            [format!("fail certs.expired {subject}")],
            "{object}"
        );
    }
}

#[test]
fn the_user_of_a_kubeconfig_in_a_secret_must_be_allowed_as_a_client() {
    let ssl = certificates();
    for (usage, expected) in [("clientAuth", None), ("serverAuth", Some("fail certs.wrong-usage secret/a/s"))]
    {
        ssl.leaf("user", "ca", "/CN=user", 300, &format!("extendedKeyUsage={usage}"));
        let user = json!({"client-certificate-data": STANDARD.encode(ssl.read("user.crt"))});
        let kubeconfig = json!({"kind": "Config", "users": [{"name": "u", "user": user}]}).to_string();
        assert_eq!(findings_in(&ssl, &[opaque(&[("value", kubeconfig.into())])]), Vec::from_iter(expected));
    }
}

#[test]
fn a_key_is_paired_by_the_usual_names_in_a_secret_or_a_folder() {
    let ssl = certificates();
    for (certificate, key) in [
        ("server.crt", "server.key"),
        ("crt.pem", "key.pem"),
        ("peer.pem", "peer-key.pem"),
        ("fullchain.pem", "privkey.pem"),
    ] {
        for (owner, count) in [("good.key", 0), ("gone.key", 1)] {
            let files = [
                (certificate, ssl.read("good.crt")),
                (key, ssl.read(owner)),
                ("chain.pem", ssl.read("ca.crt")),
            ];
            assert_eq!(
                findings_in(&ssl, &[opaque(&files)]),
                vec!["fail certs.key-mismatch secret/a/s"; count]
            );
            files.iter().for_each(|(name, bytes)| ssl.write(&format!("{key}.d/{name}"), bytes));
            assert_eq!(
                audit(&ssl, &format!("-f {key}.d")).findings(),
                vec![format!("fail certs.key-mismatch file/{key}.d/{certificate}"); count]
            );
        }
    }
}

#[test]
fn a_ca_bundle_must_verify_the_secret_that_serves_it_and_a_placeholder_is_named() {
    let ssl = certificates();
    ssl.ca("twin", "/CN=ca", 4000, EC);
    let serving = secret("a", "s", &[("tls.crt", &ssl.text("good.crt"))]);
    let hook = |bundle: String| {
        let client = json!({"service": {"name": "hook", "namespace": "a"}, "caBundle": bundle});
        json!({"kind": "MutatingWebhookConfiguration", "metadata": {"name": "h"}, "webhooks": [{"clientConfig": client}]})
    };
    assert_eq!(findings_in(&ssl, &[serving.clone(), hook(STANDARD.encode(ssl.read("ca.crt")))]), NONE);
    assert_eq!(
        findings_in(&ssl, &[serving.clone(), hook(STANDARD.encode(ssl.read("twin.crt")))]),
        ["fail certs.chain mutatingwebhookconfiguration/h"]
    );
    assert_eq!(findings_in(&ssl, &[serving, hook("Cg==".into())]), NONE);
    assert_eq!(audit(&ssl, "-f in.yaml").result()["skipped"][0]["why"], "the placeholder Cg==");
    let conversion = json!({"conversion": {"webhook": {"clientConfig": {"caBundle": "Cg=="}}}});
    let crd = json!({"kind": "CustomResourceDefinition", "metadata": {"name": "c"}, "spec": conversion});
    assert_eq!(findings_in(&ssl, &[crd]), ["warn certs.placeholder customresourcedefinition/c"]);
}

#[test]
fn a_chain_fails_exactly_when_openssl_rejects_it() {
    let ssl = certificates();
    let mut rejected = 0;
    for (upper, lower) in [
        (CA, CA),
        ("basicConstraints=CA:TRUE,pathlen:1", "basicConstraints=CA:TRUE,pathlen:0"),
        ("basicConstraints=CA:TRUE,pathlen:0", CA),
        (CA, "basicConstraints=CA:FALSE"),
        ("basicConstraints=CA:FALSE", CA),
        (CA, "basicConstraints=CA:TRUE\nkeyUsage=digitalSignature"),
    ] {
        ssl.leaf("upper", "ca", "/CN=upper", 3000, upper);
        ssl.leaf("lower", "upper", "/CN=lower", 2000, lower);
        ssl.leaf("leaf", "lower", "/CN=leaf", 300, "basicConstraints=CA:FALSE");
        let chain = ["leaf.crt", "lower.crt", "upper.crt"].map(|name| ssl.text(name)).concat();
        ssl.write("chain.pem", &chain);
        let mut verify = Command::new("openssl");
        verify
            .args("verify -CAfile ca.crt -untrusted chain.pem leaf.crt".split(' '))
            .current_dir(ssl.path(""));
        let code = i32::from(!verify.output().unwrap().status.success());
        rejected += code;
        ssl.write(
            "in.json",
            secret("a", "s", &[("tls.crt", &chain), ("ca.crt", &ssl.text("ca.crt"))]).to_string(),
        );
        for files in ["in.json", "chain.pem", "leaf.crt -f lower.crt -f upper.crt"] {
            audit(&ssl, &format!("-f {files}")).exits(code);
        }
    }
    assert_eq!(rejected, 4);
}

#[test]
fn a_ca_beside_its_renewal_is_a_note_and_thresholds_follow_the_lifetime() {
    let ssl = OpenSsl::new();
    ssl.ca("old", "/CN=ca", 3, EC);
    ssl.run("req -x509 -key old.key -subj /CN=ca -days 900 -out new.crt");
    assert_eq!(audit(&ssl, "-f .").exits(0).findings(), ["info certs.expiring file/old.crt"]);
    ssl.write("elsewhere/ca.crt", ssl.read("old.crt"));
    audit(&ssl, "-f .").exits(1);

    let in_days =
        |days: i64| (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(24 * days)).to_string();
    for (life, left, flags, count) in [
        (365, 122, "", 0),
        (365, 60, "", 1),
        (90, 29, "", 0),
        (90, 15, "", 1),
        (365, 122, "--warn-ca-within 130d", 1),
    ] {
        ssl.ca("own", "/CN=own", life, EC);
        let ran = audit(&ssl, &format!("-f own.crt --at {} {flags}", in_days((life - left).into())));
        assert_eq!(ran.findings(), vec!["warn certs.expiring file/own.crt"; count], "{life} {left}");
    }
}

#[test]
fn a_root_beside_the_clusters_intermediate_is_no_disagreement() {
    let ssl = certificates();
    ssl.leaf("own", "ca", "/CN=kubernetes", 3000, CA);
    ssl.leaf("api", "own", "/CN=kube-apiserver", 300, "");
    ssl.write("k/pki/ca.crt", ssl.text("own.crt") + &ssl.text("ca.crt"));
    ssl.write("k/pki/apiserver.crt", ssl.text("api.crt"));
    let cluster = json!({"certificate-authority-data": STANDARD.encode(ssl.read("own.crt"))});
    ssl.write(
        "k/admin.conf",
        json!({"kind": "Config", "clusters": [{"name": "c", "cluster": cluster}]}).to_string(),
    );
    assert_eq!(audit(&ssl, "-f k").exits(0).findings(), NONE);
}

#[test]
fn manifests_with_no_certificate_pass_and_say_so() {
    let ssl = OpenSsl::new();
    ssl.write("in/a.yaml", "kind: Namespace\nmetadata: {name: a}");
    for input in ["in", "in/a.yaml"] {
        let ran = audit(&ssl, &format!("-f {input} --fail-on unknown")).exits(0);
        assert!(ran.stdout.contains("The manifests hold no certificate"));
    }
    ssl.write("other/a.txt", "hello");
    audit(&ssl, "-f other").exits(2).says("contain no certificate");
}

#[test]
fn a_server_with_only_old_ciphers_gets_a_message_about_ciphers() {
    let ssl = certificates();
    let arguments = "s_server -accept 127.0.0.1:0 -cert good.crt -key good.key -tls1_2 -cipher ECDHE-ECDSA-AES128-SHA -www";
    let mut server = Command::new("openssl");
    server.args(arguments.split(' ')).current_dir(ssl.path("")).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut server = server.spawn().unwrap();
    let mut lines = BufReader::new(server.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address = lines.find_map(|line| Some(line.strip_prefix("ACCEPT ")?.to_owned())).unwrap();
    let ran = audit(&ssl, &format!("--endpoint {address}"));
    server.kill().and_then(|()| server.wait()).unwrap();
    ran.exits(2).says("accepts none of the ciphers");
}

#[test]
fn the_wrong_thing_in_a_certificates_place_does_not_pass() {
    let ssl = certificates();
    ssl.ca("twin", "/CN=ca", 4000, EC);
    let request = ssl.run("req -new -key good.key -subj /CN=good") + "\n";
    let variables = json!([{"name": "TLS_CERT", "value": ssl.text("good.crt")}, {"name": "TLS_KEY", "value": ssl.text("gone.key")}]);
    let other = secret("a", "other", &[("tls.crt", &ssl.text("twin.crt"))]);
    for (object, expected) in [
        (secret("a", "s", &[("tls.crt", &request)]), "unknown certs.unreadable secret/a/s"),
        (
            secret("a", "s", &[("tls.crt", ""), ("tls.key", &ssl.text("good.key"))]),
            "unknown certs.unreadable secret/a/s",
        ),
        (
            opaque(&[("server.crt", ssl.read("good.crt")), ("ca.crt", ssl.read("twin.crt"))]),
            "fail certs.chain secret/a/s",
        ),
        (
            json!({"kind": "Pod", "metadata": {"name": "p"}, "spec": {"containers": [{"env": variables}]}}),
            "fail certs.key-mismatch pod/p",
        ),
    ] {
        assert_eq!(findings_in(&ssl, &[object, other.clone()]), [expected]);
    }
}
