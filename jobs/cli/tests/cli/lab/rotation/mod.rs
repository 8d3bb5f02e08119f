//! Rotations and the rescue. These change the lab's credentials, so they run after all others, and each module by itself.

mod clients;
mod leaves;
mod rescue;
mod residents;
mod rollbacks;
mod signers;
mod through_helmfile;
mod upgrade;
mod whole;
mod with_trouble;

use std::{env, fs, process::Command, thread, time::Duration};

use keelwatch_testkit::process::{stdout_of, wait_for};
use serde_json::{Value, json};

use self::{
    clients::Clients,
    residents::{HELD_BACK, KUBECONFIG_SECRET, Residents},
};
use super::{GATEWAY, IMAGE, SHELL_IMAGE, admin, kubectl, load_shell_image, on_node};
use crate::support::{Finish, NONE, Ran, User};

const CA: &str = "/etc/kubernetes/pki/ca.crt";
const RUNNER: &str = "-n keelwatch -l app.kubernetes.io/component=rotation";
/// The flags that get a rotation past the residents which only their owners can update.
const PAST_RESIDENTS: &str = "--secrets --exclude=statefulset/residents/vault,secret/residents/kubeconfig";

/// The lab's own kubeconfig is both the input and the output.
fn rotate(user: &User, arguments: &str) -> Command {
    let kubeconfig = env::var("KUBECONFIG").unwrap();
    user.keelwatch(&format!("rotate {arguments} --yes --image {IMAGE} --kubeconfig-out {kubeconfig} -o json"))
}

fn status(user: &User) -> Value {
    user.run("rotate status -o json").exits(0).result()["data"].clone()
}

/// As a new machine would, through cluster-info.
fn rejoin(node: &str) {
    on_node(node, "rm /var/lib/kubelet/config.yaml; pkill -x kubelet; sleep 2; kubeadm reset --force");
    kubectl(&format!("delete node {node}"));
    on_node(
        node,
        &format!(
            "{} --ignore-preflight-errors=all",
            on_node("cp1", "kubeadm token create --print-join-command")
        ),
    );
    kubectl(&format!("wait --for=create node/{node} --timeout=60s"));
    kubectl(&format!("wait --for=condition=Ready node/{node} --timeout=60s"));
}

/// By the audit, and by looking. `gone` is the SHA-256 of the CA that was dropped.
#[track_caller]
fn assert_nothing_is_left_of(gone: &Value, user: &User) {
    let audit = user.run(&format!("audit certs --hosts --image {IMAGE} -o json --no-store")).exits(0);
    assert!(!audit.stdout.contains(gone.as_str().unwrap()));
    assert_eq!(audit.findings(), NONE);
    assert_eq!(
        kubectl(
            "-n keelwatch-rotation get secrets,leases -o name --field-selector metadata.name=keelwatch-rotation"
        ),
        ""
    );
    for node in kubectl("get nodes -o jsonpath={.items[*].metadata.name}").split(' ') {
        assert_eq!(
            on_node(node, "find /var/lib/keelwatch /etc/kubernetes -mindepth 1 -path '*keelwatch*'"),
            ""
        );
    }
}

/// `old_admin` is a copy of admin.conf from before.
fn assert_the_cluster_works_without(old_admin: &str) {
    let user = admin();
    user.write("old.conf", old_admin);
    user.write("ca.pem", on_node("cp1", &format!("cat {CA}")));
    let refused = user
        .command("kubectl")
        .args("--kubeconfig old.conf --certificate-authority ca.pem get nodes".split(' '))
        .ran();
    assert!(refused.stderr.contains("must be logged in"), "{refused:?}");

    on_node("cp1", "kubeadm certs renew all && kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes");
    let audit = || user.run(&format!("audit certs --hosts --image {IMAGE} -o json --no-store")).findings();
    let stale = ["kube-controller-manager", "kube-scheduler", "kube-system/vip"]
        .map(|name| format!("warn certs.stale-process node/cp1/process/{name}"));
    // The API server takes a moment to serve the new certificate.
    wait_for("the audit to name the processes that were not restarted", 60, || {
        (audit() == stale).then_some(())
    });
    on_node("cp1", "pkill -f '^(kube-controller-manager|kube-scheduler|kubectl .* proxy)'; pkill -x kubelet");
    wait_for("the audit to pass", 120, || audit().is_empty().then_some(()));
    assert_a_node_joins_and_a_job_runs();
}

fn assert_a_node_joins_and_a_job_runs() {
    rejoin("w2");
    assert_a_job_runs();
}

/// It needs the controller manager, the scheduler, and the API server's way to a kubelet.
fn assert_a_job_runs() {
    let user = admin();
    load_shell_image();
    kubectl(&format!("create job afterwards --image {SHELL_IMAGE} -- busybox echo it-works"));
    kubectl("wait --for=condition=Complete job/afterwards --timeout=60s");
    // The API server closes its connections to kubelets when it first sees the certificate that kubeadm renewed.
    let log = wait_for("the Job's log", 20, || {
        Some(user.command("kubectl").args(["logs", "job/afterwards"]).ran()).filter(|ran| ran.code == Some(0))
    });
    assert_eq!(log.stdout.trim(), "it-works");
    kubectl("delete job afterwards");
}

fn control_plane() -> Vec<String> {
    let names =
        kubectl("get nodes -l node-role.kubernetes.io/control-plane -o jsonpath={.items[*].metadata.name}");
    names.split(' ').map(str::to_owned).collect()
}

/// Kills the runner while a step runs on `node`, and runs the same command again.
fn killed_and_resumed(user: &User, arguments: &str, node: &str) -> Ran {
    let mut runner = rotate(user, arguments).spawn().unwrap();
    wait_for("a step on a host", 400, || {
        thread::sleep(Duration::from_millis(500));
        let record = on_node(
            "cp1",
            "kubectl --kubeconfig /etc/kubernetes/admin.conf -n keelwatch-rotation get configmap keelwatch-rotation -o yaml || true",
        );
        record.contains("state: updating-host").then_some(())
    });
    wait_until_a_step_runs_on(node);
    runner.kill().unwrap();
    runner.wait().unwrap();
    wait_for("the API", 120, || {
        (user.command("kubectl").args(["get", "--raw", "/readyz"]).ran().code == Some(0)).then_some(())
    });
    rotate(user, arguments).ran()
}

/// kubeadm must still understand its files.
fn assert_kubeadm_can_carry_on() {
    let expiry = on_node("cp1", "kubeadm certs check-expiration");
    assert!(
        !expiry.contains("MISSING") && !expiry.contains("invalid") && !expiry.contains(" yes"),
        "{expiry}"
    );
    on_node("cp1", "kubeadm certs renew all && kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes");
    on_node(
        "cp1",
        "pkill -f '^(kube-controller-manager|kube-scheduler|kubectl .* proxy)' || true; pkill -x kubelet",
    );
    assert_a_node_joins_and_a_job_runs();
}

fn wait_until_a_step_runs_on(node: &str) {
    let is_at_work = || on_node(node, "pgrep -f '^keelwatch on-node rotate' || true");
    wait_for("a step on the host", 300, || (!is_at_work().is_empty()).then_some(()));
}

/// Whether it succeeded, and the logs of its pods. It is asked through cp1's admin.conf, which always works.
fn wait_for_the_job() -> (bool, String) {
    let ask = |what: &str| {
        on_node(
            "cp1",
            &format!("kubectl --kubeconfig /etc/kubernetes/admin.conf {what} {RUNNER} 2>&1 || true"),
        )
    };
    let ended = wait_for("the rotation's Job to end", 600, || {
        thread::sleep(Duration::from_secs(1));
        Some(ask("get jobs -o 'jsonpath={..conditions[*].type}'"))
            .filter(|types| types.contains("Complete") || types.contains("Failed"))
    });
    fs::write(env::var("KUBECONFIG").unwrap(), on_node("cp1", "cat /etc/kubernetes/admin.conf")).unwrap();
    (ended.contains("Complete"), ask("logs --tail=-1"))
}
