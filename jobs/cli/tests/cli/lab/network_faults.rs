//! Partial faults and dead nodes, planted by ci/fault. `ci/bench network-faults` repeats them and times them.

use std::{process::Command, thread::sleep, time::Duration};

use keelwatch_testkit::process::{stdout_of, wait_for};

use super::{
    IMAGE, admin, kubectl,
    network::{start_sweep, sweep},
};
use crate::support::{Finish, NONE, Ran, source_root};

/// It is cleared when this is dropped.
pub struct Fault(&'static str);

impl Fault {
    pub fn plant(name: &'static str) -> Self {
        let fault = Self(name);
        fault.run("plant");
        fault
    }

    fn run(&self, verb: &str) {
        stdout_of(Command::new(source_root().join("ci/fault")).args([verb, self.0]));
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        self.run("clear");
    }
}

/// The only finding must end with `finding`, so that its severity may be left out.
#[track_caller]
fn assert_finds(ran: &Ran, finding: &str, words: &str) {
    let all = ran.result()["findings"].clone();
    let is_right = matches!(&ran.findings()[..], [only] if only.ends_with(finding));
    assert!(is_right && all[0]["message"].as_str().unwrap().contains(words), "{all:#}");
}

#[test]
#[ignore = "needs the lab"]
fn each_partial_fault_gives_exactly_its_finding() {
    let pod = kubectl("-n kube-system get pods -l k8s-app=kube-dns -o jsonpath={.items[0].metadata.name}");
    for (fault, finding, words) in [
        ("half-of-services", "fail network.service node/w1", "%)"),
        ("first-syn", "fail network.service cluster", "need a retry"),
        ("one-dns-pod", &format!("fail network.dns pod/kube-system/{pod}"), "one of 2"),
        ("full-conntrack", "network.loss node/w1", "needed a retry"),
        ("5-percent-loss", "warn network.loss node/w1", "lost to w1"),
        ("only-tcp", "info network.filtered cluster", "Ping gets no answer either"),
        ("no-free-address", "fail network.no-pod-network node/w1", "no IP addresses available"),
        ("stale-kube-proxy", "fail network.endpoint endpoint/cluster-ip", "pods on w1"),
    ] {
        let _fault = Fault::plant(fault);
        assert_finds(&sweep(""), finding, words);
    }
}

#[test]
#[ignore = "needs the lab"]
fn slow_a_wildcard_record_is_named_with_its_search_domain() {
    let _fault = Fault::plant("wildcard");
    assert_finds(&sweep("").exits(1), "fail network.dns endpoint/cluster-dns", "search domain corp.example");
}

#[test]
#[ignore = "needs the lab"]
fn slow_a_link_that_was_down_for_part_of_the_sweep_is_a_finding() {
    let coordinator = start_sweep(&admin(), "--duration 50s");
    wait_for("the sweep's Service", 120, || {
        (!kubectl("get services -l keelwatch/run -o name").is_empty()).then_some(())
    });
    sleep(Duration::from_secs(10));
    let fault = Fault::plant("one-way-drop");
    sleep(Duration::from_secs(20));
    drop(fault);
    assert_finds(&coordinator.ran(), "warn network.link link/w1/w2", "the latest probes succeeded");
}

/// For an hour afterwards, a sweep with no stored run reports the node, so ci/long runs this last.
#[test]
#[ignore = "needs the lab"]
fn slow_last_a_dead_node_is_one_failure_and_its_return_is_reported_once() {
    let user = admin();
    let audit = |audits: &str| user.run(&format!("audit {audits} --image {IMAGE} -o json"));
    assert_eq!(audit("network").exits(0).findings(), NONE);

    let fault = Fault::plant("dead-node");
    let dead = audit("network").exits(1);
    assert_finds(&dead, "fail network.node-down node/w1", "not Ready since");
    let marked =
        kubectl("get node w1 -o jsonpath={.status.conditions[?(@.type==\"Ready\")].lastTransitionTime}");
    assert_eq!(dead.result()["findings"][0]["since"], marked);
    audit("clock --quick");
    audit("certs --hosts");
    let comment = user.run("report -o markdown").stdout;
    assert!(comment.contains("1 failure\n") && comment.contains("<br>Also `clock."), "{comment}");

    drop(fault);
    // Times are in whole seconds, so a return in the second that a run begins in is reported by the next run too.
    sleep(Duration::from_secs(1));
    let back = audit("network").exits(0);
    assert_finds(&back, "warn network.node-down node/w1", "was not Ready from");
    assert!(back.result()["findings"][0]["until"].as_str() > Some(&marked));
    assert_eq!(audit("network").exits(0).findings(), NONE);
}
