//! The Linkerd audit: read objects, from a cluster or from files, then decide. docs/mesh.md explains the rules.
//!
//! Only `sources`, `anchor` and `restart` do I/O.

pub mod anchor;
mod audit;
mod config;
pub mod fuzzing;
mod objects;
mod ports;
pub mod restart;
mod settings;
mod sources;
mod verdict;

use anyhow::Context;
pub use config::Version;
use jiff::Timestamp;
use keelwatch_input::Source;
use keelwatch_kube::Cluster;
use keelwatch_results::{Outcome, Scope, mesh::JOB};
pub use settings::MeshSettings;

use crate::objects::Objects;

#[derive(Debug, Clone)]
pub struct Options {
    pub linkerd_namespace: String,
    /// Overrides the Linkerd version found in the input.
    pub version: Option<Version>,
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
    Ok(conclude(&objects, "api", options, Timestamp::now() + cluster.clock_correction().await))
}

/// Also returns whether the files contained anything to check.
pub fn audit_files(sources: &[Source], options: &Options) -> (Outcome, bool) {
    let objects = sources::files::read(sources, options);
    let mut outcome = conclude(&objects, Scope::FILES, options, Timestamp::now());
    let broken = objects.findings.iter().filter(|finding| finding.code == objects::UNREADABLE);
    let broken: Vec<_> = broken.map(|finding| finding.message.as_str()).collect();
    outcome.trouble = (!broken.is_empty()).then(|| keelwatch_results::text::some_of(&broken));
    (outcome, objects.number_read > 0 || !broken.is_empty())
}

fn conclude(objects: &Objects, source: &str, options: &Options, now: Timestamp) -> Outcome {
    let (findings, data) = verdict::decide(objects, options, now);
    let policies = [
        ("monitoring-policy", options.keep_monitoring_out),
        ("outbound-443-policy", options.skip_outbound_443),
    ];
    let sources =
        [source].into_iter().chain(policies.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| name));
    let subjects =
        data.workloads.iter().map(|workload| workload.subject.clone()).filter(|_| source == Scope::FILES);
    Outcome {
        job: JOB,
        started: now,
        finished: now,
        scope: Scope { sources: sources.map(str::to_owned).collect(), at: options.at, ..Scope::default() },
        measured: objects.measured.iter().cloned().chain(subjects).collect(),
        findings,
        data: serde_json::json!(data),
        trouble: None,
    }
}
