use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};
use keelwatch_rotation_driver::{Kind, Record};
use keelwatch_workloads::{Exclusions, Pod, Proxy, WorkloadSnapshot};
use keelwatch_x509::{Certificate, KeyType, PrivateKey, issue::Authority};
use serde_json::json;

use crate::{
    MeshAnchor,
    MeshStage::*,
    install::{Owner, Signer},
    issuer::issuer_trouble,
    keys::new_issuer,
    preflight,
    proxies::Evidence,
    runbook::{Anchors, Side},
};

fn minutes(number: i64) -> Timestamp {
    Timestamp::now() + SignedDuration::from_mins(number)
}

fn anchor(minutes_left: i64) -> Authority {
    let key = PrivateKey::generate(KeyType::Ecdsa(256)).unwrap();
    Authority::create(&"CN=root".parse().unwrap(), key, minutes(0), minutes(minutes_left)).unwrap()
}

fn issuer(anchor: &Authority) -> Certificate {
    new_issuer(anchor, anchor.certificate(), minutes(0)).unwrap().certificate().clone()
}

fn between(old: &Authority, new: &Authority) -> Anchors {
    let side = |it: &Authority| Side {
        name: String::new(),
        anchor: it.certificate().clone(),
        has_anchor_key: true,
        issuer: None,
        is_generated: false,
    };
    Anchors { to: side(new), ..Anchors::starting_from(side(old), false, false) }
}

fn pod(age: i64, trusted: Option<&[&Authority]>, component: Option<&str>) -> Pod {
    let anchors = trusted.map(|all| all.iter().map(|it| it.certificate().sha256.clone()).collect());
    let labels = component.map(|name| ("linkerd.io/control-plane-component".to_owned(), name.to_owned()));
    Pod {
        created: minutes(-age),
        labels: labels.into_iter().collect(),
        proxy: Some(Proxy { anchors, ..Proxy::default() }),
        ..Pod::default()
    }
}

#[test]
fn a_proxy_is_judged_by_its_anchors_or_else_by_its_age_and_missing_evidence_counts_against_it() {
    let (old, new) = (anchor(999), anchor(999));
    let anchors = between(&old, &new);
    let behind = |pod: Pod, stage, bundle_changed| {
        Evidence { anchors: &anchors, bundle_changed, served: HashMap::new(), now: minutes(0) }
            .is_behind(&pod, stage)
    };
    for (trusted, expected) in [
        (&[&old][..], [true, true]),
        (&[&new, &old], [false, true]),
        (&[&new], [true, false]),
        (&[], [true, true]),
    ] {
        assert_eq!(
            [PodsTrustBothCas, PodsTrustNewCa].map(|stage| behind(pod(1, Some(trusted), None), stage, None)),
            expected
        );
    }
    for (age, changed, expected) in
        [(1, Some(minutes(-2)), false), (3, Some(minutes(-2)), true), (1, None, true)]
    {
        assert_eq!(behind(pod(age, None, Some("destination")), ControlPlaneTrustBothCas, changed), expected);
    }
}

#[test]
fn what_a_proxy_serves_outweighs_its_age() {
    let (old, new) = (anchor(999), anchor(999));
    let anchors = Anchors {
        switched: Some(minutes(-10)),
        identity_restarted: Some(minutes(-5)),
        ..between(&old, &new)
    };
    for (age, served, expected) in
        [(1, Some(&old), true), (60, Some(&new), false), (1, None, false), (7, None, true)]
    {
        let served = served.map(|it| (String::new(), vec![issuer(it)])).into_iter().collect();
        let evidence = Evidence { anchors: &anchors, bundle_changed: None, served, now: minutes(0) };
        assert_eq!(evidence.is_behind(&pod(age, Some(&[]), None), PodsUpdateCerts), expected, "{age}");
        assert!(evidence.is_behind(&pod(60, None, Some("identity")), ControlPlaneUpdateCerts));
    }
}

#[test]
fn a_rollback_needs_the_new_anchor_only_if_it_was_used_and_an_old_one_that_lasts() {
    let (old, new) = (anchor(999), anchor(999));
    for (to_is_in_use, needed) in [(false, 1), (true, 2)] {
        let mut record = Record::<MeshAnchor>::new("r", Anchors { to_is_in_use, ..between(&old, &new) }, &[]);
        MeshAnchor::turn_back(&mut record, minutes(0)).unwrap();
        let anchors = record.credentials;
        assert_eq!(
            (anchors.needed().len(), &anchors.dropped()[..]),
            (needed, std::slice::from_ref(new.certificate()))
        );
        assert_eq!([&old, &new].map(|it| anchors.is_new_issuer(&[issuer(it)], minutes(0))), [true, false]);
    }
    assert!(
        MeshAnchor::turn_back(&mut Record::new("r", between(&anchor(30), &new), &[]), minutes(0)).is_err()
    );
}

#[test]
fn whatever_would_undo_a_change_is_an_owner() {
    for (metadata, expected) in [
        (json!({"labels": {"trust.cert-manager.io/bundle": "b"}}), Some(Owner::TrustManager("b".into()))),
        (json!({"annotations": {"meta.helm.sh/release-name": "r"}}), Some(Owner::Helm("r".into()))),
        (json!({"annotations": {"argocd.argoproj.io/tracking-id": "x"}}), Some(Owner::GitOps("Argo CD"))),
        (json!({"managedFields": [{"manager": "argocd-controller"}]}), Some(Owner::GitOps("Argo CD"))),
        (json!({"managedFields": [{"manager": "kubectl-client-side-apply"}]}), None),
        (json!({"ownerReferences": [{"kind": "ExternalSecret"}]}), Some(Owner::GitOps("Another controller"))),
        (json!({"ownerReferences": [{"kind": "Certificate"}]}), None),
    ] {
        assert_eq!(Owner::of(&metadata), expected);
    }
}

#[test]
fn a_mesh_that_has_come_back_keeps_its_anchor_until_the_proxies_have_the_other() {
    let (old, new) = (anchor(999), anchor(9_999));
    let down = Anchors { was_down: true, to_is_in_use: true, ..between(&old, &new) };
    let needed = |mut anchors: Anchors, signer, at| {
        anchors.notice_recovery(&[issuer(signer)], minutes(at));
        anchors.needed().len()
    };
    assert_eq!(needed(down.clone(), &old, 1_000), 1, "it is still down");
    assert_eq!(needed(down.clone(), &new, 0), 1, "the rotation is resumed after the switch");
    assert_eq!(needed(down.clone(), &old, 0), 2, "somebody renewed the issuer");
    let mut record = Record::<MeshAnchor>::new("r", down, &[]);
    MeshAnchor::turn_back(&mut record, minutes(0)).unwrap();
    assert_eq!(needed(record.credentials, &new, 0), 2, "the rotation that healed it is rolled back");
}

#[test]
fn a_switch_that_is_repeated_forgets_its_times_and_still_awaits_the_identity_service() {
    let (first, second) = (minutes(-5), minutes(0));
    let mut anchors =
        Anchors { switched: Some(first), identity_restarted: Some(first), ..between(&anchor(9), &anchor(9)) };
    anchors.begin_switch(true, first);
    assert_eq!((anchors.switch_began, anchors.switched, anchors.identity_restarted), (None, None, None));
    anchors.begin_switch(false, first);
    anchors.begin_switch(true, second);
    assert_eq!(anchors.switch_began, Some(first));
}

#[test]
fn cert_manager_signs_under_the_old_anchor_through_a_ca_between_too() {
    let (old, new) = (anchor(999), anchor(999));
    let key = PrivateKey::generate(KeyType::Ecdsa(256)).unwrap();
    let under_old =
        old.issue_intermediate(&"CN=team".parse().unwrap(), key, [minutes(0), minutes(9)]).unwrap();
    let dropped = between(&old, &new).dropped();
    for (authority, certificate, expected) in
        [(&old, true, true), (&under_old, true, true), (&new, true, false), (&old, false, false)]
    {
        let signer = Signer {
            certificate: certificate.then(|| json!({})),
            secret: None,
            exists: true,
            authority: Some(authority.clone()),
            owner: None,
            made_by: None,
        };
        assert_eq!(signer.signs_under(&dropped), expected);
    }
}

#[test]
fn the_control_plane_cannot_be_excluded() {
    let in_namespace = |namespace: &str, component| Pod {
        namespace: namespace.into(),
        uid: namespace.into(),
        ..pod(1, None, component)
    };
    let pods = vec![in_namespace("linkerd", Some("destination")), in_namespace("shop", None)];
    let snapshot = WorkloadSnapshot { pods, ..WorkloadSnapshot::default() };
    for (namespace, is_allowed) in [("shop", true), ("linkerd", false)] {
        let exclusions = Exclusions { namespaces: vec![namespace.into()], ..Exclusions::default() };
        assert_eq!(preflight::require_control_plane_included(&snapshot, &exclusions).is_ok(), is_allowed);
    }
}

#[test]
fn a_proxy_that_serves_an_expired_certificate_is_behind() {
    let (old, new) = (anchor(999), anchor(999));
    let served = [(String::new(), vec![issuer(&new)])].into();
    let evidence =
        Evidence { anchors: &between(&old, &new), bundle_changed: None, served, now: minutes(9_999) };
    assert!(evidence.is_behind(&pod(1, Some(&[]), None), PodsUpdateCerts));
}

#[test]
fn the_control_plane_needs_its_identity_service_and_the_issuer_its_key_and_some_life() {
    let trouble = |component| {
        let pods = vec![Pod { is_ready: true, ..pod(1, None, Some(component)) }];
        preflight::control_plane_trouble(&WorkloadSnapshot { pods, ..WorkloadSnapshot::default() })
    };
    assert!(trouble("identity").is_none() && trouble("destination").is_some());

    let (own, other) = (anchor(30), anchor(30));
    for (key_of, needed_for, is_usable) in [(&own, 5, true), (&other, 5, false), (&own, 60, false)] {
        let key = key_of.key().expose_pem();
        assert_eq!(
            issuer_trouble(own.certificate(), key.as_bytes(), minutes(needed_for)).is_none(),
            is_usable
        );
    }
}
