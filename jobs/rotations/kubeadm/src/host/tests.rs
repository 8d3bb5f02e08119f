//! The host's steps on files that kubeadm made, with no cluster.

mod layouts;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use keelwatch_node_files::{Entry, EntryPart, Inventory, StaticPod, paths};
use keelwatch_testkit::{effort::stride, kubeadm, process::stdout_of};
use keelwatch_x509::{Bundle, PrivateKey, Request};
use tempfile::TempDir;

use super::*;
use crate::{
    new_ca::{InUse, NewCa},
    protocol::Goal,
    protocol::RootCaStage,
    root_ca::gates,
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
    new_keys: bool,
}

fn files_of(host: &Path) -> Filesystem {
    Filesystem::new(Root::new(host), Root::new(host), &[])
}

fn facts_of(host: &Path) -> HostFacts {
    HostFacts::of_files(&files_of(host), &Bundle::default()).unwrap()
}

impl Lab {
    fn new(key_type: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let control_plane = folder.path().join("cp");
        kubeadm::control_plane(&control_plane, "n1", "10.0.0.1", key_type);
        kubeadm::worker(&folder.path().join("worker"), &control_plane);
        let old = changes::authority_on_disk(&files_of(&control_plane), Credential::RootCa).unwrap();
        let new = NewCa::Generate { expiry: None, subject: None }
            .generate(old.certificate(), &InUse::default(), Timestamp::now())
            .unwrap();
        Self { folder, old, new, new_keys: false }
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
            new_keys: self.new_keys,
            excluded_pods: Vec::new(),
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
        let signer = if root.has(&StaticPod::path_of("kube-apiserver")) {
            Signer::Here(target.clone())
        } else {
            Signer::Runner(&ask)
        };
        let writes = changes::writes_towards(&goal, &files_of(host), &signer, Timestamp::now())?;
        apply_step(
            &goal.step_name(),
            &writes,
            &Cut { disk: RealDisk(&root), writes_left: writes_left.into() },
            &FailingMachine(failures.into()),
        )
    }

    #[track_caller]
    fn reach(&self, host: &Path, stage: RootCaStage, target: &Authority) {
        self.step(host, stage, target, usize::MAX, 0).unwrap();
        let facts = facts_of(host);
        assert_eq!(gates::shortfall(&facts, &self.goal(stage, target), Some(stage)), None);
        assert_works(host);
    }
}

/// Every program could start from these files, and each would accept the others.
#[track_caller]
fn assert_works(host: &Path) {
    let facts = facts_of(host);
    assert_eq!(facts.refusals, [""; 0]);
    let ca_file = facts.inventory.layout.ca_certificate();
    let is_separate = |entry: &&Entry| entry.path.contains("etcd") || entry.path.contains("front-proxy");
    let entries: Vec<_> = facts.inventory.entries.iter().filter(|entry| !is_separate(entry)).collect();
    let stores =
        entries.iter().filter(|entry| entry.path == ca_file || matches!(entry.part, EntryPart::Cluster(_)));
    let stores: Vec<Bundle> = stores.map(|entry| entry.certificates.iter().cloned().collect()).collect();
    for entry in entries.iter().filter(|entry| entry.key.is_some()) {
        assert_eq!(entry.key.as_ref(), Some(&entry.certificates[0].key_id), "{}", entry.path);
        assert!(
            entry.path == ca_file || stores.iter().all(|cas| cas.verifies(&entry.certificates[0], &[])),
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
    cut_after_every_write(&Lab::new("ECDSA-P256"), &STAGES, 80);
}

#[test]
#[ignore = "needs kubeadm"]
fn with_new_keys_a_certificate_and_its_key_match_after_every_write_and_no_key_survives() {
    let lab = Lab { new_keys: true, ..Lab::new("ECDSA-P256") };
    let host = lab.host("cp");
    let keys = || {
        let facts = facts_of(&host);
        Vec::from_iter(
            crate::files::leaves_due(&facts.inventory, &facts.trusted(), true)
                .map(|(entry, _)| entry.key.clone()),
        )
    };
    let before = keys();
    let modes = snapshot(&host);
    ["cp", "worker"].iter().for_each(|name| lab.reach(&lab.host(name), STAGES[0], &lab.new));
    cut_after_every_write(&lab, &STAGES[1..2], 60);
    let after = keys();
    assert!(before.len() == 7 && after.len() == 7 && after.iter().all(|key| !before.contains(key)));
    let now = snapshot(&host);
    assert!(
        modes.iter().all(|(path, (mode, ..))| now[path].0 == *mode)
            && !now.keys().any(|path| path.contains("swap"))
    );
}

fn cut_after_every_write(lab: &Lab, stages: &[RootCaStage], least_cuts: usize) {
    let mut cuts = 0;
    for host in ["cp", "worker"].map(|name| lab.host(name)) {
        for &stage in stages {
            let before = snapshot(&host);
            for writes in 0.. {
                let cut_off = || {
                    Some(lab.copy_of(&host))
                        .filter(|copy| lab.step(copy, stage, &lab.new, writes, 0).is_err())
                };
                let Some(copy) = cut_off() else { break };
                cuts += 1;
                assert_works(&copy);
                if cuts % stride() != 0 {
                    continue;
                }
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
    assert!(cuts > least_cuts, "{cuts}");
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
    let were = identities(facts_of(&host).inventory);
    STAGES.iter().for_each(|stage| lab.reach(&host, *stage, &lab.new));
    clean_up(&files_of(&host)).unwrap();

    assert_eq!(identities(facts_of(&host).inventory), were);
    let by_grep = "grep client-certificate-data etc/kubernetes/admin.conf | awk '{print $2}' | base64 -d | openssl x509 -noout -issuer";
    assert!(stdout_of(Command::new("sh").current_dir(&host).args(["-c", by_grep])).contains("kubernetes"));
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
    assert!(
        changes::writes_towards(&goal, &files_of(&host), &Signer::Runner(&|_| Ok(None)), Timestamp::now())
            .is_err()
    );
    assert!(clean_up(&files_of(&host)).unwrap_err().contains("still signs with"));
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
        let found = gates::shortfall(&facts_of(&host), &goal, Some(goal.stage)).unwrap();
        assert!(found.0 == stage && found.1.contains(reason), "{found:?}");
    }
    fs::remove_file(lab.host("cp/etc/kubernetes/scheduler.conf")).unwrap();
    assert!(
        facts_of(&host).refusals.iter().any(|it| it.contains("there is no /etc/kubernetes/scheduler.conf"))
    );
}

#[test]
#[ignore = "needs kubeadm"]
fn a_worker_is_granted_only_its_own_identity() {
    let lab = Lab::new("ECDSA-P256");
    let inventory = facts_of(&lab.host("cp")).inventory;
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
    assert!(ask(&inventory.layout.file("apiserver.crt"), "n1", &lab.old).is_err());
    assert!(ask(paths::KUBELET_CLIENT, "n1", &lab.new).unwrap_err().contains("not from the cluster's CA"));

    let node = inventory.file(paths::KUBELET_CLIENT).unwrap().leaf().unwrap();
    let key = || PrivateKey::generate(node.key_type).unwrap();
    let ca = lab.old.issue_intermediate(&node.subject, key(), [node.not_before, node.not_after]).unwrap();
    let request = Request::new(&node.subject, &key()).unwrap();
    let as_a_ca = SigningRequest { current: ca.certificate().clone(), request };
    let refusal = gates::grant(&as_a_ca, "n1", &lab.old.certificate().into(), &lab.new, Timestamp::now());
    assert!(refusal.unwrap_err().contains("not the identity of the node n1"));
}

#[test]
#[ignore = "needs kubeadm"]
fn a_controller_manager_that_still_has_the_rotations_signer_closes_the_last_gate() {
    let lab = Lab::new("ECDSA-P256");
    let host = lab.host("cp");
    let files = ["manifests/kube-controller-manager.yaml", "pki/keelwatch-signer.pem"];
    let files = files.map(|name| host.join("etc/kubernetes").join(name));
    lab.reach(&host, RootCaStage::HostsTrustBothCas, &lab.new);
    lab.reach(&host, RootCaStage::HostsUpdateCerts, &lab.new);
    let earlier = files.each_ref().map(|file| fs::read(file).unwrap());
    lab.reach(&host, RootCaStage::HostsTrustNewCa, &lab.new);
    files.iter().zip(earlier).for_each(|(file, content)| fs::write(file, content).unwrap());
    let goal = lab.goal(RootCaStage::HostsTrustNewCa, &lab.new);
    assert!(
        gates::shortfall(&facts_of(&host), &goal, Some(goal.stage)).unwrap().1.contains("still signs with")
    );
}
