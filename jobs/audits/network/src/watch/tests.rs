use std::ops::Range;

use jiff::Timestamp;
use keelwatch_results::{
    Outcome, Severity, Status,
    network::{Incident, NetworkData},
};

use super::simulation::{
    Trouble::{self, *},
    World,
};

/// An incident as its code, subject and seconds. One that is open ends at `i64::MAX`.
type Expected<'a> = (&'a str, &'a str, Range<i64>);

const OPEN: i64 = i64::MAX;
const UNREACHABLE: &str = "network.node-unreachable";

fn data(outcome: &Outcome) -> NetworkData {
    serde_json::from_value(outcome.data.clone()).unwrap()
}

fn lines(outcome: &Outcome) -> Vec<String> {
    outcome.findings.iter().map(|it| format!("{} {} {}", it.severity.as_str(), it.code, it.subject)).collect()
}

/// The times must be right to 5 s.
#[track_caller]
fn assert_incidents(world: &World, expected: &[Expected]) {
    let found = data(&world.outcome()).incidents;
    let is_as_expected = |(found, (code, subject, seconds)): (&Incident, &Expected)| {
        (found.code.as_str(), found.subject.as_str()) == (*code, *subject)
            && found.started.as_second().abs_diff(seconds.start) <= 5
            && found.ended.map_or(OPEN, Timestamp::as_second).abs_diff(seconds.end) <= 5
    };
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(is_as_expected),
        "{expected:?}: {found:#?}"
    );
}

fn watch(hosts: u32, troubles: &[(Trouble, Range<i64>)], seconds: i64, seed: u64) -> World {
    World::new(hosts, troubles, seed).run_until(seconds)
}

#[test]
fn ten_seconds_of_a_node_its_pods_or_a_link_are_found_in_time_with_their_start_and_end() {
    for (hosts, seeds) in [(3, 0..6), (8, 6..9), (30, 9..10)] {
        for seed in seeds {
            let start = 35 + seed as i64;
            for (trouble, code, subject) in [
                (Dead(2), UNREACHABLE, "node/n002"),
                (Dead(0), UNREACHABLE, "node/n000"),
                (PodsCutOff(1), UNREACHABLE, "node/n001"),
                (Link(2, 1), "network.link", "link/n002/n001"),
                (DnsDown, "network.dns", "endpoint/cluster-dns"),
            ] {
                let world = watch(hosts, &[(trouble, start..start + 10)], start + 30, seed);
                assert_incidents(&world, &[(code, subject, start..start + 10)]);
                assert!(
                    world.opened_at[0] <= start + 13,
                    "{hosts} hosts, {trouble:?}: {:?}",
                    world.opened_at
                );
                assert_eq!(lines(&world.outcome()), [format!("warn {code} {subject}")]);
            }
        }
    }
}

#[test]
fn a_healthy_cluster_has_no_incident_while_nodes_join_leave_and_are_serviced() {
    let churn = [
        (LastHostAbsent, 0..60),
        (Maintenance(3), 120..160),
        (KubeletDown(2), 200..215),
        (LastHostAbsent, 260..400),
    ];
    for seed in 0..4 {
        let outcome = watch(6, &churn, 400, seed).outcome();
        assert_eq!(lines(&outcome), [""; 0], "seed {seed}: {:#?}", outcome.findings);
        assert!(outcome.measured.contains(&"node/*".to_owned()) && data(&outcome).failed > 0);
    }
}

#[test]
fn an_agent_that_is_short_of_cpu_is_a_note_and_hides_no_outage() {
    let outcome = watch(4, &[(Starved(2), 40..100)], 150, 0).outcome();
    assert_eq!(lines(&outcome), [""; 0]);
    assert!(data(&outcome).notes[0].starts_with("Agents had to wait for a CPU on n002"));

    let world = watch(4, &[(Starved(2), 40..200), (PodsCutOff(2), 80..200)], 120, 0);
    let [incident] = &data(&world.outcome()).incidents[..] else {
        panic!("{:#?}", data(&world.outcome()).incidents)
    };
    assert!(
        incident.subject == "node/n002" && incident.started.as_second().abs_diff(80) <= 10,
        "{incident:?}"
    );
}

#[test]
fn a_wait_for_a_cpu_excuses_a_lookup_that_never_works_only_for_a_minute() {
    let outcome = watch(3, &[(AllBusy(0.15), 30..200), (DnsDown, 50..200)], 130, 0).outcome();
    assert_eq!(lines(&outcome), ["fail network.dns endpoint/cluster-dns"]);
}

#[test]
fn tries_that_are_slow_on_every_node_do_not_crowd_out_those_that_show_an_outage() {
    let troubles = [(AllBusy(0.15), 25..70), (Dead(2), 45..55)];
    let world = World::new(100, &troubles, 0).of_plain_hosts().run_until(70);
    assert_incidents(&world, &[(UNREACHABLE, "node/n002", 45..55)]);
}

#[test]
fn a_watch_that_is_short_of_cpu_catches_up_and_misses_no_outage() {
    for pause in [2, 3, 4, 5, 8, 30] {
        for (trouble, code, subject) in
            [(Dead(2), UNREACHABLE, "node/n002"), (PodsCutOff(2), UNREACHABLE, "node/n002")]
        {
            let troubles = [(AllBusy(0.15), 36..200), (WatchRunsEvery(pause), 36..121), (trouble, 66..76)];
            let world = watch(4, &troubles, 125, pause as u64);
            assert_incidents(&world, &[(code, subject, 66..76)]);
            assert_eq!(lines(&world.outcome()), [format!("warn {code} {subject}")], "every {pause} s");
        }
    }
}

#[test]
fn time_that_a_watch_has_not_judged_is_no_pass() {
    let world = watch(3, &[(WatchRunsEvery(1_000), 40..200)], 220, 0);
    assert_eq!(lines(&world.outcome()), ["unknown network.not-covered cluster"]);
    let gaps = data(&world.outcome()).gaps;
    let seconds = gaps.iter().map(|gap| (gap.started.as_second(), gap.ended.map(Timestamp::as_second)));
    assert_eq!(Vec::from_iter(seconds), [(39, Some(200))]);

    // The reports have been read, and the watch is ended before it has caught up.
    let world = watch(3, &[(WatchRunsEvery(100), 40..200)], 101, 0);
    assert_eq!(lines(&world.outcome()), ["unknown network.not-covered cluster"]);
}

#[test]
fn a_node_that_joins_is_covered() {
    let world = watch(4, &[(LastHostAbsent, 0..60), (PodsCutOff(3), 100..120)], 140, 0);
    assert_incidents(&world, &[(UNREACHABLE, "node/n003", 100..120)]);
}

#[test]
fn a_flapping_link_is_one_finding_that_lists_its_outages() {
    let outages = [40..60, 100..120, 160..180];
    let world = watch(3, &outages.clone().map(|seconds| (Link(1, 2), seconds)), 175, 1);
    let [first, second, _] = outages;
    assert_incidents(
        &world,
        &[first, second, 160..OPEN].map(|seconds| ("network.link", "link/n001/n002", seconds)),
    );
    let outcome = world.outcome();
    assert_eq!(lines(&outcome), ["fail network.link link/n001/n002"]);
    assert!(
        outcome.findings[0].message.contains("It comes and goes: 3 outages"),
        "{}",
        outcome.findings[0].message
    );
}

#[test]
fn a_dead_node_is_one_incident_from_its_first_second_although_its_code_changes() {
    for seed in 0..3 {
        let world = watch(4, &[(Dead(1), 40..130)], 180, seed);
        assert_incidents(&world, &[("network.node-down", "node/n001", 40..130)]);
        assert_eq!(lines(&world.outcome()), ["warn network.node-down node/n001"]);
    }
}

#[test]
fn the_end_of_an_outage_is_not_taken_for_another_fault() {
    // The datagrams on this link have never worked when it returns.
    assert_incidents(&watch(8, &[(Link(1, 2), 0..60)], 120, 0), &[("network.link", "link/n001/n002", 0..60)]);
    // One path returns a little after the others, while the node is still NotReady.
    let world = watch(4, &[(Dead(1), 40..100), (Link(1, 0), 100..104)], 150, 0);
    assert_incidents(&world, &[("network.node-down", "node/n001", 40..100)]);
}

#[test]
fn the_pings_that_an_outage_lost_are_no_second_fault_although_its_agent_is_slow_to_recover() {
    for seed in 0..14 {
        let start = 35 + seed as i64;
        let troubles = [(Dead(11), start..start + 10), (Starved(11), start..start + 19)];
        let world = World::new(20, &troubles, seed).of_plain_hosts().run_until(start + 30);
        assert_incidents(&world, &[(UNREACHABLE, "node/n011", start..start + 10)]);
    }
}

#[test]
fn ping_that_stops_working_on_its_own_is_an_incident() {
    for hosts in [3, 30] {
        let world = World::new(hosts, &[(PingBlocked(2), 40..70)], 0).of_plain_hosts().run_until(95);
        assert_incidents(&world, &[("network.icmp", "node/n002", 40..70)]);
    }
}

#[test]
fn two_faults_that_overlap_keep_their_own_times() {
    let world = watch(8, &[(Link(5, 6), 40..120), (Dead(3), 70..90)], 150, 2);
    assert_incidents(
        &world,
        &[("network.link", "link/n005/n006", 40..120), (UNREACHABLE, "node/n003", 70..90)],
    );
}

#[test]
fn loss_is_one_incident_on_its_node_until_it_stops() {
    for (share, seed) in [(0.05, 0), (0.05, 1), (0.3, 2), (0.3, 3)] {
        let incidents = data(&watch(5, &[(LossInto(3, share), 40..140)], 230, seed).outcome()).incidents;
        let [Incident { code, subject, ended: Some(ended), .. }] = &incidents[..] else {
            panic!("{incidents:#?}")
        };
        assert_eq!([code, subject], ["network.loss", "node/n003"]);
        assert!(ended.as_second().abs_diff(140) <= 5, "{incidents:#?}");
    }
}

#[test]
fn a_fault_behind_a_service_is_one_incident_for_as_long_as_it_lasts() {
    for seed in 0..3 {
        for (trouble, code, subject) in [
            (HalfOfServices(2), "network.service", "node/n002"),
            (DnsPodDown(1), "network.dns", "pod/kube-system/1"),
        ] {
            assert_incidents(&watch(3, &[(trouble, 40..340)], 420, seed), &[(code, subject, 40..340)]);
        }
    }
}

#[test]
fn an_outage_that_ends_while_no_agent_can_be_reached_is_found_afterwards() {
    let world = watch(4, &[(ApiDown, 40..120), (PodsCutOff(2), 60..75)], 150, 3);
    assert_incidents(
        &world,
        &[("network.endpoint", "endpoint/apiserver-internal", 40..120), (UNREACHABLE, "node/n002", 60..75)],
    );
    assert_eq!(data(&world.outcome()).gaps, []);
}

#[test]
fn a_link_that_broke_unseen_is_found_whichever_of_its_ends_reports_first() {
    for (last, delay) in [(1, 0), (1, 3), (1, 8), (1, 20), (2, 8), (2, 20), (0, 8)] {
        let troubles = [(ApiDown, 40..80), (Link(1, 2), 55..67), (KubeletDown(last), 40..80 + delay)];
        let incidents = data(&watch(3, &troubles, 130, 3).outcome()).incidents;
        let subjects = Vec::from_iter(incidents.iter().map(|incident| incident.subject.as_str()));
        assert_eq!(subjects, ["endpoint/apiserver-internal", "link/n001/n002"], "n{last} after {delay} s");
    }
}

#[test]
fn a_silent_agent_is_a_gap_and_its_incident_does_not_close() {
    let silent = [(KubeletDown(1), 60..500), (KubeletDown(2), 60..500)];
    let outcome = watch(4, &silent, 100, 4).outcome();
    assert_eq!(
        lines(&outcome),
        ["unknown network.not-covered node/n001", "unknown network.not-covered node/n002"]
    );
    assert!(!outcome.measured.contains(&"node/n001".to_owned()) && data(&outcome).gaps.len() == 2);

    let world =
        watch(4, &[&silent[..], &[(Link(2, 3), 40..500), (KubeletDown(3), 60..500)]].concat(), 150, 4);
    assert_incidents(&world, &[("network.link", "link/n002/n003", 40..OPEN)]);
}

#[test]
fn many_silent_agents_or_a_node_list_that_cannot_be_read_put_the_whole_cluster_in_doubt() {
    let silent = [1, 2, 3, 4].map(|host| (KubeletDown(host), 60..500));
    assert_eq!(lines(&watch(6, &silent, 100, 4).outcome()), ["unknown network.not-covered cluster"]);

    let mut world = watch(3, &[], 100, 4);
    world.observer.api_problem = Some((0, "forbidden".to_owned()));
    assert_eq!(lines(&world.outcome()), ["unknown network.not-covered cluster"]);
}

#[test]
fn a_watch_that_has_not_warmed_up_is_no_pass_and_an_old_fault_has_no_known_start() {
    let world = watch(3, &[(PodsCutOff(1), 0..500)], 10, 5);
    assert_eq!(Status::of(&world.outcome().findings), Status::Unknown);
    let outcome = world.run_until(40).outcome();
    assert_eq!(lines(&outcome), ["fail network.node-unreachable node/n001"]);
    assert!(data(&outcome).incidents[0].may_be_older && outcome.findings[0].since.is_none());
}

#[test]
fn the_next_watch_continues_an_incident_or_closes_it_only_on_evidence() {
    let second = |number| Timestamp::from_second(number).unwrap();
    let inherited = Incident {
        code: UNREACHABLE.to_owned(),
        subject: "node/n001".to_owned(),
        severity: Severity::Fail,
        started: second(-300),
        may_be_older: false,
        ended: None,
        evidence: String::new(),
    };
    for (trouble, end) in [(PodsCutOff(1), OPEN), (KubeletDown(1), OPEN), (KubeletDown(2), -20)] {
        let mut world = watch(4, &[(trouble, 0..500)], 130, 6);
        world.observer.tracker.inherit(inherited.clone(), "", -20_000);
        assert_incidents(&world.run_until(160), &[(UNREACHABLE, "node/n001", -300..end)]);
    }
}

/// Prints, for `ci/bench watch-simulated`, how many outages of each length were missed or mistimed.
#[test]
#[ignore = "a benchmark"]
fn benchmark_outages() {
    for (hosts, runs) in [(30, 20), (100, 10), (1_000, 3)] {
        for (name, length) in [("node", 10), ("pods", 10), ("link", 10), ("link", 20)] {
            let is_wrong = |seed: &u64| {
                let start = 40 + *seed as i64;
                let mut world = World::new(hosts, &[], *seed).run_until(start);
                // With a sample of peers, only some links are probed.
                let edge = world.observer.sweep.jobs[0]
                    .edges
                    .iter()
                    .filter(|edge| edge.src == 7)
                    .nth(*seed as usize)
                    .unwrap();
                let (trouble, subject) = match name {
                    "node" => (Dead(7), "node/n007".to_owned()),
                    "pods" => (PodsCutOff(7), "node/n007".to_owned()),
                    _ => (Link(7, edge.dest), format!("link/n007/n{:03}", edge.dest)),
                };
                world.add(trouble, start..start + length);
                let incidents = data(&world.run_until(start + length + 25).outcome()).incidents;
                let is_timed = |it: &Incident| {
                    it.started.as_second().abs_diff(start) <= 5
                        && it.ended.is_some_and(|end| end.as_second().abs_diff(start + length) <= 5)
                };
                !matches!(&incidents[..], [one] if one.subject == subject && is_timed(one))
            };
            println!("outages {hosts} {name} {length} {runs} {}", (0..runs).filter(is_wrong).count());
        }
    }
}
