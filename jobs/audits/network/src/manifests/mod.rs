//! Finds the changes to manifests that cut a cluster's foundations: its DNS, or its means to start pods.

mod dns;
mod objects;
mod policies;
mod selector;
#[cfg(test)]
mod tests;
mod webhooks;

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelwatch_manifests::{Environment, Input, Reading, findings_of_all};
use keelwatch_results::{
    Finding, Judged, Outcome, Scope,
    network::{JOB, NetworkData},
    text::some_of,
};

use self::objects::Objects;

const NOT_COVERED: &str = "network.not-covered";
/// The subjects of findings. If every file was read, one that is missing from them has been removed.
const SUBJECTS: [&str; 6] = [
    "networkpolicy/*",
    "deployment/*",
    "statefulset/*",
    "validatingwebhookconfiguration/*",
    "mutatingwebhookconfiguration/*",
    "file/*",
];

pub struct FilesAudit {
    pub outcome: Outcome,
    /// The files hold some Kubernetes object, or a document that could not be read.
    pub has_input: bool,
    /// They hold a NetworkPolicy, a webhook or the cluster's DNS.
    pub is_relevant: bool,
}

pub fn audit(input: &Input, default_namespace: &str) -> FilesAudit {
    let Reading { environments, objects, unreadable, failed_builds, mut skipped, notes } =
        keelwatch_manifests::read::<Objects>(input, default_namespace, NOT_COVERED);
    let broken: Vec<_> = unreadable.iter().map(|finding| finding.message.as_str()).collect();
    let trouble = (!broken.is_empty()).then(|| some_of(&broken));
    let unresolved = BTreeSet::from_iter(environments.iter().flat_map(|it| it.objects.skipped.clone()));
    let has_unresolved = !unresolved.is_empty();
    skipped.extend(unresolved);
    skipped.retain(|it| it.kind.as_deref() != Some("Secret"));

    let checked = BTreeSet::from_iter(environments.iter().flat_map(|it| it.objects.checked())).len();
    let findings = findings_of_all(environments.iter().map(check).collect());
    let data = NetworkData { checked_objects: Some(checked), notes, ..Default::default() };
    let has_read_all = trouble.is_none() && failed_builds.is_empty();
    let has_input = objects > 0 || trouble.is_some() || !skipped.is_empty();
    let now = Timestamp::now();
    let mut outcome = Outcome {
        job: JOB,
        started: now,
        finished: now,
        scope: Scope { sources: vec![Scope::FILES.to_owned()], ..Scope::default() },
        measured: SUBJECTS.into_iter().filter(|_| has_read_all).map(str::to_owned).collect(),
        judged: vec![Judged::new("object", checked)],
        skipped,
        findings: Finding::one_for_each_key([unreadable, failed_builds, findings].concat()),
        data: serde_json::json!(data),
        trouble,
    };
    if checked == 0 && !outcome.skipped.is_empty() {
        outcome.add_nothing_judged(NOT_COVERED);
    }
    FilesAudit { outcome, has_input, is_relevant: checked > 0 || has_unresolved }
}

fn check(Environment { name, objects }: &Environment<Objects>) -> (Option<&str>, Vec<Finding>) {
    let mut findings = Vec::from_iter(policies::check(objects));
    findings.extend(dns::check(objects));
    findings.extend(webhooks::check(objects));
    (name.as_deref(), findings)
}
