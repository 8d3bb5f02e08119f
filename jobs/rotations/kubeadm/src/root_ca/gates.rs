//! Whether a host really is at a stage. Each test also holds for a host that has gone further.

use keelwatch_node_files::{
    Entry, EntryPart,
    paths::{CA_CERTIFICATE, SIGNER},
};

use keelwatch_x509::{Bundle, Certificate, issue::Authority};

use crate::{
    host::{HostFacts, is_node_identity, leaves_due},
    protocol::{Goal, RootCaStage, SigningRequest},
};

/// It returns what is wrong, if anything.
type Test = fn(&HostFacts, &Goal) -> Option<String>;

/// The earliest stage that a host must do again, and why.
pub fn shortfall(
    facts: &HostFacts,
    goal: &Goal,
    tried: Option<RootCaStage>,
) -> Option<(RootCaStage, String)> {
    let tests: [(RootCaStage, Test); 3] = [
        (RootCaStage::HostsTrustBothCas, lacks_trust),
        (RootCaStage::HostsUpdateCerts, has_old_leaves),
        (RootCaStage::HostsTrustNewCa, keeps_old_trust),
    ];
    // A host that has begun to drop the old CA no longer has to trust it.
    let both = if tried >= Some(RootCaStage::HostsTrustNewCa) {
        Bundle::from(&goal.target)
    } else {
        goal.both.clone()
    };
    let goal = &Goal { both, ..goal.clone() };
    let of_files = tests
        .iter()
        .filter(|(stage, _)| *stage <= goal.stage)
        .find_map(|(stage, test)| Some((*stage, test(facts, goal)?)));
    // A host that was interrupted in a later step may be unhealthy because of that, and repeating the step fixes it.
    of_files.or_else(|| {
        facts
            .health_problems
            .first()
            .filter(|_| tried <= Some(goal.stage))
            .map(|health_problem| (goal.stage, health_problem.clone()))
    })
}

fn lacks_trust(facts: &HostFacts, goal: &Goal) -> Option<String> {
    let lack = |(entry, cas): (&Entry, Bundle)| {
        Some(format!("{} does not trust {}", entry.path, goal.both.without(&cas).first()?.label()))
    };
    let signer = facts.signs_with.as_ref().map(|path| (path, facts.inventory.file(path)));
    let is_usable =
        |entry: &Entry| matches!(&entry.certificates[..], [only] if Some(&only.key_id) == entry.key.as_ref());
    let bad_signer = signer
        .filter(|(_, entry)| !entry.is_some_and(is_usable))
        .map(|(path, _)| format!("{path} is not one CA with its key"));
    facts.layout.first().cloned().or_else(|| trust_stores(facts, goal).find_map(lack)).or(bad_signer)
}

fn has_old_leaves(facts: &HostFacts, goal: &Goal) -> Option<String> {
    let signer = facts.signs_with.as_ref().and_then(|path| facts.inventory.file(path));
    let old_signer = signer
        .filter(|entry| entry.leaf() != Some(&goal.target))
        .map(|entry| format!("{} is not the new CA", entry.path));
    let mut due = leaves_due(&facts.inventory, &goal.old, facts.signs_with.is_some());
    due.next().map(|(entry, _)| format!("{} is from the old CA", entry.path)).or(old_signer)
}

fn keeps_old_trust(facts: &HostFacts, goal: &Goal) -> Option<String> {
    let mut stores = trust_stores(facts, goal);
    let old =
        stores.find(|(entry, cas)| cas.overlaps(&goal.old) || entry.path == CA_CERTIFICATE && cas.len() > 1);
    let moved = (facts.signs_with.as_deref() == Some(SIGNER))
        .then(|| format!("the controller manager still signs with {SIGNER}"));
    old.map(|(entry, _)| format!("{} still trusts an old CA", entry.path)).or(moved)
}

fn trust_stores<'a>(facts: &'a HostFacts, goal: &'a Goal) -> impl Iterator<Item = (&'a Entry, Bundle)> {
    let stores = facts
        .inventory
        .entries
        .iter()
        .filter(|entry| entry.path == CA_CERTIFICATE || matches!(entry.part, EntryPart::Cluster(_)));
    stores.map(|entry| (entry, Bundle::from_iter(entry.certificates.clone()))).filter(|(entry, cas)| {
        entry.path == CA_CERTIFICATE || cas.overlaps(&goal.old) || cas.contains(&goal.target)
    })
}

/// A worker gets again what an old CA gave it as that node, and nothing else.
pub fn grant(
    signing_request: &SigningRequest,
    node: &str,
    old: &Bundle,
    ca: &Authority,
    now: jiff::Timestamp,
) -> Result<Certificate, String> {
    let SigningRequest { current, request } = signing_request;
    if current.is_ca || !is_node_identity(current, Some(node)) {
        Err(format!("{} is not the identity of the node {node}", current.subject))
    } else if !old.iter().any(|old| current.is_signed_by(old) == Some(true)) {
        Err(format!("{} is not from the cluster's CA", current.label()))
    } else {
        ca.reissue_on_request(current, request, now)
    }
}
