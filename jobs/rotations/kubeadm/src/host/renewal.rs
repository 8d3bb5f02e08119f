//! Giving certificates new dates. The keys stay, so one host can sign for all, and no pair is ever half written.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp, civil::date, tz::TimeZone};
use keelwatch_node_files::{
    Entry, EntryPart, Inventory, Kubeconfig,
    paths::{KUBELET_CLIENT, KUBELET_SERVER},
};
use keelwatch_x509::{
    Bundle, Certificate, Material,
    issue::{Authority, BACKDATE},
};

use super::{
    Filesystem, STATE_FOLDER,
    changes::{authority_on_disk, kubelet_pair},
    disk::{Ownership, Write},
};
use crate::{credential::Credential, task::Signing};

const YEAR: SignedDuration = SignedDuration::from_hours(365 * 24);
/// As long as kubeadm makes a CA last.
const CA_EXTENSION: SignedDuration = SignedDuration::from_hours(3650 * 24);

/// Returns the new certificates. With `extend_cas_before`, the host's CAs are among them.
pub(super) fn sign(files: &Filesystem, signing: &Signing, now: Timestamp) -> Result<Bundle, String> {
    let mut cas = Vec::new();
    for ca in Credential::CAS.into_iter().filter(|ca| files.root.has(&ca.key_file(&files.layout))) {
        let ca = authority_on_disk(files, ca)?;
        cas.push(match signing.extend_cas_before.filter(|limit| ca.certificate().not_after < *limit) {
            Some(limit) => ca.extended(extended_end(ca.certificate().not_after, limit))?,
            None => ca,
        });
    }
    let issuer_of = |old: &Certificate| {
        let issuer = cas.iter().find(|ca| !old.is_ca && old.is_signed_by(ca.certificate()) == Some(true));
        issuer.ok_or(format!("this host has no key of the CA that issued {}", old.label()))
    };
    let validity = |old: &Certificate| [signing.not_before, new_end(old, signing.lifetime, now)];
    let mut signed = Vec::new();
    for old in signing.certificates.iter() {
        signed.push(issuer_of(old)?.renew(old, validity(old))?);
    }
    if let Some((like, request)) = &signing.request {
        signed.push(issuer_of(like)?.renew_on_request(like, request, validity(like))?);
    }
    signed.extend(
        cas.iter().filter(|_| signing.extend_cas_before.is_some()).map(Authority::certificate).cloned(),
    );
    Ok(Bundle::from_iter(signed))
}

/// A year from now, or the old lifetime if that is longer. The CA's own end may cut it short.
pub fn new_end(old: &Certificate, lifetime: Option<Duration>, now: Timestamp) -> Timestamp {
    let usual = (old.not_after.duration_since(old.not_before) - BACKDATE).max(YEAR);
    let lifetime = lifetime.and_then(|given| SignedDuration::try_from(given).ok()).unwrap_or(usual);
    let latest = TimeZone::UTC.to_timestamp(date(9999, 12, 29).into()).unwrap_or(now);
    now.saturating_add(lifetime).unwrap_or(latest).min(latest)
}

/// It hardly depends on the time, so hosts that each extend an RSA CA by themselves get the very same certificate.
fn extended_end(old_end: Timestamp, limit: Timestamp) -> Timestamp {
    let mut end = old_end + CA_EXTENSION;
    while end < limit + YEAR {
        end += CA_EXTENSION;
    }
    end
}

/// Puts each of `new` wherever the host has a certificate of the same identity.
pub(super) fn replacements(
    files: &Filesystem,
    inventory: &Inventory,
    new: &Bundle,
) -> Result<Vec<Write>, String> {
    let root = &files.root;
    let mut writes = Vec::new();
    for entries in inventory.entries.chunk_by(|a, b| a.path == b.path) {
        let path = entries[0].path.as_str();
        let embedded = Vec::from_iter(entries.iter().filter(|entry| entry.stored_in.is_none()).cloned());
        let Some(renewed) = embedded.iter().find_map(|entry| renewed(entry, new)) else { continue };
        let content = files.read(path)?;
        let named = |cause: String| format!("{path}: {cause}");
        if entries[0].part != EntryPart::Whole {
            let mut kubeconfig = Kubeconfig::read(&content).map_err(named)?;
            renew_kubeconfig(&mut kubeconfig, &embedded, new);
            writes.push(Write::over(root, path, kubeconfig.expose_yaml()?)?);
            continue;
        }
        let keys = Material::read_whole(&content).map_err(named)?.keys;
        match (&renewed[..], &keys[..]) {
            ([certificate], [key]) if [KUBELET_CLIENT, KUBELET_SERVER].contains(&path) => {
                writes.extend(kubelet_pair(root, path, certificate, key)?)
            }
            _ => {
                let keys = String::from_iter(keys.iter().map(|key| key.expose_pem()));
                writes.push(Write::over(root, path, renewed.to_pem() + &keys)?)
            }
        }
    }
    Ok(writes)
}

/// `entries` are those of the kubeconfig. Returns whether any has changed.
pub fn renew_kubeconfig(kubeconfig: &mut Kubeconfig, entries: &[Entry], new: &Bundle) -> bool {
    let mut has_changed = false;
    for entry in entries {
        match (&entry.part, renewed(entry, new)) {
            (EntryPart::Cluster(name), Some(cas)) => kubeconfig.set_authority(name, &cas),
            (EntryPart::User(name), Some(chain)) => kubeconfig.set_client_certificate(name, &chain),
            _ => continue,
        }
        has_changed = true;
    }
    has_changed
}

/// Notes what a renewal replaces, so that a rollback can put it back. A second try does not overwrite the first.
pub(super) fn remember_replaced(
    files: &Filesystem,
    inventory: &Inventory,
    rotation: &str,
    new: &Bundle,
) -> Result<Option<Write>, String> {
    let earlier = replaced_by(files, rotation)?;
    let held = inventory.entries.iter().flat_map(|entry| &entry.certificates);
    let is_replaced = |old: &&Certificate| new.iter().any(|new| new != *old && new.has_identity_of(old));
    let is_news = |old: &&Certificate| !earlier.iter().any(|known| known.has_identity_of(old));
    let all = earlier.with(&Vec::from_iter(held.filter(is_replaced).filter(is_news).cloned()));
    Ok((all != earlier).then(|| Write::file(&replaced_path(rotation), all.to_pem(), Ownership::private())))
}

pub(super) fn replaced_by(files: &Filesystem, rotation: &str) -> Result<Bundle, String> {
    let path = replaced_path(rotation);
    if files.root.has(&path) { Bundle::read(&files.read(&path)?) } else { Ok(Bundle::default()) }
}

fn replaced_path(rotation: &str) -> String {
    format!("{STATE_FOLDER}/replaced-by-{rotation}.pem")
}

/// The entry's certificates with the new ones in their places. It is `None` if nothing changes.
fn renewed(entry: &Entry, new: &Bundle) -> Option<Bundle> {
    let renew = |old: &Certificate| new.iter().find(|new| new.has_identity_of(old)).unwrap_or(old).clone();
    let renewed = Vec::from_iter(entry.certificates.iter().map(renew));
    (renewed != entry.certificates).then(|| Bundle::from_iter(renewed))
}
