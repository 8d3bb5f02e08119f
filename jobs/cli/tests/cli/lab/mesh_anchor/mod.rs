//! The rotation of Linkerd's trust anchor, against the stand-in of the test kit. OpenSSL judges the certificates.

mod stand_in;

use std::{process::Command, thread, time::Duration};

use keelwatch_testkit::{
    openssl::{EC, OpenSsl},
    process::wait_for,
};
use serde_json::{Value, json};

use self::stand_in::*;
use super::{admin, install::Install, kubectl};
use crate::support::{Finish, Ran, User};

const ISSUER: &str = "linkerd-identity-issuer";
const CONTROL_PLANE: &str = "linkerd-identity linkerd-proxy-injector";

fn rotate(user: &User, arguments: &str) -> Command {
    user.keelwatch(&format!(
        "rotate {arguments} --yes -o json --max-parallel-workloads 2 --workload-timeout 90s"
    ))
}

fn data(ran: Ran) -> Value {
    ran.never_shows("PRIVATE KEY").result()["data"].clone()
}

fn set_signer(ssl: &OpenSsl, name: &str) {
    set_secret(
        "linkerd-trust-anchor",
        json!({"tls.crt": ssl.text(&format!("{name}.crt")), "tls.key": ssl.text(&format!("{name}.key"))}),
    );
}

fn with_cert_manager(seconds_between_renewals: u64) -> Mesh {
    Mesh::install(|ssl| {
        set_signer(ssl, "old");
        renew_every(seconds_between_renewals);
    })
}

/// As `linkerd install` leaves it, with the anchor's key outside the cluster.
fn set_issuer_by_hand(ssl: &OpenSsl) {
    ssl.leaf(
        "issuer",
        "old",
        "/CN=identity.linkerd.cluster.local",
        30,
        "basicConstraints=critical,CA:TRUE\nkeyUsage=keyCertSign",
    );
    set_secret(ISSUER, json!({"crt.pem": ssl.text("issuer.crt"), "key.pem": ssl.text("issuer.key")}));
    set_secret(
        "linkerd-config-overrides",
        json!({"linkerd-config-overrides": "clusterDomain: cluster.local\n"}),
    );
}

/// The bundle is one anchor, which verifies the issuer, and every proxy has exactly that.
#[track_caller]
fn assert_mesh_has_only(mesh: &Mesh, sha256: &Value, issuer_entry: &str) {
    let ssl = &mesh.ssl;
    ssl.write("bundle.pem", bundle() + "\n");
    ssl.write("now.crt", secret_entry(ISSUER, issuer_entry));
    ssl.run("verify -x509_strict -CAfile bundle.pem now.crt");
    let fingerprint =
        ssl.run("x509 -in bundle.pem -noout -fingerprint -sha256").replace(':', "").to_lowercase();
    assert!(fingerprint.ends_with(sha256.as_str().unwrap()) && bundle().matches("BEGIN").count() == 1);
    let of_pods = kubectl(
        "-n shop get pods -o jsonpath={..env[?(@.name==\"LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS\")].value}",
    );
    assert_eq!(of_pods.replace(&bundle(), "").trim(), "");
    assert_eq!(
        admin().run("mesh restart --stale --dry-run").exits(0).stdout,
        "There is nothing to restart.\n"
    );
}

#[test]
#[ignore = "needs the lab"]
fn slow_the_stand_in_breaks_when_the_steps_are_done_in_a_wrong_order() {
    let mesh = with_cert_manager(2);
    let ssl = &mesh.ssl;
    ssl.ca("new", "/CN=root.linkerd.cluster.local", 400, EC);
    let [old, new] = ["old.crt", "new.crt"].map(|name| ssl.text(name));

    // An identity service that has not restarted keeps its old anchors, and refuses the new issuer.
    set_bundle(&format!("{old}{new}"));
    set_signer(ssl, "new");
    wait_for("the refusal", 30, || {
        kubectl("-n linkerd get events").contains("IssuerUpdateSkipped").then_some(())
    });
    let stale = admin().run("mesh restart --stale --dry-run").stdout;
    assert!(
        stale.starts_with("planned    deployment/linkerd/linkerd-identity") && stale.lines().count() == 4,
        "{stale}"
    );

    // As in Linkerd's guide for cert-manager: the issuer has switched before the data plane trusts the new anchor.
    restart("linkerd", CONTROL_PLANE);
    restart("shop", "server");
    mesh.wait_until_calls("handshake");
    restart("shop", "client");
    mesh.wait_until_calls("ok");

    // linkerd2#4287: the server's certificate is from before the next switch, and its anchor is dropped.
    set_signer(ssl, "old");
    thread::sleep(Duration::from_secs(6));
    mesh.wait_until_calls("ok");
    set_bundle(&old);
    restart("linkerd", CONTROL_PLANE);
    restart("shop", "client");
    mesh.wait_until_calls("handshake");
}

#[test]
#[ignore = "needs the lab"]
fn a_rotation_outlives_a_kill_and_constant_renewals_with_no_failed_handshake() {
    let mesh = with_cert_manager(2);
    let user = admin();
    let plan = data(user.run("rotate plan mesh-anchor -o json").exits(0));
    assert_eq!(plan["plan"]["workloads"].as_array().unwrap().len(), 4, "{plan}");

    let mut runner = rotate(&user, "run mesh-anchor --id m1").spawn().unwrap();
    let state = || {
        kubectl(
            "get configmaps -A --field-selector metadata.name=keelwatch-rotation -o jsonpath={..data.state}",
        )
    };
    wait_for("the data plane's turn", 200, || (state() == "updating-pods-trust-both-cas").then_some(()));
    thread::sleep(Duration::from_secs(2));
    runner.kill().and_then(|()| runner.wait()).unwrap();

    let done = data(rotate(&user, "run mesh-anchor --id m1").ran().exits(0));
    assert_eq!((&done["state"], &done["advice"]), (&json!("update-completed"), &json!([])));
    mesh.assert_no_handshake_failed("A whole rotation, killed once");
    assert_mesh_has_only(&mesh, &done["to_sha256"], "tls.crt");
    assert_eq!(secret_entry("linkerd-trust-anchor", "tls.crt").trim(), bundle());
    assert_eq!(kubectl("-n keelwatch-rotation get secrets -o name"), "");
    let values = kubectl("-n linkerd get configmap linkerd-config -o jsonpath={.data.values}");
    assert!(
        values.contains(bundle().lines().nth(2).unwrap()) && values.matches("BEGIN").count() == 1,
        "{values}"
    );
}

#[test]
#[ignore = "needs the lab"]
fn slow_it_stops_for_what_it_cannot_restart_and_is_rolled_back_after_the_switch() {
    let mesh = with_cert_manager(3_000);
    let user = admin();
    let first = bundle();
    let mut bare = object("v1", "Pod", "shop", "bare", pod("bare", json!([])));
    apply(std::slice::from_ref(&bare));
    assert!(
        rotate(&user, "run mesh-anchor --id m2")
            .ran()
            .exits(1)
            .stdout
            .contains("pod/shop/bare (nothing owns it)")
    );
    kubectl("-n shop delete pod bare");

    bare["spec"]["restartPolicy"] = "Never".into();
    apply(&[
        object("batch/v1", "Job", "shop", "long", json!({"spec": {"template": {"spec": bare["spec"]}}})),
        object("multicluster.linkerd.io/v1alpha3", "Link", "linkerd", "east", json!({})),
    ]);
    let waited = rotate(&user, "run mesh-anchor --id m2 --job-timeout 3s").ran().exits(1);
    assert!(waited.stdout.contains("it belongs to a job"), "{waited:?}");
    kubectl("-n shop delete job long --cascade=foreground");
    let paused = data(
        rotate(&user, "run mesh-anchor --id m2")
            .ran()
            .exits(0)
            .says("--linked-clusters-ready-for update-issuer"),
    );
    assert_eq!(paused["bundle"].as_str().unwrap().trim(), bundle());

    let switched = data(
        rotate(&user, "run mesh-anchor --id m2 --linked-clusters-ready-for update-issuer").ran().exits(0),
    );
    assert_eq!(switched["done"], "pods-update-certs");
    kubectl("-n linkerd delete links --all");
    let back = data(rotate(&user, "rollback").ran().exits(0));
    mesh.assert_no_handshake_failed("A rotation past the switch, and its rollback");
    assert_mesh_has_only(&mesh, &back["to_sha256"], "tls.crt");
    assert_eq!(bundle(), first);

    let before = secret_entry(ISSUER, "tls.crt");
    rotate(&user, "run mesh-anchor --id m3 --issuer-only").ran().exits(0);
    assert_ne!(secret_entry(ISSUER, "tls.crt"), before);
    mesh.assert_no_handshake_failed("A new issuer from cert-manager");
}

#[test]
#[ignore = "needs the lab"]
fn slow_a_hand_made_issuer_is_renewed_and_helm_is_waited_for() {
    let mesh = Mesh::install(set_issuer_by_hand);
    let (user, ssl) = (admin(), &mesh.ssl);
    let pods = || kubectl("-n shop get pods -o name");
    let untouched = pods();
    rotate(&user, "run mesh-anchor --id i1 --issuer-only").ran().exits(2).says("give it with --ca-file");
    user.write("anchor.pem", ssl.text("old.crt") + &ssl.text("old.key"));
    rotate(&user, "run mesh-anchor --id i1 --issuer-only --ca-file anchor.pem").ran().exits(0);
    let renewed = secret_entry(ISSUER, "crt.pem");
    assert!(renewed != ssl.text("issuer.crt") && pods() == untouched);
    assert!(
        secret_entry("linkerd-config-overrides", "linkerd-config-overrides")
            .contains(renewed.lines().nth(2).unwrap())
    );
    assert_eq!(kubectl("-n linkerd get secret linkerd-trust-anchor --ignore-not-found"), "");

    kubectl(&format!("annotate {ROOTS} secret/{ISSUER} meta.helm.sh/release-name=linkerd"));
    let run = || rotate(&user, "run mesh-anchor --id m4").ran().exits(0);
    let sync_bundle = |paused: Value| set_bundle(paused["bundle"].as_str().unwrap());
    sync_bundle(data(run().says("Set its value `identityTrustAnchorsPEM`")));
    let advice = data(run().says("`identity.issuer.tls.crtPEM`"))["advice"][0].as_str().unwrap().to_owned();
    let outputs = advice
        .split('`')
        .filter(|code| code.starts_with("kubectl"))
        .map(|code| user.command("sh").args(["-c", code]).ran().exits(0).stdout);
    set_secret(ISSUER, Value::from_iter(["crt.pem", "key.pem"].into_iter().zip(outputs)));
    sync_bundle(data(run().says("Set its value `identityTrustAnchorsPEM`")));
    let done = data(run());
    mesh.assert_no_handshake_failed("A hand-made issuer, then a rotation through Helm");
    assert_mesh_has_only(&mesh, &done["to_sha256"], "crt.pem");
}

#[test]
#[ignore = "needs the lab"]
fn slow_the_old_anchor_stays_while_anything_could_bring_its_issuer_back() {
    let mesh = with_cert_manager(3_000);
    let (user, ssl) = (admin(), &mesh.ssl);
    ssl.ca("new", "/CN=root.linkerd.cluster.local", 400, &format!("{EC} -addext keyUsage=keyCertSign"));
    user.write("new.crt", ssl.text("new.crt"));
    let run = |more: &str| rotate(&user, &format!("run mesh-anchor --id v1 --ca-file new.crt{more}")).ran();
    run(" --exclude-namespace linkerd").exits(2).says("control plane must restart");

    // The stand-in goes on signing with the same Secret, which keelwatch now knows nothing of.
    let set_issuer =
        |spec| apply(&[object("cert-manager.io/v1", "Issuer", "linkerd", "anchor", json!({"spec": spec}))]);
    set_issuer(json!({"vault": {}}));
    rotate(&user, "run mesh-anchor --id v1").ran().exits(2).says("outside the cluster");
    apply(&[object("workload.linkerd.io/v1beta1", "ExternalWorkload", "shop", "vm", json!({}))]);
    run("").exits(0).says("externalworkload/shop/vm");
    kubectl("-n shop delete externalworkloads --all");

    ssl.leaf(
        "by-hand",
        "new",
        "/CN=identity.linkerd.cluster.local",
        30,
        "basicConstraints=critical,CA:TRUE\nkeyUsage=keyCertSign",
    );
    set_secret(ISSUER, json!({"tls.crt": ssl.text("by-hand.crt"), "tls.key": ssl.text("by-hand.key")}));
    run("").exits(0).says("cert-manager does not sign");
    set_signer(ssl, "new");
    assert_eq!(data(run(" --until update-issuer").exits(0))["done"], "update-issuer");

    // A sync puts the first bundle back. An identity service that restarted with it could not start.
    set_bundle(&ssl.text("old.crt"));
    assert_eq!(data(run(" --until pods-update-certs").exits(0))["done"], "pods-update-certs");

    set_issuer(json!({"ca": {"secretName": "linkerd-trust-anchor"}}));
    set_signer(ssl, "old");
    run("").exits(0).says("cert-manager does not sign");
    assert_eq!(bundle().matches("BEGIN").count(), 2);
    set_signer(ssl, "new");
    let done = data(run("").exits(0));
    mesh.assert_no_handshake_failed("A signer that keelwatch cannot change, with syncs that undo things");
    assert_mesh_has_only(&mesh, &done["to_sha256"], "tls.crt");
}

#[test]
#[ignore = "needs the lab"]
fn slow_an_expired_anchor_is_replaced_with_one_restart_by_the_charts_job() {
    let mut install = Install::sync();
    let mesh = Mesh::install(|ssl| {
        let mut short_lived = Command::new("faketime");
        short_lived
            .args("-f -86330 openssl req -x509 -key old.key -subj /CN=root -days 1 -out old.crt".split(' '));
        keelwatch_testkit::process::stdout_of(short_lived.current_dir(ssl.path("")));
        set_signer(ssl, "old");
        renew_every(3_000);
    });
    mesh.wait_until_calls("handshake");
    install.rotate(json!({"id": "m5", "kind": "mesh-anchor"}));
    let job = "-n keelwatch -l app.kubernetes.io/component=rotation";
    wait_for("the rotation's Job to end", 300, || {
        thread::sleep(Duration::from_secs(1));
        Some(kubectl(&format!("get jobs {job} -o jsonpath={{..conditions[*].type}}")))
            .filter(|it| it.contains("Complete") || it.contains("Failed"))
    });
    let done = data(admin().run("rotate status -o json"));
    assert_eq!(
        (&done["state"], &done["advice"]),
        (&json!("update-completed"), &json!([])),
        "{}",
        kubectl(&format!("logs --tail=30 {job}"))
    );
    mesh.wait_until_calls("ok");
    assert_mesh_has_only(&mesh, &done["to_sha256"], "tls.crt");
    assert_eq!(kubectl("-n shop get deployments -o jsonpath={.items[*].metadata.generation}"), "2 2");
    assert!(kubectl("get namespace keelwatch-rotation --show-labels").contains("enforce=restricted"));
    install.rotate(json!({"id": ""}));
}

#[test]
#[ignore = "needs the lab"]
fn slow_the_last_stage_waits_for_a_mesh_that_works_and_repairs_what_a_sync_put_back() {
    let mesh = with_cert_manager(3_000);
    let (user, ssl) = (admin(), &mesh.ssl);
    let run = |more: &str| rotate(&user, &format!("run mesh-anchor --id m6{more}")).ran();
    let fails_with = |text: &str| assert!(run("").exits(1).stdout.contains(text), "{text}");

    let anchors = json!([{"name": "LINKERD2_PROXY_IDENTITY_TRUST_ANCHORS", "value": bundle()}]);
    let mut by_hand = pod("dormant", anchors);
    by_hand["spec"]["containers"][0]["name"] = "linkerd-proxy".into();
    let spec = json!({"replicas": 0, "selector": {"matchLabels": {"app": "dormant"}}, "template": by_hand});
    apply(&[object("apps/v1", "Deployment", "shop", "dormant", json!({"spec": spec}))]);
    fails_with("deployment/shop/dormant (its template");
    kubectl("-n shop delete deployment dormant");
    run(" --until pods-trust-new-ca").exits(0);

    let issuer_key = secret_entry(ISSUER, "tls.key");
    let set_entry = |secret: &str, key: &str, content: &str| {
        user.write("patch.json", json!({"stringData": {key: content}}).to_string());
        kubectl(&format!(
            "-n linkerd patch secret {secret} --patch-file {}",
            user.path("patch.json").display()
        ));
    };
    set_entry(ISSUER, "tls.key", &ssl.text("old.key"));
    fails_with("does not match the key");
    set_entry(ISSUER, "tls.key", &issuer_key);
    kubectl("-n linkerd scale deployment linkerd-proxy-injector --replicas 0");
    fails_with("linkerd-proxy-injector has no pod");
    kubectl("-n linkerd scale deployment linkerd-proxy-injector --replicas 1");

    let anchor_key = secret_entry("linkerd-trust-anchor", "tls.key");
    set_entry("linkerd-trust-anchor", "tls.key", &ssl.text("old.key"));
    kubectl(
        r#"-n linkerd patch configmap linkerd-config -p {"data":{"values":"{\"identityTrustAnchorsPEM\":\"old\"}"}}"#,
    );
    let done = data(run("").exits(0));
    assert_eq!(secret_entry("linkerd-trust-anchor", "tls.key"), anchor_key);
    let values = kubectl("-n linkerd get configmap linkerd-config -o jsonpath={.data.values}");
    assert!(values.contains(bundle().lines().nth(2).unwrap()), "{values}");
    assert_mesh_has_only(&mesh, &done["to_sha256"], "tls.crt");
}
