//! `audit network --peers`, on real agents and real sockets on loopback.

use std::{
    io::{BufRead, BufReader, Write},
    net::{SocketAddr, TcpListener, TcpStream, UdpSocket},
    process::Stdio,
    sync::LazyLock,
    time::Duration,
};

use keelwatch_agent::{
    Agent, AgentConfig, Key,
    faults::{Faults, Relay},
};
use keelwatch_testkit::{
    fake::Scenario,
    process::{Background, free_port},
    tls::Identity,
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::support::{Finish, NONE, Ran, User};

pub const TOKEN: &str = "a-token-for-tests-only";
const SWEEP: &str =
    "audit network --peers peers.txt --agent-token-file token --probe-timeout 1s --max-latency 1s -o json";

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Hosts a, b, c and so on.
pub struct Hosts {
    pub user: User,
    pub agents: Vec<(Agent, SocketAddr)>,
    /// For each host, what the peers file says after its name.
    lines: Vec<String>,
    relays: Vec<Relay>,
}

impl Hosts {
    pub fn start(count: u8) -> Self {
        let _in_runtime = RUNTIME.enter();
        let start = |index: u8| {
            let config = AgentConfig {
                name: name(index.into()),
                key: Key::new(TOKEN),
                accept_tasks_over_network: true,
                etc: "/nonexistent".into(),
            };
            let mut agent = Agent::new(config);
            let address = agent.listen(([127, 0, 0, 1], 0).into()).unwrap();
            (agent, address)
        };
        let agents: Vec<_> = (0..count).map(start).collect();
        let user = User::new();
        user.write("token", format!("{TOKEN}\r\n"));
        Self {
            user,
            lines: agents.iter().map(|(_, address)| address.to_string()).collect(),
            agents,
            relays: Vec::new(),
        }
    }

    pub fn plant(mut self, host: usize, faults: Faults) -> Self {
        let _in_runtime = RUNTIME.enter();
        let agent = self.agents[host].1;
        self.relays.push(Relay::start(agent, faults).unwrap());
        self.lines[host] = format!("{} control={agent}", self.relays.last().unwrap().address);
        self
    }

    pub fn peers(&self) -> String {
        let lines =
            self.lines.iter().enumerate().map(|(index, line)| format!("{} {line}\r\n\r\n", name(index)));
        format!("\u{feff}{}", lines.collect::<String>().trim_end())
    }

    fn command(&self, flags: &str) -> std::process::Command {
        self.user.write("peers.txt", self.peers());
        self.user.keelwatch(&format!("{SWEEP} {flags}"))
    }

    fn sweep(&self, flags: &str) -> Ran {
        self.command(flags).ran().never_shows(TOKEN)
    }
}

fn name(index: usize) -> String {
    char::from(b'a' + index as u8).to_string()
}

fn message(ran: &Ran) -> String {
    ran.result()["findings"][0]["message"].as_str().unwrap().to_owned()
}

fn edges(result: &Value, job: &str) -> Vec<Value> {
    result["data"]["edges"].as_array().unwrap().iter().filter(|edge| edge["job"] == job).cloned().collect()
}

#[test]
fn a_healthy_sweep_covers_every_pair_and_never_uses_a_proxy() {
    let hosts = Hosts::start(4);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", proxy.local_addr().unwrap());
    let ran = hosts
        .command("")
        .envs(["HTTP_PROXY", "http_proxy", "ALL_PROXY"].map(|name| (name, &address)))
        .ran()
        .exits(0);
    assert_eq!(ran.findings(), NONE);
    let result = ran.result();
    assert_eq!(
        result["data"]["coverage"],
        json!({"nodes": 4, "covered_nodes": 4, "pairs": 12, "probed_pairs": 12})
    );
    assert_eq!(
        edges(&result, "tcp-n2n")
            .iter()
            .filter(|edge| edge["status"] == "ok" && edge["latency_us"].as_u64() > Some(0))
            .count(),
        12
    );
    proxy.set_nonblocking(true).unwrap();
    assert!(proxy.accept().is_err());
    assert_eq!(hosts.user.stored_runs("keelwatch-results", "main").len(), 1);
}

#[test]
fn one_direction_of_one_pair_is_one_link_and_can_be_queried() {
    let hosts = Hosts::start(4).plant(0, Faults { drop_from: vec![1], ..Default::default() });
    assert_eq!(hosts.sweep("--ping=false").exits(1).findings(), ["fail network.link link/b/a"]);

    let query = |filters: &str| {
        let rows: Vec<Value> =
            serde_json::from_str(&hosts.user.run(&format!("query -o json {filters}")).exits(0).stdout)
                .unwrap();
        Vec::from_iter(
            rows.iter()
                .map(|row| ["job", "src", "dest", "status"].map(|key| row[key].as_str().unwrap()).join(" ")),
        )
    };
    assert_eq!(query("--failed-only --since 1h"), ["tcp-n2n b a failed", "udp-n2n b a failed"]);
    assert_eq!(query("--src a --dest b --job tcp-*"), ["tcp-n2n a b ok"]);
    assert_eq!(
        [
            query("").len(),
            query("--limit 5").len(),
            query("--until 2020-01-01").len(),
            query("--since 2999-01-01").len()
        ],
        [24, 5, 0, 0]
    );
    assert!(hosts.user.run("query --failed-only").stdout.contains("no-answer"));
}

#[test]
fn replies_that_stall_past_1372_bytes_are_bracketed_with_their_direction() {
    let ran = Hosts::start(4)
        .plant(2, Faults { max_bytes_out: Some(1372), ..Default::default() })
        .sweep("")
        .exits(1);
    assert_eq!(ran.findings(), ["fail network.mtu node/c"]);
    assert!(
        message(&ran).contains("from c to 3 other nodes")
            && message(&ran).contains("1372 bytes passes and one of 1373"),
        "{}",
        message(&ran)
    );
}

#[test]
fn lost_datagrams_are_a_warning() {
    let ran =
        Hosts::start(4).plant(1, Faults { lose_one_in: Some(5), ..Default::default() }).sweep("").exits(0);
    assert_eq!(ran.findings(), ["warn network.loss node/b"]);
    assert!(
        message(&ran).contains("got lost (20%)") && message(&ran).contains("to b from 3"),
        "{}",
        message(&ran)
    );
}

#[test]
fn a_host_that_drops_some_connections_is_named_with_the_rate() {
    for (one_in, finding, code) in [(2, "fail network.loss node/b", 1), (5, "warn network.loss node/b", 0)] {
        let hosts = Hosts::start(4).plant(1, Faults { close_one_in: Some(one_in), ..Default::default() });
        let ran = hosts.sweep("").exits(code);
        assert_eq!(ran.findings(), [finding]);
        assert!(message(&ran).contains("connections, ") && message(&ran).contains("%)"), "{}", message(&ran));
    }
}

#[test]
fn udp_that_is_blocked_everywhere_is_a_note_that_a_setting_turns_off() {
    let no_udp = || Faults { lose_one_in: Some(1), ..Default::default() };
    let hosts = Hosts::start(3).plant(0, no_udp()).plant(1, no_udp()).plant(2, no_udp());
    assert_eq!(hosts.sweep("--fail-on unknown").exits(0).findings(), ["info network.filtered cluster"]);
    assert_eq!(hosts.sweep("--udp=false").exits(0).findings(), NONE);
    assert_eq!(Hosts::start(3).plant(1, no_udp()).sweep("").findings(), ["warn network.loss node/b"]);
}

#[test]
fn manifests_that_cut_dns_fail_with_their_line_and_others_add_no_result() {
    let user = User::new();
    let policy = "apiVersion: networking.k8s.io/v1\r\nkind: NetworkPolicy\r\nmetadata: {name: deny, namespace: shop}\r\n\
        spec: {podSelector: {}, policyTypes: [Egress]}\r\n";
    let service = "apiVersion: v1\nkind: Service\nmetadata: {name: web}\n";
    user.write("all.yaml", format!("\u{feff}{service}---\n{policy}"));
    let ran = user.run("audit network -f all.yaml -o json").exits(1);
    assert_eq!(ran.findings(), ["fail network.policy-blocks-dns networkpolicy/shop/deny"]);
    assert_eq!(ran.result()["findings"][0]["location"], json!({"file": "all.yaml", "line": 5}));

    let jobs = |file: &str| {
        let runs: Vec<Value> =
            serde_json::from_str(&user.run(&format!("audit -f {file} -o json")).stdout).unwrap();
        Vec::from_iter(runs.iter().map(|run| run["job"].as_str().unwrap().to_owned()))
    };
    user.write("service.yaml", service);
    assert_eq!([jobs("all.yaml"), jobs("service.yaml")], [vec!["mesh", "network"], vec!["mesh"]]);
    user.write("bad.yaml", policy.replace("[Egress]", "Egress"));
    user.run("audit network -f bad.yaml").exits(2).says("bad.yaml: line 1: `spec` is not valid");
}

#[test]
fn a_peer_that_listens_on_ipv4_only_fails_ipv6_with_no_fallback() {
    let mut hosts = Hosts::start(4);
    let _in_runtime = RUNTIME.enter();
    for (index, (agent, _)) in hosts.agents.iter_mut().enumerate() {
        let v6 = if index == 3 {
            format!("[::1]:{}", free_port())
        } else {
            agent.listen("[::1]:0".parse().unwrap()).unwrap().to_string()
        };
        hosts.lines[index] += &format!(" {v6}");
    }
    let ran = hosts.sweep("").exits(1);
    assert_eq!(ran.findings(), ["fail network.node-unreachable node/d"]);
    assert!(
        message(&ran).contains("over IPv6")
            && edges(&ran.result(), "tcp-n2n").iter().all(|edge| edge["status"] == "ok")
    );
}

#[test]
fn a_second_address_that_is_unreachable_is_no_fault() {
    let mut hosts = Hosts::start(3);
    hosts.lines[1] += &format!(" 127.0.0.2:{}", free_port());
    assert_eq!(hosts.sweep("").exits(0).findings(), NONE);
}

#[test]
fn another_agent_answering_is_a_wrong_peer() {
    let mut hosts = Hosts::start(4);
    hosts.lines[1] = hosts.lines[2].clone();
    let ran = hosts.sweep("").exits(1);
    assert_eq!(ran.findings(), ["fail network.wrong-peer node/b"]);
    assert!(message(&ran).contains("c answered"));
}

#[test]
fn a_host_with_no_agent_is_not_covered_and_the_rest_is_swept() {
    let mut hosts = Hosts::start(5);
    hosts.lines[4] = format!("127.0.0.1:{}", free_port());
    let ran = hosts.sweep("").exits(0);
    assert_eq!(ran.findings(), ["unknown network.not-covered node/e"]);
    assert!(message(&ran).contains("no agent listens"));
    assert_eq!(
        ran.result()["data"]["coverage"],
        json!({"nodes": 5, "covered_nodes": 4, "pairs": 20, "probed_pairs": 12})
    );
}

#[test]
fn a_host_that_takes_no_orders_is_still_judged_by_its_peers() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut hosts = Hosts::start(4);
    hosts.lines[3] += &format!(" control={}", silent.local_addr().unwrap());
    assert_eq!(hosts.sweep("").exits(0).findings(), ["unknown network.not-covered node/d"]);
    hosts.lines[3] = silent.local_addr().unwrap().to_string();
    assert_eq!(hosts.sweep("").exits(1).findings(), ["fail network.node-unreachable node/d"]);
}

#[test]
fn a_network_that_comes_up_late_passes_within_the_warm_up_and_fails_past_it() {
    let late = |seconds| {
        Hosts::start(3).plant(
            1,
            Faults { outage: Some((Duration::ZERO, Duration::from_secs(seconds))), ..Default::default() },
        )
    };
    let result = late(3).sweep("--warm-up 30s").exits(0).result();
    assert!(result["data"]["warm_up_ms"].as_u64() > Some(0) && result["data"]["failed"] == 0, "{result}");
    assert_eq!(late(600).sweep("--warm-up 1s").exits(1).findings(), ["fail network.node-unreachable node/b"]);
}

#[test]
fn rounds_catch_a_fault_that_comes_and_goes() {
    let hosts = Hosts::start(3).plant(
        1,
        Faults { outage: Some((Duration::from_secs(2), Duration::from_secs(5))), ..Default::default() },
    );
    let ran = hosts.sweep("--duration 7s --period 500ms").exits(0);
    assert_eq!(ran.findings(), ["warn network.node-unreachable node/b"]);
    assert!(
        message(&ran).contains("the latest probes succeeded")
            && ran.result()["data"]["rounds"].as_u64() > Some(2)
    );
    let incidents = ran.result()["data"]["incidents"].clone();
    assert!(
        incidents[0]["severity"] == "fail" && incidents[0]["ended"].is_string() && incidents[1].is_null(),
        "{incidents}"
    );
}

#[test]
fn pools_that_are_isolated_on_purpose_are_no_partition() {
    let drop_from = |senders: [u32; 2]| Faults { drop_from: senders.to_vec(), ..Default::default() };
    let mut hosts = Hosts::start(4)
        .plant(0, drop_from([2, 3]))
        .plant(1, drop_from([2, 3]))
        .plant(2, drop_from([0, 1]))
        .plant(3, drop_from([0, 1]));
    assert_eq!(hosts.sweep("").exits(1).findings(), ["fail network.partition cluster"]);
    hosts.lines[2..].iter_mut().for_each(|line| *line += " pool=pci");
    assert_eq!(hosts.sweep("").exits(0).findings(), NONE);
}

#[test]
fn https_targets_are_verified_and_their_status_is_checked_with_no_credentials() {
    let hosts = Hosts::start(2);
    let tls = Identity::valid_between(-1, 1);
    let server = Scenario { tls: tls.clone(), ..Scenario::with_offsets(&[]) }.start();
    let address = server.address;
    let finding = [format!("fail network.endpoint endpoint/{}/version", server.address)];
    hosts.user.write("ca.crt", tls.ca_pem);

    let untrusted = hosts.sweep(&format!("--target https://{address}/version"));
    assert!(
        untrusted.findings() == finding && message(&untrusted).contains("UnknownIssuer"),
        "{untrusted:?}"
    );
    let unexpected = hosts.sweep(&format!("--target https://{address}/version#200 --target-ca-file ca.crt"));
    assert!(unexpected.findings() == finding && message(&unexpected).contains("401"), "{unexpected:?}");
    let good = hosts.sweep(&format!(
        "--target https://{address}/version#200+401,tcp://{address} --target-ca-file ca.crt"
    ));
    assert_eq!((good.findings().len(), edges(&good.result(), "tcp-n2ext").len()), (0, 2));
    assert!(server.requests().iter().all(|request| !request.had_credentials));
}

#[test]
fn nwpds_config_gives_the_jobs_and_a_mistake_in_it_gets_its_line() {
    let hosts = Hosts::start(3);
    let config = format!(
        "outputDir: /var/log/nwpd/records\nk8sExporter:\n  enabled: true\nhostNetwork:\n  httpPort: 12996\n  jobs:\n  - jobID: mesh\n    \
         args: [checkTCPPort, --node-port, '12996']\n  - jobID: db\n    args: [checkTCPPort, --endpoints, 'db:127.0.0.1:{}']\n",
        free_port()
    );
    hosts.user.write("nwpd.yaml", &config);
    let ran = hosts.sweep("--nwpd-config nwpd.yaml").exits(1);
    assert_eq!(
        (ran.findings(), edges(&ran.result(), "mesh").len()),
        (vec!["fail network.endpoint endpoint/db".to_owned()], 6)
    );

    hosts.user.write("nwpd.yaml", config.replace("--endpoints", "--endpoint"));
    hosts.sweep("--nwpd-config nwpd.yaml").exits(2).says("nwpd.yaml:9: job db");
    hosts.user.write("nwpd.yaml", config.replace("jobID: db", "jobId: db"));
    hosts.sweep("--nwpd-config nwpd.yaml").exits(2).says("nwpd.yaml:9").says("did you mean `jobID`?");
}

#[test]
fn the_agent_command_survives_garbage_and_idle_connections_and_obeys_only_its_token() {
    let mut hosts = Hosts::start(2);
    let mut agent = Background::start(
        &mut hosts.user.keelwatch("agent --name c --address 127.0.0.1 --port 0 --token-file token"),
    );
    let mut log = BufReader::new(agent.0.stderr.take().unwrap()).lines();
    let address = log.next().unwrap().unwrap().rsplit(' ').next().unwrap().to_owned();
    hosts.lines.push(address.clone());

    let _idle: Vec<_> = (0..600).map(|_| TcpStream::connect(&address).unwrap()).collect();
    let mut random = fastrand::Rng::with_seed(1);
    for length in [1, 44, 45, 46, 5_000] {
        let garbage: Vec<u8> =
            b"kwa1".iter().copied().chain(std::iter::repeat_with(|| random.u8(..))).take(length).collect();
        TcpStream::connect(&address).unwrap().write_all(&garbage).unwrap();
        UdpSocket::bind("127.0.0.1:0").unwrap().send_to(&garbage, &address).unwrap();
    }
    assert_eq!(hosts.sweep("").exits(0).findings(), NONE);

    hosts.user.write("token", "another-token-altogether");
    assert!(hosts.sweep("").exits(2).says("nothing could be probed").stdout.contains("another token"));
}

#[test]
fn a_sweep_with_nothing_to_probe_is_not_a_pass() {
    assert_eq!(Hosts::start(1).sweep("").exits(2).findings(), ["unknown network.not-covered cluster"]);
}

#[test]
fn an_agent_exits_by_itself() {
    let user = User::new();
    user.write("token", TOKEN);
    user.run("agent --address 127.0.0.1 --port 0 --token-file token --lifetime 100ms")
        .exits(0)
        .says("--lifetime");
    user.run("agent --address 127.0.0.1 --port 0 --token-file token --stdin").exits(0);
    user.run("agent --address 127.0.0.1 --port 0").exits(2).says("KEELWATCH_AGENT_TOKEN");
}

#[test]
fn with_no_image_the_network_audit_is_left_out_unless_it_is_named() {
    let cluster = Scenario::with_offsets(&[0]).start();
    User::of(&cluster)
        .run("audit --quick --no-store")
        .exits(0)
        .says("The network audit is left out")
        .says("--image");
    User::of(&cluster).run("audit network").exits(2).says("--image");
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics_but_for_the_names_that_are_nwpds() {
    let hosts = Hosts::start(3).plant(0, Faults { drop_from: vec![1], ..Default::default() });
    hosts.sweep("--ping=false").exits(1);
    let mut scenario = Scenario::with_offsets(&[0, 45_000]);
    scenario.nodes[1].name = "quote\"back\\slash\nline".to_owned();
    let cluster = scenario.start();
    hosts
        .user
        .run(&format!("audit clock --quick --cluster hosts --kubeconfig {}", cluster.kubeconfig().display()))
        .exits(1);

    let metrics = hosts.user.run("report -o prometheus").exits(0).stdout;
    // The first pass has eight tries, and two more passes of three confirm the outage.
    let failed =
        "nwpd_aggregated_observations{src=\"b\",dest=\"a\",jobid=\"tcp-n2n\",status=\"failed\"} 14\n";
    assert!(metrics.contains(failed), "{metrics}");
    assert!(
        metrics
            .contains("nwpd_aggregated_observations_latency_secs{src=\"a\",dest=\"b\",jobid=\"tcp-n2n\"} 0.")
    );
    let mut promtool =
        hosts.user.command("promtool").args(["check", "metrics"]).stdin(Stdio::piped()).spawn().unwrap();
    promtool.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
    let lint = promtool.ran().exits(3).stderr;
    assert!(lint.lines().all(|line| line.starts_with("nwpd_aggregated_observations")), "{lint}");
}

#[test]
#[ignore = "needs root, to give up its privileges in a network namespace"]
fn ping_without_permission_could_not_run_and_says_what_would_allow_it() {
    let user = User::new();
    user.write("peers.txt", "a 127.0.0.1\nb 127.0.0.2\n");
    let script = r#"ip link set lo up
        for host in a=127.0.0.1 b=127.0.0.2; do
            setpriv --bounding-set=-net_raw "$0" agent --name "${host%=*}" --address "${host#*=}" --lifetime 60s 2>"${host%=*}.log" &
            agents="$agents $!"
            timeout 30 sh -c "until grep -qs listening ${host%=*}.log; do sleep 0.1; done"
        done
        "$0" audit network --peers peers.txt -o json
        kill $agents"#;
    let mut sweep = user.command("unshare");
    let ran = sweep
        .args(["--net", "sh", "-c", script, env!("CARGO_BIN_EXE_keelwatch")])
        .env("KEELWATCH_AGENT_TOKEN", TOKEN)
        .ran()
        .exits(0);
    assert_eq!(ran.findings(), NONE);
    assert_eq!(edges(&ran.result(), "ping-n2n")[0]["status"], "not-run");
    assert!(ran.result()["data"]["notes"].to_string().contains("ping_group_range"));
}
