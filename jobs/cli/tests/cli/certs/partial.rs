//! Faults that only some connections or some clients meet, and evidence that is partly missing.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_testkit::{
    openssl::{EC, OpenSsl},
    secrets::secret,
};
use serde_json::{Value, json};

use super::{
    files::audit,
    hidden::{CA, certificates, findings_in, opaque},
};
use crate::support::{NONE, User};

/// Each argument is a backend: the names of its certificates with commas between them, or `drop`.
const LOAD_BALANCER: &str = r#"
import itertools, socket, ssl, sys
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
for backend in itertools.cycle(sys.argv[1:]):
    connection, _ = listener.accept()
    try:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        for name in backend.split(","):
            tls.load_cert_chain(name + ".crt", name + ".key")
        tls.wrap_socket(connection, server_side=True).close()
    except OSError:
        connection.close()
"#;

struct LoadBalancer {
    process: Child,
    address: String,
}

impl LoadBalancer {
    fn start(ssl: &OpenSsl, backends: &str) -> Self {
        let mut python = Command::new("python3");
        python.args(["-c", LOAD_BALANCER]).args(backends.split(' ')).current_dir(ssl.path(""));
        let mut process = python.stdout(Stdio::piped()).spawn().unwrap();
        let port = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address: format!("127.0.0.1:{port}") }
    }
}

impl Drop for LoadBalancer {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}

fn webhooks(ca_bundles: &[Vec<u8>]) -> Value {
    let hook = |(index, bundle): (usize, &Vec<u8>)| {
        let client =
            json!({"service": {"name": "hook", "namespace": "a"}, "caBundle": STANDARD.encode(bundle)});
        json!({"name": format!("h{index}"), "clientConfig": client})
    };
    let hooks = Value::from_iter(ca_bundles.iter().enumerate().map(hook));
    json!({"kind": "MutatingWebhookConfiguration", "metadata": {"name": "h"}, "webhooks": hooks})
}

#[test]
#[ignore = "needs Python"]
fn every_backend_and_every_type_of_key_behind_an_endpoint_is_judged() {
    let ssl = certificates();
    ssl.run("req -new -newkey rsa:2048 -nodes -keyout rsa.key -subj /CN=rsa -out rsa.csr");
    ssl.run("x509 -req -in rsa.csr -CA ca.crt -CAkey ca.key -days -1 -out rsa.crt");
    for (backends, expected) in [
        ("good", None),
        ("good good gone", Some("fail certs.expired")),
        ("good,rsa", Some("fail certs.expired")),
        ("good drop", Some("unknown certs.unreadable")),
    ] {
        let server = LoadBalancer::start(&ssl, backends);
        let found = audit(&ssl, &format!("--endpoint {}", server.address)).findings();
        assert_eq!(
            found,
            Vec::from_iter(expected.map(|it| format!("{it} endpoint/{}", server.address))),
            "{backends}"
        );
    }
}

#[test]
#[ignore = "needs Python"]
fn one_expired_replica_of_the_api_server_is_found() {
    let ssl = certificates();
    ssl.leaf("api", "ca", "/CN=api", 300, "subjectAltName=IP:127.0.0.1");
    ssl.leaf("old", "ca", "/CN=api", -1, "subjectAltName=IP:127.0.0.1");
    // The request meets the expired replica, and the handshake after it meets a good one.
    let server = LoadBalancer::start(&ssl, "old api api");
    let cluster = json!({"server": format!("https://{}", server.address), "certificate-authority": "ca.crt"});
    let kubeconfig = json!({"current-context": "c", "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": "t"}}], "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}]});
    ssl.write("kubeconfig", kubeconfig.to_string());
    let ran = User::with_kubeconfig(ssl.path("kubeconfig")).run("audit certs -o json --no-store");
    assert_eq!(ran.exits(1).findings(), ["fail certs.expired apiserver"]);
}

#[test]
fn a_renewed_ca_helps_only_a_client_that_is_given_it() {
    let ssl = certificates();
    ssl.leaf("old", "ca", "/CN=middle", -1, CA);
    ssl.write("extensions", CA);
    ssl.run("req -new -key old.key -subj /CN=middle -out old.csr");
    ssl.run("x509 -req -in old.csr -CA ca.crt -CAkey ca.key -days 900 -extfile extensions -out new.crt");
    ssl.leaf("web", "old", "/CN=web", 300, "basicConstraints=CA:FALSE");
    let [old, new, web] = ["old.crt", "new.crt", "web.crt"].map(|name| ssl.text(name));

    let apart = webhooks(&[old.clone().into(), new.clone().into()]);
    assert_eq!(findings_in(&ssl, &[apart]), ["fail certs.expired mutatingwebhookconfiguration/h"]);
    let together = webhooks(&[(old.clone() + &new).into()]);
    assert_eq!(findings_in(&ssl, &[together]), ["info certs.expired mutatingwebhookconfiguration/h"]);
    for chain in ["tls.crt", "server.crt"] {
        let served = secret("a", "s", &[(chain, &(web.clone() + &old)), ("ca.crt", &new)]);
        assert_eq!(findings_in(&ssl, &[served]), ["fail certs.expired secret/a/s"], "{chain}");
    }
}

#[test]
fn a_ca_bundle_is_compared_with_every_secret_that_may_serve_it() {
    let ssl = certificates();
    ssl.ca("twin", "/CN=ca", 4000, EC);
    ssl.leaf("other", "twin", "/CN=other", 300, "subjectAltName=DNS:*.a.svc");
    let [good, other] =
        ["good", "other"].map(|name| secret("a", name, &[("tls.crt", &ssl.text(&format!("{name}.crt")))]));
    let hook = webhooks(&[ssl.read("ca.crt")]);
    assert_eq!(
        findings_in(&ssl, &[hook.clone(), other.clone()]),
        ["fail certs.chain mutatingwebhookconfiguration/h"]
    );
    assert_eq!(
        findings_in(&ssl, &[hook, other, good]),
        ["unknown certs.chain mutatingwebhookconfiguration/h"]
    );
}

#[test]
fn where_go_needs_pem_no_other_form_passes() {
    let ssl = certificates();
    ssl.run("x509 -in ca.crt -outform der -out ca.der");
    let folded = ssl.text("good.crt").replace('\n', " ");
    assert_eq!(
        findings_in(&ssl, &[opaque(&[("tls.crt", folded.into())])]),
        ["unknown certs.unreadable secret/a/s"]
    );
    assert_eq!(
        findings_in(&ssl, &[webhooks(&[ssl.read("ca.der")])]),
        ["unknown certs.unreadable mutatingwebhookconfiguration/h"]
    );
    let from_windows = ssl.text("good.crt").replace('\n', "\r\n");
    assert_eq!(findings_in(&ssl, &[opaque(&[("tls.crt", from_windows.into())])]), NONE);
}

#[test]
fn a_tls_secret_needs_both_its_certificate_and_its_key() {
    let ssl = certificates();
    let whole = secret("a", "s", &[("tls.crt", &ssl.text("good.crt")), ("tls.key", &ssl.text("good.key"))]);
    assert_eq!(findings_in(&ssl, std::slice::from_ref(&whole)), NONE);
    for removed in ["tls.crt", "tls.key"] {
        let mut half = whole.clone();
        half["data"].as_object_mut().unwrap().remove(removed);
        let beside = secret("a", "other", &[("ca.crt", &ssl.text("ca.crt"))]);
        assert_eq!(findings_in(&ssl, &[half, beside]), ["unknown certs.unreadable secret/a/s"]);
    }
}
