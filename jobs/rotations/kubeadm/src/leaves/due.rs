//! Which certificates a renewal covers, and whether a host has them.

use std::time::Duration;

use jiff::Timestamp;
use keelwatch_node_files::{Entry, Inventory, paths};
use keelwatch_x509::{Bundle, Certificate};

use super::runbook::Renewal;
use crate::{
    credential::Credential,
    files::{all_cas, leaves_due},
    task::HostReport,
};

/// The host's CAs for which it has the key. Those of an external etcd have none.
pub fn cas_with_keys(inventory: &Inventory) -> Bundle {
    let entries = Credential::CAS.iter().filter_map(|ca| inventory.file(&ca.trust_file(&inventory.layout)));
    let own = |entry: &Entry| entry.leaf().filter(|ca| Some(&ca.key_id) == entry.key.as_ref()).cloned();
    entries.filter_map(own).collect()
}

pub fn leaves<'a>(
    report: &'a HostReport,
    cas: &'a Bundle,
) -> impl Iterator<Item = (&'a Entry, &'a Certificate)> {
    leaves_due(&report.inventory, cas, report.is_control_plane())
}

/// The paths of the certificates from one of the host's CAs that is not among `cas`.
pub fn externally_managed(report: &HostReport, cas: &Bundle) -> Vec<String> {
    leaves(report, &all_cas(&report.inventory).without(cas)).map(|(entry, _)| entry.path.clone()).collect()
}

/// Those that are still to be replaced.
pub fn pending<'a>(
    report: &'a HostReport,
    renewal: &'a Renewal,
    is_rollback: bool,
) -> impl Iterator<Item = (&'a Entry, &'a Certificate)> {
    leaves(report, &renewal.cas).filter(move |(_, leaf)| match is_rollback {
        true => leaf.not_before == renewal.not_before,
        false => renewal.is_newer_than(leaf),
    })
}

/// What the host's files lack.
pub fn shortfall(report: &HostReport, renewal: &Renewal, is_rollback: bool) -> Option<String> {
    let verb = if is_rollback { "put back" } else { "renewed" };
    let pending = pending(report, renewal, is_rollback)
        .next()
        .map(|(entry, _)| format!("{} has not been {verb}", entry.path));
    let has_none = leaves(report, &renewal.cas)
        .next()
        .is_none()
        .then(|| "it has no certificate from the cluster's CA".to_owned());
    report.refusals.first().cloned().or(pending).or(has_none)
}

/// Whether this certificate is a reason to renew now.
pub fn is_expiring(
    entry: &Entry,
    leaf: &Certificate,
    cas: &Bundle,
    within: Duration,
    now: Timestamp,
) -> bool {
    // No renewal can take it past its CA's end.
    let can_be_extended = cas.iter().any(|ca| leaf.is_issued_by(ca) && leaf.not_after < ca.not_after);
    // A kubelet renews its own pair by nine tenths of its life at the latest.
    let is_left_to_the_kubelet = paths::is_within(&entry.path, paths::KUBELET_PKI)
        && leaf.not_after.duration_since(now) > leaf.not_after.duration_since(leaf.not_before) / 10;
    can_be_extended
        && !is_left_to_the_kubelet
        && now.saturating_add(within).is_ok_and(|limit| leaf.not_after < limit)
}
