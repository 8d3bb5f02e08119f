//! The mesh audit of files. The lab has its live half.

use std::fs;

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::{SignedDuration, Timestamp};
use keelwatch_testkit::{
    fake::Scenario,
    openssl::{EC, OpenSsl},
    secrets::secret,
};
use serde_json::{Value, json};

use crate::support::{Finish, NONE, Ran, User};

pub const INJECT: &str = "linkerd.io/inject";
pub const OPAQUE: &str = "config.linkerd.io/opaque-ports";

pub fn namespace(name: &str, annotations: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "annotations": annotations}})
}

pub fn meshed() -> Value {
    namespace("a", json!({INJECT: "enabled"}))
}

pub fn workload(kind: &str, annotations: Value, container: Value) -> Value {
    let pod = json!({"metadata": {"labels": {"app": "x"}, "annotations": annotations}, "spec": {"containers": [container]}});
    let spec = if kind == "CronJob" {
        json!({"jobTemplate": {"spec": {"template": pod}}})
    } else {
        json!({"template": pod})
    };
    json!({"kind": kind, "metadata": {"name": "x", "namespace": "a"}, "spec": spec})
}

pub fn deployment(annotations: Value) -> Value {
    workload("Deployment", annotations, json!({"name": "c", "image": "app"}))
}

pub fn with(mut object: Value, pointer: &str, value: Value) -> Value {
    *pointer.split('/').fold(&mut object, |inner, key| &mut inner[key]) = value;
    object
}

pub fn control(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name, "namespace": "linkerd"}, "data": data})
}

pub fn audit(objects: &[Value], flags: &str) -> Ran {
    let user = User::new();
    user.write("in.yaml", Vec::from_iter(objects.iter().map(Value::to_string)).join("\n---\n"));
    user.run(&format!("audit mesh -f in.yaml -o json --fail-on never {flags}")).exits(0)
}

/// Each finding's severity and code.
pub fn verdict(objects: &[Value], flags: &str) -> String {
    Vec::from_iter(
        audit(objects, flags)
            .findings()
            .iter()
            .map(|finding| finding.rsplit_once(' ').unwrap().0.replace("mesh.", "")),
    )
    .join(", ")
}

#[test]
fn the_pod_beats_its_namespace_and_an_invalid_value_on_either_stops_injection() {
    for (on_namespace, on_pod, is_meshed, findings) in [
        ("enabled", "", true, ""),
        ("ingress", "", true, ""),
        ("enabled", "disabled", false, ""),
        ("disabled", "enabled", true, ""),
        ("", "ingress", true, ""),
        ("", "", false, ""),
        ("Enabled", "enabled", false, "fail mesh.annotation namespace/a"),
        ("enabled", "true", false, "fail mesh.annotation deployment/a/x"),
    ] {
        let ran =
            audit(&[namespace("a", json!({INJECT: on_namespace})), deployment(json!({INJECT: on_pod}))], "");
        assert_eq!(
            (&ran.result()["data"]["workloads"][0]["meshed"], ran.findings().concat().as_str()),
            (&json!(is_meshed), findings),
            "{on_namespace} {on_pod}"
        );
    }
    assert!(
        audit(&[deployment(json!({}))], "")
            .stdout
            .contains("assumed to have no Linkerd annotation or label: a")
    );
}

#[test]
fn annotations_in_the_wrong_place_or_form_name_the_right_one() {
    let plain = deployment(json!({}));
    let enabled = json!({INJECT: "enabled"});
    let misplaced =
        audit(&[namespace("a", json!({})), with(plain.clone(), "metadata/annotations", enabled.clone())], "")
            .result();
    assert_eq!(
        misplaced["findings"][0]["remedy"],
        "Set `linkerd.io/inject: \"enabled\"` in `spec.template.metadata.annotations`."
    );
    assert_eq!(
        (&misplaced["findings"][0]["location"], &misplaced["data"]["workloads"][0]["meshed"]),
        (&json!({"file": "in.yaml", "line": 3}), &json!(false))
    );
    for (objects, expected) in [
        (vec![with(plain.clone(), "spec/template/metadata/labels", enabled.clone())], "fail annotation"),
        (vec![with(namespace("a", json!({})), "metadata/labels", enabled.clone())], "fail annotation"),
        (vec![with(deployment(enabled.clone()), "metadata/annotations", enabled.clone())], ""),
        (vec![meshed(), with(plain, "metadata/annotations", enabled)], "info annotation"),
        (vec![meshed(), deployment(json!({OPAQUE: "3306, 70000"}))], "warn annotation"),
        (vec![meshed(), deployment(json!({OPAQUE: " 3306, 4000-4100,"}))], ""),
        (vec![deployment(json!({"linkerd.io/injection": "enabled"}))], "warn annotation"),
        (vec![meshed(), deployment(json!({"config.linkerd.io/opaque-port": "1"}))], "warn annotation"),
        (vec![meshed(), deployment(json!({OPAQUE: 3306}))], "fail annotation"),
        (
            vec![meshed(), deployment(json!({"config.linkerd.io/skip-inbound-ports": "db"}))],
            "fail annotation",
        ),
    ] {
        assert_eq!(verdict(&objects, ""), expected, "{objects:?}");
    }
}

#[test]
fn what_the_webhook_skips_is_not_injected_and_policy_is_opt_in() {
    let plain = deployment(json!({}));
    let no_token = with(plain.clone(), "spec/template/spec/automountServiceAccountToken", json!(false));
    let no_projection =
        control("linkerd-config", json!({"values": "identity: {serviceAccountTokenProjection: false}"}));
    let in_kube_system = with(plain.clone(), "metadata/namespace", json!("kube-system"));
    let prometheus = workload("StatefulSet", json!({}), json!({"image": "quay.io/prometheus/prometheus:v3"}));
    for (objects, flags, expected) in [
        (
            vec![meshed(), with(plain.clone(), "spec/template/spec/hostNetwork", json!(true))],
            "",
            "warn not-injected",
        ),
        (
            vec![
                with(
                    meshed(),
                    "metadata/labels",
                    json!({"config.linkerd.io/admission-webhooks": "disabled"}),
                ),
                plain.clone(),
            ],
            "",
            "warn not-injected",
        ),
        (vec![meshed(), no_token.clone()], "", ""),
        (vec![meshed(), no_token, no_projection], "", "warn not-injected"),
        (
            vec![namespace("kube-system", json!({INJECT: "enabled"})), in_kube_system],
            "",
            "warn should-not-mesh",
        ),
        (
            vec![meshed(), deployment(json!({"config.linkerd.io/proxy-await": "disabled"}))],
            "",
            "warn should-not-mesh",
        ),
        (vec![meshed(), prometheus.clone()], "", ""),
        (vec![meshed(), prometheus], "--mesh-policy unmeshed-monitoring", "warn should-not-mesh"),
        (
            vec![meshed(), deployment(json!({"config.linkerd.io/skip-outbound-ports": "443"}))],
            "--mesh-policy skip-outbound-443",
            "",
        ),
    ] {
        assert_eq!(verdict(&objects, flags), expected, "{objects:?}");
    }
    assert!(
        audit(&[meshed(), plain], "--mesh-policy skip-outbound-443")
            .stdout
            .contains(r#"skip-outbound-ports: \"4567,4568,443\""#)
    );
}

#[test]
fn a_meshed_job_needs_a_native_sidecar_or_a_wrapper() {
    const BETA: &str = "config.beta.linkerd.io/proxy-enable-native-sidecar";
    let job = |annotations| workload("CronJob", annotations, json!({"image": "app"}));
    let wrapped =
        workload("Job", json!({}), json!({"command": ["/linkerd-await", "--shutdown", "--", "app"]}));
    let pod = json!({"kind": "Pod", "metadata": {"name": "x", "namespace": "a"}, "spec": {"restartPolicy": "Never", "containers": [{}]}});
    let flow = json!({"kind": "Workflow", "metadata": {"generateName": "x-", "namespace": "a"}, "spec": {"templates": [{"steps": []}, {"container": {}}]}});
    let values = |text: &str| control("linkerd-config", json!({"values": text}));
    for (objects, version, expected) in [
        (vec![job(json!({}))], "2.19", "fail job-sidecar"),
        (vec![pod, flow], "stable-2.14.10", "fail job-sidecar, fail job-sidecar"),
        (vec![job(json!({}))], "2.20", ""),
        (vec![job(json!({}))], "", "info job-sidecar"),
        (vec![job(json!({})), values("linkerdVersion: edge-26.5.1")], "", "fail job-sidecar"),
        (vec![job(json!({})), values("linkerdVersion: edge-26.5.2")], "", ""),
        (vec![job(json!({})), values("{linkerdVersion: edge-25.8.1, proxy: {nativeSidecar: true}}")], "", ""),
        (vec![job(json!({BETA: "true"}))], "2.19", ""),
        (
            vec![job(json!({BETA: "true", "config.linkerd.io/proxy-enable-native-sidecar": "false"}))],
            "2.20",
            "fail job-sidecar",
        ),
        (
            vec![job(json!({})), namespace("a", json!({INJECT: "enabled", BETA: "true"}))],
            "2.19",
            "fail job-sidecar, warn annotation",
        ),
        (vec![job(json!({INJECT: "disabled"}))], "2.19", ""),
        (vec![wrapped.clone()], "2.19", ""),
        (vec![wrapped, values("proxy: {enableShutdownEndpoint: false}")], "2.19", "fail job-sidecar"),
    ] {
        let flags = if version.is_empty() { String::new() } else { format!("--linkerd-version {version}") };
        assert_eq!(verdict(&[vec![meshed()], objects.clone()].concat(), &flags), expected, "{objects:?}");
    }
}

#[test]
fn other_protocols_need_an_opaque_or_skipped_port_and_the_remedy_mends_it() {
    let server = |image: &str, name: &str, port: u16, annotations| {
        workload(
            "StatefulSet",
            annotations,
            json!({"image": image, "ports": [{"name": name, "containerPort": port}]}),
        )
    };
    let service = |annotations: Value, port: Value| json!({"kind": "Service", "metadata": {"name": "x", "namespace": "a", "annotations": annotations}, "spec": {"selector": {"app": "x"}, "ports": [port]}});
    let none = json!({});
    let odd = json!({"port": 80, "targetPort": 3307});
    let declared = service(none.clone(), json!({"port": 9000, "appProtocol": "mysql"}));
    for (objects, expected) in [
        (vec![server("mysql", "", 3306, none.clone())], ""),
        (vec![server("mysql", "", 3307, none.clone())], "fail protocol-port"),
        (vec![server("app", "tcp-redis", 7777, none.clone())], "warn protocol-port"),
        (vec![server("app", "", 26379, none.clone())], "warn protocol-port"),
        (vec![server("cassandra", "intra-node", 7000, none.clone())], "warn protocol-port"),
        (vec![server("cp-kafka-connect", "kafka-connect", 8083, none.clone())], ""),
        (vec![server("app", "service", 7000, none.clone())], ""),
        (vec![server("redis", "metrics", 9121, none.clone())], ""),
        (vec![server("mysql", "db", 3307, json!({OPAQUE: "db"}))], ""),
        (vec![server("mysql", "", 3307, json!({"config.linkerd.io/skip-inbound-ports": "3300-3310"}))], ""),
        (vec![server("postgres", "", 5432, json!({OPAQUE: "9042"}))], "warn protocol-port"),
        (vec![server("app", "", 9000, none.clone()), declared.clone()], ""),
        (
            vec![server("app", "", 9000, none.clone()), with(declared, "spec/clusterIP", json!("None"))],
            "fail protocol-port",
        ),
        (
            vec![server("app", "", 3307, none.clone()), service(json!({OPAQUE: "80"}), odd.clone())],
            "warn protocol-port",
        ),
        (
            vec![server("app", "", 3307, json!({OPAQUE: "3307"})), service(none.clone(), odd.clone())],
            "warn protocol-port",
        ),
    ] {
        assert_eq!(verdict(&[vec![meshed()], objects.clone()].concat(), ""), expected, "{objects:?}");
    }
    let broken =
        audit(&[meshed(), server("mysql", "", 3307, none.clone()), service(none, odd.clone())], "").result();
    let quoted: Vec<_> =
        broken["findings"][0]["remedy"].as_str().unwrap().split('"').skip(1).step_by(2).collect();
    assert_eq!(quoted, ["25,587,3306,4444,5432,6379,9300,11211,3307", "80"]);
    assert_eq!(
        verdict(
            &[
                meshed(),
                server("mysql", "", 3307, json!({OPAQUE: quoted[0]})),
                service(json!({OPAQUE: quoted[1]}), odd)
            ],
            ""
        ),
        ""
    );
}

#[test]
fn running_pods_are_compared_with_intent_and_with_the_current_anchors() {
    let ssl = OpenSsl::new();
    ssl.ca("old", "/CN=root", 400, EC);
    ssl.ca("new", "/CN=root", 400, EC);
    ssl.leaf("issuer", "new", "/CN=identity", 2, "basicConstraints=CA:TRUE");
    let [old, new, certificate, key] =
        ["old.crt", "new.crt", "issuer.crt", "issuer.key"].map(|file| ssl.text(file));
    let pod = |age_minutes: i64, anchors: Option<&str>| {
        let proxy = anchors.map(|pem| json!([{"name": "linkerd-proxy", "env": [{"name": "LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS", "value": pem}]}]));
        let owner = json!([{"controller": true, "kind": "ReplicaSet", "name": "x-5d"}]);
        let created = Timestamp::now() - SignedDuration::from_mins(age_minutes);
        let metadata = json!({"name": "x-5d-abc", "namespace": "a", "labels": {"pod-template-hash": "5d"}, "ownerReferences": owner, "creationTimestamp": created});
        json!({"kind": "Pod", "metadata": metadata, "spec": {"initContainers": proxy}, "status": {"phase": "Running"}})
    };
    let roots = control("linkerd-identity-trust-roots", json!({"ca-bundle.crt": format!("{old}{new}")}));
    let issuer =
        secret("linkerd", "linkerd-identity-issuer", &[("tls.crt", &certificate), ("tls.key", &key)]);
    let spec =
        json!({"secretName": "linkerd-identity-issuer", "isCA": true, "privateKey": {"algorithm": "ECDSA"}});
    let managed = json!({"apiVersion": "cert-manager.io/v1", "kind": "Certificate", "metadata": {"name": "i", "namespace": "linkerd"}, "spec": spec});
    let reordered = format!("{new}{old}").replace('\n', "\r\n");
    for (objects, expected) in [
        (vec![pod(60, Some(&reordered))], ""),
        (vec![pod(60, None)], "warn not-injected"),
        (vec![pod(60, None), pod(1, Some(&reordered))], ""),
        (vec![pod(60, Some(&reordered)), deployment(json!({INJECT: "disabled"}))], "warn not-injected"),
        (vec![pod(60, Some(&old))], "warn stale-anchor"),
        (vec![pod(60, Some(&old)), issuer.clone(), managed.clone()], "fail stale-anchor"),
        (vec![pod(60, Some(&reordered)), issuer.clone(), managed.clone()], "info stale-anchor"),
        (vec![issuer.clone(), managed.clone()], ""),
        (vec![issuer.clone()], "warn identity"),
        (vec![with(managed, "spec/privateKey", json!({}))], "fail identity"),
        (
            vec![with(issuer.clone(), "data/tls.key", STANDARD.encode(ssl.text("old.key")).into())],
            "fail identity",
        ),
    ] {
        assert_eq!(
            verdict(&[vec![meshed(), deployment(json!({})), roots.clone()], objects.clone()].concat(), ""),
            expected,
            "{objects:?}"
        );
    }
    let said = audit(&[meshed(), deployment(json!({})), roots, pod(60, Some(&new)), issuer], "")
        .never_shows(key.lines().nth(1).unwrap())
        .stdout;
    assert!(
        said.contains("the old anchor is still needed: x-5d-abc") && said.contains("may have loaded another")
    );
}

#[test]
fn a_cluster_without_linkerd_passes_and_says_so() {
    let cluster = Scenario::with_offsets(&[0]).start();
    let ran = User::of(&cluster).run("audit mesh -o json --fail-on unknown").exits(0);
    assert!(ran.findings().is_empty() && ran.stdout.contains("Linkerd is not installed"));
}

#[test]
fn lists_on_stdin_give_each_item_its_line_and_a_broken_document_hides_no_other() {
    let user = User::new();
    let item = |name| {
        format!(
            "- kind: Namespace\n  metadata:\n    name: {name}\n    annotations: {{{INJECT}: yes please}}\n"
        )
    };
    user.write(
        "in",
        format!(
            "\u{feff}---\n# Source: a\n---\nkind: Widget\n---\na: [\n---\nkind: List\nitems:\n{}{}",
            item("a"),
            item("b")
        )
        .replace('\n', "\r\n"),
    );
    let ran = user
        .keelwatch("audit -f - -o json")
        .stdin(fs::File::open(user.path("in")).unwrap())
        .ran()
        .exits(2)
        .says("-: line 6 is not valid YAML");
    let [mesh]: [Value; 1] = serde_json::from_str::<Vec<Value>>(&ran.stdout)
        .unwrap()
        .into_iter()
        .filter(|run| run["job"] == "mesh")
        .collect::<Vec<_>>()
        .try_into()
        .unwrap();
    assert_eq!(
        Vec::from_iter(
            mesh["findings"].as_array().unwrap().iter().map(|finding| finding["location"]["line"].clone())
        ),
        [10, 14, 6]
    );
}

#[test]
fn linkerds_samples_get_the_verdicts_of_its_webhook_and_of_linkerd_check() {
    let Some(samples) = keelwatch_testkit::samples::shared("samples/linkerd") else { return };
    let user = User::new();
    user.write(
        "meshed.yaml",
        Vec::from_iter(
            ["emojivoto", "default", "get-test", "heptio-contour", "linkerd"]
                .map(|name| namespace(name, json!({INJECT: "enabled"})).to_string()),
        )
        .join("\n---\n"),
    );
    let files: Vec<_> = ["apps", "inject"]
        .iter()
        .flat_map(|folder| fs::read_dir(samples.join(folder)).unwrap())
        .map(|entry| entry.unwrap().path())
        .collect();
    for file in &files {
        let name = file.file_name().unwrap().to_str().unwrap();
        let run = |more| {
            user.run(&format!("audit mesh -f {} {more} -o json --linkerd-version 2.20", file.display()))
        };
        let is_one_of = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        if name.contains(".bad.") {
            run("").exits(2).says(name).says("is not valid YAML");
            continue;
        }
        let verdicts = |ran: Ran| {
            (
                Vec::from_iter(
                    ran.result()["data"]["workloads"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .map(|it| it["meshed"] == true),
                ),
                ran.findings(),
            )
        };
        let (alone, quiet) = verdicts(run("").exits(0));
        let (annotated, findings) = verdicts(run("-f meshed.yaml").exits(0));
        if name.contains("already_injected") {
            // Its last two have the init container and no proxy, and the webhook leaves them so.
            assert!(
                alone == [true, true, false, false] && annotated == alone && findings.len() == 2,
                "{findings:?}"
            );
            continue;
        }
        assert!(
            alone.iter().all(|is_meshed| *is_meshed == name.contains("tap_")) && quiet.is_empty(),
            "{name}: {alone:?} {quiet:?}"
        );
        assert!(
            annotated
                .iter()
                .all(|is_meshed| *is_meshed != is_one_of(&["istio", "hostNetwork_true", "injectDisabled"])),
            "{name}"
        );
        assert_eq!(
            (findings.len(), annotated.is_empty()),
            (is_one_of(&["istio", "hostNetwork_true"]).into(), name.contains("namespace_good")),
            "{name}: {findings:?}"
        );
    }
    assert!(files.len() >= 29);

    // Linkerd no longer checks the anchor's name.
    for (name, fault) in [
        ("valid", ""),
        ("valid-with-rsa-anchor", ""),
        ("wrong-domain", ""),
        ("expired", "expired on 1990"),
        ("not-valid-yet", "not valid before 2100"),
        ("wrong-algo", "must be ECDSA P-256"),
    ] {
        let [issuer, anchors] = ["crt", "trust-anchors"]
            .map(|part| fs::read_to_string(samples.join(format!("identity/{name}-{part}.pem"))).unwrap());
        let objects = [
            control("linkerd-identity-trust-roots", json!({"ca-bundle.crt": anchors})),
            secret("linkerd", "linkerd-identity-issuer", &[("crt.pem", &issuer)]),
        ];
        let ran = audit(&objects, "--at 2027-01-01");
        if fault.is_empty() {
            assert_eq!(ran.findings(), NONE, "{name}");
        } else {
            assert!(
                ran.result()["status"] == "fail" && ran.stdout.matches(fault).count() == 2,
                "{}",
                ran.stdout
            );
        }
    }
}
