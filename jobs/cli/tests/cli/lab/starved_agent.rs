//! An agent that really waits for a CPU. It needs no cluster, but takes a core, so it runs alone with the slow tests.

use std::{
    io::{BufRead, BufReader},
    thread::sleep,
    time::Duration,
};

use keelwatch_testkit::process::Background;

use crate::{
    network::Hosts,
    support::{Finish, NONE},
};

#[test]
#[ignore = "keeps a core busy"]
fn slow_an_agent_that_is_starved_for_six_seconds_is_a_note_and_no_finding() {
    let hosts = Hosts::start(2);
    let on_first_core = |words: &[&str]| {
        Background::start(hosts.user.command("taskset").args(["--cpu-list", "0"]).args(words))
    };
    let agent = "agent --name c --address 127.0.0.1 --port 0 --token-file token".split(' ');
    let with_least_priority = ["chrt", "--idle", "0", env!("CARGO_BIN_EXE_keelwatch")];
    let mut agent = on_first_core(&Vec::from_iter(with_least_priority.into_iter().chain(agent)));
    let mut log = BufReader::new(agent.0.stderr.take().unwrap()).lines();
    let address = log.next().unwrap().unwrap().rsplit(' ').next().unwrap().to_owned();
    hosts.user.write("peers", format!("{}\nc {address}", hosts.peers()));

    let flags = "--peers peers --agent-token-file token --duration 12s --period 1s --no-store -o json";
    let sweep = hosts.user.keelwatch(&format!("audit network {flags}")).spawn().unwrap();
    sleep(Duration::from_secs(3));
    let busy = [(); 3].map(|()| on_first_core(&["sha256sum", "/dev/zero"]));
    sleep(Duration::from_secs(6));
    drop(busy);

    let ran = sweep.ran().exits(0);
    assert_eq!(ran.findings(), NONE);
    let notes = ran.result()["data"]["notes"].to_string();
    assert!(notes.contains("wait for a CPU on") && notes.contains("c, so slow or unanswered"), "{notes}");
}
