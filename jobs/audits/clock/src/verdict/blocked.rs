//! The verdict when TLS failed because of the dates of the API server's certificate.

use keelwatch_kube::ServedCertificate;
use keelwatch_results::Severity;

use super::{ClockVerdict, wording};
use crate::bounds::Micros;

/// `now` is on the auditor's timeline. The verdict already holds what the `Date` header and NTP showed.
pub fn explain(verdict: &mut ClockVerdict, served: ServedCertificate, now: Micros) {
    let true_time = now + verdict.correction;
    let valid = served.not_before.as_microsecond()..=served.not_after.as_microsecond();
    if !valid.contains(&true_time) {
        let confirmed = verdict.data.auditor.is_some();
        verdict.findings.push(wording::certificate_dates(served, true_time, confirmed));
        return;
    }
    // The certificate is valid, so the clock that rejected it is a failure, however small its error.
    let blamed = |subject: &str| verdict.findings.iter().position(|finding| finding.subject == subject);
    let index = blamed(wording::AUDITOR).or(blamed(wording::APISERVER)).unwrap_or_else(|| {
        verdict.findings.push(wording::slight_auditor_skew(-verdict.correction));
        verdict.findings.len() - 1
    });
    let finding = &mut verdict.findings[index];
    finding.severity = Severity::Fail;
    finding.message += &wording::rejected_good_certificate(served);
}
