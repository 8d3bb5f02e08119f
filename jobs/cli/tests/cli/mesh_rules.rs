//! Linkerd's annotations, config, policy and CNI mode. Every remedy is applied, and must clear its finding.

use jiff::{SignedDuration, Timestamp};
use keelwatch_testkit::{
    fake::Scenario,
    openssl::{EC, OpenSsl},
    secrets::secret,
};
use keelwatch_x509::{KeyType, PrivateKey, issue::Authority};
use serde_json::{Value, json};

use crate::{
    mesh::{INJECT, OPAQUE, audit, control, deployment, meshed, verdict, with, workload},
    support::User,
};

fn config(values: Value) -> Value {
    control("linkerd-config", json!({"values": values.to_string()}))
}

fn server(image: &str, ports: &[(&str, u16)], annotations: Value) -> Value {
    let ports =
        Value::from_iter(ports.iter().map(|(name, port)| json!({"name": name, "containerPort": port})));
    workload("StatefulSet", annotations, json!({"image": image, "ports": ports}))
}

fn service(annotations: Value, ports: &[u16]) -> Value {
    let ports =
        Value::from_iter(ports.iter().map(|port| json!({"name": format!("tcp-{port}"), "port": port})));
    let metadata = json!({"name": "x", "namespace": "a", "annotations": annotations});
    json!({"kind": "Service", "metadata": metadata, "spec": {"selector": {"app": "x"}, "ports": ports}})
}

fn policy(protocol: Value) -> Value {
    let selector = json!({"matchExpressions": [{"key": "app", "operator": "In", "values": ["x"]}]});
    let spec = json!({"podSelector": selector, "port": "db", "proxyProtocol": protocol});
    json!({"apiVersion": "policy.linkerd.io/v1beta3", "kind": "Server", "metadata": {"name": "x", "namespace": "a"}, "spec": spec})
}

fn client() -> Value {
    with(deployment(json!({})), "spec/template/metadata/labels", json!({"app": "client"}))
}

fn restricted(level: &str) -> Value {
    with(meshed(), "metadata/labels", json!({"pod-security.kubernetes.io/enforce": level}))
}

fn with_init(command: &str) -> Value {
    with(
        deployment(json!({})),
        "spec/template/spec/initContainers",
        json!([{"name": "i", "command": ["sh", "-c", command]}]),
    )
}

/// Follows each "Set `KEY: "VALUE"` in `PATH`" and "Remove `KEY` from `PATH`", on the finding's object or the one named.
fn apply(remedy: &str, subject: &str, objects: &mut [Value]) {
    let parts: Vec<_> = remedy.split('`').collect();
    let mut assigned = Vec::new();
    for (at, code) in parts.iter().enumerate().skip(1).step_by(2) {
        let before = parts[at - 1];
        let named = before.rsplit_once("On ").map(|(_, rest)| rest.split([',', ':']).next().unwrap());
        let kind = named.unwrap_or(subject).split('/').next().unwrap();
        let name = named.unwrap_or(subject).rsplit('/').next().unwrap();
        let is_it = |it: &&mut Value| {
            it["kind"].as_str().unwrap().to_lowercase() == kind && it["metadata"]["name"] == name
        };
        let object = objects.iter_mut().rev().find(is_it).unwrap();
        let descend =
            |object, path: &str| path.split('.').fold(object, |inner: &mut Value, key| &mut inner[key]);
        if before.to_lowercase().ends_with("set ") {
            let (key, value) = code.split_once(": ").unwrap();
            let value: Value = serde_json::from_str(value).unwrap();
            assert!(!assigned.contains(&(kind, key)), "{key} is set twice: {remedy}");
            assigned.push((kind, key));
            if kind == "configmap" {
                let mut values = serde_json::from_str(object["data"]["values"].as_str().unwrap()).unwrap();
                *key.split('.').fold(&mut values, |inner: &mut Value, key| &mut inner[key]) = value;
                object["data"]["values"] = values.to_string().into();
            } else {
                descend(object, parts[at + 2])[key] = value;
            }
        } else if before.ends_with("Remove ") {
            descend(object, parts[at + 2]).as_object_mut().unwrap().remove(*code).unwrap();
        }
    }
}

#[test]
fn each_fault_has_its_finding_and_its_remedy_clears_it() {
    let none = || json!({});
    let annotated = |key: &str, value: &str| deployment(json!({key: value}));
    let nats = |annotations| server("nats", &[("client", 4222), ("cluster", 6222)], annotations);
    let mysql = |annotations| server("mysql", &[("db", 3307)], annotations);
    let cni = config(json!({"cniEnabled": true, "linkerdVersion": "stable-2.14.10"}));
    let unmeshed = json!({INJECT: "disabled"});
    for (objects, expected) in [
        (vec![annotated("config.linkerd.io/opauqe-ports", "8080")], "warn annotation"),
        (vec![annotated("config.linkerd.io/turbo", "on")], "warn annotation"),
        (vec![annotated("config.linkerd.io/proxy-wait-before-exit-seconds", "5")], "warn annotation"),
        (vec![annotated("config.linkerd.io/proxy-memory-limit", "512MB")], "warn annotation"),
        (vec![annotated("config.linkerd.io/shutdown-grace-period", "30")], "warn annotation"),
        (vec![annotated("config.linkerd.io/default-inbound-policy", "Deny")], "warn annotation"),
        (vec![annotated("config.linkerd.io/skip-subnets", "10.0.0.1")], "fail annotation"),
        (vec![annotated("config.linkerd.io/skip-outbound-ports", "[443]")], "fail annotation"),
        (vec![annotated("config.linkerd.io/proxy-await", "disabled")], "warn should-not-mesh"),
        (vec![annotated(INJECT, "true")], "fail annotation"),
        (vec![annotated("config.linkered.io/skip-outbound-ports", "443")], "warn annotation"),
        (
            vec![
                with(
                    meshed(),
                    "metadata/annotations",
                    json!({INJECT: "enabled", "config.linkerd.io/proxy-memory-limit": "1G"}),
                ),
                annotated("config.linkerd.io/proxy-memory-request", "1Gi"),
            ],
            "fail annotation",
        ),
        (
            vec![
                client(),
                with(service(none(), &[]), "spec", json!({"ports": [{"name": "smtp", "port": 2525}]})),
            ],
            "warn protocol-port",
        ),
        (
            vec![
                config(json!({"linkerdVersion": "stable-2.14.10"})),
                with(
                    workload("Job", none(), json!({"image": "app"})),
                    "spec/template/spec/initContainers",
                    json!([{"name": "i", "command": ["linkerd-await", "--shutdown"]}]),
                ),
            ],
            "fail job-sidecar",
        ),
        (vec![annotated("timeout.linkerd.io/request", "5s")], "warn annotation"),
        (
            vec![with(
                meshed(),
                "metadata/annotations",
                json!({"config.linkerd.io/close-wait-timeout": "1h"}),
            )],
            "warn annotation",
        ),
        (
            vec![deployment(none()), service(json!({"config.linkerd.io/skip-outbound-ports": "443"}), &[80])],
            "warn annotation",
        ),
        (vec![with(deployment(none()), "metadata/annotations", json!({OPAQUE: "9"}))], "warn annotation"),
        (vec![with(deployment(none()), "spec/template/spec/hostNetwork", json!(true))], "warn not-injected"),
        (vec![config(json!({"proxyInit": {"ignoreOutboundPorts": "443,[4222]"}}))], "fail config"),
        (vec![config(json!({"proxy": {"defaultInboundPolicy": "allow"}}))], "fail config"),
        (
            vec![config(json!({"cniEnabled": false})), restricted("restricted"), deployment(none())],
            "fail pod-security",
        ),
        (vec![restricted("baseline"), deployment(none())], "unknown pod-security"),
        (vec![cni.clone(), with_init("until nc -z db 5432; do sleep 1; done")], "warn init-container"),
        (vec![cni.clone(), workload("Job", none(), json!({"image": "app"}))], "fail job-sidecar"),
        (vec![nats(none()), service(none(), &[4222, 6222])], "fail protocol-port"),
        (vec![nats(json!({OPAQUE: "4222,6222"})), service(none(), &[4222, 6222])], "warn protocol-port"),
        (
            vec![server("app", &[], none()), service(json!({OPAQUE: "81,82"}), &[81, 82])],
            "warn protocol-port",
        ),
        (vec![client(), nats(unmeshed.clone()), service(none(), &[4222, 6222])], "warn protocol-port"),
        (
            vec![client(), nats(unmeshed), with(service(none(), &[4222]), "spec/clusterIP", json!("None"))],
            "warn protocol-port",
        ),
        (vec![mysql(json!({OPAQUE: "3307"})), policy(Value::Null)], "fail protocol-port"),
        (vec![mysql(none()), policy(json!("HTTP/1"))], "fail protocol-port"),
    ] {
        let mut objects = [vec![meshed()], objects].concat();
        assert_eq!(verdict(&objects, ""), expected, "{objects:?}");
        let finding = audit(&objects, "").result()["findings"][0].clone();
        apply(finding["remedy"].as_str().unwrap(), finding["subject"].as_str().unwrap(), &mut objects);
        assert_eq!(verdict(&objects, ""), "", "{finding}");
    }
}

#[test]
fn what_works_is_quiet() {
    let none = || json!({});
    let cni = |more: bool| config(json!({"cniEnabled": true, "proxy": {"nativeSidecar": more}}));
    let restated = json!({"config.linkerd.io/proxy-await": "enabled", "config.linkerd.io/skip-inbound-ports": "4567,4568"});
    let nats = || server("nats", &[("nats", 4222)], json!({INJECT: "disabled"}));
    let skips_nats = with(
        client(),
        "spec/template/metadata/annotations",
        json!({"config.linkerd.io/skip-outbound-ports": "4222"}),
    );
    for (objects, flags) in [
        (vec![with(deployment(none()), "metadata/annotations", restated)], ""),
        (
            vec![deployment(json!({"viz.linkerd.io/disable-tap": "true", "linkerd.io/created-by": "helm"}))],
            "",
        ),
        (vec![server("mysql", &[("db", 3307)], none()), policy(json!("opaque"))], ""),
        (vec![cni(false), restricted("restricted"), with_init("chown -R 1000 /data")], ""),
        (vec![cni(true), with_init("curl db")], ""),
        (vec![restricted("restricted"), deployment(none())], "--linkerd-cni"),
        (vec![restricted("restricted"), deployment(json!({INJECT: "disabled"}))], ""),
        (vec![nats(), service(none(), &[4222])], ""),
        (vec![skips_nats, nats(), service(none(), &[4222])], ""),
        (vec![cni(true), workload("Job", none(), json!({"image": "app"}))], "--linkerd-version 2.19"),
    ] {
        assert_eq!(verdict(&[vec![meshed()], objects.clone()].concat(), flags), "", "{objects:?}");
    }
}

#[test]
fn every_port_of_a_broker_is_named_with_its_own_protocol() {
    let message = |image, ports| {
        let result = audit(&[meshed(), server(image, ports, json!({}))], "").result();
        result["findings"][0]["message"].as_str().unwrap().to_owned()
    };
    let kafka = message("bitnami/kafka", &[("client", 9092), ("controller", 9093), ("interbroker", 9094)]);
    assert!(kafka.contains("Kafka on port 9092; Kafka on port 9093; Kafka on port 9094"), "{kafka}");
    let rabbit = message("rabbitmq", &[("amqp", 5672), ("epmd", 4369), ("dist", 25672)]);
    assert!(rabbit.contains(
        "Erlang's port mapper on port 4369; AMQP on port 5672; Erlang's distribution protocol on port 25672"
    ));
}

#[test]
fn a_clusters_servers_are_read_or_else_named_as_skipped() {
    const SERVERS: &str = "/apis/policy.linkerd.io/v1beta3/servers";
    for (forbidden, findings, skipped) in [(vec![], 0, 0), (vec!["servers"], 1, 1)] {
        let mut scenario =
            Scenario { forbidden, linkerd_allowance: Some("20s"), ..Scenario::with_offsets(&[0]) };
        scenario.lists.extend([
            ("/api/v1/namespaces", vec![meshed().to_string()]),
            ("/apis/apps/v1/statefulsets", vec![server("mysql", &[("db", 3307)], json!({})).to_string()]),
            (SERVERS, vec![policy(json!("opaque")).to_string()]),
        ]);
        let ran = User::of(&scenario.start()).run("audit mesh -o json --no-store");
        let on_ports = ran.findings().iter().filter(|it| it.contains("protocol-port")).count();
        assert_eq!(
            (on_ports, ran.stdout.matches("Linkerd's Servers").count()),
            (findings, skipped),
            "{ran:?}"
        );
    }
}

#[test]
fn faults_with_no_simple_remedy_have_their_findings() {
    let none = || json!({});
    let redis = || server("redis", &[("db", 6380)], none());
    let in_namespace =
        |name: &str| with(deployment(json!({INJECT: "enabled"})), "metadata/namespace", json!(name));
    let webhooks = json!({INJECT: "enabled", "config.linkerd.io/admission-webhooks": "disabled"});
    for (objects, expected) in [
        (vec![with(meshed(), "metadata/labels", json!({OPAQUE: "9"}))], "warn annotation"),
        (vec![with(meshed(), "metadata/annotations", webhooks)], "warn annotation"),
        (
            vec![with(deployment(none()), "metadata/annotations", json!({INJECT: "disabled"}))],
            "fail annotation",
        ),
        (vec![deployment(json!({"config.linkerd.io/image-pull-policy": "always"}))], "fail annotation"),
        (vec![in_namespace("cert-manager")], "warn not-injected"),
        (vec![in_namespace("kube-system")], "warn should-not-mesh"),
        (vec![control("linkerd-config", json!({"values": "a: ["}))], "fail identity"),
        (vec![redis(), policy(json!("HTTP/1"))], "fail protocol-port"),
        (vec![redis(), policy(Value::Null)], "warn protocol-port"),
        (vec![server("mysql", &[], json!({OPAQUE: "9"}))], "fail protocol-port"),
        (
            vec![
                server("app", &[], none()),
                with(
                    service(json!({OPAQUE: "81"}), &[81]),
                    "spec/selector",
                    json!({"app": "x", "tier": "other"}),
                ),
            ],
            "",
        ),
    ] {
        assert_eq!(verdict(&[vec![meshed()], objects.clone()].concat(), ""), expected, "{objects:?}");
    }
}

#[test]
fn each_fault_of_the_anchor_or_of_cert_managers_objects_counts_by_itself() {
    let ssl = OpenSsl::new();
    ssl.ca("anchor", "/CN=root", 400, EC);
    ssl.ca("p384", "/CN=root", 400, "-newkey ec -pkeyopt ec_paramgen_curve:P-384");
    let roots =
        |name: &str| control("linkerd-identity-trust-roots", json!({"ca-bundle.crt": ssl.text(name)}));
    let of_cert_manager = |kind: &str, spec: Value| json!({"apiVersion": "cert-manager.io/v1", "kind": kind, "metadata": {"name": "c", "namespace": "linkerd"}, "spec": spec});
    let spec = json!({"secretName": "linkerd-identity-issuer", "isCA": true, "privateKey": {"algorithm": "ECDSA"}, "issuerRef": {"name": "c"}});
    let certificate = || of_cert_manager("Certificate", spec.clone());
    let not_ready = |object| with(object, "status/conditions", json!([{"type": "Ready", "status": "False"}]));
    let issuer_between = |from: i64, until: i64| {
        let [from, until] =
            [from, until].map(|days| Timestamp::now() + SignedDuration::from_hours(24 * days));
        let key = PrivateKey::generate(KeyType::Ecdsa(256)).unwrap();
        let issuer = Authority::create(&"CN=issuer".parse().unwrap(), key, from, until).unwrap();
        let pair = [("tls.crt", &*issuer.certificate().to_pem()), ("tls.key", &*issuer.key().expose_pem())];
        secret("linkerd", "linkerd-identity-issuer", &pair)
    };
    for (objects, expected) in [
        (vec![roots("anchor.crt")], ""),
        (vec![certificate(), issuer_between(-1, 300)], ""),
        (vec![roots("p384.crt")], "fail identity"),
        (vec![with(certificate(), "spec/isCA", json!(false))], "fail identity"),
        (vec![with(certificate(), "spec/privateKey/rotationPolicy", json!("Never"))], "warn identity"),
        (vec![not_ready(certificate())], "warn identity"),
        (vec![certificate(), not_ready(of_cert_manager("Issuer", json!({})))], "fail identity"),
        (vec![certificate(), issuer_between(-250, 50)], "warn identity"),
    ] {
        assert_eq!(verdict(&[vec![meshed()], objects.clone()].concat(), ""), expected, "{objects:?}");
    }
}
