//! Checks that all copies of each of the cluster's CAs agree, and finds the wrong copy if they do not.

use std::collections::{BTreeMap, BTreeSet};

use keelwatch_results::{
    Finding, Severity, Skipped,
    text::{count, some_of},
};
use keelwatch_x509::{Bundle, Certificate};

use crate::observation::{CaKind, CertSource, Rank, Role, UnfinishedRotation};

#[derive(Default)]
pub struct Agreement {
    pub findings: Vec<Finding>,
    /// The subjects of CA files that did not sign the certificates next to them.
    pub swapped: Vec<String>,
}

/// The certificate sources that have exactly the same set of CAs.
struct BundleGroup<'a> {
    cas: Bundle,
    members: Vec<&'a CertSource>,
}

pub fn judge(cert_sources: &[CertSource], rotation: Option<&UnfinishedRotation>) -> Agreement {
    let mut ca_groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (cert_source, ca_group) in
        cert_sources.iter().filter_map(|cert_source| Some((cert_source, cert_source.ca_group.as_ref()?)))
    {
        ca_groups.entry((&ca_group.copy_folder, ca_group.ca_kind)).or_default().push(cert_source);
    }
    let mut agreement = Agreement::default();
    for ((copy_folder, ca_kind), mut members) in ca_groups {
        members.sort_by_key(|cert_source| cert_source.place.order());
        let (leaves, trusts): (Vec<_>, Vec<_>) =
            members.into_iter().partition(|cert_source| cert_source.role == Role::Identity);
        // The certificate served to keelwatch shows which CA is in use. It is only evidence, because a proxy
        // may validly serve a different one.
        let served = cert_sources.iter().filter(|h| {
            copy_folder.is_empty() && ca_kind == CaKind::Cluster && h.place.subject == "apiserver"
        });
        let evidence: Vec<_> = leaves.iter().copied().chain(served).collect();
        let explained = agreement.blame_swapped_cas(&trusts, &leaves);
        let trusts: Vec<_> =
            trusts.into_iter().filter(|trust| !agreement.swapped.contains(&trust.place.subject)).collect();
        let bundle_groups = bundle_groups(&trusts);
        let Some(majority) = majority_group(&bundle_groups, &evidence) else { continue };
        let wrongly_issued = leaves
            .iter()
            .filter(|leaf| !explained.contains(&leaf.place.subject) && !leaf.is_verified_by(&majority.cas));
        agreement.findings.extend(wrongly_issued.map(|leaf| wrong_issuer(leaf, &majority.cas)));
        let expected = rotation.filter(|rotation| rotation.ca_kind == Some(ca_kind));
        agreement.findings.extend(
            bundle_groups.iter().filter_map(|group| disagreement(group, majority, &evidence, expected)),
        );
    }
    agreement.findings.extend(rotation.map(|rotation| {
        let message = format!("{}. Until it completes, hosts and objects may hold different credentials", rotation.description);
        let remedy = "Run `keelwatch rotate status`, then finish the rotation or roll it back. Until then, do not \
             upgrade the cluster or run `kubeadm certs renew`.";
        Finding::new("certs.rotation-incomplete", Severity::Warn, "cluster", message, remedy)
    }));
    agreement
}

/// The certificates of kubeadm's layout whose chains cannot be checked, because no CA of their family was read.
pub fn without_a_ca(cert_sources: &[CertSource]) -> Vec<Skipped> {
    let family =
        |it: &'_ CertSource| it.ca_group.as_ref().map(|group| (group.copy_folder.clone(), group.ca_kind));
    let is_a_reference = |it: &&CertSource| matches!(it.role, Role::Trust | Role::Issuer);
    let with_a_ca = BTreeSet::from_iter(cert_sources.iter().filter(is_a_reference).filter_map(family));
    let leaves = cert_sources.iter().filter(|it| it.role == Role::Identity);
    let skipped = |leaf: &CertSource| {
        Skipped::one("chain", format!("the chain of {}", leaf.place.subject), "the CA's file is missing")
            .with_remedy("Restore the CA's file to the certificate folder, unless the CA is kept elsewhere.")
    };
    leaves.filter(|leaf| family(leaf).is_some_and(|own| !with_a_ca.contains(&own))).map(skipped).collect()
}

impl Agreement {
    /// Reports CA files that were replaced. Returns the subjects of the leaf certificates that fail because
    /// of them.
    fn blame_swapped_cas(&mut self, trusts: &[&CertSource], leaves: &[&CertSource]) -> BTreeSet<String> {
        let mut explained = BTreeSet::new();
        let mut by_content = BTreeMap::<_, (Vec<&CertSource>, Vec<_>)>::new();
        for issuer in trusts.iter().filter(|trust| trust.role == Role::Issuer) {
            let own: Vec<_> = leaves.iter().filter(|leaf| leaf.ca_group == issuer.ca_group).collect();
            let cas = issuer.bundle();
            // With only one leaf and no other evidence, the leaf is more likely to be wrong than the CA.
            let is_vouched_for =
                |leaf: &&&CertSource| trusts.iter().any(|other| leaf.is_verified_by(&other.bundle()));
            let is_outvoted = own.len() > 1 || issuer.has_wrong_key() || own.iter().any(is_vouched_for);
            if !own.is_empty() && is_outvoted && !own.iter().any(|leaf| leaf.is_verified_by(&cas)) {
                let (issuers, broken) = by_content.entry(&issuer.certificates).or_default();
                issuers.push(issuer);
                broken.extend(own.iter().map(|leaf| leaf.place.subject.clone()));
            }
        }
        for (issuers, broken) in by_content.into_values() {
            let message = format!(
                "{} {} {}, which signed none of the certificates beside it. That breaks {}: {}",
                places(&issuers),
                if issuers.len() == 1 { "holds" } else { "hold" },
                issuers[0].bundle().labels(),
                count(broken.len(), "certificate"),
                some_of(&broken)
            );
            let remedy = "Restore the CA that signed them, from another control-plane host or a backup. To change \
                 the CA, use `keelwatch rotate`.";
            self.findings.push(issuers[0].place.finding("certs.chain", Severity::Fail, message, remedy));
            self.swapped.extend(issuers.iter().map(|issuer| issuer.place.subject.clone()));
            explained.extend(broken);
        }
        explained
    }
}

fn bundle_groups<'a>(trusts: &[&'a CertSource]) -> Vec<BundleGroup<'a>> {
    let mut by_content: BTreeMap<BTreeSet<&Certificate>, Vec<_>> = BTreeMap::new();
    trusts
        .iter()
        .for_each(|trust| by_content.entry(trust.certificates.iter().collect()).or_default().push(*trust));
    by_content.into_values().map(|members| BundleGroup { cas: members[0].bundle(), members }).collect()
}

/// Picks the bundle that verifies the most certificates, then the one in the most places. The
/// kube-root-ca.crt copies in namespaces are not counted separately.
fn majority_group<'a>(
    bundle_groups: &'a [BundleGroup<'a>],
    evidence: &[&CertSource],
) -> Option<&'a BundleGroup<'a>> {
    let weight = |group: &&BundleGroup| {
        let copies = group.members.iter().filter(|member| member.place.rank == Rank::RootConfigMap).count();
        let verified = evidence.iter().filter(|leaf| leaf.is_verified_by(&group.cas)).count();
        let witnesses =
            group.members.iter().filter(|member| member.role != Role::TrustOrSeparate).count() - copies;
        (verified, witnesses + copies.min(1) * 2, copies, std::cmp::Reverse(group.cas.len()))
    };
    bundle_groups
        .iter()
        .filter(|group| group.members.iter().any(|member| member.role != Role::TrustOrSeparate))
        .max_by_key(weight)
}

fn wrong_issuer(leaf: &CertSource, cas: &Bundle) -> Finding {
    let message =
        format!("{}, in {}, is not signed by {}", leaf.certificates[0].label(), leaf.place, cas.labels());
    let remedy = "Reissue the certificate from the cluster's CA: run `kubeadm certs renew` on a control-plane \
         host, or join a worker node again.";
    leaf.place.finding("certs.chain", Severity::Fail, message, remedy)
}

fn disagreement(
    group: &BundleGroup,
    majority: &BundleGroup,
    evidence: &[&CertSource],
    rotation: Option<&UnfinishedRotation>,
) -> Option<Finding> {
    // kubeadm keeps an intermediate CA with its chain in ca.crt, and copies only the first to other places.
    let shared = group.cas.without(&group.cas.without(&majority.cas));
    let both = group.cas.with(&majority.cas);
    let is_above_a_shared_ca = |ca: &&Certificate| {
        shared.iter().any(|own| {
            !own.is_self_signed() && own.key_id != ca.key_id && Bundle::from(*ca).verifies(own, &both)
        })
    };
    let differing =
        |cas: Bundle| Bundle::from_iter(cas.iter().filter(|ca| !is_above_a_shared_ca(ca)).cloned());
    let extra = differing(group.cas.without(&majority.cas));
    let missing = differing(majority.cas.without(&group.cas));
    let is_separate = !group.cas.overlaps(&majority.cas);
    let members: Vec<_> =
        group.members.iter().copied().filter(|m| !is_separate || m.role != Role::TrustOrSeparate).collect();
    let broken =
        evidence.iter().filter(|leaf| leaf.is_verified_by(&majority.cas) && !leaf.is_verified_by(&group.cas));
    let broken: Vec<_> = broken.map(|leaf| leaf.place.subject.as_str()).collect();
    let is_due_to_rotation =
        rotation.is_some_and(|r| r.cas.is_empty() || extra.with(&missing).without(&r.cas).is_empty());
    if members.is_empty() || extra.is_empty() && missing.is_empty() || is_due_to_rotation && broken.is_empty()
    {
        return None;
    }
    let differences = [("trusts", &extra), ("lacks", &missing)]
        .map(|(verb, cas)| (!cas.is_empty()).then(|| format!("{verb} {}", cas.labels())));
    let (severity, harm) = match broken.len() {
        // An extra CA in keelwatch's own kubeconfig is not a problem with the cluster.
        0 if members.iter().all(|member| member.place.subject == "kubeconfig") => {
            (Severity::Info, String::new())
        }
        0 => (Severity::Warn, String::new()),
        number => (
            Severity::Fail,
            format!(". So it rejects {}: {}", count(number, "certificate"), some_of(&broken)),
        ),
    };
    let message = format!(
        "The bundle in {} {}, unlike the bundle in {}{harm}",
        places(&members),
        Vec::from_iter(differences.into_iter().flatten()).join(" and "),
        majority.members[0].place
    );
    let remedy = match members[0].place.subject.ends_with("/extension-apiserver-authentication") {
        true => {
            "Once no API server trusts the old CA, delete this ConfigMap. The API server recreates it \
             with only the current CA."
        }
        false => "Give it the same CAs as the rest of the cluster, and restart whatever reads it.",
    };
    Some(members[0].place.finding("certs.ca-disagreement", severity, message, remedy))
}

fn places(cert_sources: &[&CertSource]) -> String {
    some_of(&Vec::from_iter(cert_sources.iter().map(|cert_source| cert_source.place.subject.as_str())))
}
