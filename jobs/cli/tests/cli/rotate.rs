//! What `keelwatch rotate` refuses before it touches a cluster.

use keelwatch_testkit::fake::Scenario;
use serde_json::json;

use crate::support::{Finish, User};

fn with_no_control_plane() -> Scenario {
    let mut scenario = Scenario::with_offsets(&[0]);
    let paths = [
        "/api/v1/configmaps",
        "/api/v1/pods",
        "/apis/apps/v1/deployments",
        "/apis/apps/v1/daemonsets",
        "/apis/apps/v1/statefulsets",
        "/apis/policy/v1/poddisruptionbudgets",
        "/api/v1/namespaces/kube-system/configmaps",
    ];
    scenario.lists.extend(paths.map(|path| (path, Vec::new())));
    scenario
}

#[test]
fn a_managed_cluster_is_refused_and_nothing_is_made_in_it() {
    let cluster = with_no_control_plane().start();
    let user = User::of(&cluster);
    for command in ["plan", "run --id a --image i", "run --id a --image i --yes --force"] {
        user.run(&format!("rotate {command}"))
            .exits(2)
            .says("the control plane is managed")
            .says("own procedure");
    }
    assert_eq!(user.run("rotate status -o json").exits(0).result()["data"]["state"], json!("none"));
    user.run("rotate abort").exits(2).says("no rotation to abort");
    user.run("rotate rollback --image i --yes").exits(2).says("no rotation to roll back");
    assert!(
        cluster.requests().iter().all(|request| request.method == "GET")
            && !user.path("keelwatch-results").exists()
    );
}

#[test]
fn a_record_in_another_namespace_is_named_and_never_followed() {
    let mut scenario = with_no_control_plane();
    let record = json!({"metadata": {"namespace": "tenant", "name": "keelwatch-rotation"}, "data": {"unfinished": "true"}});
    scenario.lists.insert("/api/v1/configmaps", vec![record.to_string()]);
    let cluster = scenario.start();
    User::of(&cluster)
        .run("rotate run --id a --image i --yes")
        .exits(2)
        .says("If you started it, use -n tenant");
    assert!(cluster.requests().iter().all(|request| !request.uri.contains("tenant")));
}

#[test]
fn bad_flags_and_a_bad_ca_name_their_cause() {
    let cluster = with_no_control_plane().start();
    let user = User::of(&cluster);
    user.write("ca.pem", "not a CA");
    user.write("notes", "mine");
    for (flags, complaint) in [
        ("", "give --image"),
        ("--image i --until pods", "pods-trust-both-cas"),
        ("--image i --window 2-5", "is not a window"),
        ("--image i --subject O=x", "needs a CN"),
        ("--image i --expiry-date 2020-01-01", "more than 24 hours away"),
        ("--image i --ca-file ca.pem", "ca.pem cannot be the new CA: it holds neither PEM nor DER"),
        ("--image i --ca-file ca.pem --subject CN=x", "cannot be used with"),
        ("--image i --kubeconfig-out notes", "will not be replaced"),
    ] {
        user.run(&format!("rotate run --id a --yes {flags}")).exits(2).says(complaint);
    }
    assert_eq!(user.read("notes"), "mine");
}

#[test]
fn a_flag_or_a_stage_of_another_kind_is_refused_and_never_ignored() {
    let cluster = with_no_control_plane().start();
    let user = User::of(&cluster);
    for (arguments, complaint) in [
        ("run", "--id"),
        ("run etcd-ca", "--id"),
        ("run leaves --new-keys", "--new-keys is for the rotation of a CA"),
        ("plan service-account-key --subject CN=x", "--subject is for the rotation of a CA"),
        ("run --id a --if-expiring-within 60d", "is for `keelwatch rotate run leaves`"),
        ("run leaves --until new-ca", "whose stages are start, hosts-update-certs, complete"),
        ("run leaves --if-expiring-within 60d", "the control plane is managed"),
        ("plan front-proxy-ca", "the control plane is managed"),
    ] {
        user.run(&format!("rotate {arguments} --image i")).exits(2).says(complaint);
    }
    assert!(cluster.requests().iter().all(|request| request.method == "GET"));
}

#[test]
fn a_rescue_names_what_is_wrong_with_its_way_to_the_hosts() {
    let user = User::new();
    for (host, via, complaint) in [
        ("a", "ssh root@a", "must have {host} in it"),
        ("a", "ssh 'root@{host}", "a quote that is not closed"),
        ("a;b", "ssh {host}", "is not a host's name"),
        ("a", "no-such-program {host}", "a: `no-such-program a sh` cannot be run"),
        ("a", "sh -c 'echo refused >&2; exit 255' {host}", "refused"),
        ("a", "true {host}", "did not run a command there"),
        ("a", "sh -c 'echo Linux; echo 1000' {host}", "must run commands as root"),
    ] {
        user.keelwatch("rescue --yes").args(["--host", host, "--via", via]).ran().exits(2).says(complaint);
    }
}
