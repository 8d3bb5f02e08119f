//! The estimates and the verdict together, on simulated clusters.

mod properties;
mod world;

use std::time::Duration;

use jiff::Timestamp;
use keelwatch_kube::ServedCertificate;
use keelwatch_results::{Severity, clock::Method};

use self::world::{Clock, START, World};
use crate::{
    bounds::{MILLISECOND, Micros, SECOND},
    observation::Renewal,
};

const HOUR: Micros = 3_600 * SECOND;
const NONE: [&str; 0] = [];

fn off_by(error: Micros) -> Clock {
    Clock { error, step: None }
}

fn stepping(at: Micros, size: Micros) -> Clock {
    Clock { error: 0, step: Some((at, size)) }
}

fn both_modes(world: World) -> [World; 2] {
    let mut quick = world.clone();
    quick.options.watch_time = None;
    [world, quick]
}

#[test]
fn a_cluster_an_hour_behind_the_auditor_is_one_finding() {
    let mut world = World::healthy(1);
    world.set_control_plane_clock(off_by(-HOUR));
    world.kubelets[1].clock = off_by(-HOUR);
    for world in both_modes(world) {
        let audit = world.audit();
        assert_eq!(audit.findings(), ["fail clock.auditor-skew auditor"]);
        assert!(audit.message().contains("1 h ahead of the API server"), "{}", audit.message());
    }
}

#[test]
fn an_old_heartbeat_does_not_matter_beside_a_fresh_lease() {
    let mut world = World::healthy(2);
    world.kubelets[1].node.heartbeat = Some(START - 240 * SECOND);
    world.kubelets[2].node.heartbeat = Some(START - 420 * SECOND);
    for world in both_modes(world) {
        let audit = world.audit();
        assert_eq!(audit.findings(), NONE);
        assert_eq!(audit.outcome.measured, ["node/*", "apiserver", "auditor"]);
    }
}

#[test]
fn a_node_45_minutes_slow_that_renews_is_skewed_and_not_stale_even_if_not_ready() {
    let mut world = World::healthy(2);
    world.kubelets[2].clock = off_by(-2_700 * SECOND);
    world.kubelets[2].node.silent = true;
    for world in both_modes(world) {
        assert_eq!(world.audit().findings(), ["fail clock.node-skew node/w2"]);
    }
}

#[test]
fn an_api_server_two_days_ahead_is_one_finding_and_none_for_a_node() {
    for workers in [1, 2, 50] {
        let mut world = World::healthy(workers);
        world.set_control_plane_clock(off_by(48 * HOUR));
        for world in both_modes(world) {
            let audit = world.audit();
            assert_eq!(audit.findings(), ["fail clock.apiserver-skew apiserver"]);
            assert!(
                audit.message().contains("2 d ahead") && audit.message().ends_with("on cp1"),
                "{}",
                audit.message()
            );
            assert!((audit.outcome.started.as_microsecond() - START).abs() < SECOND);
        }
    }
}

#[test]
fn an_800_ms_round_trip_is_not_skew_at_a_300_ms_limit() {
    let mut world =
        World { round_trip: 800 * MILLISECOND, watch_lag: 400 * MILLISECOND, ..World::healthy(2) };
    world.kubelets.iter_mut().for_each(|kubelet| kubelet.write_delay = 400 * MILLISECOND);
    world.options.max_skew = Duration::from_millis(300);
    for world in both_modes(world) {
        assert_eq!(world.audit().findings(), ["unknown clock.inconclusive cluster"]);
    }
}

#[test]
fn a_dead_node_is_stale_and_not_slow() {
    let mut world = World::healthy(2);
    world.kubelets[1].stopped = Some(HOUR);
    for world in both_modes(world) {
        let audit = world.audit();
        assert_eq!(audit.findings(), ["unknown clock.stale node/w1"]);
        assert_eq!(audit.outcome.measured, ["node/cp1", "node/w2", "apiserver", "auditor"]);
        assert_eq!(audit.data.unmeasured[0].name, "w1");
    }
}

#[test]
fn a_node_that_misses_two_renewals_in_the_watch_is_stale() {
    let mut world = World::healthy(1);
    world.kubelets[1].stopped = Some(SECOND);
    assert_eq!(world.audit().findings(), ["unknown clock.stale node/w1"]);
}

#[test]
fn nodes_that_are_leaving_or_joining_are_no_finding() {
    let mut world = World::healthy(2);
    world.kubelets[1].stopped = Some(HOUR);
    world.kubelets[1].node.being_removed = true;
    let mut observation = world.observe();
    observation.nodes[2].lease = None;
    observation.nodes[2].created = Some(START - 5 * SECOND);
    assert_eq!(world.decide(&observation).findings(), NONE);

    observation.nodes[2].created = Some(START - HOUR);
    assert_eq!(world.decide(&observation).findings(), ["unknown clock.stale node/w2"]);
}

#[test]
fn with_no_node_measured_the_job_is_in_trouble() {
    let mut world = World::healthy(0);
    world.kubelets[0].stopped = Some(HOUR);
    assert_eq!(world.audit().outcome.trouble.unwrap(), "no node's clock could be measured");
}

#[test]
fn with_no_node_at_all_the_result_is_not_a_pass() {
    let mut world = World::healthy(0);
    world.kubelets.clear();
    assert_eq!(world.audit().findings(), ["unknown clock.inconclusive cluster"]);
}

#[test]
fn a_heartbeat_shows_only_large_errors() {
    let world = World::healthy(1);
    let with_heartbeat = |age: Micros, silent: bool, world: &World| {
        let mut observation = world.observe();
        let node = &mut observation.nodes[1];
        node.lease = None;
        node.heartbeat = Some(START - age);
        node.silent = silent;
        world.decide(&observation)
    };
    let healthy = with_heartbeat(420 * SECOND, false, &world);
    assert_eq!(healthy.findings(), ["unknown clock.inconclusive node/w1"]);
    assert_eq!(healthy.data.nodes[1].method, Some(Method::Heartbeat));
    assert!(healthy.data.nodes[1].offset.uncertainty_ms > 225_000);
    assert_eq!(with_heartbeat(-45 * SECOND, false, &world).findings(), ["fail clock.node-skew node/w1"]);
    assert_eq!(with_heartbeat(HOUR, false, &world).findings(), ["fail clock.node-skew node/w1"]);
    assert_eq!(with_heartbeat(HOUR, true, &world).findings(), ["unknown clock.stale node/w1"]);

    let mut hourly = world.clone();
    hourly.options.report_interval = Duration::from_secs(3_600);
    assert_eq!(with_heartbeat(HOUR, false, &hourly).findings(), ["unknown clock.inconclusive node/w1"]);
}

#[test]
fn leases_without_the_api_servers_stamp_are_still_measured() {
    let mut world = World::healthy(1);
    world.kubelets[1].clock = off_by(45 * SECOND);
    for (world, method) in both_modes(world).into_iter().zip([Method::Watch, Method::LeaseAge]) {
        let mut observation = world.observe();
        observation.nodes[1]
            .lease
            .iter_mut()
            .flat_map(|lease| &mut lease.renewals)
            .for_each(|r| r.written = None);
        let audit = world.decide(&observation);
        assert_eq!(audit.findings(), ["fail clock.node-skew node/w1"]);
        assert_eq!(audit.data.nodes[1].method, Some(method));
    }
}

#[test]
fn one_slow_write_after_a_quick_one_is_not_skew_and_hides_no_step_back() {
    let world = World::healthy(1);
    // The API server is away for over ten seconds, and the node renews only once more.
    let audit_with = |behind_by: Micros, live: bool| {
        let mut observation = world.observe();
        let renewals = &mut observation.nodes[1].lease.as_mut().unwrap().renewals;
        let written = renewals[0].stamped + 24 * SECOND;
        renewals.truncate(1);
        let stamped = written - behind_by;
        renewals.push(Renewal { stamped, written: Some(written / SECOND * SECOND), seen: written, live });
        world.decide(&observation)
    };
    for live in [false, true] {
        let slow = audit_with(2_500 * MILLISECOND, live);
        assert_eq!(slow.findings(), NONE);
        let offset = slow.data.nodes[1].offset;
        assert!(offset.offset_ms.abs() <= offset.uncertainty_ms, "{offset:?}");
        assert_ne!(audit_with(10_500 * MILLISECOND, live).findings(), NONE);
    }
}

#[test]
fn an_agents_reading_replaces_the_coarser_one() {
    let [_, quick] = both_modes(World::healthy(1));
    let mut observation = quick.observe();
    observation.nodes[1].by_agent =
        Some(crate::bounds::Bounds::new(1_199 * MILLISECOND, 1_201 * MILLISECOND));
    let audit = quick.decide(&observation);
    assert_eq!(audit.findings(), ["warn clock.node-skew node/w1"]);
    assert_eq!(
        (audit.data.nodes[1].method, audit.data.nodes[1].offset.uncertainty_ms),
        (Some(Method::Agent), 1)
    );
}

#[test]
fn linkerds_allowance_is_the_limit_only_where_it_is_stricter() {
    let mut world = World::healthy(2);
    world.kubelets[1].clock = off_by(7 * SECOND);
    world.kubelets[2].clock = off_by(-15 * SECOND);
    let mut observation = world.observe();
    observation.linkerd_allowance = Some(20 * SECOND);
    assert_eq!(
        world.decide(&observation).findings(),
        ["fail clock.node-skew node/w2", "warn clock.node-skew node/w1"]
    );

    observation.linkerd_allowance = Some(5 * SECOND);
    let audit = world.decide(&observation);
    assert_eq!(audit.findings(), ["fail clock.node-skew node/w1", "fail clock.node-skew node/w2"]);
    assert!(audit.message().contains("Linkerd's allowance of 5 s"));
}

#[test]
fn workers_that_share_a_bad_source_do_not_outvote_an_api_server_that_the_auditor_agrees_with() {
    let mut world = World::healthy(3);
    world.kubelets[1..].iter_mut().for_each(|kubelet| kubelet.clock = off_by(45 * SECOND));
    assert_eq!(
        world.audit().findings(),
        ["w1", "w2", "w3"].map(|name| format!("fail clock.node-skew node/{name}"))
    );
}

#[test]
fn a_job_on_the_skewed_node_is_not_a_second_finding_or_a_second_vote() {
    let mut world = World { auditor: off_by(45 * SECOND), ..World::healthy(1) };
    world.kubelets[1].clock = off_by(45 * SECOND);
    world.options.own_node = Some("w1".to_owned());
    assert_eq!(world.audit().findings(), ["fail clock.node-skew node/w1"]);
}

#[test]
fn only_an_outside_reference_shows_clocks_that_are_all_wrong_together() {
    let mut world = World { auditor: off_by(HOUR), api: off_by(HOUR), ..World::healthy(2) };
    world.kubelets.iter_mut().for_each(|kubelet| kubelet.clock = off_by(HOUR));
    assert_eq!(world.audit().findings(), NONE);

    world.ntp = true;
    let audit = world.audit();
    assert_eq!(audit.findings(), ["fail clock.apiserver-skew apiserver"]);
    assert!(audit.message().contains("1 h ahead of the NTP server"), "{}", audit.message());
    assert!(audit.message().ends_with("cp1, w1, w2, the auditor"), "{}", audit.message());
}

#[test]
fn a_node_that_steps_is_flagged_and_judged_by_its_new_time() {
    for (error, size, expected) in [
        (0, 30, &["fail clock.node-skew node/w1", "warn clock.step node/w1"][..]),
        (30, -30, &["warn clock.step node/w1"]),
        (-30, 30, &["warn clock.step node/w1"]),
        (0, -4, &["warn clock.node-skew node/w1", "warn clock.step node/w1"]),
    ] {
        for seed in 0..20 {
            let mut world = World { seed, ..World::healthy(2) };
            world.kubelets[1].clock =
                Clock { error: error * SECOND, step: Some((11 * SECOND, size * SECOND)) };
            assert_eq!(world.audit().findings(), expected, "{error} {size} {seed}");
        }
    }
}

#[test]
fn a_step_of_the_api_server_is_not_blamed_on_the_nodes() {
    for (at, size) in [(8, 60), (8, -60), (-1, 60), (-3, -60)] {
        let mut world = World::healthy(4);
        world.set_control_plane_clock(Clock {
            error: -size * SECOND,
            step: Some((at * SECOND, size * SECOND)),
        });
        assert_eq!(world.audit().findings(), ["warn clock.step apiserver"], "{at} {size}");
    }
}

#[test]
fn a_step_of_the_auditor_is_its_own() {
    let world = World::healthy(2);
    let mut observation = world.observe();
    observation.auditor_step = 5 * SECOND;
    let expected = ["warn clock.auditor-skew auditor", "warn clock.step auditor"];
    assert_eq!(world.decide(&observation).findings(), expected);

    let monotonic_too = World { auditor: stepping(8 * SECOND, 5 * SECOND), ..world };
    assert_eq!(monotonic_too.audit().findings(), expected);
}

#[test]
fn a_proxy_with_its_own_date_header_is_not_the_api_server() {
    for error in [HOUR, -HOUR] {
        let audit = World { proxy: Some(off_by(error)), ..World::healthy(2) }.audit();
        assert_eq!(audit.findings(), NONE);
        assert!(audit.data.notes[0].contains("Date header"));
    }
}

#[test]
fn a_replica_with_a_wrong_clock_is_not_blamed_on_the_nodes_that_use_it() {
    for error in [60 * SECOND, -60 * SECOND] {
        let mut world = World::healthy(4);
        world.kubelets[3..].iter_mut().for_each(|kubelet| kubelet.replica = Some(off_by(error)));
        assert_eq!(world.audit().findings(), ["fail clock.apiserver-skew apiserver"]);
    }
}

#[test]
fn broken_tls_is_blamed_on_the_clock_or_the_date_that_is_wrong() {
    let time = |offset: Micros| Timestamp::from_microsecond(START + offset).unwrap();
    for (auditor, api, ntp, from, to, expected) in [
        (-2 * HOUR, 0, false, -HOUR, HOUR, &["fail clock.auditor-skew auditor"][..]),
        (-3 * SECOND, 0, false, -SECOND, HOUR, &["fail clock.auditor-skew auditor"]),
        (0, 0, false, -2 * HOUR, -HOUR, &["fail clock.certificate-dates apiserver"]),
        (0, 0, false, HOUR, 2 * HOUR, &["fail clock.certificate-dates apiserver"]),
        (2 * HOUR, 2 * HOUR, true, -HOUR, HOUR, &["fail clock.apiserver-skew apiserver"]),
    ] {
        let mut world = World { auditor: off_by(auditor), api: off_by(api), ntp, ..World::healthy(0) };
        world.kubelets.clear();
        world.options.watch_time = None;
        let mut observation = world.observe();
        observation.certificate = Some(ServedCertificate { not_before: time(from), not_after: time(to) });
        let audit = world.decide(&observation);
        assert_eq!(audit.findings(), expected);
        assert_eq!((audit.worst(), audit.outcome.trouble), (Some(Severity::Fail), None));
    }
}
