//! A rotation that meets with trouble. It needs three control-plane nodes.

use keelwatch_testkit::openssl::{EC, OpenSsl};

use super::*;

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
fn one_that_is_aborted_restored_and_restarted_while_a_node_joins() {
    let user = admin();
    let ssl = OpenSsl::new();
    load_shell_image();
    apply_workloads(&user);
    let residents = Residents::move_in(15);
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
    assert_eq!(status(&user)["progress"]["activity"], "running");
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
                "run --id second --ca-file {} --max-parallel 2 --max-parallel-workloads 4 {PAST_RESIDENTS} {flags}",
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
    second("--until complete --exclude-label app=bare").exits(0).says("have joined");
    residents.assert_all_work(2);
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
