//! What people are told while a rotation runs, and afterwards.

use keelwatch_results::{Severity, rotation::Activity};

use super::*;

async fn status_of(cluster: &TestCluster) -> (Activity, Option<bool>, Severity, Option<String>) {
    let outcome = cluster.driver().await.status::<Password>().await.unwrap();
    let progress = serde_json::from_value::<RotationData>(outcome.data).unwrap().progress.unwrap();
    (progress.activity, progress.runner_is_alive, outcome.findings[0].severity, progress.next_command)
}

fn command(until: &str) -> Option<String> {
    Some(format!("keelwatch rotate run password --id r1 --until {until} --exclude 'secret/a/*'"))
}

#[tokio::test(start_paused = true)]
async fn the_status_tells_paused_running_interrupted_and_failed_apart_with_the_next_command() {
    let cluster = TestCluster::new(9);
    cluster.run_until(Start).await;
    assert_eq!(
        status_of(&cluster).await,
        (Activity::Paused, Some(false), Severity::Info, command("hosts-accept-both"))
    );

    let whole = request(Complete);
    let script = Script::plain();
    let look_and_kill = async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        status_of(&cluster).await
    };
    tokio::select! {
        _ = cluster.run(&whole, &script) => panic!("it was to be killed"),
        status = look_and_kill => assert_eq!(status, (Activity::Running, Some(true), Severity::Info, None)),
    }
    assert_eq!(
        status_of(&cluster).await,
        (Activity::Interrupted, Some(false), Severity::Warn, command("complete"))
    );

    cluster.intercept(|api, call| (call.resource == "leases").then(|| api.refuse(403, "forbidden")));
    assert_eq!(status_of(&cluster).await, (Activity::Running, None, Severity::Unknown, None));
    cluster.intercept(|_, _| None);

    cluster.run(&whole, &Script::failing_at("verify", Error::Failed)).await.unwrap();
    assert_eq!(
        status_of(&cluster).await,
        (Activity::Failed, Some(false), Severity::Fail, command("complete"))
    );
}

#[test]
fn a_pause_never_reads_as_a_pass_and_is_a_warning_after_a_week() {
    let mut record = record_at(HostsAcceptBoth);
    record.begin(&Password::STAGES[1], None, Timestamp::now());
    record.is_running = false;
    for (days, verdict) in [(6, "paused"), (7, "warn")] {
        let outcome = crate::status::outcome(
            Some(&record),
            Some(false),
            Timestamp::now() + SignedDuration::from_hours(24 * days),
        );
        let run = History::new(Name::resembling("test"), None).as_run(outcome);
        assert_eq!(run.verdict(run.status), verdict);
    }
}

#[tokio::test(start_paused = true)]
async fn progress_shows_the_stage_the_target_and_the_time_left() {
    TestCluster::new(30).run_until(Complete).await;
    let shown = SHOWN.take();
    for expected in [
        "Stage 2 of 4, hosts-accept-both: host 1 of 32, cp2 (about 5 min left)",
        "Stage 3 of 4, pods-use-new: workload 1 of 1, app-0 (about 1 min left)",
    ] {
        assert!(shown.iter().any(|line| line == expected), "{expected} is not in {shown:#?}");
    }
}
