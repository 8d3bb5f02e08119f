//! Finds certificates that are expired, not yet valid, or about to expire.

use std::{collections::HashMap, path::Path, time::Duration};

use jiff::{SignedDuration, Timestamp};
use keelwatch_results::{Finding, Severity, text};
use keelwatch_x509::KeyId;

use super::catalogue::{Catalogue, CatalogueEntry};
use crate::{
    Options,
    observation::{CaKind, CertSource, Rank, Renewal, Role},
    settings::{WARN_CA_DAYS, WARN_DAYS},
};

pub const EXPIRED: &str = "certs.expired";
const EXPIRING: &str = "certs.expiring";
const NOT_YET_VALID: &str = "certs.not-yet-valid";
pub const RESCUE: &str = "On kubeadm, run `keelwatch rescue --host NAME... --via 'ssh root@{host}'` with every node, or \
    `keelwatch rescue` at a console. Elsewhere, follow your provider's procedure.";
/// A renewal takes a moment, and a certificate made just now may come from a clock that is a little ahead.
const RENEWAL_GRACE: SignedDuration = SignedDuration::from_mins(15);
const CLOCK_GRACE: SignedDuration = SignedDuration::from_secs(60);

/// What renews itself usually does so with a third to a fifth of its life left.
const WARN_AT_PART_OF_LIFE: u32 = 5;

type CasByKey<'a> = HashMap<&'a KeyId, Vec<&'a CatalogueEntry<'a>>>;

pub struct DateVerdict {
    code: &'static str,
    pub severity: Severity,
    /// The part of the message that follows the certificate's description.
    predicate: String,
}

/// Returns one entry for each certificate in the catalogue. `at` is the time to check, and `now` is the time
/// of the audit.
pub fn judge(
    catalogue: &Catalogue,
    options: &Options,
    at: Timestamp,
    now: Timestamp,
) -> Vec<Option<DateVerdict>> {
    let mut cas_by_key = CasByKey::new();
    for known in catalogue.0.iter().filter(|known| known.certificate.is_ca) {
        cas_by_key.entry(&known.certificate.key_id).or_default().push(known);
    }
    let judge = |known: &CatalogueEntry| {
        let verdict = by_dates(known, options, at);
        let renewals = || {
            known.cert_sources.iter().filter(|h| h.certificates[0] == *known.certificate).map(|h| &h.renewal)
        };
        let automatic = renewals().find_map(|renewal| match renewal {
            Renewal::Automatic { by, due } => Some((by, *due)),
            _ => None,
        });
        match (verdict, automatic) {
            (verdict, Some((by, due))) => with_renewal(verdict, known, by, due, now),
            (Some(verdict), _)
                if known.cert_sources.iter().all(|cert_source| cert_source.renewal == Renewal::NotNeeded) =>
            {
                (verdict.code == EXPIRED).then(|| {
                    verdict.downgraded("It is the kubelet's self-signed certificate, which nothing verifies")
                })
            }
            (Some(verdict), _) if let Some(renewed) = renewal_beside(known, &cas_by_key, options, at) => {
                Some(
                    verdict.downgraded(&format!(
                        "It has been renewed with the same key, in {}",
                        renewed.place()
                    )),
                )
            }
            (Some(verdict), _) if is_unused(known, catalogue, at) => Some(verdict.downgraded(
                "Its bundle also has a valid certificate, and no certificate in this audit depends on it",
            )),
            (verdict, _) => verdict,
        }
    };
    catalogue.0.iter().map(judge).collect()
}

/// A certificate that expires together with its CA is reported in the CA's finding.
pub fn findings(catalogue: &Catalogue, verdicts: &[Option<DateVerdict>]) -> Vec<Finding> {
    let finding = |(at, (known, verdict)): (usize, (&CatalogueEntry, &Option<DateVerdict>))| {
        let DateVerdict { code, severity, predicate } = verdict.as_ref()?;
        let follows_its_ca = known.signer.filter(|signer| *signer != at).is_some_and(|signer| {
            let own = known.certificate;
            let ca = catalogue.0[signer].certificate;
            let is_no_sooner = *code != EXPIRING || own.not_after >= ca.not_after;
            // Two CAs may have signed each other.
            let is_above = !own.is_ca || catalogue.0[signer].signer != Some(at);
            is_no_sooner
                && is_above
                && verdicts[signer].as_ref().is_some_and(|its| its.code == *code && its.severity >= *severity)
        });
        let message = format!("{} {predicate}{}", known.description(), catalogue.dependants(known));
        // One finding stands for every copy of the certificate, wherever each is.
        let copies = (0..known.cert_sources.len()).map(|copy| format!("{} {copy}", known.certificate.sha256));
        let remedy = remedy(known, code, *severity);
        (!follows_its_ca)
            .then(|| known.place().finding(code, *severity, message, remedy).standing_for(copies))
    };
    catalogue.0.iter().zip(verdicts).enumerate().filter_map(finding).collect()
}

fn by_dates(known: &CatalogueEntry, options: &Options, at: Timestamp) -> Option<DateVerdict> {
    let own = known.certificate;
    let apart = |time: Timestamp| text::duration(time.duration_since(at).as_millis() as i64);
    let left = Duration::try_from(own.not_after.duration_since(at));
    let end = text::time(own.not_after);
    let warn_within = warn_within(known, options);
    let (code, severity, predicate) = match left {
        Err(_) => (EXPIRED, Severity::Fail, format!("expired {} ago, on {end}", apart(own.not_after))),
        Ok(_) if own.not_before.duration_since(at) > CLOCK_GRACE => (
            NOT_YET_VALID,
            Severity::Fail,
            format!(
                "is not valid for another {}, until {}",
                apart(own.not_before),
                text::time(own.not_before)
            ),
        ),
        Ok(left) if left <= options.fail_within.max(warn_within) => {
            let severity = if left <= options.fail_within { Severity::Fail } else { Severity::Warn };
            (EXPIRING, severity, format!("expires in {}, on {end}", apart(own.not_after)))
        }
        Ok(_) => return None,
    };
    Some(DateVerdict { code, severity, predicate })
}

fn warn_within(known: &CatalogueEntry, options: &Options) -> Duration {
    let own = known.certificate;
    // Some ingresses and webhooks use a self-signed, one-year certificate with CA:TRUE. Those are as easy to
    // replace as a leaf.
    let is_used_as_leaf = known.signs.is_empty()
        && !own.sans.is_empty()
        && known.cert_sources.iter().all(|h| h.key.is_some() && h.role == Role::Identity);
    let days = |count| Duration::from_secs(count * 86_400);
    let (threshold, default) = match own.is_ca && !is_used_as_leaf {
        true => (options.warn_ca_within.max(options.warn_within), days(WARN_CA_DAYS)),
        false => (options.warn_within, days(WARN_DAYS)),
    };
    // A threshold that the user chose is kept, and nothing renews kubeadm's certificates. One that is due from the
    // day it is issued is reported, unless something is known to renew it.
    let life = Duration::try_from(own.not_after.duration_since(own.not_before)).unwrap_or_default();
    let is_scaled = threshold == default
        && options.warn_within == days(WARN_DAYS)
        && life > days(WARN_DAYS)
        && known.cert_sources.iter().all(|cert_source| cert_source.ca_group.is_none());
    if is_scaled { threshold.min(life / WARN_AT_PART_OF_LIFE) } else { threshold }
}

/// A CA with the same name and key verifies all that the old one did. It must be in every place that the old one is.
fn renewal_beside<'a>(
    known: &CatalogueEntry,
    cas_by_key: &CasByKey<'a>,
    options: &Options,
    at: Timestamp,
) -> Option<&'a CatalogueEntry<'a>> {
    let own = known.certificate;
    let folder = |it: &'_ CertSource| {
        let file = it
            .place
            .subject
            .strip_prefix("file/")
            .filter(|_| it.ca_group.is_none() && it.place.field.is_none());
        file.and_then(|file| Path::new(file).parent()).map(Path::to_owned)
    };
    let is_beside = |old: &CertSource, new: &CertSource| {
        // A client gets only this chain or this bundle, whatever is stored beside it.
        let is_in_a_chain = old.leaf().is_some_and(|leaf| leaf != own);
        let is_read_alone = is_in_a_chain || old.place.is_read_by_kubernetes();
        let is_in_the_same_object =
            (&old.place.subject, &old.place.location) == (&new.place.subject, &new.place.location);
        match is_read_alone {
            true => std::ptr::eq(old, new),
            false => is_in_the_same_object || folder(old).is_some() && folder(old) == folder(new),
        }
    };
    cas_by_key.get(&own.key_id).filter(|_| own.is_ca)?.iter().copied().find(|other| {
        other.certificate.subject == own.subject
            && by_dates(other, options, at).is_none()
            && known.cert_sources.iter().all(|old| other.cert_sources.iter().any(|new| is_beside(old, new)))
    })
}

/// A short lifetime is not a problem while the certificate is renewed on time.
fn with_renewal(
    verdict: Option<DateVerdict>,
    known: &CatalogueEntry,
    by: &str,
    due: Timestamp,
    now: Timestamp,
) -> Option<DateVerdict> {
    let end = known.certificate.not_after;
    let is_overdue = now.duration_since(due) > RENEWAL_GRACE.min(end.duration_since(due) / 2);
    let late = format!("{by} should have renewed it on {}", text::time(due));
    match verdict {
        Some(verdict) if verdict.code == NOT_YET_VALID => Some(verdict),
        Some(verdict) if is_overdue => {
            Some(DateVerdict { predicate: format!("{}. {late}", verdict.predicate), ..verdict })
        }
        None if is_overdue => Some(DateVerdict {
            code: EXPIRING,
            severity: Severity::Warn,
            predicate: format!("expires on {}. {late}", text::time(end)),
        }),
        Some(verdict) if verdict.code == EXPIRED => {
            Some(verdict.downgraded(&format!("{by} is due to renew it before then")))
        }
        _ => None,
    }
}

/// Whether the certificate is unused: it appears only in trust bundles that also have a valid, longer-lived
/// CA, and nothing that it signed is still valid.
fn is_unused(known: &CatalogueEntry, catalogue: &Catalogue, at: Timestamp) -> bool {
    let own = known.certificate;
    let has_better = |cert_source: &&CertSource| {
        let is_better = |other: &keelwatch_x509::Certificate| {
            other.is_valid_at(at) && (!own.is_valid_at(at) || other.not_after > own.not_after)
        };
        cert_source.role != Role::Identity
            && cert_source.key.as_ref() != Some(&own.key_id)
            && cert_source.certificates.iter().any(is_better)
    };
    known.cert_sources.iter().all(has_better)
        && !known.signs.iter().any(|leaf| catalogue.0[*leaf].certificate.is_valid_at(at))
}

impl DateVerdict {
    fn downgraded(self, reason: &str) -> Self {
        Self { severity: Severity::Info, predicate: format!("{}. {reason}", self.predicate), ..self }
    }
}

fn remedy(known: &CatalogueEntry, code: &str, severity: Severity) -> &'static str {
    let in_ca_group =
        |test: fn(&CertSource) -> bool| known.cert_sources.iter().any(|h| h.ca_group.is_some() && test(h));
    let is_cluster_ca = in_ca_group(|h| {
        h.place.rank == Rank::RootConfigMap
            || h.role == Role::Issuer && h.place.subject.ends_with("pki/ca.crt")
    });
    let is_ca_of = |kind: CaKind| {
        let mut groups = known.cert_sources.iter().filter_map(|h| h.ca_group.as_ref());
        known.certificate.is_ca && groups.any(|group| group.ca_kind == kind)
    };
    let is_kubeadms_ca = is_ca_of(CaKind::Etcd) || is_ca_of(CaKind::FrontProxy);
    let is_kubeadms_leaf = !known.certificate.is_ca
        && (in_ca_group(|h| h.role == Role::Identity) || known.place().subject == "apiserver");
    match () {
        _ if severity == Severity::Info => "No action is needed.",
        _ if code == NOT_YET_VALID => {
            "Check this machine's clock and the issuer's, with `keelwatch audit clock`."
        }
        _ if known.cert_sources.iter().any(|h| matches!(h.renewal, Renewal::Automatic { .. })) => {
            "Find out why it is not being renewed: run `kubectl describe certificate` for cert-manager, \
             or look for pending requests in `kubectl get csr` for a kubelet."
        }
        _ if code == EXPIRED && (is_cluster_ca || is_kubeadms_ca || is_kubeadms_leaf) => RESCUE,
        _ if is_cluster_ca => {
            "Rotate the root CA: start with `keelwatch rotate plan`, or with your provider's procedure."
        }
        _ if is_ca_of(CaKind::Etcd) => "Rotate this CA: start with `keelwatch rotate plan etcd-ca`.",
        _ if is_ca_of(CaKind::FrontProxy) => {
            "On kubeadm, rotate this CA: start with `keelwatch rotate plan front-proxy-ca`."
        }
        _ if known.certificate.is_ca => {
            "Replace this CA, then reissue what it signs and update whatever trusts it."
        }
        _ if is_kubeadms_leaf => "On kubeadm, run `keelwatch rotate run leaves`.",
        _ => "Issue a new certificate, and put it in each place that holds this one.",
    }
}
