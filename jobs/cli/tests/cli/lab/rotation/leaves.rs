//! The renewal of leaves, judged by OpenSSL and kubeadm.

use std::time::Instant;

use jiff::{SignedDuration, Timestamp};

use super::*;
use crate::lab::install::Install;

const KUBELET_CLIENT: &str = "/var/lib/kubelet/pki/kubelet-client-current.pem";

/// The serial and the end of each certificate on every node, and of those that are served.
fn certificates() -> Vec<String> {
    let describe = "openssl x509 -noout -serial -enddate | tr '\\n' ' '; echo";
    let on_control_plane = format!(
        "cd /etc/kubernetes; for file in pki/api*.crt pki/front-proxy-client.crt pki/etcd/[hps]*.crt; do cat $file | {describe}; done
        for file in admin controller-manager scheduler; do sed -n 's/.*client-certificate-data: //p' $file.conf | base64 -d | {describe}; done
        for port in 6443 2379 2380; do openssl s_client -connect $(hostname -i):$port </dev/null 2>/dev/null | {describe}; done"
    );
    let all = kubectl("get nodes -o jsonpath={.items[*].metadata.name}");
    let kubelets = all.split(' ').map(|node| on_node(node, &format!("cat {KUBELET_CLIENT} | {describe}")));
    let output =
        Vec::from_iter(control_plane().iter().map(|node| on_node(node, &on_control_plane)).chain(kubelets));
    output.iter().flat_map(|text| text.lines()).map(|line| line.trim().to_owned()).collect()
}

/// What must not be restarted.
fn servers_and_workloads() -> String {
    let servers = control_plane().into_iter().map(|node| on_node(&node, "pgrep -x 'kube-apiserver|etcd'"));
    String::from_iter(servers) + &kubectl("get pods -A -l k8s-app -o jsonpath={..containerID}")
}

#[track_caller]
fn assert_all_differ(before: &[String]) {
    let after = certificates();
    assert!(after.len() == before.len() && after.len() >= 16, "{after:#?}");
    assert!(
        after.iter().all(|new| new.starts_with("serial=") && !before.contains(new)),
        "{before:#?} {after:#?}"
    );
}

#[test]
#[ignore = "needs the lab"]
fn on_a_schedule_they_are_renewed_once_due_with_no_failed_request_and_no_restarted_workload() {
    let mut install = Install::sync();
    let before = certificates();
    let untouched = servers_and_workloads();
    let mut renew = |within: &str| {
        install.renewal = json!({"enabled": true, "suspend": true, "window": "", "expiringWithin": within});
        install.helmfile("sync");
        install.run_job("rotation-renewal")
    };
    let early = renew("60d");
    assert!(
        early.succeeded && early.log.contains("nothing was changed") && certificates() == before,
        "{}",
        early.log
    );

    let clients = Clients::start();
    let due = renew("400d");
    assert!(due.succeeded && due.log.contains("update-completed"), "{}", due.log);
    clients.assert_none_failed();
    assert_all_differ(&before);
    assert_eq!(servers_and_workloads(), untouched);
    let user = admin();
    assert_eq!(
        user.run(&format!("audit certs --hosts --image {IMAGE} -o json --no-store")).exits(0).findings(),
        NONE
    );
    assert_eq!(status(&user)["kind"], "leaves");
    install.renewal = json!({});
    install.helmfile("sync");
    kubectl("delete namespace keelwatch-rotation --timeout=120s");
}

#[test]
#[ignore = "needs the lab"]
fn by_hand_they_are_rolled_back_and_then_renewed_by_a_runner_that_is_killed() {
    let user = admin();
    let residents = Residents::move_in(20);
    let clients = Clients::start();
    let before = certificates();
    let untouched = servers_and_workloads();
    let own = || fs::read_to_string(env::var("KUBECONFIG").unwrap()).unwrap();
    let own_before = own();

    let paused = rotate(&user, "run leaves --secrets --until hosts-update-certs").ran().exits(0).result();
    assert!(paused["data"]["advice"].to_string().contains(KUBECONFIG_SECRET), "{paused:#}");
    assert_all_differ(&before);
    assert_ne!(own(), own_before);
    rotate(&user, "run etcd-ca --id other").ran().exits(2).says("leaves is unfinished");
    rotate(&user, "rollback").ran().exits(0);
    assert_eq!(certificates(), before);

    let last_but_one = control_plane().swap_remove(0);
    killed_and_resumed(&user, "run leaves --lifetime 500d", &last_but_one).exits(0);
    clients.assert_none_failed();
    assert_all_differ(&before);
    on_node("w1", &format!("openssl x509 -in {KUBELET_CLIENT} -checkend {}", 499 * 86_400));
    assert_eq!(servers_and_workloads(), untouched);
    residents.assert_static_pods_work();
    assert_kubeadm_can_carry_on();
}

#[test]
#[ignore = "needs a lab with LAB_CERT_LIFE=10m"]
fn outlives_its_first_certificates_once_it_is_renewed() {
    let user = admin();
    let end = on_node(
        "cp1",
        "date +%s -d \"$(openssl x509 -in /etc/kubernetes/pki/apiserver.crt -noout -enddate | cut -d= -f2)\"",
    );
    let end = Timestamp::from_second(end.parse().unwrap()).unwrap();
    assert!(
        end < Timestamp::now() + SignedDuration::from_mins(11),
        "run this on a lab with LAB_CERT_LIFE=10m"
    );
    let started = Instant::now();
    rotate(&user, "run leaves --if-expiring-within 60d").ran().exits(0);
    println!("Renewed in {} s", started.elapsed().as_secs());
    let clients = Clients::start();
    thread::sleep(end.duration_since(Timestamp::now()).unsigned_abs() + Duration::from_secs(60));
    assert_a_job_runs();
    clients.assert_none_failed();
    assert_eq!(
        user.run(&format!("audit certs --hosts --image {IMAGE} -o json --no-store")).exits(0).findings(),
        NONE
    );
}
