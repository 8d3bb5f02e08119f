//! The writes that bring a host to a phase of a signer's rotation. A host that is there already needs none.

use jiff::Timestamp;
use keelwatch_node_files::Inventory;
use keelwatch_x509::{PrivateKey, Request};

use super::{
    Filesystem,
    changes::{finish_key_swaps, key_in, reissue_file},
    disk::Write,
    keyring::{KeptKey, Keyring},
};
use crate::{
    credential::{Credential, Signer, cas_among, union},
    files::{cas_of, leaves_due},
    new_ca::{CaWishes, InUse, NewCa},
    task::{Phase, SignerGoal},
};

pub(super) fn writes_towards(
    goal: &SignerGoal,
    files: &Filesystem,
    now: Timestamp,
) -> Result<Vec<Write>, String> {
    let Filesystem { root, layout, credential, .. } = files;
    let trust_file = credential.trust_file(layout);
    let key_file = credential.key_file(layout);
    let trusted = files.trusted_signers()?;
    let trust = |signers: Vec<Signer>| {
        let pem = String::from_iter(signers.iter().map(Signer::to_pem));
        (signers != trusted).then(|| Write::over(root, &trust_file, pem)).transpose()
    };
    if goal.phase == Phase::TrustBoth {
        return Ok(Vec::from_iter(trust(union(trusted.iter().chain(&goal.both)))?));
    } else if !trusted.contains(&goal.target) {
        return Err(format!("{trust_file} does not hold {} yet", goal.target.name()));
    }
    let target = Keyring(root).key_of(&goal.target)?;
    let has_target_key = key_in(root, &key_file)?.is_some_and(|key| key.id == target.key.id);
    let key = (!has_target_key).then(|| Write::over(root, &key_file, target.key.expose_pem())).transpose()?;
    let reissues = match &goal.target {
        Signer::Ca(_) => reissue_leaves(files, &trusted, &target, goal.new_keys, now)?,
        Signer::Key(_) => Vec::new(),
    };
    match (goal.phase, &goal.target) {
        // kubeadm pairs the first CA of a file with its key, so a CA's key stays until the file changes too.
        (Phase::Switch, Signer::Ca(_)) => Ok(reissues),
        (Phase::Switch, Signer::Key(_)) => Ok(Vec::from_iter(key)),
        (_, Signer::Key(_)) if key.is_some() => Err(format!("{key_file} is still the old key")),
        _ if !reissues.is_empty() => {
            Err(format!("a certificate is still from the old {}", credential.noun()))
        }
        _ => Ok(key.into_iter().chain(trust(vec![goal.target.clone()])?).collect()),
    }
}

/// The key that the host signs with now.
pub(super) fn key_in_use(files: &Filesystem) -> Result<KeptKey, String> {
    let key_file = files.credential.key_file(&files.layout);
    let key = key_in(&files.root, &key_file)?.ok_or(format!("{key_file} holds no key"))?;
    let signer = files.trusted_signers()?.into_iter().find(|signer| *signer.key_id() == key.id);
    let signer =
        signer.ok_or(format!("{key_file} does not match {}", files.credential.trust_file(&files.layout)))?;
    Ok(KeptKey { signer, key })
}

/// A signer like the one in use.
pub(super) fn generate(files: &Filesystem, wishes: &CaWishes, now: Timestamp) -> Result<KeptKey, String> {
    let old = key_in_use(files)?;
    let Signer::Ca(old_ca) = &old.signer else {
        let key = PrivateKey::generate(old.key.key_type)?;
        return Ok(KeptKey { signer: Signer::Key(key.public_key()?), key });
    };
    let inventory = Inventory::on_disk(&files.root, &files.layout);
    let new = NewCa::Generate { expiry: wishes.expiry, subject: wishes.subject.clone() }.generate(
        old_ca,
        &in_use(&inventory, files.credential),
        now,
    )?;
    Ok(KeptKey { signer: Signer::Ca(new.certificate().clone()), key: new.key().clone() })
}

pub fn in_use(inventory: &Inventory, credential: Credential) -> InUse {
    let cas = cas_of(inventory, credential);
    let served = leaves_due(inventory, &cas, true).map(|(_, leaf)| leaf.clone()).collect();
    InUse { cas, served }
}

fn reissue_leaves(
    files: &Filesystem,
    trusted: &[Signer],
    target: &KeptKey,
    new_keys: bool,
    now: Timestamp,
) -> Result<Vec<Write>, String> {
    let ca = target.authority()?;
    let old = cas_among(trusted).without(std::slice::from_ref(ca.certificate()));
    let inventory = Inventory::on_disk(&files.root, &files.layout);
    let due = Vec::from_iter(leaves_due(&inventory, &old, true));
    let mut writes = Vec::new();
    for (entry, leaf) in &due {
        let issue = |key: &PrivateKey| ca.reissue_on_request(leaf, &Request::new(&leaf.subject, key)?, now);
        writes.extend(reissue_file(&files.root, &entry.path, leaf, new_keys, &issue)?);
    }
    writes.extend(finish_key_swaps(
        &files.root,
        &inventory,
        &Vec::from_iter(due.iter().map(|(entry, _)| *entry)),
    )?);
    Ok(writes)
}
