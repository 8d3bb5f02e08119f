//! Finds the changes to manifests that cut a cluster's foundations: its DNS, or its means to start pods.

mod dns;
mod objects;
mod policies;
mod selector;
#[cfg(test)]
mod tests;
mod webhooks;

use jiff::Timestamp;
use keelwatch_input::Source;
use keelwatch_results::{
    Outcome, Scope,
    network::{JOB, NetworkData},
    text::some_of,
};

use self::objects::Objects;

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

pub fn audit(sources: &[Source], default_namespace: &str) -> FilesAudit {
    let mut objects = Objects::default();
    let reading =
        keelwatch_manifests::read(sources, default_namespace, "network.not-covered", &mut |object| {
            objects.add(object)
        });
    let broken: Vec<_> = reading.unreadable.iter().map(|finding| finding.message.as_str()).collect();
    let trouble = (!broken.is_empty()).then(|| some_of(&broken));

    let mut findings = reading.unreadable;
    findings.extend(policies::check(&objects));
    findings.extend(dns::check(&objects));
    findings.extend(webhooks::check(&objects));
    let data =
        NetworkData { checked_objects: Some(objects.relevant), notes: reading.notes, ..Default::default() };
    let now = Timestamp::now();
    FilesAudit {
        has_input: objects.read > 0 || trouble.is_some(),
        is_relevant: objects.relevant > 0,
        outcome: Outcome {
            job: JOB,
            started: now,
            finished: now,
            scope: Scope { sources: vec![Scope::FILES.to_owned()], ..Scope::default() },
            measured: SUBJECTS.into_iter().filter(|_| trouble.is_none()).map(str::to_owned).collect(),
            findings: keelwatch_results::Finding::one_for_each_key(findings),
            data: serde_json::json!(data),
            trouble,
        },
    }
}
