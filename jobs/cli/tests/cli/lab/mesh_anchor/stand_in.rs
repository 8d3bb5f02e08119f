//! Installs the stand-in for Linkerd, with a server, an extension, and a client that calls the server ten times a second.

use std::{
    net::UdpSocket,
    path::Path,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
    thread,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_testkit::{
    linkerd::{IMAGE, proxy_container},
    openssl::{EC, OpenSsl},
    process::{Background, stdout_of, wait_for},
};
use serde_json::{Value, json};

use crate::{
    lab::{GATEWAY, admin, kubectl},
    support::source_root,
};

pub const ROOTS: &str = "-n linkerd configmap/linkerd-identity-trust-roots";
const IDENTITY_ADDRESS: &str = "10.96.0.77";
const SERVER_ADDRESS: &str = "10.96.0.78";
const CUSTOM_KINDS: [(&str, &str, &str); 4] = [
    ("cert-manager.io", "v1", "Certificate"),
    ("cert-manager.io", "v1", "Issuer"),
    ("multicluster.linkerd.io", "v1alpha3", "Link"),
    ("workload.linkerd.io", "v1beta1", "ExternalWorkload"),
];

pub struct Mesh {
    /// It has `old.crt` and `old.key`, the first anchor.
    pub ssl: OpenSsl,
    outcomes: Arc<Mutex<Vec<String>>>,
    _cert_manager: Background,
}

pub fn apply(objects: &[Value]) {
    let user = admin();
    user.write("in.json", json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string());
    kubectl(&format!("apply -f {}", user.path("in.json").display()));
}

pub fn object(api: &str, kind: &str, namespace: &str, name: &str, mut rest: Value) -> Value {
    (rest["apiVersion"], rest["kind"]) = (api.into(), kind.into());
    (rest["metadata"]["namespace"], rest["metadata"]["name"]) = (namespace.into(), name.into());
    rest
}

pub fn set_secret(name: &str, entries: Value) {
    apply(&[object("v1", "Secret", "linkerd", name, json!({"stringData": entries}))]);
}

pub fn set_bundle(pem: &str) {
    apply(&[object(
        "v1",
        "ConfigMap",
        "linkerd",
        "linkerd-identity-trust-roots",
        json!({"data": {"ca-bundle.crt": pem}}),
    )]);
}

pub fn bundle() -> String {
    kubectl(&format!(r"get {ROOTS} -o jsonpath={{.data.ca-bundle\.crt}}"))
}

pub fn secret_entry(secret: &str, key: &str) -> String {
    let encoded =
        kubectl(&format!("-n linkerd get secret {secret} -o jsonpath={{.data.{}}}", key.replace('.', "\\.")));
    String::from_utf8(STANDARD.decode(encoded).unwrap()).unwrap()
}

/// The stand-in for cert-manager renews the issuer this often.
pub fn renew_every(seconds: u64) {
    let spec = json!({
        "secretName": "linkerd-identity-issuer", "issuerRef": {"name": "anchor"}, "isCA": true, "privateKey": {"algorithm": "ECDSA"},
        "duration": "3600s", "renewBefore": format!("{}s", 3_600 - seconds),
    });
    apply(&[
        object(
            "cert-manager.io/v1",
            "Issuer",
            "linkerd",
            "anchor",
            json!({"spec": {"ca": {"secretName": "linkerd-trust-anchor"}}}),
        ),
        object(
            "cert-manager.io/v1",
            "Certificate",
            "linkerd",
            "linkerd-identity-issuer",
            json!({"spec": spec}),
        ),
    ]);
}

pub fn restart(namespace: &str, deployments: &str) {
    for name in deployments.split(' ') {
        kubectl(&format!("-n {namespace} rollout restart deployment/{name}"));
        wait_until_settled(namespace, name);
    }
}

fn wait_until_settled(namespace: &str, name: &str) {
    kubectl(&format!("-n {namespace} rollout status deployment/{name} --timeout=55s"));
    let leaving = format!("-n {namespace} get pods -l app={name} -o jsonpath={{..deletionTimestamp}}");
    wait_for("old pods to go", 60, || kubectl(&leaving).is_empty().then_some(()));
}

/// Its processes ignore SIGTERM, so they serve until the Service has dropped them.
pub fn pod(name: &str, variables: Value) -> Value {
    let app = json!({"name": "app", "image": IMAGE, "args": ["app"], "env": variables});
    json!({"metadata": {"labels": {"app": name}}, "spec": {"terminationGracePeriodSeconds": 3, "containers": [app]}})
}

fn deployment(namespace: &str, name: &str, pod: Value) -> Value {
    object(
        "apps/v1",
        "Deployment",
        namespace,
        name,
        json!({"spec": {"selector": {"matchLabels": {"app": name}}, "template": pod}}),
    )
}

fn service(namespace: &str, name: &str, address: &str, [port, target]: [u16; 2]) -> Value {
    let spec = json!({"clusterIP": address, "selector": {"app": name}, "ports": [{"port": port, "targetPort": target}]});
    object("v1", "Service", namespace, name, json!({"spec": spec}))
}

fn control_plane(component: &str, part: &str) -> Value {
    let name = format!("linkerd-{component}");
    let mut pod = pod(&name, json!([{"name": "IDENTITY_ADDRESS", "value": IDENTITY_ADDRESS}]));
    pod["metadata"]["labels"]["linkerd.io/control-plane-component"] = component.into();
    let spec = &mut pod["spec"];
    spec["serviceAccountName"] = if part == "identity" { "linkerd-identity" } else { "default" }.into();
    spec["volumes"] = json!([{"name": "roots", "configMap": {"name": "linkerd-identity-trust-roots"}}, {"name": "tls", "secret": {"secretName": "webhook"}}]);
    spec["containers"][0]["args"] = json!([part]);
    spec["containers"][0]["volumeMounts"] =
        json!([{"name": "roots", "mountPath": "/roots"}, {"name": "tls", "mountPath": "/tls"}]);
    let anchors = json!({"valueFrom": {"configMapKeyRef": {"name": "linkerd-identity-trust-roots", "key": "ca-bundle.crt"}}});
    spec["containers"].as_array_mut().unwrap().push(proxy_container(anchors, IDENTITY_ADDRESS));
    deployment("linkerd", &name, pod)
}

fn definition((group, version, kind): (&str, &str, &str)) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = json!({"name": version, "served": true, "storage": true, "schema": schema, "subresources": {"status": {}}});
    let spec = json!({"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": [version]});
    object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        "",
        &format!("{plural}.{group}"),
        json!({"spec": spec}),
    )
}

impl Mesh {
    /// `make_issuer` is called once the first anchor exists, and may replace it.
    pub fn install(make_issuer: impl FnOnce(&OpenSsl)) -> Self {
        let ssl = OpenSsl::new();
        let program = Path::new(env!("CARGO_BIN_EXE_keelwatch")).with_file_name("examples/linkerd");
        stdout_of(Command::new("strip").arg("-o").arg(ssl.path("linkerd")).arg(&program));
        stdout_of(Command::new(source_root().join("ci/lab")).args(["image", IMAGE]).arg(ssl.path("linkerd")));
        let meshed = json!({"metadata": {"annotations": {"linkerd.io/inject": "enabled"}, "labels": {"meshed": "yes"}}});
        apply(&CUSTOM_KINDS.map(definition));
        apply(&[
            object("v1", "Namespace", "", "linkerd", json!({})),
            object("v1", "Namespace", "", "shop", meshed),
        ]);
        kubectl("wait --for=condition=Established crd --all");
        let mut cert_manager = Command::new(program);
        let cert_manager =
            Background::start(cert_manager.arg("cert-manager").stdout(Stdio::null()).stderr(Stdio::null()));
        let mesh = Self { ssl, outcomes: Arc::default(), _cert_manager: cert_manager };
        mesh.ssl.ca(
            "old",
            "/CN=root.linkerd.cluster.local",
            400,
            &format!("{EC} -addext keyUsage=keyCertSign,cRLSign"),
        );
        mesh.add_supporting_objects();
        make_issuer(&mesh.ssl);
        set_bundle(&mesh.ssl.text("old.crt"));
        wait_for("the issuer", 30, || {
            Some(kubectl("-n linkerd get secret linkerd-identity-issuer --ignore-not-found"))
                .filter(|it| !it.is_empty())
        });
        mesh.start_control_plane();
        mesh.start_workloads();
        mesh
    }

    fn add_supporting_objects(&self) {
        self.ssl.leaf(
            "webhook",
            "old",
            "/CN=webhook",
            2,
            "subjectAltName=DNS:linkerd-proxy-injector.linkerd.svc",
        );
        self.ssl.write("webhook-ca.crt", self.ssl.read("old.crt"));
        set_secret(
            "webhook",
            json!({"tls.crt": self.ssl.text("webhook.crt"), "tls.key": self.ssl.text("webhook.key")}),
        );
        kubectl("-n linkerd create serviceaccount linkerd-identity");
        kubectl(
            "-n linkerd create rolebinding identity --clusterrole=cluster-admin --serviceaccount=linkerd:linkerd-identity",
        );
        kubectl(
            "-n linkerd create configmap linkerd-config --from-literal=values={\"identityTrustAnchorsPEM\":\"first\"}",
        );
    }

    fn start_control_plane(&self) {
        let client = json!({"service": {"namespace": "linkerd", "name": "linkerd-proxy-injector"}, "caBundle": STANDARD.encode(self.ssl.read("webhook-ca.crt"))});
        let webhook = json!({
            "name": "linkerd-proxy-injector.linkerd.io", "clientConfig": client, "failurePolicy": "Ignore", "sideEffects": "None",
            "admissionReviewVersions": ["v1"], "namespaceSelector": {"matchLabels": {"meshed": "yes"}},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
        });
        apply(&[
            control_plane("identity", "identity"),
            control_plane("proxy-injector", "injector"),
            service("linkerd", "linkerd-identity", IDENTITY_ADDRESS, [4143; 2]),
            service("linkerd", "linkerd-proxy-injector", "", [443, 8443]),
            object(
                "admissionregistration.k8s.io/v1",
                "MutatingWebhookConfiguration",
                "",
                "linkerd",
                json!({"webhooks": [webhook]}),
            ),
        ]);
        ["linkerd-identity", "linkerd-proxy-injector"]
            .iter()
            .for_each(|name| wait_until_settled("linkerd", name));
        let probe = format!("-n shop run probe --image {IMAGE} --dry-run=server -o json");
        wait_for("the injector", 60, || kubectl(&probe).contains("linkerd-proxy").then_some(()));
    }

    /// The server's certificate outlasts a test, as a real one's 24 hours do, and the others renew theirs.
    fn start_workloads(&self) {
        let reports = UdpSocket::bind((GATEWAY, 0)).unwrap();
        let calls = json!([{"name": "CALLS", "value": SERVER_ADDRESS}, {"name": "REPORT_TO", "value": reports.local_addr().unwrap().to_string()}]);
        let outcomes = Arc::downgrade(&self.outcomes);
        reports.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        thread::spawn(move || {
            let mut buffer = [0; 1_000];
            while outcomes.strong_count() > 0 {
                if let (Ok(size), Some(all)) = (reports.recv(&mut buffer), outcomes.upgrade()) {
                    all.lock().unwrap().push(String::from_utf8_lossy(&buffer[..size]).into_owned());
                }
            }
        });
        let server = pod("server", json!([{"name": "CERTIFICATE_SECONDS", "value": "1800"}]));
        apply(&[
            deployment("shop", "server", server),
            service("shop", "server", SERVER_ADDRESS, [4143; 2]),
            deployment("shop", "client", pod("client", calls)),
        ]);
        ["server", "client"].iter().for_each(|name| wait_until_settled("shop", name));
        self.wait_until_calls("ok");
        self.outcomes.lock().unwrap().clear();
    }

    /// Waits until ten new calls in a row have an outcome that starts with this.
    #[track_caller]
    pub fn wait_until_calls(&self, outcome: &str) {
        let before = self.outcomes.lock().unwrap().len();
        wait_for(&format!("calls to end as {outcome}"), 90, || {
            let all = self.outcomes.lock().unwrap();
            (all.len() >= before + 10 && all[all.len() - 10..].iter().all(|it| it.starts_with(outcome)))
                .then_some(())
        });
    }

    /// Covers the calls since it was last asked.
    #[track_caller]
    pub fn assert_no_handshake_failed(&self, during: &str) {
        self.wait_until_calls("ok");
        let all = std::mem::take(&mut *self.outcomes.lock().unwrap());
        let of = |start: &str| Vec::from_iter(all.iter().filter(|it| it.starts_with(start)));
        let (failed, unreachable) = (of("handshake"), of("unreachable"));
        println!(
            "{during}: {} calls, {} failed handshakes, {} did not reach a server",
            all.len(),
            failed.len(),
            unreachable.len()
        );
        assert!(
            failed.is_empty() && unreachable.len() * 20 < all.len(),
            "{:?} {:?}",
            failed.first(),
            unreachable.first()
        );
    }
}

impl Drop for Mesh {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("{}", kubectl("get pods -A"));
        }
        kubectl("delete mutatingwebhookconfiguration linkerd --ignore-not-found");
        kubectl("delete namespace linkerd shop keelwatch-rotation --ignore-not-found");
        CUSTOM_KINDS.iter().for_each(|kind| {
            drop(kubectl(&format!("delete crd {}", definition(*kind)["metadata"]["name"].as_str().unwrap())))
        });
    }
}
