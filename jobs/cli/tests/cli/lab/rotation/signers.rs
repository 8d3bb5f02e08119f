//! The etcd CA, the front-proxy CA and the ServiceAccount key. Each is rolled back, and then completed by a runner that
//! is killed. They run in the order of their names, on one control-plane node or on three.

use super::*;
use crate::{certs::assert_no_key_leaked, lab::install::Install, support::source_root};

const PKI: &str = "/etc/kubernetes/pki";
const FAST: &str = "--max-parallel-workloads 4 --exclude statefulset/residents/vault";

fn read(file: &str) -> String {
    on_node("cp1", &format!("cat {PKI}/{file}"))
}

fn plan(user: &User, kind: &str) -> Value {
    user.run(&format!("rotate plan {kind} --hosts --image {IMAGE} -o json")).exits(0).result()["data"]["plan"]
        .clone()
}

fn blockers(plan: &Value) -> Vec<String> {
    let all = plan["blockers"].as_array().unwrap().iter();
    all.map(|it| format!("{} {}", it["subject"].as_str().unwrap(), it["blocks"].as_str().unwrap())).collect()
}

/// With one API server, no restart may take much longer than the plan says. With three, one that stops may drop a
/// request that it has just accepted, unless it gives the balancer notice.
fn outage_limit(plan: &Value, gives_notice: bool) -> Duration {
    let is_alone = control_plane().len() == 1;
    assert_eq!(plan["api_outage_seconds"] != 0, is_alone);
    Duration::from_secs(if is_alone { 30 } else { u64::from(!gives_notice) })
}

/// No worker's kubelet restarts in these rotations, so each stays Ready.
fn workers_ready_since() -> String {
    kubectl(r#"get nodes w1 w2 -o jsonpath={..conditions[?(@.type=="Ready")].lastTransitionTime}"#)
}

fn make_the_api_servers_give_notice() {
    for node in control_plane() {
        on_node(&node, "m=/etc/kubernetes/manifests/kube-apiserver.yaml
            grep -q shutdown-delay $m || { sed 's/^    - kube-apiserver$/&\\n    - --shutdown-delay-duration=3s/' $m >/etc/kubernetes/new
                mv /etc/kubernetes/new $m; pkill -KILL -x kube-apiserver; }
            for _ in $(seq 120); do pgrep -f '^kube-apiserver.*shutdown-delay' && curl -fsk --noproxy '*' https://127.0.0.1:6443/readyz && exit; sleep 1; done; false");
    }
    let row = "{.spec.containers[0].command[1]}/{.status.containerStatuses[0].ready},";
    let list = format!(
        "-n kube-system get pods -l component=kube-apiserver -o jsonpath={{range.items[*]}}{row}{{end}}"
    );
    wait_for("the API servers' pods to be ready", 120, || {
        (kubectl(&list).matches("--shutdown-delay-duration=3s/true").count() == control_plane().len())
            .then_some(())
    });
}

#[track_caller]
fn assert_replaced_everywhere(user: &User, key_file: &str, old_key: String, logs: &[&str]) {
    let new_key = read(key_file);
    assert_ne!(new_key, old_key);
    for node in control_plane() {
        assert_eq!(on_node(&node, &format!("cat {PKI}/{key_file}")), new_key);
        assert_eq!(on_node(&node, "find /var/lib/keelwatch -mindepth 1"), "");
    }
    assert_no_key_leaked(user, &[old_key, new_key], logs);
}

#[test]
#[ignore = "needs the lab"]
fn a_the_etcd_ca_is_kept_while_prometheus_needs_it_and_then_refused() {
    let user = admin();
    let residents = Residents::move_in(20);
    let give_prometheus_the_current_files = || {
        let files = format!("--from-file={PKI}/etcd/ca.crt --from-file={PKI}/etcd/healthcheck-client.crt");
        let create = format!("create secret generic etcd-client {files} --dry-run=client -o json");
        on_node(
            "cp1",
            &format!(
                "export KUBECONFIG=/etc/kubernetes/admin.conf; kubectl {create} | kubectl -n residents apply --server-side -f -"
            ),
        );
    };
    give_prometheus_the_current_files();
    on_node("cp1", &format!("cp -r {PKI}/etcd /run/old-etcd"));
    let etcdctl = |folder: &str| {
        let pair = format!("--cert {folder}/healthcheck-client.crt --key {folder}/healthcheck-client.key");
        on_node(
            "cp1",
            &format!(
                "etcdctl --endpoints https://127.0.0.1:2379 --cacert {PKI}/etcd/ca.crt {pair} endpoint health --cluster 2>&1 || true"
            ),
        )
    };
    let [old_ca, old_key] = ["etcd/ca.crt", "etcd/ca.key"].map(read);
    let plan = plan(&user, "etcd-ca");
    assert_eq!(
        blockers(&plan),
        [
            "secret/residents/etcd-client hosts-update-certs",
            "secret/residents/etcd-client hosts-trust-new-ca"
        ]
    );
    let limit = outage_limit(&plan, false);
    let ready_since = workers_ready_since();
    let clients = Clients::start();

    rotate(&user, "run etcd-ca --id back --until hosts-update-certs --exclude secret/residents/etcd-client")
        .ran()
        .exits(0);
    assert!(on_node("cp1", "etcdctl snapshot status /var/lib/keelwatch/etcd-snapshot.db").contains("MB"));
    rotate(&user, "rollback").ran().exits(0);
    assert!(read("etcd/ca.crt") == old_ca && etcdctl("/run/old-etcd").contains("is healthy"));

    let first = killed_and_resumed(&user, "run etcd-ca --id etcd --new-keys", "cp1").exits(0);
    for stage in ["hosts-update-certs", "hosts-trust-new-ca"] {
        let stopped = rotate(&user, "run etcd-ca --id etcd --until complete").ran().exits(1).stdout;
        assert!(
            stopped.contains(&format!("{stage} failed")) && stopped.contains("secret/residents/etcd-client"),
            "{stopped}"
        );
        assert!(etcdctl("/run/old-etcd").contains("is healthy"));
        give_prometheus_the_current_files();
    }
    let last = rotate(&user, "run etcd-ca --id etcd --until complete").ran().exits(0);
    clients.assert_outages_within(limit);
    assert_eq!(workers_ready_since(), ready_since);

    assert!(!etcdctl("/run/old-etcd").contains("is healthy"));
    assert_eq!(etcdctl(&format!("{PKI}/etcd")).matches("is healthy").count(), control_plane().len());
    let verified = on_node(
        "cp1",
        &format!(
            "openssl verify -CAfile {PKI}/etcd/ca.crt {PKI}/etcd/peer.crt /run/old-etcd/peer.crt 2>&1 || true"
        ),
    );
    assert!(
        verified.contains("/etcd/peer.crt: OK")
            && verified.contains("old-etcd/peer.crt: verification failed"),
        "{verified}"
    );
    assert_replaced_everywhere(
        &user,
        "etcd/ca.key",
        old_key,
        &[&first.stderr, &first.stdout, &last.stderr, &last.stdout],
    );
    residents.assert_static_pods_work();
}

#[test]
#[ignore = "needs the lab"]
fn b_the_front_proxy_ca_waits_for_every_pod_of_an_aggregated_api() {
    let user = admin();
    let programs = stdout_of(Command::new("sh").args(["-c", "command -v haproxy; command -v kubectl"]));
    stdout_of(
        Command::new(source_root().join("ci/lab"))
            .args(["image", "lab.invalid/aggregated:dev"])
            .args(programs.lines()),
    );
    user.write("aggregated.yaml", include_str!("aggregated.yaml"));
    kubectl(&format!("apply -f {}", user.path("aggregated.yaml").display()));
    user.write(
        "pair.pem",
        stdout_of(
            Command::new("openssl")
                .args("req -x509 -newkey rsa:2048 -nodes -keyout - -subj /CN=aggregated".split(' ')),
        ) + "\n",
    );
    kubectl(&format!(
        "-n aggregated create secret generic tls --from-file={}",
        user.path("pair.pem").display()
    ));
    let restart_the_stale_pod = || {
        kubectl("-n aggregated rollout restart deployment/reads-once");
        kubectl("-n aggregated rollout status deployment/reads-once --timeout=90s");
    };
    kubectl("-n aggregated wait --for=condition=Available deployment --all --timeout=90s");
    kubectl("wait --for=condition=Available apiservice/v1.lab.example.com --timeout=90s");
    on_node(
        "cp1",
        &format!("cat {PKI}/front-proxy-client.crt {PKI}/front-proxy-client.key >/run/old-proxy.pem"),
    );
    let as_old_proxy = || {
        on_node(
            "cp1",
            &format!(
                "curl -s --noproxy '*' -o /dev/null -w '%{{http_code}}' --cacert {CA} --cert /run/old-proxy.pem -H 'X-Remote-User: a' https://$(hostname -i):6443/api"
            ),
        )
    };
    let [old_ca, old_key] = ["front-proxy-ca.crt", "front-proxy-ca.key"].map(read);
    let api_servers =
        || String::from_iter(control_plane().iter().map(|node| on_node(node, "pgrep -x kube-apiserver")));
    let before = api_servers();
    assert_eq!((blockers(&plan(&user, "front-proxy-ca")), as_old_proxy()), (Vec::new(), "200".to_owned()));
    let clients = Clients::start();

    let refused = rotate(&user, "run front-proxy-ca --id back --until complete").ran().exits(1).stdout;
    assert!(
        refused.contains("aggregated/reads-once") && refused.contains("does not accept the new CA"),
        "{refused}"
    );
    rotate(&user, "rollback").ran().exits(0);
    assert_eq!(read("front-proxy-ca.crt"), old_ca);

    let first = killed_and_resumed(&user, "run front-proxy-ca --id proxy", "cp1").exits(0);
    restart_the_stale_pod();
    rotate(&user, "run front-proxy-ca --id proxy --until hosts-trust-new-ca").ran().exits(0);
    let refused = rotate(&user, "run front-proxy-ca --id proxy --until complete").ran().exits(1).stdout;
    assert!(
        refused.contains("aggregated/reads-once") && refused.contains("still accepts the old CA"),
        "{refused}"
    );
    restart_the_stale_pod();
    rotate(&user, "run front-proxy-ca --id proxy --until complete").ran().exits(0);
    clients.assert_none_failed();

    assert!(kubectl("get --raw /apis/lab.example.com/v1").contains("things"));
    assert_eq!((as_old_proxy(), api_servers()), ("401".to_owned(), before));
    assert_replaced_everywhere(&user, "front-proxy-ca.key", old_key, &[&first.stderr, &first.stdout]);
    kubectl(&format!("delete -f {} --wait=false", user.path("aggregated.yaml").display()));
}

#[test]
#[ignore = "needs the lab"]
fn c_the_service_account_key_is_kept_while_any_token_needs_it_and_then_refused() {
    let user = admin();
    make_the_api_servers_give_notice();
    let residents = Residents::move_in(20);
    let legacy = json!({
        "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token",
        "metadata": {"name": "legacy", "namespace": "residents", "annotations": {"kubernetes.io/service-account.name": "default"}},
    });
    user.write("legacy.json", legacy.to_string());
    let create_legacy_token = || kubectl(&format!("apply -f {}", user.path("legacy.json").display()));
    create_legacy_token();
    let old_token = kubectl("create token default --duration 2h");
    on_node("w1", &format!("echo 'token: {old_token}' >/etc/cni/net.d/calico-kubeconfig"));
    let works = |token: &str| {
        let server =
            format!("--server=https://{GATEWAY}:6443 --kubeconfig=/dev/null --certificate-authority={CA}");
        !on_node("cp1", &format!("kubectl {server} --token={token} get --raw /api 2>&1 || true"))
            .contains("must be logged in")
    };
    let [old_public, old_key] = ["sa.pub", "sa.key"].map(read);
    let plan = plan(&user, "service-account-key");
    let calico = "node/w1/file/etc/cni/net.d/calico-kubeconfig";
    assert_eq!(
        blockers(&plan),
        [
            "verifier/statefulset/residents/vault hosts-use-new-key",
            "statefulset/residents/vault hosts-trust-new-key",
            "secret/residents/legacy hosts-trust-new-key",
            &format!("{calico} hosts-trust-new-key"),
        ]
    );
    let limit = outage_limit(&plan, true);
    let ready_since = workers_ready_since();
    let clients = Clients::start();

    let paused = rotate(&user, &format!("run service-account-key --id back --until complete {FAST}"))
        .ran()
        .exits(0)
        .says("Paused");
    assert!(
        paused.stdout.contains("verifier/statefulset/residents/vault")
            && status(&user)["done"] == "hosts-trust-both-keys"
    );
    rotate(&user, &format!("rollback {FAST}")).ran().exits(0);
    assert!(read("sa.pub") == old_public && works(&old_token));

    let run = format!("run service-account-key --id key --until complete {FAST},verifier/*");
    let first = killed_and_resumed(&user, &run, "cp1").exits(0).says("Paused");
    assert!(
        first.stdout.contains("secret/residents/legacy")
            && first.stdout.contains(calico)
            && works(&old_token),
        "{}",
        first.stdout
    );
    clients.assert_outages_within(limit);
    assert_eq!(workers_ready_since(), ready_since);

    on_node("w1", "rm /etc/cni/net.d/calico-kubeconfig");
    kubectl("-n residents delete secret legacy");
    create_legacy_token();
    let clients = Clients::start();
    // In a pod, the runner's own token is at stake too.
    let mut install = Install::sync();
    let flags = ["--exclude=statefulset/residents/vault,verifier/*"];
    install.rotate(json!({"id": "key", "kind": "service-account-key", "until": "complete", "args": flags}));
    let (succeeded, log) = wait_for_the_job();
    assert!(succeeded && status(&user)["state"] == "update-completed", "{log}");
    clients.assert_outages_within(limit);
    assert_eq!(workers_ready_since(), ready_since);

    assert!(!works(&old_token) && works(&kubectl("create token default")));
    assert_eq!(
        kubectl("-n residents exec deployment/operator -- kubectl get deployment managed -o name"),
        "deployment.apps/managed"
    );
    assert_replaced_everywhere(&user, "sa.key", old_key, &[&first.stderr, &first.stdout, &log]);
    residents.assert_static_pods_work();
}

#[test]
#[ignore = "needs the lab"]
fn d_afterwards_kubeadm_can_renew_and_a_node_can_join() {
    assert_kubeadm_can_carry_on();
}
