use std::process::Child;

use keelwatch_testkit::web::{Reply, WebServer};
use serde_json::{Value, json};

use super::{GATEWAY, IMAGE, admin, install::Install, kubectl, on_node, wait_until_no_job_is_left};
use crate::support::{Finish, NONE, Ran, User, findings};

const PODS_CUT_OFF: &str = "FORWARD -j DROP";

/// A firewall rule on w1 for both address families, until it is dropped.
pub struct Rule(&'static str);

impl Rule {
    pub fn add(rule: &'static str) -> Self {
        Self::iptables("-I", rule);
        Self(rule)
    }

    fn iptables(verb: &str, rule: &str) {
        // The first address of cp1's pod subnet is the node's own end of the VXLAN tunnel.
        let on_pods_only =
            rule.replace("-s 10.244.11.0/24", "-m iprange --src-range 10.244.11.1-10.244.11.255");
        on_node("w1", &format!("iptables -w {verb} {on_pods_only}"));
        on_node(
            "w1",
            &format!("ip6tables -w {verb} {}", rule.replace("10.244.11.0/24", "fd00:244:0:11::/64")),
        );
    }
}

impl Drop for Rule {
    fn drop(&mut self) {
        Self::iptables("-D", self.0);
    }
}

/// On a port of its own, so that it can run beside the CronJob's sweep.
pub fn start_sweep(user: &User, flags: &str) -> Child {
    user.keelwatch(&format!("audit network --image {IMAGE} --agent-port 12991 -o json {flags}"))
        .spawn()
        .unwrap()
}

pub fn sweep(flags: &str) -> Ran {
    start_sweep(&admin(), flags).ran()
}

pub fn job_ids(result: &Value) -> Vec<&str> {
    result["data"]["jobs"].as_array().unwrap().iter().map(|job| job["id"].as_str().unwrap()).collect()
}

#[test]
#[ignore = "needs the lab"]
fn each_fault_gives_exactly_its_finding_from_the_cronjob_and_from_outside() {
    let on_a_healthy_node = json!({"kubernetes.io/hostname": "w2"});
    let mut install =
        Install::with_git_by_name(json!({"nodeSelector": on_a_healthy_node, "backoffLimit": 0}));
    let both = |install: &Install| {
        let outside = start_sweep(&install.user, "--no-store");
        (install.run_job("network"), outside.ran())
    };
    let stored = |install: &Install| {
        install.user.run(&format!("report -o json --results {}", install.clone_results())).exits(0).result()
    };

    let (job, outside) = both(&install);
    assert!(job.succeeded, "{}", job.log);
    for result in [stored(&install), outside.exits(0).result()] {
        assert_eq!(findings(&result), NONE);
        assert_eq!(
            result["data"]["coverage"],
            json!({"nodes": 3, "covered_nodes": 3, "pairs": 6, "probed_pairs": 6})
        );
        let expected = "tcp-n2n tcp-n2p tcp-p2n tcp-p2p udp-p2p ping-p2n tcp-n2api-int tcp-p2api-ext https-p2api-int https-n2api-ext nslookup-p nslookup-p-search nslookup-p-direct https-p2api-int-direct tcp-p2svc";
        assert!(
            expected.split(' ').all(|id| job_ids(&result).contains(&id))
                && job_ids(&result).concat().contains("ipv6")
                    == kubectl("get nodes -o yaml").contains("fd00:77:"),
            "{result}"
        );
    }

    for (rule, finding, words) in [
        (PODS_CUT_OFF, "fail network.node-unreachable node/w1", "the pods on w1"),
        ("FORWARD -s 10.244.11.0/24 -j DROP", "fail network.link link/cp1/w1", "from cp1 to w1, pod to pod"),
        ("FORWARD -m length --length 1400:65535 -j DROP", "fail network.mtu node/w1", "about 1399 bytes"),
    ] {
        let _rule = Rule::add(rule);
        let (job, outside) = both(&install);
        assert!(job.succeeded, "{}", job.log);
        for result in [stored(&install), outside.exits(1).result()] {
            assert_eq!(findings(&result), [finding], "{}", result["findings"]);
            assert!(
                result["findings"][0]["message"].as_str().unwrap().contains(words),
                "{}",
                result["findings"]
            );
        }
    }

    let chat = WebServer::start_on(GATEWAY, |_| Reply::new(200, json!("ok")));
    let told =
        || Vec::from_iter(chat.take().into_iter().map(|asked| asked.body["text"].to_string())).concat();
    let variables = [("KEELWATCH_NOTIFY_URL", chat.url.as_str()), ("KEELWATCH_GIT_TIMEOUT", "10s")];
    install.set(json!({"env": variables.map(|(name, value)| json!({"name": name, "value": value}))}));
    let dns = "fail network.dns endpoint/cluster-dns";
    kubectl("-n kube-system scale deployment coredns --replicas 0");
    kubectl("-n kube-system wait pods -l k8s-app=kube-dns --for=delete --timeout=90s");
    let (job, outside) = both(&install);
    kubectl("-n kube-system scale deployment coredns --replicas 2");
    kubectl("-n kube-system rollout status deployment coredns --timeout=120s");
    assert_eq!(outside.exits(1).findings(), [dns]);
    assert!(!job.succeeded && job.log.contains("it is parked"), "{}", job.log);
    assert!(told().contains("1 new failure"), "the message must go out while Git cannot be reached");

    assert!(install.run_job("network").succeeded);
    let recovery = told();
    assert!(recovery.contains("1 resolved failure") && !recovery.contains("new failure"), "{recovery}");
    let clone = install.clone_results();
    let runs = install.user.stored_runs(&clone, "HEAD");
    let last_two = runs[runs.len() - 2..]
        .iter()
        .map(|run| findings(&serde_json::from_str(&install.user.read(&format!("{clone}/{run}"))).unwrap()));
    assert_eq!(Vec::from_iter(last_two), [vec![dns], vec![]]);
    wait_until_no_job_is_left();
}

#[test]
#[ignore = "needs the lab"]
fn a_node_whose_kubelet_is_out_of_reach_is_judged_by_its_peers_and_gets_the_condition() {
    let condition = |node: &str| {
        kubectl(&format!(
            "get node {node} -o jsonpath={{.status.conditions[?(@.type==\"ClusterNetworkProblem\")].status}}"
        ))
    };
    let rules = [Rule::add("INPUT -p tcp --dport 10250 -j REJECT"), Rule::add(PODS_CUT_OFF)];
    assert_eq!(
        sweep("--warm-up 5s --node-conditions").exits(1).findings(),
        ["fail network.node-unreachable node/w1"]
    );
    assert_eq!([condition("w1"), condition("w2")], ["True", ""]);
    assert!(kubectl("get events --field-selector reason=FailedNetworkChecks").contains("node/w1"));

    drop(rules);
    let from_a_fast_clock = admin()
        .keelwatch_at("+30d", &format!("audit network --image {IMAGE} -o json --node-conditions"))
        .ran()
        .exits(0);
    assert_eq!(from_a_fast_clock.findings(), NONE);
    let finished: jiff::Timestamp = from_a_fast_clock.result()["finished"].as_str().unwrap().parse().unwrap();
    assert!(finished.duration_since(jiff::Timestamp::now()).abs().as_hours() == 0, "{finished}");
    assert_eq!(condition("w1"), "False");
}
