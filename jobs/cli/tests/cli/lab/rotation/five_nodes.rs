use std::os::unix::fs::PermissionsExt;

use keelwatch_testkit::openssl::{EC, OpenSsl};
use serde_json::json;

use super::*;

#[test]
#[ignore = "needs the lab"]
fn a_whole_rotation_fails_no_request() {
    let user = admin();
    let client = Client::start();
    let old_admin = on_node("cp1", "cat /etc/kubernetes/admin.conf");
    user.run(&format!("rotate run --id whole --yes --image {IMAGE}")).exits(2).says("--kubeconfig-out");
    user.run(&format!("rotate run --id whole --image {IMAGE}")).exits(2).says("no terminal");
    assert!(user.run("rotate plan -o markdown").exits(0).stdout.contains("deployment/kube-system/coredns"));
    assert!(start_at_a_terminal(&user, "y").exits(2).stdout.contains("nothing was changed"));
    assert_eq!(kubectl("get namespace keelwatch-rotation --ignore-not-found"), "");
    assert!(start_at_a_terminal(&user, "yes").exits(0).stdout.contains("Type yes"));

    let paused = rotate(&user, "run --id whole").ran().exits(0).result()["data"].clone();
    client.trust(&paused["bundle"]);
    rotate(&user, "run --id whole --until complete").ran().exits(0);
    client.assert_none_failed();

    assert_eq!(fs::metadata(env::var("KUBECONFIG").unwrap()).unwrap().permissions().mode() & 0o777, 0o600);
    assert_nothing_is_left_of(&paused["from_sha256"], &user);
    assert_the_cluster_works_without(&old_admin);
    rotate(&user, "rollback").ran().exits(2).says("cannot be rolled back");
}

fn start_at_a_terminal(user: &User, answer: &str) -> Ran {
    let keelwatch = env!("CARGO_BIN_EXE_keelwatch");
    let start = format!(
        "{keelwatch} rotate run --id whole --until start --image {IMAGE} --kubeconfig-out $KUBECONFIG"
    );
    user.command("sh").args(["-c", &format!("echo {answer} | script -qec '{start}' /dev/null")]).ran()
}

fn apply_workloads(user: &User) {
    let pod = |name: &str| {
        let container = json!({"name": "c", "image": SHELL_IMAGE, "args": ["sleep", "9999"]});
        json!({"metadata": {"name": name, "labels": {"app": name, "tier": "db"}}, "spec": {"terminationGracePeriodSeconds": 0, "nodeName": "w1", "containers": [container]}})
    };
    let set = |name: &str, strategy: &str| {
        let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": name}}, "updateStrategy": {"type": strategy}, "template": pod(name)});
        json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": spec})
    };
    let budget = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "db"}, "spec": {"minAvailable": 3, "selector": {"matchLabels": {"tier": "db"}}}});
    let bare = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare", "labels": {"app": "bare"}}, "spec": pod("bare")["spec"]});
    user.write(
        "apps.json",
        [set("one", "RollingUpdate"), set("two", "OnDelete"), budget, bare]
            .map(|object| object.to_string())
            .join("\n"),
    );
    kubectl(&format!("apply -f {}", user.path("apps.json").display()));
}

#[test]
#[ignore = "needs the lab"]
fn then_one_that_is_aborted_restored_and_restarted_while_a_node_joins() {
    let user = admin();
    let ssl = OpenSsl::new();
    load_shell_image();
    apply_workloads(&user);
    rotate(&user, "run --id first --until new-ca").ran().exits(0);
    let closed = (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(6)).strftime("%H:00-%H:01");
    rotate(&user, &format!("run --id first --window {closed}")).ran().exits(0).says("outside the window");

    let before = on_node("w1", &format!("cat {CA} /etc/kubernetes/kubelet.conf"));
    rotate(&user, "run --id first --host w1").ran().exits(0).says("has yet to be done on cp1, cp2, cp3, w2");
    assert!(on_node("w1", "/var/lib/keelwatch/keelwatch rotate restore").contains("Restarted: kubelet"));
    assert_eq!(on_node("w1", &format!("cat {CA} /etc/kubernetes/kubelet.conf")), before);

    let runner = rotate(&user, "run --id first").spawn().unwrap();
    wait_for("a second host to be done", 120, || {
        (status(&user).to_string().matches("updated-host").count() > 1).then_some(())
    });
    rotate(&user, "run --id other").ran().exits(2).says("another rotation, first");
    let aborted = user.run("rotate abort -o json").exits(0).result()["data"].clone();
    runner.ran().exits(0).says("abort");
    assert_eq!(aborted["state"], "update-aborted");
    let audit = user.run(&format!("audit certs --hosts --image {IMAGE} -o json")).exits(0);
    assert_eq!(audit.findings(), ["warn certs.rotation-incomplete cluster"]);

    ssl.ca("ca", "/O=example/CN=root", 900, EC);
    ssl.write("ca.pem", ssl.text("ca.crt") + &ssl.text("ca.key"));
    let second = |flags: &str| {
        rotate(
            &user,
            &format!(
                "run --id second --ca-file {} --max-parallel 2 --max-parallel-workloads 4 {flags}",
                ssl.path("ca.pem").display()
            ),
        )
        .ran()
    };
    assert_eq!(
        second("").exits(0).findings(),
        ["warn rotation.blocked cluster", "info rotation.unfinished cluster"]
    );
    second("--until complete").exits(1).says("pod/default/bare (nothing owns it)");

    rejoin("w2");
    second("--until complete --exclude-label app=bare").exits(1).says("have joined");
    second("--until complete --exclude-label app=bare").exits(0);
    for dropped in ["from_sha256", "to_sha256"] {
        assert_nothing_is_left_of(&aborted[dropped], &user);
    }
    assert_eq!(on_node("w2", &format!("cat {CA}")), ssl.text("ca.crt").trim());
    for pod in ["one-0", "one-1", "two-0", "two-1"] {
        assert_eq!(
            kubectl(&format!("exec {pod} -- cat /var/run/secrets/kubernetes.io/serviceaccount/ca.crt")),
            ssl.text("ca.crt").trim()
        );
    }
    let ages = kubectl("get pods --sort-by .metadata.creationTimestamp -o name");
    assert!(
        ages.starts_with("pod/bare") && !kubectl("get statefulsets -o yaml").contains("restartedAt"),
        "they were to be evicted: {ages}"
    );
}
