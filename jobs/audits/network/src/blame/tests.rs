use std::{
    collections::{BTreeSet, HashSet},
    time::Duration,
};

use keelwatch_results::network::{
    Check, ErrorClass,
    Network::{self, Host, Pod},
};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    explain,
    simulated::{SimulatedFault, lines, sweep},
};
use crate::{
    model::{CLUSTER_DNS, Destinations, Edge, End, EndpointTarget, Gap, GapKind, HostId, Job, Sweep},
    tally::{Grade, State, Tally, Try},
};

const UNSURE: &str = "would give the same results";

fn failing(class: ErrorClass) -> Tally {
    let grade = if class == ErrorClass::Slow { Grade::Slow } else { Grade::Failed };
    Tally::of(&vec![Try::graded(grade, class, ""); 3])
}

/// Adds a job in which each pod probes one endpoint, and those on `broken` fail.
fn add_endpoint(
    sweep: &mut Sweep,
    subject: &str,
    check: Check,
    backends: &[End],
    broken: &[HostId],
    class: ErrorClass,
) {
    let target = EndpointTarget {
        name: subject.to_owned(),
        subject: subject.to_owned(),
        backends: backends.to_vec(),
        ..Default::default()
    };
    let tally = |src| {
        if broken.contains(&src) { failing(class) } else { Tally { state: State::Ok, ..Default::default() } }
    };
    let edges = (0..sweep.hosts.len() as u32).map(|src| Edge { src, dest: 0, tally: tally(src) }).collect();
    sweep.jobs.push(Job {
        id: subject.to_owned(),
        check,
        from: Pod,
        to: Destinations::Endpoints(vec![target]),
        period: Duration::ZERO,
        edges,
    });
}

#[test]
fn each_kind_of_fault_is_one_finding_with_its_code() {
    for (fault, expected) in [
        (SimulatedFault::NodeIn(3, Pod), "network.node-unreachable node/n3"),
        (SimulatedFault::NodeOut(3, Host), "network.node-egress node/n3"),
        (SimulatedFault::NodeDown(3), "network.node-unreachable node/n3"),
        (SimulatedFault::Link(5, 2), "network.link link/n5/n2"),
        (SimulatedFault::Zones(2, 0), "network.link zones/z2/z0"),
        (SimulatedFault::Partition(4), "network.partition cluster"),
        (SimulatedFault::Ipv6, "network.family family/ipv6"),
        (SimulatedFault::Mtu(3), "network.mtu node/n3"),
    ] {
        let verdict = explain(&sweep(12, 3, &[fault], 1));
        assert_eq!(lines(&verdict), [format!("fail {expected}")]);
        assert!(!verdict[0].finding.message.contains(UNSURE), "{}", verdict[0].finding.message);
    }
}

#[test]
fn of_four_nodes_only_b_to_a_fails_and_no_node_is_blamed() {
    assert_eq!(
        lines(&explain(&sweep(4, 1, &[SimulatedFault::Link(1, 0)], 1))),
        ["fail network.link link/n1/n0"]
    );
}

#[test]
fn a_lost_answer_blames_the_way_back() {
    let mut sweep = sweep(3, 1, &[SimulatedFault::Link(0, 1), SimulatedFault::Link(1, 0)], 1);
    assert!(explain(&sweep)[0].finding.message.contains("in both directions"));
    for edge in
        sweep.jobs.iter_mut().flat_map(|job| &mut job.edges).filter(|edge| (edge.src, edge.dest) == (0, 1))
    {
        edge.tally.problem.as_mut().unwrap().answer_lost = true;
    }
    assert_eq!(lines(&explain(&sweep)), ["fail network.link link/n1/n0"]);
}

#[test]
fn with_two_nodes_the_finding_says_what_else_it_could_be() {
    let verdict =
        explain(&sweep(2, 1, &[SimulatedFault::NodeIn(1, Pod), SimulatedFault::NodeOut(1, Pod)], 1));
    assert_eq!(lines(&verdict), ["fail network.node-unreachable node/n1"]);
    assert!(
        verdict[0]
            .finding
            .message
            .contains("would give the same results for a fault of the link between n0 and n1")
    );
}

#[test]
fn a_node_with_many_broken_links_and_links_all_over_are_one_finding_each() {
    let some_peers: Vec<_> = (1..12).map(|src| SimulatedFault::Link(src, 0)).collect();
    assert_eq!(lines(&explain(&sweep(40, 1, &some_peers, 1))), ["fail network.node-unreachable node/n0"]);
    let all_over: Vec<_> = (0..40).map(|src| SimulatedFault::Link(src, (src + 7) % 40)).collect();
    assert_eq!(lines(&explain(&sweep(40, 1, &all_over, 1))), ["fail network.link link/*"]);
}

#[test]
fn a_sampled_sweep_of_a_thousand_nodes_has_one_culprit_and_no_unprobed_failure() {
    assert_eq!(
        lines(&explain(&sweep(1_000, 3, &[SimulatedFault::NodeDown(7)], 1))),
        ["fail network.node-unreachable node/n7"]
    );
    assert!(explain(&sweep(1_000, 3, &[], 1)).is_empty());
}

#[test]
fn dns_that_fails_because_of_a_fault_between_nodes_is_no_second_finding() {
    for (fault, broken) in [
        (SimulatedFault::NodeIn(0, Pod), &[1, 2, 3][..]),
        (SimulatedFault::NodeOut(2, Pod), &[2]),
        (SimulatedFault::Link(0, 1), &[1]),
    ] {
        let mut sweep = sweep(4, 1, &[fault], 1);
        add_endpoint(&mut sweep, CLUSTER_DNS, Check::Dns, &[(0, Pod)], broken, ErrorClass::Dns);
        assert_eq!(Vec::from_iter(explain(&sweep).into_iter().map(|e| e.finding.subject)), [fault.subject()]);
    }
    let mut unrelated = sweep(4, 1, &[SimulatedFault::Link(2, 3)], 1);
    add_endpoint(&mut unrelated, CLUSTER_DNS, Check::Dns, &[(0, Pod)], &[0, 1, 2, 3], ErrorClass::Dns);
    add_endpoint(&mut unrelated, "registry", Check::Https, &[], &[0, 1, 2, 3], ErrorClass::Dns);
    assert_eq!(
        lines(&explain(&unrelated)),
        ["fail network.dns endpoint/cluster-dns", "fail network.link link/n2/n3"]
    );
}

#[test]
fn an_endpoint_is_blamed_when_many_fail_it_and_a_node_when_it_fails_many() {
    let mut sweep = sweep(5, 1, &[], 1);
    add_endpoint(&mut sweep, "registry", Check::Https, &[], &[0, 1, 2, 3, 4], ErrorClass::Tls);
    add_endpoint(&mut sweep, "cluster-ip", Check::Tcp, &[], &[3], ErrorClass::Timeout);
    add_endpoint(&mut sweep, CLUSTER_DNS, Check::Dns, &[], &[3], ErrorClass::Dns);
    assert_eq!(
        lines(&explain(&sweep)),
        ["fail network.endpoint endpoint/registry", "fail network.endpoint node/n3"]
    );
}

#[test]
fn udp_that_fails_for_all_pods_is_a_note_only_if_it_fails_for_the_hosts_too() {
    for (is_filtered_for_hosts, expected) in
        [(true, "info network.filtered cluster"), (false, "warn network.loss cluster")]
    {
        let mut sweep = sweep(4, 1, &[], 1);
        for tcp in sweep.jobs.clone() {
            let is_of_hosts =
                tcp.from == Network::Host && tcp.mesh().is_some_and(|to| to.network == Network::Host);
            let mut udp = Job { check: Check::Udp, ..tcp };
            if is_filtered_for_hosts || !is_of_hosts {
                udp.edges.iter_mut().for_each(|edge| edge.tally = failing(ErrorClass::Timeout));
            }
            sweep.jobs.push(udp);
        }
        assert_eq!(lines(&explain(&sweep)), [expected]);
    }
}

#[test]
fn nodes_whose_agents_did_not_run_never_pass() {
    for (kind, hosts, expected) in [
        (GapKind::Absent, 0..4, "unknown network.not-covered cluster"),
        (GapKind::NoPodNetwork, 1..2, "fail network.no-pod-network node/n1"),
    ] {
        let mut sweep = sweep(6, 1, &[], 1);
        let gap = |host| Gap { host: format!("n{host}"), network: None, kind, reason: "why".to_owned() };
        sweep.gaps.extend(hosts.map(gap));
        assert_eq!(lines(&explain(&sweep)), [expected]);
    }
}

#[test]
fn slow_paths_warn_and_ping_that_is_filtered_throughout_is_only_a_note() {
    let mut sweep = sweep(5, 1, &[], 1);
    let mut ping = Job { check: Check::Ping, ..sweep.jobs[0].clone() };
    ping.edges.iter_mut().for_each(|edge| edge.tally = failing(ErrorClass::Timeout));
    sweep.jobs[0]
        .edges
        .iter_mut()
        .filter(|edge| edge.dest == 2 && edge.src != 0)
        .for_each(|edge| edge.tally = failing(ErrorClass::Slow));
    sweep.jobs.push(ping);
    assert_eq!(lines(&explain(&sweep)), ["info network.icmp cluster", "warn network.latency node/n2"]);
}

#[test]
fn a_link_that_loses_every_ping_is_a_second_fault_only_if_it_is_not_the_lossy_link() {
    let loss = "warn network.loss link/n1/n2";
    for (ping_to, expected) in [(1, &[loss][..]), (3, &["warn network.icmp link/n2/n3", loss])] {
        let mut sweep = sweep(5, 1, &[], 1);
        let mut ping = Job { check: Check::Ping, ..sweep.jobs[0].clone() };
        for edge in ping.edges.iter_mut().filter(|edge| (edge.src, edge.dest) == (2, ping_to)) {
            edge.tally = Tally::of(&vec![Try::graded(Grade::Failed, ErrorClass::Timeout, ""); 20]);
        }
        let one_in_four = |number: u16| match number % 4 {
            0 => Try::graded(Grade::Failed, ErrorClass::Timeout, ""),
            _ => Try::clean(None),
        };
        let edges = sweep.jobs.iter_mut().flat_map(|job| &mut job.edges);
        for edge in edges.filter(|edge| (edge.src, edge.dest) == (1, 2)) {
            edge.tally = Tally::of(&Vec::from_iter((0..40).map(one_in_four)));
        }
        sweep.jobs.push(ping);
        assert_eq!(lines(&explain(&sweep)), expected);
    }
}

#[test]
fn a_wrong_answer_is_quoted_although_more_checks_were_slow() {
    let mut sweep = sweep(3, 1, &[], 1);
    let edges = [(0, 0), (0, 1), (0, 2)];
    let slow = Try::graded(Grade::Slow, ErrorClass::Slow, "slow");
    let wrong = Try::graded(Grade::Failed, ErrorClass::WrongAnswer, "wrong");
    for ((job, edge), tried) in edges.into_iter().zip([slow.clone(), wrong, slow]) {
        sweep.jobs[job].edges[edge].tally = Tally::of(&[tried]);
    }
    assert!(super::wording::summary(&sweep, &edges).ends_with(": wrong"));
}

/// Every size up to 500, with most cases on the small clusters where causes overlap.
fn planted() -> impl Strategy<Value = (u32, Vec<SimulatedFault>, u64)> {
    prop_oneof![30 => 3..12u32, 8 => 12..60u32, 1 => 60..130u32, 1 => 301..=500u32].prop_flat_map(|hosts| {
        let host = 0..hosts;
        let network = prop::sample::select(vec![Network::Host, Network::Pod]);
        let link = move |(a, step): (u32, u32)| SimulatedFault::Link(a, (a + step) % hosts);
        let mut kinds = vec![
            (host.clone(), network.clone())
                .prop_map(|(host, network)| SimulatedFault::NodeIn(host, network))
                .boxed(),
            (host.clone(), network)
                .prop_map(|(host, network)| SimulatedFault::NodeOut(host, network))
                .boxed(),
            host.clone().prop_map(SimulatedFault::NodeDown).boxed(),
            host.clone().prop_map(SimulatedFault::Mtu).boxed(),
            (host, 1..hosts).prop_map(link).boxed(),
            Just(SimulatedFault::Ipv6).boxed(),
        ];
        if hosts >= 12 {
            kinds.push(
                (0..3u32, 1..3u32)
                    .prop_map(|(zone, step)| SimulatedFault::Zones(zone, (zone + step) % 3))
                    .boxed(),
            );
            kinds.push((hosts / 3 + 1..hosts * 2 / 3).prop_map(SimulatedFault::Partition).boxed());
        }
        (Just(hosts), prop::collection::vec(prop::strategy::Union::new(kinds), 1..=3), any::<u64>())
    })
}

/// A link or a pair of zones is the same culprit whichever way it is broken.
fn undirected(subject: &str) -> BTreeSet<String> {
    subject.split('/').map(str::to_owned).collect()
}

/// Two partitions cut off the nodes between them from both sides. One that is paired with none of the others has
/// no working probe in that direction, and is rightly named.
fn alone_between_partitions(sweep: &Sweep, faults: &[SimulatedFault]) -> Vec<String> {
    let cuts = faults.iter().filter_map(|fault| match fault {
        SimulatedFault::Partition(cut) => Some(*cut),
        _ => None,
    });
    let working = sweep.edges().filter(|(_, _, edge)| edge.tally.state == State::Ok && edge.src != edge.dest);
    let (reaching, reached): (HashSet<_>, HashSet<_>) =
        working.map(|(_, _, edge)| (edge.src, edge.dest)).unzip();
    let between = cuts.clone().min().unwrap_or(0)..cuts.max().unwrap_or(0);
    let alone = between.filter(|host| !reaching.contains(host) || !reached.contains(host));
    alone.map(|host| SimulatedFault::NodeDown(host).subject()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500 / keelwatch_testkit::effort::stride() as u32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn planted_faults_are_explained_by_no_more_causes_and_by_themselves_unless_it_says_so((hosts, faults, seed) in planted()) {
        let zones = if hosts >= 12 { 3 } else { 1 };
        let sweep = sweep(hosts, zones, &faults, seed);
        let mut verdict = explain(&sweep);

        let explained: HashSet<_> = verdict.iter().flat_map(|explained| explained.edges.iter().copied()).collect();
        prop_assert!(sweep.edges().all(|(at, _, edge)| (edge.tally.state == State::Failed) == explained.contains(&at)));
        let alone = alone_between_partitions(&sweep, &faults);
        verdict.retain(|explained| !alone.contains(&explained.finding.subject));

        let planted: BTreeSet<_> = faults.iter().map(|fault| (matches!(fault, SimulatedFault::Mtu(_)), undirected(&fault.subject()))).collect();
        let found: BTreeSet<_> = verdict.iter().map(|e| (e.finding.code == "network.mtu", undirected(&e.finding.subject))).collect();
        prop_assert!(verdict.len() <= planted.len(), "{:?}", lines(&verdict));

        // Fewer causes than were planted is the right answer when they explain it all.
        let is_unsure = verdict.iter().any(|explained| explained.finding.message.contains(UNSURE));
        prop_assert!(found == planted || found.len() < planted.len() || is_unsure, "{:?}", lines(&verdict));
        // With room to spare, faults cannot pass for each other. One may still hide inside a larger one.
        let large = faults.iter().filter(|fault| matches!(fault, SimulatedFault::Zones(..) | SimulatedFault::Partition(_))).count();
        if hosts >= 30 && large <= 1 {
            prop_assert!(found.is_subset(&planted) && !is_unsure, "{:?}", lines(&verdict));
        }
    }
}

/// ci/bench runs this in a release build and reads the line. It asserts the answer, and not the time.
#[test]
#[ignore = "a benchmark"]
fn benchmark_blame() {
    for nodes in [5_000, 50_000] {
        let sweep = sweep(
            nodes,
            3,
            &[
                SimulatedFault::NodeDown(7),
                SimulatedFault::Zones(0, 1),
                SimulatedFault::Partition(nodes * 2 / 5),
            ],
            1,
        );
        let seconds = (0..3).map(|_| {
            let started = std::time::Instant::now();
            let verdict = explain(&sweep);
            assert_eq!(verdict.len(), 3, "{:#?}", Vec::from_iter(verdict.iter().map(|it| &it.finding)));
            started.elapsed().as_secs_f64()
        });
        println!("\nblame {nodes} {:.3}", seconds.fold(f64::MAX, f64::min));
    }
}
