//! The host's steps on files that kubeadm made, with no cluster.

use std::{
    cell::Cell,
    collections::BTreeMap,
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use keelwatch_node_files::{Entry, EntryPart, Inventory, paths};
use keelwatch_testkit::{kubeadm, process::stdout_of};
use keelwatch_x509::{Bundle, PrivateKey, Request};
use tempfile::TempDir;

use super::*;
use crate::{
    protocol::RootCaStage,
    root_ca::{NewCa, gates},
};

const STAGES: [RootCaStage; 3] =
    [RootCaStage::HostsTrustBothCas, RootCaStage::HostsUpdateCerts, RootCaStage::HostsTrustNewCa];

/// Takes so many writes and then no more, as if the power had gone.
struct Cut<'a> {
    disk: RealDisk<'a>,
    writes_left: Cell<usize>,
}

impl Disk for Cut<'_> {
    fn root(&self) -> &Root {
        self.disk.0
    }

    fn write(&self, write: &disk::Write) -> Result<(), String> {
        self.writes_left.set(self.writes_left.get().checked_sub(1).ok_or("cut")?);
        self.disk.write(write)
    }
}

/// Fails this many health checks.
struct FailingMachine(Cell<usize>);

impl Machine for FailingMachine {
    fn settle(&self) -> Result<(), String> {
        self.0.get().checked_sub(1).map_or(Ok(()), |left| {
            self.0.set(left);
            Err("the kubelet is down".to_owned())
        })
    }
}

struct Lab {
    folder: TempDir,
    old: Authority,
    new: Authority,
}

impl Lab {
    fn new(key_type: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let control_plane = folder.path().join("cp");
        kubeadm::control_plane(&control_plane, "n1", "10.0.0.1", key_type);
        kubeadm::worker(&folder.path().join("worker"), &control_plane);
        let old = changes::authority_on_disk(&Root::new(control_plane)).unwrap();
        let new = NewCa::Generate { expiry: None, subject: None }
            .generate(old.certificate(), Timestamp::now())
            .unwrap();
        Self { folder, old, new }
    }

    fn host(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn copy_of(&self, host: &Path) -> PathBuf {
        let copy = self.host("copy");
        let _ = fs::remove_dir_all(&copy);
        stdout_of(Command::new("cp").arg("-a").arg(host).arg(&copy));
        copy
    }

    fn goal(&self, stage: RootCaStage, target: &Authority) -> Goal {
        let both = Bundle::from_iter([self.old.certificate().clone(), self.new.certificate().clone()]);
        let target = target.certificate().clone();
        Goal {
            rotation: "r".to_owned(),
            stage,
            old: both.without(std::slice::from_ref(&target)),
            both,
            target,
        }
    }

    /// A worker is given no key, and has to ask.
    fn step(
        &self,
        host: &Path,
        stage: RootCaStage,
        target: &Authority,
        writes_left: usize,
        failures: usize,
    ) -> Result<(), String> {
        let root = Root::new(host);
        let goal = self.goal(stage, target);
        let ask = |signing_request: Option<&SigningRequest>| {
            signing_request.map(|it| gates::grant(it, "n1", &goal.old, target, Timestamp::now())).transpose()
        };
        let signer = if root.has(paths::API_SERVER_CERTIFICATE) {
            Signer::Here(target.clone())
        } else {
            Signer::Runner(&ask)
        };
        let writes = changes::writes_towards(&goal, &root, &signer, Timestamp::now())?;
        apply_step(
            &goal,
            &writes,
            &Cut { disk: RealDisk(&root), writes_left: writes_left.into() },
            &FailingMachine(failures.into()),
        )
    }

    #[track_caller]
    fn reach(&self, host: &Path, stage: RootCaStage, target: &Authority) {
        self.step(host, stage, target, usize::MAX, 0).unwrap();
        let facts = HostFacts::of_files(&Root::new(host)).unwrap();
        assert_eq!(gates::shortfall(&facts, &self.goal(stage, target), Some(stage)), None);
        assert_works(host);
    }
}

/// Every program could start from these files, and each would accept the others.
#[track_caller]
fn assert_works(host: &Path) {
    let facts = HostFacts::of_files(&Root::new(host)).unwrap();
    assert_eq!(facts.layout, [""; 0]);
    let is_separate = |entry: &&Entry| entry.path.contains("etcd") || entry.path.contains("front-proxy");
    let entries: Vec<_> = facts.inventory.entries.iter().filter(|entry| !is_separate(entry)).collect();
    let stores = entries
        .iter()
        .filter(|entry| entry.path == paths::CA_CERTIFICATE || matches!(entry.part, EntryPart::Cluster(_)));
    let stores: Vec<Bundle> = stores.map(|entry| entry.certificates.iter().cloned().collect()).collect();
    for entry in entries.iter().filter(|entry| entry.key.is_some()) {
        assert_eq!(entry.key.as_ref(), Some(&entry.certificates[0].key_id), "{}", entry.path);
        assert!(
            entry.path == paths::CA_CERTIFICATE
                || stores.iter().all(|cas| cas.verifies(&entry.certificates[0], &[])),
            "{}",
            entry.path
        );
    }
    if let Some(signer) = facts.signs_with.map(|path| facts.inventory.file(&path).unwrap()) {
        assert!(signer.certificates.len() == 1 && signer.key.is_some(), "{}", signer.path);
    }
}

/// Every file but the backups, with its mode, owner and content.
fn snapshot(host: &Path) -> BTreeMap<String, (u32, u32, Vec<u8>)> {
    let listed = stdout_of(Command::new("find").current_dir(host).args([
        "etc",
        "var/lib/kubelet",
        "-not",
        "-type",
        "d",
    ]));
    let describe = |path: &str| {
        let file = host.join(path);
        let own = host.join(path).symlink_metadata().unwrap();
        let content = fs::read_link(&file)
            .map_or_else(|_| fs::read(&file).unwrap(), |target| target.into_os_string().into_encoded_bytes());
        (path.to_owned(), (own.mode(), own.uid(), content))
    };
    listed.lines().map(describe).collect()
}

#[test]
#[ignore = "needs kubeadm"]
fn a_cut_after_any_write_leaves_a_host_that_works_and_can_go_on_or_back() {
    let lab = Lab::new("ECDSA-P256");
    let mut cuts = 0;
    for host in ["cp", "worker"].map(|name| lab.host(name)) {
        for stage in STAGES {
            let before = snapshot(&host);
            for writes in 0.. {
                let cut_off = || {
                    Some(lab.copy_of(&host))
                        .filter(|copy| lab.step(copy, stage, &lab.new, writes, 0).is_err())
                };
                let Some(copy) = cut_off() else { break };
                cuts += 1;
                assert_works(&copy);
                lab.reach(&copy, stage, &lab.new);
                let root = Root::new(&copy);
                Backup::last(&RealDisk(&root)).unwrap().unwrap().undo().unwrap();
                assert!(snapshot(&copy) == before, "{stage} after {writes} writes is not undone whole");

                let copy = cut_off().unwrap();
                STAGES.iter().for_each(|stage| lab.reach(&copy, *stage, &lab.old));
            }
            lab.reach(&host, stage, &lab.new);
            let once = snapshot(&host);
            lab.step(&host, stage, &lab.new, 0, 0).unwrap();
            assert!(snapshot(&host) == once && once != before);
        }
    }
    assert!(cuts > 80, "{cuts}");
}

#[test]
#[ignore = "needs kubeadm"]
fn after_a_whole_rotation_only_the_signer_has_changed_and_kubeadm_can_renew() {
    let lab = Lab::new("RSA-2048");
    let host = lab.host("cp");
    let pki = lab.host("cp/etc/kubernetes/pki");
    fs::set_permissions(pki.join("apiserver.crt"), fs::Permissions::from_mode(0o640)).unwrap();
    fs::write(pki.join("ca.crt"), lab.old.certificate().to_pem().replace('\n', "\r\n").trim_end()).unwrap();
    let before = snapshot(&host);
    let root = Root::new(&host);
    let identities = |inventory: Inventory| {
        Vec::from_iter(inventory.entries.iter().filter(|entry| !entry.leaf().unwrap().is_ca).map(|entry| {
            (entry.leaf().unwrap().subject.as_bytes().to_vec(), entry.leaf().unwrap().sans.clone())
        }))
    };
    let were = identities(Inventory::on_disk(&root));
    STAGES.iter().for_each(|stage| lab.reach(&host, *stage, &lab.new));
    clean_up(&RealDisk(&root)).unwrap();

    assert_eq!(identities(Inventory::on_disk(&root)), were);
    let after = snapshot(&host);
    let changed: Vec<_> = before
        .iter()
        .filter(|(path, was)| after[*path] != **was)
        .map(|(path, _)| paths::file_name(path))
        .collect();
    let expected = "admin.conf controller-manager.conf kubelet.conf apiserver-kubelet-client.crt apiserver.crt ca.crt ca.key scheduler.conf super-admin.conf kubelet-client-current.pem";
    assert_eq!(changed.join(" "), expected);
    assert!(before.iter().all(|(path, (mode, user, _))| (after[path].0, after[path].1) == (*mode, *user)));
    assert_eq!((after.len(), root.list(STATE_FOLDER).unwrap().len()), (before.len() + 1, 0));

    stdout_of(
        Command::new("unshare")
            .args([
                "--map-root-user",
                "--net",
                "kubeadm",
                "certs",
                "renew",
                "all",
                "--kubeconfig",
                "/none",
                "--config",
                "/kubeadm.yaml",
                "--rootfs",
            ])
            .arg(&host),
    );
    assert!(snapshot(&host) != after);
    assert_works(&host);
    stdout_of(Command::new("openssl").current_dir(pki).args([
        "verify",
        "-CAfile",
        "ca.crt",
        "apiserver.crt",
    ]));
}

#[test]
#[ignore = "needs kubeadm"]
fn a_step_that_leaves_its_host_unhealthy_takes_itself_back() {
    let lab = Lab::new("ECDSA-P256");
    for stage in STAGES {
        let host = lab.host("cp");
        let before = snapshot(&lab.host("cp"));
        let failure = lab.step(&host, stage, &lab.new, usize::MAX, 1).unwrap_err();
        assert_eq!(failure, "the kubelet is down; the step was taken back, and the host works");
        assert!(snapshot(&host) == before);
        lab.reach(&host, stage, &lab.new);
        // Other hosts may rely on a step that has finished, so a later failure must not undo it.
        assert!(
            lab.step(&host, stage, &lab.new, usize::MAX, 1).unwrap_err().ends_with("no file was changed")
        );
        assert_eq!(Backup::last(&RealDisk(&Root::new(&host))).unwrap().unwrap().undo(), Ok(0));
    }
}

#[test]
#[ignore = "needs kubeadm"]
fn a_stage_out_of_turn_or_without_its_key_writes_nothing() {
    let lab = Lab::new("ECDSA-P256");
    let host = lab.host("cp");
    let root = Root::new(lab.host("cp"));
    assert!(
        lab.step(&host, RootCaStage::HostsUpdateCerts, &lab.new, 0, 0).unwrap_err().contains("does not hold")
    );
    lab.reach(&host, RootCaStage::HostsTrustBothCas, &lab.new);
    assert!(
        lab.step(&host, RootCaStage::HostsTrustNewCa, &lab.new, 0, 0)
            .unwrap_err()
            .contains("still from the old CA")
    );
    let goal = lab.goal(RootCaStage::HostsUpdateCerts, &lab.new);
    assert!(changes::writes_towards(&goal, &root, &Signer::Runner(&|_| Ok(None)), Timestamp::now()).is_err());
    assert!(clean_up(&RealDisk(&root)).unwrap_err().contains("still signs with"));
}

#[test]
#[ignore = "needs kubeadm"]
fn the_gates_name_a_file_that_has_slipped_back() {
    let lab = Lab::new("ECDSA-P256");
    let host = lab.host("cp");
    let admin = lab.host("cp/etc/kubernetes/admin.conf");
    let first = fs::read(&admin).unwrap();
    lab.reach(&host, RootCaStage::HostsTrustBothCas, &lab.new);
    let second = fs::read(&admin).unwrap();
    lab.reach(&host, RootCaStage::HostsUpdateCerts, &lab.new);
    for (content, stage, reason) in [
        (first, RootCaStage::HostsTrustBothCas, "admin.conf does not trust"),
        (second, RootCaStage::HostsUpdateCerts, "admin.conf is from the old CA"),
    ] {
        fs::write(&admin, content).unwrap();
        let goal = lab.goal(RootCaStage::HostsUpdateCerts, &lab.new);
        let found =
            gates::shortfall(&HostFacts::of_files(&Root::new(&host)).unwrap(), &goal, Some(goal.stage))
                .unwrap();
        assert!(found.0 == stage && found.1.contains(reason), "{found:?}");
    }
}

#[test]
#[ignore = "needs kubeadm"]
fn a_worker_is_granted_only_its_own_identity() {
    let lab = Lab::new("ECDSA-P256");
    let inventory = Inventory::on_disk(&Root::new(lab.host("cp")));
    let ask = |path: &str, node: &str, old: &Authority| {
        let current = inventory.file(path).unwrap().leaf().unwrap().clone();
        let request =
            Request::new(&current.subject, &PrivateKey::generate(current.key_type).unwrap()).unwrap();
        gates::grant(
            &SigningRequest { current, request },
            node,
            &old.certificate().into(),
            &lab.new,
            Timestamp::now(),
        )
    };
    assert!(ask(paths::KUBELET_CLIENT, "n1", &lab.old).is_ok());
    assert!(
        ask(paths::KUBELET_CLIENT, "n2", &lab.old).unwrap_err().contains("not the identity of the node n2")
    );
    assert!(ask(paths::API_SERVER_CERTIFICATE, "n1", &lab.old).is_err());
    assert!(ask(paths::KUBELET_CLIENT, "n1", &lab.new).unwrap_err().contains("not from the cluster's CA"));
}

#[test]
#[ignore = "needs kubeadm"]
fn a_root_ca_that_etcd_or_the_api_server_could_not_do_without_is_refused() {
    let lab = Lab::new("ECDSA-P256");
    let kubernetes = lab.host("cp/etc/kubernetes");
    let layout = || HostFacts::of_files(&Root::new(lab.host("cp"))).unwrap().layout;
    fs::copy(kubernetes.join("pki/ca.crt"), kubernetes.join("pki/etcd/ca.crt")).unwrap();
    assert!(layout()[0].starts_with("etcd/ca.crt is the root CA too"));
    let manifest = kubernetes.join("manifests/kube-apiserver.yaml");
    let flag = format!("--kubelet-certificate-authority={}", paths::CA_CERTIFICATE);
    fs::write(&manifest, fs::read_to_string(&manifest).unwrap().replace("--allow-privileged=true", &flag))
        .unwrap();
    assert!(layout()[1].contains("--kubelet-certificate-authority on the root CA"));
}
