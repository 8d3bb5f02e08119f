//! The text of every clock finding.

use jiff::Timestamp;
use keelwatch_kube::ServedCertificate;
use keelwatch_results::{
    Finding, Severity, Status,
    clock::Method,
    lockout::CERTIFICATE_DATES,
    text::{count, duration, some_of},
};

use super::{limits::Limits, truth::Truth};
use crate::{
    bounds::{Bounds, MILLISECOND, Micros},
    estimate::node::Measurement,
};

pub const APISERVER: &str = "apiserver";
pub const AUDITOR: &str = "auditor";
pub const DATE_NOT_USED: &str = "The Date header is missing, or comes from another clock than the timestamps on Leases. The API \
     server's clock was read from those timestamps instead, to about one second.";

const SET_AUDITOR_CLOCK: &str = "Set the clock of the machine that ran keelwatch.";

pub fn node_subject(name: &str) -> String {
    format!("node/{name}")
}

pub fn ntp_subject(server: &str) -> String {
    format!("endpoint/{server}")
}

pub fn node_skew(name: &str, status: Status, own: &Measurement, truth: &Truth, limits: &Limits) -> Finding {
    let error = own.offset - truth.offset();
    let mut message =
        format!("{name} is {}{}", apart(error, &reference_name(truth)), limit_passed(status, limits));
    if status == Status::Warn && error.at_least() > limits.max {
        message += ". It is not a failure because a slow write could give the same reading";
    }
    let remedy = format!("Check NTP on {name}: run `timedatectl` or `chronyc tracking` there.");
    Finding::new("clock.node-skew", severity(status), node_subject(name), message, remedy)
}

pub fn auditor_skew(status: Status, auditor: Bounds, truth: &Truth, limits: &Limits) -> Finding {
    let distance = apart(auditor - truth.offset(), &reference_name(truth));
    let message = format!("The machine that ran this audit is {distance}{}", limit_passed(status, limits));
    let remedy = format!("{SET_AUDITOR_CLOCK} If that clock is right, check the whole cluster with --ntp.");
    Finding::new("clock.auditor-skew", severity(status), AUDITOR, message, remedy)
}

pub fn slight_auditor_skew(error: Micros) -> Finding {
    let message = format!("The machine that ran this audit is about {} from the right time", span(error));
    Finding::new("clock.auditor-skew", Severity::Fail, AUDITOR, message, SET_AUDITOR_CLOCK)
}

pub fn apiserver_skew(status: Status, truth: &Truth, limits: &Limits, sharers: &[&str]) -> Finding {
    let distance = apart(-truth.offset(), &reference_name(truth));
    let mut message = format!("The API server is {distance}{}", limit_passed(status, limits));
    if !sharers.is_empty() {
        message += &format!(". The same error is on {}", some_of(sharers));
    }
    let remedy = "Check NTP on the control-plane hosts, and the time source that they follow.";
    Finding::new("clock.apiserver-skew", severity(status), APISERVER, message, remedy)
}

pub fn replicas_disagree(status: Status, gap: Micros) -> Finding {
    let message = format!("Replicas of the API server disagree about the time by at least {}", span(gap));
    Finding::new(
        "clock.apiserver-skew",
        severity(status),
        APISERVER,
        message,
        "Check NTP on each control-plane host.",
    )
}

pub fn node_step(name: &str, size: Micros) -> Finding {
    step(node_subject(name), &format!("The clock of {name}"), size, name)
}

pub fn apiserver_step(size: Micros) -> Finding {
    let mut finding = step(APISERVER.to_owned(), "The API server's clock", size, "the control-plane hosts");
    finding.message += ", or its replicas disagree by that much";
    finding
}

pub fn auditor_step(size: Micros) -> Finding {
    step(AUDITOR.to_owned(), "The clock of the machine that ran this audit", size, "that machine")
}

fn step(subject: String, clock: &str, size: Micros, place: &str) -> Finding {
    let direction = if size > 0 { "forwards" } else { "backwards" };
    let message = format!("{clock} jumped {direction} by about {} during the audit", span(size));
    let remedy = format!(
        "Check the time service's log on {place} to see what set the clock, then run the audit again."
    );
    Finding::new("clock.step", Severity::Warn, subject, message, remedy)
}

pub fn silence(silent_for: Option<Micros>) -> String {
    match silent_for {
        Some(time) => {
            format!("has not renewed its Lease for at least {}", span(time - time % (1_000 * MILLISECOND)))
        }
        None => "has stopped reporting its status".to_owned(),
    }
}

pub fn stale(name: &str, reason: &str) -> Finding {
    let message = format!("{name} {reason}, so its clock cannot be measured");
    let remedy = format!("Check that {name} is up and that its kubelet can reach the API server.");
    Finding::new("clock.stale", Severity::Unknown, node_subject(name), message, remedy)
}

pub fn node_inconclusive(name: &str, own: &Measurement, limits: &Limits) -> Finding {
    inconclusive(node_subject(name), &format!("The offset of {name} is"), own.offset, own.method, limits)
}

pub fn auditor_inconclusive(auditor: Bounds, limits: &Limits) -> Finding {
    inconclusive(AUDITOR.to_owned(), "The auditor's offset is", auditor, Method::List, limits)
}

pub fn all_inconclusive(nodes: &[(&str, &Measurement)], limits: &Limits) -> Finding {
    let (_, first) = nodes[0];
    let offsets = nodes.iter().fold(first.offset, |all, (_, own)| all.span(own.offset));
    let whose = format!("The offsets of all {} are", count(nodes.len(), "node"));
    inconclusive("cluster".to_owned(), &whose, offsets, first.method, limits)
}

fn inconclusive(subject: String, whose: &str, offset: Bounds, method: Method, limits: &Limits) -> Finding {
    let (cause, remedy) = match method {
        Method::Heartbeat => (
            "There is no Lease to read, so only the Ready heartbeat was used",
            "Check that the kubelet writes a Lease in kube-node-lease, and that keelwatch may list and watch them.",
        ),
        Method::LeaseAge | Method::List => (
            "A single reading cannot be more precise",
            "Run the audit without --quick, from a machine close to the cluster.",
        ),
        Method::Agent | Method::Watch => (
            "Responses were too slow for a more precise result",
            "Run again, from inside the cluster if you can.",
        ),
    };
    let [low, high] = [offset.low, offset.high].map(|end| keelwatch_results::text::offset(end / MILLISECOND));
    let message = format!("{whose} between {low} and {high}, and the limit is {}. {cause}", span(limits.max));
    Finding::new("clock.inconclusive", Severity::Unknown, subject, message, remedy)
}

pub fn no_reference(server: &str, reason: &str) -> Finding {
    let message = format!("The NTP server {server} gave no usable time: {reason}");
    let remedy = "Check the name given to --ntp, and that UDP port 123 is open from where keelwatch runs.";
    Finding::new("clock.no-reference", Severity::Unknown, ntp_subject(server), message, remedy)
}

/// `confirmed` means that `now` came from a clock other than the auditor's.
pub fn certificate_dates(served: ServedCertificate, now: Micros, confirmed: bool) -> Finding {
    let (problem, remedy) = if now > served.not_after.as_microsecond() {
        (
            format!("expired at {}", served.not_after),
            "Renew the API server's certificate; with kubeadm, run `keelwatch rescue`.",
        )
    } else {
        (
            format!("is not valid until {}", served.not_before),
            "Reissue the API server's certificate: it was issued while a clock was ahead.",
        )
    };
    let now = Timestamp::from_microsecond(now).unwrap_or(Timestamp::UNIX_EPOCH);
    let doubt = if confirmed { "" } else { " by this machine's clock, which could not be checked" };
    let message = format!(
        "The API server's certificate {problem}, and it is now {now:.0}{doubt}. No node could be measured"
    );
    Finding::new(CERTIFICATE_DATES, Severity::Fail, APISERVER, message, remedy)
}

pub fn rejected_good_certificate(served: ServedCertificate) -> String {
    format!(
        ". It therefore rejects the API server's certificate, which is valid from {} to {}. No node could be measured",
        served.not_before, served.not_after
    )
}

/// Returns text such as "45.01 s ahead of the API server (±20 ms)".
fn apart(error: Bounds, reference: &str) -> String {
    let offset = error.to_offset();
    let side = if offset.offset_ms < 0 { "behind" } else { "ahead of" };
    format!("{} {side} {reference} (±{})", duration(offset.offset_ms), duration(offset.uncertainty_ms))
}

fn reference_name(truth: &Truth) -> String {
    match truth {
        Truth::ApiServer => "the API server".to_owned(),
        Truth::Majority { witnesses, .. } => format!("the {witnesses} clocks that agree with each other"),
        Truth::Reference { server, .. } => format!("the NTP server {server}"),
    }
}

fn limit_passed(status: Status, limits: &Limits) -> String {
    match status {
        Status::Fail if limits.from_linkerd => {
            format!(", beyond Linkerd's allowance of {}", span(limits.max))
        }
        Status::Fail => format!(", beyond the limit of {}", span(limits.max)),
        _ => String::new(),
    }
}

fn severity(status: Status) -> Severity {
    if status == Status::Fail { Severity::Fail } else { Severity::Warn }
}

fn span(time: Micros) -> String {
    duration(time / MILLISECOND)
}
