//! What must hold for any cluster.

use std::time::Duration;

use keelwatch_results::Severity;
use proptest::{prelude::*, test_runner::RngSeed};

use super::{both_modes, off_by, world::World};
use crate::bounds::{MILLISECOND, Micros, SECOND};

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Beyond the default limit by more than any reading's uncertainty, up to ten years.
fn large_error() -> impl Strategy<Value = Micros> {
    (prop_oneof![12 * SECOND..100 * SECOND, 100 * SECOND..315_000_000 * SECOND], any::<bool>())
        .prop_map(|(size, ahead)| if ahead { size } else { -size })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_interval_holds_the_true_offset(seed: u64, node in large_error(), auditor in large_error(), delay in 0..30 * MILLISECOND) {
        let mut world = World { seed, auditor: off_by(auditor), ..World::healthy(1) };
        world.kubelets[1].clock = off_by(node);
world.kubelets[1].write_delay = delay;
        for (world, widest_ms) in both_modes(world).into_iter().zip([40, 530]) {
            let data = world.audit().data;
            for (measured, truth) in [(data.nodes[1].offset, node), (data.auditor.unwrap(), auditor)] {
                prop_assert!((measured.offset_ms * MILLISECOND - truth).abs() <= measured.uncertainty_ms * MILLISECOND);
                prop_assert!(measured.uncertainty_ms <= widest_ms, "{measured:?}");
            }
        }
    }

    #[test]
    fn one_wrong_clock_gets_the_one_finding(seed: u64, workers in 1..8usize, culprit in 0..3, error in large_error()) {
        let mut world = World { seed, ..World::healthy(workers) };
        let expected = match culprit {
            0 => { world.auditor = off_by(error); "fail clock.auditor-skew auditor" }
            1 => { world.set_control_plane_clock(off_by(error)); "fail clock.apiserver-skew apiserver" }
            _ => { world.kubelets[1].clock = off_by(error); "fail clock.node-skew node/w1" }
        };
        for world in both_modes(world) {
            prop_assert_eq!(world.audit().findings(), [expected]);
        }
    }

    #[test]
    fn no_delay_makes_a_right_clock_fail_or_step(
        seed: u64,
        round_trip in 0..3 * SECOND,
        watch_lag in 0..15 * SECOND,
        delays in prop::collection::vec(0..9 * SECOND, 4),
        limit_ms in 50..10_000u64,
    ) {
        let mut world = World { seed, round_trip, watch_lag, ..World::healthy(3) };
        world.kubelets.iter_mut().zip(delays).for_each(|(kubelet, delay)| kubelet.write_delay = delay);
        world.options.max_skew = Duration::from_millis(limit_ms);
        for world in both_modes(world) {
            let audit = world.audit();
            prop_assert!(audit.worst() < Some(Severity::Fail), "{:?}", audit.outcome.findings);
            prop_assert!(!audit.findings().concat().contains("clock.step"), "{:?}", audit.outcome.findings);
        }
    }

    #[test]
    fn a_healthy_cluster_is_quiet(seed: u64, round_trip in 0..300 * MILLISECOND, errors in prop::collection::vec(-200..200i64, 6)) {
        let mut world = World { seed, round_trip, watch_lag: round_trip / 2, ..World::healthy(5) };
        world.kubelets.iter_mut().zip(errors).for_each(|(kubelet, ms)| kubelet.clock = off_by(ms * MILLISECOND));
        for world in both_modes(world) {
            prop_assert_eq!(world.audit().findings(), super::NONE);
        }
    }
}
