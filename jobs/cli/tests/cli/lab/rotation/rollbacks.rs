use keelwatch_kubeadm::root_ca::{RootCa, RootCaStage as Stage};
use keelwatch_rotation_driver::Kind;
use keelwatch_testkit::openssl::{EC, OpenSsl};

use super::*;
use crate::lab::install::Install;

#[test]
#[ignore = "needs the lab"]
fn a_rollback_from_each_stage_ends_at_the_old_ca_with_no_failed_request() {
    let pace = format!("--max-parallel 2 --max-parallel-workloads 6 {PAST_RESIDENTS}");
    let user = admin();
    let residents = Residents::move_in(15);
    let clients = Clients::start();
    let old_ca = on_node("cp1", &format!("cat {CA}"));
    user.write("old.conf", on_node("cp1", "cat /etc/kubernetes/admin.conf"));
    for stage in RootCa::STAGES.iter().map(|stage| stage.name).filter(|stage| *stage < Stage::Complete) {
        let forward = |until| {
            rotate(&user, &format!("run --id from-{stage} --until {until} {pace}")).ran().exits(0).result()["data"].clone()
        };
        let mut reached = forward(stage.min(Stage::PodsTrustBothCas));
        if stage > Stage::PodsTrustBothCas {
            clients.trust(&reached["bundle"]);
            reached = forward(stage);
        }
        let back = rotate(&user, &format!("rollback {pace}")).ran().exits(0).result()["data"].clone();
        assert_eq!(
            (&back["state"], &back["to_sha256"]),
            (&"update-completed".into(), &reached["from_sha256"])
        );
        assert_eq!(on_node("w1", &format!("cat {CA}")), old_ca);
        user.command("kubectl").args(["--kubeconfig", "old.conf", "get", "nodes"]).ran().exits(0);
        if stage > Stage::Start {
            assert_nothing_is_left_of(&reached["to_sha256"], &user);
        }
        if stage >= Stage::PodsTrustBothCas {
            residents.assert_all_work(20);
        }
        println!("rolled back from {stage}");
    }
    clients.assert_none_failed();
}

#[test]
#[ignore = "needs the lab"]
fn the_chart_aborts_and_rolls_back_a_ca_from_a_secret_and_a_workers_own_ca_never_spreads() {
    let mut install = Install::sync();
    let user = admin();
    let _residents = Residents::move_in(15);
    let ssl = OpenSsl::new();
    let cas_on = |node: &str| on_node(node, &format!("cat {CA}"));
    let old_ca = cas_on("cp1");
    let mut merge = |values: Value| {
        install.rotate(values);
        let (succeeded, log) = wait_for_the_job();
        assert!(succeeded, "{log}");
        status(&user)
    };
    ssl.ca("new", "/CN=new", 900, EC);
    ssl.ca("stray", "/CN=stray", 900, EC);
    on_node("w1", &format!("printf %s '{}' >>{CA}", ssl.text("stray.crt")));

    merge(
        json!({"id": "uploaded", "until": "start", "args": Vec::from_iter(PAST_RESIDENTS.split(' ')), "runArgs": ["--force"]}),
    );
    let [certificate, key] = ["new.crt", "new.key"].map(|file| ssl.path(file).display().to_string());
    kubectl(&format!("-n keelwatch-rotation create secret tls new-root --cert {certificate} --key {key}"));
    let reached = merge(json!({"until": "hosts-trust-both-cas", "runArgs": ["--ca-secret=new-root"]}));
    let trusted = cas_on("cp1");
    assert!(trusted.contains(&old_ca) && trusted.contains(ssl.text("new.crt").trim()), "{trusted}");
    assert_eq!(trusted.matches("BEGIN CERTIFICATE").count(), 2);

    assert_eq!(merge(json!({"action": "abort"}))["state"], "update-aborted");
    assert_eq!(cas_on("cp1"), trusted);
    assert_eq!(merge(json!({"action": "rollback"}))["state"], "update-completed");
    for node in ["cp1", "w1", "w2"] {
        assert_eq!(cas_on(node), old_ca);
    }
    assert_nothing_is_left_of(&reached["to_sha256"], &user);
}
