//! Whether a host really is at a stage. Each test also holds for a host that has gone further.

use keelwatch_node_files::{Entry, EntryPart};
use keelwatch_x509::{Bundle, Certificate, issue::Authority};

use crate::{
    files::{is_node_identity, leaves_due},
    host::HostFacts,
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
    let stale = facts.stale_processes.iter().find(|process| !process.is_among(&goal.excluded_pods));
    let of_processes = stale.map(ToString::to_string).or(facts.health_problems.first().cloned());
    of_files.or(of_processes.filter(|_| tried <= Some(goal.stage)).map(|problem| (goal.stage, problem)))
}

/// A host that reports no problem has shown nothing about a CA that its API server was not tested with.
pub fn untested(facts: &HostFacts, goal: &Goal) -> Option<String> {
    (facts.is_control_plane() && !facts.probed.contains(&goal.target))
        .then(|| format!("its API server was not tested with a client of {}", goal.target.label()))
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
    facts.refusals.first().cloned().or_else(|| trust_stores(facts, goal).find_map(lack)).or(bad_signer)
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
    let layout = &facts.inventory.layout;
    let mut stores = trust_stores(facts, goal);
    let old = stores.find(|(entry, cas)| {
        cas.overlaps(&goal.old) || entry.path == layout.ca_certificate() && cas.len() > 1
    });
    let moved = (facts.signs_with == Some(layout.signer()))
        .then(|| format!("the controller manager still signs with {}", layout.signer()));
    old.map(|(entry, _)| format!("{} still trusts an old CA", entry.path)).or(moved)
}

fn trust_stores<'a>(facts: &'a HostFacts, goal: &'a Goal) -> impl Iterator<Item = (&'a Entry, Bundle)> {
    let is_the_ca_file = |entry: &Entry| entry.path == facts.inventory.layout.ca_certificate();
    let stores = facts
        .inventory
        .entries
        .iter()
        .filter(move |entry| is_the_ca_file(entry) || matches!(entry.part, EntryPart::Cluster(_)));
    stores.map(|entry| (entry, Bundle::from_iter(entry.certificates.clone()))).filter(move |(entry, cas)| {
        is_the_ca_file(entry) || cas.overlaps(&goal.old) || cas.contains(&goal.target)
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
