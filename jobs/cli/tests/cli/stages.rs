//! `keelwatch stages` with local processes. Steps leave their traces in the file `log`.

use std::{fs, process::Child};

use keelwatch_testkit::{fake::Scenario, process::wait_for};
use serde_json::{Value, json};

use crate::{
    made_up::REPO,
    support::{Finish, User, signal, source_root},
};

pub const RUN: &str = "stages run plan.yaml -o json";

/// `./step WORDS` logs its words. It then fails if the file `fail-WORDS` exists, and waits while `hold-WORDS` does.
pub fn with_plan(user: User, stages: &str) -> User {
    let script = "echo \"$1\" >>log; echo \"working on $1\"; [ ! -e \"fail-$1\" ] || { echo 'disk on fire' >&2; exit 3; }
        for _ in $(seq 1200); do [ -e \"hold-$1\" ] || exit 0; sleep 0.1; done";
    user.write("step", script);
    user.write("plan.yaml", format!("name: demo\nstages:\n{stages}"));
    user
}

/// What has been logged since the last look.
pub fn log(user: &User) -> String {
    let text = fs::read_to_string(user.path("log")).unwrap_or_default();
    user.write("log", "");
    text.lines().collect::<Vec<_>>().join(", ")
}

pub fn start(user: &User, flags: &str) -> Child {
    user.keelwatch(&format!("{RUN} {flags}")).spawn().unwrap()
}

pub fn wait_for_journal(user: &User, is_ready: impl Fn(&Value) -> bool) {
    wait_for("the journal", 120, || {
        let json = fs::read(user.path(&format!("{REPO}/local/stages/latest.json"))).ok()?;
        is_ready(&serde_json::from_slice::<Value>(&json).ok()?["data"]).then_some(())
    });
}

#[test]
fn twelve_waiters_do_not_starve_the_slow_producer_that_they_need() {
    let plan = "
- {name: wait, withItems: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12], until: [test, -e, made], timeout: 3m}
- {name: produce, run: [sh, -c, 'sleep 15 && touch made']}";
    let users = [10, 1].map(|parallelism| (with_plan(User::new(), plan), parallelism));
    let runners =
        users.each_ref().map(|(user, parallelism)| start(user, &format!("--parallelism {parallelism}")));
    for (runner, (user, parallelism)) in runners.into_iter().zip(&users) {
        let data = runner.ran().exits(0).result()["data"].take();
        assert_eq!((&data["state"], &data["parallelism"]), (&json!("succeeded"), &json!(parallelism)));

        let times: Vec<i64> =
            user.git(REPO, "log --reverse --format=%ct").lines().map(|time| time.parse().unwrap()).collect();
        assert!(
            times.len() > 2 && times[..times.len() - 1].windows(2).all(|pair| pair[1] - pair[0] >= 5),
            "{times:?}"
        );
    }
}

#[test]
fn a_failure_holds_back_its_dependents_and_the_same_command_retries_only_what_failed() {
    let user = with_plan(
        User::new(),
        "
- {name: hosts, withItems: [a, b, c], parallelism: 1, run: [sh, step, '{{item}}'], retries: 1, backoff: 10ms}
- {name: after, depends: [hosts], run: [sh, step, after]}
- {name: report, always: true, run: [sh, step, report]}",
    );
    user.write("fail-b", "");
    let ran = user
        .run(&format!("{RUN} --fail-on never"))
        .exits(1)
        .says("hosts/b failed, and its output ended with")
        .says("  disk on fire");
    assert_eq!(
        (ran.findings(), log(&user)),
        (vec!["fail stages.failed stage/demo/hosts".to_owned()], "a, b, b, report".to_owned())
    );
    assert_eq!(
        ran.result()["findings"][0]["message"],
        "hosts/b failed after 2 tries: it exited with code 3. Not started: after"
    );
    assert!(!user.git(REPO, "log -p").contains("disk on fire"));

    let comment = user.run("comment --dry-run").exits(0).stdout;
    assert!(
        comment.contains("```mermaid\nflowchart TD\n  s0[\"hosts<br>failed\"]")
            && comment.contains("s1 -.-> s2"),
        "{comment}"
    );
    user.run("report").exits(0);
    assert!(["graph", "timeline"].iter().all(|chart| {
        user.read(&format!("keelwatch-report/clusters/local/stages-{chart}.svg")).contains("hosts")
    }));

    fs::remove_file(user.path("fail-b")).unwrap();
    assert_eq!(
        (user.run(RUN).exits(0).result()["run"].take(), log(&user)),
        (json!("demo-1"), "b, c, after, report".to_owned())
    );
    assert_eq!(
        (user.run(&format!("{RUN} --run-id demo-1")).exits(0).findings().len(), log(&user)),
        (0, String::new())
    );
    assert_eq!(
        (user.run(RUN).exits(0).result()["run"].take(), log(&user)),
        (json!("demo-2"), "a, b, c, after, report".to_owned())
    );
    user.run("report --fail-on unknown").exits(0);
}

#[test]
fn a_runner_that_is_stopped_or_killed_is_taken_over_and_a_second_one_is_refused() {
    for name in ["TERM", "HUP", "KILL"] {
        let user = with_plan(
            User::new(),
            "- {name: s, withItems: [a, b, c], parallelism: 1, run: [sh, step, '{{item}}']}",
        );
        user.write("hold-b", "");
        let runner = start(&user, "--run-id r");
        wait_for_journal(&user, |data| data["steps"][1]["state"] == "running");
        user.run(&format!("{RUN} --run-id r")).exits(2).says("another runner");
        signal(&runner, name);
        let stopped = runner.ran();
        if name != "KILL" {
            assert_eq!(
                stopped.exits(2).says(&format!("stopped by SIG{name}")).findings(),
                ["unknown stages.unfinished plan/demo"]
            );
        }
        fs::remove_file(user.path("hold-b")).unwrap();
        user.run(&format!("{RUN} --run-id r")).exits(0);
        assert_eq!(log(&user), "a, b, b, c");
    }
}

#[test]
fn a_runner_on_another_machine_takes_the_journal_and_the_first_one_stops() {
    let user = with_plan(User::new(), "- {name: s, run: [sh, step, a]}");
    user.write("hold-a", "");
    let first = start(&user, "");
    wait_for_journal(&user, |data| data["steps"][0]["state"] == "running");
    user.write("elsewhere/tmp", "");
    user.write("fail-a", "");
    user.keelwatch(RUN).env("TMPDIR", user.path("elsewhere")).ran().exits(1);
    fs::remove_file(user.path("hold-a")).unwrap();
    first.ran().exits(2).says("another runner has written the journal");
}

#[test]
fn an_approval_comes_from_the_flag_alone_and_an_undo_goes_backwards() {
    let user = with_plan(User::new(), "
- {name: make, withItems: [a, b], parallelism: 1, run: [sh, step, '{{item}}'], undo: [sh, step, 'undo {{item}}']}
- {name: go-ahead, depends: [make], approval: true}
- {name: use, depends: [go-ahead], run: [sh, step, use], undo: [sh, step, undo use]}");
    let state = |flags: &str, code| {
        (user.run(&format!("{RUN} {flags}")).exits(code).result()["data"]["state"].take(), log(&user))
    };
    user.run(&format!("{RUN} --undo")).exits(2).says("no journal");
    assert_eq!(state("", 0), (json!("waiting"), "a, b".to_owned()));
    let [journal] = user.stored_runs(REPO, "main").try_into().unwrap();
    user.commit(&journal, &user.read(&format!("{REPO}/{journal}")).replace("\"waiting\"", "\"succeeded\""));
    assert_eq!(state("--run-id demo-1", 0), (json!("waiting"), String::new()));
    user.run(&format!("{RUN} --approve go-ahaed")).exits(2).says("did you mean `go-ahead`?");
    assert_eq!(state("--approve go-ahead", 0), (json!("succeeded"), "use".to_owned()));

    user.write("fail-undo b", "");
    assert_eq!(state("--undo", 1), (json!("failed"), "undo use, undo b".to_owned()));
    fs::remove_file(user.path("fail-undo b")).unwrap();
    assert_eq!(state("--undo", 0), (json!("undone"), "undo b, undo a".to_owned()));
    assert_eq!(state("--undo", 0), (json!("undone"), String::new()));
    assert_eq!(state("--run-id demo-1", 0), (json!("waiting"), "a, b".to_owned()));
}

#[test]
fn a_changed_plan_or_a_damaged_journal_runs_nothing_unasked() {
    let plan = |items, second| {
        format!(
            "- {{name: one, withItems: {items}, run: [sh, step, '{{{{item}}}}']}}\n- {{name: two, depends: [one], run: {second}}}"
        )
    };
    let user = with_plan(User::new(), &plan("[a]", "[./no such program]"));
    user.run(RUN).exits(1).says("no shell splits it");
    let user = with_plan(user, &plan("[a, b]", "[sh, step, two]"));
    user.run(RUN).exits(2).says("`one` has changed, `two` has changed");
    user.run(&format!("{RUN} --accept-changed-plan")).exits(0);
    assert_eq!(log(&user), "a, b, two");

    user.commit(&user.stored_runs(REPO, "main")[0], "{");
    user.run(&format!("{RUN} --run-id demo-1")).exits(2).says("cannot continue from the journal");
    user.write("full/file", "");
    user.run(&format!("{RUN} --results full")).exits(2);
    assert_eq!(log(&user), "");
}

#[test]
fn a_deadline_ends_the_step_with_all_that_it_started_and_names_the_holders() {
    let user = with_plan(
        User::new(),
        "
- {name: hog, run: [sh, -c, '(trap \"\" TERM; sleep 300) & echo $! >pid; wait'], timeout: 3s}
- {name: boot, run: [sh, step, boot], timeout: 1s}",
    );
    let result = user.run(&format!("{RUN} --parallelism 1")).exits(1).result();
    let messages = Vec::from_iter(
        result["findings"].as_array().unwrap().iter().map(|finding| finding["message"].as_str().unwrap()),
    );
    assert_eq!(
        messages,
        [
            "boot passed its deadline of 1 s: boot waited for a slot. Slots held: 1 of 1, by hog",
            "hog passed its deadline of 3 s: hog had not finished. Slots held: 1 of 1, by hog",
        ]
    );
    let is_gone = || {
        fs::read_to_string(format!("/proc/{}/stat", user.read("pid").trim()))
            .map_or(true, |stat| stat.contains(") Z"))
    };
    wait_for("the step's child to end", 30, || is_gone().then_some(()));
}

#[test]
fn items_come_from_nodes_or_from_output_and_stay_text() {
    let cluster = Scenario::with_offsets(&[0, 0]).start();
    let user = with_plan(
        User::of(&cluster),
        r#"
- {name: nodes, withNodes: '', run: [sh, step, '{{run}} {{item}}']}
- {name: list, depends: [nodes], run: [sh, -c, 'echo looking; echo "$LIST"'], env: {LIST: '[{"x": "$(touch hacked); *"}, {"x": 2}]'}}
- {name: each, withParam: list, run: [sh, step, '{{item.x}}']}"#,
    );
    assert_eq!(user.run(&format!("{RUN} --parallelism 1")).exits(0).result()["cluster"], "fake");
    assert_eq!(log(&user), "demo-1 n1, demo-1 n2, $(touch hacked); *, 2");
}

#[test]
fn a_plan_reads_the_same_however_it_was_saved_and_the_examples_are_valid() {
    let user = User::new();
    let schema: Value = serde_json::from_str(&user.run("stages schema").exits(0).stdout).unwrap();
    assert_eq!(
        schema,
        serde_json::from_str::<Value>(include_str!("../../../../manifests/schemas/plan.schema.json"))
            .unwrap()
    );
    for file in fs::read_dir(source_root().join("manifests/plans")).unwrap() {
        let clean = fs::read_to_string(file.unwrap().path()).unwrap();
        let [first, second] =
            [format!("\u{feff}\r\n{}", clean.trim_end().replace('\n', "\r\n")), clean].map(|text| {
                user.write("plan.yaml", text);
                [
                    user.run("stages graph plan.yaml").exits(0).stdout,
                    user.run("stages argo plan.yaml --image i").exits(0).stdout,
                ]
            });
        assert!(
            first == second
                && first[0].starts_with("flowchart TD\n  s0[")
                && first[1].contains("\"kind\": \"Workflow\"")
        );
    }
    user.write("plan.yaml", "name: p\nstages:\n- {name: a, run: [touch, ran]}\n- {name: b, depends: [b]}\n");
    user.run(RUN).exits(2).says("plan.yaml:4:22: these stages depend on each other in a cycle: b -> b");
    assert!(!user.path("ran").exists() && !user.path(REPO).exists());
}
