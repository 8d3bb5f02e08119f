use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use keelwatch_testkit::{
    fake::Scenario,
    openssl::{EC, OpenSsl},
    secrets::secret,
    tls::Identity,
};
use serde_json::{Value, json};

use super::assert_no_key_leaked;
use crate::support::{NONE, Ran, User};

const CONFIG_MAPS: &str = "/api/v1/configmaps";

fn config_map(namespace: &str, name: &str, data: Value) -> String {
    json!({"metadata": {"namespace": namespace, "name": name}, "data": data}).to_string()
}

/// With the server's own CA in each of 600 namespaces, and `more` after it.
fn cluster_with(more: &str) -> Scenario {
    let mut scenario = Scenario::with_offsets(&[0]);
    let namespaces = (0..599).map(|number| format!("a-{number}")).chain(["kube-system".to_owned()]);
    let copy = |namespace: String| {
        config_map(&namespace, "kube-root-ca.crt", json!({"ca.crt": scenario.tls.ca_pem.clone() + more}))
    };
    scenario.lists.insert(CONFIG_MAPS, namespaces.map(copy).collect());
    scenario
}

fn audit(scenario: Scenario, flags: &str) -> Ran {
    User::of(&scenario.start()).run(&format!("audit certs -o json {flags}"))
}

#[test]
fn by_default_it_only_reads_and_asks_for_no_secret() {
    let cluster = cluster_with("").start();
    let ran = User::of(&cluster).run("audit certs -o json").exits(0);
    assert_eq!(ran.findings(), NONE);
    assert_eq!(ran.result()["data"]["certificates"][1]["places"], 601);
    let table = User::of(&cluster).run("audit certs").stdout;
    assert!(
        table.contains("the hosts' certificate files (--hosts is off)")
            && table.contains("add `--hosts --image")
    );
    assert!(
        cluster.requests().iter().all(|request| request.method == "GET" && !request.uri.contains("secrets"))
    );
}

#[test]
fn one_certificate_in_600_namespaces_is_one_finding() {
    let ssl = OpenSsl::new();
    ssl.ca("weak", "/CN=weak", 4000, "-newkey rsa:1024");
    let ran = audit(cluster_with(&ssl.text("weak.crt")), "").exits(0);
    assert_eq!(
        ran.findings(),
        ["warn certs.weak configmap/kube-system/kube-root-ca.crt", "info certs.ca-disagreement kubeconfig"]
    );
    assert!(ran.stdout.contains("and 599 other places"));
}

#[test]
fn objects_that_keep_an_old_ca_are_reported_unless_a_rotation_explains_them() {
    let ssl = OpenSsl::new();
    ssl.ca("old", "/CN=old", 4000, EC);
    let old = ssl.text("old.crt");
    let mut scenario = cluster_with("");
    let both = old.clone() + &scenario.tls.ca_pem;
    let shared = |cas: &str| {
        vec![config_map("kube-system", "extension-apiserver-authentication", json!({"client-ca-file": cas}))]
    };
    scenario.lists.insert("/api/v1/namespaces/kube-system/configmaps", shared(&old));
    assert_eq!(audit(scenario.clone(), "").findings(), NONE, "k3s has a client CA of its own");

    scenario.lists.insert("/api/v1/namespaces/kube-system/configmaps", shared(&both));
    assert_eq!(
        audit(scenario.clone(), "").findings(),
        ["warn certs.ca-disagreement configmap/kube-system/extension-apiserver-authentication"]
    );

    let record = json!({"id": "r1", "state": "update-aborted", "unfinished": "true", "bundle.pem": both});
    scenario.lists.get_mut(CONFIG_MAPS).unwrap().push(config_map("ops", "keelwatch-rotation", record));
    assert_eq!(audit(scenario.clone(), "").findings(), ["warn certs.rotation-incomplete cluster"]);

    let kubeconfig = json!({"kind": "Config", "clusters": [{"name": "", "cluster": {"certificate-authority-data": STANDARD.encode(old)}}]});
    let info = config_map("kube-public", "cluster-info", json!({"kubeconfig": kubeconfig.to_string()}));
    scenario.lists.insert("/api/v1/namespaces/kube-public/configmaps", vec![info]);
    assert_eq!(
        audit(scenario, "").exits(1).findings()[0],
        "fail certs.ca-disagreement configmap/kube-public/cluster-info"
    );
}

#[test]
fn an_expired_api_server_is_a_finding_and_is_sent_no_credential() {
    let cluster = Scenario { tls: Identity::valid_between(-48, -24), ..cluster_with("") }.start();
    assert_eq!(
        User::of(&cluster).run("audit certs -o json").exits(1).findings(),
        ["fail certs.expired apiserver"]
    );
    assert!(cluster.requests().iter().all(|request| !request.had_credentials));

    let endpoint = User::new()
        .run(&format!("audit certs -o json --endpoint {0} --endpoint 127.0.0.1:1", cluster.address));
    let expected = [
        format!("fail certs.expired endpoint/{}", cluster.address),
        "unknown certs.unreadable endpoint/127.0.0.1:1".to_owned(),
    ];
    assert_eq!(endpoint.exits(1).findings(), expected);
    User::new().run("audit certs --endpoint example.com").exits(2).says("is not HOST:PORT");
}

#[test]
fn a_server_that_the_kubeconfig_does_not_trust_is_a_chain_finding() {
    let mut scenario = cluster_with("");
    scenario.tls.ca_pem = Identity::valid_between(-1, 1).ca_pem;
    assert_eq!(audit(scenario, "").exits(1).findings(), ["fail certs.chain apiserver"]);
}

#[test]
fn a_kind_that_is_forbidden_is_unknown_and_the_rest_is_judged() {
    let ssl = OpenSsl::new();
    ssl.ca("hook", "/CN=hook", 3, EC);
    let mut scenario = Scenario { forbidden: vec!["apiservices"], ..cluster_with("") };
    let webhooks = json!([{"name": "a.example.com", "clientConfig": {"caBundle": STANDARD.encode(ssl.text("hook.crt"))}}]);
    let hook = json!({"metadata": {"name": "policy"}, "webhooks": webhooks}).to_string();
    scenario.lists.insert("/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations", vec![hook]);
    let expected = [
        "fail certs.expiring mutatingwebhookconfiguration/policy",
        "unknown certs.unreadable source/apiservices",
    ];
    assert_eq!(audit(scenario, "").exits(1).findings(), expected);
}

#[test]
fn a_short_life_is_fine_while_cert_manager_renews_on_time() {
    let ssl = OpenSsl::new();
    let mut scenario = cluster_with("");
    let mut keys = Vec::new();
    let mut secrets = Vec::new();
    let mut certificates = Vec::new();
    for (name, renewal_hours) in [("on-time", Some(4)), ("overdue", Some(-4)), ("by-hand", None)] {
        let Identity { ca_pem, certificate_pem, key_pem } = Identity::valid_between(-12, 12);
        secrets.push(
            secret("a", name, &[("tls.crt", &certificate_pem), ("tls.key", &key_pem), ("ca.crt", &ca_pem)])
                .to_string(),
        );
        keys.push(key_pem);
        certificates.extend(renewal_hours.map(|hours| {
            let status = json!({"renewalTime": Timestamp::now() + SignedDuration::from_hours(hours)});
            json!({"metadata": {"namespace": "a", "name": "cert"}, "spec": {"secretName": name}, "status": status}).to_string()
        }));
    }
    ssl.ca("ca", "/CN=ca", 4000, EC);
    secrets.push(
        secret("a", "swapped", &[("tls.crt", &ssl.text("ca.key")), ("tls.key", &ssl.text("ca.crt"))])
            .to_string(),
    );
    keys.push(ssl.text("ca.key"));
    scenario
        .lists
        .extend([("/api/v1/secrets", secrets), ("/apis/cert-manager.io/v1/certificates", certificates)]);
    let cluster = scenario.start();
    let user = User::of(&cluster);
    let ran = user.run("audit certs --secrets -o json --log-level debug").exits(1);
    let expected = [
        "fail certs.expiring secret/a/by-hand",
        "fail certs.expiring secret/a/overdue",
        "unknown certs.unreadable secret/a/swapped",
    ];
    assert_eq!(ran.findings(), expected);
    assert!(ran.stdout.contains("cert-manager, through the Certificate a/cert, should have renewed it"));
    assert_no_key_leaked(&user, &keys, &[&ran.stdout, &ran.stderr]);
}
