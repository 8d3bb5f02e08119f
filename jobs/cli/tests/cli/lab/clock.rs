use keelwatch_testkit::kubelet::SimulatedNode;

use super::{admin, install::Install, kubeconfig_as, kubectl};
use crate::support::{Finish, NONE, User, assert_offset, node};

const KUBELETS: [&str; 3] = ["cp1", "w1", "w2"];

#[test]
#[ignore = "needs the lab"]
fn the_cronjob_finds_a_fast_node_and_the_report_names_it_alone() {
    let install = Install::sync();
    let _fast = SimulatedNode::join("fast", 45_000);
    let job = install.run_job("clock");
    assert!(job.succeeded && job.pods == 1, "a finding must not fail or retry the Job:\n{}", job.log);

    let report = install.user.run(&format!("report -o json --results {}", install.clone_results())).exits(0);
    assert_eq!(report.findings(), ["fail clock.node-skew node/fast"]);
    let result = report.result();
    assert_offset(node(&result, "fast"), 45_000);
    for name in KUBELETS {
        assert_offset(node(&result, name), 0);
        assert_eq!(node(&result, name)["method"], "watch");
    }
    assert_eq!(result["cluster_uid"], kubectl("get namespace kube-system -o jsonpath={.metadata.uid}"));
    assert_eq!(result["data"].get("notes"), None);
    let page = install.user.read("keelwatch-report/index.html");
    assert_eq!(page.matches("<strong>Remedy:</strong>").count(), 1);
    assert!(page.contains("fast is 4"));

    for request in [
        "get secrets",
        "create configmaps",
        "list pods",
        "update leases -n kube-node-lease",
        "get nodes --subresource proxy",
    ] {
        let question =
            format!("auth can-i --as system:serviceaccount:keelwatch:keelwatch-clock -n keelwatch {request}");
        assert_eq!(
            install.user.command("kubectl").args(question.split(' ')).ran().stdout.trim(),
            "no",
            "{request}"
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn slow_a_job_that_cannot_push_fails_and_the_next_one_pushes_its_result() {
    let parked = || {
        kubectl("-n keelwatch get configmap keelwatch-parked-clock -o jsonpath={.binaryData}")
            .matches(".json.gz")
            .count()
    };
    let mut install = Install::sync();
    install.gitea.stop();
    let job = install.run_job("clock");
    assert!(
        !job.succeeded && job.log.contains("it is parked") && job.log.contains("\"offset_ms\""),
        "{}",
        job.log
    );
    assert_eq!(parked(), job.pods);

    install.helmfile("sync");
    install.gitea.resume();
    assert!(install.run_job("clock").succeeded);
    assert_eq!(install.user.stored_runs(install.clone_results(), "HEAD").len(), job.pods + 1);
    assert_eq!(parked(), 0);
}

#[test]
#[ignore = "needs the lab"]
fn an_auditor_with_a_wrong_clock_is_blamed_alone() {
    let user = admin();
    let ahead = user.keelwatch_at("+1h", "audit clock -o json").ran().exits(1);
    assert_eq!(ahead.findings(), ["fail clock.auditor-skew auditor"]);
    assert_offset(&ahead.result()["data"]["auditor"], 3_600_000);
    assert_offset(node(&ahead.result(), "w1"), 0);

    for offset in ["-2d", "+2y"] {
        let locked_out = user.keelwatch_at(offset, "audit clock -o json").ran().exits(1);
        assert_eq!(locked_out.findings(), ["fail clock.auditor-skew auditor"]);
        assert!(locked_out.stdout.contains("rejects the API server's certificate"), "{}", locked_out.stdout);
    }
}

#[test]
#[ignore = "needs the lab"]
fn read_access_to_nodes_and_leases_is_enough_to_find_a_stale_node() {
    let admin = admin();
    let role =
        "create clusterrole clock-reader --verb=list,watch --resource=nodes,leases.coordination.k8s.io";
    for create in [role, "create clusterrolebinding clock-reader --clusterrole=clock-reader --user=reader"] {
        admin.write("object.yaml", kubectl(&format!("{create} --dry-run=client -o yaml")));
        kubectl(&format!("apply -f {}", admin.path("object.yaml").display()));
    }
    admin.write("reader.conf", kubeconfig_as("reader"));
    let reader = User::with_kubeconfig(admin.path("reader.conf"));

    let quick = reader.run("audit clock --quick -o json").exits(0);
    assert_eq!(
        (quick.findings(), quick.result().get("cluster_uid")),
        (NONE.map(String::from).to_vec(), None)
    );

    let dead = SimulatedNode::join("dead", -3_600_000);
    dead.stop_renewing();
    assert_eq!(reader.run("audit clock -o json").exits(0).findings(), ["unknown clock.stale node/dead"]);
}
