//! On the lab's real cluster. ci/test runs these one at a time, under `ci/lab run`, with the image loaded.

mod adopt;
mod certs;
mod chart;
mod clock;
mod cloud_build;
mod faults;
mod gitops;
mod install;
mod mesh;
mod mesh_anchor;
mod network;
mod network_agents;
mod network_faults;
mod rotation;
mod rotation_plan;
mod soak;
mod stages;
mod starved_agent;
mod watch;

use std::{env, process::Command};

use keelwatch_testkit::process::{stdout_of, wait_for};

use crate::support::{User, source_root};

/// Where pods reach servers that a test starts.
const GATEWAY: &str = "10.77.0.1";
const IMAGE: &str = "lab.invalid/keelwatch:dev";
const SHELL_IMAGE: &str = "lab.invalid/shell:dev";

/// Refuses any cluster but the lab, since these tests change it.
fn admin() -> User {
    let server =
        stdout_of(Command::new("kubectl").args(["config", "view", "--minify", "-o", "jsonpath={..server}"]));
    assert_eq!(server, format!("https://{GATEWAY}:6443"), "run this under `ci/lab run`");
    User::with_kubeconfig(env::var_os("KUBECONFIG").unwrap())
}

/// `arguments` are split at spaces.
#[track_caller]
fn kubectl(arguments: &str) -> String {
    stdout_of(Command::new("kubectl").arg("--request-timeout=60s").args(arguments.split_whitespace()))
}

/// Runs a shell script on a node.
#[track_caller]
fn on_node(node: &str, script: &str) -> String {
    stdout_of(Command::new(source_root().join("ci/lab")).args(["node", node, "sh", "-ec", script]))
}

/// The admin's, acting as a user who has only the rights that a test gives.
fn kubeconfig_as(user: &str) -> String {
    kubectl("config view --raw")
        .replace("  user:\n    client", &format!("  user:\n    as: {user}\n    client"))
}

fn load_shell_image() {
    stdout_of(Command::new(source_root().join("ci/lab")).args(["image", SHELL_IMAGE, "/bin/busybox"]));
}

/// Those of a run that was killed before it reached them stay until their own deadline.
fn wait_until_no_job_is_left() {
    wait_for("the runs' Jobs to go", 400, || {
        kubectl("get jobs,daemonsets,pods,services -A -l keelwatch/run -o name").is_empty().then_some(())
    });
}
