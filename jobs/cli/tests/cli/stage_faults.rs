//! Steps and runners that misbehave.

use std::{fs, io::Read, process::Stdio};

use keelwatch_testkit::process::wait_for;
use serde_json::json;

use crate::{
    made_up::REPO,
    stages::{RUN, log, start, wait_for_journal, with_plan},
    support::{Finish, User, signal},
};

#[test]
fn endless_output_and_a_log_that_nobody_reads_delay_no_deadline() {
    let plan = "- {name: loud, run: [yes], timeout: 3s}\n- {name: slow, run: [sh, -c, 'sleep 20; touch finished'], timeout: 2s}";
    let user = with_plan(User::new(), plan);
    // Nothing reads stderr until the run is on record.
    let mut runner = start(&user, "");
    wait_for_journal(&user, |data| data["state"] == "failed");
    let mut logged = String::new();
    runner.stderr.take().unwrap().read_to_string(&mut logged).unwrap();
    assert!(logged.len() < 1 << 20 && logged.contains("lines cut from the log"), "{} bytes", logged.len());
    assert_eq!(
        runner.ran().exits(1).findings(),
        ["fail stages.deadline stage/demo/loud", "fail stages.deadline stage/demo/slow"]
    );
    assert!(!user.path("finished").exists());
}

#[test]
fn an_undo_says_what_it_does_not_know_and_what_it_cannot_take_back() {
    let plan = "- {name: bare, run: [sh, step, bare]}
- {name: s, depends: [bare], withItems: [a, b, c], parallelism: 1, run: [sh, step, '{{item}}'], undo: [sh, step, 'undo {{item}}']}";
    let user = with_plan(User::new(), plan);
    user.write("hold-c", "");
    let runner = start(&user, "");
    wait_for("the last step", 60, || {
        fs::read_to_string(user.path("log")).ok().filter(|log| log.contains('c'))
    });
    signal(&runner, "KILL");
    runner.ran();
    fs::remove_file(user.path("hold-c")).unwrap();
    user.run(&format!("{RUN} --undo")).exits(2).says("not known which steps of");

    user.run(RUN).exits(0);
    log(&user);
    let undone =
        user.run(&format!("{RUN} --undo")).exits(0).says("Undo of bare: there is nothing to undo it with");
    assert_eq!(
        (undone.findings(), log(&user).as_str()),
        (vec!["warn stages.no-undo stage/demo/bare".to_owned()], "undo c, undo b, undo a")
    );
}

#[test]
fn under_nohup_a_hangup_stops_nothing() {
    let user = with_plan(User::new(), "- {name: s, run: [sh, step, a]}");
    user.write("hold-a", "");
    let mut nohup = user.command("nohup");
    let runner = nohup
        .arg(env!("CARGO_BIN_EXE_keelwatch"))
        .args(RUN.split(' '))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    wait_for("the step", 60, || user.path("log").exists().then_some(()));
    signal(&runner, "HUP");
    wait_for_journal(&user, |data| data["steps"][0]["state"] == "running");
    fs::remove_file(user.path("hold-a")).unwrap();
    runner.ran().exits(0);
}

#[test]
fn a_list_that_would_not_fit_in_the_journal_is_refused_before_any_step_of_it() {
    let each = |number| format!("- {{name: s{number}, withParam: list, run: [sh, step, '{{{{item}}}}']}}\n");
    let user = with_plan(
        User::new(),
        &format!("- {{name: list, run: [cat, items]}}\n{}", String::from_iter((1..=4).map(each))),
    );
    user.write("items", json!(Vec::from_iter(0..50_000)).to_string());
    let ran = user.run(RUN).exits(1).prints("split the list between runs");
    assert_eq!((ran.findings().len(), log(&user).as_str()), (4, ""));
}

#[test]
fn a_daemon_survives_its_step_unless_it_holds_the_steps_output() {
    let daemon = |name: &str, redirection: &str| {
        format!("- {{name: {name}, run: [sh, -c, '(sleep 4; echo x; touch {name}) {redirection} &']}}\n")
    };
    let user = with_plan(User::new(), &(daemon("holding", "") + &daemon("detached", ">/dev/null 2>&1")));
    assert_eq!(
        user.run(RUN).exits(1).prints("that process was ended").findings(),
        ["fail stages.failed stage/demo/holding"]
    );
    wait_for("the daemon", 60, || user.path("detached").exists().then_some(()));
    assert!(!user.path("holding").exists());
}

#[test]
#[ignore = "needs faketime"]
fn a_failed_plan_counts_until_it_is_dismissed_whatever_runs_after_it() {
    let user = with_plan(User::new(), "- {name: s, run: ['false']}");
    user.keelwatch_at("-30d", RUN).ran().exits(1);
    user.write("other.yaml", "{name: other, stages: [{name: s, run: ['true']}]}");
    user.run("stages run other.yaml").exits(0);
    user.run("report --fail-on fail").exits(1).prints("stage/demo/s");
    user.run("stages dismiss other-1 --reason x").exits(2).says("nothing to dismiss");
    user.run("stages dismiss demo-1 --reason obsolete").exits(0);
    user.run("report --fail-on unknown").exits(0);
    assert!(user.git(REPO, "show").contains("obsolete"));
    assert_eq!(user.run(RUN).exits(1).result()["run"], "demo-2");
}
