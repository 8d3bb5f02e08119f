//! Whole root CA rotations on a cluster in memory, cut after every write.

mod harness;
mod host;
mod real_clusters;
mod world;

use std::time::Duration;

use jiff::Timestamp;
use keelwatch_results::rotation::StepTiming;
use keelwatch_rotation_driver::{Ending, Error, Kind, Record, Request};
use keelwatch_testkit::effort::stride;

use self::{
    harness::{Cut, Harness, forward, rollback},
    world::World,
};
use super::{RootCa, RootCaStage::*};
use crate::new_ca::LEAST_LIFE;

/// The world after each write of `request`. Nothing may be locked out in any of them.
async fn cuts_of(world: World, request: &Request<RootCa>) -> Vec<Cut> {
    let harness = Harness::new(world);
    let end = harness.run(request).await.unwrap();
    assert_ne!(end.ending, Ending::Failed, "{:?}", end.outcome.findings);
    let cuts = harness.take_cuts();
    cuts.iter().for_each(|cut| cut.world.assert_works(&cut.moment));
    cuts
}

async fn world_after(world: World, request: &Request<RootCa>) -> World {
    cuts_of(world, request).await.pop().unwrap().world
}

#[test]
fn the_runbook_is_in_the_order_of_its_stage_names() {
    assert!(RootCa::STAGES.is_sorted_by(|a, b| a.name < b.name));
}

#[tokio::test(start_paused = true)]
async fn a_rotation_cut_after_any_write_resumes_and_never_locks_anything_out() {
    let cuts = cuts_of(World::new(), &forward(Complete)).await;
    assert!(cuts.len() > 80, "{}", cuts.len());
    for (index, Cut { moment, mut world }) in cuts.into_iter().enumerate().step_by(stride()) {
        println!("{moment}");
        if index % 2 == 0 {
            world.make_record_like_0_1_0();
        }
        let world = world_after(world, &forward(Complete)).await;
        assert_ne!(world.assert_finished(&moment), world.old_ca);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rotation_cut_after_any_write_rolls_back_to_the_old_ca() {
    let mut cuts = cuts_of(World::new(), &forward(Complete)).await;
    cuts.retain(|cut| cut.world.record()["done"].as_str().is_some_and(|done| done != "complete"));
    assert!(cuts.len() > 70, "{}", cuts.len());
    for (index, Cut { moment, mut world }) in cuts.into_iter().enumerate().step_by(stride()) {
        println!("{moment}");
        if index % 2 == 1 {
            world.make_record_like_0_1_0();
        }
        let world = world_after(world, &rollback()).await;
        assert_eq!(world.assert_finished(&moment), world.old_ca);
    }
}

#[tokio::test(start_paused = true)]
async fn a_rollback_cut_after_any_write_resumes() {
    let switched = world_after(World::new(), &forward(PodsTrustNewCa)).await;
    for Cut { moment, world } in cuts_of(switched, &rollback()).await.into_iter().step_by(stride()) {
        println!("{moment}");
        let world = world_after(world, &rollback()).await;
        assert_eq!(world.assert_finished(&moment), world.old_ca);
    }
}

#[tokio::test(start_paused = true)]
async fn an_eviction_that_a_webhook_denies_fails_the_stage_with_a_result() {
    let harness = Harness::new(World { denies_evictions: true, ..World::new() });
    let end = harness.run(&forward(Complete)).await.unwrap();
    let finding = &end.outcome.findings[0];
    assert_eq!((end.ending, finding.code.as_str()), (Ending::Failed, "rotation.failed"));
    assert!(
        finding.message.contains("statefulset/shop/db") && finding.message.contains("guard.example.com"),
        "{finding:?}"
    );
    assert_eq!(end.outcome.data["state"], "updating-pods-trust-both-cas-failed");

    harness.change(|world| world.denies_evictions = false);
    assert_eq!(harness.run(&forward(Complete)).await.unwrap().ending, Ending::Reached);
    harness.world().assert_finished("once the webhook allows it");
}

#[tokio::test(start_paused = true)]
async fn a_host_that_slipped_back_closes_the_gate_until_it_has_caught_up() {
    let harness = Harness::new(world_after(World::new(), &forward(PodsTrustBothCas)).await);
    harness.change(|world| world.hosts.get_mut("w1").unwrap().trusted = (&world.old_ca).into());
    let end = harness.run(&forward(Complete)).await.unwrap();
    assert!(
        end.ending == Ending::Failed
            && end.outcome.findings[0].message.contains("w1 must do hosts-trust-both-cas again"),
        "{:?}",
        end.outcome.findings
    );
    harness.world().assert_works("after the gate closed");
    world_after(harness.world(), &forward(Complete)).await.assert_finished("after the host caught up");
}

async fn record_at(stage: super::RootCaStage) -> Record<RootCa> {
    serde_json::from_value(world_after(World::new(), &forward(stage)).await.record()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_rollback_needs_a_day_of_the_old_ca() {
    let record = record_at(HostsUpdateCerts).await;
    let last_chance = record.credentials.from.not_after - LEAST_LIFE;
    assert_eq!(RootCa::turn_back(&mut record.clone(), last_chance), Ok(NewCa));
    let refusal = RootCa::turn_back(&mut record.clone(), last_chance + Duration::from_secs(1));
    assert!(matches!(refusal, Err(Error::Refused(cause)) if cause.contains("continue the rotation instead")));
}

#[tokio::test(start_paused = true)]
async fn a_rollback_spares_older_pods_only_until_a_host_has_tried_new_certificates() {
    let mut early = record_at(PodsTrustBothCas).await;
    let started = Timestamp::UNIX_EPOCH;
    early.steps[0] = StepTiming { started, ..early.steps[0].clone() };
    let mut late = early.clone();
    late.hosts.get_mut("cp2").unwrap().tried = Some(HostsUpdateCerts);
    for record in [&mut early, &mut late] {
        RootCa::turn_back(record, Timestamp::now()).unwrap();
    }
    assert_eq!(
        (early.credentials.untouched_before, late.credentials.untouched_before),
        (Some(started), None)
    );
}
