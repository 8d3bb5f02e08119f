//! Searches the API for the CAs that the last root CA rotation dropped.

use keelwatch_ca_holders::{Unsearched, search};
use keelwatch_kube::{Cluster, Error};

use crate::observation::{CertLocation, Observation, Rank};

/// A kind that may not be listed is only a note, because the audit's usual role may read few ConfigMaps.
pub async fn read(cluster: &Cluster, with_secrets: bool, seen: &mut Observation) {
    let retired = seen.retired_cas();
    if retired.is_empty() {
        return;
    }
    let search = search(cluster, &retired, &|kind| kind != "secret" || with_secrets).await;
    let mut unsearched = Vec::new();
    for Unsearched { kind, cause } in search.unsearched {
        match cause {
            Error::Forbidden(_) => unsearched.push(format!("{kind}s (it may not list them)")),
            cause => seen
                .unreadable(&CertLocation::new(Rank::Object, format!("source/{kind}s")), &cause.to_string()),
        }
    }
    unsearched.extend((!with_secrets).then(|| "secrets (add --secrets)".to_owned()));
    if !unsearched.is_empty() {
        seen.notes.push(format!(
            "These were not searched for the CA that the last rotation dropped: {}",
            unsearched.join(", ")
        ));
    }
    seen.measured.extend(search.searched.iter().map(|kind| format!("{kind}/*")));
    seen.measured.extend(search.searched.iter().map(|kind| format!("source/{kind}s")));
    seen.holders.extend(search.holders);
}
