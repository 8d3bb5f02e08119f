//! Verdicts on what only a live cluster shows.

use jiff::SignedDuration;
use keelwatch_ca_holders::Holder;
use keelwatch_x509::{
    Bundle, Certificate, KeyType, PrivateKey,
    issue::{Authority, Usage},
};

use super::*;
use crate::{
    CertsSettings,
    observation::{CaGroup, CaKind, CertLocation, CertSource, Rank, Renewal, Role},
};

fn in_days(days: i64) -> Timestamp {
    Timestamp::now() + SignedDuration::from_hours(24 * days)
}

fn key() -> PrivateKey {
    PrivateKey::generate(KeyType::Ecdsa(256)).unwrap()
}

fn ca(name: &str) -> Authority {
    Authority::create(&format!("CN={name}").parse().unwrap(), key(), in_days(-999), in_days(999)).unwrap()
}

fn leaf(ca: &Authority, days: [i64; 2]) -> Certificate {
    ca.issue(&"CN=leaf".parse().unwrap(), Usage::Client, &key(), days.map(in_days)).unwrap()
}

fn holding(certificates: &[&Certificate]) -> CertSource {
    let certificates = certificates.iter().copied().cloned().collect();
    CertSource { certificates, ..CertSource::new(CertLocation::new(Rank::File, "it"), Role::Identity, None) }
}

fn verdict(seen: &Observation, at: i64) -> String {
    let options = Options { at: Some(in_days(at)), ..CertsSettings::default().options(&Default::default()) };
    let (findings, _) = decide(seen, &options, Timestamp::now());
    Vec::from_iter(findings.iter().map(|it| format!("{} {}", it.severity.as_str(), it.code))).join(", ")
}

#[test]
fn each_fault_of_one_source_has_its_finding() {
    let [own, twin, other] = ["ca", "ca", "other"].map(ca);
    let good = leaf(&own, [-1, 300]);
    let renewed = |due| Renewal::Automatic { by: "It".to_owned(), due: in_days(due) };
    let with = |ca: &Authority| Some((Bundle::from(ca.certificate()), false));
    let short_lived = || holding(&[&leaf(&own, [-20, 25])]);
    for (source, at, expected) in [
        (holding(&[&good, own.certificate()]), 0, ""),
        (holding(&[&good, twin.certificate()]), 0, "fail certs.chain"),
        (holding(&[&good, other.certificate()]), 0, "warn certs.chain"),
        (CertSource { given_cas: with(&other), ..holding(&[&good]) }, 0, "warn certs.chain"),
        (CertSource { renewal: renewed(1), ..holding(&[&good]) }, 0, ""),
        (CertSource { renewal: renewed(-1), ..holding(&[&good]) }, 0, "warn certs.expiring"),
        (CertSource { renewal: renewed(1), ..holding(&[&good]) }, 400, "info certs.expired"),
        (CertSource { renewal: Renewal::NotNeeded, ..holding(&[&good]) }, 400, "info certs.expired"),
        (short_lived(), 0, ""),
        (CertSource { ca_group: CaGroup::live(CaKind::Etcd), ..short_lived() }, 0, "warn certs.expiring"),
        (CertSource { on_disk: Some((String::new(), good.clone())), ..holding(&[&good]) }, 0, ""),
        (
            CertSource { on_disk: Some((String::new(), leaf(&own, [0, 400]))), ..holding(&[&good]) },
            0,
            "warn certs.served-differs",
        ),
    ] {
        let seen = Observation { cert_sources: vec![source], ..Observation::default() };
        assert_eq!(verdict(&seen, at), expected, "{:?}", seen.cert_sources);
    }
}

#[test]
fn a_holder_of_a_dropped_ca_is_a_warning() {
    let [old, new] = ["ca", "ca"].map(|name| ca(name).certificate().clone());
    let place = CertLocation::new(Rank::RootConfigMap, "configmap/kube-system/kube-root-ca.crt");
    let seen = Observation {
        cert_sources: vec![CertSource { place, role: Role::Trust, ..holding(&[&new]) }],
        holders: vec![Holder { certificates: Bundle::from(&old), ..Holder::default() }],
        rotated_cas: Bundle::from_iter([old, new]),
        ..Observation::default()
    };
    assert_eq!(verdict(&seen, 0), "warn certs.left-behind");
}
