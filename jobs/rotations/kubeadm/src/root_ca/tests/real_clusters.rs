//! What real clusters have and a plain one lacks.

use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::SignedDuration;
use keelwatch_ca_holders::Holder;
use keelwatch_rotation_driver::RotationEnd;
use keelwatch_x509::{Bundle, Certificate, issue::Authority};
use serde_json::{Value, json};

use super::{
    host::{FakeHost, client_certificate, new_key},
    world::api_server_with,
    *,
};
use crate::{NewCa, RotationOptions, root_ca::RootCaStage};

const OWN_NAMESPACE: &str = "keelwatch-rotation";

type Trouble = fn(&mut World);

async fn paused_at(stage: RootCaStage) -> Harness {
    Harness::new(world_after(World::new(), &forward(stage)).await)
}

/// Why the run stopped.
#[track_caller]
fn failure(end: Result<RotationEnd, Error>) -> String {
    match end {
        Ok(end) if end.ending == Ending::Failed => end.outcome.findings[0].message.clone(),
        Ok(end) => panic!("it ended as {:?}", end.ending),
        Err(error) => error.to_string(),
    }
}

fn old_ca(world: &World) -> Authority {
    world.stored_key(&world.old_ca).unwrap_or_else(|| world.hosts["cp1"].signer.clone().unwrap())
}

fn encoded(certificates: &[Certificate]) -> String {
    STANDARD.encode(Bundle::from_iter(certificates.to_vec()).to_pem())
}

fn with_secrets(options: &mut RotationOptions) {
    options.search_secrets = true;
}

#[tokio::test(start_paused = true)]
async fn a_node_that_joins_at_any_pause_is_taken_in_by_the_next_run() {
    for stage in [Start, HostsTrustBothCas, PodsTrustBothCas, HostsUpdateCerts, PodsTrustNewCa] {
        let harness = paused_at(stage).await;
        harness.change(|world| {
            let ca = if stage < HostsTrustNewCa {
                old_ca(world)
            } else {
                world.hosts["cp1"].signer.clone().unwrap()
            };
            world.api.add_node("w2", false);
            world.hosts.insert("w2".to_owned(), FakeHost::new("w2", &ca, false));
        });
        assert_eq!(harness.run(&forward(Complete)).await.unwrap().ending, Ending::Reached, "{stage}");
        harness.world().assert_finished("after a node joined");
        let regains_the_old_ca = |cut: &Cut| cut.world.hosts["w2"].trusted.contains(&cut.world.old_ca);
        assert!(stage < HostsTrustNewCa || !harness.take_cuts().iter().any(regains_the_old_ca));
    }
}

#[tokio::test(start_paused = true)]
async fn pods_are_restarted_when_their_bundle_is_recreated_or_has_no_managed_fields() {
    let recreated: Trouble = |world| {
        world.api.remove("configmaps", "shop", "kube-root-ca.crt");
        world.run_controllers();
    };
    let undated: Trouble = |world| {
        world.api.put("configmaps", "shop", "kube-root-ca.crt", json!({"metadata": {"managedFields": null}}));
    };
    for trouble in [recreated, undated] {
        let harness = paused_at(HostsTrustBothCas).await;
        harness.change(trouble);
        world_after(harness.world(), &forward(Complete)).await.assert_finished("with an undated bundle");
    }
}

#[tokio::test(start_paused = true)]
async fn a_gate_with_no_evidence_stays_closed_and_says_what_it_could_not_see() {
    let cases: [(RootCaStage, Trouble, &str); 7] = [
        (
            PodsTrustBothCas,
            |world| {
                world.hosts.get_mut("w1").unwrap().unread_files.push("/etc/cni/net.d/x: denied".to_owned())
            },
            "may depend on the old CA, and cannot be read",
        ),
        (PodsTrustBothCas, |world| world.forbids = Some("configmaps"), "cannot search the configmaps"),
        (PodsTrustBothCas, |world| world.forbids = Some("apiservices"), "--exclude 'apiservice/*'"),
        (
            PodsTrustBothCas,
            |world| world.hosts.get_mut("cp2").unwrap().skips_probes = true,
            "was not tested with a client",
        ),
        (
            PodsTrustBothCas,
            |world| drop(world.api.remove("configmaps", "shop", "kube-root-ca.crt")),
            "missing or not up to date in shop",
        ),
        (
            PodsTrustNewCa,
            |world| {
                drop(world.api.put(
                    "configmaps",
                    "kube-public",
                    "cluster-info",
                    json!({"data": {"kubeconfig": null}}),
                ))
            },
            "cannot read kubeconfig in the ConfigMap cluster-info",
        ),
        (
            PodsTrustNewCa,
            |world| {
                let damaged = json!({"data": {"client-ca-file": "damaged"}});
                world.api.put("configmaps", "kube-system", "extension-apiserver-authentication", damaged);
            },
            "cannot read client-ca-file",
        ),
    ];
    for (stage, trouble, complaint) in cases {
        let harness = paused_at(stage).await;
        harness.change(trouble);
        let hosts = |world: World| {
            Vec::from_iter(world.hosts.into_values().map(|host| (host.leaf, host.has_backups)))
        };
        let before = hosts(harness.world());
        let failure = failure(harness.run(&forward(Complete)).await);
        assert!(failure.contains(complaint), "{failure}");
        assert_eq!(hosts(harness.world()), before, "{complaint}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_done_safely_is_refused_by_the_plan_and_by_the_run() {
    fn flags(world: &mut World, flags: &[&str]) {
        world.api.put("pods", "kube-system", "kube-apiserver", api_server_with(flags));
    }
    let cases: [(Trouble, &str); 4] = [
        (
            |world| {
                drop(world.api.put(
                    "nodes",
                    "",
                    "w1",
                    json!({"metadata": {"annotations": {"cluster.x-k8s.io/machine": "m"}}}),
                ))
            },
            "Cluster API owns",
        ),
        (
            |world| flags(world, &["--client-ca-file=/var/lib/rancher/client-ca.crt"]),
            "one folder under /etc/kubernetes",
        ),
        (
            |world| {
                flags(
                    world,
                    &[
                        "--client-ca-file=/etc/kubernetes/ssl/ca.crt",
                        "--kubelet-certificate-authority",
                        "/etc/kubernetes/pki/ca.crt",
                    ],
                )
            },
            "--kubelet-certificate-authority on the root CA",
        ),
        (
            |world| drop(world.api.remove("configmaps", "kube-system", "kube-root-ca.crt")),
            "the current CA is unknown",
        ),
    ];
    for (trouble, reason) in cases {
        let harness = Harness::new(World::new());
        harness.change(trouble);
        let refusals = [
            harness.plan(false, |_| {}).await.err(),
            harness.run_with(&forward(Start), |it| it.force = true).await.err(),
        ];
        assert!(
            refusals.iter().all(|it| matches!(it, Some(Error::Refused(cause)) if cause.contains(reason))),
            "{refusals:?}"
        );
        assert!(harness.take_cuts().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn each_holder_is_in_the_plan_and_blocks_the_stage_that_would_break_it_unless_excluded() {
    type Object = fn(&str, &str) -> Value;
    let cases: [(&str, Object, RootCaStage); 6] = [
        (
            "secret/argo/it",
            |ca, _| json!({"data": {"config": STANDARD.encode(json!({"caData": ca}).to_string())}}),
            HostsUpdateCerts,
        ),
        ("configmap/app/it", |ca, _| json!({"binaryData": {"ca": ca}}), HostsUpdateCerts),
        (
            "mutatingwebhookconfiguration/it",
            |ca, _| json!({"webhooks": [{"clientConfig": {"caBundle": ca}}]}),
            HostsUpdateCerts,
        ),
        ("apiservice/it", |ca, _| json!({"spec": {"caBundle": ca}}), HostsUpdateCerts),
        ("secret/minio/it", |_, chain| json!({"data": {"public.crt": chain}}), HostsTrustNewCa),
        (
            "certificatesigningrequest/it",
            |_, chain| json!({"status": {"certificate": chain}}),
            HostsTrustNewCa,
        ),
    ];
    for (subject, object, stage) in cases {
        let mut world = World::new();
        let chain =
            encoded(&[client_certificate(&old_ca(&world), "CN=user", &new_key()), world.old_ca.clone()]);
        let parts: Vec<_> = subject.split('/').collect();
        let namespace = if parts.len() == 3 { parts[1] } else { "" };
        world.api.put(
            &format!("{}s", parts[0]),
            namespace,
            "it",
            object(&encoded(&[world.old_ca.clone()]), &chain),
        );
        let harness = Harness::new(world);

        let (plan, _) = harness.plan(false, with_secrets).await.unwrap();
        assert_eq!(
            Vec::from_iter(plan.blockers.iter().map(|it| (it.subject.as_str(), it.blocks.clone()))),
            [(subject, stage.to_string())]
        );
        let (blind, _) = harness.plan(false, |_| {}).await.unwrap();
        assert!(
            blind.not_checked.iter().any(|check| check.what == "Secrets")
                && blind.blockers.is_empty() == subject.starts_with("secret")
        );

        let failure = failure(harness.run_with(&forward(Complete), with_secrets).await);
        assert!(failure.starts_with(&format!("{stage} failed")) && failure.contains(subject), "{failure}");
        let excluding = |options: &mut RotationOptions| {
            options.search_secrets = true;
            options.exclusions.subjects.push(subject.to_owned());
        };
        assert_eq!(harness.run_with(&forward(Complete), excluding).await.unwrap().ending, Ending::Reached);
    }
}

#[tokio::test(start_paused = true)]
async fn a_ca_in_a_tls_secret_of_the_rotations_namespace_is_a_holder() {
    let mut world = World::new();
    let data = json!({"tls.crt": encoded(&[world.old_ca.clone()])});
    world.api.put("secrets", OWN_NAMESPACE, "issuer", json!({"data": data}));
    let failure = failure(Harness::new(world).run_with(&forward(Complete), with_secrets).await);
    assert!(failure.contains("secret/keelwatch-rotation/issuer"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a_rollback_passes_over_the_secret_that_the_ca_came_from_and_no_other() {
    let mut world = World::new();
    let (from, until) = (world.old_ca.not_before, world.old_ca.not_after);
    let new = Authority::create(&"CN=new".parse().unwrap(), new_key(), from, until).unwrap();
    let data = json!({"tls.crt": encoded(&[new.certificate().clone()]), "tls.key": STANDARD.encode(new.key().expose_pem())});
    for (namespace, name) in [(OWN_NAMESPACE, "upload"), (OWN_NAMESPACE, "issuer"), ("other", "upload")] {
        world.api.put("secrets", namespace, name, json!({"data": data}));
    }
    let harness = Harness::new(world);
    let uploading = |options: &mut RotationOptions| options.new_ca = NewCa::Secret("upload".to_owned());
    assert_eq!(
        harness.run_with(&forward(HostsUpdateCerts), uploading).await.unwrap().ending,
        Ending::Reached
    );

    let others = ["secret/keelwatch-rotation/issuer", "secret/other/upload"];
    let failure = failure(harness.run_with(&rollback(), with_secrets).await);
    assert!(others.iter().all(|subject| failure.contains(subject)), "{failure}");
    let excluding =
        |options: &mut RotationOptions| options.exclusions.subjects = others.map(str::to_owned).into();
    assert_eq!(harness.run_with(&rollback(), excluding).await.unwrap().ending, Ending::Reached);
}

#[tokio::test(start_paused = true)]
async fn a_file_on_a_host_blocks_until_it_trusts_the_new_ca_and_is_named_at_the_end() {
    const FILE: &str = "node/w1/file/etc/cni/net.d/calico-kubeconfig";
    let copy_the_hosts_cas = |world: &mut World| {
        let host = world.hosts.get_mut("w1").unwrap();
        let subject = "/etc/cni/net.d/calico-kubeconfig".to_owned();
        host.other_holders =
            vec![Holder { subject, certificates: host.trusted.clone(), ..Holder::default() }];
    };
    let harness = Harness::new(World::new());
    harness.change(copy_the_hosts_cas);
    assert_eq!(harness.plan(true, |_| {}).await.unwrap().0.blockers[0].subject, FILE);
    let paused = harness.run(&forward(PodsTrustBothCas)).await.unwrap().outcome;
    assert!(
        paused
            .findings
            .iter()
            .any(|finding| finding.code == "rotation.blocked" && finding.message.contains(FILE))
    );
    assert!(failure(harness.run(&forward(Complete)).await).contains(FILE));

    harness.change(copy_the_hosts_cas);
    let end = harness.run(&forward(Complete)).await.unwrap().outcome;
    assert!(
        end.findings.is_empty() && end.data["advice"].to_string().contains(FILE),
        "{}",
        end.data["advice"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_appears_after_its_own_gate_blocks_the_next_one() {
    for (pause, next) in [(HostsUpdateCerts, HostsTrustNewCa), (PodsTrustNewCa, Complete)] {
        let harness = paused_at(pause).await;
        harness.change(|world| {
            let ca = world.old_ca.to_pem();
            world.api.put("configmaps", "app", "late", json!({"data": {"ca": ca}}));
        });
        let failure = failure(harness.run(&forward(Complete)).await);
        assert!(
            failure.starts_with(&format!("{next} failed")) && failure.contains("configmap/app/late"),
            "{failure}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_restarted_pod_that_keeps_crashing_stops_the_last_stage() {
    let harness = paused_at(PodsTrustNewCa).await;
    let now = jiff::Timestamp::now();
    let container =
        json!({"name": "main", "restartCount": 5, "lastState": {"terminated": {"finishedAt": now}}});
    let pod = json!({"spec": {"containers": []}, "status": {"containerStatuses": [container]}});
    harness.change(|world| _ = world.api.put("pods", "shop", "looping", pod));
    let failure = failure(harness.run(&forward(Complete)).await);
    assert!(failure.contains("keep crashing") && failure.contains("pod/shop/looping"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_is_not_ready_stops_the_start_unless_it_is_forced() {
    let mut world = World::new();
    world.api.put("pods", "shop", "unready", json!({"spec": {"containers": []}}));
    let harness = Harness::new(world);
    assert!(failure(harness.run(&forward(Start)).await).contains("shop/unready"));
    harness.run_with(&forward(Start), |options| options.force = true).await.unwrap();
    assert_eq!(harness.world().record()["done"], "start");
}

#[tokio::test(start_paused = true)]
async fn a_job_that_predates_the_change_is_waited_for_up_to_a_deadline() {
    for (runs_for, ending) in [(150, Ending::Reached), (1_000, Ending::Failed)] {
        let harness = Harness::new(World::new());
        harness.change(|world| {
            let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": "report", "uid": "", "controller": true});
            let metadata = json!({"ownerReferences": [owner], "creationTimestamp": world.api.now() - SignedDuration::from_mins(1)});
            world.api.put("pods", "shop", "report", json!({"metadata": metadata, "spec": {"containers": [], "restartPolicy": "Never"}}));
        });
        let ends = async {
            tokio::time::sleep(Duration::from_secs(runs_for)).await;
            let world = harness.world();
            assert!(world.hosts["cp1"].leaf.is_issued_by(&world.old_ca), "the Job was not waited for");
            harness.change(|world| {
                drop(world.api.put("pods", "shop", "report", json!({"status": {"phase": "Succeeded"}})))
            });
        };
        let whole = forward(Complete);
        assert_eq!(tokio::join!(harness.run(&whole), ends).0.unwrap().ending, ending);
    }
}

#[tokio::test(start_paused = true)]
async fn a_pod_that_mounts_a_hosts_credential_restarts_once_more_before_the_old_ca_is_dropped() {
    let mut world = World { web_mounts: Some("/var/lib/kubelet"), ..World::new() };
    world.api.put(
        "pods",
        "shop",
        "web",
        json!({"spec": {"volumes": [{"name": "v", "hostPath": {"path": "/var/lib/kubelet"}}]}}),
    );
    let (plan, _) = Harness::new(world.clone()).plan(false, |_| {}).await.unwrap();
    assert_eq!(
        Vec::from_iter(plan.workloads.iter().map(|it| (it.subject.as_str(), it.restarts))),
        [("deployment/shop/web", 3), ("statefulset/shop/db", 2)]
    );
    let world = world_after(world, &forward(HostsUpdateCerts)).await;
    assert_eq!(world.restarts, ["web", "db", "web"]);
    assert_eq!(world_after(world, &forward(Complete)).await.restarts, ["web", "db", "web", "web", "db"]);
}

#[tokio::test(start_paused = true)]
async fn the_holder_of_the_virtual_ip_goes_last() {
    let mut world = World::new();
    world.hosts.get_mut("cp1").unwrap().holds_the_vip = true;
    world.api.put(
        "leases",
        "kube-system",
        "kube-controller-manager",
        json!({"spec": {"holderIdentity": "cp2_1"}}),
    );
    let steps = world_after(world, &forward(HostsTrustBothCas)).await.record()["steps"].clone();
    assert_eq!(
        Vec::from_iter(steps.as_array().unwrap().iter().filter_map(|step| step["host"].as_str())),
        ["cp2", "cp1", "w1"]
    );
}

#[tokio::test(start_paused = true)]
async fn the_plan_names_static_pods_and_pods_that_a_restarted_kubelet_would_reject() {
    let mut world = World::new();
    let volume = json!({"name": "v", "hostPath": {"path": "/etc/kubernetes/admin.conf"}});
    let spec =
        json!({"nodeName": "cp1", "containers": [], "volumes": [volume], "restartPolicy": "OnFailure"});
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    let mirror = json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "1"}}, "spec": spec, "status": status});
    world.api.put("pods", "kube-system", "kube-vip-cp1", mirror);
    world.api.put("pods", "shop", "db", json!({"spec": {"nodeSelector": {"disk": "ssd"}}}));
    let (plan, findings) = Harness::new(world).plan(false, |_| {}).await.unwrap();
    assert!(
        plan.hosts[0].restarts.contains(&"static pod kube-system/kube-vip".to_owned())
            && plan.hosts[1].restarts.len() == 3
    );
    assert_eq!(
        (plan.blockers[0].subject.as_str(), plan.blockers[0].blocks.as_str()),
        ("pod/kube-system/kube-vip-cp1", "hosts-trust-both-cas")
    );
    assert!(findings.iter().any(
        |finding| finding.code == "rotation.misplaced-pods" && finding.message.ends_with(": pod/shop/db")
    ));
}

#[tokio::test(start_paused = true)]
async fn new_keys_holds_once_asked_for_and_is_refused_once_it_is_too_late() {
    let asking = |options: &mut RotationOptions| options.new_keys = true;
    let early = paused_at(NewCa).await;
    early.run_with(&forward(HostsTrustBothCas), asking).await.unwrap();
    early.run(&forward(HostsUpdateCerts)).await.unwrap();
    assert_eq!(early.world().record()["new_keys"], true);
    let late = paused_at(HostsUpdateCerts).await;
    assert!(failure(late.run_with(&forward(Complete), asking).await).contains("too late for --new-keys"));
}

#[tokio::test(start_paused = true)]
async fn a_workload_that_its_restart_broke_fails_every_run_until_it_is_fixed_or_excluded() {
    let harness = Harness::new(World { breaks_db: true, ..World::new() });
    for _ in 0..2 {
        assert!(
            failure(harness.run(&forward(Complete)).await).contains("statefulset/shop/db has not restarted")
        );
    }
    let excluding = |options: &mut RotationOptions| options.exclusions.namespaces.push("shop".to_owned());
    assert_eq!(
        harness.run_with(&forward(PodsTrustBothCas), excluding).await.unwrap().ending,
        Ending::Reached
    );
}

#[tokio::test(start_paused = true)]
async fn a_stage_of_hosts_that_resumes_restarts_no_pod_again() {
    let world = World { web_mounts: Some("/"), ..World::new() };
    let harness = Harness::new(world_after(world, &forward(HostsUpdateCerts)).await);
    for host in ["w1", "cp1", "cp2"] {
        harness.run(&Request { only_host: Some(host.to_owned()), ..forward(Complete) }).await.unwrap();
        assert_eq!(harness.world().record()["hosts"][host]["done"], "hosts-trust-new-ca");
    }
    assert_eq!(harness.world().restarts, ["web", "db", "web"]);
}

#[tokio::test(start_paused = true)]
async fn leaving_out_secrets_later_does_not_open_the_gate() {
    let mut world = World::new();
    world.api.put("secrets", "argo", "it", json!({"data": {"ca.crt": encoded(&[world.old_ca.clone()])}}));
    let harness = Harness::new(world);
    harness.run_with(&forward(Start), with_secrets).await.unwrap();
    assert!(failure(harness.run(&forward(Complete)).await).contains("secret/argo/it"));
}
