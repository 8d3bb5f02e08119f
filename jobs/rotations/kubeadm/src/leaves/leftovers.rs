//! What a renewal does not reach, and so must name.

use std::collections::BTreeSet;

use keelwatch_ca_holders::search;
use keelwatch_results::text::time;
use keelwatch_rotation_driver::{Error, cannot, status::listed};
use keelwatch_workloads::{Pod, pods};
use keelwatch_x509::{Bundle, Certificate};

use super::due;
use crate::{
    credential::Credential,
    files::{RotatedFile, files_of},
    holder_search::holders_on,
    host_client::{HostClient, Reports},
};

pub const SECRETS_NOT_SEARCHED: &str =
    "Secrets were not searched for copies of the certificates. Add `--secrets` to search them.";

pub async fn after_renewal(
    client: &HostClient,
    reports: &Reports,
    cas: &Bundle,
) -> Result<Vec<String>, Error> {
    let pods = pods(client.cluster(), None).await.map_err(cannot("list pods"))?;
    let replaced_on = |pod: &Pod| {
        let files = reports
            .get(&pod.node)
            .map(|report| files_of(Credential::Leaves, &report.inventory, report.is_control_plane()));
        Vec::from_iter(files.into_iter().flatten().filter(|file| file.is_newer_than(pod)))
    };
    let mut notes = Vec::from_iter(readers(client, &pods, replaced_on));
    notes.extend(ending_cas(reports, cas));
    notes.extend(externally_managed(reports, cas));
    let current =
        Vec::from_iter(reports.values().flat_map(|report| due::leaves(report, cas)).map(|(_, leaf)| leaf));
    // A renewal keeps the key. It may end sooner than what it replaces, if that was new or `--lifetime` is short.
    let replaces = |leaf: &Certificate, copy: &Certificate| {
        (&leaf.subject, &leaf.issuer) == (&copy.subject, &copy.issuer)
            && (leaf.key_id == copy.key_id || leaf.not_after > copy.not_after)
    };
    let is_outdated = |copy: &Certificate| {
        current.iter().all(|leaf| *leaf != copy) && current.iter().any(|leaf| replaces(leaf, copy))
    };
    notes.extend(copies(client, reports, cas, is_outdated).await);
    Ok(notes)
}

/// A note about the pods that read a renewed file. None is restarted.
pub fn readers(
    client: &HostClient,
    pods: &[Pod],
    files_of: impl Fn(&Pod) -> Vec<RotatedFile>,
) -> Option<String> {
    let running = pods
        .iter()
        .filter(|pod| !pod.is_static() && !pod.is_finished && !client.options.exclusions.has(pod, None));
    let reading = running.filter(|pod| files_of(pod).iter().any(|file| file.is_read_by(pod)));
    let subjects =
        Vec::from_iter(BTreeSet::from_iter(reading.map(|pod| pod.owner_subject().unwrap_or(pod.subject()))));
    (!subjects.is_empty()).then(|| {
        format!("These mount a renewed certificate from their host, and are not restarted. Restart any that reads it only once: {}.", listed(&subjects))
    })
}

/// Notes about the API objects and the hosts' other files that hold a certificate of which `is_outdated` is true.
pub async fn copies(
    client: &HostClient,
    reports: &Reports,
    cas: &Bundle,
    is_outdated: impl Fn(&Certificate) -> bool,
) -> Vec<String> {
    let options = &client.options;
    let is_wanted = |kind: &str| kind == "configmap" || kind == "secret" && options.search_secrets;
    let mut search = search(client.cluster(), cas, &is_wanted).await;
    for (node, report) in reports {
        search.holders.extend(holders_on(node, &report.other_holders));
    }
    let holders = search
        .holders
        .iter()
        .filter(|holder| !options.exclusions.has_object(&holder.subject, &holder.namespace, &holder.labels));
    let described = holders.filter_map(|holder| {
        let copy = holder.certificates.iter().find(|copy| is_outdated(copy))?;
        Some(format!("{} ({}, until {})", holder.subject, copy.subject, time(copy.not_after)))
    });
    let found = Vec::from_iter(described);
    let mut notes = Vec::from_iter((!found.is_empty()).then(|| {
        format!("These hold a copy of an old certificate, which you must replace: {}.", listed(&found))
    }));
    notes.extend(
        search
            .unsearched
            .iter()
            .map(|kind| format!("The {}s could not be searched for copies: {}.", kind.kind, kind.cause)),
    );
    notes.extend((!options.search_secrets).then(|| SECRETS_NOT_SEARCHED.to_owned()));
    notes
}

pub fn ending_cas(reports: &Reports, cas: &Bundle) -> Vec<String> {
    let cuts_short = |ca: &&Certificate| {
        let own = Bundle::from(*ca);
        reports
            .values()
            .any(|report| due::leaves(report, &own).any(|(_, leaf)| leaf.not_after >= ca.not_after))
    };
    let note = |ca: &Certificate| {
        format!("Certificates from {} cannot outlast it. Rotate that CA.", ca.name_and_expiry())
    };
    cas.iter().filter(cuts_short).map(note).collect()
}

pub fn externally_managed(reports: &Reports, cas: &Bundle) -> Option<String> {
    let paths = Vec::from_iter(BTreeSet::from_iter(
        reports.values().flat_map(|report| due::externally_managed(report, cas)),
    ));
    (!paths.is_empty()).then(|| {
        format!("These are not renewed, because the key of their CA is not on the hosts: {}.", listed(&paths))
    })
}
