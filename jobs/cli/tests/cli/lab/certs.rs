use keelwatch_testkit::{
    openssl::{EC, OpenSsl},
    process::wait_for,
    secrets::secret,
};
use serde_json::{Value, json};

use super::{IMAGE, admin, install::Install, kubectl, on_node};
use crate::{
    certs::assert_no_key_leaked,
    support::{Finish, NONE, findings},
};

const PKI: &str = "/etc/kubernetes/pki";

/// A node's file with other content, until this is dropped.
struct Replaced(&'static str, String);

impl Replaced {
    fn with(node: &'static str, file: &str, content: &str) -> Self {
        let path = format!("{PKI}/{file}");
        on_node(
            node,
            &format!("cp -p {path} /run/kept-$(basename {path}); printf '%s\\n' '{content}' >{path}"),
        );
        Self(node, path)
    }
}

impl Drop for Replaced {
    fn drop(&mut self) {
        on_node(
            self.0,
            &format!("kept=/run/kept-$(basename {0}); cat $kept >{0}; touch -r $kept {0}", self.1),
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn hosts_hold_what_kubeadm_lists_and_each_fault_gives_its_finding() {
    let user = admin();
    let ssl = OpenSsl::new();
    let audit = || user.run(&format!("audit certs --hosts --image {IMAGE} -o json --log-level debug"));
    let clean = audit().exits(0);
    assert_eq!(clean.findings(), NONE);
    let result = clean.result();
    let expiry_of = |ending: &str, is_ca: bool| {
        let is_there = |own: &&Value| {
            own["found_in"].as_array().unwrap().iter().any(|place| place.as_str().unwrap().ends_with(ending))
        };
        let found = result["data"]["certificates"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|own| own["ca"] == is_ca)
            .find(is_there);
        found.unwrap_or_else(|| panic!("{ending} was not found"))["not_after"].clone()
    };
    let listed: Value =
        serde_json::from_str(&on_node("cp1", "kubeadm certs check-expiration -o json | sed -n '/^{/,$p'"))
            .unwrap();
    for (list, is_ca, number) in [("certificates", false, 11), ("certificateAuthorities", true, 3)] {
        assert_eq!(listed[list].as_array().unwrap().len(), number);
        for theirs in listed[list].as_array().unwrap() {
            let name = theirs["name"].as_str().unwrap();
            let file = name.strip_prefix("etcd-").map_or(name.to_owned(), |rest| format!("etcd/{rest}"));
            let file = if name.ends_with(".conf") { file } else { format!("pki/{file}.crt") };
            assert_eq!(
                expiry_of(&format!("node/cp1/file/etc/kubernetes/{file}"), is_ca),
                theirs["expirationDate"],
                "{name}"
            );
        }
    }
    for node in ["cp1", "w1", "w2"] {
        for place in [
            "file/var/lib/kubelet/pki/kubelet-client-current.pem",
            "file/var/lib/kubelet/pki/kubelet.crt",
            "kubelet",
        ] {
            assert!(expiry_of(&format!("node/{node}/{place}"), false).is_string());
        }
    }
    let keys =
        ["ca.key", "apiserver.key", "etcd/ca.key"].map(|key| on_node("cp1", &format!("cat {PKI}/{key}")));
    assert_no_key_leaked(&user, &keys, &[&clean.stdout, &clean.stderr]);

    ssl.ca("other", "/CN=kubernetes", 4000, EC);
    let both = format!("{}\n{}", on_node("w1", &format!("cat {PKI}/ca.crt")), ssl.text("other.crt"));
    // The cluster's own CA is not the one swapped: the API server would reload it, and lock the audit out.
    for (node, file, content, expected) in [
        (
            "cp1",
            "etcd/ca.crt",
            ssl.text("other.crt"),
            "fail certs.chain node/cp1/file/etc/kubernetes/pki/etcd/ca.crt",
        ),
        (
            "cp1",
            "apiserver.key",
            ssl.text("other.key"),
            "fail certs.key-mismatch node/cp1/file/etc/kubernetes/pki/apiserver.crt",
        ),
        (
            "cp1",
            "sa.key",
            ssl.text("other.key"),
            "fail certs.key-mismatch node/cp1/file/etc/kubernetes/pki/sa.key",
        ),
        ("w1", "ca.crt", both, "warn certs.ca-disagreement node/w1/file/etc/kubernetes/pki/ca.crt"),
    ] {
        let _fault = Replaced::with(node, file, &content);
        assert_eq!(audit().findings(), [expected]);
    }
    wait_for("the Jobs to go", 60, || kubectl("get jobs,pods -o name").is_empty().then_some(()));
}

#[test]
#[ignore = "needs the lab"]
fn the_cronjob_reads_secrets_and_hosts_only_once_it_is_told_to() {
    let mut install = Install::sync();
    let ssl = OpenSsl::new();
    ssl.ca("web", "/CN=web", 3, EC);
    let files = [("tls.crt", &*ssl.text("web.crt")), ("tls.key", &ssl.text("web.key"))]
        .map(|(key, text)| (key, text.to_owned()));
    let files = files.each_ref().map(|(key, text)| (*key, text.as_str()));
    install.user.write("secret.json", secret("keelwatch", "web", &files).to_string());
    kubectl(&format!("apply -f {}", install.user.path("secret.json").display()));
    let latest = |install: &Install| {
        let job = install.run_job("certs");
        assert!(job.succeeded, "{}", job.log);
        serde_json::from_str::<Value>(
            &install.user.read(&format!("{}/lab/certs/latest.json", install.clone_results())),
        )
        .unwrap()
    };
    assert_eq!(findings(&latest(&install)), NONE);
    let question = "auth can-i --as system:serviceaccount:keelwatch:keelwatch-certs list secrets";
    assert_eq!(install.user.command("kubectl").args(question.split(' ')).ran().stdout.trim(), "no");

    install.set(json!({"certs": {"config": {"secrets": true, "hosts": true}}}));
    let result = latest(&install);
    kubectl("-n keelwatch delete secret web");
    assert_eq!(findings(&result), ["fail certs.expiring secret/keelwatch/web"]);
    assert!(result["measured"].as_array().unwrap().contains(&json!("node/*")));
}

#[test]
#[ignore = "needs the lab"]
fn an_expired_certificate_is_found_in_a_live_keystore_and_in_the_folders_of_k3s() {
    let user = admin();
    let ssl = OpenSsl::new();
    ssl.ca("ca", "/CN=k3s-server-ca", 4000, EC);
    // The lab's OpenSSL refuses a negative number of days.
    ssl.leaf("gone", "ca", "/CN=gone", 0, "");
    std::thread::sleep(std::time::Duration::from_secs(2));
    ssl.run("pkcs12 -export -in gone.crt -inkey gone.key -passout pass:p -out gone.p12");
    let store = ssl.path("gone.p12");
    kubectl(&format!(
        "create secret generic store --from-file={} --from-literal=gone.password=p",
        store.display()
    ));
    let in_secret = user.run("audit certs --secrets -o json --no-store");
    kubectl("delete secret store");
    assert_eq!(in_secret.findings(), ["fail certs.expired secret/default/store"]);

    let file = "/var/lib/rancher/k3s/agent/client-kubelet.crt";
    on_node("w1", &format!("mkdir -p $(dirname {file}); printf '%s\\n' '{}' >{file}", ssl.text("gone.crt")));
    let flags = "--hosts --host-layout k3s --node-selector kubernetes.io/hostname=w1";
    let on_host = user.run(&format!("audit certs {flags} --image {IMAGE} -o json --no-store"));
    on_node("w1", "rm -r /var/lib/rancher/k3s");
    assert_eq!(on_host.findings(), [format!("fail certs.expired node/w1/file{file}")]);
}

#[test]
#[ignore = "needs the lab"]
fn a_file_that_a_node_needs_at_its_next_start_must_be_there() {
    for (node, file) in [("cp1", "pki/etcd/server.key"), ("cp1", "pki/sa.pub"), ("w1", "kubelet.conf")] {
        let path = format!("/etc/kubernetes/{file}");
        on_node(node, &format!("mv {path} /etc/kubernetes/.kept"));
        let ran = admin().run(&format!("audit certs --hosts --image {IMAGE} -o json --no-store"));
        on_node(node, &format!("mv /etc/kubernetes/.kept {path}"));
        assert_eq!(ran.findings(), [format!("unknown certs.unreadable node/{node}/file{path}")]);
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_rotation_does_not_start_while_the_api_server_differs_from_its_files() {
    let ssl = OpenSsl::new();
    ssl.run("genrsa -out other.key 2048");
    let two_keys =
        format!("{}\n{}", on_node("cp1", &format!("cat {PKI}/sa.pub")), ssl.run("rsa -in other.key -pubout"));
    let another_certificate = on_node("cp1", &format!("cat {PKI}/apiserver-kubelet-client.crt"));
    for (file, content, complaint) in [
        ("sa.pub", two_keys, "does not list the keys of sa.pub"),
        ("apiserver.crt", another_certificate, "the apiserver does not serve"),
    ] {
        let _fault = Replaced::with("cp1", file, &content);
        let plan = admin().run(&format!("rotate plan service-account-key --hosts --image {IMAGE}"));
        assert!(plan.stdout.contains(complaint), "{plan:?}");
    }
    kubectl("delete namespace keelwatch-rotation");
}

#[test]
#[ignore = "needs the lab"]
fn slow_last_a_rotation_does_not_start_while_the_api_server_signs_with_another_key_of_sa_pub() {
    let restart_the_api_server = || {
        on_node("cp1", "pkill -KILL -x kube-apiserver; sleep 1
            for _ in $(seq 120); do curl -fsk --noproxy '*' https://127.0.0.1:6443/readyz && exit; sleep 1; done; false");
        // The kubelet and the controllers come back later than the API server.
        wait_for("a host's pod to run", 300, || {
            (admin().run(&format!("audit certs --hosts --image {IMAGE} --fail-on unknown")).code == Some(0))
                .then_some(())
        });
    };
    let ssl = OpenSsl::new();
    ssl.run("genrsa -out other.key 2048");
    let two_keys =
        format!("{}\n{}", on_node("cp1", &format!("cat {PKI}/sa.pub")), ssl.run("rsa -in other.key -pubout"));
    let plan = {
        let _trusted = Replaced::with("cp1", "sa.pub", &two_keys);
        restart_the_api_server();
        let _unused = Replaced::with("cp1", "sa.key", &ssl.text("other.key"));
        admin().run(&format!("rotate plan service-account-key --hosts --image {IMAGE}"))
    };
    restart_the_api_server();
    kubectl("delete namespace keelwatch-rotation");
    assert!(plan.stdout.contains("does not sign tokens with sa.key"), "{plan:?}");
}

#[test]
#[ignore = "needs the lab"]
fn a_client_of_etcd_that_shares_the_rotations_namespace_blocks_the_etcd_ca() {
    let user = admin();
    user.write("tls.crt", on_node("cp1", &format!("cat {PKI}/etcd/healthcheck-client.crt")));
    kubectl("create namespace monitoring");
    kubectl(&format!(
        "-n monitoring create secret generic etcd --from-file={}",
        user.path("tls.crt").display()
    ));
    let plan = user.run(&format!("rotate plan etcd-ca -n monitoring --hosts --image {IMAGE} -o json"));
    kubectl("delete namespace monitoring");
    let blocker = &plan.result()["data"]["plan"]["blockers"][0];
    assert_eq!(blocker["subject"], "secret/monitoring/etcd", "{plan:?}");
}
