//! `watch --peers`, on real agents and real sockets on loopback. The network crate simulates longer histories.

use std::{
    io::Write,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use keelwatch_agent::faults::Faults;
use keelwatch_testkit::process::{Background, free_port, stdout_of, wait_for};
use serde_json::Value;

use crate::{
    alerts::{chat, texts},
    network::Hosts,
    support::{Finish, NONE, User, signal},
};

fn watch(hosts: &Hosts, flags: &str) -> Command {
    hosts.user.write("peers.txt", hosts.peers());
    hosts.user.keelwatch(&format!(
        "watch --peers peers.txt --agent-token-file token --max-latency 2s -o json {flags}"
    ))
}

fn with_outage_of_b(from: u64, to: u64) -> Hosts {
    let outage = Some((Duration::from_secs(from), Duration::from_secs(to)));
    Hosts::start(3).plant(1, Faults { outage, ..Default::default() })
}

fn stored(user: &User) -> Option<Value> {
    serde_json::from_slice(&std::fs::read(user.path("keelwatch-results/hosts/network/latest.json")).ok()?)
        .ok()
}

#[test]
fn an_outage_is_announced_while_it_lasts_and_fails_the_watch_although_it_has_ended() {
    let chat = chat();
    let hosts = with_outage_of_b(20, 34);
    let ran = watch(&hosts, &format!("--duration 40s --notify-url {}", chat.url)).ran().exits(1);
    assert_eq!(ran.findings(), ["warn network.node-unreachable node/b"]);
    let [text] = &texts(&chat)[..] else { panic!("not one message: {ran:?}") };
    assert!(text.contains("❌ `node/b` `network.node-unreachable`") && text.contains("Since 20"), "{text}");

    let result = ran.result();
    let [incident] = &result["data"]["incidents"].as_array().unwrap()[..] else { panic!("{result}") };
    assert!(
        incident["severity"] == "fail" && incident["started"].as_str() < incident["ended"].as_str(),
        "{incident}"
    );
    assert_eq!(stored(&hosts.user).unwrap()["data"]["incidents"], result["data"]["incidents"]);
    assert_eq!(hosts.user.stored_runs("keelwatch-results", "main").len(), 1);
    assert!(hosts.user.run("report").exits(0).stdout.contains("Incidents and gaps"));
}

#[test]
fn the_next_watch_continues_the_incident_of_one_that_was_killed_and_records_the_gap() {
    let chat = chat();
    let hosts = with_outage_of_b(0, 600);
    let notify = format!("--notify-url {}", chat.url);
    let first = Background::start(&mut watch(&hosts, &notify));
    wait_for("the record of the message", 120, || {
        hosts.user.path("keelwatch-results/hosts/network/notified.json").exists().then_some(())
    });
    drop(first);
    let before = stored(&hosts.user).unwrap();
    std::thread::sleep(Duration::from_secs(10));

    let ran = watch(&hosts, &format!("--duration 1s {notify}")).ran().exits(1);
    assert_eq!(ran.findings(), ["fail network.node-unreachable node/b", "info network.not-watched watch"]);
    let data = &ran.result()["data"];
    assert_eq!(data["incidents"][0]["started"], before["data"]["incidents"][0]["started"]);
    assert_eq!(data["gaps"][0]["started"], before["finished"]);
    assert_eq!(texts(&chat).len(), 1);
}

#[test]
#[ignore = "takes a minute"]
fn slow_an_outage_while_the_watch_is_frozen_is_found_afterwards() {
    let thaw_at = Instant::now() + Duration::from_secs(50);
    let hosts = with_outage_of_b(35, 45);
    let running = watch(&hosts, "--duration 48s").spawn().unwrap();
    wait_for("the first commit", 120, || stored(&hosts.user));
    signal(&running, "STOP");
    std::thread::sleep(thaw_at - Instant::now());
    signal(&running, "CONT");
    assert_eq!(running.ran().exits(1).findings(), ["warn network.node-unreachable node/b"]);
}

#[test]
fn an_agent_that_stops_is_a_gap_and_no_fault_of_the_network() {
    let mut hosts = Hosts::start(3);
    let running = watch(&hosts, "--duration 30s --fail-on unknown").spawn().unwrap();
    wait_for("the first commit", 120, || stored(&hosts.user));
    hosts.agents.remove(2);
    let ran = running.ran().exits(1);
    assert_eq!(ran.findings(), ["unknown network.not-covered node/c"]);
    assert_eq!(ran.result()["measured"], serde_json::json!(["node/a", "node/b"]));
}

#[test]
#[ignore = "needs promtool and curl"]
fn its_counters_only_grow_and_ctrl_c_ends_it_with_a_result() {
    let hosts = Hosts::start(2);
    let address = format!("127.0.0.1:{}", free_port());
    let running = watch(&hosts, &format!("--metrics-address {address}")).spawn().unwrap();
    wait_for("the first commit", 120, || stored(&hosts.user));
    let scrape = || {
        stdout_of(hosts.user.command("curl").args([
            "-sSf",
            "--max-time",
            "30",
            &format!("http://{address}/metrics"),
        ]))
    };
    let count = |status: &str| {
        let series = format!(
            "nwpd_aggregated_observations{{src=\"a\",dest=\"b\",jobid=\"tcp-n2n\",status=\"{status}\"}} "
        );
        scrape().lines().find_map(|line| line.strip_prefix(&series)?.parse::<u32>().ok()).unwrap()
    };
    let first = count("ok");
    wait_for("the counter to grow", 30, || (count("ok") > first).then_some(()));
    assert_eq!(count("failed"), 0);
    assert!(scrape().contains(r#"keelwatch_run_status{cluster="hosts",audit="network",status="pass"} 1"#));

    let mut promtool =
        hosts.user.command("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    writeln!(promtool.stdin.take().unwrap(), "{}", scrape()).unwrap();
    let complaints = promtool.ran().stderr;
    assert!(complaints.lines().all(|line| line.starts_with("nwpd_")), "{complaints}");

    signal(&running, "INT");
    assert_eq!(running.ran().exits(0).findings(), NONE);
}

#[test]
fn a_watch_that_cannot_begin_says_why_and_stores_nothing() {
    let hosts = Hosts::start(2);
    watch(&hosts, "--duration 0s").ran().exits(2).says("--duration must be more than 0");
    watch(&hosts, "--metrics-address 9090").ran().exits(2).says("is not ADDRESS:PORT");
    watch(&hosts, &format!("--metrics-address {}", hosts.agents[0].1))
        .ran()
        .exits(2)
        .says("cannot listen on");
    hosts.user.write("token", "another-token-than-the-agents-have");
    watch(&hosts, "").ran().exits(2).says("no agent can be reached").says("another token");
    assert!(stored(&hosts.user).is_none());
}
