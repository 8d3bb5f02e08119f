//! `diff`, baselines, waivers and `results prune`.

use keelwatch_results::{Baseline, Run, testing::finding};
use keelwatch_testkit::fake::Scenario;
use serde_json::Value;

use crate::{
    made_up::{REPO, SKEW, clock, sweep},
    support::{Ran, User},
};

const AUDIT: &str = "audit clock --quick -o json";

fn changes(ran: Ran) -> Vec<String> {
    let line = |change: &Value| ["change", "subject"].map(|key| change[key].as_str().unwrap()).join(" ");
    serde_json::from_str::<Vec<Value>>(&ran.stdout).unwrap().iter().map(line).collect()
}

#[test]
fn a_diff_takes_runs_revisions_files_and_the_baseline() {
    let user = User::new();
    let first = clock(9, &["warn clock.node-skew node/w1", "warn clock.step node/w2"]);
    let second = clock(5, &[SKEW]);
    user.store(&[first.clone(), sweep(9, 2, &[], &["warn network.loss node/n1"])]);
    user.git(REPO, "tag before");
    user.store(std::slice::from_ref(&second));
    user.save("first.json", std::slice::from_ref(&first));
    let diff = |sides: &str| changes(user.run(&format!("diff -o json {sides}")).exits(0));

    let of_the_clock = ["worse node/w1", "resolved node/w2"];
    for sides in [&format!("{} {}", first.run, second.run), "first.json", &first.path()] {
        assert_eq!(diff(sides)[..2], of_the_clock, "{sides}");
    }
    for sides in ["HEAD~1", "before main", "HEAD^ HEAD"] {
        assert_eq!(diff(sides), ["worse node/w1", "resolved node/w2", "unchanged node/n1"], "{sides}");
    }
    assert_eq!(diff("first.json"), of_the_clock);
    assert_eq!(diff(""), ["new node/n1", "worse node/w1", "resolved node/w2"]);
    assert_eq!(diff("baseline"), ["new node/w1", "new node/n1"]);

    assert!(user.run("diff before --fail-on new").exits(1).stdout.contains("warn → fail"));
    user.run("diff HEAD --fail-on new").exits(0);
    user.run("diff nowhere").exits(2).says("\"nowhere\" is not a file, a run, or a branch");
    user.write("cut.json", "[{\"schema\": 1,\n");
    user.run("diff cut.json").exits(2).says("cut.json: it is damaged").says("line 2");
}

#[test]
fn fail_on_new_counts_only_what_the_baseline_lacks_or_has_as_less_severe() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let user = User::of(&cluster);
    let gate = format!("{AUDIT} --fail-on new");
    user.write("before.json", user.run(&gate).exits(1).stdout);
    user.run(&format!("{gate} --baseline before.json")).exits(0);
    user.run(&format!("{gate} --baseline HEAD~1 --no-store")).exits(0);

    for (accepted, code) in [("warn", 1), ("fail", 0)] {
        let baseline = Baseline::of([&finding(&format!("{accepted} clock.node-skew node/n2"))]);
        user.commit("fake/baseline.json", &baseline.encode());
        user.run(&gate).exits(code);
        user.run("report --fail-on new").exits(code);
    }
    user.commit("fake/baseline.json", "<<<<<<< HEAD");
    let ran = user.run(&gate).exits(2).says("fake/baseline.json").says("line 1");
    assert_eq!(ran.findings(), ["fail clock.node-skew node/n2"]);
}

#[test]
fn a_waived_finding_stays_visible_and_an_expired_waiver_is_reported() {
    let cluster = Scenario::with_offsets(&[0, 45_000]).start();
    let user = User::of(&cluster);
    let waive_until = |day: &str| {
        let waiver = format!(
            "waivers:\n  - code: clock.node-skew\n    subject: node/n*\n    reason: New board on order\n    expires: {day}\n"
        );
        user.write("config.yaml", waiver);
    };
    waive_until("2999-01-01");
    let result = user.run(&format!("{AUDIT} --config config.yaml")).exits(0).result();
    assert_eq!(
        (&result["status"], &result["findings"][0]["waiver"]["reason"]),
        (&"pass".into(), &"New board on order".into())
    );
    assert!(user.run("report --fail-on warn").exits(0).stdout.contains("WAIVED  clock.node-skew  node/n2"));
    assert!(user.read("keelwatch-report/index.html").contains("waived until 2999-01-01: New board on order"));

    waive_until("2020-01-01");
    let expected = ["fail clock.node-skew node/n2", "info waiver.expired waiver/clock.node-skew/node/n*"];
    assert_eq!(user.run("report -o json --fail-on fail --config config.yaml").exits(1).findings(), expected);
    assert_eq!(user.run(&format!("{AUDIT} --config config.yaml")).exits(1).findings(), expected);
}

#[test]
fn pruning_thins_old_runs_and_leaves_the_story_and_other_files() {
    let user = User::new();
    let faulty = |hours: i64| if hours == 400 || hours < 300 { vec![SKEW] } else { vec![] };
    let runs: Vec<Run> = (0..500).rev().map(|hours| clock(hours * 60, &faulty(hours))).collect();
    user.store(&runs);
    user.commit("prod/clock/2020/01/01/damaged.json", "{");
    let story = || user.run("comment --dry-run").exits(0).stdout;
    let before = story();

    user.run("results prune --dry-run").exits(0).says("damaged.json");
    assert_eq!(user.stored_runs(REPO, "main").len(), 501);
    user.run("results prune").exits(0);
    let kept = user.stored_runs(REPO, "main");
    assert!((168 + 14..168 + 24).contains(&kept.len()), "{}", kept.len());
    for hours in [499, 400, 167, 0] {
        assert!(kept.contains(&runs[499 - hours].path()), "{hours}");
    }
    assert!(kept.iter().any(|path| path.ends_with("damaged.json")));
    assert_eq!((story(), user.git(REPO, "status --porcelain")), (before, String::new()));

    let tip = user.git(REPO, "rev-parse HEAD");
    assert!(user.run("results prune").exits(0).stdout.starts_with("Removed 0 old runs"));
    assert_eq!(user.git(REPO, "rev-parse HEAD"), tip);
}
