//! Rotations that 0.1.0 began. `ci/long upgrade` builds that release, and loads its image.

use super::*;
use crate::support::signal;

const RELEASED_IMAGE: &str = "lab.invalid/keelwatch:0.1.0";
const PACE: &str = "--max-parallel 2 --max-parallel-workloads 2";

fn released_run(user: &User, arguments: &str) -> Command {
    let kubeconfig = env::var("KUBECONFIG").unwrap();
    let flags = format!("{PACE} --yes --image {RELEASED_IMAGE} --kubeconfig-out {kubeconfig} -o json");
    let mut command = user.command(&env::var("RELEASED_KEELWATCH").expect("run this with `ci/long upgrade`"));
    command.args(format!("rotate run {arguments} {flags}").split(' '));
    command
}

/// Returns the result's data.
fn pause_with_the_release(user: &User, clients: &Clients, id: &str) -> Value {
    let paused = released_run(user, &format!("--id {id}")).ran().exits(0).result()["data"].clone();
    assert_eq!(paused["state"], "updated-pods-trust-both-cas");
    clients.trust(&paused["bundle"]);
    paused
}

fn kill_the_release_during_a_step(user: &User, id: &str) {
    let runner = released_run(user, &format!("--id {id} --until complete")).spawn().unwrap();
    wait_until_a_step_runs_on("cp1");
    signal(&runner, "KILL");
    assert_eq!(runner.ran().code, None);
    assert_eq!(status(user)["state"], "updating-host-update-certs");
}

#[test]
#[ignore = "needs the lab"]
fn what_the_release_paused_or_was_killed_in_is_completed_or_rolled_back() {
    let user = admin();
    let clients = Clients::start();
    let complete = |id: &str, paused: &Value| {
        let end = rotate(&user, &format!("run --id {id} --until complete {PACE}")).ran().exits(0).result();
        assert_eq!(end["data"]["state"], "update-completed");
        assert_eq!(end["data"]["to_sha256"], paused["to_sha256"]);
        assert_nothing_is_left_of(&paused["from_sha256"], &user);
    };

    let paused = pause_with_the_release(&user, &clients, "paused");
    complete("paused", &paused);

    let paused = pause_with_the_release(&user, &clients, "killed");
    kill_the_release_during_a_step(&user, "killed");
    complete("killed", &paused);

    let ca_before = on_node("w1", &format!("cat {CA}"));
    let paused = pause_with_the_release(&user, &clients, "rolled-back");
    kill_the_release_during_a_step(&user, "rolled-back");
    rotate(&user, &format!("rollback {PACE}")).ran().exits(0);
    assert_eq!(on_node("w1", &format!("cat {CA}")), ca_before);
    assert_nothing_is_left_of(&paused["to_sha256"], &user);
    clients.assert_none_failed();
}
