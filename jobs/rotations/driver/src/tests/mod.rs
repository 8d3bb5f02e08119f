//! The driver with a kind that knows no certificate, on a cluster in memory and a paused clock.

mod nodes;
mod password;
mod status;

use std::{future::pending, time::Duration};

use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::Node;
use keelwatch_results::{
    Name,
    rotation::{HostRole, ROTATION_RECORD, RotationData, RotationState},
};
use serde_json::json;

use self::password::{PasswordStage::*, *};
use crate::*;

fn codes(end: &RotationEnd) -> Vec<&str> {
    end.outcome.findings.iter().map(|finding| finding.code.as_str()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_stage_runs_from_top_to_bottom_with_the_leader_last_of_its_role() {
    let cluster = TestCluster::new(2);
    let script = Script::plain();
    assert_eq!(cluster.run(&request(Complete), &script).await.unwrap().ending, Ending::Reached);
    assert_eq!(
        script.calls.take().join(", "),
        "start cluster, gate, prepare cluster, accept cp2, accept cp1, accept w1, accept w2, verify, finish cluster, \
         restart app-0, last-gate, drop cluster"
    );
    assert!(cluster.stored()["state"] == "update-completed" && !cluster.has_keys());
}

#[tokio::test(start_paused = true)]
async fn a_failed_host_stops_the_stage_and_goes_first_next_time() {
    let cluster = TestCluster::new(2);
    let only_w2 = Request { only_host: Some("w2".to_owned()), ..request(Complete) };
    let end = cluster.run(&only_w2, &Script::failing_at("accept w2", Error::Failed)).await.unwrap();
    assert_eq!((&end.ending, codes(&end)), (&Ending::Failed, vec!["rotation.failed"]));
    assert_eq!(cluster.stored()["state"], "updating-host-accept-both-failed");

    let script = Script::plain();
    cluster.run(&request(HostsAcceptBoth), &script).await.unwrap();
    assert!(script.calls.take().join(", ").contains("accept w2, accept w1"));
    assert_eq!(cluster.stored()["state"], "updated-host-accept-both");
}

#[tokio::test(start_paused = true)]
async fn only_a_failed_stage_gives_a_result() {
    for (call, error, expected) in [
        ("start cluster", Error::Failed as fn(String) -> Error, Ok("rotation.preflight")),
        ("gate", Error::Failed, Ok("rotation.failed")),
        ("gate", Error::Refused, Err(Error::Refused("planted".to_owned()))),
        ("gate", Error::Interrupted, Err(Error::Interrupted("planted".to_owned()))),
    ] {
        let end = TestCluster::new(1).run(&request(Complete), &Script::failing_at(call, error)).await;
        assert!(end.as_ref().ok().is_none_or(|end| end.ending == Ending::Failed));
        assert_eq!(end.as_ref().map(|end| codes(end)[0]).map_err(Error::clone), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_of_the_scheduler_fails_the_rotation() {
    let cluster = TestCluster::new(1);
    let mut script = Script::plain();
    script.workloads = 50_001;
    let end = cluster.run(&request(Complete), &script).await.unwrap();
    assert_eq!((&end.ending, codes(&end)), (&Ending::Failed, vec!["rotation.failed"]));
    assert_eq!(cluster.stored()["state"], "updating-pods-use-new-failed");
    assert!(end.outcome.findings[0].message.contains("50000"), "{}", end.outcome.findings[0].message);
}

#[tokio::test(start_paused = true)]
async fn an_aborted_rotation_that_resumes_and_fails_no_longer_reads_aborted() {
    for call in ["resume", "last-gate", "drop cluster"] {
        let cluster = TestCluster::new(1);
        cluster.run_until(PodsUseNew).await;
        cluster.driver().await.abort::<Password>(None).await.unwrap();
        assert_eq!(cluster.stored()["state"], "update-aborted");
        let end = cluster.run(&request(Complete), &Script::failing_at(call, Error::Failed)).await.unwrap();
        assert_eq!((&end.ending, codes(&end)), (&Ending::Failed, vec!["rotation.failed"]), "{call}");
        assert_eq!(cluster.stored()["state"], "updated-pods-use-new");
    }
}

#[tokio::test(start_paused = true)]
async fn an_abort_lets_the_running_host_finish_and_starts_no_other() {
    let cluster = TestCluster::new(3);
    let script = Script::plain();
    let abort = async {
        while cluster.stored()["record.json"]
            .as_str()
            .is_none_or(|record| !record.contains(r#""host":"cp1""#))
        {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        cluster.driver().await.abort::<Password>(Some("r1")).await.unwrap()
    };
    let whole = request(Complete);
    let (end, aborted) = tokio::join!(cluster.run(&whole, &script), abort);
    assert!(matches!(end.unwrap().ending, Ending::Paused(reason) if reason.contains("abort")));
    assert_eq!(script.calls.take().last().unwrap(), "accept cp1");
    assert_eq!(aborted.data["hosts"][0]["state"], "updated-host-accept-both");
    assert!(cluster.stored()["state"] == "update-aborted" && cluster.has_keys());
    cluster.run_until(Complete).await;
}

#[tokio::test(start_paused = true)]
async fn a_runner_that_wakes_from_sleep_cannot_overwrite_its_successor() {
    // A successor that has only claimed the record, and one of 0.1.0, which signs nothing.
    for successors_write in [json!({"runner": "successor"}), json!({"record.json": "{\"from\": \"0.1.0\"}"})]
    {
        let cluster = TestCluster::new(1);
        let left = std::cell::RefCell::new(json!(null));
        let script = Script::new(|call| {
            if call == "accept cp2" {
                cluster.edit_stored(successors_write.clone());
                left.replace(cluster.stored());
            }
            Ok(())
        });
        let stopped = cluster.run(&request(Complete), &script).await.err();
        assert!(
            matches!(&stopped, Some(Error::Interrupted(cause)) if cause.contains("taken over")),
            "{stopped:?}"
        );
        assert_eq!(cluster.stored(), left.take());
        assert_eq!(script.calls.take().last().unwrap(), "accept cp2");
    }
}

#[tokio::test(start_paused = true)]
async fn a_successor_claims_the_record_before_it_waits_for_anything() {
    let cluster = TestCluster::new(1);
    cluster.run_until(Start).await;
    let sleeper = cluster.stored()["runner"].clone();
    let script = Script::new(|call| {
        assert!(call != "resume" || cluster.stored()["runner"] != sleeper);
        Ok(())
    });
    cluster.run(&request(Complete), &script).await.unwrap();
    assert_eq!(script.calls.take()[0], "resume");
}

#[tokio::test(start_paused = true)]
async fn a_write_whose_answer_is_lost_is_not_taken_for_another_runners() {
    let cluster = TestCluster::new(1);
    cluster.intercept({
        let mut seen = Vec::new();
        move |api, call| {
            let is_first_try =
                call.is_write() && call.resource == "configmaps" && !seen.contains(&call.body["data"]);
            seen.push(call.body["data"].clone());
            is_first_try.then(|| {
                api.handle(call);
                api.refuse(504, "the answer was lost")
            })
        }
    });
    cluster.run_until(Complete).await;
}

#[tokio::test(start_paused = true)]
async fn keys_that_cannot_be_deleted_are_a_failure_until_a_later_run_deletes_them() {
    let cluster = TestCluster::new(1);
    let is_the_deletion =
        |call: &keelwatch_testkit::memory::Call| call.resource == "secrets" && call.method == "DELETE";
    cluster.intercept(move |api, call| {
        is_the_deletion(call).then(|| api.refuse(400, "admission webhook denied the request"))
    });
    let end = cluster.run(&request(Complete), &Script::plain()).await.unwrap();
    assert_eq!((&end.ending, codes(&end)), (&Ending::Failed, vec!["rotation.failed"]));
    cluster.intercept(|_, _| None);
    let end = cluster.run(&request(Complete), &Script::plain()).await.unwrap();
    assert!(codes(&end).is_empty() && !cluster.has_keys());
}

#[tokio::test(start_paused = true)]
async fn a_closed_window_starts_nothing() {
    let cluster = TestCluster::new(1);
    let closed = (Timestamp::now() + SignedDuration::from_hours(6)).strftime("%H:00-%H:01").to_string();
    let script = Script::plain();
    let end =
        cluster.run(&Request { window: closed.parse().ok(), ..request(Complete) }, &script).await.unwrap();
    assert!(matches!(end.ending, Ending::Paused(reason) if reason.contains("outside the window")));
    assert!(script.calls.take().is_empty() && cluster.stored().is_null());
}

#[tokio::test(start_paused = true)]
async fn a_rollback_takes_every_host_through_the_stages_again() {
    let cluster = TestCluster::new(1);
    cluster.run_until(PodsUseNew).await;
    let script = Script::plain();
    let end = cluster.run(&Request { rollback: true, ..request(Complete) }, &script).await.unwrap();
    assert_eq!((&end.outcome.data["to_id"], &end.outcome.data["rollback"]), (&json!("1"), &json!(true)));
    assert!(script.calls.take().join(", ").contains("accept cp2, accept cp1, accept w1"));
}

#[tokio::test(start_paused = true)]
async fn another_kinds_rotation_must_finish_first() {
    let cluster = TestCluster::new(1);
    // A record that names no kind is 0.1.0's.
    cluster.edit_stored(json!({"record.json": r#"{"version": 1}"#, "unfinished": "true"}));
    let refusal = cluster.run(&request(Complete), &Script::plain()).await.err();
    assert!(
        matches!(&refusal, Some(Error::Refused(cause)) if cause.contains("root-ca is unfinished")),
        "{refusal:?}"
    );
    assert!(cluster.api().get("namespaces", "", ROTATION_RECORD).is_none());
    cluster.edit_stored(json!({"unfinished": "false"}));
    cluster.run_until(Complete).await;
}

#[tokio::test(start_paused = true)]
async fn the_history_has_as_many_results_for_many_hosts_as_for_few_and_ends_with_every_step() {
    let mut lengths = Vec::new();
    for workers in [6, 58] {
        let driver = TestCluster::new(workers).driver().await;
        driver.run(&request(Complete), &Script::plain(), pending()).await.unwrap();
        let history = saved_history(&driver).await;
        let last: RotationData = history.last().unwrap().data_of().unwrap();
        assert_eq!(
            (last.state, last.steps.len()),
            (RotationState::Completed, Password::STAGES.len() + 2 + workers)
        );
        assert!(saved_history(&driver).await.is_empty());
        lengths.push(history.len());
    }
    assert!(lengths[0] == lengths[1] && lengths[0] <= 12, "{lengths:?}");
}

#[tokio::test(start_paused = true)]
async fn the_history_ends_where_the_runner_stopped_and_is_bounded_while_git_is_down() {
    let driver = TestCluster::new(20).driver().await;
    let only_w7 = Request { only_host: Some("w7".to_owned()), ..request(Complete) };
    let end = driver.run(&only_w7, &Script::plain(), pending()).await.unwrap();
    assert!(matches!(&end.ending, Ending::Paused(reason) if reason.contains("has yet to be done on cp1")));
    assert_eq!(*saved_history(&driver).await.last().unwrap().data, end.outcome.data);

    for number in 0..1_000 {
        driver.history.add(keelwatch_results::Outcome { data: json!(number), ..end.outcome.clone() });
        assert!(driver.history.save(&async |_| Err("Git is down")).await.is_err());
    }
    let history = saved_history(&driver).await;
    assert_eq!((history.len(), &*history[31].data), (32, &json!(999)));
}

fn nodes(names_and_uids: &[(&str, &str)]) -> Vec<Node> {
    let node = |(name, uid): &(&str, &str)| json!({"metadata": {"name": name, "uid": uid}});
    serde_json::from_value(names_and_uids.iter().map(node).collect()).unwrap()
}

fn record_at(done: PasswordStage) -> Record<Password> {
    let generations = serde_json::from_value(json!({"from": 1, "to": 2})).unwrap();
    let mut record = Record::new("r1", generations, &nodes(&[("a", "1"), ("b", "2")]));
    let stage = Stage::between(None, done).last().unwrap();
    ["a", "b"].iter().for_each(|host| record.finish_host(stage, host, Timestamp::now()));
    record.finish_stage(stage, Timestamp::now());
    record
}

#[test]
fn one_rotation_at_a_time_and_never_backwards_by_accident() {
    let paused = record_at(PodsUseNew);
    let complete = record_at(Complete);
    let aborted = Record { state: RotationState::Aborted, ..paused.clone() };
    let mut turned = paused.clone();
    turned.turn_back(Timestamp::now()).unwrap();
    for (record, id, rollback, until, expected) in [
        (&paused, "r1", false, Complete, "Resume"),
        (&paused, "r1", false, Start, "changes nothing"),
        (&paused, "r2", false, Complete, "another rotation"),
        (&paused, "", true, Complete, "TurnBack"),
        (&paused, "r2", true, Complete, "the cluster's rotation is r1"),
        (&aborted, "r2", false, Complete, "Begin"),
        (&turned, "r1", false, Complete, "being rolled back"),
        (&turned, "r1", true, Complete, "Resume"),
        (&complete, "r1", false, Complete, "nothing was changed"),
        (&complete, "", true, Complete, "cannot be rolled back"),
        (&complete, "r2", false, Complete, "Begin"),
    ] {
        let request = Request { id: id.parse::<Name>().ok(), rollback, ..request(until) };
        let decided = format!("{:?}", request.decide(Some(record)));
        assert!(decided.contains(expected), "{decided} for {expected}");
    }
}

#[test]
fn a_node_that_joins_or_is_rebuilt_is_the_only_one_to_start_over() {
    let mut record = record_at(PodsUseNew);
    assert_eq!((record.sync_hosts(&nodes(&[("a", "1")])).len(), record.done), (0, PodsUseNew));
    let mut record = record_at(PodsUseNew);
    assert_eq!(record.sync_hosts(&nodes(&[("a", "1"), ("b", "new"), ("c", "3")])), ["b", "c"]);
    let waiting: Vec<_> = record.hosts_waiting_for(HostsAcceptBoth).map(|(name, _)| name.as_str()).collect();
    assert_eq!((record.done, waiting), (PodsUseNew, vec!["b", "c"]));
}

#[test]
fn a_host_that_is_labelled_after_it_joined_is_of_the_control_plane() {
    let mut record = record_at(HostsAcceptBoth);
    let labels = json!({"node-role.kubernetes.io/control-plane": ""});
    let labelled = json!({"metadata": {"name": "a", "uid": "1", "labels": labels}});
    assert_eq!(record.hosts["a"].role, HostRole::Worker);
    assert!(record.sync_hosts(&[serde_json::from_value(labelled).unwrap()]).is_empty());
    assert_eq!(record.hosts["a"].role, HostRole::ControlPlane);
}
