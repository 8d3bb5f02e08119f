use super::*;
use crate::{certs::assert_no_key_leaked, lab::install::Install};

#[test]
#[ignore = "needs the lab"]
fn a_rotation_outlives_a_killed_host_job_and_a_killed_runner_with_no_failed_request() {
    let mut install = Install::sync();
    let user = admin();
    let residents = Residents::move_in(40);
    let clients = Clients::start();
    let [old_admin, old_key] =
        ["admin.conf", "pki/ca.key"].map(|file| on_node("cp1", &format!("cat /etc/kubernetes/{file}")));
    assert_eq!(kubectl("get namespace keelwatch-rotation --ignore-not-found"), "");

    let flags = PAST_RESIDENTS.split(' ').chain(["--max-parallel-workloads", "3"]);
    install.rotate(json!({"id": "r1", "args": Vec::from_iter(flags)}));
    wait_until_a_step_runs_on("w1");
    on_node("w1", "pkill -KILL -f '^keelwatch on-node rotate'");
    let (succeeded, first_log) = wait_for_the_job();
    assert!(!succeeded && status(&user)["state"] == "updating-host-trust-both-cas-failed", "{first_log}");

    install.rotate(json!({"attempt": 2}));
    let (succeeded, log) = wait_for_the_job();
    let paused = status(&user);
    assert!(
        succeeded && paused["state"] == "updated-pods-trust-both-cas" && log.contains("stops working"),
        "{log}"
    );
    clients.trust(&paused["bundle"]);
    let jobs = || kubectl(&format!("get jobs {RUNNER} -o jsonpath={{..uid}}"));
    let before = jobs();
    install.set(json!({"image": {"tag": "another"}}));
    install.set(json!({"image": {"tag": "dev"}}));
    assert_eq!(jobs(), before);
    install.rotate(json!({"until": "new-ca"}));
    assert!(wait_for_the_job().1.contains("changes nothing") && status(&user) == paused);
    install.rotate(json!({"id": ""}));
    assert_eq!(
        kubectl("-n keelwatch-rotation get secret keelwatch-rotation -o jsonpath={.data}")
            .matches(".pem")
            .count(),
        2
    );

    install.rotate(json!({"id": "r1", "until": "complete"}));
    wait_until_a_step_runs_on("cp1");
    on_node("cp1", "pkill -KILL -f '^keelwatch rotate run'");
    let (succeeded, log) = wait_for_the_job();
    assert!(succeeded && status(&user)["state"] == "update-completed", "{log}");
    clients.assert_none_failed();
    residents.assert_all_work(2);

    assert_nothing_is_left_of(&paused["from_sha256"], &user);
    fs::rename(install.user.path(&install.clone_results()), install.user.path("keelwatch-results")).unwrap();
    assert!(install.user.read("keelwatch-results/lab/rotation/latest.json").contains("update-completed"));
    assert_no_key_leaked(
        &install.user,
        &[old_key, on_node("cp1", "cat /etc/kubernetes/pki/ca.key")],
        &[&first_log, &log],
    );
    assert_the_cluster_works_without(&old_admin);
}
