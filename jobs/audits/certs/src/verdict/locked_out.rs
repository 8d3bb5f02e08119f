//! A cluster that cannot be used because it has expired. That is one fault, however many certificates show it.

use keelwatch_results::{Finding, Severity, lockout::LOCKED_OUT};

use super::dates::{EXPIRED, RESCUE};

/// `findings` are those of an audit whose API server is down or has expired. They stay as they are unless an expiry
/// explains that.
pub fn as_one_finding(findings: Vec<Finding>) -> Vec<Finding> {
    let is_an_expiry = |finding: &Finding| finding.code == EXPIRED && finding.severity == Severity::Fail;
    let is_about_access = |finding: &Finding| ["apiserver", "kubeconfig"].contains(&finding.subject.as_str());
    let Some(first) =
        findings.iter().find(|finding| is_about_access(finding) && is_an_expiry(finding)).cloned()
    else {
        return findings;
    };
    let (about_access, others): (Vec<_>, Vec<_>) = findings.into_iter().partition(is_about_access);
    let causes =
        about_access.iter().filter(|finding| is_an_expiry(finding)).map(|finding| finding.message.as_str());
    let message = format!("{LOCKED_OUT} {}", Vec::from_iter(causes).join(". "));
    [Finding { message, remedy: RESCUE.to_owned(), ..first }].into_iter().chain(others).collect()
}
