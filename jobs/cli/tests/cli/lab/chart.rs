//! What the charts put in a cluster, and what they let their accounts do there.

use keelwatch_testkit::{kubelet::SimulatedNode, process::wait_for};
use serde_json::{Value, json};

use super::{IMAGE, admin, install::Install, kubectl};
use crate::{
    fork::least_values,
    support::{Finish, NONE, Ran},
};

const KINDS: &str = "cronjobs,jobs,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,\
    namespaces,networkpolicies,validatingadmissionpolicies,validatingadmissionpolicybindings";

/// Each with its generation, or failing that its version: controllers write the status of those that have one.
fn our_objects() -> Vec<String> {
    let list: Value = serde_json::from_str(&kubectl(&format!("get {KINDS} -A -o json"))).unwrap();
    let describe = |object: &Value| {
        let meta = &object["metadata"];
        format!(
            "{} {} {}",
            object["kind"],
            meta["name"],
            meta.get("generation").unwrap_or(&meta["resourceVersion"])
        )
    };
    let is_ours =
        |line: &String| line.contains("keelwatch") && !line.starts_with("\"Namespace\" \"keelwatch\"");
    list["items"].as_array().unwrap().iter().map(describe).filter(is_ours).collect()
}

fn as_job(job: &str, arguments: &str) -> Ran {
    let user = admin();
    let account = format!("--as=system:serviceaccount:keelwatch:keelwatch-{job}");
    user.command("kubectl").arg(account).args(arguments.split(' ')).ran()
}

#[test]
#[ignore = "needs the lab"]
fn a_second_sync_changes_nothing_a_destroy_leaves_nothing_and_a_reinstall_has_the_history() {
    let install = Install::sync();
    assert!(install.run_job("certs").succeeded);
    let installed = our_objects();
    install.helmfile("sync");
    assert!(our_objects() == installed && installed.len() > 30, "{installed:#?}");

    install.helmfile("destroy");
    wait_for("every object to go", 120, || our_objects().is_empty().then_some(()));
    assert_eq!(kubectl("-n keelwatch get secrets,pods -o name"), "secret/keelwatch-git");

    install.helmfile("sync");
    assert!(install.run_job("certs").succeeded);
    assert_eq!(install.user.stored_runs(install.clone_results(), "HEAD").len(), 2);
}

#[test]
#[ignore = "needs the lab"]
fn no_audit_reads_a_secret_or_starts_a_pod_but_its_own() {
    let install = Install::with(json!({"certs": {"config": {"hosts": true}}}));
    for job in ["clock", "network", "certs", "mesh"] {
        for request in [
            "list secrets -A",
            "get secrets/keelwatch-git -n keelwatch",
            "create jobs -n keelwatch",
            "create pods -n keelwatch-host",
        ] {
            assert_eq!(as_job(job, &format!("auth can-i {request}")).stdout.trim(), "no", "{job}: {request}");
        }
    }
    assert!(!kubectl("get secrets -A -o jsonpath={..namespace}").contains("keelwatch-"));

    let container = json!({"name": "c", "image": IMAGE, "args": ["on-node", "certs"], "securityContext": {"readOnlyRootFilesystem": true},
        "volumeMounts": [{"name": "v", "mountPath": "/host/etc/kubernetes", "readOnly": true}]});
    let allowed = json!({"restartPolicy": "Never", "automountServiceAccountToken": false, "containers": [container],
        "volumes": [{"name": "v", "hostPath": {"path": "/etc/kubernetes"}}]});
    let create = |job: &str, pointer: &str, change: Value| {
        let mut pod = allowed.clone();
        pod.pointer_mut(pointer)
            .unwrap()
            .as_object_mut()
            .unwrap()
            .extend(change.as_object().unwrap().clone());
        let manifest = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": {"template": {"spec": pod}}});
        install.user.write("job.json", manifest.to_string());
        as_job(
            job,
            &format!(
                "-n keelwatch-host create --dry-run=server -f {}",
                install.user.path("job.json").display()
            ),
        )
    };
    wait_for("the policy to take effect", 30, || {
        create("network", "", json!({})).stderr.contains("the command").then_some(())
    });
    create("certs", "", json!({})).exits(0);
    for (pointer, change, refusal) in [
        ("/containers/0", json!({"image": "lab.invalid/shell:dev"}), "of the chart's image"),
        ("/containers/0", json!({"command": ["sh"]}), "the command"),
        ("/containers/0", json!({"args": ["on-node", "rotate"]}), "the command"),
        ("/containers/0", json!({"env": [{"name": "LD_PRELOAD", "value": "x"}]}), "the environment"),
        ("/containers/0/securityContext", json!({"privileged": true}), "the privileges"),
        ("/containers/0/volumeMounts/0", json!({"readOnly": false}), "the volumes"),
        ("/volumes/0/hostPath", json!({"path": "/"}), "the volumes"),
        ("", json!({"hostPID": true}), "the privileges"),
    ] {
        create("certs", pointer, change).exits(1).says(refusal);
    }

    // With no --image, a laptop's audit takes the chart's. Where host paths are refused, the rest is still audited.
    kubectl("label --overwrite namespace keelwatch-host pod-security.kubernetes.io/enforce=restricted");
    let ran = install.user.run("audit certs --hosts -o json").exits(0).says("of the chart");
    let result = ran.result();
    assert!(result["status"] == "unknown" && ran.stdout.contains("violates PodSecurity"), "{result}");
    assert_ne!(result["data"]["certificates"], json!([]));
}

/// The upstream charts cannot be fetched here, so only the two steps that are ours are installed.
#[test]
#[ignore = "needs the lab"]
fn a_fast_clock_stops_the_mesh_stack_and_its_anchor_is_made_once() {
    let user = admin();
    let mut values = least_values();
    values["keelwatch"]["image"] = json!({"repository": "lab.invalid/keelwatch", "tag": "dev"});
    values["mesh"]["enabled"] = json!(true);
    values["mesh"]["clockArgs"] = json!(["--quick", "--warn-skew=5s"]);
    user.fork(&values);
    let helmfile = |command: &str| {
        user.helmfile(&format!("-l name=mesh-clock-check -l name=mesh-trust-anchor --skip-deps {command}"))
    };
    let anchor =
        || kubectl("-n linkerd get secret linkerd-trust-anchor --ignore-not-found -o jsonpath={.data}");

    let fast = SimulatedNode::join("fast", 45_000);
    helmfile("sync").exits(1).says("clock.node-skew");
    assert_eq!(anchor(), "");
    drop(fast);

    helmfile("sync").exits(0);
    let first = anchor();
    helmfile("sync").exits(0);
    helmfile("destroy").exits(0);
    let kept = anchor();
    kubectl("delete namespace linkerd");
    assert!(first.contains("tls.key") && kept == first);
    assert_eq!(
        Vec::from_iter(our_objects().into_iter().filter(|line| line.contains("keelwatch-mesh"))),
        NONE
    );
}
