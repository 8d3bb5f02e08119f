//! Nodes that join and leave during a run.

use super::*;

#[tokio::test(start_paused = true)]
async fn a_node_that_joins_at_any_point_is_taken_in_by_the_same_run() {
    for moment in ["gate", "accept cp2", "accept w1"] {
        let cluster = TestCluster::new(1);
        let script = Script::new(|call| {
            if call == moment {
                cluster.api().add_node("new", false);
            }
            Ok(())
        });
        assert_eq!(cluster.run(&request(Complete), &script).await.unwrap().ending, Ending::Reached);
        let calls = script.calls.take().join(", ");
        assert!(
            calls.matches("accept new").count() == 1 && calls.find("accept new") < calls.find("verify"),
            "{calls}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_host_whose_step_fails_is_forgiven_only_if_its_node_is_leaving() {
    type Change = fn(&TestCluster);
    let deleted: Change = |cluster| drop(cluster.api().remove("nodes", "", "w1"));
    let tainted: Change = |cluster| {
        cluster.api().put(
            "nodes",
            "",
            "w1",
            json!({"spec": {"taints": [{"key": "karpenter.sh/disrupted"}]}}),
        );
    };
    for (change, ending) in [(deleted, Ending::Reached), (tainted, Ending::Reached), (|_| {}, Ending::Failed)]
    {
        let cluster = TestCluster::new(2);
        let script = Script::new(|call| match call {
            "accept w1" => {
                change(&cluster);
                Err(Error::Failed("its pod was deleted".to_owned()))
            }
            _ => Ok(()),
        });
        assert_eq!(cluster.run(&request(Complete), &script).await.unwrap().ending, ending);
    }
}

#[tokio::test(start_paused = true)]
async fn a_node_that_is_down_stops_the_stage_and_one_that_is_joining_is_waited_for() {
    for (age_minutes, ending) in [(0, Ending::Reached), (60, Ending::Failed)] {
        let cluster = TestCluster::new(1);
        cluster.run_until(Start).await;
        let metadata =
            json!({"creationTimestamp": Timestamp::now() - SignedDuration::from_mins(age_minutes)});
        cluster.api().put("nodes", "", "slow", json!({"metadata": metadata}));
        let becomes_ready = async {
            tokio::time::sleep(Duration::from_secs(200)).await;
            cluster.api().add_node("slow", false);
        };
        let whole = request(Complete);
        let script = Script::plain();
        assert_eq!(tokio::join!(cluster.run(&whole, &script), becomes_ready).0.unwrap().ending, ending);
    }
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_keeps_sending_the_rotation_back_fails_it() {
    let script = Script::failing_at("last-gate", Error::SentBack);
    let end = TestCluster::new(1).run(&request(Complete), &script).await.unwrap();
    assert_eq!((&end.ending, codes(&end)), (&Ending::Failed, vec!["rotation.failed"]));
    assert_eq!(script.calls.take().iter().filter(|call| *call == "last-gate").count(), 4);
}

#[tokio::test(start_paused = true)]
async fn a_steady_stream_of_joins_does_not_hold_the_rotation_up() {
    let cluster = TestCluster::new(1);
    let joins = async {
        for number in 2.. {
            cluster.api().put("nodes", "", &format!("n{number}"), json!({}));
            tokio::time::sleep(Duration::from_secs(30)).await;
            cluster.api().put("nodes", "", &format!("n{}", number + 1), json!({}));
            cluster.api().add_node(&format!("n{number}"), false);
        }
    };
    tokio::select! {
        () = cluster.run_until(Complete) => {}
        () = joins => {}
    }
}
