//! `keelwatch watch` from the chart and from outside. `ci/bench watch-lab` times its messages.

use std::{
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use jiff::Timestamp;
use keelwatch_testkit::{
    alertmanager::Alertmanager,
    process::{Background, wait_for},
    web::{Reply, WebServer},
};
use serde_json::{Value, json};

use super::{
    GATEWAY, IMAGE, admin,
    install::{Install, expose},
    kubectl,
    network_faults::Fault,
    on_node, wait_until_no_job_is_left,
};
use crate::{
    alerts::texts,
    support::{Finish, User, signal},
};

/// The DNS of the network around the cluster, for w2. It has every name under corp.example.
struct OutsideDns {
    _server: Background,
    _user: User,
}

impl OutsideDns {
    fn start() -> Self {
        let user = User::new();
        let answers = format!(
            "template IN A {{\n answer \"{{{{ .Name }}}} 5 IN A {GATEWAY}\"\n}}\ntemplate IN AAAA {{\n rcode NOERROR\n}}"
        );
        user.write("Corefile", format!("corp.example:53 {{\nbind {GATEWAY}\n{answers}\n}}"));
        let server =
            Background::start(Command::new("coredns").current_dir(user.path("")).stdout(Stdio::null()));
        on_node("w2", &format!("echo nameserver {GATEWAY} >/etc/resolv.conf"));
        Self { _server: server, _user: user }
    }
}

impl Drop for OutsideDns {
    fn drop(&mut self) {
        on_node("w2", "echo nameserver 127.0.0.1 >/etc/resolv.conf");
    }
}

fn start_job(name: &str) {
    kubectl(&format!("-n keelwatch create job {name} --from=cronjob/keelwatch-watch"));
}

fn log_of(job: &str) -> String {
    admin()
        .command("kubectl")
        .args(["-n", "keelwatch", "logs", "--tail=-1", "-l", &format!("job-name={job}")])
        .ran()
        .stdout
}

fn wait_for_log(job: &str, text: &str) {
    wait_for(&format!("{job} to log {text}"), 150, || {
        log_of(job).contains(text).then_some(()).or_else(pause)
    });
}

fn pause<T>() -> Option<T> {
    sleep(Duration::from_secs(1));
    None
}

fn scale_dns(replicas: u8) {
    kubectl(&format!("-n kube-system scale deployment coredns --replicas {replicas}"));
    kubectl("-n kube-system rollout status deployment coredns --timeout=120s");
}

fn stored_runs(install: &Install) -> Vec<Value> {
    let clone = install.clone_results();
    let read = |path: String| serde_json::from_str(&install.user.read(&format!("{clone}/{path}"))).unwrap();
    install.user.stored_runs(&clone, "HEAD").into_iter().map(read).collect()
}

/// Each as "code subject", with "open" if it has no end.
fn incidents(run: &Value) -> Vec<String> {
    let line = |it: &Value| {
        let state = if it["ended"].is_null() { " open" } else { "" };
        format!("{} {}{state}", it["code"].as_str().unwrap(), it["subject"].as_str().unwrap())
    };
    run["data"]["incidents"].as_array().into_iter().flatten().map(line).collect()
}

/// The margin is for planting the fault on a busy machine.
#[track_caller]
fn assert_near(time: &Value, expected: Timestamp) {
    let found: Timestamp = time.as_str().unwrap().parse().unwrap();
    assert!(found.duration_since(expected).abs().as_secs() <= 10, "{found} should be about {expected}");
}

/// It leaves w1 with a recent outage, so ci/long runs it last.
#[test]
#[ignore = "needs the lab"]
fn slow_last_three_outages_each_reach_both_receivers_once_and_git_across_a_hand_over() {
    let _dns = OutsideDns::start();
    let [chat, pager] = [(); 2].map(|()| WebServer::start_on(GATEWAY, |_| Reply::new(200, json!("ok"))));
    let alertmanager = Alertmanager::start(GATEWAY, &pager.url);
    expose("alertmanager", alertmanager.port);
    let install = Install::start(|url| {
        vec![json!({
            "results": {"url": url.replace(GATEWAY, "git.corp.example")},
            "network": {"watch": {"enabled": true, "suspend": true}},
            "alerts": {"alertmanagers": [format!("http://alertmanager.default:{}", alertmanager.port)]},
            "env": [{"name": "KEELWATCH_NOTIFY_URL", "value": chat.url.replace(GATEWAY, "chat.corp.example")}],
            "nodeSelector": {"kubernetes.io/hostname": "w2"},
        })]
    });
    let mut told = Vec::new();
    let mut paged = Vec::new();
    let mut wait_for_alerts = |subject: &str| {
        wait_for(&format!("both alerts about {subject}"), 60, || {
            told.extend(
                texts(&chat)
                    .iter()
                    .flat_map(|text| text.lines().filter(|line| line.starts_with('❌')).map(str::to_owned)),
            );
            let firing = pager.take().into_iter().filter(|page| page.body["status"] == "firing");
            paged
                .extend(firing.map(|page| page.body["commonLabels"]["subject"].as_str().unwrap().to_owned()));
            (told.iter().any(|line| line.contains(subject)) && paged.iter().any(|it| it == subject))
                .then_some(())
        })
    };

    start_job("first");
    wait_for_log("first", "Watching");
    install.user.run("results record-change deploy 3f9a1c2").exits(0);
    sleep(Duration::from_secs(5));
    let (link, first_flap) = (Fault::plant("one-way-drop"), Timestamp::now());
    wait_for_alerts("link/w1/w2");
    drop(link);
    wait_for_log("first", "Ended: ");
    let (link, second_flap) = (Fault::plant("one-way-drop"), Timestamp::now());
    start_job("second");
    kubectl("-n keelwatch wait job/first --for=condition=Complete --timeout=150s");
    drop(link);
    let link_back = Timestamp::now();
    wait_for_log("second", "Ended: ");

    scale_dns(0);
    wait_for_alerts("endpoint/cluster-dns");
    let is_in_git = |incident: &str| {
        stored_runs(&install).last().is_some_and(|run| incidents(run).iter().any(|it| it == incident))
    };
    wait_for("a commit without the cluster's DNS", 90, || {
        is_in_git("network.dns endpoint/cluster-dns open").then_some(()).or_else(pause)
    });
    scale_dns(2);
    wait_for_log("second", "Ended: fail network.dns");

    let died = Timestamp::now();
    let node = Fault::plant("dead-node");
    wait_for_alerts("node/w1");
    wait_for_log("second", "network.node-down");
    let returned = Timestamp::now();
    drop(node);
    wait_for("the node's return in Git", 120, || {
        is_in_git("network.node-down node/w1").then_some(()).or_else(pause)
    });
    wait_for_alerts("node/w1");

    let [first, second] = &stored_runs(&install)[..] else { panic!("not two runs") };
    let logs = log_of("first") + &log_of("second");
    println!("{told:#?}\n{logs}");
    assert_eq!(incidents(first), ["network.link link/w1/w2", "network.link link/w1/w2 open"]);
    assert_eq!(
        incidents(second),
        ["network.link link/w1/w2", "network.dns endpoint/cluster-dns", "network.node-down node/w1"]
    );
    assert_near(&first["data"]["incidents"][0]["started"], first_flap);
    for (index, start, end) in [(0, second_flap, link_back), (2, died, returned)] {
        assert_near(&second["data"]["incidents"][index]["started"], start);
        assert_near(&second["data"]["incidents"][index]["ended"], end);
    }
    assert!(second["started"].as_str() < first["finished"].as_str() && !logs.contains("not-watched"));
    assert_eq!(paged, ["link/w1/w2", "endpoint/cluster-dns", "node/w1"]);
    assert!(told.len() == 3 && told[0].contains("s after the deploy of 3f9a1c2"));
    kubectl("-n keelwatch delete job first second --cascade=foreground");
}

#[test]
#[ignore = "needs the lab"]
fn slow_a_watch_outlives_the_api_server_and_sets_and_clears_a_condition() {
    let user = admin();
    let condition = || {
        kubectl("get node w1 -o jsonpath={.status.conditions[?(@.type==\"ClusterNetworkProblem\")].status}")
    };
    let mut watch = user.keelwatch(&format!("watch --image {IMAGE} --node-conditions -o json"));
    let running = watch.stderr(std::process::Stdio::inherit()).spawn().unwrap();
    let has_stored = |incident: &str| {
        let latest = std::fs::read_dir(user.path("keelwatch-results"))
            .ok()?
            .find_map(|it| std::fs::read(it.ok()?.path().join("network/latest.json")).ok())?;
        let found = incidents(&serde_json::from_slice(&latest).ok()?);
        (incident.is_empty() || found.iter().any(|it| it == incident)).then_some(())
    };
    wait_for("the first commit", 150, || has_stored(""));

    let fault = Fault::plant("pods-cut-off");
    wait_for("the condition", 60, || (condition() == "True").then_some(()).or_else(pause));
    drop(fault);
    wait_for("the condition to clear", 60, || (condition() == "False").then_some(()).or_else(pause));

    on_node(
        "cp1",
        "mv /etc/kubernetes/manifests/kube-apiserver.yaml /etc/kubernetes/ && pkill -KILL -x kube-apiserver",
    );
    sleep(Duration::from_secs(15));
    let (fault, unseen) = (Fault::plant("one-way-drop"), Timestamp::now());
    sleep(Duration::from_secs(12));
    drop(fault);
    sleep(Duration::from_secs(5));
    on_node("cp1", "mv /etc/kubernetes/kube-apiserver.yaml /etc/kubernetes/manifests/");
    wait_for("the outage that nobody could report", 240, || has_stored("network.link link/w1/w2"));
    wait_for("the API server's return", 120, || has_stored("network.endpoint endpoint/apiserver-internal"));

    signal(&running, "INT");
    let result = running.ran().exits(1).result();
    let expected = [
        "network.node-unreachable node/w1",
        "network.endpoint endpoint/apiserver-internal",
        "network.link link/w1/w2",
    ];
    assert_eq!(incidents(&result), expected, "{:#}", result["data"]["incidents"]);
    assert_near(&result["data"]["incidents"][2]["started"], unseen);
    assert!(
        result["data"]["gaps"].is_null() && result["data"]["nodes"][0]["boot_id"].is_string(),
        "{result}"
    );
    wait_until_no_job_is_left();
}
