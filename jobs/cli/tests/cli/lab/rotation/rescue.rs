//! A lab that has really expired. The tests of `leaves` need a short LAB_CERT_LIFE, and that of `cas` a short LAB_CA_LIFE.

use std::time::Instant;

use jiff::Timestamp;

use super::*;
use crate::support::source_root;

/// While the API is down, it cannot be asked for these.
fn nodes() -> Vec<String> {
    Vec::from_iter(kubectl("get nodes -o jsonpath={.items[*].metadata.name}").split(' ').map(str::to_owned))
}

fn rescue(user: &User, nodes: &[String], flags: &str) -> Command {
    let mut command = user.keelwatch(&format!("rescue --host {} {flags}", nodes.join(" ")));
    command.arg("--via").arg(format!("{} node {{host}}", source_root().join("ci/lab").display()));
    command.envs(env::var("LAB_NAME").map(|name| ("LAB_NAME", name)));
    command
}

fn files_and_processes(nodes: &[String]) -> String {
    let look = "find /etc/kubernetes /var/lib/kubelet/pki -type f -exec sha256sum {} +; pgrep -x 'kubelet|etcd|kube-apiserver'; ls /var/lib";
    nodes.iter().map(|node| on_node(node, look)).collect()
}

/// The end of the certificate in `file` on the control-plane host that joined last, in seconds.
fn end_of(file: &str) -> i64 {
    let script = format!("date +%s -d \"$(openssl x509 -in {file} -noout -enddate | cut -d= -f2)\"");
    on_node(&control_plane().pop().unwrap(), &script).parse().unwrap()
}

/// The controller manager signs these for a year whatever kubeadm is told, so OpenSSL signs one that ended yesterday.
fn expire_the_kubelets_certificate(node: &str) {
    let current = "/var/lib/kubelet/pki/kubelet-client-current.pem";
    let certificate = on_node(node, &format!("openssl x509 -in {current}"));
    let sign = format!(
        "faketime -f -2d openssl x509 -CA {CA} -CAkey /etc/kubernetes/pki/ca.key -set_serial 1 -days 1"
    );
    let expired = on_node("cp1", &format!("echo '{certificate}' | {sign}"));
    on_node(
        node,
        &format!("key=$(openssl pkey -in {current}); printf '%s\\n' '{expired}' \"$key\" >{current}"),
    );
}

/// Waits for `end`, then restarts the kubelets as a reboot would.
fn let_it_expire(nodes: &[String], end: i64) {
    let seconds = end + 3 - Timestamp::now().as_second();
    assert!(seconds < 20 * 60, "run this on a lab with a short LAB_CERT_LIFE or LAB_CA_LIFE");
    thread::sleep(Duration::from_secs(seconds.max(0) as u64));
    nodes.iter().for_each(|node| drop(on_node(node, "systemctl restart kubelet")));
}

#[track_caller]
fn assert_one_finding_names_the_rescue(user: &User) {
    let audit = user.run("audit -o json --no-store").exits(1);
    assert!(
        audit.findings().len() == 1 && audit.stdout.contains("keelwatch rescue"),
        "{:?} {}",
        audit.findings(),
        audit.stderr
    );
}

#[track_caller]
fn assert_it_is_back(started: Instant) {
    println!("Rescued in {} s", started.elapsed().as_secs());
    assert_eq!(kubectl("get configmap precious -o jsonpath={.data.answer}"), "42");
    assert_a_job_runs();
}

fn own_kubeconfig() -> String {
    format!("--yes --kubeconfig-out {}", env::var("KUBECONFIG").unwrap())
}

#[test]
#[ignore = "needs the lab"]
fn leaves_before_they_expire_a_healthy_cluster_and_one_with_a_wrong_clock_are_left_as_they_are() {
    let user = admin();
    let nodes = nodes();
    let before = files_and_processes(&nodes);
    assert!(rescue(&user, &nodes, "--yes").ran().exits(0).stdout.contains("Nothing has expired"));
    let via = format!(
        "env -u LD_PRELOAD faketime -f +400d nsenter -t {} -m -u -i -n -p -C env HOST={{host}}",
        fs::read_to_string(lab_file("nodes/cp1/pid")).unwrap().trim()
    );
    user.keelwatch("rescue --yes --host cp1")
        .args(["--via", &via])
        .ran()
        .exits(2)
        .says("the clock of cp1 says");
    assert_eq!(files_and_processes(&nodes), before);
}

fn lab_file(name: &str) -> std::path::PathBuf {
    std::path::Path::new(&env::var("KUBECONFIG").unwrap()).with_file_name(name)
}

#[test]
#[ignore = "needs the lab"]
fn leaves_that_have_expired_are_rescued_by_one_command_even_after_an_interruption() {
    let user = admin();
    let nodes = nodes();
    kubectl("create configmap precious --from-literal=answer=42");
    let end = end_of("/etc/kubernetes/pki/apiserver.crt");
    nodes.iter().for_each(|node| expire_the_kubelets_certificate(node));
    let_it_expire(&nodes, end);
    assert_one_finding_names_the_rescue(&user);
    let before = files_and_processes(&nodes[..1]);
    let plan = rescue(&user, &nodes, "--dry-run").ran().exits(0).stdout;
    assert!(plan.contains("Expired on w2:") && plan.contains("etcd/peer.crt"), "{plan}");
    assert_eq!(files_and_processes(&nodes[..1]), before);
    rescue(&user, &nodes[..1], "").ran().exits(2).says("no terminal");

    let mut interrupted = rescue(&user, &nodes, "--yes").spawn().unwrap();
    wait_for("the first new file", 120, || {
        on_node("cp1", "openssl x509 -in /etc/kubernetes/pki/apiserver.crt -checkend 0 || true")
            .contains("will not")
            .then_some(())
    });
    interrupted.kill().and_then(|()| interrupted.wait()).unwrap();
    let started = Instant::now();
    let rescued = rescue(&user, &nodes, &own_kubeconfig()).ran().exits(0).stdout;
    assert!(rescued.contains("Rescued."), "{rescued}");
    assert_it_is_back(started);
    assert_eq!(on_node("cp1", "ls /var/lib/keelwatch-rescue/backup-*/etcd"), "member");
    assert_eq!(
        on_node(
            "w1",
            "grep -rl 'PRIVATE KEY' /var/lib/keelwatch-rescue /etc/kubernetes | grep -v kubelet-pki || true"
        ),
        ""
    );
}

#[test]
#[ignore = "needs the lab"]
fn cas_that_have_expired_are_extended_and_a_worker_can_follow_from_its_console() {
    let user = admin();
    let nodes = nodes();
    let identity = || on_node("cp1", &format!("openssl x509 -in {CA} -noout -subject -pubkey"));
    let before = identity();
    kubectl("create configmap precious --from-literal=answer=42");
    let_it_expire(&nodes, end_of(CA));
    assert_one_finding_names_the_rescue(&user);

    let started = Instant::now();
    let rescued = rescue(&user, &nodes, &own_kubeconfig()).ran().exits(0).stdout;
    assert!(rescued.contains("Extend these CAs") && rescued.contains("Rescued."), "{rescued}");
    assert_it_is_back(started);
    assert_eq!(identity(), before);
    // The API servers keep a CA in this ConfigMap until five minutes after it has expired.
    wait_for("the API servers to drop the expired CA", 420, || {
        thread::sleep(Duration::from_secs(2));
        let published = kubectl(
            "-n kube-system get configmap extension-apiserver-authentication -o jsonpath={.data.client-ca-file}",
        );
        (published.matches("BEGIN").count() == 1).then_some(())
    });
    assert_eq!(
        user.run(&format!("audit certs --hosts --image {IMAGE} -o json --no-store")).exits(0).findings(),
        NONE
    );

    // Only this kubelet's certificate has expired, which kubeadm's own check does not see.
    on_node(
        "w2",
        "cp -a /var/lib/keelwatch-rescue/backup-*/kubelet-pki/. /var/lib/kubelet/pki/ 2>/dev/null || true; systemctl restart kubelet",
    );
    let at_console = |node: &str, flags: &str| {
        let mut command = Command::new(source_root().join("ci/lab"));
        command
            .args(["node", node, env!("CARGO_BIN_EXE_keelwatch"), "rescue", "--yes"])
            .args(flags.split_whitespace());
        command.stdout(std::process::Stdio::piped()).stderr(std::process::Stdio::piped()).ran()
    };
    assert!(at_console("w2", "").exits(1).stdout.contains("on a control-plane host first"));
    let advice = at_console("cp1", "").exits(1).stdout;
    let token = advice
        .split_once("On w2, run within two hours: keelwatch rescue ")
        .unwrap_or_else(|| panic!("{advice}"))
        .1;
    at_console("w2", token.lines().next().unwrap()).exits(0);
    at_console("cp1", "").exits(0);
    assert_kubeadm_can_carry_on();
}
