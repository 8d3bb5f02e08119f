//! The Linkerd audit: read objects, from a cluster or from files, then decide. docs/mesh.md explains the rules.
//!
//! Only `sources`, `anchor` and `restart` do I/O.

pub mod anchor;
mod audit;
mod config;
pub mod fuzzing;
mod objects;
mod outcome;
mod ports;
pub mod restart;
mod settings;
mod sources;
mod verdict;

use anyhow::Context;
pub use config::Version;
use jiff::Timestamp;
use keelwatch_kube::Cluster;
use keelwatch_manifests::{Environment, Input};
use keelwatch_results::{Outcome, Skipped, text::some_of};
pub use settings::MeshSettings;

#[derive(Debug, Clone)]
pub struct Options {
    pub linkerd_namespace: String,
    /// Overrides the Linkerd version found in the input.
    pub version: Option<Version>,
    /// Whether Linkerd's CNI plugin is used, for an input with no `linkerd-config`.
    pub uses_cni: Option<bool>,
    /// The namespace for manifests that do not set one.
    pub default_namespace: String,
    pub keep_monitoring_out: bool,
    pub skip_outbound_443: bool,
    /// The time at which to check certificates. The default is now.
    pub at: Option<Timestamp>,
}

async fn audit_cluster(cluster: &Cluster, options: &Options) -> anyhow::Result<Outcome> {
    let objects = sources::cluster::read(cluster, options).await;
    let objects = objects.with_context(|| format!("cannot audit the mesh of {}", cluster.address()))?;
    let now = Timestamp::now() + cluster.clock_correction().await;
    Ok(outcome::of(&[Environment { name: None, objects }], options, now))
}

/// Also returns whether the files contained anything to check.
pub fn audit_files(input: &Input, options: &Options) -> (Outcome, bool) {
    let mut reading = sources::files::read(input, options);
    let broken: Vec<_> = reading.unreadable.iter().map(|finding| finding.message.as_str()).collect();
    let trouble = (!broken.is_empty()).then(|| some_of(&broken));
    let has_input = reading.objects > 0 || trouble.is_some() || !reading.skipped.is_empty();
    reading.environments[0].objects.notes.extend(reading.notes);

    let mut outcome = outcome::of(&reading.environments, options, Timestamp::now());
    outcome.findings.extend(reading.unreadable.into_iter().chain(reading.failed_builds));
    outcome.findings = keelwatch_results::Finding::one_for_each_key(outcome.findings);
    outcome.skipped.extend(reading.skipped);
    outcome.trouble = trouble;
    if outcome::has_judged_nothing(&outcome) && outcome.skipped.iter().any(is_what_the_audit_is_for) {
        outcome.add_nothing_judged("mesh.not-covered");
    }
    (outcome, has_input)
}

fn is_what_the_audit_is_for(skipped: &Skipped) -> bool {
    match skipped.kind.as_deref() {
        Some("Secret") => skipped.what.ends_with(objects::ISSUER),
        kind => !matches!(kind, Some("Namespace" | "Service" | "Server" | "annotation" | "label")),
    }
}
