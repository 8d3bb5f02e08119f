use std::time::Duration;

use keelwatch_results::{Run, Scope, Sighting};
use proptest::{prelude::*, test_runner::RngSeed};

use super::{
    Fault::{self, *},
    sweep,
};
use crate::{
    blame::{explain, simulated::lines},
    model::HostId,
    publish,
};

fn findings(hosts: u32, faults: &[Fault], seed: u64) -> Vec<String> {
    lines(&explain(&sweep(hosts, faults, seed).0))
}

#[test]
fn each_partial_fault_is_one_finding_that_says_where_and_how_often() {
    for (hosts, fault, expected, words) in [
        (3, LossInto(2, 0.05), "warn network.loss node/n2", "lost to n2 from 2 other nodes"),
        (3, LossOutOf(2, 0.3), "warn network.loss node/n2", "lost from n2 to 2 other nodes"),
        (3, LossInto(2, 0.8), "fail network.loss node/n2", "datagrams"),
        (3, LossOnLink(2, 1, 0.05), "warn network.loss link/n2/n1", "lost from n2 to n1"),
        (9, LossBetweenZones(1, 0, 0.05), "warn network.loss zones/z1/z0", "lost from z1 to z0"),
        (3, LossEverywhere(0.05), "warn network.loss cluster", "between any two nodes"),
        (3, SlowNode(2), "warn network.latency node/n2", "took too long"),
        (3, ServiceBlackHole(2, 0.5), "fail network.service node/n2", "%)"),
        (3, ServiceBlackHole(2, 0.8), "fail network.service node/n2", "fail in part"),
        (3, ServicesLoseFirstSyn, "fail network.service cluster", "need a retry"),
        (3, DnsPodDrops(1, 1.0), "fail network.dns pod/kube-system/1", "on n1, one of 2"),
        (6, DnsPodDrops(1, 0.4), "fail network.dns pod/kube-system/1", "lookups"),
        (3, ApiServerDrops(1, 1.0), "fail network.endpoint endpoint/apiserver/1", "Through its Service"),
        (3, OnlyTcpBetweenNodes, "info network.filtered cluster", "Ping gets no answer either"),
        (2, OnlyTcpBetweenNodes, "info network.filtered cluster", "UDP does not get through"),
    ] {
        for seed in 0..10 {
            let verdict = explain(&sweep(hosts, &[fault], seed).0);
            assert_eq!(lines(&verdict), [expected], "{fault:?} with seed {seed}");
            assert!(verdict[0].finding.message.contains(words), "{}", verdict[0].finding.message);
        }
    }
}

#[test]
fn a_healthy_cluster_is_quiet_and_cheap() {
    for (hosts, seed) in (0..60).map(|seed| (2 + seed as u32 % 6, seed)).chain([(40, 1)]) {
        assert_eq!(findings(hosts, &[], seed), [""; 0], "{hosts} hosts with seed {seed}");
    }
    let (sweep, _) = sweep(40, &[], 2);
    let tries: u32 = sweep.edges().map(|(_, _, edge)| edge.tally.observations).sum();
    assert!((tries as usize) < 3 * sweep.edges().count(), "{tries}");
}

#[test]
fn an_agent_that_is_too_busy_to_echo_at_first_is_no_loss_and_hides_none() {
    for hosts in [3, 20] {
        assert_eq!(findings(hosts, &[Fault::AgentIsBusyAtFirst(1)], 1), [""; 0]);
        let lossy = [Fault::AgentIsBusyAtFirst(1), Fault::LossInto(1, 0.05)];
        assert_eq!(findings(hosts, &lossy, 1), ["warn network.loss node/n1"]);
    }
}

#[test]
fn agents_that_wait_for_a_cpu_for_some_seconds_are_measured_again() {
    for (hosts, share, seed) in
        (0..30).map(|seed| ([3, 8][seed as usize % 2], [0.1, 0.5, 1.0][seed as usize % 3], seed))
    {
        let (sweep, _) = sweep(hosts, &[AgentsAreStarvedFor(1, Duration::from_secs(8), share)], seed);
        assert_eq!(lines(&explain(&sweep)), [""; 0], "{hosts} hosts, {share} late, seed {seed}");
        assert!(
            sweep.notes[0].ends_with("on n1, so slow or unanswered probes were repeated."),
            "{:?}",
            sweep.notes
        );
        assert!(sweep.edges().all(|(_, _, edge)| edge.tally.observations > 0));
    }
}

#[test]
fn agents_that_always_answer_too_late_are_a_finding_with_a_note() {
    let (sweep, _) = sweep(3, &[AgentsAreStarvedFor(1, Duration::MAX, 0.5)], 1);
    assert!(explain(&sweep).iter().any(|it| it.finding.counts() && it.finding.subject == "node/n1"));
    assert!(sweep.notes[0].contains("on n1, even when their probes were repeated"), "{:?}", sweep.notes);
}

#[test]
fn a_wait_for_a_cpu_hides_no_fault() {
    for (fault, expected) in [
        (LossInto(2, 0.05), "warn network.loss node/n2"),
        (LossOnLink(2, 1, 0.1), "warn network.loss link/n2/n1"),
        (LossInto(2, 1.0), "fail network.node-unreachable node/n2"),
        (SlowNode(2), "warn network.latency node/n2"),
        (ServiceBlackHole(2, 0.5), "fail network.service node/n2"),
        (DnsPodDrops(1, 0.4), "fail network.dns pod/kube-system/1"),
    ] {
        for seed in 0..10 {
            let starved = (0..4).map(|host| AgentsAreStarvedFor(host, Duration::MAX, 0.0));
            let faults = Vec::from_iter(starved.chain([fault]));
            assert_eq!(findings(4, &faults, seed), [expected], "{fault:?} with seed {seed}");
        }
    }
}

#[test]
fn a_little_loss_does_not_hide_a_service_fault_on_the_same_node() {
    assert_eq!(
        findings(4, &[LossInto(2, 0.05), ServiceBlackHole(2, 0.6)], 1),
        ["fail network.service node/n2", "warn network.loss node/n2"]
    );
}

#[test]
fn a_pod_whose_network_comes_late_is_excused_within_the_budget_and_hides_nothing() {
    let late = |seconds| PodHasNoNetworkFor(2, Duration::from_secs(seconds));
    for seed in 0..10 {
        let (sweep, _) = sweep(3, &[late(45)], seed);
        assert!(explain(&sweep).is_empty() && sweep.hosts[2].warm_up >= Some(Duration::from_secs(45)));
    }
    assert_eq!(findings(3, &[late(45), ServiceBlackHole(1, 0.5)], 1), ["fail network.service node/n1"]);
    assert_eq!(findings(3, &[late(600)], 1), ["fail network.node-unreachable node/n2"]);
}

#[test]
fn a_total_fault_does_not_use_up_the_warm_up() {
    let (sweep, simulated_time) = sweep(4, &[LossInto(2, 1.0)], 1);
    assert_eq!(lines(&explain(&sweep)), ["fail network.node-unreachable node/n2"]);
    assert!(simulated_time <= Duration::from_secs(16), "{simulated_time:?}");
}

#[test]
fn a_run_that_saw_failures_resolves_nothing_about_their_nodes_links_or_endpoints() {
    let (sweep, _) = sweep(4, &[LossOnLink(1, 2, 0.3)], 1);
    let outcome =
        publish::outcome(&sweep, explain(&sweep), Scope::default(), [jiff::Timestamp::UNIX_EPOCH; 2]);
    let run = Run::new("prod".parse().unwrap(), None, outcome, 0);
    let sighting = Sighting::of(&run, [].into_iter());
    let subjects = ["node/n1", "link/n2/n1", "endpoint/cluster-dns", "node/n3", "link/n0/n3"];
    assert_eq!(
        subjects.map(|subject| sighting.rules_out(subject, &run.scope)),
        [false, false, false, true, true]
    );
}

/// Up to two faults that share no node, each with the subject of its finding.
fn planted() -> impl Strategy<Value = (u32, Vec<(Fault, String)>)> {
    let fault_at = |host: HostId| {
        prop_oneof![
            (0.05..0.7).prop_map(move |share| (LossInto(host, share), format!("loss node/n{host}"))),
            (0.05..0.7).prop_map(move |share| (LossOutOf(host, share), format!("loss node/n{host}"))),
            (0.1..0.7).prop_map(move |share| (
                LossOnLink(host, host + 1, share),
                format!("loss link/n{host}/n{}", host + 1)
            )),
        ]
    };
    prop_oneof![
        4 => (3..8u32, fault_at(1)).prop_map(|(hosts, fault)| (hosts, vec![fault])),
        3 => (7..14u32, fault_at(1), fault_at(4)).prop_map(|(hosts, first, second)| (hosts, vec![first, second])),
        1 => (3..25u32, 0.2..0.9).prop_map(|(hosts, share)| (hosts, vec![(ServiceBlackHole(2, share), "service node/n2".to_owned())])),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn partial_faults_are_named_and_nothing_else_is((hosts, faults) in planted(), seed: u64) {
        let (faults, mut expected): (Vec<_>, Vec<_>) = faults.into_iter().unzip();
        let mut found: Vec<_> = findings(hosts, &faults, seed).iter().map(|line| line["warn network.".len()..].to_owned()).collect();
        found.sort();
        expected.sort();
        prop_assert_eq!(found, expected);
    }
}
