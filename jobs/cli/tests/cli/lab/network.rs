use std::process::Child;

use keelwatch_testkit::{kubelet::SimulatedNode, process::wait_for};
use serde_json::{Value, json};

use super::{IMAGE, admin, install::Install, kubectl, on_node, wait_until_no_job_is_left};
use crate::support::{Finish, NONE, Ran, User, assert_offset, findings, node, signal};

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
fn start_sweep(user: &User, flags: &str) -> Child {
    user.keelwatch(&format!("audit network --image {IMAGE} --agent-port 12991 -o json {flags}"))
        .spawn()
        .unwrap()
}

fn sweep(flags: &str) -> Ran {
    start_sweep(&admin(), flags).ran()
}

fn job_ids(result: &Value) -> Vec<&str> {
    result["data"]["jobs"].as_array().unwrap().iter().map(|job| job["id"].as_str().unwrap()).collect()
}

#[test]
#[ignore = "needs the lab"]
fn each_fault_gives_exactly_its_finding_from_the_cronjob_and_from_outside() {
    let on_a_healthy_node = json!({"kubernetes.io/hostname": "w2"});
    let mut install =
        Install::with_git_by_name(json!({"nodeSelector": on_a_healthy_node, "backoffLimit": 0}));
    let both = |install: &Install, warm_up: &str| {
        let outside = start_sweep(&install.user, &format!("--no-store --warm-up {warm_up}"));
        (install.run_job("network"), outside.ran())
    };
    let stored = |install: &Install| {
        install.user.run(&format!("report -o json --results {}", install.clone_results())).exits(0).result()
    };

    let (job, outside) = both(&install, "60s");
    assert!(job.succeeded, "{}", job.log);
    for result in [stored(&install), outside.exits(0).result()] {
        assert_eq!(findings(&result), NONE);
        assert_eq!(
            result["data"]["coverage"],
            json!({"nodes": 3, "covered_nodes": 3, "pairs": 6, "probed_pairs": 6})
        );
        let expected = "tcp-n2n tcp-n2p tcp-p2n tcp-p2p udp-p2p ping-p2n tcp-n2api-int tcp-p2api-ext https-p2api-int https-n2api-ext nslookup-p nslookup-p-search tcp-p2svc";
        assert!(
            expected.split(' ').all(|id| job_ids(&result).contains(&id))
                && job_ids(&result).concat().contains("ipv6")
                    == kubectl("get nodes -o yaml").contains("fd00:77:"),
            "{result}"
        );
    }

    install.set(json!({"network": {"config": {"warmUp": "8s"}}}));
    for (rule, finding, words) in [
        (PODS_CUT_OFF, "fail network.node-unreachable node/w1", "the pods on w1"),
        ("FORWARD -s 10.244.11.0/24 -j DROP", "fail network.link link/cp1/w1", "from cp1 to w1, pod to pod"),
        ("FORWARD -m length --length 1400:65535 -j DROP", "fail network.mtu node/w1", "about 1399 bytes"),
    ] {
        let _rule = Rule::add(rule);
        let (job, outside) = both(&install, "8s");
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

    let dns = "fail network.dns endpoint/cluster-dns";
    kubectl("-n kube-system scale deployment coredns --replicas 0");
    kubectl("-n kube-system wait pods -l k8s-app=kube-dns --for=delete --timeout=90s");
    let (job, outside) = both(&install, "8s");
    kubectl("-n kube-system scale deployment coredns --replicas 2");
    kubectl("-n kube-system rollout status deployment coredns --timeout=120s");
    assert_eq!(outside.exits(1).findings(), [dns]);
    assert!(!job.succeeded && job.log.contains("it is parked"), "{}", job.log);

    assert!(install.run_job("network").succeeded);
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

#[test]
#[ignore = "needs the lab"]
fn under_restricted_pod_security_the_pod_network_is_swept_and_a_pod_that_never_starts_is_not_covered() {
    let user = admin();
    let _no_kubelet = SimulatedNode::join("phantom", 0);
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    user.write(
        "namespace.json",
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}})
            .to_string(),
    );
    kubectl(&format!("apply -f {}", user.path("namespace.json").display()));

    let ran = sweep("-n strict --agent-start-timeout 20s").exits(0);
    assert_eq!(
        ran.findings(),
        ["unknown network.not-covered node/phantom", "info network.not-covered network/host"]
    );
    let result = ran.result();
    assert_eq!(
        result["data"]["coverage"],
        json!({"nodes": 4, "covered_nodes": 3, "pairs": 12, "probed_pairs": 6})
    );
    assert!(job_ids(&result).contains(&"tcp-p2p") && !job_ids(&result).contains(&"tcp-p2n"));
    assert!(result["findings"][0]["message"].as_str().unwrap().contains("Pending"), "{}", result["findings"]);
}

#[test]
#[ignore = "needs the lab"]
fn agents_hold_no_token_and_nothing_is_left_when_the_coordinator_is_stopped_or_killed() {
    let user = admin();
    for name in ["TERM", "KILL"] {
        wait_until_no_job_is_left();
        let coordinator = start_sweep(&user, "--duration 10m --agent-label team=platform");
        wait_for("the sweep's Service", 120, || {
            (!kubectl("get services -l keelwatch/run -o name").is_empty()).then_some(())
        });
        let pods: Value =
            serde_json::from_str(&kubectl("get pods -l keelwatch/run,team=platform -o json")).unwrap();
        assert_eq!(pods["items"].as_array().unwrap().len(), 6);
        for pod in pods["items"].as_array().unwrap() {
            assert_eq!(
                (pod["spec"].get("volumes"), &pod["metadata"]["annotations"]["linkerd.io/inject"]),
                (None, &json!("disabled"))
            );
        }
        signal(&coordinator, name);
        assert_eq!(coordinator.ran().code, (name == "TERM").then_some(2));
    }
    wait_until_no_job_is_left();
}

#[test]
#[ignore = "needs the lab"]
fn the_clock_audit_measures_with_agents_from_its_cronjob() {
    let install = Install::with_git_by_name(json!({"clock": {"config": {"agents": true, "quick": true}}}));
    assert!(install.run_job("clock").succeeded);
    let result =
        install.user.run(&format!("report -o json --results {}", install.clone_results())).exits(0).result();
    for name in ["cp1", "w1", "w2"] {
        assert_eq!(node(&result, name)["method"], "agent", "{result}");
        assert_offset(node(&result, name), 0);
    }
}
