//! The checks that come before a rotation. They leave the lab's CA as it is.

use keelwatch_testkit::{kubelet::SimulatedNode, process::wait_for};

use super::{IMAGE, SHELL_IMAGE, admin, kubectl, load_shell_image, on_node};
use crate::support::Ran;

fn plan_with_hosts() -> Ran {
    let ran = admin()
        .run(&format!("rotate plan --hosts --image {IMAGE} -n rotation-plan --exclude-label run -o json"));
    kubectl("delete namespace rotation-plan --timeout=90s");
    ran
}

fn wait_for_the_kubelet_on(node: &str) {
    let answer = || on_node(node, "curl -s -m 2 --noproxy '*' 127.0.0.1:10248/healthz || true");
    wait_for("the kubelet", 60, || (answer() == "ok").then_some(()));
    kubectl(&format!("wait --for=condition=Ready node/{node} --timeout=60s"));
}

#[test]
#[ignore = "needs the lab"]
fn a_waived_finding_does_not_fail_the_preflight_and_a_subject_that_openssl_confuses_is_refused() {
    let user = admin();
    let _fast = SimulatedNode::join("fast", 3_600_000);
    kubectl(
        r#"patch node fast --subresource status -p {"status":{"conditions":[{"type":"Ready","status":"True"}]}}"#,
    );
    let plan =
        |flags: &str| user.run(&format!("rotate plan --exclude-namespace kube-system -o json {flags}"));
    assert!(plan("").exits(1).stdout.contains("clock.node-skew node/fast"));
    user.write(
        "waivers.yaml",
        "waivers: [{code: clock.*, subject: node/fast, reason: known, expires: 2099-01-01}]",
    );
    plan("--config waivers.yaml").exits(0);
    plan("--subject CN=kubernetes").exits(2).says("no Subject Key Identifier");
}

#[test]
#[ignore = "needs the lab"]
fn a_node_at_its_pod_limit_is_read_all_the_same() {
    load_shell_image();
    let placement = r#"{"spec":{"nodeName":"w2","terminationGracePeriodSeconds":0}}"#;
    kubectl(&format!("run filler --image {SHELL_IMAGE} --overrides {placement} -- sleep 999"));
    kubectl("wait --for=condition=Ready pod/filler --timeout=60s");
    let pods =
        kubectl("get pods -A -o name --field-selector spec.nodeName=w2,status.phase=Running").lines().count();
    let set_limit = |limit: usize| {
        let config = "/var/lib/kubelet/config.yaml";
        on_node(
            "w2",
            &format!(
                "sed -i /^maxPods:/d {config}; echo maxPods: {limit} >>{config}; systemctl restart kubelet"
            ),
        );
        kubectl(&format!("wait --for=jsonpath={{.status.allocatable.pods}}={limit} node/w2 --timeout=60s"));
        wait_for_the_kubelet_on("w2");
    };
    set_limit(pods);
    let plan = plan_with_hosts();
    set_limit(110);
    let left = kubectl("delete pod filler --ignore-not-found");
    assert!(
        plan.stdout.contains("super-admin.conf") && !plan.stdout.contains("add --hosts") && left.is_empty(),
        "{plan:?}"
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_kubelet_that_nothing_would_restart_is_refused() {
    let units = "/etc/systemd/system";
    let as_a_one_off = r#"s|^ExecStart=(.*)|ExecStart=/bin/sh -c "\1; true"|; /^Restart=/d"#;
    on_node("w2", &format!("sed -E '{as_a_one_off}' {units}/kubelet.service >{units}/one-off.service"));
    on_node("w2", "systemctl daemon-reload; systemctl stop kubelet; systemctl start one-off");
    wait_for_the_kubelet_on("w2");
    let plan = plan_with_hosts();
    on_node("w2", "systemctl stop one-off; systemctl start kubelet");
    wait_for_the_kubelet_on("w2");
    plan.exits(2).says("w2: nothing would restart the kubelet");
}
