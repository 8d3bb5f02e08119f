//! There is no Linkerd on the lab. Its ConfigMaps are written here, and a "proxy" is a container of that name.

use std::os::unix::fs::PermissionsExt;

use keelwatch_testkit::openssl::{EC, OpenSsl};
use serde_json::{Value, json};

use super::{SHELL_IMAGE, admin, install::Install, kubectl, load_shell_image, source_root};
use crate::{
    mesh::{control, namespace},
    support::{Finish, findings, path_with_keelwatch},
};

struct Namespaces;

impl Drop for Namespaces {
    fn drop(&mut self) {
        kubectl("delete namespace linkerd shop --ignore-not-found");
    }
}

fn deployment(name: &str, annotations: Value, anchors: Option<&str>, port: u16) -> Value {
    let container = |name: &str| json!({"name": name, "image": SHELL_IMAGE, "args": ["sleep", "9999"]});
    let mut containers = vec![container("app")];
    containers[0]["ports"] = json!([{"containerPort": port}]);
    if let Some(pem) = anchors {
        containers.push(container("linkerd-proxy"));
        containers[1]["env"] = json!([{"name": "LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS", "value": pem}]);
    }
    let pod = json!({"metadata": {"labels": {"app": name}, "annotations": annotations}, "spec": {"terminationGracePeriodSeconds": 0, "containers": containers}});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name, "namespace": "shop"}, "spec": {"selector": {"matchLabels": {"app": name}}, "template": pod}})
}

#[test]
#[ignore = "needs the lab"]
fn an_anchor_is_made_once_live_objects_are_judged_as_their_files_and_only_the_stale_restart() {
    let user = admin();
    let ssl = OpenSsl::new();
    let _namespaces = Namespaces;
    load_shell_image();
    let made = user.run("mesh init --backup anchor.pem --log-level debug").exits(0).never_shows("PRIVATE");
    assert!(made.stdout.contains("secret/linkerd/linkerd-trust-anchor and configmap/"));
    assert_eq!(user.path("anchor.pem").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(user.run("mesh init").exits(0).stdout.starts_with("Nothing was changed"));
    user.run("mesh init --backup anchor.pem").exits(2).says("cannot write the backup");
    kubectl("-n linkerd delete secret linkerd-trust-anchor");
    user.run("mesh init").exits(2).says("restore that anchor with --from");
    user.run("mesh init --from anchor.pem").exits(0);
    let anchor =
        kubectl(r"-n linkerd get configmap linkerd-identity-trust-roots -o jsonpath={.data.ca-bundle\.crt}");
    ["anchor.crt", "anchor.key"].iter().for_each(|file| ssl.write(file, user.read("anchor.pem")));
    ssl.leaf("issuer", "anchor", "/CN=identity", 300, "basicConstraints=CA:TRUE");
    ssl.run("verify -CAfile anchor.crt issuer.crt");
    kubectl(&format!(
        "-n linkerd create secret tls linkerd-identity-issuer --cert {} --key {}",
        ssl.path("issuer.crt").display(),
        ssl.path("issuer.key").display()
    ));

    ssl.ca("old", "/CN=old", 300, EC);
    let objects = [
        control("linkerd-config", json!({"values": "linkerdVersion: stable-2.14.10"})),
        namespace("shop", json!({"linkerd.io/inject": "enabled"})),
        deployment("fine", json!({}), Some(&anchor), 80),
        deployment("outside", json!({"linkerd.io/inject": "disabled"}), None, 80),
        deployment("old-anchor", json!({}), Some(&ssl.text("old.crt")), 80),
        deployment("no-proxy", json!({}), None, 9042),
        json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "nightly", "namespace": "shop"}, "spec": {"schedule": "0 0 1 1 *", "suspend": true,
            "jobTemplate": {"spec": {"template": {"spec": {"restartPolicy": "Never", "containers": [{"name": "c", "image": SHELL_IMAGE}]}}}}}}),
    ];
    user.write("shop.json", json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string());
    kubectl(&format!("apply -f {}", user.path("shop.json").display()));
    kubectl("-n shop wait --for=condition=Available deployments --all --timeout=50s");

    let of_files =
        ["fail mesh.job-sidecar cronjob/shop/nightly", "warn mesh.protocol-port deployment/shop/no-proxy"];
    let of_pods = [
        "fail mesh.stale-anchor deployment/shop/old-anchor",
        "warn mesh.not-injected deployment/shop/no-proxy",
    ];
    let live = [of_files[0], of_pods[0], of_pods[1], of_files[1]];
    assert_eq!(user.run("audit mesh -f shop.json -o json").exits(1).findings(), of_files);
    assert_eq!(user.run("audit mesh -o json").exits(1).findings(), live);

    let mut install = Install::sync();
    for (may_read_issuer, note) in
        [(false, Some("info mesh.identity secret/linkerd/linkerd-identity-issuer")), (true, None)]
    {
        install.set(json!({"mesh": {"readIssuer": may_read_issuer}}));
        assert!(install.run_job("mesh").succeeded);
        let stored = install.user.read(&format!("{}/lab/mesh/latest.json", install.clone_results()));
        assert_eq!(
            findings(&serde_json::from_str(&stored).unwrap()),
            Vec::from_iter(live.into_iter().chain(note))
        );
    }

    let generations = || kubectl("-n shop get deployments -o jsonpath={.items[*].metadata.generation}");
    assert_eq!(user.run("mesh restart shop --dry-run").exits(0).stdout.lines().count(), 4);
    assert_eq!(generations(), "1 1 1 1");
    user.run("mesh restart --stale").exits(0);
    assert_eq!(generations(), "1 2 2 1", "fine, no-proxy, old-anchor, outside");

    kubectl("-n shop delete deployments fine old-anchor");
    let plan = source_root().join("manifests/plans/unmesh.yaml");
    user.keelwatch(&format!("stages run {} --approve restart", plan.display()))
        .env("PATH", path_with_keelwatch())
        .ran()
        .exits(0);
    assert_eq!(user.run("audit mesh -o json").exits(0).findings(), [""; 0]);
}
