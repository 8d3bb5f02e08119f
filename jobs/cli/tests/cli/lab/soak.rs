//! Every CronJob, every minute, beside a watch that hands over every five minutes. ci/long runs it.

use std::{collections::BTreeSet, thread::sleep, time::Duration};

use keelwatch_testkit::process::wait_for;
use serde_json::{Value, json};

use super::{install::Install, kubectl, wait_until_no_job_is_left};
use crate::support::{NONE, findings};

const MINUTES: u64 = 30;
const AUDITS: [&str; 4] = ["clock", "network", "certs", "mesh"];

fn for_every_cronjob(own: Value) -> Value {
    Value::from_iter(AUDITS.into_iter().chain(["review", "prune"]).map(|job| (job, own.clone())))
}

fn suspend_the_sweep(suspend: bool) {
    kubectl(&format!(
        "-n keelwatch patch cronjob keelwatch-network -p {}",
        json!({"spec": {"suspend": suspend}})
    ));
}

#[test]
#[ignore = "needs the lab"]
fn half_an_hour_of_runs_is_all_in_git_with_no_finding_and_nothing_left() {
    let mut install = Install::with(json!({
        "successfulJobsHistoryLimit": 100, "failedJobsHistoryLimit": 100, "backoffLimit": 0,
        "review": {"enabled": true, "forge": {"kind": "gitea"}}, "certs": {"config": {"hosts": true}},
        "network": {"watch": {"enabled": true, "schedule": "*/5 * * * *", "duration": "7m", "backoffLimit": 0}},
    }));
    install.set(for_every_cronjob(json!({"schedule": "* * * * *", "suspend": false})));
    // The chart suspends the sweep while the watch is on, but people still run sweeps by hand.
    suspend_the_sweep(false);
    sleep(Duration::from_secs(MINUTES * 60));
    // Helm refuses to overwrite a field that kubectl has changed.
    suspend_the_sweep(true);
    let mut suspended = for_every_cronjob(json!({"suspend": true}));
    suspended["network"]["watch"] = json!({"suspend": true});
    install.set(suspended);
    wait_for("the last Jobs", 600, || {
        sleep(Duration::from_secs(2));
        kubectl("-n keelwatch get cronjobs -o jsonpath={..active}").is_empty().then_some(())
    });

    let failed = kubectl("-n keelwatch get pods --field-selector status.phase!=Succeeded -o name");
    assert_eq!(Vec::from_iter(failed.lines().map(|pod| kubectl(&format!("-n keelwatch logs {pod}")))), NONE);
    let clone = install.clone_results();
    let read =
        |path: String| serde_json::from_str::<Value>(&install.user.read(&format!("{clone}/{path}"))).unwrap();
    let stored = Vec::from_iter(install.user.stored_runs(&clone, "HEAD").into_iter().map(read));
    for audit in AUDITS {
        let logs_of =
            |job| kubectl(&format!("-n keelwatch logs --tail=-1 -l app.kubernetes.io/component={job}"));
        let logs =
            if audit == "network" { logs_of(audit) + "\n" + &logs_of("watch") } else { logs_of(audit) };
        let printed =
            logs.lines().filter_map(|line| line.trim().strip_prefix("\"run\": \"")?.strip_suffix("\","));
        let in_git = BTreeSet::from_iter(
            stored.iter().filter(|run| run["job"] == audit).map(|run| run["run"].as_str().unwrap()),
        );
        println!("{audit}: {} runs", in_git.len());
        assert!(in_git == printed.collect() && in_git.len() as u64 >= MINUTES - 1, "{audit}: {in_git:?}");
    }
    let watches =
        kubectl("-n keelwatch get pods -l app.kubernetes.io/component=watch -o name").lines().count();
    assert!(watches as u64 >= MINUTES / 5 - 1, "{watches} watches");
    assert_eq!(
        Vec::from_iter(
            stored
                .iter()
                .filter(|run| !findings(run).is_empty())
                .map(|run| format!("{}: {}", run["run"], run["findings"]))
        ),
        NONE
    );
    assert_eq!(install.gitea.api("GET", "repos/ops/results/pulls?state=all", None), json!([]));
    assert_eq!(kubectl("-n keelwatch get configmaps -o jsonpath={..binaryData}"), "");
    wait_until_no_job_is_left();
}
