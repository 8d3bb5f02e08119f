//! A whole rotation, as docs/rotation.md tells a user to do it.

use std::os::unix::fs::PermissionsExt;

use super::*;

#[test]
#[ignore = "needs the lab"]
fn a_whole_rotation_fails_no_request_and_harms_no_resident() {
    let user = admin();
    // With a Job each minute, one is always running.
    let residents = Residents::move_in(65);
    let clients = Clients::start();
    let old_admin = on_node("cp1", "cat /etc/kubernetes/admin.conf");
    let keys =
        || on_node("cp1", "cd /etc/kubernetes/pki && sha256sum apiserver.key apiserver-kubelet-client.key");
    let old_keys = keys();
    user.run(&format!("rotate run --id whole --yes --image {IMAGE}")).exits(2).says("--kubeconfig-out");
    user.run(&format!("rotate run --id whole --image {IMAGE}")).exits(2).says("no terminal");
    assert!(user.run("rotate plan -o markdown").exits(0).stdout.contains("deployment/kube-system/coredns"));
    assert!(start_at_a_terminal(&user, "y").exits(2).stdout.contains("nothing was changed"));
    assert_eq!(kubectl("get namespace keelwatch-rotation --ignore-not-found"), "");
    assert_the_plan_names_the_residents(&user);
    assert!(start_at_a_terminal(&user, "yes").exits(0).stdout.contains("Type yes"));

    let run = |flags: &str| {
        rotate(
            &user,
            &format!("run --id whole --secrets --exclude {HELD_BACK} --max-parallel-workloads 3 {flags}"),
        )
        .ran()
    };
    let paused =
        run("--new-keys").exits(0).says("Stage 3 of 8, hosts-trust-both-cas: host 2 of ").result()["data"]
            .clone();
    let shown = user.run("rotate status").exits(0).stdout;
    assert!(
        !shown.contains("PASS") && shown.contains("--until hosts-update-certs --kubeconfig-out"),
        "{shown}"
    );
    clients.trust(&paused["bundle"]);
    for stage in ["hosts-update-certs", "hosts-trust-new-ca"] {
        let failure = run("--until complete").exits(1).result()["findings"][0]["message"].to_string();
        assert!(
            failure.contains(&format!("{stage} failed")) && failure.contains(KUBECONFIG_SECRET),
            "{failure}"
        );
        Residents::copy_admin_conf_to_the_secret();
    }
    run("--until complete").exits(0);
    clients.assert_none_failed();
    residents.assert_all_work(2);
    assert!(keys().lines().all(|key| !old_keys.contains(key)), "--new-keys kept a key");

    let left_behind = user.run("audit certs --secrets -o json --no-store").findings();
    assert_eq!(left_behind, [format!("warn certs.left-behind {KUBECONFIG_SECRET}")]);
    assert_eq!(fs::metadata(env::var("KUBECONFIG").unwrap()).unwrap().permissions().mode() & 0o777, 0o600);
    assert_nothing_is_left_of(&paused["from_sha256"], &user);
    assert_the_cluster_works_without(&old_admin);
    rotate(&user, "rollback").ran().exits(2).says("cannot be rolled back");
}

fn assert_the_plan_names_the_residents(user: &User) {
    let plan = user.run(&format!("rotate plan --hosts --secrets --image {IMAGE} -o json")).exits(0).result()
        ["data"]["plan"]
        .clone();
    let blockers = plan["blockers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| [&it["subject"], &it["blocks"]].map(|text| text.as_str().unwrap()));
    assert_eq!(
        Vec::from_iter(blockers),
        [
            [HELD_BACK, "hosts-update-certs"],
            [KUBECONFIG_SECRET, "hosts-update-certs"],
            [KUBECONFIG_SECRET, "hosts-trust-new-ca"]
        ]
    );
    let cp1 = plan["hosts"][0].to_string();
    assert!(
        cp1.contains("static pod kube-system/vip")
            && cp1.contains(&on_node("cp1", &format!("realpath {CA}"))),
        "{cp1}"
    );
}

fn start_at_a_terminal(user: &User, answer: &str) -> Ran {
    let keelwatch = env!("CARGO_BIN_EXE_keelwatch");
    let start = format!(
        "{keelwatch} rotate run --id whole --until start --image {IMAGE} --kubeconfig-out $KUBECONFIG"
    );
    user.command("sh").args(["-c", &format!("echo {answer} | script -qec '{start}' /dev/null")]).ran()
}
