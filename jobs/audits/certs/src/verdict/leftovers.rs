//! What a renewal or a rotation did not reach: processes that were not restarted, and copies of a dropped CA.

use std::time::Duration;

use jiff::Timestamp;
use keelwatch_ca_holders::{Dependence, Holder};
use keelwatch_node_files::Entry;
use keelwatch_results::{Finding, Severity, text::time};

use crate::{
    Options,
    observation::{Observation, RunningProcess},
};

pub fn stale_processes(processes: &[RunningProcess], options: &Options, at: Timestamp) -> Vec<Finding> {
    let finding = |RunningProcess { subject, started, files }: &RunningProcess| {
        // A container's start is in whole seconds.
        let is_replaced =
            |entry: &&Entry| entry.changed.is_some_and(|changed| changed.as_second() > started.as_second());
        let replaced: Vec<_> = files.iter().filter(is_replaced).collect();
        let Entry { path, changed, .. } = replaced.first()?;
        let mut message = format!(
            "{subject} started on {}, and has not read {path} since it was replaced on {}",
            time(*started),
            time((*changed)?)
        );
        let expiry =
            replaced.iter().filter_map(|entry| latest_expiry_of_what_was_loaded(entry, *started)).min();
        message.extend(expiry.map(|expiry| {
            format!(". If its certificate has the lifetime of the new one, it expires by {}", time(expiry))
        }));
        let is_urgent = expiry.is_some_and(|expiry| {
            Duration::try_from(expiry.duration_since(at)).unwrap_or_default() <= options.fail_within
        });
        let remedy = "Restart it. For a static pod, run `crictl stop` on its container, because deleting its mirror pod does nothing.";
        Some(Finding::new(
            "certs.stale-process",
            if is_urgent { Severity::Fail } else { Severity::Warn },
            subject,
            message,
            remedy,
        ))
    };
    processes.iter().filter_map(finding).collect()
}

/// The old certificate is gone from the disk, but it was issued before the process started.
fn latest_expiry_of_what_was_loaded(entry: &Entry, started: Timestamp) -> Option<Timestamp> {
    let new = entry.leaf().filter(|leaf| !leaf.is_ca)?;
    // Some issuers backdate a certificate to the start of its CA, so the lifetime is counted from the file's time.
    started.checked_add(new.not_after.duration_since(new.not_before.max(entry.changed?))).ok()
}

pub fn left_behind(seen: &Observation, at: Timestamp) -> Vec<Finding> {
    let retired = seen.retired_cas();
    let current = seen.current_cas();
    let finding = |holder: &Holder| {
        let dependence = holder.dependence(&retired, &current, at)?;
        let remedy = match dependence {
            Dependence::TrustsOldOnly => {
                "Replace the old CA with the one in kube-root-ca.crt, and restart whatever reads it."
            }
            Dependence::TrustsBoth => "Remove the old CA from it.",
            Dependence::IssuedByOld(_) => {
                "Issue a new certificate from the cluster's CA, and restart whatever reads it."
            }
        };
        let message = format!(
            "A rotation dropped {}, but in {}, {}",
            retired.labels(),
            holder.subject,
            holder.describe(&dependence)
        );
        Some(Finding::new("certs.left-behind", Severity::Warn, &holder.subject, message, remedy))
    };
    seen.holders.iter().filter_map(finding).collect()
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;
    use keelwatch_x509::{
        KeyType, PrivateKey,
        issue::{Authority, Usage},
    };

    use super::*;
    use crate::CertsSettings;

    #[test]
    fn a_process_older_than_its_file_is_as_severe_as_the_expiry_of_what_it_loaded() {
        let now = Timestamp::now();
        let days = |number: i64| SignedDuration::from_hours(24 * number);
        let key = PrivateKey::generate(KeyType::Ecdsa(256)).unwrap();
        let ca = Authority::create(&"CN=ca".parse().unwrap(), key.clone(), now, now + days(999)).unwrap();
        let renewed =
            ca.issue(&"CN=scheduler".parse().unwrap(), Usage::Client, &key, [now, now + days(365)]).unwrap();
        let file = Entry { certificates: vec![renewed], changed: Some(now), ..Entry::default() };
        let options = CertsSettings::default().options(&Default::default());
        for (age, expected) in
            [(0, None), (30, Some(Severity::Warn)), (360, Some(Severity::Fail)), (400, Some(Severity::Fail))]
        {
            let process = RunningProcess {
                subject: "node/a/process/b".to_owned(),
                started: now - days(age),
                files: vec![file.clone()],
            };
            assert_eq!(
                stale_processes(&[process], &options, now).first().map(|finding| finding.severity),
                expected,
                "{age}"
            );
        }
    }
}
