//! How agents start and end on clusters with policies, quotas and odd nodes.

use keelwatch_testkit::{kubelet::SimulatedNode, process::wait_for};
use serde_json::{Value, json};

use super::{
    IMAGE, admin,
    install::Install,
    kubeconfig_as, kubectl,
    network::{job_ids, start_sweep, sweep},
    wait_until_no_job_is_left,
};
use crate::support::{Finish, NONE, User, assert_offset, findings, node, signal};

fn apply(objects: Value) {
    let user = admin();
    user.write("objects.json", json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string());
    kubectl(&format!("apply -f {}", user.path("objects.json").display()));
}

/// A Ready node on which no pod can start.
fn phantom(name: &str) -> SimulatedNode {
    let node = SimulatedNode::join(name, 0);
    let status = json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}});
    kubectl(&format!("patch node {name} --subresource=status -p {status}"));
    node
}

#[test]
#[ignore = "needs the lab"]
fn a_quota_or_a_limit_range_fails_at_once_and_the_settings_satisfy_it() {
    let limits = json!([{"type": "Container", "min": {"memory": "32Mi"}}]);
    for (namespace, kind, spec, cause, flags) in [
        (
            "quota",
            "ResourceQuota",
            json!({"hard": {"limits.cpu": "20"}}),
            "must specify limits.cpu",
            "--agent-limits cpu=1",
        ),
        (
            "range",
            "LimitRange",
            json!({"limits": limits}),
            "minimum memory usage",
            "--agent-requests memory=32Mi",
        ),
    ] {
        apply(json!([
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}},
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": "rule", "namespace": namespace}, "spec": spec},
        ]));
        let mut refused = start_sweep(&admin(), &format!("-n {namespace} --agent-start-timeout 5m"));
        wait_for("the sweep to give up before its start deadline", 120, || refused.try_wait().unwrap());
        let refused = refused.ran().exits(2);
        assert!(refused.stdout.contains(cause) && refused.stdout.contains("--agent-limits"), "{refused:?}");
        assert_eq!(sweep(&format!("-n {namespace} {flags}")).exits(0).findings(), NONE);
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_selector_and_pools_place_the_agents_and_virtual_or_new_nodes_stay_quiet() {
    let _virtual = phantom("fargate");
    let _joining = SimulatedNode::join("joining", 0);
    kubectl("label node fargate eks.amazonaws.com/compute-type=fargate");
    let result = sweep("--fail-on unknown --isolated kubernetes.io/hostname=w2").exits(0).result();
    assert_eq!(findings(&result), ["info network.not-covered node/joining"]);
    assert!(result["data"]["notes"].to_string().contains("Virtual nodes are not swept: fargate"));
    assert_eq!(
        result["data"]["coverage"],
        json!({"nodes": 3, "covered_nodes": 3, "pairs": 2, "probed_pairs": 2})
    );

    let selector = "kubernetes.io/hostname,!node-role.kubernetes.io/control-plane";
    let workers = sweep(&format!("--fail-on unknown --node-selector {selector}")).exits(0).result();
    assert_eq!(workers["data"]["coverage"]["covered_nodes"], 2);
}

#[test]
#[ignore = "needs the lab"]
fn an_account_that_may_create_only_jobs_still_sweeps() {
    let rule = |group: &str, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["create", "get", "list", "deletecollection"]});
    let core = ["nodes", "namespaces", "pods", "pods/attach", "events", "services", "configmaps"];
    let group = "rbac.authorization.k8s.io";
    apply(json!([
        {"apiVersion": format!("{group}/v1"), "kind": "ClusterRole", "metadata": {"name": "jobs-only"},
            "rules": [rule("", &core), rule("batch", &["jobs"]), rule("discovery.k8s.io", &["endpointslices"])]},
        {"apiVersion": format!("{group}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": "jobs-only"},
            "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "jobs-only"},
            "subjects": [{"apiGroup": group, "kind": "User", "name": "jobs-only"}]},
    ]));
    let user = User::with_kubeconfig("jobs-only.conf");
    user.write("jobs-only.conf", kubeconfig_as("jobs-only"));
    assert_eq!(start_sweep(&user, "").ran().exits(0).says("a Job on each node").findings(), NONE);
}

/// The lab has no OpenShift, so this assigns the user by hand, as its restricted SCC would.
#[test]
#[ignore = "needs the lab"]
fn with_no_fixed_user_the_cronjob_runs_as_any_and_its_daemon_sets_are_pinned() {
    let install = Install::with(json!({"fixedUser": false, "agents": {"resources": {"limits": {"cpu": 1}}}}));
    assert!(!kubectl("-n keelwatch get cronjobs -o yaml").contains("65532"));
    let assigned =
        json!({"securityContext": {"runAsUser": 1_000_680_000, "runAsGroup": 0, "fsGroup": 1_000_680_000}});
    let patch = json!({"spec": {"jobTemplate": {"spec": {"template": {"spec": assigned}}}}});
    kubectl(&format!("-n keelwatch patch cronjob keelwatch-network -p {patch}"));
    let job = install.run_job("network");
    assert!(
        job.succeeded && job.log.contains("\"status\": \"pass\"") && !job.log.contains("a Job on each"),
        "{}",
        job.log
    );

    let arguments = ["agent", "--stdin", "--name=a", "--port=1", "--address=b", "--lifetime=1s"];
    let owner = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "1"}]);
    let create = |image: &str, owners: &Value| {
        let container = json!({"name": "c", "image": image, "args": arguments, "securityContext": {"readOnlyRootFilesystem": true}});
        let pod = json!({"automountServiceAccountToken": false, "securityContext": {"runAsNonRoot": true}, "containers": [container]});
        let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": {"metadata": {"labels": {"a": "b"}}, "spec": pod}});
        let metadata = json!({"name": "d", "ownerReferences": owners});
        install.user.write(
            "d.json",
            json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec})
                .to_string(),
        );
        let arguments = "--as=system:serviceaccount:keelwatch:keelwatch-network -n keelwatch-host create --dry-run=server -f d.json";
        install.user.command("kubectl").args(arguments.split(' ')).ran()
    };
    create(IMAGE, &owner).exits(0);
    create("lab.invalid/shell:dev", &owner).exits(1).says("of the chart's image");
    create(IMAGE, &json!([])).exits(1).says("be owned by a Job");
}

#[test]
#[ignore = "needs the lab"]
fn under_restricted_pod_security_the_pod_network_is_swept_and_a_pod_that_never_starts_is_not_covered() {
    let user = admin();
    let _no_kubelet = phantom("phantom");
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    user.write(
        "namespace.json",
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}})
            .to_string(),
    );
    kubectl(&format!("apply -f {}", user.path("namespace.json").display()));

    let ran = sweep("-n strict --agent-start-timeout 12s").exits(0);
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
            // Karpenter and the cluster autoscaler go by this.
            assert_eq!(pod["metadata"]["ownerReferences"][0]["kind"], "DaemonSet");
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
