//! Whether a host's files really are at a phase. Each test also holds for a host that has gone further.

use super::record::Signers;
use crate::{
    credential::{Signer, cas_among},
    files::leaves_due,
    task::{HostReport, Phase},
};

/// The earliest phase that a host must do again, and why. `tried` is the furthest that may have changed it.
pub fn shortfall(
    report: &HostReport,
    signers: &Signers,
    phase: Phase,
    tried: Option<Phase>,
) -> Option<(Phase, String)> {
    let lacks = [
        (Phase::TrustBoth, lacks_trust(report, signers, tried)),
        (Phase::Switch, uses_old_signer(report, signers)),
        (Phase::TrustNew, keeps_old_trust(report, signers)),
    ];
    lacks.into_iter().filter(|(own, _)| *own <= phase).find_map(|(own, reason)| Some((own, reason?)))
}

fn lacks_trust(report: &HostReport, signers: &Signers, tried: Option<Phase>) -> Option<String> {
    // A host that has begun to drop the old signer no longer has to trust it.
    let needed =
        if tried == Some(Phase::TrustNew) { std::slice::from_ref(&signers.to) } else { &signers.all };
    let untrusted = needed.iter().find(|signer| !report.trusted.contains(signer));
    // Without the key, its servers were not tested with a client of the new CA, so their silence shows nothing.
    let untested = (!report.kept_keys.contains(signers.to.key_id()))
        .then(|| format!("it has not been given the key of {}", signers.to.name()));
    let untrusted = untrusted.map(|signer| format!("it does not trust {}", signer.name()));
    report.refusals.first().cloned().or(untrusted).or(untested)
}

fn uses_old_signer(report: &HostReport, signers: &Signers) -> Option<String> {
    if let Signer::Key(key) = &signers.to {
        return (report.key.as_ref() != Some(&key.id))
            .then(|| "it does not sign tokens with the new key".to_owned());
    }
    let old = cas_among(&signers.old());
    leaves_due(&report.inventory, &old, true)
        .next()
        .map(|(entry, _)| format!("{} is from the old CA", entry.path))
}

fn keeps_old_trust(report: &HostReport, signers: &Signers) -> Option<String> {
    let other = report.trusted.iter().find(|signer| **signer != signers.to);
    let wrong_key =
        (report.key.as_ref() != Some(signers.to.key_id())).then(|| "its key file has the old key".to_owned());
    other.map(|signer| format!("it still trusts {}", signer.name())).or(wrong_key)
}

#[cfg(test)]
mod tests {
    use keelwatch_x509::{KeyType, PrivateKey};

    use super::*;

    #[test]
    fn a_host_must_have_the_new_key_and_sign_with_it() {
        let key = || Signer::Key(PrivateKey::generate(KeyType::Ecdsa(256)).unwrap().public_key().unwrap());
        let [old, new] = [key(), key()];
        let all = vec![old.clone(), new.clone()];
        let signers = Signers { to: new.clone(), is_chosen: true, ..Signers::new(old.clone(), all.clone()) };
        for (kept, in_use, expected) in
            [(&new, &new, None), (&old, &new, Some(Phase::TrustBoth)), (&new, &old, Some(Phase::Switch))]
        {
            let report = HostReport {
                trusted: all.clone(),
                kept_keys: vec![kept.key_id().clone()],
                key: Some(in_use.key_id().clone()),
                ..HostReport::default()
            };
            assert_eq!(shortfall(&report, &signers, Phase::Switch, None).map(|(phase, _)| phase), expected);
        }
        let with_the_old_key =
            HostReport { trusted: vec![new], key: Some(old.key_id().clone()), ..HostReport::default() };
        assert!(keeps_old_trust(&with_the_old_key, &signers).is_some());
    }
}
