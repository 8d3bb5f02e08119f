//! Hosts that differ from kubeadm's plainest: which are rotated, which are refused, and what is reported.

use super::*;

#[test]
#[ignore = "needs kubeadm"]
fn a_root_ca_that_etcd_or_the_api_server_could_not_do_without_is_refused() {
    let lab = Lab::new("ECDSA-P256");
    let kubernetes = lab.host("cp/etc/kubernetes");
    let layout = || facts_of(&lab.host("cp")).refusals;
    fs::copy(kubernetes.join("pki/ca.crt"), kubernetes.join("pki/etcd/ca.crt")).unwrap();
    assert!(layout()[0].starts_with("etcd/ca.crt is the root CA too"));
    let manifest = kubernetes.join("manifests/kube-apiserver.yaml");
    let flag = format!("--kubelet-certificate-authority={}/ca.crt", paths::PKI);
    fs::write(&manifest, fs::read_to_string(&manifest).unwrap().replace("--allow-privileged=true", &flag))
        .unwrap();
    assert!(layout()[1].contains("--kubelet-certificate-authority on the root CA"));
}

#[test]
#[ignore = "needs kubeadm"]
fn a_copy_of_the_root_ca_in_a_flag_or_an_external_etcd_that_trusts_it_is_refused() {
    let lab = Lab::new("ECDSA-P256");
    for (from, to, refusal) in [
        ("ca.crt", "etcd/ca.crt", "kube-apiserver has --etcd-cafile on the root CA"),
        ("apiserver-kubelet-client.crt", "apiserver-etcd-client.crt", "from the root CA for --etcd-certfile"),
        ("", "etcd/ca.crt", "cannot read /etc/kubernetes/pki/etcd/ca.crt"),
    ] {
        let host = lab.copy_of(&lab.host("cp"));
        let pki = host.join("etc/kubernetes/pki");
        fs::remove_file(pki.join(to)).unwrap();
        if !from.is_empty() {
            fs::copy(pki.join(from), pki.join(to)).unwrap();
        }
        let refusals = facts_of(&host).refusals;
        assert!(refusals.iter().any(|it| it.contains(refusal)), "{refusals:?}");
    }
}

#[test]
#[ignore = "needs kubeadm"]
fn kubesprays_folder_is_rotated_with_or_without_a_link_to_it() {
    let lab = Lab::new("ECDSA-P256");
    for link in ["ln -s ssl pki", "true"] {
        let host = lab.copy_of(&lab.host("cp"));
        let script =
            format!("mv pki ssl && sed -i s,/etc/kubernetes/pki,/etc/kubernetes/ssl, manifests/* && {link}");
        stdout_of(Command::new("sh").current_dir(host.join("etc/kubernetes")).args(["-c", &script]));
        let manifest = || {
            fs::read_to_string(host.join("etc/kubernetes/manifests/kube-controller-manager.yaml")).unwrap()
        };
        let before = manifest();
        for stage in STAGES {
            lab.reach(&host, stage, &lab.new);
            assert!(!manifest().contains("/etc/kubernetes/pki") && facts_of(&host).other_holders.is_empty());
        }
        clean_up(&files_of(&host)).unwrap();
        assert_eq!(manifest(), before);
        assert_eq!(
            fs::read_to_string(host.join("etc/kubernetes/ssl/ca.crt")).unwrap(),
            lab.new.certificate().to_pem()
        );
    }
}

#[test]
#[ignore = "needs kubeadm"]
fn files_that_no_step_would_update_are_reported_and_backups_are_not() {
    let lab = Lab::new("ECDSA-P256");
    let host = lab.host("worker");
    let holders = |host: &Path| {
        BTreeSet::from_iter(facts_of(host).other_holders.into_iter().map(|holder| holder.subject))
    };
    assert!(holders(&host).is_empty() && holders(&lab.host("cp")).is_empty());
    let reported = [
        "/etc/cni/net.d/calico-kubeconfig",
        "/etc/kubernetes/addons/a.yaml",
        "/etc/kubernetes/admin.conf",
        "/home/ops/.kube/config",
    ];
    for path in
        reported.into_iter().chain(["/etc/kubernetes/admin.conf.bak", "/etc/kubernetes/tmp/admin.conf"])
    {
        let file = host.join(&path[1..]);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::copy(lab.host("cp/etc/kubernetes/admin.conf"), file).unwrap();
    }
    assert_eq!(Vec::from_iter(holders(&host)), reported);
}

#[test]
#[ignore = "needs kubeadm"]
fn what_a_step_could_not_reload_or_reach_is_refused_or_reported() {
    let lab = Lab::new("ECDSA-P256");
    let after = |script: &str| {
        let host = lab.copy_of(&lab.host("cp"));
        stdout_of(Command::new("sh").current_dir(host.join("etc/kubernetes")).args(["-ec", script]));
        facts_of(&host)
    };
    assert!(after("touch -d tomorrow admin.conf").refusals[0].contains("in the future"));
    let webhook = "cp admin.conf pki/hook.conf; \
        sed -i s,--allow-privileged=true,--audit-webhook-config-file=/etc/kubernetes/pki/hook.conf, manifests/kube-apiserver.yaml";
    assert!(after(webhook).refusals[0].contains("--audit-webhook-config-file on the root CA"));
    assert!(after("ln -s loop.yaml loop.yaml").unread_files[0].starts_with("/etc/kubernetes/loop.yaml: "));
}
