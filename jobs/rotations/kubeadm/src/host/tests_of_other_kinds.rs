//! Renewals, signers and rescues on files that kubeadm made, with no cluster. OpenSSL is the judge.

use std::{fs, path::Path, process::Command, time::Duration};

use jiff::SignedDuration;
use keelwatch_node_files::{Inventory, paths};
use keelwatch_testkit::{kubeadm, process::stdout_of};
use keelwatch_x509::issue::BACKDATE;
use tempfile::TempDir;

use super::{disk::Write, keyring::Keyring, *};
use crate::{
    files::{all_cas, leaves_due},
    leaves::due,
    leaves::runbook::Renewal,
    new_ca::CaWishes,
    rescue::{
        plan::{CA_MARGIN, RescuePlan, SeenHost, clock_problem},
        protocol::{HostState, Unfinished},
    },
    signers::{gates, record::Signers},
    task::{HostReport, Phase, SignerGoal, Signing},
};

struct Hosts(TempDir);

fn days(number: i64) -> SignedDuration {
    SignedDuration::from_hours(24 * number)
}

fn inventory(files: &Filesystem) -> Inventory {
    Inventory::on_disk(&files.root, &files.layout)
}

fn leaves(files: &Filesystem) -> Bundle {
    let inventory = inventory(files);
    leaves_due(&inventory, &all_cas(&inventory), files.is_control_plane())
        .map(|(_, leaf)| leaf.clone())
        .collect()
}

fn apply(files: &Filesystem, writes: &[Write]) {
    writes.iter().for_each(|write| RealDisk(&files.root).write(write).unwrap());
}

fn replace(files: &Filesystem, new: &Bundle) {
    apply(files, &renewal::replacements(files, &inventory(files), new).unwrap());
}

fn report(files: &Filesystem) -> HostReport {
    let key = changes::key_in(&files.root, &files.credential.key_file(&files.layout)).unwrap();
    HostReport {
        refusals: signer_refusals::refusals(files, &inventory(files)).unwrap(),
        inventory: inventory(files),
        api_server: Some(String::new()),
        trusted: files.trusted_signers().unwrap(),
        key: key.map(|key| key.id),
        kept_keys: Keyring(&files.root).all().unwrap().into_iter().map(|kept| kept.key.id).collect(),
        ..HostReport::default()
    }
}

fn seen(files: &Filesystem, now: Timestamp) -> SeenHost {
    let state = HostState {
        now,
        is_control_plane: files.is_control_plane(),
        inventory: inventory(files),
        ..HostState::default()
    };
    SeenHost { name: "n1".to_owned(), state, asked_between: [now; 2] }
}

impl Hosts {
    fn new(key_type: &str) -> Self {
        let folder = TempDir::new().unwrap();
        kubeadm::control_plane(&folder.path().join("cp"), "n1", "10.0.0.1", key_type);
        kubeadm::local_etcd(&folder.path().join("cp"));
        kubeadm::worker(&folder.path().join("worker"), &folder.path().join("cp"));
        Self(folder)
    }

    fn files(&self, host: &str, credential: Credential) -> Filesystem {
        let root = Root::new(self.0.path().join(host));
        Filesystem { credential, ..Filesystem::new(root.clone(), root, &[]) }
    }

    fn pki(&self) -> std::path::PathBuf {
        self.0.path().join("cp/etc/kubernetes/pki")
    }

    #[track_caller]
    fn assert_openssl_verifies_at(&self, time: Timestamp) {
        for (ca, leaves) in [
            ("ca.crt", "apiserver.crt apiserver-kubelet-client.crt"),
            (
                "etcd/ca.crt",
                "etcd/server.crt etcd/peer.crt etcd/healthcheck-client.crt apiserver-etcd-client.crt",
            ),
            ("front-proxy-ca.crt", "front-proxy-client.crt"),
        ] {
            let arguments = format!("verify -attime {} -CAfile {ca} {leaves}", time.as_second());
            stdout_of(Command::new("openssl").current_dir(self.pki()).args(arguments.split(' ')));
        }
    }
}

#[test]
#[ignore = "needs kubeadm"]
fn a_renewal_lasts_a_year_or_as_long_as_before_up_to_the_cas_end_and_can_be_taken_back() {
    let hosts = Hosts::new("ECDSA-P256");
    let files = hosts.files("cp", Credential::Leaves);
    let first = leaves(&files);
    let now = Timestamp::now();
    assert!(first.len() >= 11, "{first:?}");
    for (asked, expected) in
        [(Some(10), 10), (None, 365), (Some(800), 800), (None, 800), (Some(9_000), 3_650)]
    {
        let lifetime = asked.map(|number| Duration::from_secs(number * 86_400));
        let signing = Signing {
            certificates: leaves(&files),
            not_before: now - BACKDATE,
            lifetime,
            ..Signing::default()
        };
        let signed = renewal::sign(&files, &signing, now).unwrap();
        apply(
            &files,
            renewal::remember_replaced(&files, &inventory(&files), "r", &signed).unwrap().as_slice(),
        );
        replace(&files, &signed);
        assert_eq!(leaves(&files), signed);
        assert!(
            signed.iter().all(|new| (new.not_after.duration_since(now) - days(expected)).abs() < BACKDATE),
            "{asked:?}"
        );
        hosts.assert_openssl_verifies_at(now + days(expected - 1));
    }
    let host = report(&files);
    let cas = due::cas_with_keys(&host.inventory);
    let is_due = |(entry, leaf)| {
        due::is_expiring(entry, leaf, &cas, Duration::from_secs(60 * 86_400), now + days(3_640))
    };
    assert!(!due::leaves(&host, &cas).any(is_due), "one that ends with its CA would be renewed for ever");
    replace(&files, &renewal::replaced_by(&files, "r").unwrap());
    assert_eq!(leaves(&files), first);
}

#[test]
#[ignore = "needs kubeadm"]
fn a_certificate_from_just_before_a_renewal_is_renewed_too() {
    let hosts = Hosts::new("ECDSA-P256");
    let host = report(&hosts.files("cp", Credential::Leaves));
    let cas = due::cas_with_keys(&host.inventory);
    let earliest = due::leaves(&host, &cas).map(|(_, leaf)| leaf.not_before).min().unwrap();
    let not_before = earliest - SignedDuration::from_secs(1);
    let renewal = Renewal { cas, not_before, lifetime_seconds: None, old_end: None, new_end: None };
    assert!(due::pending(&host, &renewal, false).any(|(entry, _)| entry.path.ends_with("/apiserver.crt")));
}

#[test]
#[ignore = "needs kubeadm"]
fn a_renewal_is_due_for_kubeadms_certificates_and_for_a_kubelets_only_when_it_is_late() {
    let hosts = Hosts::new("ECDSA-P256");
    let host = report(&hosts.files("cp", Credential::Leaves));
    let cas = due::cas_with_keys(&host.inventory);
    let due_after = |elapsed| {
        let now = Timestamp::now() + days(elapsed);
        let due = due::leaves(&host, &cas).filter(|(entry, leaf)| {
            due::is_expiring(entry, leaf, &cas, Duration::from_secs(60 * 86_400), now)
        });
        let paths = Vec::from_iter(due.map(|(entry, _)| entry.path.as_str()));
        (!paths.is_empty(), paths.contains(&paths::KUBELET_CLIENT))
    };
    assert_eq!([300, 310, 340].map(due_after), [(false, false), (true, false), (true, true)]);
}

#[test]
#[ignore = "needs kubeadm"]
fn each_signer_goes_through_its_phases_and_back_whichever_write_it_is_cut_after() {
    let hosts = Hosts::new("ECDSA-P256");
    for credential in [Credential::EtcdCa, Credential::FrontProxyCa, Credential::ServiceAccountKey] {
        let files = hosts.files("cp", credential);
        let now = Timestamp::now();
        let old = signer_changes::key_in_use(&files).unwrap();
        let new = signer_changes::generate(&files, &CaWishes::default(), now).unwrap();
        for kept in [&old, &new] {
            Keyring(&files.root).keep(kept).unwrap();
        }
        let both = vec![old.signer.clone(), new.signer.clone()];
        for target in [&new, &old] {
            let signers = Signers {
                to: target.signer.clone(),
                is_chosen: true,
                ..Signers::new(old.signer.clone(), both.clone())
            };
            let goal = |phase| SignerGoal {
                rotation: "r".to_owned(),
                phase,
                target: target.signer.clone(),
                both: both.clone(),
                new_keys: false,
                other_api_servers: Vec::new(),
            };
            for phase in [Phase::TrustBoth, Phase::Switch, Phase::TrustNew] {
                assert_eq!(
                    signer_changes::writes_towards(&goal(Phase::TrustNew), &files, now).is_ok(),
                    phase == Phase::TrustNew
                );
                while let Some(first) =
                    signer_changes::writes_towards(&goal(phase), &files, now).unwrap().first()
                {
                    assert_eq!(
                        gates::shortfall(&report(&files), &signers, phase, Some(phase))
                            .map(|(lacking, _)| lacking),
                        Some(phase)
                    );
                    apply(&files, std::slice::from_ref(first));
                    hosts.assert_openssl_verifies_at(now);
                }
                assert_eq!(gates::shortfall(&report(&files), &signers, phase, Some(phase)), None);
            }
            assert_eq!(signer_changes::key_in_use(&files).unwrap().signer, target.signer);
        }
    }
}

#[test]
#[ignore = "needs kubeadm"]
fn keys_reach_only_the_host_that_they_were_sealed_for() {
    let hosts = Hosts::new("ECDSA-P256");
    let files = hosts.files("cp", Credential::ServiceAccountKey);
    let [second, third] = ["cp2", "cp3"].map(|name| Root::new(hosts.0.path().join(name)));
    let in_use = signer_changes::key_in_use(&files).unwrap();
    Keyring(&files.root).keep(&in_use).unwrap();
    for root in [&second, &third] {
        Keyring(root).ensure_address().unwrap();
    }
    let sealed = Keyring(&files.root).seal_for(&Keyring(&second).address().unwrap()).unwrap();
    assert!(Keyring(&third).keep_sealed(sealed.clone()).is_err());
    Keyring(&second).keep_sealed(sealed).unwrap();
    assert_eq!(Keyring(&second).key_of(&in_use.signer).unwrap().key.id, in_use.key.id);
}

#[test]
#[ignore = "needs kubeadm"]
fn what_a_signers_rotation_could_not_change_is_refused() {
    let edit = |pki: &Path, from: &str, to: &str| {
        let manifest = pki.join("../manifests/kube-apiserver.yaml");
        fs::write(&manifest, fs::read_to_string(&manifest).unwrap().replace(from, to)).unwrap();
    };
    type Spoil<'a> = &'a dyn Fn(&Path);
    let cases: [(_, Spoil, _); 5] = [
        (
            Credential::EtcdCa,
            &|pki| fs::remove_file(pki.join("../manifests/etcd.yaml")).unwrap(),
            "etcd is external",
        ),
        (Credential::EtcdCa, &|pki| fs::remove_file(pki.join("etcd/ca.key")).unwrap(), "etcd CA is external"),
        (
            Credential::FrontProxyCa,
            &|pki| drop(fs::copy(pki.join("ca.crt"), pki.join("front-proxy-ca.crt"))),
            "is the root CA too",
        ),
        (
            Credential::ServiceAccountKey,
            &|pki| edit(pki, "pki/sa.pub", "pki/others.pub"),
            "--service-account-key-file",
        ),
        (
            Credential::Leaves,
            &|pki| fs::write(pki.join("etcd/peer.crt"), "").unwrap(),
            "peer.crt: it is empty",
        ),
    ];
    for (credential, damage, expected) in cases {
        let hosts = Hosts::new("ECDSA-P256");
        let files = hosts.files("cp", credential);
        let refusals = || signer_refusals::refusals(&files, &inventory(&files)).unwrap().join("; ");
        assert_eq!(refusals(), "");
        damage(&hosts.pki());
        assert!(refusals().contains(expected), "{}", refusals());
    }
}

#[test]
#[ignore = "needs kubeadm"]
fn a_rescue_extends_expired_cas_and_can_be_cut_off_between_hosts() {
    let hosts = Hosts::new("RSA-2048");
    let [control_plane, worker] = ["cp", "worker"].map(|name| hosts.files(name, Credential::Leaves));
    let plan_at = |now| RescuePlan::of(&[seen(&control_plane, now), seen(&worker, now)]).unwrap();
    assert!(!plan_at(Timestamp::now() + days(360)).is_needed());
    let of_leaves = plan_at(Timestamp::now() + days(400));
    assert!(
        of_leaves.extended_cas.is_empty() && !of_leaves.restart_pods && of_leaves.hosts[0].restart_servers
    );

    let now = Timestamp::now() + days(4_000);
    let rescue = |files: &Filesystem, position: usize| {
        let plan = plan_at(now);
        let certificates = plan.hosts[position].leaves.clone();
        let signing = Signing {
            certificates,
            not_before: now - BACKDATE,
            extend_cas_before: Some(now + CA_MARGIN),
            ..Signing::default()
        };
        let signed = renewal::sign(&control_plane, &signing, now).unwrap();
        replace(files, &signed);
        plan
    };
    let first = rescue(&control_plane, 0);
    assert!(first.extended_cas.len() == 3 && first.restart_pods);
    hosts.assert_openssl_verifies_at(now + days(300));
    let second = rescue(&worker, 1);
    assert!(second.extended_cas.is_empty() && !second.hosts[0].is_changed() && second.hosts[1].has_old_ca);
    assert!(!plan_at(now).is_needed() && worker.trusted() == control_plane.trusted());

    let mut cut_off = seen(&control_plane, now);
    cut_off.state.unfinished =
        Some(Unfinished { restart_servers: true, restart_pods: true, ..Unfinished::default() });
    let resumed = RescuePlan::of(&[cut_off]).unwrap();
    assert!(resumed.restart_pods && resumed.hosts[0].restart_servers && resumed.expired.is_empty());
}

#[test]
#[ignore = "needs kubeadm"]
fn a_rescue_is_refused_for_a_wrong_clock_and_without_the_cas_key() {
    let hosts = Hosts::new("ECDSA-P256");
    let files = hosts.files("cp", Credential::Leaves);
    let today = Timestamp::now();
    let later = today + days(400);
    for (own, ours, hardware, expected) in [
        (later, later, Some(later), None),
        (later, later, Some(Timestamp::UNIX_EPOCH), None),
        (later, today, None, Some("from this machine's")),
        (today, later, None, Some("from this machine's")),
        (later, later, Some(today), Some("its hardware clock says")),
        (today - days(9), today - days(9), None, Some("a certificate that starts on")),
    ] {
        let mut host = SeenHost { asked_between: [ours; 2], ..seen(&files, own) };
        host.state.hardware_clock = hardware;
        let problem = clock_problem(&[host]);
        assert_eq!(
            problem.as_ref().map(|it| it.contains(expected.unwrap_or("none"))),
            expected.map(|_| true),
            "{problem:?}"
        );
    }
    let mut damaged = seen(&files, later);
    damaged.state.problems.push("there is no ca.crt".to_owned());
    assert!(RescuePlan::of(&[damaged]).unwrap_err().contains("there is no ca.crt"));
    let worker = seen(&hosts.files("worker", Credential::Leaves), later);
    assert!(RescuePlan::of(&[worker]).unwrap_err().contains("only a control-plane host can sign"));
    fs::remove_file(hosts.pki().join("etcd/ca.key")).unwrap();
    assert!(
        RescuePlan::of(&[seen(&files, later)]).unwrap_err().contains("does not have the key of CN=etcd-ca")
    );
}

#[test]
#[ignore = "needs kubeadm"]
fn a_server_must_accept_the_cas_on_disk_and_no_other() {
    let hosts = Hosts::new("ECDSA-P256");
    let files = hosts.files("cp", Credential::EtcdCa);
    let on_disk = signer_changes::key_in_use(&files).unwrap();
    let other = signer_changes::generate(&files, &CaWishes::default(), Timestamp::now()).unwrap();
    for kept in [&on_disk, &other] {
        Keyring(&files.root).keep(kept).unwrap();
    }
    for (accepted, expected) in
        [(vec![&on_disk], ""), (vec![], "does not accept"), (vec![&on_disk, &other], "still accepts")]
    {
        let problem = signer_health::require_trust_as_on_disk(&files, "etcd", |ca| {
            let is_accepted = accepted.iter().any(|it| it.signer.ca() == Some(ca.certificate()));
            Ok(if is_accepted {
                http::Answer::Status(200, Default::default())
            } else {
                http::Answer::Rejected
            })
        });
        let problem = problem.err().unwrap_or_default();
        assert!(problem.contains(expected) && problem.is_empty() == expected.is_empty(), "{problem}");
    }
    let silent = signer_health::require_trust_as_on_disk(&files, "etcd", |_| Err("timed out".to_owned()));
    assert_eq!(silent.unwrap_err(), "etcd does not answer: timed out");
}

#[test]
#[ignore = "needs kubeadm"]
fn a_host_with_no_certificate_to_renew_has_not_been_renewed() {
    let hosts = Hosts::new("ECDSA-P256");
    let cas = all_cas(&inventory(&hosts.files("cp", Credential::Leaves)));
    let renewal =
        Renewal { not_before: Timestamp::now(), lifetime_seconds: None, old_end: None, new_end: None, cas };
    assert!(due::shortfall(&HostReport::default(), &renewal, false).unwrap().contains("no certificate"));
}
